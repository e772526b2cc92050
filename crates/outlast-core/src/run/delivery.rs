//! The receiver's side of a message from another run's outbox.

use outlast_proto::api::*;

use super::history::event;
use super::task::SERVER_IDENTITY;
use super::{Answer, OutboxMessage, Refusal, Run};
use crate::schema::run::MessageKind;
use crate::{Context, Error, Execution, Result};

impl Execution<Run> {
    /// The step's selector is the message's. An error means that the message should come again.
    pub fn deliver(&mut self, cx: &Context, message: &OutboxMessage) -> Result<Answer> {
        match (message.entry.kind(), &message.source_event.attributes) {
            (
                MessageKind::StartChild,
                Some(EventKind::StartChildWorkflowExecutionInitiatedEventAttributes(initiated)),
            ) => Ok(self.start_as_child(cx, message, initiated.clone())),
            (MessageKind::ScheduleFirstTask, _) => Ok(self.schedule_first_task(cx, message)),
            (MessageKind::TerminateChild | MessageKind::CancelChild, _) => {
                Ok(self.apply_parent_close_policy(cx, message))
            }
            (MessageKind::ReportToParent, Some(closing)) => match &mut self.current {
                Some(parent) => parent.take_child_report(cx, message, closing.clone()),
                None => Ok(Answer::Done),
            },
            (MessageKind::Signal, _) if self.deleted_run_took(&message.entry.request_id) => Ok(Answer::Done),
            (
                MessageKind::Signal,
                Some(EventKind::SignalExternalWorkflowExecutionInitiatedEventAttributes(initiated)),
            ) => self.deliver_signal(cx, message, initiated),
            (
                MessageKind::Cancel,
                Some(EventKind::RequestCancelExternalWorkflowExecutionInitiatedEventAttributes(initiated)),
            ) => Ok(self.deliver_cancel(cx, message, initiated)),
            _ => Err(Error::damaged("a message does not match its event")),
        }
    }

    fn deliver_signal(
        &mut self,
        cx: &Context,
        message: &OutboxMessage,
        initiated: &SignalExternalWorkflowExecutionInitiatedEventAttributes,
    ) -> Result<Answer> {
        let target = self.signal_target(message.to_run_id()).ok();
        let Some(run) = target.filter(|run| run.accepts_sender(cx, message, initiated.child_workflow_only))
        else {
            return Ok(Answer::Refused(Refusal::NoWorkflow));
        };
        let request = SignalWorkflowExecutionRequest {
            signal_name: initiated.signal_name.clone(),
            input: initiated.input.clone(),
            header: initiated.header.clone(),
            identity: SERVER_IDENTITY.to_owned(),
            request_id: message.entry.request_id.clone(),
            ..Default::default()
        };
        match run.signal(cx, request, Some(message.from.clone())) {
            Ok(()) => Ok(Answer::Done),
            Err(Error::NotFound(_)) => Ok(Answer::Refused(Refusal::NoWorkflow)),
            Err(Error::Invalid(_)) => Ok(Answer::Refused(Refusal::TooManySignals)),
            Err(other) => Err(other),
        }
    }

    fn deliver_cancel(
        &mut self,
        cx: &Context,
        message: &OutboxMessage,
        initiated: &RequestCancelExternalWorkflowExecutionInitiatedEventAttributes,
    ) -> Answer {
        let requested = WorkflowExecutionCancelRequestedEventAttributes {
            cause: initiated.reason.clone(),
            external_initiated_event_id: message.entry.id,
            external_workflow_execution: Some(message.from.clone()),
            identity: SERVER_IDENTITY.to_owned(),
        };
        let result = message.cancel_request().apply(self, |run| {
            if !run.accepts_sender(cx, message, initiated.child_workflow_only) {
                return Err(super::no_such_run());
            }
            run.take_cancel_request(cx, event(cx, requested));
            Ok(())
        });
        match result {
            Some(Ok(())) => Answer::Done,
            Some(Err(_)) | None => Answer::Refused(Refusal::NoWorkflow),
        }
    }
}

impl Run {
    /// A workflow may not signal or cancel itself, and may ask to reach only a child of its own.
    fn accepts_sender(&self, cx: &Context, message: &OutboxMessage, only_as_child: bool) -> bool {
        let started = &self.origin.started;
        let sender = cx.registry.named_in_history(&message.from_namespace.name, &message.from_namespace.id);
        let parent_id = &started.parent_workflow_namespace_id;
        // The sender's namespace may be on another cluster only.
        let is_from_parents_namespace = message.from_namespace.id == *parent_id
            || sender.is_some_and(|namespace| namespace.has_had_id(parent_id));
        let is_child = is_from_parents_namespace
            && started
                .parent_workflow_execution
                .as_ref()
                .is_some_and(|parent| parent.workflow_id == message.from.workflow_id);
        !message.is_to_itself() && (is_child || !only_as_child)
    }
}
