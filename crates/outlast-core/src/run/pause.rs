//! Pausing a run. Its timers still fire and its signals still arrive, but no worker gets a task.

use outlast_proto::api::*;

use super::Run;
use super::history::event;
use crate::schema::run::Pause;
use crate::{Context, Error, Result, Time, validate};

impl Run {
    pub fn pause(&mut self, cx: &Context, request: PauseWorkflowExecutionRequest) -> Result<()> {
        let PauseWorkflowExecutionRequest { identity, reason, request_id, .. } = request;
        check_note(cx, &identity, &reason, &request_id)?;
        self.require_open()?;
        match &self.recorded.pause {
            Some(pause) if !request_id.is_empty() && pause.request_id == request_id => {}
            Some(_) => return Err(Error::Precondition("workflow is already paused.".into())),
            None => {
                let paused =
                    event(cx, WorkflowExecutionPausedEventAttributes { identity, reason, request_id });
                self.admit(HistoryEvent { worker_may_ignore: true, ..paused });
            }
        }
        Ok(())
    }

    pub fn unpause(&mut self, cx: &Context, request: UnpauseWorkflowExecutionRequest) -> Result<()> {
        let UnpauseWorkflowExecutionRequest { identity, reason, request_id, .. } = request;
        check_note(cx, &identity, &reason, &request_id)?;
        self.require_open()?;
        if self.recorded.pause.is_none() {
            return Err(Error::Precondition("workflow is not paused.".into()));
        }
        let unpaused = event(cx, WorkflowExecutionUnpausedEventAttributes { identity, reason, request_id });
        self.receive(cx, HistoryEvent { worker_may_ignore: true, ..unpaused });
        Ok(())
    }

    pub(super) fn on_paused(&mut self, at: Time, paused: Option<&WorkflowExecutionPausedEventAttributes>) {
        self.recorded.pause = paused.cloned().map(|paused| {
            let info = WorkflowExecutionPauseInfo {
                identity: paused.identity,
                paused_time: at.wire(),
                reason: paused.reason,
            };
            Box::new(Pause { info, request_id: paused.request_id })
        });
        let status =
            if paused.is_some() { WorkflowExecutionStatus::Paused } else { WorkflowExecutionStatus::Running };
        self.recorded.set_status(status);
        self.set_activities_paused(at, paused.is_some());
    }
}

pub(super) fn check_note(cx: &Context, identity: &str, reason: &str, request_id: &str) -> Result<()> {
    validate::length(&cx.limits, "identity", identity)?;
    validate::length(&cx.limits, "reason", reason)?;
    validate::length(&cx.limits, "request_id", request_id)
}
