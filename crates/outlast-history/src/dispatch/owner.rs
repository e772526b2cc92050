//! The entities that have tasks for workers, and the steps that the dispatcher runs on them.

use std::sync::Arc;

use async_trait::async_trait;
use outlast_core::deployment::VersionId;
use outlast_core::{
    Context, Error, EventId, NamespaceKey, Result, Role, Selector, Shard, Task, TaskRef, WorkflowId,
};
use outlast_matching::Poller;
use outlast_proto::api::TaskQueueType;
use outlast_proto::token::{TaskKind, TaskToken};

use super::fence::Fence;
use crate::host::{Service, Transaction};
use crate::node::{Dispatch, QueueEvent};
use crate::schema::FencingToken;

/// The kind of entity that a task belongs to. Runs and standalone activities share the task queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OwnerKind {
    /// It has the workflow, query and Nexus tasks too.
    Run,
    Standalone,
}

impl OwnerKind {
    pub fn of_task(task: &Task) -> Self {
        if task.queue.kind == TaskQueueType::Activity {
            Self::of_activity(task.scheduled_event_id())
        } else {
            Self::Run
        }
    }

    pub fn of_token(token: &TaskToken) -> Self {
        if token.kind() == TaskKind::Activity {
            Self::of_activity(EventId(token.scheduled_event_id))
        } else {
            Self::Run
        }
    }

    /// For an activity that a caller names by its ids, and not by a token.
    pub fn of_workflow_id(workflow_id: WorkflowId) -> Self {
        if workflow_id.0.is_empty() { Self::Standalone } else { Self::Run }
    }

    /// No event schedules a standalone activity.
    fn of_activity(scheduled_event_id: EventId) -> Self {
        if scheduled_event_id == EventId::NONE { Self::Standalone } else { Self::Run }
    }
}

/// The shard whose node takes the answer to a task.
pub fn shard_of_token(token: &TaskToken) -> Shard {
    // A Nexus task waits on the node of its queue, and its token has the queue in place of a workflow id.
    match token.kind() {
        TaskKind::Nexus => NamespaceKey(token.namespace).queue_shard(&token.workflow_id),
        _ => Role::History.shard_of(&token.workflow_id),
    }
}

/// A service whose entities have tasks for workers.
pub trait TaskOwner: Service {
    /// Starts a task of the found entity, for a worker of the version `version_id`. Gives nothing if the task
    /// is no longer there.
    fn start_queued(
        &self,
        tx: &mut Transaction<Self>,
        task: &Task,
        identity: &str,
        version_id: VersionId,
    ) -> Result<Option<Dispatch>>;

    /// Undoes the start of a task that reached no worker.
    fn requeue(self: &Arc<Self>, token: &TaskToken) -> impl Future<Output = Result<()>> + Send;

    /// Moves a queued task to the version queue that it should be in by now.
    fn reroute(entity: &mut Self::Entity, cx: &Context, task: &Task);

    /// Moves a queued task to its normal queue, if it waits on a sticky one.
    fn skip_sticky_queue(_: &mut Self::Entity, _: &Context, _: &Task) {}
}

/// The two versions differ while a queue and a task's owner have yet to hear of the same routing.
pub fn require_version_id(task: &Task, wanted: VersionId, offered: VersionId) -> Result<()> {
    if wanted == offered { Ok(()) } else { Err(Error::NotOwner(task.queue.shard())) }
}

/// A poller that waits on another node.
pub(super) struct RemotePoller<'a> {
    pub identity: &'a str,
    pub version_id: VersionId,
    pub fencing_token: FencingToken,
}

/// A [`TaskOwner`] of either kind. Each method is one step, and returns when that is durable.
#[async_trait]
pub(super) trait AnyOwner: Send + Sync {
    /// The poller gets the task, or goes back to its queue if the task is gone.
    async fn start_for_poller(self: Arc<Self>, task_ref: &TaskRef, poller: Poller<Dispatch>) -> Result<()>;

    /// Gives nothing if the task is gone.
    async fn start_for_remote_poller(
        self: Arc<Self>,
        task_ref: &TaskRef,
        poller: &RemotePoller<'_>,
        fence: &Fence,
    ) -> Result<Option<Dispatch>>;

    async fn requeue_task(self: Arc<Self>, token: &TaskToken) -> Result<()>;

    async fn reroute_task(self: Arc<Self>, task_ref: &TaskRef) -> Result<()>;

    async fn skip_sticky_queue_of(self: Arc<Self>, task_ref: &TaskRef) -> Result<()>;
}

#[async_trait]
impl<S: TaskOwner> AnyOwner for S {
    async fn start_for_poller(self: Arc<Self>, task_ref: &TaskRef, poller: Poller<Dispatch>) -> Result<()> {
        let step = step_on_owner(&self, task_ref, |tx| {
            match self.start_queued(tx, &task_ref.task, &poller.poll.identity, poller.version_id)? {
                Some(dispatch) => tx.after_commit(|| poller.deliver(dispatch)),
                None => {
                    let (node, gone) = (self.node().clone(), QueueEvent::Dequeued(task_ref.clone()));
                    tx.after_commit(move || {
                        node.notifier.notify(gone);
                        node.matching.put_back_poller(poller);
                    });
                }
            }
            Ok(())
        });
        step.await
    }

    async fn start_for_remote_poller(
        self: Arc<Self>,
        task_ref: &TaskRef,
        poller: &RemotePoller<'_>,
        fence: &Fence,
    ) -> Result<Option<Dispatch>> {
        let task = &task_ref.task;
        let step = step_on_owner(&self, task_ref, |tx| {
            if task.takes_permit {
                let permit = fence.admit_start(poller.fencing_token, &task.queue)?;
                tx.after_commit(|| drop(permit));
            }
            let dispatch = self.start_queued(tx, task, poller.identity, poller.version_id)?;
            if dispatch.is_none() {
                let (notifier, gone) = (self.node().notifier.clone(), QueueEvent::Dequeued(task_ref.clone()));
                tx.after_commit(move || notifier.notify(gone));
            }
            Ok(dispatch)
        });
        step.await
    }

    async fn requeue_task(self: Arc<Self>, token: &TaskToken) -> Result<()> {
        self.requeue(token).await
    }

    async fn reroute_task(self: Arc<Self>, task_ref: &TaskRef) -> Result<()> {
        let step = step_on_owner(&self, task_ref, |tx| {
            if let Some(entity) = tx.execution.found() {
                S::reroute(entity, &tx.cx, &task_ref.task);
            }
            Ok(())
        });
        step.await
    }

    async fn skip_sticky_queue_of(self: Arc<Self>, task_ref: &TaskRef) -> Result<()> {
        let step = step_on_owner(&self, task_ref, |tx| {
            if let Some(entity) = tx.execution.found() {
                S::skip_sticky_queue(entity, &tx.cx, &task_ref.task);
            }
            Ok(())
        });
        step.await
    }
}

/// Unlike [`Service::step`] it does not box `input`, since its callers' futures are boxed already.
async fn step_on_owner<S: Service, T: Send>(
    service: &Arc<S>,
    task_ref: &TaskRef,
    input: impl FnOnce(&mut Transaction<S>) -> Result<T> + Send,
) -> Result<T> {
    let lock = service.lock(task_ref.task.queue.namespace, &task_ref.owner_name).await;
    lock.last_step(Selector::RowId(task_ref.owner), input).await
}
