//! When a closed workflow, activity or batch is deleted.
//!
//! One that is found long overdue was in a store that nobody served, such as a backup. Whoever serves that
//! store now wants to see what it holds, so the retention starts over.

use std::time::Duration;

use crate::{Context, Time};

/// A server that is running is never this late.
const OVERDUE: Duration = Duration::from_secs(3600);
/// What came with a copy of a store is known to have lain unserved.
const OVERDUE_IN_A_COPY: Duration = Duration::from_millis(500);

/// Gives the time that takes the place of `expires_at`.
pub fn review(cx: &Context, closed_at: Time, expires_at: Time) -> Time {
    // A retention that has been lengthened covers what was closed already.
    let usual = closed_at + cx.namespace.retention();
    let came_with_copy =
        cx.namespace.copied.as_ref().is_some_and(|copied| copied.keys_end > 0 && closed_at <= copied.at);
    // Those that were kept together fall due together, and may then be late with no copy to blame.
    let was_kept_again = expires_at > usual;
    let overdue = if came_with_copy && !was_kept_again { OVERDUE_IN_A_COPY } else { OVERDUE };
    let expires_at = expires_at.max(usual);
    if cx.now > expires_at + overdue {
        cx.now
            + cx.namespace.retention().max(Duration::from_secs(cx.limits.restored_retention_seconds as u64))
    } else {
        expires_at
    }
}
