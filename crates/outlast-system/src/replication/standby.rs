//! A standby's work: to undo what only it has, to copy the namespace if need be, and to follow the replication queue.
//!
//! Each reads pages of entries, and cuts them into batches (`batch.rs`). The copy and the following read the next
//! page while earlier batches are still under way, so a distant peer adds lag and takes little throughput.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use outlast_core::replication::Replication;
use outlast_core::{EntityId, Error, Result};
use outlast_store::ReplicationTask;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

use super::{Assignment, RETRY_PAUSE, Replicator, held_up_by_restore};
use crate::schema::amend_replication::Amendment;
use crate::schema::greet_peer_request::SyncRequest;
use crate::schema::{GreetPeerResponse, ReplicationTasks, ScanNamespace, SyncBatch, SyncedBatch};

const BATCHES_AT_ONCE: usize = 16;
/// The changes that an entity makes between two reads of the queue are fetched as one.
const READ_EVERY: Duration = Duration::from_millis(100);
/// Clients wait during a handover.
const READ_EVERY_IN_HANDOVER: Duration = Duration::from_millis(20);

type Entries = Vec<ReplicationTask>;

/// A standby, and the replication queue that it has found on the active cluster.
struct Standby<'a> {
    replicator: &'a Arc<Replicator>,
    assignment: &'a Assignment,
    queue_id: u64,
    peer_serves_batches: bool,
}

/// The peer no longer serves the replication queue that it began with.
struct QueueIsGone;

/// What has come of some entries.
#[derive(Default)]
struct Synced {
    /// Their entities are now up to date.
    done: Entries,
    failed: Entries,
    /// Why one of them has failed.
    error: Option<Error>,
}

/// What the standby has made of the entries that are still in the queue.
///
/// Commits land in no order, so no cursor would do. Each read gives the oldest entries, of which some are taken.
#[derive(Default)]
struct Following {
    /// The executions that a batch has taken, until the active cluster has deleted their entries or they have failed.
    taken: BTreeSet<EntityId>,
    /// The entries that the next read is to delete.
    done: Entries,
    /// Replication is held up for as long as this is in the queue.
    last_failed: Option<ReplicationTask>,
}

impl Replicator {
    /// Returns if the peer no longer serves the replication queue that it began with. The caller then starts over.
    pub(super) async fn run_as_standby(self: &Arc<Self>, assignment: &Assignment) {
        let answer = self.retry(assignment, || self.exchange_heartbeats(assignment.key, None)).await;
        let Replication { queue_id, is_restored, .. } = answer.theirs();
        if is_restored {
            self.note_error(assignment, &held_up_by_restore());
            return sleep(RETRY_PAUSE).await;
        }
        let standby =
            Standby { replicator: self, assignment, queue_id, peer_serves_batches: answer.serves_batches };
        standby.undo_unreplicated().await;
        if self.replication(assignment.key).is_ok_and(|own| own.queue_id != queue_id) {
            if !answer.serves_batches {
                self.note_error(assignment, &copy_needs_same_release());
                return sleep(RETRY_PAUSE).await;
            }
            if let Err(QueueIsGone) = standby.make_full_copy().await {
                return sleep(RETRY_PAUSE).await;
            }
        }
        standby.follow_queue().await;
        sleep(READ_EVERY).await;
    }
}

pub(super) fn copy_needs_same_release() -> Error {
    Error::Precondition("a full copy needs the same release on both clusters; upgrade the older one".into())
}

impl Standby<'_> {
    /// A cluster that was taken over by force still has a replication queue, which names every entity that may
    /// differ from the new active cluster's.
    async fn undo_unreplicated(&self) {
        let Self { replicator, assignment, .. } = *self;
        let Replicator { store, entities, site, .. } = &**replicator;
        replicator.retry(assignment, || entities.quiesce(assignment.key)).await;
        let undo_page = || async {
            let entries = store.replication_tasks(assignment.key, site.batch_sizes.page_entries).await?;
            let was_empty = entries.is_empty();
            let may_have_diverged = true;
            let Synced { done, error, .. } = self.sync(entries, may_have_diverged).await;
            store.forget_replication_tasks(assignment.key, done).await?;
            error.map_or(Ok(was_empty), Err)
        };
        let mut is_empty = false;
        while !is_empty {
            is_empty = replicator.retry(assignment, undo_page).await;
        }
    }

    /// Syncs every entity of this cluster, and then every entity of the active one.
    async fn make_full_copy(&self) -> Result<(), QueueIsGone> {
        let Self { replicator, assignment, queue_id, .. } = *self;
        let own_page = |after: Option<ReplicationTask>| async move {
            Ok(replicator.retry(assignment, || replicator.scan(assignment.key, after.as_ref())).await)
        };
        // Until its first copy is done, a standby has only what the active cluster once had.
        let may_have_diverged = replicator.replication(assignment.key).is_ok_and(|own| own.queue_id != 0);
        self.copy_pages(own_page, may_have_diverged).await?;

        let their_page = |after| async move {
            Ok(self.ask_for_page(SyncRequest::ScanNamespace(ScanNamespace { after })).await?.entries)
        };
        // Whatever had diverged has been set aside by now.
        let may_have_diverged = false;
        self.copy_pages(their_page, may_have_diverged).await?;

        replicator.retry(assignment, || replicator.amend(assignment.key, Amendment::Copied(queue_id))).await;
        tracing::info!(namespace = ?assignment.name, "the standby has a full copy");
        Ok(())
    }

    /// `page_after` gives the entries that follow the last of the previous page, and none at the end.
    async fn copy_pages<Page: Future<Output = Result<Entries, QueueIsGone>> + Send>(
        &self,
        page_after: impl Fn(Option<ReplicationTask>) -> Page + Sync,
        may_have_diverged: bool,
    ) -> Result<(), QueueIsGone> {
        let Self { replicator, assignment, .. } = *self;
        let next_page = |after| {
            page_after(after).map(|page| {
                let entries = page?;
                replicator.note_progress(assignment, None);
                let Some(last) = entries.last().cloned() else { return Ok(None) };
                let batches = replicator.batches(assignment.key, entries);
                Ok(Some((stream::iter(batches).map(Ok), Some(last))))
            })
        };
        let copy = |batch| self.sync_until_done(batch, may_have_diverged);
        let batches = stream::try_unfold(None, next_page).try_flatten().boxed();
        batches.try_for_each_concurrent(BATCHES_AT_ONCE, copy).await
    }

    async fn sync_until_done(
        &self,
        mut entries: Entries,
        may_have_diverged: bool,
    ) -> Result<(), QueueIsGone> {
        while let Synced { failed, error: Some(error), .. } = self.sync(entries, may_have_diverged).await {
            self.replicator.note_error(self.assignment, &error);
            sleep(RETRY_PAUSE).await;
            // The peer refuses for good once it has begun another queue.
            self.ask_for_page(SyncRequest::ReplicationQueue(ReplicationTasks::default())).await?;
            entries = failed;
        }
        Ok(())
    }

    /// Returns when the queue is gone.
    async fn follow_queue(&self) {
        let following = &Mutex::default();
        let next_page = |read_at| async move {
            sleep_until(read_at).await;
            let began_at = Instant::now();
            let page = self.take_new_entries(following).await.ok()?;
            let pause = if page.theirs().handover.is_some() { READ_EVERY_IN_HANDOVER } else { READ_EVERY };
            let batches = self.replicator.batches(self.assignment.key, page.entries);
            Some((stream::iter(batches), began_at + pause))
        };
        let batches = stream::unfold(Instant::now(), next_page).flatten().boxed();
        batches.for_each_concurrent(BATCHES_AT_ONCE, |batch| self.follow_batch(following, batch)).await;
    }

    /// Has the entries that are done deleted, and gives the queue's oldest page without the entries that are taken.
    async fn take_new_entries(&self, following: &Mutex<Following>) -> Result<GreetPeerResponse, QueueIsGone> {
        let done = std::mem::take(&mut following.lock().done);
        let keys = ReplicationTasks { entries: done.iter().map(ReplicationTask::only_key).collect() };
        let mut page = self.ask_for_page(SyncRequest::ReplicationQueue(keys)).await?;

        let (namespace, mut following) = (self.assignment.key, following.lock());
        if following.last_failed.as_ref().is_none_or(|failed| !page.entries.contains(failed)) {
            self.replicator.note_progress(self.assignment, Some(Duration::from_micros(page.age_us)));
        }
        for entry in done {
            following.taken.remove(&entry.entity_id(namespace));
        }
        page.entries.retain(|entry| !following.taken.contains(&entry.entity_id(namespace)));
        following.taken.extend(page.entries.iter().map(|entry| entry.entity_id(namespace)));
        Ok(page)
    }

    async fn follow_batch(&self, following: &Mutex<Following>, batch: Entries) {
        let may_have_diverged = false;
        let Synced { done, failed, error } = self.sync(batch, may_have_diverged).await;
        following.lock().done.extend(done);
        let Some(error) = error else { return };
        following.lock().last_failed = failed.first().cloned();
        self.replicator.note_error(self.assignment, &error);
        // A later read takes the failed entries again, so that they hold up no others.
        sleep(RETRY_PAUSE).await;
        for entry in failed {
            following.lock().taken.remove(&entry.entity_id(self.assignment.key));
        }
    }

    /// Asks until the peer answers.
    async fn ask_for_page(&self, request: SyncRequest) -> Result<GreetPeerResponse, QueueIsGone> {
        let Self { replicator, assignment, queue_id, peer_serves_batches } = *self;
        let ask = || replicator.exchange_heartbeats(assignment.key, Some(request.clone()));
        let page = replicator.retry(assignment, ask).await;
        let theirs = page.theirs();
        let serves_queue =
            theirs.leads() && theirs.version == assignment.version && theirs.queue_id == queue_id;
        if serves_queue && page.serves_batches == peer_serves_batches { Ok(page) } else { Err(QueueIsGone) }
    }

    /// Syncs each execution that the entries name, on the node that has it.
    async fn sync(&self, entries: Entries, may_have_diverged: bool) -> Synced {
        let batches = self.replicator.batches(self.assignment.key, entries);
        let mut all = Synced::default();
        for synced in
            join_all(batches.into_iter().map(|batch| self.sync_batch(batch, may_have_diverged))).await
        {
            all.done.extend(synced.done);
            all.failed.extend(synced.failed);
            all.error = all.error.or(synced.error);
        }
        all
    }

    async fn sync_batch(&self, entries: Entries, may_have_diverged: bool) -> Synced {
        let Self { replicator, assignment, peer_serves_batches, .. } = *self;
        let &Assignment { key, version, .. } = assignment;
        let queue_id = if may_have_diverged { 0 } else { self.queue_id };
        let batch = SyncBatch {
            namespace: key.0,
            version,
            entries,
            may_have_diverged,
            peer_serves_batches,
            queue_id,
        };
        match replicator.node.cluster.ask(replicator, &batch).await {
            Ok(SyncedBatch { done, error }) => {
                let synced = BTreeSet::from_iter(done.iter().map(|entry| entry.entity_id(key)));
                let mut failed = batch.entries;
                failed.retain(|entry| !synced.contains(&entry.entity_id(key)));
                Synced { done, failed, error: error.map(Error::Unavailable) }
            }
            Err(error) => Synced { done: Vec::new(), failed: batch.entries, error: Some(error) },
        }
    }
}
