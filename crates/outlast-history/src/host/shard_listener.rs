//! What the node does when the cluster changes around it.

use std::sync::Arc;

use async_trait::async_trait;
use outlast_cluster::{Rollback, ShardListener};
use outlast_core::Result;

use super::Entities;
use crate::node::guard_namespaces;

#[async_trait]
impl ShardListener for Entities {
    async fn refresh(self: Arc<Self>) -> Result<()> {
        self.node().refresh_namespaces().await
    }

    fn on_rebalance(self: Arc<Self>) {
        self.node().on_rebalance();
    }

    async fn unload(self: Arc<Self>) {
        for service in self.services() {
            service.unload_lost_shards().await;
        }
        let node = self.node();
        if node.cluster.held().iter().next().is_none() {
            // A database that has gone back gives out row ids and versions a second time.
            node.row_ids.discard();
            node.registry.invalidate().await;
        }
    }

    async fn guard(self: Arc<Self>, rollback: Rollback) -> Result<()> {
        let node = self.node();
        guard_namespaces(&node.store, &node.committer, &*node.world, rollback).await
    }

    fn entropy(&self) -> u128 {
        self.node().world.entropy()
    }
}
