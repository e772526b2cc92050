//! Task queues: brings waiting pollers and waiting tasks together.
//!
//! Knows nothing of what a task means, and stores nothing. It may offer a task that is no longer
//! there: the task's [`Owner`] decides. `D` is whatever the owner hands to a poller.

mod queue;
mod window;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use outlast_core::{Error, QueueId, Result, Ticket, Time};
use outlast_proto::api::ResourceExhaustedCause;
use outlast_store::Store;
use parking_lot::Mutex;
use queue::Queue;
use tokio::sync::oneshot;
use tokio::time::Instant;

/// How long a queue remembers its pollers.
const MEMORY: Duration = Duration::from_secs(300);
/// A poll that a worker sent before it shut down may arrive after.
const FAREWELL: Duration = Duration::from_secs(10);
const RELOAD_RETRY: Duration = Duration::from_secs(1);

pub trait Owner<D>: Send + Sync {
    /// Starts the task for the poller. The ticket stays out until it is retired or put back.
    fn start(self: Arc<Self>, ticket: Ticket, poller: Poller<D>);
}

pub struct Poll {
    pub queue: QueueId,
    pub identity: String,
    /// Names one run of one worker, or is empty.
    pub worker_key: String,
    pub now: Time,
    pub until: Instant,
}

/// A poll that waits. Dropping it ends the poll with no task.
pub struct Poller<D> {
    pub poll: Poll,
    number: u64,
    reply: oneshot::Sender<D>,
}

impl<D> Poller<D> {
    /// If the poll has gone meanwhile, `delivery` is dropped.
    pub fn deliver(self, delivery: D) {
        _ = self.reply.send(delivery);
    }
}

pub struct Matching<D> {
    store: Arc<dyn Store>,
    owner: OnceLock<Weak<dyn Owner<D>>>,
    polls_max: usize,
    state: Mutex<State<D>>,
}

struct State<D> {
    queues: BTreeMap<QueueId, Queue<D>>,
    departed_workers: BTreeMap<String, Instant>,
    polls_open: usize,
    polls_ever: u64,
    swept_at: Instant,
    is_closed: bool,
}

impl<D: Send + 'static> Matching<D> {
    pub fn new(store: Arc<dyn Store>, polls_max: usize) -> Arc<Self> {
        let state = State {
            queues: BTreeMap::new(),
            departed_workers: BTreeMap::new(),
            polls_open: 0,
            polls_ever: 0,
            swept_at: Instant::now(),
            is_closed: false,
        };
        Arc::new(Self { store, owner: OnceLock::new(), polls_max, state: Mutex::new(state) })
    }

    pub fn set_owner(&self, owner: Weak<dyn Owner<D>>) {
        assert!(self.owner.set(owner).is_ok(), "tasks have one owner");
    }

    /// Waits for a task. Dropping the future cancels the poll.
    pub async fn poll(self: &Arc<Self>, poll: Poll) -> Result<Option<D>> {
        let (reply, mut delivery) = oneshot::channel();
        let (id, until) = (poll.queue.clone(), poll.until);
        let Some(number) = self.state.lock().open_poll(&poll, self.polls_max)? else { return Ok(None) };
        let open = OpenPoll { matching: self, queue: id, number };
        self.put_back_poller(Poller { poll, number, reply });
        if let Ok(delivery) = tokio::time::timeout_at(until, &mut delivery).await {
            return Ok(delivery.ok());
        }
        // A task may be starting for it this moment, and is worth waiting for.
        drop(open);
        Ok(delivery.await.ok())
    }

    /// A poller for a task that is not in the backlog, if one waits and no task is ahead.
    pub fn claim(&self, queue: &QueueId) -> Option<Poller<D>> {
        self.state.lock().queues.get_mut(queue)?.claim()
    }

    /// The next poller, ahead of the backlog.
    pub async fn next_poller(self: &Arc<Self>, queue: &QueueId) -> Option<Poller<D>> {
        let (sender, poller) = oneshot::channel();
        self.change(queue, true, |queue| queue.add_claimant(sender));
        poller.await.ok()
    }

    /// For a poller that got no task after all.
    pub fn put_back_poller(self: &Arc<Self>, poller: Poller<D>) {
        let is_wanted = |state: &State<D>| {
            !state.is_closed && !state.departed_workers.contains_key(&poller.poll.worker_key)
        };
        if poller.poll.until > Instant::now() && is_wanted(&self.state.lock()) {
            self.change(&poller.poll.queue.clone(), true, |queue| queue.add_poller(poller));
        }
    }

    /// The ticket's row has been committed, or its start has failed.
    pub fn offer(self: &Arc<Self>, ticket: Ticket) {
        self.change(&ticket.task.queue.clone(), false, |queue| queue.window.offer(ticket));
    }

    /// The ticket's row is gone.
    pub fn retire(self: &Arc<Self>, ticket: &Ticket) {
        self.change(&ticket.task.queue, false, |queue| queue.window.retire(ticket));
    }

    /// A commit with an unknown outcome may have added rows that were never offered.
    pub fn distrust_windows(self: &Arc<Self>) {
        let ids: Vec<_> = self.state.lock().queues.keys().cloned().collect();
        ids.iter().for_each(|id| self.change(id, false, |queue| queue.window.distrust()));
    }

    pub fn was_polled_within(&self, queue: &QueueId, period: Duration) -> bool {
        self.state.lock().queues.get(queue).is_some_and(|queue| queue.was_polled_within(period))
    }

    /// Each recent poller's identity, and when it last polled.
    pub fn pollers(&self, queue: &QueueId, now: Time) -> Vec<(String, Time)> {
        self.state.lock().queues.get(queue).map_or_else(Vec::new, |queue| queue.recent_pollers(now))
    }

    /// Ends a worker's polls, and lets its sticky queue be skipped at once.
    pub fn release_worker(&self, worker_key: &str, sticky: &QueueId) {
        let mut state = self.state.lock();
        if !worker_key.is_empty() && state.departed_workers.len() < self.polls_max {
            state.departed_workers.insert(worker_key.to_owned(), Instant::now());
            let queues = state.queues.iter_mut().filter(|(id, _)| id.namespace == sticky.namespace);
            queues.for_each(|(_, queue)| queue.end_polls(|poll| poll.worker_key == worker_key));
        }
        state.queues.get_mut(sticky).into_iter().for_each(Queue::abandon);
    }

    /// Ends all polls, and takes no more.
    pub fn close(&self) {
        let mut state = self.state.lock();
        state.is_closed = true;
        state.queues.values_mut().for_each(|queue| queue.end_polls(|_| true));
    }

    /// Changes a queue, then does whatever that has made possible. Only a poller brings a queue into memory.
    fn change(self: &Arc<Self>, id: &QueueId, creates: bool, change: impl FnOnce(&mut Queue<D>)) {
        let mut state = self.state.lock();
        let queue = match state.queues.get_mut(id) {
            Some(queue) => queue,
            None if creates => state.queues.entry(id.clone()).or_default(),
            None => return,
        };
        change(queue);
        let pairs: Vec<_> = std::iter::from_fn(|| queue.next_pair()).collect();
        let reload = queue.begin_reload();
        drop(state);
        if let Some(limit) = reload {
            tokio::spawn(self.clone().reload(id.clone(), limit));
        }
        for (ticket, poller) in pairs {
            let Some(owner) = self.owner.get().and_then(Weak::upgrade) else { return };
            owner.start(ticket, poller);
        }
    }

    async fn reload(self: Arc<Self>, id: QueueId, limit: usize) {
        let head = self.store.backlog(&id, limit).await;
        if let Err(error) = &head {
            tracing::error!(queue = ?id.name, %error, "cannot read a task queue's backlog");
            tokio::time::sleep(RELOAD_RETRY).await;
        }
        self.change(&id, false, |queue| queue.window.end_reload(head.ok(), limit));
    }
}

impl<D> State<D> {
    /// Gives no number to the poll of a worker that has shut down.
    fn open_poll(&mut self, poll: &Poll, polls_max: usize) -> Result<Option<u64>> {
        if self.swept_at.elapsed() > FAREWELL {
            self.swept_at = Instant::now();
            self.departed_workers.retain(|_, at| at.elapsed() < FAREWELL);
            self.queues.retain(|_, queue| queue.is_in_use());
        }
        if self.is_closed {
            return Err(Error::Unavailable("the server is shutting down".into()));
        } else if self.departed_workers.contains_key(&poll.worker_key) {
            return Ok(None);
        } else if self.polls_open >= polls_max {
            let message = format!("the server has reached its limit of {polls_max} open polls");
            return Err(Error::Exhausted(ResourceExhaustedCause::ConcurrentLimit, message));
        }
        self.polls_open += 1;
        self.polls_ever += 1;
        Ok(Some(self.polls_ever))
    }
}

/// Takes a poller out of its queue, however its poll ends.
struct OpenPoll<'a, D> {
    matching: &'a Matching<D>,
    queue: QueueId,
    number: u64,
}

impl<D> Drop for OpenPoll<'_, D> {
    fn drop(&mut self) {
        let mut state = self.matching.state.lock();
        state.polls_open -= 1;
        state.queues.get_mut(&self.queue).into_iter().for_each(|queue| queue.remove_poller(self.number));
    }
}
