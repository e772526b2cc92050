//! What a store that many nodes share adds: leases, which fence commits, and one value to agree on.

use std::time::Duration;

use async_trait::async_trait;

use crate::Result;

/// Names one lease. It is random, and never used again once revoked.
pub type NodeId = i64;

/// How a cluster stands, as of a moment after a renewal was asked for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LeaseStatus {
    /// The leases that are within their term, by the database's clock.
    pub live: Vec<NodeId>,
    /// Those that are past it, and not yet revoked.
    pub lapsed: Vec<NodeId>,
    /// The shard map's version. It is zero before the first swap.
    pub version: i64,
    /// Left out if the caller knows this version already.
    pub shard_map: Option<Vec<u8>>,
}

/// The leases and the shard map. None of these methods waits behind this store's reads or searches.
#[async_trait]
pub trait Leases: Send + Sync {
    /// Takes a new lease, and gives the database's [identity](Self::identity). From now on this store's commits land
    /// only until `node` is revoked, and nothing that it writes to the tables lands on another database. The database
    /// ends a commit that is left idle for half of `term`. No commit may be under way.
    async fn take(&self, node: NodeId, term: Duration) -> Result<String>;

    /// Extends a lease, even one that has lapsed. Gives nothing if it has been revoked, or if the
    /// database has lost a commit that it acknowledged to this store.
    async fn renew(&self, node: NodeId, term: Duration, known_version: i64) -> Result<Option<LeaseStatus>>;

    /// How far the database has acknowledged the commits under this store's lease.
    fn serial(&self) -> i64;

    /// Whether the database lacks any of the commits that it acknowledged to a lease, up to its
    /// [serial](Self::serial). It can tell for 30 days after the lease is revoked, and from then on assumes so.
    async fn has_lost_commits(&self, node: NodeId, serial: i64) -> Result<bool>;

    /// Changes when a replica or a restored backup takes the database's place, and not when it restarts.
    async fn identity(&self) -> Result<String>;

    /// Whether a change from one identity to the other is sure to be a restore, and no failover.
    fn shows_restore(&self, _was: &str, _is: &str) -> bool {
        false
    }

    /// When each lease lapses, in microseconds of the database's clock. Each renewal moves it.
    async fn ends(&self) -> Result<Vec<(NodeId, i64)>>;

    /// Ends a lease, and returns whether it is gone: then each of its commits has landed, or never will.
    async fn revoke(&self, node: NodeId, only_if_lapsed: bool) -> Result<bool>;

    /// Stores the shard map if the stored one is still at `version`, which then rises by one. Returns whether
    /// it was.
    async fn swap_shard_map(&self, version: i64, shard_map: Vec<u8>) -> Result<bool>;
}
