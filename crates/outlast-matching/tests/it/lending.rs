//! One busy queue on three nodes. Time is paused, and no task is in the store, so only lending can bring one out.

use std::sync::atomic::{AtomicBool, AtomicI64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use outlast_core::queue::Policy;
use outlast_core::{Error, QueueId, Role, Shards, Task, TaskRef, Time};
use outlast_matching::{Matching, Order, Outcome, Owner, PartitionId, Peers, Poll, Poller, Report, STAY_MAX};
use outlast_proto::api::Priority;
use outlast_store::{NodeId, Store};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::rig::{PATIENCE, SHORT_WAIT, key, poll, queue, task_ref};

const ROOT: usize = 0;
/// Time enough for reports and loans, but not for a task to be handed over.
const MOMENT: Duration = Duration::from_millis(20);
/// One event keeps a partition open for the whole test.
const RATE_MIN: f64 = 1e-30;

struct Cluster {
    nodes: Vec<Arc<Node>>,
    last_task_id: AtomicI64,
    offers_to_root: AtomicUsize,
    is_root_cut_off: AtomicBool,
}

struct Node {
    id: NodeId,
    matching: Arc<Matching<Task>>,
    cluster: Weak<Cluster>,
}

impl Cluster {
    /// Returns when every node has an open partition, and the root keeps a report of each.
    async fn busy() -> Arc<Self> {
        let store = Store::in_memory().unwrap();
        let cluster = Arc::new_cyclic(|cluster: &Weak<Self>| {
            let node =
                |id| Node { id, matching: Matching::new(store.clone(), 100), cluster: cluster.clone() };
            Self {
                nodes: (0..3).map(node).map(Arc::new).collect(),
                last_task_id: AtomicI64::new(0),
                offers_to_root: AtomicUsize::new(0),
                is_root_cut_off: AtomicBool::new(false),
            }
        });
        for node in &cluster.nodes {
            node.matching.set_owner(Arc::downgrade(node) as Weak<_>);
        }
        cluster.await_first_read().await;
        tokio::time::pause();
        for (index, node) in cluster.nodes.iter().enumerate() {
            node.matching.own(if index == ROOT { Role::Matching.shards().collect() } else { Shards::none() });
            node.matching.set_peers(Arc::downgrade(node) as Weak<_>, RATE_MIN);
            node.matching.let_go(&task_ref(&cluster.task(key(""))));
        }
        sleep(STAY_MAX / 2).await;
        cluster
    }

    /// A root gives up no poller until it has found its backlog empty.
    async fn await_first_read(&self) {
        let claim = async {
            while self.at(ROOT).claim(&self.task(key(""))).is_none() {
                sleep(Duration::from_millis(1)).await;
            }
        };
        let (_, ()) = tokio::join!(self.at(ROOT).poll(poll(PATIENCE)), claim);
    }

    fn at(&self, node: usize) -> &Arc<Matching<Task>> {
        &self.nodes[node].matching
    }

    fn task(&self, priority: Priority) -> Task {
        let id = self.last_task_id.fetch_add(1, SeqCst);
        Task { queue: queue(), priority, ready_at: Time { micros: id }, id, takes_permit: true }
    }

    fn offer_to_root(&self, task_ref: TaskRef) {
        self.offers_to_root.fetch_add(1, SeqCst);
        self.at(ROOT).offer(task_ref);
    }

    /// Queues a task on the node, as its commit would.
    async fn add(&self, node: usize, priority: Priority) -> Task {
        let task = self.task(priority);
        if !self.at(node).hold(&task_ref(&task)) {
            self.offer_to_root(task_ref(&task));
        }
        sleep(MOMENT).await;
        task
    }

    /// Sends a poll to the node, which forwards it as a frontend would.
    async fn send(
        &self,
        node: usize,
        poll: impl Fn() -> Poll + Send + Sync + 'static,
    ) -> JoinHandle<Option<Task>> {
        let (first, root) = (self.at(node).clone(), self.at(ROOT).clone());
        let answer = tokio::spawn(async move {
            match first.poll(poll()).await {
                Err(Error::NotOwner(_)) => root.poll(poll()).await.unwrap(),
                answer => answer.unwrap(),
            }
        });
        sleep(MOMENT).await;
        answer
    }

    async fn idle(&self, node: usize) -> JoinHandle<Option<Task>> {
        self.send(node, || poll(PATIENCE)).await
    }

    async fn take(&self, node: usize) -> Option<Task> {
        self.send(node, || poll(MOMENT)).await.await.unwrap()
    }

    fn claim(&self, node: usize) -> Option<Poller<Task>> {
        self.at(node).claim(&self.task(key("")))
    }

    /// Leaves the second of the worker's polls on node 2, lent by node 1, which keeps two more.
    async fn lend_a_spare(&self) -> JoinHandle<Option<Task>> {
        let mut polls = Vec::new();
        for _ in 0..4 {
            polls.push(self.send(1, || Poll { worker_key: "w1".into(), ..poll(PATIENCE) }).await);
        }
        // By then a report has had all four.
        sleep(STAY_MAX).await;
        let task = self.add(2, key("")).await;
        assert_eq!(polls.remove(0).await.unwrap(), Some(task));
        polls.remove(0)
    }
}

impl Node {
    fn cluster(&self) -> Arc<Cluster> {
        self.cluster.upgrade().expect("the test holds the cluster")
    }
}

impl Owner<Task> for Node {
    fn start(self: Arc<Self>, task_ref: TaskRef, poller: Poller<Task>) {
        if !self.matching.let_go(&task_ref) {
            self.cluster().at(ROOT).retire(&task_ref);
        }
        poller.deliver(task_ref.task);
    }
}

#[async_trait]
impl Peers<Task> for Node {
    fn own_id(&self) -> NodeId {
        self.id
    }

    async fn lend(self: Arc<Self>, borrower: NodeId, lent: &Poll) -> Outcome<Task> {
        let copy = Poll { worker_key: lent.worker_key.clone(), until: lent.until.clone(), ..poll(PATIENCE) };
        self.cluster().at(borrower as usize).borrow(copy).await.unwrap()
    }

    async fn report(self: Arc<Self>, partition: PartitionId, report: Report) -> Order {
        let cluster = self.cluster();
        if cluster.is_root_cut_off.load(SeqCst) {
            return Order::Close;
        }
        cluster.at(ROOT).answer(self.id, &partition, report).await
    }

    fn hand_over(&self, task_ref: TaskRef) {
        self.cluster().offer_to_root(task_ref);
    }
}

fn urgency(priority_key: i32) -> Priority {
    Priority { priority_key, ..Priority::default() }
}

#[tokio::test]
async fn a_poll_waits_on_the_node_that_it_came_to() {
    let cluster = Cluster::busy().await;
    cluster.idle(1).await;
    assert_eq!([ROOT, 2, 1, 1].map(|node| cluster.claim(node).is_some()), [false, false, true, false]);
}

#[tokio::test]
async fn a_task_and_a_poll_meet_from_any_two_nodes_in_either_order() {
    for (task_node, poll_node) in (0..3).flat_map(|task_node| (0..3).map(move |it| (task_node, it))) {
        let cluster = Cluster::busy().await;
        let task = cluster.add(task_node, key("")).await;
        assert_eq!(cluster.take(poll_node).await, Some(task));
        let poll = cluster.idle(poll_node).await;
        let task = cluster.add(task_node, key("")).await;
        assert!(poll.is_finished());
        assert_eq!(poll.await.unwrap(), Some(task));
        assert_eq!(cluster.offers_to_root.load(SeqCst), 0);
        tokio::time::resume();
    }
}

#[tokio::test]
async fn the_node_whose_task_has_waited_longest_borrows_first() {
    let cluster = Cluster::busy().await;
    let tasks = [cluster.add(2, key("")).await, cluster.add(ROOT, key("")).await];
    assert_eq!([cluster.take(1).await, cluster.take(1).await], tasks.map(Some));
}

#[tokio::test]
async fn a_lent_poller_is_only_on_its_borrower() {
    let cluster = Cluster::busy().await;
    cluster.lend_a_spare().await;
    assert_eq!([1, 1, 1, 2, 2].map(|node| cluster.claim(node).is_some()), [true, true, false, true, false]);
}

#[tokio::test]
async fn an_unused_poller_goes_back_to_its_lender() {
    let cluster = Cluster::busy().await;
    cluster.lend_a_spare().await;
    sleep(STAY_MAX).await;
    assert_eq!([2, 1, 1, 1].map(|node| cluster.claim(node).is_some()), [false, true, true, true]);
}

#[tokio::test]
async fn a_loan_ends_when_its_worker_hangs_up() {
    let cluster = Cluster::busy().await;
    cluster.lend_a_spare().await.abort();
    sleep(MOMENT).await;
    assert!(cluster.claim(2).is_none());
}

#[tokio::test]
async fn a_loan_ends_when_its_worker_shuts_down() {
    let cluster = Cluster::busy().await;
    let lent = cluster.lend_a_spare().await;
    cluster.at(2).release_worker("w1", &QueueId { name: "sticky".into(), ..queue() });
    assert_eq!(timeout(MOMENT, lent).await.unwrap().unwrap(), None);
}

#[tokio::test]
async fn a_task_that_has_been_handed_over_goes_before_those_that_are_held() {
    let cluster = Cluster::busy().await;
    let old = cluster.add(2, key("")).await;
    sleep(STAY_MAX).await;
    let new = cluster.add(1, key("")).await;
    assert_eq!(cluster.offers_to_root.load(SeqCst), 1);
    assert_eq!([cluster.take(1).await, cluster.take(1).await], [Some(old), Some(new)]);
}

#[tokio::test]
async fn a_held_task_is_dropped_only_by_news_of_itself() {
    let cluster = Cluster::busy().await;
    let (gone, kept) = (cluster.add(1, key("")).await, cluster.add(1, key("")).await);
    let earlier = Task { ready_at: gone.ready_at, ..kept.clone() };
    assert!(!cluster.at(1).let_go(&task_ref(&gone)) && !cluster.at(1).let_go(&task_ref(&earlier)));
    assert_eq!([cluster.take(1).await, cluster.take(1).await], [Some(kept), None]);
}

#[tokio::test]
async fn another_node_lends_if_the_first_has_used_its_poller() {
    let cluster = Cluster::busy().await;
    let poll = cluster.idle(ROOT).await;
    cluster.idle(1).await;
    assert!(cluster.claim(1).is_some());
    let task = cluster.add(2, key("")).await;
    assert!(poll.is_finished());
    assert_eq!(poll.await.unwrap(), Some(task));
}

#[tokio::test]
async fn priorities_hold_across_nodes() {
    let cluster = Cluster::busy().await;
    let usual = cluster.add(1, key("")).await;
    let lazy = cluster.add(2, urgency(5)).await;
    let urgent = cluster.add(2, urgency(1)).await;
    for task in [urgent, usual, lazy] {
        assert_eq!(cluster.take(1).await, Some(task));
    }
}

#[tokio::test]
async fn tasks_with_no_fairness_key_take_turns_with_those_of_other_nodes() {
    let cluster = Cluster::busy().await;
    let plain = [cluster.add(1, key("")).await, cluster.add(1, key("")).await];
    let keyed = [cluster.add(2, key("acme")).await, cluster.add(2, key("acme")).await];
    for task in plain.into_iter().zip(keyed).flat_map(<[Task; 2]>::from) {
        assert_eq!(cluster.take(1).await, Some(task));
    }
}

#[tokio::test]
async fn a_query_gets_a_poller_that_idles_on_another_node() {
    let cluster = Cluster::busy().await;
    cluster.idle(1).await;
    assert!(timeout(MOMENT, cluster.at(ROOT).next_poller(&queue())).await.unwrap().is_some());
}

#[tokio::test]
async fn a_new_cap_closes_the_partition_and_waits_for_its_starts() {
    let cluster = Cluster::busy().await;
    cluster.idle(1).await;
    cluster.idle(1).await;
    let starting = cluster.claim(1).unwrap();
    let mut policy = Policy { kind: queue().kind.into(), name: queue().name, ..Policy::default() };
    policy.set_cap("acme", Some(1));
    assert!(!cluster.at(1).has_caps(&queue()));
    cluster.at(1).configure(queue().namespace, &[policy]);
    assert!(cluster.at(1).has_caps(&queue()) && cluster.claim(1).is_none());
    assert!(timeout(SHORT_WAIT, cluster.at(1).settle()).await.is_err());
    drop(starting);
    cluster.at(1).settle().await;
}

#[tokio::test]
async fn a_rate_that_a_worker_sets_closes_the_partitions_of_all_nodes() {
    let cluster = Cluster::busy().await;
    cluster.send(1, || Poll { rate: Some(0.0), ..poll(PATIENCE) }).await;
    assert_eq!([ROOT, 1, 2].map(|node| cluster.at(node).hold(&task_ref(&cluster.task(key(""))))), [false; 3]);
}

#[tokio::test]
async fn a_partition_that_loses_its_root_keeps_nothing() {
    let cluster = Cluster::busy().await;
    cluster.is_root_cut_off.store(true, SeqCst);
    cluster.add(1, key("")).await;
    assert_eq!(cluster.offers_to_root.load(SeqCst), 1);
}

#[tokio::test]
async fn the_root_describes_the_pollers_and_starts_of_its_partitions() {
    let cluster = Cluster::busy().await;
    let status = || cluster.at(ROOT).status(&queue(), None, Time::default());
    sleep(Duration::from_secs(20)).await;
    assert!(!cluster.at(ROOT).was_polled_within(&queue(), Duration::from_secs(10)));
    cluster.send(1, || Poll { identity: "ada".into(), ..poll(PATIENCE) }).await;
    assert!(cluster.at(1).claim(&cluster.task(urgency(1))).is_some());
    sleep(STAY_MAX).await;
    assert!(status().pollers.iter().any(|poller| poller.identity == "ada"));
    assert!(cluster.at(ROOT).was_polled_within(&queue(), Duration::from_secs(10)));
    let [(added, dispatched), ..] = status().rates;
    assert!(added > 0.0 && dispatched == added);
}
