//! Fills a namespace with runs, then times lists and counts, and checks how much each finds.

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use anyhow::{Context, ensure};
use serde_json::json;
use temporalio_protos::temporal::api::{
    command::v1::{command::Attributes, *},
    common::v1::{Payload, SearchAttributes, WorkflowExecution},
    enums::v1::{CommandType, IndexedValueType},
    operatorservice::v1::{AddSearchAttributesRequest, operator_service_client::OperatorServiceClient},
    workflowservice::v1::*,
};
use tokio::task::JoinSet;
use uuid::Uuid;

use crate::link::{Link, rpc};

const NAMESPACE: &str = "default";
/// The fill is timed in this many equal parts.
const PARTS: usize = 10;
/// The cases that are also timed in each order.
const SORTED: [&str; 7] = [
    "all",
    "status, running",
    "status, 1%",
    "type, 14%",
    "type, rare",
    "time, newest tenth",
    "type and status",
];

#[derive(clap::Args)]
pub struct Search {
    /// A server on this machine, with no runs yet.
    #[arg(long, default_value = "127.0.0.1:7233")]
    address: String,
    #[arg(long, default_value_t = 1_000_000)]
    runs: usize,
    #[arg(long, default_value_t = 512)]
    concurrency: usize,
    /// Calls for each figure.
    #[arg(long, default_value_t = 7)]
    rounds: usize,
}

// What run number `n` is like.

fn workflow_id(n: usize) -> String {
    // Scattered, as random ids are.
    Uuid::from_u128((n as u128).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835)).to_string()
}

fn workflow_type(n: usize) -> String {
    if n % 5000 == 1 { "Rare".to_owned() } else { format!("Type{}", n % 7) }
}

fn customer(n: usize) -> String {
    format!("customer-{}", n % 997)
}

fn task_queue(n: usize) -> String {
    if n % 5000 == 2 { "rare".to_owned() } else { format!("queue-{}", n % 3) }
}

fn status(n: usize) -> &'static str {
    match n % 100 {
        0..10 => "Running",
        10 => "Failed",
        _ => "Completed",
    }
}

impl Search {
    pub async fn run(self) -> anyhow::Result<()> {
        let link = Arc::new(Link::new(std::slice::from_ref(&self.address))?);
        let began = Instant::now();
        let part_starts_ns = self.fill(&link).await?;
        let runs = self.runs;
        let part_size = self.runs / PARTS;
        let mut figures = Vec::new();
        let matching = |is_match: &dyn Fn(usize) -> bool| (0..runs).filter(|n| is_match(*n)).count();
        let with_status = |name| (format!("ExecutionStatus = '{name}'"), matching(&|n| status(n) == name));
        let with_type = |name| (format!("WorkflowType = '{name}'"), matching(&|n| workflow_type(n) == name));
        let on_queue = |name| (format!("TaskQueue = '{name}'"), matching(&|n| task_queue(n) == name));
        let with_run_id = async |n| anyhow::Ok((format!("RunId = '{}'", run_id(&link, n).await?), 1));
        let unsorted = [
            ("all", (String::new(), runs)),
            ("status, most runs", with_status("Completed")),
            ("status, running", with_status("Running")),
            ("status, 1%", with_status("Failed")),
            ("type, 14%", with_type("Type3")),
            ("type, rare", with_type("Rare")),
            ("id", (format!("WorkflowId = '{}'", workflow_id(runs / 2)), 1)),
            (
                "time, newest tenth",
                (format!("StartTime >= {}", part_starts_ns[PARTS - 1]), runs - (PARTS - 1) * part_size),
            ),
            ("time, oldest tenth", (format!("StartTime < {}", part_starts_ns[1]), part_size)),
            (
                "time, closed in the middle",
                (
                    format!("CloseTime BETWEEN {} AND {}", part_starts_ns[4], part_starts_ns[5]),
                    matching(&|n| n / part_size == 4 && status(n) != "Running"),
                ),
            ),
            (
                "custom keyword",
                ("Customer = 'customer-5'".to_owned(), matching(&|n| customer(n) == "customer-5")),
            ),
            (
                "type and status",
                (
                    "WorkflowType = 'Type3' AND ExecutionStatus = 'Failed'".to_owned(),
                    matching(&|n| workflow_type(n) == "Type3" && status(n) == "Failed"),
                ),
            ),
            ("run id, open", with_run_id(0).await?),
            ("run id, closed", with_run_id(runs - 1).await?),
            ("task queue, a third", on_queue("queue-1")),
            ("task queue, rare", on_queue("rare")),
            ("no index, no match", ("HistoryLength > 1000".to_owned(), 0)),
        ];
        let mut cases = Vec::from_iter(unsorted.iter().map(|(name, case)| (name.to_string(), case.clone())));
        for order in ["StartTime", "StartTime DESC", "Customer", "Customer DESC"] {
            for (name, (filter, expected)) in unsorted.iter().filter(|(name, _)| SORTED.contains(name)) {
                cases
                    .push((format!("{name}, by {order}"), (format!("{filter} ORDER BY {order}"), *expected)));
            }
        }
        let fill_seconds = began.elapsed().as_secs();
        for (name, (query, expected)) in cases {
            let mut row = vec![json!(name), json!(expected)];
            for page_size in [100, 1000] {
                let namespace = NAMESPACE.to_owned();
                let query = query.clone();
                let request =
                    ListWorkflowExecutionsRequest { namespace, query, page_size, ..Default::default() };
                let list = async || {
                    Ok(rpc!(link, list_workflow_executions, request.clone()).await?.executions.len())
                };
                row.push(json!(
                    self.median_ms(expected.min(page_size as usize), list).await.context(name.clone())?
                ));
            }
            row.push(json!(self.count_ms(&link, &query, expected).await.context(name)?));
            figures.push(row);
        }
        let groups_ms = self.count_ms(&link, "GROUP BY ExecutionStatus", runs).await?;
        println!(
            "{}",
            json!({ "fill_seconds": fill_seconds, "cases": figures, "group_by_status_ms": groups_ms })
        );
        Ok(())
    }

    /// Gives the time, in nanoseconds, before each part.
    async fn fill(&self, link: &Arc<Link>) -> anyhow::Result<Vec<u128>> {
        ensure!(
            self.runs >= PARTS && self.runs.is_multiple_of(PARTS),
            "--runs must be a multiple of {PARTS}"
        );
        let search_attributes = [("Customer".to_owned(), IndexedValueType::Keyword.into())].into();
        let mut operator = OperatorServiceClient::connect(format!("http://{}", self.address)).await?;
        operator
            .add_search_attributes(AddSearchAttributesRequest {
                search_attributes,
                namespace: NAMESPACE.into(),
            })
            .await?;
        let mut part_starts_ns = Vec::new();
        let part_size = self.runs / PARTS;
        for start in (0..self.runs).step_by(part_size) {
            part_starts_ns.push(SystemTime::UNIX_EPOCH.elapsed()?.as_nanos());
            let mut loops = JoinSet::new();
            for first in start..start + self.concurrency {
                let link = link.clone();
                let share = (first..start + part_size).step_by(self.concurrency);
                loops.spawn(async move {
                    for n in share {
                        store(&link, n).await?;
                    }
                    anyhow::Ok(())
                });
            }
            loops.join_all().await.into_iter().collect::<anyhow::Result<()>>()?;
            eprintln!("stored {} runs", start + part_size);
        }
        Ok(part_starts_ns)
    }

    async fn count_ms(&self, link: &Link, query: &str, expected: usize) -> anyhow::Result<f64> {
        let request = CountWorkflowExecutionsRequest { namespace: NAMESPACE.into(), query: query.into() };
        let count = async || Ok(rpc!(link, count_workflow_executions, request.clone()).await?.count as usize);
        self.median_ms(expected, count).await
    }

    async fn median_ms(
        &self,
        expected: usize,
        call: impl AsyncFn() -> anyhow::Result<usize>,
    ) -> anyhow::Result<f64> {
        let mut times = Vec::new();
        for _ in 0..self.rounds.max(1) {
            let began = Instant::now();
            // The link would go on retrying a query that the server stops for being slow.
            let found = tokio::time::timeout(std::time::Duration::from_secs(60), call()).await??;
            times.push(began.elapsed());
            ensure!(found == expected, "found {found} runs, not {expected}");
        }
        times.sort();
        Ok(times[times.len() / 2].as_secs_f64() * 1e3)
    }
}

async fn run_id(link: &Link, n: usize) -> anyhow::Result<String> {
    let execution = Some(WorkflowExecution { workflow_id: workflow_id(n), run_id: String::new() });
    let request = DescribeWorkflowExecutionRequest { namespace: NAMESPACE.into(), execution };
    let info = rpc!(link, describe_workflow_execution, request).await?.workflow_execution_info;
    Ok(info.and_then(|info| info.execution).context("a description names no run")?.run_id)
}

/// A run that is to close starts eagerly, so that two calls are enough.
async fn store(link: &Link, n: usize) -> anyhow::Result<()> {
    let metadata = [("encoding".to_owned(), b"json/plain".to_vec())].into();
    let customer = Payload { metadata, data: json!(customer(n)).to_string().into(), ..Default::default() };
    let request = StartWorkflowExecutionRequest {
        namespace: NAMESPACE.into(),
        workflow_id: workflow_id(n),
        workflow_type: Some(workflow_type(n).into()),
        task_queue: Some(task_queue(n).into()),
        workflow_task_timeout: std::time::Duration::from_secs(120).try_into().ok(),
        request_id: Uuid::new_v4().to_string(),
        request_eager_execution: status(n) != "Running",
        search_attributes: Some(SearchAttributes { indexed_fields: [("Customer".into(), customer)].into() }),
        ..Default::default()
    };
    let Some(task) = rpc!(link, start_workflow_execution, request).await?.eager_workflow_task else {
        return Ok(());
    };
    let (kind, attributes) = if status(n) == "Failed" {
        let failed = FailWorkflowExecutionCommandAttributes { failure: Some(Default::default()) };
        (CommandType::FailWorkflowExecution, Attributes::FailWorkflowExecutionCommandAttributes(failed))
    } else {
        let completed = Attributes::CompleteWorkflowExecutionCommandAttributes(Default::default());
        (CommandType::CompleteWorkflowExecution, completed)
    };
    let completion = RespondWorkflowTaskCompletedRequest {
        namespace: NAMESPACE.into(),
        task_token: task.task_token,
        commands: vec![Command {
            command_type: kind.into(),
            attributes: Some(attributes),
            ..Default::default()
        }],
        ..Default::default()
    };
    rpc!(link, respond_workflow_task_completed, completion).await?;
    Ok(())
}
