//! Rates: keeping to one, and measuring one.

use std::time::Duration;

use tokio::time::Instant;

/// About how far back a measured rate looks.
pub const PERIOD: Duration = Duration::from_secs(PERIOD_SECONDS);
const PERIOD_SECONDS: u64 = 30;
/// Tasks a second. The Go SDK sends this for no limit, and Temporal shows it for none.
pub const UNLIMITED_RATE: f64 = 100_000.0;
/// A bucket is asked again after this long, even if its rate is zero.
const WAIT_MAX: Duration = Duration::from_secs(60);
/// So that rounding does not wake a queue just before its token is there.
const WAIT_MARGIN: Duration = Duration::from_micros(1);

/// A token bucket. It keeps no rate, so a new rate applies at once.
#[derive(Clone, Copy)]
pub struct Bucket {
    /// How many tokens the bucket lacked at `last_spent_at`.
    spent: f64,
    last_spent_at: Instant,
}

/// A bucket holds a second's worth of tokens, and at least one.
fn bucket_size(rate: f64) -> f64 {
    rate.max(1.0)
}

impl Bucket {
    pub fn full(now: Instant) -> Self {
        Self { spent: 0.0, last_spent_at: now }
    }

    /// How many tokens the bucket lacks now.
    fn spent(&self, rate: f64, now: Instant) -> f64 {
        let refilled = (now - self.last_spent_at).as_secs_f64() * rate;
        (self.spent.min(bucket_size(rate)) - refilled).max(0.0)
    }

    /// When to ask again, if there is no token now.
    pub fn empty_until(&self, rate: f64, now: Instant) -> Option<Instant> {
        let shortfall = self.spent(rate, now) + 1.0 - bucket_size(rate);
        let is_empty = shortfall > 0.0 || rate == 0.0;
        is_empty.then(|| {
            let wait = Duration::try_from_secs_f64(shortfall / rate).unwrap_or(WAIT_MAX);
            now + wait.min(WAIT_MAX) + WAIT_MARGIN
        })
    }

    pub fn spend(&mut self, rate: f64, now: Instant) {
        *self = Self { spent: self.spent(rate, now) + 1.0, last_spent_at: now };
    }

    pub fn last_spent_at(&self) -> Instant {
        self.last_spent_at
    }
}

/// Events a second, as an average in which older events fade exponentially. It looks back about `SECONDS`.
#[derive(Default)]
pub struct Meter<const SECONDS: u64 = PERIOD_SECONDS> {
    /// The rate just after the last event, and when that was.
    last: Option<(f64, Instant)>,
}

impl<const SECONDS: u64> Meter<SECONDS> {
    pub fn rate(&self, now: Instant) -> f64 {
        let Some((rate, at)) = self.last else { return 0.0 };
        let periods = (now - at).as_secs_f64() / SECONDS as f64;
        rate * (-periods).exp()
    }

    pub fn mark(&mut self, events: u32, now: Instant) {
        self.last = Some((self.rate(now) + f64::from(events) / SECONDS as f64, now));
    }
}
