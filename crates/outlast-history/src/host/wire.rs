//! Queues and their tickets, as they travel between nodes.

use outlast_core::{Key, NamespaceKey, QueueId, Seat, Task, Ticket, Time};
use outlast_proto::api::{Priority, TaskQueueType};
use prost::Message;

#[derive(Clone, PartialEq, Message)]
pub struct WireQueue {
    #[prost(int64, tag = 1)]
    namespace: i64,
    #[prost(enumeration = "TaskQueueType", tag = 2)]
    kind: i32,
    #[prost(string, tag = 3)]
    name: String,
}

impl From<QueueId> for WireQueue {
    fn from(QueueId { namespace, kind, name }: QueueId) -> Self {
        Self { namespace: namespace.0, kind: kind.into(), name }
    }
}

impl From<WireQueue> for QueueId {
    fn from(queue: WireQueue) -> Self {
        Self { namespace: NamespaceKey(queue.namespace), kind: queue.kind(), name: queue.name }
    }
}

#[derive(Clone, PartialEq, Message)]
pub struct WireTicket {
    #[prost(message, required, tag = 1)]
    queue: WireQueue,
    #[prost(message, required, tag = 2)]
    priority: Priority,
    #[prost(message, required, tag = 3)]
    ready_at: Time,
    #[prost(int64, tag = 4)]
    id: i64,
    #[prost(bool, tag = 5)]
    takes_seat: bool,
    #[prost(int64, tag = 6)]
    owner: i64,
    #[prost(string, tag = 7)]
    owner_name: String,
}

impl From<Ticket> for WireTicket {
    fn from(Ticket { task, owner: Key(owner), owner_name }: Ticket) -> Self {
        let Task { queue, priority, ready_at, id, takes_seat } = task;
        Self { queue: queue.into(), priority, ready_at, id, takes_seat, owner, owner_name }
    }
}

impl From<WireTicket> for Ticket {
    fn from(WireTicket { queue, priority, ready_at, id, takes_seat, owner, owner_name }: WireTicket) -> Self {
        let task = Task { queue: queue.into(), priority, ready_at, id, takes_seat };
        Self { task, owner: Key(owner), owner_name }
    }
}

#[derive(Clone, PartialEq, Message)]
pub struct WireSeat {
    #[prost(message, required, tag = 1)]
    queue: WireQueue,
    #[prost(string, tag = 2)]
    key: String,
}

impl From<Seat> for WireSeat {
    fn from(Seat { queue, key }: Seat) -> Self {
        Self { queue: queue.into(), key }
    }
}

impl From<WireSeat> for Seat {
    fn from(WireSeat { queue, key }: WireSeat) -> Self {
        Self { queue: queue.into(), key }
    }
}
