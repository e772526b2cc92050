//! Gets tasks to pollers.
//!
//! A task starts in one of three ways:
//!
//! - **In the commit that makes it**, if a poller waits on this node or the worker has asked for it eagerly.
//!   The owner's service asks for leave with [`Dispatcher::claim_poller`] or [`Dispatcher::permit_eager`].
//! - **From the backlog, on this node.** Matching pairs a task ref with a poller, and the dispatcher has the
//!   task's owner start it in a step (`owner.rs`).
//! - **From the backlog, on another node** than its queue's (`remote.rs`). `fence.rs` keeps caps exact then.
//!
//! A poller that waits on this node may have been lent by another (`lending.rs`).
//!
//! A started task that reaches no worker is requeued. Knows nothing of what a task means to its owner.

mod fence;
mod lending;
mod owner;
mod remote;
mod reroute;

use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use fence::Fence;
use futures_util::future::BoxFuture;
use outlast_core::{Error, QueueId, Result, Role, Task, TaskRef};
use outlast_matching::{Owner, Poll, Poller, StartPermit};
use outlast_proto::token::TaskToken;
use owner::AnyOwner;
pub use owner::{OwnerKind, shard_of_token};
pub(crate) use owner::{TaskOwner, require_version_id};
use reroute::Rerouting;
use tokio::time::Instant;

use crate::backoff::pause_after;
use crate::node::{Dispatch, HasToken, Node, QueueEvent, Requeuer, STICKY_SILENCE, StartedTask};
use crate::schema::{EncodedTask, Requeue};

pub struct Dispatcher {
    node: Arc<Node>,
    fence: Arc<Fence>,
    rerouting: Rerouting,
    /// Set last, because the owners hold the dispatcher.
    owners: OnceLock<Owners>,
}

struct Owners {
    runs: Weak<dyn AnyOwner>,
    standalones: Weak<dyn AnyOwner>,
}

impl Dispatcher {
    pub(crate) fn new(node: &Arc<Node>, lending_rate_min: usize) -> Arc<Self> {
        let dispatcher = Arc::new(Self {
            node: node.clone(),
            fence: Fence::new(node),
            rerouting: Rerouting::default(),
            owners: OnceLock::new(),
        });
        lending::register_requests(&dispatcher);
        remote::register_requests(&dispatcher);
        reroute::register_requests(&dispatcher);
        node.matching.set_owner(Arc::<Self>::downgrade(&dispatcher));
        node.matching.set_peers(Arc::<Self>::downgrade(&dispatcher), lending_rate_min as f64);
        dispatcher
    }

    pub(crate) fn set_owners<R: TaskOwner, S: TaskOwner>(&self, runs: &Arc<R>, standalones: &Arc<S>) {
        let owners =
            Owners { runs: Arc::<R>::downgrade(runs), standalones: Arc::<S>::downgrade(standalones) };
        assert!(self.owners.set(owners).is_ok(), "the owners of tasks are set once");
    }

    fn owner(&self, kind: OwnerKind) -> Result<Arc<dyn AnyOwner>> {
        let owner = self.owners.get().and_then(|owners| match kind {
            OwnerKind::Run => owners.runs.upgrade(),
            OwnerKind::Standalone => owners.standalones.upgrade(),
        });
        owner.ok_or_else(|| Error::Unavailable("the server is shutting down".into()))
    }

    /// Gives the encoded response, which is empty if no task came. Fails with `NotOwner` if the poll is to wait
    /// on its queue's owner.
    pub async fn poll(&self, poll: Poll) -> Result<Bytes> {
        let Some(dispatch) = self.node.matching.poll(poll).await? else { return Ok(Bytes::new()) };
        // A worker that got an error would back off, and keep the queue's other tasks waiting.
        Ok(dispatch.into_response(&self.node.histories).await.unwrap_or_default())
    }

    /// The version queues that have a backlog, or concurrency permits taken.
    pub async fn queues_in_use(&self) -> Result<Vec<QueueId>> {
        Ok(self.node.store.queues().await?)
    }

    /// How many concurrency permits are taken in each of these [scopes](outlast_core::queue::scopes).
    pub async fn permits_taken(&self, queue: &QueueId, scopes: Vec<String>) -> Result<Vec<u64>> {
        Ok(self.node.store.permits(queue, scopes).await?)
    }

    /// A poller for a task that the step under way has made ready, if one waits and nothing is in the way.
    /// It must be kept until the step is committed.
    pub(crate) fn claim_poller(&self, task: &Task) -> Option<Poller<Dispatch>> {
        self.node.matching.claim(task)
    }

    /// Leave to start a task with no poll. It must be kept until the step is committed.
    pub(crate) fn permit_eager(&self, task: &Task) -> Option<StartPermit<Dispatch>> {
        self.node.matching.permit_eager(task)
    }

    /// The queue's next poller, for a task that has no backlog row. Gives nothing if the queue is another node's.
    pub(crate) async fn next_poller(&self, queue: &QueueId) -> Option<Poller<Dispatch>> {
        self.node.matching.next_poller(queue).await
    }

    /// For a poller that gets no task after all.
    pub(crate) fn put_back_poller(&self, poller: Poller<Dispatch>) {
        self.node.matching.put_back_poller(poller);
    }

    /// Knows only of this node's queues. A queue on another node says so when it hears of a task.
    pub(crate) fn is_sticky_worker_unavailable(&self, queue: &QueueId) -> bool {
        self.node.cluster.holds(queue.shard()) && !self.node.matching.was_polled_within(queue, STICKY_SILENCE)
    }

    /// From now on, the task is requeued if it is dropped before a worker has it.
    pub(crate) fn track<T: HasToken>(self: &Arc<Self>, task: T) -> StartedTask<T> {
        StartedTask::new(task, self.clone())
    }

    pub(crate) fn track_encoded(self: &Arc<Self>, task: EncodedTask) -> Dispatch {
        Dispatch::Encoded(Box::new(self.track(task)))
    }

    async fn start_from_backlog(
        self: &Arc<Self>,
        task_ref: &TaskRef,
        poller: Poller<Dispatch>,
    ) -> Result<()> {
        if self.node.cluster.owns(Role::History.shard_of(&task_ref.owner_name)) {
            self.owner(OwnerKind::of_task(&task_ref.task))?.start_for_poller(task_ref, poller).await
        } else {
            Box::pin(self.start_remotely(task_ref, poller)).await
        }
    }
}

/// What matching asks for.
#[async_trait]
impl Owner<Dispatch> for Dispatcher {
    fn start(self: Arc<Self>, task_ref: TaskRef, poller: Poller<Dispatch>) {
        self.node.supervisor.clone().spawn(async move {
            let age = self.node.world.now() - task_ref.task.ready_at;
            let began_at = Instant::now();
            let Err(error) = self.start_from_backlog(&task_ref, poller).await else {
                return self.node.lag.note_start(task_ref.task.queue.namespace, age, began_at);
            };
            if !matches!(error, Error::NotOwner(_) | Error::NamespaceNotActive(_)) {
                tracing::error!(id = ?task_ref.owner_name, %error, "cannot start a task");
            }
            tokio::time::sleep(pause_after(&error)).await;
            self.node.matching.let_go(&task_ref);
            self.node.notifier.notify_root(QueueEvent::Enqueued(task_ref));
        });
    }

    fn on_sticky_worker_unavailable(self: Arc<Self>, task_ref: TaskRef) {
        let Ok(owner) = self.owner(OwnerKind::of_task(&task_ref.task)) else { return };
        self.node.supervisor.spawn(async move {
            // If this fails, the task moves when its time on the sticky queue is up.
            _ = owner.skip_sticky_queue_of(&task_ref).await;
        });
    }

    fn reroute(self: Arc<Self>, queue: QueueId) {
        self.reroute_backlog(queue);
    }

    async fn fence_starts(&self) {
        self.fence.fence_starts().await;
    }

    fn spawn(&self, work: BoxFuture<'static, ()>) {
        self.node.supervisor.spawn(work);
    }
}

impl Requeuer for Dispatcher {
    fn requeue(self: Arc<Self>, token: TaskToken) {
        self.node.supervisor.clone().spawn(async move {
            // If this fails too, the task times out.
            _ = self.node.cluster.ask(&self, &Requeue { token }).await;
        });
    }

    fn requeue_after(self: Arc<Self>, pause: Duration, token: TaskToken) {
        self.node.supervisor.clone().spawn(async move {
            tokio::time::sleep(pause).await;
            self.requeue(token);
        });
    }
}
