//! Outlast's own method for API keys and client certificates.

use prost::Message;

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
}

/// Makes the changes that it names, if any, and lists what there is.
#[derive(Clone, PartialEq, Message)]
pub struct CredentialsRequest {
    #[prost(message, optional, tag = 1)]
    pub add: Option<Credential>,
    /// A name.
    #[prost(string, optional, tag = 2)]
    pub revoke: Option<String>,
}

crate::own_requests!(CredentialsRequest);

#[derive(Clone, PartialEq, Message)]
pub struct CredentialsResponse {
    #[prost(message, repeated, tag = 1)]
    pub credentials: Vec<Credential>,
}
