//! Finds namespaces by key, by name, and as histories name them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Namespace;
use crate::access::Credentials;
use crate::nexus::EndpointRegistry;
use crate::{Error, NamespaceKey, Result, require};

/// Every namespace, at one moment. A deleted namespace is found only by its key, until it is empty.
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

    /// The namespace that an event names. An event may leave the name out, and never means a later
    /// namespace that took the name.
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

    pub fn endpoints(&self) -> &EndpointRegistry {
        &self.cluster.endpoints
    }

    /// Includes the namespaces that are being deleted.
    pub fn all(&self) -> impl Iterator<Item = &Arc<Namespace>> {
        self.by_key.values()
    }

    /// The namespaces that are in service, in order of name.
    pub fn iter(&self) -> impl Iterator<Item = &Arc<Namespace>> {
        self.by_name.values()
    }
}
