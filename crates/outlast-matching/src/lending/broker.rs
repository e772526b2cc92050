//! The root's side of lending, for one version: who has idle pollers, and who needs them. Does no I/O.

use std::collections::BTreeMap;

use outlast_store::NodeId;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::{Loan, Order, Report};
use crate::Outcome;
use crate::poller_group::PollerGroup;

/// Up to this many, a node lends half of its idle pollers though fewer tasks wait. Those to spare let the borrower
/// start its next tasks in their own commits.
const GENEROUS_LOAN_MAX: usize = 8;

/// Knows a partition for as long as its latest report is unanswered.
#[derive(Default)]
pub struct Broker {
    partitions: BTreeMap<NodeId, Reported>,
}

struct Reported {
    is_opening: bool,
    is_yielding: bool,
    idle_pollers: usize,
    held_tasks: usize,
    /// Since the report.
    pollers_sent: usize,
    waiting_since: Instant,
    reply: oneshot::Sender<Order>,
}

impl Reported {
    fn unserved_tasks(&self) -> usize {
        self.held_tasks.saturating_sub(self.pollers_sent)
    }

    /// The order that follows from the root's `demand` for pollers, unless the partition has had it.
    fn order_for(&self, demand: usize) -> Option<Order> {
        if demand > 0 {
            (!self.is_yielding || self.idle_pollers > 0).then_some(Order::Yield(demand))
        } else {
            (self.is_opening || self.is_yielding).then_some(Order::Open)
        }
    }
}

impl Broker {
    pub fn is_empty(&self) -> bool {
        self.partitions.is_empty()
    }

    pub fn receive(&mut self, node: NodeId, report: &Report, reply: oneshot::Sender<Order>) {
        let now = Instant::now();
        let reported = Reported {
            is_opening: report.is_opening,
            is_yielding: report.is_yielding,
            idle_pollers: report.idle_pollers,
            held_tasks: report.held_tasks,
            pollers_sent: 0,
            waiting_since: now.checked_sub(report.longest_wait).unwrap_or(now),
            reply,
        };
        self.partitions.insert(node, reported);
        for loan in &report.unfilled {
            if let Some(borrower) = self.partitions.get_mut(&loan.borrower) {
                borrower.pollers_sent = borrower.pollers_sent.saturating_sub(loan.pollers);
            }
        }
    }

    pub fn close_partitions(&mut self) {
        for partition in std::mem::take(&mut self.partitions).into_values() {
            _ = partition.reply.send(Order::Close);
        }
    }

    /// Gives the orders that are due. `demand` is how many pollers the root wants for itself.
    pub fn advance<D: Send>(&mut self, demand: usize, root_pollers: &mut PollerGroup<D>) {
        self.partitions.retain(|_, partition| !partition.reply.is_closed());
        while let Some((node, order)) =
            self.partitions.iter().find_map(|(node, partition)| Some((*node, partition.order_for(demand)?)))
        {
            self.give(node, order);
        }
        if demand > 0 {
            return;
        }
        for loan in self.share_out(root_pollers.pollers.len()) {
            root_pollers.send_away(loan.pollers, || Outcome::LendTo(loan.borrower));
        }
        while let Some((&lender, most_idle)) = self.partitions.iter().max_by_key(|(_, it)| it.idle_pollers) {
            let loans = self.share_out(most_idle.idle_pollers);
            if loans.is_empty() {
                return;
            }
            self.give(lender, Order::Lend(loans));
        }
    }

    fn give(&mut self, node: NodeId, order: Order) {
        if let Some(partition) = self.partitions.remove(&node) {
            // If the node has hung up, its next report says how things stand.
            _ = partition.reply.send(order);
        }
    }

    /// Those whose tasks have waited longest come first.
    fn share_out(&mut self, mut idle_pollers: usize) -> Vec<Loan> {
        let mut loans = Vec::new();
        while idle_pollers > 0
            && let Some((borrower, partition)) = self.longest_waiting()
        {
            let generous = (idle_pollers / 2).min(GENEROUS_LOAN_MAX);
            let pollers = partition.unserved_tasks().clamp(generous, idle_pollers);
            partition.pollers_sent += pollers;
            idle_pollers -= pollers;
            loans.push(Loan { borrower, pollers });
        }
        loans
    }

    fn longest_waiting(&mut self) -> Option<(NodeId, &mut Reported)> {
        let waiting = self.partitions.iter_mut().filter(|(_, partition)| partition.unserved_tasks() > 0);
        waiting.map(|(node, partition)| (*node, partition)).min_by_key(|(_, it)| it.waiting_since)
    }
}
