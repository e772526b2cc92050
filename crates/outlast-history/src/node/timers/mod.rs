//! Wakes entities at their `wake_at`. There is no timer queue: the near future is paged in from
//! that one index, and a new deadline inside the page comes straight here.

mod pages;

use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{Fuse, FusedFuture};
use outlast_cluster::Cluster;
use outlast_core::{EntityId, Error, Result, RowId, Time};
use outlast_store::{DueTimer, Store, Watched};
use pages::{Pages, Read, Wake};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::committer::Committer;
use super::registry::Registry;
use super::supervisor::{Supervisor, panic_message};
use crate::backoff::pause_after;
use crate::world::World;

const RETRY: Duration = Duration::from_secs(1);
/// After a full read that found only what was known.
const READ_PAUSE: Duration = Duration::from_millis(10);

/// Runs the step that an entity takes at its deadline.
pub trait WakeEntity: Send + Sync + 'static {
    fn wake(&self, entity_id: EntityId, row_id: RowId) -> impl Future<Output = Result<()>> + Send;
}

/// The other parts of the node that the timers use.
pub(super) struct Needs {
    pub store: Arc<Store>,
    pub cluster: Arc<Cluster>,
    pub world: Arc<dyn World>,
    pub supervisor: Arc<Supervisor>,
    pub registry: Arc<Registry>,
    pub committer: Arc<Committer>,
}

pub struct Timers {
    needs: Needs,
    pages: Mutex<Pages>,
    has_changed: Notify,
}

impl Timers {
    pub(super) fn new(needs: Needs, timers_per_read: usize) -> Arc<Self> {
        Arc::new(Self { needs, pages: Mutex::new(Pages::new(timers_per_read)), has_changed: Notify::new() })
    }

    /// The entity's `wake_at` has been committed.
    pub fn set(&self, row_id: RowId, entity_id: EntityId, wake_at: Option<Time>) {
        let mut pages = self.pages.lock();
        let Some(at) = wake_at else { return pages.remove(entity_id.namespace, row_id) };
        if pages.would_be_first(entity_id.namespace, at) {
            self.has_changed.notify_one();
        }
        pages.insert(DueTimer { at, row_id, entity_id });
    }

    /// Has every page read from the store again.
    pub fn invalidate(&self) {
        self.pages.lock().invalidate();
        self.has_changed.notify_one();
    }

    /// Wakes entities, for ever.
    pub async fn run(self: Arc<Self>, entities: Arc<impl WakeEntity>) {
        let Needs { world, supervisor, .. } = &self.needs;
        let mut reading = pin!(Fuse::terminated());
        loop {
            let now = world.now();
            while let Some(wake) = self.begin_wake(now) {
                supervisor.spawn(self.clone().wake(entities.clone(), wake));
            }
            if reading.is_terminated()
                && let Some(read) = self.begin_read(now)
            {
                reading.set(self.page_in(read).fuse());
            }
            let is_reading = !reading.is_terminated();
            let idle_for = self.pages.lock().idle_for(now, is_reading);
            tokio::select! {
                biased;
                () = &mut reading => {}
                () = self.has_changed.notified() => {}
                () = world.sleep(idle_for) => {}
            }
        }
    }

    fn begin_wake(&self, now: Time) -> Option<Wake> {
        self.pages.lock().begin_wake(now)
    }

    fn begin_read(&self, now: Time) -> Option<Read> {
        self.pages.lock().begin_read(now)
    }

    async fn page_in(&self, read: Read) {
        let Needs { store, cluster, registry, .. } = &self.needs;
        let mut watched =
            Watched { shards: cluster.held(), inactive_namespaces: registry.inactive_namespaces() };
        watched.inactive_namespaces.extend(&read.excluded);
        match store.due_timers(watched, read.until(), read.limit).await {
            Ok(timers) => {
                let is_full = timers.len() == read.limit;
                let found_new = self.pages.lock().end_read(&read, timers);
                if is_full && !found_new {
                    tokio::time::sleep(READ_PAUSE).await;
                }
            }
            Err(error) => {
                tracing::error!(%error, "cannot read the next deadlines");
                self.invalidate();
                tokio::time::sleep(RETRY).await;
            }
        }
    }

    async fn wake(self: Arc<Self>, entities: Arc<impl WakeEntity>, wake: Wake) {
        let Wake { page, row_id, entity_id } = wake;
        let result = match AssertUnwindSafe(entities.wake(entity_id.clone(), row_id)).catch_unwind().await {
            // In these two cases, whoever serves the entity next reads its deadline from the store.
            Ok(Err(Error::NotOwner(shard))) if !self.needs.cluster.holds(shard) => Ok(()),
            Ok(Err(Error::NamespaceNotActive(_))) => Ok(()),
            Ok(result) => result,
            // Left to end the task, each panic would keep its place among the running wakes for good.
            Err(panic) => Err(Error::Internal(panic_message(&*panic).to_owned())),
        };
        if result.is_err() && self.needs.committer.is_failing() {
            // The next wake would fail too, and all that fall due would gather in memory.
            tokio::time::sleep(RETRY).await;
        }
        self.pages.lock().free_place(page);
        self.has_changed.notify_one();

        let Err(error) = result else { return self.pages.lock().end_wake(row_id) };
        if !matches!(error, Error::NotOwner(_)) {
            tracing::error!(id = ?entity_id.name, %error, "cannot act on a deadline");
        }
        tokio::time::sleep(pause_after(&error)).await;
        self.pages.lock().end_wake(row_id);
        let overdue = Time::default();
        self.set(row_id, entity_id, Some(overdue));
    }
}
