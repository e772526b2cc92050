//! Wakes entities at their `wake_at`. There is no timer queue: the near future is paged in from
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
use outlast_core::{EntityId, Error, NamespaceKey, RowId, Time};
use outlast_store::{DueTimer, Watched};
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
    /// Every stored deadline of its namespaces before this is in `due_timers`, or is being acted on.
    horizon: Time,
    /// Deadlines were left in the store for want of room, so the next read must wait until the horizon has come.
    is_full: bool,
    read_at: Time,
    due_timers: BTreeMap<(Time, RowId), EntityId>,
    times: BTreeMap<RowId, Time>,
    wakes_running: usize,
}

impl Page {
    fn remove(&mut self, row_id: RowId) {
        if let Some(at) = self.times.remove(&row_id) {
            self.due_timers.remove(&(at, row_id));
        }
    }

    fn insert(&mut self, DueTimer { at, row_id, entity_id }: DueTimer, due_timers_max: usize) {
        self.remove(row_id);
        if at <= self.horizon {
            self.times.insert(row_id, at);
            self.due_timers.insert((at, row_id), entity_id);
        }
        if self.due_timers.len() > due_timers_max
            && let Some(((at, row_id), _)) = self.due_timers.pop_last()
        {
            self.times.remove(&row_id);
            (self.horizon, self.is_full) = (self.horizon.min(at), true);
        }
    }

    fn next(&self) -> Time {
        self.due_timers.first_key_value().map_or(Time::MAX, |((at, _), _)| *at)
    }

    /// How long until it should be read. What is due goes first, since a read would only find that again.
    fn until_read(&self, now: Time) -> Duration {
        let early_by = if self.is_full { Duration::ZERO } else { READ_EARLY_BY };
        if self.next() <= now { Duration::MAX } else { (self.horizon - now).saturating_sub(early_by) }
    }
}

struct Pages {
    pages: BTreeMap<PageId, Page>,
    due_timers_per_read: usize,
    /// Includes those that wait to try again.
    waking: BTreeSet<RowId>,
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

    fn insert(&mut self, timer: DueTimer) {
        let due_timers_max = READS_HELD * self.due_timers_per_read;
        self.page_of(timer.entity_id.namespace).insert(timer, due_timers_max);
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
        for (_, entity_id) in shared.due_timers.iter().take_while(|((at, _), _)| *at <= until) {
            *counts.entry(entity_id.namespace).or_default() += 1;
        }
        let (namespace, _) = counts.into_iter().max_by_key(|(_, count)| *count)?;
        let mut own = Page { horizon: shared.horizon, is_full: shared.is_full, ..Page::default() };
        for ((at, row_id), entity_id) in shared.due_timers.extract_if(.., |_, it| it.namespace == namespace) {
            shared.times.remove(&row_id);
            own.insert(DueTimer { at, row_id, entity_id }, usize::MAX);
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
            for ((at, row_id), entity_id) in page.due_timers {
                self.insert(DueTimer { at, row_id, entity_id });
            }
        }
    }

    fn take_due(&mut self, now: Time) -> Option<(PageId, RowId, EntityId)> {
        let shared = self.page(PageId::Shared);
        if shared.next() <= now && shared.wakes_running >= WAKES_AT_ONCE {
            self.split(now);
        }
        let (&id, _) = self
            .pages
            .iter()
            .find(|(id, page)| page.next() <= now && page.wakes_running < self.wakes_max(**id))?;
        let page = self.page(id);
        let ((_, row_id), entity_id) = page.due_timers.pop_first()?;
        page.times.remove(&row_id);
        page.wakes_running += 1;
        self.waking.insert(row_id);
        Some((id, row_id, entity_id))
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
            limit: self.due_timers_per_read + self.waking.len(),
        })
    }

    /// Returns whether there was anything new.
    fn end_read(&mut self, read: &Read, due_timers: Vec<DueTimer>) -> bool {
        // A namespace that has left the shared page during its read is still part of that.
        let covers = |id: PageId| match id {
            PageId::Of(namespace) if read.page == PageId::Shared => !read.excluded.contains(&namespace),
            _ => id == read.page,
        };
        let full_at = due_timers.get(read.limit - 1).map(|last| last.at);
        if let Some(at) = full_at {
            for (_, page) in self.pages.iter_mut().filter(|(id, _)| covers(**id)) {
                (page.horizon, page.is_full) = (page.horizon.min(at), true);
            }
        }
        let mut has_news = false;
        for timer in due_timers.into_iter().filter(|timer| covers(PageId::Of(timer.entity_id.namespace))) {
            // What is there already may be newer than the read. The earlier of the two is always safe.
            let is_later = self
                .page_of(timer.entity_id.namespace)
                .times
                .get(&timer.row_id)
                .is_some_and(|at| *at <= timer.at);
            let is_under_way = self.waking.contains(&timer.row_id) && timer.at <= read.at;
            if !is_later && !is_under_way {
                self.insert(timer);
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
    pub fn new(due_timers_per_read: usize) -> Self {
        let pages = [(PageId::Shared, Page::default())].into();
        Self {
            pages: Pages { pages, due_timers_per_read, waking: BTreeSet::new() }.into(),
            has_changed: Notify::new(),
        }
    }

    /// The entity's `wake_at` has been committed.
    pub fn set(&self, row_id: RowId, entity_id: EntityId, at: Option<Time>) {
        let mut pages = self.pages.lock();
        let page = pages.page_of(entity_id.namespace);
        let Some(at) = at else { return page.remove(row_id) };
        if at < page.next() && at <= page.horizon {
            self.has_changed.notify_one();
        }
        pages.insert(DueTimer { at, row_id, entity_id });
    }

    pub fn invalidate(&self) {
        self.pages.lock().pages.values_mut().for_each(|page| page.horizon = Time::default());
        self.has_changed.notify_one();
    }
}

pub async fn run(shared: Arc<Shared>) {
    let timers = &shared.timers;
    let mut reading = pin!(Fuse::terminated());
    loop {
        let now = shared.world.now();
        while let Some((page, row_id, entity_id)) = { timers.pages.lock().take_due(now) } {
            shared.spawn(wake(shared.clone(), page, row_id, entity_id));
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
    let mut watched = Watched {
        shards: shared.cluster.held(),
        inactive_namespaces: shared.inactive_namespaces(&shared.registry()),
    };
    watched.inactive_namespaces.extend(&read.excluded);
    match shared.store.due_timers(watched, read.at + LOOK_AHEAD, read.limit).await {
        Ok(due_timers) => {
            let is_full = due_timers.len() == read.limit;
            let has_news = shared.timers.pages.lock().end_read(&read, due_timers);
            if is_full && !has_news {
                tokio::time::sleep(READ_PAUSE).await;
            }
        }
        Err(error) => {
            tracing::error!(%error, "cannot read the next deadlines");
            shared.timers.invalidate();
            tokio::time::sleep(RETRY).await;
        }
    }
}

async fn wake(shared: Arc<Shared>, page: PageId, row_id: RowId, entity_id: EntityId) {
    let timers = &shared.timers;
    let ring = async { shared.kinds.get(entity_id.kind)?.ring(entity_id.clone(), row_id).await };
    let result = match AssertUnwindSafe(ring).catch_unwind().await {
        Ok(Err(Error::NotOwner(shard))) if !shared.cluster.holds(shard) => Ok(()),
        Ok(Err(Error::NamespaceNotActive(_))) => Ok(()),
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
        if !matches!(error, Error::NotOwner(_)) {
            tracing::error!(id = ?entity_id.name, %error, "cannot act on a deadline");
        }
        tokio::time::sleep(super::pause_after(error)).await;
    }
    timers.pages.lock().waking.remove(&row_id);
    if result.is_err() {
        timers.set(row_id, entity_id, Some(Time::default()));
    }
}

#[cfg(test)]
mod tests {
    use outlast_core::Kind;

    use super::*;

    const CROWD: NamespaceKey = NamespaceKey(1);
    const QUIET: NamespaceKey = NamespaceKey(2);
    const NOW: Time = Time { micros: 1_000_000_000 };

    fn timer(namespace: NamespaceKey, row_id: i64, at: Time) -> DueTimer {
        DueTimer {
            at,
            row_id: RowId(row_id),
            entity_id: EntityId { namespace, kind: Kind::RUN, name: String::new() },
        }
    }

    fn overdue(count: i64) -> impl Iterator<Item = DueTimer> {
        (1..=count).map(|row_id| timer(CROWD, row_id, Time { micros: row_id }))
    }

    /// Does the next read, from `stored`, which is in order of time.
    fn read(pages: &mut Pages, stored: &[DueTimer], now: Time) {
        if let Some(read) = pages.begin_read(now) {
            let is_wanted =
                |it: &&DueTimer| it.at < now + LOOK_AHEAD && !read.excluded.contains(&it.entity_id.namespace);
            pages.end_read(&read, stored.iter().filter(is_wanted).take(read.limit).cloned().collect());
        }
    }

    /// Reads, and then wakes all that is due. Gives their keys.
    fn tx(pages: &mut Pages, stored: &mut Vec<DueTimer>, now: Time) -> Vec<i64> {
        read(pages, stored, now);
        let due = Vec::from_iter(std::iter::from_fn(|| pages.take_due(now)));
        for (page, row_id, _) in &due {
            pages.page(*page).wakes_running -= 1;
            pages.waking.remove(row_id);
            stored.retain(|timer| timer.row_id != *row_id);
        }
        due.into_iter().map(|(_, row_id, _)| row_id.0).collect()
    }

    #[test]
    fn a_crowd_gets_its_own_page_until_it_has_caught_up() {
        let (mut pages, soon) = (Timers::new(8).pages.into_inner(), NOW + Duration::from_secs(1));
        let mut stored =
            Vec::from_iter(overdue(100).chain([timer(QUIET, 101, NOW), timer(CROWD, 102, soon)]));
        let mut woken = tx(&mut pages, &mut stored, NOW);
        assert!(pages.pages.contains_key(&PageId::Of(CROWD)));
        for _ in 0..2 {
            woken.extend(tx(&mut pages, &mut stored, NOW));
        }
        assert!(woken.contains(&101) && woken.len() < 30, "{woken:?}");

        for _ in 0..20 {
            woken.extend(tx(&mut pages, &mut stored, NOW));
        }
        woken.sort_unstable();
        assert_eq!(woken, Vec::from_iter(1..=101));
        assert_eq!(pages.pages.len(), 1);
        // The merge has kept the crowd's last deadline, which no read is due to find.
        assert_eq!(tx(&mut pages, &mut Vec::new(), soon), [102]);
    }

    #[test]
    fn a_crowd_whose_wakes_are_slow_leaves_the_shared_page() {
        let mut pages = Timers::new(1000).pages.into_inner();
        read(&mut pages, &Vec::from_iter(overdue(600).chain([timer(QUIET, 601, NOW)])), NOW);
        let running = Vec::from_iter(std::iter::from_fn(|| pages.take_due(NOW)));
        // No wake has ended, and the quiet namespace's has begun, ahead of the rest of the crowd.
        assert!(
            running.iter().any(|(_, row_id, _)| *row_id == RowId(601)) && running.len() <= 2 * WAKES_AT_ONCE
        );
        // A page stays while it has wakes running.
        pages.merge(NOW);
        assert!(running.iter().all(|(page, ..)| pages.pages.contains_key(page)));
    }
}
