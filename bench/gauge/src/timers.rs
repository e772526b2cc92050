//! Many timers fall due together, while other workflows are timed.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, ensure};
use serde_json::json;

use crate::load::{Target, execute, round};
use crate::worker::Shape;
use crate::{loops, process};

const OTHERS_IN_FLIGHT: usize = 16;

#[derive(clap::Args)]
pub struct Timers {
    #[command(flatten)]
    target: Target,
    #[arg(long)]
    count: usize,
    /// Seconds until they are due. All must have been set by then.
    #[arg(long)]
    due_in: u64,
}

impl Timers {
    pub async fn run(self) -> anyhow::Result<()> {
        let wanted = SystemTime::now() + Duration::from_secs(self.due_in);
        let sleepers = self.target.worker(Shape::WakeAt(wanted), false)?;
        let others = self.target.worker(Shape::Sequence(3), false)?;
        sleepers.spawn_pollers(self.target.pollers);
        others.spawn_pollers(self.target.pollers);
        self.target.park(&sleepers, self.count, true).await?;
        sleepers.await_tasks(self.count as u64).await?;
        let wait = wanted.duration_since(SystemTime::now()).context("the timers were not all set in time")?;
        tokio::time::sleep(wait).await;

        // One task sets a workflow's timer, and another ends the workflow.
        let began = Instant::now();
        let tasks = 2 * self.count as u64;
        let watched = sleepers.clone();
        let runner = others.clone();
        let payload = self.target.payload;
        let meanwhile = loops::spawn(
            OTHERS_IN_FLIGHT,
            move || watched.tasks_done.load(Relaxed) < tasks,
            move || execute(runner.clone(), payload, false),
        );
        sleepers.await_tasks(tasks).await?;
        let latencies = tokio::time::timeout(loops::STALL_LIMIT, loops::join(meanwhile)).await??;
        let seconds = began.elapsed().as_secs_f64();
        let timers = sleepers.fired_timers();

        let after = |time: SystemTime, earlier: SystemTime| time.duration_since(earlier).unwrap_or_default();
        let in_seconds = |span: Option<Duration>| round(span.unwrap_or_default().as_secs_f64());
        let early = timers.iter().filter(|&&(due, fired)| fired < due.max(wanted)).count();
        let report = json!({
            "fired": timers.len(),
            "early": early,
            "due_within_seconds": in_seconds(timers.iter().map(|&(due, _)| after(due, wanted)).max()),
            "latest_by_seconds": in_seconds(timers.iter().map(|&(due, fired)| after(fired, due)).max()),
            "all_ended_in_seconds": round(seconds),
            "others_per_second": round(latencies.len() as f64 / seconds),
            "others_max_seconds": in_seconds(latencies.iter().copied().max()),
            "server_peak_mib": round(process::peak_rss_mib(&self.target.pid)),
        });
        println!("{report}");
        ensure!(timers.len() == self.count && early == 0, "{} fired, {early} of them early", timers.len());
        let violations = sleepers.violations.load(Relaxed) + others.violations.load(Relaxed);
        ensure!(violations == 0, "the server broke a promise");
        Ok(())
    }
}
