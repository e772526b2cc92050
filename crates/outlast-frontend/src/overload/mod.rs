//! What keeps the server within its memory, and prompt for the quiet, however much it is offered.
//!
//! A call is charged to its connection while it travels, and to its namespace while it is served. It
//! then takes a seat in one of that namespace's lanes. All this comes before the request is decoded, so
//! a refusal is cheap and has changed nothing.

mod budget;
mod entries;
mod lanes;
mod peer;

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use budget::{Account, Budget, Charge};
use bytes::Bytes;
use lanes::{Lane, Lanes, Seat};
use outlast_cluster::NodeId;
use outlast_core::{Error, NamespaceKey, Result, Role};
use outlast_history::host::Shared;
use outlast_proto::api::ResourceExhaustedCause;
use outlast_proto::token::TaskToken;
use parking_lot::Mutex;
pub use peer::Peer;
use prost::Message;
use tokio::sync::Semaphore;

use crate::admission::Purpose;

/// A call's task, stream and headers.
const CALL_BYTES: usize = 4 << 10;
/// A request is held as it came, decoded, and as events.
const REQUEST_COPIES: usize = 3;
/// A call that is still there after this long waits for a worker, and no longer for the server.
const SEAT_LAPSE: Duration = Duration::from_millis(100);

pub struct Gate {
    shared: Arc<Shared>,
    connections: Arc<Semaphore>,
    transfers: Arc<Budget>,
    working: Arc<Budget>,
    waiting: Arc<Budget>,
    tenants: Mutex<BTreeMap<NamespaceKey, Arc<Tenant>>>,
}

/// Waits are counted apart from work, which they must not keep out.
struct Tenant {
    namespace: NamespaceKey,
    work: Arc<Account>,
    polls: Arc<Account>,
    waits: Arc<Account>,
    lanes: Arc<Lanes>,
}

/// To be kept until the call ends.
pub struct Admitted {
    _charge: Charge,
    seat: Option<Seat>,
    may_wait: bool,
}

impl Gate {
    pub fn new(shared: &Arc<Shared>) -> Self {
        let limits = &shared.limits;
        Self {
            shared: shared.clone(),
            connections: Semaphore::new(limits.connections.min(Semaphore::MAX_PERMITS)).into(),
            transfers: Budget::new(limits.transfers_bytes),
            working: Budget::new(limits.working_calls_bytes),
            waiting: Budget::new(limits.waiting_calls_bytes),
            tenants: Mutex::default(),
        }
    }

    /// For a new connection, unless there are too many.
    pub fn connect(&self) -> Option<Arc<Peer>> {
        let place = self.connections.clone().try_acquire_owned();
        let place = place
            .inspect_err(|_| tracing::error!("limits.connections are open, so one more was closed"))
            .ok()?;
        Some(Peer::new(self.transfers.account(), self.shared.limits.clone(), place))
    }

    /// Whether the call brings new work, for which there is no place in line.
    pub fn is_full_for(&self, method: &str, purpose: Purpose, request: &Bytes) -> bool {
        if !matches!(purpose, Purpose::Start | Purpose::Other) || reads_much(method) {
            return false;
        }
        let tenant = self.tenant(request);
        tenant.lanes.is_full(Lane::New)
            || (purpose == Purpose::Start && self.shared.lag.pace.is_full(tenant.namespace))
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
        self.shared.await_default().await?;
        let tenant = self.tenant(request);
        let (account, lane, may_wait) = match (purpose, method) {
            (Purpose::Control, _) => (&tenant.work, None, false),
            (Purpose::TaskPoll, _) => (&tenant.polls, None, true),
            (_, "PollActivityExecution" | "PollWorkflowExecutionUpdate") => (&tenant.waits, None, true),
            (_, "Sleep" | "SleepUntil" | "UnlockTimeSkippingWithSleep") => (&tenant.waits, None, true),
            (_, "DescribeActivityExecution") => (&tenant.waits, Some(Lane::New), true),
            (_, "GetWorkflowExecutionHistory") if waits_for_events(request) => (&tenant.waits, None, true),
            (_, "QueryWorkflow" | "UpdateWorkflowExecution" | "ExecuteMultiOperation") => {
                (&tenant.waits, Some(Lane::New), true)
            }
            (Purpose::Report | Purpose::Finish, _) => (&tenant.work, Some(Lane::Finishing), false),
            _ if reads_much(method) => (&tenant.work, Some(Lane::Bulky), false),
            _ => (&tenant.work, Some(Lane::New), false),
        };
        let bytes = CALL_BYTES + REQUEST_COPIES * request.len() + entries::decoded_bytes(method, request)?;
        let _charge = account.charge(bytes, purpose).ok_or_else(|| overloaded("memory for calls"))?;
        if purpose == Purpose::Start && !self.was_paced(via) {
            // Before it takes a seat, so that the signals and queries of running workflows do not wait with it.
            let wait = self.shared.lag.pace.reserve(tenant.namespace).ok_or_else(starts_are_paced)?;
            if !wait.is_zero() {
                tokio::time::sleep(wait).await;
            }
        }
        let seat = match lane {
            Some(lane) => Some(tenant.lanes.enter(lane, request.len()).await?),
            None => None,
        };
        Ok(Admitted { _charge, seat, may_wait })
    }

    /// A start is paced once. A node that runs no workflows cannot tell how they fare, and leaves it to the next.
    fn was_paced(&self, via: &[NodeId]) -> bool {
        via.iter().any(|node| self.shared.cluster.nodes_with(Role::History).contains(node))
    }

    /// Calls that name no namespace, or an unknown one, share the root's.
    fn tenant(&self, request: &Bytes) -> Arc<Tenant> {
        let (directory, first) = (self.shared.directory(), Opening::decode(request.clone()).ok());
        let namespace = first.and_then(|Opening { first }| {
            let named = str::from_utf8(&first).ok().and_then(|name| directory.find(name));
            named.or_else(|| directory.by_key(NamespaceKey(TaskToken::decode(first).ok()?.namespace)))
        });
        let key = namespace.map_or(NamespaceKey::ROOT, |namespace| namespace.key());
        let mut tenants = self.tenants.lock();
        if let Some(tenant) = tenants.get(&key) {
            return tenant.clone();
        }
        tenants.retain(|key, _| *key == NamespaceKey::ROOT || directory.by_key(*key).is_some());
        let (work, polls, waits) = (self.working.account(), self.waiting.account(), self.waiting.account());
        let lanes = Lanes::new(self.shared.clone(), key);
        tenants.entry(key).or_insert(Arc::new(Tenant { namespace: key, work, polls, waits, lanes })).clone()
    }
}

impl Admitted {
    /// Gives up the seat afterwards: a node that kept it while it asked another might wait for itself.
    pub async fn serve<T>(&mut self, work: impl Future<Output = T>) -> T {
        let (seat, mut work) = (self.seat.take(), pin!(work));
        if seat.is_none() || !self.may_wait {
            return work.await;
        } else if let Ok(answer) = tokio::time::timeout(SEAT_LAPSE, &mut work).await {
            return answer;
        }
        drop(seat);
        work.await
    }
}

fn reads_much(method: &str) -> bool {
    ["List", "Count", "Scan", "ResetWorkflow", "StartBatch"].iter().any(|verb| method.starts_with(verb))
}

pub fn line_is_full() -> Error {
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
