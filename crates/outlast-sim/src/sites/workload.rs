//! Clients and workers that call either cluster, and never learn which is active.
//!
//! A parent runs an activity, a timer and a child, continues as new, and does the first two again. A child in the
//! neighbouring namespace also signals its parent.

use std::time::Duration;

use futures_util::future::{join_all, join3};
use outlast_core::replication::ReplicationRole;
use outlast_history::OwnerKind;
use outlast_proto::api::*;
use outlast_proto::token::TaskToken;
use prost::{Message, Name};

use super::NEIGHBOUR;
use super::checks::{self, Promise};
use crate::dice::{self, pick, tag, uses};
use crate::journal::{self, ensure, note};
use crate::workload::api::{attempt_at, call, message, request};
use crate::workload::{NAMESPACE, QUEUE, queue, retry_policy, span};
use crate::world::clock;
use crate::world::executor::Process;

const POLL: Duration = Duration::from_secs(8);
/// The queue, and the start of the id, of runs that no worker serves.
pub const IDLE: &str = "idle";

pub fn has_neighbour() -> bool {
    dice::is_on("second namespace")
}

fn start_request() -> StartWorkflowExecutionRequest {
    request!(StartWorkflowExecutionRequest {
        workflow_id: tag("order"),
        request_id: tag("start"),
        workflow_type: Some("parent".into()),
        task_queue: queue(QUEUE),
        workflow_task_timeout: span(1000..4000),
        workflow_id_reuse_policy: WorkflowIdReusePolicy::RejectDuplicate.into(),
    })
}

/// Leaves the first copy something to do. Idle runs never change, so only the copy brings them to the standby.
pub async fn before_replication() {
    for _ in 0..fastrand::u8(..3) {
        start_once(Some(0), &start_request()).await;
    }
    for _ in 0..fastrand::u8(..5) {
        let workflow_id = tag(IDLE);
        for _ in 0..pick([1, 1, 3]) {
            let replace = StartWorkflowExecutionRequest {
                workflow_id_reuse_policy: WorkflowIdReusePolicy::AllowDuplicate.into(),
                workflow_id_conflict_policy: WorkflowIdConflictPolicy::TerminateExisting.into(),
                ..idle_start_request(workflow_id.clone())
            };
            start_once(Some(0), &replace).await;
        }
    }
}

fn idle_start_request(workflow_id: String) -> StartWorkflowExecutionRequest {
    StartWorkflowExecutionRequest { workflow_id, task_queue: queue(IDLE), ..start_request() }
}

/// Gives the run's workflow id.
pub async fn start_idle_run(site: Option<usize>) -> Option<String> {
    let start = idle_start_request(tag(IDLE));
    start_once(site, &start).await.map(|()| start.workflow_id)
}

/// Gives nothing unless the run is known to have started.
async fn start_once(site: Option<usize>, start: &StartWorkflowExecutionRequest) -> Option<()> {
    let started: StartWorkflowExecutionResponse = attempt_at(site, start, POLL).await?.result.ok()?;
    checks::promise(Promise::Run(started.run_id));
    Some(())
}

/// The batch is slow, so that failovers fall within it.
async fn run_batch() {
    let started = join_all((0..fastrand::u8(3..12)).map(|_| start_idle_run(None))).await;
    let target = |business_id| message!(Execution { business_id });
    let terminate = start_batch_operation_request::Operation::TerminationOperation(Default::default());
    let start = request!(StartBatchOperationRequest {
        job_id: tag("batch"),
        reason: "they are idle".to_owned(),
        target_executions: started.into_iter().flatten().map(target).collect(),
        max_operations_per_second: pick([0.4, 1.0]),
        operation: Some(terminate),
    });
    call::<()>(&start).await;
}

pub async fn clients(length: Duration) {
    let until = clock::elapsed() + length;
    let client = async |_| {
        while clock::elapsed() < until {
            order().await;
            dice::wait(0..3000).await;
        }
    };
    let others = async {
        if uses("schedule", 0.7) {
            create_schedule().await;
        }
        dice::wait(0..length.as_millis() as u64).await;
        if uses("standalone activity", 0.7) {
            let start = request!(StartActivityExecutionRequest {
                activity_id: tag("errand"),
                request_id: tag("start"),
                activity_type: Some("errand".to_owned().into()),
                task_queue: queue(QUEUE),
                start_to_close_timeout: span(1000..3000),
            });
            let answer = call::<StartActivityExecutionResponse>(&start).await;
            if let Some(started) = answer.and_then(|answer| answer.result.ok()) {
                checks::promise(Promise::Run(started.run_id));
            }
        }
    };
    let batch = async {
        if uses("batch", 1.0) {
            dice::wait(0..1000).await;
            run_batch().await;
        }
    };
    join3(join_all((0..fastrand::u8(1..3)).map(client)), others, batch).await;
}

async fn order() -> Option<()> {
    let start = start_request();
    let started: StartWorkflowExecutionResponse = call(&start).await?.result.ok()?;
    checks::promise(Promise::Run(started.run_id));
    for _ in 0..fastrand::u8(..5) {
        dice::wait(0..pick([20, 1500])).await;
        let workflow_execution =
            Some(WorkflowExecution { workflow_id: start.workflow_id.clone(), run_id: String::new() });
        let signal_name = tag("signal");
        let request_id = tag("request");
        let signal = request!(SignalWorkflowExecutionRequest { workflow_execution, signal_name, request_id });
        call::<()>(&signal).await?.result.ok()?;
        checks::promise(Promise::Signal(signal.signal_name));
    }
    Some(())
}

async fn create_schedule() {
    let workflow_id = "nightly".to_owned();
    let workflow_type = Some("child".into());
    let workflow =
        message!(NewWorkflowExecutionInfo { workflow_id, workflow_type, task_queue: queue(QUEUE) });
    let schedule = Some(Schedule {
        spec: Some(message!(ScheduleSpec {
            interval: vec![message!(IntervalSpec { interval: span(2000..2001) })]
        })),
        action: Some(ScheduleAction { action: Some(schedule_action::Action::StartWorkflow(workflow)) }),
        policies: Some(message!(SchedulePolicies { overlap_policy: fastrand::i32(1..=6) })),
        state: Some(message!(ScheduleState { limited_actions: true, remaining_actions: 4 })),
    });
    let schedule_id = "nightly".to_owned();
    let request_id = tag("schedule");
    call::<()>(&request!(CreateScheduleRequest { schedule_id, request_id, schedule })).await;
}

/// A worker with no `site` calls either cluster.
#[derive(Clone, Copy)]
struct Worker {
    namespace: &'static str,
    site: Option<usize>,
}

impl Worker {
    async fn poll<Task: Message + Default>(self, request: &impl Name) -> Task {
        let answer = attempt_at(self.site, request, POLL).await;
        answer.and_then(|it| it.result.ok()).unwrap_or_default()
    }

    /// Returns whether the answer is known to have been taken.
    async fn respond(self, request: &impl Name) -> bool {
        let answer = match self.site {
            None => call::<()>(request).await,
            site => attempt_at(site, request, POLL).await,
        };
        answer.is_some_and(|answer| answer.result.is_ok())
    }
}

pub fn start_worker(namespace: &'static str, site: Option<usize>) {
    let worker = Worker { namespace, site };
    Process::WORLD.spawn(async move {
        let poll =
            message!(PollWorkflowTaskQueueRequest { namespace: namespace.into(), task_queue: queue(QUEUE) });
        loop {
            match worker.poll::<PollWorkflowTaskQueueResponse>(&poll).await {
                task if task.task_token.is_empty() => dice::wait(0..500).await,
                task => Process::WORLD.spawn(do_workflow_task(worker, task)),
            }
        }
    });
    Process::WORLD.spawn(async move {
        let poll =
            message!(PollActivityTaskQueueRequest { namespace: namespace.into(), task_queue: queue(QUEUE) });
        loop {
            match worker.poll::<PollActivityTaskQueueResponse>(&poll).await {
                task if task.task_token.is_empty() => dice::wait(0..500).await,
                task => Process::WORLD.spawn(do_activity(worker, task.task_token)),
            }
        }
    });
}

async fn do_activity(worker: Worker, task_token: Vec<u8>) {
    dice::wait(0..pick([10, 900])).await;
    let namespace = worker.namespace.to_owned();
    let identity = tag("completion");
    let done = message!(RespondActivityTaskCompletedRequest { namespace, task_token, identity });
    let is_standalone = TaskToken::decode(&*done.task_token)
        .is_ok_and(|it| OwnerKind::of_token(&it) == OwnerKind::Standalone);
    if worker.respond(&done).await && !is_standalone {
        checks::promise(Promise::Completion(done.identity));
    }
}

/// A signal that a history shows as delivered counts as a promise. Each namespace that a command names exists, though
/// a cluster that took over by force may not have heard of it.
fn check_messages(events: &[HistoryEvent]) {
    use EventKind::*;
    for attributes in events.iter().flat_map(|event| &event.attributes) {
        let has_missed_namespace = match attributes {
            ExternalWorkflowExecutionSignaledEventAttributes(a) => {
                if let Some(SignalExternalWorkflowExecutionInitiatedEventAttributes(initiated)) =
                    &events[a.initiated_event_id as usize - 1].attributes
                {
                    checks::promise(Promise::Signal(initiated.signal_name.clone()));
                }
                let has_crossed = checks::replication_role(0) == Some(ReplicationRole::Standby);
                journal::record_path(
                    "Replication",
                    "namespaces on two clusters exchange messages",
                    has_crossed,
                );
                false
            }
            SignalExternalWorkflowExecutionFailedEventAttributes(a) => {
                a.cause() == SignalExternalWorkflowExecutionFailedCause::NamespaceNotFound
            }
            StartChildWorkflowExecutionFailedEventAttributes(a) => {
                a.cause() == StartChildWorkflowExecutionFailedCause::NamespaceNotFound
            }
            _ => false,
        };
        ensure!(!has_missed_namespace || checks::may_be_forced(), "a message does not find its namespace");
    }
}

#[expect(deprecated, reason = "a command may still name another namespace")]
async fn do_workflow_task(worker: Worker, task: PollWorkflowTaskQueueResponse) {
    let events = task.history.unwrap_or_default().events;
    let run = task.workflow_execution.unwrap_or_default();
    note!("sees {:?}", Vec::from_iter(events.iter().map(HistoryEvent::event_type)));
    check_messages(&events);
    let is_first = |event: &HistoryEvent| match &event.attributes {
        Some(EventKind::WorkflowExecutionStartedEventAttributes(started)) => {
            started.continued_execution_run_id.is_empty()
        }
        _ => false,
    };
    let is_parent = task.workflow_type.is_some_and(|it| it.name == "parent") && is_first(&events[0]);
    let commands = if !events.iter().any(|event| event.event_type() == EventType::TimerStarted) {
        let activity = CommandKind::from(message!(ScheduleActivityTaskCommandAttributes {
            activity_id: "charge".to_owned(),
            activity_type: Some("charge".to_owned().into()),
            task_queue: queue(QUEUE),
            start_to_close_timeout: span(1000..3000),
            retry_policy: retry_policy(0),
        }));
        let timer = message!(StartTimerCommandAttributes {
            timer_id: "wait".to_owned(),
            start_to_fire_timeout: span(1..3000)
        });
        let child = message!(StartChildWorkflowExecutionCommandAttributes {
            namespace: if has_neighbour() && dice::chance(0.6) { NEIGHBOUR } else { NAMESPACE }.to_owned(),
            workflow_id: format!("{}-child", run.workflow_id),
            workflow_type: Some("child".into()),
            workflow_task_timeout: span(1000..4000),
        });
        let parent_id = run.workflow_id.strip_suffix("-child").filter(|_| worker.namespace == NEIGHBOUR);
        let signal = parent_id.map(|id| {
            CommandKind::from(message!(SignalExternalWorkflowExecutionCommandAttributes {
                namespace: NAMESPACE.to_owned(),
                execution: Some(message!(WorkflowExecution { workflow_id: id.to_owned() })),
                signal_name: tag("signal"),
            }))
        });
        let mut commands = vec![activity, timer.into()];
        if is_parent {
            commands.push(child.into());
        }
        commands.extend(signal);
        commands
    } else if !crate::checks::ledger::awaited(&events).is_empty() {
        Vec::new()
    } else if is_parent {
        vec![ContinueAsNewWorkflowExecutionCommandAttributes::default().into()]
    } else {
        vec![CompleteWorkflowExecutionCommandAttributes::default().into()]
    };
    dice::wait(0..pick([5, 700])).await;
    let commands = commands.into_iter().map(|it| message!(Command { attributes: Some(it) })).collect();
    let (namespace, task_token) = (worker.namespace.to_owned(), task.task_token);
    worker.respond(&message!(RespondWorkflowTaskCompletedRequest { namespace, task_token, commands })).await;
}
