//! The part of one queue's backlog that is in memory, and how it is kept true to the store.

use std::collections::{BTreeMap, BTreeSet};

use outlast_core::queue::{Line, RANKS};
use outlast_core::{Task, Ticket};
use outlast_store::Heads;
use tokio::time::Instant;

use crate::level::{Level, Next, PAGE_DEPTH, PAGE_LINES, earlier};
use crate::limiter::Limiter;
use crate::rate::Meter;
use crate::window::{Place, Window, place};

const ARRIVALS_MAX: usize = 1024;

#[derive(Default)]
pub struct Backlog {
    levels: [Level; RANKS as usize],
    pub added: [Meter; RANKS as usize],
    pub dispatched: [Meter; RANKS as usize],
    /// With their owners, to be started.
    out: BTreeSet<(Line, Place)>,
    /// Set during a read: what has been offered since it began, and so may be missing from it.
    arrivals: Option<BTreeMap<(Line, Place), Ticket>>,
}

/// The index of a rank in an array.
pub fn slot(rank: i32) -> usize {
    rank as usize - 1
}

fn identity(ticket: &Ticket) -> (Line, Place) {
    (ticket.task.line(), place(ticket))
}

impl Backlog {
    pub fn is_reading(&self) -> bool {
        self.arrivals.is_some()
    }

    pub fn is_busy(&self) -> bool {
        self.is_reading() || !self.out.is_empty()
    }

    /// What the first rank that has anything to do wants done.
    pub fn next(&mut self, limiter: &Limiter, now: Instant) -> (i32, Next) {
        let mut rest_until = None;
        for (level, rank) in self.levels.iter_mut().zip(1..) {
            match level.next(limiter, now) {
                Next::Rest(until) => rest_until = earlier(rest_until, until),
                next => return (rank, next),
            }
        }
        (RANKS, Next::Rest(rest_until))
    }

    pub fn take(&mut self, rank: i32, line: &Line, limiter: &Limiter) -> Option<Ticket> {
        self.levels[slot(rank)].take(line, limiter).inspect(|ticket| _ = self.out.insert(identity(ticket)))
    }

    /// Whether `task` would be the next to go, if it were offered.
    pub fn is_clear_for(&mut self, task: &Task, limiter: &Limiter, now: Instant) -> bool {
        matches!(self.next(limiter, now), (_, Next::Rest(_)))
            && self.levels[slot(task.rank())].lacks(&task.line())
    }

    /// Whether tasks are known to wait that priority or fairness would not have `task` pass.
    pub fn has_rivals_of(&self, task: &Task) -> bool {
        let (own, above) = self.levels[..=slot(task.rank())].split_last().expect("the slice holds its own");
        above.iter().flat_map(Level::waiting_lines).next().is_some()
            || own.waiting_lines().any(|line| line.key != task.priority.fairness_key)
    }

    pub fn offer(&mut self, ticket: Ticket) {
        let (identity, slot) = (identity(&ticket), slot(ticket.task.rank()));
        if !self.out.remove(&identity) {
            self.added[slot].mark(Instant::now());
        }
        match &mut self.arrivals {
            Some(arrivals) if arrivals.len() < ARRIVALS_MAX => drop(arrivals.insert(identity, ticket)),
            Some(_) => self.levels[slot].distrust(),
            None => self.levels[slot].admit(ticket),
        }
    }

    pub fn retire(&mut self, ticket: &Ticket) {
        let identity = identity(ticket);
        self.out.remove(&identity);
        self.arrivals.iter_mut().for_each(|arrivals| drop(arrivals.remove(&identity)));
        self.levels[slot(ticket.task.rank())].remove(&identity.0, &identity.1);
    }

    pub fn unpark(&mut self, key: &str) {
        self.levels.iter_mut().for_each(|level| level.unpark(key));
    }

    pub fn distrust(&mut self) {
        // What was lost may be the news that ends a start.
        self.out.clear();
        self.levels.iter_mut().for_each(Level::distrust);
    }

    /// Of one line, or else of the rank's next page.
    pub fn begin_read(&mut self, rank: i32, line: Option<Line>, now: Instant) -> Heads {
        self.arrivals = Some(BTreeMap::new());
        let level = &mut self.levels[slot(rank)];
        match line {
            Some(from) => Heads { rank, from, after: None, lines: 1, depth: level.depth() + self.out.len() },
            // The extra line shows where the next page begins.
            None => Heads {
                rank,
                from: level.turn_page(now),
                after: None,
                lines: PAGE_LINES + 1,
                depth: PAGE_DEPTH,
            },
        }
    }

    /// `rows` is missing if the read failed.
    pub fn end_read(&mut self, heads: &Heads, rows: Option<Vec<Ticket>>) {
        if let Some(rows) = rows {
            let lines = rows.chunk_by(|a, b| a.task.line() == b.task.line()).map(|rows| {
                let waiting = rows.iter().filter(|ticket| !self.out.contains(&identity(ticket)));
                (rows[0].task.line(), Window::new(waiting.cloned(), rows.len() < heads.depth))
            });
            let (mut windows, level) = (BTreeMap::from_iter(lines), &mut self.levels[slot(heads.rank)]);
            if heads.lines == 1 {
                let drained = || Window::new(std::iter::empty(), true);
                level.fill_line(&heads.from, windows.remove(&heads.from).unwrap_or_else(drained));
            } else {
                let next = (windows.len() == heads.lines).then(|| windows.pop_last()).flatten();
                level.fill_page(windows, next.map(|(line, _)| line));
            }
        }
        for ticket in self.arrivals.take().unwrap_or_default().into_values() {
            self.levels[slot(ticket.task.rank())].admit(ticket);
        }
    }
}
