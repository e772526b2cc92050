//! Task queues as the rules see them: the tasks in them, and the permits that those take.
//!
//! Knows nothing of pollers, or of how a limit is kept.

mod id;
mod policy;

pub use id::QueueId;
use std::cmp::Ordering;

use outlast_proto::api::Priority;

pub use crate::schema::queue::Policy;
use crate::{EventId, RowId, Time};

/// Priorities run from 1, which goes first, to this.
pub const PRIORITY_LEVELS: i32 = 5;
const PRIORITY_DEFAULT: i32 = 3;
/// Stands for all of a queue's fairness keys where permits are counted or capped.
pub const WHOLE_QUEUE: &str = "";

/// Work that an entity has ready for a worker.
#[derive(Clone, Debug, PartialEq)]
pub struct Task {
    pub queue: QueueId,
    pub priority: Priority,
    pub ready_at: Time,
    /// Tells apart the tasks of one entity. An activity's is its Scheduled event, or 0 if it stands alone.
    pub id: i64,
    /// Starting the task takes a [`ConcurrencyPermit`].
    pub takes_permit: bool,
}

impl Task {
    /// [`EventId::NONE`] for a workflow task, and for a standalone activity.
    pub fn scheduled_event_id(&self) -> EventId {
        EventId(self.id)
    }

    pub fn priority_level(&self) -> i32 {
        match self.priority.priority_key {
            0 => PRIORITY_DEFAULT,
            key => key.min(PRIORITY_LEVELS),
        }
    }

    /// See [`is_ranked`].
    pub fn is_ranked(&self) -> bool {
        is_ranked(self.priority_level(), &self.priority.fairness_key)
    }

    pub fn fairness_queue(&self) -> FairnessQueue {
        FairnessQueue { key: self.priority.fairness_key.clone(), takes_permit: self.takes_permit }
    }
}

/// Whether such a task has a priority or a fairness key, so that more than its age decides when it goes.
pub fn is_ranked(priority_level: i32, fairness_key: &str) -> bool {
    priority_level != PRIORITY_DEFAULT || !fairness_key.is_empty()
}

/// Names the tasks of one priority level that wait behind one another. A workflow that has its permit must not wait
/// behind one that has none, so a fairness key may have two fairness queues.
#[derive(Clone, Debug, Default, Eq)]
pub struct FairnessQueue {
    pub key: String,
    pub takes_permit: bool,
}

impl Ord for FairnessQueue {
    fn cmp(&self, other: &Self) -> Ordering {
        compare_keys(self.key.as_bytes(), other.key.as_bytes())
            .then(self.takes_permit.cmp(&other.takes_permit))
    }
}

impl PartialOrd for FairnessQueue {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for FairnessQueue {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

/// The usual order of bytes. Most fairness keys are empty, and glibc's `memcmp` is slow on the dangling pointer of
/// an empty string: that took 6% of the CPU of a fan-out.
pub fn compare_keys(a: &[u8], b: &[u8]) -> Ordering {
    if a.is_empty() || b.is_empty() { a.len().cmp(&b.len()) } else { a.cmp(b) }
}

/// A task in the backlog, with the way back to its entity.
#[derive(Clone, Debug, PartialEq)]
pub struct TaskRef {
    pub task: Task,
    pub owner: RowId,
    pub owner_name: String,
}

/// What a running activity or workflow holds, and what caps count.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConcurrencyPermit {
    pub queue: QueueId,
    pub key: String,
}

/// The counts that a permit of this fairness key is part of.
pub fn scopes(key: &str) -> impl Iterator<Item = &str> {
    std::iter::once(WHOLE_QUEUE).chain((key != WHOLE_QUEUE).then_some(key))
}
