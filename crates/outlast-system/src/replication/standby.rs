//! A standby's work: to undo what only it has, to copy the namespace if need be, and to follow the replication queue.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use outlast_core::replication::Replication;
use outlast_core::{Result, RowId};
use outlast_store::ReplicationTask;
use tokio::time::sleep;

use super::heartbeat::ENTRIES_AT_ONCE;
use super::{Assignment, RETRY_PAUSE, Replicator, held_up_by_restore};
use crate::schema::amend_replication::Amendment;
use crate::schema::greet_peer_request::SyncRequest;
use crate::schema::{GreetPeerResponse, ReplicationTasks, SyncExecution};

const EXECUTIONS_AT_ONCE: usize = 128;
/// The changes that an entity makes during the pause are fetched as one.
const ROUND_PAUSE: Duration = Duration::from_millis(100);

/// What a round of syncing has achieved.
struct Synced {
    /// The entries whose entities are now up to date.
    done: Vec<ReplicationTask>,
    /// The first error, if any entry is not done.
    outcome: Result<()>,
}

impl Replicator {
    /// Returns if the peer no longer serves the replication queue that it began with. The caller then starts over.
    pub(super) async fn run_as_standby(self: &Arc<Self>, assignment: &Assignment) {
        let mut answer = self.retry(assignment, || self.exchange_heartbeats(assignment.key, None)).await;
        let Replication { queue_id, is_restored, .. } = answer.theirs();
        if is_restored {
            self.note_error(assignment, &held_up_by_restore());
            return sleep(RETRY_PAUSE).await;
        }
        self.undo_unreplicated(assignment).await;
        if self.replication(assignment.key).is_ok_and(|own| own.queue_id != queue_id) {
            self.note_progress(assignment, None);
            let is_complete = self.make_full_copy(assignment, queue_id).await;
            if !is_complete {
                return sleep(RETRY_PAUSE).await;
            }
        }
        let mut done = Vec::new();
        while serves_queue(&answer, assignment, queue_id) {
            let read_queue = || {
                let request = SyncRequest::ReplicationQueue(ReplicationTasks { entries: done.clone() });
                self.exchange_heartbeats(assignment.key, Some(request))
            };
            answer = self.retry(assignment, read_queue).await;
            let entries = std::mem::take(&mut answer.entries);
            let is_urgent = entries.len() == ENTRIES_AT_ONCE || answer.theirs().handover.is_some();
            let may_have_diverged = false;
            let synced = self.sync_all(assignment, entries, may_have_diverged).await;
            done = synced.done;
            match synced.outcome {
                Ok(()) => self.note_progress(assignment, Some(Duration::from_micros(answer.age_us))),
                Err(error) => self.note_error(assignment, &error),
            }
            if !is_urgent || done.is_empty() {
                sleep(ROUND_PAUSE).await;
            }
        }
        sleep(ROUND_PAUSE).await;
    }

    /// A cluster that was taken over by force still has a replication queue, which names every entity that may
    /// differ from the new active cluster's.
    async fn undo_unreplicated(self: &Arc<Self>, assignment: &Assignment) {
        self.retry(assignment, || self.entities.quiesce(assignment.key)).await;
        let undo_page = || async {
            let entries = self.store.replication_tasks(assignment.key, ENTRIES_AT_ONCE).await?;
            let was_empty = entries.is_empty();
            let may_have_diverged = true;
            let Synced { done, outcome } = self.sync_all(assignment, entries, may_have_diverged).await;
            self.store.forget_replication_tasks(assignment.key, done).await?;
            outcome.map(|()| was_empty)
        };
        let mut is_empty = false;
        while !is_empty {
            is_empty = self.retry(assignment, undo_page).await;
        }
    }

    /// Syncs every entity of this cluster, and then every entity of the active one. Returns false if the active
    /// cluster leaves `queue_id` meanwhile.
    async fn make_full_copy(self: &Arc<Self>, assignment: &Assignment, queue_id: u64) -> bool {
        // Until its first copy is done, a standby has only what the active cluster once had.
        let may_have_diverged = self.replication(assignment.key).is_ok_and(|own| own.queue_id != 0);
        let mut after = RowId(0);
        while let Some((entries, last)) =
            self.retry(assignment, || self.entities.scan(assignment.key, after)).await
        {
            self.sync_until_done(assignment, &entries, may_have_diverged).await;
            after = last;
        }
        // Whatever had diverged has been set aside by now.
        let may_have_diverged = false;
        let mut next = Some(0);
        while let Some(after) = next {
            let scan = || self.exchange_heartbeats(assignment.key, Some(SyncRequest::Scan(after)));
            let page = self.retry(assignment, scan).await;
            if !serves_queue(&page, assignment, queue_id) {
                return false;
            }
            self.sync_until_done(assignment, &page.entries, may_have_diverged).await;
            self.note_progress(assignment, None);
            next = page.scanned_to;
        }
        self.retry(assignment, || self.amend(assignment.key, Amendment::Copied(queue_id))).await;
        tracing::info!(namespace = ?assignment.name, "the standby has a full copy");
        true
    }

    async fn sync_until_done(
        self: &Arc<Self>,
        assignment: &Assignment,
        entries: &[ReplicationTask],
        may_have_diverged: bool,
    ) {
        let sync = || async { self.sync_all(assignment, entries.to_vec(), may_have_diverged).await.outcome };
        self.retry(assignment, sync).await;
    }

    /// Syncs each execution that the entries name, once, on the node that has it.
    async fn sync_all(
        self: &Arc<Self>,
        assignment: &Assignment,
        entries: Vec<ReplicationTask>,
        may_have_diverged: bool,
    ) -> Synced {
        let mut executions = BTreeMap::<_, Vec<_>>::new();
        for entry in entries {
            executions.entry((entry.kind, entry.name.clone())).or_default().push(entry);
        }
        let syncs = stream::iter(executions).map(|((kind, name), entries)| async move {
            let ids = entries.iter().map(|entry: &ReplicationTask| entry.id.clone()).collect();
            let sync = SyncExecution {
                namespace: assignment.key.0,
                version: assignment.version,
                kind,
                name,
                ids,
                may_have_diverged,
            };
            self.node.cluster.ask(self, &sync).await.map(|()| entries)
        });
        let mut synced = Synced { done: Vec::new(), outcome: Ok(()) };
        for result in syncs.buffer_unordered(EXECUTIONS_AT_ONCE).collect::<Vec<_>>().await {
            match result {
                Ok(entries) => synced.done.extend(entries),
                Err(error) if synced.outcome.is_ok() => synced.outcome = Err(error),
                Err(_) => {}
            }
        }
        synced
    }
}

/// Whether the peer that answered is active at the assignment's version, and has that replication queue.
fn serves_queue(answer: &GreetPeerResponse, assignment: &Assignment, queue_id: u64) -> bool {
    let theirs = answer.theirs();
    theirs.leads() && theirs.version == assignment.version && theirs.queue_id == queue_id
}
