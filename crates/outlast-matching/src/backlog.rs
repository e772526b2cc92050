//! The part of one queue's backlog that is in memory, and how it is kept true to the store.

use std::collections::{BTreeMap, BTreeSet};

use outlast_core::queue::{FairnessQueue, PRIORITY_LEVELS};
use outlast_core::{Task, TaskRef};
use outlast_store::Heads;
use tokio::time::Instant;

use crate::limiter::Limiter;
use crate::priority_level::{Next, PAGE_DEPTH, PAGE_FAIRNESS_QUEUES, PriorityLevel, earlier};
use crate::rate::Meter;
use crate::window::{Place, Window, place};

const ARRIVALS_MAX: usize = 1024;

#[derive(Default)]
pub struct Backlog {
    levels: [PriorityLevel; PRIORITY_LEVELS as usize],
    pub added: [Meter; PRIORITY_LEVELS as usize],
    pub dispatched: [Meter; PRIORITY_LEVELS as usize],
    /// With their owners, to be started.
    out: BTreeSet<(FairnessQueue, Place)>,
    /// Set during a read: what has been offered since it began, and so may be missing from it.
    arrivals: Option<BTreeMap<(FairnessQueue, Place), TaskRef>>,
}

/// The index of a priority level in an array.
pub fn priority_index(priority_level: i32) -> usize {
    priority_level as usize - 1
}

fn identity(task_ref: &TaskRef) -> (FairnessQueue, Place) {
    (task_ref.task.fairness_queue(), place(task_ref))
}

impl Backlog {
    pub fn is_reading(&self) -> bool {
        self.arrivals.is_some()
    }

    pub fn is_busy(&self) -> bool {
        self.is_reading() || !self.out.is_empty()
    }

    /// What the first priority level that has anything to do wants done.
    pub fn next(&mut self, limiter: &Limiter, now: Instant) -> (i32, Next) {
        let mut rest_until = None;
        for (level, priority_level) in self.levels.iter_mut().zip(1..) {
            match level.next(limiter, now) {
                Next::Rest(until) => rest_until = earlier(rest_until, until),
                next => return (priority_level, next),
            }
        }
        (PRIORITY_LEVELS, Next::Rest(rest_until))
    }

    pub fn take(
        &mut self,
        priority_level: i32,
        fairness_queue: &FairnessQueue,
        limiter: &Limiter,
    ) -> Option<TaskRef> {
        self.levels[priority_index(priority_level)]
            .take(fairness_queue, limiter)
            .inspect(|task_ref| _ = self.out.insert(identity(task_ref)))
    }

    /// Whether `task` would be the next to go, if it were offered.
    pub fn is_clear_for(&mut self, task: &Task, limiter: &Limiter, now: Instant) -> bool {
        matches!(self.next(limiter, now), (_, Next::Rest(_)))
            && self.levels[priority_index(task.priority_level())].lacks(&task.fairness_queue())
    }

    /// Whether tasks are known to wait that priority or fairness would not have `task` pass.
    pub fn has_rivals_of(&self, task: &Task) -> bool {
        let (own, above) = self.levels[..=priority_index(task.priority_level())]
            .split_last()
            .expect("the slice holds its own");
        above.iter().flat_map(PriorityLevel::waiting_fairness_queues).next().is_some()
            || own
                .waiting_fairness_queues()
                .any(|fairness_queue| fairness_queue.key != task.priority.fairness_key)
    }

    pub fn offer(&mut self, task_ref: TaskRef) {
        let (identity, priority_index) =
            (identity(&task_ref), priority_index(task_ref.task.priority_level()));
        if !self.out.remove(&identity) {
            self.added[priority_index].mark(Instant::now());
        }
        match &mut self.arrivals {
            Some(arrivals) if arrivals.len() < ARRIVALS_MAX => drop(arrivals.insert(identity, task_ref)),
            Some(_) => self.levels[priority_index].invalidate(),
            None => self.levels[priority_index].admit(task_ref),
        }
    }

    pub fn retire(&mut self, task_ref: &TaskRef) {
        let identity = identity(task_ref);
        self.out.remove(&identity);
        self.arrivals.iter_mut().for_each(|arrivals| drop(arrivals.remove(&identity)));
        self.levels[priority_index(task_ref.task.priority_level())].remove(&identity.0, &identity.1);
    }

    pub fn unpark(&mut self, key: &str) {
        self.levels.iter_mut().for_each(|level| level.unpark(key));
    }

    pub fn invalidate(&mut self) {
        // What was lost may be the news that ends a start.
        self.out.clear();
        self.levels.iter_mut().for_each(PriorityLevel::invalidate);
    }

    /// Of one fairness queue, or else of the priority level's next page.
    pub fn begin_read(
        &mut self,
        priority_level: i32,
        fairness_queue: Option<FairnessQueue>,
        now: Instant,
    ) -> Heads {
        self.arrivals = Some(BTreeMap::new());
        let level = &mut self.levels[priority_index(priority_level)];
        match fairness_queue {
            Some(from) => Heads {
                priority_level,
                from,
                after: None,
                fairness_queues: 1,
                depth: level.depth() + self.out.len(),
            },
            // The extra fairness queue shows where the next page begins.
            None => Heads {
                priority_level,
                from: level.turn_page(now),
                after: None,
                fairness_queues: PAGE_FAIRNESS_QUEUES + 1,
                depth: PAGE_DEPTH,
            },
        }
    }

    /// `rows` is missing if the read failed.
    pub fn end_read(&mut self, heads: &Heads, rows: Option<Vec<TaskRef>>) {
        if let Some(rows) = rows {
            let fairness_queues =
                rows.chunk_by(|a, b| a.task.fairness_queue() == b.task.fairness_queue()).map(|rows| {
                    let waiting = rows.iter().filter(|task_ref| !self.out.contains(&identity(task_ref)));
                    (rows[0].task.fairness_queue(), Window::new(waiting.cloned(), rows.len() < heads.depth))
                });
            let (mut windows, level) = (
                BTreeMap::from_iter(fairness_queues),
                &mut self.levels[priority_index(heads.priority_level)],
            );
            if heads.fairness_queues == 1 {
                let drained = || Window::new(std::iter::empty(), true);
                level.fill_fairness_queue(&heads.from, windows.remove(&heads.from).unwrap_or_else(drained));
            } else {
                let next = (windows.len() == heads.fairness_queues).then(|| windows.pop_last()).flatten();
                level.fill_page(windows, next.map(|(fairness_queue, _)| fairness_queue));
            }
        }
        for task_ref in self.arrivals.take().unwrap_or_default().into_values() {
            self.levels[priority_index(task_ref.task.priority_level())].admit(task_ref);
        }
    }
}
