//! Keeps a namespace's standby on another cluster up to date, and swaps the two sides.
//!
//! The active cluster only notes which entities have changed. The standby reads that replication queue (`standby.rs`),
//! fetches each entity's state and new events (`sync.rs`), and says which entries it is done with. Both sides
//! keep telling each other how they stand (`heartbeat.rs`), and that is how a failover (`failover.rs`) spreads.
//! What workflows send to the other cluster goes through `relay.rs`.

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
use std::sync::{Arc, Weak};
use std::time::Duration;

pub use failover::FailoverNamespaceRequest;
pub use fetch::{FetchEventsRequest, FetchMachinesRequest};
pub use heartbeat::GreetPeerRequest;
pub use link::{Link, Site};
use outlast_core::namespace::Namespace;
use outlast_core::replication::{Replication, ReplicationRole};
use outlast_core::{Error, NamespaceKey, Result, Role};
use outlast_history::host::Entities;
use outlast_history::{Engine, Namespaces, Node};
use outlast_proto::own::ReplicationStatusResponse;
use outlast_store::Store;
use parking_lot::Mutex;
pub use relay::{RelayMessageRequest, ShareCatalogRequest};
use tokio::time::{Instant, sleep, timeout};

/// How often an active cluster greets its standby, and how soon anything that failed is tried again.
const BEAT: Duration = Duration::from_secs(1);
/// A lag that was measured longer ago than this is taken to have grown since.
const FRESH: Duration = Duration::from_secs(2);

pub struct Replicator {
    node: Arc<Node>,
    entities: Arc<Entities>,
    store: Arc<dyn Store>,
    namespaces: Arc<Namespaces>,
    site: Site,
    /// Of the namespaces that this node tends.
    health: Mutex<BTreeMap<NamespaceKey, Health>>,
    /// A history is written in one commit, so only one long one is in memory at a time.
    long_history: tokio::sync::Mutex<()>,
    /// Held while a standby is made, since the first two heartbeats can come at once.
    becoming_standby: tokio::sync::Mutex<()>,
}

struct Health {
    lag: Duration,
    measured_at: Instant,
    is_copying: bool,
    error: String,
}

impl Health {
    fn lag(&self) -> Duration {
        self.lag + self.measured_at.elapsed().saturating_sub(FRESH)
    }
}

/// What a namespace's work depends on. When it changes, that work begins anew.
#[derive(Clone, PartialEq)]
struct Assignment {
    key: NamespaceKey,
    name: String,
    peer: String,
    version: i64,
    leads: bool,
}

fn restored() -> Error {
    Error::Precondition(
        "the active side's store is a copy, and the standby may have more; go on with the copy by \
         `--replication-state normal`, or with the standby by `--active-cluster`"
            .into(),
    )
}

impl Replicator {
    pub(crate) fn start(engine: &Engine, store: Arc<dyn Store>, site: Site) -> Arc<Self> {
        let replicator = Arc::new(Self {
            node: engine.node.clone(),
            entities: engine.entities.clone(),
            store,
            namespaces: engine.namespaces.clone(),
            site,
            health: Mutex::default(),
            long_history: Default::default(),
            becoming_standby: Default::default(),
        });
        let node = &replicator.node;
        node.cluster.register::<heartbeat::Amend>(&replicator);
        node.cluster.register::<copies::NoteIncarnation>(&replicator);
        node.cluster.register::<failover::Lag>(&replicator);
        node.cluster.register::<sync::Sync>(&replicator);
        node.cluster.register::<sync::Keep>(&replicator);
        engine.workflows.set_peers(Arc::downgrade(&replicator) as Weak<_>);
        node.supervisor.spawn_vital("the loop that shares catalogs", replicator.clone().share_catalogs());
        node.registry
            .startup_fenced_namespaces()
            .into_iter()
            .for_each(|key| node.supervisor.spawn(replicator.clone().confirm_active(key)));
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
        let (name, own) = (self.namespace(key)?.name().to_owned(), self.replication(key)?);
        Ok(Assignment { key, name, version: own.version, leads: own.leads(), peer: own.peer })
    }

    /// Unless it is another node's.
    fn assignment_here(&self, key: NamespaceKey) -> Option<Assignment> {
        self.assignment(key).ok().filter(|_| self.node.cluster.holds(key.shard(Role::Worker)))
    }

    async fn supervise(self: Arc<Self>) {
        loop {
            let (changed, registry) = (self.node.registry.changed(), self.node.registry.snapshot());
            let keys =
                Vec::from_iter(registry.iter().filter(|it| it.replicated().is_some()).map(|it| it.key()));
            for &key in keys.iter().filter(|key| self.assignment_here(**key).is_some()) {
                self.health.lock().entry(key).or_insert_with(|| {
                    self.node.supervisor.spawn(self.clone().tend(key));
                    Health {
                        lag: Duration::ZERO,
                        measured_at: Instant::now(),
                        is_copying: false,
                        error: String::new(),
                    }
                });
            }
            // Shards move without a word.
            if keys.is_empty() { changed.await } else { _ = timeout(BEAT, changed).await }
        }
    }

    async fn tend(self: Arc<Self>, key: NamespaceKey) {
        while let Some(assignment) = self.assignment_here(key) {
            let has_changed = async {
                while let changed = self.node.registry.changed()
                    && self.assignment_here(key).as_ref() == Some(&assignment)
                {
                    _ = timeout(BEAT, changed).await;
                }
            };
            tokio::select! {
                biased;
                () = has_changed => {}
                () = self.lead(&assignment), if assignment.leads => {}
                () = self.follow(&assignment), if !assignment.leads => {}
                () = self.tell_parents(&assignment) => {}
            }
        }
        self.health.lock().remove(&key);
    }

    /// Tries until it works, and meanwhile shows why it does not.
    async fn insist<T, Attempt: Future<Output = Result<T>>>(
        &self,
        assignment: &Assignment,
        attempt: impl Fn() -> Attempt,
    ) -> T {
        loop {
            match attempt().await {
                Ok(value) => return value,
                Err(error) => self.note_error(assignment, &error),
            }
            sleep(BEAT).await;
        }
    }

    fn note_error(&self, assignment: &Assignment, error: &Error) {
        if let Some(health) = self.health.lock().get_mut(&assignment.key)
            && std::mem::replace(&mut health.error, error.to_string()).is_empty()
        {
            tracing::warn!(namespace = ?assignment.name, peer = ?assignment.peer, error = ?health.error, "replication is held up");
        }
    }

    /// All is well. With no `lag`, a full copy is under way.
    fn note_progress(&self, assignment: &Assignment, lag: Option<Duration>) {
        if let Some(health) = self.health.lock().get_mut(&assignment.key) {
            health.is_copying = lag.is_none();
            (health.lag, health.measured_at) =
                lag.map_or((health.lag, health.measured_at), |lag| (lag, Instant::now()));
            if !std::mem::take(&mut health.error).is_empty() {
                tracing::info!(namespace = ?assignment.name, peer = ?assignment.peer, "replication goes on");
            }
        }
    }

    /// The age of the oldest change that the standby lacks.
    async fn replication_queue_age(&self, key: NamespaceKey) -> Result<Duration> {
        let oldest = self.store.replication_tasks(key, 1).await?.pop();
        Ok(oldest.map_or(Duration::ZERO, |entry| self.node.world.now() - entry.at))
    }

    /// Of the namespaces that this node tends.
    pub fn lags(&self) -> Vec<(NamespaceKey, Duration)> {
        self.health.lock().iter().map(|(key, health)| (*key, health.lag())).collect()
    }

    pub fn status(&self, namespace: &Namespace) -> Result<ReplicationStatusResponse> {
        let (registry, prefix) = (self.node.registry.snapshot(), namespace.diverged_prefix());
        let diverged = registry.iter().filter(|it| {
            it.replication_role() == ReplicationRole::Diverged && it.name().starts_with(&prefix)
        });
        let diverged = diverged.map(|it| it.name().to_owned()).collect();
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
            (status.lag_ms, status.error) =
                health.map(|it| (it.lag().as_millis() as u64, it.error.clone())).unwrap_or_default();
        }
        Ok(status)
    }
}
