//! One queue's rate limits and concurrency caps.
//!
//! A cap applies to a *scope*: the whole queue, or one fairness key. Only the store knows how many permits
//! are taken in a scope. The cap, less a count of those permits and less the starts that the count may have
//! missed, is the scope's *headroom*. Starts use the headroom up, and only another count gives more. Hearing of
//! a free permit merely says that counting is worthwhile, so no lost, late or repeated queue event can break
//! a cap.

use std::collections::BTreeMap;
use std::sync::Arc;

use outlast_core::Task;
use outlast_core::queue::{FairnessQueue, Policy, scopes};
use outlast_proto::api::Priority;
use tokio::time::Instant;

use crate::rate::{Bucket, UNLIMITED_RATE};

/// With headroom for more scopes than this, all of it is forgotten. That only costs counts.
const COUNTED_SCOPES_MAX: usize = 4096;
/// At this many, the half that were used longest ago are forgotten.
const KEY_BUCKETS_MAX: usize = 20_000;

pub struct Limiter {
    pub policy: Arc<Policy>,
    /// What the latest poller asked for. It applies only if the policy sets no rate.
    pub worker_rate: Option<f64>,
    bucket: Bucket,
    key_buckets: BTreeMap<String, Bucket>,
    /// By scope, the starts that may not have reached the store. Kept under no cap too, for when one is set.
    starting: BTreeMap<String, u64>,
    /// By scope.
    headroom: BTreeMap<String, Headroom>,
    /// Set during a count: its scopes, each with the starts that were under way when it began.
    counting: Option<Vec<(String, u64)>>,
}

#[derive(Default)]
struct Headroom {
    permits: u64,
    /// A permit may have been freed since the count began.
    may_have_grown: bool,
}

/// Whether a scope's cap allows another start.
#[derive(Clone, Copy, PartialEq)]
pub enum Capacity {
    Available,
    Full,
    /// Only a count can tell.
    Uncounted,
}

impl Limiter {
    pub fn new(policy: Arc<Policy>) -> Self {
        Self {
            policy,
            worker_rate: None,
            bucket: Bucket::full(Instant::now()),
            key_buckets: BTreeMap::new(),
            starting: BTreeMap::new(),
            headroom: BTreeMap::new(),
            counting: None,
        }
    }

    pub fn capacity(&self, scope: &str) -> Capacity {
        if self.policy.cap(scope).is_none() {
            return Capacity::Available;
        }
        match self.headroom.get(scope) {
            Some(headroom) if headroom.permits > 0 => Capacity::Available,
            Some(headroom) if !headroom.may_have_grown => Capacity::Full,
            _ => Capacity::Uncounted,
        }
    }

    /// Under the cap of a fairness queue's key alone.
    pub fn key_capacity(&self, fairness_queue: &FairnessQueue) -> Capacity {
        let may_be_capped = fairness_queue.takes_permit && !fairness_queue.key.is_empty();
        if may_be_capped { self.capacity(&fairness_queue.key) } else { Capacity::Available }
    }

    fn rate(&self) -> Option<f64> {
        self.policy.rate().or(self.worker_rate.filter(|rate| *rate < UNLIMITED_RATE))
    }

    pub fn has_limits(&self) -> bool {
        self.policy.has_limits() || self.rate().is_some()
    }

    /// Until when the queue's rate limit holds every task back.
    pub fn throttled_until(&self, now: Instant) -> Option<Instant> {
        self.bucket.empty_until(self.rate()?, now)
    }

    /// Until when the rate limit of a fairness key holds that key's tasks back.
    pub fn key_throttled_until(&self, priority: &Priority, now: Instant) -> Option<Instant> {
        let rate = self.policy.key_rate(priority)?;
        self.key_buckets.get(&priority.fairness_key).unwrap_or(&Bucket::full(now)).empty_until(rate, now)
    }

    /// Whether the task may start now, with no count.
    pub fn allows(&self, task: &Task, now: Instant) -> bool {
        self.throttled_until(now).is_none()
            && self.key_throttled_until(&task.priority, now).is_none()
            && permit_scopes(task).all(|scope| self.capacity(scope) == Capacity::Available)
    }

    /// Whether the task is under any rate limit or cap, reached or not.
    pub fn applies_to(&self, task: &Task) -> bool {
        self.rate().is_some()
            || self.policy.key_rate(&task.priority).is_some()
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
            if let Some(headroom) = self.headroom.get_mut(scope) {
                headroom.permits -= 1;
            }
        }
    }

    fn forget_old_buckets(&mut self) {
        if self.key_buckets.len() >= KEY_BUCKETS_MAX {
            let mut times: Vec<_> = self.key_buckets.values().map(Bucket::last_spent_at).collect();
            let (_, &mut median, _) = times.select_nth_unstable(KEY_BUCKETS_MAX / 2);
            self.key_buckets.retain(|_, bucket| bucket.last_spent_at() > median);
        }
    }

    /// A start of this fairness key has landed or failed.
    pub fn end_start(&mut self, key: &str) {
        for scope in scopes(key) {
            match self.starting.get_mut(scope) {
                Some(count) if *count > 1 => *count -= 1,
                _ => {
                    self.starting.remove(scope);
                }
            }
        }
    }

    /// A permit of this fairness key may have been freed.
    pub fn note_release(&mut self, key: &str) {
        for scope in scopes(key) {
            if let Some(headroom) = self.headroom.get_mut(scope) {
                headroom.may_have_grown = true;
            }
        }
    }

    /// The result of a count under way will be ignored too.
    pub fn forget_headroom(&mut self) {
        self.headroom.clear();
    }

    pub fn begin_count(&mut self, scopes: &[String]) {
        if self.headroom.len() > COUNTED_SCOPES_MAX {
            self.forget_headroom();
        }
        self.headroom.extend(scopes.iter().map(|scope| (scope.clone(), Headroom::default())));
        let with_starts = |scope: &String| (scope.clone(), self.starting.get(scope).copied().unwrap_or(0));
        self.counting = Some(scopes.iter().map(with_starts).collect());
    }

    /// `taken` is missing if the count failed.
    pub fn end_count(&mut self, taken: Option<Vec<u64>>) {
        let (Some(counting), Some(taken)) = (self.counting.take(), taken) else {
            self.forget_headroom();
            return;
        };
        for ((scope, starting), taken) in counting.into_iter().zip(taken) {
            if let Some(headroom) = self.headroom.get_mut(&scope)
                && let Some(cap) = self.policy.cap(&scope)
            {
                headroom.permits = u64::from(cap).saturating_sub(taken + starting);
            }
        }
    }

    pub fn is_counting(&self) -> bool {
        self.counting.is_some()
    }

    /// Whether a count or a start is under way, so that the queue must stay in memory.
    pub fn is_busy(&self) -> bool {
        self.is_counting() || !self.starting.is_empty()
    }
}

/// The scopes in which starting the task takes a permit.
fn permit_scopes(task: &Task) -> impl Iterator<Item = &str> {
    scopes(&task.priority.fairness_key).filter(|_| task.takes_permit)
}
