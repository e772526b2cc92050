//! Sends a message, Nexus call or callback to another cluster, when its receiver is active there and not here.
//!
//! The sender keeps it and tries again until it is answered, as for any receiver. So the relay stores nothing.

use std::sync::{OnceLock, Weak};

use async_trait::async_trait;
use outlast_core::nexus::Outcome;
use outlast_core::run::OutboxMessage;
use outlast_core::{Error, Result};
use outlast_proto::api::nexus;
use prost::{Message, Oneof};

use super::in_flight::InFlight;
use crate::node::WireQueue;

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

#[derive(Clone, PartialEq, Message)]
pub struct RelayRequest {
    #[prost(oneof = "Content", tags = "1, 2, 3")]
    pub(super) content: Option<Content>,
}

#[derive(Clone, PartialEq, Oneof)]
pub(super) enum Content {
    #[prost(message, boxed, tag = 1)]
    Message(Box<RelayedMessage>),
    #[prost(message, boxed, tag = 2)]
    NexusCall(Box<NexusCall>),
    #[prost(message, boxed, tag = 3)]
    Callback(Box<Callback>),
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct RelayedMessage(#[prost(message, required, tag = 1)] pub OutboxMessage);

/// The start or cancellation of a Nexus operation, with where its endpoint leads.
#[derive(Clone, PartialEq, Message)]
pub(super) struct NexusCall {
    #[prost(message, optional, tag = 1)]
    pub queue: Option<WireQueue>,
    /// In place of a queue.
    #[prost(string, tag = 2)]
    pub url: String,
    #[prost(message, required, tag = 3)]
    pub request: nexus::Request,
    /// Of the operation's start.
    #[prost(string, tag = 4)]
    pub request_id: String,
    #[prost(uint64, tag = 5)]
    pub timeout_us: u64,
}

/// How a Nexus operation has ended.
#[derive(Clone, PartialEq, Message)]
pub(super) struct Callback {
    #[prost(string, tag = 1)]
    pub token: String,
    #[prost(message, required, tag = 2)]
    pub outcome: Outcome,
}

#[derive(Clone, PartialEq, Message)]
pub struct RelayResponse {
    /// Of a message: a [`outlast_core::run::Refusal`], or zero if it was delivered.
    #[prost(int32, tag = 1)]
    pub(super) refusal: i32,
    /// Of a Nexus call.
    #[prost(message, required, tag = 2)]
    pub(super) outcome: Outcome,
}
