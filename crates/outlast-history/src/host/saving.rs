//! Turns what a step did into edits for the store, and into news for the timers and task queues.

use std::sync::Arc;
use std::time::Duration;

use outlast_core::{
    Address, Change, Context, Family, Found, Key, Machine, State, Task, Ticket, Time, Tombstone,
};
use outlast_store::{Edit, Fate, PATCH_FROM_BYTES, Record, Unsent};

use super::commit::Action;
use super::{Item, Shared};

/// A deadline that moves away by less is not written: waking early is harmless.
const WAKE_SLACK: Duration = Duration::from_secs(60);
const WAKE_AGAIN: Duration = Duration::from_secs(1);

/// What the store holds, or soon will, of one machine or tombstone.
#[derive(Clone, Copy, Default)]
pub struct Row {
    pub key: Key,
    version: i64,
    wake_at: Option<Time>,
    pub whole_bytes: usize,
    pub patch_bytes: usize,
    /// It has an entry in the feed, and has not been read for a standby since.
    pub is_in_feed: bool,
}

impl Row {
    pub fn of(record: &Record) -> Self {
        let &Record { key, version, wake_at, patch_bytes, .. } = record;
        let whole_bytes = record.state.len() - patch_bytes;
        Self { key, version, wake_at, whole_bytes, patch_bytes, is_in_feed: false }
    }

    fn new(key: Key) -> Self {
        Self { key, ..Self::default() }
    }

    fn is_new(&self) -> bool {
        self.version == 0
    }

    fn is_small(&self) -> bool {
        self.whole_bytes < PATCH_FROM_BYTES
    }
}

/// Where the members of a family are stored.
pub struct Rows<'a> {
    pub current: &'a mut Row,
    /// It is new, unless the step's alias found a past machine or tombstone.
    pub past: &'a mut Row,
    pub next_key: Option<Key>,
}

/// What is to become of one row.
struct RowUpdate<'a> {
    id: &'a str,
    change: Option<Change>,
    fate: Fate,
    wake_at: Option<Time>,
    was_woken: bool,
}

pub struct Saving<'a> {
    pub shared: &'a Arc<Shared>,
    pub address: &'a Address,
    pub now: Time,
    /// The namespace has a standby.
    pub is_fed: bool,
    pub edits: Vec<Edit>,
    pub actions: Vec<Action>,
}

impl Saving<'_> {
    /// Ends a step that succeeded. Returns whether it writes a row that is not current afterwards.
    pub fn save_family<M: Machine>(
        &mut self,
        family: &mut Family<M>,
        Rows { current, past, next_key }: Rows,
        is_wake: bool,
        cx: &Context,
    ) -> bool {
        let woken = is_wake.then_some(family.found);
        if let Some(tombstone) = family.found_tombstone.take().filter(|_| is_wake) {
            let is_current = past.is_new();
            let has_expired =
                self.wake_tombstone(&tombstone, if is_current { &mut *current } else { &mut *past });
            family.tombstone.take_if(|_| is_current && has_expired);
        }
        let mut tombstones = Vec::new();
        if let Some(machine) = &mut family.past {
            let is_new = past.is_new();
            if is_new {
                past.key = self.shared.keys.take();
            }
            self.save(machine, past, woken == Some(Found::Past), is_new);
            tombstones.extend(tombstone_of(machine, cx));
        }
        if let Some(machine) = &mut family.current {
            self.save(machine, current, woken == Some(Found::Current), next_key.is_some());
            tombstones.extend(tombstone_of(machine, cx));
        }
        if let (Some(mut machine), Some(key)) = (family.next.take(), next_key) {
            self.retire_tombstone(family, current);
            *current = Row::new(key);
            self.save(&mut machine, current, false, false);
            family.current = Some(machine);
        }
        family.current.take_if(|machine| machine.is_deleted());
        for tombstone in tombstones {
            self.add_tombstone(tombstone, family, current);
        }
        let current_key = family.is_name_used().then_some(current.key);
        self.edits.iter().any(|edit| Some(edit.key) != current_key)
    }

    fn save(&mut self, machine: &mut impl Machine, row: &mut Row, was_woken: bool, retires: bool) {
        // Patches may grow as large as the whole, which keeps the cost of a step constant on average.
        let change = machine.save(!row.is_small() && row.patch_bytes < row.whole_bytes);
        if let Some(skipper) = self.shared.world.skipper() {
            skipper.note(row.key, machine);
        }
        let fate = match machine.is_deleted() {
            true => Fate::Goes(machine.aliases()),
            false if retires => Fate::Retires(machine.aliases()),
            false => Fate::Stays,
        };
        let wake_at = match (machine.next_deadline(), row.wake_at) {
            _ if machine.is_deleted() => None,
            (Some(due), _) if was_woken && due <= self.now => Some(self.now + WAKE_AGAIN),
            (due, _) if was_woken => due,
            (_, stored) if change.is_none() => stored,
            (Some(due), Some(stored)) if (stored..stored + WAKE_SLACK).contains(&due) => Some(stored),
            // The start of the task will soon bring a deadline back.
            (None, stored) if change.as_ref().is_some_and(|change| !change.enqueued.is_empty()) => stored,
            (due, _) => due,
        };
        self.update(row, RowUpdate { id: machine.id(), change, fate, wake_at, was_woken });
    }

    /// With no machine in its way, it becomes current, so that the family's aliases are still looked up.
    fn add_tombstone<M>(&mut self, tombstone: Tombstone, family: &mut Family<M>, current: &mut Row) {
        let mut row = Row::new(self.shared.keys.take());
        if family.current.is_some() {
            return self.save_tombstone(&tombstone, &mut row, Fate::Retires(tombstone.aliases()), false);
        }
        self.retire_tombstone(family, current);
        self.save_tombstone(&tombstone, &mut row, Fate::Stays, false);
        (family.tombstone, *current) = (Some(Arc::new(tombstone)), row);
    }

    fn retire_tombstone<M>(&mut self, family: &mut Family<M>, current: &mut Row) {
        if let Some(tombstone) = family.tombstone.take() {
            self.save_tombstone(&tombstone, current, Fate::Retires(tombstone.aliases()), false);
        }
    }

    /// Returns whether it has expired, and goes.
    fn wake_tombstone(&mut self, tombstone: &Tombstone, row: &mut Row) -> bool {
        let has_expired = tombstone.expires_at <= self.now;
        let fate = if has_expired { Fate::Goes(tombstone.aliases()) } else { Fate::Stays };
        self.save_tombstone(tombstone, row, fate, true);
        has_expired
    }

    fn save_tombstone(&mut self, tombstone: &Tombstone, row: &mut Row, fate: Fate, was_woken: bool) {
        let change = row.is_new().then(|| State::Whole(tombstone.to_state()).into());
        let wake_at = (!matches!(fate, Fate::Goes(_))).then_some(tombstone.expires_at);
        self.update(row, RowUpdate { id: &tombstone.id, change, fate, wake_at, was_woken });
    }

    fn update(&mut self, row: &mut Row, RowUpdate { id, change, fate, wake_at, was_woken }: RowUpdate) {
        let was_small = row.is_small();
        if let Some(due) = row.wake_at.filter(|_| was_woken) {
            self.shared.metrics.timer_lag.observe((self.now - due).as_secs_f64());
        }
        let (key, has_moved) = (row.key, wake_at != row.wake_at);
        if has_moved || was_woken {
            let (shared, address) = (self.shared.clone(), self.address.clone());
            self.actions.push(Box::new(move || shared.timers.set(key, address, wake_at)));
        }
        if change.is_none() && fate == Fate::Stays && !has_moved {
            return;
        }
        if let Some(change) = &change {
            match &change.state {
                State::Whole(bytes) => (row.whole_bytes, row.patch_bytes) = (bytes.len(), 0),
                State::Patch(bytes) => row.patch_bytes += bytes.len(),
            }
            self.tell_queues(key, change);
        }
        let is_news = self.is_fed && !row.is_in_feed && (change.is_some() || fate != Fate::Stays);
        row.is_in_feed |= is_news;
        let unsent = is_news.then(|| {
            let (kind, name, id) = (self.address.kind.0.into(), self.address.name.clone(), id.to_owned());
            Box::new(Unsent { at: self.now, key: key.0, version: row.version, kind, name, id })
        });
        self.edits.push(Edit {
            unsent,
            key,
            version: row.version,
            was_small,
            change,
            wake_at: has_moved.then_some(wake_at),
            fate,
        });
        (row.version, row.wake_at) = (row.version + 1, wake_at);
    }

    fn tell_queues(&mut self, owner: Key, Change { dequeued, enqueued, vacated, .. }: &Change) {
        if dequeued.is_empty() && enqueued.is_empty() && vacated.is_empty() {
            return;
        }
        let ticket =
            |task: &Task| Ticket { task: task.clone(), owner, owner_name: self.address.name.clone() };
        let [gone, new] = [dequeued, enqueued].map(|tasks| tasks.iter().map(ticket));
        let tasks = gone.map(Item::Dequeued).chain(new.map(Item::Enqueued));
        let items = Vec::from_iter(tasks.chain(vacated.iter().cloned().map(Item::Vacated)));
        let shared = self.shared.clone();
        self.actions.push(Box::new(move || items.into_iter().for_each(|item| shared.tell_queue(item))));
    }
}

fn tombstone_of(machine: &impl Machine, cx: &Context) -> Option<Tombstone> {
    if machine.is_deleted() { machine.tombstone(cx) } else { None }
}
