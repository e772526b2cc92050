//! Empties a deleted namespace of its machines, whatever their kinds.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use outlast_cluster::Request;
use outlast_core::{Address, Key, Kind, NamespaceKey, Result};
use outlast_store::Resident;
use prost::Message;

use super::Shared;

/// Few, so that the commits that they share with other namespaces stay short.
const MACHINES_AT_ONCE: usize = 64;
const PAUSE: Duration = Duration::from_millis(100);

#[derive(Message)]
pub struct Erase {
    #[prost(int64, tag = 1)]
    namespace: i64,
    #[prost(uint32, tag = 2)]
    kind: u32,
    #[prost(string, tag = 3)]
    name: String,
    #[prost(int64, tag = 4)]
    key: i64,
}

impl Request for Erase {
    const METHOD: &str = "Erase";
    type Service = Shared;
    type Reply = ();

    async fn serve(&self, shared: &Arc<Shared>) -> Result<()> {
        let (namespace, kind) = (NamespaceKey(self.namespace), Kind(self.kind as u8));
        shared
            .kinds
            .get(kind)?
            .erase(Address { namespace, kind, name: self.name.clone() }, Key(self.key))
            .await
    }
}

impl Shared {
    /// Returns when nothing is left.
    pub(crate) async fn purge(self: &Arc<Self>, namespace: NamespaceKey) -> Result<()> {
        // A node that has not heard of the deletion could go on adding machines.
        self.cluster.announce().await;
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
                let (kind, name) = (address.kind.0.into(), address.name.clone());
                self.cluster.ask(self, &Erase { namespace: namespace.0, kind, name, key: key.0 }).await
            });
            join_all(erasures).await.into_iter().collect::<Result<()>>()?;
            previous = machines;
        }
    }
}
