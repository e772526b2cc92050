//! Checks, in debug builds, that a request or a call touches only the shard that it has declared.
//!
//! Work that touched a second shard would pass every test on one node, and fail wherever the two shards are apart.

use outlast_core::Shard;

/// The shards that a piece of work may [require](crate::Cluster::require), as each of its steps does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    NoShard,
    Only(Shard),
    AnyShard,
}

tokio::task_local! {
    static SCOPE: Scope;
}

impl Scope {
    /// Holds `work` to this scope. A request that `work` makes has a scope of its own.
    pub fn confine<Work: Future>(self, work: Work) -> impl Future<Output = Work::Output> {
        #[cfg(debug_assertions)]
        let work = SCOPE.scope(self, work);
        work
    }

    pub(crate) fn assert_allows(shard: Shard) {
        // Work in the background has no scope.
        let scope = SCOPE.try_with(|scope| *scope).unwrap_or(Self::AnyShard);
        assert!(
            scope == Self::AnyShard || scope == Self::Only(shard),
            "work that has declared {scope:?} needs {shard:?}"
        );
    }
}

#[cfg(all(test, debug_assertions))]
mod tests {
    use super::*;
    use crate::Cluster;

    async fn require(shard: u16) {
        Cluster::alone().require(Shard(shard)).unwrap();
    }

    #[tokio::test]
    #[should_panic(expected = "declared Only(Shard(1)) needs Shard(3)")]
    async fn work_may_touch_only_its_own_shard() {
        let work = async {
            Scope::Only(Shard(2)).confine(require(2)).await;
            require(1).await;
            require(3).await;
        };
        Scope::Only(Shard(1)).confine(work).await;
    }

    #[tokio::test]
    #[should_panic(expected = "declared NoShard needs Shard(1)")]
    async fn work_for_any_node_may_touch_no_shard() {
        Scope::NoShard.confine(require(1)).await;
    }
}
