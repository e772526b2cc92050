//! The size of a backlog, for any number of callers who ask again and again, as autoscalers do.
//!
//! A count reads every row, on a connection that all namespaces share. So a namespace makes one count at a
//! time, and a large one is reused for a time in proportion to its cost.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use outlast_core::{Error, NamespaceKey, QueueId, Result, Time};
use outlast_store::BacklogSize;
use tokio::sync::{Mutex, oneshot};
use tokio::time::Instant;

use crate::{Matching, RATE_PERIOD};

/// A backlog of up to this many tasks is counted for each caller.
const EXACT_TASKS_MAX: u64 = 1000;
/// A second for each 100,000 tasks, which is far longer than it takes to count them.
const REUSE_PER_TASK: Duration = Duration::from_micros(10);
const REUSE_MAX: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Sizes {
    /// Each with the end of its reuse.
    large: BTreeMap<QueueId, (Vec<BacklogSize>, Instant)>,
    locks: BTreeMap<NamespaceKey, Weak<Mutex<()>>>,
}

impl Sizes {
    fn recall(&self, version_queue: &QueueId) -> Option<Vec<BacklogSize>> {
        self.large
            .get(version_queue)
            .filter(|(_, until)| Instant::now() < *until)
            .map(|(priority_levels, _)| priority_levels.clone())
    }

    fn remember(&mut self, version_queue: QueueId, priority_levels: &[BacklogSize]) {
        let (tasks, now) =
            (priority_levels.iter().map(|priority_level| priority_level.count).sum::<u64>(), Instant::now());
        if tasks > EXACT_TASKS_MAX {
            self.large.retain(|_, (_, until)| now < *until);
            let reuse = REUSE_PER_TASK.mul_f64(tasks as f64).min(REUSE_MAX);
            self.large.insert(version_queue, (priority_levels.to_vec(), now + reuse));
        }
    }

    fn lock_of(&mut self, namespace: NamespaceKey) -> Arc<Mutex<()>> {
        self.locks.retain(|_, lock| lock.strong_count() > 0);
        self.locks.get(&namespace).and_then(Weak::upgrade).unwrap_or_else(|| {
            let lock = Arc::default();
            self.locks.insert(namespace, Arc::downgrade(&lock));
            lock
        })
    }
}

impl<D: Send + 'static> Matching<D> {
    /// Of each priority level that has tasks. Those of the last [`RATE_PERIOD`] count as recent.
    pub async fn backlog_size(
        self: &Arc<Self>,
        version_queue: &QueueId,
        now: Time,
    ) -> Result<Vec<BacklogSize>> {
        let recall = || self.sizes.lock().recall(version_queue);
        if let Some(priority_levels) = recall() {
            return Ok(priority_levels);
        }
        let lock = self.sizes.lock().lock_of(version_queue.namespace);
        let guard = lock.lock_owned().await;
        if let Some(priority_levels) = recall() {
            return Ok(priority_levels);
        }
        let stopped = || Error::Unavailable("the server is shutting down".into());
        let (matching, version_queue, (sender, counted)) =
            (self.clone(), version_queue.clone(), oneshot::channel());
        // The store goes on counting if the caller gives up, so the lock and the result must outlive the call.
        self.owner().ok_or_else(stopped)?.spawn(Box::pin(async move {
            let recent_from = Time { micros: now.micros - RATE_PERIOD.as_micros() as i64 };
            let result = matching.store.backlog_size(&version_queue, recent_from).await;
            if let Ok(priority_levels) = &result {
                matching.sizes.lock().remember(version_queue, priority_levels);
            }
            drop(guard);
            _ = sender.send(result);
        }));
        Ok(counted.await.map_err(|_| stopped())??)
    }
}
