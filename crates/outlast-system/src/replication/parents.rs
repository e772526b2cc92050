//! After a forced failover, has the parents in other namespaces ask for their children, which it may have lost.
//!
//! Each of the two clusters does so for the namespaces that are active on it.

use std::sync::Arc;

use futures_util::future::join_all;
use outlast_core::replication::Side;
use outlast_core::run::Run;
use outlast_core::{Address, Alias, Key, Kind, Machine, Result};
use tokio::time::sleep;

use super::greeting::Amendment;
use super::{BEAT, Post, Replicator};

const RUNS_AT_ONCE: usize = 256;

impl Replicator {
    /// Never returns.
    pub(super) async fn tell_parents(self: &Arc<Self>, post: &Post) {
        if self.replication(post.key).is_ok_and(|own| own.has_parents_to_tell) {
            // Those of a frozen namespace must wait, and must not hold up the rest.
            let (mut after, mut left) = (Key(0), Vec::new());
            while let page = self.insist(post, || self.scan_store(after)).await
                && let Some(&(_, last)) = page.last()
            {
                let is_other = |it: &Address| it.kind == Kind::RUN && it.namespace != post.key;
                left.extend(self.tell_each(page.iter().filter(|(address, _)| is_other(address))).await);
                after = last;
            }
            while !left.is_empty() {
                sleep(BEAT).await;
                for page in std::mem::take(&mut left).chunks(RUNS_AT_ONCE) {
                    left.extend(self.tell_each(page).await);
                }
            }
            self.insist(post, || self.amend(post.key, Amendment::ParentsTold(post.version))).await;
        }
        std::future::pending().await
    }

    async fn scan_store(&self, after: Key) -> Result<Vec<(Address, Key)>> {
        Ok(self.shared.store.scan(after, RUNS_AT_ONCE).await?)
    }

    /// Gives those that must be tried again.
    async fn tell_each<'a>(&self, runs: impl IntoIterator<Item = &'a (Address, Key)>) -> Vec<(Address, Key)> {
        let mut attempts = Vec::new();
        for (address, key) in runs {
            attempts
                .push(async move { self.tell(address, *key).await.err().map(|_| (address.clone(), *key)) });
        }
        join_all(attempts).await.into_iter().flatten().collect()
    }

    /// Leaves a run alone unless it waits for a child.
    async fn tell(&self, address: &Address, key: Key) -> Result<()> {
        let side = self.namespace(address.namespace).map(|it| it.side());
        let waits = |run: Run| run.is_open() && !run.describe().pending_children.is_empty();
        if matches!(side, Ok(Side::Active | Side::Frozen))
            && let Some(record) = self.shared.store.load(address, &Alias::Key(key)).await?
            && Run::restore(&record.state).is_ok_and(waits)
        {
            self.shared.recover(address, key).await?;
        }
        Ok(())
    }
}
