//! How a long poll joins its queue, and the ways in which it ends.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use outlast_core::deployment::{Version, VersionId};
use outlast_core::{Error, NamespaceKey, QueueId, Result, Time};
use outlast_proto::api::ResourceExhaustedCause;
use outlast_store::NodeId;
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::queue::Queue;
use crate::{Matching, StartPermit, UNLIMITED_RATE, Until};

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

impl Poll {
    pub(crate) fn limits_rate(&self) -> bool {
        self.rate.is_some_and(|rate| rate < UNLIMITED_RATE)
    }
}

/// How a poller leaves the place where it has waited.
pub enum Outcome<D> {
    Task(D),
    /// It is to wait on that node.
    LendTo(NodeId),
    /// It is to wait on the queue's owner.
    ToRoot,
    /// Its time there is up.
    Unused,
    /// The poll is to end, with no task.
    Ended,
}

/// Why a poller comes to wait on this node.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Arrival {
    New,
    Lent,
    Again,
}

/// A poll that waits. Dropping it ends the poll with no task.
pub struct Poller<D: Send + 'static> {
    pub poll: Arc<Poll>,
    pub version_id: VersionId,
    /// Rises with each poll, so the lowest has waited longest.
    pub(crate) number: u64,
    reply: oneshot::Sender<Outcome<D>>,
    /// For the task that the poller has been paired with.
    pub(crate) permit: Option<StartPermit<D>>,
}

impl<D: Send> Poller<D> {
    /// If the poll has ended meanwhile, `dispatch` is dropped.
    pub fn deliver(self, dispatch: D) {
        self.send_away(Outcome::Task(dispatch));
    }

    pub(crate) fn send_away(self, outcome: Outcome<D>) {
        _ = self.reply.send(outcome);
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.reply.is_closed()
    }
}

impl<D: Send + 'static> Matching<D> {
    /// Waits for a task, on this node or on those that the poller is lent to. Fails with
    /// [`NotOwner`](Error::NotOwner) if it is to wait on the queue's owner. Dropping the future cancels the poll.
    pub async fn poll(self: &Arc<Self>, poll: Poll) -> Result<Option<D>> {
        let open_poll = self.open_poll(poll)?;
        let Poll { queue, until, .. } = &*open_poll.poll;
        let mut outcome = open_poll.wait(Arrival::New).await;
        loop {
            outcome = match outcome {
                Outcome::Task(dispatch) => return Ok(Some(dispatch)),
                Outcome::Ended => return Ok(None),
                _ if until.has_passed() => return Ok(None),
                Outcome::ToRoot if !self.owns(queue) => return Err(Error::NotOwner(queue.shard())),
                Outcome::ToRoot | Outcome::Unused => open_poll.wait(Arrival::Again).await,
                Outcome::LendTo(borrower) => match self.peers() {
                    Some(peers) if peers.own_id() != borrower => peers.lend(borrower, &open_poll.poll).await,
                    _ => open_poll.wait(Arrival::Lent).await,
                },
            };
        }
    }

    pub(crate) fn open_poll(self: &Arc<Self>, poll: Poll) -> Result<OpenPoll<'_, D>> {
        let polls_max = self.polls_max;
        let one_more = |open: usize| (open < polls_max).then_some(open + 1);
        if self.polls_open.fetch_update(Relaxed, Relaxed, one_more).is_err() {
            let message = format!("the server has reached its limit of {polls_max} open polls");
            return Err(Error::Exhausted(ResourceExhaustedCause::ConcurrentLimit, message));
        }
        Ok(OpenPoll {
            matching: self,
            version_id: VersionId::of(poll.version.as_ref()),
            number: self.next_poll_number.fetch_add(1, Relaxed),
            poll: Arc::new(poll),
        })
    }

    /// Waits for the queue's next poller, ahead of the backlog. Gives nothing if the queue is another node's.
    pub async fn next_poller(self: &Arc<Self>, queue: &QueueId) -> Option<Poller<D>> {
        let (sender, poller) = oneshot::channel();
        self.change_or_create(queue, |whole| whole.add_claimant(queue.version_queue, sender));
        poller.await.ok()
    }

    /// A poller that idles in this node's partition of the queue, for a task that the backlog never has.
    pub fn idle_poller(&self, queue: &QueueId) -> Option<Poller<D>> {
        let take = |whole: &mut Queue<D>| {
            whole.partition_to_take_from(queue.version_queue)?.take_poller(Instant::now())
        };
        self.inspect(queue, take)?
    }

    /// Returns a poller that got no task after all to its place in the queue.
    pub fn put_back_poller(self: &Arc<Self>, mut poller: Poller<D>) {
        // Dropping a permit takes the queue's lock, so it must not wait until the poller is in the queue.
        poller.permit = None;
        self.admit(poller, Arrival::Again);
    }

    fn admit(self: &Arc<Self>, poller: Poller<D>, arrival: Arrival) {
        let poll = poller.poll.clone();
        if poll.until.has_passed() {
            return;
        }
        let state = self.state_with(&poll.queue);
        if !state.departed_workers.contains_key(&poll.worker_key) {
            let rate_min = state.lending_rate_min();
            self.change_in(state, &poll.queue, |queue| queue.admit(poller, arrival, rate_min));
        }
    }

    /// Ends the polls of a worker that is shutting down, and lets its sticky queue be skipped at once.
    pub fn release_worker(self: &Arc<Self>, worker_key: &str, sticky: &QueueId) {
        if !worker_key.is_empty() {
            let mut state = self.state.write();
            if state.departed_workers.len() < self.polls_max {
                state.departed_workers.insert(worker_key.to_owned(), Instant::now());
                for queue in state.queues_in(sticky.namespace) {
                    queue.end_polls(|poll| poll.worker_key == worker_key);
                }
            }
        }
        self.change(sticky, Queue::abandon);
    }

    /// Ends all of a namespace's polls, with no task.
    pub fn end_polls(&self, namespace: NamespaceKey) {
        for queue in self.state.write().queues_in(namespace) {
            queue.end_polls(|_| true);
        }
    }
}

/// Counts against the node's limit on open polls.
pub(crate) struct OpenPoll<'a, D: Send + 'static> {
    matching: &'a Arc<Matching<D>>,
    poll: Arc<Poll>,
    version_id: VersionId,
    number: u64,
}

impl<D: Send> OpenPoll<'_, D> {
    /// Waits on this node.
    pub async fn wait(&self, arrival: Arrival) -> Outcome<D> {
        let &Self { matching, ref poll, version_id, number } = self;
        let (reply, mut outcome) = oneshot::channel();
        let place = PlaceInQueue(self);
        matching.admit(Poller { poll: poll.clone(), version_id, number, reply, permit: None }, arrival);
        let answer = match poll.until.run(&mut outcome).await {
            Some(answer) => answer,
            None => {
                // A poller that is still in the queue is dropped here, which ends the wait at once. Otherwise
                // a task is being started for it, and is worth waiting for.
                drop(place);
                outcome.await
            }
        };
        answer.unwrap_or_else(|_| if poll.until.has_passed() { Outcome::Unused } else { Outcome::Ended })
    }
}

impl<D: Send> Drop for OpenPoll<'_, D> {
    fn drop(&mut self) {
        self.matching.polls_open.fetch_sub(1, Relaxed);
    }
}

/// Takes a poller out of its queue, however its wait ends.
struct PlaceInQueue<'a, D: Send + 'static>(&'a OpenPoll<'a, D>);

impl<D: Send> Drop for PlaceInQueue<'_, D> {
    fn drop(&mut self) {
        let &OpenPoll { matching, ref poll, version_id, number } = self.0;
        matching.inspect(&poll.queue, |queue| queue.remove_poller(version_id, number));
    }
}
