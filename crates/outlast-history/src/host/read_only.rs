//! Which entities a transaction may not move on.
//!
//! An entity stands still while another server is in charge of it: the active cluster of its namespace, or the
//! source of an import that has yet to be cut over. No rule of the core has to know. The step runs as usual, and
//! is refused and undone if it has changed what it may not.

use outlast_core::namespace::Namespace;
use outlast_core::{Entity, EntityId, Error, Execution, Result};

use crate::node::Registry;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum ReadOnly {
    /// The namespace is not active here.
    Everything,
    /// The usual case. A staged entity may still be deleted.
    StagedEntities,
    /// The step is an import, in an active namespace.
    Nothing,
}

impl ReadOnly {
    pub fn in_namespace(registry: &Registry, namespace: &Namespace) -> Self {
        if registry.is_inactive(namespace) { Self::Everything } else { Self::StagedEntities }
    }

    pub fn for_import(self) -> Self {
        match self {
            Self::Everything => Self::Everything,
            Self::StagedEntities | Self::Nothing => Self::Nothing,
        }
    }

    /// Refuses what a step has done to `execution`, if it was not free to.
    pub fn check<E: Entity>(self, entity_id: &EntityId, execution: &mut Execution<E>) -> Result<()> {
        let Execution { current, past, next, .. } = execution;
        let creates = next.is_some();
        let replaces_staged = creates && current.as_deref().is_some_and(E::is_staged);
        let mut existing = current.as_deref_mut().into_iter().chain(past.as_deref_mut());
        match self {
            Self::Everything => {
                if creates || existing.any(|entity| entity.is_deleted() || entity.is_changed()) {
                    return Err(Error::NamespaceNotActive(entity_id.namespace));
                }
            }
            Self::StagedEntities => {
                let is_moved =
                    |entity: &mut E| entity.is_staged() && !entity.is_deleted() && entity.is_changed();
                if replaces_staged || existing.any(is_moved) {
                    let name = &entity_id.name;
                    let message = format!("{name:?} has been imported, and waits for the cut-over");
                    return Err(Error::Precondition(message));
                }
            }
            Self::Nothing => {}
        }
        Ok(())
    }
}
