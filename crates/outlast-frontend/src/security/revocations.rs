//! Makes a revocation hold on every cluster that this one has been told of, and after a store loses commits.
//!
//! Revocations only ever merge, so it does no harm to send them twice, late or in a circle.
//!
//! - Each node exchanges all revocations with each peer: as it starts, when they change, and once a minute for
//!   a peer that has been restored. Clients' calls wait for the first exchange, or for it to fail.
//! - Each node remembers the revocations that it has seen, and writes back any that its store has lost.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use outlast_cluster::{Request, Routed};
use outlast_core::access::Revocations;
use outlast_core::{Error, Result, Shard};
use outlast_history::{Engine, Namespaces, Node};
use outlast_proto::access::Credential;
use outlast_system::System;
use outlast_system::replication::Replicator;
use parking_lot::RwLock;
use prost::Message;
use tokio::sync::SetOnce;
use tokio::time::{sleep, timeout};

use crate::schema::{StoreRevocations, SyncRevocationsRequest, SyncRevocationsResponse};

const EXCHANGE_TIMEOUT: Duration = Duration::from_secs(3);
const EXCHANGE_PERIOD: Duration = Duration::from_secs(60);
const RETRY_PAUSE: Duration = Duration::from_secs(1);

outlast_proto::own_requests!(SyncRevocationsRequest);

/// What came of an exchange with every peer.
#[derive(Default)]
pub struct Exchange {
    /// For each peer with which it failed: the name, and the cause.
    pub failures: Vec<String>,
    pub peers_with_namesake: Vec<String>,
    has_unreachable_peer: bool,
}

impl Exchange {
    /// A peer that is down must hear soon after it is back. One that refuses waits for its operator, and each
    /// try costs a new connection.
    fn pause_after(&self, last_pause: Duration) -> Duration {
        if self.has_unreachable_peer {
            RETRY_PAUSE
        } else if self.failures.is_empty() {
            EXCHANGE_PERIOD
        } else {
            (last_pause * 2).clamp(RETRY_PAUSE, EXCHANGE_PERIOD)
        }
    }
}

pub struct RevocationSync {
    node: Arc<Node>,
    namespaces: Arc<Namespaces>,
    replicator: Arc<Replicator>,
    first_exchange: SetOnce<()>,
    /// All that the store has held since this node started.
    seen: RwLock<Revocations>,
}

impl RevocationSync {
    pub fn new(engine: &Engine, system: &System) -> Arc<Self> {
        let sync = Arc::new(Self {
            node: engine.node.clone(),
            namespaces: engine.namespaces.clone(),
            replicator: system.replicator.clone(),
            first_exchange: SetOnce::new(),
            seen: RwLock::default(),
        });
        sync.node.cluster.register::<StoreRevocations>(&sync.namespaces);
        sync
    }

    pub fn start(self: &Arc<Self>) {
        self.node.supervisor.spawn(self.clone().register_cluster());
        self.node.supervisor.spawn(self.clone().keep_exchanging());
        self.node.supervisor.spawn(self.clone().keep_restoring());
    }

    pub async fn await_first_exchange(&self) {
        self.first_exchange.wait().await;
    }

    /// This holds even while the store lacks the revocation.
    pub fn has_seen_revoked(&self, credential: &Credential) -> bool {
        self.seen.read().covers(credential)
    }

    fn stored(&self) -> Revocations {
        self.node.registry.snapshot().credentials().revocations().clone()
    }

    async fn store(&self, revocations: Revocations) -> Result<()> {
        // Nearly always nothing is new, and a change would be announced to every node.
        if self.node.registry.snapshot().credentials().revocations().includes(&revocations) {
            return Ok(());
        }
        self.node.cluster.ask(&self.namespaces, &StoreRevocations { revocations }).await?;
        tracing::info!("stored revocations that this cluster lacked");
        Ok(())
    }

    pub async fn answer_peer(
        &self,
        request: SyncRevocationsRequest,
        first_key: Option<&Credential>,
    ) -> Result<SyncRevocationsResponse> {
        self.store(request.revocations.clone()).await?;
        let credentials = self.node.registry.snapshot().credentials().list(first_key);
        let has_namesake =
            credentials.iter().any(|it| it.name == request.name && !request.revocations.covers(it));
        Ok(SyncRevocationsResponse { revocations: self.stored(), has_namesake })
    }

    pub async fn exchange_with_peers(&self, revoked_name: &str) -> Exchange {
        let registry = self.node.registry.snapshot();
        let exchanges = registry.cluster().peers.keys().map(|peer| async move {
            let exchanged = timeout(EXCHANGE_TIMEOUT, self.exchange_with(peer, revoked_name)).await;
            (peer, exchanged.unwrap_or_else(|_| Err(Error::Unavailable("it does not answer".into()))))
        });
        let mut exchange = Exchange::default();
        for (peer, outcome) in join_all(exchanges).await {
            match outcome {
                Ok(has_namesake) => exchange.peers_with_namesake.extend(has_namesake.then(|| peer.clone())),
                Err(error) => {
                    exchange.has_unreachable_peer |= matches!(error, Error::Unavailable(_));
                    exchange.failures.push(format!("{peer}: {error}"));
                }
            }
        }
        exchange
    }

    /// Returns whether the peer still has a key of that name.
    async fn exchange_with(&self, peer: &str, name: &str) -> Result<bool> {
        let path = outlast_proto::path::<SyncRevocationsRequest>();
        let request =
            SyncRevocationsRequest { revocations: self.stored(), name: name.to_owned() }.encode_to_vec();
        let response = self.replicator.relay(peer, &path, Vec::new(), request.into()).await?;
        let response = SyncRevocationsResponse::decode(response)
            .map_err(|error| Error::Unavailable(format!("it is not understood: {error}")))?;
        self.store(response.revocations).await?;
        Ok(response.has_namesake)
    }

    async fn keep_exchanging(self: Arc<Self>) {
        let mut was_failing = false;
        let mut pause = Duration::ZERO;
        loop {
            let before = self.node.registry.snapshot();
            let exchange = self.exchange_with_peers("").await;
            // Only the first time sets it.
            _ = self.first_exchange.set(());
            let is_failing = !exchange.failures.is_empty();
            if is_failing && !was_failing {
                tracing::warn!(failures = ?exchange.failures, "cannot exchange revocations with every other cluster");
            }
            pause = exchange.pause_after(if was_failing { pause } else { Duration::ZERO });
            was_failing = is_failing;
            let has_changed = || {
                let now = self.node.registry.snapshot();
                now.cluster().peers != before.cluster().peers
                    || now.credentials().revocations() != before.credentials().revocations()
            };
            _ = timeout(pause, self.node.registry.wait_until(has_changed)).await;
        }
    }

    /// A restore suspends the first key by a note in the cluster's registration, which is made on first use.
    async fn register_cluster(self: Arc<Self>) {
        while self.node.registry.snapshot().cluster().id().is_empty() {
            _ = self.node.cluster.ask(&self.namespaces, &StoreRevocations::default()).await;
            sleep(RETRY_PAUSE).await;
        }
    }

    async fn keep_restoring(self: Arc<Self>) {
        loop {
            self.seen.write().merge(&self.stored());
            let seen = self.seen.read().clone();
            if let Err(error) = self.store(seen.clone()).await {
                tracing::error!(%error, "cannot write back revocations that the store has lost");
                sleep(RETRY_PAUSE).await;
                continue;
            }
            self.node
                .registry
                .wait_until(|| *self.node.registry.snapshot().credentials().revocations() != seen)
                .await;
        }
    }
}

impl Routed for StoreRevocations {
    fn shard(&self) -> Shard {
        Namespaces::cluster_shard()
    }
}

impl Request for StoreRevocations {
    const METHOD: &str = "StoreRevocations";
    type Service = Namespaces;
    type Reply = ();

    async fn serve(&self, namespaces: &Arc<Namespaces>) -> Result<()> {
        let edit = namespaces.edit_cluster(|_, cluster| {
            cluster.credentials.apply(&self.revocations);
            Ok(())
        });
        edit.await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_peer_that_refuses_is_tried_ever_less_often() {
        let pauses = |has_unreachable_peer| {
            let exchange =
                Exchange { failures: vec!["west".into()], has_unreachable_peer, ..Default::default() };
            let pauses =
                std::iter::successors(Some(Duration::ZERO), |last| Some(exchange.pause_after(*last)));
            Vec::from_iter(pauses.skip(1).take(8).map(|pause| pause.as_secs()))
        };
        assert_eq!(pauses(false), [1, 2, 4, 8, 16, 32, 60, 60]);
        assert_eq!(pauses(true), [1; 8]);
    }
}
