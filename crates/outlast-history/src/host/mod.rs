//! What any kind of entity needs to live: a cache, steps, and a relay for its outbox. A [`Service`] adds only
//! what is particular to its kind.

mod cache;
mod damage;
mod entities;
mod entity_lock;
mod outbox_relay;
mod past_requests;
pub(crate) mod purge;
mod raw_lock;
mod read_only;
mod saving;
mod shard_listener;
mod step;
mod transaction;
mod watch;

use std::collections::BTreeSet;
use std::sync::Arc;

use cache::Cache;
pub use entities::Entities;
pub use entity_lock::EntityLock;
use entity_lock::{Cell, RawAccess};
pub use outbox_relay::OutboxRelay;
use outlast_core::{Entity, EntityId, Error, NamespaceKey, Result, RowId, Selector};
use parking_lot::Mutex;
pub use raw_lock::{RawLock, Replica, Stored};
pub use transaction::Transaction;
pub use watch::Watch;

use crate::node::Node;

/// Runs the entities of one kind. It must be [registered](Entities::register).
pub trait Service: Sized + Send + Sync + 'static {
    type Entity: Entity;
    /// What an execution keeps in memory only. It is lost when the execution leaves the cache.
    type Live: Default + Send;

    fn host(&self) -> &Host<Self>;

    fn node(&self) -> &Arc<Node> {
        &self.host().node
    }

    /// Registers the requests from other nodes that the service answers.
    fn register_requests(self: &Arc<Self>) {}

    /// The found entity's deadline may have come. If it stays due, this is called again in a second.
    fn wake(self: &Arc<Self>, _: &mut Transaction<Self>) {}

    /// Follows every step that succeeds, and is part of its commit. It must not create an entity.
    fn conclude(self: &Arc<Self>, _: &mut Transaction<Self>) {}

    /// Some of this node's shards have gone to another node.
    fn on_unload(&self) {}

    /// Applies `input` under the execution's lock, and returns once all that it saw and did is durable.
    /// If it fails, or the future is dropped before it runs, nothing changes. On a node that does not own
    /// the execution it fails with [`outlast_core::Error::NotOwner`].
    fn step<T: Send>(
        self: &Arc<Self>,
        namespace: NamespaceKey,
        name: &str,
        selector: Selector,
        input: impl FnOnce(&mut Transaction<Self>) -> Result<T> + Send,
    ) -> impl Future<Output = Result<T>> + Send {
        // Each future on the way would otherwise hold its own copy of the request.
        let input = Box::new(input);
        async move { self.lock(namespace, name).await.last_step(selector, input).await }
    }

    /// Follows a step that was to delete an entity. If that found the entity damaged, this deletes it unread.
    fn or_delete_damaged(
        self: &Arc<Self>,
        deleted: Result<()>,
        namespace: NamespaceKey,
        name: &str,
        selector: Selector,
    ) -> impl Future<Output = Result<()>> + Send {
        async move {
            let Err(damage @ Error::Damaged(_)) = deleted else { return deleted };
            // Otherwise a standby would report a deletion that the active cluster knows nothing of.
            self.node().registry.require_active(namespace)?;
            let lock = self.lock(namespace, name).await.into_raw(RawAccess::Write).await?;
            if lock.delete_damaged(&selector).await? { Ok(()) } else { Err(damage) }
        }
    }

    /// Keeps the execution's lock over several steps.
    fn lock(
        self: &Arc<Self>,
        namespace: NamespaceKey,
        name: &str,
    ) -> impl Future<Output = EntityLock<'_, Self>> + Send {
        EntityLock::new(self, EntityId { namespace, kind: Self::Entity::KIND, name: name.to_owned() })
    }
}

/// What the host keeps for one service.
pub struct Host<S: Service> {
    node: Arc<Node>,
    cache: Cache<Cell<S>>,
    /// The entities whose messages are being delivered.
    outbox_relays: Mutex<BTreeSet<RowId>>,
}

impl<S: Service> Host<S> {
    pub fn new(node: &Arc<Node>) -> Self {
        Self { node: node.clone(), cache: Cache::new(node.cache_bytes), outbox_relays: Mutex::default() }
    }
}
