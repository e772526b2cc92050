//! What the host does to machines without knowing their kind.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use async_trait::async_trait;
use outlast_cluster::Request;
use outlast_core::{Address, Alias, Error, Key, Kind, Machine, NamespaceKey, Result};
use parking_lot::RwLock;
use prost::Message;

use super::{Held, Seized, Service, Shared, Turn};

#[async_trait]
pub trait Hosted: Send + Sync {
    async fn ring(self: Arc<Self>, address: Address, key: Key) -> Result<()>;

    async fn erase(self: Arc<Self>, address: Address, key: Key) -> Result<()>;

    async fn recover(self: Arc<Self>, address: Address, key: Key) -> Result<()>;
    async fn seize(self: Arc<Self>, address: Address, forgets: bool) -> Result<Seized>;
    /// Forgets the families whose slots have gone, once their writes have landed.
    async fn vacate(self: Arc<Self>);

    /// The same for the families of a namespace.
    async fn evict(self: Arc<Self>, namespace: NamespaceKey);
}

#[async_trait]
impl<S: Service> Hosted for S {
    async fn ring(self: Arc<Self>, address: Address, key: Key) -> Result<()> {
        let wake = |turn: &mut Turn<S>| {
            turn.require_active()?;
            turn.is_wake = true;
            self.wake(turn);
            Ok(())
        };
        self.step(address.namespace, &address.name, Alias::Key(key), wake).await
    }

    async fn erase(self: Arc<Self>, address: Address, key: Key) -> Result<()> {
        Held::new(&self, address).await.erase(key).await
    }

    async fn recover(self: Arc<Self>, address: Address, key: Key) -> Result<()> {
        let recover = |turn: &mut Turn<S>| {
            turn.require_active()?;
            turn.family.found().into_iter().for_each(|machine| machine.recover(&turn.cx));
            Ok(())
        };
        self.step(address.namespace, &address.name, Alias::Key(key), recover).await
    }

    async fn seize(self: Arc<Self>, address: Address, forgets: bool) -> Result<Seized> {
        Held::new(&self, address).await.seize(forgets).await
    }

    async fn vacate(self: Arc<Self>) {
        let host = self.host();
        for entry in host.cache.all().into_iter().filter(|entry| !host.shared.cluster.holds(entry.slot)) {
            Held::of(&self, entry).await.forget().await;
        }
        self.vacated();
    }

    async fn evict(self: Arc<Self>, namespace: NamespaceKey) {
        for entry in self.host().cache.all().into_iter().filter(|entry| entry.address.namespace == namespace)
        {
            Held::of(&self, entry).await.forget().await;
        }
    }
}

/// One machine of any kind, as a request to its node names it.
#[derive(Message)]
pub struct Target {
    #[prost(int64, tag = 1)]
    namespace: i64,
    #[prost(uint32, tag = 2)]
    kind: u32,
    #[prost(string, tag = 3)]
    name: String,
    #[prost(int64, tag = 4)]
    key: i64,
}

impl Target {
    pub fn new(Address { namespace, kind, name }: &Address, key: Key) -> Self {
        Self { namespace: namespace.0, kind: kind.0.into(), name: name.clone(), key: key.0 }
    }

    pub fn place(&self) -> (Address, Key) {
        let (namespace, kind) = (NamespaceKey(self.namespace), Kind(self.kind as u8));
        (Address { namespace, kind, name: self.name.clone() }, Key(self.key))
    }
}

#[derive(Message)]
pub struct Recover(#[prost(message, required, tag = 1)] Target);

impl Request for Recover {
    const METHOD: &str = "Recover";
    type Service = Shared;
    type Reply = ();

    async fn serve(&self, shared: &Arc<Shared>) -> Result<()> {
        let (address, key) = self.0.place();
        shared.kinds.get(address.kind)?.recover(address, key).await
    }
}

impl Shared {
    /// See [`Machine::recover`].
    pub async fn recover(self: &Arc<Self>, address: &Address, key: Key) -> Result<()> {
        self.cluster.ask(self, &Recover(Target::new(address, key))).await
    }
}

#[derive(Default)]
pub struct Kinds(RwLock<BTreeMap<Kind, Weak<dyn Hosted>>>);

impl Kinds {
    pub fn register<S: Service>(&self, service: &Arc<S>) {
        self.0.write().insert(S::Machine::KIND, Arc::<S>::downgrade(service));
    }

    pub fn get(&self, kind: Kind) -> Result<Arc<dyn Hosted>> {
        let service = self.0.read().get(&kind).and_then(Weak::upgrade);
        service.ok_or_else(|| Error::Unavailable(format!("machines of kind {} are not served", kind.0)))
    }

    pub fn all(&self) -> Vec<Arc<dyn Hosted>> {
        self.0.read().values().filter_map(Weak::upgrade).collect()
    }
}
