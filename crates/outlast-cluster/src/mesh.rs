//! The real transport: HTTP/2 over mutual TLS. All nodes show one certificate, which they find in the shard map,
//! so whoever can read the database is a member and nobody else is.

use std::collections::BTreeMap;
use std::error::Error as _;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::http2::SendRequest;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use outlast_core::{Error, Result};
use parking_lot::Mutex;
use prost::Message;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::server::TlsStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::schema::Credentials;
use crate::{Cluster, Transport, TransportError};

const NAME: &str = "cluster.outlast.invalid";
const HANDSHAKE_MAX: Duration = Duration::from_secs(3);
/// How long a node that has closed its side of a connection waits for its peer to close the other.
const LINGER_MAX: Duration = Duration::from_secs(1);
/// Strangers cannot use up the file descriptors.
const CONNECTIONS_MAX: usize = 512;
const PING_AFTER: Duration = Duration::from_secs(5);
const WINDOW_BYTES: u32 = 16 << 20;
/// One connection carries all the polls between two nodes.
const STREAMS_MAX: u32 = 1 << 20;

type Failure = Box<dyn std::error::Error + Send + Sync>;
type Connection = Shared<BoxFuture<'static, Result<SendRequest<Full<Bytes>>, String>>>;

#[derive(Default)]
pub struct Mesh {
    tls: Mutex<Option<(TlsConnector, TlsAcceptor)>>,
    connections: Mutex<BTreeMap<String, Connection>>,
}

#[expect(deprecated, reason = "the other provider needs more than a C compiler to build")]
fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

fn configure(credentials: &[u8]) -> Result<(TlsConnector, TlsAcceptor), Failure> {
    let Credentials { certificate, key } = Credentials::decode(credentials)?;
    let (chain, key) = (vec![CertificateDer::from(certificate)], PrivateKeyDer::Pkcs8(key.into()));
    let (provider, mut roots) = (provider(), RootCertStore::empty());
    roots.add(chain[0].clone())?;
    let members =
        WebPkiClientVerifier::builder_with_provider(roots.clone().into(), provider.clone()).build()?;
    let client = ClientConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_root_certificates(roots)
        .with_client_auth_cert(chain.clone(), key.clone_key())?;
    let server = ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_client_cert_verifier(members)
        .with_single_cert(chain, key)?;
    Ok((Arc::new(client).into(), Arc::new(server).into()))
}

async fn connect(address: &str, tls: TlsConnector) -> Result<SendRequest<Full<Bytes>>, Failure> {
    let socket = TcpStream::connect(address).await?;
    socket.set_nodelay(true)?;
    let (sender, connection) = hyper::client::conn::http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .keep_alive_interval(PING_AFTER)
        .keep_alive_timeout(2 * PING_AFTER)
        .initial_connection_window_size(WINDOW_BYTES)
        .handshake(TokioIo::new(tls.connect(NAME.try_into()?, socket).await?))
        .await?;
    tokio::spawn(connection);
    Ok(sender)
}

impl Mesh {
    fn connection(&self, address: &str) -> Option<Connection> {
        let is_usable =
            |it: &Connection| it.peek().is_none_or(|it| it.as_ref().is_ok_and(|it| !it.is_closed()));
        let mut connections = self.connections.lock();
        if let Some(connection) = connections.get(address).filter(|it| is_usable(it)) {
            return Some(connection.clone());
        }
        connections.retain(|_, it| is_usable(it));
        let (to, (tls, _)) = (address.to_owned(), self.tls.lock().clone()?);
        // In a task of its own, since its first caller may go away.
        let connecting = tokio::spawn(async move { timeout(HANDSHAKE_MAX, connect(&to, tls)).await? });
        let connection = async { connecting.await? }.map(|it| it.map_err(|error| error.to_string()));
        Some(connections.entry(address.to_owned()).or_insert(connection.boxed().shared()).clone())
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
            match (accepted, self.tls.lock().clone()) {
                (Ok((socket, _)), Some((_, tls))) if connections.len() < CONNECTIONS_MAX => {
                    connections.spawn(serve_connection(cluster.clone(), socket, tls, stop.child_token()));
                    continue;
                }
                _ => {}
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        drop(listener);
        connections.close();
        connections.wait().await;
    }
}

async fn serve_connection(
    cluster: Arc<Cluster>,
    socket: TcpStream,
    tls: TlsAcceptor,
    stop: CancellationToken,
) -> Result<(), Failure> {
    socket.set_nodelay(true)?;
    let mut socket = timeout(HANDSHAKE_MAX, tls.accept(socket)).await??;
    answer_calls(cluster, &mut socket, stop).await?;
    // Closing first would reset the connection if the peer sent one more frame, and it would lose the
    // answers that it has yet to read.
    timeout(LINGER_MAX, tokio::io::copy(socket.get_mut().0, &mut tokio::io::sink())).await??;
    Ok(())
}

async fn answer_calls(
    cluster: Arc<Cluster>,
    socket: &mut TlsStream<TcpStream>,
    stop: CancellationToken,
) -> Result<(), Failure> {
    let answer = hyper::service::service_fn(move |request: http::Request<Incoming>| {
        let cluster = cluster.clone();
        async move {
            let request = request.into_body().collect().await?.to_bytes();
            Ok::<_, hyper::Error>(http::Response::new(Full::new(cluster.answer(request).await)))
        }
    });
    let connection = hyper::server::conn::http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .auto_date_header(false)
        .keep_alive_interval(PING_AFTER)
        .keep_alive_timeout(2 * PING_AFTER)
        .max_concurrent_streams(STREAMS_MAX)
        .max_pending_accept_reset_streams(STREAMS_MAX as usize)
        .initial_connection_window_size(WINDOW_BYTES)
        .serve_connection(TokioIo::new(socket), answer);
    let mut connection = std::pin::pin!(connection);
    if stop.run_until_cancelled(&mut connection).await.is_none() {
        connection.as_mut().graceful_shutdown();
        connection.await?;
    }
    Ok(())
}

#[async_trait]
impl Transport for Mesh {
    async fn send(&self, address: &str, request: Bytes) -> Result<Bytes, TransportError> {
        let not_sent =
            |cause: String| TransportError::NotSent(format!("cannot connect to {address}: {cause}"));
        let unanswered =
            |error| TransportError::Unanswered(format!("the node at {address} did not answer: {error}"));
        let connection =
            self.connection(address).ok_or_else(|| not_sent("there are no credentials".into()))?;
        let mut sender = connection.await.map_err(not_sent)?;
        let request = http::Request::post("https://cluster/").body(Full::new(request)).expect("it is valid");
        let response = sender.try_send_request(request).await.map_err(|mut failure| {
            let (is_unsent, error) = (failure.take_message().is_some(), failure.into_error());
            // A node that closes in good order says which requests it has not looked at.
            let h2 = error.source().and_then(|cause| cause.downcast_ref::<h2::Error>());
            match is_unsent || h2.is_some_and(|it| it.is_go_away() && it.is_remote()) {
                true => not_sent(error.to_string()),
                false => unanswered(error),
            }
        })?;
        Ok(response.into_body().collect().await.map_err(unanswered)?.to_bytes())
    }

    fn new_credentials(&self) -> Vec<u8> {
        let made = rcgen::generate_simple_self_signed([NAME.to_owned()]).expect("the system has randomness");
        Credentials { certificate: made.cert.der().to_vec(), key: made.signing_key.serialize_der() }
            .encode_to_vec()
    }

    fn use_credentials(&self, credentials: &[u8]) -> Result<()> {
        *self.tls.lock() = Some(configure(credentials).map_err(Error::damaged)?);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mesh(credentials: &[u8]) -> Arc<Mesh> {
        let mesh = Mesh::default();
        mesh.use_credentials(credentials).unwrap();
        mesh.into()
    }

    #[tokio::test]
    async fn only_those_with_the_clusters_key_are_answered() {
        let [ours, theirs] = [(); 2].map(|()| Mesh::default().new_credentials());
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        tokio::spawn(mesh(&ours).serve(Cluster::alone(), listener, CancellationToken::new()));
        assert!(mesh(&ours).send(&address, Bytes::new()).await.is_ok());
        assert!(mesh(&theirs).send(&address, Bytes::new()).await.is_err());

        // The certificate is no secret: every caller is shown it.
        let mut roots = RootCertStore::empty();
        roots.add(Credentials::decode(&*ours).unwrap().certificate.into()).unwrap();
        let keyless = ClientConfig::builder_with_provider(provider());
        let keyless = keyless.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
        let stranger = mesh(&theirs);
        stranger.tls.lock().as_mut().unwrap().0 = Arc::new(keyless.with_no_client_auth()).into();
        assert!(stranger.send(&address, Bytes::new()).await.is_err());
    }
}
