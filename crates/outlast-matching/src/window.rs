//! The part of one line that is in memory.
//!
//! Rows do not commit in the order of their keys, so there is no cursor: a reload reads from the head.

use std::collections::BTreeMap;

use outlast_core::{Key, Ticket, Time};

/// The order within a line. It ends with the rest of the priority, so that news of a task as it was
/// before its priority changed cannot be taken for news of the task as it is.
pub type Place = (Time, Key, i64, i32, u32);

pub fn place(Ticket { task, owner, .. }: &Ticket) -> Place {
    (task.ready_at, *owner, task.id, task.priority.priority_key, task.priority.fairness_weight.to_bits())
}

#[derive(Default)]
pub struct Window {
    tickets: BTreeMap<Place, Ticket>,
    /// The store has no rows but these, and those that are being started.
    pub is_whole: bool,
}

impl Window {
    pub fn new(tickets: impl Iterator<Item = Ticket>, is_whole: bool) -> Self {
        Self { tickets: tickets.map(|ticket| (place(&ticket), ticket)).collect(), is_whole }
    }

    pub fn head(&self) -> Option<&Ticket> {
        self.tickets.values().next()
    }

    pub fn is_drained(&self) -> bool {
        self.is_whole && self.tickets.is_empty()
    }

    pub fn take(&mut self) -> Option<Ticket> {
        Some(self.tickets.pop_first()?.1)
    }

    /// Leaves in the store a ticket that belongs behind rows which are not in memory.
    pub fn admit(&mut self, ticket: Ticket, depth: usize) {
        let place = place(&ticket);
        if self.is_whole || self.tickets.last_key_value().is_some_and(|(last, _)| place < *last) {
            self.tickets.insert(place, ticket);
        }
        if self.tickets.len() > depth {
            self.tickets.pop_last();
            self.is_whole = false;
        }
    }

    pub fn remove(&mut self, place: &Place) {
        self.tickets.remove(place);
    }
}
