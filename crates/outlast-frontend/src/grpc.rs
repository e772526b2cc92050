//! gRPC over HTTP/2. Messages pass through as bytes, so the transport is compiled once, not for each method.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, select};
use http::header::CONTENT_TYPE;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use outlast_proto::api::ResourceExhaustedCause;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::sync::CancellationToken;
use tonic::codec::{BufferSettings, Codec, CompressionEncoding, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::server::{Grpc, UnaryService};
use tonic::{Code, Status};
use tower::ServiceExt;

use crate::admission::Purpose;
use crate::listen::Stream;
use crate::overload::{Peer, line_is_full};
use crate::security::CommonName;
use crate::{Frontend, Listener, descriptors, routes, status};

const STREAMS_PER_CONNECTION: u32 = 10_000;
/// A poll from a machine that has vanished would swallow a task, so silence is checked.
const PING_AFTER: Duration = Duration::from_secs(30);

pub async fn serve_grpc(frontend: Arc<Frontend>, listener: Listener) {
    let server = frontend.clone();
    listener
        .serve(&frontend, "h2", move |peer, stream, name, stop| server.serve_client(peer, stream, name, stop))
        .await;
}

impl Frontend {
    /// Speaks gRPC on any stream of bytes.
    pub async fn serve_connection(
        self: Arc<Self>,
        io: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        stop: CancellationToken,
    ) {
        if let Some(peer) = self.gate.connect() {
            self.serve_client(peer, Box::new(io), None, stop).await;
        }
    }

    async fn serve_client(
        self: Arc<Self>,
        peer: Arc<Peer>,
        io: Box<dyn Stream>,
        name: Option<CommonName>,
        stop: CancellationToken,
    ) {
        let (retirement, caller) = (self.retirement(), peer.clone());
        let service = hyper::service::service_fn(move |mut request: http::Request<_>| {
            name.clone().map(|name| request.extensions_mut().insert(name));
            self.clone().answer_peer(caller.clone(), request).map(Ok::<_, Infallible>)
        });
        let connection = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .auto_date_header(false)
            .keep_alive_interval(PING_AFTER)
            .max_concurrent_streams(STREAMS_PER_CONNECTION)
            // A worker that stops cancels all its polls at once.
            .max_pending_accept_reset_streams(STREAMS_PER_CONNECTION as usize)
            .max_frame_size(1 << 20)
            .initial_connection_window_size(8 << 20)
            .serve_connection(TokioIo::new(io), service);
        let (mut connection, mut stalled) = (pin!(connection), pin!(peer.stalled()));
        tokio::select! {
            biased;
            _ = &mut connection => return,
            () = &mut stalled => return,
            () = stop.cancelled() => {}
            () = tokio::time::sleep(retirement) => {}
        }
        // Its calls go on, and the client connects afresh for new ones.
        connection.as_mut().graceful_shutdown();
        select(connection, stalled).await;
    }

    async fn answer_peer(
        self: Arc<Self>,
        peer: Arc<Peer>,
        request: http::Request<Incoming>,
    ) -> http::Response<tonic::body::Body> {
        // Boxed, so that a call that is refused stays small. Reflection is a stream, and has no route.
        let route = self.routes.find(request.uri().path()).map(|route| route.purpose).ok();
        if route.is_none() && descriptors::reflection(request.uri().path()).is_some() {
            return Box::pin(self.answer(request)).await;
        }
        match peer.receive(route.unwrap_or(Purpose::Other), request).await {
            Ok(request) if route.is_some_and(|purpose| self.forestalls(purpose, &request)) => {
                static REFUSAL: LazyLock<http::Response<()>> =
                    LazyLock::new(|| status::from_error(line_is_full()).into_http());
                REFUSAL.clone().map(|()| tonic::body::Body::empty())
            }
            Ok(request) => peer.send(Box::pin(self.answer(request.map(Full::new))).await),
            Err(error) => status::from_error(error).into_http(),
        }
    }

    /// A short cut to the refusal that most of a flood gets. With credentials to check, it is not taken.
    fn forestalls(&self, purpose: Purpose, request: &http::Request<Bytes>) -> bool {
        let (method, body) = (routes::method(request.uri().path()), request.body());
        let [0, _, _, _, _, message @ ..] = &body[..] else { return false };
        let is_refused =
            self.security.get().is_none() && self.gate.is_full_for(method, purpose, &body.slice_ref(message));
        if is_refused {
            let cause = ResourceExhaustedCause::SystemOverloaded;
            self.metrics.count_call(method, Code::ResourceExhausted, Duration::ZERO);
            self.metrics.count_throttled(&self.engine.shared, request.headers(), cause);
        }
        is_refused
    }

    /// How long a new connection is kept. Clients that came together do not all leave together.
    fn retirement(&self) -> Duration {
        let shared = &self.engine.shared;
        match shared.limits.connection_seconds {
            seconds @ 1.. if !shared.cluster.is_alone() => {
                let share_ms = 900 + (shared.world.entropy() % 100) as u64;
                Duration::from_millis((seconds as u64).saturating_mul(share_ms))
            }
            _ => Duration::MAX,
        }
    }

    /// Answers one gRPC request. Dropping the future cancels the call.
    pub async fn answer(
        self: Arc<Self>,
        request: http::Request<
            impl hyper::body::Body<Data = Bytes, Error: Into<tonic::codegen::StdError> + Send> + Send + 'static,
        >,
    ) -> http::Response<tonic::body::Body> {
        let (limit, (mut head, body)) = (self.engine.shared.limits.request_bytes, request.into_parts());
        let uri = std::mem::take(&mut head.uri);
        // A page from another origin can send only a few types without asking first.
        if !head.headers.get(CONTENT_TYPE).is_some_and(|it| it.as_bytes().starts_with(b"application/grpc")) {
            let mut refusal = Status::invalid_argument("this port speaks gRPC only").into_http();
            *refusal.status_mut() = http::StatusCode::UNSUPPORTED_MEDIA_TYPE;
            return refusal;
        } else if let Some(reflection) = descriptors::reflection(uri.path()) {
            if let Err(error) = Box::pin(self.identify(&head.headers, &head.extensions)).await {
                return status::from_error(error).into_http();
            }
            head.uri = uri;
            let request = http::Request::from_parts(head, tonic::body::Body::new(body));
            let Ok(response) = reflection.oneshot(request).await;
            return response;
        }
        let mut call = Some((self, uri));
        let mut grpc =
            Grpc::new(Raw).accept_compressed(CompressionEncoding::Gzip).max_decoding_message_size(limit);
        let response = grpc.unary(Unary(&mut call), http::Request::from_parts(head, body)).await;
        let unread = call.and_then(|_| Status::from_header_map(response.headers()));
        match unread.map(|status| status.code()) {
            // SDKs stop retrying only on these very words.
            Some(Code::OutOfRange) => too_large("message", limit),
            Some(Code::ResourceExhausted) => too_large("message after decompression", limit),
            _ => response,
        }
    }
}

fn too_large(what: &str, limit: usize) -> http::Response<tonic::body::Body> {
    Status::resource_exhausted(format!("grpc: received {what} larger than max ({limit} bytes)")).into_http()
}

/// It is still there afterwards if the request could not be read.
struct Unary<'a>(&'a mut Option<(Arc<Frontend>, http::Uri)>);

impl UnaryService<Bytes> for Unary<'_> {
    type Response = Bytes;
    type Future = BoxFuture<'static, Result<tonic::Response<Bytes>, Status>>;

    fn call(&mut self, request: tonic::Request<Bytes>) -> Self::Future {
        let ((frontend, uri), (metadata, extensions, body)) =
            (self.0.take().expect("a call has one request"), request.into_parts());
        let headers = metadata.into_headers();
        async move { frontend.call_with(uri.path(), &headers, &extensions, body).await.map(tonic::Response::new) }.boxed()
    }
}

/// Passes messages through as bytes.
#[derive(Clone, Copy)]
pub struct Raw;

const BUFFER_BYTES: usize = 1024;

impl Codec for Raw {
    type Encode = Bytes;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Raw {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, item: Bytes, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put_slice(&item);
        Ok(())
    }

    fn buffer_settings(&self) -> BufferSettings {
        BufferSettings::new(BUFFER_BYTES, 32 * BUFFER_BYTES)
    }
}

impl Decoder for Raw {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }

    fn buffer_settings(&self) -> BufferSettings {
        Encoder::buffer_settings(self)
    }
}
