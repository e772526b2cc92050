//! The part of one fairness queue that is in memory.
//!
//! Rows do not commit in the order of their keys, so there is no cursor: a reload reads from the head.

use std::collections::BTreeMap;

use outlast_core::{RowId, TaskRef, Time};

/// The order within a fairness queue. It ends with the rest of the priority, so that news of a task as it was
/// before its priority changed cannot be taken for news of the task as it is.
pub type Place = (Time, RowId, i64, i32, u32);

pub fn place(TaskRef { task, owner, .. }: &TaskRef) -> Place {
    (task.ready_at, *owner, task.id, task.priority.priority_key, task.priority.fairness_weight.to_bits())
}

#[derive(Default)]
pub struct Window {
    task_refs: BTreeMap<Place, TaskRef>,
    /// The store has no rows but these, and those that are being started.
    pub is_whole: bool,
}

impl Window {
    pub fn new(task_refs: impl Iterator<Item = TaskRef>, is_whole: bool) -> Self {
        Self { task_refs: task_refs.map(|task_ref| (place(&task_ref), task_ref)).collect(), is_whole }
    }

    pub fn head(&self) -> Option<&TaskRef> {
        self.task_refs.values().next()
    }

    pub fn is_drained(&self) -> bool {
        self.is_whole && self.task_refs.is_empty()
    }

    pub fn take(&mut self) -> Option<TaskRef> {
        Some(self.task_refs.pop_first()?.1)
    }

    /// Leaves in the store a task ref that belongs behind rows which are not in memory.
    pub fn admit(&mut self, task_ref: TaskRef, depth: usize) {
        let place = place(&task_ref);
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
