//! Decides whether and when a failed activity or workflow runs again.

use std::time::Duration;

use outlast_proto::api::{Failure, FailureInfo, RetryPolicy, RetryState, TimeoutType};

use crate::validate::{self, DURATION_MAX};
use crate::{Result, Time, require, span, wire_span};

/// Fills in the defaults, and refuses what makes no sense.
pub fn normalise(policy: &mut RetryPolicy) -> Result<()> {
    let mut initial = validate::duration("retry_policy.initial_interval", policy.initial_interval)?;
    let mut maximum = validate::duration("retry_policy.maximum_interval", policy.maximum_interval)?;
    if initial.is_zero() {
        initial = Duration::from_secs(1);
    }
    if maximum.is_zero() {
        maximum = (initial * 100).min(DURATION_MAX);
    }
    if policy.backoff_coefficient == 0.0 {
        policy.backoff_coefficient = 2.0;
    }
    policy.initial_interval = wire_span(initial);
    policy.maximum_interval = wire_span(maximum);
    require!(policy.maximum_attempts >= 0, "retry_policy.maximum_attempts is negative");
    if policy.maximum_attempts != 1 {
        require!(policy.backoff_coefficient >= 1.0, "retry_policy.backoff_coefficient is less than 1");
        require!(maximum >= initial, "retry_policy.maximum_interval is less than its initial_interval");
    }
    Ok(())
}

/// The wait before the attempt that follows `attempt`, or why there is none.
pub fn delay(
    policy: Option<&RetryPolicy>,
    attempt: i32,
    failure: &Failure,
    now: Time,
    give_up_at: Option<Time>,
) -> Result<Duration, RetryState> {
    let policy = policy.ok_or(RetryState::RetryPolicyNotSet)?;
    if !is_retryable(policy, failure) {
        return Err(RetryState::NonRetryableFailure);
    }
    if policy.maximum_attempts > 0 && attempt >= policy.maximum_attempts {
        return Err(RetryState::MaximumAttemptsReached);
    }
    let delay = match &failure.failure_info {
        Some(FailureInfo::ApplicationFailureInfo(info)) if !span(info.next_retry_delay).is_zero() => {
            span(info.next_retry_delay).min(DURATION_MAX)
        }
        _ => backoff(policy, attempt),
    };
    if give_up_at.is_some_and(|end| now + delay > end) { Err(RetryState::Timeout) } else { Ok(delay) }
}

pub fn backoff(policy: &RetryPolicy, attempt: i32) -> Duration {
    let seconds = span(policy.initial_interval).as_secs_f64() * policy.backoff_coefficient.powi(attempt - 1);
    Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX).min(span(policy.maximum_interval))
}

fn is_retryable(policy: &RetryPolicy, failure: &Failure) -> bool {
    let listed = |kind: &str| policy.non_retryable_error_types.iter().any(|listed| listed == kind);
    match &failure.failure_info {
        Some(FailureInfo::ApplicationFailureInfo(info)) => !info.non_retryable && !listed(&info.r#type),
        Some(FailureInfo::ServerFailureInfo(info)) => !info.non_retryable,
        Some(FailureInfo::TimeoutFailureInfo(info)) => match info.timeout_type() {
            kind @ (TimeoutType::StartToClose | TimeoutType::Heartbeat) => {
                !listed(&format!("TemporalTimeout:{kind:?}"))
            }
            _ => false,
        },
        Some(FailureInfo::CanceledFailureInfo(_) | FailureInfo::TerminatedFailureInfo(_)) => false,
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check(first_s: u64, factor: f64, cap_s: u64, delays_s: &[u64]) {
        let mut policy = RetryPolicy {
            initial_interval: wire_span(Duration::from_secs(first_s)),
            backoff_coefficient: factor,
            maximum_interval: wire_span(Duration::from_secs(cap_s)),
            maximum_attempts: delays_s.len() as i32 + 1,
            ..Default::default()
        };
        normalise(&mut policy).unwrap();
        let after = |attempt| delay(Some(&policy), attempt, &Failure::default(), Time::default(), None).ok();
        assert_eq!((1..).map_while(after).map(|delay| delay.as_secs()).collect::<Vec<_>>(), delays_s);
    }

    #[test]
    fn backoff_stops_growing_at_the_cap() {
        check(1, 3.0, 5, &[1, 3, 5, 5]);
        check(0, 0.0, 0, &[1, 2, 4, 8, 16, 32, 64, 100, 100]);
    }

    #[test]
    fn a_huge_coefficient_does_not_overflow() {
        check(1, 1e18, 3, &[1, 3, 3]);
        check(1, f64::INFINITY, 3, &[1, 3, 3]);
    }
}
