//! Wakes machines at their `wake_at`. There is no timer queue: the near future is paged in from
//! that one index, and a new deadline inside the page comes straight here.
//!
//! Namespaces share one page, in order of time. One that crowds it gets a page of its own, with its own reads
//! and wakes, until it has caught up. So the others' timers do not wait behind its expired runs or its schedules.

use std::collections::{BTreeMap, BTreeSet};
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{Fuse, FusedFuture};
use outlast_core::{Address, Error, Key, NamespaceKey, Time};
use outlast_store::{Alarm, Watched};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Shared;
use super::vital::message_of;

const LOOK_AHEAD: Duration = Duration::from_secs(5);
/// A read may have to pass over many deadlines of other pages, so it begins before its page runs out.
const READ_EARLY_BY: Duration = Duration::from_secs(2);
/// A page holds the deadlines of this many reads.
const READS_HELD: usize = 4;
/// Any more namespaces stay in the shared page.
const OWN_PAGES_MAX: usize = 16;
/// For the shared page, and for the other pages together. Leaves room in each commit for the callers' own work.
const WAKES_AT_ONCE: usize = 256;
const RETRY: Duration = Duration::from_secs(1);
/// After a read that found only what was known.
const READ_PAUSE: Duration = Duration::from_millis(10);
/// The wall clock may jump, so no sleep is trusted for longer.
const SLEEP_MAX: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum PageId {
    Shared,
    Of(NamespaceKey),
}

#[derive(Default)]
struct Page {
    /// Every stored deadline of its namespaces before this is in `alarms`, or is being acted on.
    horizon: Time,
    /// Deadlines were left in the store for want of room, so the next read must wait until the horizon has come.
    is_full: bool,
    read_at: Time,
    alarms: BTreeMap<(Time, Key), Address>,
    times: BTreeMap<Key, Time>,
    wakes_running: usize,
}

impl Page {
    fn remove(&mut self, key: Key) {
        if let Some(at) = self.times.remove(&key) {
            self.alarms.remove(&(at, key));
        }
    }

    fn insert(&mut self, Alarm { at, key, address }: Alarm, alarms_max: usize) {
        self.remove(key);
        if at <= self.horizon {
            self.times.insert(key, at);
            self.alarms.insert((at, key), address);
        }
        if self.alarms.len() > alarms_max
            && let Some(((at, key), _)) = self.alarms.pop_last()
        {
            self.times.remove(&key);
            (self.horizon, self.is_full) = (self.horizon.min(at), true);
        }
    }

    fn next(&self) -> Time {
        self.alarms.first_key_value().map_or(Time::MAX, |((at, _), _)| *at)
    }

    /// How long until it should be read. What is due goes first, since a read would only find that again.
    fn until_read(&self, now: Time) -> Duration {
        let early_by = if self.is_full { Duration::ZERO } else { READ_EARLY_BY };
        if self.next() <= now { Duration::MAX } else { (self.horizon - now).saturating_sub(early_by) }
    }
}

struct Pages {
    pages: BTreeMap<PageId, Page>,
    alarms_per_read: usize,
    /// Includes those that wait to try again.
    waking: BTreeSet<Key>,
}

struct Read {
    page: PageId,
    at: Time,
    /// The namespaces that have other pages.
    excluded: Vec<NamespaceKey>,
    limit: usize,
}

impl Pages {
    fn page(&mut self, id: PageId) -> &mut Page {
        self.pages.get_mut(&id).expect("a page stays while it is read, or has wakes running")
    }

    fn page_of(&mut self, namespace: NamespaceKey) -> &mut Page {
        let own = PageId::Of(namespace);
        self.page(if self.pages.contains_key(&own) { own } else { PageId::Shared })
    }

    fn insert(&mut self, alarm: Alarm) {
        let alarms_max = READS_HELD * self.alarms_per_read;
        self.page_of(alarm.address.namespace).insert(alarm, alarms_max);
    }

    fn wakes_max(&self, id: PageId) -> usize {
        if id == PageId::Shared { WAKES_AT_ONCE } else { WAKES_AT_ONCE / (self.pages.len() - 1) }
    }

    /// Gives a page of its own to the namespace that has most of the shared deadlines up to `until`.
    fn split(&mut self, until: Time) -> Option<&mut Page> {
        if self.pages.len() > OWN_PAGES_MAX {
            return None;
        }
        let (shared, mut counts) = (self.page(PageId::Shared), BTreeMap::<_, usize>::new());
        for (_, address) in shared.alarms.iter().take_while(|((at, _), _)| *at <= until) {
            *counts.entry(address.namespace).or_default() += 1;
        }
        let (namespace, _) = counts.into_iter().max_by_key(|(_, count)| *count)?;
        let mut own = Page { horizon: shared.horizon, is_full: shared.is_full, ..Page::default() };
        for ((at, key), address) in shared.alarms.extract_if(.., |_, it| it.namespace == namespace) {
            shared.times.remove(&key);
            own.insert(Alarm { at, key, address }, usize::MAX);
        }
        Some(self.pages.entry(PageId::Of(namespace)).or_insert(own))
    }

    /// Takes the namespaces that have caught up back into the shared page. No read may be under way.
    fn merge(&mut self, now: Time) {
        let horizon = self.page(PageId::Shared).horizon;
        let has_caught_up = |id: &PageId, page: &mut Page| {
            let is_idle = page.next() > now && page.wakes_running == 0;
            *id != PageId::Shared && is_idle && !page.is_full && page.horizon >= horizon
        };
        for (_, page) in Vec::from_iter(self.pages.extract_if(.., has_caught_up)) {
            for ((at, key), address) in page.alarms {
                self.insert(Alarm { at, key, address });
            }
        }
    }

    fn take_due(&mut self, now: Time) -> Option<(PageId, Key, Address)> {
        let shared = self.page(PageId::Shared);
        if shared.next() <= now && shared.wakes_running >= WAKES_AT_ONCE {
            self.split(now);
        }
        let (&id, _) = self
            .pages
            .iter()
            .find(|(id, page)| page.next() <= now && page.wakes_running < self.wakes_max(**id))?;
        let page = self.page(id);
        let ((_, key), address) = page.alarms.pop_first()?;
        page.times.remove(&key);
        page.wakes_running += 1;
        self.waking.insert(key);
        Some((id, key, address))
    }

    /// The pages that need a read take turns.
    fn begin_read(&mut self, now: Time) -> Option<Read> {
        self.merge(now);
        let wanting = self.pages.iter_mut().filter(|(_, page)| page.until_read(now).is_zero());
        let (&id, page) = wanting.min_by_key(|(_, page)| page.read_at)?;
        // From here on, a commit that the read misses reaches the page directly.
        (page.horizon, page.is_full, page.read_at) = (now + LOOK_AHEAD, false, now);
        let excluded = self.pages.keys().filter_map(|other| match other {
            PageId::Of(namespace) if *other != id => Some(*namespace),
            _ => None,
        });
        Some(Read {
            page: id,
            at: now,
            excluded: excluded.collect(),
            limit: self.alarms_per_read + self.waking.len(),
        })
    }

    /// Returns whether there was anything new.
    fn end_read(&mut self, read: &Read, alarms: Vec<Alarm>) -> bool {
        // A namespace that has left the shared page during its read is still part of that.
        let covers = |id: PageId| match id {
            PageId::Of(namespace) if read.page == PageId::Shared => !read.excluded.contains(&namespace),
            _ => id == read.page,
        };
        let full_at = alarms.get(read.limit - 1).map(|last| last.at);
        if let Some(at) = full_at {
            for (_, page) in self.pages.iter_mut().filter(|(id, _)| covers(**id)) {
                (page.horizon, page.is_full) = (page.horizon.min(at), true);
            }
        }
        let mut has_news = false;
        for alarm in alarms.into_iter().filter(|alarm| covers(PageId::Of(alarm.address.namespace))) {
            // What is there already may be newer than the read. The earlier of the two is always safe.
            let is_later =
                self.page_of(alarm.address.namespace).times.get(&alarm.key).is_some_and(|at| *at <= alarm.at);
            let is_under_way = self.waking.contains(&alarm.key) && alarm.at <= read.at;
            if !is_later && !is_under_way {
                self.insert(alarm);
                has_news = true;
            }
        }
        if read.page == PageId::Shared && full_at.is_some_and(|at| self.split(at).is_some()) {
            // The next read leaves that namespace out, and so gets further.
            self.page(PageId::Shared).is_full = false;
        }
        has_news
    }

    /// Until the next wake or read, if nothing changes.
    fn idle_for(&self, now: Time, is_reading: bool) -> Duration {
        let waits = self.pages.iter().flat_map(|(id, page)| {
            let is_held_up = page.next() <= now && page.wakes_running >= self.wakes_max(*id);
            [(!is_held_up).then(|| page.next() - now), (!is_reading).then(|| page.until_read(now))]
        });
        waits.flatten().fold(SLEEP_MAX, Duration::min)
    }
}

pub struct Timers {
    pages: Mutex<Pages>,
    has_changed: Notify,
}

impl Timers {
    pub fn new(alarms_per_read: usize) -> Self {
        let pages = [(PageId::Shared, Page::default())].into();
        Self {
            pages: Pages { pages, alarms_per_read, waking: BTreeSet::new() }.into(),
            has_changed: Notify::new(),
        }
    }

    /// The machine's `wake_at` has been committed.
    pub fn set(&self, key: Key, address: Address, at: Option<Time>) {
        let mut pages = self.pages.lock();
        let page = pages.page_of(address.namespace);
        let Some(at) = at else { return page.remove(key) };
        if at < page.next() && at <= page.horizon {
            self.has_changed.notify_one();
        }
        pages.insert(Alarm { at, key, address });
    }

    pub fn distrust(&self) {
        self.pages.lock().pages.values_mut().for_each(|page| page.horizon = Time::default());
        self.has_changed.notify_one();
    }
}

pub async fn run(shared: Arc<Shared>) {
    let timers = &shared.timers;
    let mut reading = pin!(Fuse::terminated());
    loop {
        let now = shared.world.now();
        while let Some((page, key, address)) = { timers.pages.lock().take_due(now) } {
            shared.spawn(wake(shared.clone(), page, key, address));
        }
        if reading.is_terminated()
            && let Some(read) = { timers.pages.lock().begin_read(now) }
        {
            reading.set(page_in(&shared, read).fuse());
        }
        let idle_for = timers.pages.lock().idle_for(now, !reading.is_terminated());
        tokio::select! {
            biased;
            () = &mut reading => {}
            () = timers.has_changed.notified() => {}
            () = shared.world.sleep(idle_for) => {}
        }
    }
}

async fn page_in(shared: &Shared, read: Read) {
    let mut watched = Watched { slots: shared.cluster.held(), resting: shared.resting(&shared.directory()) };
    watched.resting.extend(&read.excluded);
    match shared.store.alarms(watched, read.at + LOOK_AHEAD, read.limit).await {
        Ok(alarms) => {
            let is_full = alarms.len() == read.limit;
            let has_news = shared.timers.pages.lock().end_read(&read, alarms);
            if is_full && !has_news {
                tokio::time::sleep(READ_PAUSE).await;
            }
        }
        Err(error) => {
            tracing::error!(%error, "cannot read the next deadlines");
            shared.timers.distrust();
            tokio::time::sleep(RETRY).await;
        }
    }
}

async fn wake(shared: Arc<Shared>, page: PageId, key: Key, address: Address) {
    let timers = &shared.timers;
    let ring = async { shared.kinds.get(address.kind)?.ring(address.clone(), key).await };
    let result = match AssertUnwindSafe(ring).catch_unwind().await {
        Ok(Err(Error::Elsewhere(slot))) if !shared.cluster.holds(slot) => Ok(()),
        Ok(Err(Error::Resting(_))) => Ok(()),
        Ok(result) => result,
        // Left to end the task, each panic would keep its place among the running wakes for good.
        Err(panic) => Err(Error::Internal(message_of(&*panic).to_owned())),
    };
    if result.is_err() && shared.committer.is_failing() {
        // The next would fail too, and all that fall due would gather in memory.
        tokio::time::sleep(RETRY).await;
    }
    timers.pages.lock().page(page).wakes_running -= 1;
    timers.has_changed.notify_one();
    if let Err(error) = &result {
        if !matches!(error, Error::Elsewhere(_)) {
            tracing::error!(id = ?address.name, %error, "cannot act on a deadline");
        }
        tokio::time::sleep(super::pause_after(error)).await;
    }
    timers.pages.lock().waking.remove(&key);
    if result.is_err() {
        timers.set(key, address, Some(Time::default()));
    }
}

#[cfg(test)]
mod tests {
    use outlast_core::Kind;

    use super::*;

    const CROWD: NamespaceKey = NamespaceKey(1);
    const QUIET: NamespaceKey = NamespaceKey(2);
    const NOW: Time = Time { micros: 1_000_000_000 };

    fn alarm(namespace: NamespaceKey, key: i64, at: Time) -> Alarm {
        Alarm { at, key: Key(key), address: Address { namespace, kind: Kind::RUN, name: String::new() } }
    }

    fn overdue(count: i64) -> impl Iterator<Item = Alarm> {
        (1..=count).map(|key| alarm(CROWD, key, Time { micros: key }))
    }

    /// Does the next read, from `stored`, which is in order of time.
    fn read(pages: &mut Pages, stored: &[Alarm], now: Time) {
        if let Some(read) = pages.begin_read(now) {
            let is_wanted =
                |it: &&Alarm| it.at < now + LOOK_AHEAD && !read.excluded.contains(&it.address.namespace);
            pages.end_read(&read, stored.iter().filter(is_wanted).take(read.limit).cloned().collect());
        }
    }

    /// Reads, and then wakes all that is due. Gives their keys.
    fn turn(pages: &mut Pages, stored: &mut Vec<Alarm>, now: Time) -> Vec<i64> {
        read(pages, stored, now);
        let due = Vec::from_iter(std::iter::from_fn(|| pages.take_due(now)));
        for (page, key, _) in &due {
            pages.page(*page).wakes_running -= 1;
            pages.waking.remove(key);
            stored.retain(|alarm| alarm.key != *key);
        }
        due.into_iter().map(|(_, key, _)| key.0).collect()
    }

    #[test]
    fn a_crowd_gets_its_own_page_until_it_has_caught_up() {
        let (mut pages, soon) = (Timers::new(8).pages.into_inner(), NOW + Duration::from_secs(1));
        let mut stored =
            Vec::from_iter(overdue(100).chain([alarm(QUIET, 101, NOW), alarm(CROWD, 102, soon)]));
        let mut woken = turn(&mut pages, &mut stored, NOW);
        assert!(pages.pages.contains_key(&PageId::Of(CROWD)));
        for _ in 0..2 {
            woken.extend(turn(&mut pages, &mut stored, NOW));
        }
        assert!(woken.contains(&101) && woken.len() < 30, "{woken:?}");

        for _ in 0..20 {
            woken.extend(turn(&mut pages, &mut stored, NOW));
        }
        woken.sort_unstable();
        assert_eq!(woken, Vec::from_iter(1..=101));
        assert_eq!(pages.pages.len(), 1);
        // The merge has kept the crowd's last deadline, which no read is due to find.
        assert_eq!(turn(&mut pages, &mut Vec::new(), soon), [102]);
    }

    #[test]
    fn a_crowd_whose_wakes_are_slow_leaves_the_shared_page() {
        let mut pages = Timers::new(1000).pages.into_inner();
        read(&mut pages, &Vec::from_iter(overdue(600).chain([alarm(QUIET, 601, NOW)])), NOW);
        let running = Vec::from_iter(std::iter::from_fn(|| pages.take_due(NOW)));
        // No wake has ended, and the quiet namespace's has begun, ahead of the rest of the crowd.
        assert!(running.iter().any(|(_, key, _)| *key == Key(601)) && running.len() <= 2 * WAKES_AT_ONCE);
        // A page stays while it has wakes running.
        pages.merge(NOW);
        assert!(running.iter().all(|(page, ..)| pages.pages.contains_key(page)));
    }
}
