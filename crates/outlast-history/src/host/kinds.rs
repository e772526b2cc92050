//! What the host does to entities without knowing their kind.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use async_trait::async_trait;
use outlast_cluster::Request;
use outlast_core::{Entity, EntityId, Error, Kind, NamespaceKey, Result, RowId, Selector};
use parking_lot::RwLock;
use prost::Message;

use super::{EntityLock, RawLock, Service, Shared, Transaction};

#[async_trait]
pub trait Hosted: Send + Sync {
    async fn ring(self: Arc<Self>, entity_id: EntityId, row_id: RowId) -> Result<()>;

    async fn erase(self: Arc<Self>, entity_id: EntityId, row_id: RowId) -> Result<()>;

    async fn recover(self: Arc<Self>, entity_id: EntityId, row_id: RowId) -> Result<()>;
    async fn lock_raw(self: Arc<Self>, entity_id: EntityId, forgets: bool) -> Result<RawLock>;
    /// Forgets the executions whose shards have gone, once their writes have landed.
    async fn unload(self: Arc<Self>);

    /// The same for the executions of a namespace.
    async fn evict(self: Arc<Self>, namespace: NamespaceKey);
}

#[async_trait]
impl<S: Service> Hosted for S {
    async fn ring(self: Arc<Self>, entity_id: EntityId, row_id: RowId) -> Result<()> {
        let wake = |tx: &mut Transaction<S>| {
            tx.require_active()?;
            tx.is_wake = true;
            self.wake(tx);
            Ok(())
        };
        self.step(entity_id.namespace, &entity_id.name, Selector::RowId(row_id), wake).await
    }

    async fn erase(self: Arc<Self>, entity_id: EntityId, row_id: RowId) -> Result<()> {
        EntityLock::new(&self, entity_id).await.erase(row_id).await
    }

    async fn recover(self: Arc<Self>, entity_id: EntityId, row_id: RowId) -> Result<()> {
        let recover = |tx: &mut Transaction<S>| {
            tx.require_active()?;
            tx.execution.found().into_iter().for_each(|entity| entity.recover(&tx.cx));
            Ok(())
        };
        self.step(entity_id.namespace, &entity_id.name, Selector::RowId(row_id), recover).await
    }

    async fn lock_raw(self: Arc<Self>, entity_id: EntityId, forgets: bool) -> Result<RawLock> {
        EntityLock::new(&self, entity_id).await.lock_raw(forgets).await
    }

    async fn unload(self: Arc<Self>) {
        let host = self.host();
        for entry in host.cache.all().into_iter().filter(|entry| !host.shared.cluster.holds(entry.shard)) {
            EntityLock::of(&self, entry).await.forget().await;
        }
        self.on_unload();
    }

    async fn evict(self: Arc<Self>, namespace: NamespaceKey) {
        for entry in
            self.host().cache.all().into_iter().filter(|entry| entry.entity_id.namespace == namespace)
        {
            EntityLock::of(&self, entry).await.forget().await;
        }
    }
}

/// One entity of any kind, as a request to its node names it.
#[derive(Message)]
pub struct Target {
    #[prost(int64, tag = 1)]
    namespace: i64,
    #[prost(uint32, tag = 2)]
    kind: u32,
    #[prost(string, tag = 3)]
    name: String,
    #[prost(int64, tag = 4)]
    row_id: i64,
}

impl Target {
    pub fn new(EntityId { namespace, kind, name }: &EntityId, row_id: RowId) -> Self {
        Self { namespace: namespace.0, kind: kind.0.into(), name: name.clone(), row_id: row_id.0 }
    }

    pub fn place(&self) -> (EntityId, RowId) {
        let (namespace, kind) = (NamespaceKey(self.namespace), Kind(self.kind as u8));
        (EntityId { namespace, kind, name: self.name.clone() }, RowId(self.row_id))
    }
}

#[derive(Message)]
pub struct Recover(#[prost(message, required, tag = 1)] Target);

impl Request for Recover {
    const METHOD: &str = "Recover";
    type Service = Shared;
    type Reply = ();

    async fn serve(&self, shared: &Arc<Shared>) -> Result<()> {
        let (entity_id, row_id) = self.0.place();
        shared.kinds.get(entity_id.kind)?.recover(entity_id, row_id).await
    }
}

impl Shared {
    /// See [`Entity::recover`].
    pub async fn recover(self: &Arc<Self>, entity_id: &EntityId, row_id: RowId) -> Result<()> {
        self.cluster.ask(self, &Recover(Target::new(entity_id, row_id))).await
    }
}

#[derive(Default)]
pub struct Kinds(RwLock<BTreeMap<Kind, Weak<dyn Hosted>>>);

impl Kinds {
    pub fn register<S: Service>(&self, service: &Arc<S>) {
        self.0.write().insert(S::Entity::KIND, Arc::<S>::downgrade(service));
    }

    pub fn get(&self, kind: Kind) -> Result<Arc<dyn Hosted>> {
        let service = self.0.read().get(&kind).and_then(Weak::upgrade);
        service.ok_or_else(|| Error::Unavailable(format!("machines of kind {} are not served", kind.0)))
    }

    pub fn all(&self) -> Vec<Arc<dyn Hosted>> {
        self.0.read().values().filter_map(Weak::upgrade).collect()
    }
}
