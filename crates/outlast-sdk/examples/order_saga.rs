//! An order that undoes its steps if a later one fails.
//!
//! `cargo run -p outlast-sdk --example order_saga [ADDRESS]`

use outlast_sdk::{ActivityContext, Client, Context, Error, Result};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
struct Order {
    item: String,
    cents: u64,
}

async fn order(ctx: Context, order: Order) -> Result<String> {
    ctx.saga(async |saga| {
        saga.on_failure(ctx.activity(release, &order));
        ctx.activity(reserve, &order).await?;
        saga.on_failure(ctx.activity(refund, &order));
        ctx.activity(charge, &order).await?;
        ctx.activity(ship, &order).await
    })
    .await
}

async fn reserve(_: ActivityContext, order: Order) -> Result<()> {
    println!("reserved the {}", order.item);
    Ok(())
}

async fn release(_: ActivityContext, order: Order) -> Result<()> {
    println!("released the {}", order.item);
    Ok(())
}

async fn charge(ctx: ActivityContext, order: Order) -> Result<()> {
    // A payment provider ignores a second charge with the same key, so a retry is safe.
    println!("charged {} cents with the key {}", order.cents, ctx.idempotency_key());
    Ok(())
}

async fn refund(_: ActivityContext, order: Order) -> Result<()> {
    println!("refunded {} cents", order.cents);
    Ok(())
}

async fn ship(_: ActivityContext, order: Order) -> Result<String> {
    match order.item.as_str() {
        "piano" => Err(Error::new("too heavy to ship").non_retryable()),
        item => Ok(format!("the {item} is on its way")),
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:7233".into());
    let orders = Client::connect(&address).await?.task_queue("orders");
    let worker = orders.worker().workflow(order).activity(reserve).activity(release);
    let worker = worker.activity(charge).activity(refund).activity(ship).spawn();

    for item in ["book", "piano"] {
        let input = Order { item: item.into(), cents: 1200 };
        println!("{:?}", orders.start(order, format!("order-{item}"), input).await?.result().await);
    }
    worker.shutdown().await
}
