//! What the host asks a store to commit.

use outlast_core::{Change, EntityId, RowId, Selector, Time};

use crate::ReplicationTask;

/// A state smaller than this is always written whole.
pub const PATCH_FROM_BYTES: usize = 2048;

/// What one step did to one execution. It lands whole or not at all.
#[derive(Clone, Debug)]
pub struct Write {
    /// If a write fails, so does every later write of the same stream in the group.
    pub stream: u64,
    pub entity_id: EntityId,
    pub edits: Vec<Edit>,
}

/// What a write does to one entity.
#[derive(Clone, Debug, Default)]
pub struct Edit {
    pub row_id: RowId,
    /// The version that must be there, and that rises by one. Zero creates the entity.
    pub version: i64,
    /// The stored state is whole and under [`PATCH_FROM_BYTES`], so no patches need clearing.
    pub was_small: bool,
    pub change: Option<Change>,
    /// `None` leaves the stored time as it is, and `Some(None)` clears it.
    pub wake_at: Option<Option<Time>>,
    pub disposition: Disposition,
    /// Joins the replication queue of its namespace.
    pub replication_task: Option<Box<ReplicationTask>>,
    /// The caller does not know that `version` is the stored one, and needs the write to be refused if it is not.
    pub is_conditional: bool,
}

impl Edit {
    /// Whether the edit only checks the version. That then stays as it is, since another node may have it cached.
    pub fn is_guard(&self) -> bool {
        self.is_conditional && self.change.is_none()
    }

    /// Whether the edit creates the current entity of its execution. An entity that is superseded as it is
    /// created is never current.
    pub fn claims_name(&self) -> bool {
        self.version == 0 && !matches!(self.disposition, Disposition::Supersede(_))
    }
}

/// What becomes of an entity after an edit.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Disposition {
    #[default]
    Keep,
    /// The entity stops being current, and gets an alias for each of these selectors.
    Supersede(Vec<Selector>),
    /// The entity goes, with its visibility record and the aliases of these selectors. A large history is left
    /// for [`Store::reclaim`](crate::Store::reclaim).
    Delete(Vec<Selector>),
}
