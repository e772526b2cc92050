//! Rates: keeping to one, and measuring one.

use std::time::Duration;

use tokio::time::Instant;

/// About how far back a measured rate looks.
pub const PERIOD: Duration = Duration::from_secs(30);
/// Tasks a second. The Go SDK sends this for no limit, and Temporal shows it for none.
pub const UNLIMITED_RATE: f64 = 100_000.0;
/// Also stands for never.
const WAIT_MAX: Duration = Duration::from_secs(60);

/// A token bucket that holds a second's worth. It keeps no rate, so a new one applies at once.
#[derive(Clone, Copy)]
pub struct Bucket {
    /// How many tokens it lacked at that instant.
    spent: f64,
    at: Instant,
}

impl Bucket {
    pub fn full(now: Instant) -> Self {
        Self { spent: 0.0, at: now }
    }

    fn spent(&self, rate: f64, now: Instant) -> f64 {
        (self.spent.min(rate.max(1.0)) - (now - self.at).as_secs_f64() * rate).max(0.0)
    }

    /// When to ask again, if there is no token now.
    pub fn wait(&self, rate: f64, now: Instant) -> Option<Instant> {
        let lacking = self.spent(rate, now) + 1.0 - rate.max(1.0);
        let wait = Duration::try_from_secs_f64(lacking / rate).map_or(WAIT_MAX, |wait| wait.min(WAIT_MAX));
        (lacking > 0.0 || rate == 0.0).then(|| now + wait + Duration::from_micros(1))
    }

    pub fn spend(&mut self, rate: f64, now: Instant) {
        *self = Self { spent: self.spent(rate, now) + 1.0, at: now };
    }

    pub fn last_spent_at(&self) -> Instant {
        self.at
    }
}

/// Events a second, with older ones fading away.
#[derive(Default)]
pub struct Meter(Option<(f64, Instant)>);

impl Meter {
    pub fn rate(&self, now: Instant) -> f64 {
        self.0.map_or(0.0, |(rate, at)| rate * (-(now - at).div_duration_f64(PERIOD)).exp())
    }

    pub fn mark(&mut self, now: Instant) {
        self.0 = Some((self.rate(now) + 1.0 / PERIOD.as_secs_f64(), now));
    }
}
