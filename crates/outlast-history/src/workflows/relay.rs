//! Sends a message, Nexus call or callback to another cluster, when its receiver is active there and not here.
//!
//! The sender keeps it and tries again until it is answered, as for any receiver. So the relay stores nothing.

use std::sync::{Arc, OnceLock, Weak};

use async_trait::async_trait;
use outlast_core::nexus::Outcome;
use outlast_core::{Error, Result};
use prost::{Message, Oneof};

use super::Workflows;
use super::in_flight::InFlight;
use super::nexus::{Callback, NexusCall};
use super::outbox_relay::SendMessage;

/// Of all that is on its way to one cluster. The rest backs off in the store.
const BYTES_MAX: usize = 16 << 20;

/// The other clusters.
#[async_trait]
pub trait Peers: Send + Sync {
    /// Has [`Workflows::serve_relayed`] called on that cluster.
    async fn send(&self, peer: &str, request: RelayRequest) -> Result<RelayResponse>;
}

#[derive(Default)]
pub struct Relay {
    peers: OnceLock<Weak<dyn Peers>>,
    in_flight: InFlight,
}

#[derive(Clone, PartialEq, Message)]
pub struct RelayRequest {
    #[prost(oneof = "Content", tags = "1, 2, 3")]
    content: Option<Content>,
}

#[derive(Clone, PartialEq, Oneof)]
pub(super) enum Content {
    #[prost(message, boxed, tag = 1)]
    Message(Box<SendMessage>),
    #[prost(message, boxed, tag = 2)]
    NexusCall(Box<NexusCall>),
    #[prost(message, boxed, tag = 3)]
    Callback(Box<Callback>),
}

#[derive(Clone, PartialEq, Message)]
pub struct RelayResponse {
    /// To a message, as [`SendMessage`] gives it.
    #[prost(int32, tag = 1)]
    pub(super) refusal: i32,
    /// Of a Nexus call.
    #[prost(message, required, tag = 2)]
    pub(super) outcome: Outcome,
}

impl Workflows {
    pub fn set_peers(&self, peers: Weak<dyn Peers>) {
        assert!(self.relay.peers.set(peers).is_ok(), "there is one way to other clusters");
    }

    pub(super) async fn relay(&self, peer: &str, content: Content) -> Result<RelayResponse> {
        let peers = self.relay.peers.get().and_then(Weak::upgrade);
        let peers = peers.ok_or_else(|| Error::Unavailable("no other cluster can be called".into()))?;
        let permit = self.relay.in_flight.admit(peer.to_owned(), content.encoded_len(), BYTES_MAX);
        let _permit =
            permit.ok_or_else(|| Error::Unavailable(format!("too many calls to {peer:?} are under way")))?;
        peers.send(peer, RelayRequest { content: Some(content) }).await
    }

    /// Fails with [`Error::NamespaceNotActive`] if the receiver is not active here either.
    pub async fn serve_relayed(self: &Arc<Self>, request: RelayRequest) -> Result<RelayResponse> {
        let mut response = RelayResponse::default();
        match request.content.ok_or_else(|| Error::invalid("the relayed request is empty"))? {
            Content::Message(send) => response.refusal = self.shared().cluster.ask(self, &*send).await?,
            Content::NexusCall(call) => response.outcome = self.call_here(*call).await?,
            Content::Callback(callback) => {
                self.complete_here(self.unseal(&callback.token).await?, callback.outcome).await?
            }
        }
        Ok(response)
    }
}
