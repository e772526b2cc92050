//! The Rust worker that `bench/sdk_cpu.py` measures: `bench_worker ADDRESS QUEUE`.

use outlast_sdk::{ActivityContext, Client, Context, Error, Result};

async fn three_steps(ctx: Context, mut number: u64) -> Result<u64> {
    for _ in 0..3 {
        number = ctx.activity(increment, number).await?;
    }
    Ok(number)
}

async fn increment(_: ActivityContext, number: u64) -> Result<u64> {
    Ok(number + 1)
}

#[tokio::main]
async fn main() -> Result<()> {
    let [_, address, queue] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err(Error::new("usage: bench_worker ADDRESS QUEUE"));
    };
    Client::connect(address)
        .await?
        .task_queue(queue)
        .worker()
        .workflow(three_steps)
        .activity(increment)
        .run()
        .await
}
