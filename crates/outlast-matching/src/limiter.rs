//! One queue's rate limits and caps.
//!
//! Only the store knows how many permits are taken. A count of them, less the starts that it may have
//! missed, gives a scope some room. Starts use that up, and only another count gives more. News of a
//! free permit merely says that counting is worthwhile, so no lost, late or repeated news can break a cap.

use std::collections::BTreeMap;
use std::sync::Arc;

use outlast_core::Task;
use outlast_core::queue::{Policy, scopes};
use outlast_proto::api::Priority;
use tokio::time::Instant;

use crate::rate::{Bucket, UNLIMITED_RATE};

/// Rooms can be forgotten at the price of a count.
const ROOMS_MAX: usize = 4096;
/// At this many, the half that were used longest ago are forgotten.
const KEY_BUCKETS_MAX: usize = 20_000;

pub struct Limiter {
    pub policy: Arc<Policy>,
    pub worker_rate: Option<f64>,
    bucket: Bucket,
    key_buckets: BTreeMap<String, Bucket>,
    /// By scope, the starts that may not have reached the store. Kept under no cap too, for when one is set.
    starting: BTreeMap<String, u64>,
    rooms: BTreeMap<String, Room>,
    /// The scopes that are being counted, and their starts when the count began.
    counting: Option<Vec<(String, u64)>>,
}

#[derive(Default)]
struct Room {
    permits: u64,
    may_have_grown: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Vacancy {
    Free,
    Full,
    Uncounted,
}

impl Limiter {
    pub fn new(policy: Arc<Policy>) -> Self {
        let (key_buckets, starting, rooms) = Default::default();
        let bucket = Bucket::full(Instant::now());
        Self { policy, worker_rate: None, bucket, key_buckets, starting, rooms, counting: None }
    }

    pub fn vacancy(&self, scope: &str) -> Vacancy {
        match self.policy.cap(scope).map(|_| self.rooms.get(scope)) {
            None | Some(Some(Room { permits: 1.., .. })) => Vacancy::Free,
            Some(Some(Room { may_have_grown: false, .. })) => Vacancy::Full,
            Some(_) => Vacancy::Uncounted,
        }
    }

    fn rate(&self) -> Option<f64> {
        self.policy.rate().or(self.worker_rate.filter(|rate| *rate < UNLIMITED_RATE))
    }

    /// Until when the queue's rate limit holds every task back.
    pub fn wait(&self, now: Instant) -> Option<Instant> {
        self.bucket.wait(self.rate()?, now)
    }

    pub fn key_wait(&self, priority: &Priority, now: Instant) -> Option<Instant> {
        let rate = self.policy.key_rate(priority)?;
        self.key_buckets.get(&priority.fairness_key).unwrap_or(&Bucket::full(now)).wait(rate, now)
    }

    pub fn allows(&self, task: &Task, now: Instant) -> bool {
        self.wait(now).or_else(|| self.key_wait(&task.priority, now)).is_none()
            && permit_scopes(task).all(|scope| self.vacancy(scope) == Vacancy::Free)
    }

    pub fn applies_to(&self, task: &Task) -> bool {
        self.rate().or(self.policy.key_rate(&task.priority)).is_some()
            || permit_scopes(task).any(|scope| self.policy.cap(scope).is_some())
    }

    pub fn begin_start(&mut self, task: &Task, now: Instant) {
        if let Some(rate) = self.rate() {
            self.bucket.spend(rate, now);
        }
        if let Some(rate) = self.policy.key_rate(&task.priority) {
            self.forget_old_buckets();
            let key = task.priority.fairness_key.clone();
            self.key_buckets.entry(key).or_insert(Bucket::full(now)).spend(rate, now);
        }
        for scope in permit_scopes(task) {
            *self.starting.entry(scope.to_owned()).or_default() += 1;
            self.rooms.get_mut(scope).into_iter().for_each(|room| room.permits -= 1);
        }
    }

    fn forget_old_buckets(&mut self) {
        if self.key_buckets.len() >= KEY_BUCKETS_MAX {
            let mut times: Vec<_> = self.key_buckets.values().map(Bucket::last_spent_at).collect();
            let (_, &mut middle, _) = times.select_nth_unstable(KEY_BUCKETS_MAX / 2);
            self.key_buckets.retain(|_, bucket| bucket.last_spent_at() > middle);
        }
    }

    pub fn end_start(&mut self, key: &str) {
        for scope in scopes(key) {
            match self.starting.get_mut(scope) {
                Some(count @ 2..) => *count -= 1,
                _ => drop(self.starting.remove(scope)),
            }
        }
    }

    pub fn note_vacancy(&mut self, key: &str) {
        for scope in scopes(key) {
            self.rooms.get_mut(scope).into_iter().for_each(|room| room.may_have_grown = true);
        }
    }

    /// A count under way is ignored too.
    pub fn forget_rooms(&mut self) {
        self.rooms.clear();
    }

    pub fn begin_count(&mut self, scopes: &[String]) {
        if self.rooms.len() > ROOMS_MAX {
            self.forget_rooms();
        }
        self.rooms.extend(scopes.iter().map(|scope| (scope.clone(), Room::default())));
        let starting = |scope: &String| (scope.clone(), self.starting.get(scope).copied().unwrap_or(0));
        self.counting = Some(scopes.iter().map(starting).collect());
    }

    /// `taken` is missing if the count failed.
    pub fn end_count(&mut self, taken: Option<Vec<u64>>) {
        let (Some(counting), Some(taken)) = (self.counting.take(), taken) else { return self.forget_rooms() };
        for ((scope, starting), taken) in counting.into_iter().zip(taken) {
            if let (Some(room), Some(cap)) = (self.rooms.get_mut(&scope), self.policy.cap(&scope)) {
                room.permits = u64::from(cap).saturating_sub(taken + starting);
            }
        }
    }

    pub fn is_counting(&self) -> bool {
        self.counting.is_some()
    }

    pub fn is_busy(&self) -> bool {
        self.is_counting() || !self.starting.is_empty()
    }
}

fn permit_scopes(task: &Task) -> impl Iterator<Item = &str> {
    scopes(&task.priority.fairness_key).filter(|_| task.takes_permit)
}
