//! Tells which namespaces' workers are behind with their backlog for want of the server's time.
//!
//! Workers that are slow themselves, or held to a rate, do not count: less new work would not help them.

use std::collections::BTreeMap;
use std::time::Duration;

use outlast_core::NamespaceKey;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::pace::{LATE, Pace};

#[derive(Default)]
pub struct Lag {
    /// No mark is more than [`LATE`] ahead.
    behind_until: Mutex<BTreeMap<NamespaceKey, Instant>>,
    pace: Pace,
}

impl Lag {
    pub fn pace(&self) -> &Pace {
        &self.pace
    }

    /// A poller has waited since `began_at` for the start of a task of this age. Such waits add up, so
    /// a namespace is behind all the time if, on average, one of its pollers is in one.
    pub(crate) fn note_start(&self, namespace: NamespaceKey, age: Duration, began_at: Instant) {
        if age <= LATE {
            return;
        }
        let mut behind_until = self.behind_until.lock();
        let now = Instant::now();
        let waited = now - began_at;
        self.pace.note_late_task(namespace, age, waited, now);
        behind_until.retain(|_, until| *until > now);
        let until = behind_until.entry(namespace).or_insert(now);
        *until = (*until + waited).min(now + LATE);
    }

    pub fn is_behind(&self, namespace: NamespaceKey) -> bool {
        self.behind_until.lock().get(&namespace).is_some_and(|until| *until > Instant::now())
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
        let marks = Vec::from_iter(lag.behind_until.lock().clone());
        let [(NamespaceKey(2), until)] = marks[..] else { panic!("{marks:?}") };
        assert!((began_at + LATE..=Instant::now() + LATE).contains(&until));
    }
}
