//! Converts queues, task refs and permits to and from the messages in which they travel between nodes.

use outlast_core::deployment::VersionQueue;
use outlast_core::{ConcurrencyPermit, NamespaceKey, QueueId, Role, RowId, Shard, Task, TaskRef};

use crate::schema::{WirePermit, WireQueue, WireTaskRef};

impl From<QueueId> for WireQueue {
    fn from(QueueId { namespace, kind, name, version_queue }: QueueId) -> Self {
        Self { namespace: namespace.0, kind: kind.into(), name, version_queue: version_queue.0 }
    }
}

impl From<WireQueue> for QueueId {
    fn from(queue: WireQueue) -> Self {
        let version_queue = VersionQueue(queue.version_queue);
        Self { namespace: NamespaceKey(queue.namespace), kind: queue.kind(), name: queue.name, version_queue }
    }
}

impl WireQueue {
    pub(crate) fn shard(&self) -> Shard {
        NamespaceKey(self.namespace).queue_shard(&self.name)
    }
}

impl WireTaskRef {
    pub(crate) fn owner_shard(&self) -> Shard {
        Role::History.shard_of(&self.owner_name)
    }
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
