//! What passes between an entity and a task queue that may be on another node.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use outlast_cluster::Request;
use outlast_core::deployment::VersionId;
use outlast_core::{Error, Kind, NamespaceKey, QueueId, Result, Selector, TaskRef};
use outlast_proto::token::{TaskKind, TaskToken};
use prost::Message;
use tokio::time::Instant;

use super::{Dispatch, TaskOwner, Workflows};
use crate::host::{FencingToken, QueueEvent, WireQueue, WireTaskRef};

pub fn register(workflows: &Arc<Workflows>) {
    let cluster = &workflows.shared().cluster;
    cluster.register::<StartTask>(workflows);
    cluster.register::<Requeue>(workflows);
    cluster.register::<PassQuery>(workflows);
    cluster.register::<WasPolled>(workflows);
}

/// A started task, as its poll's response.
#[derive(Clone, PartialEq, Message)]
pub struct RemoteTask {
    #[prost(message, required, tag = 1)]
    pub token: TaskToken,
    #[prost(bytes = "bytes", tag = 2)]
    pub response: Bytes,
}

/// From a queue that has a poller for the task ref.
#[derive(Message)]
pub struct StartTask {
    #[prost(message, required, tag = 1)]
    pub task_ref: WireTaskRef,
    #[prost(string, tag = 2)]
    pub identity: String,
    #[prost(message, required, tag = 3)]
    pub fencing_token: FencingToken,
    #[prost(uint64, tag = 4)]
    pub version_id: u64,
}

#[derive(Message)]
pub struct StartTaskReply {
    /// Missing if the task is no longer there.
    #[prost(message, optional, tag = 1)]
    pub task: Option<RemoteTask>,
}

impl Request for StartTask {
    const METHOD: &str = "StartTask";
    type Service = Workflows;
    type Reply = StartTaskReply;

    async fn serve(&self, workflows: &Arc<Workflows>) -> Result<StartTaskReply> {
        let task_ref = TaskRef::from(self.task_ref.clone());
        match task_ref.task.owner_kind() {
            Kind::ACTIVITY => self.start_on(&workflows.standalones()?, task_ref).await,
            _ => self.start_on(workflows, task_ref).await,
        }
    }
}

impl StartTask {
    async fn start_on(&self, owner: &Arc<impl TaskOwner>, task_ref: TaskRef) -> Result<StartTaskReply> {
        let (queue, shared) = (&task_ref.task.queue, &owner.host().shared);
        let (age, began_at) = (shared.world.now() - task_ref.task.ready_at, Instant::now());
        let start =
            owner.step(queue.namespace, &task_ref.owner_name, Selector::RowId(task_ref.owner), |tx| {
                if task_ref.task.takes_permit {
                    let permit = shared.matching.permit_for_another();
                    if !shared.honours(self.fencing_token, queue) {
                        return Err(Error::NotOwner(queue.shard()));
                    }
                    tx.after_commit(|| drop(permit));
                }
                let dispatch =
                    owner.start_queued(tx, &task_ref.task, &self.identity, VersionId(self.version_id))?;
                if dispatch.is_none() {
                    let (shared, gone) = (shared.clone(), QueueEvent::Dequeued(task_ref.clone()));
                    tx.after_commit(move || shared.tell_queue(gone));
                }
                Ok(dispatch)
            });
        let Some(dispatch) = start.await? else { return Ok(StartTaskReply::default()) };
        // New work is held back where it starts, which is here.
        shared.lag.note_start(queue.namespace, age, began_at);
        Ok(StartTaskReply { task: Some(dispatch.relay(shared).await?) })
    }
}

/// The task never reached a worker.
#[derive(Message)]
pub struct Requeue(#[prost(message, required, tag = 1)] pub TaskToken);

impl Request for Requeue {
    const METHOD: &str = "TakeBack";
    type Service = Workflows;
    type Reply = ();

    async fn serve(&self, workflows: &Arc<Workflows>) -> Result<()> {
        let (token, execution) = (&self.0, self.0.execution());
        if token.kind() == TaskKind::Query {
            // Its caller looks for another worker.
            return workflows.take_query(token).map(drop);
        } else if token.kind() == TaskKind::Nexus {
            return workflows.take_nexus_task(token).map(drop);
        } else if token.is_standalone() {
            let (standalones, namespace) = (workflows.standalones()?, NamespaceKey(token.namespace));
            let step = standalones.on(namespace, &token.workflow_id, &token.run_id, |activity, cx| {
                activity.requeue(cx, token);
                Ok(())
            });
            return step.await;
        }
        let step = workflows.on_run(NamespaceKey(token.namespace), &execution, |run, cx| {
            match token.kind() {
                TaskKind::Activity => run.requeue_activity(cx, token.clone()),
                _ => run.requeue_task(cx, token),
            }
            Ok(())
        });
        step.await
    }
}

/// Waits until the queue's next poller has the task.
#[derive(Message)]
pub struct PassQuery {
    #[prost(message, required, tag = 1)]
    pub queue: WireQueue,
    #[prost(message, required, tag = 2)]
    pub task: RemoteTask,
}

impl Request for PassQuery {
    const METHOD: &str = "PassQuery";
    type Service = Workflows;
    type Reply = ();

    async fn serve(&self, workflows: &Arc<Workflows>) -> Result<()> {
        let queue = QueueId::from(self.queue.clone());
        let poller = workflows.shared().matching.next_poller(&queue).await;
        poller.ok_or(Error::NotOwner(queue.shard()))?.deliver(Dispatch::remote(workflows, self.task.clone()));
        Ok(())
    }
}

#[derive(Message)]
struct WasPolled {
    #[prost(message, required, tag = 1)]
    queue: WireQueue,
    #[prost(uint64, tag = 2)]
    within_seconds: u64,
}

impl Request for WasPolled {
    const METHOD: &str = "WasPolled";
    type Service = Workflows;
    type Reply = bool;

    async fn serve(&self, workflows: &Arc<Workflows>) -> Result<bool> {
        let (queue, shared) = (QueueId::from(self.queue.clone()), workflows.shared());
        shared.cluster.require(queue.shard())?;
        Ok(shared.matching.was_polled_within(&queue, Duration::from_secs(self.within_seconds)))
    }
}

impl Workflows {
    pub async fn was_polled_within(self: &Arc<Self>, queue: &QueueId, period: Duration) -> Result<bool> {
        let request = WasPolled { queue: queue.clone().into(), within_seconds: period.as_secs() };
        self.shared().cluster.ask(self, &request).await
    }
}
