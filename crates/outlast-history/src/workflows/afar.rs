//! What passes between a machine and a task queue that may be on another node.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use outlast_cluster::Request;
use outlast_core::deployment::Crew;
use outlast_core::{Alias, Error, Kind, NamespaceKey, QueueId, Result, Ticket};
use outlast_proto::token::{TaskKind, TaskToken};
use prost::Message;
use tokio::time::Instant;

use super::{Delivery, Employer, Workflows};
use crate::host::{Item, Warrant, WireQueue, WireTicket};

pub fn register(workflows: &Arc<Workflows>) {
    let cluster = &workflows.shared().cluster;
    cluster.register::<StartTask>(workflows);
    cluster.register::<TakeBack>(workflows);
    cluster.register::<PassQuery>(workflows);
    cluster.register::<WasPolled>(workflows);
}

/// A started task, as its poll's response.
#[derive(Clone, PartialEq, Message)]
pub struct Relayed {
    #[prost(message, required, tag = 1)]
    pub token: TaskToken,
    #[prost(bytes = "bytes", tag = 2)]
    pub response: Bytes,
}

/// From a queue that has a poller for the ticket.
#[derive(Message)]
pub struct StartTask {
    #[prost(message, required, tag = 1)]
    pub ticket: WireTicket,
    #[prost(string, tag = 2)]
    pub identity: String,
    #[prost(message, required, tag = 3)]
    pub warrant: Warrant,
    #[prost(uint64, tag = 4)]
    pub crew: u64,
}

#[derive(Message)]
pub struct StartedTask {
    /// Missing if the task is no longer there.
    #[prost(message, optional, tag = 1)]
    pub task: Option<Relayed>,
}

impl Request for StartTask {
    const METHOD: &str = "StartTask";
    type Service = Workflows;
    type Reply = StartedTask;

    async fn serve(&self, workflows: &Arc<Workflows>) -> Result<StartedTask> {
        let ticket = Ticket::from(self.ticket.clone());
        match ticket.task.owner_kind() {
            Kind::ACTIVITY => self.start_on(&workflows.standalones()?, ticket).await,
            _ => self.start_on(workflows, ticket).await,
        }
    }
}

impl StartTask {
    async fn start_on(&self, owner: &Arc<impl Employer>, ticket: Ticket) -> Result<StartedTask> {
        let (queue, shared) = (&ticket.task.queue, &owner.host().shared);
        let (age, began_at) = (shared.world.now() - ticket.task.ready_at, Instant::now());
        let start = owner.step(queue.namespace, &ticket.owner_name, Alias::Key(ticket.owner), |turn| {
            if ticket.task.takes_seat {
                let permit = shared.matching.permit_for_another();
                if !shared.honours(self.warrant, queue) {
                    return Err(Error::Elsewhere(queue.slot()));
                }
                turn.after_commit(|| drop(permit));
            }
            let delivery = owner.start_queued(turn, &ticket.task, &self.identity, Crew(self.crew))?;
            if delivery.is_none() {
                let (shared, gone) = (shared.clone(), Item::Dequeued(ticket.clone()));
                turn.after_commit(move || shared.tell_queue(gone));
            }
            Ok(delivery)
        });
        let Some(delivery) = start.await? else { return Ok(StartedTask::default()) };
        // New work is held back where it starts, which is here.
        shared.lag.note_start(queue.namespace, age, began_at);
        Ok(StartedTask { task: Some(delivery.relay(shared).await?) })
    }
}

/// The task never reached a worker.
#[derive(Message)]
pub struct TakeBack(#[prost(message, required, tag = 1)] pub TaskToken);

impl Request for TakeBack {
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
                activity.take_back(cx, token);
                Ok(())
            });
            return step.await;
        }
        let step = workflows.on_run(NamespaceKey(token.namespace), &execution, |run, cx| {
            match token.kind() {
                TaskKind::Activity => run.take_back_activity(cx, token.clone()),
                _ => run.take_back_task(cx, token),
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
    pub task: Relayed,
}

impl Request for PassQuery {
    const METHOD: &str = "PassQuery";
    type Service = Workflows;
    type Reply = ();

    async fn serve(&self, workflows: &Arc<Workflows>) -> Result<()> {
        let queue = QueueId::from(self.queue.clone());
        let poller = workflows.shared().matching.next_poller(&queue).await;
        poller
            .ok_or(Error::Elsewhere(queue.slot()))?
            .deliver(Delivery::relayed(workflows, self.task.clone()));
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
        shared.cluster.require(queue.slot())?;
        Ok(shared.matching.was_polled_within(&queue, Duration::from_secs(self.within_seconds)))
    }
}

impl Workflows {
    pub async fn was_polled_within(self: &Arc<Self>, queue: &QueueId, period: Duration) -> Result<bool> {
        let request = WasPolled { queue: queue.clone().into(), within_seconds: period.as_secs() };
        self.shared().cluster.ask(self, &request).await
    }
}
