//! A namespace that is not active here rests: its entities can be read, but neither wake nor change.

use std::sync::Arc;

use outlast_core::namespace::{Namespace, NamespaceRegistry};
use outlast_core::replication::ReplicationRole;
use outlast_core::{Error, NamespaceKey, Result};

use super::Shared;

const FORGOTTEN_AT_ONCE: usize = 1000;

impl Shared {
    pub fn is_inactive(&self, namespace: &Namespace) -> bool {
        let is_startup_fenced = || self.startup_fenced.lock().contains(&namespace.key());
        namespace
            .replication
            .as_ref()
            .is_some_and(|it| it.replication_role() != ReplicationRole::Active || is_startup_fenced())
    }

    pub fn require_active(&self, namespace: NamespaceKey) -> Result<()> {
        let is_inactive = self.registry().by_key(namespace).is_some_and(|it| self.is_inactive(it));
        if is_inactive { Err(Error::NamespaceNotActive(namespace)) } else { Ok(()) }
    }

    /// Asks again at each change of the namespace registry.
    pub async fn await_registry(&self, is_met: impl Fn() -> bool) {
        while let changed = self.registry_changed.notified()
            && !is_met()
        {
            changed.await;
        }
    }

    pub(super) fn inactive_namespaces(&self, registry: &NamespaceRegistry) -> Vec<NamespaceKey> {
        registry.all().filter(|it| self.is_inactive(it)).map(|it| it.key()).collect()
    }

    /// Until its peer has been asked, a node that starts must not act on what it last knew.
    pub(super) fn raise_startup_fence(&self) {
        let registry = self.registry();
        let leading = registry.iter().filter(|it| it.replicated().is_some_and(|it| it.leads()));
        self.startup_fenced.lock().extend(leading.map(|namespace| namespace.key()));
    }

    pub fn startup_fenced_namespaces(&self) -> Vec<NamespaceKey> {
        self.startup_fenced.lock().iter().copied().collect()
    }

    /// The peer has answered, or cannot be reached.
    pub fn lift_startup_fence(self: &Arc<Self>, namespace: NamespaceKey) {
        self.startup_fenced.lock().remove(&namespace);
        self.invalidate();
        self.registry_changed.notify_waiters();
    }

    /// For a namespace that no longer has a standby.
    pub async fn drop_replication_queue(&self, namespace: NamespaceKey) -> Result<()> {
        loop {
            let entries = self.store.replication_tasks(namespace, FORGOTTEN_AT_ONCE).await?;
            // If it has got one again, the entries may be for that.
            let has_standby = self
                .registry()
                .by_key(namespace)
                .is_some_and(|it| it.is_in_service() && it.replicated().is_some());
            if entries.is_empty() || has_standby {
                return Ok(());
            }
            self.store.forget_replication_tasks(namespace, entries).await?;
        }
    }
}
