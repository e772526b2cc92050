//! Which node owns which slot, and calls between nodes.
//!
//! Knows nothing of workflow rules. Nodes agree through the store alone, and a server on a file is a
//! cluster of one that needs no lease.

mod calls;
mod member;
mod mesh;
mod probe;
mod rollback;
mod roster;
mod tenure;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use async_trait::async_trait;
pub use calls::{Link, LinkError, Request};
pub use mesh::Mesh;
use outlast_core::{Error, Result, Role, Slot, Slots, Time};
pub use outlast_store::NodeId;
use outlast_store::Store;
use parking_lot::{Mutex, RwLock};
pub use rollback::{Rollback, report_restore};
pub use roster::Node;
use roster::Roster;
use tenure::Tenure;
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

/// Whatever keeps state for the slots of a node.
#[async_trait]
pub trait Tenant: Send + Sync {
    /// Reads again what [`Cluster::announce`] announces.
    async fn refresh(self: Arc<Self>) -> Result<()>;

    /// Slots have moved, here or elsewhere, or this node's lease is good again. News may have gone astray.
    fn reconsider(self: Arc<Self>);

    /// Returns when nothing of the slots that it no longer holds is in memory or on its way to the store.
    /// If it holds none, it trusts nothing else that it has read or reserved.
    async fn vacate(self: Arc<Self>);

    /// Records that workers may be ahead of the store. No node has a slot meanwhile.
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
    /// How long a silent node keeps its slots.
    pub term: Duration,
    /// The wall clock.
    pub clock: Box<dyn Fn() -> Time + Send + Sync>,
}

pub struct Cluster {
    membership: Option<Membership>,
    tenant: OnceLock<Weak<dyn Tenant>>,
    tenure: RwLock<Tenure>,
    view: watch::Sender<Arc<View>>,
    /// Asks for the roster to be read now.
    nudge: Notify,
    leaving: CancellationToken,
    handlers: RwLock<BTreeMap<&'static str, calls::Handler>>,
    obstacle: Mutex<Option<probe::Obstacle>>,
}

/// The roster, as this node last read it.
#[derive(Default)]
struct View {
    version: i64,
    roster: Roster,
    fates: BTreeMap<NodeId, Fate>,
}

#[derive(Clone, Default)]
struct Fate {
    leaving: CancellationToken,
    gone: CancellationToken,
}

impl Cluster {
    pub fn alone() -> Arc<Self> {
        let node = Node { slots: Slots::all().bitmap().to_vec(), ..Node::new(0, "", &Role::ALL) };
        let roster = Roster { nodes: vec![node], ..Roster::default() };
        Self::new(None, Slots::all(), View { roster, ..View::default() })
    }

    /// It owns nothing until it is [run](Self::run).
    pub fn of(membership: Membership) -> Arc<Self> {
        let cluster = Self::new(Some(membership), Slots::none(), View::default());
        cluster.register::<probe::DialBack>(&cluster);
        cluster
    }

    fn new(membership: Option<Membership>, slots: Slots, view: View) -> Arc<Self> {
        let (tenant, nudge, leaving, handlers, obstacle) = Default::default();
        let tenure = RwLock::new(Tenure::new(0, slots));
        Arc::new(Self {
            membership,
            tenant,
            tenure,
            view: watch::Sender::new(view.into()),
            nudge,
            leaving,
            handlers,
            obstacle,
        })
    }

    pub fn set_tenant(&self, tenant: Weak<dyn Tenant>) {
        assert!(self.tenant.set(tenant).is_ok(), "a node has one tenant");
    }

    fn tenant(&self) -> Option<Arc<dyn Tenant>> {
        self.tenant.get()?.upgrade()
    }

    fn view(&self) -> Arc<View> {
        self.view.borrow().clone()
    }

    /// It changes when the node has been taken for dead, and joins again.
    pub fn id(&self) -> NodeId {
        self.tenure.read().node
    }

    pub fn is_alone(&self) -> bool {
        self.membership.is_none()
    }

    pub fn has_role(&self, role: Role) -> bool {
        self.membership.as_ref().is_none_or(|membership| membership.roles.contains(&role))
    }

    /// Whether the lease is good, and all that was announced is known here.
    pub fn is_in_touch(&self) -> bool {
        self.membership.as_ref().is_none_or(|membership| self.tenure.read().is_good((membership.clock)()))
    }

    /// Whether what is cached for the slot is true at this moment.
    pub fn owns(&self, slot: Slot) -> bool {
        self.membership.as_ref().is_none_or(|membership| {
            let tenure = self.tenure.read();
            tenure.slots.contains(slot) && tenure.is_good((membership.clock)())
        })
    }

    pub fn require(&self, slot: Slot) -> Result<()> {
        if self.owns(slot) { Ok(()) } else { Err(Error::Elsewhere(slot)) }
    }

    /// As [`Self::owns`], but whatever the state of the lease.
    pub fn holds(&self, slot: Slot) -> bool {
        self.is_alone() || self.tenure.read().slots.contains(slot)
    }

    pub fn held(&self) -> Slots {
        self.tenure.read().slots.clone()
    }

    /// As far as this node has heard.
    pub fn owner(&self, slot: Slot) -> Option<NodeId> {
        self.view.borrow().roster.nodes.iter().find(|node| slot.is_in(&node.slots)).map(|node| node.id)
    }

    pub fn nodes(&self) -> Vec<Node> {
        self.view.borrow().roster.nodes.clone()
    }

    pub fn nodes_with(&self, role: Role) -> Vec<NodeId> {
        self.view.borrow().roster.nodes.iter().filter(|node| node.has(role)).map(|node| node.id).collect()
    }

    pub fn has_node(&self, node: NodeId) -> bool {
        self.view.borrow().roster.node(node).is_some()
    }

    /// Ready once that node is shutting down, or gone.
    pub async fn leaving(&self, node: NodeId) {
        let fate = self.view.borrow().fates.get(&node).cloned();
        if let Some(fate) = fate {
            fate.leaving.cancelled().await;
        }
    }
}
