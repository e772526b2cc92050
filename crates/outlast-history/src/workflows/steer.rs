//! Moves queued tasks whose lane a change of routing has made the wrong one.
//!
//! Any such task moves when a poller is offered it. This is for those in a lane that nobody polls.

use std::collections::BTreeSet;
use std::sync::Arc;

use outlast_cluster::Request;
use outlast_core::deployment::Lane;
use outlast_core::queue::{Line, RANKS};
use outlast_core::{Alias, Kind, QueueId, Result, Ticket};
use outlast_store::Heads;
use prost::Message;

use super::Workflows;
use crate::host::{Service, WireTicket};

const LINES: usize = 16;
const DEPTH: usize = 1000;

/// Every poller of a new version asks at once, so a node makes one pass at a time, and keeps one request
/// for each queue.
#[derive(Default)]
pub struct Steering {
    waiting: parking_lot::Mutex<BTreeSet<QueueId>>,
    turn: tokio::sync::Mutex<()>,
}

#[derive(Message)]
pub struct Steer(#[prost(message, required, tag = 1)] WireTicket);

impl Request for Steer {
    const METHOD: &str = "Steer";
    type Service = Workflows;
    type Reply = ();

    async fn serve(&self, workflows: &Arc<Workflows>) -> Result<()> {
        let Ticket { task, owner, owner_name } = self.0.clone().into();
        let (namespace, alias) = (task.queue.namespace, Alias::Key(owner));
        if task.owner_kind() == Kind::ACTIVITY {
            let standalones = workflows.standalones()?;
            let step = standalones.step(namespace, &owner_name, alias, |turn| {
                if let Some(activity) = turn.family.found() {
                    activity.steer(&turn.cx);
                }
                Ok(())
            });
            return step.await;
        }
        let step = workflows.step(namespace, &owner_name, alias, |turn| {
            if let Some(run) = turn.family.found().filter(|run| run.has_queued(&task)) {
                run.steer_task(&turn.cx, task.id);
            }
            Ok(())
        });
        step.await
    }
}

impl Workflows {
    /// Looks at the oldest tasks of each queue, in the background.
    pub fn steer_backlog(self: &Arc<Self>, mut queues: Vec<QueueId>) {
        queues.retain(|queue| self.steering.waiting.lock().insert(queue.clone()));
        if queues.is_empty() {
            return;
        }
        let workflows = self.clone();
        self.shared().spawn(async move {
            let _turn = workflows.steering.turn.lock().await;
            for queue in queues {
                workflows.steering.waiting.lock().remove(&queue);
                for lane in [Lane::MAIN, Lane::RAMP] {
                    if let Err(error) = workflows.steer_lane(&queue.clone().in_lane(lane)).await {
                        tracing::warn!(queue = ?queue.name, %error, "cannot move queued tasks to their version");
                    }
                }
            }
        });
    }

    async fn steer_lane(self: &Arc<Self>, lane: &QueueId) -> Result<()> {
        for rank in 1..=RANKS {
            let heads = Heads { rank, from: Line::default(), lines: LINES, depth: DEPTH };
            for ticket in self.shared().store.backlog(lane, heads).await? {
                self.shared().cluster.ask(self, &Steer(ticket.into())).await?;
            }
        }
        Ok(())
    }
}
