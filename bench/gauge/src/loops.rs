//! Closed loops: each begins its next iteration when its last has ended.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::task::JoinSet;

/// Calls are retried without end, so a server that has died shows only as a wait this long.
pub const STALL_LIMIT: Duration = Duration::from_secs(60);

/// Each loop gives how long its iterations took.
pub type Loops = JoinSet<Result<Vec<Duration>>>;

pub fn spawn<F: Future<Output = Result<()>> + Send + 'static>(
    in_flight: usize,
    should_continue: impl Fn() -> bool + Send + Sync + 'static,
    iteration: impl Fn() -> F + Send + Sync + 'static,
) -> Loops {
    let should_continue = Arc::new(should_continue);
    let iteration = Arc::new(iteration);
    let mut loops = Loops::new();
    for _ in 0..in_flight {
        let should_continue = should_continue.clone();
        let iteration = iteration.clone();
        loops.spawn(async move {
            let mut times = Vec::new();
            while should_continue() {
                let began = Instant::now();
                iteration().await?;
                times.push(began.elapsed());
            }
            anyhow::Ok(times)
        });
    }
    loops
}

pub async fn join(mut loops: Loops) -> Result<Vec<Duration>> {
    let mut times = Vec::new();
    while let Some(finished) = loops.join_next().await {
        times.extend(finished??);
    }
    Ok(times)
}

/// Says yes `count` times.
pub fn quota(count: usize) -> impl Fn() -> bool + Send + Sync + 'static {
    let taken = AtomicUsize::new(0);
    move || taken.fetch_add(1, Relaxed) < count
}

/// Runs `count` iterations in all.
pub async fn repeat<F: Future<Output = Result<()>> + Send + 'static>(
    count: usize,
    in_flight: usize,
    iteration: impl Fn() -> F + Send + Sync + 'static,
) -> Result<()> {
    let timed = move || {
        let work = tokio::time::timeout(STALL_LIMIT, iteration());
        async move { work.await.context("a call stalled")? }
    };
    join(spawn(in_flight, quota(count), timed)).await.map(drop)
}
