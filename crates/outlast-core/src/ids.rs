//! The ids of Temporal's API, each with a type of its own, so that one cannot be passed for another.
//!
//! Protobuf messages, whether Temporal's or stored, hold the bare values. An id gets its type where it is read
//! from a message, and loses it where it is written to one.

use std::fmt::{self, Debug, Display, Formatter};
use std::ops::{Add, Sub};

use outlast_proto::api::HistoryEvent;

/// The name that a user gave a workflow. All the runs of an execution share it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct WorkflowId<'a>(pub &'a str);

/// Tells a run from the others of its workflow id, or a standalone activity from the others of its activity id.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct RunId<'a>(pub &'a str);

impl RunId<'_> {
    /// Names no run. A request that has it is for the current run.
    pub const NONE: Self = Self("");

    pub fn is_none(self) -> bool {
        self.0.is_empty()
    }

    pub fn to_owned(self) -> OwnedRunId {
        OwnedRunId(self.into())
    }
}

/// A [`RunId`] that outlives the message or run that it was read from.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct OwnedRunId(pub String);

impl OwnedRunId {
    pub fn borrowed(&self) -> RunId<'_> {
        RunId(&self.0)
    }
}

impl From<OwnedRunId> for String {
    fn from(id: OwnedRunId) -> String {
        id.0
    }
}

/// In messages and logs, an id is just its text.
macro_rules! as_text {
    ($id:ident) => {
        impl From<$id<'_>> for String {
            fn from(id: $id) -> String {
                id.0.to_owned()
            }
        }

        impl Display for $id<'_> {
            fn fmt(&self, f: &mut Formatter) -> fmt::Result {
                Display::fmt(self.0, f)
            }
        }

        impl Debug for $id<'_> {
            fn fmt(&self, f: &mut Formatter) -> fmt::Result {
                Debug::fmt(self.0, f)
            }
        }
    };
}

as_text!(WorkflowId);
as_text!(RunId);

/// An event's place in its run's history.
///
/// As the key of a stored row, it is encoded as a bare `i64` is.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, prost::Message)]
pub struct EventId(#[prost(int64, tag = "1")] pub i64);

impl EventId {
    /// Stands for an event that does not exist, or that waits in the buffer for its id.
    pub const NONE: Self = Self(0);
    pub const FIRST: Self = Self(1);
    /// Beyond the end of any history.
    pub const MAX: Self = Self(i64::MAX);

    pub fn of(event: &HistoryEvent) -> Self {
        Self(event.event_id)
    }
}

/// The id so many events later. It stops at [`EventId::MAX`], since a caller's token may hold any number.
impl Add<i64> for EventId {
    type Output = Self;

    fn add(self, events: i64) -> Self {
        Self(self.0.saturating_add(events))
    }
}

/// The id so many events earlier.
impl Sub<i64> for EventId {
    type Output = Self;

    fn sub(self, events: i64) -> Self {
        Self(self.0.saturating_sub(events))
    }
}

/// How many events lie from `earlier` up to this one.
impl Sub for EventId {
    type Output = i64;

    fn sub(self, earlier: Self) -> i64 {
        self.0.saturating_sub(earlier.0)
    }
}

impl Display for EventId {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        Display::fmt(&self.0, f)
    }
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;

    #[test]
    fn an_event_id_is_encoded_as_its_number() {
        for number in [0, 1, 300, i64::MAX] {
            assert_eq!(EventId(number).encode_to_vec(), number.encode_to_vec());
        }
    }

    #[test]
    fn no_event_id_comes_after_the_last() {
        assert_eq!(EventId::MAX + 1, EventId::MAX);
    }
}
