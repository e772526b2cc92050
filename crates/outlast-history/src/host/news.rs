//! Tells task queues of the backlog rows and seats that commits have changed, on whichever node they are.
//!
//! News for one node goes in order. Whenever some may have been lost, sent to the wrong node or
//! overtaken, that node is told to read its queues afresh.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use outlast_cluster::{NodeId, Request};
use outlast_core::{QueueId, Result, Role, Seat, Ticket};
use outlast_proto::api::TaskQueueType;
use parking_lot::Mutex;
use prost::Message;

use super::Shared;
use super::wire::{WireSeat, WireTicket};

/// For one node. More is dropped, at the price of a read.
const ITEMS_MAX: usize = 4096;
const RETRY: Duration = Duration::from_millis(200);
/// A sticky queue that was not polled for this long is skipped.
pub const STICKY_SILENCE: Duration = Duration::from_secs(10);

pub enum Item {
    Enqueued(Ticket),
    Dequeued(Ticket),
    Vacated(Seat),
}

impl Item {
    fn queue(&self) -> &QueueId {
        match self {
            Self::Enqueued(ticket) | Self::Dequeued(ticket) => &ticket.task.queue,
            Self::Vacated(seat) => &seat.queue,
        }
    }
}

/// One of the three is set.
#[derive(Clone, Message)]
struct Entry {
    #[prost(message, optional, tag = 1)]
    enqueued: Option<WireTicket>,
    #[prost(message, optional, tag = 2)]
    dequeued: Option<WireTicket>,
    #[prost(message, optional, tag = 3)]
    vacated: Option<WireSeat>,
}

impl Entry {
    fn of(item: Item) -> Self {
        match item {
            Item::Enqueued(ticket) => Self { enqueued: Some(ticket.into()), ..Self::default() },
            Item::Dequeued(ticket) => Self { dequeued: Some(ticket.into()), ..Self::default() },
            Item::Vacated(seat) => Self { vacated: Some(seat.into()), ..Self::default() },
        }
    }

    fn item(self) -> Option<Item> {
        (self.enqueued.map(Into::into).map(Item::Enqueued))
            .or(self.dequeued.map(Into::into).map(Item::Dequeued))
            .or(self.vacated.map(Into::into).map(Item::Vacated))
    }
}

#[derive(Message)]
pub struct News {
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
pub struct Deserted {
    /// The new workflow tasks whose queues nobody polls.
    #[prost(message, repeated, tag = 1)]
    tickets: Vec<WireTicket>,
}

#[derive(Default)]
pub struct Newsroom {
    /// A node is here for as long as a task carries news to it.
    unsent: Mutex<BTreeMap<NodeId, News>>,
    serial: AtomicU64,
    /// The last serial from each node.
    heard: Mutex<BTreeMap<NodeId, u64>>,
}

impl Request for News {
    const METHOD: &str = "News";
    type Service = Shared;
    type Reply = Deserted;

    async fn serve(&self, shared: &Arc<Shared>) -> Result<Deserted> {
        let (mut heard, mut deserted) = (shared.newsroom.heard.lock(), Deserted::default());
        let is_late = heard.get(&self.from).is_some_and(|last| *last >= self.serial);
        heard.entry(self.from).and_modify(|last| *last = self.serial.max(*last)).or_insert(self.serial);
        heard.retain(|node, _| shared.cluster.has_node(*node));
        for item in self.entries.iter().cloned().filter_map(Entry::item) {
            if let Item::Enqueued(ticket) = &item
                && ticket.task.queue.kind == TaskQueueType::Workflow
                && !shared.matching.was_polled_within(&ticket.task.queue, STICKY_SILENCE)
            {
                deserted.tickets.push(ticket.clone().into());
            }
            shared.take_news(item);
        }
        if self.is_incomplete || is_late || !heard.contains_key(&self.from) {
            shared.matching.distrust();
        }
        Ok(deserted)
    }
}

impl Shared {
    pub(crate) fn tell_queue(self: &Arc<Self>, item: Item) {
        let slot = item.queue().slot();
        if self.cluster.holds(slot) {
            self.take_news(item);
        } else if let Some(node) = self.cluster.owner(slot).filter(|node| *node != self.cluster.id()) {
            self.post(node, |news| match news.entries.len() < ITEMS_MAX {
                true => news.entries.push(Entry::of(item)),
                false => news.is_incomplete = true,
            });
        }
    }

    /// There may be tasks and deadlines in the store that nobody was told of.
    pub(super) fn distrust(self: &Arc<Self>) {
        self.timers.distrust();
        self.matching.distrust();
        for node in self.cluster.nodes_with(Role::Matching).into_iter().filter(|it| *it != self.cluster.id())
        {
            self.post(node, |news| news.is_incomplete = true);
        }
    }

    fn take_news(&self, item: Item) {
        match item {
            Item::Enqueued(ticket) => self.matching.offer(ticket),
            Item::Dequeued(ticket) => self.matching.retire(&ticket),
            Item::Vacated(seat) => self.matching.vacate(&seat),
        }
    }

    fn post(self: &Arc<Self>, node: NodeId, write: impl FnOnce(&mut News)) {
        write(self.newsroom.unsent.lock().entry(node).or_insert_with(|| {
            self.spawn(self.clone().carry_news(node));
            News::default()
        }));
    }

    async fn carry_news(self: Arc<Self>, node: NodeId) {
        let take = || {
            let mut unsent = self.newsroom.unsent.lock();
            let news = unsent.get_mut(&node).map(std::mem::take);
            let news =
                news.filter(|it| (it.is_incomplete || !it.entries.is_empty()) && self.cluster.has_node(node));
            news.or_else(|| unsent.remove(&node).and(None))
        };
        while let Some(news) = take() {
            let (from, serial) = (self.cluster.id(), self.newsroom.serial.fetch_add(1, Relaxed));
            if let Ok(deserted) = self.cluster.ask_node(node, &News { from, serial, ..news }).await {
                deserted.tickets.into_iter().for_each(|ticket| self.matching.desert(ticket.into()));
            } else {
                self.post(node, |news| news.is_incomplete = true);
                tokio::time::sleep(RETRY).await;
            }
        }
    }
}
