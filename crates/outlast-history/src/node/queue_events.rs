//! Tells task queues of the backlog rows and permits that commits have changed, on whichever node they are.
//!
//! # Invariant
//!
//! After a commit adds a backlog row or frees a concurrency permit, the queue's owner **either gets the event,
//! or is told to read the store again.** So no task is left waiting, though no queue ever polls the store.
//!
//! Two kinds of event stay on their node:
//!
//! - Those of a task that a partition of its queue holds and starts (`outlast-matching/src/lending/`). If the
//!   partition does not start the task, it sends the event late.
//! - A freed permit on a queue with no cap. A queue that gets a cap has every node read the namespaces before its
//!   first count (`dispatch/fence.rs`), so each permit that is freed after that count is told of.
//!
//! The store is the truth, and an event is only a hint. A queue may offer a task that is gone, since the task's
//! owner decides whether it starts. A freed permit only prompts a count, so no event can break a cap.
//!
//! # Sequence
//!
//! 1. A step commits. The committer then calls [`QueueNotifier::notify`] with each of its events, in order.
//! 2. If this node has the queue, matching hears at once. Otherwise the event joins the next batch for the
//!    queue's owner.
//! 3. One task for each receiving node sends that node's batches, one at a time, each with a higher serial.
//! 4. The receiver applies the events. It *invalidates* its queues, which makes them read the store, if the
//!    batch is marked incomplete, comes after one with a higher serial, or is from a node that has left.
//! 5. The reply names the new workflow tasks whose queues nobody polls, so that a run need not wait out the
//!    timeout of its sticky queue.
//!
//! # After a crash, or any other loss
//!
//! Nothing of this protocol is stored, and no event is sent twice.
//!
//! | What happens | What follows |
//! |---|---|
//! | The sender dies after step 1 or 2 | It leaves the shard map. Every node sees that as a rebalance, and invalidates its queues. |
//! | A batch is not answered | It is dropped, and the next batch is marked incomplete. That goes on until one is answered, or the receiver leaves the shard map. |
//! | The dropped batch arrives after all | If it was overtaken, its serial shows that, and the receiver invalidates. |
//! | The receiver dies | Its queues go to other nodes, which begin by reading the store. |
//! | The queue has moved, and the sender has yet to hear | The event goes to the wrong node. When the sender hears of the rebalance, it sends every matching node a batch marked incomplete. |
//! | More than [`EVENTS_MAX`] events wait for one node | The rest are dropped, and the batch is marked incomplete. |
//! | A commit is in doubt | Its events are never sent, though its rows may have landed. The node invalidates its own queues, and sends every matching node a batch marked incomplete. |

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use outlast_cluster::{Cluster, NodeId, Request};
use outlast_core::{ConcurrencyPermit, QueueId, Result, Role, TaskRef};
use outlast_matching::Matching;
use outlast_proto::api::TaskQueueType;
use parking_lot::Mutex;

use super::started_task::Dispatch;
use super::supervisor::Supervisor;
use crate::schema::{QueueEvents, QueueEventsReply, WireEvent};

/// Of the events that wait for one node. Any more are dropped, and that node reads the store instead.
const EVENTS_MAX: usize = 4096;
const RETRY: Duration = Duration::from_millis(200);
/// A sticky queue that was not polled for this long is skipped.
pub const STICKY_SILENCE: Duration = Duration::from_secs(10);

pub enum QueueEvent {
    Enqueued(TaskRef),
    Dequeued(TaskRef),
    Released(ConcurrencyPermit),
}

impl QueueEvent {
    fn queue(&self) -> &QueueId {
        match self {
            Self::Enqueued(task_ref) | Self::Dequeued(task_ref) => &task_ref.task.queue,
            Self::Released(permit) => &permit.queue,
        }
    }
}

pub struct QueueNotifier {
    cluster: Arc<Cluster>,
    matching: Arc<Matching<Dispatch>>,
    supervisor: Arc<Supervisor>,
    /// The next batch for each node. A node has an entry for as long as a task sends batches to it.
    unsent: Mutex<BTreeMap<NodeId, QueueEvents>>,
    next_serial: AtomicU64,
    /// The highest serial that has come from each node.
    received: Mutex<BTreeMap<NodeId, u64>>,
}

impl QueueNotifier {
    pub(super) fn new(
        cluster: &Arc<Cluster>,
        matching: &Arc<Matching<Dispatch>>,
        supervisor: &Arc<Supervisor>,
    ) -> Arc<Self> {
        let notifier = Arc::new(Self {
            cluster: cluster.clone(),
            matching: matching.clone(),
            supervisor: supervisor.clone(),
            unsent: Mutex::default(),
            next_serial: AtomicU64::new(0),
            received: Mutex::default(),
        });
        cluster.register::<QueueEvents>(&notifier);
        notifier
    }

    /// What `event` tells of must have been committed.
    pub fn notify(self: &Arc<Self>, event: QueueEvent) {
        let concerns_root = match &event {
            QueueEvent::Enqueued(task_ref) => !self.matching.hold(task_ref),
            QueueEvent::Dequeued(task_ref) => !self.matching.let_go(task_ref),
            QueueEvent::Released(permit) => self.matching.has_caps(&permit.queue),
        };
        if concerns_root {
            self.notify_root(event);
        }
    }

    /// Tells the queue on its owner, whatever this node's partition of it does.
    pub fn notify_root(self: &Arc<Self>, event: QueueEvent) {
        let shard = event.queue().shard();
        if self.cluster.holds(shard) {
            return self.apply(event);
        }
        // A queue that has no owner now is read from the store by the node that gets it.
        let Some(owner) = self.cluster.owner(shard).filter(|owner| *owner != self.cluster.id()) else {
            return;
        };
        self.edit_batch(owner, |batch| {
            if batch.events.len() < EVENTS_MAX {
                batch.events.push(WireEvent::of(event));
            } else {
                batch.is_incomplete = true;
            }
        });
    }

    /// Has the task queues of every node read the store again.
    pub(super) fn invalidate_all_queues(self: &Arc<Self>) {
        self.matching.invalidate();
        for node in self.cluster.nodes_with(Role::Matching) {
            if node != self.cluster.id() {
                self.edit_batch(node, |batch| batch.is_incomplete = true);
            }
        }
    }

    fn apply(&self, event: QueueEvent) {
        match event {
            QueueEvent::Enqueued(task_ref) => self.matching.offer(task_ref),
            QueueEvent::Dequeued(task_ref) => self.matching.retire(&task_ref),
            QueueEvent::Released(permit) => self.matching.release_permit(&permit),
        }
    }

    /// Changes the next batch for `node`, and sees to it that a task will send it.
    fn edit_batch(self: &Arc<Self>, node: NodeId, edit: impl FnOnce(&mut QueueEvents)) {
        let mut unsent = self.unsent.lock();
        let batch = unsent.entry(node).or_insert_with(|| {
            self.supervisor.spawn(self.clone().send_batches(node));
            QueueEvents::default()
        });
        edit(batch);
    }

    /// Gives nothing when there is nothing left to send, and the sending task must then end.
    fn take_batch(&self, node: NodeId) -> Option<QueueEvents> {
        let mut unsent = self.unsent.lock();
        let batch = std::mem::take(unsent.get_mut(&node)?);
        if (batch.events.is_empty() && !batch.is_incomplete) || !self.cluster.has_node(node) {
            unsent.remove(&node);
            return None;
        }
        Some(batch)
    }

    async fn send_batches(self: Arc<Self>, node: NodeId) {
        while let Some(mut batch) = self.take_batch(node) {
            batch.from = self.cluster.id();
            batch.serial = self.next_serial.fetch_add(1, Relaxed);
            let Ok(reply) = self.cluster.ask_node(node, &batch).await else {
                self.edit_batch(node, |next| next.is_incomplete = true);
                tokio::time::sleep(RETRY).await;
                continue;
            };
            for task_ref in reply.unpolled {
                self.matching.on_sticky_worker_unavailable(task_ref.into());
            }
        }
    }

    fn receive(&self, batch: &QueueEvents) -> QueueEventsReply {
        // Held to the end, so that a late batch cannot mingle with the one that overtook it.
        let mut received = self.received.lock();
        let is_late = received.get(&batch.from).is_some_and(|highest| *highest >= batch.serial);
        if !is_late {
            received.insert(batch.from, batch.serial);
        }
        received.retain(|node, _| self.cluster.has_node(*node));
        let has_sender_left = !received.contains_key(&batch.from);

        let mut reply = QueueEventsReply::default();
        for event in batch.events.iter().cloned().filter_map(WireEvent::into_event) {
            if let QueueEvent::Enqueued(task_ref) = &event
                && task_ref.task.queue.kind == TaskQueueType::Workflow
                && !self.matching.was_polled_within(&task_ref.task.queue, STICKY_SILENCE)
            {
                reply.unpolled.push(task_ref.clone().into());
            }
            self.apply(event);
        }
        if batch.is_incomplete || is_late || has_sender_left {
            self.matching.invalidate();
        }
        reply
    }
}

impl Request for QueueEvents {
    const METHOD: &str = "QueueEvents";
    type Service = QueueNotifier;
    type Reply = QueueEventsReply;

    async fn serve(&self, notifier: &Arc<QueueNotifier>) -> Result<QueueEventsReply> {
        Ok(notifier.receive(self))
    }
}

impl WireEvent {
    fn of(event: QueueEvent) -> Self {
        match event {
            QueueEvent::Enqueued(task_ref) => Self { enqueued: Some(task_ref.into()), ..Self::default() },
            QueueEvent::Dequeued(task_ref) => Self { dequeued: Some(task_ref.into()), ..Self::default() },
            QueueEvent::Released(permit) => Self { released: Some(permit.into()), ..Self::default() },
        }
    }

    fn into_event(self) -> Option<QueueEvent> {
        match self {
            Self { enqueued: Some(task_ref), .. } => Some(QueueEvent::Enqueued(task_ref.into())),
            Self { dequeued: Some(task_ref), .. } => Some(QueueEvent::Dequeued(task_ref.into())),
            Self { released: Some(permit), .. } => Some(QueueEvent::Released(permit.into())),
            _ => None,
        }
    }
}
