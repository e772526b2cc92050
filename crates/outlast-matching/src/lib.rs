//! Task queues: brings waiting pollers and waiting tasks together.
//!
//! Knows nothing of what a task means, and stores nothing. It may offer a task that is no longer
//! there: the task's [`Owner`] decides. `D` is whatever the owner hands to a poller.
//!
//! Every event changes one queue under one mutex. The queue then says what has become possible, such as
//! starting a task or reading the store, and that is done after the mutex is released.
//!
//! A task queue (`queue.rs`) has a backlog for each version queue (`backlog.rs`). A backlog has five priority
//! levels (`priority_level.rs`), a level has a fairness queue for each key, and the head of a fairness queue
//! is kept in memory (`window.rs`).

mod backlog;
mod limiter;
mod permits;
mod poller_group;
mod polls;
mod priority_level;
mod queue;
mod rate;
mod sizes;
mod until;
mod window;
mod workers;

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use async_trait::async_trait;
use backlog::Backlog;
use outlast_core::deployment::{Routing, Version, VersionId};
use outlast_core::queue::Policy;
use outlast_core::{NamespaceKey, QueueId, Shards, TaskRef, Time};
use outlast_store::Store;
use parking_lot::{Mutex, MutexGuard};
use permits::Round;
pub use permits::StartPermit;
pub use polls::{Poll, Poller};
pub use queue::Status;
use queue::{Effects, Queue, Read};
pub use rate::{PERIOD as RATE_PERIOD, UNLIMITED_RATE};
use tokio::time::Instant;
pub use until::Until;
pub use workers::{WORKER_ATTRIBUTE_SCHEMA, Worker, Workers};

/// How long a queue remembers a poller after its last poll.
const POLLER_MEMORY: Duration = Duration::from_secs(300);
/// How long a worker that has shut down is remembered. A poll that it sent earlier may still arrive.
const DEPARTED_WORKER_MEMORY: Duration = Duration::from_secs(10);
const SWEEP_EVERY: Duration = Duration::from_secs(10);
/// With this many queues in memory, those with no open poll are forgotten early.
const QUEUES_MAX: usize = 20_000;
const READ_RETRY: Duration = Duration::from_secs(1);

/// Hosts the entities that tasks belong to.
#[async_trait]
pub trait Owner<D: Send>: Send + Sync {
    /// Starts the task for the poller. The owner must keep the poller until the start is committed or has
    /// failed. No other poller gets the task meanwhile: the owner ends that with [`Matching::retire`], or
    /// puts the task back with [`Matching::offer`].
    fn start(self: Arc<Self>, task_ref: TaskRef, poller: Poller<D>);

    /// Nobody polls the sticky queue that the task was offered to.
    fn on_sticky_worker_unavailable(self: Arc<Self>, _: TaskRef) {}

    /// Some of the queue's tasks may be in the wrong version queue.
    fn reroute(self: Arc<Self>, _: QueueId) {}

    /// Comes before each count of concurrency permits. Returns when the only starts that can still land are
    /// those that hold a [`StartPermit`] on this node.
    async fn fence_starts(&self) {}

    /// Runs a queue's reads and timers.
    fn spawn(&self, work: Pin<Box<dyn Future<Output = ()> + Send>>) {
        tokio::spawn(work);
    }
}

/// The task queues of one node.
pub struct Matching<D: Send + 'static> {
    store: Arc<Store>,
    owner: OnceLock<Weak<dyn Owner<D>>>,
    polls_max: usize,
    sizes: Mutex<sizes::Sizes>,
    state: Mutex<State<D>>,
}

struct State<D: Send + 'static> {
    queues: BTreeMap<QueueId, Queue<D>>,
    /// Rises above [`QUEUES_MAX`] if so many are in use, so that each new queue does not cost a search.
    queues_max: usize,
    policies: BTreeMap<NamespaceKey, BTreeMap<QueueId, Arc<Policy>>>,
    /// Only of the namespaces that have had a deployment.
    routing: BTreeMap<NamespaceKey, BTreeMap<QueueId, Routing>>,
    /// When each worker shut down, by its key.
    departed_workers: BTreeMap<String, Instant>,
    polls_open: usize,
    last_poll_number: u64,
    swept_at: Instant,
    owned_shards: Shards,
    /// The round that new start permits join.
    round: Arc<Round>,
}

impl<D: Send + 'static> Matching<D> {
    pub fn new(store: Arc<Store>, polls_max: usize) -> Arc<Self> {
        let state = State {
            queues: BTreeMap::new(),
            queues_max: QUEUES_MAX,
            policies: BTreeMap::new(),
            routing: BTreeMap::new(),
            departed_workers: BTreeMap::new(),
            polls_open: 0,
            last_poll_number: 0,
            swept_at: Instant::now(),
            owned_shards: Shards::all(),
            round: Round::new(),
        };
        Arc::new(Self {
            store,
            owner: OnceLock::new(),
            polls_max,
            sizes: Mutex::default(),
            state: Mutex::new(state),
        })
    }

    pub fn set_owner(&self, owner: Weak<dyn Owner<D>>) {
        assert!(self.owner.set(owner).is_ok(), "tasks have one owner");
    }

    fn owner(&self) -> Option<Arc<dyn Owner<D>>> {
        self.owner.get()?.upgrade()
    }

    /// The task's backlog row has been committed, or its start has failed.
    pub fn offer(self: &Arc<Self>, task_ref: TaskRef) {
        self.change_backlog(&task_ref.task.queue.clone(), |backlog| backlog.offer(task_ref));
    }

    /// The task's backlog row is gone.
    pub fn retire(self: &Arc<Self>, task_ref: &TaskRef) {
        self.change_backlog(&task_ref.task.queue, |backlog| backlog.retire(task_ref));
    }

    /// See [`Owner::on_sticky_worker_unavailable`].
    pub fn on_sticky_worker_unavailable(&self, task_ref: TaskRef) {
        if let Some(owner) = self.owner() {
            owner.on_sticky_worker_unavailable(task_ref);
        }
    }

    /// Has every queue read the store again. A commit with an unknown outcome, or one on another node, may
    /// have added tasks or freed permits that no queue was told of.
    pub fn invalidate(self: &Arc<Self>) {
        let ids: Vec<_> = self.state.lock().queues.keys().cloned().collect();
        for id in &ids {
            self.change(id, Queue::invalidate);
        }
    }

    /// Replaces the namespace's policies. No task starts against them once this has returned.
    pub fn configure(self: &Arc<Self>, namespace: NamespaceKey, policies: &[Policy]) {
        let id_of = |policy: &Policy| QueueId::new(namespace, policy.kind(), policy.name.clone());
        let new: BTreeMap<_, _> =
            policies.iter().map(|policy| (id_of(policy), Arc::new(policy.clone()))).collect();
        let old = if new.is_empty() {
            self.state.lock().policies.remove(&namespace)
        } else {
            self.state.lock().policies.insert(namespace, new.clone())
        };
        let old = old.unwrap_or_default();
        let changed = old.keys().chain(new.keys()).filter(|id| old.get(id) != new.get(id));
        for id in changed {
            self.change(id, |queue| queue.set_policy(new.get(id).cloned().unwrap_or_default()));
        }
    }

    /// Says which versions serve the namespace's queues.
    pub fn route(self: &Arc<Self>, namespace: NamespaceKey, routing: Option<BTreeMap<QueueId, Routing>>) {
        let mut state = self.state.lock();
        let Some(routing) = routing else {
            state.routing.remove(&namespace);
            return;
        };
        state.routing.insert(namespace, routing.clone());
        let ids: Vec<_> = state.queues.keys().filter(|id| id.namespace == namespace).cloned().collect();
        drop(state);
        for id in ids {
            self.change(&id, |queue| queue.set_routing(routing.get(&id).copied().unwrap_or_default()));
        }
    }

    /// Says which shards this node serves. Polls of any other queue fail with
    /// [`NotOwner`](outlast_core::Error::NotOwner), even those that are waiting.
    pub fn own(&self, shards: Shards) {
        let mut state = self.state.lock();
        for (id, queue) in &mut state.queues {
            if !shards.contains(id.shard()) {
                queue.disown();
            }
        }
        state.owned_shards = shards;
    }

    /// Each queue in memory, whether it is sticky, and the time since its last poll, if that was lately.
    pub fn polled(&self, namespace: NamespaceKey) -> Vec<(QueueId, bool, Option<Duration>)> {
        let state = self.state.lock();
        let queues = state.queues.iter().filter(|(id, _)| id.namespace == namespace);
        queues
            .map(|(id, queue)| {
                (id.clone(), queue.is_sticky, queue.idle().filter(|idle| *idle < POLLER_MEMORY))
            })
            .collect()
    }

    /// The time since the last poll, for each version that has polled the queue lately.
    pub fn idle_by_version(&self, queue: &QueueId) -> Vec<(Option<Version>, Duration)> {
        self.state.lock().queues.get(queue).map(Queue::idle_by_version).unwrap_or_default()
    }

    /// Whether the version that serves this version queue has polled it within `period`.
    pub fn was_polled_within(&self, id: &QueueId, period: Duration) -> bool {
        let state = self.state.lock();
        let queue = state.queues.get(&*id.whole());
        queue.is_some_and(|queue| queue.was_polled_within(id.version_queue, period))
    }

    /// The status of the part of a queue that the version `only` serves, or else of the whole queue.
    pub fn status(&self, queue: &QueueId, only: Option<VersionId>, now: Time) -> Status {
        self.state.lock().queues.get(queue).map(|queue| queue.status(only, now)).unwrap_or_default()
    }

    fn change_backlog(self: &Arc<Self>, id: &QueueId, change: impl FnOnce(&mut Backlog)) {
        self.change(id, |queue| queue.with_backlog(id.version_queue, change));
    }

    /// Changes a queue, then does whatever that has made possible. A queue that is not in memory needs no
    /// change: it will read the store when a worker comes.
    fn change(self: &Arc<Self>, id: &QueueId, change: impl FnOnce(&mut Queue<D>)) {
        let id = &*id.whole();
        let mut state = self.state.lock();
        let Some(queue) = state.queues.get_mut(id) else { return };
        change(queue);
        let effects = queue.advance();
        self.carry_out(state, id, effects);
    }

    /// As [`Self::change`], but first brings the queue into memory. Does nothing to another node's queue.
    fn change_or_create(self: &Arc<Self>, id: &QueueId, change: impl FnOnce(&mut Queue<D>)) {
        let id = &*id.whole();
        let mut state = self.state.lock();
        if !state.owned_shards.contains(id.shard()) {
            return;
        }
        let queue = match state.queues.get_mut(id) {
            Some(queue) => queue,
            None => state.queue_or_create(id),
        };
        change(queue);
        let effects = queue.advance();
        self.carry_out(state, id, effects);
    }

    fn carry_out(self: &Arc<Self>, state: MutexGuard<State<D>>, id: &QueueId, mut effects: Effects<D>) {
        // Under the same lock as the pairing, so that `settle` cannot miss a start.
        for (task_ref, poller) in &mut effects.starts {
            poller.permit = Some(self.start_permit(&state, &task_ref.task));
        }
        // The owner may call back, and dropping a permit takes the lock too.
        drop(state);
        let Some(owner) = self.owner() else { return };
        if let Some(read) = effects.read {
            owner.spawn(Box::pin(self.clone().read(id.clone(), read)));
        }
        if effects.needs_rerouting {
            owner.clone().reroute(id.clone());
        }
        if let Some(at) = effects.wake_at {
            owner.spawn(Box::pin(Self::wake_at(Arc::downgrade(self), id.clone(), at)));
        }
        for (task_ref, poller) in effects.starts {
            owner.clone().start(task_ref, poller);
        }
    }

    /// Lets a queue go on once a rate limit allows it.
    async fn wake_at(matching: Weak<Self>, id: QueueId, at: Instant) {
        tokio::time::sleep_until(at).await;
        if let Some(matching) = matching.upgrade() {
            matching.change(&id, |_| {});
        }
    }

    async fn read(self: Arc<Self>, id: QueueId, read: Read) {
        match read {
            Read::Heads(version_queue, heads) => {
                let id = id.in_version_queue(version_queue);
                let rows = pause_if_failed(&id, self.store.backlog(&id, heads.clone()).await).await;
                self.change_backlog(&id, |backlog| backlog.end_read(&heads, rows));
            }
            Read::Permits(scopes) => {
                if let Some(owner) = self.owner() {
                    owner.fence_starts().await;
                }
                let taken = pause_if_failed(&id, self.store.permits(&id, scopes).await).await;
                self.change(&id, |queue| queue.limiter.end_count(taken));
            }
        }
    }
}

/// A queue repeats a read as soon as it hears that it failed, so it hears that only after a pause.
async fn pause_if_failed<T>(queue: &QueueId, read: outlast_store::Result<T>) -> Option<T> {
    if let Err(error) = &read {
        tracing::error!(queue = ?queue.name, %error, "cannot read a task queue");
        tokio::time::sleep(READ_RETRY).await;
    }
    read.ok()
}

impl<D: Send> State<D> {
    fn queue_or_create(&mut self, id: &QueueId) -> &mut Queue<D> {
        if !self.queues.contains_key(id) {
            self.make_room_for_a_queue();
            let policy = self.policies.get(&id.namespace).and_then(|policies| policies.get(id));
            let routing =
                self.routing.get(&id.namespace).map(|routing| routing.get(id).copied().unwrap_or_default());
            self.queues.insert(id.clone(), Queue::new(policy.cloned().unwrap_or_default(), routing));
        }
        self.queues.get_mut(id).expect("the queue is in memory now")
    }

    fn make_room_for_a_queue(&mut self) {
        self.sweep();
        if self.queues.len() >= self.queues_max {
            self.queues.retain(|_, queue| queue.is_in_use(Duration::ZERO));
            self.queues_max = QUEUES_MAX.max(2 * self.queues.len());
        }
    }

    /// Forgets old workers and idle queues, if that is due.
    fn sweep(&mut self) {
        if self.swept_at.elapsed() > SWEEP_EVERY {
            self.swept_at = Instant::now();
            self.departed_workers.retain(|_, at| at.elapsed() < DEPARTED_WORKER_MEMORY);
            self.queues.retain(|_, queue| queue.is_in_use(POLLER_MEMORY));
        }
    }

    fn queues_in(&mut self, namespace: NamespaceKey) -> impl Iterator<Item = &mut Queue<D>> {
        self.queues.iter_mut().filter(move |(id, _)| id.namespace == namespace).map(|(_, queue)| queue)
    }
}
