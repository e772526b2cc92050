//! What the host does when the cluster changes around it.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use outlast_cluster::Tenant;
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
        let mut changed = Vec::new();
        for Resident { address, key, .. } in
            stored.iter().filter(|it| known.get(&it.key) != Some(&it.version))
        {
            let record = self.store.load(address, &Alias::Key(*key)).await?;
            changed.extend(record.map(|record| Registration::restore(&record.state)).transpose()?);
        }
        let versions = BTreeMap::from_iter(stored.iter().map(|it| (it.key, it.version)));
        if versions == *known {
            return Ok(());
        }
        self.fences.raise();
        let mut directory = Arc::unwrap_or_clone(self.directory());
        for Key(gone) in known.keys().filter(|key| !versions.contains_key(key)) {
            self.matching.configure(NamespaceKey(*gone), &[]);
            self.matching.route(NamespaceKey(*gone), None);
            directory.remove(NamespaceKey(*gone));
        }
        for namespace in changed.iter().map(Registration::namespace) {
            self.matching.configure(namespace.key(), &namespace.policies);
            directory.insert(namespace.clone());
        }
        (*self.directory.write(), *known) = (directory.into(), versions);
        self.directory_changed.notify_waiters();
        // Afterwards, or runs would refuse the first pollers that they are offered.
        changed.iter().map(Registration::namespace).for_each(|it| self.matching.route(it.key(), it.crews()));
        Ok(())
    }

    fn reconsider(self: Arc<Self>) {
        self.fences.raise();
        self.matching.own(self.cluster.held());
        self.distrust();
    }

    async fn vacate(self: Arc<Self>) {
        for service in self.kinds.all() {
            service.vacate().await;
        }
    }

    fn entropy(&self) -> u128 {
        self.world.entropy()
    }
}
