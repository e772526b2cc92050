//! Leases and shard moves: a node's life in a cluster, from joining to leaving.
//!
//! Nodes agree through two things in the database. The *shard map* lists the nodes and their shards, and
//! changes only by compare-and-swap on its version. A *lease* lasts for one term unless it is renewed. It has
//! a random id, which is also its node's id, and every commit names it. Calls between nodes only make them
//! read the shard map sooner.
//!
//! # The invariant
//!
//! At most one node at a time serves a shard, and by the time it loads anything, every commit of the shard's
//! earlier owners has landed or never will. So what a node has cached for its shards is true.
//!
//! A node is given only shards that nobody has, and a shard is taken from a node in only two ways:
//!
//! - **By the node itself,** after it has stopped serving the shard and its commits for it have ended. The
//!   database does not check this, since it fences a whole lease and not one shard.
//! - **After the node's lease is revoked.** Revoking waits for the commit under way, and bars all later ones.
//!   Others revoke a lease only once it has lapsed by the database's clock. The node stops serving earlier, at
//!   nine tenths of a term after it *asked* for its last renewal, by either of its own clocks (`lease.rs`).
//!
//! Commits are fenced whatever the clocks do. Answers from memory also need the node's clocks to run no more
//! than a tenth slower than the database's. All of it assumes that the database keeps its commits;
//! `rollback.rs` has what happens if it does not.
//!
//! # The sequence
//!
//! Joining ([`Cluster::run`]):
//!
//! 1. The node takes a new lease, looks for a rollback, and drops all that it has cached.
//! 2. It renews the lease five times a term (`renewal.rs`). If the shard map's version has moved, it reads the
//!    map and has its [`ShardListener`](crate::ShardListener) refresh before it counts on the renewal.
//! 3. Once a member has dialled it back (`probe.rs`), it adds itself to the shard map. Every swap also gives
//!    each free shard to the node that should have it.
//!
//! Moving a shard to the node that should have it (`rebalance.rs`):
//!
//! 4. The old owner stops serving the shard. New steps fail with `NotOwner`, and their calls wait.
//! 5. The old owner unloads the shard, which waits for its commits, even one that is in doubt.
//! 6. One swap takes the shard from the old owner and gives it to the new owner.
//! 7. The new owner reads that version, and serves the shard. Its store applies the logs before it loads anything.
//!
//! Evicting a silent node (`rebalance.rs`):
//!
//! 8. Any other node sees that the lease has lapsed, and revokes it unless it has just been renewed, or its
//!    node answers that it still counts on it.
//! 9. One swap removes the silent node and gives out its shards. Step 7 follows.
//!
//! Leaving: [`Cluster::hand_over`] marks the node as wanting no shards, so steps 4 to 7 move them.
//! [`Cluster::depart`] then removes the node from the shard map, and revokes its lease.
//!
//! # Crashes
//!
//! | What happens | What follows |
//! |---|---|
//! | A node dies before step 3, or between the two parts of `depart`. | It has no shards. Its lease lapses, and step 8 removes it. |
//! | A member dies, even in steps 4 or 5. | The shard map still gives it the shards. They wait for its lease to lapse, and steps 8 and 9 move them. |
//! | The answer to a swap is lost. | The node goes on not serving what it gave up, and swaps from the same version until it reads a newer one. That version shows whether the swap landed, and a late swap cannot land on it. |
//! | The new owner dies before step 7. | It is evicted like any member. |
//! | The evicting node dies between steps 8 and 9. | The others find a member with no lease, and do step 9. |
//! | A node is paused, or cut off from the database. | It stops serving by its own clocks. If its lease is still there when it returns, it renews and keeps its shards. If not, its commits are refused, and it starts at step 1 with a new id. |
//! | A node can renew, but cannot read the shard map or refresh. | It stops serving, and after a term lets its lease lapse, so that others get its shards. |
//! | The database is away for longer than a term. | Every node stops serving. Afterwards each waits for two renewals before step 8, so those that return in that time keep their shards. |

use std::sync::Arc;

use outlast_core::{Result, Shards};
use outlast_store::NodeId;
use tokio::sync::watch;
use tokio::time::sleep;

use crate::lease::Lease;
use crate::rollback::LastLease;
use crate::shard_map::ShardMap;
use crate::view::View;
use crate::{Cluster, Membership, NO_VERSION, within};

impl Cluster {
    /// Takes part until the future is dropped. A node that has lost its lease forgets all, and joins as a new
    /// node.
    pub async fn run(self: Arc<Self>) {
        let Some(membership) = &self.membership else { return };
        let mut last_lease = None;
        while let Some(node) = self.new_node_id() {
            let Some(database) = self.begin_lease(membership, node, last_lease).await else {
                sleep(membership.renewal_interval()).await;
                continue;
            };
            self.serve_lease(membership, node, &database).await;
            *self.lease.write() = Lease::new(node, Shards::none());
            self.unload().await;
            if self.leaving.is_cancelled() {
                return;
            }
            tracing::warn!("this node has lost its lease, and joins the cluster afresh");
            last_lease = Some(LastLease::of(membership, node).await);
        }
    }

    /// Gives nothing once the server has stopped.
    fn new_node_id(&self) -> Option<NodeId> {
        Some(self.shard_listener()?.entropy() as NodeId & NodeId::MAX)
    }

    /// Step 1. Gives the database's identity, or logs why it cannot.
    async fn begin_lease(
        &self,
        membership: &Membership,
        node: NodeId,
        last_lease: Option<LastLease>,
    ) -> Option<String> {
        let database = membership
            .store
            .take_lease(node, membership.term)
            .await
            .inspect_err(|error| tracing::error!(%error, "cannot take a lease"))
            .ok()?;
        *self.lease.write() = Lease::new(node, Shards::none());
        within(membership.term, self.check_for_rollback(membership, node, &database, last_lease))
            .await
            .inspect_err(|error| tracing::error!(%error, "cannot join the cluster"))
            .ok()?;
        // What was read before may have come from another database.
        self.unload().await;
        Some(database)
    }

    /// Returns when the lease is lost. The loops run side by side, so that neither a slow unload nor a slow
    /// revocation delays a renewal.
    async fn serve_lease(&self, membership: &Membership, node: NodeId, database: &str) {
        let (report_suspects, suspects) = watch::channel(Vec::new());
        let views = self.view.subscribe();
        tokio::select! {
            biased;
            () = self.keep_lease(membership, node, database, report_suspects) => {}
            never = self.keep_shards(membership, node, views) => match never {},
            never = self.evict_dead_nodes(membership, suspects) => match never {},
        }
    }

    /// Begins to leave. Returns when the other nodes have all the shards that they can take.
    pub async fn hand_over(&self) {
        self.leaving.cancel();
        if self.is_alone() {
            return;
        }
        let is_done = |view: &Arc<View>| match view.shard_map.node(self.id()) {
            Some(node) => node.is_leaving && view.shard_map.kept_by(node).bitmap() == node.shards,
            None => true,
        };
        _ = self.view.subscribe().wait_for(is_done).await;
    }

    /// Leaves at once, which spares the others the wait for this node's lease to lapse. [`Self::run`] must have
    /// been dropped, and no commit may be under way.
    pub async fn depart(&self) -> Result<()> {
        let Some(membership) = &self.membership else { return Ok(()) };
        let leases = membership.leases();
        let node = self.id();
        self.lease.write().shards = Shards::none();
        while let Some(status) = leases.renew(node, membership.term, NO_VERSION).await? {
            let mut shard_map = ShardMap::of(&status)?;
            shard_map.remove(node);
            shard_map.assign_free_shards();
            if shard_map.swap_in(leases, status.version).await? {
                self.adopt(status.version + 1, shard_map.clone());
                leases.revoke(node, false).await?;
                self.notify_nodes_of(&shard_map).await;
                break;
            }
        }
        Ok(())
    }
}
