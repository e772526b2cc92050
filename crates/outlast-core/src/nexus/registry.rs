//! The cluster's endpoints, and the key that signs its callback tokens.

use std::fmt;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use outlast_proto::api::TaskQueueType;
use outlast_proto::api::nexus::{Endpoint, EndpointSpec, endpoint_target::Variant};
use prost::Message;
use ring::{digest, hmac};
use uuid::Uuid;

use super::Outcome;
use crate::namespace::NamespaceRegistry;
use crate::schema::nexus::EndpointEntry;
pub use crate::schema::nexus::{EndpointRegistry, OperationRef};
use crate::{Context, Error, EventId, NamespaceKey, QueueId, Result, require, validate};

const NAME_BYTES_MAX: usize = 200;
const DESCRIPTION_BYTES_MAX: usize = 20_000;
/// Every node keeps the whole registry in memory, and reads it again after each change.
const REGISTRY_BYTES_MAX: usize = 2 << 20;

pub enum Destination {
    Queue(QueueId),
    Url(String),
}

impl OperationRef {
    pub fn scheduled_event_id(&self) -> EventId {
        EventId(self.scheduled_event_id)
    }

    /// Tells a repeat of a callback from another sender's, if the callback has a link to its sender.
    pub fn callback_id(&self, outcome: &Outcome) -> Option<String> {
        let name = format!("{}/{}", self.request_id, outcome.links.first()?.url);
        Some(Uuid::new_v5(&Uuid::NAMESPACE_OID, name.as_bytes()).to_string())
    }
}

impl EndpointEntry {
    fn destination(&self) -> Option<Destination> {
        Some(match self.endpoint.spec.as_ref()?.target.as_ref()?.variant.as_ref()? {
            Variant::External(external) => Destination::Url(external.url.clone()),
            Variant::Worker(worker) => {
                let name = worker.task_queue.clone();
                Destination::Queue(QueueId::new(NamespaceKey(self.namespace), TaskQueueType::Nexus, name))
            }
        })
    }
}

/// Leaves out the secret.
impl fmt::Debug for EndpointRegistry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EndpointRegistry").field("by_name", &self.by_name).finish_non_exhaustive()
    }
}

impl EndpointRegistry {
    pub fn named(&self, name: &str) -> Option<&Endpoint> {
        self.by_name.get(name).map(|entry| &entry.endpoint)
    }

    /// Each endpoint with its name, in order of name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Endpoint)> {
        self.by_name.iter().map(|(name, entry)| (name.as_str(), &entry.endpoint))
    }

    /// The endpoint that has this id, with its name.
    pub fn find(&self, id: &str) -> Result<(&str, &Endpoint)> {
        require!(!id.is_empty(), "id is not set");
        validate::uuid("id", id)?;
        let found = self.iter().find(|(_, endpoint)| endpoint.id == id);
        found.ok_or_else(|| Error::NotFound(format!("no Nexus endpoint has the id {id}")))
    }

    /// An operation follows its endpoint to a new name. If the endpoint is deleted, another with its old name will do.
    pub fn destination(&self, id: &str, name: &str) -> Option<Destination> {
        let named = self.by_name.get(name);
        let same = named.into_iter().chain(self.by_name.values()).find(|entry| entry.endpoint.id == id);
        same.or(named)?.destination()
    }

    pub fn require_no_target_in(&self, namespace: NamespaceKey) -> Result<()> {
        let Some((name, _)) = self.by_name.iter().find(|(_, entry)| entry.namespace == namespace.0) else {
            return Ok(());
        };
        Err(Error::Precondition(format!("the namespace is the target of the Nexus endpoint {name}")))
    }

    /// `secret` must owe nothing to the entropy of `cx`, from which the public id is made.
    pub fn create(&mut self, cx: &Context, spec: EndpointSpec, secret: [u128; 2]) -> Result<Endpoint> {
        if self.secret.is_empty() {
            self.secret = secret.map(u128::to_le_bytes).concat();
        }
        let id = cx.new_id();
        let created_time = cx.now.wire();
        self.put(cx, Endpoint { id, version: 1, created_time, ..Default::default() }, spec)
    }

    pub fn update(&mut self, cx: &Context, id: &str, version: i64, spec: EndpointSpec) -> Result<Endpoint> {
        let old = self.remove(id, version)?;
        self.put(cx, Endpoint { version: version + 1, last_modified_time: cx.now.wire(), ..old }, spec)
    }

    pub fn remove(&mut self, id: &str, version: i64) -> Result<Endpoint> {
        require!(version > 0, "version is not set");
        let (name, endpoint) = self.find(id).map(|(name, endpoint)| (name.to_owned(), endpoint.clone()))?;
        if endpoint.version != version {
            let message = format!("the Nexus endpoint is at version {}, not {version}", endpoint.version);
            return Err(Error::Precondition(message));
        }
        self.by_name.remove(&name);
        Ok(endpoint)
    }

    fn put(&mut self, cx: &Context, mut endpoint: Endpoint, spec: EndpointSpec) -> Result<Endpoint> {
        let NamespaceKey(namespace) = check(cx, &spec)?;
        let name = spec.name.clone();
        if self.by_name.contains_key(&name) {
            return Err(Error::Exists(format!("a Nexus endpoint named {name} is already registered")));
        }
        endpoint.spec = Some(spec);
        self.by_name.insert(name, EndpointEntry { endpoint: endpoint.clone(), namespace });
        require!(
            self.encoded_len() <= REGISTRY_BYTES_MAX,
            "the Nexus endpoints would exceed their limit of {REGISTRY_BYTES_MAX} bytes in all"
        );
        Ok(endpoint)
    }

    /// All that another cluster needs to call the endpoints.
    pub(crate) fn without_descriptions(&self) -> Self {
        let mut registry = self.clone();
        for spec in registry.by_name.values_mut().flat_map(|entry| &mut entry.endpoint.spec) {
            spec.description = None;
        }
        registry
    }

    pub fn secret(&self) -> &[u8] {
        &self.secret
    }

    /// Gives the operation's callback token.
    pub fn seal(&self, operation: &OperationRef) -> String {
        let text = operation.encode_to_vec();
        BASE64_URL_SAFE_NO_PAD.encode([hmac::sign(&key(&self.secret), &text).as_ref(), &text].concat())
    }

    /// A namespace that has failed over also takes the tokens that its other cluster made.
    pub fn unseal(&self, token: &str, registry: &NamespaceRegistry) -> Result<OperationRef> {
        let read = || {
            let bytes = BASE64_URL_SAFE_NO_PAD.decode(token).ok()?;
            let (signature, text) = bytes.split_at_checked(digest::SHA256_OUTPUT_LEN)?;
            let operation = OperationRef::decode(text).ok()?;
            let namespace = registry.by_key(NamespaceKey(operation.namespace));
            let replication = namespace.and_then(|namespace| namespace.replication.as_ref());
            // The catalog can arrive before the heartbeat that brings `peer_secret`.
            let catalog = namespace.and_then(|namespace| registry.peer_catalog(namespace));
            let known = [
                replication.map(|replication| &replication.peer_secret),
                catalog.map(|catalog| &catalog.endpoints.secret),
                Some(&self.secret),
            ];
            let mut secrets = known.into_iter().flatten().filter(|secret| !secret.is_empty());
            secrets.any(|secret| hmac::verify(&key(secret), text, signature).is_ok()).then_some(operation)
        };
        read().ok_or_else(|| Error::invalid("the callback token is not one that this cluster made"))
    }
}

fn key(secret: &[u8]) -> hmac::Key {
    hmac::Key::new(hmac::HMAC_SHA256, secret)
}

/// Gives the namespace of a worker target. The caller vouches for a URL.
fn check(cx: &Context, spec: &EndpointSpec) -> Result<NamespaceKey> {
    let name = spec.name.as_bytes();
    require!(
        matches!(name, [first, .., last] if first.is_ascii_alphabetic() && *last != b'-')
            && name.iter().all(|byte| byte.is_ascii_alphanumeric() || *byte == b'-')
            && name.len() <= NAME_BYTES_MAX,
        "spec.name must be 2 to {NAME_BYTES_MAX} letters, digits and hyphens, from a letter to a letter or digit"
    );
    require!(
        spec.description.as_ref().map_or(0, Message::encoded_len) <= DESCRIPTION_BYTES_MAX,
        "spec.description exceeds size limit of {DESCRIPTION_BYTES_MAX} bytes"
    );
    match spec.target.as_ref().and_then(|target| target.variant.as_ref()) {
        None => Err(Error::invalid("spec.target is not set")),
        Some(Variant::External(external)) => {
            super::check_url("spec.target.external.url", &external.url)?;
            Ok(NamespaceKey::ROOT)
        }
        Some(Variant::Worker(worker)) => {
            validate::name(&cx.limits, "spec.target.worker.namespace", &worker.namespace)?;
            validate::task_queue(&cx.limits, &mut Some(worker.task_queue.clone().into()))?;
            let namespace = cx.registry.by_name(&worker.namespace);
            namespace.map(|namespace| namespace.key()).map_err(|error| Error::Precondition(error.to_string()))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_secret(secret: &[u8]) -> EndpointRegistry {
        EndpointRegistry { secret: secret.to_vec(), ..EndpointRegistry::default() }
    }

    #[test]
    fn only_the_very_token_is_accepted_and_only_by_its_cluster() {
        let operation = OperationRef { workflow_id: "order-7".into(), ..OperationRef::default() };
        let registry = with_secret(b"ours");
        let nowhere = &NamespaceRegistry::default();
        let token = registry.seal(&operation);
        assert_eq!(registry.unseal(&token, nowhere), Ok(operation.clone()));
        assert!(with_secret(b"theirs").unseal(&token, nowhere).is_err());
        for index in 0..token.len() {
            let other = if &token[index..=index] == "A" { "B" } else { "A" };
            let forged = format!("{}{other}{}", &token[..index], &token[index + 1..]);
            assert!(registry.unseal(&forged, nowhere).is_err());
            assert!(registry.unseal(&token[..index], nowhere).is_err());
        }
        // Anyone could sign with no key.
        assert!(with_secret(b"").unseal(&with_secret(b"").seal(&operation), nowhere).is_err());
    }
}
