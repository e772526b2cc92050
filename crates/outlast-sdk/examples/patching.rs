//! Changes a workflow, and checks the change against a history that the old code made.
//!
//! `cargo run -p outlast-sdk --example patching [ADDRESS]`

use outlast_sdk::{ActivityContext, Client, Context, Replayer, Result};

async fn signup(ctx: Context, (): ()) -> Result<()> {
    ctx.activity(welcome, ()).await
}

async fn careless(ctx: Context, (): ()) -> Result<()> {
    ctx.activity(verify, ()).await?;
    ctx.activity(welcome, ()).await
}

async fn careful(ctx: Context, (): ()) -> Result<()> {
    if ctx.patched("verify-first") {
        ctx.activity(verify, ()).await?;
    }
    ctx.activity(welcome, ()).await
}

async fn verify(_: ActivityContext, (): ()) -> Result<()> {
    Ok(())
}

async fn welcome(_: ActivityContext, (): ()) -> Result<()> {
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:7233".into());
    let signups = Client::connect(&address).await?.task_queue("signups");
    let worker = signups.worker().workflow(signup).activity(welcome).spawn();
    let run = signups.start(signup, "signup-1", ()).await?;
    run.result().await?;

    let history = run.history().await?;
    println!("careless: {:?}", Replayer::new().workflow_as(signup, careless).replay(history.clone()).await);
    println!("careful: {:?}", Replayer::new().workflow_as(signup, careful).replay(history).await);
    worker.shutdown().await
}
