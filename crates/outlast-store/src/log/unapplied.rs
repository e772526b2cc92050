//! The groups that a node keeps in memory, and how a read of one entity lays them over the tables.
//!
//! Another node may have applied some of them meanwhile. So laying a write over tables that have it changes nothing.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use outlast_core::{Change, EntityId, EventId, Events, RowId, Selector, State};

use super::group::{Group, is_quarantine, quarantine_id};
use crate::{Disposition, Edit, Record, Result, StoreError, Write};

/// What a write takes in memory beside its changes.
const WRITE_BYTES: usize = 640;

#[derive(Default)]
pub struct Unapplied {
    /// By the id of their log. They come before the other writes of their executions.
    quarantined: BTreeMap<i64, Vec<Group>>,
    groups: Vec<Group>,
    /// Of `groups`.
    bytes: usize,
    by_entity_id: HashMap<EntityId, Vec<Arc<Write>>>,
    events: HashMap<RowId, Vec<Events>>,
}

impl Unapplied {
    pub fn of(groups: impl IntoIterator<Item = Group>) -> Self {
        let mut unapplied = Self::default();
        for group in groups {
            unapplied.push(group);
        }
        unapplied
    }

    pub fn push(&mut self, group: Group) {
        let mut bytes = 0;
        for write in &group.writes {
            match self.by_entity_id.get_mut(&write.entity_id) {
                Some(writes) => writes.push(write.clone()),
                None => _ = self.by_entity_id.insert(write.entity_id.clone(), vec![write.clone()]),
            }
            for Edit { row_id, change, .. } in &write.edits {
                if let Some(change) = change.as_ref().filter(|change| !change.events.is_empty()) {
                    self.events.entry(*row_id).or_default().extend_from_slice(&change.events);
                }
                bytes += WRITE_BYTES + change.as_ref().map_or(0, Change::bytes);
            }
        }
        if is_quarantine(group.log_id) {
            self.quarantined.entry(group.log_id).or_default().push(group);
        } else {
            self.bytes += bytes.max(WRITE_BYTES);
            self.groups.push(group);
        }
    }

    /// Forgets the groups up to `applied`, and takes `quarantined` in the place of those that were. Gives what it
    /// held, which takes a while to drop.
    pub fn advance(&mut self, applied: i64, quarantined: impl Iterator<Item = Group>) -> Self {
        let later = self.groups.split_off(self.groups.partition_point(|group| group.number <= applied));
        std::mem::replace(self, Self::of(quarantined.chain(later)))
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn last_number(&self) -> Option<i64> {
        self.groups.last().map(|group| group.number)
    }

    /// Gives nothing unless it has them all.
    pub fn groups(&self, numbers: &[i64]) -> Option<Vec<Group>> {
        let find = |number| self.groups.binary_search_by_key(number, |group| group.number).ok();
        numbers.iter().map(|number| Some(self.groups[find(number)?].clone())).collect()
    }

    pub fn quarantined(&self) -> &BTreeMap<i64, Vec<Group>> {
        &self.quarantined
    }

    pub fn has_quarantine(&self) -> bool {
        !self.quarantined.is_empty()
    }

    pub fn is_quarantined(&self, entity_id: &EntityId) -> bool {
        self.has_quarantine() && self.quarantined.contains_key(&quarantine_id(entity_id))
    }

    pub fn writes(&self) -> impl Iterator<Item = &Arc<Write>> {
        self.quarantined.values().flatten().chain(&self.groups).flat_map(|group| &group.writes)
    }

    pub fn writes_of(&self, entity_id: &EntityId) -> Vec<Arc<Write>> {
        self.by_entity_id.get(entity_id).cloned().unwrap_or_default()
    }

    /// The batches that hold any of `ids`.
    pub fn events(&self, row_id: RowId, ids: &Range<EventId>) -> Vec<Events> {
        let batches = self.events.get(&row_id).into_iter().flatten();
        batches.filter(|batch| batch.ids.end > ids.start && batch.ids.start < ids.end).cloned().collect()
    }
}

/// Where an alias leads after `writes`, if it led to `stored` before them.
pub fn aliased_row(writes: &[Arc<Write>], selector: &Selector, stored: Option<RowId>) -> Option<RowId> {
    let is_current = *selector == Selector::Current;
    let mut row_id = stored;
    for edit in writes.iter().flat_map(|write| &write.edits) {
        let (is_added, is_removed) = match &edit.disposition {
            Disposition::Keep => (is_current && edit.claims_name(), false),
            Disposition::Supersede(selectors) => (selectors.contains(selector), is_current),
            Disposition::Delete(selectors) => (false, is_current || selectors.contains(selector)),
        };
        if is_added {
            row_id = Some(edit.row_id);
        } else if is_removed && row_id == Some(edit.row_id) {
            row_id = None;
        }
    }
    row_id
}

/// The entity with this row id after `writes`, if the tables have it as `stored`.
pub fn replay(writes: &[Arc<Write>], row_id: RowId, stored: Option<Record>) -> Result<Option<Record>> {
    let edits =
        Vec::from_iter(writes.iter().flat_map(|write| &write.edits).filter(|edit| edit.row_id == row_id));
    let is_deleted = edits.iter().any(|edit| matches!(edit.disposition, Disposition::Delete(_)));
    let is_created = edits.first().is_some_and(|edit| edit.version == 0);
    let new = || Record { row_id, version: 0, wake_at: None, state: Vec::new(), patch_bytes: 0 };
    let Some(mut record) = stored.or_else(|| is_created.then(new)).filter(|_| !is_deleted) else {
        return Ok(None);
    };
    for edit in edits {
        if edit.version < record.version {
            continue;
        }
        if edit.version > record.version {
            return Err(StoreError::Damaged(format!("version {} of the state is missing", edit.version)));
        }
        record.version += 1;
        record.wake_at = edit.wake_at.unwrap_or(record.wake_at);
        match edit.change.as_ref().map(|change| &change.state) {
            Some(State::Whole(bytes)) => {
                record.state.clone_from(bytes);
                record.patch_bytes = 0;
            }
            Some(State::Patch(bytes)) => {
                record.state.extend(bytes);
                record.patch_bytes += bytes.len();
            }
            None => {}
        }
    }
    Ok(Some(record))
}
