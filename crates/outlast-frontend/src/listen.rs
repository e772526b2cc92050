//! Takes connections, for gRPC and HTTP alike.

use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::Frontend;
use crate::overload::Peer;
use crate::security::{CommonName, Tls};

const ACCEPT_RETRY: Duration = Duration::from_millis(100);

pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}

impl<S: AsyncRead + AsyncWrite + Unpin + Send> Stream for S {}

pub struct Listener {
    pub socket: TcpListener,
    pub tls: Option<Arc<Tls>>,
    pub stop: CancellationToken,
}

impl Listener {
    /// Serves until `stop`, and then until the calls in flight have finished.
    pub(crate) async fn serve<Served: Future<Output = ()> + Send>(
        self,
        frontend: &Frontend,
        protocol: &'static str,
        serve: impl FnOnce(Arc<Peer>, Box<dyn Stream>, Option<CommonName>, CancellationToken) -> Served
        + Clone
        + Send
        + 'static,
    ) {
        let connections = TaskTracker::new();
        while let Some(accepted) = self.stop.run_until_cancelled(self.socket.accept()).await {
            // Without TCP_NODELAY each task waits some 40 ms.
            let socket = match accepted.and_then(|(socket, _)| socket.set_nodelay(true).map(|()| socket)) {
                Ok(socket) => socket,
                Err(error) => {
                    tracing::error!(%error, "cannot accept a connection");
                    tokio::time::sleep(ACCEPT_RETRY).await;
                    continue;
                }
            };
            // Before any handshake, or silent sockets could use up the file descriptors.
            let Some(peer) = frontend.gate.connect() else { continue };
            let (serve, tls, stop) = (serve.clone(), self.tls.clone(), self.stop.child_token());
            connections.spawn(async move {
                let Some(tls) = tls else { return serve(peer, Box::new(socket), None, stop).await };
                let secured = stop.run_until_cancelled(Box::pin(tls.accept(socket, protocol))).await;
                if let Some((stream, name)) = secured.flatten() {
                    serve(peer, Box::new(stream), name, stop).await;
                }
            });
        }
        // Closes the socket, so that new clients go to another node.
        drop(self);
        connections.close();
        connections.wait().await;
    }
}
