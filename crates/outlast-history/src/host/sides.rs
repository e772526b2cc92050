//! A namespace that is not active here rests: its machines can be read, but neither wake nor change.

use std::sync::Arc;

use outlast_core::namespace::{Directory, Namespace};
use outlast_core::replication::Side;
use outlast_core::{Error, NamespaceKey, Result};

use super::Shared;

const FORGOTTEN_AT_ONCE: usize = 1000;

impl Shared {
    pub fn rests(&self, namespace: &Namespace) -> bool {
        let is_unsure = || self.unsure.lock().contains(&namespace.key());
        namespace.replication.as_ref().is_some_and(|it| it.side() != Side::Active || is_unsure())
    }

    pub fn require_active(&self, namespace: NamespaceKey) -> Result<()> {
        let rests = self.directory().by_key(namespace).is_some_and(|it| self.rests(it));
        if rests { Err(Error::Resting(namespace)) } else { Ok(()) }
    }

    /// Asks again at each change of the directory.
    pub async fn await_directory(&self, is_met: impl Fn() -> bool) {
        while let changed = self.directory_changed.notified()
            && !is_met()
        {
            changed.await;
        }
    }

    pub(super) fn resting(&self, directory: &Directory) -> Vec<NamespaceKey> {
        directory.all().filter(|it| self.rests(it)).map(|it| it.key()).collect()
    }

    /// Until its peer has been asked, a node that starts must not act on what it last knew.
    pub(super) fn hesitate(&self) {
        let directory = self.directory();
        let leading = directory.iter().filter(|it| it.replicated().is_some_and(|it| it.leads()));
        self.unsure.lock().extend(leading.map(|namespace| namespace.key()));
    }

    pub fn unsure_of(&self) -> Vec<NamespaceKey> {
        self.unsure.lock().iter().copied().collect()
    }

    /// The peer has answered, or cannot be reached.
    pub fn stop_hesitating(self: &Arc<Self>, namespace: NamespaceKey) {
        self.unsure.lock().remove(&namespace);
        self.distrust();
        self.directory_changed.notify_waiters();
    }

    /// For a namespace that no longer has a standby.
    pub async fn drop_feed(&self, namespace: NamespaceKey) -> Result<()> {
        loop {
            let entries = self.store.unsent(namespace, FORGOTTEN_AT_ONCE).await?;
            // If it has got one again, the entries may be for that.
            let is_fed = self
                .directory()
                .by_key(namespace)
                .is_some_and(|it| it.is_in_service() && it.replicated().is_some());
            if entries.is_empty() || is_fed {
                return Ok(());
            }
            self.store.forget_unsent(namespace, entries).await?;
        }
    }
}
