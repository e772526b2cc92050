//! Namespaces: what each holds, and how that may change.

mod registration;
mod registry;

use std::collections::BTreeMap;
use std::time::Duration;

use outlast_proto::api::*;
use prost::Message;
pub use registration::Registration;
pub use registry::NamespaceRegistry;

pub use crate::schema::namespace::{Copied, Namespace};
use crate::{Context, Error, Limits, NamespaceKey, Result, require, search, span, validate};

/// Keys of a namespace's data that start like this are its settings.
pub const SETTING_PREFIX: &str = "outlast.";
const CALLS_PER_SECOND: &str = "outlast.calls_per_second";
const POLLS: &str = "outlast.polls";
const FORMER_IDS_MAX: usize = 1000;
const INFO_BYTES_MAX: usize = 64 << 10;
/// A step that began just before its namespace was deleted may yet add an entity.
const PURGE_DELAY: Duration = Duration::from_secs(2);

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

    /// Whether the namespace has limits that apply to all nodes together.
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
        let config = &mut self.config;
        let wanted = request.config.unwrap_or_default();
        if wanted.bad_binaries.is_some_and(|bad| !bad.binaries.is_empty())
            || !request.delete_bad_binary.is_empty()
            || !wanted.custom_search_attribute_aliases.is_empty()
        {
            return Err(Error::Unimplemented(
                "bad binaries and search attribute aliases are not supported".into(),
            ));
        }
        let retention = wanted.workflow_execution_retention_ttl;
        if retention.is_some() {
            let least = Duration::from_secs(cx.limits.retention_seconds_min.max(1) as u64);
            require!(
                validate::duration("retention", retention)? >= least,
                "retention must be at least {least:?}"
            );
            config.workflow_execution_retention_ttl = retention;
        }
        let history =
            Archival { state: &mut config.history_archival_state, uri: &mut config.history_archival_uri };
        history.update("history", wanted.history_archival_state, wanted.history_archival_uri)?;
        let visibility = Archival {
            state: &mut config.visibility_archival_state,
            uri: &mut config.visibility_archival_uri,
        };
        visibility.update("visibility", wanted.visibility_archival_state, wanted.visibility_archival_uri)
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
        if !wanted.description.is_empty() {
            info.description = wanted.description;
        }
        if !wanted.owner_email.is_empty() {
            info.owner_email = wanted.owner_email;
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
            if value.is_empty() {
                info.data.remove(&key);
            } else {
                info.data.insert(key, value);
            }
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
        self.purge_at = Some(cx.now + PURGE_DELAY);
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

/// A namespace's settings for one kind of archival.
struct Archival<'a> {
    state: &'a mut i32,
    uri: &'a mut String,
}

impl Archival<'_> {
    /// The URI is set only once, because what has been archived must stay where it can be found.
    fn update(self, kind: &str, wanted_state: i32, wanted_uri: String) -> Result<()> {
        let Self { state, uri } = self;
        let known: ArchivalState = validate::known(&format!("{kind}_archival_state"), wanted_state)?;
        if known != ArchivalState::Unspecified {
            *state = wanted_state;
        }
        if uri.is_empty() {
            *uri = wanted_uri;
        } else {
            require!(
                wanted_uri.is_empty() || wanted_uri == *uri,
                "{kind}_archival_uri is {uri}, and cannot be changed"
            );
        }
        require!(
            *state != ArchivalState::Enabled as i32 || !uri.is_empty(),
            "{kind}_archival_uri is not set"
        );
        Ok(())
    }
}
