//! Workflow tasks: scheduling, stickiness, starting, failure and timeouts.
//!
//! A retry (transient task) and a task made only for an update (speculative task) keep their
//! events to themselves until it is certain that they belong in history.

use std::time::Duration;

use bytes::Bytes;
use outlast_proto::api::*;
use outlast_proto::token::{TaskKind, TaskToken};
use prost::Message;

use super::history::event;
use super::{Recorded, Run, Working};
use crate::deployment::VersionQueue;
use crate::failure::shorten;
use crate::metric_event::{MetricEvent, StickyOutcome};
use crate::schema::run::{Sticky, WorkflowTask};
use crate::{Context, Error, EventId, HistorySlice, QueueId, Result, Task, Time, span, validate, wire_span};

/// How long a speculative task waits on the normal queue before a stored one replaces it.
const SPECULATIVE_WAIT: Duration = Duration::from_secs(5);
const BACKOFF_MAX: Duration = Duration::from_secs(10);
const EXTRA_TIMEOUT_MAX: Duration = Duration::from_secs(600);
/// The id of a workflow task in the backlog. An activity's is that of its Scheduled event.
const WORKFLOW_TASK_ID: i64 = 0;
pub(super) const SERVER_IDENTITY: &str = "history-service";

impl WorkflowTask {
    fn is_transient(&self) -> bool {
        !self.unwritten.is_empty() && !self.is_speculative
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum TaskMode {
    Normal,
    /// The task is only for updates, and leaves no events if the worker rejects them all.
    Speculative,
}

/// A workflow or query task, but for the reading of its history.
pub struct StartedWorkflowTask {
    pub token: TaskToken,
    pub response: PollWorkflowTaskQueueResponse,
    pub history: HistorySlice,
    pub unwritten: Bytes,
}

/// `first`, doubled `steps` times. Zero while `steps` is negative.
fn doubling(first: Duration, steps: i32) -> Duration {
    match u32::try_from(steps) {
        Ok(steps) => first * (1 << steps.min(10)),
        Err(_) => Duration::ZERO,
    }
}

impl Run {
    pub fn has_task(&self) -> bool {
        self.is_open() && self.working.task.is_some()
    }

    pub(super) fn running_task(&self) -> Option<&WorkflowTask> {
        self.working.task.as_ref().filter(|task| task.started_id != 0)
    }

    pub(super) fn task_for(&self, token: &TaskToken) -> Result<&WorkflowTask> {
        // An imported history may close its run without ending the task.
        let task = self.running_task().filter(|task| self.is_open() && task.stamp == token.stamp);
        task.ok_or_else(|| Error::not_found("Workflow task not found."))
    }

    pub(super) fn task_mut(&mut self) -> &mut WorkflowTask {
        self.working.task.as_mut().expect("the run has a workflow task")
    }

    pub(super) fn workflow_queue(&self, name: &str) -> QueueId {
        QueueId::new(self.namespace(), TaskQueueType::Workflow, name.to_owned())
    }

    /// Takes the state as arguments, to serve for both ends of a step.
    pub(super) fn queued_task(&self, working: &Working, recorded: &Recorded) -> Option<Task> {
        let task = working.task.as_ref()?;
        let is_waiting = task.started_id == 0 && task.backoff_until.is_none();
        let is_running = recorded.closed_at.is_none() && recorded.pause.is_none();
        (is_waiting && is_running).then(|| Task {
            queue: match task.sticky_queue.as_str() {
                "" => self.normal_queue().in_version_queue(VersionQueue(task.version_queue)),
                sticky => self.workflow_queue(sticky),
            },
            priority: recorded.priority.clone().unwrap_or_default(),
            ready_at: task.scheduled_at,
            id: WORKFLOW_TASK_ID,
            takes_permit: super::concurrency_permit::needs_permit(working, recorded),
        })
    }

    /// The sticky queue on which the task waits, if it does.
    pub fn awaited_sticky_queue(&self) -> Option<QueueId> {
        let task = self.working.task.as_ref().filter(|task| task.started_id == 0)?;
        (!task.sticky_queue.is_empty()).then(|| self.workflow_queue(&task.sticky_queue))
    }

    /// Moves the waiting task to the normal queue, since its worker has gone.
    pub fn skip_sticky_queue(&mut self, cx: &Context) {
        cx.record_metric(MetricEvent::Sticky(StickyOutcome::WorkerGone));
        let task = self.task_mut();
        task.sticky_queue.clear();
        task.claim_by = task.is_speculative.then(|| task.scheduled_at + SPECULATIVE_WAIT);
    }

    pub fn clear_stickiness(&mut self) {
        self.working.sticky = None;
    }

    /// Sees to it that a task is pending, unless the run has yet to wait for its first.
    pub(super) fn ensure_task(&mut self, cx: &Context) {
        if !self.working.awaits_parent && self.recorded.first_task_at.is_none_or(|at| at <= cx.now) {
            self.ensure_task_now(cx);
        }
    }

    pub(super) fn ensure_task_now(&mut self, cx: &Context) {
        if self.is_open() && !self.has_task() && self.recorded.pause.is_none() {
            self.schedule_task(cx, TaskMode::Normal);
        }
    }

    pub(super) fn schedule_task(&mut self, cx: &Context, mode: TaskMode) {
        assert!(self.is_open(), "a workflow task was scheduled in a closed run");
        assert!(self.working.task.is_none(), "a run would have two workflow tasks");
        let attempt = self.working.task_failures.saturating_add(1);
        let is_speculative = mode == TaskMode::Speculative;
        // A task that keeps timing out may simply need longer to replay.
        let extra = doubling(Duration::from_secs(5), attempt - 4).min(EXTRA_TIMEOUT_MAX);
        let backoff = doubling(Duration::from_millis(100), attempt - 3).min(BACKOFF_MAX);
        let sticky = self.working.sticky.clone();
        let normal = self.task_queue().to_owned();
        let task_queue = match &sticky {
            Some(Sticky { queue, .. }) => {
                TaskQueue { name: queue.clone(), kind: TaskQueueKind::Sticky.into(), normal_name: normal }
            }
            None => normal.into(),
        };
        let start_to_close_timeout = wire_span(span(self.origin.started.workflow_task_timeout) + extra);
        let scheduled = WorkflowTaskScheduledEventAttributes {
            task_queue: Some(task_queue),
            start_to_close_timeout,
            attempt,
        };
        let is_unwritten = is_speculative || attempt > 1;
        self.add_task_event(event(cx, scheduled), is_unwritten);
        self.working.awaits_parent = false;
        let task = self.task_mut();
        task.is_speculative = is_speculative;
        task.backoff_until = (!backoff.is_zero()).then(|| cx.now + backoff);
        task.claim_by = is_speculative.then(|| cx.now + SPECULATIVE_WAIT);
        if let Some(sticky) = sticky {
            task.sticky_queue = sticky.queue;
            task.claim_by = Some(cx.now + span(sticky.timeout));
        }
    }

    fn add_task_event(&mut self, mut event: HistoryEvent, is_unwritten: bool) {
        if !is_unwritten {
            self.write(event);
            return;
        }
        event.event_id =
            self.working.task.as_ref().map_or(self.next_event_id().0, |task| task.scheduled_id + 1);
        self.apply(&event);
        self.task_mut().unwritten.push(event);
    }

    /// Puts the task's own events into history, if they are not there yet.
    pub(super) fn write_task_events(&mut self) {
        self.recorded.first_task_at = None;
        let task = self.task_mut();
        task.is_speculative = false;
        for event in std::mem::take(&mut task.unwritten) {
            self.append(&event);
        }
    }

    /// An event from outside is about to be added.
    pub(super) fn make_way_for_event(&mut self) {
        let Some(task) = &self.working.task else { return };
        if task.is_speculative {
            self.write_task_events();
            let task = self.task_mut();
            task.claim_by = task.claim_by.filter(|_| !task.sticky_queue.is_empty());
        } else if task.backoff_until.is_some() {
            self.task_mut().backoff_until = None;
        }
    }

    /// Starts the waiting task. Returns whether it is sticky, so that its worker has the history so far.
    pub fn start_task(&mut self, cx: &Context, identity: &str) -> bool {
        let task = self.working.task.as_ref().expect("the run has a workflow task");
        assert_eq!(task.started_id, 0, "a workflow task was started twice");
        let is_sticky = !task.sticky_queue.is_empty();
        cx.record_metric(MetricEvent::TaskStarted(TaskQueueType::Workflow, cx.now - task.scheduled_at));
        if is_sticky {
            cx.record_metric(MetricEvent::Sticky(StickyOutcome::Hit));
        }
        self.acquire_permit();
        if !is_sticky && self.working.sticky.is_some() {
            self.clear_stickiness();
        }
        if self.task_mut().is_transient() && EventId(self.task_mut().scheduled_id) != self.next_event_id() {
            // New events have taken its ids, and make this a first attempt again.
            self.working.task = None;
            self.working.task_failures = 0;
            self.schedule_task(cx, TaskMode::Normal);
        }
        let reasons = self.reasons_to_continue_as_new(cx);
        let started = WorkflowTaskStartedEventAttributes {
            scheduled_event_id: self.task_mut().scheduled_id,
            identity: identity.to_owned(),
            request_id: cx.new_id(),
            suggest_continue_as_new: !reasons.is_empty(),
            suggest_continue_as_new_reasons: reasons,
            history_size_bytes: self.recorded.history_bytes,
            target_worker_deployment_version_changed: self.note_task_version(cx),
            ..Default::default()
        };
        let is_unwritten = !self.task_mut().unwritten.is_empty();
        self.add_task_event(event(cx, started), is_unwritten);
        let stamp = cx.new_stamp();
        self.task_mut().stamp = stamp;
        self.send_updates(stamp);
        is_sticky
    }

    fn reasons_to_continue_as_new(&self, cx: &Context) -> Vec<i32> {
        use SuggestContinueAsNewReason::*;
        [
            (self.recorded.history_bytes as usize >= cx.limits.history_bytes_suggest, HistorySizeTooLarge),
            (self.next_event_id().0 as usize >= cx.limits.history_events_suggest, TooManyHistoryEvents),
            (self.updates.len() + self.admitted.len() >= cx.limits.updates_suggest, TooManyUpdates),
        ]
        .into_iter()
        .filter_map(|(applies, reason)| applies.then_some(reason.into()))
        .collect()
    }

    /// The running task, for its worker.
    pub fn started_task(&self, is_partial: bool) -> Option<StartedWorkflowTask> {
        let task = self.running_task()?;
        let token = self.token(TaskKind::Workflow, EventId(task.scheduled_id), task.stamp);
        let mut started = self.task_for_worker(token, is_partial);
        started.unwritten = self.unwritten_events();
        started.response.started_event_id = task.started_id;
        started.response.attempt = task.attempt;
        started.response.scheduled_time = task.scheduled_at.wire();
        started.response.started_time = task.started_at.and_then(Time::wire);
        started.response.messages = self.update_messages(task);
        Some(started)
    }

    /// The task that an eager start began, while that attempt lasts.
    pub fn started_eager_task(&self) -> Option<StartedWorkflowTask> {
        // The first task is scheduled by event 2, and started by event 3.
        let is_first = self.running_task()?.started_id == 3;
        if !is_first || !self.origin.started.eager_execution_accepted {
            return None;
        }
        let is_partial = false;
        self.started_task(is_partial)
    }

    pub(super) fn task_for_worker(&self, token: TaskToken, is_partial: bool) -> StartedWorkflowTask {
        let previous = self.previous_started_id();
        let response = PollWorkflowTaskQueueResponse {
            task_token: token.encode_to_vec(),
            workflow_execution: Some(self.execution()),
            workflow_type: self.origin.started.workflow_type.clone(),
            workflow_execution_task_queue: self.origin.started.task_queue.clone(),
            previous_started_event_id: previous.0,
            attempt: 1,
            ..Default::default()
        };
        let first_id = if is_partial { previous + 1 } else { EventId::FIRST };
        let history = self.history_slice(first_id..);
        StartedWorkflowTask { token, response, history, unwritten: Bytes::new() }
    }

    /// The worker reports that it could not run the task.
    #[expect(deprecated, reason = "workers still send their version in these fields")]
    pub fn fail_task(
        &mut self,
        cx: &Context,
        token: &TaskToken,
        mut request: RespondWorkflowTaskFailedRequest,
    ) -> Result<()> {
        validate::length(&cx.limits, "identity", &request.identity)?;
        validate::trim_causes(request.failure.as_mut());
        self.task_for(token)?;
        let cause = request.cause();
        if cause == WorkflowTaskFailedCause::GrpcMessageTooLarge {
            self.terminate_for(cx, "GrpcMessageTooLarge");
            return Ok(());
        }
        // Only the server resets, and replay trusts this cause.
        crate::require!(
            cause != WorkflowTaskFailedCause::ResetWorkflow,
            "cause ResetWorkflow is the server's alone"
        );
        let failed = WorkflowTaskFailedEventAttributes {
            cause: request.cause,
            failure: request.failure.map(|failure| shorten(&failure, cx.limits.payload_bytes)),
            identity: request.identity,
            binary_checksum: request.binary_checksum,
            worker_version: request.worker_version,
            ..Default::default()
        };
        self.end_task_in_failure(cx, failed);
        self.ensure_task(cx);
        Ok(())
    }

    pub(super) fn end_task_in_failure(
        &mut self,
        cx: &Context,
        mut failed: WorkflowTaskFailedEventAttributes,
    ) {
        let task = self.task_mut();
        failed.scheduled_event_id = task.scheduled_id;
        failed.started_event_id = task.started_id;
        cx.record_metric(MetricEvent::TaskFailed(failed.cause()));
        let is_closing = failed.cause() == WorkflowTaskFailedCause::UnhandledCommand;
        self.end_task_badly(event(cx, failed));
        self.working.is_closing = is_closing;
    }

    /// Ends the running task, if there is one, so that the buffer can be flushed.
    pub(super) fn force_task_to_fail(&mut self, cx: &Context) {
        if self.running_task().is_some() {
            let cause = WorkflowTaskFailedCause::ForceCloseCommand.into();
            let identity = SERVER_IDENTITY.to_owned();
            self.end_task_in_failure(
                cx,
                WorkflowTaskFailedEventAttributes { cause, identity, ..Default::default() },
            );
        }
    }

    pub(super) fn time_out_task(&mut self, cx: &Context) {
        let task = self.task_mut();
        let has_started = task.started_id != 0;
        if has_started {
            cx.record_metric(MetricEvent::TaskTimedOut);
        } else if !task.sticky_queue.is_empty() {
            cx.record_metric(MetricEvent::Sticky(StickyOutcome::TimedOut));
        }
        let timed_out = WorkflowTaskTimedOutEventAttributes {
            scheduled_event_id: task.scheduled_id,
            started_event_id: task.started_id,
            timeout_type: if has_started { TimeoutType::StartToClose } else { TimeoutType::ScheduleToStart }
                .into(),
        };
        self.end_task_badly(event(cx, timed_out));
        self.ensure_task(cx);
    }

    /// `ending` is the task's failure or timeout.
    fn end_task_badly(&mut self, ending: HistoryEvent) {
        // A task that no worker got says nothing of the workflow.
        let counts = self.running_task().is_some();
        if counts && self.working.sticky.is_none() {
            self.note_trouble(&ending);
        }
        if self.task_mut().is_transient() {
            self.working.task = None;
        } else {
            self.write_task_events();
            self.write(ending);
        }
        // The task may have been waiting for a signal that was refused.
        self.working.is_closing = false;
        // A sticky worker may only have had stale state, and new events may mend the fault.
        let was_sticky = self.working.sticky.take().is_some();
        let starts_afresh = self.flush() || was_sticky || !counts;
        self.working.task_failures =
            if starts_afresh { 0 } else { self.working.task_failures.saturating_add(1) };
        self.recall_updates();
    }

    /// The task never reached the worker that it was started for.
    pub fn requeue_task(&mut self, cx: &Context, token: &TaskToken) {
        if self.task_for(token).is_ok() {
            self.time_out_task(cx);
        }
    }

    pub(super) fn task_deadline(&self) -> Option<Time> {
        let is_paused = self.recorded.pause.is_some();
        match &self.working.task {
            Some(WorkflowTask { started_at: Some(at), timeout, .. }) => at.deadline(*timeout),
            _ if is_paused || self.working.awaits_parent => None,
            Some(task) => task.backoff_until.or(task.claim_by),
            None => self.recorded.first_task_at,
        }
    }

    pub(super) fn wake_task(&mut self, cx: &Context) {
        match &mut self.working.task {
            None => self.ensure_task(cx),
            Some(task) if task.backoff_until.is_some() => task.backoff_until = None,
            Some(_) => self.time_out_task(cx),
        }
    }

    pub(super) fn on_task_scheduled(
        &mut self,
        id: EventId,
        at: Time,
        scheduled: &WorkflowTaskScheduledEventAttributes,
    ) {
        if id <= self.last_event_id() {
            self.recorded.first_task_at = None;
        }
        self.working.task = Some(WorkflowTask {
            scheduled_id: id.0,
            scheduled_at: at,
            attempt: scheduled.attempt,
            timeout: scheduled.start_to_close_timeout,
            ..Default::default()
        });
    }

    pub(super) fn on_task_started(&mut self, id: EventId, at: Time) {
        if let Some(task) = &mut self.working.task {
            task.started_id = id.0;
            task.started_at = Some(at);
            task.backoff_until = None;
        }
    }

    pub(super) fn on_task_completed(
        &mut self,
        id: EventId,
        at: Time,
        completed: &WorkflowTaskCompletedEventAttributes,
    ) {
        self.working.task = None;
        self.working.task_failures = 0;
        self.working.is_closing = false;
        self.recorded.previous_started_id = completed.started_event_id;
        self.working.trouble = None;
        self.note_reset_point(id, at, completed);
        self.note_build(completed);
        self.adopt_version(completed);
    }
}
