//! Keeps runs between their tasks, and lets one task at a time have each run.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::replay::RunHandle;

/// A run whose last completion the server took.
pub struct Cached {
    pub run: RunHandle,
    /// The event that started that task. A task that follows any other is for a state that we lack.
    pub started_event_id: i64,
}

/// A run's next task can arrive before the answer to its last completion does, and then waits at this lock.
pub type Entry = Arc<tokio::sync::Mutex<Option<Cached>>>;

pub struct Cache {
    capacity: usize,
    inner: Mutex<Inner>,
}

#[derive(Default)]
struct Inner {
    /// Each entry has the tick at which it became idle, or 0 while it is in use.
    entries: HashMap<String, (Entry, u64)>,
    /// The run ids of the idle entries by their ticks, so that the first is the least recently used.
    idle: BTreeMap<u64, String>,
    tick: u64,
}

impl Cache {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, inner: Mutex::default() }
    }

    pub fn len(&self) -> usize {
        self.inner.lock().entries.len()
    }

    pub fn clear(&self) {
        *self.inner.lock() = Inner::default();
    }

    pub fn check_out(&self, run_id: &str) -> Entry {
        let Inner { entries, idle, .. } = &mut *self.inner.lock();
        let (entry, idle_since) = entries.entry(run_id.into()).or_default();
        idle.remove(idle_since);
        *idle_since = 0;
        entry.clone()
    }

    /// Returns whether another run was evicted to make room.
    pub fn check_in(&self, run_id: &str, entry: Entry) -> bool {
        let Inner { entries, idle, tick } = &mut *self.inner.lock();
        drop(entry);
        let Some((entry, idle_since)) = entries.get_mut(run_id) else { return false };
        // If another task holds the entry too, that task's check-in decides.
        if let Some(unshared) = Arc::get_mut(entry) {
            if unshared.get_mut().is_some() {
                *tick += 1;
                *idle_since = *tick;
                idle.insert(*tick, run_id.into());
            } else {
                entries.remove(run_id);
            }
        }
        if idle.len() <= self.capacity {
            return false;
        }
        idle.pop_first().is_some_and(|(_, oldest)| entries.remove(&oldest).is_some())
    }
}
