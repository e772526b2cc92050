//! Reaches a server over any transport, and repeats calls that fail transiently.

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue};
use tokio::time::Instant;
use tonic::body::Body;
use tonic::transport::{ClientTlsConfig, Endpoint};
use tonic::{Code, Request, Response, Status};
use tower::util::BoxCloneSyncService;
use tower::{BoxError, Service, ServiceExt};

use super::Client;
use crate::api::{self, workflow_service_client::WorkflowServiceClient};
use crate::codec::Codec;
use crate::data::Converter;
use crate::{Error, Result};

/// Longer than the server's longest poll, which is a minute.
const CALL_TIMEOUT: Duration = Duration::from_secs(70);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Well above a page of history whose payloads are all of the largest size.
const RESPONSE_BYTES_MAX: usize = 128 << 20;
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(50);
const RETRY_DELAY_MAX: Duration = Duration::from_secs(3);

/// Whatever carries a client's calls: a socket, or a server in the same process.
pub type Transport = BoxCloneSyncService<http::Request<Body>, http::Response<Body>, Status>;

pub(crate) struct Connection {
    pub service: WorkflowServiceClient<Transport>,
    pub namespace: String,
    pub identity: String,
    pub converter: Converter,
    retry_for: Duration,
}

/// The settings of a [`Client`].
#[derive(Clone)]
#[must_use]
pub struct ClientBuilder {
    namespace: String,
    identity: String,
    api_key: Option<String>,
    tls: Option<ClientTlsConfig>,
    converter: Converter,
    retry_for: Duration,
}

impl Default for ClientBuilder {
    fn default() -> Self {
        let host = std::env::var("HOSTNAME").or_else(|_| std::fs::read_to_string("/etc/hostname"));
        Self {
            namespace: "default".into(),
            identity: format!("{}@{}", std::process::id(), host.as_deref().unwrap_or("unknown").trim()),
            api_key: None,
            tls: None,
            converter: Converter::default(),
            retry_for: Duration::from_mins(1),
        }
    }
}

impl ClientBuilder {
    /// Replaces `default`.
    pub fn namespace(self, name: impl Into<String>) -> Self {
        Self { namespace: name.into(), ..self }
    }

    /// How histories name this process. The default is `pid@host`.
    pub fn identity(self, identity: impl Into<String>) -> Self {
        Self { identity: identity.into(), ..self }
    }

    /// Sends a bearer token. This turns on TLS, unless the address begins with `http://`.
    pub fn api_key(self, key: impl Into<String>) -> Self {
        Self { api_key: Some(key.into()), ..self }
    }

    /// Uses TLS with these roots or this client certificate, rather than the system's roots.
    pub fn tls(self, config: ClientTlsConfig) -> Self {
        Self { tls: Some(config), ..self }
    }

    /// Passes all payloads through a codec, in this client and in its workers.
    pub fn codec(self, codec: impl Codec) -> Self {
        Self { converter: Converter { codec: Some(Arc::new(codec)) }, ..self }
    }

    /// How long to repeat a call while the server is away or busy. The default is a minute.
    /// A worker's polls go on for ever.
    pub fn retry_for(self, retry_for: Duration) -> Self {
        Self { retry_for, ..self }
    }

    /// Connects to `host:port`, and fails at once if nothing answers there or the key is refused.
    pub async fn connect(self, address: &str) -> Result<Client> {
        let connected = async {
            let client = self.clone().over(self.endpoint(address)?.connect().await?)?;
            let mut service = client.service();
            let first_call = service.get_system_info(api::GetSystemInfoRequest::default());
            tokio::time::timeout(CONNECT_TIMEOUT, first_call).await?.map_err(|status| Error::rpc(&status))?;
            Ok(client)
        };
        connected.await.map_err(|cause: Error| cause.context(format!("cannot connect to {address}")))
    }

    /// Sends calls to any tower service that speaks gRPC: a tonic `Channel`, or a tonic server itself.
    pub fn over<S, B>(self, service: S) -> Result<Client>
    where
        S: Service<http::Request<Body>, Response = http::Response<B>> + Clone + Send + Sync + 'static,
        S::Future: Send + 'static,
        S::Error: Into<BoxError>,
        B: tonic::codegen::Body<Data = tonic::codegen::Bytes> + Send + 'static,
        B::Error: Into<BoxError>,
    {
        let headers = self.headers()?;
        let transport = service
            .map_request(move |mut request: http::Request<Body>| {
                request.headers_mut().extend(headers.clone());
                request
            })
            .map_response(|response| response.map(Body::new))
            .map_err(|error| Status::from_error(error.into()));
        let service = WorkflowServiceClient::new(Transport::new(transport))
            .max_decoding_message_size(RESPONSE_BYTES_MAX);
        let Self { namespace, identity, converter, retry_for, .. } = self;
        Ok(Client(Arc::new(Connection { service, namespace, identity, converter, retry_for })))
    }

    fn endpoint(&self, address: &str) -> Result<Endpoint> {
        let (secure, host) = match address.split_once("://") {
            Some(("https", host)) => (true, host),
            Some(("http", host)) if self.tls.is_none() => (false, host),
            Some((scheme, _)) => {
                return Err(Error::new(format!("`{scheme}://` does not suit these settings")));
            }
            None => (self.tls.is_some() || self.api_key.is_some(), address),
        };
        // Without pings, a poll on a dead connection would look like an idle queue.
        let endpoint = Endpoint::from_shared(format!("{}://{host}", if secure { "https" } else { "http" }))?
            .connect_timeout(CONNECT_TIMEOUT)
            .tcp_nodelay(true)
            .http2_keep_alive_interval(Duration::from_secs(30))
            .keep_alive_timeout(Duration::from_secs(15));
        if !secure {
            return Ok(endpoint);
        }
        let tls = self.tls.clone().unwrap_or_else(|| ClientTlsConfig::new().with_native_roots());
        Ok(endpoint.tls_config(tls)?)
    }

    fn headers(&self) -> Result<HeaderMap> {
        let mut texts = vec![
            ("client-name", "outlast-rust".to_owned()),
            ("client-version", env!("CARGO_PKG_VERSION").into()),
            ("supported-features", "follows-next-run-id".into()),
            ("temporal-namespace", self.namespace.clone()),
        ];
        if let Some(key) = &self.api_key {
            texts.push(("authorization", format!("Bearer {key}")));
        }
        let mut headers = HeaderMap::new();
        for (name, text) in texts {
            let mut value = HeaderValue::try_from(text)
                .map_err(|_| Error::new(format!("the value for `{name}` holds a control character")))?;
            value.set_sensitive(name == "authorization");
            headers.insert(HeaderName::from_static(name), value);
        }
        Ok(headers)
    }
}

impl Connection {
    /// Every request that changes something carries an id or a token, so repeating it is safe.
    pub async fn call<M: Clone, R, F: Future<Output = Result<Response<R>, Status>>>(
        &self,
        message: M,
        send: impl Fn(WorkflowServiceClient<Transport>, Request<M>) -> F,
    ) -> Result<R> {
        let mut delay = FIRST_RETRY_DELAY;
        let mut failing_since = None;
        loop {
            let mut request = Request::new(message.clone());
            request.set_timeout(CALL_TIMEOUT);
            let status = match send(self.service.clone(), request).await {
                Ok(response) => return Ok(response.into_inner()),
                Err(status) => status,
            };
            let failing_for = failing_since.get_or_insert_with(Instant::now).elapsed();
            if !is_transient(&status) || failing_for >= self.retry_for {
                return Err(Error::rpc(&status));
            }
            tracing::debug!(%status, "repeating a call");
            tokio::time::sleep(with_jitter(delay)).await;
            delay = (delay * 2).min(RETRY_DELAY_MAX);
        }
    }
}

/// Takes up to half off `delay` at random, so that a fleet of clients does not return all at once.
fn with_jitter(delay: Duration) -> Duration {
    let random_byte = uuid::Uuid::new_v4().as_bytes()[0];
    let fraction = f64::from(random_byte) / 256.0;
    delay.mul_f64(1.0 - fraction / 2.0)
}

fn is_transient(status: &Status) -> bool {
    use Code::*;
    match status.code() {
        ResourceExhausted => !is_oversized(status.message()),
        // A connection that breaks in mid-call shows as any of these.
        code => matches!(code, Unavailable | Aborted | Unknown | Cancelled | DeadlineExceeded | Internal),
    }
}

/// Whether this is gRPC's refusal of a message that is too large, which has no code of its own.
pub(crate) fn is_oversized(message: &str) -> bool {
    message.contains("larger than max")
}

/// `rpc!(client, method, message)` calls one method of the workflow service, with retries.
macro_rules! rpc {
    ($client:expr, $method:ident, $message:expr) => {
        $client.0.call($message, |mut service, request| async move { service.$method(request).await })
    };
}
pub(crate) use rpc;

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use super::*;
    use crate::ErrorKind;

    #[test]
    fn a_key_is_never_sent_in_the_clear_by_accident() {
        let tls = || Client::builder().tls(ClientTlsConfig::new());
        let scheme =
            |builder: ClientBuilder, address| builder.endpoint(address).map(|it| it.uri().to_string());
        assert_eq!(scheme(Client::builder(), "host:1").unwrap(), "http://host:1/");
        assert_eq!(scheme(tls(), "host:1").unwrap(), "https://host:1/");
        assert_eq!(scheme(Client::builder().api_key("k"), "host:1").unwrap(), "https://host:1/");
        assert_eq!(scheme(Client::builder().api_key("k"), "http://host:1").unwrap(), "http://host:1/");
        assert!(scheme(tls(), "http://host:1").is_err());
    }

    #[tokio::test]
    async fn a_call_over_a_service_carries_the_key_and_outlasts_transient_errors() {
        let codes = Arc::new(parking_lot::Mutex::new(vec![
            Code::NotFound,
            Code::ResourceExhausted,
            Code::Unavailable,
        ]));
        let service = tower::service_fn(move |request: http::Request<Body>| {
            let echo = request.headers()["authorization"].to_str().unwrap();
            std::future::ready(Ok::<_, Infallible>(
                Status::new(codes.lock().pop().unwrap(), echo).into_http::<Body>(),
            ))
        });
        let client = Client::builder().api_key("open sesame").over(service).unwrap();
        let error = client.schedule("nightly").delete().await.unwrap_err();
        assert_eq!((error.kind(), error.message()), (ErrorKind::Rpc(Code::NotFound), "Bearer open sesame"));
    }
}
