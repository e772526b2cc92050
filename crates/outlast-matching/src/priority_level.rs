//! The fairness queues of one priority, and whose turn it is.
//!
//! A task costs its fairness queue one over its weight, and the fairness queue that would have paid least goes next.
//!
//! When there are more fairness queues than fit in memory, they are visited in laps, a page at a time, and each
//! may pay 1 in a visit. A fairness queue that is at its cap needs no lap: it is *parked* in the store, and
//! brought back when its key frees a permit.

use std::collections::BTreeMap;
use std::time::Duration;

use outlast_core::TaskRef;
use outlast_core::queue::FairnessQueue;
use tokio::time::Instant;

use crate::limiter::{Limiter, Vacancy};
use crate::window::{Place, Window};

pub const PAGE_FAIRNESS_QUEUES: usize = 256;
pub const PAGE_DEPTH: usize = 4;
/// Leaves room beside a page for parked fairness queues that come back.
const FAIRNESS_QUEUES_MAX: usize = PAGE_FAIRNESS_QUEUES + 64;
/// Shared out among the fairness queues.
const TASK_REFS: usize = 2048;
/// A little over 1, for rounding.
const VISIT_COST: f64 = 1.000_001;
/// The least time to the next lap, if only rate limits call for one.
const LAP_REST: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct PriorityLevel {
    fairness_queues: BTreeMap<FairnessQueue, Standing>,
    /// What the fairness queue that was served last had paid.
    clock: f64,
    /// Where the lap under way goes on.
    cursor: Option<FairnessQueue>,
    /// A lap has begun since a fairness queue that might be served was last left out of memory.
    is_caught_up: bool,
    has_parked: bool,
    /// When a fairness queue that was left out for its rate limit may go on.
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
    Take(FairnessQueue),
    ReadFairnessQueue(FairnessQueue),
    ReadPage,
    Count(Vec<String>),
    /// Nothing can be served until there is news, or until then.
    Rest(Option<Instant>),
}

impl PriorityLevel {
    fn is_lapping(&self) -> bool {
        !self.is_caught_up || self.cursor.is_some()
    }

    /// How many task refs a fairness queue may keep.
    pub fn depth(&self) -> usize {
        (TASK_REFS / self.fairness_queues.len().max(1)).clamp(2 * PAGE_DEPTH, 256)
    }

    pub fn next(&mut self, limiter: &Limiter, now: Instant) -> Next {
        self.is_caught_up &= self.lap_at.take_if(|at| *at <= now).is_none();
        let is_lapping = self.is_lapping();
        // During a lap, a drained fairness queue stays to show that it has had its visit.
        if !is_lapping {
            self.fairness_queues.retain(|_, standing| !standing.window.is_drained());
        }
        let (mut best, mut uncounted, mut rest_until) = (None, Vec::new(), self.lap_at);
        for (fairness_queue, standing) in
            self.fairness_queues.iter_mut().filter(|(_, it)| !it.window.is_drained())
        {
            let is_capped = fairness_queue.takes_permit && !fairness_queue.key.is_empty();
            let vacancy = if is_capped { limiter.vacancy(&fairness_queue.key) } else { Vacancy::Free };
            let head = standing.window.head().map(|task_ref| &task_ref.task);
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
                None if vacancy == Vacancy::Uncounted => uncounted.push(fairness_queue.key.clone()),
                None if is_lapping && standing.was_served && due > VISIT_COST => continue,
                None => {}
            }
            // A newcomer wins a tie, and so waits for no fairness queue twice.
            let order = (due, standing.was_served, head.map(|task| task.ready_at));
            if best.is_none_or(|(least, _, _)| order < least) {
                best = Some((order, fairness_queue, vacancy));
            }
        }
        match best {
            Some((_, _, Vacancy::Uncounted)) => Next::Count(uncounted),
            Some(((_, _, Some(_)), fairness_queue, _)) => Next::Take(fairness_queue.clone()),
            Some((_, fairness_queue, _)) => Next::ReadFairnessQueue(fairness_queue.clone()),
            None if is_lapping => Next::ReadPage,
            None => Next::Rest(rest_until),
        }
    }

    pub fn take(&mut self, fairness_queue: &FairnessQueue, limiter: &Limiter) -> Option<TaskRef> {
        let standing = self.fairness_queues.get_mut(fairness_queue)?;
        let task_ref = standing.window.take()?;
        // A fairness queue that was held back does not get to make up for it.
        self.clock = self.clock.max(standing.paid + 1.0 / limiter.policy.weight(&task_ref.task.priority));
        (standing.paid, standing.was_served) = (self.clock, true);
        Some(task_ref)
    }

    /// Whether a task of this fairness queue is sure to have none before it.
    pub fn lacks(&self, fairness_queue: &FairnessQueue) -> bool {
        !self.has_parked && !self.fairness_queues.contains_key(fairness_queue)
    }

    pub fn waiting_fairness_queues(&self) -> impl Iterator<Item = &FairnessQueue> {
        self.fairness_queues
            .iter()
            .filter(|(_, it)| !it.window.is_drained() && it.hold.is_none())
            .map(|(fairness_queue, _)| fairness_queue)
    }

    pub fn admit(&mut self, task_ref: TaskRef) {
        let depth = self.depth();
        if let Some(standing) = self.bring_in(task_ref.task.fairness_queue()) {
            standing.window.admit(task_ref, depth);
        }
    }

    pub fn remove(&mut self, fairness_queue: &FairnessQueue, place: &Place) {
        self.fairness_queues
            .get_mut(fairness_queue)
            .into_iter()
            .for_each(|standing| standing.window.remove(place));
    }

    /// The key may have a permit free.
    pub fn unpark(&mut self, key: &str) {
        if self.has_parked || !self.fairness_queues.is_empty() {
            let fairness_queue = FairnessQueue { key: key.to_owned(), takes_permit: true };
            let standing = if self.has_parked {
                self.bring_in(fairness_queue)
            } else {
                self.fairness_queues.get_mut(&fairness_queue)
            };
            standing.into_iter().for_each(|standing| standing.hold = None);
        }
    }

    /// Gives nothing if the fairness queue has to wait for a lap.
    fn bring_in(&mut self, fairness_queue: FairnessQueue) -> Option<&mut Standing> {
        if !self.fairness_queues.contains_key(&fairness_queue) {
            let is_lapping = self.is_lapping();
            if self.fairness_queues.len() >= FAIRNESS_QUEUES_MAX && !is_lapping {
                let is_idle = |it: &Standing| it.window.is_drained() || it.hold == Some(Hold::Cap);
                let idle = self.fairness_queues.extract_if(.., |_, standing| is_idle(standing)).next();
                self.has_parked |= idle.is_some_and(|(_, standing)| !standing.window.is_drained());
            }
            self.is_caught_up &= self.fairness_queues.len() < FAIRNESS_QUEUES_MAX;
            if !self.is_caught_up {
                return None;
            } else if self.fairness_queues.is_empty() {
                self.clock = 0.0;
            }
            let window = Window::new(std::iter::empty(), !is_lapping && !self.has_parked);
            let paid = if is_lapping { 0.0 } else { self.clock };
            self.fairness_queues
                .insert(fairness_queue.clone(), Standing { window, paid, ..Standing::default() });
        }
        self.fairness_queues.get_mut(&fairness_queue)
    }

    /// Any fairness queue may have changed unseen.
    pub fn invalidate(&mut self) {
        self.is_caught_up = false;
    }

    /// Lets go of the fairness queues in memory, and gives the first of the next page.
    pub fn turn_page(&mut self, now: Instant) -> FairnessQueue {
        for standing in
            std::mem::take(&mut self.fairness_queues).into_values().filter(|it| !it.window.is_drained())
        {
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

    /// `next` is the first fairness queue after the page.
    pub fn fill_page(&mut self, windows: BTreeMap<FairnessQueue, Window>, next: Option<FairnessQueue>) {
        self.cursor = next;
        self.fairness_queues.extend(
            windows
                .into_iter()
                .map(|(fairness_queue, window)| (fairness_queue, Standing { window, ..Default::default() })),
        );
    }

    pub fn fill_fairness_queue(&mut self, fairness_queue: &FairnessQueue, window: Window) {
        if let Some(standing) = self.fairness_queues.get_mut(fairness_queue) {
            standing.window = window;
        }
    }
}

pub fn earlier(a: Option<Instant>, b: Option<Instant>) -> Option<Instant> {
    a.into_iter().chain(b).min()
}
