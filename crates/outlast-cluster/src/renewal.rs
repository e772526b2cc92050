//! The loop that renews this node's lease, reads the shard map, and notices silent nodes.
//!
//! It waits for nothing but the store. `member.rs` describes the protocol.

use std::time::Duration;

use outlast_core::Result;
use outlast_store::{LeaseStatus, NodeId};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use crate::shard_map::ShardMap;
use crate::{Cluster, Membership, NO_VERSION, RETRY, within};

impl Membership {
    pub(crate) fn renewal_interval(&self) -> Duration {
        self.term / 5
    }

    /// How long the node counts on a renewal. The margin is for clocks that run at different rates.
    fn trusted_term(&self) -> Duration {
        self.term * 9 / 10
    }

    /// Gives nothing if the lease is lost, or if the database is no longer the one named.
    async fn renew(&self, node: NodeId, database: &str, known_version: i64) -> Result<Option<LeaseStatus>> {
        let status = self.leases().renew(node, self.term, known_version).await?;
        let is_same_database = self.leases().identity().await? == database;
        Ok(status.filter(|_| is_same_database))
    }
}

impl Cluster {
    /// Returns when the lease is lost, or the database may have gone back.
    pub(crate) async fn keep_lease(
        &self,
        membership: &Membership,
        node: NodeId,
        database: &str,
        suspects: watch::Sender<Vec<NodeId>>,
    ) {
        let term = membership.term;
        // Of the shard map. A failed renewal makes this node forget the known version, but not the highest.
        let mut known_version = NO_VERSION;
        let mut highest_version = NO_VERSION;
        let mut healthy_since = Instant::now();
        let mut unreadable_since = None;
        let mut has_joined = false;
        loop {
            // Before the request, since the database may begin the term at any moment after this.
            let asked_at = Instant::now();
            let asked_by_clock = (membership.clock)();
            let status = match within(term, membership.renew(node, database, known_version)).await {
                Ok(Some(status)) if status.version >= highest_version => status,
                Ok(_) => return,
                Err(error) => {
                    if self.is_in_touch() {
                        tracing::warn!(%error, "cannot renew this node's lease in the database");
                    }
                    sleep(2 * RETRY).await;
                    healthy_since = Instant::now();
                    // A database that comes back without its last commits gives their versions out again.
                    known_version = NO_VERSION;
                    continue;
                }
            };

            if status.version != known_version
                && let Err(error) = within(term, self.read_shard_map(membership, &status)).await
            {
                if unreadable_since.get_or_insert(asked_at).elapsed() > term {
                    // To go on renewing would keep shards that this node cannot serve.
                    tracing::error!(%error, "this node cannot read the database, so it lets its lease lapse");
                    sleep(2 * term).await;
                } else {
                    sleep(2 * RETRY).await;
                }
                healthy_since = Instant::now();
                continue;
            }
            known_version = status.version;
            highest_version = status.version;
            unreadable_since = None;

            let is_listed = self.has_node(node);
            let is_evicted = has_joined && !is_listed;
            if is_evicted || self.view().shard_map.database != database {
                return;
            }
            if is_listed {
                has_joined = true;
                let was_in_touch = self.is_in_touch();
                self.lease.write().renew(asked_at, asked_by_clock, membership.trusted_term());
                if !was_in_touch {
                    healthy_since = asked_at;
                    self.on_rebalance();
                }
            }

            // After an outage of the database every lease has lapsed, and each gets time to be renewed.
            if healthy_since.elapsed() >= 2 * membership.renewal_interval() {
                suspects.send_replace(self.silent_nodes(&status, node));
            }
            _ = timeout(membership.renewal_interval(), self.renew_now.notified()).await;
        }
    }

    /// The listener refreshes first, so that whoever sees the new version also sees what it announces.
    async fn read_shard_map(&self, membership: &Membership, status: &LeaseStatus) -> Result<()> {
        let shard_map = ShardMap::of(status)?;
        if !shard_map.nodes.is_empty() {
            membership.transport.use_credentials(&shard_map.credentials)?;
        }
        self.refresh().await?;
        self.adopt(status.version, shard_map);
        Ok(())
    }

    /// The other nodes that are in the shard map with no lease, or whose lease has lapsed.
    fn silent_nodes(&self, status: &LeaseStatus, this_node: NodeId) -> Vec<NodeId> {
        let view = self.view();
        let has_lease = |node: &NodeId| status.live.contains(node) || status.lapsed.contains(node);
        let without_lease = view.node_signals.keys().filter(|node| !has_lease(node));
        without_lease.chain(&status.lapsed).copied().filter(|node| *node != this_node).collect()
    }
}
