//! Tells task queues of the backlog rows and permits that commits have changed, on whichever node they are.
//!
//! News for one node goes in order. Whenever some may have been lost, sent to the wrong node or
//! overtaken, that node is told to read its queues afresh.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use outlast_cluster::{NodeId, Request};
use outlast_core::{ConcurrencyPermit, QueueId, Result, Role, TaskRef};
use outlast_proto::api::TaskQueueType;
use parking_lot::Mutex;
use prost::Message;

use super::Shared;
use super::wire::{WirePermit, WireTaskRef};

/// For one node. More is dropped, at the price of a read.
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

/// One of the three is set.
#[derive(Clone, Message)]
struct Entry {
    #[prost(message, optional, tag = 1)]
    enqueued: Option<WireTaskRef>,
    #[prost(message, optional, tag = 2)]
    dequeued: Option<WireTaskRef>,
    #[prost(message, optional, tag = 3)]
    released: Option<WirePermit>,
}

impl Entry {
    fn of(event: QueueEvent) -> Self {
        match event {
            QueueEvent::Enqueued(task_ref) => Self { enqueued: Some(task_ref.into()), ..Self::default() },
            QueueEvent::Dequeued(task_ref) => Self { dequeued: Some(task_ref.into()), ..Self::default() },
            QueueEvent::Released(permit) => Self { released: Some(permit.into()), ..Self::default() },
        }
    }

    fn event(self) -> Option<QueueEvent> {
        (self.enqueued.map(Into::into).map(QueueEvent::Enqueued))
            .or(self.dequeued.map(Into::into).map(QueueEvent::Dequeued))
            .or(self.released.map(Into::into).map(QueueEvent::Released))
    }
}

#[derive(Message)]
pub struct QueueEvents {
    #[prost(sfixed64, tag = 1)]
    from: NodeId,
    #[prost(uint64, tag = 2)]
    serial: u64,
    #[prost(message, repeated, tag = 3)]
    entries: Vec<Entry>,
    #[prost(bool, tag = 4)]
    is_incomplete: bool,
}

#[derive(Message)]
pub struct StickyWorkerUnavailable {
    /// The new workflow tasks whose queues nobody polls.
    #[prost(message, repeated, tag = 1)]
    task_refs: Vec<WireTaskRef>,
}

#[derive(Default)]
pub struct QueueNotifier {
    /// A node is here for as long as a task carries news to it.
    unsent: Mutex<BTreeMap<NodeId, QueueEvents>>,
    serial: AtomicU64,
    /// The last serial from each node.
    heard: Mutex<BTreeMap<NodeId, u64>>,
}

impl Request for QueueEvents {
    const METHOD: &str = "News";
    type Service = Shared;
    type Reply = StickyWorkerUnavailable;

    async fn serve(&self, shared: &Arc<Shared>) -> Result<StickyWorkerUnavailable> {
        let (mut heard, mut unavailable) = (shared.notifier.heard.lock(), StickyWorkerUnavailable::default());
        let is_late = heard.get(&self.from).is_some_and(|last| *last >= self.serial);
        heard.entry(self.from).and_modify(|last| *last = self.serial.max(*last)).or_insert(self.serial);
        heard.retain(|node, _| shared.cluster.has_node(*node));
        for event in self.entries.iter().cloned().filter_map(Entry::event) {
            if let QueueEvent::Enqueued(task_ref) = &event
                && task_ref.task.queue.kind == TaskQueueType::Workflow
                && !shared.matching.was_polled_within(&task_ref.task.queue, STICKY_SILENCE)
            {
                unavailable.task_refs.push(task_ref.clone().into());
            }
            shared.take_events(event);
        }
        if self.is_incomplete || is_late || !heard.contains_key(&self.from) {
            shared.matching.invalidate();
        }
        Ok(unavailable)
    }
}

impl Shared {
    pub(crate) fn tell_queue(self: &Arc<Self>, event: QueueEvent) {
        let shard = event.queue().shard();
        if self.cluster.holds(shard) {
            self.take_events(event);
        } else if let Some(node) = self.cluster.owner(shard).filter(|node| *node != self.cluster.id()) {
            self.send(node, |events| match events.entries.len() < EVENTS_MAX {
                true => events.entries.push(Entry::of(event)),
                false => events.is_incomplete = true,
            });
        }
    }

    /// There may be tasks and deadlines in the store that nobody was told of.
    pub(super) fn invalidate(self: &Arc<Self>) {
        self.timers.invalidate();
        self.matching.invalidate();
        for node in self.cluster.nodes_with(Role::Matching).into_iter().filter(|it| *it != self.cluster.id())
        {
            self.send(node, |events| events.is_incomplete = true);
        }
    }

    fn take_events(&self, event: QueueEvent) {
        match event {
            QueueEvent::Enqueued(task_ref) => self.matching.offer(task_ref),
            QueueEvent::Dequeued(task_ref) => self.matching.retire(&task_ref),
            QueueEvent::Released(permit) => self.matching.release_permit(&permit),
        }
    }

    fn send(self: &Arc<Self>, node: NodeId, write: impl FnOnce(&mut QueueEvents)) {
        write(self.notifier.unsent.lock().entry(node).or_insert_with(|| {
            self.spawn(self.clone().carry_events(node));
            QueueEvents::default()
        }));
    }

    async fn carry_events(self: Arc<Self>, node: NodeId) {
        let take = || {
            let mut unsent = self.notifier.unsent.lock();
            let events = unsent.get_mut(&node).map(std::mem::take);
            let events = events
                .filter(|it| (it.is_incomplete || !it.entries.is_empty()) && self.cluster.has_node(node));
            events.or_else(|| unsent.remove(&node).and(None))
        };
        while let Some(events) = take() {
            let (from, serial) = (self.cluster.id(), self.notifier.serial.fetch_add(1, Relaxed));
            if let Ok(unavailable) =
                self.cluster.ask_node(node, &QueueEvents { from, serial, ..events }).await
            {
                unavailable
                    .task_refs
                    .into_iter()
                    .for_each(|task_ref| self.matching.on_sticky_worker_unavailable(task_ref.into()));
            } else {
                self.send(node, |events| events.is_incomplete = true);
                tokio::time::sleep(RETRY).await;
            }
        }
    }
}
