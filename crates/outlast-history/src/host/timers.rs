//! Wakes machines at their `wake_at`. There is no timer queue: the near future is paged in from
//! that one index, and a new deadline inside the page comes straight here.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use outlast_core::{Address, Error, Key, Result, Time};
use outlast_store::{Alarm, Watched};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Shared;

const LOOK_AHEAD: Duration = Duration::from_secs(5);
/// Memory holds the deadlines of this many reads.
const READS_HELD: usize = 4;
/// Leaves room in each commit for the callers' own work.
const WAKES_AT_ONCE: usize = 256;
const RETRY: Duration = Duration::from_secs(1);
/// The wall clock may jump, so no sleep is trusted for longer.
const SLEEP_MAX: Duration = Duration::from_secs(1);

pub struct Timers {
    page: Mutex<Page>,
    has_changed: Notify,
}

#[derive(Default)]
struct Page {
    alarms_per_read: usize,
    /// Every stored deadline before this is in `alarms` or in `waking`.
    horizon: Time,
    alarms: BTreeMap<(Time, Key), Address>,
    times: BTreeMap<Key, Time>,
    /// Includes those that wait to try again.
    waking: BTreeSet<Key>,
    wakes_running: usize,
}

impl Page {
    fn remove(&mut self, key: Key) {
        if let Some(at) = self.times.remove(&key) {
            self.alarms.remove(&(at, key));
        }
    }

    fn insert(&mut self, Alarm { at, key, address }: Alarm) {
        self.remove(key);
        if at <= self.horizon {
            self.times.insert(key, at);
            self.alarms.insert((at, key), address);
        }
        if self.alarms.len() > READS_HELD * self.alarms_per_read
            && let Some(((at, key), _)) = self.alarms.pop_last()
        {
            self.times.remove(&key);
            self.horizon = self.horizon.min(at);
        }
    }

    fn next(&self) -> Option<Time> {
        self.alarms.first_key_value().map(|((at, _), _)| *at)
    }

    fn take_due(&mut self, now: Time) -> Option<(Key, Address)> {
        self.next().filter(|at| *at <= now && self.wakes_running < WAKES_AT_ONCE)?;
        let ((_, key), address) = self.alarms.pop_first()?;
        self.times.remove(&key);
        self.waking.insert(key);
        self.wakes_running += 1;
        Some((key, address))
    }
}

impl Timers {
    pub fn new(alarms_per_read: usize) -> Self {
        Self { page: Page { alarms_per_read, ..Page::default() }.into(), has_changed: Notify::new() }
    }

    /// The machine's `wake_at` has been committed.
    pub fn set(&self, key: Key, address: Address, at: Option<Time>) {
        let mut page = self.page.lock();
        let next = page.next();
        match at {
            Some(at) => page.insert(Alarm { at, key, address }),
            None => page.remove(key),
        }
        if page.next().is_some_and(|at| next.is_none_or(|next| at < next)) {
            self.has_changed.notify_one();
        }
    }

    pub fn distrust(&self) {
        self.page.lock().horizon = Time::default();
        self.has_changed.notify_one();
    }
}

pub async fn run(shared: Arc<Shared>) {
    let timers = &shared.timers;
    loop {
        let now = shared.world.now();
        while let Some((key, address)) = { timers.page.lock().take_due(now) } {
            shared.spawn(wake(shared.clone(), key, address));
        }
        let next = {
            let page = timers.page.lock();
            let next = page.next().map_or(page.horizon, |at| at.min(page.horizon));
            if page.wakes_running < WAKES_AT_ONCE { next } else { Time::MAX }
        };
        if next > now {
            tokio::select! {
                biased;
                () = timers.has_changed.notified() => {}
                () = shared.world.sleep((next - now).min(SLEEP_MAX)) => {}
            }
        } else if let Err(error) = page_in(&shared, now).await {
            tracing::error!(%error, "cannot read the next deadlines");
            timers.distrust();
            tokio::time::sleep(RETRY).await;
        }
    }
}

async fn page_in(shared: &Shared, now: Time) -> Result<()> {
    let limit = {
        let mut page = shared.timers.page.lock();
        // From here on, a commit that the read misses reaches the page directly.
        page.horizon = now + LOOK_AHEAD;
        page.alarms_per_read + page.waking.len()
    };
    let watched = Watched { slots: shared.cluster.held(), resting: shared.resting(&shared.directory()) };
    let alarms = shared.store.alarms(watched, now + LOOK_AHEAD, limit).await?;
    let mut page = shared.timers.page.lock();
    if let Some(last) = alarms.get(limit - 1) {
        page.horizon = page.horizon.min(last.at);
    }
    for alarm in alarms {
        // What is there already may be newer than the read. The earlier of the two is always safe.
        let is_later = page.times.get(&alarm.key).is_some_and(|at| *at <= alarm.at);
        let is_under_way = page.waking.contains(&alarm.key) && alarm.at <= now;
        if !is_later && !is_under_way {
            page.insert(alarm);
        }
    }
    Ok(())
}

async fn wake(shared: Arc<Shared>, key: Key, address: Address) {
    let timers = &shared.timers;
    let result = match async { shared.kinds.get(address.kind)?.ring(address.clone(), key).await }.await {
        Err(Error::Elsewhere(slot)) if !shared.cluster.holds(slot) => Ok(()),
        Err(Error::Resting(_)) => Ok(()),
        result => result,
    };
    if result.is_err() && shared.committer.is_failing() {
        // The next would fail too, and all that fall due would gather in memory.
        tokio::time::sleep(RETRY).await;
    }
    timers.page.lock().wakes_running -= 1;
    timers.has_changed.notify_one();
    if let Err(error) = &result {
        if !matches!(error, Error::Elsewhere(_)) {
            tracing::error!(id = ?address.name, %error, "cannot act on a deadline");
        }
        tokio::time::sleep(super::pause_after(error)).await;
    }
    timers.page.lock().waking.remove(&key);
    if result.is_err() {
        timers.set(key, address, Some(Time::default()));
    }
}
