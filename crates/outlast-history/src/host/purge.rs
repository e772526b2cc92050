//! Empties a deleted namespace of its machines, whatever their kinds.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use outlast_core::{Address, Error, Key, Kind, Machine, NamespaceKey, Result};
use outlast_store::Resident;
use parking_lot::Mutex;

use super::{Service, Shared};

/// Few, so that the commits that they share with other namespaces stay short.
const MACHINES_AT_ONCE: usize = 64;
const PAUSE: Duration = Duration::from_millis(100);

type Eraser = Box<dyn Fn(Address, Key) -> BoxFuture<'static, Result<()>> + Send + Sync>;

#[derive(Default)]
pub struct Erasers(Mutex<BTreeMap<Kind, Eraser>>);

impl Erasers {
    pub fn register<S: Service>(&self, service: &Arc<S>) {
        let service = Arc::downgrade(service);
        let eraser = move |address: Address, key| {
            let service = service.upgrade();
            async move {
                let Some(service) = service else { return std::future::pending().await };
                service.hold(address.namespace, &address.name).await.erase(key).await
            }
            .boxed()
        };
        self.0.lock().insert(S::Machine::KIND, Box::new(eraser));
    }
}

impl Shared {
    /// Returns when nothing is left.
    pub(crate) async fn purge(&self, namespace: NamespaceKey) -> Result<()> {
        let mut previous = Vec::new();
        loop {
            let machines = self.store.residents(namespace, MACHINES_AT_ONCE).await?;
            if machines.is_empty() {
                return Ok(());
            } else if machines == previous {
                // They all have messages to deliver first.
                tokio::time::sleep(PAUSE).await;
            }
            let erasures = machines.iter().map(async |Resident { address, key, .. }| {
                let work = self.erasers.0.lock().get(&address.kind).map(|erase| erase(address.clone(), *key));
                work.ok_or_else(|| Error::damaged("a machine is of an unknown kind"))?.await
            });
            join_all(erasures).await.into_iter().collect::<Result<()>>()?;
            previous = machines;
        }
    }
}
