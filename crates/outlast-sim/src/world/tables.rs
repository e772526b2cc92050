//! The store's contents, in plain maps. It takes no time, and has no faults.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use outlast_core::namespace::{Namespace, Registration};
use outlast_core::queue::{Line, scopes};
use outlast_core::search::Listing;
use outlast_core::{
    Address, Alias, Change, Events, Key, Kind, Machine as _, NamespaceKey, QueueId, State, Task, Ticket, Time,
};
use outlast_store::*;

use crate::checks::commits;
use crate::journal::{self, ensure};
use crate::sites::checks as sites;

#[derive(Clone)]
pub struct Machine {
    pub address: Address,
    pub record: Record,
    pub history: Vec<Events>,
    listing: Option<Listing>,
}

#[derive(Clone, Default)]
pub struct Tables {
    pub machines: BTreeMap<Key, Machine>,
    aliases: BTreeMap<Address, Vec<(Alias, Key)>>,
    pub backlog: BTreeMap<Place, Ticket>,
    pub seats: BTreeMap<(QueueId, String), u64>,
    pub unsent: BTreeMap<(NamespaceKey, Time, i64, i64), Unsent>,
    /// It is one of two, which have checks of their own.
    pub site: Option<usize>,
    /// It may lose its last commits, which the ledger cannot follow.
    pub may_go_back: bool,
}

type Place = (QueueId, i32, Line, Time, Key, i64);

fn place(task: &Task, owner: Key) -> Place {
    (task.queue.clone(), task.rank(), task.line(), task.ready_at, owner, task.id)
}

thread_local! {
    pub static TABLES: RefCell<Tables> = RefCell::default();
}

impl Tables {
    /// A real store refuses a write that does not fit. Here that is a violation: no owner sends one.
    pub fn write(&mut self, write: &Write) {
        write.edits.iter().for_each(|edit| self.edit(&write.address, edit));
        match self.site {
            Some(site) => sites::check_write(site, self, write),
            None if self.may_go_back => {}
            None => commits::check_family(&write.address),
        }
    }

    /// Whether a real store would take it.
    pub fn fits(&self, Write { address, edits, .. }: &Write) -> bool {
        let is_name_free = self.load(address, &Alias::Current).is_none_or(|current| {
            edits.iter().any(|edit| edit.key == current.key && edit.fate != Fate::Stays)
        });
        edits.iter().all(|edit| {
            let version = self.machines.get(&edit.key).map_or(0, |it| it.record.version);
            version == edit.version && (is_name_free || !edit.claims_name())
        })
    }

    fn edit(&mut self, address: &Address, edit: &Edit) {
        let (key, name) = (edit.key, &address.name);
        let aliases = self.aliases.entry(address.clone()).or_default();
        let entry = |it: &Unsent| ((address.namespace, it.at, it.key, it.version), it.clone());
        self.unsent.extend(edit.unsent.as_deref().map(entry));
        if edit.claims_name() {
            ensure!(aliases.iter().all(|it| it.0 != Alias::Current), "{name} has two current machines");
            aliases.push((Alias::Current, key));
        }
        let machine = self.machines.entry(key).or_insert_with(|| {
            let record = Record { key, version: 0, wake_at: None, state: Vec::new(), patch_bytes: 0 };
            Machine { address: address.clone(), record, history: Vec::new(), listing: None }
        });
        let (record, version) = (&mut machine.record, edit.version);
        ensure!(record.version == version, "{name} is written from version {version}, which is not stored");
        (record.version, record.wake_at) = (version + 1, edit.wake_at.unwrap_or(record.wake_at));
        if let Some(change) = &edit.change {
            journal::pass("Features", "state in patches", matches!(change.state, State::Patch(_)));
            match &change.state {
                State::Whole(state) => (record.state, record.patch_bytes) = (state.clone(), 0),
                State::Patch(patch) => {
                    record.state.extend(patch);
                    record.patch_bytes += patch.len();
                }
            }
            machine.history.extend(change.events.iter().cloned());
            machine.listing = change.listing.clone().or(machine.listing.take());
        }
        if self.site.is_none() && !self.may_go_back {
            commits::check_edit(address, edit, &record.state);
        }
        match &edit.fate {
            Fate::Stays => {}
            Fate::Retires(own) => {
                aliases.retain(|(alias, to)| (alias, *to) != (&Alias::Current, key) && !own.contains(alias));
                aliases.extend(own.iter().map(|alias| (alias.clone(), key)));
            }
            Fate::Goes(own) => {
                aliases.retain(|(alias, to)| *to != key || *alias != Alias::Current && !own.contains(alias));
                ensure!(aliases.iter().all(|(_, to)| *to != key), "{name} leaves an alias behind");
                self.machines.remove(&key);
            }
        }
        edit.change.iter().for_each(|change| self.edit_queues(key, name, change));
    }

    fn edit_queues(&mut self, owner: Key, name: &str, change: &Change) {
        for task in &change.dequeued {
            let row = self.backlog.remove(&place(task, owner));
            ensure!(row.is_some(), "{name} dequeues a task that is not in the backlog");
        }
        for task in &change.enqueued {
            let ticket = Ticket { task: task.clone(), owner, owner_name: name.to_owned() };
            ensure!(self.backlog.insert(place(task, owner), ticket).is_none(), "{name} queues a task twice");
        }
        for (seats, step) in [(&change.seated, 1), (&change.vacated, -1)] {
            for (queue, scope) in seats.iter().flat_map(|it| scopes(&it.key).map(|scope| (&it.queue, scope)))
            {
                let taken = self.seats.entry((queue.clone(), scope.to_owned())).or_default();
                *taken = taken.checked_add_signed(step).expect("a seat is taken before it is vacated");
            }
        }
        self.seats.retain(|_, taken| *taken > 0);
    }

    pub fn load(&self, address: &Address, alias: &Alias) -> Option<Record> {
        let key = match alias {
            Alias::Key(key) => key,
            _ => &self.aliases.get(address)?.iter().find(|(each, _)| each == alias)?.1,
        };
        self.machines.get(key).filter(|machine| machine.address == *address).map(|it| it.record.clone())
    }

    pub fn events(&self, key: Key, ids: Range<i64>, bytes_max: usize) -> Vec<Events> {
        let history = self.machines.get(&key).into_iter().flat_map(|machine| &machine.history);
        let wanted = history.filter(|batch| batch.ids.end > ids.start && batch.ids.start < ids.end);
        let mut bytes = 0;
        wanted.take_while(|it| (bytes <= bytes_max, bytes += it.bytes.len()).0).cloned().collect()
    }

    pub fn alarms(&self, watched: &Watched, before: Time, limit: usize) -> Vec<Alarm> {
        let alarm = |Machine { address, record, .. }: &Machine| {
            let at = record.wake_at.filter(|at| *at < before && watched.contains(address))?;
            Some(Alarm { at, key: record.key, address: address.clone() })
        };
        let mut alarms: Vec<_> = self.machines.values().filter_map(alarm).collect();
        alarms.sort_by_key(|alarm| alarm.at);
        alarms.truncate(limit);
        journal::pass("Features", "page of timers is full", alarms.len() == limit);
        alarms
    }

    pub fn residents(&self) -> impl Iterator<Item = Resident> {
        self.machines.values().map(|Machine { address, record, .. }| Resident {
            address: address.clone(),
            key: record.key,
            version: record.version,
        })
    }

    pub fn namespaces(&self) -> impl Iterator<Item = Namespace> {
        let own = self.machines.values().filter(|machine| machine.address.kind == Kind::NAMESPACE);
        own.map(|it| Registration::restore(&it.record.state).expect("states are valid").namespace().clone())
    }

    pub fn queues(&self) -> Vec<QueueId> {
        let queues = self.backlog.keys().map(|it| &it.0).chain(self.seats.keys().map(|it| &it.0));
        BTreeSet::from_iter(queues).into_iter().cloned().collect()
    }

    fn queued(&self, queue: &QueueId) -> Vec<&Ticket> {
        self.backlog.values().filter(|ticket| ticket.task.queue == *queue).collect()
    }

    pub fn backlog(&self, queue: &QueueId, Heads { rank, from, after, lines, depth }: Heads) -> Vec<Ticket> {
        let mut tickets = self.queued(queue);
        tickets.retain(|ticket| ticket.task.rank() == rank && ticket.task.line() >= from);
        tickets.retain(|it| it.task.line() > from || Some((it.task.ready_at, it.owner, it.task.id)) > after);
        let by_line = tickets.chunk_by(|a, b| a.task.line() == b.task.line()).take(lines);
        by_line.flat_map(|line| line.iter().take(depth).copied().cloned()).collect()
    }

    pub fn backlog_size(&self, queue: &QueueId, recent_from: Time) -> Vec<BacklogSize> {
        let size = |tickets: &[&Ticket]| BacklogSize {
            rank: tickets[0].task.rank(),
            count: tickets.len() as u64,
            oldest: tickets.iter().map(|ticket| ticket.task.ready_at).min().unwrap_or_default(),
            recent_count: tickets.iter().filter(|ticket| ticket.task.ready_at >= recent_from).count() as u64,
        };
        self.queued(queue).chunk_by(|a, b| a.task.rank() == b.task.rank()).map(size).collect()
    }

    fn matches<'a>(&'a self, search: &'a Search) -> impl Iterator<Item = (Key, &'a Listing)> {
        let own = self.machines.iter().filter(|(_, Machine { address, .. })| {
            (address.namespace, address.kind) == (search.namespace, search.kind)
        });
        own.filter_map(|(key, machine)| Some((*key, machine.listing.as_ref()?)))
            .filter(|(_, listing)| search.query.filter.matches(listing.attributes()))
    }

    pub fn list(&self, search: &Search, after: Option<Cursor>) -> Page {
        let mut picker = Picker::new(search, after);
        self.matches(search).for_each(|(key, listing)| picker.offer(listing.attributes(), key.0));
        let listings =
            picker.keys().into_iter().map(|key| self.machines[&Key(key)].listing.clone().ok_or(()));
        picker.into_page(None, listings).expect("each match has a listing")
    }

    /// The workload asks for no groups.
    pub fn count(&self, search: &Search) -> Tally {
        Tally { total: self.matches(search).count() as u64, ..Tally::default() }
    }
}
