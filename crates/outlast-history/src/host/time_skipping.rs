//! A clock for tests. It runs as usual, and while it is unlocked it also jumps from one deadline to the
//! next, whenever no entity has work in hand.
//!
//! It learns of entities from their steps, so it must see every step since the store was empty.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use outlast_core::{Entity, RowId, Time, Work};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::Shared;
use crate::World;

/// How soon it notices what only the passing of real time has changed.
const TICK: Duration = Duration::from_millis(10);

pub struct TimeSkippingClock {
    real: Box<dyn World>,
    /// The real time for which it waits on a test that may be about to do something.
    patience: Duration,
    skipped_micros: AtomicU64,
    state: Mutex<State>,
    has_changed: Notify,
}

struct State {
    /// Below zero when a test waits for several things at once.
    locks: i64,
    /// The work and deadline of each entity that has either.
    entities: BTreeMap<RowId, (Vec<Work>, Option<Time>)>,
    /// Those that have begun and are not yet durable.
    steps: usize,
    /// Each is held by a long poll and by the execution that it watches, until either lets go.
    watches: Vec<Weak<()>>,
    sleeps: Vec<Weak<Sleep>>,
    /// When the lock was last turned, or a caller last seen to wait.
    heard_at: Instant,
}

struct Sleep {
    began_at: (Time, Instant),
    /// No jump passes it. Until it is known, there is no jump at all.
    end: Mutex<Time>,
}

/// Runs its function when it is dropped.
struct Finally<F: FnMut()>(F);

impl<F: FnMut()> Drop for Finally<F> {
    fn drop(&mut self) {
        self.0();
    }
}

impl World for Arc<TimeSkippingClock> {
    fn now(&self) -> Time {
        self.time()
    }

    fn entropy(&self) -> u128 {
        self.real.entropy()
    }

    fn skipping_clock(&self) -> Option<&Arc<TimeSkippingClock>> {
        Some(self)
    }
}

impl TimeSkippingClock {
    /// It begins locked.
    pub fn new(real: impl World + 'static, patience: Duration) -> Arc<Self> {
        let (entities, watches, sleeps, skipped_micros, has_changed) = Default::default();
        let state = State { locks: 1, steps: 0, heard_at: Instant::now(), entities, watches, sleeps };
        Arc::new(Self { real: Box::new(real), patience, state: state.into(), skipped_micros, has_changed })
    }

    pub fn time(&self) -> Time {
        self.real.now() + Duration::from_micros(self.skipped_micros.load(SeqCst))
    }

    pub fn lock(&self) {
        self.change(|state| (state.locks, state.heard_at) = (state.locks + 1, Instant::now()));
    }

    pub fn unlock(&self) {
        self.change(|state| (state.locks, state.heard_at) = (state.locks - 1, Instant::now()));
    }

    pub async fn unlocked<T>(&self, wait: impl Future<Output = T>) -> T {
        self.unlock();
        let _lock = Finally(|| self.lock());
        wait.await
    }

    /// Takes real time, unless another caller unlocks the clock.
    pub async fn sleep_until(&self, end: Time) {
        let _sleep = self.begin_sleep(end);
        self.until(|_| self.time() >= end).await;
    }

    /// Lets the work in hand finish, and then all that falls due within `duration`.
    pub async fn skip(&self, shared: &Shared, duration: Duration) {
        let sleep = self.begin_sleep(Time::default());
        let is_idle = |state: &mut State| self.next_deadline(state, shared).is_some();
        let skip = async {
            _ = tokio::time::timeout(self.patience, self.until(is_idle)).await;
            let end = self.time() + duration;
            self.change(|_| *sleep.end.lock() = end);
            self.until(|_| self.time() >= end).await;
            _ = tokio::time::timeout(self.patience, self.until(is_idle)).await;
        };
        self.unlocked(skip).await;
    }

    fn begin_sleep(&self, end: Time) -> Arc<Sleep> {
        let sleep = Arc::new(Sleep { began_at: (self.time(), Instant::now()), end: end.into() });
        self.change(|state| state.sleeps.push(Arc::downgrade(&sleep)));
        sleep
    }

    /// There is no jump until the result is dropped.
    pub(super) fn begin_step(self: &Arc<Self>) -> impl Send + use<> {
        self.state.lock().steps += 1;
        let skipping_clock = self.clone();
        Finally(move || skipping_clock.change(|state| state.steps -= 1))
    }

    /// It counts as a caller that waits for as long as both halves are kept.
    pub(super) fn begin_watch(&self) -> (Arc<()>, Arc<()>) {
        let watch = Arc::new(());
        self.state.lock().watches.push(Arc::downgrade(&watch));
        (watch.clone(), watch)
    }

    pub(super) fn note(&self, row_id: RowId, entity: &impl Entity) {
        // Skipping to an expiry would only lose the test its results.
        let (work, deadline) = (entity.work(), entity.next_deadline().filter(|_| !entity.has_ended()));
        match entity.is_deleted() || work.is_empty() && deadline.is_none() {
            true => self.forget(row_id),
            false => drop(self.state.lock().entities.insert(row_id, (work, deadline))),
        }
    }

    pub(super) fn forget(&self, row_id: RowId) {
        self.state.lock().entities.remove(&row_id);
    }

    /// Makes the jumps.
    pub(super) async fn run(self: Arc<Self>, shared: Arc<Shared>) {
        let jump = |state: &mut State| {
            if let Some(time) = self.next_stop(state, &shared).filter(|time| *time > self.time()) {
                self.skipped_micros.fetch_add((time - self.time()).as_micros() as u64, SeqCst);
                shared.timers.invalidate();
                self.has_changed.notify_waiters();
            }
            false
        };
        self.until(jump).await;
    }

    fn next_stop(&self, state: &mut State, shared: &Shared) -> Option<Time> {
        state.watches.retain(|watch| watch.strong_count() == 2);
        state.sleeps.retain(|sleep| sleep.strong_count() > 0);
        if !state.watches.is_empty() || !state.sleeps.is_empty() {
            state.heard_at = Instant::now();
        } else if state.heard_at.elapsed() < self.patience {
            // An SDK unlocks before it asks for a result, and locks only after it has had the answer.
            return None;
        }
        let deadline = (state.locks <= 0).then(|| self.next_deadline(state, shared))??;
        let ends = state.sleeps.iter().filter_map(|sleep| Some(*sleep.upgrade()?.end.lock()));
        ends.chain((deadline < Time::MAX).then_some(deadline)).min()
    }

    /// Gives nothing if something is to happen before then.
    fn next_deadline(&self, state: &State, shared: &Shared) -> Option<Time> {
        // A sleep beside a wait for a result is how an activity plays at being slow, or a test at
        // having no worker. It would be waiting for itself.
        let sleeps = state.sleeps.iter().filter_map(Weak::upgrade).map(|sleep| sleep.began_at);
        let stalled = sleeps.filter(|(_, at)| state.locks < 0 && at.elapsed() >= self.patience).max();
        let is_excused = |work: &Work| match (work, stalled) {
            (Work::Attempt(started_at), Some((began_at, _))) => *started_at <= began_at,
            (Work::Queued(queue), Some(_)) => !shared.matching.was_polled_within(queue, self.patience),
            _ => false,
        };
        let is_idle = state.steps == 0 && state.entities.values().flat_map(|it| &it.0).all(is_excused);
        let deadline = is_idle.then(|| state.entities.values().filter_map(|it| it.1).min())?;
        match deadline {
            Some(deadline) => (deadline > self.time()).then_some(deadline),
            None => Some(Time::MAX),
        }
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock());
        self.has_changed.notify_waiters();
    }

    async fn until(&self, mut holds: impl FnMut(&mut State) -> bool) {
        loop {
            let changed = self.has_changed.notified();
            if holds(&mut self.state.lock()) {
                return;
            }
            _ = tokio::time::timeout(TICK, changed).await;
        }
    }
}
