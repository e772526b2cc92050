//! Tells whose workers are behind with their backlog for want of the server's time.
//!
//! Workers that are slow themselves, or held to a rate, do not count: less new work would not help them.

use std::collections::BTreeMap;
use std::time::Duration;

use outlast_core::NamespaceKey;
use parking_lot::Mutex;
use tokio::time::Instant;

/// A task that has waited longer is late. It is also the longest that a namespace stays marked.
const LATE: Duration = Duration::from_millis(100);

/// Until when each namespace is behind.
#[derive(Default)]
pub struct Lag(Mutex<BTreeMap<NamespaceKey, Instant>>);

impl Lag {
    /// A poller has waited since `began_at` for the start of a task of this age. Such waits add up, so
    /// a namespace is behind all the time if, on average, one of its pollers is in one.
    pub(crate) fn note_start(&self, namespace: NamespaceKey, age: Duration, began_at: Instant) {
        if age > LATE {
            let (mut behind, now) = (self.0.lock(), Instant::now());
            behind.retain(|_, until| *until > now);
            let until = behind.entry(namespace).or_insert(now);
            *until = (*until + (now - began_at)).min(now + LATE);
        }
    }

    pub fn is_behind(&self, namespace: NamespaceKey) -> bool {
        self.0.lock().get(&namespace).is_some_and(|until| *until > Instant::now())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_long_waits_for_late_tasks_mark_a_namespace() {
        let (lag, began_at) = (Lag::default(), Instant::now());
        lag.note_start(NamespaceKey(1), LATE, began_at - 9 * LATE);
        lag.note_start(NamespaceKey(2), 2 * LATE, began_at - 9 * LATE);
        let marks = Vec::from_iter(lag.0.lock().clone());
        let [(NamespaceKey(2), until)] = marks[..] else { panic!("{marks:?}") };
        assert!((began_at + LATE..=Instant::now() + LATE).contains(&until));
    }
}
