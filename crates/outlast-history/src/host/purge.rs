//! Empties a deleted namespace of its entities, whatever their kinds.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use outlast_cluster::{Request, ShardListener};
use outlast_core::{NamespaceKey, Result};
use outlast_store::EntityRef;
use prost::Message;

use super::Shared;
use super::kinds::Target;

/// Few, so that the commits that they share with other namespaces stay short.
const ENTITIES_AT_ONCE: usize = 64;
const PAUSE: Duration = Duration::from_millis(100);

#[derive(Message)]
pub struct Erase(#[prost(message, required, tag = 1)] Target);

impl Request for Erase {
    const METHOD: &str = "Erase";
    type Service = Shared;
    type Reply = ();

    async fn serve(&self, shared: &Arc<Shared>) -> Result<()> {
        let (entity_id, row_id) = self.0.place();
        shared.kinds.get(entity_id.kind)?.erase(entity_id, row_id).await
    }
}

/// Once it is answered, all that the node did in the namespace before it knew of its last change is stored.
#[derive(Message)]
pub struct Evict(#[prost(int64, tag = 1)] i64);

impl Request for Evict {
    const METHOD: &str = "Evict";
    type Service = Shared;
    type Reply = ();

    async fn serve(&self, shared: &Arc<Shared>) -> Result<()> {
        shared.clone().refresh().await?;
        for service in shared.kinds.all() {
            service.evict(NamespaceKey(self.0)).await;
        }
        if shared.require_active(NamespaceKey(self.0)).is_err() {
            shared.matching.end_polls(NamespaceKey(self.0));
        }
        Ok(())
    }
}

impl Shared {
    /// Returns when every node acts on the namespace as it now stands, and has stored all that it did before.
    pub async fn quiesce(&self, namespace: NamespaceKey) -> Result<()> {
        // This brings the list of nodes up to date. One that joins later hears of the change first.
        self.cluster.announce().await;
        let nodes: Vec<_> = self.cluster.nodes().iter().map(|node| node.id).collect();
        self.cluster.ask_each(&nodes, &Evict(namespace.0)).await.into_iter().collect()
    }

    /// Returns when nothing is left.
    pub(crate) async fn purge(self: &Arc<Self>, namespace: NamespaceKey) -> Result<()> {
        self.quiesce(namespace).await?;
        let mut previous = Vec::new();
        loop {
            let entities = self.store.entity_refs(namespace, ENTITIES_AT_ONCE).await?;
            if entities.is_empty() {
                return self.drop_replication_queue(namespace).await;
            } else if entities == previous {
                // They all have messages to deliver first.
                tokio::time::sleep(PAUSE).await;
            }
            let erasures = entities.iter().map(async |EntityRef { entity_id, row_id, .. }| {
                self.cluster.ask(self, &Erase(Target::new(entity_id, *row_id))).await
            });
            join_all(erasures).await.into_iter().collect::<Result<()>>()?;
            previous = entities;
        }
    }
}
