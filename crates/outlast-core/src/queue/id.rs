//! Names a task queue, or one of its version queues.

use std::borrow::Cow;

use outlast_proto::api::TaskQueueType;

use crate::NamespaceKey;
use crate::deployment::VersionQueue;
use crate::validate::RESERVED_QUEUES;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QueueId {
    pub namespace: NamespaceKey,
    pub kind: TaskQueueType,
    /// As users know it. A store keys its rows by [`Self::stored_name`] instead.
    pub name: String,
    /// Where no backlog is meant, as for pollers, policies and permits, the main one stands for the whole queue.
    pub version_queue: VersionQueue,
}

impl QueueId {
    pub fn new(namespace: NamespaceKey, kind: TaskQueueType, name: String) -> Self {
        Self { namespace, kind, name, version_queue: VersionQueue::MAIN }
    }

    pub fn in_version_queue(self, version_queue: VersionQueue) -> Self {
        Self { version_queue, ..self }
    }

    /// The task queue that this version queue is part of.
    pub fn whole(&self) -> Cow<'_, Self> {
        match self.version_queue {
            VersionQueue::MAIN => Cow::Borrowed(self),
            _ => Cow::Owned(self.clone().in_version_queue(VersionQueue::MAIN)),
        }
    }

    /// To a store, each version queue is a queue of its own, with this name. It must never change.
    pub fn stored_name(&self) -> Cow<'_, str> {
        match self.version_queue {
            VersionQueue::MAIN => Cow::Borrowed(&self.name),
            VersionQueue(number) => Cow::Owned(format!("{RESERVED_QUEUES}{number:x}/{}", self.name)),
        }
    }

    /// The reverse of [`Self::stored_name`].
    pub fn from_stored(namespace: NamespaceKey, kind: TaskQueueType, stored_name: String) -> Self {
        let parse = || {
            let (number, name) = stored_name.strip_prefix(RESERVED_QUEUES)?.split_once('/')?;
            let version_queue = VersionQueue(u64::from_str_radix(number, 16).ok()?);
            Some(Self { namespace, kind, name: name.to_owned(), version_queue })
        };
        // No call may use the reserved prefix, but an imported history may, and its queue must be found again.
        let parsed = parse().filter(|queue| queue.stored_name() == stored_name);
        parsed.unwrap_or_else(|| Self::new(namespace, kind, stored_name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check(name: &str, version_queue: VersionQueue, stored_name: &str) {
        let namespace = NamespaceKey(1);
        let kind = TaskQueueType::Activity;
        let queue = QueueId { namespace, kind, name: name.to_owned(), version_queue };
        assert_eq!(queue.stored_name(), stored_name);
        assert_eq!(QueueId::from_stored(namespace, kind, stored_name.to_owned()), queue);
    }

    #[test]
    fn version_queues_have_the_stored_names_of_format_1() {
        check("orders", VersionQueue::MAIN, "orders");
        check("orders", VersionQueue::RAMP, "/_sys/1/orders");
        check("eu/orders", VersionQueue(0x8000_0000_0000_00ab), "/_sys/80000000000000ab/eu/orders");
    }

    #[test]
    fn a_reserved_name_that_is_no_version_queue_stays_whole() {
        for name in ["/_sys/orders/1", "/_sys/0/orders", "/_sys/01/orders", "/_sys/AB/orders"] {
            check(name, VersionQueue::MAIN, name);
        }
    }
}
