//! Moves queued tasks whose lane a change of routing has made the wrong one.
//!
//! Any such task moves when a poller is offered it. This is for those in a lane that nobody polls. A pass
//! stores nothing: matching asks for a new one wherever a crash may have cut one short.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use outlast_cluster::Request;
use outlast_core::deployment::{Lane, Route};
use outlast_core::queue::{Line, RANKS};
use outlast_core::{Alias, Error, Kind, NamespaceKey, QueueId, Result, Ticket, Time};
use outlast_proto::api::TaskQueueType;
use outlast_store::Heads;
use prost::Message;
use tokio::sync::{Mutex, Semaphore};
use tokio::time::Instant;

use super::Workflows;
use crate::host::{Service, WireTicket};

const PAGE_TASKS: usize = 256;
/// Of different namespaces, on one node.
const PAGES_AT_ONCE: usize = 4;
/// After a page, a namespace rests for this many times as long as the page took.
const REST_FACTOR: u32 = 4;
const REST_MAX: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(5);
/// A task that became ready this long after a pass began was queued by the routing that the pass is for.
const STRAGGLERS: Duration = Duration::from_secs(5);

pub struct Steering {
    /// The queues that have a pass under way, and whether each needs another.
    passes: parking_lot::Mutex<BTreeMap<QueueId, bool>>,
    /// A namespace works on one page at a time, however many of its queues have a pass.
    locks: parking_lot::Mutex<BTreeMap<NamespaceKey, Weak<Mutex<()>>>>,
    pages: Semaphore,
}

impl Default for Steering {
    fn default() -> Self {
        Self { passes: Default::default(), locks: Default::default(), pages: Semaphore::new(PAGES_AT_ONCE) }
    }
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
    /// Makes a pass over the queue's whole backlog, in the background.
    pub fn steer_backlog(self: &Arc<Self>, queue: QueueId) {
        if self.steering.passes.lock().insert(queue.clone(), true).is_some() {
            return;
        }
        let workflows = self.clone();
        self.shared().spawn(async move {
            while workflows.steering.begin_pass(&queue) {
                while let Err(error) = workflows.steer_queue(&queue).await {
                    tracing::warn!(queue = ?queue.name, %error, "queued tasks will be moved to their version later");
                    tokio::time::sleep(RETRY).await;
                }
            }
        });
    }

    async fn steer_queue(self: &Arc<Self>, queue: &QueueId) -> Result<()> {
        let until = self.shared().world.now() + STRAGGLERS;
        let lock = self.steering.lock_of(queue.namespace);
        for lane in [Lane::MAIN, Lane::RAMP].map(|lane| queue.clone().in_lane(lane)) {
            for rank in 1..=RANKS {
                let mut heads =
                    Heads { rank, from: Line::default(), after: None, lines: 1, depth: PAGE_TASKS };
                while self.may_have_strays(queue) {
                    if !self.steering.pace(&lock, self.steer_page(&lane, &mut heads, until)).await? {
                        break;
                    }
                }
            }
        }
        Ok(())
    }

    /// Moves `heads` past the page. Returns whether the page had any tasks.
    async fn steer_page(self: &Arc<Self>, lane: &QueueId, heads: &mut Heads, until: Time) -> Result<bool> {
        let tickets = self.shared().store.backlog(lane, heads.clone()).await?;
        let Some(Ticket { task, owner, .. }) = tickets.last() else { return Ok(false) };
        (heads.from, heads.after) = (task.line(), Some((task.ready_at, *owner, task.id)));
        for ticket in tickets {
            if ticket.task.ready_at <= until && self.may_be_stray(&ticket) {
                self.steer_ticket(ticket).await?;
            }
        }
        Ok(true)
    }

    /// Only a partial ramp misplaces workflow tasks. An activity may also be waiting to join its pinned workflow.
    fn may_have_strays(&self, queue: &QueueId) -> bool {
        let directory = self.shared().directory();
        let Some(namespace) = directory.by_key(queue.namespace) else { return false };
        let is_split = || namespace.registry().route(queue.kind, &queue.name).is_some_and(Route::is_split);
        !self.shared().rests(namespace) && (queue.kind == TaskQueueType::Activity || is_split())
    }

    /// Spares a workflow task's run from being loaded, where its id alone shows that it is in its lane.
    fn may_be_stray(&self, Ticket { task, owner_name, .. }: &Ticket) -> bool {
        let (directory, (lane, name)) = (self.shared().directory(), task.queue.split());
        task.queue.kind == TaskQueueType::Activity
            || directory.by_key(task.queue.namespace).is_some_and(|namespace| {
                namespace.registry().destination(task.queue.kind, name, owner_name, false).lane != lane
            })
    }

    async fn steer_ticket(self: &Arc<Self>, ticket: Ticket) -> Result<()> {
        let id = ticket.owner_name.clone();
        match self.shared().cluster.ask(self, &Steer(ticket.into())).await {
            // A damaged run must not hold up the tasks behind it.
            Err(error @ Error::Internal(_)) => {
                tracing::error!(?id, %error, "cannot move a task to its version")
            }
            result => result?,
        }
        Ok(())
    }
}

impl Steering {
    /// Returns whether the queue needs one.
    fn begin_pass(&self, queue: &QueueId) -> bool {
        let mut passes = self.passes.lock();
        let is_needed = passes.remove(queue) == Some(true);
        if is_needed {
            passes.insert(queue.clone(), false);
        }
        is_needed
    }

    fn lock_of(&self, namespace: NamespaceKey) -> Arc<Mutex<()>> {
        let mut locks = self.locks.lock();
        locks.retain(|_, lock| lock.strong_count() > 0);
        locks.get(&namespace).and_then(Weak::upgrade).unwrap_or_else(|| {
            let lock = Arc::default();
            locks.insert(namespace, Arc::downgrade(&lock));
            lock
        })
    }

    /// Works on a page and then rests, so that a pass over a large backlog leaves most of the time to callers.
    async fn pace<T>(&self, namespace_lock: &Mutex<()>, page: impl Future<Output = T>) -> T {
        let _guard = namespace_lock.lock().await;
        let permit = self.pages.acquire().await;
        let began_at = Instant::now();
        let output = page.await;
        drop(permit);
        tokio::time::sleep((began_at.elapsed() * REST_FACTOR).min(REST_MAX)).await;
        output
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_namespace_rests_between_pages_and_holds_up_no_other() {
        let (steering, start) = (Steering::default(), Instant::now());
        let page_began_ms = async |namespace| {
            let page = async {
                let began_ms = start.elapsed().as_millis();
                tokio::time::sleep(Duration::from_millis(10)).await;
                began_ms
            };
            steering.pace(&steering.lock_of(NamespaceKey(namespace)), page).await
        };
        let (first, second, other) = tokio::join!(page_began_ms(1), page_began_ms(1), page_began_ms(2));
        assert!(second >= first + 50 && other < second, "{first} {second} {other}");
    }
}
