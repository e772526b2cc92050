//! An import that resumes from its last heartbeat, whether it fails or its process is killed.
//!
//! `cargo run -p outlast-sdk --example long_activity [ADDRESS]`

use std::time::Duration;

use outlast_sdk::client::WorkflowIdConflictPolicy::UseExisting;
use outlast_sdk::{ActivityContext, Client, Context, Error, Result};

async fn import(ctx: Context, rows: u32) -> Result<()> {
    let call = ctx.activity(import_rows, rows);
    call.start_to_close(Duration::from_hours(6)).heartbeat_timeout(Duration::from_secs(5)).await
}

async fn import_rows(ctx: ActivityContext, rows: u32) -> Result<()> {
    let first = ctx.progress()?.unwrap_or(0);
    println!("attempt {} begins at row {first}", ctx.info().attempt);
    for row in first..rows {
        if row == rows / 2 && ctx.info().attempt == 1 {
            return Err(Error::new("lost the database"));
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
        ctx.heartbeat(&(row + 1))?;
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:7233".into());
    let imports = Client::connect(&address).await?.task_queue("imports");
    let worker = imports.worker().workflow(import).activity(import_rows).spawn();
    imports.start(import, "import-1", 100).if_running(UseExisting).await?.result().await?;
    worker.shutdown().await
}
