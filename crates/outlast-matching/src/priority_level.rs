//! The fairness queues of one priority level, and which of them goes next.
//!
//! This is weighted fair queueing. Each task moves its fairness queue's virtual time on by one over its
//! weight, and the fairness queue whose next task would finish at the earliest virtual time goes next.
//!
//! When there are more fairness queues than fit in memory, they are visited in *laps*, a page at a time, and
//! each may use one unit of virtual time in a visit. A fairness queue that is at its cap needs no lap: it is
//! *parked* in the store, and brought back when its key frees a permit.

use std::collections::BTreeMap;
use std::time::Duration;

use outlast_core::queue::FairnessQueue;
use outlast_core::{Task, TaskRef, Time};
use tokio::time::Instant;

use crate::limiter::{Capacity, Limiter};
use crate::window::{Place, Window};

pub const PAGE_FAIRNESS_QUEUES: usize = 256;
/// How many tasks of each fairness queue a page holds.
pub const PAGE_DEPTH: usize = 4;
/// Leaves room beside a page for parked fairness queues that come back.
const FAIRNESS_QUEUES_MAX: usize = PAGE_FAIRNESS_QUEUES + 64;
/// The tasks in memory, which are shared out among the fairness queues.
const TASK_REFS: usize = 2048;
const DEPTH_MIN: usize = 2 * PAGE_DEPTH;
const DEPTH_MAX: usize = 256;
/// A little over 1, for rounding.
const VIRTUAL_TIME_PER_VISIT: f64 = 1.000_001;
/// The least time to the next lap, if only rate limits call for one.
const LAP_PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct PriorityLevel {
    fairness_queues: BTreeMap<FairnessQueue, Entry>,
    /// That of the fairness queue that was served last.
    virtual_time: f64,
    /// The first fairness queue of the next page, while a lap is under way.
    cursor: Option<FairnessQueue>,
    /// No new lap is needed: one has begun since a fairness queue that might be served was last left out
    /// of memory.
    is_caught_up: bool,
    /// The store may have fairness queues that were left out of memory because a limit held them back.
    has_parked: bool,
    /// When a fairness queue that was left out for its rate limit may go on.
    next_lap_at: Option<Instant>,
}

/// A fairness queue that is in memory.
#[derive(Default)]
struct Entry {
    window: Window,
    virtual_time: f64,
    was_served: bool,
    /// As of the last [`PriorityLevel::next`].
    held_by: Option<Limit>,
}

/// What holds a fairness queue back.
#[derive(Clone, Copy, PartialEq)]
enum Limit {
    Cap,
    RateUntil(Instant),
}

/// The fairness queue with the least goes first.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
struct Order {
    virtual_finish: f64,
    /// A newcomer wins a tie, and so waits for no other fairness queue twice.
    was_served: bool,
    /// Missing if the head has yet to be read.
    head_ready_at: Option<Time>,
}

/// What must be done to serve a poller.
pub enum Next {
    Take(FairnessQueue),
    ReadFairnessQueue(FairnessQueue),
    ReadPage,
    /// Count the permits that are taken in these scopes.
    Count(Vec<String>),
    /// Nothing can be served until the queue changes, or until this instant.
    Wait(Option<Instant>),
}

impl PriorityLevel {
    fn is_lapping(&self) -> bool {
        !self.is_caught_up || self.cursor.is_some()
    }

    /// How many tasks a fairness queue may keep in memory.
    pub fn depth(&self) -> usize {
        (TASK_REFS / self.fairness_queues.len().max(1)).clamp(DEPTH_MIN, DEPTH_MAX)
    }

    pub fn next(&mut self, limiter: &Limiter, now: Instant) -> Next {
        if self.next_lap_at.is_some_and(|at| at <= now) {
            self.next_lap_at = None;
            self.is_caught_up = false;
        }
        let is_lapping = self.is_lapping();
        // During a lap, a drained fairness queue stays to show that it has had its visit.
        if !is_lapping {
            self.fairness_queues.retain(|_, entry| !entry.window.is_drained());
        }

        let mut first: Option<(Order, &FairnessQueue, Capacity)> = None;
        let mut uncounted = Vec::new();
        let mut wake_at = self.next_lap_at;
        for (fairness_queue, entry) in &mut self.fairness_queues {
            if entry.window.is_drained() {
                continue;
            }
            let capacity = limiter.key_capacity(fairness_queue);
            entry.held_by = entry.limit(capacity, limiter, now);
            if let Some(limit) = entry.held_by {
                if let Limit::RateUntil(at) = limit {
                    wake_at = earlier(wake_at, Some(at));
                }
                continue;
            }
            let order = entry.order(limiter);
            let has_used_its_visit =
                is_lapping && entry.was_served && order.virtual_finish > VIRTUAL_TIME_PER_VISIT;
            if capacity == Capacity::Uncounted {
                uncounted.push(fairness_queue.key.clone());
            } else if has_used_its_visit {
                continue;
            }
            if first.is_none_or(|(least, ..)| order < least) {
                first = Some((order, fairness_queue, capacity));
            }
        }

        let Some((order, fairness_queue, capacity)) = first else {
            return if is_lapping { Next::ReadPage } else { Next::Wait(wake_at) };
        };
        if capacity == Capacity::Uncounted {
            Next::Count(uncounted)
        } else if order.head_ready_at.is_none() {
            Next::ReadFairnessQueue(fairness_queue.clone())
        } else {
            Next::Take(fairness_queue.clone())
        }
    }

    pub fn take(&mut self, fairness_queue: &FairnessQueue, limiter: &Limiter) -> Option<TaskRef> {
        let entry = self.fairness_queues.get_mut(fairness_queue)?;
        let task_ref = entry.window.take()?;
        // A fairness queue that was held back does not get to make up for it.
        self.virtual_time = self.virtual_time.max(entry.virtual_time + cost(&task_ref.task, limiter));
        entry.virtual_time = self.virtual_time;
        entry.was_served = true;
        Some(task_ref)
    }

    /// Whether a new task of this fairness queue is sure to have none before it.
    pub fn is_known_empty(&self, fairness_queue: &FairnessQueue) -> bool {
        !self.has_parked && !self.fairness_queues.contains_key(fairness_queue)
    }

    /// How many tasks wait, unless the store may have more than memory.
    pub fn known_tasks(&self) -> Option<usize> {
        if self.is_lapping() {
            return None;
        }
        self.fairness_queues.values().map(|entry| entry.window.whole_len()).sum()
    }

    /// Those that have tasks, and that no limit holds back.
    pub fn waiting_fairness_queues(&self) -> impl Iterator<Item = &FairnessQueue> {
        self.fairness_queues
            .iter()
            .filter(|(_, entry)| !entry.window.is_drained() && entry.held_by.is_none())
            .map(|(fairness_queue, _)| fairness_queue)
    }

    pub fn admit(&mut self, task_ref: TaskRef) {
        let depth = self.depth();
        if let Some(entry) = self.bring_in(task_ref.task.fairness_queue()) {
            entry.window.admit(task_ref, depth);
        }
    }

    pub fn remove(&mut self, fairness_queue: &FairnessQueue, place: &Place) {
        if let Some(entry) = self.fairness_queues.get_mut(fairness_queue) {
            entry.window.remove(place);
        }
    }

    /// The fairness key may have a permit free.
    pub fn unpark(&mut self, key: &str) {
        if !self.has_parked && self.fairness_queues.is_empty() {
            return;
        }
        let fairness_queue = FairnessQueue { key: key.to_owned(), takes_permit: true };
        let entry = if self.has_parked {
            self.bring_in(fairness_queue)
        } else {
            self.fairness_queues.get_mut(&fairness_queue)
        };
        if let Some(entry) = entry {
            entry.held_by = None;
        }
    }

    /// Brings a fairness queue into memory, if it is not there. Gives nothing if it has to wait for a lap.
    fn bring_in(&mut self, fairness_queue: FairnessQueue) -> Option<&mut Entry> {
        if self.fairness_queues.contains_key(&fairness_queue) {
            return self.fairness_queues.get_mut(&fairness_queue);
        }
        let is_lapping = self.is_lapping();
        if self.is_full() && !is_lapping {
            self.evict_one();
        }
        if self.is_full() {
            self.is_caught_up = false;
        }
        if !self.is_caught_up {
            return None;
        }
        if self.fairness_queues.is_empty() {
            self.virtual_time = 0.0;
        }
        let may_have_rows = is_lapping || self.has_parked;
        let entry = Entry {
            window: if may_have_rows { Window::default() } else { Window::drained() },
            virtual_time: if is_lapping { 0.0 } else { self.virtual_time },
            ..Entry::default()
        };
        Some(self.fairness_queues.entry(fairness_queue).or_insert(entry))
    }

    fn is_full(&self) -> bool {
        self.fairness_queues.len() >= FAIRNESS_QUEUES_MAX
    }

    /// Drops a fairness queue that is drained, or parks one that is at its cap, if there is either.
    fn evict_one(&mut self) {
        let is_idle = |entry: &Entry| entry.window.is_drained() || entry.held_by == Some(Limit::Cap);
        let evicted = self.fairness_queues.extract_if(.., |_, entry| is_idle(entry)).next();
        if evicted.is_some_and(|(_, entry)| !entry.window.is_drained()) {
            self.has_parked = true;
        }
    }

    /// Any fairness queue may have changed unseen, so a new lap is needed.
    pub fn invalidate(&mut self) {
        self.is_caught_up = false;
    }

    /// Lets go of the fairness queues in memory, and gives the first of the next page.
    pub fn turn_page(&mut self, now: Instant) -> FairnessQueue {
        let entries = std::mem::take(&mut self.fairness_queues).into_values();
        for entry in entries.filter(|entry| !entry.window.is_drained()) {
            match entry.held_by {
                None => self.is_caught_up = false,
                Some(Limit::Cap) => self.has_parked = true,
                Some(Limit::RateUntil(at)) => {
                    self.has_parked = true;
                    self.next_lap_at = earlier(self.next_lap_at, Some(at.max(now + LAP_PAUSE)));
                }
            }
        }
        if self.cursor.is_none() {
            // A new lap begins, which visits every fairness queue, parked or not.
            *self = Self { is_caught_up: true, ..Self::default() };
        }
        self.virtual_time = 0.0;
        self.cursor.get_or_insert_default().clone()
    }

    /// `next_page` is the first fairness queue after this page. With none, the lap ends.
    pub fn fill_page(&mut self, windows: BTreeMap<FairnessQueue, Window>, next_page: Option<FairnessQueue>) {
        self.cursor = next_page;
        for (fairness_queue, window) in windows {
            self.fairness_queues.insert(fairness_queue, Entry { window, ..Entry::default() });
        }
    }

    pub fn fill_fairness_queue(&mut self, fairness_queue: &FairnessQueue, window: Window) {
        if let Some(entry) = self.fairness_queues.get_mut(fairness_queue) {
            entry.window = window;
        }
    }
}

impl Entry {
    fn head(&self) -> Option<&Task> {
        self.window.head().map(|task_ref| &task_ref.task)
    }

    /// The limit of its key that holds it back, if any does.
    fn limit(&self, capacity: Capacity, limiter: &Limiter, now: Instant) -> Option<Limit> {
        if capacity == Capacity::Full {
            return Some(Limit::Cap);
        }
        limiter.key_throttled_until(&self.head()?.priority, now).map(Limit::RateUntil)
    }

    fn order(&self, limiter: &Limiter) -> Order {
        let head = self.head();
        Order {
            virtual_finish: self.virtual_time + head.map_or(0.0, |task| cost(task, limiter)),
            was_served: self.was_served,
            head_ready_at: head.map(|task| task.ready_at),
        }
    }
}

/// The virtual time that a task takes.
fn cost(task: &Task, limiter: &Limiter) -> f64 {
    1.0 / limiter.policy.weight(&task.priority)
}

/// A missing instant stands for never.
pub fn earlier(a: Option<Instant>, b: Option<Instant>) -> Option<Instant> {
    a.into_iter().chain(b).min()
}
