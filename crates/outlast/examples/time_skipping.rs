//! Tests a workflow that sleeps for a year, and prints how long that took, from opening the engine on.
//!
//! `cargo run --release --example time_skipping`

use std::time::{Duration, Instant};

use outlast::sdk::{Activity, Context, Result};
use outlast::testing::Environment;

const CHARGE: Activity<u32, String> = Activity::named("charge");

async fn renew(ctx: Context, cents: u32) -> Result<String> {
    ctx.sleep(Duration::from_hours(365 * 24)).await?;
    ctx.activity(CHARGE, cents).await
}

#[tokio::main]
async fn main() -> Result<()> {
    let began = Instant::now();
    let mut env = Environment::new().await;
    let pretend = async |_, cents| Ok(format!("charged {cents} cents"));
    let plans = env.work("plans", |worker| worker.workflow(renew).activity_as(CHARGE, pretend)).await;

    let start = env.now();
    let plan = plans.start(renew, "plan-1", 900).await?;
    let receipt = env.result(&plan).await?;
    let days = env.now().duration_since(start)?.as_secs() / 86_400;
    println!("{receipt} after {days} days, in {:.1?}", began.elapsed());
    Ok(())
}
