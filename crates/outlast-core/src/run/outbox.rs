//! Messages to other runs. Each stays in the sender's state until it is answered, and is
//! delivered at least once, so a receiver must take a repeat in its stride.

use std::time::Duration;

use outlast_proto::api::*;
use prost::Message;
use uuid::Uuid;

use super::history::event;
use super::task::SERVER_IDENTITY;
use super::{Once, Run, signal};
use crate::namespace::Directory;
use crate::state::{Part, Row};
use crate::{Alias, Context, Error, Excerpt, Family, Machine, NamespaceKey, Result, Time, validate};

/// How soon the outbox is taken up again, after a crash or a delivery that failed.
const RETRY_FIRST_S: u64 = 1;
const RETRY_MAX_S: u64 = 60;

/// Of an outbox that has not changed since it last fell due. In between, the run needs no memory and no writes.
#[derive(Clone, Copy, PartialEq, Message)]
pub(super) struct Backoff {
    #[prost(message, required, tag = 1)]
    until: Time,
    #[prost(uint64, tag = 2)]
    pause_s: u64,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct Envelope {
    /// Orders the outbox. For a command's message, it is the id of its Initiated event.
    #[prost(int64, tag = 1)]
    pub id: i64,
    #[prost(enumeration = "Errand", tag = 2)]
    pub errand: i32,
    #[prost(string, tag = 3)]
    pub namespace: String,
    #[prost(string, tag = 4)]
    pub namespace_id: String,
    #[prost(message, required, tag = 5)]
    pub to: WorkflowExecution,
    /// Of a signal. It is fixed by the Initiated event, so that a reset cannot make it a new signal.
    #[prost(string, tag = 6)]
    pub request_id: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub(super) enum Errand {
    StartChild = 0,
    /// The parent has recorded the start: the child may run, or must say again how it ended.
    GreetChild = 1,
    TerminateChild = 2,
    CancelChild = 3,
    ReportToParent = 4,
    Signal = 5,
    Cancel = 6,
    /// Goes to a schedule id and the request id of an action, in place of a workflow id and run id.
    ReportToSchedule = 7,
}

impl Envelope {
    pub fn new(id: i64, errand: Errand, namespace: &str, namespace_id: &str, to: WorkflowExecution) -> Self {
        Self {
            id,
            errand: errand.into(),
            namespace: namespace.to_owned(),
            namespace_id: namespace_id.to_owned(),
            to,
            request_id: String::new(),
        }
    }

    pub fn namespace_in(&self, directory: &Directory) -> Option<NamespaceKey> {
        directory.named_in_history(&self.namespace, &self.namespace_id).map(|namespace| namespace.key())
    }
}

impl Row for Envelope {
    type Key = i64;

    fn key(&self) -> i64 {
        self.id
    }
}

/// A message on its way, with what its receiver must know of the sender.
#[derive(Clone, PartialEq, Message)]
pub struct Letter {
    #[prost(message, required, tag = 1)]
    pub(super) envelope: Envelope,
    /// Differs from the envelope's once the letter has been forwarded along a chain.
    #[prost(string, tag = 2)]
    to_run_id: String,
    #[prost(message, required, tag = 3)]
    pub(super) from: WorkflowExecution,
    #[prost(message, required, tag = 4)]
    pub(super) from_namespace: NamespaceInfo,
    #[prost(string, tag = 5)]
    pub(super) from_first_run_id: String,
    #[prost(message, required, tag = 6)]
    pub(super) root: WorkflowExecution,
    #[prost(message, optional, tag = 7)]
    pub(super) priority: Option<Priority>,
    #[prost(string, tag = 8)]
    pub(super) from_queue: String,
    #[prost(int64, tag = 9)]
    pub(super) parent_initiated_id: i64,
    /// The sender's event that holds the payloads.
    #[prost(message, required, tag = 10)]
    pub enclosure: HistoryEvent,
    /// Of the sender's namespace.
    #[prost(int64, tag = 11)]
    from_failover_version: i64,
    /// Its outbox has fallen due with no answer.
    #[prost(bool, tag = 12)]
    pub is_retry: bool,
    #[prost(message, optional, boxed, tag = 20)]
    pub(super) doubt: Option<Box<super::restore::Doubt>>,
    #[prost(message, optional, boxed, tag = 40)]
    pub(super) versioning: Option<Box<WorkflowExecutionVersioningInfo>>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    Done,
    Refused(Refusal),
    /// The letter is for this later run of the chain.
    Forward(String),
}

#[derive(Clone, Copy, Debug, PartialEq, prost::Enumeration)]
pub enum Refusal {
    NoNamespace = 1,
    NoWorkflow = 2,
    AlreadyExists = 3,
    TooManySignals = 4,
}

impl Letter {
    pub fn id(&self) -> i64 {
        self.envelope.id
    }

    /// Letters with the same receiver must be delivered in order.
    pub fn receiver(&self) -> (&str, &str) {
        (&self.envelope.namespace, &self.envelope.to.workflow_id)
    }

    /// The receiver's namespace, unless it is gone or another has taken its name.
    pub fn namespace(&self, directory: &Directory) -> Option<NamespaceKey> {
        self.envelope.namespace_in(directory)
    }

    /// The other cluster to send it to, if its receiver is not active on the sender's.
    pub fn peer<'a>(&self, directory: &'a Directory) -> Option<&'a str> {
        match self.namespace(directory) {
            Some(receiver) => directory.by_key(receiver)?.active_peer(),
            // Neither cluster had the namespace when the command named it.
            None if self.envelope.namespace_id.is_empty() => None,
            None => Some(&directory.find(&self.from_namespace.name)?.replicated()?.peer),
        }
    }

    /// Holds the letter back until this node and the sender agree on the last failover. Otherwise the receiver
    /// could reply to an old side that has yet to step down, and the reply would be lost with that side's changes.
    pub fn require_same_failover(&self, directory: &Directory) -> Result<()> {
        let sender = directory.named_in_history(&self.from_namespace.name, &self.from_namespace.id);
        match sender.and_then(|it| it.replicated()) {
            Some(own) if own.version != self.from_failover_version => {
                Err(Error::Unavailable("the sender's namespace is failing over".into()))
            }
            _ => Ok(()),
        }
    }

    pub fn alias(&self) -> Alias {
        match self.envelope.errand() {
            Errand::TerminateChild
            | Errand::CancelChild
            | Errand::ReportToParent
            | Errand::ReportToSchedule => Alias::Current,
            Errand::StartChild | Errand::GreetChild => Alias::run(&self.to_run_id),
            Errand::Cancel => self.cancel_request().alias(),
            Errand::Signal => signal::signal_alias(&self.to_run_id, &self.envelope.request_id),
        }
    }

    fn cancel_request(&self) -> Once<'_> {
        Once::new("cancel", &format!("{}/{}", self.from.run_id, self.envelope.id), &self.to_run_id)
    }

    /// Once delivered, it may wait for thousands of others to be.
    pub fn discard_payloads(&mut self) {
        match &mut self.enclosure.attributes {
            Some(EventKind::StartChildWorkflowExecutionInitiatedEventAttributes(a)) => {
                (a.input, a.memo) = (None, None)
            }
            Some(EventKind::SignalExternalWorkflowExecutionInitiatedEventAttributes(a)) => a.input = None,
            _ => {}
        }
    }

    pub fn forward(&mut self, run_id: String) {
        self.to_run_id = run_id;
    }

    fn is_to_itself(&self) -> bool {
        self.envelope.namespace_id == self.from_namespace.id
            && self.envelope.to.workflow_id == self.from.workflow_id
    }
}

/// The name and id of the namespace that a command names. An unknown one is refused on delivery.
pub(super) fn resolve_namespace(cx: &Context, name: String) -> Result<(String, String)> {
    validate::length(&cx.limits, "namespace", &name)?;
    let name = if name.is_empty() { cx.namespace.name().to_owned() } else { name };
    let id = cx.directory.namespace_id_for(&cx.namespace, &name).unwrap_or_default().to_owned();
    Ok((name, id))
}

impl Run {
    pub fn has_mail(&self) -> bool {
        !self.outbox.is_empty() && !self.is_dormant()
    }

    /// When the messages that are still unanswered are to be sent again.
    pub(super) fn outbox_deadline(&self) -> Option<Time> {
        let first = || self.working.latest_at + Duration::from_secs(RETRY_FIRST_S);
        self.has_mail().then(|| self.working.outbox_backoff.map_or_else(first, |backoff| backoff.until))
    }

    /// Follows every step, as an attempt at delivery does. A new message or an answer ends the backoff.
    pub(super) fn back_off_outbox(&mut self, cx: &Context) {
        let backoff = self.working.outbox_backoff;
        if backoff.is_some() && self.outbox.is_changed() {
            self.working.outbox_backoff = None;
        } else if self.outbox_deadline().is_some_and(|at| at <= cx.now) && !self.outbox.is_changed() {
            let pause_s = (2 * backoff.map_or(RETRY_FIRST_S, |it| it.pause_s)).min(RETRY_MAX_S);
            if pause_s == RETRY_MAX_S && backoff.is_some_and(|it| it.pause_s < RETRY_MAX_S) {
                cx.warn("a message to another workflow has gone unanswered for a minute".to_owned());
            }
            let pause = Duration::from_secs(pause_s);
            let until = cx.now + (pause - cx.jitter(pause / 5));
            self.working.outbox_backoff = Some(Backoff { until, pause_s });
        }
    }

    /// For a report. It is new each time: an answer to an earlier report must not stand for this one.
    pub(super) fn next_letter_id(&self) -> i64 {
        self.outbox.iter().next_back().map_or(0, |last| last.id).max(self.recorded.last_event_id) + 1
    }

    /// How many messages of a kind are on their way. Counted only when that could reach `limit`.
    pub(super) fn posted(&self, errand: Errand, limit: usize) -> usize {
        if self.outbox.len() < limit {
            0
        } else {
            self.outbox.iter().filter(|sent| sent.errand() == errand).count()
        }
    }

    /// An id for what the event `event_id` asks for, which a reset to a later point leaves the same.
    pub(super) fn derived_id(&self, event_id: i64) -> String {
        let author = match self.recorded.reset_as.as_str() {
            "" => &self.origin.started.original_execution_run_id,
            run_id => run_id,
        };
        Uuid::new_v5(&Uuid::NAMESPACE_OID, format!("{author}/{event_id}").as_bytes()).to_string()
    }

    /// The outbox, oldest first, with where to read each letter's enclosure.
    pub fn letters<'a>(&'a self, cx: &'a Context) -> impl Iterator<Item = (Letter, Option<Excerpt>)> + 'a {
        let NamespaceInfo { name, id, .. } = &cx.namespace.info;
        self.outbox.iter().map(|envelope| {
            let source = match envelope.errand() {
                Errand::StartChild | Errand::Signal | Errand::Cancel => Some(envelope.id),
                Errand::ReportToParent | Errand::ReportToSchedule => Some(self.recorded.last_event_id),
                Errand::GreetChild | Errand::TerminateChild | Errand::CancelChild => None,
            };
            let letter = Letter {
                envelope: envelope.clone(),
                to_run_id: envelope.to.run_id.clone(),
                from: self.execution(),
                from_namespace: NamespaceInfo { name: name.clone(), id: id.clone(), ..Default::default() },
                from_first_run_id: self.first_run_id().to_owned(),
                root: self.root(),
                priority: self.recorded.priority.clone(),
                from_queue: self.normal_queue().name,
                parent_initiated_id: self.origin.started.parent_initiated_event_id,
                enclosure: HistoryEvent::default(),
                from_failover_version: cx.namespace.failover_version(),
                is_retry: self.working.outbox_backoff.is_some(),
                doubt: self.doubt_for_child(cx),
                versioning: self.recorded.versioning.clone(),
            };
            (letter, source.map(|id| self.excerpt(id..id + 1)))
        })
    }

    /// Takes the receiver's final answer.
    pub fn acknowledge(&mut self, cx: &Context, letter: Letter, answer: Answer) {
        let id = letter.envelope.id;
        if self.outbox.get(&id) != Some(&letter.envelope) {
            return;
        }
        let refusal = if let Answer::Refused(refusal) = answer { Some(refusal) } else { None };
        self.outbox.remove(&id);
        match (letter.envelope.errand(), letter.enclosure.attributes) {
            (
                Errand::StartChild,
                Some(EventKind::StartChildWorkflowExecutionInitiatedEventAttributes(initiated)),
            ) => {
                self.child_start_answered(cx, letter.envelope, initiated, refusal);
            }
            (Errand::GreetChild, _) if refusal.is_some() => self.child_vanished(cx, id),
            (Errand::Signal | Errand::Cancel, Some(initiated)) if self.is_open() => {
                self.receive(cx, event(cx, signal::delivery_event(id, initiated, refusal)));
            }
            _ => {}
        }
    }
}

impl Family<Run> {
    /// The step's alias is the letter's. An error means that the letter should come again.
    pub fn deliver(&mut self, cx: &Context, letter: &Letter) -> Result<Answer> {
        match (letter.envelope.errand(), &letter.enclosure.attributes) {
            (
                Errand::StartChild,
                Some(EventKind::StartChildWorkflowExecutionInitiatedEventAttributes(initiated)),
            ) => Ok(self.start_as_child(cx, letter, initiated.clone())),
            (Errand::GreetChild, _) => Ok(self.greet_child(cx, letter)),
            (Errand::TerminateChild | Errand::CancelChild, _) => Ok(self.follow_parent_close(cx, letter)),
            (Errand::ReportToParent, Some(closing)) => match &mut self.current {
                Some(parent) => parent.take_child_report(cx, letter, closing.clone()),
                None => Ok(Answer::Done),
            },
            (Errand::Signal, _) if self.deleted_run_took(&letter.envelope.request_id) => Ok(Answer::Done),
            (
                Errand::Signal,
                Some(EventKind::SignalExternalWorkflowExecutionInitiatedEventAttributes(initiated)),
            ) => {
                let target = self.signal_target(&letter.to_run_id).ok();
                let Some(run) = target.filter(|run| run.hears(cx, letter, initiated.child_workflow_only))
                else {
                    return Ok(Answer::Refused(Refusal::NoWorkflow));
                };
                let request = SignalWorkflowExecutionRequest {
                    signal_name: initiated.signal_name.clone(),
                    input: initiated.input.clone(),
                    header: initiated.header.clone(),
                    identity: SERVER_IDENTITY.to_owned(),
                    request_id: letter.envelope.request_id.clone(),
                    ..Default::default()
                };
                match run.signal(cx, request, Some(letter.from.clone())) {
                    Err(Error::NotFound(_)) => Ok(Answer::Refused(Refusal::NoWorkflow)),
                    Err(Error::Invalid(_)) => Ok(Answer::Refused(Refusal::TooManySignals)),
                    other => other.map(|()| Answer::Done),
                }
            }
            (
                Errand::Cancel,
                Some(EventKind::RequestCancelExternalWorkflowExecutionInitiatedEventAttributes(initiated)),
            ) => {
                let requested = WorkflowExecutionCancelRequestedEventAttributes {
                    cause: initiated.reason.clone(),
                    external_initiated_event_id: letter.envelope.id,
                    external_workflow_execution: Some(letter.from.clone()),
                    identity: SERVER_IDENTITY.to_owned(),
                };
                let result = letter.cancel_request().apply(self, |run| {
                    if !run.hears(cx, letter, initiated.child_workflow_only) {
                        return Err(super::no_such_run());
                    }
                    run.take_cancel_request(cx, event(cx, requested));
                    Ok(())
                });
                Ok(if matches!(result, Some(Ok(()))) {
                    Answer::Done
                } else {
                    Answer::Refused(Refusal::NoWorkflow)
                })
            }
            _ => Err(Error::damaged("a message does not match its event")),
        }
    }
}

impl Run {
    fn hears(&self, cx: &Context, letter: &Letter, only_as_child: bool) -> bool {
        let started = &self.origin.started;
        let sender = cx.directory.named_in_history(&letter.from_namespace.name, &letter.from_namespace.id);
        let parent_id = &started.parent_workflow_namespace_id;
        // The sender's namespace may be on another cluster only.
        let is_from_parents_namespace =
            letter.from_namespace.id == *parent_id || sender.is_some_and(|it| it.has_had_id(parent_id));
        let is_child = is_from_parents_namespace
            && started
                .parent_workflow_execution
                .as_ref()
                .is_some_and(|p| p.workflow_id == letter.from.workflow_id);
        !letter.is_to_itself() && (is_child || !only_as_child)
    }
}
