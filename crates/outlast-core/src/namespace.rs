//! Namespaces: what each holds, and how that may change.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use outlast_proto::api::*;
use prost::Message;

use crate::access::Credentials;
pub use crate::schema::namespace::{Copied, Namespace};
use crate::state::{self, Part, Tracked};
use crate::{
    Change, Context, Entity, Error, Kind, Limits, NamespaceKey, Result, RowId, Selector, State, Time,
};
use crate::{require, search, span, validate};

/// Keys of a namespace's data that start like this are its settings.
pub const SETTING_PREFIX: &str = "outlast.";
const CALLS_PER_SECOND: &str = "outlast.calls_per_second";
const POLLS: &str = "outlast.polls";
const FORMER_IDS_MAX: usize = 1000;
const INFO_BYTES_MAX: usize = 64 << 10;
/// A step that began just before its namespace was deleted may yet add an entity.
const STRAGGLERS: Duration = Duration::from_secs(2);

impl Namespace {
    pub fn key(&self) -> NamespaceKey {
        NamespaceKey(self.key)
    }

    pub fn name(&self) -> &str {
        &self.info.name
    }

    pub fn id(&self) -> &str {
        &self.info.id
    }

    pub fn has_had_id(&self, id: &str) -> bool {
        self.id() == id || self.former_ids.iter().any(|former| former == id)
    }

    pub fn add_former_id(&mut self, id: &str) -> Result<()> {
        validate::uuid("former_id", id)?;
        if !id.is_empty() && !self.has_had_id(id) {
            require!(
                self.former_ids.len() < FORMER_IDS_MAX,
                "{FORMER_IDS_MAX} namespaces were imported here"
            );
            self.former_ids.push(id.to_owned());
        }
        Ok(())
    }

    pub fn retention(&self) -> Duration {
        span(self.config.workflow_execution_retention_ttl)
    }

    pub fn is_in_service(&self) -> bool {
        matches!(self.info.state(), NamespaceState::Registered | NamespaceState::Deprecated)
    }

    /// Zero is no limit.
    pub fn calls_per_second(&self, limits: &Limits) -> usize {
        self.own_calls_per_second.map_or(limits.namespace_calls_per_second, |own| own as usize)
    }

    /// Whether it has limits that hold for all nodes together.
    pub fn is_limited(&self, limits: &Limits) -> bool {
        self.calls_per_second(limits) > 0 || self.own_polls.is_some_and(|polls| polls > 0)
    }

    /// Zero is no limit.
    pub fn polls(&self, limits: &Limits) -> usize {
        self.own_polls.map_or(limits.namespace_polls, |own| own as usize)
    }

    /// Where histories are to be archived.
    pub fn history_archive(&self) -> Option<&str> {
        let config = &self.config;
        (config.history_archival_state() == ArchivalState::Enabled).then_some(&config.history_archival_uri)
    }

    /// Where the list of closed runs is to be archived.
    pub fn visibility_archive(&self) -> Option<&str> {
        let config = &self.config;
        (config.visibility_archival_state() == ArchivalState::Enabled)
            .then_some(&config.visibility_archival_uri)
    }

    /// What the request leaves empty stays as it is. The caller vouches for its archive URIs, and sees to
    /// replication.
    pub fn update(&mut self, cx: &Context, request: UpdateNamespaceRequest) -> Result<()> {
        self.update_info(request.update_info.unwrap_or_default())?;
        let (config, wanted) = (&mut self.config, request.config.unwrap_or_default());
        if wanted.bad_binaries.is_some_and(|bad| !bad.binaries.is_empty())
            || !request.delete_bad_binary.is_empty()
            || !wanted.custom_search_attribute_aliases.is_empty()
        {
            return Err(Error::Unimplemented(
                "bad binaries and search attribute aliases are not supported".into(),
            ));
        }
        if let retention @ Some(_) = wanted.workflow_execution_retention_ttl {
            let least = Duration::from_secs(cx.limits.retention_seconds_min.max(1) as u64);
            require!(
                validate::duration("retention", retention)? >= least,
                "retention must be at least {least:?}"
            );
            config.workflow_execution_retention_ttl = retention;
        }
        set_archive(
            "history",
            (&mut config.history_archival_state, &mut config.history_archival_uri),
            (wanted.history_archival_state, wanted.history_archival_uri),
        )?;
        set_archive(
            "visibility",
            (&mut config.visibility_archival_state, &mut config.visibility_archival_uri),
            (wanted.visibility_archival_state, wanted.visibility_archival_uri),
        )
    }

    fn update_info(&mut self, wanted: UpdateNamespaceInfo) -> Result<()> {
        let info = &mut self.info;
        match validate::known("state", wanted.state)? {
            NamespaceState::Unspecified => {}
            state @ (NamespaceState::Registered | NamespaceState::Deprecated) => info.set_state(state),
            _ => {
                return Err(Error::invalid(
                    "state must be Registered or Deprecated; to delete, use DeleteNamespace",
                ));
            }
        }
        for (text, wanted) in
            [(&mut info.description, wanted.description), (&mut info.owner_email, wanted.owner_email)]
        {
            if !wanted.is_empty() {
                *text = wanted;
            }
        }
        for (key, value) in BTreeMap::from_iter(wanted.data) {
            if key.starts_with(SETTING_PREFIX) {
                let setting = match key.as_str() {
                    CALLS_PER_SECOND => &mut self.own_calls_per_second,
                    POLLS => &mut self.own_polls,
                    _ => {
                        return Err(Error::Invalid(format!(
                            "the settings in data are {CALLS_PER_SECOND} and {POLLS}, not {key:?}"
                        )));
                    }
                };
                *setting = value.parse().ok();
                require!(
                    setting.is_some() || value.is_empty(),
                    "{key} must be a whole number or empty, not {value:?}"
                );
            }
            match value.is_empty() {
                true => info.data.remove(&key),
                false => info.data.insert(key, value),
            };
        }
        let bytes = info.encoded_len();
        require!(
            bytes <= INFO_BYTES_MAX,
            "description and data come to {bytes} bytes, where {INFO_BYTES_MAX} are allowed"
        );
        Ok(())
    }

    pub fn delete(&mut self, cx: &Context) {
        self.info.set_state(NamespaceState::Deleted);
        self.purge_at = Some(cx.now + STRAGGLERS);
    }

    /// The type of an attribute that a run may be given.
    pub fn search_attribute(&self, name: &str) -> Option<IndexedValueType> {
        search::find(search::PREDEFINED, name).or_else(|| self.get_search_attributes(name))
    }

    /// Adding an attribute again with the same type does nothing.
    pub fn add_search_attribute(&mut self, cx: &Context, name: &str, kind: i32) -> Result<()> {
        validate::name(&cx.limits, "search attribute name", name)?;
        let kind = validate::known("search attribute type", kind)?;
        require!(kind != IndexedValueType::Unspecified, "search attribute {name} has no type");
        let reserved = search::find(search::SYSTEM, name).or(search::find(search::PREDEFINED, name));
        require!(
            reserved.is_none() && !name.starts_with("Temporal"),
            "search attribute {name} is reserved by the system"
        );
        if let Some(existing) = self.search_attribute(name) {
            require!(existing == kind, "search attribute {name} already exists, with type {existing:?}");
        }
        self.insert_search_attributes(name.to_owned(), kind);
        Ok(())
    }

    /// Runs keep their values. Removing what is not there does nothing.
    pub fn remove_search_attribute(&mut self, name: &str) -> Result<()> {
        let built_in = search::find(search::SYSTEM, name).or(search::find(search::PREDEFINED, name));
        require!(built_in.is_none(), "search attribute {name} is built in, and cannot be removed");
        self.search_attributes.remove(name);
        Ok(())
    }
}

/// Turns one kind of archival on or off. What has been archived must stay where it can be found.
fn set_archive(kind: &str, (state, uri): (&mut i32, &mut String), wanted: (i32, String)) -> Result<()> {
    if validate::known::<ArchivalState>(&format!("{kind}_archival_state"), wanted.0)?
        != ArchivalState::Unspecified
    {
        *state = wanted.0;
    }
    if uri.is_empty() {
        *uri = wanted.1;
    } else {
        require!(
            wanted.1.is_empty() || wanted.1 == *uri,
            "{kind}_archival_uri is {uri}, and cannot be changed"
        );
    }
    require!(*state != ArchivalState::Enabled as i32 || !uri.is_empty(), "{kind}_archival_uri is not set");
    Ok(())
}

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

    /// The one with no name is no namespace. It holds the cluster's id, credentials and Nexus endpoints.
    pub fn of_cluster(cx: &Context) -> Self {
        let mut registration = Self::default();
        registration.namespace.info.id = cx.new_id();
        // SQLite keeps such a number in six bytes.
        registration.namespace.key = (cx.new_stamp() >> 17 | 1 << 46) as i64;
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
        (self.namespace.purge_at, self.namespace.is_empty) = (None, true);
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

    fn save(&mut self, _: bool) -> Option<Change> {
        self.namespace.is_changed().then(|| State::Whole(state::save(&mut self.parts(), true)).into())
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

/// Every namespace, at one moment. One that is deleted is found only by its key, until it is empty.
#[derive(Clone, Default)]
pub struct NamespaceRegistry {
    by_key: BTreeMap<NamespaceKey, Arc<Namespace>>,
    by_name: BTreeMap<String, Arc<Namespace>>,
    cluster: Arc<Namespace>,
}

impl NamespaceRegistry {
    pub fn insert(&mut self, namespace: Namespace) {
        let namespace = Arc::new(namespace);
        if namespace.name().is_empty() {
            self.cluster = namespace.clone();
        } else if namespace.is_in_service() {
            self.by_name.insert(namespace.name().to_owned(), namespace.clone());
        } else if self.by_name.get(namespace.name()).is_some_and(|named| named.key == namespace.key) {
            self.by_name.remove(namespace.name());
        }
        self.by_key.insert(namespace.key(), namespace);
    }

    pub fn remove(&mut self, key: NamespaceKey) {
        self.by_key.remove(&key);
        self.by_name.retain(|_, namespace| namespace.key() != key);
    }

    pub fn by_key(&self, key: NamespaceKey) -> Option<&Arc<Namespace>> {
        self.by_key.get(&key)
    }

    pub fn find(&self, name: &str) -> Option<&Arc<Namespace>> {
        self.by_name.get(name)
    }

    pub fn by_name(&self, name: &str) -> Result<&Arc<Namespace>> {
        require!(!name.is_empty(), "namespace is not set");
        self.find(name).ok_or_else(|| Error::NamespaceNotFound(name.chars().take(1000).collect()))
    }

    /// The namespace that an event names. It may leave the name out, but another that took the name is not meant.
    pub fn named_in_history(&self, name: &str, id: &str) -> Option<&Arc<Namespace>> {
        match name {
            "" => self.iter().find(|namespace| namespace.has_had_id(id)),
            name => self.find(name).filter(|namespace| namespace.has_had_id(id)),
        }
    }

    /// The registration that holds what belongs to no namespace.
    pub fn cluster(&self) -> &Namespace {
        &self.cluster
    }

    pub fn credentials(&self) -> &Credentials {
        &self.cluster.credentials
    }

    pub fn endpoints(&self) -> &crate::nexus::EndpointRegistry {
        &self.cluster.endpoints
    }

    /// Those that are being deleted too.
    pub fn all(&self) -> impl Iterator<Item = &Arc<Namespace>> {
        self.by_key.values()
    }

    /// In order of name.
    pub fn iter(&self) -> impl Iterator<Item = &Arc<Namespace>> {
        self.by_name.values()
    }
}

#[cfg(test)]
mod tests {
    use super::Registration;
    use crate::schema::namespace::StoredRegistration;
    use crate::state::testing::check_parts;

    #[test]
    fn the_schema_describes_every_stored_part() {
        check_parts!(Registration as StoredRegistration {
            namespace,
        });
    }
}
