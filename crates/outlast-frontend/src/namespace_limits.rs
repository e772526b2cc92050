//! Each namespace's limits on its rate of calls and on its open polls.
//!
//! Every admitted call adds one to a debt, which is paid off at the namespace's rate. The more a
//! call does to finish work, the deeper the debt at which it is still let in.

use std::collections::BTreeMap;
use std::sync::Arc;

use outlast_core::namespace::Namespace;
use outlast_core::{Error, Limits, NamespaceKey, Result};
use outlast_proto::api::{NamespaceState, ResourceExhaustedCause};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::method::Class;

/// The debt at which a call of this class is still let in, in seconds of the namespace's rate.
fn debt_seconds_max(class: Class) -> f64 {
    match class {
        Class::Control => f64::INFINITY,
        Class::Report => 10.0,
        Class::TaskPoll | Class::Finish => 2.0,
        Class::Start | Class::Bulky | Class::Other => 1.0,
    }
}

#[derive(Default)]
pub struct NamespaceLimits(Mutex<BTreeMap<NamespaceKey, Usage>>);

#[derive(Default)]
struct Usage {
    debt: Option<Debt>,
    /// Each open poll holds a reference.
    polls: Arc<()>,
}

struct Debt {
    calls_per_second: usize,
    calls: f64,
    at: Instant,
}

/// To be kept until the call ends.
#[derive(Default)]
pub struct Pass {
    _poll: Option<Arc<()>>,
}

impl NamespaceLimits {
    pub fn admit(&self, limits: &Limits, namespace: &Namespace, class: Class) -> Result<Pass> {
        let name = namespace.name();
        // For either limit, zero means that there is none.
        let rate = namespace.calls_per_second(limits);
        let polls = namespace.polls(limits);
        let is_counted_poll = class == Class::TaskPoll && polls > 0;
        if class == Class::Start && namespace.info.state() == NamespaceState::Deprecated {
            return Err(Error::Precondition(format!(
                "namespace {name} is deprecated, and starts no workflows"
            )));
        }
        if class == Class::Control || (rate == 0 && !is_counted_poll) {
            return Ok(Pass::default());
        }
        let mut usages = self.0.lock();
        let usage = usages.entry(namespace.key()).or_default();
        if is_counted_poll && Arc::strong_count(&usage.polls) > polls {
            let message = format!("namespace {name} has reached its limit of {polls} open polls");
            return Err(Error::Exhausted(ResourceExhaustedCause::ConcurrentLimit, message));
        }
        if rate > 0 && !usage.borrow(rate, class, Instant::now()) {
            let message = format!("namespace {name} has reached its limit of {rate} calls a second");
            return Err(Error::Exhausted(ResourceExhaustedCause::RpsLimit, message));
        }
        Ok(Pass { _poll: is_counted_poll.then(|| usage.polls.clone()) })
    }

    pub fn forget(&self, namespace: NamespaceKey) {
        self.0.lock().remove(&namespace);
    }
}

impl Usage {
    /// Adds one call to the debt. Returns whether that was allowed.
    fn borrow(&mut self, calls_per_second: usize, class: Class, now: Instant) -> bool {
        let rate = calls_per_second as f64;
        // A new limit starts afresh: the debt of a high one could take a low one hours.
        let debt = self.debt.as_ref().filter(|debt| debt.calls_per_second == calls_per_second);
        let unpaid = debt.map_or(0.0, |debt| (debt.calls - (now - debt.at).as_secs_f64() * rate).max(0.0));
        let calls = unpaid + 1.0;
        let is_admitted = calls <= debt_seconds_max(class) * rate;
        if is_admitted {
            self.debt = Some(Debt { calls_per_second, calls, at: now });
        }
        is_admitted
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Offers each class at its rate for 100 s under a limit of 100, and checks the rates let in.
    #[track_caller]
    fn check(offered: &[(Class, u32)], admitted: &[u32]) {
        let (mut usage, start, mut counts) = (Usage::default(), Instant::now(), vec![0; offered.len()]);
        for millis in 0..120_000 {
            let now = start + Duration::from_millis(millis.into());
            for ((class, rate), count) in offered.iter().zip(&mut counts) {
                // The first 20 s use up the allowance for bursts.
                let is_in = millis % (1000 / rate) == 0 && usage.borrow(100, *class, now);
                *count += u32::from(is_in && millis >= 20_000);
            }
        }
        assert_eq!(Vec::from_iter(counts.iter().map(|count| (count + 50) / 100)), admitted);
    }

    #[test]
    fn calls_that_finish_work_go_before_calls_that_start_it() {
        let (start, poll, report) = (Class::Start, Class::TaskPoll, Class::Report);
        check(&[(start, 50), (report, 40)], &[50, 40]);
        check(&[(start, 1000)], &[100]);
        check(&[(start, 1000), (poll, 40), (report, 40)], &[20, 40, 40]);
        check(&[(start, 1000), (poll, 1000), (report, 40)], &[0, 60, 40]);
        check(&[(start, 1000), (report, 1000)], &[0, 100]);
    }

    #[test]
    fn a_lowered_limit_inherits_no_debt() {
        let (mut usage, now) = (Usage::default(), Instant::now());
        let mut burst = |rate| (0..5000).filter(|_| usage.borrow(rate, Class::Start, now)).count();
        assert_eq!([burst(1000), burst(1000), burst(3)], [1000, 0, 3]);
    }
}
