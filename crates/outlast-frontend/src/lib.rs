//! Temporal's API over gRPC, and a health check over HTTP.
//!
//! Knows nothing of how anything is stored. The rules, and most validation, are in the core.

mod admission;
mod call;
mod calls;
mod forward;
mod grpc;
mod routes;
mod status;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::Bytes;
use call::{Call, Caller};
pub use grpc::serve_grpc;
use http::{HeaderMap, StatusCode};
use outlast_history::Engine;
use outlast_system::System;
use routes::Routes;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tonic::Status;

pub struct Frontend {
    engine: Engine,
    system: System,
    admission: admission::Admission,
    routes: Routes,
    is_retiring: AtomicBool,
}

impl Frontend {
    pub fn new(engine: Engine, system: System) -> Arc<Self> {
        let (admission, is_retiring) = Default::default();
        let frontend = Arc::new(Self { engine, system, admission, routes: calls::routes(), is_retiring });
        let shared = &frontend.engine.shared;
        shared.cluster.register::<forward::Forward>(&frontend);
        calls::register(shared);
        frontend
    }

    /// Serves a call of the API, by its gRPC path. Dropping the future cancels it.
    pub async fn call(
        self: &Arc<Self>,
        path: &str,
        headers: &HeaderMap,
        body: Bytes,
    ) -> Result<Bytes, Status> {
        let route = self.routes.find(path).map_err(status::from_error)?;
        let call =
            Call::new(self.clone(), Caller::of(headers), route.purpose, self.engine.shared.draining.clone());
        self.run(route, path, call, body).await.map_err(status::from_error)
    }

    /// Whether a load balancer should send clients here.
    pub fn is_ready(&self) -> bool {
        !self.is_retiring.load(Relaxed) && self.engine.shared.cluster.is_in_touch()
    }

    /// It is no longer ready, but goes on serving.
    pub fn retire(&self) {
        self.is_retiring.store(true, Relaxed);
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }
}

/// Serves until `stop`.
pub async fn serve_http(frontend: Arc<Frontend>, listener: TcpListener, stop: CancellationToken) {
    let ready = async move || match frontend.is_ready() {
        true => (StatusCode::OK, "ready\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "not ready\n"),
    };
    let routes = axum::Router::new().route("/health", axum::routing::get(async || "ok\n"));
    let routes = routes.route("/ready", axum::routing::get(ready));
    // It never fails: errors of single connections are handled inside.
    _ = axum::serve(listener, routes).with_graceful_shutdown(stop.cancelled_owned()).await;
}
