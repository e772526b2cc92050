//! Paces a namespace's new workflows while the server cannot keep up with those that it has.
//!
//! A start costs a small part of what its workflow will. A cluster can take many more starts than it can finish,
//! with no calls queueing at any node, and the backlog then takes the time that would have finished workflows.

use std::collections::BTreeMap;
use std::time::Duration;

use outlast_core::NamespaceKey;
use parking_lot::Mutex;
use tokio::time::Instant;

/// A task that has waited longer is late.
pub(super) const LATE: Duration = Duration::from_millis(100);
/// About how far back the averages look.
const PERIOD: Duration = Duration::from_millis(500);
/// A server with time to spare hands out a task within this, or within a few commits if those take longer.
const PROMPT: Duration = Duration::from_millis(20);
const PROMPT_COMMITS: u32 = 3;
/// A commit of more writes may be slow because the server is busy.
const LIGHT_COMMIT_WRITES: usize = 32;
/// With this many pollers waiting for longer, on average, the server is the bottleneck and the workers are not.
const POLLERS_HELD_UP_MIN: f64 = 4.0;
/// However old the backlog is, this many tasks earn a start.
const TASKS_PER_START_MAX: f64 = 16.0;
const STARTS_PER_SECOND_MIN: f64 = 10.0;
/// A start that would wait longer is refused.
const WAIT_MAX: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Pace {
    loads: Mutex<BTreeMap<NamespaceKey, Load>>,
    /// What a commit takes at best, as with a distant standby or a slow disk. Fewer starts would not shorten it.
    commit_latency: Mutex<Option<Duration>>,
}

/// Moving averages, as of `at`.
struct Load {
    at: Instant,
    pollers_held_up: f64,
    starts_per_second: f64,
    next_start_at: Instant,
}

impl Load {
    fn advance(&mut self, now: Instant) {
        let kept = (-(now - self.at).div_duration_f64(PERIOD)).exp();
        self.pollers_held_up *= kept;
        self.starts_per_second *= kept;
        self.at = now;
    }

    /// How long the next start must wait. Gives nothing if the server keeps up.
    fn wait(&mut self, now: Instant) -> Option<Duration> {
        self.advance(now);
        (self.pollers_held_up >= POLLERS_HELD_UP_MIN).then(|| self.next_start_at - now)
    }

    fn reserve(&mut self, now: Instant) -> Option<Duration> {
        let Some(wait) = self.wait(now) else { return Some(Duration::ZERO) };
        if wait > WAIT_MAX {
            return None;
        }
        let interval = Duration::from_secs_f64(1.0 / self.starts_per_second.max(STARTS_PER_SECOND_MIN));
        self.next_start_at = now + wait + interval;
        Some(wait)
    }
}

impl Pace {
    /// The latency falls to that of any quicker commit at once, and rises slowly, with light commits only.
    pub fn note_commit(&self, writes: usize, took: Duration) {
        let mut latency = self.commit_latency.lock();
        *latency = Some(match *latency {
            Some(known) if known < took && writes > LIGHT_COMMIT_WRITES => known,
            Some(known) if known < took => known + (took - known) / 16,
            _ => took,
        });
    }

    /// A poller has waited for a task of this age. The older tasks are, the more of them it takes to earn a start,
    /// so the age settles where workflows come as fast as they end.
    pub(super) fn note_late_task(
        &self,
        namespace: NamespaceKey,
        age: Duration,
        waited: Duration,
        now: Instant,
    ) {
        let prompt = PROMPT.max(self.commit_latency.lock().unwrap_or_default() * PROMPT_COMMITS);
        let mut loads = self.loads.lock();
        if !loads.contains_key(&namespace) {
            loads.retain(|_, load| now - load.at < 10 * PERIOD);
        }
        let idle = Load { at: now, pollers_held_up: 0.0, starts_per_second: 0.0, next_start_at: now };
        let load = loads.entry(namespace).or_insert(idle);
        load.advance(now);
        // A commit that stalled for long must not count for long after.
        load.pollers_held_up += waited.saturating_sub(prompt).min(PERIOD).div_duration_f64(PERIOD);
        let tasks_per_start = age.div_duration_f64(LATE).min(TASKS_PER_START_MAX);
        load.starts_per_second += 1.0 / tasks_per_start / PERIOD.as_secs_f64();
    }

    /// Whether a start would be refused.
    pub fn is_full(&self, namespace: NamespaceKey) -> bool {
        let wait = self.loads.lock().get_mut(&namespace).and_then(|load| load.wait(Instant::now()));
        wait.is_some_and(|wait| wait > WAIT_MAX)
    }

    /// Gives how long a start must wait, or nothing if it is refused.
    pub fn reserve(&self, namespace: NamespaceKey) -> Option<Duration> {
        match self.loads.lock().get_mut(&namespace) {
            Some(load) => load.reserve(Instant::now()),
            None => Some(Duration::ZERO),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Hands out 1,000 tasks a second, offers as many starts, and checks how many a second get in.
    /// After one quick commit, each has so many writes and takes so long.
    #[track_caller]
    fn check(age_ms: u64, waited_ms: u64, (writes, commit_ms): (usize, u64), starts_per_second: usize) {
        let (pace, namespace, began_at) = (Pace::default(), NamespaceKey(1), Instant::now());
        pace.note_commit(1, Duration::from_millis(1));
        let [age, waited] = [age_ms, waited_ms].map(Duration::from_millis);
        let admitted = (0..20_000).filter(|millis| {
            let now = began_at + Duration::from_millis(*millis);
            pace.note_commit(writes, Duration::from_millis(commit_ms));
            pace.note_late_task(namespace, age, waited, now);
            pace.loads.lock().get_mut(&namespace).unwrap().reserve(now).is_some() && *millis >= 10_000
        });
        let rate = admitted.count() / 10;
        assert!(rate.abs_diff(starts_per_second) <= 2, "{rate} a second");
    }

    #[test]
    fn the_older_the_backlog_of_a_busy_server_the_fewer_starts() {
        check(200, 60, (9, 2), 500);
        check(1000, 60, (9, 2), 100);
        check(3_600_000, 60, (9, 2), 62);
        check(3_600_000, 60, (500, 45), 62);
    }

    #[test]
    fn a_backlog_that_waits_for_workers_holds_back_no_start() {
        check(3_600_000, 10, (9, 2), 1000);
    }

    #[test]
    fn a_store_that_is_slow_to_commit_holds_back_no_start() {
        check(3_600_000, 90, (9, 45), 1000);
        check(3_600_000, 300, (9, 45), 62);
    }
}
