//! How a long poll joins its queue, and the ways in which it ends.

use std::sync::Arc;

use outlast_core::deployment::{Version, VersionId};
use outlast_core::{Error, NamespaceKey, QueueId, Result, Time};
use outlast_proto::api::ResourceExhaustedCause;
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::{Matching, StartPermit, State, Until};

/// What a worker asks for.
pub struct Poll {
    pub queue: QueueId,
    pub identity: String,
    /// Names one run of one worker, or is empty.
    pub worker_key: String,
    /// The worker's version. A poll of a sticky queue has none.
    pub version: Option<Version>,
    /// The tasks a second that the worker allows the whole queue.
    pub rate: Option<f64>,
    /// Only this worker polls the queue.
    pub is_sticky: bool,
    pub now: Time,
    pub until: Until,
}

/// A poll that waits. Dropping it ends the poll with no task.
pub struct Poller<D: Send + 'static> {
    pub poll: Poll,
    pub version_id: VersionId,
    /// Rises with each poll, so the lowest has waited longest.
    pub(crate) number: u64,
    reply: oneshot::Sender<D>,
    /// For the task that the poller has been paired with.
    pub(crate) permit: Option<StartPermit<D>>,
}

impl<D: Send> Poller<D> {
    /// If the poll has ended meanwhile, `dispatch` is dropped.
    pub fn deliver(self, dispatch: D) {
        _ = self.reply.send(dispatch);
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.reply.is_closed()
    }
}

impl<D: Send + 'static> Matching<D> {
    /// Waits for a task. Dropping the future cancels the poll.
    pub async fn poll(self: &Arc<Self>, poll: Poll) -> Result<Option<D>> {
        let Some(number) = self.state.lock().open_poll(&poll, self.polls_max)? else { return Ok(None) };
        let queue = poll.queue.clone();
        let until = poll.until.clone();
        let version_id = VersionId::of(poll.version.as_ref());
        let (reply, mut dispatch) = oneshot::channel();
        let open_poll = OpenPoll { matching: self, queue: &queue, version_id, number };
        self.put_back_poller(Poller { poll, version_id, number, reply, permit: None });

        let answer = match until.run(&mut dispatch).await {
            Some(answer) => answer,
            None => {
                // A poller that is still in the queue is dropped here, which ends the wait at once. Otherwise
                // a task is being started for it, and is worth waiting for.
                drop(open_poll);
                dispatch.await
            }
        };
        if answer.is_err() && !self.state.lock().owned_shards.contains(queue.shard()) {
            return Err(Error::NotOwner(queue.shard()));
        }
        Ok(answer.ok())
    }

    /// Waits for the queue's next poller, ahead of the backlog. Gives nothing if the queue is another node's.
    pub async fn next_poller(self: &Arc<Self>, queue: &QueueId) -> Option<Poller<D>> {
        let (sender, poller) = oneshot::channel();
        self.change_or_create(queue, |whole| whole.add_claimant(queue.version_queue, sender));
        poller.await.ok()
    }

    /// Returns a poller that got no task after all to its place in the queue.
    pub fn put_back_poller(self: &Arc<Self>, mut poller: Poller<D>) {
        // Dropping a permit takes the lock, so it must not wait until the poller is in the queue.
        poller.permit = None;
        let Poll { queue, until, worker_key, .. } = &poller.poll;
        if !until.has_passed() && !self.state.lock().departed_workers.contains_key(worker_key) {
            self.change_or_create(&queue.clone(), |queue| queue.add_poller(poller));
        }
    }

    /// Ends the polls of a worker that is shutting down, and lets its sticky queue be skipped at once.
    pub fn release_worker(&self, worker_key: &str, sticky: &QueueId) {
        let mut state = self.state.lock();
        if !worker_key.is_empty() && state.departed_workers.len() < self.polls_max {
            state.departed_workers.insert(worker_key.to_owned(), Instant::now());
            for queue in state.queues_in(sticky.namespace) {
                queue.end_polls(|poll| poll.worker_key == worker_key);
            }
        }
        if let Some(queue) = state.queues.get_mut(sticky) {
            queue.abandon();
        }
    }

    /// Ends all of a namespace's polls, with no task.
    pub fn end_polls(&self, namespace: NamespaceKey) {
        let mut state = self.state.lock();
        for queue in state.queues_in(namespace) {
            queue.end_polls(|_| true);
        }
    }
}

impl<D: Send> State<D> {
    /// Counts the poll as open, and gives its number. Gives nothing if its worker has shut down.
    fn open_poll(&mut self, poll: &Poll, polls_max: usize) -> Result<Option<u64>> {
        self.sweep();
        if !self.owned_shards.contains(poll.queue.shard()) {
            return Err(Error::NotOwner(poll.queue.shard()));
        }
        if self.departed_workers.contains_key(&poll.worker_key) {
            return Ok(None);
        }
        if self.polls_open >= polls_max {
            let message = format!("the server has reached its limit of {polls_max} open polls");
            return Err(Error::Exhausted(ResourceExhaustedCause::ConcurrentLimit, message));
        }
        self.polls_open += 1;
        self.last_poll_number += 1;
        Ok(Some(self.last_poll_number))
    }
}

/// Takes a poller out of its queue, however its poll ends.
struct OpenPoll<'a, D: Send + 'static> {
    matching: &'a Matching<D>,
    queue: &'a QueueId,
    version_id: VersionId,
    number: u64,
}

impl<D: Send> Drop for OpenPoll<'_, D> {
    fn drop(&mut self) {
        let mut state = self.matching.state.lock();
        state.polls_open -= 1;
        if let Some(queue) = state.queues.get_mut(self.queue) {
            queue.remove_poller(self.version_id, self.number);
        }
    }
}
