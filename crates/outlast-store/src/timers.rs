//! Which entities are due to wake.

use outlast_core::{EntityId, NamespaceKey, RowId, Shards, Time};

/// The entities that a node wakes.
#[derive(Clone)]
pub struct Watched {
    pub shards: Shards,
    /// The entities of these namespaces are left out.
    pub inactive_namespaces: Vec<NamespaceKey>,
}

impl From<Shards> for Watched {
    fn from(shards: Shards) -> Self {
        Self { shards, inactive_namespaces: Vec::new() }
    }
}

impl Watched {
    pub fn contains(&self, entity_id: &EntityId) -> bool {
        !self.inactive_namespaces.contains(&entity_id.namespace) && self.shards.contains(entity_id.shard())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct DueTimer {
    pub at: Time,
    pub row_id: RowId,
    pub entity_id: EntityId,
}
