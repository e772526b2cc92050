//! Outlast's own method for API keys and client certificates.

pub use crate::v1::{Credential, CredentialsRequest, CredentialsResponse, Rotation};

crate::own_requests!(CredentialsRequest);
