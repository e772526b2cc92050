//! Derives the mutations of a group of writes: rows, aliases, index entries and counts.
//!
//! What the group does twice is written once, and what it does and undoes is not written at all.

use std::collections::{BTreeMap, BTreeSet};

use outlast_core::queue::{WHOLE_QUEUE, scopes};
use outlast_core::search::VisibilityRecord;
use outlast_core::{Change, EntityId, Events, QueueId, RowId, Selector};

use crate::entities::alias_key;
use crate::index::Indexer;
use crate::merged::Merged;
use crate::row::{Row, row};
use crate::{Disposition, Edit, EntityUpdate, Mutation, Table, Write, checksum, queues};

/// A read of a few events fetches whole rows.
const JOINED_BYTES_MAX: usize = 8000;

/// Visibility attributes, by row id.
pub type StoredAttributes = BTreeMap<RowId, Vec<u8>>;

#[derive(Default)]
pub struct Fold<'a> {
    pub entities: BTreeMap<RowId, Merged<'a>>,
    /// An entity's small batches of events are to share rows.
    pub joins_batches: bool,
    /// By key.
    added_aliases: BTreeMap<Row, RowId>,
    /// Those of the added aliases that the group removes again. They are still written, since the name must be
    /// free, or an older alias must go.
    withdrawn_aliases: BTreeSet<(Row, RowId)>,
    /// The other columns of each task, by key.
    enqueued: BTreeMap<Row, Row>,
    /// By queue and fairness key, or none for the whole queue.
    permits: BTreeMap<(&'a QueueId, Option<&'a str>), i64>,
    /// Those that depend on no later write.
    mutations: Vec<Mutation>,
}

impl<'a> Fold<'a> {
    /// Gives nothing if the writes contradict one another.
    pub fn new(writes: &[&'a Write]) -> Option<Self> {
        let mut fold = Self::default();
        for write in writes {
            write.edits.iter().try_for_each(|edit| fold.add_edit(&write.entity_id, edit))?;
        }
        Some(fold)
    }

    fn add_edit(&mut self, entity_id: &'a EntityId, edit: &'a Edit) -> Option<()> {
        let row_id = edit.row_id;
        self.entities.entry(row_id).or_insert_with(|| Merged::before(entity_id, edit)).take(edit)?;
        if let Some(change) = &edit.change {
            self.add_change(entity_id, row_id, change);
        }
        if let Some(replication_task) = &edit.replication_task {
            self.mutations.push(replication_task.insertion(entity_id.namespace));
        }
        if edit.claims_name() {
            let key = alias_key(entity_id, &Selector::Current);
            if let Some(rival) = self.added_aliases.insert(key.clone(), row_id) {
                // An earlier claim in the group must have been given up.
                self.withdrawn_aliases.take(&(key, rival))?;
            }
        }
        match &edit.disposition {
            Disposition::Keep => {}
            Disposition::Supersede(selectors) => {
                self.remove_alias(entity_id, &Selector::Current, row_id);
                self.added_aliases
                    .extend(selectors.iter().map(|selector| (alias_key(entity_id, selector), row_id)));
            }
            Disposition::Delete(selectors) => {
                for selector in selectors.iter().chain([&Selector::Current]) {
                    self.remove_alias(entity_id, selector, row_id);
                }
            }
        }
        Some(())
    }

    fn remove_alias(&mut self, entity_id: &EntityId, selector: &Selector, row_id: RowId) {
        let key = alias_key(entity_id, selector);
        if self.added_aliases.get(&key) == Some(&row_id) {
            self.withdrawn_aliases.insert((key, row_id));
        } else {
            self.mutations.push(Mutation::Delete(Table::Aliases, key.join(row![row_id])));
        }
    }

    fn add_change(&mut self, entity_id: &EntityId, row_id: RowId, change: &'a Change) {
        for key in change.dequeued.iter().map(|task| queues::task_key(row_id, task)) {
            if self.enqueued.remove(&key).is_none() {
                self.mutations.push(Mutation::Delete(Table::Backlog, key));
            }
        }
        for task in &change.enqueued {
            self.enqueued.insert(queues::task_key(row_id, task), queues::task_values(&entity_id.name, task));
        }
        for (permits, step) in [(&change.released, -1), (&change.acquired, 1)] {
            for permit in permits {
                for scope in scopes(&permit.key) {
                    let key = (scope != WHOLE_QUEUE).then_some(scope);
                    *self.permits.entry((&permit.queue, key)).or_default() += step;
                }
            }
        }
    }

    /// Leaves only `entities`. `stored` has the attributes of the visibility records that the group replaces or
    /// removes. The caller is left to erase the history of deleted entities.
    pub fn take_mutations(&mut self, indexer: Indexer, stored: &StoredAttributes) -> Vec<Mutation> {
        let mut mutations = std::mem::take(&mut self.mutations);
        let joined_bytes_max = if self.joins_batches { JOINED_BYTES_MAX } else { 0 };
        for (row_id, entity) in &self.entities {
            write_history(*row_id, &entity.batches, joined_bytes_max, &mut mutations);
            write_state(*row_id, entity, &mut mutations);
            if entity.changes_visibility() {
                let stored = stored.get(row_id).map(Vec::as_slice);
                write_visibility(*row_id, entity, indexer, stored, &mut mutations);
            }
        }
        for (key, row_id) in std::mem::take(&mut self.added_aliases) {
            let claims_name = key.bytes(3).is_empty();
            let mutation = if claims_name { Mutation::Insert } else { Mutation::Put };
            mutations.push(mutation(Table::Aliases, key.join(row![row_id])));
        }
        for (key, row_id) in std::mem::take(&mut self.withdrawn_aliases) {
            mutations.push(Mutation::Delete(Table::Aliases, key.join(row![row_id])));
        }
        for (key, values) in std::mem::take(&mut self.enqueued) {
            mutations.push(Mutation::Insert(Table::Backlog, key.join(values)));
        }
        for ((queue, key), sum) in std::mem::take(&mut self.permits) {
            if sum != 0 {
                mutations
                    .push(Mutation::AddPermits(queues::permits_key(queue, key.unwrap_or(WHOLE_QUEUE)), sum));
            }
        }
        mutations
    }
}

fn write_history(
    row_id: RowId,
    mut batches: &[&Events],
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

fn write_state(row_id: RowId, entity: &Merged, mutations: &mut Vec<Mutation>) {
    let &Merged { entity_id, stored_version, version, wake_at, .. } = entity;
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
    let visibility = entity.visibility.filter(|_| !entity.is_gone);
    let attributes = visibility.map(|visibility| &visibility.attributes[..]);
    indexer.reindex(entity.entity_id, row_id, stored_attributes, attributes, mutations);
    mutations.push(match visibility {
        Some(VisibilityRecord { attributes, summary }) => {
            Mutation::Put(Table::VisibilityRecords, row![row_id, &attributes[..], &summary[..]])
        }
        None => Mutation::Delete(Table::VisibilityRecords, row![row_id]),
    });
}
