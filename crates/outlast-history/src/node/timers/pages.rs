//! The deadlines of the near future, in memory. Does no I/O.
//!
//! Namespaces share one page, in order of time. One that crowds it gets a page of its own, with its own reads
//! and wakes, until it has caught up. So the others' timers do not wait behind its expired runs or its schedules.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use outlast_core::{EntityId, NamespaceKey, RowId, Time};
use outlast_store::DueTimer;

const LOOK_AHEAD: Duration = Duration::from_secs(5);
/// A read may have to pass over many deadlines of other pages, so it begins before its page runs out.
const READ_EARLY_BY: Duration = Duration::from_secs(2);
/// A page holds the deadlines of this many reads.
const READS_HELD: usize = 4;
/// Any more namespaces stay in the shared page.
const OWN_PAGES_MAX: usize = 16;
/// For the shared page, and for the other pages together. Leaves room in each commit for the callers' own work.
const WAKES_AT_ONCE: usize = 256;
/// The wall clock may jump, so no sleep is trusted for longer.
const SLEEP_MAX: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum PageId {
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

    fn insert(&mut self, DueTimer { at, row_id, entity_id }: DueTimer, timers_max: usize) {
        self.remove(row_id);
        if at <= self.horizon {
            self.times.insert(row_id, at);
            self.due_timers.insert((at, row_id), entity_id);
        }
        if self.due_timers.len() > timers_max
            && let Some(((at, row_id), _)) = self.due_timers.pop_last()
        {
            self.times.remove(&row_id);
            self.cut_short(at);
        }
    }

    /// Deadlines from `at` on were left in the store.
    fn cut_short(&mut self, at: Time) {
        self.horizon = self.horizon.min(at);
        self.is_full = true;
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

pub struct Pages {
    pages: BTreeMap<PageId, Page>,
    timers_per_read: usize,
    /// The entities that are being woken, or that wait for their wake to be tried again.
    waking: BTreeSet<RowId>,
}

/// A read of the store, for one page.
pub struct Read {
    page: PageId,
    at: Time,
    /// The namespaces that have other pages.
    pub excluded: Vec<NamespaceKey>,
    pub limit: usize,
}

impl Read {
    pub fn until(&self) -> Time {
        self.at + LOOK_AHEAD
    }
}

/// An entity to wake. It takes one of its page's places for running wakes.
pub struct Wake {
    pub page: PageId,
    pub row_id: RowId,
    pub entity_id: EntityId,
}

impl Pages {
    pub fn new(timers_per_read: usize) -> Self {
        Self { pages: [(PageId::Shared, Page::default())].into(), timers_per_read, waking: BTreeSet::new() }
    }

    fn page(&mut self, id: PageId) -> &mut Page {
        self.pages.get_mut(&id).expect("a page stays while it is read, or has wakes running")
    }

    fn page_of(&mut self, namespace: NamespaceKey) -> &mut Page {
        let own = PageId::Of(namespace);
        self.page(if self.pages.contains_key(&own) { own } else { PageId::Shared })
    }

    /// Whether a deadline at `at` would come before all others of its page.
    pub fn would_be_first(&mut self, namespace: NamespaceKey, at: Time) -> bool {
        let page = self.page_of(namespace);
        at < page.next() && at <= page.horizon
    }

    pub fn remove(&mut self, namespace: NamespaceKey, row_id: RowId) {
        self.page_of(namespace).remove(row_id);
    }

    pub fn invalidate(&mut self) {
        for page in self.pages.values_mut() {
            page.horizon = Time::default();
        }
    }

    pub fn insert(&mut self, timer: DueTimer) {
        let timers_max = READS_HELD * self.timers_per_read;
        self.page_of(timer.entity_id.namespace).insert(timer, timers_max);
    }

    fn wakes_max(&self, id: PageId) -> usize {
        if id == PageId::Shared { WAKES_AT_ONCE } else { WAKES_AT_ONCE / (self.pages.len() - 1) }
    }

    /// Gives a page of its own to the namespace that has most of the shared deadlines up to `until`.
    fn split(&mut self, until: Time) -> Option<&mut Page> {
        if self.pages.len() > OWN_PAGES_MAX {
            return None;
        }
        let shared = self.page(PageId::Shared);
        let mut counts = BTreeMap::<_, usize>::new();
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

    /// Takes a deadline that has come. [`Self::free_place`] and [`Self::end_wake`] must follow.
    pub fn begin_wake(&mut self, now: Time) -> Option<Wake> {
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
        Some(Wake { page: id, row_id, entity_id })
    }

    /// Lets another wake of the page begin.
    pub fn free_place(&mut self, page: PageId) {
        self.page(page).wakes_running -= 1;
    }

    /// Lets reads find the entity's past deadline again.
    pub fn end_wake(&mut self, row_id: RowId) {
        self.waking.remove(&row_id);
    }

    /// The pages that need a read take turns.
    pub fn begin_read(&mut self, now: Time) -> Option<Read> {
        self.merge(now);
        let wanting = self.pages.iter_mut().filter(|(_, page)| page.until_read(now).is_zero());
        let (&id, page) = wanting.min_by_key(|(_, page)| page.read_at)?;
        // From here on, a commit that the read misses reaches the page directly.
        page.horizon = now + LOOK_AHEAD;
        page.is_full = false;
        page.read_at = now;
        let excluded = self.pages.keys().filter_map(|other| match other {
            PageId::Of(namespace) if *other != id => Some(*namespace),
            _ => None,
        });
        Some(Read {
            page: id,
            at: now,
            excluded: excluded.collect(),
            limit: self.timers_per_read + self.waking.len(),
        })
    }

    /// Returns whether there was anything new.
    pub fn end_read(&mut self, read: &Read, due_timers: Vec<DueTimer>) -> bool {
        // A namespace that has left the shared page during a read of that page is still part of the read.
        let covers = |id: PageId| match id {
            PageId::Of(namespace) if read.page == PageId::Shared => !read.excluded.contains(&namespace),
            _ => id == read.page,
        };
        let full_at = due_timers.get(read.limit - 1).map(|last| last.at);
        if let Some(at) = full_at {
            for (_, page) in self.pages.iter_mut().filter(|(id, _)| covers(**id)) {
                page.cut_short(at);
            }
        }
        let mut found_new = false;
        for timer in due_timers.into_iter().filter(|timer| covers(PageId::Of(timer.entity_id.namespace))) {
            // What is there already may be newer than the read. The earlier of the two is always safe.
            let known_at = self.page_of(timer.entity_id.namespace).times.get(&timer.row_id).copied();
            let is_later = known_at.is_some_and(|known_at| known_at <= timer.at);
            let is_under_way = self.waking.contains(&timer.row_id) && timer.at <= read.at;
            if !is_later && !is_under_way {
                self.insert(timer);
                found_new = true;
            }
        }
        if read.page == PageId::Shared && full_at.is_some_and(|at| self.split(at).is_some()) {
            // The next read leaves that namespace out, and so gets further.
            self.page(PageId::Shared).is_full = false;
        }
        found_new
    }

    /// Until the next wake or read, if nothing changes.
    pub fn idle_for(&self, now: Time, is_reading: bool) -> Duration {
        let waits = self.pages.iter().flat_map(|(id, page)| {
            let is_held_up = page.next() <= now && page.wakes_running >= self.wakes_max(*id);
            [(!is_held_up).then(|| page.next() - now), (!is_reading).then(|| page.until_read(now))]
        });
        waits.flatten().fold(SLEEP_MAX, Duration::min)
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

    /// Reads, and then wakes all that is due. Gives their row ids.
    fn read_and_wake(pages: &mut Pages, stored: &mut Vec<DueTimer>, now: Time) -> Vec<i64> {
        read(pages, stored, now);
        let due = Vec::from_iter(std::iter::from_fn(|| pages.begin_wake(now)));
        for Wake { page, row_id, .. } in &due {
            pages.free_place(*page);
            pages.end_wake(*row_id);
            stored.retain(|timer| timer.row_id != *row_id);
        }
        due.into_iter().map(|wake| wake.row_id.0).collect()
    }

    #[test]
    fn a_crowd_gets_its_own_page_until_it_has_caught_up() {
        let mut pages = Pages::new(8);
        let soon = NOW + Duration::from_secs(1);
        let mut stored =
            Vec::from_iter(overdue(100).chain([timer(QUIET, 101, NOW), timer(CROWD, 102, soon)]));
        let mut woken = read_and_wake(&mut pages, &mut stored, NOW);
        assert!(pages.pages.contains_key(&PageId::Of(CROWD)));
        for _ in 0..2 {
            woken.extend(read_and_wake(&mut pages, &mut stored, NOW));
        }
        assert!(woken.contains(&101) && woken.len() < 30, "{woken:?}");

        for _ in 0..20 {
            woken.extend(read_and_wake(&mut pages, &mut stored, NOW));
        }
        woken.sort_unstable();
        assert_eq!(woken, Vec::from_iter(1..=101));
        assert_eq!(pages.pages.len(), 1);
        // The merge has kept the crowd's last deadline, which no read is due to find.
        assert_eq!(read_and_wake(&mut pages, &mut Vec::new(), soon), [102]);
    }

    #[test]
    fn a_crowd_whose_wakes_are_slow_leaves_the_shared_page() {
        let mut pages = Pages::new(1000);
        read(&mut pages, &Vec::from_iter(overdue(600).chain([timer(QUIET, 601, NOW)])), NOW);
        let running = Vec::from_iter(std::iter::from_fn(|| pages.begin_wake(NOW)));
        // No wake has ended, and the quiet namespace's has begun, ahead of the rest of the crowd.
        assert!(running.iter().any(|wake| wake.row_id == RowId(601)) && running.len() <= 2 * WAKES_AT_ONCE);
        // A page stays while it has wakes running.
        pages.merge(NOW);
        assert!(running.iter().all(|wake| pages.pages.contains_key(&wake.page)));
    }
}
