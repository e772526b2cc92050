//! Group commit: all that is waiting goes into one transaction, with no fixed delay.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};

use outlast_core::{Error, Kind, Result};
use outlast_store::{StoreError, Write};
use tokio::sync::{mpsc, oneshot};

use super::Shared;

const GROUP_JOBS_MAX: usize = 1024;

pub type Action = Box<dyn FnOnce() + Send>;

/// The jobs of one family, which finish in order.
pub struct Lane {
    pub id: u64,
    pending: AtomicUsize,
    /// A write failed, so the cached state is ahead of the store and all that follows from it fails too.
    pub has_failed: AtomicBool,
}

impl Lane {
    pub fn is_idle(&self) -> bool {
        self.pending.load(SeqCst) == 0
    }
}

pub struct Job {
    lane: Arc<Lane>,
    write: Option<Write>,
    actions: Vec<Action>,
    done: oneshot::Sender<Result<()>>,
}

/// Resolves when a job is done. Missing, there was nothing to wait for.
pub struct Receipt(Option<oneshot::Receiver<Result<()>>>);

impl Receipt {
    pub async fn wait(self) -> Result<()> {
        let Some(done) = self.0 else { return Ok(()) };
        done.await.unwrap_or_else(|_| Err(Error::Unavailable("the server is shutting down".into())))
    }
}

/// Each job has a caller or a timer waiting for it, and those are bounded.
pub struct Committer {
    jobs: mpsc::UnboundedSender<Job>,
    lanes: AtomicU64,
}

impl Committer {
    pub fn new() -> (Self, mpsc::UnboundedReceiver<Job>) {
        let (jobs, receiver) = mpsc::unbounded_channel();
        (Self { jobs, lanes: AtomicU64::new(0) }, receiver)
    }

    pub fn new_lane(&self) -> Lane {
        Lane { id: self.lanes.fetch_add(1, SeqCst), pending: 0.into(), has_failed: false.into() }
    }

    /// Runs `actions` once `write`, and all before it in its lane, is durable.
    pub fn submit(&self, lane: &Arc<Lane>, write: Option<Write>, actions: Vec<Action>) -> Receipt {
        if write.is_none() && lane.is_idle() && !lane.has_failed.load(SeqCst) {
            actions.into_iter().for_each(|action| action());
            return Receipt(None);
        }
        let (done, receipt) = oneshot::channel();
        lane.pending.fetch_add(1, SeqCst);
        _ = self.jobs.send(Job { lane: lane.clone(), write, actions, done });
        Receipt(Some(receipt))
    }
}

impl Job {
    fn finish(self, mut result: Result<()>) {
        if result.is_err() {
            self.lane.has_failed.store(true, SeqCst);
        } else if self.lane.has_failed.load(SeqCst) {
            result = Err(Error::Unavailable("an earlier write of this workflow failed".into()));
        } else {
            self.actions.into_iter().for_each(|action| action());
        }
        self.lane.pending.fetch_sub(1, SeqCst);
        _ = self.done.send(result);
    }
}

pub async fn run(shared: Arc<Shared>, mut jobs: mpsc::UnboundedReceiver<Job>) {
    let mut group = Vec::new();
    loop {
        tokio::select! {
            biased;
            _ = jobs.recv_many(&mut group, GROUP_JOBS_MAX) => commit(&shared, &mut group).await,
            () = shared.stopping.cancelled() => return,
        }
    }
}

async fn commit(shared: &Arc<Shared>, group: &mut Vec<Job>) {
    let (mut writes, mut waiting, mut writing_lanes) = (Vec::new(), Vec::new(), BTreeSet::new());
    for mut job in group.drain(..) {
        let write = job.write.take().filter(|_| !job.lane.has_failed.load(SeqCst));
        if write.is_none() && !writing_lanes.contains(&job.lane.id) {
            // It waited only for the group before.
            job.finish(Ok(()));
            continue;
        }
        writing_lanes.insert(job.lane.id);
        waiting.push((job, write.is_some()));
        writes.extend(write);
    }
    if writes.is_empty() {
        return;
    }
    let has_namespace = writes.iter().any(|write| write.address.kind == Kind::NAMESPACE);
    let began_at = tokio::time::Instant::now();
    let results = shared.store.commit(writes).await;
    shared.metrics.count_commit(began_at.elapsed(), &results);
    if let Some(error) = results.iter().find_map(|result| result.as_ref().err()) {
        tracing::error!(%error, "a commit failed");
    }
    if results.iter().any(|result| matches!(result, Err(StoreError::Failed(_)))) {
        // The writes may have landed.
        shared.distrust();
        if has_namespace {
            let cluster = shared.cluster.clone();
            shared.spawn(async move { cluster.announce().await });
        }
    }
    let mut results = results.into_iter();
    for (job, has_written) in waiting {
        let result = if has_written { results.next().expect("each write has a result") } else { Ok(()) };
        job.finish(result.map_err(Error::from));
    }
}
