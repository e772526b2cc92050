//! One namespace floods starts, signals, slow searches, queries and a batch, while another's calls are timed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::ensure;
use serde_json::{Value, json};
use temporalio_protos::temporal::api::{
    batch::v1::BatchOperationSignal,
    command::v1::{Command, CompleteWorkflowExecutionCommandAttributes},
    common::v1::WorkflowExecution,
    enums::v1::CommandType,
    query::v1::WorkflowQuery,
    workflowservice::v1::{start_batch_operation_request::Operation, *},
};
use tokio::task::JoinSet;
use uuid::Uuid;

use crate::flood::{Counts, execute_if_accepted, offer};
use crate::link::{Link, rpc};
use crate::load::{Target, register, round};
use crate::process;
use crate::raw_client::RawClient;
use crate::worker::Shape;

const QUIET: &str = "quiet";
/// Between the quiet namespace's workflows.
const PAUSE: Duration = Duration::from_millis(20);
/// No index serves it, so it reads every run.
const SLOW_SEARCH: &str = "TaskQueue = 'other'";

#[derive(clap::Args)]
pub struct Neighbour {
    #[command(flatten)]
    target: Target,
    /// Runs that are stored first, to be signalled, queried and searched. They have no worker.
    #[arg(long, default_value_t = 200_000)]
    stored: usize,
    /// Starts a second, and as many signals. Searches and queries each come at a hundredth of this.
    #[arg(long, default_value_t = 5000.0)]
    rate: f64,
    #[arg(long, default_value_t = 30)]
    seconds: u64,
}

fn stored(number: usize) -> Option<WorkflowExecution> {
    Some(WorkflowExecution { workflow_id: format!("stored-{number}"), run_id: String::new() })
}

fn start_request(namespace: &str, workflow_id: String, queue: &str) -> StartWorkflowExecutionRequest {
    StartWorkflowExecutionRequest {
        namespace: namespace.into(),
        workflow_id,
        workflow_type: Some(queue.into()),
        task_queue: Some(queue.to_owned().into()),
        request_id: Uuid::new_v4().to_string(),
        ..Default::default()
    }
}

pub fn signal_request(namespace: &str, to: Option<WorkflowExecution>) -> SignalWorkflowExecutionRequest {
    SignalWorkflowExecutionRequest {
        namespace: namespace.into(),
        workflow_execution: to,
        signal_name: "signal".into(),
        request_id: Uuid::new_v4().to_string(),
        ..Default::default()
    }
}

impl Neighbour {
    pub async fn run(self) -> anyhow::Result<()> {
        let link = Arc::new(Link::new(&self.target.address)?);
        let namespace = &self.target.namespace;
        self.prepare(&link).await?;
        let worker = self.target.worker(Shape::Sequence(3), false)?;
        worker.spawn_pollers(self.target.pollers);

        let start_client = RawClient::connect(&self.target.address[0], "StartWorkflowExecution").await?;
        let signal_client = RawClient::connect(&self.target.address[0], "SignalWorkflowExecution").await?;
        let end = Instant::now() + Duration::from_secs(self.seconds);
        let addresses = self.target.address.clone();
        // The quiet calls have their own thread, or they would time this driver's backlog and not the server's.
        let quiet = std::thread::spawn(move || time_quiet_calls(&addresses, end));
        let [starts, signals, searches, queries]: [Arc<Counts>; 4] = Default::default();
        let any_stored = || stored(Uuid::new_v4().as_u128() as usize % self.stored);
        macro_rules! flood {
            ($rate:expr, $counts:ident, $method:ident, $request:expr) => {
                offer($rate, end, || {
                    let mut client = link.client();
                    let counts = $counts.clone();
                    let request = $request;
                    async move {
                        counts.record(client.$method(request).await.map_err(|status| status.code()));
                        Ok(())
                    }
                })
            };
        }
        let start =
            || execute_if_accepted(&start_client, worker.clone(), self.target.payload, starts.clone());
        let signal = || {
            let answer = signal_client.call(&signal_request(namespace, any_stored()));
            let counts = signals.clone();
            async move {
                counts.record(answer.await);
                Ok(())
            }
        };
        // Without a deadline, the searches in line at the end would take minutes.
        let search = || {
            let namespace = namespace.clone();
            let query = SLOW_SEARCH.into();
            let mut request = tonic::Request::new(CountWorkflowExecutionsRequest { namespace, query });
            request.set_timeout(Duration::from_secs(20));
            request
        };
        let query = || QueryWorkflowRequest {
            namespace: namespace.clone(),
            execution: any_stored(),
            query: Some(WorkflowQuery { query_type: "state".into(), ..Default::default() }),
            ..Default::default()
        };
        tokio::try_join!(
            offer(self.rate, end, start),
            offer(self.rate, end, signal),
            flood!(self.rate / 100.0, searches, count_workflow_executions, search()),
            flood!(self.rate / 100.0, queries, query_workflow, query()),
        )?;
        let batch = DescribeBatchOperationRequest { namespace: namespace.clone(), job_id: "flood".into() };
        let report = json!({
            "quiet": quiet.join().expect("it does not panic")?,
            "flood": {
                "starts": starts.report(),
                "signals": signals.report(),
                "searches": searches.report(),
                "queries": queries.report(),
            },
            "batch_operations": rpc!(link, describe_batch_operation, batch).await?.complete_operation_count,
            "server_peak_mib": round(process::peak_rss_mib(&self.target.pid)),
        });
        println!("{report}");
        ensure!(worker.violations.load(Relaxed) == 0, "the server broke a promise");
        Ok(())
    }

    /// Registers the quiet namespace, fills the other, and starts its batch.
    async fn prepare(&self, link: &Arc<Link>) -> anyhow::Result<()> {
        const LOOPS: usize = 256;
        register(link, QUIET, Duration::from_secs(86_400)).await?;
        let mut loops = JoinSet::new();
        for first in 0..LOOPS {
            let link = link.clone();
            let namespace = self.target.namespace.clone();
            let count = self.stored;
            loops.spawn(async move {
                for execution in (first..count).step_by(LOOPS).filter_map(stored) {
                    let request = start_request(&namespace, execution.workflow_id, "stored");
                    rpc!(link, start_workflow_execution, request).await?;
                }
                anyhow::Ok(())
            });
        }
        loops.join_all().await.into_iter().collect::<anyhow::Result<()>>()?;
        let signal = BatchOperationSignal { signal: "batch".into(), ..Default::default() };
        let batch = StartBatchOperationRequest {
            namespace: self.target.namespace.clone(),
            visibility_query: "WorkflowType = 'stored'".into(),
            job_id: "flood".into(),
            reason: "flood".into(),
            max_operations_per_second: 1e6,
            operation: Some(Operation::SignalOperation(signal)),
            ..Default::default()
        };
        rpc!(link, start_batch_operation, batch).await?;
        Ok(())
    }
}

/// Takes one workflow after another through its life. No call is retried, and one that fails ends the run.
#[tokio::main(flavor = "current_thread")]
async fn time_quiet_calls(addresses: &[String], end: Instant) -> anyhow::Result<Value> {
    let link = Link::new(addresses)?;
    let mut times = BTreeMap::<_, Vec<_>>::new();
    macro_rules! timed {
        ($method:ident, $request:expr) => {{
            let began = Instant::now();
            let answer = link.client().$method($request).await?.into_inner();
            for name in [stringify!($method), "all"] {
                times.entry(name).or_default().push(began.elapsed().as_secs_f64() * 1e3);
            }
            answer
        }};
    }
    macro_rules! quiet {
        ($request:ident { $($field:ident: $value:expr),* }) => {{
            #[allow(clippy::needless_update)]
            let request = $request { namespace: QUIET.into(), $($field: $value,)* ..Default::default() };
            request
        }};
    }
    while Instant::now() < end {
        let workflow_id = Uuid::new_v4().to_string();
        let query = format!("WorkflowId = '{workflow_id}'");
        let started = timed!(start_workflow_execution, start_request(QUIET, workflow_id.clone(), QUIET));
        let run = Some(WorkflowExecution { workflow_id, run_id: started.run_id });
        timed!(signal_workflow_execution, signal_request(QUIET, run.clone()));
        timed!(
            describe_workflow_execution,
            quiet!(DescribeWorkflowExecutionRequest { execution: run.clone() })
        );
        let poll = quiet!(PollWorkflowTaskQueueRequest { task_queue: Some(QUIET.to_owned().into()) });
        let task_token = timed!(poll_workflow_task_queue, poll).task_token;
        let commands = vec![Command {
            command_type: CommandType::CompleteWorkflowExecution.into(),
            attributes: Some(CompleteWorkflowExecutionCommandAttributes::default().into()),
            ..Default::default()
        }];
        let completion =
            quiet!(RespondWorkflowTaskCompletedRequest { task_token: task_token, commands: commands });
        timed!(respond_workflow_task_completed, completion);
        timed!(get_workflow_execution_history, quiet!(GetWorkflowExecutionHistoryRequest { execution: run }));
        let listed = timed!(list_workflow_executions, quiet!(ListWorkflowExecutionsRequest { query: query }));
        ensure!(listed.executions.len() == 1, "a list missed a quiet workflow");
        tokio::time::sleep(PAUSE).await;
    }
    let figures = times.into_iter().map(|(name, mut times)| {
        times.sort_by(f64::total_cmp);
        let at = |share: f64| round(times[((times.len() - 1) as f64 * share).ceil() as usize]);
        (name, json!({ "calls": times.len(), "p50_ms": at(0.5), "p99_ms": at(0.99), "max_ms": at(1.0) }))
    });
    Ok(figures.collect())
}
