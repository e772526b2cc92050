//! Roles, and the credentials that a cluster keeps.
//!
//! Knows nothing of methods, or of how a caller proves who it is.

mod credentials;
mod revocations;
mod secrets;

pub use credentials::{Credentials, has_expired, is_sha256};
pub use revocations::Revocations;
pub use secrets::{KEY_PREFIX, MASK, mask_callback_url, mask_secrets};

/// As the namespace of a permission: every namespace, and the cluster itself.
pub const EVERYWHERE: &str = "temporal-system";
/// The name of the key that is in the server's settings, and not in the store.
pub const FIRST_KEY: &str = "admin";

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
    /// The least role that has this right.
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
