//! How long background work waits before it tries an entity again.

use std::time::Duration;

use outlast_core::Error;

/// Damage does not go away by itself, so a damaged entity is left alone for longer.
pub fn pause_after(error: &Error) -> Duration {
    match error {
        Error::Damaged(_) | Error::Internal(_) => Duration::from_secs(60),
        _ => Duration::from_secs(1),
    }
}
