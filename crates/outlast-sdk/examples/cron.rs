//! A report on each weekday morning, from a schedule. To save you the wait, it is also triggered once.
//!
//! `cargo run -p outlast-sdk --example cron [ADDRESS]`

use std::time::Duration;

use outlast_sdk::client::When;
use outlast_sdk::{Client, Context, Result};

async fn report(ctx: Context, (): ()) -> Result<u32> {
    Ok(ctx.last_result()?.unwrap_or(0) + 1)
}

#[tokio::main]
async fn main() -> Result<()> {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:7233".into());
    let client = Client::connect(&address).await?;
    let reports = client.task_queue("reports");
    let worker = reports.worker().workflow(report).spawn();

    let schedule = client.schedule("mornings");
    let when = When::cron("0 7 * * MON-FRI").time_zone("Europe/Paris");
    schedule.create(when, reports.start(report, "report", ())).await?;
    schedule.trigger().await?;
    let id = loop {
        match schedule.describe().await?.recent_workflow_ids.pop() {
            Some(id) => break id,
            None => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    };
    println!("{id} made report number {}", client.workflow(report, &id).result().await?);

    schedule.delete().await?;
    worker.shutdown().await
}
