//! Roles, and the credentials that a cluster keeps.
//!
//! Knows nothing of methods, or of how a caller proves who it is.

use std::collections::BTreeMap;

use outlast_proto::access::Credential;
use prost::Message;

use crate::{Error, Result, require};

/// As the namespace of a permission: every namespace, and the cluster itself.
pub const EVERYWHERE: &str = "temporal-system";
/// The name of the key that is in the server's settings, and not in the store.
pub const FIRST_KEY: &str = "admin";
const CREDENTIALS_MAX: usize = 2000;
const NAME_BYTES_MAX: usize = 256;
const CREDENTIAL_BYTES_MAX: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Right {
    Scrape,
    /// What readers and workers both need: a namespace's description, and a run's history.
    Look,
    Read,
    Work,
    Write,
    Administer,
}

const ROLES: &[(&str, &[Right])] = {
    use Right::*;
    &[
        ("metrics", &[Scrape]),
        ("read", &[Scrape, Look, Read]),
        ("worker", &[Look, Work]),
        ("write", &[Scrape, Look, Read, Work, Write]),
        ("admin", &[Scrape, Look, Read, Work, Write, Administer]),
    ]
};

impl Right {
    /// The least role that has it.
    pub fn role(self) -> &'static str {
        ROLES.iter().find(|(_, rights)| rights.contains(&self)).map_or("admin", |(role, _)| role)
    }

    /// A permission that makes no sense grants nothing: a JWT may carry those of other services.
    pub fn is_granted(self, permissions: &[String], namespace: &str) -> bool {
        let mut grants = permissions.iter().filter_map(|permission| parse(permission));
        grants.any(|(scope, rights)| (scope == namespace || scope == EVERYWHERE) && rights.contains(&self))
    }
}

fn parse(permission: &str) -> Option<(&str, &'static [Right])> {
    let (scope, role) = permission.rsplit_once(':').filter(|(scope, _)| !scope.is_empty())?;
    ROLES.iter().find(|(name, _)| name.eq_ignore_ascii_case(role)).map(|(_, rights)| (scope, *rights))
}

/// The first key is here only once it is revoked, as a credential with no permissions.
#[derive(Clone, PartialEq, Message)]
pub struct Credentials {
    #[prost(btree_map = "string, message", tag = 1)]
    by_key_sha256: BTreeMap<String, Credential>,
    #[prost(btree_map = "string, message", tag = 2)]
    by_common_name: BTreeMap<String, Credential>,
}

impl Credentials {
    /// `first` is the first key, if the server has one.
    pub fn of_key<'a>(&'a self, sha256: &str, first: Option<&'a Credential>) -> Option<&'a Credential> {
        let found = self.by_key_sha256.get(sha256).or(first.filter(|first| first.key_sha256 == sha256));
        found.filter(|credential| !credential.permissions.is_empty())
    }

    pub fn of_certificate(&self, common_name: &str) -> Option<&Credential> {
        self.by_common_name.get(common_name)
    }

    pub fn list(&self, first: Option<&Credential>) -> Vec<Credential> {
        let first = first.filter(|first| !self.by_key_sha256.contains_key(&first.key_sha256));
        let all = self.by_key_sha256.values().chain(self.by_common_name.values()).chain(first);
        let mut all = Vec::from_iter(all.filter(|credential| !credential.permissions.is_empty()).cloned());
        all.sort_by(|a, b| a.name.cmp(&b.name));
        all
    }

    /// Adding the very same again does nothing.
    pub fn add(&mut self, new: Credential) -> Result<()> {
        let Credential { name, permissions, key_sha256 } = &new;
        require!(
            (1..=NAME_BYTES_MAX).contains(&name.len()) && !name.contains(char::is_control),
            "a name has 1 to {NAME_BYTES_MAX} bytes, and no control characters"
        );
        require!(name != FIRST_KEY, "the name {FIRST_KEY} is kept for the key in the server's settings");
        require!(
            key_sha256.is_empty() || is_sha256(key_sha256),
            "key_sha256 is not 64 lower-case hex digits"
        );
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
        let all = self.list(None);
        if let Some(old) = all.iter().find(|old| old.name == *name) {
            require!(*old == new, "{name:?} exists already; revoke it first, or choose another name");
            return Ok(());
        }
        require!(!self.by_key_sha256.contains_key(key_sha256), "that key has been used already");
        require!(all.len() < CREDENTIALS_MAX, "there are {CREDENTIALS_MAX} credentials, which is the limit");
        match key_sha256.is_empty() {
            true => self.by_common_name.insert(name.clone(), new),
            false => self.by_key_sha256.insert(key_sha256.clone(), new),
        };
        Ok(())
    }

    pub fn revoke(&mut self, name: &str, first: Option<&Credential>) -> Result<()> {
        let found = self.list(first).into_iter().find(|credential| credential.name == name);
        let found = found.ok_or_else(|| Error::NotFound(format!("no credential is named {name:?}")))?;
        self.by_common_name.remove(name);
        self.by_key_sha256.remove(&found.key_sha256);
        if name == FIRST_KEY {
            self.by_key_sha256.insert(found.key_sha256.clone(), Credential { permissions: vec![], ..found });
        }
        Ok(())
    }
}

pub fn is_sha256(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}
