//! Clients and workers that call either cluster, and never learn which is active.
//!
//! A parent runs an activity, a timer and a child, continues as new, and does the first two again.

use std::time::Duration;

use futures_util::future::join_all;
use outlast_proto::api::*;

use super::checks::{self, Promise};
use crate::dice::{self, pick, tag, uses};
use crate::journal::note;
use crate::workload::api::{attempt, attempt_at, call, message, request};
use crate::workload::{QUEUE, queue, retry_policy, span};
use crate::world::clock;
use crate::world::executor::Process;

const POLL: Duration = Duration::from_secs(8);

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

/// Leaves the first copy something to do.
pub async fn before_replication() {
    for _ in 0..fastrand::u8(..3) {
        let start = start_request();
        let answer = attempt_at::<_, StartWorkflowExecutionResponse>(Some(0), &start, POLL).await;
        answer.and_then(|it| it.result.ok()).inspect(|it| checks::promise(Promise::Run(it.run_id.clone())));
    }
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
            answer
                .and_then(|it| it.result.ok())
                .inspect(|it| checks::promise(Promise::Run(it.run_id.clone())));
        }
    };
    futures_util::future::join(join_all((0..fastrand::u8(1..3)).map(client)), others).await;
}

async fn order() -> Option<()> {
    let start = start_request();
    let started: StartWorkflowExecutionResponse = call(&start).await?.result.ok()?;
    checks::promise(Promise::Run(started.run_id));
    for _ in 0..fastrand::u8(..5) {
        dice::wait(0..pick([20, 1500])).await;
        let workflow_execution =
            Some(WorkflowExecution { workflow_id: start.workflow_id.clone(), run_id: String::new() });
        let (signal_name, request_id) = (tag("signal"), tag("request"));
        let signal = request!(SignalWorkflowExecutionRequest { workflow_execution, signal_name, request_id });
        call::<()>(&signal).await?.result.ok()?;
        checks::promise(Promise::Signal(signal.signal_name));
    }
    Some(())
}

async fn create_schedule() {
    let (workflow_id, workflow_type) = ("nightly".to_owned(), Some("child".into()));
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
    let (schedule_id, request_id) = ("nightly".to_owned(), tag("schedule"));
    call::<()>(&request!(CreateScheduleRequest { schedule_id, request_id, schedule })).await;
}

pub fn start_worker() {
    Process::WORLD.spawn(async {
        loop {
            let poll = request!(PollWorkflowTaskQueueRequest { task_queue: queue(QUEUE) });
            match attempt::<_, PollWorkflowTaskQueueResponse>(&poll, POLL).await.and_then(|it| it.result.ok())
            {
                Some(task) if !task.task_token.is_empty() => Process::WORLD.spawn(do_workflow_task(task)),
                _ => dice::wait(0..500).await,
            }
        }
    });
    Process::WORLD.spawn(async {
        loop {
            let poll = request!(PollActivityTaskQueueRequest { task_queue: queue(QUEUE) });
            match attempt::<_, PollActivityTaskQueueResponse>(&poll, POLL).await.and_then(|it| it.result.ok())
            {
                Some(task) if !task.task_token.is_empty() => {
                    Process::WORLD.spawn(do_activity(task.task_token))
                }
                _ => dice::wait(0..500).await,
            }
        }
    });
}

async fn do_activity(task_token: Vec<u8>) {
    dice::wait(0..pick([10, 900])).await;
    let done = request!(RespondActivityTaskCompletedRequest { task_token, identity: tag("completion") });
    let is_standalone = <outlast_proto::token::TaskToken as prost::Message>::decode(&*done.task_token)
        .is_ok_and(|it| it.is_standalone());
    if call::<()>(&done).await.is_some_and(|answer| answer.result.is_ok()) && !is_standalone {
        checks::promise(Promise::Completion(done.identity));
    }
}

async fn do_workflow_task(task: PollWorkflowTaskQueueResponse) {
    let (events, run) =
        (task.history.unwrap_or_default().events, task.workflow_execution.unwrap_or_default());
    note!("sees {:?}", Vec::from_iter(events.iter().map(HistoryEvent::event_type)));
    let is_first = |event: &HistoryEvent| matches!(&event.attributes, Some(EventKind::WorkflowExecutionStartedEventAttributes(a)) if a.continued_execution_run_id.is_empty());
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
            workflow_id: format!("{}-child", run.workflow_id),
            workflow_type: Some("child".into()),
            workflow_task_timeout: span(1000..4000),
        });
        Vec::from_iter([activity, timer.into()].into_iter().chain(is_parent.then(|| child.into())))
    } else if !crate::checks::ledger::awaited(&events).is_empty() {
        Vec::new()
    } else if is_parent {
        vec![ContinueAsNewWorkflowExecutionCommandAttributes::default().into()]
    } else {
        vec![CompleteWorkflowExecutionCommandAttributes::default().into()]
    };
    dice::wait(0..pick([5, 700])).await;
    let commands = commands.into_iter().map(|it| message!(Command { attributes: Some(it) })).collect();
    call::<()>(&request!(RespondWorkflowTaskCompletedRequest { task_token: task.task_token, commands }))
        .await;
}
