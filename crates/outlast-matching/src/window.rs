//! The part of one queue's backlog that is in memory.
//!
//! Rows do not commit in the order of their keys, so there is no cursor: a reload reads from the head.

use std::collections::{BTreeMap, BTreeSet};

use outlast_core::{Key, Ticket, Time};

const TICKETS_MAX: usize = 256;

/// The order of the backlog.
type Place = (i32, Time, Key, i64);

fn place(ticket: &Ticket) -> Place {
    (ticket.task.rank(), ticket.task.ready_at, ticket.owner, ticket.task.id)
}

#[derive(Default)]
pub struct Window {
    tickets: BTreeMap<Place, Ticket>,
    /// With their owners, to be started.
    out: BTreeSet<Place>,
    /// The store has no rows but these.
    is_whole: bool,
    reload: Option<Reload>,
}

/// What was offered during a read, which may not have seen it.
#[derive(Default)]
struct Reload {
    arrivals: BTreeMap<Place, Ticket>,
    has_lost_track: bool,
}

impl Window {
    pub fn has_ticket(&self) -> bool {
        !self.tickets.is_empty()
    }

    pub fn is_drained(&self) -> bool {
        self.is_whole && self.tickets.is_empty()
    }

    pub fn is_busy(&self) -> bool {
        self.reload.is_some() || !self.out.is_empty()
    }

    pub fn take(&mut self) -> Option<Ticket> {
        let (place, ticket) = self.tickets.pop_first()?;
        self.out.insert(place);
        Some(ticket)
    }

    pub fn offer(&mut self, ticket: Ticket) {
        let place = place(&ticket);
        self.out.remove(&place);
        match &mut self.reload {
            Some(reload) if reload.arrivals.len() < TICKETS_MAX => {
                drop(reload.arrivals.insert(place, ticket))
            }
            Some(reload) => reload.has_lost_track = true,
            None => self.admit(place, ticket),
        }
    }

    /// Leaves in the store a ticket that belongs behind rows which are not in memory.
    fn admit(&mut self, place: Place, ticket: Ticket) {
        if self.is_whole || self.tickets.last_key_value().is_some_and(|(last, _)| place < *last) {
            self.tickets.insert(place, ticket);
        }
        if self.tickets.len() > TICKETS_MAX {
            self.tickets.pop_last();
            self.is_whole = false;
        }
    }

    pub fn retire(&mut self, ticket: &Ticket) {
        let place = place(ticket);
        self.out.remove(&place);
        self.tickets.remove(&place);
        self.reload.iter_mut().for_each(|reload| drop(reload.arrivals.remove(&place)));
    }

    pub fn distrust(&mut self) {
        self.is_whole = false;
        self.reload.iter_mut().for_each(|reload| reload.has_lost_track = true);
    }

    /// How many rows to read, if a read is called for.
    pub fn begin_reload(&mut self) -> Option<usize> {
        (!self.is_whole && self.tickets.is_empty() && self.reload.is_none()).then(|| {
            self.reload = Some(Reload::default());
            TICKETS_MAX + self.out.len()
        })
    }

    /// `head` is missing if the read failed.
    pub fn end_reload(&mut self, head: Option<Vec<Ticket>>, limit: usize) {
        let (Some(reload), Some(head)) = (self.reload.take(), head) else { return };
        self.is_whole = head.len() < limit && !reload.has_lost_track;
        let rows = head.into_iter().map(|ticket| (place(&ticket), ticket));
        self.tickets.extend(rows.filter(|(place, _)| !self.out.contains(place)));
        reload.arrivals.into_iter().for_each(|(place, ticket)| self.admit(place, ticket));
    }
}
