//! What has been revoked, in a form that clusters can merge in any order and still agree on.

use std::collections::BTreeMap;

use outlast_proto::access::Credential;
use prost::Message;

use super::credentials::created_at;
use crate::Time;

/// Of each kind. An older revocation has long reached every cluster.
const KEPT_MAX: usize = 5000;

/// With the time of each revocation.
#[derive(Clone, PartialEq, Message)]
pub struct Revocations {
    /// By SHA-256.
    #[prost(btree_map = "string, message", tag = 1)]
    pub(super) keys: BTreeMap<String, Time>,
    /// By SHA-256. None is ever dropped, since a server's settings may still name it.
    #[prost(btree_map = "string, message", tag = 2)]
    pub(super) first_keys: BTreeMap<String, Time>,
    /// By common name. Unlike a key, a name can be given access again later.
    #[prost(btree_map = "string, message", tag = 3)]
    pub(super) certificates: BTreeMap<String, Time>,
}

impl Revocations {
    pub fn merge(&mut self, other: &Self) {
        merge(&mut self.keys, &other.keys, KEPT_MAX);
        merge(&mut self.first_keys, &other.first_keys, usize::MAX);
        merge(&mut self.certificates, &other.certificates, KEPT_MAX);
    }

    /// Whether merging `other` would change nothing.
    pub fn includes(&self, other: &Self) -> bool {
        self == other || {
            let mut merged = self.clone();
            merged.merge(other);
            merged == *self
        }
    }

    pub fn covers(&self, credential: &Credential) -> bool {
        if !credential.key_sha256.is_empty() {
            return self.has_key(&credential.key_sha256);
        }
        self.certificates.get(&credential.name).is_some_and(|at| created_at(credential) <= *at)
    }

    pub(super) fn has_key(&self, sha256: &str) -> bool {
        self.keys.contains_key(sha256) || self.first_keys.contains_key(sha256)
    }
}

fn merge(own: &mut BTreeMap<String, Time>, other: &BTreeMap<String, Time>, kept_max: usize) {
    for (name, at) in other {
        let latest = own.entry(name.clone()).or_insert(*at);
        *latest = (*latest).max(*at);
    }
    if own.len() > kept_max {
        let mut by_time = Vec::from_iter(std::mem::take(own).into_iter().map(|(name, at)| (at, name)));
        by_time.sort();
        own.extend(by_time.into_iter().rev().take(kept_max).map(|(at, name)| (name, at)));
    }
}
