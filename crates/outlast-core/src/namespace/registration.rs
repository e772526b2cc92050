//! The entity in which a namespace is stored.

use outlast_proto::api::*;

use super::Namespace;
use crate::state::{self, Part, Tracked};
use crate::{Change, Context, Entity, Kind, Result, RowId, Selector, State, Time, validate};

/// A namespace, as an entity. Once deleted it stays until it is empty, though its name is free.
#[derive(Default)]
pub struct Registration {
    namespace: Tracked<Namespace>,
    row_id: RowId,
}

impl Registration {
    fn parts(&mut self) -> [&mut dyn Part; 1] {
        [&mut self.namespace]
    }

    pub fn new(cx: &Context, request: RegisterNamespaceRequest) -> Result<Self> {
        validate::name(&cx.limits, "namespace", &request.namespace)?;
        let mut registration = Self::of_cluster(cx);
        let namespace = registration.edit();
        namespace.info.name = request.namespace;
        namespace.info.set_state(NamespaceState::Registered);
        namespace.config.set_history_archival_state(ArchivalState::Disabled);
        namespace.config.set_visibility_archival_state(ArchivalState::Disabled);
        let RegisterNamespaceRequest { description, owner_email, data, .. } = request;
        let first_update = UpdateNamespaceRequest {
            update_info: Some(UpdateNamespaceInfo { description, owner_email, data, state: 0 }),
            config: Some(NamespaceConfig {
                workflow_execution_retention_ttl: request
                    .workflow_execution_retention_period
                    .or(Some(Default::default())),
                history_archival_state: request.history_archival_state,
                history_archival_uri: request.history_archival_uri,
                visibility_archival_state: request.visibility_archival_state,
                visibility_archival_uri: request.visibility_archival_uri,
                ..Default::default()
            }),
            ..Default::default()
        };
        namespace.update(cx, first_update)?;
        Ok(registration)
    }

    /// The registration with no name is no namespace. It holds the cluster's id, credentials and Nexus endpoints.
    pub fn of_cluster(cx: &Context) -> Self {
        let mut registration = Self::default();
        registration.namespace.info.id = cx.new_id();
        // A random number of 47 bits, which SQLite keeps in six bytes.
        registration.namespace.key = ((cx.new_stamp() >> 17) | (1 << 46)) as i64;
        registration
    }

    pub fn of(namespace: Namespace) -> Self {
        let mut registration = Self::default();
        *registration.edit() = namespace;
        registration
    }

    pub fn row_id(&self) -> RowId {
        self.row_id
    }

    pub fn note_emptied(&mut self) {
        self.namespace.purge_at = None;
        self.namespace.is_empty = true;
    }

    pub fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    pub fn edit(&mut self) -> &mut Namespace {
        &mut self.namespace
    }
}

impl Entity for Registration {
    const KIND: Kind = Kind::NAMESPACE;

    fn restore(bytes: &[u8]) -> Result<Self> {
        let mut registration = Self::default();
        state::load(&mut registration.parts(), bytes)?;
        Ok(registration)
    }

    fn place(&mut self, row_id: RowId) {
        self.row_id = row_id;
    }

    fn is_changed(&mut self) -> bool {
        self.namespace.is_changed()
    }

    fn save(&mut self, _may_patch: bool) -> Option<Change> {
        self.is_changed().then(|| State::Whole(state::save_whole(&mut self.parts())).into())
    }

    fn undo(&mut self) {
        self.namespace.undo();
    }

    fn next_deadline(&self) -> Option<Time> {
        self.namespace.purge_at
    }

    fn is_deleted(&self) -> bool {
        self.namespace.is_empty
    }

    fn aliases(&self) -> Vec<Selector> {
        vec![Selector::Id(self.namespace.id().to_owned())]
    }
}

#[cfg(test)]
mod tests {
    use super::Registration;
    use crate::schema::namespace::StoredRegistration;
    use crate::schema::testing::check_parts;

    #[test]
    fn the_schema_describes_every_stored_part() {
        check_parts!(Registration as StoredRegistration {
            namespace,
        });
    }
}
