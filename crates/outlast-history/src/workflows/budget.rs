//! A bound on the bytes that large jobs hold together, such as resets. Namespaces take turns at it.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use outlast_core::NamespaceKey;
use tokio::sync::{Mutex, Semaphore, SemaphorePermit};

pub(super) struct Budget {
    kibibytes: Semaphore,
    kibibytes_max: usize,
    /// Only the holder of its namespace's lock waits for the semaphore.
    waiting: parking_lot::Mutex<BTreeMap<NamespaceKey, Weak<Mutex<()>>>>,
}

impl Budget {
    pub fn new(bytes: usize) -> Self {
        let kibibytes_max = (bytes >> 10).clamp(1, 1 << 28);
        Self {
            kibibytes: Semaphore::new(kibibytes_max),
            kibibytes_max,
            waiting: parking_lot::Mutex::default(),
        }
    }

    /// A job that is larger than the bound runs alone.
    pub async fn reserve(&self, namespace: NamespaceKey, bytes: usize) -> SemaphorePermit<'_> {
        let lock = self.lock_of(namespace);
        let _first_of_its_namespace = lock.lock().await;
        let kibibytes = (bytes >> 10).min(self.kibibytes_max) as u32;
        self.kibibytes.acquire_many(kibibytes).await.expect("the semaphore is never closed")
    }

    fn lock_of(&self, namespace: NamespaceKey) -> Arc<Mutex<()>> {
        let mut waiting = self.waiting.lock();
        waiting.retain(|_, lock| lock.strong_count() > 0);
        let lock = waiting.get(&namespace).and_then(Weak::upgrade).unwrap_or_default();
        waiting.insert(namespace, Arc::downgrade(&lock));
        lock
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;

    use super::*;

    #[tokio::test]
    async fn jobs_that_fill_the_budget_run_alone_and_namespaces_take_turns() {
        let (budget, log) = (Budget::new(1 << 20), parking_lot::Mutex::new(Vec::new()));
        let job = async |namespace| {
            let _room = budget.reserve(NamespaceKey(namespace), 2 << 20).await;
            log.lock().push(namespace);
            tokio::task::yield_now().await;
            log.lock().push(namespace);
        };
        join_all([1, 1, 1, 1, 2].map(job)).await;
        assert_eq!(*log.lock(), [1, 1, 1, 1, 2, 2, 1, 1, 1, 1]);
    }
}
