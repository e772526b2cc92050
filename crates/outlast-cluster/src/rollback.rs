//! A database that has gone back in time, as a promoted replica or a restored backup may have.
//!
//! Nodes and workers may remember commits that it lacks. So no run takes a step until the nodes have forgotten
//! them, and every namespace has the guard that makes workers replay.
//!
//! # Noticing
//!
//! The shard map names the database that it was written on, so even a node that has just started sees a failover.
//! A database that goes back under the same identity is noticed by a node that stays up: it lacks one of that
//! node's commits, or has an older shard map. If that node is slow to notice, whoever evicts it asks how far its
//! commits had got. For all else there is [`report_restore`].
//!
//! # The sequence
//!
//! 1. A node that notices drops all that it holds, takes a new lease, and sets the shard map's `rollback`.
//! 2. While that is set, each node gives up its shards, and a silent one is evicted as usual.
//! 3. When nobody has a shard, the shard map's first node writes the guard, and then clears `rollback`.
//! 4. That moves the shard map's version, so each node reads the namespaces again before it serves a shard.
//!
//! If the first node dies in step 3, its lease is revoked before another is first, and the guard is written again.

use std::time::Duration;

use outlast_core::{Error, Result, Shard};
use outlast_store::{Leases, NodeId};
use tokio::time::sleep;

pub use crate::schema::Rollback;
use crate::shard_map::ShardMap;
use crate::{Cluster, Membership, NO_VERSION, RETRY, within};

/// Of the lease that [`report_restore`] takes, since only a renewal brings the shard map.
const REPORT_TERM: Duration = Duration::from_secs(60);

/// A lease that this node has stopped using.
#[derive(Clone, Copy)]
pub struct LastLease {
    node: NodeId,
    has_lost_commits: bool,
}

impl LastLease {
    /// Must come before the store takes another lease.
    pub async fn of(membership: &Membership, node: NodeId) -> Self {
        let leases = membership.leases();
        loop {
            match within(membership.term, leases.has_lost_commits(node, leases.serial())).await {
                Ok(has_lost_commits) => return Self { node, has_lost_commits },
                Err(_) => sleep(2 * RETRY).await,
            }
        }
    }
}

impl ShardMap {
    pub(crate) fn note(&mut self, rollback: Rollback) {
        self.rollback = self.rollback.max(Some(rollback.into()));
    }

    /// Whether it is time for step 3, and `node` is to do it.
    pub fn is_guard_due_from(&self, node: NodeId) -> bool {
        self.rollback.is_some()
            && self.nodes.first().is_some_and(|first| first.id == node)
            && self.nodes.iter().all(|node| Shard::all_in(&node.shards).next().is_none())
    }
}

/// Renews a lease that has just been taken, and gives the shard map's version and the shard map.
async fn read_shard_map(leases: &dyn Leases, node: NodeId, term: Duration) -> Result<(i64, ShardMap)> {
    let Some(status) = leases.renew(node, term, NO_VERSION).await? else {
        return Err(Error::Unavailable("a new lease has been revoked".into()));
    };
    Ok((status.version, ShardMap::of(&status)?))
}

impl Cluster {
    /// Waits while a restore has been reported, and this node has yet to read the guard that follows from it.
    pub async fn await_restore_guard(&self) {
        let is_due = |shard_map: &ShardMap| shard_map.rollback == Some(Rollback::Restore.into());
        if is_due(&self.view().shard_map) {
            _ = self.view.subscribe().wait_for(|view| !is_due(&view.shard_map)).await;
        }
    }

    /// Does step 1 if it is due, and takes the last lease out of the shard map. `database` is the new lease's.
    pub(crate) async fn check_for_rollback(
        &self,
        membership: &Membership,
        node: NodeId,
        database: &str,
        last_lease: Option<LastLease>,
    ) -> Result<()> {
        let leases = membership.leases();
        let mut revoked = None;
        if let Some(last) = last_lease
            && leases.revoke(last.node, false).await?
        {
            revoked = Some(last.node);
        }
        loop {
            let (version, stored) = read_shard_map(leases, node, membership.term).await?;
            let is_another_database = !stored.database.is_empty() && stored.database != database;
            let is_behind =
                version < self.view().version || last_lease.is_some_and(|last| last.has_lost_commits);

            let mut shard_map = ShardMap { database: database.to_owned(), ..stored.clone() };
            let is_restored = leases.shows_restore(&stored.database, database);
            if is_restored {
                shard_map.note(Rollback::Restore);
            } else if is_behind || is_another_database {
                shard_map.note(Rollback::Failover);
            }
            if let Some(revoked) = revoked {
                shard_map.remove(revoked);
            }
            shard_map.assign_free_shards();
            if shard_map != stored && !shard_map.swap_in(leases, version).await? {
                continue;
            }
            if is_restored {
                tracing::error!(
                    "a dump has been restored, which has lost commits, so workers are made to replay and any keys \
                     are suspended"
                );
            } else if is_behind {
                tracing::error!(
                    "the database has lost commits that it acknowledged, so workers are made to replay"
                );
            } else if is_another_database {
                tracing::error!(
                    was = stored.database,
                    is = database,
                    "another database has taken over, and may have lost commits, so workers are made to replay"
                );
            }
            return Ok(());
        }
    }
}

/// Does step 1 for an operator. The nodes act on it at their next renewal, or when they start.
/// `node` is any random id.
pub async fn report_restore(leases: &dyn Leases, node: NodeId) -> Result<()> {
    leases.take(node, REPORT_TERM).await?;
    loop {
        let (version, mut shard_map) = read_shard_map(leases, node, REPORT_TERM).await?;
        shard_map.note(Rollback::Restore);
        if shard_map.swap_in(leases, version).await? {
            leases.revoke(node, false).await?;
            return Ok(());
        }
    }
}
