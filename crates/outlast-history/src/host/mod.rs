//! What any kind of entity needs to live: a [`Service`] adds only what is particular to its kind.

mod cache;
mod commit;
mod fence;
mod hot_keys;
mod kinds;
mod lag;
mod outbox_relay;
mod pace;
mod purge;
mod queue_events;
mod raw_lock;
mod replication_role;
mod rollback;
mod row_ids;
mod saving;
mod shard_listener;
mod start;
mod step;
mod time_skipping;
mod timers;
mod transaction;
mod vital;
mod wire;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::BytesMut;
use commit::Committer;
pub(crate) use fence::FencingToken;
use futures_util::FutureExt;
pub use outbox_relay::OutboxRelay;
use outlast_cluster::{Cluster, ShardListener};
use outlast_core::namespace::NamespaceRegistry;
use outlast_core::{
    Entity, EntityId, Error, Events, HistorySlice, Limits, NamespaceKey, Result, RowId, Selector, Time,
};
use outlast_matching::{Matching, Workers};
use outlast_proto::api::HistoryEvent;
use outlast_store::Store;
use parking_lot::{Mutex, RwLock};
pub(crate) use queue_events::{QueueEvent, STICKY_SILENCE};
pub use raw_lock::{RawLock, Replica, Stored};
pub use rollback::mark_restored;
pub use step::EntityLock;
pub use time_skipping::TimeSkippingClock;
use timers::Timers;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
pub use transaction::{Transaction, Watch};
pub(crate) use wire::{WireQueue, WireTaskRef};

use crate::metrics::Metrics;
use crate::{Dispatch, Options, World};

/// How long each stage of winding down may take.
const GRACE: Duration = Duration::from_secs(3);
const LAST_COMMIT: Duration = Duration::from_secs(10);

/// Runs the entities of one kind.
pub trait Service: Sized + Send + Sync + 'static {
    type Entity: Entity;
    /// What an execution keeps in memory only. It is lost when the execution leaves the cache.
    type Live: Default + Send;

    fn host(&self) -> &Host<Self>;

    /// The found entity's deadline may have come. If it stays due, this is called again in a second.
    fn wake(self: &Arc<Self>, _: &mut Transaction<Self>) {}

    /// Follows every step that succeeds, and is part of its commit. It must not create an entity.
    fn conclude(self: &Arc<Self>, _: &mut Transaction<Self>) {}

    /// Some of this node's shards have gone to another.
    fn on_unload(&self) {}

    /// Applies `input` in its execution's turn, and returns once all that it saw and did is durable.
    /// If it fails, or the future is dropped before it runs, nothing changes. On a node that does not own
    /// the execution it fails with [`Error::NotOwner`].
    fn step<T: Send>(
        self: &Arc<Self>,
        namespace: NamespaceKey,
        name: &str,
        selector: Selector,
        input: impl FnOnce(&mut Transaction<Self>) -> Result<T> + Send,
    ) -> impl Future<Output = Result<T>> + Send {
        // Each future on the way would otherwise hold its own copy of the request.
        let input = Box::new(input);
        async move { self.lock(namespace, name).await.last_step(selector, input).await }
    }

    /// Keeps the execution's turn over several steps.
    fn lock(
        self: &Arc<Self>,
        namespace: NamespaceKey,
        name: &str,
    ) -> impl Future<Output = EntityLock<'_, Self>> + Send {
        EntityLock::new(self, EntityId { namespace, kind: Self::Entity::KIND, name: name.to_owned() })
    }
}

pub struct Host<S: Service> {
    pub shared: Arc<Shared>,
    cache: cache::Cache<step::Cell<S>>,
    /// The entities whose mail is being carried.
    outbox_relays: Mutex<BTreeSet<RowId>>,
}

impl<S: Service> Host<S> {
    /// Builds a service around a new host, and has the timers wake its entities.
    pub fn install(shared: &Arc<Shared>, build: impl FnOnce(Self) -> S) -> Arc<S> {
        let service = Arc::new(build(Self {
            shared: shared.clone(),
            cache: cache::Cache::new(shared.cache_bytes),
            outbox_relays: Mutex::default(),
        }));
        shared.kinds.register(&service);
        service
    }
}

/// How long to leave an entity alone after this error. Damage does not go away by itself.
pub(crate) fn pause_after(error: &Error) -> Duration {
    Duration::from_secs(if matches!(error, Error::Internal(_)) { 60 } else { 1 })
}

/// What all hosts share.
pub struct Shared {
    pub store: Arc<dyn Store>,
    pub cluster: Arc<Cluster>,
    pub world: Arc<dyn World>,
    pub limits: Arc<Limits>,
    pub matching: Arc<Matching<Dispatch>>,
    pub workers: Workers,
    pub metrics: Metrics,
    pub lag: lag::Lag,
    registry: RwLock<Arc<NamespaceRegistry>>,
    pub registry_changed: tokio::sync::Notify,
    /// See [`outlast_core::Context::serving_since`].
    serving_since: RwLock<Time>,
    /// The versions that the namespace registry shows.
    registrations: tokio::sync::Mutex<BTreeMap<RowId, (i64, NamespaceKey)>>,
    /// Were active when the node started, and may have been taken over while it was down.
    startup_fenced: Mutex<BTreeSet<NamespaceKey>>,
    committer: Committer,
    timers: Timers,
    kinds: kinds::Kinds,
    notifier: queue_events::QueueNotifier,
    pub(crate) fences: fence::Fences,
    hot_keys: hot_keys::HotKeys,
    row_ids: row_ids::RowIds,
    cache_bytes: usize,
    tasks: TaskTracker,
    /// Ends the long polls of this node's own clients, so that the calls in flight can finish.
    pub draining: CancellationToken,
    stopping: CancellationToken,
    /// Why the node has stopped by itself.
    failure: tokio::sync::watch::Sender<Option<String>>,
    /// The store was new when this node started, and may have no namespace yet.
    lacks_default: AtomicBool,
}

impl Shared {
    pub(crate) async fn open(
        store: Arc<dyn Store>,
        cluster: Arc<Cluster>,
        world: Arc<dyn World>,
        options: Options,
    ) -> Result<Arc<Self>> {
        let (committer, jobs) = Committer::new(options.limits.uncommitted_bytes);
        let shared = Arc::new(Self {
            row_ids: Default::default(),
            serving_since: RwLock::new(world.now()),
            matching: Matching::new(store.clone(), options.limits.polls),
            store,
            cluster,
            world,
            limits: Arc::new(options.limits),
            cache_bytes: options.cache_bytes,
            workers: Workers::default(),
            metrics: Metrics::default(),
            registry: RwLock::default(),
            registry_changed: Default::default(),
            committer,
            timers: Timers::new(options.timers_per_page),
            registrations: Default::default(),
            startup_fenced: Default::default(),
            kinds: Default::default(),
            notifier: Default::default(),
            fences: Default::default(),
            hot_keys: Default::default(),
            lag: Default::default(),
            tasks: TaskTracker::new(),
            draining: CancellationToken::new(),
            stopping: CancellationToken::new(),
            failure: Default::default(),
            lacks_default: false.into(),
        });
        let cluster = &shared.cluster;
        cluster.set_shard_listener(Arc::downgrade(&shared) as Weak<_>);
        cluster.register::<fence::FencingToken>(&shared);
        cluster.register::<hot_keys::Survey>(&shared);
        cluster.register::<queue_events::QueueEvents>(&shared);
        cluster.register::<purge::Erase>(&shared);
        cluster.register::<kinds::Recover>(&shared);
        cluster.register::<purge::Evict>(&shared);
        shared.matching.own(cluster.held());
        shared.clone().refresh().await?;
        shared.raise_startup_fence();
        let committer = shared.clone().supervise("the committer", commit::run(shared.clone(), jobs));
        shared.world.spawn(Box::pin(shared.tasks.track_future(committer)));
        Ok(shared)
    }

    /// Joins the cluster, and begins to wake entities.
    pub fn start(self: &Arc<Self>) {
        self.spawn_vital("the lease loop", self.cluster.clone().run());
        self.spawn_vital("the timer loop", timers::run(self.clone()));
        if let Some(skipping_clock) = self.world.skipping_clock() {
            self.spawn_vital("the skipping clock", skipping_clock.clone().run(self.clone()));
        }
    }

    pub fn registry(&self) -> Arc<NamespaceRegistry> {
        self.registry.read().clone()
    }

    /// Work in the background. It is dropped at any await when the server stops, as in a crash.
    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        let work = self.tasks.track_future(self.stopping.clone().run_until_cancelled_owned(work));
        self.world.spawn(Box::pin(work.map(drop)));
    }

    /// Ends the polls, hands over its shards, and leaves. `calls` is ready once no call is in flight.
    pub async fn wind_down(&self, calls: impl Future) {
        self.draining.cancel();
        _ = timeout(GRACE, self.cluster.hand_over()).await;
        _ = timeout(GRACE, calls).await;
        // A database that is away must not keep the process from ending. Its lease then lapses.
        let departure = async {
            self.stop().await;
            self.cluster.depart().await
        };
        if !matches!(timeout(LAST_COMMIT, departure).await, Ok(Ok(()))) {
            tracing::warn!("the store does not answer, so the server stops as in a crash");
        }
    }

    /// Finishes the commits under way, and all else at once.
    pub async fn stop(&self) {
        self.draining.cancel();
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    /// The events of `history_slice`, or as many of the first as come to about `bytes_max`.
    pub async fn read(&self, history_slice: &HistorySlice, bytes_max: usize) -> Result<Events> {
        let HistorySlice { row_id, stored, cached } = history_slice;
        if stored.is_empty() {
            return Ok(cached.clone());
        }
        let (mut bytes, mut end) = (BytesMut::new(), stored.start);
        for batch in self.store.events(*row_id, stored.clone(), bytes_max).await? {
            if batch.ids.start > end {
                return Err(Error::damaged(format!("event {end} is missing")));
            }
            let part = batch.slice(end..stored.end)?;
            bytes.extend_from_slice(&part.bytes);
            end = part.ids.end;
        }
        if end == stored.start {
            return Err(Error::not_found("the workflow's history has been deleted"));
        } else if end == cached.ids.start {
            bytes.extend_from_slice(&cached.bytes);
            end = cached.ids.end;
        }
        Ok(Events { ids: stored.start..end, bytes: bytes.freeze() })
    }

    /// The one event of `history_slice`.
    pub async fn read_event(&self, history_slice: &HistorySlice) -> Result<HistoryEvent> {
        self.read(history_slice, 0)
            .await?
            .decode()?
            .pop()
            .ok_or_else(|| Error::damaged("an event is missing"))
    }

    /// Every event of `history_slice`. The pages are small, so that other calls get their turn between them.
    pub async fn read_each(
        &self,
        mut history_slice: HistorySlice,
        mut take: impl FnMut(HistoryEvent),
    ) -> Result<()> {
        loop {
            let page = self.read(&history_slice, 64 << 10).await?;
            for event in page.decode_each() {
                take(event?);
            }
            if page.ids.end >= history_slice.stored.end {
                return Ok(());
            }
            history_slice.stored.start = page.ids.end;
        }
    }
}
