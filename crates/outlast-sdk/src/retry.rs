//! How often, and how soon, failed work runs again.

use std::time::Duration;

use crate::{Error, api};

/// A retry policy. The default tries for ever, with delays that double from 1 s up to 100 s.
#[derive(Clone, Debug)]
#[must_use]
pub struct Retry {
    attempts_max: Option<u32>,
    first_delay: Duration,
    delay_max: Duration,
    factor: f64,
    non_retryable_types: Vec<String>,
}

impl Default for Retry {
    fn default() -> Self {
        let first_delay = Duration::from_secs(1);
        let delay_max = Duration::from_secs(100);
        Self { attempts_max: None, first_delay, delay_max, factor: 2.0, non_retryable_types: Vec::new() }
    }
}

impl Retry {
    /// At most this many attempts, the first included. There is always one.
    pub fn attempts(count: u32) -> Self {
        Self { attempts_max: Some(count.max(1)), ..Self::default() }
    }

    /// Waits `first` before the second attempt, and never longer than `max`.
    pub fn delays(self, first: Duration, max: Duration) -> Self {
        Self { first_delay: first, delay_max: max.max(first), ..self }
    }

    /// Multiplies each delay by this, which is at least 1, to give the next.
    pub fn factor(self, factor: f64) -> Self {
        Self { factor: factor.max(1.0), ..self }
    }

    /// Gives up on an error with this [type name](Error::type_name).
    pub fn except(mut self, type_name: &str) -> Self {
        self.non_retryable_types.push(type_name.into());
        self
    }

    pub(crate) fn to_policy(&self) -> Option<api::RetryPolicy> {
        Some(api::RetryPolicy {
            initial_interval: api::duration(self.first_delay),
            backoff_coefficient: self.factor,
            maximum_interval: api::duration(self.delay_max),
            maximum_attempts: self.attempts_max.map_or(0, |count| count.try_into().unwrap_or(i32::MAX)),
            non_retryable_error_types: self.non_retryable_types.clone(),
        })
    }

    /// The server's rule, for the local activities that it never sees.
    pub(crate) fn delay_after(&self, attempt: u32, error: &Error) -> Option<Duration> {
        let info = error.application_info();
        let is_final =
            info.is_some_and(|info| info.non_retryable || self.non_retryable_types.contains(&info.r#type));
        if is_final || self.attempts_max.is_some_and(|max| attempt >= max) {
            return None;
        }
        let grown_s = self.first_delay.as_secs_f64() * self.factor.powf(f64::from(attempt - 1));
        let grown = Duration::try_from_secs_f64(grown_s).unwrap_or(Duration::MAX).min(self.delay_max);
        Some(info.and_then(|info| api::duration_if_set(info.next_retry_delay)).unwrap_or(grown))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check(retry: Retry, error: Error, delays_s: &[u64]) {
        let delays = (1..).map_while(|attempt| retry.delay_after(attempt, &error));
        assert_eq!(delays.map(|delay| delay.as_secs()).collect::<Vec<_>>(), delays_s);
    }

    #[test]
    fn delays_follow_the_policy_and_the_error() {
        let seconds = Duration::from_secs;
        let error = || Error::new("no");
        check(Retry::attempts(5).delays(seconds(1), seconds(5)).factor(3.0), error(), &[1, 3, 5, 5]);
        check(Retry::attempts(3), error().retry_after(seconds(500)), &[500, 500]);
        check(Retry::default(), error().non_retryable(), &[]);
        check(Retry::default().except("u8"), Error::typed(1u8), &[]);
    }
}
