//! Turns a group of writes into the rows to change, so that a group costs a few statements whatever its
//! size. Knows nothing of SQL.

use std::collections::{BTreeMap, BTreeSet};

use outlast_core::queue::scopes;
use outlast_core::search::{Attributes, VisibilityRecord};
use outlast_core::{Change, EntityId, Kind, NamespaceKey, RowId, Selector};
use prost::Message;

use super::ids;
use crate::merged::Merged;
use crate::row::{Row, Value, row};
use crate::{Disposition, Edit, NodeId, Write, alias_text, plan};

/// What a transaction can do, in the order that it does it.
#[derive(Clone, Copy, PartialEq)]
pub enum Op {
    /// key, namespace, kind, name, shard, version, wake_at, state
    Create,
    /// key, the version that must be there, version, whether wake_at moves, wake_at, state or none. By key.
    Update,
    /// id, and the key that it must lead to
    Unalias,
    /// id that must be free, alias, key
    Claim,
    /// id, alias, key
    Selector,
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
    AddGarbage,
    /// key
    Forget,
    /// key, attributes, summary
    List,
    /// id
    Unindex,
    /// id
    Index,
    /// key of an entity and its visibility record
    Remove,
    /// id
    Dequeue,
    /// id, priority level, ready_at, owner's name, priority
    Enqueue,
    /// id, node, how many more
    ConcurrencyPermit,
    /// id, entry
    Replicate,
}

pub const OPS: usize = Op::Replicate as usize + 1;

/// The rows of each [`Op`].
#[derive(Default)]
pub struct Changes(pub [Vec<Row>; OPS]);

impl Changes {
    pub fn push(&mut self, op: Op, row: Row) {
        self.0[op as usize].push(row);
    }

    pub fn create(
        &mut self,
        row_id: RowId,
        entity_id: &EntityId,
        version: i64,
        wake_at: Value,
        state: Value,
    ) {
        let (EntityId { namespace, kind, name }, shard) = (entity_id, i64::from(entity_id.shard().0));
        self.push(Op::Create, row![row_id, *namespace, *kind, &**name, shard, version, wake_at, state]);
    }

    /// Writes only the index entries that differ between two visibility records' attributes.
    pub fn reindex(
        &mut self,
        namespace: NamespaceKey,
        kind: Kind,
        RowId(row_id): RowId,
        both: [Option<&[u8]>; 2],
    ) {
        let [old, new] =
            both.map(|bytes| bytes.map(|it| plan::index_entries(Attributes(it), row_id)).unwrap_or_default());
        for (op, index_entries) in [(Op::Unindex, old.difference(&new)), (Op::Index, new.difference(&old))] {
            index_entries
                .for_each(|index_entry| self.push(op, row![ids::index_entry(namespace, kind, index_entry)]));
        }
    }
}

#[derive(Default)]
pub struct Fold<'a> {
    pub entities: BTreeMap<RowId, Merged<'a>>,
    /// By id. The empty alias is claimed, and the others are simply set.
    aliases: BTreeMap<Vec<u8>, (String, RowId)>,
    unclaimed: BTreeSet<(Vec<u8>, RowId)>,
    enqueued: BTreeMap<Vec<u8>, Row>,
    permits: BTreeMap<Vec<u8>, i64>,
    changes: Changes,
}

impl<'a> Fold<'a> {
    /// Gives nothing if the writes contradict one another.
    pub fn new(writes: &[&'a Write]) -> Option<Self> {
        let mut fold = Self::default();
        for write in writes {
            write.edits.iter().try_for_each(|edit| fold.edit(&write.entity_id, edit))?;
        }
        Some(fold)
    }

    fn edit(&mut self, entity_id: &'a EntityId, edit: &'a Edit) -> Option<()> {
        let row_id = edit.row_id;
        self.entities.entry(row_id).or_insert_with(|| Merged::before(entity_id, edit)).take(edit)?;
        edit.change.iter().for_each(|change| self.change(entity_id, row_id, change));
        if let Some(replication_task) = &edit.replication_task {
            self.changes.push(
                Op::Replicate,
                row![
                    ids::replication_task(entity_id.namespace, replication_task),
                    replication_task.encode_to_vec()
                ],
            );
        }
        if edit.claims_name() {
            let id = ids::alias(entity_id, b"");
            if let Some((_, rival)) = self.aliases.insert(id.clone(), (String::new(), row_id)) {
                self.unclaimed.take(&(id, rival))?;
            }
        }
        match &edit.disposition {
            Disposition::Keep => {}
            Disposition::Supersede(aliases) => {
                self.unalias(entity_id, &Selector::Current, row_id);
                for text in aliases.iter().map(alias_text) {
                    self.aliases.insert(ids::alias(entity_id, text.as_bytes()), (text, row_id));
                }
            }
            Disposition::Delete(aliases) => {
                aliases
                    .iter()
                    .chain([&Selector::Current])
                    .for_each(|alias| self.unalias(entity_id, alias, row_id));
            }
        }
        Some(())
    }

    fn unalias(&mut self, entity_id: &EntityId, alias: &Selector, row_id: RowId) {
        let id = ids::alias(entity_id, alias_text(alias).as_bytes());
        if self.aliases.get(&id).is_some_and(|(_, holder)| *holder == row_id) {
            self.unclaimed.insert((id, row_id));
        } else {
            self.changes.push(Op::Unalias, row![id, row_id]);
        }
    }

    fn change(&mut self, entity_id: &EntityId, row_id: RowId, change: &Change) {
        for batch in &change.events {
            let (last, size) = (batch.ids.end - 1, batch.bytes.len() as i64);
            self.changes.push(Op::Record, row![row_id, last, batch.ids.start, size, &batch.bytes[..]]);
        }
        for id in change.dequeued.iter().map(|task| ids::task(row_id, task)) {
            if self.enqueued.remove(&id).is_none() {
                self.changes.push(Op::Dequeue, row![id]);
            }
        }
        for task in &change.enqueued {
            let (id, priority_level) = (ids::task(row_id, task), i64::from(task.priority_level()));
            let row =
                row![&id[..], priority_level, task.ready_at, &*entity_id.name, task.priority.encode_to_vec()];
            self.enqueued.insert(id, row);
        }
        for (permits, step) in [(&change.released, -1), (&change.acquired, 1)] {
            for permit in permits {
                for scope in scopes(&permit.key) {
                    *self
                        .permits
                        .entry(ids::pack(&ids::in_queue(&permit.queue, row![scope])))
                        .or_default() += step;
                }
            }
        }
    }

    /// `stored` has the attributes of the visibility records that it replaces or removes. History is left to erase.
    pub fn changes(&mut self, node: NodeId, stored: &BTreeMap<RowId, Vec<u8>>) -> Changes {
        let mut changes = std::mem::take(&mut self.changes);
        for (row_id, entity) in &self.entities {
            entity.write(*row_id, stored.get(row_id).map(Vec::as_slice), &mut changes);
        }
        for (id, (text, row_id)) in &self.aliases {
            changes.push(
                if text.is_empty() { Op::Claim } else { Op::Selector },
                row![&id[..], &**text, *row_id],
            );
        }
        for (id, row_id) in &self.unclaimed {
            changes.push(Op::Unclaim, row![&id[..], *row_id]);
        }
        for row in std::mem::take(&mut self.enqueued).into_values() {
            changes.push(Op::Enqueue, row);
        }
        for (id, sum) in self.permits.iter().filter(|(_, sum)| **sum != 0) {
            changes.push(Op::ConcurrencyPermit, row![&id[..], node, *sum]);
        }
        changes
    }
}

impl Merged<'_> {
    fn write(&self, row_id: RowId, stored_attributes: Option<&[u8]>, changes: &mut Changes) {
        let (inline, wake_at) = (self.inline(), self.wake_at.flatten());
        if self.stored_version == 0 {
            changes.create(row_id, self.entity_id, self.version, wake_at.into(), inline.into());
        } else {
            let moves = i64::from(self.wake_at.is_some());
            changes.push(Op::Update, row![row_id, self.stored_version, self.version, moves, wake_at, inline]);
            if self.clears_patches() {
                changes.push(Op::ClearPatches, row![row_id]);
            }
        }
        if self.changes_visibility() {
            let attributes =
                self.visibility.filter(|_| !self.is_gone).map(|visibility| &visibility.attributes[..]);
            changes.reindex(
                self.entity_id.namespace,
                self.entity_id.kind,
                row_id,
                [stored_attributes, attributes],
            );
        }
        if self.is_gone {
            return changes.push(Op::Remove, row![row_id]);
        }
        if let Some(bytes) = self.large() {
            changes.push(Op::PutPatch, row![row_id, 0, bytes]);
        }
        if !self.patch.is_empty() {
            changes.push(Op::AppendPatch, row![row_id, &self.patch[..]]);
        }
        if let Some(VisibilityRecord { attributes, summary }) = self.visibility {
            changes.push(Op::List, row![row_id, &attributes[..], &summary[..]]);
        }
    }
}
