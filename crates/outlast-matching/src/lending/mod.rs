//! Spreads a busy task queue over the nodes, so that most of its tasks and polls never reach the queue's owner.
//!
//! The queue on its owner is the *root*. A node on which the queue is busy opens a *partition* of it, one for each
//! version. The polls that come to that node wait in its partition, and so do the tasks that it makes. A task that
//! finds a poller there starts in its own commit. Pollers are *lent* to the nodes that lack them.
//!
//! # Invariants
//!
//! - **A poller is in one place at a time.** A loan is an open request from the node that has the poll, and its
//!   one answer is a task or the poller itself. The lender never takes a poller back, so no task is started for a
//!   poller that has been given another.
//! - **No task waits while a poller idles elsewhere**, for longer than [`partition::REPORT_GAP`] and the messages.
//! - **The root decides whatever needs an order.** A partition holds only tasks with the default priority and no
//!   fairness key. It yields its pollers while the root has a backlog or a query, and closes if the root has a limit,
//!   or a task with a priority or a key. So tasks on different nodes can overtake each other only if they are of one
//!   fairness queue, and only for [`STAY_MAX`].
//!
//! # Sequence
//!
//! 1. A node counts the queue's polls and starts. Once they are frequent, it sends the root a [`Report`], and the
//!    partition opens with the answer.
//! 2. A task that finds no poller gets a backlog row as any other, but the partition *holds* it: the root is not
//!    told, and the next poller to come starts it.
//! 3. A partition reports when it has idle pollers or waiting tasks of which the root does not know. The root keeps
//!    each node's latest report unanswered until it has an [`Order`] for that node (`broker.rs`).
//! 4. The root orders a node with idle pollers to lend them to the nodes whose tasks have waited longest. Each
//!    such poll leaves its partition, and calls [`Peers::lend`]. The task comes back in the answer.
//! 5. After [`STAY_MAX`] a held task is handed over to the root, and an unused poller goes back to its lender.
//! 6. A partition that closes hands all its tasks and pollers over to the root. That is where a quiet queue has them.
//!
//! A cap is kept as for eager starts: a node that hears of one closes its partition, and [`Matching::settle`] waits
//! for the starts that the partition has begun.
//!
//! # After a crash, or any other loss
//!
//! Nothing of this protocol is stored, and reports and orders are only hints.
//!
//! | What happens | What follows |
//! |---|---|
//! | A node dies with held tasks | Their rows are in the store. The rebalance has the root read it. |
//! | Shards move | Every partition closes, and opens again if the queue is still busy. |
//! | A report fails | The partition closes. |
//! | An order finds too few idle pollers | The next report says so, and the root asks another node. |
//! | An order is lost, or a poller on its way | A partition repeats its report for as long as tasks wait. |
//! | The lender dies, or its worker hangs up | The request is dropped, and the loan with it. If the borrower does not hear of that, the loan lapses after [`STAY_MAX`]. |
//! | The borrower dies, or is paused | The request fails, and the poller waits at its lender again. A borrower that wakes passes over the loans that have lapsed. |
//! | The answer with the task is lost | The task times out, as when any poll's answer is lost. |

mod broker;
mod partition;
mod queue;
mod reporter;

use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
pub(crate) use broker::Broker;
use outlast_core::deployment::VersionId;
use outlast_core::queue::PRIORITY_LEVELS;
use outlast_core::{QueueId, Result, TaskRef};
use outlast_store::NodeId;
pub(crate) use partition::Partition;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout};

use crate::polls::Arrival;
use crate::queue::Queue;
use crate::{LastPoll, Matching, Outcome, Poll};

/// The longest that a task is held, a poller is lent, or a report is kept unanswered. It must be well under the
/// shortest lease, which is how long a request between nodes may take.
pub const STAY_MAX: Duration = Duration::from_millis(500);

/// The other nodes of the cluster.
#[async_trait]
pub trait Peers<D: Send>: Send + Sync {
    fn own_id(&self) -> NodeId;

    /// Has that node call [`Matching::borrow`]. If that fails, the poller is [`Outcome::Unused`].
    async fn lend(self: Arc<Self>, borrower: NodeId, poll: &Poll) -> Outcome<D>;

    /// Has the queue's owner call [`Matching::answer`]. Gives [`Order::Close`] if that fails.
    async fn report(self: Arc<Self>, partition: PartitionId, report: Report) -> Order;

    /// Has the queue's owner [offer](Matching::offer) the task, or read the store.
    fn hand_over(&self, task_ref: TaskRef);
}

#[derive(Clone)]
pub struct PartitionId {
    pub queue: QueueId,
    pub version_id: VersionId,
}

/// What a partition tells its root.
#[derive(Default)]
pub struct Report {
    /// The partition waits for leave to open.
    pub is_opening: bool,
    pub is_yielding: bool,
    pub idle_pollers: usize,
    pub held_tasks: usize,
    pub longest_wait: Duration,
    /// What the partition was ordered to lend, and no longer had.
    pub unfilled: Vec<Loan>,
    /// Since the last report, by identity.
    pub polls: Vec<(String, LastPoll)>,
    /// Since the last report, for each priority level.
    pub starts: [u32; PRIORITY_LEVELS as usize],
}

/// How a root answers a report.
#[derive(Debug, PartialEq)]
pub enum Order {
    /// The report has been replaced, or kept for [`STAY_MAX`].
    CarryOn,
    Open,
    /// Start no task. Send the root this many idle pollers, and all that come.
    Yield(usize),
    Lend(Vec<Loan>),
    Close,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Loan {
    pub borrower: NodeId,
    pub pollers: usize,
}

impl<D: Send + 'static> Matching<D> {
    /// A partition opens where the queue has `rate_min` polls and starts a second.
    pub fn set_peers(&self, peers: Weak<dyn Peers<D>>, rate_min: f64) {
        assert!(self.peers.set(peers).is_ok(), "a node has one set of peers");
        self.state.write().lending_rate_min = Some(rate_min);
    }

    pub(crate) fn peers(&self) -> Option<Arc<dyn Peers<D>>> {
        self.peers.get()?.upgrade()
    }

    /// A commit on this node has added the task's backlog row. Returns whether a partition holds the task, so that
    /// the root need not hear of it.
    pub fn hold(self: &Arc<Self>, task_ref: &TaskRef) -> bool {
        let state = self.state.read();
        state.lending_rate_min().is_some()
            && self.change_in(state, &task_ref.task.queue, |queue| queue.hold(task_ref)) == Some(true)
    }

    /// A commit on this node has deleted the task's backlog row, or the task's start has failed. Returns whether a
    /// partition had begun that start, so that the root need not hear of its end.
    pub fn let_go(self: &Arc<Self>, task_ref: &TaskRef) -> bool {
        let Some(rate_min) = self.state.read().lending_rate_min() else { return false };
        self.change_or_create(&task_ref.task.queue, |queue| queue.let_go(task_ref, rate_min))
    }

    /// Lets another node's poller wait here, for [`STAY_MAX`] at most. Dropping the future ends the loan.
    pub async fn borrow(self: &Arc<Self>, mut poll: Poll) -> Result<Outcome<D>> {
        poll.until.at = poll.until.at.min(Instant::now() + STAY_MAX);
        Ok(self.open_poll(poll)?.wait(Arrival::Lent).await)
    }

    /// Returns when the root has an order for the partition on `node`.
    pub async fn answer(self: &Arc<Self>, node: NodeId, partition: &PartitionId, report: Report) -> Order {
        let (reply, order) = oneshot::channel();
        let receive = |queue: &mut Queue<D>| queue.receive(node, partition.version_id, report, reply);
        if self.change(&partition.queue, receive).is_none() {
            return Order::Close;
        }
        timeout(STAY_MAX, order).await.ok().and_then(Result::ok).unwrap_or(Order::CarryOn)
    }
}
