//! Brings a namespace to a standstill on every node, and empties a deleted one of its entities.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use outlast_cluster::{Request, Routed};
use outlast_core::{NamespaceKey, Result, Shard};
use outlast_store::EntityRef;

use super::entities::Entities;
use crate::schema::{Erase, UnloadNamespace, WireEntity};

/// Few, so that the commits that they share with other namespaces stay short.
const ENTITIES_AT_ONCE: usize = 64;
const REPLICATION_TASKS_AT_ONCE: usize = 1000;
const PAUSE: Duration = Duration::from_millis(100);

pub(crate) fn register_requests(entities: &Arc<Entities>) {
    entities.node().cluster.register::<Erase>(entities);
    entities.node().cluster.register::<UnloadNamespace>(entities);
}

impl Entities {
    /// Returns when every node acts on the namespace as it now stands, and has stored all that it did before.
    pub async fn quiesce(&self, namespace: NamespaceKey) -> Result<()> {
        let cluster = &self.node().cluster;
        // This brings the list of nodes up to date. A node that joins later hears of the change first.
        cluster.announce().await;
        let nodes: Vec<_> = cluster.nodes().iter().map(|node| node.id).collect();
        cluster.ask_each(&nodes, &UnloadNamespace { namespace: namespace.0 }).await.into_iter().collect()
    }

    /// Returns when nothing is left of the namespace.
    pub(crate) async fn purge(self: &Arc<Self>, namespace: NamespaceKey) -> Result<()> {
        self.quiesce(namespace).await?;
        let mut previous = Vec::new();
        loop {
            let entities = self.node().store.entity_refs(namespace, ENTITIES_AT_ONCE).await?;
            if entities.is_empty() {
                return self.drop_replication_queue(namespace).await;
            }
            if entities == previous {
                // They all have messages to deliver first.
                tokio::time::sleep(PAUSE).await;
            }
            let erasures = entities.iter().map(async |EntityRef { entity_id, row_id, .. }| {
                self.node().cluster.ask(self, &Erase { entity: WireEntity::new(entity_id, *row_id) }).await
            });
            join_all(erasures).await.into_iter().collect::<Result<()>>()?;
            previous = entities;
        }
    }

    /// For a namespace that no longer has a standby.
    pub async fn drop_replication_queue(&self, key: NamespaceKey) -> Result<()> {
        let node = self.node();
        loop {
            let tasks = node.store.replication_tasks(key, REPLICATION_TASKS_AT_ONCE).await?;
            // If the namespace has got a standby again, the tasks may be for that.
            let has_standby = node
                .registry
                .snapshot()
                .by_key(key)
                .is_some_and(|namespace| namespace.is_in_service() && namespace.replicated().is_some());
            if tasks.is_empty() || has_standby {
                return Ok(());
            }
            node.store.forget_replication_tasks(key, tasks).await?;
        }
    }
}

impl Routed for Erase {
    fn shard(&self) -> Shard {
        self.entity.shard()
    }
}

impl Request for Erase {
    const METHOD: &str = "Erase";
    type Service = Entities;
    type Reply = ();

    async fn serve(&self, entities: &Arc<Entities>) -> Result<()> {
        let (entity_id, row_id) = self.entity.ids();
        entities.service(entity_id.kind)?.erase(entity_id, row_id).await
    }
}

impl Request for UnloadNamespace {
    const METHOD: &str = "UnloadNamespace";
    type Service = Entities;
    type Reply = ();

    async fn serve(&self, entities: &Arc<Entities>) -> Result<()> {
        let (node, namespace) = (entities.node(), NamespaceKey(self.namespace));
        node.refresh_namespaces().await?;
        for service in entities.services() {
            service.unload_namespace(namespace).await;
        }
        if node.registry.require_active(namespace).is_err() {
            node.matching.end_polls(namespace);
        }
        Ok(())
    }
}
