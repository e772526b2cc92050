//! Temporal's API over gRPC and HTTP, with who may call it and what it has counted.
//!
//! Knows nothing of how anything is stored. The rules, and most validation, are in the core.

mod admission;
mod call;
mod calls;
mod descriptors;
mod forward;
mod grpc;
mod listen;
mod metrics;
mod nexus;
mod overload;
mod routes;
pub mod security;
mod standby;
mod status;
mod web;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use call::{Call, Caller};
pub use descriptors::has_unknown_fields;
pub use grpc::serve_grpc;
use http::{Extensions, HeaderMap};
pub use listen::Listener;
pub use nexus::NexusClient;
use outlast_core::Error;
use outlast_history::Engine;
use outlast_system::System;
use routes::Routes;
use security::{Authorities, Principal, Security};
pub use status::to_error;
use tokio::time::Instant;
use tonic::{Code, Status};
pub use web::{read_history, serve_http};

pub struct Frontend {
    engine: Engine,
    system: System,
    admission: admission::Admission,
    enrolments: calls::deployments::Enrolments,
    gate: overload::Gate,
    workers: outlast_matching::Workers,
    routes: Routes,
    security: OnceLock<Security>,
    metrics: metrics::Metrics,
    is_retiring: AtomicBool,
}

impl Frontend {
    pub fn new(engine: Engine, system: System) -> Arc<Self> {
        let (admission, security, metrics, is_retiring) = Default::default();
        let frontend = Arc::new(Self {
            gate: overload::Gate::new(&engine),
            workers: Default::default(),
            engine,
            system,
            admission,
            enrolments: Default::default(),
            routes: calls::routes(),
            security,
            metrics,
            is_retiring,
        });
        let node = &frontend.engine.node;
        node.cluster.register::<forward::Forward>(&frontend);
        calls::register(&frontend);
        calls::deployments::register(&frontend);
        frontend
    }

    /// From now on, every call needs credentials.
    pub fn secure(&self, authorities: Authorities) {
        let security = Security::new(&self.engine, &self.system, authorities);
        assert!(self.security.set(security).is_ok(), "a server is secured once");
    }

    /// Serves a call of the API, by its gRPC path. Dropping the future cancels it.
    pub async fn call(
        self: &Arc<Self>,
        path: &str,
        headers: &HeaderMap,
        body: Bytes,
    ) -> Result<Bytes, Status> {
        self.call_with(path, headers, &Extensions::new(), body).await
    }

    /// `extensions` are those of a request from one of the listeners, and tell of its client certificate.
    pub async fn call_with(
        self: &Arc<Self>,
        path: &str,
        headers: &HeaderMap,
        extensions: &Extensions,
        body: Bytes,
    ) -> Result<Bytes, Status> {
        let (route, node, began_at) = (self.routes.find(path), &self.engine.node, Instant::now());
        let serve = |principal| async {
            let route = route.clone()?;
            let call = Call::new(
                self.clone(),
                Caller::of(headers),
                principal,
                route.purpose,
                node.supervisor.draining().clone(),
            );
            self.run(route, path, call, body.clone()).await
        };
        let result = match self.security.get() {
            None => serve(None).await,
            Some(security) => Box::pin(security.guard(path, (headers, extensions), &body, serve)).await,
        };
        let (result, method) =
            (result.map_err(status::from_error), route.map_or("", |_| routes::method(path)));
        let code = result.as_ref().map_or_else(Status::code, |_| Code::Ok);
        self.metrics.count_call(method, code, began_at.elapsed());
        if let Some(cause) = result.as_ref().err().and_then(status::limit) {
            self.metrics.count_throttled(node, headers, cause);
        }
        result
    }

    /// A server that checks no credentials knows nobody, and refuses nobody.
    async fn identify(
        &self,
        headers: &HeaderMap,
        extensions: &Extensions,
    ) -> Result<Option<Arc<Principal>>, Error> {
        let Some(security) = self.security.get() else { return Ok(None) };
        security.identify(headers, extensions).await.map(Some)
    }

    /// Whether a load balancer should send clients here.
    pub fn is_ready(&self) -> bool {
        !self.is_retiring.load(Relaxed) && self.engine.node.cluster.is_in_touch()
    }

    /// It is no longer ready, but goes on serving.
    pub fn retire(&self) {
        self.is_retiring.store(true, Relaxed);
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }
}
