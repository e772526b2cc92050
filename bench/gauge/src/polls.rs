//! Holds polls open on empty queues. None is sent twice, and one that ends is a failure.

use std::time::Duration;

use anyhow::anyhow;
use serde_json::json;
use temporalio_protos::temporal::api::{taskqueue::v1::TaskQueue, workflowservice::v1::*};
use tokio::io::AsyncReadExt;
use tokio::task::JoinSet;

use crate::link::{Link, rpc};
use crate::load::Target;

/// HTTP/2 asks every server to allow this many streams.
const POLLS_PER_CONNECTION: usize = 100;
const POLLS_PER_QUEUE: usize = 10;

#[derive(clap::Args)]
pub struct Polls {
    #[command(flatten)]
    target: Target,
    /// Each gets ten polls.
    #[arg(long)]
    queues: usize,
}

fn queue(number: usize) -> Option<TaskQueue> {
    Some(format!("idle-{number}").into())
}

impl Polls {
    pub async fn run(self) -> anyhow::Result<()> {
        let count = self.queues * POLLS_PER_QUEUE;
        let link = Link::new(&vec![self.target.address[0].clone(); count / POLLS_PER_CONNECTION + 1])?;
        let mut polls = JoinSet::new();
        for number in 0..count {
            let request = PollWorkflowTaskQueueRequest {
                namespace: self.target.namespace.clone(),
                task_queue: queue(number / POLLS_PER_QUEUE),
                identity: number.to_string(),
                ..Default::default()
            };
            let mut client = link.client();
            polls.spawn(async move { client.poll_workflow_task_queue(request).await.map(drop) });
        }
        tokio::select! {
            Some(ended) = polls.join_next() => Err(anyhow!("a poll ended: {ended:?}")),
            held = self.hold(&link) => held,
        }
    }

    /// Each poll has its own identity, so the server's lists of pollers show when all have arrived.
    async fn hold(&self, link: &Link) -> anyhow::Result<()> {
        for number in 0..self.queues {
            let namespace = self.target.namespace.clone();
            let task_queue = queue(number);
            let request = DescribeTaskQueueRequest { namespace, task_queue, ..Default::default() };
            while rpc!(link, describe_task_queue, request.clone()).await?.pollers.len() < POLLS_PER_QUEUE {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        }
        println!("{}", json!({ "open": self.queues * POLLS_PER_QUEUE }));
        tokio::io::stdin().read_to_end(&mut Vec::new()).await?;
        Ok(())
    }
}
