//! Lets workflows reach the namespaces and Nexus endpoints of another cluster, so that a failover separates
//! none of them.
//!
//! Clusters that share a namespace send each other their catalogs, by which commands resolve names. What is then
//! sent to those names crosses the link.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::join_all;
use outlast_core::replication::Peer;
use outlast_core::{Error, NamespaceKey, Result, Role};
use outlast_history::{Peers, RelayRequest, RelayResponse, Workflows};
use tokio::time::sleep;

use super::link::{HEARTBEAT_WAIT, INVALID_ARGUMENT, NOT_FOUND};
use super::{HEARTBEAT_EVERY, Replicator};
use crate::schema::{RelayMessageRequest, ShareCatalogRequest};

/// For a message from a run's outbox. A Nexus call has its own timeout, after which its caller hangs up.
const MESSAGE_WAIT: Duration = Duration::from_secs(10);

outlast_proto::own_requests!(RelayMessageRequest, ShareCatalogRequest);

#[async_trait]
impl Peers for Replicator {
    async fn send(&self, peer: &str, request: RelayRequest) -> Result<RelayResponse> {
        let wait = MESSAGE_WAIT.max(Duration::from_millis(self.node.limits.nexus_attempt_ms as u64));
        let request = RelayMessageRequest { from: self.identity(), request };
        let answer = self.call(&self.peer(peer)?.address, &request, wait).await;
        // Only these two codes refuse a callback for good. After any other, the sender tries again.
        answer.map_err(|error| match error {
            Error::Relayed(status) if status.code == INVALID_ARGUMENT => Error::Invalid(status.message),
            Error::Relayed(status) if status.code == NOT_FOUND => Error::NotFound(status.message),
            other => Error::Unavailable(format!("the cluster {peer:?} cannot be asked: {other}")),
        })
    }
}

impl Replicator {
    pub async fn receive_relayed(
        self: &Arc<Self>,
        workflows: &Arc<Workflows>,
        RelayMessageRequest { from, request }: RelayMessageRequest,
    ) -> Result<RelayResponse> {
        self.admit(&from).await?;
        workflows.serve_relayed(request).await
    }

    /// Never returns.
    pub(super) async fn share_catalogs(self: Arc<Self>) {
        let peers = || {
            let registry = self.node.registry.snapshot();
            BTreeSet::from_iter(
                registry.iter().filter_map(|namespace| Some(namespace.replicated()?.peer.clone())),
            )
        };
        loop {
            self.node.registry.wait_until(|| !peers().is_empty()).await;
            if self.node.cluster.holds(NamespaceKey::ROOT.shard(Role::Worker)) {
                // Each namespace's own status shows a link that is down.
                join_all(peers().iter().map(|peer| self.share_catalog(peer))).await;
            }
            sleep(HEARTBEAT_EVERY).await;
        }
    }

    pub(super) async fn share_catalog(&self, peer: &str) -> Result<()> {
        let request =
            ShareCatalogRequest { from: self.identity(), catalog: self.node.registry.snapshot().catalog() };
        self.ask(peer, &request, HEARTBEAT_WAIT).await
    }

    pub async fn receive_catalog(
        self: &Arc<Self>,
        ShareCatalogRequest { from, catalog }: ShareCatalogRequest,
    ) -> Result<()> {
        self.admit(&from).await?;
        // Nearly always the catalog is the same, and an edit would be announced to every node.
        let is_known = |peer: &Peer| peer.catalog == catalog;
        if self.node.registry.snapshot().cluster().peers.get(&from.name).is_some_and(is_known) {
            return Ok(());
        }
        let edit = self.namespaces.edit_cluster(|_, cluster| {
            if let Some(peer) = cluster.peers.get_mut(&from.name) {
                peer.catalog = catalog;
            }
            Ok(())
        });
        edit.await
    }
}
