//! The calls that a run makes through Nexus: starts, cancellations and callbacks.
//!
//! An attempt is recorded before it is made, with a time by which it must have been answered. So one
//! that a crash cuts short is made again, and nothing else needs remembering.

use std::time::Duration;

use outlast_proto::api::*;

use super::Run;
use crate::failure::shorten;
use crate::nexus::{Outcome, Verdict};
use crate::schema::run::Call;
use crate::state::Row;
use crate::{Context, Entity, EventId, Time};

const RETRY_FIRST: Duration = Duration::from_secs(1);
const RETRY_MAX: Duration = Duration::from_secs(3600);
/// Added to an attempt's timeout, so that an answer that came in time can still be recorded.
const GRACE: Duration = Duration::from_secs(3);

/// Names one of a run's calls. A start has the number of its operation's Scheduled event, a cancellation has the
/// negative of that, and callbacks come after every event.
///
/// As the key of a stored row, it is encoded as a bare `i64` is.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, prost::Message)]
pub struct CallId(#[prost(int64, tag = "1")] pub i64);

impl CallId {
    const FIRST_CALLBACK: Self = Self(1 << 40);

    pub fn start(operation: EventId) -> Self {
        Self(operation.0)
    }

    pub fn cancel(operation: EventId) -> Self {
        Self(-operation.0)
    }

    /// For a new callback, given the last of the run's calls.
    pub fn callback_after(last: Option<&Call>) -> Self {
        Self(last.map_or(0, |last| last.id + 1)).max(Self::FIRST_CALLBACK)
    }

    pub fn is_cancel(self) -> bool {
        self.0 < 0
    }

    /// The Scheduled event of the operation that the call starts or cancels.
    pub fn operation(self) -> EventId {
        EventId(self.0.abs())
    }
}

impl Row for Call {
    type Key = CallId;

    fn key(&self) -> CallId {
        CallId(self.id)
    }

    fn deadline(&self) -> Option<Time> {
        self.due_at
    }
}

impl Call {
    pub fn on_standby(CallId(id): CallId, since: Time, event_bytes: u64) -> Self {
        Self { id, since, event_bytes, state: CallbackState::Standby.into(), ..Self::default() }
    }

    pub fn make_at(&mut self, at: Time) {
        self.state = CallbackState::BackingOff.into();
        self.due_at = Some(at);
    }

    pub fn end(&mut self, at: Time, failure: Option<Failure>) {
        self.set_state(if failure.is_some() { CallbackState::Failed } else { CallbackState::Succeeded });
        self.due_at = None;
        self.last_ended_at = Some(at);
        self.last_failure = failure.map(Box::new);
        self.attempts = self.attempts.saturating_add(1);
    }

    /// As [`Self::end`], for a failure that only the run's state will hold.
    pub fn end_with(&mut self, cx: &Context, failure: Option<&Failure>) {
        self.end(cx.now, failure.map(|failure| shorten(failure, cx.limits.retry_failure_bytes)));
    }

    fn back_off(&mut self, cx: &Context, outcome: &Outcome) {
        let pause = (RETRY_FIRST * (1 << self.attempts.min(16))).min(RETRY_MAX);
        self.end_with(cx, outcome.failure.as_ref());
        self.make_at(cx.now + (pause - cx.jitter(pause / 5)));
    }

    pub fn is_out(&self) -> bool {
        self.due_at.is_some() && self.state() == CallbackState::Scheduled
    }

    pub fn next_attempt_time(&self) -> Option<Timestamp> {
        self.due_at.filter(|_| self.state() == CallbackState::BackingOff)?.wire()
    }
}

/// One attempt at a call, which the host makes after the commit.
pub struct Attempt {
    pub id: AttemptId,
    pub timeout: Duration,
    /// The event that has the payloads, and its size.
    pub event_id: EventId,
    pub event_bytes: usize,
    pub content: Content,
}

#[derive(Clone, Copy)]
pub struct AttemptId {
    call: CallId,
    /// How many attempts had ended before this one.
    earlier: i32,
}

pub enum Content {
    /// The request lacks the input and the workflow's headers.
    Request {
        endpoint_id: String,
        request: Box<nexus::Request>,
    },
    Callback {
        to: callback::Nexus,
        link: nexus::Link,
        started_at: Time,
    },
}

impl Run {
    /// Whether a call has an attempt out, or to come.
    pub fn has_calls(&self) -> bool {
        self.calls.next_deadline().is_some() && !self.is_staged()
    }

    pub(super) fn is_calling(&self) -> bool {
        self.calls.iter().any(Call::is_out)
    }

    /// Records the attempts that are due. An attempt for which `admit` finds no room backs off. Adds no event.
    pub fn begin_attempts<Room>(
        &mut self,
        cx: &Context,
        mut admit: impl FnMut(&Attempt) -> Option<Room>,
    ) -> Vec<(Attempt, Room)> {
        let mut begun = Vec::new();
        while let Some(call) = self.calls.next_due().filter(|call| call.due_at <= Some(cx.now)) {
            let was_lost = call.is_out();
            let id = AttemptId { call: call.key(), earlier: call.attempts.saturating_add(was_lost.into()) };
            let longest = Duration::from_millis(cx.limits.nexus_attempt_ms as u64);
            let (event_id, content, timeout) = match call.callback {
                Some(_) => (self.last_event_id(), self.callback_content(cx, call), longest),
                None => {
                    let (content, time_left) = self.operation_content(cx, id.call);
                    (id.call.operation(), content, time_left.map_or(longest, |left| left.min(longest)))
                }
            };
            let attempt = Attempt { id, timeout, event_id, event_bytes: call.event_bytes as usize, content };
            let room = admit(&attempt);
            self.calls.edit(&id.call, |call| {
                call.attempts = id.earlier;
                call.set_state(CallbackState::Scheduled);
                call.due_at = Some(cx.now + timeout + GRACE);
                if room.is_none() {
                    let message = "too many calls to the same receiver are under way";
                    call.back_off(cx, &Outcome::error("RESOURCE_EXHAUSTED", message));
                }
            });
            if let Some(room) = room {
                begun.push((attempt, room));
            }
        }
        begun
    }

    pub fn end_attempt(&mut self, cx: &Context, id: AttemptId, outcome: Outcome) {
        // An operation whose time ran out a moment ago must not succeed.
        self.wake(cx);
        let Some(call) = self.calls.get(&id.call).filter(|call| call.due_at.is_some()) else { return };
        let outcome = outcome.within_limits(cx);
        if outcome.verdict() == Verdict::Missed && !self.gives_up_on(call) {
            // A later attempt may have begun, if this one was taken for lost.
            if call.attempts == id.earlier {
                self.calls.edit(&id.call, |call| call.back_off(cx, &outcome));
            }
        } else if call.callback.is_some() {
            self.calls.edit(&id.call, |call| call.end_with(cx, outcome.failure.as_ref()));
        } else if id.call.is_cancel() {
            self.take_cancel_outcome(cx, id.call.operation(), outcome);
        } else {
            self.take_outcome(cx, id.call.operation(), outcome);
        }
    }

    pub(super) fn link_to(&self, cx: &Context, reference: link::workflow_event::Reference) -> nexus::Link {
        let WorkflowExecution { workflow_id, run_id } = self.execution();
        let namespace = cx.namespace.name().to_owned();
        let reference = Some(reference);
        crate::nexus::links::to_url(&link::WorkflowEvent { namespace, workflow_id, run_id, reference })
    }
}
