//! A clock for tests. It runs as usual, and while it is unlocked it also jumps from one deadline to the
//! next, whenever no entity has work in hand.
//!
//! It learns of entities through a [`StepObserver`], so it must see every step since the store was empty.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use outlast_core::{Entity, RowId, Time, Work};
use outlast_matching::Matching;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::World;

/// How soon the clock notices what only the passing of real time has changed.
const TICK: Duration = Duration::from_millis(10);

pub struct TimeSkippingClock {
    real: Box<dyn World>,
    /// The real time for which the clock waits on a test that may be about to do something.
    patience: Duration,
    skipped_micros: AtomicU64,
    state: Mutex<State>,
    has_changed: Notify,
}

struct State {
    /// Below zero when a test waits for several things at once.
    locks: i64,
    /// Each entity that has work or a deadline.
    entities: BTreeMap<RowId, Pending>,
    /// The steps that have begun and are not yet durable.
    steps: usize,
    /// One for each pair of [`WatchGuard`]s.
    watches: Vec<Weak<()>>,
    sleeps: Vec<Weak<Sleep>>,
    /// When the clock was last locked or unlocked, or a caller last seen to wait.
    heard_at: Instant,
}

struct Pending {
    work: Vec<Work>,
    deadline: Option<Time>,
}

struct Sleep {
    began_at: Time,
    really_began_at: Instant,
    /// No jump passes it. Until it is known it lies in the past, so there is no jump at all.
    end: Mutex<Time>,
}

/// Locks the clock again when it is dropped.
struct Unlocked<'a>(&'a TimeSkippingClock);

impl Drop for Unlocked<'_> {
    fn drop(&mut self) {
        self.0.lock();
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
        let state = State {
            locks: 1,
            entities: BTreeMap::new(),
            steps: 0,
            watches: Vec::new(),
            sleeps: Vec::new(),
            heard_at: Instant::now(),
        };
        Arc::new(Self {
            real: Box::new(real),
            patience,
            skipped_micros: AtomicU64::new(0),
            state: Mutex::new(state),
            has_changed: Notify::new(),
        })
    }

    pub fn time(&self) -> Time {
        self.real.now() + Duration::from_micros(self.skipped_micros.load(SeqCst))
    }

    pub fn lock(&self) {
        self.add_locks(1);
    }

    pub fn unlock(&self) {
        self.add_locks(-1);
    }

    fn add_locks(&self, count: i64) {
        self.change(|state| {
            state.locks += count;
            state.heard_at = Instant::now();
        });
    }

    pub async fn unlocked<T>(&self, wait: impl Future<Output = T>) -> T {
        self.unlock();
        let _unlocked = Unlocked(self);
        wait.await
    }

    /// Takes real time, unless another caller unlocks the clock.
    pub async fn sleep_until(&self, end: Time) {
        let _sleep = self.begin_sleep(end);
        self.until(|_| self.time() >= end).await;
    }

    /// Lets the work in hand finish, and then all that falls due within `duration`.
    pub async fn skip<D: Send>(&self, matching: &Matching<D>, duration: Duration) {
        let sleep = self.begin_sleep(Time::default());
        let is_idle = |state: &mut State| self.next_deadline(state, matching).is_some();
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
        let sleep =
            Arc::new(Sleep { began_at: self.time(), really_began_at: Instant::now(), end: Mutex::new(end) });
        self.change(|state| state.sleeps.push(Arc::downgrade(&sleep)));
        sleep
    }

    /// Makes the jumps, for ever.
    pub(crate) async fn run<D: Send>(self: Arc<Self>, matching: Arc<Matching<D>>, on_jump: impl Fn()) {
        let jump_if_idle = |state: &mut State| {
            if let Some(stop) = self.next_stop(state, &matching).filter(|stop| *stop > self.time()) {
                self.skipped_micros.fetch_add((stop - self.time()).as_micros() as u64, SeqCst);
                on_jump();
                self.has_changed.notify_waiters();
            }
            false
        };
        self.until(jump_if_idle).await;
    }

    /// Where the clock may jump to now, if anywhere.
    fn next_stop<D: Send>(&self, state: &mut State, matching: &Matching<D>) -> Option<Time> {
        state.watches.retain(|guards| guards.strong_count() == 2);
        state.sleeps.retain(|sleep| sleep.strong_count() > 0);
        if !state.watches.is_empty() || !state.sleeps.is_empty() {
            state.heard_at = Instant::now();
        } else if state.heard_at.elapsed() < self.patience {
            // An SDK unlocks before it asks for a result, and locks only after it has had the answer.
            return None;
        }
        if state.locks > 0 {
            return None;
        }
        let deadline = self.next_deadline(state, matching)?;
        let ends = state.sleeps.iter().filter_map(|sleep| Some(*sleep.upgrade()?.end.lock()));
        ends.chain((deadline < Time::MAX).then_some(deadline)).min()
    }

    /// The earliest deadline, or [`Time::MAX`] if there is none. Gives nothing if something is to happen first.
    fn next_deadline<D: Send>(&self, state: &State, matching: &Matching<D>) -> Option<Time> {
        // A sleep beside a wait for a result is how an activity plays at being slow, or a test at
        // having no worker. Such a sleep would be waiting for itself.
        let sleeps = state.sleeps.iter().filter_map(Weak::upgrade);
        let stalled =
            sleeps.filter(|sleep| state.locks < 0 && sleep.really_began_at.elapsed() >= self.patience);
        let stalled_since = stalled.map(|sleep| sleep.began_at).max();
        let is_excused = |work: &Work| match (work, stalled_since) {
            (Work::Attempt(started_at), Some(stalled_since)) => *started_at <= stalled_since,
            (Work::Queued(queue), Some(_)) => !matching.was_polled_within(queue, self.patience),
            _ => false,
        };
        let mut work = state.entities.values().flat_map(|entity| &entity.work);
        if state.steps > 0 || !work.all(is_excused) {
            return None;
        }
        match state.entities.values().filter_map(|entity| entity.deadline).min() {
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

/// Tells the time-skipping clock what one step does, and keeps it from jumping until this is dropped.
/// In any other world it does nothing. It is all that the host knows of the clock.
pub(crate) struct StepObserver(Option<Arc<TimeSkippingClock>>);

/// A long poll counts as a caller that waits for as long as both guards of its pair are kept.
pub(crate) struct WatchGuard {
    _pair: Option<Arc<()>>,
}

impl StepObserver {
    pub fn begin(world: &dyn World) -> Self {
        let clock = world.skipping_clock().cloned();
        if let Some(clock) = &clock {
            clock.state.lock().steps += 1;
        }
        Self(clock)
    }

    pub fn on_save(&self, row_id: RowId, entity: &impl Entity) {
        let Some(clock) = &self.0 else { return };
        let work = entity.work();
        // Skipping to an expiry would only lose the test its results.
        let deadline = entity.next_deadline().filter(|_| !entity.has_ended());
        let entities = &mut clock.state.lock().entities;
        if entity.is_deleted() || (work.is_empty() && deadline.is_none()) {
            entities.remove(&row_id);
        } else {
            entities.insert(row_id, Pending { work, deadline });
        }
    }

    pub fn on_erase(&self, row_id: RowId) {
        if let Some(clock) = &self.0 {
            clock.state.lock().entities.remove(&row_id);
        }
    }

    /// Gives one guard for the long poll, and one for the execution that it watches.
    pub fn on_watch(&self) -> (WatchGuard, WatchGuard) {
        let pair = self.0.as_ref().map(|clock| {
            let pair = Arc::new(());
            clock.state.lock().watches.push(Arc::downgrade(&pair));
            pair
        });
        (WatchGuard { _pair: pair.clone() }, WatchGuard { _pair: pair })
    }

    /// What must run after the step's commit, to let the clock jump again.
    pub fn end_after_commit(self) -> Option<Box<dyn FnOnce() + Send>> {
        self.0.as_ref()?;
        Some(Box::new(move || drop(self)))
    }
}

impl Drop for StepObserver {
    fn drop(&mut self) {
        if let Some(clock) = &self.0 {
            clock.change(|state| state.steps -= 1);
        }
    }
}
