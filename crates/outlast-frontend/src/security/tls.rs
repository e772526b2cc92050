//! TLS for both listeners, from files that may be replaced at any time.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use tokio::net::TcpStream;
use tokio::time::Instant;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use x509_cert::der::Decode;
use x509_cert::der::oid::ObjectIdentifier;

use super::{Fault, read_pem};

/// A new connection has the files read again, but no more often than this.
const RELOAD: Duration = Duration::from_secs(1);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const COMMON_NAME: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.5.4.3");

/// Among a request's extensions: its connection's client certificate was verified, and has this name.
#[derive(Clone)]
pub struct CommonName(pub Arc<str>);

pub struct TlsFiles {
    pub certificate: String,
    pub key: String,
    /// Empty if clients are not asked for certificates.
    pub client_ca: String,
    pub requires_client_certificate: bool,
}

pub struct Tls {
    files: TlsFiles,
    loaded: Mutex<Loaded>,
}

struct Loaded {
    config: ServerConfig,
    /// As last read, whether or not they could be used.
    texts: Result<PemTexts, String>,
    read_at: Instant,
}

/// What the [`TlsFiles`] hold.
#[derive(Clone, PartialEq)]
struct PemTexts {
    chain: String,
    key: String,
    client_ca: String,
}

impl TlsFiles {
    fn read(&self) -> Result<PemTexts, String> {
        let client_ca = if self.client_ca.is_empty() { String::new() } else { read_pem(&self.client_ca)? };
        Ok(PemTexts { chain: read_pem(&self.certificate)?, key: read_pem(&self.key)?, client_ca })
    }

    fn config(&self, PemTexts { chain, key, client_ca }: PemTexts) -> Result<ServerConfig, Fault> {
        #[expect(deprecated, reason = "the other provider needs more than a C compiler to build")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let builder =
            ServerConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions()?;
        let builder = if self.client_ca.is_empty() {
            builder.with_no_client_auth()
        } else {
            let mut roots = RootCertStore::empty();
            for root in certificates(&self.client_ca, &client_ca)? {
                roots.add(root).map_err(|error| format!("{:?}: {error}", self.client_ca))?;
            }
            let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider);
            let verifier =
                if self.requires_client_certificate { verifier } else { verifier.allow_unauthenticated() };
            builder.with_client_cert_verifier(verifier.build()?)
        };
        // The parser's error may quote the key.
        let key = PrivateKeyDer::from_pem_slice(key.as_bytes())
            .map_err(|_| format!("{:?} holds no private key in PEM, or it has a password", self.key))?;
        let config = builder.with_single_cert(certificates(&self.certificate, &chain)?, key);
        Ok(config
            .map_err(|error| format!("cannot use {:?} with {:?}: {error}", self.certificate, self.key))?)
    }
}

fn certificates(path: &str, text: &str) -> Result<Vec<CertificateDer<'static>>, String> {
    let all = CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, _>>().ok();
    let all = all.filter(|all| !all.is_empty() && all.len() == text.matches("BEGIN CERTIFICATE").count());
    all.ok_or_else(|| format!("{path:?} holds no certificate in PEM, or a damaged one"))
}

impl Tls {
    pub fn open(files: TlsFiles) -> Result<Arc<Self>, Fault> {
        let texts = files.read();
        let loaded = Loaded { config: files.config(texts.clone()?)?, texts, read_at: Instant::now() };
        Ok(Arc::new(Self { files, loaded: loaded.into() }))
    }

    /// Files that cannot be used, as when only one of a pair has been replaced, leave the old in force.
    fn config(&self) -> ServerConfig {
        let mut loaded = self.loaded.lock();
        if loaded.read_at.elapsed() >= RELOAD {
            let texts = self.files.read();
            if texts != loaded.texts {
                match texts.clone().map_err(Fault::from).and_then(|texts| self.files.config(texts)) {
                    Ok(config) => {
                        tracing::info!("the TLS files have changed, and are in use");
                        loaded.config = config;
                    }
                    Err(error) => tracing::error!(%error, "the TLS files have changed, but cannot be used"),
                }
            }
            loaded.texts = texts;
            loaded.read_at = Instant::now();
        }
        loaded.config.clone()
    }

    pub(crate) async fn accept(
        &self,
        socket: TcpStream,
        protocol: &str,
    ) -> Option<(TlsStream<TcpStream>, Option<CommonName>)> {
        let mut config = self.config();
        config.alpn_protocols = vec![protocol.into()];
        let handshake =
            tokio::time::timeout(HANDSHAKE_TIMEOUT, TlsAcceptor::from(Arc::new(config)).accept(socket));
        let stream =
            handshake.await.ok()?.inspect_err(|error| tracing::debug!(%error, "a handshake failed")).ok()?;
        let name = stream.get_ref().1.peer_certificates().and_then(|chain| common_name(chain.first()?));
        Some((stream, name))
    }
}

fn common_name(certificate: &CertificateDer) -> Option<CommonName> {
    let subject = x509_cert::Certificate::from_der(certificate).ok()?.tbs_certificate.subject;
    let mut names = subject.0.iter().flat_map(|part| part.0.iter()).filter(|it| it.oid == COMMON_NAME);
    // With two names, there is no telling which the CA vouched for.
    let (Some(name), None) = (names.next(), names.next()) else { return None };
    Some(CommonName(str::from_utf8(name.value.value()).ok()?.into()))
}
