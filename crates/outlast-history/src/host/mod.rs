//! What any kind of machine needs to live: a [`Service`] adds only what is particular to its kind.

mod cache;
mod commit;
mod courier;
mod fence;
mod heat;
mod keys;
mod kinds;
mod lag;
mod news;
mod pace;
mod purge;
mod rollback;
mod saving;
mod seized;
mod sides;
mod skipper;
mod start;
mod step;
mod tenant;
mod timers;
mod turn;
mod vital;
mod wire;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::BytesMut;
use commit::Committer;
pub use courier::Courier;
pub(crate) use fence::Warrant;
use futures_util::FutureExt;
pub(crate) use news::{Item, STICKY_SILENCE};
use outlast_cluster::{Cluster, Tenant};
use outlast_core::namespace::Directory;
use outlast_core::{
    Address, Alias, Error, Events, Excerpt, Key, Limits, Machine, NamespaceKey, Result, Time,
};
use outlast_matching::{Matching, Workers};
use outlast_proto::api::HistoryEvent;
use outlast_store::Store;
use parking_lot::{Mutex, RwLock};
pub use rollback::mark_restored;
pub use seized::{Replica, Seized, Stored};
pub use skipper::Skipper;
pub use step::Held;
use timers::Timers;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
pub use turn::{Turn, Watch};
pub(crate) use wire::{WireQueue, WireTicket};

use crate::metrics::Metrics;
use crate::{Delivery, Options, World};

/// How long each stage of winding down may take.
const GRACE: Duration = Duration::from_secs(3);
const LAST_COMMIT: Duration = Duration::from_secs(10);

/// Runs the machines of one kind.
pub trait Service: Sized + Send + Sync + 'static {
    type Machine: Machine;
    /// What a family keeps in memory only. It is lost when the family leaves the cache.
    type Live: Default + Send;

    fn host(&self) -> &Host<Self>;

    /// The found machine's deadline may have come. If it stays due, this is called again in a second.
    fn wake(self: &Arc<Self>, _: &mut Turn<Self>) {}

    /// Follows every step that succeeds, and is part of its commit. It must not create a machine.
    fn conclude(self: &Arc<Self>, _: &mut Turn<Self>) {}

    /// Some of this node's slots have gone to another.
    fn vacated(&self) {}

    /// Applies `input` in its family's turn, and returns once all that it saw and did is durable.
    /// If it fails, or the future is dropped before it runs, nothing changes. On a node that does not own
    /// the family it fails with [`Error::Elsewhere`].
    fn step<T: Send>(
        self: &Arc<Self>,
        namespace: NamespaceKey,
        name: &str,
        alias: Alias,
        input: impl FnOnce(&mut Turn<Self>) -> Result<T> + Send,
    ) -> impl Future<Output = Result<T>> + Send {
        // Each future on the way would otherwise hold its own copy of the request.
        let input = Box::new(input);
        async move { self.hold(namespace, name).await.last_step(alias, input).await }
    }

    /// Keeps the family's turn over several steps.
    fn hold(
        self: &Arc<Self>,
        namespace: NamespaceKey,
        name: &str,
    ) -> impl Future<Output = Held<'_, Self>> + Send {
        Held::new(self, Address { namespace, kind: Self::Machine::KIND, name: name.to_owned() })
    }
}

pub struct Host<S: Service> {
    pub shared: Arc<Shared>,
    cache: cache::Cache<step::Cell<S>>,
    /// The machines whose mail is being carried.
    couriers: Mutex<BTreeSet<Key>>,
}

impl<S: Service> Host<S> {
    /// Builds a service around a new host, and has the timers wake its machines.
    pub fn install(shared: &Arc<Shared>, build: impl FnOnce(Self) -> S) -> Arc<S> {
        let service = Arc::new(build(Self {
            shared: shared.clone(),
            cache: cache::Cache::new(shared.cache_bytes),
            couriers: Mutex::default(),
        }));
        shared.kinds.register(&service);
        service
    }
}

/// How long to leave a machine alone after this error. Damage does not go away by itself.
pub(crate) fn pause_after(error: &Error) -> Duration {
    Duration::from_secs(if matches!(error, Error::Internal(_)) { 60 } else { 1 })
}

/// What all hosts share.
pub struct Shared {
    pub store: Arc<dyn Store>,
    pub cluster: Arc<Cluster>,
    pub world: Arc<dyn World>,
    pub limits: Arc<Limits>,
    pub matching: Arc<Matching<Delivery>>,
    pub workers: Workers,
    pub metrics: Metrics,
    pub lag: lag::Lag,
    directory: RwLock<Arc<Directory>>,
    pub directory_changed: tokio::sync::Notify,
    /// See [`outlast_core::Context::serving_since`].
    serving_since: RwLock<Time>,
    /// The versions that the directory shows.
    registrations: tokio::sync::Mutex<BTreeMap<Key, (i64, NamespaceKey)>>,
    /// Were active when the node started, and may have been taken over while it was down.
    unsure: Mutex<BTreeSet<NamespaceKey>>,
    committer: Committer,
    timers: Timers,
    kinds: kinds::Kinds,
    newsroom: news::Newsroom,
    pub(crate) fences: fence::Fences,
    heat: heat::Heat,
    keys: keys::Keys,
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
            keys: Default::default(),
            serving_since: RwLock::new(world.now()),
            matching: Matching::new(store.clone(), options.limits.polls),
            store,
            cluster,
            world,
            limits: Arc::new(options.limits),
            cache_bytes: options.cache_bytes,
            workers: Workers::default(),
            metrics: Metrics::default(),
            directory: RwLock::default(),
            directory_changed: Default::default(),
            committer,
            timers: Timers::new(options.page_alarms),
            registrations: Default::default(),
            unsure: Default::default(),
            kinds: Default::default(),
            newsroom: Default::default(),
            fences: Default::default(),
            heat: Default::default(),
            lag: Default::default(),
            tasks: TaskTracker::new(),
            draining: CancellationToken::new(),
            stopping: CancellationToken::new(),
            failure: Default::default(),
            lacks_default: false.into(),
        });
        let cluster = &shared.cluster;
        cluster.set_tenant(Arc::downgrade(&shared) as Weak<_>);
        cluster.register::<fence::Warrant>(&shared);
        cluster.register::<heat::Survey>(&shared);
        cluster.register::<news::News>(&shared);
        cluster.register::<purge::Erase>(&shared);
        cluster.register::<kinds::Recover>(&shared);
        cluster.register::<purge::Evict>(&shared);
        shared.matching.own(cluster.held());
        shared.clone().refresh().await?;
        shared.hesitate();
        let committer = shared.clone().supervise("the committer", commit::run(shared.clone(), jobs));
        shared.world.spawn(Box::pin(shared.tasks.track_future(committer)));
        Ok(shared)
    }

    /// Joins the cluster, and begins to wake machines.
    pub fn start(self: &Arc<Self>) {
        self.spawn_vital("the lease loop", self.cluster.clone().run());
        self.spawn_vital("the timer loop", timers::run(self.clone()));
        if let Some(skipper) = self.world.skipper() {
            self.spawn_vital("the skipping clock", skipper.clone().run(self.clone()));
        }
    }

    pub fn directory(&self) -> Arc<Directory> {
        self.directory.read().clone()
    }

    /// Work in the background. It is dropped at any await when the server stops, as in a crash.
    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        let work = self.tasks.track_future(self.stopping.clone().run_until_cancelled_owned(work));
        self.world.spawn(Box::pin(work.map(drop)));
    }

    /// Ends the polls, hands over its slots, and leaves. `calls` is ready once no call is in flight.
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

    /// The events of `excerpt`, or as many of the first as come to about `bytes_max`.
    pub async fn read(&self, excerpt: &Excerpt, bytes_max: usize) -> Result<Events> {
        let Excerpt { key, stored, cached } = excerpt;
        if stored.is_empty() {
            return Ok(cached.clone());
        }
        let (mut bytes, mut end) = (BytesMut::new(), stored.start);
        for batch in self.store.events(*key, stored.clone(), bytes_max).await? {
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

    /// The one event of `excerpt`.
    pub async fn read_event(&self, excerpt: &Excerpt) -> Result<HistoryEvent> {
        self.read(excerpt, 0).await?.decode()?.pop().ok_or_else(|| Error::damaged("an event is missing"))
    }

    /// Every event of `excerpt`. The pages are small, so that other calls get their turn between them.
    pub async fn read_each(&self, mut excerpt: Excerpt, mut take: impl FnMut(HistoryEvent)) -> Result<()> {
        loop {
            let page = self.read(&excerpt, 64 << 10).await?;
            for event in page.decode_each() {
                take(event?);
            }
            if page.ids.end >= excerpt.stored.end {
                return Ok(());
            }
            excerpt.stored.start = page.ids.end;
        }
    }
}
