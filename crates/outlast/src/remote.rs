//! How a command or a server reaches another server. The flags and variables are those of the `temporal` CLI.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use clap::Args;
use futures_util::future::BoxFuture;
use outlast_frontend::security::read_pem;
use outlast_ui::Api;
use prost::{Message, Name};
use tonic::Status;
use tonic::client::Grpc;
use tonic::codec::Codec;
use tonic::metadata::{AsciiMetadataValue, MetadataMap};
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};

use crate::raw::Raw;

const TIMEOUT: Duration = Duration::from_secs(30);

/// Whom a caller trusts, and how it proves who it is.
#[derive(Clone, Default)]
pub struct Access {
    pub api_key: Option<String>,
    pub tls: Option<bool>,
    pub ca: Option<PathBuf>,
    pub certificate: Option<PathBuf>,
    pub private_key: Option<PathBuf>,
    pub server_name: Option<String>,
}

/// An [`Access`] as flags and variables with these prefixes.
macro_rules! access_flags {
    ($name:ident, $flag:literal, $variable:literal) => {
        #[derive(clap::Args)]
        pub struct $name {
            /// An API key or a JWT
            #[arg(id = concat!($flag, "api-key"), long = concat!($flag, "api-key"), value_name = "KEY")]
            #[arg(env = concat!($variable, "API_KEY"), hide_env_values = true)]
            api_key: Option<String>,
            /// Use TLS [default: true with a key or any other flag for TLS]
            #[arg(id = concat!($flag, "tls"), long = concat!($flag, "tls"), value_name = "BOOL")]
            #[arg(env = concat!($variable, "TLS"), value_parser = clap::builder::BoolishValueParser::new())]
            #[arg(num_args = ..=1, require_equals = true, default_missing_value = "true")]
            tls: Option<bool>,
            /// The CA that signed the server's certificate [default: the system's]
            #[arg(id = concat!($flag, "tls-ca"), long = concat!($flag, "tls-ca-path"), value_name = "FILE")]
            #[arg(env = concat!($variable, "TLS_SERVER_CA_CERT_PATH"))]
            ca: Option<std::path::PathBuf>,
            /// A client certificate
            #[arg(id = concat!($flag, "tls-cert"), long = concat!($flag, "tls-cert-path"), value_name = "FILE")]
            #[arg(env = concat!($variable, "TLS_CLIENT_CERT_PATH"), requires = concat!($flag, "tls-key"))]
            certificate: Option<std::path::PathBuf>,
            /// Its private key
            #[arg(id = concat!($flag, "tls-key"), long = concat!($flag, "tls-key-path"), value_name = "FILE")]
            #[arg(env = concat!($variable, "TLS_CLIENT_KEY_PATH"), requires = concat!($flag, "tls-cert"))]
            private_key: Option<std::path::PathBuf>,
            /// The name in the server's certificate [default: the host in its address]
            #[arg(id = concat!($flag, "tls-name"), long = concat!($flag, "tls-server-name"), value_name = "NAME")]
            #[arg(env = concat!($variable, "TLS_SERVER_NAME"))]
            server_name: Option<String>,
        }

        impl $name {
            fn access(&self) -> $crate::remote::Access {
                $crate::remote::Access {
                    api_key: self.api_key.clone(),
                    tls: self.tls,
                    ca: self.ca.clone(),
                    certificate: self.certificate.clone(),
                    private_key: self.private_key.clone(),
                    server_name: self.server_name.clone(),
                }
            }
        }
    };
}
pub(crate) use access_flags;

access_flags!(AccessFlags, "", "TEMPORAL_");

#[derive(Args)]
#[command(next_help_heading = "Connection")]
pub struct Remote {
    /// The server
    #[arg(long, default_value = "127.0.0.1:7233", env = "TEMPORAL_ADDRESS")]
    pub address: String,
    #[arg(long, short, default_value = "default", env = "TEMPORAL_NAMESPACE")]
    pub namespace: String,
    #[command(flatten)]
    flags: AccessFlags,
}

impl Remote {
    pub async fn connect(&self) -> Result<Connection> {
        self.flags.access().connect(&self.address).await
    }
}

#[derive(Clone)]
pub struct Connection {
    grpc: Grpc<Channel>,
    authorization: Option<AsciiMetadataValue>,
}

impl Access {
    pub async fn connect(&self, address: &str) -> Result<Connection> {
        let channel = async {
            let endpoint = self.endpoint(address)?.connect_timeout(TIMEOUT).timeout(TIMEOUT);
            endpoint.connect().await.map_err(connection_error)
        };
        self.over(channel.await.with_context(|| format!("cannot connect to {address:?}"))?)
    }

    pub(crate) fn endpoint(&self, address: &str) -> Result<Endpoint> {
        Ok(match self.tls_config()? {
            Some(tls) => Endpoint::from_shared(format!("https://{address}"))?.tls_config(tls)?,
            None => Endpoint::from_shared(format!("http://{address}"))?,
        })
    }

    pub(crate) fn over(&self, channel: Channel) -> Result<Connection> {
        let authorization = self.key().map(|key| format!("Bearer {key}").parse()).transpose();
        let authorization = authorization.context("the API key holds a control character")?;
        Ok(Connection { grpc: Grpc::new(channel).max_decoding_message_size(usize::MAX), authorization })
    }

    fn key(&self) -> Option<&str> {
        self.api_key.as_deref().map(str::trim).filter(|key| !key.is_empty())
    }

    fn tls_config(&self) -> Result<Option<ClientTlsConfig>> {
        let has_file = self.ca.is_some() || self.certificate.is_some();
        if !self.tls.unwrap_or(has_file || self.server_name.is_some() || self.key().is_some()) {
            return Ok(None);
        }
        let read = |path: &Path| read_pem(path).map_err(anyhow::Error::msg);
        let mut config = match &self.ca {
            Some(path) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read(path)?)),
            None => ClientTlsConfig::new().with_native_roots(),
        };
        if let (Some(certificate), Some(key)) = (&self.certificate, &self.private_key) {
            config = config.identity(Identity::from_pem(read(certificate)?, read(key)?));
        }
        if let Some(name) = &self.server_name {
            config = config.domain_name(name);
        }
        Ok(Some(config))
    }
}

/// Whether the status comes from the way to the server, and not from the server.
pub(crate) fn is_connection_error(status: &Status) -> bool {
    std::error::Error::source(status).is_some()
}

/// The server's message may quote users' text.
pub fn refusal(status: Status) -> anyhow::Error {
    if is_connection_error(&status) {
        connection_error(status)
    } else {
        anyhow!("{}", outlast_ui::visible(status.message()))
    }
}

impl Connection {
    /// Calls the method that takes `Request`.
    pub async fn call<Request, Response>(&self, request: Request) -> Result<Response>
    where
        Request: Name + 'static,
        Response: Message + Default + 'static,
    {
        let path = outlast_proto::path::<Request>();
        let codec = tonic_prost::ProstCodec::default();
        self.send(&path, tonic::Request::new(request), codec).await.map_err(refusal)
    }

    async fn send<C>(
        &self,
        path: &str,
        mut request: tonic::Request<C::Encode>,
        codec: C,
    ) -> Result<C::Decode, Status>
    where
        C: Codec<Encode: Sync, Decode: Sync>,
    {
        if let Some(authorization) = &self.authorization {
            request.metadata_mut().insert("authorization", authorization.clone());
        }
        let path = path.try_into().map_err(|_| Status::invalid_argument("the method's path is not valid"))?;
        let mut grpc = self.grpc.clone();
        grpc.ready().await.map_err(|error| Status::from_error(error.into()))?;
        Ok(grpc.unary(request, path, codec).await?.into_inner())
    }
}

impl Api for Connection {
    fn call(&self, request: http::Request<Bytes>) -> BoxFuture<'_, Result<Bytes, Status>> {
        let (head, body) = request.into_parts();
        let request =
            tonic::Request::from_parts(MetadataMap::from_headers(head.headers), Default::default(), body);
        Box::pin(async move { self.send(head.uri.path(), request, Raw).await })
    }
}

/// Each layer repeats the one below it, so only the last is shown.
fn connection_error(error: impl Into<anyhow::Error>) -> anyhow::Error {
    anyhow!("{}. Is the server up, and do the --tls flags suit it?", error.into().root_cause())
}
