//! Lets workflows reach the namespaces and Nexus endpoints of another cluster, so that a failover parts none of them.
//!
//! Clusters that share a namespace send each other their catalogs, by which commands resolve names. What is then
//! sent to those names crosses the link.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::join_all;
use outlast_core::replication::Catalog;
use outlast_core::{Error, NamespaceKey, Result, Role};
use outlast_history::{Peers, RelayRequest, RelayResponse, Workflows};
use prost::Message;
use tokio::time::sleep;

use super::link::{HEARTBEAT_WAIT, INVALID_ARGUMENT, Identity, NOT_FOUND};
use super::{BEAT, Replicator};

/// For a letter. A Nexus call has its own timeout, after which its caller hangs up.
const LETTER_WAIT: Duration = Duration::from_secs(10);

outlast_proto::own_requests!(RelayMessageRequest, ShareCatalogRequest);

#[derive(Clone, PartialEq, Message)]
pub struct RelayMessageRequest {
    #[prost(message, required, tag = 1)]
    from: Identity,
    #[prost(message, required, tag = 2)]
    request: RelayRequest,
}

#[derive(Clone, PartialEq, Message)]
pub struct ShareCatalogRequest {
    #[prost(message, required, tag = 1)]
    from: Identity,
    #[prost(message, required, tag = 2)]
    catalog: Catalog,
}

#[async_trait]
impl Peers for Replicator {
    async fn send(&self, peer: &str, request: RelayRequest) -> Result<RelayResponse> {
        let wait = LETTER_WAIT.max(Duration::from_millis(self.node.limits.nexus_attempt_ms as u64));
        let request = RelayMessageRequest { from: self.identity(), request };
        let answer = self.call(&self.peer(peer)?.address, &request, wait).await;
        // These two are what a callback is refused with for good.
        answer.map_err(|error| match error {
            Error::Relayed(status) if status.code == INVALID_ARGUMENT => Error::Invalid(status.message),
            Error::Relayed(status) if status.code == NOT_FOUND => Error::NotFound(status.message),
            other => Error::Unavailable(format!("the cluster {peer:?} cannot be asked: {other}")),
        })
    }
}

impl Replicator {
    pub async fn take_message(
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
            BTreeSet::from_iter(registry.iter().filter_map(|it| Some(it.replicated()?.peer.clone())))
        };
        loop {
            self.node.registry.wait_until(|| !peers().is_empty()).await;
            if self.node.cluster.holds(NamespaceKey::ROOT.shard(Role::Worker)) {
                // Each namespace's own status shows a link that is down.
                join_all(peers().iter().map(|peer| self.share_catalog(peer))).await;
            }
            sleep(BEAT).await;
        }
    }

    pub(super) async fn share_catalog(&self, peer: &str) -> Result<()> {
        let request =
            ShareCatalogRequest { from: self.identity(), catalog: self.node.registry.snapshot().catalog() };
        self.ask(peer, &request, HEARTBEAT_WAIT).await
    }

    pub async fn take_catalog(
        self: &Arc<Self>,
        ShareCatalogRequest { from, catalog }: ShareCatalogRequest,
    ) -> Result<()> {
        self.admit(&from).await?;
        // Nearly always there is no news, and a change would be announced to every node.
        if self
            .node
            .registry
            .snapshot()
            .cluster()
            .peers
            .get(&from.name)
            .is_some_and(|it| it.catalog == catalog)
        {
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
