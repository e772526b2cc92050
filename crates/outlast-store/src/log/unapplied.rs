//! What a node keeps in memory of its log, for reads of one entity to lay over the tables.
//!
//! Another node may have applied some of it meanwhile. So laying a write over tables that have it changes nothing.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use outlast_core::{Change, EntityId, EventId, Events, RowId};

use super::group::{Group, quarantine_id};
use crate::fold::{AliasChange, Fold};
use crate::merged::MergedState;
use crate::row::Row;

/// What an edit counts as beside its change.
const EDIT_BYTES: usize = 640;

/// Groups that follow one another in a log, and are applied together.
#[derive(Default)]
pub struct Segment {
    pub numbers: Vec<i64>,
    bytes: usize,
    pub fold: Fold,
}

/// How many groups each quarantine has, by the id of its log.
pub type Quarantines = BTreeMap<i64, usize>;

pub fn is_among(quarantines: &Quarantines, entity_id: &EntityId) -> bool {
    !quarantines.is_empty() && quarantines.contains_key(&quarantine_id(entity_id))
}

#[derive(Default)]
pub struct Unapplied {
    /// Those that a pass has begun on.
    sealed: Vec<Arc<Segment>>,
    open: Segment,
    /// How often segments have been forgotten.
    pub generation: u64,
    /// Those that the tables have refused.
    pub quarantines: Quarantines,
}

impl Unapplied {
    /// Returns whether the group follows from those before it.
    pub fn push(&mut self, group: &Group) -> bool {
        self.open.numbers.push(group.number);
        for write in &group.writes {
            self.open.fold.add(write);
            let changes = write.edits.iter().flat_map(|edit| &edit.change);
            self.open.bytes += write.edits.len() * EDIT_BYTES + changes.map(Change::bytes).sum::<usize>();
        }
        !self.open.fold.is_contradictory
    }

    /// Gives all segments. Later groups go to a new one.
    pub fn seal(&mut self) -> Vec<Arc<Segment>> {
        if !self.open.numbers.is_empty() {
            self.sealed.push(Arc::new(std::mem::take(&mut self.open)));
        }
        self.sealed.clone()
    }

    /// Forgets the oldest segments.
    pub fn forget(&mut self, count: usize) {
        self.sealed.drain(..count);
        self.generation += 1;
    }

    fn segments(&self) -> impl Iterator<Item = &Segment> {
        self.sealed.iter().map(Arc::as_ref).chain([&self.open])
    }

    pub fn is_empty(&self) -> bool {
        self.sealed.is_empty() && self.open.numbers.is_empty()
    }

    pub fn last_number(&self) -> Option<i64> {
        self.segments().filter_map(|segment| segment.numbers.last()).last().copied()
    }

    /// About how large the groups are, before they are compressed.
    pub fn bytes(&self) -> usize {
        self.segments().map(|segment| segment.bytes).sum()
    }

    pub fn is_quarantined(&self, entity_id: &EntityId) -> bool {
        is_among(&self.quarantines, entity_id)
    }

    /// Oldest first, as are the two below.
    pub fn alias_changes(&self, key: &Row) -> Vec<AliasChange> {
        self.segments().filter_map(|segment| segment.fold.alias_change(key)).collect()
    }

    pub fn states(&self, entity_id: &EntityId, row_id: RowId) -> Vec<MergedState> {
        let merged = self.segments().filter_map(|segment| segment.fold.entities.get(&row_id));
        merged.filter(|merged| merged.entity_id == *entity_id).map(|merged| merged.state.clone()).collect()
    }

    /// The batches that hold any of `ids`.
    pub fn events(&self, row_id: RowId, ids: &Range<EventId>) -> Vec<Events> {
        let merged = self.segments().filter_map(|segment| segment.fold.entities.get(&row_id));
        let batches = merged.flat_map(|merged| &merged.batches);
        batches.filter(|batch| batch.ids.end > ids.start && batch.ids.start < ids.end).cloned().collect()
    }
}
