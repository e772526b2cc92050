//! This node's copy of the shard map, and how the node changes the shard map and has others read it.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::join_all;
use outlast_core::{Error, Result};
use outlast_store::NodeId;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::shard_map::{Node, ShardMap};
use crate::{Cluster, Membership, RETRY};

/// The shard map, as this node last read it.
#[derive(Default)]
pub struct View {
    pub version: i64,
    pub shard_map: ShardMap,
    /// For each node in the shard map. They are passed on from one view to the next.
    pub node_signals: BTreeMap<NodeId, NodeSignals>,
}

#[derive(Clone, Default)]
pub struct NodeSignals {
    /// The node is shutting down, or gone.
    pub leaving: CancellationToken,
    /// The node is no longer in the shard map.
    pub gone: CancellationToken,
}

impl Cluster {
    /// Makes this version of the shard map the view.
    pub(crate) fn adopt(&self, version: i64, shard_map: ShardMap) {
        let old = self.view();
        let signals_of = |node: &Node| (node.id, old.node_signals.get(&node.id).cloned().unwrap_or_default());
        let node_signals = shard_map.nodes.iter().map(signals_of).collect();
        let new = Arc::new(View { version, shard_map, node_signals });
        self.view.send_replace(new.clone());
        for (id, signals) in old.node_signals.iter().chain(&new.node_signals) {
            let node = new.shard_map.node(*id);
            if node.is_none() {
                signals.gone.cancel();
            }
            if node.is_none_or(|node| node.is_leaving) {
                signals.leaving.cancel();
            }
        }
        if new.shard_map.nodes != old.shard_map.nodes {
            self.on_rebalance();
        }
    }

    /// Returns when the view is at least as new as `version`.
    pub(crate) async fn catch_up(&self, version: i64) -> Result<()> {
        let Some(membership) = &self.membership else { return Ok(()) };
        if self.view.borrow().version >= version {
            return Ok(());
        }
        let mut views = self.view.subscribe();
        self.renew_now.notify_one();
        let caught_up = views.wait_for(|view| view.version >= version);
        if timeout(membership.term, caught_up).await.is_err() {
            return Err(Error::Unavailable("a node cannot reach the database".into()));
        }
        Ok(())
    }

    /// Gives out the free shards, and stores the shard map in place of `version`. Returns whether that is known
    /// to have been done. Either way the view has moved on, if the store answers.
    pub(crate) async fn swap(&self, membership: &Membership, version: i64, mut shard_map: ShardMap) -> bool {
        shard_map.assign_free_shards();
        let Ok(is_swapped) = shard_map.swap_in(membership.leases(), version).await else {
            sleep(RETRY).await;
            return false;
        };
        let has_caught_up = self.catch_up(version + 1).await.is_ok();
        if is_swapped && has_caught_up {
            self.notify_nodes_of(&shard_map).await;
        }
        is_swapped
    }

    /// Has the nodes read the shard map now. Those that are slow to answer will do so at their next renewal.
    pub(crate) async fn notify_nodes_of(&self, shard_map: &ShardMap) {
        _ = timeout(RETRY, join_all(shard_map.nodes.iter().map(|node| self.ping(node.id)))).await;
    }

    /// Swaps until the change is made, and gives the version that has it.
    pub(crate) async fn amend(&self, membership: &Membership, change: impl Fn(&mut ShardMap)) -> i64 {
        loop {
            let view = self.view();
            let mut shard_map = view.shard_map.clone();
            change(&mut shard_map);
            if self.swap(membership, view.version, shard_map).await {
                return view.version + 1;
            }
        }
    }

    /// Has every node [refresh](crate::ShardListener::refresh), by moving the shard map's version.
    ///
    /// Returns when all have answered, or after the longest term of any node. By then a silent node has
    /// stopped serving, and it refreshes before it serves again.
    pub async fn announce(&self) {
        let Some(membership) = &self.membership else {
            while self.refresh().await.is_err() {
                sleep(RETRY).await;
            }
            return;
        };
        let version = self.amend(membership, |_| {}).await;
        let reach = async |node: NodeId| {
            while self.has_node(node) && self.ping(node).await.is_err() {
                sleep(RETRY).await;
            }
        };
        let reach_all = async {
            // A ping passes on this node's own version.
            while self.catch_up(version).await.is_err() {}
            join_all(self.nodes().iter().map(|node| reach(node.id))).await
        };
        let longest_term = self.view().shard_map.longest_term().max(membership.term);
        _ = timeout(longest_term, reach_all).await;
    }
}
