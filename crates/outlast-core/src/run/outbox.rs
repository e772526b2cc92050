//! Messages to other runs. Each stays in the sender's state until it is answered, and is
//! delivered at least once, so a repeat must have no further effect on its receiver.

use std::time::Duration;

use outlast_proto::api::*;
use uuid::Uuid;

use super::history::event;
use super::{Once, Run, signal};
use crate::namespace::NamespaceRegistry;
use crate::schema::run::{MessageKind, OutboxBackoff, OutboxEntry};
pub use crate::schema::run::{OutboxMessage, Refusal};
use crate::state::{Part, Row};
use crate::{
    Context, Entity, Error, EventId, HistorySlice, NamespaceKey, OwnedRunId, Result, RunId, Selector, Time,
    validate,
};

/// How soon the outbox is taken up again, after a crash or a delivery that failed.
const RETRY_FIRST_S: u64 = 1;
const RETRY_MAX_S: u64 = 60;

impl OutboxEntry {
    pub fn new(
        id: i64,
        kind: MessageKind,
        namespace: &str,
        namespace_id: &str,
        to: WorkflowExecution,
    ) -> Self {
        Self {
            id,
            kind: kind.into(),
            namespace: namespace.to_owned(),
            namespace_id: namespace_id.to_owned(),
            to,
            request_id: String::new(),
        }
    }

    pub fn namespace_in(&self, registry: &NamespaceRegistry) -> Option<NamespaceKey> {
        registry.named_in_history(&self.namespace, &self.namespace_id).map(|namespace| namespace.key())
    }
}

impl Row for OutboxEntry {
    type Key = i64;

    fn key(&self) -> i64 {
        self.id
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    Done,
    Refused(Refusal),
    /// The message is for this later run of the chain.
    Forward(OwnedRunId),
}

impl OutboxMessage {
    pub fn id(&self) -> i64 {
        self.entry.id
    }

    pub(super) fn to_run_id(&self) -> RunId<'_> {
        RunId(&self.to_run_id)
    }

    /// Messages with the same receiver must be delivered in order.
    pub fn receiver(&self) -> (&str, &str) {
        (&self.entry.namespace, &self.entry.to.workflow_id)
    }

    /// The receiver's namespace, unless it is gone or another has taken its name.
    pub fn namespace(&self, registry: &NamespaceRegistry) -> Option<NamespaceKey> {
        self.entry.namespace_in(registry)
    }

    /// The other cluster to send it to, if its receiver is not active on the sender's.
    pub fn peer<'a>(&self, registry: &'a NamespaceRegistry) -> Option<&'a str> {
        match self.namespace(registry) {
            Some(receiver) => registry.by_key(receiver)?.active_peer(),
            // Neither cluster had the namespace when the command named it.
            None if self.entry.namespace_id.is_empty() => None,
            None => Some(&registry.find(&self.from_namespace.name)?.replicated()?.peer),
        }
    }

    /// Delays the message until this node and the sender agree on the last failover. Otherwise the receiver could
    /// reply to a cluster that has yet to step down, and the reply would be lost with that cluster's changes.
    pub fn require_same_failover(&self, registry: &NamespaceRegistry) -> Result<()> {
        let sender = registry.named_in_history(&self.from_namespace.name, &self.from_namespace.id);
        match sender.and_then(|namespace| namespace.replicated()) {
            Some(own) if own.version != self.from_failover_version => {
                Err(Error::Unavailable("the sender's namespace is failing over".into()))
            }
            _ => Ok(()),
        }
    }

    pub fn selector(&self) -> Selector {
        match self.entry.kind() {
            MessageKind::TerminateChild
            | MessageKind::CancelChild
            | MessageKind::ReportToParent
            | MessageKind::ReportToSchedule => Selector::Current,
            MessageKind::StartChild | MessageKind::ScheduleFirstTask => Selector::run(self.to_run_id()),
            MessageKind::Cancel => self.cancel_request().selector(),
            MessageKind::Signal => signal::signal_selector(self.to_run_id(), &self.entry.request_id),
        }
    }

    pub(super) fn cancel_request(&self) -> Once<'_> {
        Once::new("cancel", &format!("{}/{}", self.from.run_id, self.entry.id), self.to_run_id())
    }

    /// Frees memory: a message that has been delivered may wait for thousands of others before it is acknowledged.
    pub fn discard_payloads(&mut self) {
        match &mut self.source_event.attributes {
            Some(EventKind::StartChildWorkflowExecutionInitiatedEventAttributes(a)) => {
                a.input = None;
                a.memo = None;
            }
            Some(EventKind::SignalExternalWorkflowExecutionInitiatedEventAttributes(a)) => a.input = None,
            _ => {}
        }
    }

    pub fn forward(&mut self, run_id: OwnedRunId) {
        self.to_run_id = run_id.into();
    }

    pub(super) fn is_to_itself(&self) -> bool {
        self.entry.namespace_id == self.from_namespace.id
            && self.entry.to.workflow_id == self.from.workflow_id
    }
}

/// The name and id of the namespace that a command names. An unknown one is refused on delivery.
pub(super) fn resolve_namespace(cx: &Context, name: String) -> Result<(String, String)> {
    validate::length(&cx.limits, "namespace", &name)?;
    let name = if name.is_empty() { cx.namespace.name().to_owned() } else { name };
    let id = cx.registry.namespace_id_for(&cx.namespace, &name).unwrap_or_default().to_owned();
    Ok((name, id))
}

impl Run {
    pub fn has_pending_messages(&self) -> bool {
        !self.outbox.is_empty() && !self.is_staged()
    }

    /// When the messages that are still unanswered are to be sent again.
    pub(super) fn outbox_deadline(&self) -> Option<Time> {
        if !self.has_pending_messages() {
            return None;
        }
        Some(match self.working.outbox_backoff {
            Some(backoff) => backoff.until,
            None => self.working.latest_at + Duration::from_secs(RETRY_FIRST_S),
        })
    }

    /// Follows every step, as an attempt at delivery does. A new message or an answer ends the backoff.
    pub(super) fn back_off_outbox(&mut self, cx: &Context) {
        let backoff = self.working.outbox_backoff;
        if backoff.is_some() && self.outbox.is_changed() {
            self.working.outbox_backoff = None;
        } else if self.outbox_deadline().is_some_and(|at| at <= cx.now) && !self.outbox.is_changed() {
            let pause_s = (2 * backoff.map_or(RETRY_FIRST_S, |backoff| backoff.pause_s)).min(RETRY_MAX_S);
            if pause_s == RETRY_MAX_S && backoff.is_some_and(|backoff| backoff.pause_s < RETRY_MAX_S) {
                cx.warn("a message to another workflow has gone unanswered for a minute".to_owned());
            }
            let pause = Duration::from_secs(pause_s);
            let until = cx.now + (pause - cx.jitter(pause / 5));
            self.working.outbox_backoff = Some(OutboxBackoff { until, pause_s });
        }
    }

    /// An id for a report. It is new each time, because an answer to an earlier report must not stand for this one.
    pub(super) fn next_message_id(&self) -> i64 {
        self.outbox.iter().next_back().map_or(0, |last| last.id).max(self.recorded.last_event_id) + 1
    }

    /// How many messages of a kind are on their way. Counted only when that could reach `limit`.
    pub(super) fn pending_of_kind(&self, kind: MessageKind, limit: usize) -> usize {
        if self.outbox.len() < limit {
            0
        } else {
            self.outbox.iter().filter(|sent| sent.kind() == kind).count()
        }
    }

    /// An id for what the event `event_id` asks for, which a reset to a later point leaves the same.
    pub(super) fn derived_id(&self, event_id: EventId) -> String {
        let author_run_id = match self.recorded.reset_as.as_str() {
            "" => &self.origin.started.original_execution_run_id,
            run_id => run_id,
        };
        Uuid::new_v5(&Uuid::NAMESPACE_OID, format!("{author_run_id}/{event_id}").as_bytes()).to_string()
    }

    /// The outbox, oldest first, with where to read each message's source event.
    pub fn messages<'a>(
        &'a self,
        cx: &'a Context,
    ) -> impl Iterator<Item = (OutboxMessage, Option<HistorySlice>)> + 'a {
        let NamespaceInfo { name, id, .. } = &cx.namespace.info;
        self.outbox.iter().map(|entry| {
            let source = match entry.kind() {
                MessageKind::StartChild | MessageKind::Signal | MessageKind::Cancel => {
                    Some(EventId(entry.id))
                }
                MessageKind::ReportToParent | MessageKind::ReportToSchedule => Some(self.last_event_id()),
                MessageKind::ScheduleFirstTask | MessageKind::TerminateChild | MessageKind::CancelChild => {
                    None
                }
            };
            let message = OutboxMessage {
                entry: entry.clone(),
                to_run_id: entry.to.run_id.clone(),
                from: self.execution(),
                from_namespace: NamespaceInfo { name: name.clone(), id: id.clone(), ..Default::default() },
                from_first_run_id: self.first_run_id().into(),
                root: self.root(),
                priority: self.recorded.priority.clone(),
                from_queue: self.normal_queue().name,
                parent_initiated_id: self.origin.started.parent_initiated_event_id,
                source_event: HistoryEvent::default(),
                from_failover_version: cx.namespace.failover_version(),
                is_retry: self.working.outbox_backoff.is_some(),
                restore_marker: self.restore_marker_for_child(cx),
                versioning: self.recorded.versioning.clone(),
            };
            (message, source.map(|id| self.history_slice(id..=id)))
        })
    }

    /// Takes the receiver's final answer.
    pub fn acknowledge(&mut self, cx: &Context, message: OutboxMessage, answer: Answer) {
        let id = message.entry.id;
        if self.outbox.get(&id) != Some(&message.entry) {
            return;
        }
        let refusal = if let Answer::Refused(refusal) = answer { Some(refusal) } else { None };
        self.outbox.remove(&id);
        match (message.entry.kind(), message.source_event.attributes) {
            (
                MessageKind::StartChild,
                Some(EventKind::StartChildWorkflowExecutionInitiatedEventAttributes(initiated)),
            ) => {
                self.child_start_answered(cx, message.entry, initiated, refusal);
            }
            (MessageKind::ScheduleFirstTask, _) if refusal.is_some() => self.child_vanished(cx, EventId(id)),
            (MessageKind::Signal | MessageKind::Cancel, Some(initiated)) if self.is_open() => {
                self.receive(cx, event(cx, signal::delivery_event(EventId(id), initiated, refusal)));
            }
            _ => {}
        }
    }
}
