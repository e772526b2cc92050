//! Nexus over HTTP: calls to outside handlers, and the protocol's forms of payloads and failures.
//!
//! Calls between namespaces never come this way.

mod client;
pub mod content;
pub mod failures;

pub use client::NexusClient;

/// The header that says how an operation has ended.
pub const STATE: &str = "nexus-operation-state";
