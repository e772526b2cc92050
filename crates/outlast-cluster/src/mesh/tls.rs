//! Mutual TLS between nodes. All nodes show one certificate, which they find in the shard map, so whoever can read
//! the database is a member and nobody else is.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use prost::Message;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::io::BufReader;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};

use crate::schema::Credentials;

const NAME: &str = "cluster.outlast.invalid";
const HANDSHAKE_MAX: Duration = Duration::from_secs(3);
/// By itself, TLS asks the socket for 4 KiB at a time.
const READ_BYTES: usize = 64 << 10;

type Socket = BufReader<TcpStream>;

#[derive(Clone)]
pub struct Tls {
    connector: TlsConnector,
    acceptor: TlsAcceptor,
}

#[expect(deprecated, reason = "the other provider needs more than a C compiler to build")]
fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

pub fn new_credentials() -> Vec<u8> {
    let made = rcgen::generate_simple_self_signed([NAME.to_owned()]).expect("the system has randomness");
    Credentials { certificate: made.cert.der().to_vec(), key: made.signing_key.serialize_der() }
        .encode_to_vec()
}

impl Tls {
    pub fn new(credentials: &[u8]) -> Result<Self, Box<dyn std::error::Error + Send + Sync>> {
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
        Ok(Self { connector: Arc::new(client).into(), acceptor: Arc::new(server).into() })
    }

    pub async fn connect(self, address: String) -> io::Result<client::TlsStream<Socket>> {
        let connect = async {
            let socket = prepare(TcpStream::connect(address).await?)?;
            self.connector.connect(NAME.try_into().expect("it is a valid name"), socket).await
        };
        timeout(HANDSHAKE_MAX, connect).await?
    }

    pub async fn accept(self, socket: TcpStream) -> io::Result<server::TlsStream<Socket>> {
        timeout(HANDSHAKE_MAX, self.acceptor.accept(prepare(socket)?)).await?
    }
}

fn prepare(socket: TcpStream) -> io::Result<Socket> {
    socket.set_nodelay(true)?;
    Ok(BufReader::with_capacity(READ_BYTES, socket))
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;
    use tokio_util::sync::CancellationToken;

    use super::*;
    use crate::{Call, Cluster, Mesh, Transport};

    fn mesh(credentials: &[u8]) -> Arc<Mesh> {
        let mesh = Mesh::default();
        mesh.use_credentials(credentials).unwrap();
        mesh.into()
    }

    #[tokio::test]
    async fn only_those_with_the_clusters_key_are_answered() {
        let [ours, theirs] = [(); 2].map(|()| new_credentials());
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        tokio::spawn(mesh(&ours).serve(Cluster::alone(), listener, CancellationToken::new()));
        assert!(mesh(&ours).send(&address, Call::default()).await.is_ok());
        assert!(mesh(&theirs).send(&address, Call::default()).await.is_err());

        // The certificate is no secret: every caller is shown it.
        let mut roots = RootCertStore::empty();
        roots.add(Credentials::decode(&*ours).unwrap().certificate.into()).unwrap();
        let keyless = ClientConfig::builder_with_provider(provider());
        let keyless = keyless.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
        let stranger = mesh(&theirs);
        stranger.tls.lock().as_mut().unwrap().connector = Arc::new(keyless.with_no_client_auth()).into();
        assert!(stranger.send(&address, Call::default()).await.is_err());
    }
}
