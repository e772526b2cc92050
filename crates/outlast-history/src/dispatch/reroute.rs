//! Moves queued tasks whose version queue a change of routing has made the wrong one.
//!
//! Any such task moves when a poller is offered it. This is for those in a version queue that nobody polls. A pass
//! stores nothing: matching asks for a new one wherever a crash may have cut one short.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use outlast_cluster::{Request, Routed};
use outlast_core::deployment::{Route, VersionQueue};
use outlast_core::queue::{FairnessQueue, PRIORITY_LEVELS};
use outlast_core::{Error, NamespaceKey, QueueId, Result, Shard, TaskRef, Time};
use outlast_proto::api::TaskQueueType;
use outlast_store::Heads;
use tokio::sync::{Mutex, Semaphore};
use tokio::time::Instant;

use super::Dispatcher;
use super::owner::OwnerKind;
use crate::schema::Reroute;

const PAGE_TASKS: usize = 256;
/// On one node, each of another namespace.
const PAGES_AT_ONCE: usize = 4;
/// After a page, a namespace pauses for this many times as long as the page took.
const PAUSE_FACTOR: u32 = 4;
const PAUSE_MAX: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(5);
/// A task that became ready this long after a pass began was queued by the routing that the pass is for.
const STRAGGLERS: Duration = Duration::from_secs(5);

pub struct Rerouting {
    /// The queues that have a pass under way, and whether each needs another.
    passes: parking_lot::Mutex<BTreeMap<QueueId, bool>>,
    /// A namespace works on one page at a time, however many of its queues have a pass.
    locks: parking_lot::Mutex<BTreeMap<NamespaceKey, Weak<Mutex<()>>>>,
    pages: Semaphore,
}

impl Default for Rerouting {
    fn default() -> Self {
        Self {
            passes: parking_lot::Mutex::default(),
            locks: parking_lot::Mutex::default(),
            pages: Semaphore::new(PAGES_AT_ONCE),
        }
    }
}

pub(super) fn register_requests(dispatcher: &Arc<Dispatcher>) {
    dispatcher.node.cluster.register::<Reroute>(dispatcher);
}

impl Routed for Reroute {
    fn shard(&self) -> Shard {
        self.task_ref.owner_shard()
    }
}

impl Request for Reroute {
    const METHOD: &str = "Reroute";
    type Service = Dispatcher;
    type Reply = ();

    async fn serve(&self, dispatcher: &Arc<Dispatcher>) -> Result<()> {
        let task_ref = TaskRef::from(self.task_ref.clone());
        dispatcher.owner(OwnerKind::of_task(&task_ref.task))?.reroute_task(&task_ref).await
    }
}

impl Dispatcher {
    /// Makes a pass over the queue's whole backlog, in the background.
    pub fn reroute_backlog(self: &Arc<Self>, queue: QueueId) {
        let is_under_way = self.rerouting.passes.lock().insert(queue.clone(), true).is_some();
        if !is_under_way {
            self.node.supervisor.spawn(self.clone().make_passes(queue));
        }
    }

    async fn make_passes(self: Arc<Self>, queue: QueueId) {
        while self.rerouting.begin_pass(&queue) {
            while let Err(error) = self.reroute_queue(&queue).await {
                tracing::warn!(queue = ?queue.name, %error, "queued tasks will be moved to their version later");
                tokio::time::sleep(RETRY).await;
            }
        }
    }

    async fn reroute_queue(self: &Arc<Self>, queue: &QueueId) -> Result<()> {
        let until = self.node.world.now() + STRAGGLERS;
        let lock = self.rerouting.lock_of(queue.namespace);
        for version_queue in [VersionQueue::MAIN, VersionQueue::RAMP] {
            let version_queue = queue.clone().in_version_queue(version_queue);
            for priority_level in 1..=PRIORITY_LEVELS {
                let mut heads = Heads {
                    priority_level,
                    from: FairnessQueue::default(),
                    after: None,
                    fairness_queues: 1,
                    depth: PAGE_TASKS,
                };
                let mut has_more = true;
                while has_more && self.may_have_strays(queue) {
                    let page = self.reroute_page(&version_queue, &mut heads, until);
                    has_more = self.rerouting.pace(&lock, page).await?;
                }
            }
        }
        Ok(())
    }

    /// Moves `heads` past the page. Returns whether the page had any tasks.
    async fn reroute_page(
        self: &Arc<Self>,
        version_queue: &QueueId,
        heads: &mut Heads,
        until: Time,
    ) -> Result<bool> {
        let task_refs = self.node.store.backlog(version_queue, heads.clone()).await?;
        let Some(TaskRef { task, owner, .. }) = task_refs.last() else { return Ok(false) };
        heads.from = task.fairness_queue();
        heads.after = Some((task.ready_at, *owner, task.id));
        for task_ref in task_refs {
            if task_ref.task.ready_at <= until && self.may_be_stray(&task_ref) {
                self.reroute_task_ref(task_ref).await?;
            }
        }
        Ok(true)
    }

    /// Only a partial ramp misplaces workflow tasks. An activity may also be waiting to join its pinned workflow.
    fn may_have_strays(&self, queue: &QueueId) -> bool {
        let registry = self.node.registry.snapshot();
        let Some(namespace) = registry.by_key(queue.namespace) else { return false };
        let is_split = || namespace.deployments().route(queue.kind, &queue.name).is_some_and(Route::is_split);
        !self.node.registry.is_inactive(namespace) && (queue.kind == TaskQueueType::Activity || is_split())
    }

    /// Spares a workflow task's run from being loaded, where its id alone shows that it is in its version queue.
    fn may_be_stray(&self, TaskRef { task, owner_name, .. }: &TaskRef) -> bool {
        if task.queue.kind == TaskQueueType::Activity {
            return true;
        }
        let registry = self.node.registry.snapshot();
        let Some(namespace) = registry.by_key(task.queue.namespace) else { return false };
        let QueueId { kind, name, version_queue, .. } = &task.queue;
        let asks_for_ramping = false;
        let destination = namespace.deployments().destination(*kind, name, owner_name, asks_for_ramping);
        destination.version_queue != *version_queue
    }

    async fn reroute_task_ref(self: &Arc<Self>, task_ref: TaskRef) -> Result<()> {
        let id = task_ref.owner_name.clone();
        match self.node.cluster.ask(self, &Reroute { task_ref: task_ref.into() }).await {
            // A damaged run must not hold up the tasks behind it.
            Err(error @ (Error::Damaged(_) | Error::Internal(_))) => {
                tracing::error!(?id, %error, "cannot move a task to its version")
            }
            result => result?,
        }
        Ok(())
    }
}

impl Rerouting {
    /// Returns whether the queue needs a pass.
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

    /// Works on a page and then pauses, so that a pass over a large backlog leaves most of the time to callers.
    async fn pace<T>(&self, namespace_lock: &Mutex<()>, page: impl Future<Output = T>) -> T {
        let _guard = namespace_lock.lock().await;
        let permit = self.pages.acquire().await;
        let began_at = Instant::now();
        let output = page.await;
        drop(permit);
        tokio::time::sleep((began_at.elapsed() * PAUSE_FACTOR).min(PAUSE_MAX)).await;
        output
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_namespace_pauses_between_pages_and_holds_up_no_other() {
        let (rerouting, start) = (Rerouting::default(), Instant::now());
        let page_began_ms = async |namespace| {
            let page = async {
                let began_ms = start.elapsed().as_millis();
                tokio::time::sleep(Duration::from_millis(10)).await;
                began_ms
            };
            rerouting.pace(&rerouting.lock_of(NamespaceKey(namespace)), page).await
        };
        let (first, second, other) = tokio::join!(page_began_ms(1), page_began_ms(1), page_began_ms(2));
        assert!(second >= first + 50 && other < second, "{first} {second} {other}");
    }
}
