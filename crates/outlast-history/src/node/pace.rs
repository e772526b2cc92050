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
const PROMPT: Duration = Duration::from_millis(4);
const PROMPT_COMMITS: u32 = 3;
/// A commit of more writes may be slow because the server is busy.
const LIGHT_COMMIT_WRITES: usize = 32;
/// With this many pollers waiting for longer, on average, the server is the bottleneck and the workers are not.
const POLLERS_HELD_UP_MIN: f64 = 0.5;
/// With fewer pollers waiting at all, on average, the workers have stopped or slowed.
const POLLERS_WAITING_MIN: f64 = 0.5;
/// Fewer starts than this for each late task are ordinary traffic, which must go on while a backlog drains.
const FLOOD_STARTS_PER_TASK: f64 = 0.5;
/// When a backlog begins to drain, or a commit has stalled, ordinary traffic looks like a flood for less than this.
const FLOOD_AFTER: Duration = Duration::from_secs(1);
/// With no late task for this long, the backlog has gone.
const BACKLOG_GONE_AFTER: Duration = Duration::from_millis(250);
/// Pacing removes the signs of overload, so it lasts this long after they were last seen.
const HOLD: Duration = Duration::from_secs(10);
/// One more task is needed to earn a start for each this much of their age.
const AGE_PER_TASK: Duration = Duration::from_millis(50);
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
    pollers_waiting: f64,
    pollers_held_up: f64,
    late_tasks_per_second: f64,
    offered_starts_per_second: f64,
    earned_starts_per_second: f64,
    last_late_task_at: Instant,
    flooded_since: Option<Instant>,
    paced_until: Instant,
    next_start_at: Instant,
}

impl Load {
    fn idle(now: Instant) -> Self {
        Self {
            at: now,
            pollers_waiting: 0.0,
            pollers_held_up: 0.0,
            late_tasks_per_second: 0.0,
            offered_starts_per_second: 0.0,
            earned_starts_per_second: 0.0,
            last_late_task_at: now,
            flooded_since: None,
            paced_until: now,
            next_start_at: now,
        }
    }

    fn advance(&mut self, now: Instant) {
        let kept = (-(now - self.at).div_duration_f64(PERIOD)).exp();
        self.pollers_waiting *= kept;
        self.pollers_held_up *= kept;
        self.late_tasks_per_second *= kept;
        self.offered_starts_per_second *= kept;
        self.earned_starts_per_second *= kept;
        self.at = now;
    }

    /// How long the next start must wait. Gives nothing if the server keeps up.
    fn wait(&mut self, now: Instant) -> Option<Duration> {
        self.advance(now);
        if now - self.last_late_task_at > BACKLOG_GONE_AFTER {
            self.flooded_since = None;
            return None;
        }
        let is_flooded = self.offered_starts_per_second >= FLOOD_STARTS_PER_TASK * self.late_tasks_per_second;
        self.flooded_since = is_flooded.then(|| self.flooded_since.unwrap_or(now));
        let has_flood_lasted = self.flooded_since.is_some_and(|since| now - since >= FLOOD_AFTER);
        if has_flood_lasted && self.pollers_held_up >= POLLERS_HELD_UP_MIN {
            self.paced_until = now + HOLD;
        }
        let is_paced = now < self.paced_until && self.pollers_waiting >= POLLERS_WAITING_MIN;
        is_paced.then(|| self.next_start_at - now)
    }

    fn note_offered_start(&mut self) {
        self.offered_starts_per_second += 1.0 / PERIOD.as_secs_f64();
    }

    fn refuses(&mut self, now: Instant) -> bool {
        let is_refused = self.wait(now).is_some_and(|wait| wait > WAIT_MAX);
        if is_refused {
            self.note_offered_start();
        }
        is_refused
    }

    fn reserve(&mut self, now: Instant) -> Option<Duration> {
        let wait = self.wait(now);
        self.note_offered_start();
        let Some(wait) = wait else { return Some(Duration::ZERO) };
        if wait > WAIT_MAX {
            return None;
        }
        let interval =
            Duration::from_secs_f64(1.0 / self.earned_starts_per_second.max(STARTS_PER_SECOND_MIN));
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
        let load = loads.entry(namespace).or_insert_with(|| Load::idle(now));
        load.advance(now);
        // A commit that stalled for long must not count for long after.
        load.pollers_held_up += waited.saturating_sub(prompt).min(PERIOD).div_duration_f64(PERIOD);
        load.pollers_waiting += waited.min(PERIOD).div_duration_f64(PERIOD);
        load.last_late_task_at = now;
        load.late_tasks_per_second += 1.0 / PERIOD.as_secs_f64();
        let tasks_per_start = age.div_duration_f64(AGE_PER_TASK).min(TASKS_PER_START_MAX);
        load.earned_starts_per_second += 1.0 / tasks_per_start / PERIOD.as_secs_f64();
    }

    /// Whether a start is refused. If so it counts as offered, as it will not get to [`Self::reserve`].
    pub fn is_full(&self, namespace: NamespaceKey) -> bool {
        self.loads.lock().get_mut(&namespace).is_some_and(|load| load.refuses(Instant::now()))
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

    /// Hands out 1,000 tasks a second, and offers starts.
    #[derive(Clone, Copy)]
    struct Stage {
        seconds: u64,
        starts_offered_per_second: u64,
        age_ms: u64,
        waited_ms: u64,
        commit_writes: usize,
        commit_ms: u64,
    }

    const FLOOD: Stage = Stage {
        seconds: 10,
        starts_offered_per_second: 1000,
        age_ms: 3_600_000,
        waited_ms: 60,
        commit_writes: 9,
        commit_ms: 2,
    };

    /// After one quick commit, plays the stages, and checks how many starts a second get in during the last.
    #[track_caller]
    fn check(stages: &[Stage], starts_per_second: u64) {
        let (pace, namespace) = (Pace::default(), NamespaceKey(1));
        pace.note_commit(1, Duration::from_millis(1));
        let mut now = Instant::now();
        let mut rate = 0;
        for stage in stages {
            let mut admitted = 0;
            for millis in 0..1000 * stage.seconds {
                now += Duration::from_millis(1);
                pace.note_commit(stage.commit_writes, Duration::from_millis(stage.commit_ms));
                let [age, waited] = [stage.age_ms, stage.waited_ms].map(Duration::from_millis);
                if age > LATE {
                    pace.note_late_task(namespace, age, waited, now);
                }
                let is_offered = millis % (1000 / stage.starts_offered_per_second) == 0;
                if is_offered && pace.loads.lock().get_mut(&namespace).unwrap().reserve(now).is_some() {
                    admitted += 1;
                }
            }
            rate = admitted / stage.seconds;
        }
        assert!(rate.abs_diff(starts_per_second) <= 2, "{rate} a second");
    }

    #[test]
    fn the_older_the_backlog_of_a_busy_server_the_fewer_starts() {
        check(&[Stage { age_ms: 200, ..FLOOD }; 2], 250);
        check(&[Stage { age_ms: 500, ..FLOOD }; 2], 100);
        check(&[FLOOD; 2], 62);
        check(&[Stage { commit_writes: 500, commit_ms: 45, ..FLOOD }; 2], 62);
    }

    #[test]
    fn a_few_pollers_that_are_held_up_briefly_are_enough() {
        check(&[Stage { waited_ms: 7, ..FLOOD }; 2], 62);
    }

    #[test]
    fn pacing_outlasts_the_overload_for_a_while() {
        let relieved = Stage { seconds: 5, waited_ms: 3, ..FLOOD };
        check(&[FLOOD, relieved], 62);
        check(&[FLOOD, relieved, relieved, relieved, relieved], 1000);
    }

    #[test]
    fn ordinary_traffic_goes_on_while_a_backlog_drains() {
        let draining = Stage { starts_offered_per_second: 250, ..FLOOD };
        let calm = Stage { age_ms: 0, ..draining };
        check(&[draining; 2], 250);
        check(&[draining, calm, draining], 250);
        check(&[draining, Stage { seconds: 3, ..calm }], 250);
    }

    #[test]
    fn pacing_ends_with_the_backlog() {
        check(
            &[FLOOD, Stage { seconds: 1, age_ms: 0, ..FLOOD }, Stage { seconds: 1, age_ms: 0, ..FLOOD }],
            1000,
        );
    }

    #[test]
    fn a_backlog_that_waits_for_workers_holds_back_no_start() {
        check(&[Stage { waited_ms: 6, ..FLOOD }; 2], 1000);
    }

    #[test]
    fn a_store_that_is_slow_to_commit_holds_back_no_start() {
        let slow_store = Stage { commit_ms: 45, ..FLOOD };
        check(&[Stage { waited_ms: 90, ..slow_store }; 3], 1000);
        check(&[Stage { waited_ms: 300, ..slow_store }; 2], 62);
    }
}
