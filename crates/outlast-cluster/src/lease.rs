//! The shards that a node holds, and until when no other node can have taken them.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use outlast_core::{Shards, Time};
use outlast_store::NodeId;
use tokio::time::Instant;

pub struct Lease {
    pub node: NodeId,
    pub shards: Shards,
    /// By the monotonic clock, which stands still while the machine is suspended.
    good_until: Instant,
    /// By the wall clock, which may be set back. So the lease ends when either clock says that it has.
    good_until_by_clock: Time,
    /// Only a renewal clears this, since that is when the node looks for the changes that it missed.
    has_ended: AtomicBool,
}

impl Lease {
    /// The lease is not good until it is renewed.
    pub fn new(node: NodeId, shards: Shards) -> Self {
        Self {
            node,
            shards,
            good_until: Instant::now(),
            good_until_by_clock: Time::default(),
            has_ended: AtomicBool::new(true),
        }
    }

    pub fn renew(&mut self, asked_at: Instant, asked_by_clock: Time, lasts: Duration) {
        self.good_until = asked_at + lasts;
        self.good_until_by_clock = asked_by_clock + lasts;
        self.has_ended = AtomicBool::new(false);
    }

    pub fn is_good(&self, now_by_clock: Time) -> bool {
        if Instant::now() >= self.good_until || now_by_clock >= self.good_until_by_clock {
            self.has_ended.store(true, Relaxed);
        }
        !self.has_ended.load(Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_ends_by_either_clock() {
        let mut lease = Lease::new(1, Shards::all());
        let then = Time::default();
        let term = Duration::from_secs(600);
        assert!(!lease.is_good(then));
        lease.renew(Instant::now(), then, term);
        assert!(lease.is_good(then + term / 2));
        // The machine was suspended, and then its clock is set back.
        assert!(!lease.is_good(then + term) && !lease.is_good(then));

        lease.renew(Instant::now(), then + term, Duration::ZERO);
        assert!(!lease.is_good(then));
        lease.renew(Instant::now(), then + term, term);
        assert!(lease.is_good(then + term));
    }
}
