//! Queues and their task refs, as they travel between nodes.

use outlast_core::{ConcurrencyPermit, NamespaceKey, QueueId, RowId, Task, TaskRef, Time};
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
pub struct WireTaskRef {
    #[prost(message, required, tag = 1)]
    queue: WireQueue,
    #[prost(message, required, tag = 2)]
    priority: Priority,
    #[prost(message, required, tag = 3)]
    ready_at: Time,
    #[prost(int64, tag = 4)]
    id: i64,
    #[prost(bool, tag = 5)]
    takes_permit: bool,
    #[prost(int64, tag = 6)]
    owner: i64,
    #[prost(string, tag = 7)]
    owner_name: String,
}

impl From<TaskRef> for WireTaskRef {
    fn from(TaskRef { task, owner: RowId(owner), owner_name }: TaskRef) -> Self {
        let Task { queue, priority, ready_at, id, takes_permit } = task;
        Self { queue: queue.into(), priority, ready_at, id, takes_permit, owner, owner_name }
    }
}

impl From<WireTaskRef> for TaskRef {
    fn from(
        WireTaskRef { queue, priority, ready_at, id, takes_permit, owner, owner_name }: WireTaskRef,
    ) -> Self {
        let task = Task { queue: queue.into(), priority, ready_at, id, takes_permit };
        Self { task, owner: RowId(owner), owner_name }
    }
}

#[derive(Clone, PartialEq, Message)]
pub struct WirePermit {
    #[prost(message, required, tag = 1)]
    queue: WireQueue,
    #[prost(string, tag = 2)]
    key: String,
}

impl From<ConcurrencyPermit> for WirePermit {
    fn from(ConcurrencyPermit { queue, key }: ConcurrencyPermit) -> Self {
        Self { queue: queue.into(), key }
    }
}

impl From<WirePermit> for ConcurrencyPermit {
    fn from(WirePermit { queue, key }: WirePermit) -> Self {
        Self { queue: queue.into(), key }
    }
}
