//! Outlast's own method for API keys and client certificates.

use prost::Message;

use crate::api::{Duration, Timestamp};

/// Who may call, and with what rights.
#[derive(Clone, PartialEq, Message)]
pub struct Credential {
    #[prost(string, tag = 1)]
    pub name: String,
    /// Each is `NAMESPACE:ROLE`.
    #[prost(string, repeated, tag = 2)]
    pub permissions: Vec<String>,
    /// Of the API key, in hex. Empty for client certificates that have `name` as their common name.
    #[prost(string, tag = 3)]
    pub key_sha256: String,
    /// Set by the server.
    #[prost(message, optional, tag = 4)]
    pub created_at: Option<Timestamp>,
    #[prost(message, optional, tag = 5)]
    pub expires_at: Option<Timestamp>,
    /// Set by the server. The credential is in a copy of a store, and may since have been revoked in the original.
    #[prost(bool, tag = 6)]
    pub is_suspended: bool,
}

/// A new key for a name that has one, with the same permissions.
#[derive(Clone, PartialEq, Message)]
pub struct Rotation {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(string, tag = 2)]
    pub key_sha256: String,
    /// Left out, the new key lasts as long as the last one was meant to.
    #[prost(message, optional, tag = 3)]
    pub expires_at: Option<Timestamp>,
    /// How long the old keys go on working.
    #[prost(message, optional, tag = 4)]
    pub overlap: Option<Duration>,
}

/// Makes the changes that it names, if any, and lists what there is.
#[derive(Clone, PartialEq, Message)]
pub struct CredentialsRequest {
    #[prost(message, optional, tag = 1)]
    pub add: Option<Credential>,
    /// A name.
    #[prost(string, optional, tag = 2)]
    pub revoke: Option<String>,
    #[prost(message, optional, tag = 3)]
    pub rotate: Option<Rotation>,
    /// Names that are to be suspended no longer.
    #[prost(string, repeated, tag = 4)]
    pub resume: Vec<String>,
    #[prost(bool, tag = 5)]
    pub resumes_all: bool,
}

crate::own_requests!(CredentialsRequest);

#[derive(Clone, PartialEq, Message)]
pub struct CredentialsResponse {
    #[prost(message, repeated, tag = 1)]
    pub credentials: Vec<Credential>,
    /// For each other cluster that could not be told of a revocation, its name and the cause.
    #[prost(string, repeated, tag = 2)]
    pub peer_failures: Vec<String>,
    /// The clusters on which the revoked name has another key, which still works there.
    #[prost(string, repeated, tag = 3)]
    pub peers_with_namesake: Vec<String>,
}
