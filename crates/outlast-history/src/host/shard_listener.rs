//! What the host does when the cluster changes around it.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use outlast_cluster::{Rollback, ShardListener};
use outlast_core::namespace::Registration;
use outlast_core::{Entity, NamespaceKey, Result, RowId, Selector};
use outlast_store::EntityRef;

use super::Shared;

#[async_trait]
impl ShardListener for Shared {
    /// Makes the namespace registry of namespaces true to the store.
    async fn refresh(self: Arc<Self>) -> Result<()> {
        let mut known = self.registrations.lock().await;
        let mut stored = self.store.entity_refs(NamespaceKey::ROOT, i32::MAX as usize).await?;
        stored.retain(|it| it.entity_id.kind == Registration::KIND);
        let (mut changed, mut versions) = (Vec::new(), BTreeMap::new());
        for EntityRef { entity_id, row_id, version } in stored {
            if let Some(same) = known.get(&row_id).filter(|(known, _)| *known == version) {
                versions.insert(row_id, *same);
            } else if let Some(record) = self.store.load(&entity_id, &Selector::RowId(row_id)).await? {
                let registration = Registration::restore(&record.state)?;
                versions.insert(row_id, (record.version, registration.namespace().key()));
                changed.push(registration);
            }
        }
        if versions == *known {
            return Ok(());
        }
        self.fences.raise();
        let mut registry = Arc::unwrap_or_clone(self.registry());
        let were_inactive = self.inactive_namespaces(&registry);
        // A file may give a deleted registration's key to the next.
        let is_gone =
            |row_id: &RowId, namespace| versions.get(row_id).is_none_or(|(_, now)| *now != namespace);
        for (_, &(_, gone)) in known.iter().filter(|(row_id, (_, namespace))| is_gone(row_id, *namespace)) {
            self.matching.configure(gone, &[]);
            self.matching.route(gone, None);
            registry.remove(gone);
        }
        for namespace in changed.iter().map(Registration::namespace) {
            self.matching.configure(namespace.key(), &namespace.policies);
            registry.insert(namespace.clone());
        }
        let inactive_namespaces = self.inactive_namespaces(&registry);
        let has_resumed = were_inactive.iter().any(|namespace| !inactive_namespaces.contains(namespace));
        if has_resumed {
            // Its workers' heartbeats went to the other cluster, or were refused.
            *self.serving_since.write() = self.world.now();
        }
        (*self.registry.write(), *known) = (registry.into(), versions);
        self.registry_changed.notify_waiters();
        // Afterwards, or runs would refuse the first pollers that they are offered.
        changed
            .iter()
            .map(Registration::namespace)
            .for_each(|it| self.matching.route(it.key(), it.routing()));
        if has_resumed {
            self.invalidate();
        }
        Ok(())
    }

    fn on_rebalance(self: Arc<Self>) {
        *self.serving_since.write() = self.world.now();
        self.fences.raise();
        self.matching.own(self.cluster.held());
        self.invalidate();
    }

    async fn unload(self: Arc<Self>) {
        for service in self.kinds.all() {
            service.unload().await;
        }
        if self.cluster.held().iter().next().is_none() {
            // A database that has gone back gives out keys and versions a second time.
            self.row_ids.discard();
            self.registrations.lock().await.values_mut().for_each(|(version, _)| *version = -1);
        }
    }

    async fn guard(self: Arc<Self>, rollback: Rollback) -> Result<()> {
        self.guard_namespaces(rollback).await
    }

    fn entropy(&self) -> u128 {
        self.world.entropy()
    }
}
