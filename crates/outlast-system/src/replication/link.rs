//! The other clusters, and calls to them.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use outlast_core::namespace::Namespace;
use outlast_core::replication::Peer;
use outlast_core::{Error, Result, require, validate};
use outlast_proto::api::*;
use prost::{Message, Name};

use super::{BatchSizes, Replicator};
use crate::schema::Identity;

// gRPC status codes.
pub(super) const INVALID_ARGUMENT: i32 = 3;
pub(super) const NOT_FOUND: i32 = 5;
const UNAVAILABLE: i32 = 14;
const PEERS_MAX: usize = 64;
/// For a call that the peer answers at once.
pub(super) const HEARTBEAT_WAIT: Duration = Duration::from_secs(3);
/// For a call that waits for every node of the peer, or brings a large answer.
pub(super) const LONG_WAIT: Duration = Duration::from_secs(30);

/// The way to another cluster's public API, with this cluster's credentials.
#[async_trait]
pub trait Link: Send + Sync {
    /// What the other cluster refuses comes as [`Error::Relayed`], and silence as [`Error::Unavailable`].
    async fn call(
        &self,
        address: &str,
        path: &str,
        headers: Vec<(&'static str, String)>,
        body: Bytes,
    ) -> Result<Bytes>;
}

/// This cluster's name, and its way to the others.
pub struct Site {
    pub name: String,
    pub link: Arc<dyn Link>,
    pub batch_sizes: BatchSizes,
}

impl Replicator {
    pub(super) fn identity(&self) -> Identity {
        let registry = self.node.registry.snapshot();
        Identity {
            name: self.site.name.clone(),
            id: registry.cluster().id().to_owned(),
            incarnation: registry.incarnation(),
        }
    }

    /// Refuses a cluster that this one has not been told of.
    pub(super) fn recognise(&self, name: &str, id: &str) -> Result<()> {
        if self.peer(name)?.id != id {
            let here = self.cluster_name();
            let message =
                format!("{name:?} has another store than when {here:?} was told of it; upsert it again");
            return Err(Error::Precondition(message));
        }
        Ok(())
    }

    /// The peer without its catalog, which may be large. Refuses one that is unknown or disabled.
    pub(super) fn peer(&self, name: &str) -> Result<Peer> {
        let here = self.cluster_name();
        match self.node.registry.snapshot().cluster().peers.get(name) {
            Some(peer) if peer.is_enabled => Ok(Peer {
                id: peer.id.clone(),
                address: peer.address.clone(),
                is_enabled: true,
                incarnation: peer.incarnation,
                ..Peer::default()
            }),
            Some(_) => Err(Error::Precondition(format!(
                "the cluster {here:?} has its connection to {name:?} disabled; upsert that with --enable-connection"
            ))),
            None => Err(Error::Precondition(format!(
                "the cluster {here:?} does not know {name:.200}; add that with `temporal operator cluster upsert`"
            ))),
        }
    }

    /// Passes on a client's call as it came.
    pub async fn relay(
        &self,
        peer: &str,
        path: &str,
        headers: Vec<(&'static str, String)>,
        body: Bytes,
    ) -> Result<Bytes> {
        self.site.link.call(&self.peer(peer)?.address, path, headers, body).await
    }

    pub(super) async fn ask<R: Name, T: Message + Default>(
        &self,
        peer: &str,
        request: &R,
        wait: Duration,
    ) -> Result<T> {
        self.ask_at(&self.peer(peer)?.address, request, wait).await
    }

    async fn ask_at<R: Name, T: Message + Default>(
        &self,
        address: &str,
        request: &R,
        wait: Duration,
    ) -> Result<T> {
        // The peer's refusal must not pass for this cluster's own.
        self.call(address, request, wait).await.map_err(|error| match error {
            Error::Relayed(status) if status.code == UNAVAILABLE => {
                Error::Unavailable(format!("{address} says: {}", status.message))
            }
            Error::Relayed(status) => Error::Precondition(format!("{address} says: {}", status.message)),
            other => other,
        })
    }

    /// Fails as [`Link::call`] does.
    pub(super) async fn call<R: Name, T: Message + Default>(
        &self,
        address: &str,
        request: &R,
        wait: Duration,
    ) -> Result<T> {
        let path = outlast_proto::path::<R>();
        let call = self.site.link.call(address, &path, Vec::new(), request.encode_to_vec().into());
        let answer = tokio::time::timeout(wait, call).await;
        let answer = answer.map_err(|_| Error::Unavailable(format!("{address} does not answer")))?;
        T::decode(answer?)
            .map_err(|error| Error::Unavailable(format!("{address} is not understood: {error}")))
    }

    pub async fn add_peer(&self, request: AddOrUpdateRemoteClusterRequest) -> Result<()> {
        let address = request.frontend_address;
        let is_enabled = request.enable_remote_cluster_connection;
        validate::name(&self.node.limits, "frontend_address", &address)?;
        let registry = self.node.registry.snapshot();
        let (name, id) = match registry.cluster().peers.iter().find(|(_, peer)| peer.address == address) {
            // The cluster is not asked, so that one that is down can be disabled too.
            Some((name, known)) if !is_enabled => (name.clone(), known.id.clone()),
            _ => {
                let info = self.ask_at(&address, &GetClusterInfoRequest {}, HEARTBEAT_WAIT).await;
                let info: GetClusterInfoResponse = info.map_err(precondition)?;
                (info.cluster_name, info.cluster_id)
            }
        };
        let edit = self.namespaces.edit_cluster(|cx, cluster| {
            validate::name(&cx.limits, "that cluster's name", &name)?;
            validate::name(&cx.limits, "that cluster's id", &id)?;
            require!(id != cluster.id(), "{address} is this very cluster, or a copy of its store");
            require!(
                name != self.site.name,
                "both clusters are named {name:?}; give each its own cluster_name"
            );
            let peer = cluster.peers.entry(name).or_default();
            peer.id = id;
            peer.address = address;
            peer.is_enabled = is_enabled;
            require!(cluster.peers.len() <= PEERS_MAX, "a cluster can know {PEERS_MAX} others");
            Ok(())
        });
        edit.await
    }

    pub async fn remove_peer(&self, name: &str) -> Result<()> {
        validate::name(&self.node.limits, "cluster_name", name)?;
        let edit = self.namespaces.edit_cluster(|cx, cluster| {
            if let Some(user) = cx.registry.iter().find(|namespace| has_peer(namespace, name)) {
                return Err(Error::Precondition(format!(
                    "the namespace {} is replicated with it",
                    user.name()
                )));
            }
            let removed = cluster.peers.remove(name);
            removed.map(drop).ok_or_else(|| Error::NotFound(format!("no other cluster is named {name}")))
        });
        edit.await
    }
}

pub(super) fn has_peer(namespace: &Namespace, peer: &str) -> bool {
    namespace.replicated().is_some_and(|replication| replication.peer == peer)
}

/// Makes `Unavailable` final for an operator's call, which clients would otherwise repeat without showing why.
pub(super) fn precondition(error: Error) -> Error {
    if let Error::Unavailable(cause) = error { Error::Precondition(cause) } else { error }
}
