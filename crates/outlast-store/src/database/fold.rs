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

/// What a transaction can do, in the order that it does it. Each comment lists the columns of the op's rows.
#[derive(Clone, Copy, PartialEq)]
pub enum Op {
    /// row id, namespace, kind, name, shard, version, wake_at, state
    Create,
    /// row id, the version that must be there, version, whether wake_at moves, wake_at, state or none.
    /// The rows must be in order of row id.
    Update,
    /// id, and the row id that it must lead to
    Unalias,
    /// id that must be free, alias, row id
    Claim,
    /// id, alias, row id
    PutAlias,
    /// As `Unalias`, for what this transaction added.
    Unclaim,
    /// row id
    ClearPatches,
    /// row id, number, bytes
    PutPatch,
    /// row id, bytes
    AppendPatch,
    /// row id, last event, first event, size, events
    AppendHistory,
    /// row id, the last event to keep
    EraseHistory,
    /// row id
    AddGarbage,
    /// row id
    RemoveGarbage,
    /// row id, attributes, summary
    PutVisibilityRecord,
    /// id
    Unindex,
    /// id
    Index,
    /// row id of an entity and its visibility record
    Remove,
    /// id
    Dequeue,
    /// id, priority level, ready_at, owner's name, priority
    Enqueue,
    /// id, node, how many more
    AddPermits,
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
        old: Option<&[u8]>,
        new: Option<&[u8]>,
    ) {
        let entries_of = |attributes| plan::index_entries(Attributes(attributes), row_id);
        let old = old.map(entries_of).unwrap_or_default();
        let new = new.map(entries_of).unwrap_or_default();
        for index_entry in old.difference(&new) {
            self.push(Op::Unindex, row![ids::index_entry(namespace, kind, index_entry)]);
        }
        for index_entry in new.difference(&old) {
            self.push(Op::Index, row![ids::index_entry(namespace, kind, index_entry)]);
        }
    }
}

#[derive(Default)]
pub struct Fold<'a> {
    pub entities: BTreeMap<RowId, Merged<'a>>,
    /// By id. The empty alias is claimed, and the others are simply set.
    aliases: BTreeMap<Vec<u8>, (String, RowId)>,
    /// Aliases that this transaction both adds and removes.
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
        if let Some(change) = &edit.change {
            self.change(entity_id, row_id, change);
        }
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
                // An earlier claim in the group must have been given up.
                self.unclaimed.take(&(id, rival))?;
            }
        }
        match &edit.disposition {
            Disposition::Keep => {}
            Disposition::Supersede(selectors) => {
                self.unalias(entity_id, &Selector::Current, row_id);
                for text in selectors.iter().map(alias_text) {
                    self.aliases.insert(ids::alias(entity_id, text.as_bytes()), (text, row_id));
                }
            }
            Disposition::Delete(selectors) => {
                for selector in selectors.iter().chain([&Selector::Current]) {
                    self.unalias(entity_id, selector, row_id);
                }
            }
        }
        Some(())
    }

    fn unalias(&mut self, entity_id: &EntityId, selector: &Selector, row_id: RowId) {
        let id = ids::alias(entity_id, alias_text(selector).as_bytes());
        if self.aliases.get(&id).is_some_and(|(_, holder)| *holder == row_id) {
            self.unclaimed.insert((id, row_id));
        } else {
            self.changes.push(Op::Unalias, row![id, row_id]);
        }
    }

    fn change(&mut self, entity_id: &EntityId, row_id: RowId, change: &Change) {
        for batch in &change.events {
            let (last, size) = (batch.ids.end.0 - 1, batch.bytes.len() as i64);
            self.changes
                .push(Op::AppendHistory, row![row_id, last, batch.ids.start.0, size, &batch.bytes[..]]);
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
                    let id = ids::pack(&ids::in_queue(&permit.queue, row![scope]));
                    *self.permits.entry(id).or_default() += step;
                }
            }
        }
    }

    /// `stored` has the attributes of the visibility records that the group replaces or removes. The caller is
    /// left to erase the history of deleted entities.
    pub fn changes(&mut self, node: NodeId, stored: &BTreeMap<RowId, Vec<u8>>) -> Changes {
        let mut changes = std::mem::take(&mut self.changes);
        for (row_id, entity) in &self.entities {
            entity.write(*row_id, stored.get(row_id).map(Vec::as_slice), &mut changes);
        }
        for (id, (text, row_id)) in &self.aliases {
            changes.push(
                if text.is_empty() { Op::Claim } else { Op::PutAlias },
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
            changes.push(Op::AddPermits, row![&id[..], node, *sum]);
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
                stored_attributes,
                attributes,
            );
        }
        if self.is_gone {
            changes.push(Op::Remove, row![row_id]);
            return;
        }
        if let Some(bytes) = self.large() {
            changes.push(Op::PutPatch, row![row_id, 0, bytes]);
        }
        if !self.patch.is_empty() {
            changes.push(Op::AppendPatch, row![row_id, &self.patch[..]]);
        }
        if let Some(VisibilityRecord { attributes, summary }) = self.visibility {
            changes.push(Op::PutVisibilityRecord, row![row_id, &attributes[..], &summary[..]]);
        }
    }
}
