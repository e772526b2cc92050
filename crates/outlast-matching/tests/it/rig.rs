//! One activity queue, and the least that a host does for it.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use outlast_core::namespace::Namespace;
use outlast_core::queue::Policy;
use outlast_core::{
    Change, ConcurrencyPermit, EntityId, Kind, NamespaceKey, QueueId, RowId, Shards, State, Task, TaskRef,
    Time,
};
use outlast_matching::{Matching, Owner, Poll, Poller, Until};
use outlast_proto::api::{Priority, TaskQueueType};
use outlast_store::{Edit, Store, Write};
use parking_lot::Mutex;
use tokio::time::Instant;

/// Only there to end a failing test.
pub const PATIENCE: Duration = Duration::from_secs(60);
/// How long a poll that should get nothing is given to get something.
pub const SHORT_WAIT: Duration = Duration::from_millis(100);

pub struct Rig {
    pub matching: Arc<Matching<Task>>,
    durable: Arc<Durable>,
}

/// What outlives a restart.
struct Durable {
    store: Arc<Store>,
    /// All tasks belong to one entity, and this is its version.
    version: tokio::sync::Mutex<i64>,
    queued: Mutex<BTreeMap<i64, Task>>,
    last_id: Mutex<i64>,
    namespace: Mutex<Namespace>,
}

pub fn queue() -> QueueId {
    QueueId::new(NamespaceKey(0), TaskQueueType::Activity, "q".into())
}

pub fn key(key: &str) -> Priority {
    Priority { fairness_key: key.into(), ..Priority::default() }
}

pub fn poll(wait: Duration) -> Poll {
    Poll {
        queue: queue(),
        identity: String::new(),
        worker_key: String::new(),
        version: None,
        rate: None,
        is_sticky: false,
        now: Time::default(),
        until: Until { at: Instant::now() + wait, hurry: Default::default() },
    }
}

pub fn keys(tasks: &[Task]) -> Vec<&str> {
    tasks.iter().map(|task| task.priority.fairness_key.as_str()).collect()
}

pub fn task_ref(task: &Task) -> TaskRef {
    TaskRef { task: task.clone(), owner: RowId(1), owner_name: "w".into() }
}

fn permit(task: &Task) -> ConcurrencyPermit {
    ConcurrencyPermit { queue: queue(), key: task.priority.fairness_key.clone() }
}

impl Rig {
    pub fn new() -> Arc<Self> {
        Self::on(Arc::new(Durable {
            store: Store::in_memory().unwrap(),
            version: tokio::sync::Mutex::new(0),
            queued: Mutex::default(),
            last_id: Mutex::new(0),
            namespace: Mutex::default(),
        }))
    }

    fn on(durable: Arc<Durable>) -> Arc<Self> {
        let rig = Arc::new(Self { matching: Matching::new(durable.store.clone(), 1000), durable });
        rig.matching.set_owner(Arc::downgrade(&rig) as Weak<_>);
        rig.matching.configure(queue().namespace, &rig.durable.namespace.lock().policies);
        rig
    }

    pub fn restart(&self) -> Arc<Self> {
        self.matching.own(Shards::none());
        Self::on(self.durable.clone())
    }

    pub fn set_policy(&self, edit: impl FnOnce(&mut Policy)) {
        let mut namespace = self.durable.namespace.lock();
        let mut policy = namespace.policy(&queue());
        edit(&mut policy);
        namespace.set_policy(policy).unwrap();
        self.matching.configure(queue().namespace, &namespace.policies);
    }

    pub fn task(&self, priority: Priority) -> Task {
        let mut id = self.durable.last_id.lock();
        *id += 1;
        Task { queue: queue(), priority, ready_at: Time { micros: *id }, id: *id, takes_permit: true }
    }

    /// Changes the store, and tells matching nothing.
    pub async fn commit(&self, amend: impl FnOnce(&mut Change)) -> Change {
        let mut change = Change::from(State::Whole(Vec::new()));
        amend(&mut change);
        let mut version = self.durable.version.lock().await;
        let edit =
            Edit { row_id: RowId(1), version: *version, change: Some(change.clone()), ..Edit::default() };
        let entity_id = EntityId { namespace: NamespaceKey(0), kind: Kind::RUN, name: "w".into() };
        self.durable
            .store
            .commit(vec![Write { stream: 0, entity_id, edits: vec![edit] }])
            .await
            .remove(0)
            .unwrap();
        *version += 1;
        self.durable.queued.lock().extend(change.enqueued.iter().map(|task| (task.id, task.clone())));
        change
    }

    pub async fn add(&self, priorities: impl IntoIterator<Item = Priority>) -> Vec<Task> {
        let tasks = priorities.into_iter().map(|priority| self.task(priority)).collect();
        let tasks = self.commit(|change| change.enqueued = tasks).await.enqueued;
        tasks.iter().for_each(|task| self.matching.offer(task_ref(task)));
        tasks
    }

    /// Commits the start of a task that was not in the backlog.
    pub async fn acquire_permit(&self, task: &Task) {
        self.commit(|change| change.acquired.push(permit(task))).await;
    }

    pub async fn finish(&self, task: &Task) {
        self.commit(|change| change.released.push(permit(task))).await;
        self.matching.release_permit(&permit(task));
    }

    pub async fn take(&self, count: usize) -> Vec<Task> {
        let mut tasks = Vec::new();
        for _ in 0..count {
            tasks.push(self.matching.poll(poll(PATIENCE)).await.unwrap().expect("a task should come"));
        }
        tasks
    }

    pub async fn assert_none_comes(&self) {
        assert_eq!(self.matching.poll(poll(SHORT_WAIT)).await.unwrap(), None);
    }

    /// A poll that is in the queue by the time this returns.
    pub async fn waiting(&self, poll: Poll) -> tokio::task::JoinHandle<Option<Task>> {
        let matching = self.matching.clone();
        let poll = tokio::spawn(async move { matching.poll(poll).await.unwrap() });
        tokio::task::yield_now().await;
        poll
    }

    /// Asks until the queue has read what it needs.
    pub async fn claim(&self, task: &Task) -> Poller<Task> {
        let give_up_at = Instant::now() + PATIENCE;
        loop {
            if let Some(poller) = self.matching.claim(task) {
                return poller;
            }
            assert!(Instant::now() < give_up_at, "no poller could be claimed");
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
}

impl Owner<Task> for Rig {
    fn start(self: Arc<Self>, task_ref: TaskRef, poller: Poller<Task>) {
        tokio::spawn(async move {
            let Some(task) = self.durable.queued.lock().remove(&task_ref.task.id) else {
                self.matching.retire(&task_ref);
                return self.matching.put_back_poller(poller);
            };
            self.commit(|change| {
                change.dequeued = vec![task.clone()];
                change.acquired = vec![permit(&task)];
            })
            .await;
            self.matching.retire(&task_ref);
            poller.deliver(task);
        });
    }
}
