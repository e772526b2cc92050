//! The web UI, on this server's own API.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use outlast_frontend::Frontend;
use outlast_ui::{Api, CodecServer};
use tonic::Status;

use crate::Settings;

/// Calls the frontend directly, with no socket.
pub struct InProcess(pub Arc<Frontend>);

impl Api for InProcess {
    fn call(&self, request: http::Request<Bytes>) -> BoxFuture<'_, Result<Bytes, Status>> {
        let (head, body) = request.into_parts();
        Box::pin(
            async move { self.0.call_with(head.uri.path(), &head.headers, &head.extensions, body).await },
        )
    }
}

pub struct Pages {
    is_on: bool,
    codec: Option<CodecServer>,
}

impl Pages {
    /// Finds a bad setting before the server starts.
    pub fn new(settings: &Settings) -> Result<Self> {
        let url = Some(settings.codec_server.as_str()).filter(|url| !url.is_empty());
        let codec = url.map(|url| CodecServer::new(url, settings.codec_server_cookies)).transpose();
        Ok(Self { is_on: settings.ui, codec: codec.map_err(|fault| anyhow!("codec_server {fault}"))? })
    }

    /// A node that serves no clients has no pages either.
    pub fn router(self, frontend: &Arc<Frontend>, grpc: Option<SocketAddr>) -> axum::Router {
        let Some(grpc) = grpc.filter(|_| self.is_on) else { return axum::Router::new() };
        // From elsewhere, only the user knows by what name the server is reached.
        let address = grpc.ip().is_loopback().then(|| grpc.to_string());
        outlast_ui::router(Arc::new(InProcess(frontend.clone())), address, self.codec)
    }
}
