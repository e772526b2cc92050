//! What has been revoked, in a form that clusters can merge in any order and still agree on.

use std::collections::BTreeMap;

use outlast_proto::access::Credential;

use super::credentials::created_at;
use crate::Time;
pub use crate::schema::access::Revocations;

/// How many revocations of each kind are kept. An older revocation has long reached every cluster.
const KEPT_MAX: usize = 5000;

impl Revocations {
    pub fn merge(&mut self, other: &Self) {
        merge(&mut self.keys, &other.keys, KEPT_MAX);
        merge(&mut self.first_keys, &other.first_keys, usize::MAX);
        merge(&mut self.certificates, &other.certificates, KEPT_MAX);
    }

    /// Whether merging `other` would change nothing.
    pub fn includes(&self, other: &Self) -> bool {
        if self == other {
            return true;
        }
        let mut merged = self.clone();
        merged.merge(other);
        merged == *self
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

/// Keeps the later time of each name, and the `kept_max` latest names.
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
