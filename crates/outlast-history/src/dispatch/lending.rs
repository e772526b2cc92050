//! Carries loans and reports between nodes. `outlast-matching/src/lending/` describes the protocol.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use outlast_cluster::{NodeId, Request, Routed};
use outlast_core::deployment::VersionId;
use outlast_core::{Result, Shard, TaskRef};
use outlast_matching::{LastPoll, Loan, Order, Outcome, PartitionId, Peers, Poll, Report, Until};
use tokio::time::Instant;

use super::Dispatcher;
use crate::node::{Dispatch, QueueEvent};
use crate::schema::lend_poller_reply::Outcome as WireOutcome;
use crate::schema::partition_order::Order as WireOrder;
use crate::schema::{
    LendPoller, LendPollerReply, PartitionOrder, PartitionReport, ReportedPoll, WireLoan, WireLoans,
};

pub(super) fn register_requests(dispatcher: &Arc<Dispatcher>) {
    dispatcher.node.cluster.register::<LendPoller>(dispatcher);
    dispatcher.node.cluster.register::<PartitionReport>(dispatcher);
}

#[async_trait]
impl Peers<Dispatch> for Dispatcher {
    fn own_id(&self) -> NodeId {
        self.node.cluster.id()
    }

    async fn lend(self: Arc<Self>, borrower: NodeId, poll: &Poll) -> Outcome<Dispatch> {
        let reply = self.node.cluster.ask_node(borrower, &LendPoller::of(poll)).await;
        match reply.ok().and_then(|reply| reply.outcome) {
            Some(WireOutcome::Task(task)) => Outcome::Task(self.track_encoded(task)),
            // The namespace's polls may have been ended while this one was between nodes.
            _ if self.node.registry.require_active(poll.queue.namespace).is_err() => Outcome::Ended,
            Some(WireOutcome::LendTo(node)) => Outcome::LendTo(node),
            Some(WireOutcome::ToRoot(_)) => Outcome::ToRoot,
            Some(WireOutcome::Ended(_)) => Outcome::Ended,
            None => Outcome::Unused,
        }
    }

    async fn report(self: Arc<Self>, partition: PartitionId, report: Report) -> Order {
        let request = PartitionReport::of(self.own_id(), partition, report);
        self.node.cluster.ask_once(&request).await.map_or(Order::Close, Order::from)
    }

    fn hand_over(&self, task_ref: TaskRef) {
        self.node.notifier.notify_root(QueueEvent::Enqueued(task_ref));
    }
}

impl LendPoller {
    fn of(poll: &Poll) -> Self {
        Self {
            queue: poll.queue.clone().into(),
            identity: poll.identity.clone(),
            worker_key: poll.worker_key.clone(),
            version: poll.version.clone(),
            rate: poll.rate,
            is_sticky: poll.is_sticky,
            time_left_us: (poll.until.at - Instant::now()).as_micros() as u64,
        }
    }
}

impl Request for LendPoller {
    const METHOD: &str = "LendPoller";
    type Service = Dispatcher;
    type Reply = LendPollerReply;

    async fn serve(&self, dispatcher: &Arc<Dispatcher>) -> Result<LendPollerReply> {
        let node = &dispatcher.node;
        let Self { queue, identity, worker_key, version, rate, is_sticky, time_left_us } = self.clone();
        let until = Until {
            at: Instant::now() + Duration::from_micros(time_left_us),
            hurry: node.supervisor.draining().clone(),
        };
        let (queue, now) = (queue.into(), node.world.now());
        let poll = Poll { queue, identity, worker_key, version, rate, is_sticky, now, until };
        let outcome = match node.matching.borrow(poll).await? {
            Outcome::Task(task) => Some(WireOutcome::Task(task.into_encoded(&node.histories).await?)),
            Outcome::LendTo(node) => Some(WireOutcome::LendTo(node)),
            Outcome::ToRoot => Some(WireOutcome::ToRoot(true)),
            Outcome::Ended => Some(WireOutcome::Ended(true)),
            Outcome::Unused => None,
        };
        Ok(LendPollerReply { outcome })
    }
}

impl PartitionReport {
    fn of(from: NodeId, partition: PartitionId, report: Report) -> Self {
        let polls = report.polls.into_iter();
        Self {
            from,
            queue: partition.queue.into(),
            version_id: partition.version_id.0,
            is_opening: report.is_opening,
            is_yielding: report.is_yielding,
            idle_pollers: report.idle_pollers as u64,
            held_tasks: report.held_tasks as u64,
            longest_wait_us: report.longest_wait.as_micros() as u64,
            polls: polls
                .map(|(identity, LastPoll { at, rate })| ReportedPoll { identity, at, rate })
                .collect(),
            starts: report.starts.into(),
            unfilled: report.unfilled.into_iter().map(WireLoan::from).collect(),
        }
    }

    fn to_report(&self) -> Report {
        let polls = self.polls.iter().cloned();
        Report {
            is_opening: self.is_opening,
            is_yielding: self.is_yielding,
            idle_pollers: self.idle_pollers as usize,
            held_tasks: self.held_tasks as usize,
            longest_wait: Duration::from_micros(self.longest_wait_us),
            polls: polls
                .map(|ReportedPoll { identity, at, rate }| (identity, LastPoll { at, rate }))
                .collect(),
            starts: self.starts.as_slice().try_into().unwrap_or_default(),
            unfilled: self.unfilled.iter().copied().map(Loan::from).collect(),
        }
    }
}

impl Routed for PartitionReport {
    fn shard(&self) -> Shard {
        self.queue.shard()
    }
}

impl Request for PartitionReport {
    const METHOD: &str = "PartitionReport";
    type Service = Dispatcher;
    type Reply = PartitionOrder;

    async fn serve(&self, dispatcher: &Arc<Dispatcher>) -> Result<PartitionOrder> {
        let partition =
            PartitionId { queue: self.queue.clone().into(), version_id: VersionId(self.version_id) };
        Ok(dispatcher.node.matching.answer(self.from, &partition, self.to_report()).await.into())
    }
}

impl From<Order> for PartitionOrder {
    fn from(order: Order) -> Self {
        let order = match order {
            Order::CarryOn => None,
            Order::Open => Some(WireOrder::Open(true)),
            Order::Yield(pollers) => Some(WireOrder::YieldPollers(pollers as u64)),
            Order::Lend(loans) => {
                Some(WireOrder::Lend(WireLoans { loans: loans.into_iter().map(WireLoan::from).collect() }))
            }
            Order::Close => Some(WireOrder::Close(true)),
        };
        Self { order }
    }
}

impl From<PartitionOrder> for Order {
    fn from(PartitionOrder { order }: PartitionOrder) -> Self {
        match order {
            None => Self::CarryOn,
            Some(WireOrder::Open(_)) => Self::Open,
            Some(WireOrder::YieldPollers(pollers)) => Self::Yield(pollers as usize),
            Some(WireOrder::Lend(lend)) => Self::Lend(lend.loans.into_iter().map(Loan::from).collect()),
            Some(WireOrder::Close(_)) => Self::Close,
        }
    }
}

impl From<Loan> for WireLoan {
    fn from(Loan { borrower, pollers }: Loan) -> Self {
        Self { borrower, pollers: pollers as u64 }
    }
}

impl From<WireLoan> for Loan {
    fn from(WireLoan { borrower, pollers }: WireLoan) -> Self {
        Self { borrower, pollers: pollers as usize }
    }
}
