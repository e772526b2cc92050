//! Many clients signal one workflow that has no worker.

use std::sync::Arc;
use std::time::Instant;

use anyhow::ensure;
use serde_json::json;
use temporalio_protos::temporal::api::workflowservice::v1::*;

use crate::link::{Link, rpc};
use crate::load::{Target, round, start};
use crate::loops;
use crate::neighbour::signal_request;
use crate::worker::Shape;

/// The workflow's start, and the scheduling of its first task.
const OTHER_EVENTS: i64 = 2;

#[derive(clap::Args)]
pub struct Signals {
    #[command(flatten)]
    target: Target,
    #[arg(long)]
    count: usize,
}

impl Signals {
    pub async fn run(self) -> anyhow::Result<()> {
        let idle_worker = self.target.worker(Shape::Sequence(0), false)?;
        let clients = self.target.concurrency;
        let (execution, input) = start(&idle_worker, self.target.payload, false).await?;
        let link = Arc::new(Link::new(&vec![self.target.address[0].clone(); clients])?);
        let namespace = self.target.namespace.clone();
        let to = Some(execution);
        let describe =
            DescribeWorkflowExecutionRequest { namespace: namespace.clone(), execution: to.clone() };
        let signal = move || {
            let link = link.clone();
            let mut request = signal_request(&namespace, to.clone());
            request.input.clone_from(&input);
            async move {
                rpc!(link, signal_workflow_execution, request).await?;
                anyhow::Ok(())
            }
        };
        let began = Instant::now();
        loops::repeat(self.count, clients, signal).await?;
        let seconds = began.elapsed().as_secs_f64();

        let info =
            rpc!(idle_worker.link, describe_workflow_execution, describe).await?.workflow_execution_info;
        let recorded = info.unwrap_or_default().history_length - OTHER_EVENTS;
        ensure!(recorded == self.count as i64, "the history has {recorded} signals of {}", self.count);
        println!("{}", json!({ "signals": recorded, "seconds": round(seconds) }));
        Ok(())
    }
}
