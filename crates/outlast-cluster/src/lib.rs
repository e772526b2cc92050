//! Which node owns which shard, and calls between nodes.
//!
//! Knows nothing of workflow rules. Nodes agree through the store alone, and a server on a file is a
//! cluster of one that needs no lease.

mod calls;
mod lease;
mod member;
mod mesh;
mod probe;
mod rollback;
mod shard_map;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use async_trait::async_trait;
pub use calls::{Link, LinkError, Request};
use lease::Lease;
pub use mesh::Mesh;
use outlast_core::{Error, Result, Role, Shard, Shards, Time};
pub use outlast_store::NodeId;
use outlast_store::Store;
use parking_lot::{Mutex, RwLock};
pub use rollback::{Rollback, report_restore};
pub use shard_map::Node;
use shard_map::ShardMap;
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

/// Whatever keeps state for the shards of a node.
#[async_trait]
pub trait ShardListener: Send + Sync {
    /// Reads again what [`Cluster::announce`] announces.
    async fn refresh(self: Arc<Self>) -> Result<()>;

    /// Shards have moved, here or elsewhere, or this node's lease is good again. News may have gone astray.
    fn on_rebalance(self: Arc<Self>);

    /// Returns when nothing of the shards that it no longer holds is in memory or on its way to the store.
    /// If it holds none, it trusts nothing else that it has read or reserved.
    async fn unload(self: Arc<Self>);

    /// Records that workers may be ahead of the store. No node has a shard meanwhile.
    async fn guard(self: Arc<Self>, rollback: Rollback) -> Result<()>;

    fn entropy(&self) -> u128;
}

/// How a node takes part in a cluster.
pub struct Membership {
    /// It must have leases.
    pub store: Arc<dyn Store>,
    pub link: Arc<dyn Link>,
    /// Where the link of another node reaches this one.
    pub address: String,
    pub roles: Vec<Role>,
    /// How long a silent node keeps its shards.
    pub term: Duration,
    /// The wall clock.
    pub clock: Box<dyn Fn() -> Time + Send + Sync>,
}

pub struct Cluster {
    membership: Option<Membership>,
    shard_listener: OnceLock<Weak<dyn ShardListener>>,
    lease: RwLock<Lease>,
    view: watch::Sender<Arc<View>>,
    /// Asks for the shard map to be read now.
    nudge: Notify,
    leaving: CancellationToken,
    handlers: RwLock<BTreeMap<&'static str, calls::Handler>>,
    obstacle: Mutex<Option<probe::Obstacle>>,
}

/// The shard map, as this node last read it.
#[derive(Default)]
struct View {
    version: i64,
    shard_map: ShardMap,
    node_signals: BTreeMap<NodeId, NodeSignals>,
}

#[derive(Clone, Default)]
struct NodeSignals {
    leaving: CancellationToken,
    gone: CancellationToken,
}

impl Cluster {
    pub fn alone() -> Arc<Self> {
        let node = Node { shards: Shards::all().bitmap().to_vec(), ..Node::new(0, "", &Role::ALL) };
        let shard_map = ShardMap { nodes: vec![node], ..ShardMap::default() };
        Self::new(None, Shards::all(), View { shard_map, ..View::default() })
    }

    /// It owns nothing until it is [run](Self::run).
    pub fn of(membership: Membership) -> Arc<Self> {
        let cluster = Self::new(Some(membership), Shards::none(), View::default());
        cluster.register::<probe::DialBack>(&cluster);
        cluster
    }

    fn new(membership: Option<Membership>, shards: Shards, view: View) -> Arc<Self> {
        let (shard_listener, nudge, leaving, handlers, obstacle) = Default::default();
        let lease = RwLock::new(Lease::new(0, shards));
        Arc::new(Self {
            membership,
            shard_listener,
            lease,
            view: watch::Sender::new(view.into()),
            nudge,
            leaving,
            handlers,
            obstacle,
        })
    }

    pub fn set_shard_listener(&self, shard_listener: Weak<dyn ShardListener>) {
        assert!(self.shard_listener.set(shard_listener).is_ok(), "a node has one tenant");
    }

    fn shard_listener(&self) -> Option<Arc<dyn ShardListener>> {
        self.shard_listener.get()?.upgrade()
    }

    fn view(&self) -> Arc<View> {
        self.view.borrow().clone()
    }

    /// It changes when the node has been taken for dead, and joins again.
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

    /// Whether what is cached for the shard is true at this moment.
    pub fn owns(&self, shard: Shard) -> bool {
        self.membership.as_ref().is_none_or(|membership| {
            let lease = self.lease.read();
            lease.shards.contains(shard) && lease.is_good((membership.clock)())
        })
    }

    pub fn require(&self, shard: Shard) -> Result<()> {
        if self.owns(shard) { Ok(()) } else { Err(Error::NotOwner(shard)) }
    }

    /// As [`Self::owns`], but whatever the state of the lease.
    pub fn holds(&self, shard: Shard) -> bool {
        self.is_alone() || self.lease.read().shards.contains(shard)
    }

    pub fn held(&self) -> Shards {
        self.lease.read().shards.clone()
    }

    /// As far as this node has heard.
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
