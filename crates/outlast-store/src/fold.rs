//! Merges writes, and derives their mutations: rows, aliases, index entries and counts.
//!
//! What the writes do twice is written once, and what they do and undo is not written at all.

use std::collections::BTreeMap;

use bytes::BytesMut;
use outlast_core::queue::WHOLE_QUEUE;
use outlast_core::search::VisibilityRecord;
use outlast_core::{Change, ConcurrencyPermit, EntityId, Events, QueueId, RowId, Selector};

use crate::entities::alias_key;
use crate::index::Indexer;
use crate::merged::{Merged, MergedState};
use crate::row::{Row, row};
use crate::{Disposition, Edit, EntityUpdate, Mutation, Table, Write, checksum, queues};

/// A read of a few events fetches whole rows.
const JOINED_BYTES_MAX: usize = 8000;
const ARENA_BYTES: usize = 4 * JOINED_BYTES_MAX;

/// Visibility attributes, by row id.
pub type StoredAttributes = BTreeMap<RowId, Vec<u8>>;

#[derive(Default)]
pub struct Fold {
    pub entities: BTreeMap<RowId, Merged>,
    /// Some write does not follow from an earlier one, so no mutations can be derived.
    pub is_contradictory: bool,
    /// By key.
    aliases: BTreeMap<Row, AliasChange>,
    dequeued: Vec<Row>,
    /// The other columns of each task, by key.
    enqueued: BTreeMap<Row, Row>,
    permits: BTreeMap<QueueId, PermitSums>,
    replication_tasks: Vec<Mutation>,
    /// Small batches of events are copied here. Many small blocks that live long make every allocation slow.
    arena: BytesMut,
}

/// What becomes of one alias.
#[derive(Clone, Default)]
pub struct AliasChange {
    /// The stored alias goes, if it leads to one of these.
    removed: Vec<RowId>,
    added: Option<RowId>,
    /// The added alias is removed again. It is still written, since the name must be free, or an older alias must go.
    is_withdrawn: bool,
}

#[derive(Default)]
struct PermitSums {
    whole_queue: i64,
    by_fairness_key: BTreeMap<String, i64>,
}

/// Whether an entity's small batches of events share rows.
#[derive(Clone, Copy, PartialEq)]
pub enum Batches {
    Apart,
    Joined,
}

impl AliasChange {
    /// Where the alias leads afterwards, if it led to `stored`.
    pub fn lay_over(&self, stored: Option<RowId>) -> Option<RowId> {
        match self.added {
            Some(added) => (!self.is_withdrawn).then_some(added),
            None => stored.filter(|stored| !self.removed.contains(stored)),
        }
    }

    fn add(&mut self, row_id: RowId) {
        (self.added, self.is_withdrawn) = (Some(row_id), false);
    }

    fn remove(&mut self, row_id: RowId) {
        if self.added == Some(row_id) {
            self.is_withdrawn = true;
        } else {
            self.removed.push(row_id);
        }
    }
}

impl Fold {
    pub fn of<'a>(writes: impl IntoIterator<Item = &'a Write>) -> Self {
        let mut fold = Self::default();
        for write in writes {
            fold.add(write);
        }
        fold
    }

    pub fn add(&mut self, write: &Write) {
        for edit in &write.edits {
            self.is_contradictory |= self.add_edit(&write.entity_id, edit).is_none();
        }
    }

    fn add_edit(&mut self, entity_id: &EntityId, edit: &Edit) -> Option<()> {
        let row_id = edit.row_id;
        let entity = self.entities.entry(row_id).or_insert_with(|| Merged::before(entity_id, edit));
        entity.state.take(edit)?;
        if let Some(change) = &edit.change {
            entity.batches.extend(change.events.iter().map(|batch| keep(&mut self.arena, batch)));
            if change.visibility.is_some() {
                entity.visibility.clone_from(&change.visibility);
            }
            self.add_to_queues(entity_id, row_id, change);
        }
        if let Some(replication_task) = &edit.replication_task {
            self.replication_tasks.push(replication_task.insertion(entity_id.namespace));
        }
        if edit.claims_name() {
            let current = self.alias(entity_id, &Selector::Current);
            // An earlier claim must have been given up.
            current.lay_over(None).is_none().then(|| current.add(row_id))?;
        }
        match &edit.disposition {
            Disposition::Keep => {}
            Disposition::Supersede(selectors) => {
                self.alias(entity_id, &Selector::Current).remove(row_id);
                for selector in selectors {
                    self.alias(entity_id, selector).add(row_id);
                }
            }
            Disposition::Delete(selectors) => {
                for selector in selectors.iter().chain([&Selector::Current]) {
                    self.alias(entity_id, selector).remove(row_id);
                }
            }
        }
        Some(())
    }

    fn alias(&mut self, entity_id: &EntityId, selector: &Selector) -> &mut AliasChange {
        self.aliases.entry(alias_key(entity_id, selector)).or_default()
    }

    pub fn alias_change(&self, key: &Row) -> Option<AliasChange> {
        self.aliases.get(key).cloned()
    }

    fn add_to_queues(&mut self, entity_id: &EntityId, row_id: RowId, change: &Change) {
        for key in change.dequeued.iter().map(|task| queues::task_key(row_id, task)) {
            if self.enqueued.remove(&key).is_none() {
                self.dequeued.push(key);
            }
        }
        for task in &change.enqueued {
            self.enqueued.insert(queues::task_key(row_id, task), queues::task_values(&entity_id.name, task));
        }
        for (permits, step) in [(&change.released, -1), (&change.acquired, 1)] {
            for ConcurrencyPermit { queue, key } in permits {
                let sums = match self.permits.get_mut(queue) {
                    Some(sums) => sums,
                    None => self.permits.entry(queue.clone()).or_default(),
                };
                sums.whole_queue += step;
                if !key.is_empty() {
                    *sums.by_fairness_key.entry(key.clone()).or_default() += step;
                }
            }
        }
    }

    /// `stored` has the attributes of the visibility records that the writes replace or remove. The caller is left
    /// to erase the history of deleted entities.
    pub fn mutations(&self, indexer: Indexer, stored: &StoredAttributes, batches: Batches) -> Vec<Mutation> {
        let mut mutations = Vec::with_capacity(8 * self.entities.len());
        let joined_bytes_max = if batches == Batches::Joined { JOINED_BYTES_MAX } else { 0 };
        for (row_id, entity) in &self.entities {
            write_history(*row_id, &entity.batches, joined_bytes_max, &mut mutations);
            write_state(*row_id, entity, &mut mutations);
            if entity.changes_visibility() {
                let stored = stored.get(row_id).map(Vec::as_slice);
                write_visibility(*row_id, entity, indexer, stored, &mut mutations);
            }
        }
        self.write_aliases(&mut mutations);
        self.write_queues(&mut mutations);
        mutations.extend_from_slice(&self.replication_tasks);
        mutations
    }

    /// All removals, then all additions, then all withdrawals, since a backend may gather them so.
    fn write_aliases(&self, mutations: &mut Vec<Mutation>) {
        let alias = |key: &Row, row_id: RowId| key.clone().join(row![row_id]);
        let added = || self.aliases.iter().filter_map(|(key, change)| Some((key, change.added?, change)));
        for (key, change) in &self.aliases {
            mutations.extend(
                change.removed.iter().map(|row_id| Mutation::Delete(Table::Aliases, alias(key, *row_id))),
            );
        }
        for (key, row_id, _) in added() {
            let claims_name = key.bytes(3).is_empty();
            let mutation = if claims_name { Mutation::Insert } else { Mutation::Put };
            mutations.push(mutation(Table::Aliases, alias(key, row_id)));
        }
        for (key, row_id, _) in added().filter(|(.., change)| change.is_withdrawn) {
            mutations.push(Mutation::Delete(Table::Aliases, alias(key, row_id)));
        }
    }

    fn write_queues(&self, mutations: &mut Vec<Mutation>) {
        mutations.extend(self.dequeued.iter().map(|key| Mutation::Delete(Table::Backlog, key.clone())));
        for (key, values) in &self.enqueued {
            mutations.push(Mutation::Insert(Table::Backlog, key.clone().join(values.clone())));
        }
        for (queue, PermitSums { whole_queue, by_fairness_key }) in &self.permits {
            let by_key = by_fairness_key.iter().map(|(key, sum)| (&**key, sum));
            for (scope, sum) in [(WHOLE_QUEUE, whole_queue)].into_iter().chain(by_key) {
                if *sum != 0 {
                    mutations.push(Mutation::AddPermits(queues::permits_key(queue, scope), *sum));
                }
            }
        }
    }
}

fn keep(arena: &mut BytesMut, batch: &Events) -> Events {
    if batch.bytes.len() > JOINED_BYTES_MAX {
        return batch.clone();
    }
    if arena.capacity() < batch.bytes.len() {
        *arena = BytesMut::with_capacity(ARENA_BYTES);
    }
    arena.extend_from_slice(&batch.bytes);
    Events { ids: batch.ids.clone(), bytes: arena.split().freeze() }
}

fn write_history(
    row_id: RowId,
    mut batches: &[Events],
    joined_bytes_max: usize,
    mutations: &mut Vec<Mutation>,
) {
    while let Some(first) = batches.first() {
        let (mut bytes, mut end) = (first.bytes.len(), first.ids.end);
        let mut count = 1;
        while let Some(next) = batches.get(count)
            && next.ids.start == end
            && bytes + next.bytes.len() <= joined_bytes_max
        {
            (bytes, end, count) = (bytes + next.bytes.len(), next.ids.end, count + 1);
        }
        let (joined, later) = batches.split_at(count);
        let parts = joined.iter().map(|batch| &batch.bytes[..]);
        let row =
            checksum::complete_from_parts(Table::History, row![row_id, end.0 - 1, first.ids.start.0], parts);
        mutations.push(Mutation::Insert(Table::History, row));
        batches = later;
    }
}

fn write_state(
    row_id: RowId,
    Merged { entity_id, state: entity, .. }: &Merged,
    mutations: &mut Vec<Mutation>,
) {
    let &MergedState { stored_version, version, wake_at, .. } = entity;
    let state = entity.inline().map(|bytes| checksum::of_state(row_id, bytes));
    mutations.push(if stored_version == 0 {
        let EntityId { namespace, kind, name } = entity_id;
        Mutation::Insert(
            Table::Entities,
            row![row_id, *namespace, *kind, &**name, version, wake_at.flatten(), state],
        )
    } else {
        Mutation::UpdateEntity(EntityUpdate { row_id, stored_version, version, wake_at, state })
    });
    if entity.clears_patches() {
        mutations.push(Mutation::Delete(Table::Patches, row![row_id]));
    }
    if entity.is_gone {
        mutations.push(Mutation::Delete(Table::Entities, row![row_id]));
        return;
    }
    if let Some(bytes) = entity.large() {
        mutations.push(Mutation::Put(Table::Patches, row![row_id, 0, checksum::of_state(row_id, bytes)]));
    }
    if !entity.patch.is_empty() {
        mutations.push(Mutation::AppendPatch(row_id, checksum::of_state(row_id, &entity.patch)));
    }
}

fn write_visibility(
    row_id: RowId,
    entity: &Merged,
    indexer: Indexer,
    stored_attributes: Option<&[u8]>,
    mutations: &mut Vec<Mutation>,
) {
    let visibility = entity.visibility.as_ref().filter(|_| !entity.state.is_gone);
    let attributes = visibility.map(|visibility| &visibility.attributes[..]);
    indexer.reindex(&entity.entity_id, row_id, stored_attributes, attributes, mutations);
    mutations.push(match visibility {
        Some(VisibilityRecord { attributes, summary }) => {
            Mutation::Put(Table::VisibilityRecords, row![row_id, &attributes[..], &summary[..]])
        }
        None => Mutation::Delete(Table::VisibilityRecords, row![row_id]),
    });
}
