//! What keeps the server within its memory, and prompt for the quiet, however much it is offered.
//!
//! A call is charged to its connection while it travels, and to its namespace while it is served. It
//! then takes a permit in one of that namespace's request classes. All this comes before the request is decoded, so
//! a refusal is cheap and has changed nothing.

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
use outlast_proto::token::TaskToken;
use parking_lot::Mutex;
pub use peer::Peer;
use prost::Message;
use queues::{AdmissionPermit, AdmissionQueues, RequestClass};
use tokio::sync::Semaphore;

use crate::admission::Purpose;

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
        let place = self.connections.clone().try_acquire_owned();
        let place = place
            .inspect_err(|_| tracing::error!("limits.connections are open, so one more was closed"))
            .ok()?;
        Some(Peer::new(self.transfers.account(), self.node.limits.clone(), place))
    }

    /// Whether the call brings new work, for which there is no place in line.
    pub fn is_full_for(&self, method: &str, purpose: Purpose, request: &Bytes) -> bool {
        if !matches!(purpose, Purpose::Start | Purpose::Other) || reads_much(method) {
            return false;
        }
        let load = self.load(request);
        load.queues.is_full(RequestClass::New)
            || (purpose == Purpose::Start && self.node.lag.pace().is_full(load.namespace))
    }

    pub async fn admit(&self, method: &str, purpose: Purpose, request: &Bytes) -> Result<Admitted> {
        self.admit_via(&[], method, purpose, request).await
    }

    /// For a call that has come through these other nodes.
    pub async fn admit_via(
        &self,
        via: &[NodeId],
        method: &str,
        purpose: Purpose,
        request: &Bytes,
    ) -> Result<Admitted> {
        self.namespaces.await_default().await?;
        let load = self.load(request);
        let (account, class, may_wait) = match (purpose, method) {
            (Purpose::Control, _) => (&load.work, None, false),
            (Purpose::TaskPoll, _) => (&load.polls, None, true),
            (_, "PollActivityExecution" | "PollWorkflowExecutionUpdate") => (&load.waits, None, true),
            (_, "Sleep" | "SleepUntil" | "UnlockTimeSkippingWithSleep") => (&load.waits, None, true),
            (_, "DescribeActivityExecution") => (&load.waits, Some(RequestClass::New), true),
            (_, "GetWorkflowExecutionHistory") if waits_for_events(request) => (&load.waits, None, true),
            (_, "QueryWorkflow" | "UpdateWorkflowExecution" | "ExecuteMultiOperation") => {
                (&load.waits, Some(RequestClass::New), true)
            }
            (Purpose::Report | Purpose::Finish, _) => (&load.work, Some(RequestClass::Finishing), false),
            _ if reads_much(method) => (&load.work, Some(RequestClass::Bulky), false),
            _ => (&load.work, Some(RequestClass::New), false),
        };
        let bytes = CALL_BYTES + REQUEST_COPIES * request.len() + entries::decoded_bytes(method, request)?;
        let _charge = account.charge(bytes, purpose).ok_or_else(|| overloaded("memory for calls"))?;
        if purpose == Purpose::Start && !self.was_paced(via) {
            // Before it takes a permit, so that the signals and queries of running workflows do not wait with it.
            let wait = self.node.lag.pace().reserve(load.namespace).ok_or_else(starts_are_paced)?;
            if !wait.is_zero() {
                tokio::time::sleep(wait).await;
            }
        }
        let permit = match class {
            Some(class) => Some(load.queues.enter(class, request.len()).await?),
            None => None,
        };
        Ok(Admitted { _charge, permit, may_wait })
    }

    /// A start is paced once. A node that runs no workflows cannot tell how they fare, and leaves it to the next.
    fn was_paced(&self, via: &[NodeId]) -> bool {
        via.iter().any(|node| self.node.cluster.nodes_with(Role::History).contains(node))
    }

    /// Calls that name no namespace, or an unknown one, share the root's.
    fn load(&self, request: &Bytes) -> Arc<NamespaceLoad> {
        let (registry, first) = (self.node.registry.snapshot(), Opening::decode(request.clone()).ok());
        let namespace = first.and_then(|Opening { first }| {
            let named = str::from_utf8(&first).ok().and_then(|name| registry.find(name));
            named.or_else(|| registry.by_key(NamespaceKey(TaskToken::decode(first).ok()?.namespace)))
        });
        let key = namespace.map_or(NamespaceKey::ROOT, |namespace| namespace.key());
        let mut loads = self.loads.lock();
        if let Some(load) = loads.get(&key) {
            return load.clone();
        }
        loads.retain(|key, _| *key == NamespaceKey::ROOT || registry.by_key(*key).is_some());
        let (work, polls, waits) = (self.working.account(), self.waiting.account(), self.waiting.account());
        let queues = AdmissionQueues::new(self.node.clone(), key);
        loads
            .entry(key)
            .or_insert(Arc::new(NamespaceLoad { namespace: key, work, polls, waits, queues }))
            .clone()
    }
}

impl Admitted {
    /// Gives up the permit afterwards: a node that kept it while it asked another might wait for itself.
    pub async fn serve<T>(&mut self, work: impl Future<Output = T>) -> T {
        let (permit, mut work) = (self.permit.take(), pin!(work));
        if permit.is_none() || !self.may_wait {
            return work.await;
        } else if let Ok(answer) = tokio::time::timeout(PERMIT_LAPSE, &mut work).await {
            return answer;
        }
        drop(permit);
        work.await
    }
}

fn reads_much(method: &str) -> bool {
    ["List", "Count", "Scan", "ResetWorkflow", "StartBatch"].iter().any(|verb| method.starts_with(verb))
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

/// Nearly every request opens with its namespace or its task token.
#[derive(Message)]
struct Opening {
    #[prost(bytes = "bytes", tag = 1)]
    first: Bytes,
}

fn waits_for_events(request: &Bytes) -> bool {
    #[derive(Message)]
    struct HistoryRequest {
        #[prost(bool, tag = 5)]
        wait_new_event: bool,
        #[prost(int32, tag = 6)]
        filter: i32,
    }
    let close_event = outlast_proto::api::HistoryEventFilterType::CloseEvent as i32;
    HistoryRequest::decode(request.clone()).is_ok_and(|it| it.wait_new_event || it.filter == close_event)
}
