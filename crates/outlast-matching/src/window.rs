//! The part of one fairness queue that is in memory: its oldest tasks.
//!
//! Rows do not commit in the order of their keys, so there is no cursor: a reload reads from the head.

use std::collections::BTreeMap;

use outlast_core::{RowId, TaskRef, Time};

/// A task's place within its fairness queue.
///
/// It ends with the rest of the task's priority. Otherwise a late queue event about the task as it was before
/// its priority changed could be taken for an event about the task as it is.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    ready_at: Time,
    owner: RowId,
    task_id: i64,
    priority_key: i32,
    fairness_weight_bits: u32,
}

impl Place {
    pub fn of(TaskRef { task, owner, .. }: &TaskRef) -> Self {
        Self {
            ready_at: task.ready_at,
            owner: *owner,
            task_id: task.id,
            priority_key: task.priority.priority_key,
            fairness_weight_bits: task.priority.fairness_weight.to_bits(),
        }
    }
}

/// By default it is empty, and the store may have more.
#[derive(Default)]
pub struct Window {
    task_refs: BTreeMap<Place, TaskRef>,
    /// The store has no rows but these, and those of tasks that are being started.
    is_whole: bool,
}

impl Window {
    pub fn new(task_refs: impl Iterator<Item = TaskRef>, is_whole: bool) -> Self {
        Self { task_refs: task_refs.map(|task_ref| (Place::of(&task_ref), task_ref)).collect(), is_whole }
    }

    /// For a fairness queue that has no task in the store either.
    pub fn drained() -> Self {
        Self { task_refs: BTreeMap::new(), is_whole: true }
    }

    pub fn is_drained(&self) -> bool {
        self.is_whole && self.task_refs.is_empty()
    }

    /// Missing if the store may have more.
    pub fn whole_len(&self) -> Option<usize> {
        self.is_whole.then_some(self.task_refs.len())
    }

    pub fn head(&self) -> Option<&TaskRef> {
        self.task_refs.values().next()
    }

    pub fn take(&mut self) -> Option<TaskRef> {
        self.task_refs.pop_first().map(|(_, task_ref)| task_ref)
    }

    /// Keeps at most `depth` tasks. A task that may belong behind rows which are not in memory is left to
    /// a later read.
    pub fn admit(&mut self, task_ref: TaskRef, depth: usize) {
        let place = Place::of(&task_ref);
        if self.is_whole || self.task_refs.last_key_value().is_some_and(|(last, _)| place < *last) {
            self.task_refs.insert(place, task_ref);
        }
        if self.task_refs.len() > depth {
            self.task_refs.pop_last();
            self.is_whole = false;
        }
    }

    pub fn remove(&mut self, place: &Place) {
        self.task_refs.remove(place);
    }
}
