//! Namespaces: what each holds, and how that may change.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use outlast_proto::api::*;
use prost::Message;

use crate::state::{self, Part, Tracked};
use crate::{Change, Context, Error, Key, Kind, Machine, NamespaceKey, Result, State, Time};
use crate::{require, search, span, validate};

#[derive(Clone, PartialEq, Message)]
pub struct Namespace {
    #[prost(int64, tag = 1)]
    key: i64,
    #[prost(message, required, tag = 2)]
    pub info: NamespaceInfo,
    #[prost(message, required, tag = 3)]
    pub config: NamespaceConfig,
    #[prost(btree_map = "string, enumeration(IndexedValueType)", tag = 4)]
    pub search_attributes: BTreeMap<String, i32>,
}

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

    pub fn retention(&self) -> Duration {
        span(self.config.workflow_execution_retention_ttl)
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
}

/// A namespace, as a machine.
#[derive(Default)]
pub struct Registration(Tracked<Namespace>);

impl Registration {
    pub fn new(cx: &Context, request: RegisterNamespaceRequest) -> Result<Self> {
        validate::name(&cx.limits, "namespace", &request.namespace)?;
        let retention = request.workflow_execution_retention_period;
        let least = Duration::from_secs(cx.limits.retention_seconds_min as u64).max(Duration::from_secs(1));
        require!(
            validate::duration("workflow_execution_retention_period", retention)? >= least,
            "workflow_execution_retention_period must be at least {least:?}"
        );
        require!(!request.is_global_namespace, "is_global_namespace is not supported");
        let mut registration = Self::default();
        *registration.0 = Namespace {
            key: 0,
            info: NamespaceInfo {
                name: request.namespace,
                id: cx.new_id(),
                state: NamespaceState::Registered.into(),
                description: request.description,
                owner_email: request.owner_email,
                data: request.data,
                ..Default::default()
            },
            config: NamespaceConfig {
                workflow_execution_retention_ttl: retention,
                history_archival_state: ArchivalState::Disabled.into(),
                visibility_archival_state: ArchivalState::Disabled.into(),
                ..Default::default()
            },
            search_attributes: BTreeMap::new(),
        };
        Ok(registration)
    }

    pub fn namespace(&self) -> &Namespace {
        &self.0
    }

    pub fn edit(&mut self) -> &mut Namespace {
        &mut self.0
    }
}

impl Machine for Registration {
    const KIND: Kind = Kind::NAMESPACE;

    fn restore(bytes: &[u8]) -> Result<Self> {
        let mut registration = Self::default();
        state::load(&mut [&mut registration.0], bytes)?;
        Ok(registration)
    }

    fn place(&mut self, key: Key) {
        if self.0.key != key.0 {
            self.0.key = key.0;
        }
    }

    fn save(&mut self, _: bool) -> Option<Change> {
        self.0.is_changed().then(|| State::Whole(state::save(&mut [&mut self.0], true)).into())
    }

    fn undo(&mut self) {
        self.0.undo();
    }

    fn next_deadline(&self) -> Option<Time> {
        None
    }

    fn is_deleted(&self) -> bool {
        false
    }
}

/// Every namespace, at one moment.
#[derive(Clone, Default)]
pub struct Directory {
    by_key: BTreeMap<NamespaceKey, Arc<Namespace>>,
    by_name: BTreeMap<String, Arc<Namespace>>,
}

impl Directory {
    pub fn insert(&mut self, namespace: Namespace) {
        let namespace = Arc::new(namespace);
        self.by_name.insert(namespace.name().to_owned(), namespace.clone());
        self.by_key.insert(namespace.key(), namespace);
    }

    pub fn by_key(&self, key: NamespaceKey) -> Option<&Arc<Namespace>> {
        self.by_key.get(&key)
    }

    pub fn by_name(&self, name: &str) -> Result<&Arc<Namespace>> {
        require!(!name.is_empty(), "namespace is not set");
        self.by_name.get(name).ok_or_else(|| Error::NamespaceNotFound(name.chars().take(1000).collect()))
    }

    /// In order of name.
    pub fn iter(&self) -> impl Iterator<Item = &Arc<Namespace>> {
        self.by_name.values()
    }
}
