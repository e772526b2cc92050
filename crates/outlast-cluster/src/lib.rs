//! Which node owns which shard, and calls between nodes.
//!
//! Knows nothing of workflow rules. Nodes agree through the store alone, and a server on a file is a
//! cluster of one that needs no lease.
//!
//! Start with `member.rs`, which describes leases and shard moves.

mod calls;
mod lease;
mod member;
mod mesh;
mod probe;
mod rebalance;
mod renewal;
mod rollback;
mod schema;
mod scope;
mod shard_map;
mod view;
mod wire_error;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use async_trait::async_trait;
pub use calls::{AskError, Request, Routed, Transport, TransportError};
use lease::Lease;
pub use mesh::Mesh;
use outlast_core::{Error, Result, Role, Shard, Shards, Time};
pub use outlast_store::NodeId;
use outlast_store::{Leases, Store};
use parking_lot::{Mutex, RwLock};
pub use rollback::{Rollback, report_restore};
pub use schema::{Answer, Call};
pub use scope::Scope;
pub use shard_map::Node;
use shard_map::ShardMap;
use tokio::sync::{Notify, watch};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use view::View;

/// The usual pause after a request to the store, or to another node, has failed.
const RETRY: Duration = Duration::from_millis(100);
/// No shard map has this version, so a renewal that names it always brings the shard map.
const NO_VERSION: i64 = -1;

/// Whatever keeps state for the shards of a node.
#[async_trait]
pub trait ShardListener: Send + Sync {
    /// Reads again what every node keeps in memory, such as the namespaces. See [`Cluster::announce`].
    async fn refresh(self: Arc<Self>) -> Result<()>;

    /// Shards have moved, between any nodes, or this node's lease is good again. Queue events may have been lost.
    fn on_rebalance(self: Arc<Self>);

    /// Returns when nothing of the shards that the node no longer holds is in memory or on its way to the store.
    /// A node that holds none must also invalidate all else that it has read or reserved.
    async fn unload(self: Arc<Self>);

    /// Records that workers may be ahead of the store. No node has a shard meanwhile.
    async fn guard(self: Arc<Self>, rollback: Rollback) -> Result<()>;

    /// Random bits, for the node's id.
    fn entropy(&self) -> u128;
}

/// How a node takes part in a cluster.
pub struct Membership {
    /// The store must have leases.
    pub store: Arc<Store>,
    pub transport: Arc<dyn Transport>,
    /// Where the transport of another node reaches this one.
    pub address: String,
    pub roles: Vec<Role>,
    /// How long a silent node keeps its shards.
    pub term: Duration,
    /// The wall clock.
    pub clock: Box<dyn Fn() -> Time + Send + Sync>,
}

impl Membership {
    fn leases(&self) -> &dyn Leases {
        self.store.leases().expect("a cluster's store has leases")
    }
}

/// One node's part in its cluster.
pub struct Cluster {
    /// Missing in a cluster of one.
    membership: Option<Membership>,
    shard_listener: OnceLock<Weak<dyn ShardListener>>,
    lease: RwLock<Lease>,
    view: watch::Sender<Arc<View>>,
    /// Brings the next renewal forward, and with it the next read of the shard map.
    renew_now: Notify,
    /// Cancelled when this node begins to shut down.
    leaving: CancellationToken,
    /// By [`Request::METHOD`].
    handlers: RwLock<BTreeMap<&'static str, calls::Handler>>,
    obstacle: Mutex<Option<probe::Obstacle>>,
}

impl Cluster {
    /// A cluster of one node, which has every shard for ever.
    pub fn alone() -> Arc<Self> {
        let node = Node { shards: Shards::all().bitmap().to_vec(), ..Node::new(0, "", &Role::ALL) };
        let shard_map = ShardMap { nodes: vec![node], ..ShardMap::default() };
        Self::new(None, Shards::all(), View { shard_map, ..View::default() })
    }

    /// The node owns nothing until it is [run](Self::run).
    pub fn of(membership: Membership) -> Arc<Self> {
        let cluster = Self::new(Some(membership), Shards::none(), View::default());
        cluster.register::<schema::DialBack>(&cluster);
        cluster.register::<schema::CheckLease>(&cluster);
        cluster
    }

    fn new(membership: Option<Membership>, shards: Shards, view: View) -> Arc<Self> {
        Arc::new(Self {
            membership,
            shard_listener: OnceLock::new(),
            lease: RwLock::new(Lease::new(0, shards)),
            view: watch::Sender::new(view.into()),
            renew_now: Notify::new(),
            leaving: CancellationToken::new(),
            handlers: RwLock::default(),
            obstacle: Mutex::default(),
        })
    }

    pub fn set_shard_listener(&self, shard_listener: Weak<dyn ShardListener>) {
        assert!(self.shard_listener.set(shard_listener).is_ok(), "a node has one shard listener");
    }

    fn shard_listener(&self) -> Option<Arc<dyn ShardListener>> {
        self.shard_listener.get()?.upgrade()
    }

    async fn refresh(&self) -> Result<()> {
        let Some(shard_listener) = self.shard_listener() else { return Ok(()) };
        shard_listener.refresh().await
    }

    async fn guard(&self, rollback: Rollback) -> Result<()> {
        let shard_listener = self.shard_listener().ok_or_else(stopped)?;
        shard_listener.guard(rollback).await
    }

    fn on_rebalance(&self) {
        if let Some(shard_listener) = self.shard_listener() {
            shard_listener.on_rebalance();
        }
    }

    async fn unload(&self) {
        if let Some(shard_listener) = self.shard_listener() {
            shard_listener.unload().await;
        }
    }

    fn view(&self) -> Arc<View> {
        self.view.borrow().clone()
    }

    /// This node's id. It changes when the node loses its lease, and joins again.
    pub fn id(&self) -> NodeId {
        self.lease.read().node
    }

    pub fn is_alone(&self) -> bool {
        self.membership.is_none()
    }

    pub fn has_role(&self, role: Role) -> bool {
        self.membership.as_ref().is_none_or(|membership| membership.roles.contains(&role))
    }

    /// Whether the lease is good, and all that was announced is known here.
    pub fn is_in_touch(&self) -> bool {
        self.membership.as_ref().is_none_or(|membership| self.lease.read().is_good((membership.clock)()))
    }

    /// Whether this node may serve the shard at this moment: it holds the shard, and its lease is good.
    pub fn owns(&self, shard: Shard) -> bool {
        self.membership.as_ref().is_none_or(|membership| {
            let lease = self.lease.read();
            lease.shards.contains(shard) && lease.is_good((membership.clock)())
        })
    }

    /// Guards work on a shard, which may have moved since the work was routed here.
    pub fn require(&self, shard: Shard) -> Result<()> {
        if cfg!(debug_assertions) {
            Scope::assert_allows(shard);
        }
        if self.owns(shard) { Ok(()) } else { Err(Error::NotOwner(shard)) }
    }

    /// Whether this node has the shard and is not giving it up, whatever the state of its lease.
    pub fn holds(&self, shard: Shard) -> bool {
        self.is_alone() || self.lease.read().shards.contains(shard)
    }

    /// The shards that this node [holds](Self::holds).
    pub fn held(&self) -> Shards {
        self.lease.read().shards.clone()
    }

    /// The node that has the shard, as far as this node has heard.
    pub fn owner(&self, shard: Shard) -> Option<NodeId> {
        self.view.borrow().shard_map.nodes.iter().find(|node| shard.is_in(&node.shards)).map(|node| node.id)
    }

    pub fn nodes(&self) -> Vec<Node> {
        self.view.borrow().shard_map.nodes.clone()
    }

    pub fn nodes_with(&self, role: Role) -> Vec<NodeId> {
        self.view.borrow().shard_map.nodes.iter().filter(|node| node.has(role)).map(|node| node.id).collect()
    }

    pub fn has_node(&self, node: NodeId) -> bool {
        self.view.borrow().shard_map.node(node).is_some()
    }

    /// Ready once that node is shutting down, or gone.
    pub async fn leaving(&self, node: NodeId) {
        let signals = self.view.borrow().node_signals.get(&node).cloned();
        if let Some(signals) = signals {
            signals.leaving.cancelled().await;
        }
    }
}

fn stopped() -> Error {
    Error::Unavailable("the node has stopped".into())
}

/// Gives up on `work` after `limit`.
async fn within<T, E: Into<Error>>(limit: Duration, work: impl Future<Output = Result<T, E>>) -> Result<T> {
    match timeout(limit, work).await {
        Ok(result) => result.map_err(Into::into),
        Err(_) => Err(Error::Unavailable("it does not answer".into())),
    }
}
