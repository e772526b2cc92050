//! Successors: continue-as-new, workflow retries and cron.

use std::time::Duration;

use outlast_proto::api::{self, *};

use super::commands::{BadCommand, CommandResult, Decision};
use super::history::event;
use super::{Run, start};
use crate::calendar::Cron;
use crate::schema::run::Burst;
use crate::{Context, OwnedRunId, RunId, Time, retry, span, validate, wire_span};

const RUNS_PER_SECOND_MAX: u32 = 100;

impl Run {
    #[expect(deprecated, reason = "workers still read the failure from the event")]
    pub(super) fn continue_as_new(
        &mut self,
        decision: &mut Decision,
        command: ContinueAsNewWorkflowExecutionCommandAttributes,
    ) -> CommandResult {
        let cx = decision.cx;
        let old = &self.origin.started;

        let mut request = StartWorkflowExecutionRequest {
            workflow_id: old.workflow_id.clone(),
            workflow_type: command
                .workflow_type
                .filter(|kind| !kind.name.is_empty())
                .or(old.workflow_type.clone()),
            task_queue: command.task_queue.filter(|queue| !queue.name.is_empty()).or(old.task_queue.clone()),
            workflow_execution_timeout: old.workflow_execution_timeout,
            workflow_run_timeout: timeout_or(command.workflow_run_timeout, old.workflow_run_timeout),
            workflow_task_timeout: timeout_or(command.workflow_task_timeout, old.workflow_task_timeout),
            input: command.input,
            header: command.header,
            memo: command.memo,
            search_attributes: command.search_attributes,
            retry_policy: command.retry_policy,
            cron_schedule: command.cron_schedule,
            continued_failure: command.failure,
            last_completion_result: command.last_completion_result,
            ..Default::default()
        };
        let backoff = validate::duration("backoff_start_interval", command.backoff_start_interval)?;
        self.check_start_command(cx, &mut request)?;
        start::check_sizes(cx, &request).map_err(BadCommand::too_large)?;

        request.completion_callbacks = self.callbacks().cloned().collect();
        let mut next = start::first_attributes(cx, RunId::NONE, request);
        next.initiator =
            if command.initiator == 0 { ContinueAsNewInitiator::Workflow.into() } else { command.initiator };
        self.pass_on_versioning(cx, command.initial_versioning_behavior, &mut next)?;
        let continued = WorkflowExecutionContinuedAsNewEventAttributes {
            initial_versioning_behavior: command.initial_versioning_behavior,
            workflow_type: next.workflow_type.clone(),
            task_queue: next.task_queue.clone(),
            input: next.input.clone(),
            workflow_run_timeout: next.workflow_run_timeout,
            workflow_task_timeout: next.workflow_task_timeout,
            workflow_task_completed_event_id: decision.completed_id.0,
            backoff_start_interval: command.backoff_start_interval,
            initiator: next.initiator,
            failure: next.continued_failure.clone(),
            last_completion_result: next.last_completion_result.clone(),
            header: next.header.clone(),
            memo: next.memo.clone(),
            search_attributes: next.search_attributes.clone(),
            new_execution_run_id: self
                .create_successor(cx, next, backoff, decision.user_metadata.clone())
                .into(),
            ..Default::default()
        };
        self.close(cx, decision.event(continued));
        Ok(())
    }

    /// Checks a command that starts a run in the namespace of `cx`.
    pub(super) fn check_start_command(
        &self,
        cx: &Context,
        request: &mut StartWorkflowExecutionRequest,
    ) -> CommandResult {
        crate::search::normalise(&cx.namespace, &mut request.search_attributes)
            .map_err(|error| BadCommand::because(WorkflowTaskFailedCause::BadSearchAttributes, error))?;
        request.workflow_run_timeout.get_or_insert_default();
        Ok(start::normalise(cx, request)?)
    }

    /// Makes the next cron run, if any, and gives its id.
    pub(super) fn follow_completion(&mut self, cx: &Context, result: &Option<Payloads>) -> OwnedRunId {
        let Some(backoff) = self.cron_backoff(cx) else { return OwnedRunId::default() };
        let next = WorkflowExecutionStartedEventAttributes {
            last_completion_result: result.clone(),
            ..self.repeat(ContinueAsNewInitiator::CronSchedule, 1)
        };
        self.create_successor(cx, next, backoff, None)
    }

    /// Makes the retry or the next cron run, if any, and gives its id.
    pub(super) fn follow_failure(&mut self, cx: &Context, failure: &Failure) -> (RetryState, OwnedRunId) {
        let WorkflowExecutionStartedEventAttributes { retry_policy, attempt, .. } = &self.origin.started;
        let delay =
            retry::delay(retry_policy.as_ref(), *attempt, failure, cx.now, self.recorded.execution_deadline);
        let (retry_state, backoff, mut next) = match (delay, self.cron_backoff(cx)) {
            (Ok(delay), _) => (
                RetryState::InProgress,
                delay,
                self.repeat(ContinueAsNewInitiator::Retry, attempt.saturating_add(1)),
            ),
            (Err(state), Some(backoff)) => {
                (state, backoff, self.repeat(ContinueAsNewInitiator::CronSchedule, 1))
            }
            (Err(state), None) => return (state, OwnedRunId::default()),
        };
        next.continued_failure = Some(failure.clone());
        if retry_state == RetryState::InProgress {
            next.completion_callbacks = self.callbacks().cloned().collect();
        }
        (retry_state, self.create_successor(cx, next, backoff, None))
    }

    /// Event 1 of a retry or a cron run, which begins as this run did.
    fn repeat(
        &self,
        initiator: ContinueAsNewInitiator,
        attempt: i32,
    ) -> WorkflowExecutionStartedEventAttributes {
        let mut next = self.origin.started.clone();
        next.initiator = initiator.into();
        next.attempt = attempt;
        self.repeat_versioning(&mut next);
        next
    }

    fn cron_backoff(&self, cx: &Context) -> Option<Duration> {
        let cron = stored_cron(cx, &self.origin.started.cron_schedule)?;
        let own_time = self.execution_time();
        if cx.now < own_time {
            // A signal-with-start brought this run forward, so its time is still to come.
            return Some(own_time - cx.now);
        }
        Some(Time::from(cron.next_in_series(own_time.into(), cx.now.into())?) - cx.now)
    }

    /// Creates the next run of the chain, to be committed with this one's close. Gives its id.
    fn create_successor(
        &mut self,
        cx: &Context,
        next: WorkflowExecutionStartedEventAttributes,
        backoff: Duration,
        user_metadata: Option<UserMetadata>,
    ) -> OwnedRunId {
        assert!(self.is_open(), "a closed run was given a successor");
        let burst = self.next_burst(cx.now);
        let run_id = OwnedRunId(cx.new_id());
        let old = &self.origin.started;
        let started = WorkflowExecutionStartedEventAttributes {
            original_execution_run_id: run_id.clone().into(),
            first_execution_run_id: old.first_execution_run_id.clone(),
            continued_execution_run_id: self.run_id().into(),
            first_workflow_task_backoff: wire_span(backoff.max(burst.since - cx.now)),
            workflow_execution_expiration_time: self.recorded.execution_deadline.and_then(Time::wire),
            parent_workflow_namespace: old.parent_workflow_namespace.clone(),
            parent_workflow_namespace_id: old.parent_workflow_namespace_id.clone(),
            parent_workflow_execution: old.parent_workflow_execution.clone(),
            parent_initiated_event_id: old.parent_initiated_event_id,
            root_workflow_execution: old.root_workflow_execution.clone(),
            priority: self.recorded.priority.clone(),
            prev_auto_reset_points: self.inherited_reset_points(cx),
            identity: String::new(),
            eager_execution_accepted: false,
            ..next
        };
        let mut run = Run::blank(self.namespace(), run_id.clone());
        run.working.burst = Some(burst);
        run.working.undone.clone_from(&self.working.undone);
        run.working.scheduled_by.clone_from(&self.working.scheduled_by);
        run.write(HistoryEvent { user_metadata, links: self.origin.links.clone(), ..event(cx, started) });
        run.ensure_task(cx);
        self.successor = Some(Box::new(run));
        run_id
    }

    /// Counts the successor. Past the limit it counts in the next second, and must wait for that second to begin.
    fn next_burst(&self, now: Time) -> Burst {
        let second = Duration::from_secs(1);
        match self.working.burst.filter(|burst| now < burst.since + second) {
            Some(Burst { since, runs }) if runs < RUNS_PER_SECOND_MAX => Burst { since, runs: runs + 1 },
            Some(Burst { since, .. }) => Burst { since: since + second, runs: 1 },
            None => Burst { since: now, runs: 1 },
        }
    }

    /// When the first workflow task was due.
    pub(super) fn execution_time(&self) -> Time {
        let planned = self.origin.first_started_at + span(self.origin.started.first_workflow_task_backoff);
        self.recorded.reset_at.unwrap_or(planned)
    }

    /// The next run of the chain.
    pub fn successor_run_id(&self) -> Option<RunId<'_>> {
        Some(RunId(&self.recorded.successor_run_id)).filter(|run_id| !run_id.is_none())
    }
}

/// A timeout that a command leaves unset or zero is inherited.
fn timeout_or(own: Option<api::Duration>, inherited: Option<api::Duration>) -> Option<api::Duration> {
    own.filter(|timeout| *timeout != api::Duration::default()).or(inherited)
}

/// A start checks its cron string, but a history may have come from another server or release.
pub(super) fn stored_cron(cx: &Context, text: &str) -> Option<Cron> {
    if text.is_empty() {
        return None;
    }
    let warn =
        |cause: &String| cx.warn(format!("the workflow will not repeat: cron_schedule {text:?}: {cause}"));
    Cron::parse(text).inspect_err(warn).ok()
}

/// Shows a close that has a successor as ContinuedAsNew, for clients that follow nothing else.
#[expect(deprecated, reason = "those clients read the failure from the event")]
pub fn as_continued(closing: HistoryEvent) -> HistoryEvent {
    let mut continued = WorkflowExecutionContinuedAsNewEventAttributes::default();
    match closing.attributes.clone() {
        Some(EventKind::WorkflowExecutionCompletedEventAttributes(a)) => {
            continued.new_execution_run_id = a.new_execution_run_id;
            continued.last_completion_result = a.result;
        }
        Some(EventKind::WorkflowExecutionFailedEventAttributes(a)) => {
            continued.new_execution_run_id = a.new_execution_run_id;
            continued.failure = a.failure;
        }
        Some(EventKind::WorkflowExecutionTimedOutEventAttributes(a)) => {
            continued.new_execution_run_id = a.new_execution_run_id;
            continued.failure = Some(super::close::run_timeout());
        }
        _ => {}
    }
    if continued.new_execution_run_id.is_empty() {
        return closing;
    }
    let event_type = EventType::WorkflowExecutionContinuedAsNew.into();
    HistoryEvent { event_type, attributes: Some(continued.into()), ..closing }
}
