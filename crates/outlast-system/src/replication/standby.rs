//! A standby's work: to undo what only it has, to copy the namespace if need be, and to follow the replication queue.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use outlast_core::replication::Replication;
use outlast_core::{Result, RowId};
use outlast_store::ReplicationTask;
use tokio::time::sleep;

use super::heartbeat::{Amendment, ENTRIES_AT_ONCE, Entries, GreetPeerResponse, SyncRequest};
use super::sync::Sync;
use super::{Assignment, BEAT, Replicator, restored};

const EXECUTIONS_AT_ONCE: usize = 128;
/// Between rounds. The changes that an entity makes meanwhile are fetched as one.
const PAUSE: Duration = Duration::from_millis(100);

impl Replicator {
    /// Returns if the active cluster has begun another replication queue.
    pub(super) async fn follow(self: &Arc<Self>, assignment: &Assignment) {
        let mut answer = self.insist(assignment, || self.exchange_heartbeats(assignment.key, None)).await;
        let Replication { queue_id, is_restored, .. } = answer.theirs();
        if is_restored {
            self.note_error(assignment, &restored());
            return sleep(BEAT).await;
        }
        self.undo_unreplicated(assignment).await;
        if self.replication(assignment.key).is_ok_and(|own| own.queue_id != queue_id) {
            self.note_progress(assignment, None);
            if !self.copy(assignment, queue_id).await {
                return sleep(BEAT).await;
            }
        }
        let mut done = Vec::new();
        while is_from(&answer, assignment, queue_id) {
            answer = self
                .insist(assignment, || {
                    self.exchange_heartbeats(
                        assignment.key,
                        Some(SyncRequest::ReplicationQueue(Entries(done.clone()))),
                    )
                })
                .await;
            let (entries, age) = (std::mem::take(&mut answer.entries), Duration::from_micros(answer.age_us));
            let is_urgent = entries.len() == ENTRIES_AT_ONCE || answer.theirs().handover.is_some();
            let outcome;
            (done, outcome) = self.sync_all(assignment, entries, false).await;
            match outcome {
                Ok(()) => self.note_progress(assignment, Some(age)),
                Err(error) => self.note_error(assignment, &error),
            }
            if !is_urgent || done.is_empty() {
                sleep(PAUSE).await;
            }
        }
        sleep(PAUSE).await;
    }

    /// A side that was taken over by force still has a replication queue. It names all that may differ from the new side's.
    async fn undo_unreplicated(self: &Arc<Self>, assignment: &Assignment) {
        self.insist(assignment, || self.entities.quiesce(assignment.key)).await;
        let round = || async {
            let entries = self.store.replication_tasks(assignment.key, ENTRIES_AT_ONCE).await?;
            let is_empty = entries.is_empty();
            let (done, outcome) = self.sync_all(assignment, entries, true).await;
            self.store.forget_replication_tasks(assignment.key, done).await?;
            outcome.map(|()| is_empty)
        };
        while !self.insist(assignment, round).await {}
    }

    /// Compares every entity of either side. Returns whether the active cluster has stayed on `queue_id`.
    async fn copy(self: &Arc<Self>, assignment: &Assignment, queue_id: u64) -> bool {
        // Until its first copy is done, it has only what the active cluster once had.
        let is_suspect = self.replication(assignment.key).is_ok_and(|own| own.queue_id != 0);
        let mut after = RowId(0);
        while let Some((entries, last)) =
            self.insist(assignment, || self.entities.scan(assignment.key, after)).await
        {
            self.insist(assignment, || async {
                self.sync_all(assignment, entries.clone(), is_suspect).await.1
            })
            .await;
            after = last;
        }
        let mut next = Some(0);
        while let Some(after) = next {
            let page = self
                .insist(assignment, || {
                    self.exchange_heartbeats(assignment.key, Some(SyncRequest::Scan(after)))
                })
                .await;
            if !is_from(&page, assignment, queue_id) {
                return false;
            }
            self.insist(assignment, || async {
                self.sync_all(assignment, page.entries.clone(), false).await.1
            })
            .await;
            self.note_progress(assignment, None);
            next = page.scanned_to;
        }
        self.insist(assignment, || self.amend(assignment.key, Amendment::Copied(queue_id))).await;
        tracing::info!(namespace = ?assignment.name, "the standby has a full copy");
        true
    }

    /// Gives the entries that are done with, and why any other is not.
    async fn sync_all(
        self: &Arc<Self>,
        assignment: &Assignment,
        entries: Vec<ReplicationTask>,
        is_suspect: bool,
    ) -> (Vec<ReplicationTask>, Result<()>) {
        let mut executions = BTreeMap::<_, Vec<_>>::new();
        for entry in entries {
            executions.entry((entry.kind, entry.name.clone())).or_default().push(entry);
        }
        let syncs = stream::iter(executions).map(|((kind, name), entries)| async move {
            let ids = entries.iter().map(|entry: &ReplicationTask| entry.id.clone()).collect();
            let sync = Sync {
                namespace: assignment.key.0,
                version: assignment.version,
                kind,
                name,
                ids,
                is_suspect,
            };
            self.node.cluster.ask(self, &sync).await.map(|()| entries)
        });
        let (mut done, mut outcome) = (Vec::new(), Ok(()));
        for result in syncs.buffer_unordered(EXECUTIONS_AT_ONCE).collect::<Vec<_>>().await {
            outcome = outcome.and(result.map(|entries| done.extend(entries)));
        }
        (done, outcome)
    }
}

fn is_from(answer: &GreetPeerResponse, assignment: &Assignment, queue_id: u64) -> bool {
    let theirs = answer.theirs();
    theirs.leads() && (theirs.version, theirs.queue_id) == (assignment.version, queue_id)
}
