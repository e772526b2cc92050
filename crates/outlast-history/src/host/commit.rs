//! Group commit: all that is waiting goes into one transaction, with no fixed delay.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};

use outlast_core::{Change, Error, Kind, Result};
use outlast_store::{StoreError, Write};
use tokio::sync::{Notify, mpsc, oneshot};

use super::Shared;

const GROUP_JOBS_MAX: usize = 1024;
/// A group ends with the job that passes this.
const GROUP_BYTES: usize = 4 << 20;
/// What a job holds beside its state and events.
const JOB_BYTES: usize = 1024;

pub type Action = Box<dyn FnOnce() + Send>;

/// The jobs of one execution, which finish in order.
pub struct WriteStream {
    pub id: u64,
    pending: AtomicUsize,
    /// A write failed, so the cached state is ahead of the store and all that follows from it fails too.
    pub has_failed: AtomicBool,
}

impl WriteStream {
    pub fn is_idle(&self) -> bool {
        self.pending.load(SeqCst) == 0
    }
}

pub struct Job {
    stream: Arc<WriteStream>,
    write: Option<Write>,
    bytes: usize,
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

pub struct Committer {
    jobs: mpsc::UnboundedSender<Job>,
    streams: AtomicU64,
    /// Of the jobs that are not done. A job outlives a caller that gives up, so callers are no bound.
    bytes: AtomicUsize,
    bytes_max: usize,
    has_room: Notify,
    has_failed: AtomicBool,
}

impl Committer {
    pub fn new(bytes_max: usize) -> (Self, mpsc::UnboundedReceiver<Job>) {
        let (jobs, receiver) = mpsc::unbounded_channel();
        let (streams, bytes, has_room, has_failed) = Default::default();
        (Self { jobs, streams, bytes, bytes_max, has_room, has_failed }, receiver)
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
        self.has_failed.load(SeqCst)
    }

    pub fn new_stream(&self) -> WriteStream {
        WriteStream { id: self.streams.fetch_add(1, SeqCst), pending: 0.into(), has_failed: false.into() }
    }

    /// Runs `actions` once `write`, and all before it in its write stream, is durable.
    pub fn submit(&self, stream: &Arc<WriteStream>, write: Option<Write>, actions: Vec<Action>) -> Receipt {
        if write.is_none() && stream.is_idle() && !stream.has_failed.load(SeqCst) {
            actions.into_iter().for_each(|action| action());
            return Receipt(None);
        }
        let (done, receipt) = oneshot::channel();
        stream.pending.fetch_add(1, SeqCst);
        let changes = write.iter().flat_map(|write| &write.edits).flat_map(|edit| &edit.change);
        let bytes = JOB_BYTES + changes.map(Change::bytes).sum::<usize>();
        self.bytes.fetch_add(bytes, SeqCst);
        _ = self.jobs.send(Job { stream: stream.clone(), write, bytes, actions, done });
        Receipt(Some(receipt))
    }
}

impl Job {
    fn finish(self, mut result: Result<()>) {
        if result.is_err() {
            self.stream.has_failed.store(true, SeqCst);
        } else if self.stream.has_failed.load(SeqCst) {
            result = Err(Error::Unavailable("an earlier write of this workflow failed".into()));
        } else {
            self.actions.into_iter().for_each(|action| action());
        }
        self.stream.pending.fetch_sub(1, SeqCst);
        _ = self.done.send(result);
    }
}

pub async fn run(shared: Arc<Shared>, mut jobs: mpsc::UnboundedReceiver<Job>) {
    loop {
        let first = tokio::select! {
            biased;
            Some(job) = jobs.recv() => job,
            () = shared.stopping.cancelled() => return,
        };
        let (mut bytes, mut group) = (first.bytes, vec![first]);
        while group.len() < GROUP_JOBS_MAX
            && bytes < GROUP_BYTES
            && let Ok(job) = jobs.try_recv()
        {
            bytes += job.bytes;
            group.push(job);
        }
        commit(&shared, group).await;
        shared.committer.bytes.fetch_sub(bytes, SeqCst);
        shared.committer.has_room.notify_waiters();
    }
}

async fn commit(shared: &Arc<Shared>, group: Vec<Job>) {
    let (mut writes, mut waiting, mut writing_streams) = (Vec::new(), Vec::new(), BTreeSet::new());
    for mut job in group {
        let write = job.write.take().filter(|_| !job.stream.has_failed.load(SeqCst));
        if write.is_none() && !writing_streams.contains(&job.stream.id) {
            // It waited only for the group before.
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
    let has_namespace = writes.iter().any(|write| write.entity_id.kind == Kind::NAMESPACE);
    let (began_at, count) = (tokio::time::Instant::now(), writes.len());
    let results = shared.store.commit(writes).await;
    shared.lag.pace.note_commit(count, began_at.elapsed());
    shared.metrics.count_commit(began_at.elapsed(), &results);
    if let Some(error) = results.iter().find_map(|result| result.as_ref().err()) {
        tracing::error!(%error, "a commit failed");
    }
    let has_failed = results.iter().any(|result| matches!(result, Err(StoreError::Failed(_))));
    shared.committer.has_failed.store(has_failed, SeqCst);
    if has_failed {
        // The writes may have landed.
        shared.invalidate();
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
