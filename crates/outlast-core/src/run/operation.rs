//! Nexus operations, as the workflow that calls them sees them.

use std::time::Duration;

use outlast_proto::api::link::workflow_event::{EventReference, Reference};
use outlast_proto::api::*;
use prost::Message;

use super::Run;
use super::attempt::{CallId, Content};
use super::commands::{BadCommand, CommandResult, Decision};
use super::history::event;
use crate::failure::{shorten, timeout};
use crate::nexus::{
    CALLBACK_TOKEN, INSIDE, OPERATION_TIMEOUT, OperationRef, Outcome, REQUEST_TIMEOUT, Verdict, failure_with,
    normalise_header, timeout_header,
};
use crate::schema::run::{Call, LateOutcome, Operation, SignalRequest};
use crate::state::Row;
use crate::time::{earliest, tighter};
use crate::{Context, Error, EventId, Selector, Time, require, span, validate, wire_span};

/// How much of a cancellation's failure the state keeps. History has all of it.
const KEPT_FAILURE_BYTES: usize = 4096;

/// The total size of the late outcomes that a closed run keeps.
const LATE_OUTCOMES_BYTES_MAX: usize = 8 << 20;

impl Row for LateOutcome {
    type Key = EventId;

    fn key(&self) -> EventId {
        self.operation.scheduled_event_id()
    }
}

impl Row for Operation {
    type Key = EventId;

    fn key(&self) -> EventId {
        EventId(self.id)
    }

    fn deadline(&self) -> Option<Time> {
        let stage = match self.started_at {
            Some(at) => at.deadline(self.scheduled.start_to_close_timeout),
            None => self.scheduled_at.deadline(self.scheduled.schedule_to_start_timeout),
        };
        earliest([self.close_by(), stage])
    }
}

#[expect(deprecated, reason = "older SDKs read the token as operation_id")]
impl Operation {
    fn close_by(&self) -> Option<Time> {
        self.scheduled_at.deadline(self.scheduled.schedule_to_close_timeout)
    }

    fn started(&self, operation_token: String) -> NexusOperationStartedEventAttributes {
        let request_id = self.scheduled.request_id.clone();
        let operation_id = operation_token.clone();
        NexusOperationStartedEventAttributes {
            scheduled_event_id: self.id,
            request_id,
            operation_id,
            operation_token,
        }
    }

    fn failure(&self, cause: Failure) -> Option<Failure> {
        let info = FailureInfo::NexusOperationExecutionFailureInfo(NexusOperationFailureInfo {
            scheduled_event_id: self.id,
            endpoint: self.scheduled.endpoint.clone(),
            service: self.scheduled.service.clone(),
            operation: self.scheduled.operation.clone(),
            operation_id: self.token.clone(),
            operation_token: self.token.clone(),
        });
        let failure = failure_with("nexus operation completed unsuccessfully", info);
        Some(Failure { cause: Some(cause.into()), ..failure })
    }

    fn cancellation(&self) -> nexus::CancelOperationRequest {
        let NexusOperationScheduledEventAttributes { service, operation, .. } = self.scheduled.clone();
        let operation_id = self.token.clone();
        let operation_token = self.token.clone();
        nexus::CancelOperationRequest { service, operation, operation_id, operation_token }
    }
}

/// The Scheduled event of the operation that an event ends.
pub(super) fn ended_by(kind: &EventKind) -> Option<EventId> {
    Some(EventId(match kind {
        EventKind::NexusOperationCompletedEventAttributes(a) => a.scheduled_event_id,
        EventKind::NexusOperationFailedEventAttributes(a) => a.scheduled_event_id,
        EventKind::NexusOperationCanceledEventAttributes(a) => a.scheduled_event_id,
        EventKind::NexusOperationTimedOutEventAttributes(a) => a.scheduled_event_id,
        _ => return None,
    }))
}

/// The Scheduled event and request id of the operation whose handler has caused an event.
pub(super) fn reported_operation(kind: &EventKind) -> Option<(EventId, &str)> {
    let (scheduled_event_id, request_id) = match kind {
        EventKind::NexusOperationStartedEventAttributes(a) => (a.scheduled_event_id, &a.request_id),
        EventKind::NexusOperationCompletedEventAttributes(a) => (a.scheduled_event_id, &a.request_id),
        EventKind::NexusOperationFailedEventAttributes(a) => (a.scheduled_event_id, &a.request_id),
        EventKind::NexusOperationCanceledEventAttributes(a) => (a.scheduled_event_id, &a.request_id),
        _ => return None,
    };
    Some((EventId(scheduled_event_id), request_id))
}

impl Run {
    pub(super) fn schedule_operation(
        &mut self,
        decision: &mut Decision,
        mut command: ScheduleNexusOperationCommandAttributes,
    ) -> CommandResult {
        let cx = decision.cx;
        let limits = &decision.cx.limits;
        validate::length(limits, "endpoint", &command.endpoint)?;
        let endpoint =
            cx.registry.endpoints_for(&cx.namespace, None, &command.endpoint).named(&command.endpoint);
        let endpoint =
            endpoint.ok_or_else(|| Error::Invalid(format!("endpoint {:?} not found", command.endpoint)))?;
        validate::length(limits, "service", &command.service)?;
        validate::length(limits, "operation", &command.operation)?;
        normalise_header("nexus_header", &mut command.nexus_header)?;
        require!(
            !command.nexus_header.contains_key(REQUEST_TIMEOUT),
            "nexus_header may not set {REQUEST_TIMEOUT}"
        );
        let whole = validate::duration("schedule_to_close_timeout", command.schedule_to_close_timeout)?;
        let whole = tighter(whole, span(self.origin.started.workflow_run_timeout));
        let within_whole = |field: &str, timeout| {
            let own = validate::duration(field, timeout)?;
            Ok::<_, Error>(if own.is_zero() { timeout } else { wire_span(tighter(own, whole)) })
        };
        let schedule_to_start_timeout =
            within_whole("schedule_to_start_timeout", command.schedule_to_start_timeout)?;
        let start_to_close_timeout = within_whole("start_to_close_timeout", command.start_to_close_timeout)?;
        validate::payload(cx, "ScheduleNexusOperationCommandAttributes.Input", command.input.as_ref())
            .map_err(BadCommand::too_large)?;
        let cause = WorkflowTaskFailedCause::PendingNexusOperationsLimitExceeded;
        BadCommand::check_pending(
            cause,
            "Nexus operations",
            self.operations.len(),
            limits.pending_operations,
        )?;
        self.write(decision.event(NexusOperationScheduledEventAttributes {
            endpoint: command.endpoint,
            endpoint_id: endpoint.id.clone(),
            service: command.service,
            operation: command.operation,
            input: command.input,
            nexus_header: command.nexus_header,
            schedule_to_close_timeout: if whole.is_zero() {
                command.schedule_to_close_timeout
            } else {
                wire_span(whole)
            },
            schedule_to_start_timeout,
            start_to_close_timeout,
            request_id: cx.new_id(),
            workflow_task_completed_event_id: decision.completed_id.0,
        }));
        Ok(())
    }

    pub(super) fn cancel_operation(
        &mut self,
        decision: &mut Decision,
        command: RequestCancelNexusOperationCommandAttributes,
    ) -> CommandResult {
        let id = EventId(command.scheduled_event_id);
        match self.operations.get(&id) {
            Some(operation) => require!(
                operation.cancel_requested_event_id == 0,
                "operation {id} is being cancelled already"
            ),
            // The workflow cannot know of an end that waits behind its task.
            None => require!(
                self.buffered_events().any(|event| event.attributes.as_ref().and_then(ended_by) == Some(id)),
                "operation {id} is not pending"
            ),
        }
        let workflow_task_completed_event_id = decision.completed_id.0;
        self.write(decision.event(NexusOperationCancelRequestedEventAttributes {
            scheduled_event_id: id.0,
            workflow_task_completed_event_id,
        }));
        Ok(())
    }

    /// The start or cancellation that the call `id` stands for, and how long the operation has left for it.
    pub(super) fn operation_content(&self, cx: &Context, id: CallId) -> (Content, Option<Duration>) {
        let operation = self.operations.get(&id.operation()).expect("a call that is due has its operation");
        let scheduled = operation.scheduled.clone();
        let mut request = Box::new(nexus::Request {
            endpoint: scheduled.endpoint,
            scheduled_time: cx.now.wire(),
            capabilities: Some(nexus::request::Capabilities { temporal_failure_responses: true }),
            ..Default::default()
        });
        request.variant = Some(if id.is_cancel() {
            nexus::request::Variant::CancelOperation(operation.cancellation())
        } else {
            let end = earliest([operation.close_by(), cx.now.deadline(scheduled.start_to_close_timeout)]);
            if let Some(end) = end {
                request.header.insert(OPERATION_TIMEOUT.to_owned(), timeout_header(end - cx.now));
            }
            let endpoints =
                cx.registry.endpoints_for(&cx.namespace, Some(&scheduled.endpoint_id), &request.endpoint);
            let token = endpoints.seal(&OperationRef {
                namespace: self.origin.namespace,
                workflow_id: self.workflow_id().into(),
                scheduled_event_id: operation.id,
                request_id: scheduled.request_id.clone(),
            });
            let event_type = EventType::NexusOperationScheduled.into();
            let reference = Reference::EventRef(EventReference { event_id: operation.id, event_type });
            nexus::request::Variant::StartOperation(nexus::StartOperationRequest {
                service: scheduled.service,
                operation: scheduled.operation,
                request_id: scheduled.request_id,
                payload: None,
                callback: INSIDE.to_owned(),
                callback_header: [(CALLBACK_TOKEN.to_owned(), token)].into(),
                links: vec![self.link_to(cx, reference)],
            })
        });
        let time_left = operation.deadline().map(|at| at - cx.now);
        (Content::Request { endpoint_id: scheduled.endpoint_id, request }, time_left)
    }

    /// Whether an attempt to cancel the operation is out.
    pub fn is_cancelling(&self, operation: EventId) -> bool {
        self.calls.get(&CallId::cancel(operation)).is_some_and(Call::is_out)
    }

    /// Takes a callback. Returns whether the operation was waiting for one.
    pub fn complete_operation(&mut self, cx: &Context, to: &OperationRef, outcome: Outcome) -> bool {
        self.wake(cx);
        self.take_callback(cx, to, outcome)
    }

    /// As [`Self::complete_operation`], for an outcome that may have come before timeouts that are due now.
    pub(super) fn take_callback(&mut self, cx: &Context, to: &OperationRef, outcome: Outcome) -> bool {
        let id = to.scheduled_event_id();
        let Some(operation) = self.awaited_operation(id, &to.request_id) else { return false };
        if !self.is_open() {
            self.keep_late_outcome(LateOutcome { operation: to.clone(), outcome: outcome.within_limits(cx) });
            return false;
        }
        let callback_id = to.callback_id(&outcome);
        let outcome = outcome.within_limits(cx);
        // The callback has overtaken the answer to the start.
        if operation.started_at.is_none() {
            let started = event(cx, operation.started(outcome.token.clone()));
            self.admit(HistoryEvent { links: outcome.event_links(), ..started });
        }
        // The callback is remembered as a signal's request id is, across the runs of the workflow id.
        if let Some(id) = callback_id {
            self.signals.insert(SignalRequest { id });
        }
        self.take_outcome(cx, id, Outcome { links: Vec::new(), ..outcome });
        true
    }

    pub(super) fn operation_aliases(&self) -> impl Iterator<Item = Selector> {
        self.operations
            .iter()
            .map(|operation| Selector::Operation(operation.key(), operation.scheduled.request_id.clone()))
    }

    /// An event id alone may be that of another operation in another run.
    pub(super) fn awaited_operation(&self, id: EventId, request_id: &str) -> Option<&Operation> {
        self.operations.get(&id).filter(|operation| operation.scheduled.request_id == request_id)
    }

    fn keep_late_outcome(&mut self, late: LateOutcome) {
        let is_first = self.late_outcomes.get(&late.key()).is_none();
        if is_first && self.late_outcomes.bytes() + late.encoded_len() <= LATE_OUTCOMES_BYTES_MAX {
            self.late_outcomes.insert(late);
        }
    }

    pub(super) fn take_outcome(&mut self, cx: &Context, id: EventId, outcome: Outcome) {
        let operation = self.operations.get(&id).expect("the operation is pending");
        let scheduled_event_id = id.0;
        let request_id = operation.scheduled.request_id.clone();
        let links = outcome.event_links();
        let verdict = outcome.verdict();
        let mut cause = outcome.failure.unwrap_or_default();
        let attributes: EventKind = match verdict {
            Verdict::Running => operation.started(outcome.token).into(),
            Verdict::Succeeded => {
                let metadata = [("encoding".to_owned(), b"binary/null".to_vec())].into();
                let result = outcome.result.or(Some(Payload { metadata, ..Default::default() }));
                NexusOperationCompletedEventAttributes { scheduled_event_id, request_id, result }.into()
            }
            Verdict::Canceled => {
                if !matches!(cause.failure_info, Some(FailureInfo::CanceledFailureInfo(_))) {
                    cause.failure_info = Some(FailureInfo::CanceledFailureInfo(Default::default()));
                }
                let failure = operation.failure(cause);
                NexusOperationCanceledEventAttributes { scheduled_event_id, request_id, failure }.into()
            }
            Verdict::Failed | Verdict::Refused | Verdict::Missed => {
                let failure = operation.failure(cause);
                NexusOperationFailedEventAttributes { scheduled_event_id, request_id, failure }.into()
            }
        };
        self.receive(cx, HistoryEvent { links, ..event(cx, attributes) });
    }

    pub(super) fn take_cancel_outcome(&mut self, cx: &Context, id: EventId, outcome: Outcome) {
        let operation = self.operations.get(&id).expect("the operation is pending");
        let scheduled_event_id = id.0;
        let requested_event_id = operation.cancel_requested_event_id;
        let workflow_task_completed_event_id = 0;
        let attributes: EventKind = match outcome.failure {
            None => NexusOperationCancelRequestCompletedEventAttributes {
                scheduled_event_id,
                requested_event_id,
                workflow_task_completed_event_id,
            }
            .into(),
            failure => NexusOperationCancelRequestFailedEventAttributes {
                scheduled_event_id,
                requested_event_id,
                workflow_task_completed_event_id,
                failure,
            }
            .into(),
        };
        self.receive(cx, HistoryEvent { worker_may_ignore: true, ..event(cx, attributes) });
    }

    pub(super) fn time_out_operation(&mut self, cx: &Context) {
        let operation = self.operations.next_due().expect("an operation is due");
        let kind = match operation.started_at {
            _ if operation.deadline() == operation.close_by() => TimeoutType::ScheduleToClose,
            Some(_) => TimeoutType::StartToClose,
            None => TimeoutType::ScheduleToStart,
        };
        let failure = operation.failure(timeout("operation timed out".to_owned(), kind));
        let scheduled_event_id = operation.id;
        let request_id = operation.scheduled.request_id.clone();
        self.admit(event(
            cx,
            NexusOperationTimedOutEventAttributes { scheduled_event_id, request_id, failure },
        ));
    }

    /// Whether an event of another run still applies after a reset. One that is not about an operation does.
    pub(super) fn may_reapply(&self, kind: &EventKind) -> bool {
        if let Some((id, request_id)) = reported_operation(kind) {
            // An event id alone may be that of another operation in another run.
            let is_same =
                |operation: &Operation| request_id.is_empty() || operation.scheduled.request_id == request_id;
            if !self.operations.get(&id).is_some_and(is_same) {
                return false;
            }
        }
        let is_open = |call: CallId| self.calls.get(&call).is_some_and(|call| call.last_ended_at.is_none());
        match kind {
            EventKind::NexusOperationStartedEventAttributes(a) => {
                is_open(CallId::start(EventId(a.scheduled_event_id)))
            }
            EventKind::NexusOperationCancelRequestCompletedEventAttributes(a) => {
                is_open(CallId::cancel(EventId(a.scheduled_event_id)))
            }
            EventKind::NexusOperationCancelRequestFailedEventAttributes(a) => {
                is_open(CallId::cancel(EventId(a.scheduled_event_id)))
            }
            other => ended_by(other).is_none_or(|id| self.operations.get(&id).is_some()),
        }
    }

    /// The part of [`Run::apply`] that is about operations.
    pub(super) fn on_operation_event(&mut self, id: EventId, at: Time, kind: &EventKind) {
        match kind {
            EventKind::NexusOperationScheduledEventAttributes(a) => {
                let mut start = Call::on_standby(CallId::start(id), at, a.encoded_len() as u64);
                start.make_at(at);
                self.calls.insert(start);

                let scheduled = NexusOperationScheduledEventAttributes {
                    input: None,
                    nexus_header: Default::default(),
                    ..a.clone()
                };
                self.operations.insert(Operation {
                    id: id.0,
                    scheduled,
                    scheduled_at: at,
                    ..Operation::default()
                });
            }
            EventKind::NexusOperationStartedEventAttributes(a) => {
                let id = EventId(a.scheduled_event_id);
                self.operations.edit(&id, |operation| {
                    operation.started_at = Some(at);
                    operation.token = a.operation_token.clone();
                });
                self.calls.edit(&CallId::start(id), |start| start.end(at, None));
                self.calls.edit(&CallId::cancel(id), |cancel| cancel.make_at(at));
            }
            EventKind::NexusOperationCancelRequestedEventAttributes(a) => {
                let scheduled_id = EventId(a.scheduled_event_id);
                let Some(start) = self.calls.get(&CallId::start(scheduled_id)) else { return };
                // Until the operation has started, there is no token to cancel it by.
                let mut cancel = Call::on_standby(CallId::cancel(scheduled_id), at, start.event_bytes);
                if start.state() == CallbackState::Succeeded {
                    cancel.make_at(at);
                }
                self.calls.insert(cancel);
                self.operations.edit(&scheduled_id, |operation| operation.cancel_requested_event_id = id.0);
            }
            EventKind::NexusOperationCancelRequestCompletedEventAttributes(a) => {
                let call = CallId::cancel(EventId(a.scheduled_event_id));
                self.calls.edit(&call, |cancel| cancel.end(at, None));
            }
            EventKind::NexusOperationCancelRequestFailedEventAttributes(a) => {
                let failure = a.failure.as_ref().map(|failure| shorten(failure, KEPT_FAILURE_BYTES));
                let call = CallId::cancel(EventId(a.scheduled_event_id));
                self.calls.edit(&call, |cancel| cancel.end(at, failure));
            }
            other => {
                let Some(id) = ended_by(other) else { return };
                self.operations.remove(&id);
                self.calls.remove(&CallId::start(id));
                self.calls.remove(&CallId::cancel(id));
            }
        }
    }

    /// The run has closed. Its operations stay, for whoever asks what it was waiting on.
    pub(super) fn stop_operations(&mut self) {
        for id in self.operations.keys().into_iter().flat_map(|id| [CallId::start(id), CallId::cancel(id)]) {
            self.calls.edit(&id, |call| call.due_at = None);
        }
    }

    pub(super) fn describe_operations(&self) -> Vec<PendingNexusOperationInfo> {
        use {
            CallbackState as CallState, NexusOperationCancellationState as Cancel,
            PendingNexusOperationState as Start,
        };
        let cancellation = |cancel: &Call| NexusOperationCancellationInfo {
            requested_time: cancel.since.wire(),
            state: i32::from(match cancel.state() {
                CallState::Scheduled => Cancel::Scheduled,
                CallState::BackingOff => Cancel::BackingOff,
                CallState::Succeeded => Cancel::Succeeded,
                CallState::Failed => Cancel::Failed,
                _ => Cancel::Unspecified,
            }),
            attempt: cancel.attempts,
            last_attempt_complete_time: cancel.last_ended_at.and_then(Time::wire),
            last_attempt_failure: cancel.last_failure.as_deref().cloned(),
            next_attempt_schedule_time: cancel.next_attempt_time(),
            ..Default::default()
        };
        let describe = |operation: &Operation| {
            let start = self.calls.get(&CallId::start(operation.key()))?;
            let scheduled = operation.scheduled.clone();
            Some(PendingNexusOperationInfo {
                scheduled_event_id: operation.id,
                endpoint: scheduled.endpoint,
                service: scheduled.service,
                operation: scheduled.operation,
                operation_token: operation.token.clone(),
                schedule_to_close_timeout: scheduled.schedule_to_close_timeout,
                schedule_to_start_timeout: scheduled.schedule_to_start_timeout,
                start_to_close_timeout: scheduled.start_to_close_timeout,
                scheduled_time: operation.scheduled_at.wire(),
                state: i32::from(match start.state() {
                    CallState::Succeeded => Start::Started,
                    CallState::BackingOff => Start::BackingOff,
                    _ => Start::Scheduled,
                }),
                attempt: start.attempts,
                last_attempt_complete_time: start.last_ended_at.and_then(Time::wire),
                last_attempt_failure: start.last_failure.as_deref().cloned(),
                next_attempt_schedule_time: start.next_attempt_time(),
                cancellation_info: self.calls.get(&CallId::cancel(operation.key())).map(cancellation),
                ..Default::default()
            })
        };
        self.operations.iter().filter_map(describe).collect()
    }
}
