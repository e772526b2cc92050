//! What passes between a task's owner and its queue, which may be on another node.

use std::sync::Arc;
use std::time::Duration;

use outlast_cluster::{LinkError, Request};
use outlast_core::deployment::VersionId;
use outlast_core::{Error, QueueId, Result, Role, TaskRef};
use outlast_matching::Poller;
use tokio::time::Instant;

use super::Dispatcher;
use super::owner::{OwnerKind, RemotePoller};
use crate::node::Dispatch;
use crate::schema::{EncodedTask, PassToPoller, Requeue, StartTask, StartTaskReply, WasPolled};

pub(super) fn register_requests(dispatcher: &Arc<Dispatcher>) {
    let cluster = &dispatcher.node.cluster;
    cluster.register::<StartTask>(dispatcher);
    cluster.register::<Requeue>(dispatcher);
    cluster.register::<PassToPoller>(dispatcher);
    cluster.register::<WasPolled>(dispatcher);
}

impl Dispatcher {
    /// Asks the node of the task's owner to start it. Only once, so that a node that is away holds up no poller.
    pub(super) async fn start_remotely(
        self: &Arc<Self>,
        task_ref: &TaskRef,
        poller: Poller<Dispatch>,
    ) -> Result<()> {
        let (cluster, shard) = (&self.node.cluster, Role::History.shard_of(&task_ref.owner_name));
        let request = StartTask {
            task_ref: task_ref.clone().into(),
            identity: poller.poll.identity.clone(),
            fencing_token: self.fence.token(),
            version_id: poller.version_id.0,
        };
        let reply = match cluster.owner(shard) {
            Some(node) => cluster.ask_node(node, &request).await,
            None => Err(LinkError::NotSent(String::new())),
        };
        let result = match reply {
            Ok(StartTaskReply { task: Some(task) }) => {
                poller.deliver(self.track_encoded(task));
                return Ok(());
            }
            Ok(StartTaskReply { task: None }) => Ok(()),
            Err(LinkError::NotSent(_)) => Err(Error::NotOwner(shard)),
            Err(LinkError::Unanswered(_)) => {
                // The start may yet land, after the poller has given up its permit below.
                self.node.fence_generation.raise();
                Err(Error::NotOwner(shard))
            }
        };
        self.put_back_poller(poller);
        result
    }

    /// Returns when the queue's next poller has the task. For a task that has no backlog row.
    pub(crate) async fn pass_to_poller(self: &Arc<Self>, queue: QueueId, task: EncodedTask) -> Result<()> {
        self.node.cluster.ask(self, &PassToPoller { queue: queue.into(), task }).await
    }

    /// Asks whichever node has the queue.
    pub async fn was_polled_within(self: &Arc<Self>, queue: &QueueId, period: Duration) -> Result<bool> {
        let request = WasPolled { queue: queue.clone().into(), within_seconds: period.as_secs() };
        self.node.cluster.ask(self, &request).await
    }
}

impl Request for StartTask {
    const METHOD: &str = "StartTask";
    type Service = Dispatcher;
    type Reply = StartTaskReply;

    async fn serve(&self, dispatcher: &Arc<Dispatcher>) -> Result<StartTaskReply> {
        let (node, task_ref) = (&dispatcher.node, TaskRef::from(self.task_ref.clone()));
        let age = node.world.now() - task_ref.task.ready_at;
        let began_at = Instant::now();
        let poller = RemotePoller {
            identity: &self.identity,
            version_id: VersionId(self.version_id),
            fencing_token: self.fencing_token,
        };
        let owner = dispatcher.owner(OwnerKind::of_task(&task_ref.task))?;
        let Some(dispatch) = owner.start_for_remote_poller(&task_ref, &poller, &dispatcher.fence).await?
        else {
            return Ok(StartTaskReply { task: None });
        };
        // New work is held back where it starts, which is here.
        node.lag.note_start(task_ref.task.queue.namespace, age, began_at);
        Ok(StartTaskReply { task: Some(dispatch.into_encoded(&node.histories).await?) })
    }
}

impl Request for Requeue {
    const METHOD: &str = "Requeue";
    type Service = Dispatcher;
    type Reply = ();

    async fn serve(&self, dispatcher: &Arc<Dispatcher>) -> Result<()> {
        dispatcher.owner(OwnerKind::of_token(&self.token))?.requeue_task(&self.token).await
    }
}

impl Request for PassToPoller {
    const METHOD: &str = "PassToPoller";
    type Service = Dispatcher;
    type Reply = ();

    async fn serve(&self, dispatcher: &Arc<Dispatcher>) -> Result<()> {
        let queue = QueueId::from(self.queue.clone());
        let poller = dispatcher.next_poller(&queue).await;
        let poller = poller.ok_or(Error::NotOwner(queue.shard()))?;
        poller.deliver(dispatcher.track_encoded(self.task.clone()));
        Ok(())
    }
}

impl Request for WasPolled {
    const METHOD: &str = "WasPolled";
    type Service = Dispatcher;
    type Reply = bool;

    async fn serve(&self, dispatcher: &Arc<Dispatcher>) -> Result<bool> {
        let (node, queue) = (&dispatcher.node, QueueId::from(self.queue.clone()));
        node.cluster.require(queue.shard())?;
        Ok(node.matching.was_polled_within(&queue, Duration::from_secs(self.within_seconds)))
    }
}
