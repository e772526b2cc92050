//! Serves what the relay of another cluster has sent.

use std::sync::Arc;

use outlast_core::{Error, Result};

use super::Workflows;
use crate::host::Service;
use crate::schema::relay_request::Content;
use crate::schema::{RelayRequest, RelayResponse, SendMessage};

impl Workflows {
    /// Fails with [`Error::NamespaceNotActive`] if the receiver is not active here either.
    pub async fn serve_relayed(self: &Arc<Self>, request: RelayRequest) -> Result<RelayResponse> {
        let mut response = RelayResponse::default();
        match request.content.ok_or_else(|| Error::invalid("the relayed request is empty"))? {
            Content::Message(relayed) => {
                response.refusal =
                    self.node().cluster.ask(self, &SendMessage { message: relayed.message }).await?;
            }
            Content::NexusCall(call) => response.outcome = self.call_here(*call).await?,
            Content::Callback(callback) => {
                let operation = self.unseal(&callback.token).await?;
                self.complete_here(operation, callback.outcome).await?;
            }
        }
        Ok(response)
    }
}
