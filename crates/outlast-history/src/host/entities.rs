//! Every entity of this node, for the work that does not depend on its kind.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use async_trait::async_trait;
use outlast_cluster::{Request, Routed};
use outlast_core::{Entity, EntityId, Error, Kind, NamespaceKey, Result, RowId, Selector, Shard};
use parking_lot::RwLock;

use super::entity_lock::RawAccess;
use super::{EntityLock, RawLock, Service, Transaction};
use crate::node::{Node, WakeEntity};
use crate::schema::{Recover, WireEntity};

pub struct Entities {
    node: Arc<Node>,
    services: RwLock<BTreeMap<Kind, Weak<dyn AnyService>>>,
}

impl Entities {
    pub(crate) fn new(node: &Arc<Node>) -> Arc<Self> {
        let entities = Arc::new(Self { node: node.clone(), services: RwLock::default() });
        node.cluster.set_shard_listener(Arc::<Self>::downgrade(&entities));
        node.cluster.register::<Recover>(&entities);
        entities
    }

    /// From now on the service's entities are woken, unloaded and erased with all others.
    pub fn register<S: Service>(&self, service: &Arc<S>) {
        let earlier = self.services.write().insert(S::Entity::KIND, Arc::<S>::downgrade(service));
        assert!(earlier.is_none(), "a kind of entity has one service");
        service.register_requests();
    }

    pub(super) fn node(&self) -> &Arc<Node> {
        &self.node
    }

    pub(super) fn service(&self, kind: Kind) -> Result<Arc<dyn AnyService>> {
        let service = self.services.read().get(&kind).and_then(Weak::upgrade);
        service.ok_or_else(|| Error::Unavailable(format!("entities of kind {} are not served", kind.0)))
    }

    pub(super) fn services(&self) -> Vec<Arc<dyn AnyService>> {
        self.services.read().values().filter_map(Weak::upgrade).collect()
    }

    /// Calls [`Entity::recover`], on whichever node has the entity.
    pub async fn recover(self: &Arc<Self>, entity_id: &EntityId, row_id: RowId) -> Result<()> {
        self.node.cluster.ask(self, &Recover { entity: WireEntity::new(entity_id, row_id) }).await
    }

    /// The next change of the execution will be in the replication queue, though an earlier one is there already.
    pub async fn lock_raw_to_read(&self, entity_id: EntityId) -> Result<RawLock> {
        self.service(entity_id.kind)?.lock_raw(entity_id, RawAccess::Read).await
    }

    pub async fn lock_raw_to_write(&self, entity_id: EntityId) -> Result<RawLock> {
        self.service(entity_id.kind)?.lock_raw(entity_id, RawAccess::Write).await
    }
}

impl WakeEntity for Entities {
    async fn wake(&self, entity_id: EntityId, row_id: RowId) -> Result<()> {
        self.service(entity_id.kind)?.wake_entity(entity_id, row_id).await
    }
}

/// A [`Service`] of any kind.
#[async_trait]
pub(super) trait AnyService: Send + Sync {
    async fn wake_entity(self: Arc<Self>, entity_id: EntityId, row_id: RowId) -> Result<()>;

    async fn erase(self: Arc<Self>, entity_id: EntityId, row_id: RowId) -> Result<()>;

    async fn recover(self: Arc<Self>, entity_id: EntityId, row_id: RowId) -> Result<()>;

    async fn lock_raw(self: Arc<Self>, entity_id: EntityId, access: RawAccess) -> Result<RawLock>;

    /// Unloads the executions of the shards that this node no longer holds.
    async fn unload_lost_shards(self: Arc<Self>);

    async fn unload_namespace(self: Arc<Self>, namespace: NamespaceKey);
}

#[async_trait]
impl<S: Service> AnyService for S {
    async fn wake_entity(self: Arc<Self>, entity_id: EntityId, row_id: RowId) -> Result<()> {
        let wake = |tx: &mut Transaction<S>| {
            tx.require_active()?;
            tx.is_wake = true;
            self.wake(tx);
            Ok(())
        };
        self.step(entity_id.namespace, &entity_id.name, Selector::RowId(row_id), wake).await
    }

    async fn erase(self: Arc<Self>, entity_id: EntityId, row_id: RowId) -> Result<()> {
        let erased = EntityLock::new(&self, entity_id.clone()).await.erase(row_id).await;
        if let Err(Error::Damaged(_)) = erased
            && self
                .lock_raw(entity_id, RawAccess::Write)
                .await?
                .delete_damaged(&Selector::RowId(row_id))
                .await?
        {
            return Ok(());
        }
        erased
    }

    async fn recover(self: Arc<Self>, entity_id: EntityId, row_id: RowId) -> Result<()> {
        let recover = |tx: &mut Transaction<S>| {
            tx.require_active()?;
            if let Some(entity) = tx.execution.found() {
                entity.recover(&tx.cx);
            }
            Ok(())
        };
        match self.step(entity_id.namespace, &entity_id.name, Selector::RowId(row_id), recover).await {
            // It will never move again, and must not hold up the recovery of the others.
            Err(Error::Damaged(_)) => Ok(()),
            recovered => recovered,
        }
    }

    async fn lock_raw(self: Arc<Self>, entity_id: EntityId, access: RawAccess) -> Result<RawLock> {
        EntityLock::new(&self, entity_id).await.into_raw(access).await
    }

    async fn unload_lost_shards(self: Arc<Self>) {
        for entry in self.host().cache.all() {
            if !self.node().cluster.holds(entry.shard) {
                EntityLock::of(&self, entry).await.unload().await;
            }
        }
        self.on_unload();
    }

    async fn unload_namespace(self: Arc<Self>, namespace: NamespaceKey) {
        for entry in self.host().cache.all() {
            if entry.entity_id.namespace == namespace {
                EntityLock::of(&self, entry).await.unload().await;
            }
        }
    }
}

impl WireEntity {
    pub fn new(EntityId { namespace, kind, name }: &EntityId, row_id: RowId) -> Self {
        Self { namespace: namespace.0, kind: kind.0.into(), name: name.clone(), row_id: row_id.0 }
    }

    pub fn ids(&self) -> (EntityId, RowId) {
        let (namespace, kind) = (NamespaceKey(self.namespace), Kind(self.kind as u8));
        (EntityId { namespace, kind, name: self.name.clone() }, RowId(self.row_id))
    }

    pub fn shard(&self) -> Shard {
        let (entity_id, _) = self.ids();
        entity_id.shard()
    }
}

impl Routed for Recover {
    fn shard(&self) -> Shard {
        self.entity.shard()
    }
}

impl Request for Recover {
    const METHOD: &str = "Recover";
    type Service = Entities;
    type Reply = ();

    async fn serve(&self, entities: &Arc<Entities>) -> Result<()> {
        let (entity_id, row_id) = self.entity.ids();
        entities.service(entity_id.kind)?.recover(entity_id, row_id).await
    }
}
