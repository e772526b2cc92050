//! The slots that a node holds, and until when no other node can have taken them.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use outlast_core::{Slots, Time};
use outlast_store::NodeId;
use tokio::time::Instant;

pub struct Tenure {
    pub node: NodeId,
    pub slots: Slots,
    good_until: Instant,
    /// The monotonic clock stands still while a machine is suspended, and the wall clock may be set back.
    good_until_by_clock: Time,
    /// Only a renewal makes it good again, since that is when the node looks for the news that it missed.
    has_ended: AtomicBool,
}

impl Tenure {
    /// It is not good until it is renewed.
    pub fn new(node: NodeId, slots: Slots) -> Self {
        Self {
            node,
            slots,
            good_until: Instant::now(),
            good_until_by_clock: Time::default(),
            has_ended: true.into(),
        }
    }

    pub fn renew(&mut self, asked_at: Instant, asked_by_clock: Time, lasts: Duration) {
        (self.good_until, self.good_until_by_clock) = (asked_at + lasts, asked_by_clock + lasts);
        self.has_ended = false.into();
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
    fn a_tenure_ends_by_either_clock() {
        let (mut tenure, then, term) =
            (Tenure::new(1, Slots::all()), Time::default(), Duration::from_secs(600));
        assert!(!tenure.is_good(then));
        tenure.renew(Instant::now(), then, term);
        assert!(tenure.is_good(then + term / 2));
        // The machine was suspended, and then its clock is set back.
        assert!(!tenure.is_good(then + term) && !tenure.is_good(then));

        tenure.renew(Instant::now(), then + term, Duration::ZERO);
        assert!(!tenure.is_good(then));
        tenure.renew(Instant::now(), then + term, term);
        assert!(tenure.is_good(then + term));
    }
}
