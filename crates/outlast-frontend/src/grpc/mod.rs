//! gRPC over HTTP/2. Messages pass through as bytes, so the transport is compiled once, not for each method.

mod cork;
mod framing;

use std::convert::Infallible;
use std::pin::pin;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::Bytes;
use cork::Corked;
use futures_util::FutureExt;
use futures_util::future::select;
use http::header::CONTENT_TYPE;
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming as IncomingBody;
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use outlast_proto::api::ResourceExhaustedCause;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::sync::CancellationToken;
use tonic::body::Body;
use tonic::{Code, Status};
use tower::ServiceExt;

use crate::found_namespace::FoundNamespace;
use crate::listen::Stream;
use crate::method::{Class, Method};
use crate::overload::{Gate, Peer, queue_is_full};
use crate::routes::Route;
use crate::security::CommonName;
use crate::{Frontend, Incoming, Listener, descriptors, status};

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
        let lifetime = self.connection_lifetime();
        let caller = peer.clone();
        let service = hyper::service::service_fn(move |mut request: Request<_>| {
            if let Some(name) = &name {
                request.extensions_mut().insert(name.clone());
            }
            self.clone().answer_peer(caller.clone(), request).map(Ok::<_, Infallible>).boxed()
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
            .serve_connection(TokioIo::new(Corked::new(io)), service);
        let (mut connection, mut stalled) = (pin!(connection), pin!(peer.stalled()));
        tokio::select! {
            biased;
            _ = &mut connection => return,
            () = &mut stalled => return,
            () = stop.cancelled() => {}
            () = tokio::time::sleep(lifetime) => {}
        }
        // The connection's calls go on, and the client connects afresh for new ones.
        connection.as_mut().graceful_shutdown();
        select(connection, stalled).await;
    }

    async fn answer_peer(self: Arc<Self>, peer: Arc<Peer>, request: Request<IncomingBody>) -> Response<Body> {
        let route = self.routes.find(request.uri().path());
        // Reflection is a stream, and has no route.
        if route.is_none() && descriptors::reflection(request.uri().path()).is_some() {
            return Box::pin(self.answer(request.map(Body::new))).await;
        }
        // A call of an unknown method is read like any other, and then refused.
        let class = route.map_or(Class::Other, |route| route.method.class);
        let request = match peer.receive(class, request).await {
            Ok(request) => request,
            Err(error) => return status::from_error(error).into_http(),
        };

        // A short cut to the refusal that most of a flood gets. With credentials to check, it is not taken.
        let mut namespace = None;
        if let Some(Route { method, .. }) = route
            && Gate::is_new_work(method)
            && self.components.security().is_none()
            && let Some(message) = framing::uncompressed_message(request.body())
        {
            let found = namespace.insert(FoundNamespace::in_request(&self.node().registry, &message));
            if self.gate.is_full_for(method, found, &message) {
                return self.refuse_as_full(method, request.headers());
            }
        }
        self.answer_unary(&request, route, namespace, |bytes| peer.send(bytes)).await
    }

    fn refuse_as_full(&self, method: &Method, headers: &http::HeaderMap) -> Response<Body> {
        static REFUSAL: LazyLock<Response<()>> =
            LazyLock::new(|| status::from_error(queue_is_full()).into_http());
        self.metrics.count_call(method.name(), Code::ResourceExhausted, Duration::ZERO);
        self.metrics.count_throttled(self.node(), headers, ResourceExhaustedCause::SystemOverloaded);
        REFUSAL.clone().map(|()| Body::empty())
    }

    /// How long a new connection is kept. Clients that came together do not all leave together.
    fn connection_lifetime(&self) -> Duration {
        let node = self.node();
        if node.limits.connection_seconds == 0 || node.cluster.is_alone() {
            return Duration::MAX;
        }
        let ms_per_second = 900 + (node.world.entropy() % 100) as u64;
        Duration::from_millis((node.limits.connection_seconds as u64).saturating_mul(ms_per_second))
    }

    /// Answers one gRPC request from within the process. Dropping the future cancels the call.
    pub async fn answer(self: Arc<Self>, request: Request<Body>) -> Response<Body> {
        let Some(reflection) = descriptors::reflection(request.uri().path()) else {
            let (head, body) = request.into_parts();
            let request = match body.collect().await {
                Ok(body) => Request::from_parts(head, body.to_bytes()),
                Err(status) => return status.into_http(),
            };
            return self.answer_unary(&request, self.routes.find(request.uri().path()), None, Ok).await;
        };
        let (head, body) = request.into_parts();
        if !is_grpc(&head.headers) {
            return not_grpc();
        }
        if let Err(error) = self.identify(&head.headers, &head.extensions).await {
            return status::from_error(error).into_http();
        }
        let Ok(response) = reflection.oneshot(Request::from_parts(head, body)).await;
        response
    }

    /// `hold` charges the answer to whoever has yet to read it.
    async fn answer_unary(
        &self,
        request: &Request<Bytes>,
        route: Option<&Route>,
        namespace: Option<FoundNamespace>,
        hold: impl FnOnce(Bytes) -> outlast_core::Result<Bytes>,
    ) -> Response<Body> {
        if !is_grpc(request.headers()) {
            return not_grpc();
        }
        let message = match framing::message(request, self.node().limits.request_bytes) {
            Ok(message) => message,
            Err(status) => return status.into_http(),
        };
        let incoming = Incoming {
            path: request.uri().path(),
            route,
            headers: request.headers(),
            extensions: request.extensions(),
            namespace,
        };
        let answer = self.serve(incoming, message).await;
        let response = answer.and_then(|answer| framing::response(answer, hold).map_err(status::from_error));
        response.unwrap_or_else(Status::into_http)
    }
}

/// A page from another origin can send only a few types without asking first.
fn is_grpc(headers: &http::HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|it| it.as_bytes().starts_with(b"application/grpc"))
}

fn not_grpc() -> Response<Body> {
    let mut refusal = Status::invalid_argument("this port speaks gRPC only").into_http();
    *refusal.status_mut() = http::StatusCode::UNSUPPORTED_MEDIA_TYPE;
    refusal
}
