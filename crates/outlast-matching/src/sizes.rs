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
    large: BTreeMap<QueueId, CachedCount>,
    /// Each is held during a count in its namespace.
    locks: BTreeMap<NamespaceKey, Weak<Mutex<()>>>,
}

struct CachedCount {
    sizes: Vec<BacklogSize>,
    expires_at: Instant,
}

impl Sizes {
    fn recall(&self, version_queue: &QueueId) -> Option<Vec<BacklogSize>> {
        let cached = self.large.get(version_queue)?;
        (Instant::now() < cached.expires_at).then(|| cached.sizes.clone())
    }

    fn remember(&mut self, version_queue: QueueId, sizes: &[BacklogSize]) {
        let tasks: u64 = sizes.iter().map(|size| size.count).sum();
        if tasks <= EXACT_TASKS_MAX {
            return;
        }
        let now = Instant::now();
        self.large.retain(|_, cached| now < cached.expires_at);
        let expires_at = now + REUSE_PER_TASK.mul_f64(tasks as f64).min(REUSE_MAX);
        self.large.insert(version_queue, CachedCount { sizes: sizes.to_vec(), expires_at });
    }

    fn lock_of(&mut self, namespace: NamespaceKey) -> Arc<Mutex<()>> {
        self.locks.retain(|_, lock| lock.strong_count() > 0);
        if let Some(lock) = self.locks.get(&namespace).and_then(Weak::upgrade) {
            return lock;
        }
        let lock = Arc::default();
        self.locks.insert(namespace, Arc::downgrade(&lock));
        lock
    }
}

impl<D: Send + 'static> Matching<D> {
    /// The size of each priority level that has tasks. Tasks of the last [`RATE_PERIOD`] count as recent.
    pub async fn backlog_size(
        self: &Arc<Self>,
        version_queue: &QueueId,
        now: Time,
    ) -> Result<Vec<BacklogSize>> {
        let recall = || self.sizes.lock().recall(version_queue);
        if let Some(sizes) = recall() {
            return Ok(sizes);
        }
        let lock = self.sizes.lock().lock_of(version_queue.namespace);
        let guard = lock.lock_owned().await;
        // The caller before this one may have just counted the same backlog.
        if let Some(sizes) = recall() {
            return Ok(sizes);
        }
        let stopped = || Error::Unavailable("the server is shutting down".into());
        let matching = self.clone();
        let version_queue = version_queue.clone();
        let (sender, counted) = oneshot::channel();
        // The store goes on counting if the caller gives up, so the lock and the result must outlive the call.
        self.owner().ok_or_else(stopped)?.spawn(Box::pin(async move {
            let recent_from = Time { micros: now.micros - RATE_PERIOD.as_micros() as i64 };
            let result = matching.store.backlog_size(&version_queue, recent_from).await;
            if let Ok(sizes) = &result {
                matching.sizes.lock().remember(version_queue, sizes);
            }
            drop(guard);
            _ = sender.send(result);
        }));
        Ok(counted.await.map_err(|_| stopped())??)
    }
}
