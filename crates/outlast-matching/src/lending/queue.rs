//! Which polls and tasks go to a queue's partitions, and what its root asks of them. Does no I/O.

use outlast_core::deployment::{VersionId, VersionQueue};
use outlast_core::{Task, TaskRef};
use outlast_proto::api::TaskQueueType;
use outlast_store::NodeId;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::{Order, Partition, Report};
use crate::backlog::Backlog;
use crate::polls::Arrival;
use crate::queue::{Effects, Queue};
use crate::{Outcome, Poller};

/// On any node.
impl<D: Send> Queue<D> {
    /// Puts the poller in its partition or in the root, or sends it to the root's node. `rate_min` is missing on a
    /// node that lends nothing.
    pub fn admit(&mut self, poller: Poller<D>, arrival: Arrival, rate_min: Option<f64>) {
        let version_id = poller.version_id;
        if poller.poll.limits_rate() {
            self.close_partitions();
        } else if let Some(rate_min) = rate_min
            && arrival == Arrival::New
            // A Nexus task waits at the root.
            && poller.poll.queue.kind != TaskQueueType::Nexus
            && let Some(partition) = self.partition_or_create(version_id, rate_min)
        {
            partition.count_poll(Instant::now());
        }
        let is_wanted_by_root = self.is_owned && !self.partitions.is_empty() && self.demand(version_id) > 0;
        match self.partitions.get_mut(&version_id) {
            Some(partition) if partition.takes_pollers() && !is_wanted_by_root => {
                if arrival == Arrival::Lent {
                    partition.count_loan();
                }
                partition.pollers().add(poller);
            }
            _ if self.is_owned => self.add_poller(poller),
            _ => poller.send_away(Outcome::ToRoot),
        }
    }

    /// A queue with limits has no partitions.
    fn partition_or_create(&mut self, version_id: VersionId, rate_min: f64) -> Option<&mut Partition<D>> {
        if self.limiter.policy.has_limits() {
            return None;
        }
        Some(self.partitions.entry(version_id).or_insert_with(|| Partition::new(rate_min)))
    }

    /// Gives nothing if the root is on this node and wants the pollers, of which the partition has yet to hear.
    pub fn partition_to_take_from(&mut self, version_queue: VersionQueue) -> Option<&mut Partition<D>> {
        let version_id = self.routing.serving(version_queue);
        if self.partitions.is_empty() || (self.is_owned && self.demand(version_id) > 0) {
            return None;
        }
        self.partitions.get_mut(&version_id)
    }

    pub fn claim_in_partition(&mut self, task: &Task) -> Option<Poller<D>> {
        self.partition_to_take_from(task.queue.version_queue)?.claim(task, Instant::now())
    }

    /// See [`Matching::hold`](crate::Matching::hold).
    pub(super) fn hold(&mut self, task_ref: &TaskRef) -> bool {
        let partition = self.partitions.get_mut(&self.routing.serving(task_ref.task.queue.version_queue));
        let Some(partition) = partition.filter(|partition| partition.takes_tasks()) else { return false };
        partition.hold(task_ref.clone(), Instant::now());
        true
    }

    /// See [`Matching::let_go`](crate::Matching::let_go).
    pub(super) fn let_go(&mut self, task_ref: &TaskRef, rate_min: f64) -> bool {
        let version_id = self.routing.serving(task_ref.task.queue.version_queue);
        let Some(partition) = self.partition_or_create(version_id, rate_min) else { return false };
        partition.count_start(Instant::now());
        partition.let_go(task_ref)
    }

    pub fn close_partitions(&mut self) {
        self.partitions.values_mut().for_each(Partition::close);
    }

    pub fn advance_partitions(&mut self, effects: &mut Effects<D>, now: Instant) {
        for (version_id, partition) in &mut self.partitions {
            partition.advance(effects, now);
            if partition.take_need_for_reporter() {
                effects.opened.push(*version_id);
            }
        }
    }
}

/// On the queue's owner.
impl<D: Send> Queue<D> {
    pub(super) fn receive(
        &mut self,
        node: NodeId,
        version_id: VersionId,
        report: Report,
        reply: oneshot::Sender<Order>,
    ) {
        // A version's first poll must reach the root, and a report must not bring back a worker that has shut down.
        let Some(group) = self.groups.get_mut(&version_id).filter(|group| group.polled_at.is_some()) else {
            _ = reply.send(Order::Close);
            return;
        };
        let now = Instant::now();
        self.brokers.entry(version_id).or_default().receive(node, &report, reply);
        if report.idle_pollers > 0 || !report.polls.is_empty() {
            group.polled_at = Some(now);
        }
        for (identity, poll) in report.polls {
            group.remember(&identity, poll);
        }
        self.with_backlog(VersionQueue::pinned(version_id), |backlog| {
            backlog.mark_started_elsewhere(report.starts, now);
        });
    }

    /// Follows the root's own pairing, so that any poller left in the root is one to spare.
    pub fn advance_brokers(&mut self) {
        let mut brokers = std::mem::take(&mut self.brokers);
        for (&version_id, broker) in &mut brokers {
            let needs_one_order =
                self.limiter.has_limits() || self.backlogs_of(version_id).any(Backlog::has_ranked_tasks);
            let demand = self.demand(version_id);
            match self.groups.get_mut(&version_id) {
                Some(pollers) if self.is_owned && !needs_one_order => broker.advance(demand, pollers),
                _ => broker.close_partitions(),
            }
        }
        brokers.retain(|_, broker| !broker.is_empty());
        self.brokers = brokers;
    }

    /// About how many pollers of the version the root could use.
    fn demand(&self, version_id: VersionId) -> usize {
        let tasks: usize = self.backlogs_of(version_id).map(Backlog::estimated_tasks).sum();
        tasks + self.claimants_of(version_id)
    }
}
