//! How long one fairness key's activity waits on a queue that others have filled.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde_json::json;
use temporalio_protos::temporal::api::{
    command::v1::*, common::v1::Priority, enums::v1::CommandType, taskqueue::v1::TaskQueue,
    workflowservice::v1::*,
};
use tokio::sync::mpsc;
use uuid::Uuid;

use crate::link::{Link, rpc};
use crate::process;

const NAMESPACE: &str = "default";
const ACTIVITIES_PER_WORKFLOW: usize = 1000;
const WORK: Duration = Duration::from_millis(1);

#[derive(clap::Args)]
pub struct Fairness {
    #[arg(long, default_value = "127.0.0.1:7233")]
    address: String,
    #[arg(long)]
    pid: Vec<u32>,
    #[arg(long, default_value = "fairness")]
    task_queue: String,
    /// Activities that are queued before the worker starts.
    #[arg(long, default_value_t = 100_000)]
    backlog: usize,
    /// The keys that they are spread over: bulk-0, bulk-1 and so on.
    #[arg(long, default_value = "1")]
    keys: std::num::NonZeroUsize,
    /// Activities that are timed, one after another.
    #[arg(long, default_value = "200")]
    probes: std::num::NonZeroUsize,
    #[arg(long, default_value = "probe")]
    probe_key: String,
    /// Activities that the worker runs at once.
    #[arg(long, default_value_t = 8)]
    slots: usize,
}

struct Queue {
    link: Link,
    name: Option<TaskQueue>,
    bulk_started: AtomicUsize,
}

impl Fairness {
    pub async fn run(self) -> Result<()> {
        let link = Link::new(&[self.address])?;
        let name = Some(self.task_queue.into());
        let queue = Arc::new(Queue { link, name, bulk_started: 0.into() });
        for first in (0..self.backlog).step_by(ACTIVITIES_PER_WORKFLOW) {
            let numbers = first..self.backlog.min(first + ACTIVITIES_PER_WORKFLOW);
            let keys = numbers.map(|number| format!("bulk-{}", number % self.keys));
            queue.schedule(queue.begin_workflow().await?, "bulk", keys).await?;
        }
        let (arrival, mut arrivals) = mpsc::unbounded_channel();
        for _ in 0..self.slots {
            let queue = queue.clone();
            let arrival = arrival.clone();
            tokio::spawn(async move { arrival.send(queue.work(&arrival).await) });
        }
        let began = Instant::now();
        let mut waits = Vec::new();
        let mut others_started = Vec::new();
        for _ in 0..self.probes.get() {
            let task_token = queue.begin_workflow().await?;
            let asked_at = Instant::now();
            let started_before = queue.bulk_started.load(Relaxed);
            queue.schedule(task_token, "probe", [self.probe_key.clone()].into_iter()).await?;
            let (at, started) = arrivals.recv().await.context("the worker has stopped")??;
            waits.push(at - asked_at);
            others_started.push(started - started_before);
        }
        waits.sort();
        others_started.sort();
        let middle = waits.len() / 2;
        let last = waits.len() - 1;
        let started = queue.bulk_started.load(Relaxed);
        let report = json!({
            "wait_p50_ms": waits[middle].as_secs_f64() * 1e3,
            "wait_max_ms": waits[last].as_secs_f64() * 1e3,
            "others_meanwhile_p50": others_started[middle],
            "others_meanwhile_max": others_started[last],
            "others_per_second": started as f64 / began.elapsed().as_secs_f64(),
            "still_queued": self.backlog - started,
            "server_peak_mib": process::peak_rss_mib(&self.pid),
        });
        println!("{report}");
        Ok(())
    }
}

/// When a probe reached the worker, and how many other activities had by then.
type Arrival = Result<(Instant, usize)>;

impl Queue {
    /// Gives the token of a new workflow's first task.
    async fn begin_workflow(&self) -> Result<Vec<u8>> {
        let id = Uuid::new_v4().to_string();
        let request = StartWorkflowExecutionRequest {
            namespace: NAMESPACE.into(),
            workflow_id: id.clone(),
            workflow_type: Some("gauge".into()),
            task_queue: Some(id.clone().into()),
            request_id: id,
            request_eager_execution: true,
            ..Default::default()
        };
        let task = rpc!(self.link, start_workflow_execution, request).await?.eager_workflow_task;
        Ok(task.context("the start was not eager")?.task_token)
    }

    async fn schedule(
        &self,
        task_token: Vec<u8>,
        kind: &str,
        keys: impl Iterator<Item = String>,
    ) -> Result<()> {
        let commands = keys.enumerate().map(|(id, fairness_key)| {
            let attributes = ScheduleActivityTaskCommandAttributes {
                activity_id: id.to_string(),
                activity_type: Some(kind.into()),
                task_queue: self.name.clone(),
                start_to_close_timeout: Duration::from_secs(3600).try_into().ok(),
                priority: Some(Priority { fairness_key, ..Default::default() }),
                ..Default::default()
            };
            let command_type = CommandType::ScheduleActivityTask.into();
            Command { command_type, attributes: Some(attributes.into()), ..Default::default() }
        });
        let namespace = NAMESPACE.into();
        let commands = commands.collect();
        let request =
            RespondWorkflowTaskCompletedRequest { namespace, task_token, commands, ..Default::default() };
        rpc!(self.link, respond_workflow_task_completed, request).await?;
        Ok(())
    }

    /// Runs activities, and reports each probe's arrival. Returns only an error.
    async fn work(&self, arrival: &mpsc::UnboundedSender<Arrival>) -> Arrival {
        let namespace = NAMESPACE.into();
        let task_queue = self.name.clone();
        let poll = PollActivityTaskQueueRequest { namespace, task_queue, ..Default::default() };
        loop {
            let task = rpc!(self.link, poll_activity_task_queue, poll.clone()).await?;
            match task.activity_type.unwrap_or_default().name.as_str() {
                "probe" => {
                    let _ = arrival.send(Ok((Instant::now(), self.bulk_started.load(Relaxed))));
                }
                "bulk" => {
                    self.bulk_started.fetch_add(1, Relaxed);
                }
                _ => continue,
            }
            tokio::time::sleep(WORK).await;
            let namespace = NAMESPACE.into();
            let task_token = task.task_token;
            let request = RespondActivityTaskCompletedRequest { namespace, task_token, ..Default::default() };
            rpc!(self.link, respond_activity_task_completed, request).await?;
        }
    }
}
