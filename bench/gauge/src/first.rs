//! Waits for a server that is about to be launched, and notes when it has started a workflow.

use std::net::TcpStream;
use std::time::{Duration, Instant, SystemTime};

use anyhow::ensure;
use serde_json::json;
use temporalio_protos::temporal::api::workflowservice::v1::CountWorkflowExecutionsRequest;

use crate::load::{Target, start_request};
use crate::loops::STALL_LIMIT;
use crate::worker::Shape;

/// The runtime's timers cannot be this short, so the thread sleeps.
const CONNECT_INTERVAL: Duration = Duration::from_micros(250);

#[derive(clap::Args)]
pub struct First {
    #[command(flatten)]
    target: Target,
    /// Check afterwards that this many other workflows are running.
    #[arg(long)]
    running: Option<i64>,
}

impl First {
    pub async fn run(self) -> anyhow::Result<()> {
        let idle_worker = self.target.worker(Shape::Sequence(0), false)?;
        let began = Instant::now();
        let mut client = idle_worker.link.client();
        let request = start_request(&idle_worker, self.target.payload);
        while TcpStream::connect(self.target.address[0].as_str()).is_err() {
            ensure!(began.elapsed() < STALL_LIMIT, "no server came");
            std::thread::sleep(CONNECT_INTERVAL);
        }
        client.start_workflow_execution(request).await?;
        let served_at = SystemTime::UNIX_EPOCH.elapsed()?.as_secs_f64();
        if let Some(expected) = self.running {
            let namespace = self.target.namespace;
            let query = "ExecutionStatus = 'Running'".to_owned();
            let request = CountWorkflowExecutionsRequest { namespace, query };
            let others = client.count_workflow_executions(request).await?.into_inner().count - 1;
            ensure!(others == expected, "{others} workflows are running, not {expected}");
        }
        println!("{}", json!({ "served_at": served_at }));
        Ok(())
    }
}
