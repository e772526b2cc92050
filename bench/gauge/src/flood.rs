//! An open loop: starts arrive at a fixed rate whatever the server says, and none is sent twice.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::ensure;
use prost::Message;
use serde_json::{Value, json};
use temporalio_protos::temporal::api::common::v1::WorkflowExecution;
use temporalio_protos::temporal::api::workflowservice::v1::StartWorkflowExecutionResponse;
use tokio::task::JoinSet;
use tonic::Code;

use crate::load::{Target, register, round, start_request, verify};
use crate::process;
use crate::raw_client::RawClient;
use crate::worker::{Shape, Worker};

const TICK: Duration = Duration::from_millis(4);
/// Throughput is also reported for the worst stretch of this length.
const STRETCH: Duration = Duration::from_secs(5);
/// How long calls and workflows get to end once the flood has stopped.
const GRACE: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub struct Flood {
    #[command(flatten)]
    target: Target,
    /// Starts a second.
    #[arg(long)]
    rate: f64,
    #[arg(long, default_value_t = 10)]
    seconds: u64,
    /// First register the namespace, to keep closed workflows for this many seconds.
    #[arg(long)]
    retention: Option<u64>,
}

/// What became of the calls of one kind.
#[derive(Default)]
pub struct Counts {
    pub accepted: AtomicU64,
    refused: AtomicU64,
    pub failed: AtomicU64,
    /// Of accepted starts, the workflows that were seen to end.
    pub finished: AtomicU64,
}

impl Counts {
    pub fn record<T>(&self, answer: Result<T, Code>) -> Option<T> {
        let count = match &answer {
            Ok(_) => &self.accepted,
            Err(Code::ResourceExhausted) => &self.refused,
            Err(_) => &self.failed,
        };
        count.fetch_add(1, Relaxed);
        answer.ok()
    }

    pub fn report(&self) -> Value {
        json!({ "accepted": self.accepted, "refused": self.refused, "failed": self.failed })
    }
}

/// Makes `rate` calls a second until `end`, and waits for them all.
pub async fn offer<F>(rate: f64, end: Instant, mut call: impl FnMut() -> F) -> anyhow::Result<()>
where
    F: Future<Output = anyhow::Result<()>> + Send + 'static,
{
    let began = Instant::now();
    let mut calls = JoinSet::new();
    let mut made = 0;
    while Instant::now() < end {
        let due = (began.elapsed().as_secs_f64() * rate) as u64;
        for _ in made..due {
            calls.spawn(call());
        }
        made = due;
        while let Some(done) = calls.try_join_next() {
            done??;
        }
        tokio::time::sleep(TICK).await;
    }
    while let Ok(Some(done)) = tokio::time::timeout_at((end + GRACE).into(), calls.join_next()).await {
        done??;
    }
    ensure!(calls.is_empty(), "{} calls or workflows never ended", calls.len());
    Ok(())
}

pub fn execute_if_accepted(
    starts: &RawClient,
    worker: Arc<Worker>,
    bytes: usize,
    counts: Arc<Counts>,
) -> impl Future<Output = anyhow::Result<()>> + use<> {
    let request = start_request(&worker, bytes);
    let answer = starts.call(&request);
    let workflow_id = request.workflow_id;
    let input = request.input;
    async move {
        if let Some(started) = counts.record(answer.await) {
            let run_id = StartWorkflowExecutionResponse::decode(started)?.run_id;
            // Boxed, so that the many that are refused stay small.
            Box::pin(verify(&worker, WorkflowExecution { workflow_id, run_id }, input)).await?;
            counts.finished.fetch_add(1, Relaxed);
        }
        Ok(())
    }
}

impl Flood {
    pub async fn run(self) -> anyhow::Result<()> {
        let worker = self.target.worker(Shape::Sequence(3), false)?;
        if let Some(seconds) = self.retention {
            register(&worker.link, &worker.namespace, Duration::from_secs(seconds)).await?;
        }
        let starts = RawClient::connect(&self.target.address[0], "StartWorkflowExecution").await?;
        worker.spawn_pollers(self.target.pollers);
        tokio::time::sleep(Duration::from_millis(500)).await;

        let counts = Arc::new(Counts::default());
        let began = Instant::now();
        let end = began + Duration::from_secs(self.seconds);
        let start = || execute_if_accepted(&starts, worker.clone(), self.target.payload, counts.clone());
        let watch = async {
            let mut at = began;
            let mut finished = 0;
            let mut worst_rate = f64::INFINITY;
            while at < end {
                let until = end.min(at + STRETCH);
                tokio::time::sleep_until(until.into()).await;
                let before = finished;
                finished = counts.finished.load(Relaxed);
                worst_rate = worst_rate.min((finished - before) as f64 / (until - at).as_secs_f64());
                at = until;
            }
            (finished, worst_rate)
        };
        let (offered, (finished_in_time, worst_rate)) = tokio::join!(offer(self.rate, end, start), watch);
        let violations = worker.violations.load(Relaxed);
        let report = json!({
            "starts": counts.report(),
            "verified": counts.finished,
            "per_second": round(finished_in_time as f64 / self.seconds as f64),
            "worst_stretch_per_second": round(worst_rate),
            "drained_in_seconds": round(end.elapsed().as_secs_f64()),
            "server_peak_mib": round(process::peak_rss_mib(&self.target.pid)),
            "retried_calls": worker.link.retries,
            "violations": violations,
        });
        println!("{report}");
        offered?;
        ensure!(violations == 0 && counts.failed.load(Relaxed) == 0, "the server broke a promise");
        Ok(())
    }
}
