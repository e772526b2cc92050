//! What the active cluster does by itself: it sends heartbeats, gives up a handover that is overdue, and recovers
//! from a forced failover.

use std::sync::Arc;

use futures_util::future::{join, try_join_all};
use outlast_core::{Result, RowId};
use tokio::time::sleep;

use super::{Assignment, HEARTBEAT_EVERY, Replicator, held_up_by_restore};
use crate::schema::amend_replication::Amendment;

const RECOVERED_AT_ONCE: usize = 256;

impl Replicator {
    /// Never returns.
    pub(super) async fn run_as_active(self: &Arc<Self>, assignment: &Assignment) {
        let heartbeats = async {
            loop {
                self.retry(assignment, || self.check_on_standby(assignment)).await;
                sleep(HEARTBEAT_EVERY).await;
            }
        };
        join(heartbeats, self.recover(assignment)).await;
    }

    async fn check_on_standby(self: &Arc<Self>, assignment: &Assignment) -> Result<()> {
        let key = assignment.key;
        let own = self.replication(key)?;
        if let Some(attempt) = own.handover
            && attempt.give_up_at < self.node.world.now()
        {
            self.amend(key, Amendment::GiveUp(attempt)).await?;
        }
        let has_full_copy = self.exchange_heartbeats(key, None).await?.theirs().queue_id == own.queue_id;
        if own.is_restored {
            return Err(held_up_by_restore());
        }
        let lag = self.replication_queue_age(key).await?;
        self.note_progress(assignment, has_full_copy.then_some(lag));
        Ok(())
    }

    /// Tells every entity of a forced failover. Each was copied at a moment of its own, so one may be waiting for
    /// a message that another has already sent.
    async fn recover(self: &Arc<Self>, assignment: &Assignment) {
        if !self.replication(assignment.key).is_ok_and(|own| own.is_recovering) {
            return;
        }
        let recover_page = |after| async move {
            let page = self.store.scan(after, RECOVERED_AT_ONCE).await?;
            let own = page.iter().filter(|(entity_id, _)| entity_id.namespace == assignment.key);
            try_join_all(own.map(|(entity_id, row_id)| self.entities.recover(entity_id, *row_id))).await?;
            Ok(page.last().map(|(_, row_id)| *row_id))
        };
        let mut next = Some(RowId(0));
        while let Some(after) = next {
            next = self.retry(assignment, || recover_page(after)).await;
        }
        self.retry(assignment, || self.amend(assignment.key, Amendment::Recovered(assignment.version))).await;
    }
}
