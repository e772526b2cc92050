//! An order that survives `kill -9`, in one process with no server.
//!
//! Run `cargo run --release --example order`, kill it after the charge, and run it again: it resumes,
//! and does not charge again. Name another item for another order. A `piano` is refunded.
//! Its files are `orders.*`, in the current folder.

use std::time::Duration;

use outlast::Embedded;
use outlast::sdk::{ActivityContext, Context, Error, Result};

async fn order(ctx: Context, item: String) -> Result<String> {
    ctx.saga(async |saga| {
        saga.on_failure(ctx.activity(refund, &item));
        ctx.activity(charge, &item).start_to_close(Duration::from_secs(5)).await?;
        ctx.sleep(Duration::from_secs(10)).await?;
        ctx.activity(ship, &item).await
    })
    .await
}

/// A crash between paying and reporting it repeats this step, with the same key.
async fn charge(ctx: ActivityContext, item: String) -> Result<()> {
    if bank(&ctx.idempotency_key().await)? {
        println!("charged for the {item}; it ships in 10 s, so kill me now and run me again");
    }
    Ok(())
}

async fn refund(ctx: ActivityContext, item: String) -> Result<()> {
    if bank(&ctx.idempotency_key().await)? {
        println!("refunded the {item}");
    }
    Ok(())
}

async fn ship(_: ActivityContext, item: String) -> Result<String> {
    match item.as_str() {
        "piano" => Err(Error::new("too heavy to ship").non_retryable()),
        _ => Ok(format!("shipped the {item}")),
    }
}

/// Stands in for a payment provider, which acts only on the first request with each key.
fn bank(key: &str) -> Result<bool> {
    std::fs::create_dir_all("orders.bank")?;
    match std::fs::File::create_new(format!("orders.bank/{key}")) {
        Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => Ok(false),
        created => Ok(created.map(|_| true)?),
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let item = std::env::args().nth(1).unwrap_or("book".into());
    let orders = Embedded::open("orders.db").await?.client().task_queue("orders");
    let worker = orders.worker().workflow(order).activity(charge).activity(refund).activity(ship).spawn();

    let order = orders.start(order, format!("order-{item}"), item).once().await?;
    println!("waiting for {}", order.id());
    println!("{}", order.result().await?);
    worker.shutdown().await
}
