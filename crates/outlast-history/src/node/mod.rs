//! The parts of a node that every kind of entity shares.
//!
//! Each part has one job, keeps its own state, and is given the other parts that it needs. No part knows of
//! [`Node`], which holds them and passes on the few events that concern several at once.

mod committer;
mod fence_generation;
mod histories;
mod hot_keys;
mod lag;
mod pace;
mod queue_events;
mod registry;
mod rollback;
mod row_ids;
mod search;
mod serving_since;
mod started_task;
mod supervisor;
mod timers;
mod wire;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use committer::{Action, Receipt, WriteStream};
use committer::{CommitInDoubt, Committer};
use fence_generation::FenceGeneration;
use histories::Histories;
pub(crate) use histories::PAGE_BYTES;
use hot_keys::HotKeys;
use lag::Lag;
use outlast_cluster::Cluster;
use outlast_core::{Limits, NamespaceKey, Result};
use outlast_matching::Matching;
use outlast_store::Store;
use queue_events::QueueNotifier;
pub(crate) use queue_events::{QueueEvent, STICKY_SILENCE};
pub use registry::Registry;
pub(crate) use rollback::guard_namespaces;
pub use rollback::mark_restored;
use row_ids::RowIds;
use search::Search;
pub use search::{Counted, Listed};
use serving_since::ServingSince;
pub(crate) use started_task::{Dispatch, HasToken, Requeuer, StartedTask};
use supervisor::Supervisor;
use timers::Timers;
pub(crate) use timers::WakeEntity;
use tokio::time::timeout;

use crate::metrics::Metrics;
use crate::world::World;

/// How long each stage of winding down may take.
const GRACE: Duration = Duration::from_secs(3);
const LAST_COMMIT_WAIT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq)]
pub struct Options {
    pub limits: Limits,
    /// Roughly how much memory idle entities may keep.
    pub cache_bytes: usize,
    /// How many deadlines are read from the store at once.
    pub timers_per_page: usize,
    /// With this many polls and starts a second on a node of a cluster, a task queue opens a partition there.
    pub lending_rate_min: usize,
}

impl Default for Options {
    fn default() -> Self {
        Self { limits: Limits::default(), cache_bytes: 32 << 20, timers_per_page: 2048, lending_rate_min: 10 }
    }
}

pub struct Node {
    pub cluster: Arc<Cluster>,
    pub world: Arc<dyn World>,
    pub limits: Arc<Limits>,
    pub supervisor: Arc<Supervisor>,
    pub metrics: Arc<Metrics>,
    pub registry: Arc<Registry>,
    pub matching: Arc<Matching<Dispatch>>,
    pub lag: Arc<Lag>,
    pub search: Search,
    pub histories: Histories,
    pub(crate) store: Arc<Store>,
    pub(crate) committer: Arc<Committer>,
    pub(crate) timers: Arc<Timers>,
    pub(crate) notifier: Arc<QueueNotifier>,
    pub(crate) row_ids: RowIds,
    pub(crate) hot_keys: HotKeys,
    pub(crate) serving_since: ServingSince,
    pub(crate) fence_generation: FenceGeneration,
    /// For the cache of each kind of entity.
    pub(crate) cache_bytes: usize,
}

impl Node {
    /// Reads the namespaces, and starts the committer.
    pub(crate) async fn open(
        store: Arc<Store>,
        cluster: Arc<Cluster>,
        world: Arc<dyn World>,
        options: Options,
    ) -> Result<Arc<Self>> {
        let limits = Arc::new(options.limits);
        let supervisor = Supervisor::new(&world);
        let metrics = Arc::new(Metrics::default());
        let lag = Arc::new(Lag::default());
        let registry = Registry::new(&store);
        let matching = Matching::new(store.clone(), limits.polls);
        let (committer, jobs) = Committer::new(&store, &metrics, &lag, limits.uncommitted_bytes);
        let timers = Timers::new(
            timers::Needs {
                store: store.clone(),
                cluster: cluster.clone(),
                world: world.clone(),
                supervisor: supervisor.clone(),
                registry: registry.clone(),
                committer: committer.clone(),
            },
            options.timers_per_page,
        );
        let node = Arc::new(Self {
            notifier: QueueNotifier::new(&cluster, &matching, &supervisor),
            search: Search::new(&store, &limits),
            histories: Histories::new(&store),
            row_ids: RowIds::new(&store),
            hot_keys: HotKeys::default(),
            serving_since: ServingSince::new(world.now()),
            fence_generation: FenceGeneration::default(),
            cache_bytes: options.cache_bytes,
            cluster,
            world,
            limits,
            supervisor,
            metrics,
            registry,
            matching,
            lag,
            store,
            committer,
            timers,
        });
        node.matching.own(node.cluster.held());
        node.refresh_namespaces().await?;
        node.registry.raise_startup_fence();

        let on_doubt = {
            let node = node.clone();
            move |commit| node.on_commit_in_doubt(commit)
        };
        let commits = node.committer.clone().run(jobs, node.supervisor.stopping().clone(), on_doubt);
        node.supervisor.spawn_vital_to_completion("the committer", commits);
        let store = node.store.clone();
        node.supervisor
            .spawn_vital("the loop that applies the log", async move { store.keep_applying_log().await });
        Ok(node)
    }

    /// What the node keeps its data in, for people to read.
    pub fn store_name(&self) -> &'static str {
        self.store.name()
    }

    /// Makes the namespace registry, and what the task queues know of it, true to the store.
    pub(crate) async fn refresh_namespaces(&self) -> Result<()> {
        let Some(mut update) = self.registry.read_update().await? else { return Ok(()) };
        // A queue may have gained a cap.
        self.fence_generation.raise();
        for &namespace in update.removed() {
            self.matching.configure(namespace, &[]);
            self.matching.route(namespace, None);
        }
        for namespace in update.changed() {
            self.matching.configure(namespace.key(), &namespace.policies);
        }
        let resumes_a_namespace = update.resumes_a_namespace();
        if resumes_a_namespace {
            // Its workers' heartbeats went to the other cluster, or were refused.
            self.serving_since.set(self.world.now());
        }
        update.publish();
        // After publishing, or runs would refuse the first pollers that they are offered.
        for namespace in update.changed() {
            self.matching.route(namespace.key(), namespace.routing());
        }
        if resumes_a_namespace {
            self.invalidate();
        }
        Ok(())
    }

    /// Shards have moved, or this node's lease is good again.
    pub(crate) fn on_rebalance(&self) {
        self.serving_since.set(self.world.now());
        self.fence_generation.raise();
        self.matching.own(self.cluster.held());
        self.invalidate();
    }

    /// The namespace's peer has answered, or cannot be reached.
    pub fn lift_startup_fence(&self, namespace: NamespaceKey) {
        self.registry.lift_startup_fence(namespace);
        self.invalidate();
    }

    fn on_commit_in_doubt(&self, commit: CommitInDoubt) {
        self.invalidate();
        if commit.changes_a_namespace {
            let cluster = self.cluster.clone();
            self.supervisor.spawn(async move { cluster.announce().await });
        }
    }

    /// The store may hold deadlines and tasks that the timers and task queues were not told of.
    fn invalidate(&self) {
        self.timers.invalidate();
        self.notifier.invalidate_all_queues();
    }

    /// Ends the polls, hands over the node's shards, and leaves. `calls` is ready once no call is in flight.
    pub async fn wind_down(&self, calls: impl Future) {
        self.supervisor.draining().cancel();
        _ = timeout(GRACE, self.cluster.hand_over()).await;
        _ = timeout(GRACE, calls).await;
        // A database that is away must not keep the process from ending. The node's lease then lapses.
        let departure = async {
            self.supervisor.stop().await;
            // If this fails, whoever serves the shards next applies the log.
            _ = self.store.apply_log().await;
            self.cluster.depart().await
        };
        if !matches!(timeout(LAST_COMMIT_WAIT, departure).await, Ok(Ok(()))) {
            tracing::warn!("the store does not answer, so the server stops as in a crash");
        }
    }
}
