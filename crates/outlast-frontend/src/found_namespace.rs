//! Finds a call's namespace once, before its request is decoded, for both admission and the handler.
//!
//! A call may wait for long, and must then see any change. So what was found counts only for as long as the
//! namespace registry stays the same.

use std::sync::{Arc, Weak};

use bytes::Bytes;
use outlast_core::NamespaceKey;
use outlast_core::namespace::Namespace;
use outlast_history::Registry;
use outlast_proto::token::TaskToken;
use prost::Message;

#[derive(Clone)]
pub struct FoundNamespace {
    registry_version: u64,
    key: NamespaceKey,
    /// Weak, or long polls would keep old versions of the namespace in memory.
    namespace: Weak<Namespace>,
}

/// Nearly every request opens with its namespace or its task token.
#[derive(Message)]
struct Opening {
    #[prost(bytes = "bytes", tag = 1)]
    first_field: Bytes,
}

impl FoundNamespace {
    pub fn in_request(registry: &Registry, request: &Bytes) -> Self {
        let registry_version = registry.version();
        let snapshot = registry.snapshot();
        let namespace = Opening::decode(request.clone()).ok().and_then(|Opening { first_field }| {
            let named = str::from_utf8(&first_field).ok().and_then(|name| snapshot.find(name));
            named.or_else(|| snapshot.by_key(NamespaceKey(TaskToken::decode(first_field).ok()?.namespace)))
        });
        Self {
            registry_version,
            key: namespace.map_or(NamespaceKey::ROOT, |namespace| namespace.key()),
            namespace: namespace.map(Arc::downgrade).unwrap_or_default(),
        }
    }

    /// The root's key if the request names no namespace, or an unknown one.
    pub fn key(&self, registry: &Registry, request: &Bytes) -> NamespaceKey {
        if self.is_current(registry) { self.key } else { Self::in_request(registry, request).key }
    }

    /// Gives nothing if no namespace in service was found, or if the registry has changed since.
    pub fn get(&self, registry: &Registry) -> Option<Arc<Namespace>> {
        if !self.is_current(registry) || self.key == NamespaceKey::ROOT {
            return None;
        }
        self.namespace.upgrade().filter(|namespace| namespace.is_in_service())
    }

    /// As [`Self::get`], but looks again if the registry has changed.
    pub fn get_afresh(&self, registry: &Registry, request: &Bytes) -> Option<Arc<Namespace>> {
        self.get(registry).or_else(|| Self::in_request(registry, request).get(registry))
    }

    fn is_current(&self, registry: &Registry) -> bool {
        self.registry_version == registry.version()
    }
}
