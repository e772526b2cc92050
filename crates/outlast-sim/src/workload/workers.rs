//! Workers: they poll, run workflows and activities, and in a storm misbehave.

use std::time::Duration;

use outlast_proto::api::*;
use prost::{Message, Name};
use tonic::Code::{InvalidArgument, NotFound};

use super::api::{attempt, call, message, request, send};
use super::{QUEUE, failure, payloads, queue, span, versions, workflow};
use crate::checks::ledger::{self, Effect};
use crate::checks::{answers, dispatch};
use crate::dice::{self, chance, pick, strikes, tag, uses};
use crate::journal::ensure;
use crate::world::executor::Process;

pub fn start(place: usize) -> Process {
    let name = tag("worker");
    let process = Process::new(name.clone());
    let sticky = if uses("sticky queue", 1.0) { name } else { String::new() };
    versions::assign(process, place);
    let options = || versions::options(process);
    // With pollers to spare, a node lends more than its borrower needs.
    let pollers = || if uses("many pollers", 0.5) { fastrand::u8(3..7) } else { 1 };
    for name in [QUEUE, &sticky].into_iter().filter(|name| !name.is_empty()) {
        let kind = if name == QUEUE { TaskQueueKind::Normal } else { TaskQueueKind::Sticky };
        let task_queue = Some(message!(TaskQueue { name: name.to_owned(), kind: kind.into() }));
        let request = request!(PollWorkflowTaskQueueRequest { task_queue, deployment_options: options() });
        for _ in 0..pollers() {
            let sticky = sticky.clone();
            let work = move |task| do_workflow_task(task, sticky.clone());
            process.spawn(poll(TaskQueueType::Workflow, name.to_owned(), request.clone(), work));
        }
    }
    for _ in 0..pollers() + fastrand::u8(..2) {
        let request = request!(PollActivityTaskQueueRequest {
            task_queue: queue(QUEUE),
            deployment_options: options()
        });
        process.spawn(poll(TaskQueueType::Activity, QUEUE.to_owned(), request, do_activity));
    }
    process.spawn(poll(
        TaskQueueType::Nexus,
        QUEUE.to_owned(),
        request!(PollNexusTaskQueueRequest { task_queue: queue(QUEUE), deployment_options: options() }),
        super::operations::do_task,
    ));
    process
}

async fn poll<Task, Work>(kind: TaskQueueType, queue: String, request: impl Name, work: impl Fn(Task) -> Work)
where
    Task: Message + Default,
    Work: Future<Output = ()> + 'static,
{
    // A slow worker lets a backlog build up.
    let pause_ms = pick([1, 1, 50, 400]);
    loop {
        let answer = tokio::select! {
            biased;
            answer = attempt::<_, Task>(&request, Duration::from_secs(12)) => answer,
            never = dispatch::watch_backlog(kind, &queue) => never,
        };
        match answer.map(|answer| answer.result) {
            Some(Ok(task)) if task.encoded_len() > 0 => Process::current().spawn(work(task)),
            Some(result) => ensure!(result.is_ok(), "a poll gets {:?}", result.err()),
            None => dice::wait(200..2000).await,
        }
        dice::wait(0..pause_ms).await;
    }
}

/// The pages from `next_page_token` on.
pub async fn fetch_history(
    workflow_execution: &WorkflowExecution,
    next_page_token: Vec<u8>,
) -> Option<Vec<HistoryEvent>> {
    let mut request = request!(GetWorkflowExecutionHistoryRequest {
        execution: Some(workflow_execution.clone()),
        next_page_token
    });
    let mut events = Vec::new();
    loop {
        let answer = call::<GetWorkflowExecutionHistoryResponse>(&request).await?;
        answer.judge(&workflow_execution.workflow_id, |execution, tick, result| {
            let is_gone = execution.run(&workflow_execution.run_id).is_some_and(|run| !run.at(tick).is_kept);
            result.is_ok() || is_gone && result.err() == Some(NotFound)
        });
        let page = answer.result.ok()?;
        events.extend(page.history.unwrap_or_default().events);
        request.next_page_token = page.next_page_token;
        if request.next_page_token.is_empty() {
            return Some(events);
        }
    }
}

/// In a storm, a worker may answer late or not at all. Returns whether the task is still to be answered.
pub async fn delay_or_drop() -> bool {
    if strikes("worker answers late", 0.04) {
        dice::wait(500..6000).await;
    }
    !strikes("worker drops a task", 0.03)
}

pub async fn do_workflow_task(task: PollWorkflowTaskQueueResponse, sticky: String) {
    let mut next = Some(task);
    while let Some(task) = next {
        next = answer_workflow_task(task, &sticky).await;
    }
}

/// Gives the next task, if it came with the response.
async fn answer_workflow_task(
    mut task: PollWorkflowTaskQueueResponse,
    sticky: &str,
) -> Option<PollWorkflowTaskQueueResponse> {
    let workflow_execution = task.workflow_execution.clone()?;
    let task_token = task.task_token.clone();
    let id = &workflow_execution.workflow_id;
    if task.query.is_none() {
        dispatch::note_received(&workflow_execution.run_id, task.started_event_id);
    }
    let mut events = task.history.take().unwrap_or_default().events;
    if !task.next_page_token.is_empty() {
        events.extend(fetch_history(&workflow_execution, task.next_page_token.clone()).await?);
    }
    let ends_at = events.last().map(|event| event.event_id);
    ensure!(
        task.query.is_some() || ends_at == Some(task.started_event_id),
        "a task of {id} ends at {ends_at:?}"
    );
    // A real worker has the earlier events in its cache. This worker reads them from the ledger.
    let seen =
        answers::history(&workflow_execution, &events).unwrap_or(task.previous_started_event_id as usize);
    // A sticky query brings no events to say when it was made.
    if !events.is_empty() {
        versions::check_task(&workflow_execution, seen);
    }
    let (signals, (mut commands, messages)) = ledger::read(id, |execution| {
        let history = execution.run(&workflow_execution.run_id)?.events.get(..seen)?;
        let decision = task.query.is_none().then(|| workflow::decide(&task, history));
        let commands_and_messages = decision.map(|it| (it.commands, it.messages)).unwrap_or_default();
        Some((ledger::count_signals(history), commands_and_messages))
    })?;
    let answered = QueryResultType::Answered.into();
    let answer = payloads(&answers::query_answer(&workflow_execution.run_id, signals));

    dice::wait(0..pick([2, 2, 300])).await;
    if !delay_or_drop().await {
        return None;
    }
    if task.query.is_some() {
        let (completed_type, query_result) = (answered, answer);
        send(
            &request!(RespondQueryTaskCompletedRequest { task_token, completed_type, query_result }),
            &[NotFound],
        )
        .await;
        return None;
    }
    if strikes("worker fails a workflow task", 0.05) {
        send(
            &request!(RespondWorkflowTaskFailedRequest { task_token, failure: failure("a bug") }),
            &[NotFound],
        )
        .await;
        return None;
    }
    let is_bad = strikes("worker sends a bad command", 0.05);
    if is_bad {
        commands.insert(fastrand::usize(..commands.len().max(1)), workflow::bad_command());
    }
    let result = message!(WorkflowQueryResult { result_type: answered, answer });
    let stickiness = StickyExecutionAttributes {
        worker_task_queue: queue(sticky),
        schedule_to_start_timeout: span(200..2000),
    };
    let request = request!(RespondWorkflowTaskCompletedRequest {
        task_token,
        commands,
        messages,
        identity: tag("decision"),
        deployment_options: versions::options(Process::current()),
        versioning_behavior: versions::behavior(),
        query_results: task.queries.into_keys().map(|id| (id, result.clone())).collect(),
        sticky_attributes: (!sticky.is_empty()).then_some(stickiness),
        return_new_workflow_task: uses("next task in the response", 0.7),
        force_create_new_workflow_task: uses("workflow task heartbeat", 0.05),
    });
    let response = complete(id, &request, is_bad).await;
    if strikes("worker answers twice", 0.05) {
        complete(id, &request, is_bad).await;
    }
    let response = response?;
    for task in response.activity_tasks {
        Process::current().spawn(do_activity(task));
    }
    response.workflow_task
}

async fn complete(
    workflow_id: &str,
    request: &RespondWorkflowTaskCompletedRequest,
    is_bad: bool,
) -> Option<RespondWorkflowTaskCompletedResponse> {
    let answer = call(request).await?;
    let effect = Effect::TaskCompletion(request.identity.clone());
    let is_overtaken = answer.result.as_ref().is_err_and(|status| status.message() == "UnhandledCommand");
    answer.judge(workflow_id, |execution, _, result| match result {
        Ok(_) => !is_bad && (request.commands.is_empty() || execution.took(&effect).is_some()),
        Err(InvalidArgument) => (is_bad || is_overtaken) && execution.took(&effect).is_none(),
        Err(code) => code == NotFound,
    });
    answer.result.ok()
}

async fn do_activity(task: PollActivityTaskQueueResponse) {
    let Some(WorkflowExecution { workflow_id, run_id }) = task.workflow_execution.clone() else {
        return super::standalones::do_task(task).await;
    };
    let task_token = task.task_token;
    let activity_id = task.activity_id;
    let identity = tag("attempt");
    let is_own = |event: &EventKind| match event {
        EventKind::ActivityTaskScheduledEventAttributes(scheduled) => scheduled.activity_id == activity_id,
        _ => false,
    };
    let is_stored =
        ledger::read(&workflow_id, |execution| execution.run(&run_id).is_some_and(|run| run.has(is_own)));
    ensure!(
        is_stored && task.input == payloads("1"),
        "{workflow_id} hands out {activity_id}, which is not stored"
    );
    versions::check_activity(&workflow_id, &run_id, is_own);
    if !run_attempt(task_token.clone()).await {
        return;
    }
    let effect = Effect::ActivityCompletion(identity.clone());
    let by_token = request!(RespondActivityTaskCompletedRequest { task_token, identity: identity.clone() });
    let by_id =
        request!(RespondActivityTaskCompletedByIdRequest { workflow_id, run_id, activity_id, identity });
    let completions = if strikes("worker answers twice", 0.05) { 2 } else { 1 };
    for _ in 0..completions {
        let answer =
            if uses("completion by id", 0.2) { call::<()>(&by_id).await } else { call(&by_token).await };
        let Some(answer) = answer else { return };
        answer.judge(&by_id.workflow_id, |execution, _, result| match result {
            Ok(()) => execution.took_in(&effect, &by_id.run_id),
            Err(code) => code == NotFound,
        });
    }
}

/// Heartbeats, and may cancel, fail or drop the attempt. Returns whether the caller is to complete it.
pub async fn run_attempt(task_token: Vec<u8>) -> bool {
    let heartbeat = request!(RecordActivityTaskHeartbeatRequest {
        task_token: task_token.clone(),
        details: payloads("1")
    });
    for _ in 0..pick([0, 0, 1, 3]) {
        dice::wait(0..400).await;
        let answer = call::<RecordActivityTaskHeartbeatResponse>(&heartbeat).await;
        if answer.is_some_and(|answer| answer.result.is_ok_and(|it| it.cancel_requested)) {
            send(&request!(RespondActivityTaskCanceledRequest { task_token }), &[NotFound]).await;
            return false;
        }
    }
    if !delay_or_drop().await {
        return false;
    }
    if chance(0.25) {
        send(
            &request!(RespondActivityTaskFailedRequest { task_token, failure: failure("declined") }),
            &[NotFound],
        )
        .await;
        return false;
    }
    true
}
