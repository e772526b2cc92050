//! Turns a group of writes into the rows to change, so that a group costs a few statements whatever its
//! size. Knows nothing of SQL.

use std::collections::{BTreeMap, BTreeSet};

use outlast_core::queue::scopes;
use outlast_core::search::{Attributes, Listing};
use outlast_core::{Address, Alias, Change, Key, Kind, NamespaceKey};
use prost::Message;

use super::ids;
use crate::merged::Merged;
use crate::row::{Row, Value, row};
use crate::{Edit, Fate, NodeId, Write, alias_text, plan};

/// What a transaction can do, in the order that it does it.
#[derive(Clone, Copy, PartialEq)]
pub enum Op {
    /// key, namespace, kind, name, slot, version, wake_at, state
    Create,
    /// key, the version that must be there, version, whether wake_at moves, wake_at, state or none. By key.
    Update,
    /// id, and the key that it must lead to
    Unalias,
    /// id that must be free, alias, key
    Claim,
    /// id, alias, key
    Alias,
    /// As `Unalias`, for what this transaction added.
    Unclaim,
    /// key
    ClearPatches,
    /// key, number, bytes
    PutPatch,
    /// key, bytes
    AppendPatch,
    /// key, last event, first event, size, events
    Record,
    /// key, the last event to keep
    Erase,
    /// key
    Remain,
    /// key
    Forget,
    /// key, attributes, summary
    List,
    /// id
    Unindex,
    /// id
    Index,
    /// key of a machine and its listing
    Remove,
    /// id
    Dequeue,
    /// id, rank, ready_at, owner's name, priority
    Enqueue,
    /// id, node, how many more
    Seat,
    /// id, entry
    Feed,
}

pub const OPS: usize = Op::Feed as usize + 1;

/// The rows of each [`Op`].
#[derive(Default)]
pub struct Changes(pub [Vec<Row>; OPS]);

impl Changes {
    pub fn push(&mut self, op: Op, row: Row) {
        self.0[op as usize].push(row);
    }

    pub fn create(&mut self, key: Key, address: &Address, version: i64, wake_at: Value, state: Value) {
        let (Address { namespace, kind, name }, slot) = (address, i64::from(address.slot().0));
        self.push(Op::Create, row![key, *namespace, *kind, &**name, slot, version, wake_at, state]);
    }

    /// Writes only the terms that differ between two listings' attributes.
    pub fn reindex(&mut self, namespace: NamespaceKey, kind: Kind, Key(key): Key, both: [Option<&[u8]>; 2]) {
        let [old, new] =
            both.map(|bytes| bytes.map(|it| plan::terms(Attributes(it), key)).unwrap_or_default());
        for (op, terms) in [(Op::Unindex, old.difference(&new)), (Op::Index, new.difference(&old))] {
            terms.for_each(|term| self.push(op, row![ids::term(namespace, kind, term)]));
        }
    }
}

#[derive(Default)]
pub struct Fold<'a> {
    pub machines: BTreeMap<Key, Merged<'a>>,
    /// By id. The empty alias is claimed, and the others are simply set.
    aliases: BTreeMap<Vec<u8>, (String, Key)>,
    unclaimed: BTreeSet<(Vec<u8>, Key)>,
    enqueued: BTreeMap<Vec<u8>, Row>,
    seats: BTreeMap<Vec<u8>, i64>,
    changes: Changes,
}

impl<'a> Fold<'a> {
    /// Gives nothing if the writes contradict one another.
    pub fn new(writes: &[&'a Write]) -> Option<Self> {
        let mut fold = Self::default();
        for write in writes {
            write.edits.iter().try_for_each(|edit| fold.edit(&write.address, edit))?;
        }
        Some(fold)
    }

    fn edit(&mut self, address: &'a Address, edit: &'a Edit) -> Option<()> {
        let key = edit.key;
        self.machines.entry(key).or_insert_with(|| Merged::before(address, edit)).take(edit)?;
        edit.change.iter().for_each(|change| self.change(address, key, change));
        if let Some(unsent) = &edit.unsent {
            self.changes.push(Op::Feed, row![ids::unsent(address.namespace, unsent), unsent.encode_to_vec()]);
        }
        if edit.claims_name() {
            let id = ids::alias(address, b"");
            if let Some((_, rival)) = self.aliases.insert(id.clone(), (String::new(), key)) {
                self.unclaimed.take(&(id, rival))?;
            }
        }
        match &edit.fate {
            Fate::Stays => {}
            Fate::Retires(aliases) => {
                self.unalias(address, &Alias::Current, key);
                for text in aliases.iter().map(alias_text) {
                    self.aliases.insert(ids::alias(address, text.as_bytes()), (text, key));
                }
            }
            Fate::Goes(aliases) => {
                aliases.iter().chain([&Alias::Current]).for_each(|alias| self.unalias(address, alias, key));
            }
        }
        Some(())
    }

    fn unalias(&mut self, address: &Address, alias: &Alias, key: Key) {
        let id = ids::alias(address, alias_text(alias).as_bytes());
        if self.aliases.get(&id).is_some_and(|(_, holder)| *holder == key) {
            self.unclaimed.insert((id, key));
        } else {
            self.changes.push(Op::Unalias, row![id, key]);
        }
    }

    fn change(&mut self, address: &Address, key: Key, change: &Change) {
        for batch in &change.events {
            let (last, size) = (batch.ids.end - 1, batch.bytes.len() as i64);
            self.changes.push(Op::Record, row![key, last, batch.ids.start, size, &batch.bytes[..]]);
        }
        for id in change.dequeued.iter().map(|task| ids::task(key, task)) {
            if self.enqueued.remove(&id).is_none() {
                self.changes.push(Op::Dequeue, row![id]);
            }
        }
        for task in &change.enqueued {
            let (id, rank) = (ids::task(key, task), i64::from(task.rank()));
            let row = row![&id[..], rank, task.ready_at, &*address.name, task.priority.encode_to_vec()];
            self.enqueued.insert(id, row);
        }
        for (seats, step) in [(&change.vacated, -1), (&change.seated, 1)] {
            for seat in seats {
                for scope in scopes(&seat.key) {
                    *self.seats.entry(ids::pack(&ids::in_queue(&seat.queue, row![scope]))).or_default() +=
                        step;
                }
            }
        }
    }

    /// `stored` has the attributes of the listings that it replaces or removes. History is left to erase.
    pub fn changes(&mut self, node: NodeId, stored: &BTreeMap<Key, Vec<u8>>) -> Changes {
        let mut changes = std::mem::take(&mut self.changes);
        for (key, machine) in &self.machines {
            machine.write(*key, stored.get(key).map(Vec::as_slice), &mut changes);
        }
        for (id, (text, key)) in &self.aliases {
            changes.push(if text.is_empty() { Op::Claim } else { Op::Alias }, row![&id[..], &**text, *key]);
        }
        for (id, key) in &self.unclaimed {
            changes.push(Op::Unclaim, row![&id[..], *key]);
        }
        for row in std::mem::take(&mut self.enqueued).into_values() {
            changes.push(Op::Enqueue, row);
        }
        for (id, sum) in self.seats.iter().filter(|(_, sum)| **sum != 0) {
            changes.push(Op::Seat, row![&id[..], node, *sum]);
        }
        changes
    }
}

impl Merged<'_> {
    fn write(&self, key: Key, stored_attributes: Option<&[u8]>, changes: &mut Changes) {
        let (inline, wake_at) = (self.inline(), self.wake_at.flatten());
        if self.stored_version == 0 {
            changes.create(key, self.address, self.version, wake_at.into(), inline.into());
        } else {
            let moves = i64::from(self.wake_at.is_some());
            changes.push(Op::Update, row![key, self.stored_version, self.version, moves, wake_at, inline]);
            if self.clears_patches() {
                changes.push(Op::ClearPatches, row![key]);
            }
        }
        if self.changes_listing() {
            let attributes = self.listing.filter(|_| !self.is_gone).map(|listing| &listing.attributes[..]);
            changes.reindex(self.address.namespace, self.address.kind, key, [stored_attributes, attributes]);
        }
        if self.is_gone {
            return changes.push(Op::Remove, row![key]);
        }
        if let Some(bytes) = self.large() {
            changes.push(Op::PutPatch, row![key, 0, bytes]);
        }
        if !self.patch.is_empty() {
            changes.push(Op::AppendPatch, row![key, &self.patch[..]]);
        }
        if let Some(Listing { attributes, summary }) = self.listing {
            changes.push(Op::List, row![key, &attributes[..], &summary[..]]);
        }
    }
}
