//! The ways in which a run ends.

use outlast_proto::api::*;

use super::Run;
use super::commands::{BadCommand, CommandResult, Decision};
use super::history::event;
use super::task::SERVER_IDENTITY;
use crate::failure::timeout;
use crate::schema::run::Retention;
use crate::{Context, Entity, Error, OwnedRunId, Result, RunId, Time, search, validate};

pub(super) fn run_timeout() -> Failure {
    timeout("workflow timeout".to_owned(), TimeoutType::StartToClose)
}

pub(super) fn terminated(
    cx: &Context,
    reason: &str,
    identity: &str,
    details: Option<Payloads>,
) -> HistoryEvent {
    let reason = reason.to_owned();
    let identity = identity.to_owned();
    event(cx, WorkflowExecutionTerminatedEventAttributes { reason, details, identity })
}

impl Run {
    pub(super) fn complete(
        &mut self,
        decision: &mut Decision,
        command: CompleteWorkflowExecutionCommandAttributes,
    ) -> CommandResult {
        validate::payload(
            decision.cx,
            "CompleteWorkflowExecutionCommandAttributes.Result",
            command.result.as_ref(),
        )
        .map_err(BadCommand::too_large)?;
        let completed = WorkflowExecutionCompletedEventAttributes {
            new_execution_run_id: self.follow_completion(decision.cx, &command.result).into(),
            result: command.result,
            workflow_task_completed_event_id: decision.completed_id.0,
        };
        self.close(decision.cx, decision.event(completed));
        Ok(())
    }

    pub(super) fn fail(
        &mut self,
        decision: &mut Decision,
        command: FailWorkflowExecutionCommandAttributes,
    ) -> CommandResult {
        let mut failure = command.failure.ok_or_else(|| Error::invalid("failure is not set"))?;
        validate::trim_causes(Some(&mut failure));
        validate::payload(decision.cx, "FailWorkflowExecutionCommandAttributes.Failure", Some(&failure))
            .map_err(BadCommand::too_large)?;
        let (retry_state, OwnedRunId(new_execution_run_id)) = self.follow_failure(decision.cx, &failure);
        let failed = WorkflowExecutionFailedEventAttributes {
            failure: Some(failure),
            retry_state: retry_state.into(),
            workflow_task_completed_event_id: decision.completed_id.0,
            new_execution_run_id,
        };
        self.close(decision.cx, decision.event(failed));
        Ok(())
    }

    pub(super) fn cancel(
        &mut self,
        decision: &mut Decision,
        command: CancelWorkflowExecutionCommandAttributes,
    ) -> CommandResult {
        validate::payload(
            decision.cx,
            "CancelWorkflowExecutionCommandAttributes.Details",
            command.details.as_ref(),
        )
        .map_err(BadCommand::too_large)?;
        let details = command.details;
        let workflow_task_completed_event_id = decision.completed_id.0;
        self.close(
            decision.cx,
            decision.event(WorkflowExecutionCanceledEventAttributes {
                details,
                workflow_task_completed_event_id,
            }),
        );
        Ok(())
    }

    pub(super) fn time_out(&mut self, cx: &Context) {
        let (retry_state, OwnedRunId(new_execution_run_id)) = match self.recorded.execution_deadline {
            Some(deadline) if deadline <= cx.now => (RetryState::Timeout, OwnedRunId::default()),
            _ => self.follow_failure(cx, &run_timeout()),
        };
        let retry_state = retry_state.into();
        self.end_by_force(
            cx,
            event(cx, WorkflowExecutionTimedOutEventAttributes { retry_state, new_execution_run_id }),
        );
    }

    pub fn terminate(&mut self, cx: &Context, request: TerminateWorkflowExecutionRequest) -> Result<()> {
        validate::length(&cx.limits, "identity", &request.identity)?;
        validate::payload(cx, "reason", Some(&request.reason))?;
        validate::payload(cx, "details", request.details.as_ref())?;
        validate::links(&request.links)?;
        self.require_open()?;
        self.require_chain(RunId(&request.first_execution_run_id))?;
        let TerminateWorkflowExecutionRequest { reason, details, identity, links, .. } = request;
        let reason = if reason.is_empty() { "terminated by user via frontend".to_owned() } else { reason };
        self.end_by_force(cx, HistoryEvent { links, ..terminated(cx, &reason, &identity, details) });
        Ok(())
    }

    /// The server's own decision to end the run.
    pub(super) fn terminate_for(&mut self, cx: &Context, reason: &str) {
        self.end_by_force(cx, terminated(cx, reason, SERVER_IDENTITY, None));
    }

    /// A start has asked to replace the run.
    pub(super) fn make_way_for(&mut self, cx: &Context, run_id: RunId) {
        let payloads = vec![search::json_payload(&format!("terminated by new runID: {run_id}").into())];
        let reason = "TerminateIfRunning WorkflowIdReusePolicy";
        self.end_by_force(cx, terminated(cx, reason, SERVER_IDENTITY, Some(Payloads { payloads })));
    }

    /// Closes the run, if it is open, whatever its worker is doing.
    pub(super) fn end_by_force(&mut self, cx: &Context, closing: HistoryEvent) {
        if self.is_open() {
            self.force_task_to_fail(cx);
            self.close(cx, closing);
        }
    }

    /// The run and its history go, once its parent, children and callers have been told.
    pub fn delete(&mut self, cx: &Context) {
        if self.is_staged() {
            // The run goes on at its source, so nobody must hear that it has ended.
            self.working.is_pending_deletion = true;
            return;
        }
        self.terminate_for(cx, "Delete workflow execution");
        if !self.working.is_pending_deletion {
            self.hasten_callbacks(cx);
        }
        self.working.is_pending_deletion = true;
    }

    pub(super) fn close(&mut self, cx: &Context, closing: HistoryEvent) {
        // All that can still be buffered are the cancellations of activities that never started.
        self.buffer.clear();
        let bytes_before = self.recorded.history_bytes;
        self.write(closing);
        assert!(!self.is_open(), "the closing event left the run open");
        self.trigger_callbacks(cx, self.recorded.history_bytes - bytes_before);
        self.working.retention = Some(Retention::begin(cx, cx.now));
        self.send_close_messages();
        self.send_to_schedule(cx);
    }

    pub(super) fn on_closed(&mut self, at: Time, status: WorkflowExecutionStatus, successor_run_id: RunId) {
        self.recorded.set_status(status);
        self.recorded.closed_at = Some(at);
        self.recorded.successor_run_id = successor_run_id.into();
        self.working.sticky = None;
        if let Some(task) = &mut self.working.task {
            task.unwritten.clear();
        }
        self.timers.clear();
        self.stop_operations();
        // Activities stay, for whoever asks what the run was waiting on.
        self.set_activities_paused(at, true);
    }
}
