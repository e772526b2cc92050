//! After a forced failover, has the parents in other namespaces ask for their children, which it may have lost.
//!
//! Each of the two clusters does so for the namespaces that are active on it.

use std::sync::Arc;

use futures_util::future::join_all;
use outlast_core::replication::ReplicationRole;
use outlast_core::run::Run;
use outlast_core::{Entity, EntityId, Kind, Result, RowId, Selector};
use tokio::time::sleep;

use super::heartbeat::Amendment;
use super::{Assignment, BEAT, Replicator};

const RUNS_AT_ONCE: usize = 256;

impl Replicator {
    /// Never returns.
    pub(super) async fn tell_parents(self: &Arc<Self>, assignment: &Assignment) {
        if self.replication(assignment.key).is_ok_and(|own| own.has_parents_to_tell) {
            // Those of a frozen namespace must wait, and must not hold up the rest.
            let (mut after, mut left) = (RowId(0), Vec::new());
            while let page = self.insist(assignment, || self.scan_store(after)).await
                && let Some(&(_, last)) = page.last()
            {
                let is_other = |it: &EntityId| it.kind == Kind::RUN && it.namespace != assignment.key;
                left.extend(self.tell_each(page.iter().filter(|(entity_id, _)| is_other(entity_id))).await);
                after = last;
            }
            while !left.is_empty() {
                sleep(BEAT).await;
                for page in std::mem::take(&mut left).chunks(RUNS_AT_ONCE) {
                    left.extend(self.tell_each(page).await);
                }
            }
            self.insist(assignment, || {
                self.amend(assignment.key, Amendment::ParentsTold(assignment.version))
            })
            .await;
        }
        std::future::pending().await
    }

    async fn scan_store(&self, after: RowId) -> Result<Vec<(EntityId, RowId)>> {
        Ok(self.store.scan(after, RUNS_AT_ONCE).await?)
    }

    /// Gives those that must be tried again.
    async fn tell_each<'a>(
        &self,
        runs: impl IntoIterator<Item = &'a (EntityId, RowId)>,
    ) -> Vec<(EntityId, RowId)> {
        let mut attempts = Vec::new();
        for (entity_id, row_id) in runs {
            attempts.push(async move {
                self.tell(entity_id, *row_id).await.err().map(|_| (entity_id.clone(), *row_id))
            });
        }
        join_all(attempts).await.into_iter().flatten().collect()
    }

    /// Leaves a run alone unless it waits for a child.
    async fn tell(&self, entity_id: &EntityId, row_id: RowId) -> Result<()> {
        let replication_role = self.namespace(entity_id.namespace).map(|it| it.replication_role());
        let waits = |run: Run| run.is_open() && !run.describe().pending_children.is_empty();
        if matches!(replication_role, Ok(ReplicationRole::Active | ReplicationRole::Handover))
            && let Some(record) = self.store.load(entity_id, &Selector::RowId(row_id)).await?
            && Run::restore(&record.state).is_ok_and(waits)
        {
            self.entities.recover(entity_id, row_id).await?;
        }
        Ok(())
    }
}
