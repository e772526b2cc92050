//! Instants and durations, and their forms on the wire.

pub use crate::schema::common::Time;
use std::ops::{Add, Sub};
use std::time::Duration;

use outlast_proto::api;

impl Time {
    /// Late in the year 9999, the last that protobuf and the SDKs can represent. Sums stop here.
    pub const MAX: Time = Time { micros: 253_402_200_000_000_000 };

    /// When `timeout` runs out, counted from now. An unset or zero timeout never does.
    pub fn deadline(self, timeout: Option<api::Duration>) -> Option<Time> {
        let timeout = span(timeout);
        (!timeout.is_zero()).then(|| self + timeout)
    }

    pub fn wire(self) -> Option<api::Timestamp> {
        let nanos = self.micros.rem_euclid(1_000_000) as i32 * 1000;
        Some(api::Timestamp { seconds: self.micros.div_euclid(1_000_000), nanos })
    }
}

impl From<api::Timestamp> for Time {
    fn from(time: api::Timestamp) -> Self {
        Self { micros: time.seconds.saturating_mul(1_000_000).saturating_add(i64::from(time.nanos / 1000)) }
    }
}

impl From<jiff::Timestamp> for Time {
    fn from(time: jiff::Timestamp) -> Self {
        Self { micros: time.as_microsecond() }
    }
}

impl From<Time> for jiff::Timestamp {
    fn from(time: Time) -> Self {
        Self::from_microsecond(time.micros).unwrap_or(if time.micros < 0 { Self::MIN } else { Self::MAX })
    }
}

/// Rounds up, so that nothing is ever due early.
impl Add<Duration> for Time {
    type Output = Time;

    fn add(self, duration: Duration) -> Time {
        let micros = i64::try_from(duration.as_nanos().div_ceil(1000)).unwrap_or(i64::MAX);
        Time { micros: self.micros.saturating_add(micros) }.min(Time::MAX)
    }
}

/// Zero if `earlier` is in fact later.
impl Sub for Time {
    type Output = Duration;

    fn sub(self, earlier: Time) -> Duration {
        Duration::from_micros(self.micros.saturating_sub(earlier.micros).max(0) as u64)
    }
}

/// An unset or negative duration is zero.
pub fn span(duration: Option<api::Duration>) -> Duration {
    match duration {
        Some(api::Duration { seconds: seconds @ 0.., nanos: nanos @ 0.. }) => {
            Duration::from_secs(seconds as u64) + Duration::from_nanos(nanos as u64)
        }
        _ => Duration::ZERO,
    }
}

pub fn wire_span(duration: Duration) -> Option<api::Duration> {
    let seconds = duration.as_secs().try_into().unwrap_or(i64::MAX);
    Some(api::Duration { seconds, nanos: duration.subsec_nanos() as i32 })
}

/// The shorter of two timeouts, where zero means unlimited.
pub(crate) fn tighter(a: Duration, b: Duration) -> Duration {
    if a.is_zero() || b.is_zero() { a.max(b) } else { a.min(b) }
}

pub(crate) fn earliest<const N: usize>(times: [Option<Time>; N]) -> Option<Time> {
    times.into_iter().flatten().min()
}
