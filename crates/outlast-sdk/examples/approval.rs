//! An expense that waits up to a week for approval. Meanwhile it answers a query and takes updates.
//!
//! `cargo run -p outlast-sdk --example approval [ADDRESS]`

use std::time::Duration;

use outlast_sdk::{Client, Context, Error, Query, Result, Signal, Update};

const APPROVE: Signal<String> = Signal::named("approve");
const AMOUNT: Query<(), u64> = Query::named("amount");
const LOWER: Update<u64, ()> = Update::named("lower");

async fn expense(ctx: Context, cents: u64) -> Result<String> {
    let amount = ctx.state(cents);
    ctx.on_query(AMOUNT, move |()| amount.get());
    ctx.on_validated_update(
        LOWER,
        move |&cents| if cents < amount.get() { Ok(()) } else { Err(Error::new("that is no lower")) },
        async move |cents| {
            amount.set(cents);
            Ok(())
        },
    );
    match ctx.timeout(Duration::from_hours(7 * 24), ctx.signal(APPROVE)).await? {
        Some(approver) => Ok(format!("{approver} approved {} cents", amount.get())),
        None => Err(Error::new("nobody approved it in time")),
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:7233".into());
    let expenses = Client::connect(&address).await?.task_queue("expenses");
    let worker = expenses.worker().workflow(expense).spawn();

    let claim = expenses.start(expense, "expense-1", 5000).await?;
    println!("raising it: {:?}", claim.update(LOWER, 9000).await);
    claim.update(LOWER, 4000).await?;
    println!("it is now {} cents", claim.query(AMOUNT, ()).await?);
    claim.signal(APPROVE, "finance".to_owned()).await?;
    println!("{}", claim.result().await?);
    worker.shutdown().await
}
