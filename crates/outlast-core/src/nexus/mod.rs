//! Nexus: the endpoints that workflows call, and the forms that answers and links take.
//!
//! Knows nothing of HTTP or task queues. What a run does with all this is in `run/operation.rs`,
//! `run/callback.rs` and `run/attempt.rs`.

pub mod links;
mod outcome;
mod registry;

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

pub use outcome::{Outcome, Verdict, failure_with, handler_failure};
pub use registry::{Destination, EndpointRegistry, OperationRef};

use crate::{Result, require};

/// The callback URL that stands for this cluster.
pub const INSIDE: &str = "temporal://system";
pub const CALLBACK_TOKEN: &str = "temporal-callback-token";
pub const OPERATION_TOKEN: &str = "nexus-operation-token";
pub const REQUEST_TIMEOUT: &str = "request-timeout";
pub const OPERATION_TIMEOUT: &str = "operation-timeout";

const HEADER_BYTES_MAX: usize = 8192;
const URL_BYTES_MAX: usize = 4096;

/// Rounds up, so that a handler never gives up before its caller does.
pub fn timeout_header(timeout: Duration) -> String {
    format!("{}ms", timeout.as_nanos().div_ceil(1_000_000))
}

/// Puts the names in lower case.
pub(crate) fn normalise_header(field: &str, header: &mut HashMap<String, String>) -> Result<()> {
    let bytes: usize = header.iter().map(|(name, value)| name.len() + value.len()).sum();
    require!(bytes <= HEADER_BYTES_MAX, "{field} has {bytes} bytes, where {HEADER_BYTES_MAX} are allowed");
    let sorted = BTreeMap::from_iter(header.drain());
    header.extend(sorted.into_iter().map(|(name, value)| (name.to_lowercase(), value)));
    Ok(())
}

pub(crate) fn check_url(field: &str, url: &str) -> Result<()> {
    require!((1..=URL_BYTES_MAX).contains(&url.len()), "{field} must have 1 to {URL_BYTES_MAX} bytes");
    Ok(())
}
