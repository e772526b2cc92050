//! Temporal's API over gRPC, and a health check over HTTP.
//!
//! Knows nothing of how anything is stored. The rules, and most validation, are in the core.

mod admission;
mod call;
mod calls;
mod grpc;
mod routes;
mod status;

use std::sync::Arc;

pub use grpc::serve_grpc;
use outlast_history::Engine;
use outlast_system::System;
use routes::Routes;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

pub struct Frontend {
    engine: Engine,
    system: System,
    admission: admission::Admission,
    routes: Routes,
}

impl Frontend {
    pub fn new(engine: Engine, system: System) -> Arc<Self> {
        Arc::new(Self { engine, system, admission: Default::default(), routes: calls::routes() })
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }
}

/// Serves until `stop`.
pub async fn serve_http(listener: TcpListener, stop: CancellationToken) {
    let routes = axum::Router::new().route("/health", axum::routing::get(async || "ok\n"));
    // It never fails: errors of single connections are handled inside.
    _ = axum::serve(listener, routes).with_graceful_shutdown(stop.cancelled_owned()).await;
}
