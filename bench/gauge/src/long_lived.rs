//! Sends signals or updates to workflows that stay open, each in turn, and reports what one costs.
//!
//! The workflows are named after `--name`, so that a later call can go on with them.

use std::collections::HashSet;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use prost::Message;
use serde_json::json;
use temporalio_protos::temporal::api::{
    command::v1::{Command, ContinueAsNewWorkflowExecutionCommandAttributes, command::Attributes},
    common::v1::WorkflowExecution,
    enums::v1::{CommandType, TaskQueueKind, UpdateWorkflowExecutionLifecycleStage as Stage},
    protocol::v1::Message as ProtocolMessage,
    taskqueue::v1::{StickyExecutionAttributes, TaskQueue},
    update::v1 as update,
    workflowservice::v1::*,
};
use uuid::Uuid;

use crate::link::{Link, rpc};
use crate::load::Target;
use crate::neighbour::signal_request;
use crate::{loops, process};

#[derive(clap::Args)]
pub struct LongLived {
    #[command(flatten)]
    target: Target,
    #[arg(long)]
    name: String,
    #[arg(long, default_value_t = 200)]
    workflows: usize,
    /// Start the workflows first.
    #[arg(long)]
    start: bool,
    /// Have the workflows continue as new first.
    #[arg(long)]
    continue_as_new: bool,
    /// Messages for each workflow.
    #[arg(long, default_value_t = 0)]
    each: usize,
    /// Send updates, and not signals.
    #[arg(long)]
    updates: bool,
    /// Run no worker, so that only the signals themselves are measured.
    #[arg(long, conflicts_with_all = ["updates", "continue_as_new"])]
    no_worker: bool,
}

struct Driver {
    options: LongLived,
    link: Link,
    queue: TaskQueue,
    sticky: TaskQueue,
    /// The runs that are to continue as new at their next task.
    to_continue: Mutex<HashSet<String>>,
}

impl LongLived {
    pub async fn run(self) -> Result<()> {
        let queue = TaskQueue::from(self.name.clone());
        let sticky = TaskQueue {
            name: format!("{}-sticky", self.name),
            kind: TaskQueueKind::Sticky.into(),
            normal_name: self.name.clone(),
        };
        let link = Link::new(&self.target.address)?;
        let driver = Arc::new(Driver { options: self, link, queue, sticky, to_continue: Default::default() });
        let LongLived { target, workflows, each, .. } = &driver.options;
        for _ in (0..target.pollers).filter(|_| !driver.options.no_worker) {
            tokio::spawn(driver.clone().poll(driver.queue.clone()));
            tokio::spawn(driver.clone().poll(driver.sticky.clone()));
        }
        if driver.options.start {
            driver.in_turn(1, Driver::start).await?;
        }
        if driver.options.continue_as_new {
            driver.in_turn(1, Driver::continue_as_new).await?;
        }

        let events_before = driver.count_events().await?;
        let cpu_before = process::cpu_ms(&target.pid);
        if driver.options.updates {
            driver.in_turn(*each, Driver::update).await?;
        } else {
            driver.in_turn(*each, Driver::signal).await?;
        }
        let cpu_ms = process::cpu_ms(&target.pid) - cpu_before;

        let (messages, events) = (workflows * each, driver.count_events().await? - events_before);
        ensure!(events >= messages, "{messages} messages have left only {events} events");
        println!(
            "{}",
            json!({ "messages": messages, "server_cpu_us_each": 1e3 * cpu_ms / messages.max(1) as f64 })
        );
        Ok(())
    }
}

impl Driver {
    /// Goes round the workflows, `rounds` times.
    async fn in_turn<F: Future<Output = Result<()>> + Send + 'static>(
        self: &Arc<Self>,
        rounds: usize,
        act: fn(Arc<Self>, WorkflowExecution) -> F,
    ) -> Result<()> {
        let (driver, turn) = (self.clone(), AtomicUsize::new(0));
        let iteration = move || act(driver.clone(), driver.workflow(turn.fetch_add(1, Relaxed)));
        loops::repeat(rounds * self.options.workflows, self.options.target.concurrency, iteration).await
    }

    fn workflow(&self, turn: usize) -> WorkflowExecution {
        let workflow_id = format!("{}-{}", self.options.name, turn % self.options.workflows);
        WorkflowExecution { workflow_id, run_id: String::new() }
    }

    fn namespace(&self) -> String {
        self.options.target.namespace.clone()
    }

    async fn start(self: Arc<Self>, workflow: WorkflowExecution) -> Result<()> {
        let request = StartWorkflowExecutionRequest {
            namespace: self.namespace(),
            workflow_id: workflow.workflow_id,
            workflow_type: Some("LongLived".to_owned().into()),
            task_queue: Some(self.queue.clone()),
            request_id: Uuid::new_v4().to_string(),
            ..Default::default()
        };
        rpc!(self.link, start_workflow_execution, request).await?;
        Ok(())
    }

    async fn continue_as_new(self: Arc<Self>, workflow: WorkflowExecution) -> Result<()> {
        let (run_id, _) = self.await_idle(&workflow).await?;
        self.to_continue.lock().unwrap().insert(run_id.clone());
        self.clone().signal(workflow.clone()).await?;
        ensure!(self.await_idle(&workflow).await?.0 != run_id, "{run_id} has not continued as new");
        Ok(())
    }

    async fn signal(self: Arc<Self>, workflow: WorkflowExecution) -> Result<()> {
        rpc!(self.link, signal_workflow_execution, signal_request(&self.namespace(), Some(workflow))).await?;
        Ok(())
    }

    async fn update(self: Arc<Self>, workflow: WorkflowExecution) -> Result<()> {
        let request = UpdateWorkflowExecutionRequest {
            namespace: self.namespace(),
            workflow_execution: Some(workflow),
            wait_policy: Some(update::WaitPolicy { lifecycle_stage: Stage::Completed.into() }),
            request: Some(update::Request {
                meta: Some(update::Meta { update_id: Uuid::new_v4().to_string(), ..Default::default() }),
                input: Some(update::Input { name: "update".into(), ..Default::default() }),
                ..Default::default()
            }),
            ..Default::default()
        };
        let outcome = rpc!(self.link, update_workflow_execution, request).await?.outcome;
        ensure!(outcome == Some(success()), "an update ended in {outcome:?}");
        Ok(())
    }

    /// In the current runs.
    async fn count_events(&self) -> Result<usize> {
        let mut events = 0;
        for turn in 0..self.options.workflows {
            let workflow = self.workflow(turn);
            let idle = tokio::time::timeout(loops::STALL_LIMIT, self.await_idle(&workflow));
            events += idle.await.context("a workflow task stalled")??.1;
        }
        Ok(events)
    }

    /// Waits until the worker, if there is one, has no task of the workflow. Gives the run's id and number of events.
    async fn await_idle(&self, workflow: &WorkflowExecution) -> Result<(String, usize)> {
        let request = DescribeWorkflowExecutionRequest {
            namespace: self.namespace(),
            execution: Some(workflow.clone()),
        };
        loop {
            let described = rpc!(self.link, describe_workflow_execution, request.clone()).await?;
            if self.options.no_worker || described.pending_workflow_task.is_none() {
                let info = described.workflow_execution_info.unwrap_or_default();
                return Ok((info.execution.unwrap_or_default().run_id, info.history_length as usize));
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    async fn poll(self: Arc<Self>, queue: TaskQueue) {
        let poll = PollWorkflowTaskQueueRequest {
            namespace: self.namespace(),
            task_queue: Some(queue),
            ..Default::default()
        };
        loop {
            match rpc!(self.link, poll_workflow_task_queue, poll.clone()).await {
                Ok(task) if task.task_token.is_empty() => {}
                Ok(task) => drop(tokio::spawn(self.clone().complete(task))),
                Err(status) => return eprintln!("poll refused: {status}"),
            }
        }
    }

    async fn complete(self: Arc<Self>, task: PollWorkflowTaskQueueResponse) {
        let run_id = task.workflow_execution.unwrap_or_default().run_id;
        let continuation = self.to_continue.lock().unwrap().contains(&run_id).then(|| Command {
            command_type: CommandType::ContinueAsNewWorkflowExecution.into(),
            attributes: Some(Attributes::ContinueAsNewWorkflowExecutionCommandAttributes(
                ContinueAsNewWorkflowExecutionCommandAttributes::default(),
            )),
            ..Default::default()
        });
        let completion = RespondWorkflowTaskCompletedRequest {
            namespace: self.namespace(),
            task_token: task.task_token,
            commands: continuation.into_iter().collect(),
            messages: task.messages.iter().flat_map(answers_to).collect(),
            sticky_attributes: Some(StickyExecutionAttributes {
                worker_task_queue: Some(self.sticky.clone()),
                schedule_to_start_timeout: Duration::from_secs(5).try_into().ok(),
            }),
            ..Default::default()
        };
        if let Err(status) = rpc!(self.link, respond_workflow_task_completed, completion).await {
            eprintln!("completion refused: {status}");
        }
    }
}

fn success() -> update::Outcome {
    update::Outcome { value: Some(update::outcome::Value::Success(Default::default())) }
}

/// Accepts an update, and completes it.
fn answers_to(request: &ProtocolMessage) -> [ProtocolMessage; 2] {
    let update_id = &request.protocol_instance_id;
    let acceptance =
        update::Acceptance { accepted_request_message_id: request.id.clone(), ..Default::default() };
    let meta = Some(update::Meta { update_id: update_id.clone(), ..Default::default() });
    let response = update::Response { meta, outcome: Some(success()) };
    [("Acceptance", acceptance.encode_to_vec()), ("Response", response.encode_to_vec())].map(
        |(kind, value)| {
            let mut answer = ProtocolMessage {
                id: format!("{update_id}/{kind}"),
                protocol_instance_id: update_id.clone(),
                ..Default::default()
            };
            let body = answer.body.insert(Default::default());
            body.type_url = format!("type.googleapis.com/temporal.api.update.v1.{kind}");
            body.value = value;
            answer
        },
    )
}
