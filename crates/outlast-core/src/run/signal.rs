//! Signals and cancel requests: receiving them, and sending them to other workflows.

use outlast_proto::api::*;

use super::commands::{BadCommand, CommandResult, Decision};
use super::history::event;
use super::outbox::Refusal;
use super::{Run, no_such_run};
use crate::packed::PackableRow;
use crate::schema::run::{MessageKind, OutboxEntry, SignalRequest};
use crate::state::Row;
use crate::{Context, Error, EventId, Execution, Result, RunId, Selector, require, validate};

impl Row for SignalRequest {
    type Key = String;

    fn key(&self) -> String {
        self.id.clone()
    }
}

impl PackableRow for SignalRequest {
    fn id_mut(&mut self) -> &mut String {
        &mut self.id
    }
}

/// The selector of a signal's step. Without a run id, an earlier run may have taken the signal already.
pub fn signal_selector(run_id: RunId, request_id: &str) -> Selector {
    if run_id.is_none() && !request_id.is_empty() {
        Selector::Signal(request_id.to_owned())
    } else {
        Selector::run(run_id)
    }
}

pub(crate) fn check(cx: &Context, request: &SignalWorkflowExecutionRequest) -> Result<()> {
    validate::name(&cx.limits, "signal_name", &request.signal_name)?;
    validate::length(&cx.limits, "request_id", &request.request_id)?;
    validate::length(&cx.limits, "identity", &request.identity)?;
    validate::links(&request.links)?;
    validate::payload(cx, "header", request.header.as_ref())?;
    validate::payload(cx, "signal input", request.input.as_ref())
}

impl Execution<Run> {
    pub fn signal(&mut self, cx: &Context, request: SignalWorkflowExecutionRequest) -> Result<()> {
        check(cx, &request)?;
        if self.deleted_run_took(&request.request_id) {
            return Ok(());
        }
        let run_id = request.workflow_execution.as_ref().map_or(RunId::NONE, |named| RunId(&named.run_id));
        self.signal_target(run_id)?.signal(cx, request, None)
    }

    pub(super) fn deleted_run_took(&self, request_id: &str) -> bool {
        self.found_tombstone
            .as_ref()
            .is_some_and(|run| run.answers_to(&Selector::Signal(request_id.to_owned())))
    }

    pub(super) fn signal_target(&mut self, run_id: RunId) -> Result<&mut Run> {
        if run_id.is_none() && self.found().is_none() {
            self.current.as_deref_mut().ok_or_else(no_such_run)
        } else {
            self.run()
        }
    }
}

impl Run {
    pub(super) fn signal(
        &mut self,
        cx: &Context,
        request: SignalWorkflowExecutionRequest,
        sender: Option<WorkflowExecution>,
    ) -> Result<()> {
        if self.signals.contains(&request.request_id) {
            return Ok(());
        }
        self.require_open()?;
        let limit = cx.limits.signals;
        require!(
            self.recorded.signal_count < limit as u64,
            "exceeded the limit of {limit} signals for one run"
        );
        self.require_not_closing()?;
        if !request.request_id.is_empty() {
            self.signals.insert(SignalRequest { id: request.request_id });
        }
        let signaled = WorkflowExecutionSignaledEventAttributes {
            signal_name: request.signal_name,
            input: request.input,
            identity: request.identity,
            header: request.header,
            external_workflow_execution: sender,
            ..Default::default()
        };
        self.receive(cx, HistoryEvent { links: request.links, ..event(cx, signaled) });
        Ok(())
    }

    /// A steady stream of signals must not keep a run from ever closing.
    pub(super) fn require_not_closing(&self) -> Result<()> {
        if self.working.is_closing && self.running_task().is_some() {
            let message = "workflow operation can not be applied because workflow is closing";
            return Err(Error::Exhausted(ResourceExhaustedCause::BusyWorkflow, message.to_owned()));
        }
        Ok(())
    }

    /// For another request that must take effect once, as a signal does. Returns whether the id is new to the run.
    pub(crate) fn remember_request(&mut self, request_id: &str) -> bool {
        let is_new = !self.signals.contains(request_id);
        if is_new {
            self.signals.insert(SignalRequest { id: request_id.to_owned() });
        }
        is_new
    }

    /// A caller may name the chain that it means, so as not to hit a later use of the workflow id.
    pub fn require_chain(&self, first_run_id: RunId) -> Result<()> {
        if first_run_id.is_none() || first_run_id == self.first_run_id() {
            Ok(())
        } else {
            Err(no_such_run())
        }
    }

    pub fn request_cancel(
        &mut self,
        cx: &Context,
        request: RequestCancelWorkflowExecutionRequest,
    ) -> Result<()> {
        validate::length(&cx.limits, "request_id", &request.request_id)?;
        validate::length(&cx.limits, "identity", &request.identity)?;
        validate::payload(cx, "reason", Some(&request.reason))?;
        validate::links(&request.links)?;
        if self.is_open() {
            self.require_chain(RunId(&request.first_execution_run_id))?;
        }
        let cause = request.reason;
        let identity = request.identity;
        let requested =
            WorkflowExecutionCancelRequestedEventAttributes { cause, identity, ..Default::default() };
        self.take_cancel_request(cx, HistoryEvent { links: request.links, ..event(cx, requested) });
        Ok(())
    }

    pub(super) fn take_cancel_request(&mut self, cx: &Context, requested: HistoryEvent) {
        if self.is_open() && !self.recorded.is_cancel_requested {
            self.admit(requested);
            self.ensure_task_now(cx);
        }
    }

    #[expect(deprecated, reason = "a command may still name another namespace")]
    pub(super) fn signal_external(
        &mut self,
        decision: &mut Decision,
        command: SignalExternalWorkflowExecutionCommandAttributes,
    ) -> CommandResult {
        let limits = &decision.cx.limits;
        let target = command.execution.unwrap_or_default();
        let (namespace, namespace_id) = check_target(decision.cx, command.namespace, &target)?;
        validate::name(limits, "signal_name", &command.signal_name)?;
        let cause = WorkflowTaskFailedCause::PendingSignalsLimitExceeded;
        let pending = self.pending_of_kind(MessageKind::Signal, limits.pending_signals);
        BadCommand::check_pending(cause, "signals", pending, limits.pending_signals)?;
        validate::payload(
            decision.cx,
            "SignalExternalWorkflowExecutionCommandAttributes.Input",
            command.input.as_ref(),
        )
        .and_then(|()| validate::payload(decision.cx, "header", command.header.as_ref()))
        .map_err(BadCommand::too_large)?;
        self.write(decision.event(SignalExternalWorkflowExecutionInitiatedEventAttributes {
            workflow_task_completed_event_id: decision.completed_id.0,
            namespace,
            namespace_id,
            workflow_execution: Some(target),
            signal_name: command.signal_name,
            input: command.input,
            control: command.control,
            child_workflow_only: command.child_workflow_only,
            header: command.header,
        }));
        Ok(())
    }

    #[expect(deprecated, reason = "a command may still name another namespace")]
    pub(super) fn cancel_external(
        &mut self,
        decision: &mut Decision,
        command: RequestCancelExternalWorkflowExecutionCommandAttributes,
    ) -> CommandResult {
        let target = WorkflowExecution { workflow_id: command.workflow_id, run_id: command.run_id };
        let (namespace, namespace_id) = check_target(decision.cx, command.namespace, &target)?;
        let cause = WorkflowTaskFailedCause::PendingRequestCancelLimitExceeded;
        let limit = decision.cx.limits.pending_cancels;
        BadCommand::check_pending(
            cause,
            "cancel requests",
            self.pending_of_kind(MessageKind::Cancel, limit),
            limit,
        )?;
        self.write(decision.event(RequestCancelExternalWorkflowExecutionInitiatedEventAttributes {
            workflow_task_completed_event_id: decision.completed_id.0,
            namespace,
            namespace_id,
            workflow_execution: Some(target),
            control: command.control,
            child_workflow_only: command.child_workflow_only,
            reason: command.reason,
        }));
        Ok(())
    }

    pub(super) fn on_signal_initiated(
        &mut self,
        id: EventId,
        a: &SignalExternalWorkflowExecutionInitiatedEventAttributes,
    ) {
        let target = a.workflow_execution.clone().unwrap_or_default();
        let entry = OutboxEntry::new(id.0, MessageKind::Signal, &a.namespace, &a.namespace_id, target);
        self.outbox.insert(OutboxEntry { request_id: self.derived_id(id), ..entry });
    }

    pub(super) fn on_cancel_initiated(
        &mut self,
        id: EventId,
        a: &RequestCancelExternalWorkflowExecutionInitiatedEventAttributes,
    ) {
        let target = a.workflow_execution.clone().unwrap_or_default();
        self.outbox.insert(OutboxEntry::new(
            id.0,
            MessageKind::Cancel,
            &a.namespace,
            &a.namespace_id,
            target,
        ));
    }
}

fn check_target(cx: &Context, namespace: String, target: &WorkflowExecution) -> Result<(String, String)> {
    validate::name(&cx.limits, "workflow_id", &target.workflow_id)?;
    validate::run_id("run_id", &target.run_id)?;
    super::outbox::resolve_namespace(cx, namespace)
}

/// The event that tells the sender how its signal or cancel request went.
#[expect(deprecated, reason = "the Go SDK matches these events by `control`")]
pub(super) fn delivery_event(
    EventId(initiated_event_id): EventId,
    initiated: EventKind,
    refusal: Option<Refusal>,
) -> EventKind {
    use {
        CancelExternalWorkflowExecutionFailedCause as CancelCause,
        SignalExternalWorkflowExecutionFailedCause as SignalCause,
    };
    match (initiated, refusal) {
        (EventKind::SignalExternalWorkflowExecutionInitiatedEventAttributes(a), None) => {
            EventKind::from(ExternalWorkflowExecutionSignaledEventAttributes {
                initiated_event_id,
                namespace: a.namespace,
                namespace_id: a.namespace_id,
                workflow_execution: a.workflow_execution,
                control: a.control,
            })
        }
        (EventKind::SignalExternalWorkflowExecutionInitiatedEventAttributes(a), Some(refusal)) => {
            let cause = match refusal {
                Refusal::NoNamespace => SignalCause::NamespaceNotFound,
                Refusal::TooManySignals => SignalCause::SignalCountLimitExceeded,
                _ => SignalCause::ExternalWorkflowExecutionNotFound,
            };
            EventKind::from(SignalExternalWorkflowExecutionFailedEventAttributes {
                cause: cause.into(),
                workflow_task_completed_event_id: a.workflow_task_completed_event_id,
                initiated_event_id,
                namespace: a.namespace,
                namespace_id: a.namespace_id,
                workflow_execution: a.workflow_execution,
                control: a.control,
            })
        }
        (EventKind::RequestCancelExternalWorkflowExecutionInitiatedEventAttributes(a), None) => {
            EventKind::from(ExternalWorkflowExecutionCancelRequestedEventAttributes {
                initiated_event_id,
                namespace: a.namespace,
                namespace_id: a.namespace_id,
                workflow_execution: a.workflow_execution,
            })
        }
        (EventKind::RequestCancelExternalWorkflowExecutionInitiatedEventAttributes(a), Some(refusal)) => {
            let cause = match refusal {
                Refusal::NoNamespace => CancelCause::NamespaceNotFound,
                _ => CancelCause::ExternalWorkflowExecutionNotFound,
            };
            EventKind::from(RequestCancelExternalWorkflowExecutionFailedEventAttributes {
                cause: cause.into(),
                workflow_task_completed_event_id: a.workflow_task_completed_event_id,
                initiated_event_id,
                namespace: a.namespace,
                namespace_id: a.namespace_id,
                workflow_execution: a.workflow_execution,
                control: a.control,
            })
        }
        _ => unreachable!("only signals and cancel requests have delivery events"),
    }
}
