//! What passes between a task's owner and its queue, which may be on another node.

use std::sync::Arc;
use std::time::Duration;

use outlast_cluster::{AskError, Request, Routed, TransportError};
use outlast_core::deployment::VersionId;
use outlast_core::{Error, QueueId, Result, Shard, TaskRef};
use outlast_matching::Poller;
use tokio::time::Instant;

use super::Dispatcher;
use super::owner::{OwnerKind, RemotePoller, shard_of_token};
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
        let request = StartTask {
            task_ref: task_ref.clone().into(),
            identity: poller.poll.identity.clone(),
            fencing_token: self.fence.token(),
            version_id: poller.version_id.0,
        };
        let result = match self.node.cluster.ask_once(&request).await {
            Ok(StartTaskReply { task: Some(task) }) => {
                poller.deliver(self.track_encoded(task));
                return Ok(());
            }
            Ok(StartTaskReply { task: None }) => Ok(()),
            Err(AskError::Transport(TransportError::NotSent(_))) => Err(Error::NotOwner(request.shard())),
            Err(AskError::Transport(TransportError::Unanswered(_)) | AskError::Answered(_)) => {
                // The start may have landed, or may yet land after the poller has given up its permit below.
                // An error does not rule that out, since it can come from the commit or after it.
                self.node.fence_generation.raise();
                Err(Error::NotOwner(request.shard()))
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

impl Routed for StartTask {
    fn shard(&self) -> Shard {
        self.task_ref.owner_shard()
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

impl Routed for Requeue {
    fn shard(&self) -> Shard {
        shard_of_token(&self.token)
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

impl Routed for PassToPoller {
    fn shard(&self) -> Shard {
        self.queue.shard()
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

impl Routed for WasPolled {
    fn shard(&self) -> Shard {
        self.queue.shard()
    }
}

impl Request for WasPolled {
    const METHOD: &str = "WasPolled";
    type Service = Dispatcher;
    type Reply = bool;

    async fn serve(&self, dispatcher: &Arc<Dispatcher>) -> Result<bool> {
        let (node, queue) = (&dispatcher.node, QueueId::from(self.queue.clone()));
        Ok(node.matching.was_polled_within(&queue, Duration::from_secs(self.within_seconds)))
    }
}
