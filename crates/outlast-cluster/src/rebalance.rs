//! The loops that move shards: this node joins, takes and gives up shards, and evicts silent nodes.
//!
//! `member.rs` describes the protocol.

use std::convert::Infallible;
use std::sync::Arc;

use futures_util::future::join_all;
use outlast_core::{Result, Role, Shards};
use outlast_store::NodeId;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::probe::SilentMembers;
use crate::schema::{CheckLease, LeaseChecked, Rollback};
use crate::shard_map::{Node, ShardMap};
use crate::view::View;
use crate::{Cluster, Membership, RETRY, Request};

/// All that decides which of its shards a node keeps.
#[derive(PartialEq)]
struct Placement {
    candidates: [Vec<NodeId>; Role::ALL.len()],
    rollback: Option<i32>,
    shards: Vec<u8>,
}

impl Request for CheckLease {
    const METHOD: &str = "CheckLease";
    type Service = Cluster;
    type Reply = LeaseChecked;

    async fn serve(&self, cluster: &Arc<Cluster>) -> Result<LeaseChecked> {
        cluster.renew_now.notify_one();
        let serial = cluster.membership.as_ref().map_or(0, |membership| membership.leases().serial());
        Ok(LeaseChecked { is_held: cluster.is_in_touch(), serial })
    }
}

impl Cluster {
    /// Keeps this node's entry in the shard map, and the shards that it serves, true to each other.
    pub(crate) async fn keep_shards(
        &self,
        membership: &Membership,
        node: NodeId,
        mut views: watch::Receiver<Arc<View>>,
    ) -> Infallible {
        // The present view may be from before this lease.
        _ = views.changed().await;
        let mut last_placement = None;
        let mut is_reachable = false;
        let mut silent_members = SilentMembers::default();
        loop {
            let view = views.borrow_and_update().clone();
            let is_leaving = self.leaving.is_cancelled();
            let mut wanted = view.shard_map.clone();
            if let Some(entry) = wanted.node_mut(node) {
                let kept = self.shards_to_keep(&view.shard_map, entry, &mut last_placement);
                entry.shards = kept.bitmap().to_vec();
                entry.is_leaving = is_leaving;
                // Before the swap, which lets another node serve the rest.
                self.hold(membership, kept).await;
            } else if is_reachable || wanted.nodes.is_empty() {
                self.add_this_node(membership, node, &mut wanted);
            } else {
                is_reachable = self.probe(membership, &wanted.nodes, &mut silent_members).await;
                continue;
            }

            if wanted == view.shard_map && wanted.is_guard_due_from(node) {
                if let Err(error) = self.guard(wanted.rollback()).await {
                    tracing::error!(%error, "cannot record that the database has gone back");
                    sleep(2 * RETRY).await;
                    continue;
                }
                wanted.rollback = None;
            }
            if wanted != view.shard_map {
                self.swap(membership, view.version, wanted).await;
                continue;
            }
            tokio::select! {
                biased;
                _ = views.changed() => {}
                () = self.leaving.cancelled(), if !is_leaving => {}
            }
        }
    }

    fn add_this_node(&self, membership: &Membership, node: NodeId, shard_map: &mut ShardMap) {
        *self.obstacle.lock() = None;
        if shard_map.nodes.is_empty() {
            shard_map.credentials = membership.transport.new_credentials();
        }
        let term_ms = membership.term.as_millis() as u64;
        shard_map.nodes.push(Node { term_ms, ..Node::new(node, &membership.address, &membership.roles) });
    }

    /// Most versions of the shard map change nothing that bears on this node, and there are many shards to
    /// judge. So they are judged only if the placement differs from the `last` one.
    fn shards_to_keep(&self, shard_map: &ShardMap, entry: &Node, last: &mut Option<Placement>) -> Shards {
        let placement = Placement {
            candidates: shard_map.candidates(),
            rollback: shard_map.rollback,
            shards: entry.shards.clone(),
        };
        let kept = if last.as_ref() == Some(&placement) { self.held() } else { shard_map.kept_by(entry) };
        *last = Some(Placement { shards: kept.bitmap().to_vec(), ..placement });
        kept
    }

    /// Serves just these shards from now on. Returns when the others are unloaded.
    async fn hold(&self, membership: &Membership, shards: Shards) {
        let has_more = |these: &Shards, those: &Shards| {
            these.bitmap().iter().zip(those.bitmap()).any(|(these, those)| these & !those != 0)
        };
        if has_more(&shards, &self.held()) {
            membership.store.note_takeover();
        }
        let old = std::mem::replace(&mut self.lease.write().shards, shards.clone());
        if old != shards {
            self.on_rebalance();
        }
        if has_more(&old, &shards) {
            self.unload().await;
        }
    }

    /// Revokes each suspect's lease if it has still lapsed, and only then gives out the suspect's shards.
    pub(crate) async fn evict_dead_nodes(
        &self,
        membership: &Membership,
        mut suspects: watch::Receiver<Vec<NodeId>>,
    ) -> Infallible {
        let check_lease = async |node: &NodeId| {
            timeout(membership.renewal_interval() / 4, self.ask_node(*node, &CheckLease {})).await.ok()?.ok()
        };
        loop {
            _ = suspects.changed().await;
            let suspects = suspects.borrow_and_update().clone();
            let answers = join_all(suspects.iter().map(&check_lease)).await;
            for (node, answer) in suspects.into_iter().zip(answers) {
                // After a failure the node is still a suspect at the next renewal.
                _ = self.evict(membership, node, answer).await;
            }
        }
    }

    /// `answer` is the node's own, if it has given one. A lease may seem to have lapsed only because the database
    /// has gone back, and then the node's shards must not be served before that is known.
    async fn evict(&self, membership: &Membership, node: NodeId, answer: Option<LeaseChecked>) -> Result<()> {
        let (leases, only_if_lapsed) = (membership.leases(), true);
        if answer.is_some_and(|answer| answer.is_held) || !leases.revoke(node, only_if_lapsed).await? {
            return Ok(());
        }
        let Some(address) = self.view().shard_map.node(node).map(|node| node.address.clone()) else {
            return Ok(());
        };
        let has_lost_commits = match answer {
            Some(LeaseChecked { serial, .. }) => leases.has_lost_commits(node, serial).await?,
            None => false,
        };
        tracing::warn!(?address, "a node has gone silent, so its shards go to the others");
        if has_lost_commits {
            tracing::error!(
                "the database has lost commits that it acknowledged, so workers are made to replay"
            );
        }
        let remove = |shard_map: &mut ShardMap| {
            shard_map.remove(node);
            if has_lost_commits {
                shard_map.note(Rollback::Failover);
            }
        };
        self.amend(membership, remove).await;
        Ok(())
    }
}
