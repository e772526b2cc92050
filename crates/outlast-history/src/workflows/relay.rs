//! Sends a message, Nexus call or callback to another cluster, when its receiver is active there and not here.
//!
//! The sender keeps it and tries again until it is answered, as for any receiver. So the relay stores nothing.

use std::sync::{OnceLock, Weak};

use async_trait::async_trait;
use outlast_core::{Error, Result};

use super::in_flight::InFlight;
use crate::schema::relay_request::Content;
use crate::schema::{RelayRequest, RelayResponse};

/// Of all that is on its way to one cluster. The rest backs off in the store.
const BYTES_MAX: usize = 16 << 20;

/// The other clusters.
#[async_trait]
pub trait Peers: Send + Sync {
    /// Has [`crate::Workflows::serve_relayed`] called on that cluster.
    async fn send(&self, peer: &str, request: RelayRequest) -> Result<RelayResponse>;
}

#[derive(Default)]
pub(super) struct Relay {
    /// Set after the engine has opened, because replication is built on the engine.
    peers: OnceLock<Weak<dyn Peers>>,
    in_flight: InFlight,
}

impl Relay {
    pub fn set_peers(&self, peers: Weak<dyn Peers>) {
        assert!(self.peers.set(peers).is_ok(), "there is one way to other clusters");
    }

    pub async fn send(&self, peer: &str, content: Content) -> Result<RelayResponse> {
        let peers = self.peers.get().and_then(Weak::upgrade);
        let peers = peers.ok_or_else(|| Error::Unavailable("no other cluster can be called".into()))?;
        let permit = self.in_flight.admit(peer.to_owned(), content.encoded_len(), BYTES_MAX);
        let _permit =
            permit.ok_or_else(|| Error::Unavailable(format!("too many calls to {peer:?} are under way")))?;
        peers.send(peer, RelayRequest { content: Some(content) }).await
    }
}
