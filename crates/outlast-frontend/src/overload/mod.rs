//! What keeps the server within its memory, and prompt for the quiet, however much it is offered.
//!
//! A call is charged to its connection while it travels, and to its namespace while it is served. It
//! then takes an admission permit from that namespace's pool for its request class. All this comes before the
//! request is decoded, so a refusal is cheap and has changed nothing.

mod budget;
mod entries;
mod peer;
mod queues;

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use budget::{Account, Budget, Charge};
use bytes::Bytes;
use outlast_cluster::NodeId;
use outlast_core::{Error, NamespaceKey, Result, Role};
use outlast_history::{Engine, Namespaces, Node};
use outlast_proto::api::ResourceExhaustedCause;
use parking_lot::Mutex;
pub use peer::Peer;
use queues::{AdmissionPermit, AdmissionQueues, Pool};
use tokio::sync::Semaphore;

use crate::found_namespace::FoundNamespace;
use crate::method::{Class, Method, Waits};

/// A call's task, stream and headers.
const CALL_BYTES: usize = 4 << 10;
/// A request is held as it came, decoded, and as events.
const REQUEST_COPIES: usize = 3;
/// A call that is still there after this long waits for a worker, and no longer for the server.
const PERMIT_LAPSE: Duration = Duration::from_millis(100);

pub struct Gate {
    node: Arc<Node>,
    namespaces: Arc<Namespaces>,
    connections: Arc<Semaphore>,
    transfers: Arc<Budget>,
    working: Arc<Budget>,
    waiting: Arc<Budget>,
    loads: Mutex<BTreeMap<NamespaceKey, Arc<NamespaceLoad>>>,
}

/// Waits are counted apart from work, which they must not keep out.
struct NamespaceLoad {
    namespace: NamespaceKey,
    work: Arc<Account>,
    polls: Arc<Account>,
    waits: Arc<Account>,
    queues: Arc<AdmissionQueues>,
}

/// To be kept until the call ends.
pub struct Admitted {
    _charge: Charge,
    permit: Option<AdmissionPermit>,
    may_wait: bool,
}

/// What one call takes, by its method's declaration.
pub(crate) struct Demand {
    pub may_wait: bool,
    /// Missing if the call takes no admission permit.
    pub pool: Option<Pool>,
}

impl Demand {
    pub fn of(method: &Method, request: &Bytes) -> Self {
        let pool = Pool::of(method.class);
        match method.waits {
            Waits::LongPoll => Self { may_wait: true, pool: None },
            Waits::LongPollIf(is_long_poll) if is_long_poll(request) => Self { may_wait: true, pool: None },
            Waits::AfterWork => Self { may_wait: true, pool },
            Waits::Never | Waits::LongPollIf(_) => Self { may_wait: false, pool },
        }
    }
}

impl Gate {
    pub fn new(engine: &Engine) -> Self {
        let node = &engine.node;
        let limits = &node.limits;
        Self {
            node: node.clone(),
            namespaces: engine.namespaces.clone(),
            connections: Semaphore::new(limits.connections.min(Semaphore::MAX_PERMITS)).into(),
            transfers: Budget::new(limits.transfers_bytes),
            working: Budget::new(limits.working_calls_bytes),
            waiting: Budget::new(limits.waiting_calls_bytes),
            loads: Mutex::default(),
        }
    }

    /// For a new connection, unless there are too many.
    pub fn connect(&self) -> Option<Arc<Peer>> {
        let Ok(place) = self.connections.clone().try_acquire_owned() else {
            tracing::error!("limits.connections are open, so one more was closed");
            return None;
        };
        Some(Peer::new(self.transfers.account(), self.node.limits.clone(), place))
    }

    /// Whether calls of the method bring new work, which is what most of a flood is.
    pub fn is_new_work(method: &Method) -> bool {
        Pool::of(method.class) == Some(Pool::New)
    }

    /// Whether a call that brings new work would be refused.
    pub fn is_full_for(&self, method: &Method, namespace: &FoundNamespace, request: &Bytes) -> bool {
        let load = self.load(namespace, request);
        load.queues.is_full(Pool::New)
            || (method.class == Class::Start && self.node.lag.pace().is_full(load.namespace))
    }

    /// `via` are the other nodes that the call has come through.
    pub async fn admit(
        &self,
        method: &Method,
        namespace: &FoundNamespace,
        via: &[NodeId],
        request: &Bytes,
    ) -> Result<Admitted> {
        self.namespaces.await_default().await?;
        let load = self.load(namespace, request);
        let Demand { may_wait, pool } = Demand::of(method, request);
        let account = match method.class {
            Class::TaskPoll => &load.polls,
            _ if may_wait => &load.waits,
            _ => &load.work,
        };
        let decoded_bytes = entries::decoded_bytes(method.name(), request)?;
        let bytes = CALL_BYTES + REQUEST_COPIES * request.len() + decoded_bytes;
        let charge = account.charge(bytes, method.class).ok_or_else(|| overloaded("memory for calls"))?;
        if method.class == Class::Start && !self.was_paced(via) {
            // Before it takes a permit, so that the signals and queries of running workflows do not wait with it.
            let wait = self.node.lag.pace().reserve(load.namespace).ok_or_else(starts_are_paced)?;
            if !wait.is_zero() {
                tokio::time::sleep(wait).await;
            }
        }
        let permit = match pool {
            Some(pool) => Some(load.queues.enter(pool, request.len()).await?),
            None => None,
        };
        Ok(Admitted { _charge: charge, permit, may_wait })
    }

    /// A start is paced once. A node that runs no workflows cannot tell how they fare, and leaves it to the next.
    fn was_paced(&self, via: &[NodeId]) -> bool {
        via.iter().any(|node| self.node.cluster.nodes_with(Role::History).contains(node))
    }

    /// Calls that name no namespace, or an unknown one, share the root's load.
    fn load(&self, namespace: &FoundNamespace, request: &Bytes) -> Arc<NamespaceLoad> {
        let key = namespace.key(&self.node.registry, request);
        let mut loads = self.loads.lock();
        if let Some(load) = loads.get(&key) {
            return load.clone();
        }
        let registry = self.node.registry.snapshot();
        loads.retain(|key, _| *key == NamespaceKey::ROOT || registry.by_key(*key).is_some());
        let load = Arc::new(NamespaceLoad {
            namespace: key,
            work: self.working.account(),
            polls: self.waiting.account(),
            waits: self.waiting.account(),
            queues: AdmissionQueues::new(self.node.clone(), key),
        });
        loads.insert(key, load.clone());
        load
    }
}

impl Admitted {
    /// Gives up the permit afterwards: a node that kept it while it asked another might wait for itself.
    pub async fn serve<T>(&mut self, work: impl Future<Output = T>) -> T {
        let permit = self.permit.take();
        let mut work = pin!(work);
        if permit.is_none() || !self.may_wait {
            return work.await;
        }
        if let Ok(answer) = tokio::time::timeout(PERMIT_LAPSE, &mut work).await {
            return answer;
        }
        drop(permit);
        work.await
    }

    pub fn release_permit(&mut self) {
        self.permit = None;
    }
}

pub fn queue_is_full() -> Error {
    overloaded("room in line for this namespace's calls")
}

fn starts_are_paced() -> Error {
    overloaded("time for new workflows until this namespace's late tasks have been handed out")
}

pub fn overloaded(what: &str) -> Error {
    let message = format!("the server is overloaded, and has no more {what}");
    Error::Exhausted(ResourceExhaustedCause::SystemOverloaded, message)
}
