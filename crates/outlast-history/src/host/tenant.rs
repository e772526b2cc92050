//! What the host does when the cluster changes around it.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use outlast_cluster::{Rollback, Tenant};
use outlast_core::namespace::Registration;
use outlast_core::{Alias, Key, Machine, NamespaceKey, Result};
use outlast_store::Resident;

use super::Shared;

#[async_trait]
impl Tenant for Shared {
    /// Makes the directory of namespaces true to the store.
    async fn refresh(self: Arc<Self>) -> Result<()> {
        let mut known = self.registrations.lock().await;
        let mut stored = self.store.residents(NamespaceKey::ROOT, i32::MAX as usize).await?;
        stored.retain(|it| it.address.kind == Registration::KIND);
        let (mut changed, mut versions) = (Vec::new(), BTreeMap::new());
        for Resident { address, key, version } in stored {
            if let Some(same) = known.get(&key).filter(|(known, _)| *known == version) {
                versions.insert(key, *same);
            } else if let Some(record) = self.store.load(&address, &Alias::Key(key)).await? {
                let registration = Registration::restore(&record.state)?;
                versions.insert(key, (record.version, registration.namespace().key()));
                changed.push(registration);
            }
        }
        if versions == *known {
            return Ok(());
        }
        self.fences.raise();
        let mut directory = Arc::unwrap_or_clone(self.directory());
        let rested = self.resting(&directory);
        // A file may give a deleted registration's key to the next.
        let is_gone = |key: &Key, namespace| versions.get(key).is_none_or(|(_, now)| *now != namespace);
        for (_, &(_, gone)) in known.iter().filter(|(key, (_, namespace))| is_gone(key, *namespace)) {
            self.matching.configure(gone, &[]);
            self.matching.route(gone, None);
            directory.remove(gone);
        }
        for namespace in changed.iter().map(Registration::namespace) {
            self.matching.configure(namespace.key(), &namespace.policies);
            directory.insert(namespace.clone());
        }
        let resting = self.resting(&directory);
        let has_resumed = rested.iter().any(|namespace| !resting.contains(namespace));
        if has_resumed {
            // Its workers' heartbeats went to the other cluster, or were refused.
            *self.serving_since.write() = self.world.now();
        }
        (*self.directory.write(), *known) = (directory.into(), versions);
        self.directory_changed.notify_waiters();
        // Afterwards, or runs would refuse the first pollers that they are offered.
        changed.iter().map(Registration::namespace).for_each(|it| self.matching.route(it.key(), it.crews()));
        if has_resumed {
            self.distrust();
        }
        Ok(())
    }

    fn reconsider(self: Arc<Self>) {
        *self.serving_since.write() = self.world.now();
        self.fences.raise();
        self.matching.own(self.cluster.held());
        self.distrust();
    }

    async fn vacate(self: Arc<Self>) {
        for service in self.kinds.all() {
            service.vacate().await;
        }
        if self.cluster.held().iter().next().is_none() {
            // A database that has gone back gives out keys and versions a second time.
            self.keys.discard();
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
