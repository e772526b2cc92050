//! When a closed workflow, activity or batch is deleted.
//!
//! An entity that fell due while nobody served its store may be in a backup. Whoever serves that store now wants to
//! see what it holds, so the entity is kept a while longer.

use std::time::Duration;

use crate::{Context, Time};

/// An entity that is this far past its expiry was not being served: a restart does not take so long.
const OVERDUE: Duration = Duration::from_secs(3600);

/// Expiry is put off to a multiple of this, so that what closed at about the same time is deleted in one commit.
const GRAIN_MICROS: i64 = 100_000;

/// When an entity that closed at `closed_at` is to expire.
pub fn after(cx: &Context, closed_at: Time) -> Time {
    let earliest = closed_at + cx.namespace.retention();
    earliest + Duration::from_micros((-earliest.micros).rem_euclid(GRAIN_MICROS) as u64)
}

/// Gives the time that takes the place of `expires_at`.
pub fn review(cx: &Context, closed_at: Time, expires_at: Time, was_kept_again: &mut bool) -> Time {
    // A retention that has been lengthened covers what was closed already.
    let usual = closed_at + cx.namespace.retention();
    let expires_at = expires_at.max(usual);
    let unserved_for = cx.serving_since - expires_at;
    // What came with a copy is a bounded set, and a backup may be looked at twice. Anything else is kept again
    // only once, or a server that runs for an hour a day would never delete it.
    let is_kept_again = if cx.namespace.restored_at().is_some_and(|at| closed_at <= at) {
        !unserved_for.is_zero()
    } else {
        unserved_for > OVERDUE && !*was_kept_again
    };
    if is_kept_again {
        *was_kept_again = true;
        cx.now + Duration::from_secs(cx.limits.restored_retention_seconds as u64)
    } else {
        expires_at
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::namespace::{Copied, Namespace};
    use crate::{NamespaceKey, wire_span};

    const DAY: u64 = 24 * 60;
    const CLOSED: u64 = 10;
    const DUE: u64 = CLOSED + 30 * DAY;

    fn minute(number: u64) -> Time {
        Time::default() + Duration::from_mins(number)
    }

    /// All times are in minutes. `note` tells the namespace of a copy that was made after the run closed.
    fn reviewed(note: fn(&mut Namespace, Copied), expires_at: u64, serving_since: u64, now: u64) -> u64 {
        let mut namespace = Namespace::default();
        namespace.config.workflow_execution_retention_ttl = wire_span(Duration::from_mins(DUE - CLOSED));
        note(&mut namespace, Copied { at: minute(CLOSED + 1), row_ids_end: 9, started_before: None });
        let mut cx = Context::new(minute(now), 0, Arc::default(), Arc::default(), NamespaceKey::ROOT);
        cx.namespace = namespace.into();
        cx.serving_since = minute(serving_since);
        let mut was_kept_again = expires_at != DUE;
        (review(&cx, minute(CLOSED), minute(expires_at), &mut was_kept_again) - minute(0)).as_secs() / 60
    }

    #[test]
    fn what_closes_together_expires_together_and_never_early() {
        let mut cx = Context::new(minute(0), 0, Arc::default(), Arc::default(), NamespaceKey::ROOT);
        let mut namespace = Namespace::default();
        namespace.config.workflow_execution_retention_ttl = wire_span(Duration::from_secs(1));
        cx.namespace = namespace.into();
        let expiries = [0, 1, 99_999, 100_000, 100_001].map(|micros| after(&cx, Time { micros }).micros);
        assert_eq!(expiries, [1_000_000, 1_100_000, 1_100_000, 1_100_000, 1_200_000]);
    }

    #[test]
    fn expiry_is_not_put_off_by_a_server_that_was_serving() {
        for note in [|_: &mut _, _| {}, Namespace::note_copied, Namespace::note_database_failover] {
            assert_eq!(reviewed(note, DUE, DUE - 1, DUE + 9 * DAY), DUE);
        }
    }

    #[test]
    fn expiry_is_put_off_once_in_a_store_that_is_no_copy() {
        for note in [|_: &mut _, _| {}, Namespace::note_database_failover] {
            assert_eq!(reviewed(note, DUE, DUE + 59, DUE + 90), DUE);
            let again = reviewed(note, DUE, DUE + 61, DUE + 90);
            assert_eq!(again, DUE + 90 + DAY);
            assert_eq!(reviewed(note, again, again + 9 * DAY, again + 9 * DAY), again);
        }
    }

    #[test]
    fn expiry_is_put_off_though_retention_has_been_shortened() {
        let mut cx = Context::new(minute(DUE + 90), 0, Arc::default(), Arc::default(), NamespaceKey::ROOT);
        let mut namespace = Namespace::default();
        namespace.config.workflow_execution_retention_ttl = wire_span(Duration::from_mins(7 * DAY));
        cx.namespace = namespace.into();
        cx.serving_since = cx.now;
        let mut was_kept_again = false;
        assert_eq!(review(&cx, minute(CLOSED), minute(DUE), &mut was_kept_again), minute(DUE + 90 + DAY));
        assert!(was_kept_again);
    }

    #[test]
    fn expiry_is_put_off_each_time_that_a_copy_has_lain_unserved() {
        let again = reviewed(Namespace::note_copied, DUE, DUE + 1, DUE + 1);
        assert_eq!(again, DUE + 1 + DAY);
        assert_eq!(reviewed(Namespace::note_copied, again, again + 1, again + 1), again + 1 + DAY);
        assert_eq!(reviewed(Namespace::note_copied, again, DUE + 1, again + 1), again);
    }
}
