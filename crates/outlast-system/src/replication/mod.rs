//! Keeps a namespace's standby on another cluster up to date, and swaps the two clusters' roles.
//!
//! The active cluster only notes which entities have changed. The standby reads that replication queue
//! (`standby.rs`), fetches the entities' states and new events in batches (`batch.rs`, served by `fetch.rs`), stores
//! them (`sync.rs`), and says which entries it is done with. The clusters keep telling each other how they stand
//! (`heartbeat.rs`), and that is how a failover (`failover.rs`) spreads. What workflows send to the other cluster goes
//! through `relay.rs`.
//!
//! Throughout, `own` is this cluster's view of a namespace, and `theirs` is the peer's.

mod active;
mod amend;
mod batch;
mod configure;
mod copies;
mod failover;
mod fetch;
mod heartbeat;
mod link;
mod parents;
mod relay;
mod standby;
mod sync;

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Weak};
use std::time::Duration;

pub use batch::BatchSizes;
pub use link::{Link, Site};
use outlast_core::namespace::Namespace;
use outlast_core::replication::{Replication, ReplicationRole};
use outlast_core::{Error, NamespaceKey, Result, Role};
use outlast_history::host::Entities;
use outlast_history::{Engine, Namespaces, Node};
pub use outlast_proto::own::FailoverNamespaceRequest;
use outlast_proto::own::ReplicationStatusResponse;
use outlast_store::{ReplicationTask, Store};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

pub use crate::schema::greet_peer_request::SyncRequest;
use crate::schema::{AmendReplication, KeepDiverged, NotePeerIncarnation, ReplicationLag, SyncBatch};
pub use crate::schema::{
    FetchEventsRequest, FetchExecutionsRequest, FetchExecutionsResponse, FetchMachinesRequest,
    GreetPeerRequest, GreetPeerResponse, RelayMessageRequest, ShareCatalogRequest,
};

/// How often a cluster sends its standby a heartbeat, and its peers its catalog.
const HEARTBEAT_EVERY: Duration = Duration::from_secs(1);
/// How soon anything that failed is tried again.
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// The registry does not change when a shard moves, so a node looks this often at which namespaces are its own.
const SHARD_CHECK_EVERY: Duration = Duration::from_secs(1);
/// A lag that was measured longer ago than this is taken to have grown since.
const LAG_FRESH_FOR: Duration = Duration::from_secs(2);

pub struct Replicator {
    node: Arc<Node>,
    entities: Arc<Entities>,
    store: Arc<Store>,
    namespaces: Arc<Namespaces>,
    site: Site,
    /// Has an entry for as long as this node replicates the namespace.
    health: Mutex<BTreeMap<NamespaceKey, Health>>,
    /// A history is written in one commit, so this lets only one long history into memory at a time.
    long_history: tokio::sync::Mutex<()>,
    /// Held while a standby is made, since the first two heartbeats can come at once.
    becoming_standby: tokio::sync::Mutex<()>,
    /// The most executions to ask for in one call. It falls while answers are slow.
    fetched_at_once: AtomicUsize,
}

struct Health {
    lag: Duration,
    measured_at: Instant,
    is_copying: bool,
    /// What holds replication up, or empty.
    error: String,
}

impl Health {
    fn new() -> Self {
        Self { lag: Duration::ZERO, measured_at: Instant::now(), is_copying: false, error: String::new() }
    }

    fn lag(&self) -> Duration {
        self.lag + self.measured_at.elapsed().saturating_sub(LAG_FRESH_FOR)
    }
}

/// What a namespace's work depends on. When it changes, that work begins anew.
#[derive(Clone, PartialEq)]
struct Assignment {
    key: NamespaceKey,
    name: String,
    peer: String,
    version: i64,
    /// This cluster is active, or in handover.
    leads: bool,
}

fn held_up_by_restore() -> Error {
    Error::Precondition(
        "the active cluster's store is a copy, and the standby may have more; go on with the copy by \
         `--replication-state normal`, or with the standby by `--active-cluster`"
            .into(),
    )
}

impl Replicator {
    pub(crate) fn start(engine: &Engine, store: Arc<Store>, site: Site) -> Arc<Self> {
        let replicator = Arc::new(Self {
            node: engine.node.clone(),
            entities: engine.entities.clone(),
            store,
            namespaces: engine.namespaces.clone(),
            site,
            health: Mutex::default(),
            long_history: tokio::sync::Mutex::default(),
            becoming_standby: tokio::sync::Mutex::default(),
            fetched_at_once: AtomicUsize::new(usize::MAX),
        });
        let node = &replicator.node;
        node.cluster.register::<AmendReplication>(&replicator);
        node.cluster.register::<NotePeerIncarnation>(&replicator);
        node.cluster.register::<ReplicationLag>(&replicator);
        node.cluster.register::<FetchMachinesRequest>(&replicator);
        node.cluster.register::<SyncBatch>(&replicator);
        node.cluster.register::<KeepDiverged>(&replicator);
        engine.workflows.set_peers(Arc::downgrade(&replicator) as Weak<_>);
        node.supervisor.spawn_vital("the loop that shares catalogs", replicator.clone().share_catalogs());
        for key in node.registry.startup_fenced_namespaces() {
            node.supervisor.spawn(replicator.clone().confirm_active(key));
        }
        node.supervisor.spawn_vital("the replication loop", replicator.clone().supervise());
        replicator
    }

    pub fn cluster_name(&self) -> &str {
        &self.site.name
    }

    fn namespace(&self, key: NamespaceKey) -> Result<Arc<Namespace>> {
        let found = self.node.registry.snapshot().by_key(key).filter(|it| it.is_in_service()).cloned();
        found.ok_or_else(|| Error::not_found("the namespace has been deleted"))
    }

    fn replication(&self, key: NamespaceKey) -> Result<Replication> {
        let found = self.namespace(key)?.replicated().cloned();
        found.ok_or_else(|| Error::Precondition("the namespace has no standby".into()))
    }

    fn assignment(&self, key: NamespaceKey) -> Result<Assignment> {
        let name = self.namespace(key)?.name().to_owned();
        let own = self.replication(key)?;
        Ok(Assignment { key, name, version: own.version, leads: own.leads(), peer: own.peer })
    }

    /// Fails unless this cluster is the namespace's standby at that failover version.
    fn require_standby(&self, key: NamespaceKey, version: i64) -> Result<Assignment> {
        let assignment = self.assignment(key)?;
        if assignment.leads || assignment.version != version {
            return Err(Error::Unavailable("the namespace has failed over".into()));
        }
        Ok(assignment)
    }

    /// Gives nothing if the namespace is not replicated, or if another node replicates it.
    fn assignment_here(&self, key: NamespaceKey) -> Option<Assignment> {
        self.assignment(key).ok().filter(|_| self.node.cluster.holds(key.shard(Role::Worker)))
    }

    /// Starts a task for each namespace that this node should replicate. Never returns.
    async fn supervise(self: Arc<Self>) {
        loop {
            let changed = self.node.registry.changed();
            let registry = self.node.registry.snapshot();
            let replicated = registry.iter().filter(|namespace| namespace.replicated().is_some());
            let keys = Vec::from_iter(replicated.map(|namespace| namespace.key()));
            for &key in keys.iter().filter(|key| self.assignment_here(**key).is_some()) {
                self.health.lock().entry(key).or_insert_with(|| {
                    self.node.supervisor.spawn(self.clone().replicate(key));
                    Health::new()
                });
            }
            if keys.is_empty() {
                changed.await;
            } else {
                _ = timeout(SHARD_CHECK_EVERY, changed).await;
            }
        }
    }

    /// Does this cluster's part for one namespace, for as long as that falls to this node.
    async fn replicate(self: Arc<Self>, key: NamespaceKey) {
        while let Some(assignment) = self.assignment_here(key) {
            tokio::select! {
                biased;
                () = self.wait_for_reassignment(&assignment) => {}
                () = self.run_as_active(&assignment), if assignment.leads => {}
                () = self.run_as_standby(&assignment), if !assignment.leads => {}
                () = self.tell_parents(&assignment) => {}
            }
        }
        self.health.lock().remove(&key);
    }

    async fn wait_for_reassignment(&self, assignment: &Assignment) {
        loop {
            let changed = self.node.registry.changed();
            if self.assignment_here(assignment.key).as_ref() != Some(assignment) {
                return;
            }
            _ = timeout(SHARD_CHECK_EVERY, changed).await;
        }
    }

    /// Tries until the attempt succeeds. Meanwhile the namespace's status shows its last error.
    async fn retry<T, Attempt: Future<Output = Result<T>>>(
        &self,
        assignment: &Assignment,
        attempt: impl Fn() -> Attempt,
    ) -> T {
        loop {
            match attempt().await {
                Ok(value) => return value,
                Err(error) => self.note_error(assignment, &error),
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    /// Logs only the first error since the last progress.
    fn note_error(&self, assignment: &Assignment, error: &Error) {
        let mut all = self.health.lock();
        let Some(health) = all.get_mut(&assignment.key) else { return };
        let was_healthy = health.error.is_empty();
        health.error = error.to_string();
        if was_healthy {
            let Assignment { name, peer, .. } = assignment;
            tracing::warn!(namespace = ?name, ?peer, error = ?health.error, "replication is held up");
        }
    }

    /// Nothing holds replication up. With no `lag`, a full copy is under way.
    fn note_progress(&self, assignment: &Assignment, lag: Option<Duration>) {
        let mut all = self.health.lock();
        let Some(health) = all.get_mut(&assignment.key) else { return };
        health.is_copying = lag.is_none();
        if let Some(lag) = lag {
            health.lag = lag;
            health.measured_at = Instant::now();
        }
        if !health.error.is_empty() {
            health.error.clear();
            tracing::info!(namespace = ?assignment.name, peer = ?assignment.peer, "replication goes on");
        }
    }

    /// A page of this cluster's entities, for a full copy.
    async fn scan(&self, key: NamespaceKey, after: Option<&ReplicationTask>) -> Result<Vec<ReplicationTask>> {
        Ok(self.store.scan_namespace(key, after, self.site.batch_sizes.page_entries).await?)
    }

    /// The age of the oldest change that the standby lacks.
    async fn replication_queue_age(&self, key: NamespaceKey) -> Result<Duration> {
        let oldest = self.store.replication_tasks(key, 1).await?.pop();
        Ok(oldest.map_or(Duration::ZERO, |entry| self.node.world.now() - entry.at))
    }

    /// The lag of each namespace that this node replicates.
    pub fn lags(&self) -> Vec<(NamespaceKey, Duration)> {
        self.health.lock().iter().map(|(key, health)| (*key, health.lag())).collect()
    }

    pub fn status(&self, namespace: &Namespace) -> Result<ReplicationStatusResponse> {
        let registry = self.node.registry.snapshot();
        let prefix = namespace.diverged_prefix();
        let diverged = registry.iter().filter(|other| {
            other.replication_role() == ReplicationRole::Diverged && other.name().starts_with(&prefix)
        });
        let diverged = diverged.map(|other| other.name().to_owned()).collect();
        let mut status = ReplicationStatusResponse {
            replication_role: namespace.replication_role().into(),
            diverged,
            ..Default::default()
        };
        if let Some(replication) = namespace.replicated() {
            self.node.cluster.require(namespace.key().shard(Role::Worker))?;
            let all = self.health.lock();
            let health = all.get(&namespace.key());
            status.peer.clone_from(&replication.peer);
            status.is_copying = health.is_none_or(|health| health.is_copying);
            if let Some(health) = health {
                status.lag_ms = health.lag().as_millis() as u64;
                status.error.clone_from(&health.error);
            }
        }
        Ok(status)
    }
}
