//! gRPC over HTTP/2. Messages pass through as bytes, so the transport is compiled once, not for each method.

use std::convert::Infallible;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use outlast_core::Error;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tonic::codec::{BufferSettings, Codec, CompressionEncoding, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::server::{Grpc, UnaryService};
use tonic::{Code, Status};

use crate::call::Call;
use crate::routes::Handler;
use crate::{Frontend, status};

const STREAMS_PER_CONNECTION: u32 = 10_000;
/// A poll from a machine that has vanished would swallow a task, so silence is checked.
const PING_AFTER: Duration = Duration::from_secs(30);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Serves until `stop`, and then until the calls in flight have finished.
pub async fn serve_grpc(frontend: Arc<Frontend>, listener: TcpListener, stop: CancellationToken) {
    let connections = TaskTracker::new();
    while let Some(accepted) = stop.run_until_cancelled(listener.accept()).await {
        // Without TCP_NODELAY each task waits some 40 ms.
        match accepted.and_then(|(socket, _)| socket.set_nodelay(true).map(|()| socket)) {
            Ok(socket) => {
                drop(connections.spawn(frontend.clone().serve_connection(socket, stop.child_token())))
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(ACCEPT_RETRY).await;
            }
        }
    }
    drop(listener);
    connections.close();
    connections.wait().await;
}

impl Frontend {
    /// Speaks gRPC on any stream of bytes.
    pub async fn serve_connection(
        self: Arc<Self>,
        io: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        stop: CancellationToken,
    ) {
        let service =
            hyper::service::service_fn(move |request| self.clone().answer(request).map(Ok::<_, Infallible>));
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
        let mut connection = std::pin::pin!(connection);
        if stop.run_until_cancelled(&mut connection).await.is_none() {
            connection.as_mut().graceful_shutdown();
            _ = connection.await;
        }
    }

    /// Answers one gRPC request. Dropping the future cancels the call.
    pub async fn answer(
        self: Arc<Self>,
        request: http::Request<
            impl hyper::body::Body<Error: Into<tonic::codegen::StdError> + Send> + Send + 'static,
        >,
    ) -> http::Response<tonic::body::Body> {
        let handler = match self.routes.find(request.uri().path()) {
            Ok(handler) => handler,
            Err(error) => return status::from_error(error).into_http(),
        };
        let (limit, mut call) =
            (self.engine.shared.limits.request_bytes, Some(Call::new(self.clone(), request.headers())));
        let mut grpc =
            Grpc::new(Raw).accept_compressed(CompressionEncoding::Gzip).max_decoding_message_size(limit);
        let response = grpc.unary(Unary { handler, call: &mut call }, request).await;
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

struct Unary<'a> {
    handler: &'a Handler,
    /// Still there afterwards if the request could not be read.
    call: &'a mut Option<Call>,
}

impl UnaryService<Bytes> for Unary<'_> {
    type Response = Bytes;
    type Future = BoxFuture<'static, Result<tonic::Response<Bytes>, Status>>;

    fn call(&mut self, request: tonic::Request<Bytes>) -> Self::Future {
        let work = (self.handler)(self.call.take().expect("a call has one request"), request.into_inner());
        let fault = |_| Err(Error::Internal("the server hit a fault of its own".into()));
        let answer = AssertUnwindSafe(work).catch_unwind().map(move |result| result.unwrap_or_else(fault));
        answer.map(|result| result.map(tonic::Response::new).map_err(status::from_error)).boxed()
    }
}

#[derive(Clone, Copy)]
struct Raw;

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
