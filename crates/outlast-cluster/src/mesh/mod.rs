//! The real transport. A node dials one connection to each node that it calls, and all its calls share that.
//!
//! A connection is a stream of frames (`frames.rs`) over mutual TLS (`tls.rs`). `caller.rs` is the end that has
//! dialled, and `callee.rs` the end that answers.
//!
//! # Invariant
//!
//! A call fails as [`TransportError::NotSent`] only if the callee has not served it, and never will.
//!
//! | If | Then |
//! |---|---|
//! | The caller gives up | The callee is told, and drops the future that serves the call. |
//! | The connection breaks, or the other end falls silent | A call whose last frame still waits to be written is `NotSent`, and the others are `Unanswered`. The callee drops all that it was serving. The next call dials again. |
//! | The callee stops in good order | It answers the calls that it has begun, refuses later ones, and says goodbye. A call that has no answer by then is `NotSent`. |
//! | A handler panics | Its call alone is `Unanswered`. |

mod callee;
mod caller;
mod frames;
#[cfg(test)]
mod tests;
mod tls;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use caller::Connection;
use outlast_core::{Error, Result};
use parking_lot::{Mutex, RwLock};
use tls::Tls;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::{Answer, Call, Cluster, Transport, TransportError};

/// Strangers cannot use up the file descriptors.
const CONNECTIONS_MAX: usize = 512;
const ACCEPT_PAUSE: Duration = Duration::from_millis(10);
/// A connection refuses further calls while it has this many. It may carry all the polls between two nodes.
const CALLS_MAX: usize = 1 << 20;

#[derive(Default)]
pub struct Mesh {
    tls: Mutex<Option<Tls>>,
    /// By the address that was dialled.
    connections: RwLock<BTreeMap<String, Arc<Connection>>>,
}

impl Mesh {
    /// Dials the address, unless a connection to it is open. Gives nothing while there are no credentials.
    fn connection(&self, address: &str) -> Option<Arc<Connection>> {
        if let Some(open) = self.connections.read().get(address).filter(|connection| connection.is_open()) {
            return Some(open.clone());
        }
        let tls = self.tls.lock().clone()?;
        let dial = || Arc::new(Connection::open(address, tls.connect(address.to_owned())));
        let mut connections = self.connections.write();
        connections.retain(|_, connection| connection.is_open());
        Some(connections.entry(address.to_owned()).or_insert_with(dial).clone())
    }

    /// Serves until `stop`, and then until the calls in flight have finished.
    pub async fn serve(
        self: Arc<Self>,
        cluster: Arc<Cluster>,
        listener: TcpListener,
        stop: CancellationToken,
    ) {
        let connections = TaskTracker::new();
        while let Some(accepted) = stop.run_until_cancelled(listener.accept()).await {
            let tls = self.tls.lock().clone().filter(|_| connections.len() < CONNECTIONS_MAX);
            let (Ok((socket, _)), Some(tls)) = (accepted, tls) else {
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            };
            let (cluster, stop) = (cluster.clone(), stop.child_token());
            connections.spawn(async move { callee::serve(cluster, tls.accept(socket).await?, stop).await });
        }
        drop(listener);
        connections.close();
        connections.wait().await;
    }
}

#[async_trait]
impl Transport for Mesh {
    async fn send(&self, address: &str, call: Call) -> Result<Answer, TransportError> {
        let no_credentials =
            || TransportError::NotSent(format!("cannot connect to {address}: there are no credentials"));
        self.connection(address).ok_or_else(no_credentials)?.call(call).await
    }

    fn new_credentials(&self) -> Vec<u8> {
        tls::new_credentials()
    }

    fn use_credentials(&self, credentials: &[u8]) -> Result<()> {
        *self.tls.lock() = Some(Tls::new(credentials).map_err(Error::damaged)?);
        Ok(())
    }
}
