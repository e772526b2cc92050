//! The lines of one priority, and whose turn it is.
//!
//! A task costs its line one over its weight, and the line that would have paid least goes next.
//!
//! When there are more lines than fit in memory, they are visited in laps, a page at a time, and each
//! may pay 1 in a visit. A line that is at its cap needs no lap: it is *parked* in the store, and
//! brought back when its key frees a seat.

use std::collections::BTreeMap;
use std::time::Duration;

use outlast_core::Ticket;
use outlast_core::queue::Line;
use tokio::time::Instant;

use crate::limiter::{Limiter, Vacancy};
use crate::window::{Place, Window};

pub const PAGE_LINES: usize = 256;
pub const PAGE_DEPTH: usize = 4;
/// Leaves room beside a page for parked lines that come back.
const LINES_MAX: usize = PAGE_LINES + 64;
/// Shared out among the lines.
const TICKETS: usize = 2048;
/// A little over 1, for rounding.
const VISIT_COST: f64 = 1.000_001;
/// The least time to the next lap, if only rate limits call for one.
const LAP_REST: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Level {
    lines: BTreeMap<Line, Standing>,
    /// What the line that was served last had paid.
    clock: f64,
    /// Where the lap under way goes on.
    cursor: Option<Line>,
    /// A lap has begun since a line that might be served was last left out of memory.
    is_caught_up: bool,
    has_parked: bool,
    /// When a line that was left out for its rate limit may go on.
    lap_at: Option<Instant>,
}

#[derive(Default)]
struct Standing {
    window: Window,
    paid: f64,
    was_served: bool,
    hold: Option<Hold>,
}

#[derive(Clone, Copy, PartialEq)]
enum Hold {
    Cap,
    Rate(Instant),
}

pub enum Next {
    Take(Line),
    ReadLine(Line),
    ReadPage,
    Count(Vec<String>),
    /// Nothing can be served until there is news, or until then.
    Rest(Option<Instant>),
}

impl Level {
    fn is_lapping(&self) -> bool {
        !self.is_caught_up || self.cursor.is_some()
    }

    /// How many tickets a line may keep.
    pub fn depth(&self) -> usize {
        (TICKETS / self.lines.len().max(1)).clamp(2 * PAGE_DEPTH, 256)
    }

    pub fn next(&mut self, limiter: &Limiter, now: Instant) -> Next {
        self.is_caught_up &= self.lap_at.take_if(|at| *at <= now).is_none();
        let is_lapping = self.is_lapping();
        // During a lap, a drained line stays to show that it has had its visit.
        if !is_lapping {
            self.lines.retain(|_, standing| !standing.window.is_drained());
        }
        let (mut best, mut uncounted, mut rest_until) = (None, Vec::new(), self.lap_at);
        for (line, standing) in self.lines.iter_mut().filter(|(_, it)| !it.window.is_drained()) {
            let is_capped = line.takes_seat && !line.key.is_empty();
            let vacancy = if is_capped { limiter.vacancy(&line.key) } else { Vacancy::Free };
            let head = standing.window.head().map(|ticket| &ticket.task);
            standing.hold = match vacancy {
                Vacancy::Full => Some(Hold::Cap),
                _ => head.and_then(|task| limiter.key_wait(&task.priority, now)).map(Hold::Rate),
            };
            let due = standing.paid + head.map_or(0.0, |task| 1.0 / limiter.policy.weight(&task.priority));
            match standing.hold {
                Some(Hold::Cap) => continue,
                Some(Hold::Rate(at)) => {
                    rest_until = earlier(rest_until, Some(at));
                    continue;
                }
                None if vacancy == Vacancy::Uncounted => uncounted.push(line.key.clone()),
                None if is_lapping && standing.was_served && due > VISIT_COST => continue,
                None => {}
            }
            // A newcomer wins a tie, and so waits for no line twice.
            let order = (due, standing.was_served, head.map(|task| task.ready_at));
            if best.is_none_or(|(least, _, _)| order < least) {
                best = Some((order, line, vacancy));
            }
        }
        match best {
            Some((_, _, Vacancy::Uncounted)) => Next::Count(uncounted),
            Some(((_, _, Some(_)), line, _)) => Next::Take(line.clone()),
            Some((_, line, _)) => Next::ReadLine(line.clone()),
            None if is_lapping => Next::ReadPage,
            None => Next::Rest(rest_until),
        }
    }

    pub fn take(&mut self, line: &Line, limiter: &Limiter) -> Option<Ticket> {
        let standing = self.lines.get_mut(line)?;
        let ticket = standing.window.take()?;
        // A line that was held back does not get to make up for it.
        self.clock = self.clock.max(standing.paid + 1.0 / limiter.policy.weight(&ticket.task.priority));
        (standing.paid, standing.was_served) = (self.clock, true);
        Some(ticket)
    }

    /// Whether a task of this line is sure to have none before it.
    pub fn lacks(&self, line: &Line) -> bool {
        !self.has_parked && !self.lines.contains_key(line)
    }

    pub fn waiting_lines(&self) -> impl Iterator<Item = &Line> {
        self.lines.iter().filter(|(_, it)| !it.window.is_drained() && it.hold.is_none()).map(|(line, _)| line)
    }

    pub fn admit(&mut self, ticket: Ticket) {
        let depth = self.depth();
        if let Some(standing) = self.bring_in(ticket.task.line()) {
            standing.window.admit(ticket, depth);
        }
    }

    pub fn remove(&mut self, line: &Line, place: &Place) {
        self.lines.get_mut(line).into_iter().for_each(|standing| standing.window.remove(place));
    }

    /// The key may have a seat free.
    pub fn unpark(&mut self, key: &str) {
        if self.has_parked || !self.lines.is_empty() {
            let line = Line { key: key.to_owned(), takes_seat: true };
            let standing = if self.has_parked { self.bring_in(line) } else { self.lines.get_mut(&line) };
            standing.into_iter().for_each(|standing| standing.hold = None);
        }
    }

    /// Gives nothing if the line has to wait for a lap.
    fn bring_in(&mut self, line: Line) -> Option<&mut Standing> {
        if !self.lines.contains_key(&line) {
            let is_lapping = self.is_lapping();
            if self.lines.len() >= LINES_MAX && !is_lapping {
                let is_idle = |it: &Standing| it.window.is_drained() || it.hold == Some(Hold::Cap);
                let idle = self.lines.extract_if(.., |_, standing| is_idle(standing)).next();
                self.has_parked |= idle.is_some_and(|(_, standing)| !standing.window.is_drained());
            }
            self.is_caught_up &= self.lines.len() < LINES_MAX;
            if !self.is_caught_up {
                return None;
            } else if self.lines.is_empty() {
                self.clock = 0.0;
            }
            let window = Window::new(std::iter::empty(), !is_lapping && !self.has_parked);
            let paid = if is_lapping { 0.0 } else { self.clock };
            self.lines.insert(line.clone(), Standing { window, paid, ..Standing::default() });
        }
        self.lines.get_mut(&line)
    }

    /// Any line may have changed unseen.
    pub fn distrust(&mut self) {
        self.is_caught_up = false;
    }

    /// Lets go of the lines in memory, and gives the first of the next page.
    pub fn turn_page(&mut self, now: Instant) -> Line {
        for standing in std::mem::take(&mut self.lines).into_values().filter(|it| !it.window.is_drained()) {
            self.has_parked |= standing.hold.is_some();
            self.is_caught_up &= standing.hold.is_some();
            if let Some(Hold::Rate(at)) = standing.hold {
                self.lap_at = earlier(self.lap_at, Some(at.max(now + LAP_REST)));
            }
        }
        if self.cursor.is_none() {
            *self = Self { is_caught_up: true, ..Self::default() };
        }
        self.clock = 0.0;
        self.cursor.get_or_insert_default().clone()
    }

    /// `next` is the first line after the page.
    pub fn fill_page(&mut self, windows: BTreeMap<Line, Window>, next: Option<Line>) {
        self.cursor = next;
        self.lines.extend(
            windows.into_iter().map(|(line, window)| (line, Standing { window, ..Default::default() })),
        );
    }

    pub fn fill_line(&mut self, line: &Line, window: Window) {
        if let Some(standing) = self.lines.get_mut(line) {
            standing.window = window;
        }
    }
}

pub fn earlier(a: Option<Instant>, b: Option<Instant>) -> Option<Instant> {
    a.into_iter().chain(b).min()
}
