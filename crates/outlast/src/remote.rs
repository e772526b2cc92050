//! How a command reaches a running server. The flags and variables are those of the `temporal` CLI.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use clap::Args;
use outlast_frontend::security::read_pem;
use prost::{Message, Name};
use tonic::Status;
use tonic::client::Grpc;
use tonic::codec::Codec;
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};

const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Args)]
#[command(next_help_heading = "Connection")]
pub struct Remote {
    /// The server
    #[arg(long, default_value = "127.0.0.1:7233", env = "TEMPORAL_ADDRESS")]
    pub address: String,
    #[arg(long, short, default_value = "default", env = "TEMPORAL_NAMESPACE")]
    pub namespace: String,
    /// An API key or a JWT
    #[arg(long, value_name = "KEY", env = "TEMPORAL_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// Use TLS [default: true with a key or any --tls-… flag]
    #[arg(long, value_name = "BOOL", env = "TEMPORAL_TLS")]
    #[arg(num_args = ..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
    tls: Option<bool>,
    /// The CA that signed the server's certificate [default: the system's]
    #[arg(long, value_name = "FILE", env = "TEMPORAL_TLS_SERVER_CA_CERT_PATH")]
    tls_ca_path: Option<PathBuf>,
    /// A client certificate
    #[arg(long, value_name = "FILE", env = "TEMPORAL_TLS_CLIENT_CERT_PATH", requires = "tls_key_path")]
    tls_cert_path: Option<PathBuf>,
    /// Its private key
    #[arg(long, value_name = "FILE", env = "TEMPORAL_TLS_CLIENT_KEY_PATH", requires = "tls_cert_path")]
    tls_key_path: Option<PathBuf>,
    /// The name in the server's certificate [default: the host in --address]
    #[arg(long, value_name = "NAME", env = "TEMPORAL_TLS_SERVER_NAME")]
    tls_server_name: Option<String>,
}

#[derive(Clone)]
pub struct Connection {
    grpc: Grpc<Channel>,
    authorization: Option<AsciiMetadataValue>,
}

impl Remote {
    pub async fn connect(&self) -> Result<Connection> {
        let authorization = self.key().map(|key| format!("Bearer {key}").parse()).transpose();
        let authorization = authorization.context("the API key holds a control character")?;
        let channel = async {
            let endpoint = match self.tls_config()? {
                Some(tls) => Endpoint::from_shared(format!("https://{}", self.address))?.tls_config(tls)?,
                None => Endpoint::from_shared(format!("http://{}", self.address))?,
            };
            anyhow::Ok(endpoint.connect_timeout(TIMEOUT).timeout(TIMEOUT).connect().await.map_err(broken)?)
        };
        let channel = channel.await.with_context(|| format!("cannot connect to {:?}", self.address))?;
        Ok(Connection { grpc: Grpc::new(channel).max_decoding_message_size(usize::MAX), authorization })
    }

    fn key(&self) -> Option<&str> {
        self.api_key.as_deref().map(str::trim).filter(|key| !key.is_empty())
    }

    fn tls_config(&self) -> Result<Option<ClientTlsConfig>> {
        let has_file = self.tls_ca_path.is_some() || self.tls_cert_path.is_some();
        if !self.tls.unwrap_or(has_file || self.tls_server_name.is_some() || self.key().is_some()) {
            return Ok(None);
        }
        let read = |path: &Path| read_pem(path).map_err(anyhow::Error::msg);
        let mut config = match &self.tls_ca_path {
            Some(path) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read(path)?)),
            None => ClientTlsConfig::new().with_native_roots(),
        };
        if let (Some(certificate), Some(key)) = (&self.tls_cert_path, &self.tls_key_path) {
            config = config.identity(Identity::from_pem(read(certificate)?, read(key)?));
        }
        Ok(Some(self.tls_server_name.iter().fold(config, ClientTlsConfig::domain_name)))
    }
}

/// The server's message may quote users' text.
pub fn refusal(status: Status) -> anyhow::Error {
    match std::error::Error::source(&status) {
        Some(_) => broken(status),
        None => anyhow!("{}", outlast_ui::visible(status.message())),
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
        let answer = self.send(&path, request, tonic_prost::ProstCodec::default()).await;
        answer.map_err(refusal)
    }

    pub async fn send<C>(&self, path: &str, message: C::Encode, codec: C) -> Result<C::Decode, Status>
    where
        C: Codec<Encode: Sync, Decode: Sync>,
    {
        let (mut grpc, mut request) = (self.grpc.clone(), tonic::Request::new(message));
        if let Some(authorization) = &self.authorization {
            request.metadata_mut().insert("authorization", authorization.clone());
        }
        let path = path.try_into().map_err(|_| Status::invalid_argument("the method's path is not valid"))?;
        grpc.ready().await.map_err(|error| Status::from_error(error.into()))?;
        Ok(grpc.unary(request, path, codec).await?.into_inner())
    }
}

/// Each layer repeats the one below it, so only the last is shown.
fn broken(error: impl Into<anyhow::Error>) -> anyhow::Error {
    anyhow!("{}. Is the server up, and do the --tls flags suit it?", error.into().root_cause())
}
