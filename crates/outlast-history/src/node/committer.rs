//! Group commit: all that is waiting goes into one commit of the store, with no fixed delay.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};

use outlast_core::{Change, EntityId, Error, Kind, Result};
use outlast_store::{Edit, Store, StoreError, Write};
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::lag::Lag;
use crate::metrics::Metrics;

const GROUP_JOBS_MAX: usize = 1024;
/// A group ends with the job that passes this.
const GROUP_BYTES: usize = 4 << 20;
/// While jobs come in groups, the calls that have arrived get this many turns of the runtime to join the next one.
/// With none to run, that takes no time.
const YIELDS: usize = 3;
/// What a job holds beside its state and events.
const JOB_BYTES: usize = 1024;

/// Follows a commit. It runs in the committer's loop, so it must neither block nor panic.
pub type Action = Box<dyn FnOnce() + Send>;

pub struct Committer {
    store: Arc<Store>,
    metrics: Arc<Metrics>,
    lag: Arc<Lag>,
    jobs: mpsc::UnboundedSender<Job>,
    next_stream_id: AtomicU64,
    /// Of the jobs that are not done. A job outlives a caller that gives up, so callers are no bound.
    bytes: AtomicUsize,
    bytes_max: usize,
    has_room: Notify,
    is_failing: AtomicBool,
}

/// The jobs of one execution, which finish in order.
pub struct WriteStream {
    id: u64,
    pending_jobs: AtomicUsize,
    has_failed: AtomicBool,
}

pub(super) struct Job {
    stream: Arc<WriteStream>,
    write: Option<Write>,
    bytes: usize,
    actions: Vec<Action>,
    done: oneshot::Sender<Result<()>>,
}

/// Resolves when a job is done. It is empty if there was nothing to wait for.
pub struct Receipt(Option<oneshot::Receiver<Result<()>>>);

/// The store failed as a whole, so the writes of a group may or may not have landed.
pub(super) struct CommitInDoubt {
    pub changes_a_namespace: bool,
}

impl WriteStream {
    pub fn is_idle(&self) -> bool {
        self.pending_jobs.load(SeqCst) == 0
    }

    /// Whether a write has failed. The cached state is then ahead of the store, so every later job fails too.
    pub fn has_failed(&self) -> bool {
        self.has_failed.load(SeqCst)
    }

    /// For when the stream is idle, and the cached state has been dropped.
    pub fn clear_failure(&self) {
        self.has_failed.store(false, SeqCst);
    }

    /// Gives nothing if there is nothing to write.
    pub fn write(&self, entity_id: &EntityId, edits: Vec<Edit>) -> Option<Write> {
        (!edits.is_empty()).then(|| Write { stream: self.id, entity_id: entity_id.clone(), edits })
    }
}

impl Receipt {
    pub async fn wait(self) -> Result<()> {
        let Some(done) = self.0 else { return Ok(()) };
        done.await.unwrap_or_else(|_| Err(Error::Unavailable("the server is shutting down".into())))
    }
}

impl Committer {
    /// The receiver is for [`Self::run`].
    pub(super) fn new(
        store: &Arc<Store>,
        metrics: &Arc<Metrics>,
        lag: &Arc<Lag>,
        bytes_max: usize,
    ) -> (Arc<Self>, mpsc::UnboundedReceiver<Job>) {
        let (jobs, receiver) = mpsc::unbounded_channel();
        let committer = Self {
            store: store.clone(),
            metrics: metrics.clone(),
            lag: lag.clone(),
            jobs,
            next_stream_id: AtomicU64::new(0),
            bytes: AtomicUsize::new(0),
            bytes_max,
            has_room: Notify::new(),
            is_failing: AtomicBool::new(false),
        };
        (Arc::new(committer), receiver)
    }

    pub async fn await_room(&self) {
        let is_full = || self.bytes.load(SeqCst) > self.bytes_max;
        while is_full() {
            let has_room = self.has_room.notified();
            if is_full() {
                has_room.await;
            }
        }
    }

    /// Whether the latest commit failed as a whole, as it does on a full disk.
    pub fn is_failing(&self) -> bool {
        self.is_failing.load(SeqCst)
    }

    pub fn new_stream(&self) -> Arc<WriteStream> {
        Arc::new(WriteStream {
            id: self.next_stream_id.fetch_add(1, SeqCst),
            pending_jobs: AtomicUsize::new(0),
            has_failed: AtomicBool::new(false),
        })
    }

    /// Runs `actions` once `write`, and all before it in its stream, is durable.
    pub fn submit(&self, stream: &Arc<WriteStream>, write: Option<Write>, actions: Vec<Action>) -> Receipt {
        if write.is_none() && stream.is_idle() && !stream.has_failed() {
            run_actions(actions);
            return Receipt(None);
        }
        let (done, receipt) = oneshot::channel();
        stream.pending_jobs.fetch_add(1, SeqCst);
        let changes = write.iter().flat_map(|write| &write.edits).flat_map(|edit| &edit.change);
        let bytes = JOB_BYTES + changes.map(Change::bytes).sum::<usize>();
        self.bytes.fetch_add(bytes, SeqCst);
        // If the committer has stopped, the job is dropped and its receipt says so.
        _ = self.jobs.send(Job { stream: stream.clone(), write, bytes, actions, done });
        Receipt(Some(receipt))
    }

    /// Commits until `stopping`, and then until no job waits. `on_doubt` runs before the group's callers hear.
    pub(super) async fn run(
        self: Arc<Self>,
        mut jobs: mpsc::UnboundedReceiver<Job>,
        stopping: CancellationToken,
        on_doubt: impl Fn(CommitInDoubt),
    ) {
        let mut has_company = false;
        loop {
            let first = tokio::select! {
                biased;
                Some(job) = jobs.recv() => job,
                () = stopping.cancelled() => return,
            };
            for _ in 0..if has_company { YIELDS } else { 0 } {
                tokio::task::yield_now().await;
            }
            let mut bytes = first.bytes;
            let mut group = vec![first];
            while group.len() < GROUP_JOBS_MAX
                && bytes < GROUP_BYTES
                && let Ok(job) = jobs.try_recv()
            {
                bytes += job.bytes;
                group.push(job);
            }
            has_company = group.len() > 1;
            self.commit(group, &on_doubt).await;
            self.bytes.fetch_sub(bytes, SeqCst);
            self.has_room.notify_waiters();
        }
    }

    async fn commit(&self, group: Vec<Job>, on_doubt: &impl Fn(CommitInDoubt)) {
        let mut writes = Vec::new();
        let mut writing_streams = BTreeSet::new();
        // Each job that must wait for this commit, and whether it has a write in it.
        let mut waiting = Vec::new();
        for mut job in group {
            let write = job.write.take().filter(|_| !job.stream.has_failed());
            if write.is_none() && !writing_streams.contains(&job.stream.id) {
                // The job waited only for an earlier group.
                job.finish(Ok(()));
                continue;
            }
            writing_streams.insert(job.stream.id);
            waiting.push((job, write.is_some()));
            writes.extend(write);
        }
        if writes.is_empty() {
            return;
        }

        let changes_a_namespace = writes.iter().any(|write| write.entity_id.kind == Kind::NAMESPACE);
        let results = self.write_to_store(writes).await;
        let is_in_doubt = results.iter().any(|result| matches!(result, Err(StoreError::Failed(_))));
        self.is_failing.store(is_in_doubt, SeqCst);
        if is_in_doubt {
            on_doubt(CommitInDoubt { changes_a_namespace });
        }

        let mut results = results.into_iter();
        for (job, has_write) in waiting {
            let result = if has_write { results.next().expect("each write has a result") } else { Ok(()) };
            job.finish(result.map_err(Error::from));
        }
    }

    async fn write_to_store(&self, writes: Vec<Write>) -> Vec<outlast_store::Result<()>> {
        let count = writes.len();
        let began_at = Instant::now();
        let results = self.store.append(writes).await;
        self.lag.pace().note_commit(count, began_at.elapsed());
        self.metrics.count_commit(began_at.elapsed(), &results);
        if let Some(error) = results.iter().find_map(|result| result.as_ref().err()) {
            tracing::error!(%error, "a commit failed");
        }
        results
    }
}

impl Job {
    fn finish(self, mut result: Result<()>) {
        if result.is_err() {
            self.stream.has_failed.store(true, SeqCst);
        } else if self.stream.has_failed() {
            result = Err(Error::Unavailable("an earlier write of this workflow failed".into()));
        } else {
            run_actions(self.actions);
        }
        self.stream.pending_jobs.fetch_sub(1, SeqCst);
        // The caller may have gone.
        _ = self.done.send(result);
    }
}

fn run_actions(actions: Vec<Action>) {
    for action in actions {
        action();
    }
}
