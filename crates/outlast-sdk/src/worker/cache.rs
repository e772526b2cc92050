//! Keeps runs between their tasks, and lets one task at a time have each run.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::replay::Remote;

/// A run whose last completion the server took.
pub struct Cached {
    pub run: Remote,
    /// The event that started that task. A task that follows any other is for a state that we lack.
    pub started_event_id: i64,
}

/// The next task can arrive before the answer to the last completion does, so it queues here.
pub type Place = Arc<tokio::sync::Mutex<Option<Cached>>>;

pub struct Cache {
    capacity: usize,
    inner: Mutex<Inner>,
}

#[derive(Default)]
struct Inner {
    /// Each place has the tick at which it became idle, or 0 while it is in use.
    places: HashMap<String, (Place, u64)>,
    idle: BTreeMap<u64, String>,
    tick: u64,
}

impl Cache {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, inner: Mutex::default() }
    }

    pub fn len(&self) -> usize {
        self.inner.lock().places.len()
    }

    pub fn clear(&self) {
        *self.inner.lock() = Inner::default();
    }

    pub fn check_out(&self, run_id: &str) -> Place {
        let Inner { places, idle, .. } = &mut *self.inner.lock();
        let (place, idle_since) = places.entry(run_id.into()).or_default();
        idle.remove(&std::mem::take(idle_since));
        place.clone()
    }

    /// Returns whether another run was evicted to make room.
    pub fn check_in(&self, run_id: &str, place: Place) -> bool {
        let Inner { places, idle, tick } = &mut *self.inner.lock();
        drop(place);
        let Some((place, idle_since)) = places.get_mut(run_id) else { return false };
        match Arc::get_mut(place).map(|place| place.get_mut().is_some()) {
            None => {}
            Some(false) => drop(places.remove(run_id)),
            Some(true) => {
                *tick += 1;
                *idle_since = *tick;
                idle.insert(*tick, run_id.into());
            }
        }
        let oldest = if idle.len() > self.capacity { idle.pop_first() } else { None };
        oldest.and_then(|(_, run_id)| places.remove(&run_id)).is_some()
    }
}
