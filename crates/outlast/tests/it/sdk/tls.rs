use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use outlast_sdk::client::{Certificate, ClientBuilder, ClientTlsConfig, Code, Identity};
use outlast_sdk::{Client, Context, ErrorKind, Result};
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::http::Request;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Server, ServerTlsConfig};
use tower::ServiceExt;

use crate::support::Fixture;

/// A certificate for 127.0.0.1 that is its own authority.
fn credentials() -> (Certificate, Identity) {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let pem = made.cert.pem();
    (Certificate::from_pem(&pem), Identity::from_pem(pem, made.signing_key.serialize_pem()))
}

/// A proxy in front of a server, which ends TLS and wants the key `sesame`.
struct Gateway {
    address: String,
    calls: Arc<AtomicUsize>,
    _server: Fixture,
}

impl Gateway {
    async fn start(tls: ServerTlsConfig) -> Self {
        let server = Fixture::new(&[]).await;
        let calls = Arc::new(AtomicUsize::new(0));
        let (channel, counter) = (server.channel.clone(), calls.clone());
        let forward = tower::service_fn(move |request: Request<Body>| {
            counter.fetch_add(1, SeqCst);
            let channel = channel.clone();
            async move {
                match request.headers().get("authorization") {
                    Some(key) if key == "Bearer sesame" => channel.oneshot(request).await,
                    _ => Ok(Status::unauthenticated("wrong key").into_http()),
                }
            }
        });
        let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap().with_nodelay(Some(true));
        let address = incoming.local_addr().unwrap().to_string();
        tokio::spawn(Server::builder().tls_config(tls).unwrap().serve_with_incoming(forward, incoming));
        Self { address, calls, _server: server }
    }

    /// Connects, and runs a workflow.
    async fn run(&self, client: ClientBuilder) -> Result<()> {
        async fn echo(_: Context, number: u32) -> Result<u32> {
            Ok(number)
        }
        let queue = client.connect(&self.address).await?.task_queue("queue");
        let worker = queue.worker().workflow(echo).spawn();
        assert_eq!(queue.start(echo, "id", 7).await?.result().await?, 7);
        worker.shutdown().await
    }
}

fn trusting(authority: &Certificate) -> ClientTlsConfig {
    ClientTlsConfig::new().ca_certificate(authority.clone())
}

#[tokio::test]
async fn a_key_goes_only_to_a_trusted_server() -> Result<()> {
    let (authority, identity) = credentials();
    let (stranger, _) = credentials();
    let gateway = Gateway::start(ServerTlsConfig::new().identity(identity)).await;
    let keyed = || Client::builder().api_key("sesame");
    let misnamed = trusting(&authority).domain_name("other.test");
    for untrusting in [keyed(), keyed().tls(trusting(&stranger)), keyed().tls(misnamed)] {
        let error = gateway.run(untrusting).await.unwrap_err().to_string();
        assert!(error.to_lowercase().contains("cert"), "{error}");
    }
    assert_eq!(gateway.calls.load(SeqCst), 0);

    let refusal = gateway.run(keyed().api_key("barley").tls(trusting(&authority))).await.unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Rpc(Code::Unauthenticated));
    gateway.run(keyed().tls(trusting(&authority))).await
}

#[tokio::test]
async fn a_client_certificate_is_shown() -> Result<()> {
    let (authority, identity) = credentials();
    let (clients, client) = credentials();
    let gateway = Gateway::start(ServerTlsConfig::new().identity(identity).client_ca_root(clients)).await;
    let with = |tls| Client::builder().api_key("sesame").tls(tls);
    gateway.run(with(trusting(&authority))).await.unwrap_err();
    assert_eq!(gateway.calls.load(SeqCst), 0);
    gateway.run(with(trusting(&authority).identity(client))).await
}
