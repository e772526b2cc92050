//! Syncs many executions on the standby with one call to the active cluster.
//!
//! A batch goes to the node that owns its executions. That node takes their entity locks, fetches them together, and
//! stores them, so that they share commits too. Each execution succeeds or fails by itself.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::join_all;
use outlast_cluster::{Request, Routed, Scope};
use outlast_core::{EntityId, Error, NamespaceKey, Result, Shard};
use outlast_store::ReplicationTask;
use tokio::time::Instant;

use super::link::LONG_WAIT;
use super::sync::Job;
use super::{Assignment, Replicator};
use crate::schema::{
    FetchExecutionsRequest, FetchExecutionsResponse, FetchMachinesResponse, FetchOutcome, SyncBatch,
    SyncedBatch,
};

/// How many executions a batch asks for at once, of a peer that serves no batches.
const SINGLE_FETCHES_AT_ONCE: usize = 8;

/// How much is replicated at once.
#[derive(Clone, Copy, Debug)]
pub struct BatchSizes {
    /// In a page of the replication queue, or of a full copy. The standby works only on the oldest page of the
    /// queue, so that must hold the changes of three round trips.
    pub page_entries: usize,
    pub batch_entries: usize,
    /// An answer of the active cluster ends with the execution, or the batch of events, that passes this.
    pub answer_bytes: usize,
}

impl Default for BatchSizes {
    fn default() -> Self {
        Self { page_entries: 4096, batch_entries: 256, answer_bytes: 1 << 20 }
    }
}

fn by_execution(
    namespace: NamespaceKey,
    entries: Vec<ReplicationTask>,
) -> BTreeMap<EntityId, Vec<ReplicationTask>> {
    let mut executions = BTreeMap::<_, Vec<_>>::new();
    for entry in entries {
        executions.entry(entry.entity_id(namespace)).or_default().push(entry);
    }
    executions
}

impl Replicator {
    /// Each batch is for one node. An execution is in several only if it alone fills one, since those must wait for
    /// each other's lock.
    pub(super) fn batches(
        &self,
        namespace: NamespaceKey,
        entries: Vec<ReplicationTask>,
    ) -> Vec<Vec<ReplicationTask>> {
        let entries_max = self.site.batch_sizes.batch_entries;
        let mut by_owner = BTreeMap::<_, Vec<Vec<_>>>::new();
        for (entity_id, entries) in by_execution(namespace, entries) {
            let batches = by_owner.entry(self.node.cluster.owner(entity_id.shard())).or_default();
            for part in entries.chunks(entries_max) {
                match batches.last_mut() {
                    Some(batch) if batch.len() + part.len() <= entries_max => batch.extend_from_slice(part),
                    _ => batches.push(part.to_vec()),
                }
            }
        }
        by_owner.into_values().flatten().collect()
    }
}

impl Routed for SyncBatch {
    fn shard(&self) -> Shard {
        self.entries[0].entity_id(NamespaceKey(self.namespace)).shard()
    }
}

impl Request for SyncBatch {
    const METHOD: &str = "SyncBatch";
    type Service = Replicator;
    type Reply = SyncedBatch;

    async fn serve(&self, replicator: &Arc<Replicator>) -> Result<SyncedBatch> {
        let assignment = replicator.require_standby(NamespaceKey(self.namespace), self.version)?;
        // The batch was made for the owner of all its shards. An execution whose shard has moved since fails alone.
        Ok(Scope::AnyShard.confine(self.sync(replicator, &assignment)).await)
    }
}

impl SyncBatch {
    async fn sync(&self, replicator: &Arc<Replicator>, assignment: &Assignment) -> SyncedBatch {
        let mut synced = SyncedBatch::default();
        let mut jobs = Vec::new();
        // Every batch takes its locks in the same order, so two that overlap cannot wait for each other.
        for (entity_id, entries) in by_execution(assignment.key, self.entries.clone()) {
            let job = Job::lock(replicator, assignment, entity_id, entries, self.may_have_diverged).await;
            jobs.extend(synced.keep_error(job));
        }
        let prepared = join_all(jobs.into_iter().map(Job::prepare)).await;
        let mut jobs = Vec::from_iter(prepared.into_iter().filter_map(|job| synced.keep_error(job)));

        loop {
            // A shard that is moving is served by nobody until its locks are free.
            jobs.retain(|job| synced.keep_error(replicator.node.cluster.require(job.shard())).is_some());
            if jobs.is_empty() {
                break;
            }
            let Some(answers) = synced.keep_error(self.fetch(replicator, assignment, &jobs).await) else {
                break;
            };
            let mut finishing = Vec::new();
            for (job, answer) in jobs.drain(..answers.len()).zip(answers) {
                finishing.extend(synced.keep_error(answer).map(|fetched| job.finish(fetched)));
            }
            for finished in join_all(finishing).await {
                let entries = synced.keep_error(finished);
                synced.done.extend(entries.unwrap_or_default());
            }
        }
        synced
    }

    /// Gives the answers for the first jobs: at least one, and as many as the active cluster sends at once.
    async fn fetch(
        &self,
        replicator: &Replicator,
        Assignment { name, peer, .. }: &Assignment,
        jobs: &[Job<'_>],
    ) -> Result<Vec<Result<FetchMachinesResponse>>> {
        let executions_max = replicator.fetched_at_once.load(Relaxed);
        let executions =
            Vec::from_iter(jobs.iter().take(executions_max).map(|job| job.request(self.queue_id)));
        if !self.peer_serves_batches {
            let mut fetches = Vec::new();
            for execution in executions.iter().take(SINGLE_FETCHES_AT_ONCE) {
                fetches.push(replicator.ask(peer, execution, LONG_WAIT));
            }
            let answers = join_all(fetches).await;
            // The other jobs must not keep their locks while each in turn waits for a silent peer.
            if answers.iter().all(|answer| matches!(answer, Err(Error::Unavailable(_)))) {
                answers[0].clone()?;
            }
            return Ok(answers);
        }
        let request = FetchExecutionsRequest { namespace: name.clone(), executions };
        let began_at = Instant::now();
        let response = replicator.ask(peer, &request, LONG_WAIT).await;
        // Many large answers that share a slow link would all time out, again and again.
        let next_max = match &response {
            _ if began_at.elapsed() < LONG_WAIT / 4 => executions_max.saturating_mul(2),
            Ok(FetchExecutionsResponse { outcomes }) => outcomes.len(),
            Err(_) => request.executions.len() / 4,
        };
        replicator.fetched_at_once.store(next_max.max(1), Relaxed);
        let FetchExecutionsResponse { outcomes } = response?;
        if !(1..=request.executions.len()).contains(&outcomes.len()) {
            return Err(Error::Unavailable(format!(
                "{peer} has answered for other executions than were asked"
            )));
        }
        let to_result = |FetchOutcome { fetched, error }| {
            fetched.ok_or_else(|| Error::Precondition(format!("{peer} says: {error}")))
        };
        Ok(outcomes.into_iter().map(to_result).collect())
    }
}

impl SyncedBatch {
    /// Gives the value, or else keeps the error if it is the first.
    fn keep_error<T>(&mut self, result: Result<T>) -> Option<T> {
        result.inspect_err(|error| _ = self.error.get_or_insert_with(|| error.to_string())).ok()
    }
}
