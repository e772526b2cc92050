//! Task queues: brings waiting pollers and waiting tasks together.
//!
//! Knows nothing of what a task means, and stores nothing. It may offer a task that is no longer
//! there: the task's [`Owner`] decides. `D` is whatever the owner hands to a poller.

mod backlog;
mod limiter;
mod poller_group;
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
use outlast_core::{ConcurrencyPermit, Error, NamespaceKey, QueueId, Result, Shards, Task, TaskRef, Time};
use outlast_proto::api::ResourceExhaustedCause;
use outlast_store::Store;
use parking_lot::Mutex;
pub use queue::Status;
use queue::{Queue, Read};
pub use rate::{PERIOD as RATE_PERIOD, UNLIMITED_RATE};
use tokio::sync::oneshot;
use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, DropGuard};
pub use until::Until;
pub use workers::{WORKER_ATTRIBUTE_SCHEMA, Worker, Workers};

/// How long a queue remembers its pollers.
const MEMORY: Duration = Duration::from_secs(300);
/// With this many queues in memory, those with no open poll are forgotten early.
const QUEUES_MAX: usize = 20_000;
/// A poll that a worker sent before it shut down may arrive after.
const FAREWELL: Duration = Duration::from_secs(10);
const RELOAD_RETRY: Duration = Duration::from_secs(1);

#[async_trait]
pub trait Owner<D: Send>: Send + Sync {
    /// Starts the task for the poller, which it must keep until that start is committed or has failed.
    /// The task ref stays out until it is retired or put back.
    fn start(self: Arc<Self>, task_ref: TaskRef, poller: Poller<D>);

    /// Nobody polls the queue that the task ref was offered to.
    fn on_sticky_worker_unavailable(self: Arc<Self>, _: TaskRef) {}

    /// Some of the queue's tasks may wait for another version than the one that is to have them.
    fn reroute(self: Arc<Self>, _: QueueId) {}

    /// Comes before each count of permits. Returns when no start can land but those that hold a permit here.
    async fn fence_starts(&self) {}

    /// Runs a queue's reads and alarms.
    fn spawn(&self, work: Pin<Box<dyn Future<Output = ()> + Send>>) {
        tokio::spawn(work);
    }
}

pub struct Poll {
    pub queue: QueueId,
    pub identity: String,
    /// Names one run of one worker, or is empty.
    pub worker_key: String,
    /// Of its worker, unless the queue is that worker's own.
    pub version: Option<Version>,
    /// The tasks a second that its worker allows the whole queue.
    pub rate: Option<f64>,
    /// The queue is its worker's own.
    pub is_sticky: bool,
    pub now: Time,
    pub until: Until,
}

/// A poll that waits. Dropping it ends the poll with no task.
pub struct Poller<D: Send + 'static> {
    pub poll: Poll,
    pub version_id: VersionId,
    number: u64,
    reply: oneshot::Sender<D>,
    /// For the task that it has been paired with.
    permit: Option<StartPermit<D>>,
}

impl<D: Send> Poller<D> {
    /// If the poll has gone meanwhile, `dispatch` is dropped.
    pub fn deliver(self, dispatch: D) {
        _ = self.reply.send(dispatch);
    }
}

/// Leave to start one task. It counts against the queue's caps until it is dropped, by when the store
/// must know how the start went.
pub struct StartPermit<D: Send + 'static> {
    permit: Option<(Arc<Matching<D>>, ConcurrencyPermit)>,
    _round: Option<Arc<Round>>,
}

/// The permits that were given out between two calls of [`Matching::settle`].
struct Round {
    end: DropGuard,
    /// It cannot end before this one.
    next: OnceLock<Arc<Round>>,
}

impl Round {
    fn new() -> Arc<Self> {
        Arc::new(Self { end: CancellationToken::new().drop_guard(), next: OnceLock::new() })
    }
}

impl<D: Send> Drop for StartPermit<D> {
    fn drop(&mut self) {
        if let Some((matching, permit)) = self.permit.take() {
            matching.change(&permit.queue, false, |queue| queue.end_start(&permit.key));
        }
    }
}

pub struct Matching<D: Send + 'static> {
    store: Arc<dyn Store>,
    owner: OnceLock<Weak<dyn Owner<D>>>,
    polls_max: usize,
    sizes: Mutex<sizes::Sizes>,
    state: Mutex<State<D>>,
}

struct State<D: Send + 'static> {
    queues: BTreeMap<QueueId, Queue<D>>,
    policies: BTreeMap<NamespaceKey, BTreeMap<QueueId, Arc<Policy>>>,
    /// Only of the namespaces that have had a deployment.
    routing: BTreeMap<NamespaceKey, BTreeMap<QueueId, Routing>>,
    departed_workers: BTreeMap<String, Instant>,
    polls_open: usize,
    polls_ever: u64,
    swept_at: Instant,
    queues_max: usize,
    owned: Shards,
    round: Arc<Round>,
}

impl<D: Send + 'static> Matching<D> {
    pub fn new(store: Arc<dyn Store>, polls_max: usize) -> Arc<Self> {
        let state = State {
            queues: BTreeMap::new(),
            policies: BTreeMap::new(),
            routing: BTreeMap::new(),
            departed_workers: BTreeMap::new(),
            polls_open: 0,
            polls_ever: 0,
            swept_at: Instant::now(),
            queues_max: QUEUES_MAX,
            owned: Shards::all(),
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

    /// Waits for a task. Dropping the future cancels the poll.
    pub async fn poll(self: &Arc<Self>, poll: Poll) -> Result<Option<D>> {
        let (reply, mut dispatch) = oneshot::channel();
        let (id, until) = (poll.queue.clone(), poll.until.clone());
        let Some(number) = self.state.lock().open_poll(&poll, self.polls_max)? else { return Ok(None) };
        let version_id = VersionId::of(poll.version.as_ref());
        let open = OpenPoll { matching: self, queue: &id, version_id, number };
        self.put_back_poller(Poller { poll, version_id, number, reply, permit: None });
        let dispatch = match until.run(&mut dispatch).await {
            Some(dispatch) => dispatch,
            None => {
                // A task may be starting for it this moment, and is worth waiting for.
                drop(open);
                dispatch.await
            }
        };
        match dispatch {
            Err(_) if !self.state.lock().owned.contains(id.shard()) => Err(Error::NotOwner(id.shard())),
            dispatch => Ok(dispatch.ok()),
        }
    }

    /// A poller for a task that is not in the backlog, if one waits and no task or limit is in the way.
    /// As for [`Owner::start`], it must be kept until the start is committed.
    pub fn claim(self: &Arc<Self>, task: &Task) -> Option<Poller<D>> {
        let mut state = self.state.lock();
        let poller = state.queues.get_mut(&*task.queue.whole())?.claim(task)?;
        Some(Poller { permit: Some(self.permit(&state, task)), ..poller })
    }

    /// Leave to start a task without a poll, if no limit applies to it and it would pass no other key's.
    pub fn permit_eager(self: &Arc<Self>, task: &Task) -> Option<StartPermit<D>> {
        let mut state = self.state.lock();
        state.queue(&task.queue.whole()).start_eagerly(task).then(|| self.permit(&state, task))
    }

    /// For a start that another node's queue has allowed.
    pub fn permit_for_another(&self) -> StartPermit<D> {
        StartPermit { permit: None, _round: Some(self.state.lock().round.clone()) }
    }

    fn permit(self: &Arc<Self>, state: &State<D>, task: &Task) -> StartPermit<D> {
        let permit = || ConcurrencyPermit {
            queue: task.queue.whole().into_owned(),
            key: task.priority.fairness_key.clone(),
        };
        let (permit, _round) =
            task.takes_permit.then(|| ((self.clone(), permit()), state.round.clone())).unzip();
        StartPermit { permit, _round }
    }

    /// Returns when the permits for permits that are out now have all been dropped.
    pub async fn settle(&self) {
        let next = Round::new();
        let round = std::mem::replace(&mut self.state.lock().round, next.clone());
        round.next.get_or_init(|| next);
        let end = round.end.token().clone();
        drop(round);
        end.cancelled().await;
    }

    /// The next poller, ahead of the backlog. Gives nothing if the queue is another node's.
    pub async fn next_poller(self: &Arc<Self>, queue: &QueueId) -> Option<Poller<D>> {
        let (sender, poller) = oneshot::channel();
        self.change(queue, true, |whole| whole.add_claimant(queue.version_queue(), sender));
        poller.await.ok()
    }

    /// For a poller that got no task after all.
    pub fn put_back_poller(self: &Arc<Self>, mut poller: Poller<D>) {
        poller.permit = None;
        let Poll { queue, until, worker_key, .. } = &poller.poll;
        if !until.has_passed() && !self.state.lock().departed_workers.contains_key(worker_key) {
            self.change(&queue.clone(), true, |queue| queue.add_poller(poller));
        }
    }

    /// See [`Owner::on_sticky_worker_unavailable`].
    pub fn on_sticky_worker_unavailable(&self, task_ref: TaskRef) {
        self.owner().into_iter().for_each(|owner| owner.on_sticky_worker_unavailable(task_ref.clone()));
    }

    fn owner(&self) -> Option<Arc<dyn Owner<D>>> {
        self.owner.get()?.upgrade()
    }

    /// The task ref's row has been committed, or its start has failed.
    pub fn offer(self: &Arc<Self>, task_ref: TaskRef) {
        self.change_backlog(&task_ref.task.queue.clone(), |backlog| backlog.offer(task_ref));
    }

    /// The task ref's row is gone.
    pub fn retire(self: &Arc<Self>, task_ref: &TaskRef) {
        self.change_backlog(&task_ref.task.queue, |backlog| backlog.retire(task_ref));
    }

    /// The permit's release has been committed.
    pub fn release_permit(self: &Arc<Self>, permit: &ConcurrencyPermit) {
        self.change(&permit.queue, false, |queue| queue.release_permit(&permit.key));
    }

    /// A commit with an unknown outcome may have added rows, or freed permits, that nobody was told of.
    pub fn invalidate(self: &Arc<Self>) {
        let ids: Vec<_> = self.state.lock().queues.keys().cloned().collect();
        ids.iter().for_each(|id| self.change(id, false, Queue::invalidate));
    }

    /// No task starts against the namespace's policies once this has returned.
    pub fn configure(self: &Arc<Self>, namespace: NamespaceKey, policies: &[Policy]) {
        let id = |policy: &Policy| QueueId { namespace, kind: policy.kind(), name: policy.name.clone() };
        let new: BTreeMap<_, _> = policies.iter().map(|it| (id(it), Arc::new(it.clone()))).collect();
        let old = match new.is_empty() {
            true => self.state.lock().policies.remove(&namespace),
            false => self.state.lock().policies.insert(namespace, new.clone()),
        };
        let old = old.unwrap_or_default();
        for id in old.keys().chain(new.keys()).filter(|id| old.get(id) != new.get(id)) {
            self.change(id, false, |queue| queue.set_policy(new.get(id).cloned().unwrap_or_default()));
        }
    }

    /// Says who serves the namespace's queues.
    pub fn route(self: &Arc<Self>, namespace: NamespaceKey, routing: Option<BTreeMap<QueueId, Routing>>) {
        let mut state = self.state.lock();
        let Some(routing) = routing else { return drop(state.routing.remove(&namespace)) };
        state.routing.insert(namespace, routing.clone());
        let ids: Vec<_> = state.queues.keys().filter(|id| id.namespace == namespace).cloned().collect();
        drop(state);
        for id in ids {
            self.change(&id, false, |queue| queue.set_routing(routing.get(&id).copied().unwrap_or_default()));
        }
    }

    /// Each queue in memory, whether it is sticky, and the time since its last poll, if that was lately.
    pub fn polled(&self, namespace: NamespaceKey) -> Vec<(QueueId, bool, Option<Duration>)> {
        let state = self.state.lock();
        let queues = state.queues.iter().filter(|(id, _)| id.namespace == namespace);
        queues
            .map(|(id, queue)| (id.clone(), queue.is_sticky, queue.idle().filter(|it| *it < MEMORY)))
            .collect()
    }

    /// The time since the last poll, for each version that has polled the queue lately.
    pub fn idle_by_version(&self, queue: &QueueId) -> Vec<(Option<Version>, Duration)> {
        self.state.lock().queues.get(queue).map(Queue::idle_by_version).unwrap_or_default()
    }

    /// By the version that serves this version queue.
    pub fn was_polled_within(&self, version_queue: &QueueId, period: Duration) -> bool {
        self.state
            .lock()
            .queues
            .get(&*version_queue.whole())
            .is_some_and(|it| it.was_polled_within(version_queue.version_queue(), period))
    }

    /// Of what one version serves, or else of all.
    pub fn status(&self, queue: &QueueId, only: Option<VersionId>, now: Time) -> Status {
        self.state.lock().queues.get(queue).map(|queue| queue.status(only, now)).unwrap_or_default()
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

    /// They end with no task.
    pub fn end_polls(&self, namespace: NamespaceKey) {
        let mut state = self.state.lock();
        let queues = state.queues.iter_mut().filter(|(id, _)| id.namespace == namespace);
        queues.for_each(|(_, queue)| queue.end_polls(|_| true));
    }

    /// Polls of the other queues fail with [`Error::NotOwner`].
    pub fn own(&self, shards: Shards) {
        let mut state = self.state.lock();
        let lost = state.queues.iter_mut().filter(|(id, _)| !shards.contains(id.shard()));
        lost.for_each(|(_, queue)| queue.disown());
        state.owned = shards;
    }

    fn change_backlog(self: &Arc<Self>, version_queue: &QueueId, change: impl FnOnce(&mut Backlog)) {
        self.change(version_queue, false, |queue| queue.with_backlog(version_queue.version_queue(), change));
    }

    /// Changes a queue, then does whatever that has made possible. Only a worker brings a queue into memory.
    fn change(self: &Arc<Self>, id: &QueueId, creates: bool, change: impl FnOnce(&mut Queue<D>)) {
        let (id, mut state) = (&*id.whole(), self.state.lock());
        if creates && !state.owned.contains(id.shard()) {
            return;
        }
        let queue = match state.queues.get_mut(id) {
            Some(queue) => queue,
            None if creates => state.queue(id),
            None => return,
        };
        change(queue);
        let mut progress = queue.advance();
        for (task_ref, poller) in &mut progress.pairs {
            poller.permit = Some(self.permit(&state, &task_ref.task));
        }
        drop(state);
        let Some(owner) = self.owner() else { return };
        if let Some(read) = progress.read {
            owner.spawn(Box::pin(self.clone().read(id.clone(), read)));
        }
        if progress.needs_rerouting {
            owner.clone().reroute(id.clone());
        }
        if let Some(at) = progress.alarm {
            owner.spawn(Box::pin(Self::ring(Arc::downgrade(self), id.clone(), at)));
        }
        for (task_ref, poller) in progress.pairs {
            owner.clone().start(task_ref, poller);
        }
    }

    async fn ring(matching: Weak<Self>, id: QueueId, at: Instant) {
        tokio::time::sleep_until(at).await;
        matching.upgrade().inspect(|matching| matching.change(&id, false, |_| {}));
    }

    async fn read(self: Arc<Self>, id: QueueId, read: Read) {
        match read {
            Read::Heads(version_queue, heads) => {
                let id = id.in_version_queue(version_queue);
                let rows = patiently(&id, self.store.backlog(&id, heads.clone()).await).await;
                self.change_backlog(&id, |backlog| backlog.end_read(&heads, rows));
            }
            Read::Permits(scopes) => {
                if let Some(owner) = self.owner() {
                    owner.fence_starts().await;
                }
                let taken = patiently(&id, self.store.permits(&id, scopes).await).await;
                self.change(&id, false, |queue| queue.limiter.end_count(taken));
            }
        }
    }
}

/// A read that fails is made again, but not at once.
async fn patiently<T>(queue: &QueueId, read: outlast_store::Result<T>) -> Option<T> {
    if let Err(error) = &read {
        tracing::error!(queue = ?queue.name, %error, "cannot read a task queue");
        tokio::time::sleep(RELOAD_RETRY).await;
    }
    read.ok()
}

impl<D: Send> State<D> {
    /// Brings the queue into memory, if need be.
    fn queue(&mut self, id: &QueueId) -> &mut Queue<D> {
        if !self.queues.contains_key(id) {
            self.sweep();
            if self.queues.len() >= self.queues_max {
                self.queues.retain(|_, queue| queue.is_in_use(Duration::ZERO));
                self.queues_max = QUEUES_MAX.max(2 * self.queues.len());
            }
            let policy = self.policies.get(&id.namespace).and_then(|policies| policies.get(id));
            let routing =
                self.routing.get(&id.namespace).map(|routing| routing.get(id).copied().unwrap_or_default());
            self.queues.insert(id.clone(), Queue::new(policy.cloned().unwrap_or_default(), routing));
        }
        self.queues.get_mut(id).expect("it is there now")
    }

    fn sweep(&mut self) {
        if self.swept_at.elapsed() > FAREWELL {
            self.swept_at = Instant::now();
            self.departed_workers.retain(|_, at| at.elapsed() < FAREWELL);
            self.queues.retain(|_, queue| queue.is_in_use(MEMORY));
        }
    }

    /// Gives no number to the poll of a worker that has shut down.
    fn open_poll(&mut self, poll: &Poll, polls_max: usize) -> Result<Option<u64>> {
        self.sweep();
        if !self.owned.contains(poll.queue.shard()) {
            return Err(Error::NotOwner(poll.queue.shard()));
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
        state
            .queues
            .get_mut(self.queue)
            .into_iter()
            .for_each(|queue| queue.remove_poller(self.version_id, self.number));
    }
}
