//! The API keys and certificate names that a cluster admits.
//!
//! `first` is always the first key, if the server has one. It lives in the server's settings, so only its
//! revocation or resumption is stored.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::time::Duration;

use outlast_proto::access::{Credential, Rotation};
use prost::Message;

use super::{FIRST_KEY, Revocations, parse};
pub use crate::schema::access::Credentials;
use crate::{Error, Result, Time, require, span};

const CREDENTIALS_MAX: usize = 2000;
const NAME_BYTES_MAX: usize = 256;
const CREDENTIAL_BYTES_MAX: usize = 4096;

impl Credentials {
    pub fn of_key(&self, sha256: &str, first: Option<&Credential>) -> Option<Cow<'_, Credential>> {
        match self.by_key_sha256.get(sha256) {
            Some(stored) => (!stored.permissions.is_empty()).then_some(Cow::Borrowed(stored)),
            None => self.first_key(first.filter(|first| first.key_sha256 == sha256)?).map(Cow::Owned),
        }
    }

    pub fn of_certificate(&self, common_name: &str) -> Option<&Credential> {
        self.by_common_name.get(common_name)
    }

    /// The first key as this store sees it, unless it has been revoked.
    fn first_key(&self, first: &Credential) -> Option<Credential> {
        let is_suspended = self.suspended_at.is_some_and(|at| created_at(first) <= at)
            && self.resumed_first_key != first.key_sha256;
        (!self.has_seen_key(&first.key_sha256)).then(|| Credential { is_suspended, ..first.clone() })
    }

    fn has_seen_key(&self, sha256: &str) -> bool {
        self.by_key_sha256.contains_key(sha256) || self.revocations.has_key(sha256)
    }

    /// Leaves out a revoked first key, which format 1 kept as a credential with no permissions.
    fn stored(&mut self) -> impl Iterator<Item = &mut Credential> {
        let all = self.by_key_sha256.values_mut().chain(self.by_common_name.values_mut());
        all.filter(|credential| !credential.permissions.is_empty())
    }

    /// Sorted by name, and then from the oldest.
    pub fn list(&self, first: Option<&Credential>) -> Vec<Credential> {
        let stored = self.by_key_sha256.values().chain(self.by_common_name.values());
        let mut all = Vec::from_iter(stored.filter(|credential| !credential.permissions.is_empty()).cloned());
        all.extend(first.and_then(|first| self.first_key(first)));
        all.sort_by(|a, b| (&a.name, created_at(a)).cmp(&(&b.name, created_at(b))));
        all
    }

    /// The credentials of that name, from the oldest. There is at least one.
    fn named(&self, name: &str, first: Option<&Credential>) -> Result<Vec<Credential>> {
        let found = Vec::from_iter(self.list(first).into_iter().filter(|credential| credential.name == name));
        if found.is_empty() { Err(unknown(name)) } else { Ok(found) }
    }

    /// Adding the very same credential again does nothing.
    pub fn add(&mut self, new: Credential, now: Time) -> Result<()> {
        let Credential { name, permissions, .. } = &new;
        require!(
            (1..=NAME_BYTES_MAX).contains(&name.len()) && !name.contains(char::is_control),
            "a name has 1 to {NAME_BYTES_MAX} bytes, and no control characters"
        );
        require!(name != FIRST_KEY, "the name {FIRST_KEY} is kept for the key in the server's settings");
        require!(!permissions.is_empty(), "permissions is empty");
        require!(
            new.encoded_len() <= CREDENTIAL_BYTES_MAX,
            "permissions exceeds {CREDENTIAL_BYTES_MAX} bytes"
        );
        for permission in permissions {
            require!(
                parse(permission).is_some(),
                "{permission:?} is not NAMESPACE:ROLE, with the role read, worker, write, admin or metrics"
            );
        }
        if let Ok(existing) = self.named(name, None) {
            let is_same = |old: &Credential| *old == Credential { created_at: old.created_at, ..new.clone() };
            require!(
                existing.iter().any(is_same),
                "{name:?} exists already; rotate, resume or revoke it, or choose another name"
            );
            return Ok(());
        }
        // Whatever the clocks say, a name that is admitted again must come after its revocation.
        let revoked_at = self.revocations.certificates.get(name);
        let created_at = revoked_at.map_or(now, |at| now.max(*at + Duration::from_micros(1)));
        self.insert(Credential { created_at: created_at.wire(), is_suspended: false, ..new }, now)
    }

    fn insert(&mut self, new: Credential, now: Time) -> Result<()> {
        require!(!has_expired(&new, now), "expires_at is in the past");
        require!(
            self.stored().count() < CREDENTIALS_MAX,
            "there are {CREDENTIALS_MAX} credentials, which is the limit"
        );
        if new.key_sha256.is_empty() {
            self.by_common_name.insert(new.name.clone(), new);
        } else {
            require!(is_sha256(&new.key_sha256), "key_sha256 is not 64 lower-case hex digits");
            require!(!self.has_seen_key(&new.key_sha256), "that key has been used already");
            self.by_key_sha256.insert(new.key_sha256.clone(), new);
        }
        Ok(())
    }

    /// Rotating to the same key again does nothing.
    pub fn rotate(&mut self, rotation: Rotation, now: Time) -> Result<()> {
        let Rotation { name, key_sha256, expires_at, overlap } = rotation;
        require!(name != FIRST_KEY, "the key {FIRST_KEY} is in the server's settings; replace it there");
        require!(!key_sha256.is_empty(), "key_sha256 is not set");
        let old_keys = self.named(&name, None)?;
        let latest = old_keys.last().expect("a name has a credential");
        require!(!latest.key_sha256.is_empty(), "{name:?} has no key; it is the name in client certificates");
        if latest.key_sha256 == key_sha256 {
            return Ok(());
        }
        let overlap_ends_at = now + span(overlap);
        for old in &old_keys {
            let ends_at = old.expires_at.map_or(overlap_ends_at, |at| overlap_ends_at.min(at.into()));
            // A suspended key may have been revoked since the backup, so resuming its name must not revive it.
            if ends_at <= now || old.is_suspended {
                self.end(old, now);
            } else {
                let shortened = Credential { expires_at: ends_at.wire(), ..old.clone() };
                self.by_key_sha256.insert(old.key_sha256.clone(), shortened);
            }
        }
        let lifetime = latest.expires_at.map(|at| Time::from(at) - created_at(latest));
        let new = Credential {
            name,
            permissions: latest.permissions.clone(),
            key_sha256,
            created_at: now.max(created_at(latest) + Duration::from_micros(1)).wire(),
            expires_at: expires_at.or(lifetime.and_then(|lifetime| (now + lifetime).wire())),
            is_suspended: false,
        };
        self.insert(new, now)
    }

    /// Ends every key of that name.
    pub fn revoke(&mut self, name: &str, first: Option<&Credential>, now: Time) -> Result<()> {
        for credential in self.named(name, first)? {
            self.end(&credential, now);
        }
        Ok(())
    }

    fn end(&mut self, credential: &Credential, now: Time) {
        let mut revocation = Revocations::default();
        let at = now.max(created_at(credential));
        match (credential.name.as_str(), credential.key_sha256.as_str()) {
            (common_name, "") => revocation.certificates.insert(common_name.to_owned(), at),
            (FIRST_KEY, sha256) => revocation.first_keys.insert(sha256.to_owned(), at),
            (_, sha256) => revocation.keys.insert(sha256.to_owned(), at),
        };
        self.apply(&revocation);
    }

    pub fn revocations(&self) -> &Revocations {
        &self.revocations
    }

    /// Takes revocations that were made here or on another cluster.
    pub fn apply(&mut self, revocations: &Revocations) {
        self.by_key_sha256.retain(|_, key| key.permissions.is_empty() || !revocations.covers(key));
        self.by_common_name.retain(|_, certificate| !revocations.covers(certificate));
        self.revocations.merge(revocations);
    }

    /// The store is a copy, and will not hear of what is revoked in the original from `now` on. Returns how many
    /// credentials it has.
    pub fn suspend_all(&mut self, now: Time) -> usize {
        self.suspended_at = Some(now);
        self.resumed_first_key = String::new();
        for credential in self.stored() {
            credential.is_suspended = true;
        }
        self.stored().count()
    }

    pub fn resume(&mut self, names: &[String], first: Option<&Credential>) -> Result<()> {
        let known = BTreeSet::from_iter(self.list(first).into_iter().map(|credential| credential.name));
        if let Some(name) = names.iter().find(|name| !known.contains(*name)) {
            return Err(unknown(name));
        }
        for credential in self.stored().filter(|credential| names.contains(&credential.name)) {
            credential.is_suspended = false;
        }
        if let Some(first) = first.filter(|first| names.contains(&first.name)) {
            self.resumed_first_key.clone_from(&first.key_sha256);
        }
        Ok(())
    }
}

fn unknown(name: &str) -> Error {
    Error::NotFound(format!("no credential is named {name:?}"))
}

/// A credential of unknown age counts as older than anything.
pub(super) fn created_at(credential: &Credential) -> Time {
    credential.created_at.map(Time::from).unwrap_or_default()
}

pub fn has_expired(credential: &Credential, now: Time) -> bool {
    credential.expires_at.is_some_and(|at| Time::from(at) <= now)
}

pub fn is_sha256(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}
