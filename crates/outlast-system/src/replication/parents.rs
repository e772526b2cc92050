//! After a forced failover, has the parents in other namespaces ask for their children, which the failover
//! may have lost.
//!
//! Each of the two clusters does so for the namespaces that are active on it.

use std::sync::Arc;

use futures_util::future::join_all;
use outlast_core::replication::ReplicationRole;
use outlast_core::run::Run;
use outlast_core::{Entity, EntityId, Kind, Result, RowId, Selector};
use outlast_store::StoreError;
use tokio::time::sleep;

use super::{Assignment, RETRY_PAUSE, Replicator};
use crate::schema::amend_replication::Amendment;

const RUNS_AT_ONCE: usize = 256;

impl Replicator {
    /// Never returns.
    pub(super) async fn tell_parents(self: &Arc<Self>, assignment: &Assignment) {
        if self.replication(assignment.key).is_ok_and(|own| own.has_parents_to_tell) {
            self.tell_all(assignment).await;
            let note_told = || self.amend(assignment.key, Amendment::ParentsTold(assignment.version));
            self.retry(assignment, note_told).await;
        }
        std::future::pending().await
    }

    async fn tell_all(&self, assignment: &Assignment) {
        let is_other_run = |id: &EntityId| id.kind == Kind::RUN && id.namespace != assignment.key;
        // The runs of a namespace in handover must wait, and must not hold up the rest.
        let mut untold = Vec::new();
        let mut after = RowId(0);
        loop {
            let page = self.retry(assignment, || self.scan_store(after)).await;
            let Some(&(_, last)) = page.last() else { break };
            untold.extend(self.tell_each(page.iter().filter(|(entity_id, _)| is_other_run(entity_id))).await);
            after = last;
        }
        while !untold.is_empty() {
            sleep(RETRY_PAUSE).await;
            for page in std::mem::take(&mut untold).chunks(RUNS_AT_ONCE) {
                untold.extend(self.tell_each(page).await);
            }
        }
    }

    async fn scan_store(&self, after: RowId) -> Result<Vec<(EntityId, RowId)>> {
        Ok(self.store.scan(after, RUNS_AT_ONCE).await?)
    }

    /// Gives the runs that must be tried again.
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
        let replication_role =
            self.namespace(entity_id.namespace).map(|namespace| namespace.replication_role());
        let waits_for_child = |run: Run| run.is_open() && !run.describe().pending_children.is_empty();
        let load = async {
            match self.store.load(entity_id, &Selector::RowId(row_id)).await {
                Err(StoreError::Damaged(_)) => Ok(None),
                loaded => loaded,
            }
        };
        if matches!(replication_role, Ok(ReplicationRole::Active | ReplicationRole::Handover))
            && let Some(record) = load.await?
            && Run::restore(&record.state).is_ok_and(waits_for_child)
        {
            self.entities.recover(entity_id, row_id).await?;
        }
        Ok(())
    }
}
