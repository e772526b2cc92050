//! Temporal's API over gRPC and HTTP, with who may call it and what it has counted.
//!
//! A call comes from a listener (`grpc/`, `web/`), is judged (`security/`) and admitted (`overload/`), and runs
//! its handler (`calls/`) on the node that owns its shard (`routing.rs`, `forward.rs`). Each stage acts on the
//! method's one declaration (`method.rs`).
//!
//! Knows nothing of how anything is stored. The rules, and most validation, are in the core.

mod call;
mod caller;
mod calls;
mod components;
mod deployments;
mod descriptors;
mod fields;
mod forward;
mod found_namespace;
mod grpc;
mod listen;
mod method;
mod metrics;
mod namespace_limits;
mod nexus;
mod overload;
mod queue_stats;
mod routes;
mod routing;
mod schema;
pub mod security;
mod standby;
mod status;
mod web;

use std::sync::Arc;

use bytes::Bytes;
use call::Call;
use caller::Caller;
use components::Components;
pub use descriptors::has_unknown_fields;
use found_namespace::FoundNamespace;
pub use grpc::serve_grpc;
use http::{Extensions, HeaderMap};
pub use listen::Listener;
use metrics::Metrics;
pub use nexus::NexusClient;
use outlast_core::Error;
use outlast_history::{Engine, Node};
use outlast_system::System;
use overload::Gate;
use routes::{Route, Routes};
use security::{Authorities, Principal, Security};
pub use status::to_error;
use tokio::time::Instant;
use tonic::{Code, Status};
pub use web::{read_history, serve_http};

pub struct Frontend {
    components: Arc<Components>,
    routes: Routes,
    gate: Gate,
    metrics: Metrics,
}

/// A call as a listener has it, beside its request.
struct Incoming<'a> {
    path: &'a str,
    /// Missing if the server has no such method.
    route: Option<&'a Route>,
    headers: &'a HeaderMap,
    /// They tell of the connection's client certificate.
    extensions: &'a Extensions,
    /// If the listener has looked for it already.
    namespace: Option<FoundNamespace>,
}

impl Frontend {
    /// With `authorities`, every call needs credentials, and [`Self::start_security`] must follow.
    pub fn new(engine: Engine, system: System, authorities: Option<Authorities>) -> Arc<Self> {
        let (gate, routes) = (Gate::new(&engine), calls::routes());
        let security = authorities.map(|it| Security::new(&engine, &system, it, routes.methods()));
        let components = Components::new(engine, system, security);
        calls::register_requests(&components);
        let frontend = Arc::new(Self { components, routes, gate, metrics: Metrics::default() });
        frontend.node().cluster.register::<schema::ForwardCall>(&frontend);
        frontend
    }

    /// Begins the background work of a server that checks credentials. The engine must have started, or the first
    /// exchange of revocations could time out while the node is still joining its cluster.
    pub fn start_security(&self) {
        if let Some(security) = self.components.security() {
            security.start();
        }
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
        let route = self.routes.find(path);
        self.serve(Incoming { path, route, headers, extensions, namespace: None }, body).await
    }

    /// Judges the caller, runs the call, and counts it.
    async fn serve(&self, incoming: Incoming<'_>, body: Bytes) -> Result<Bytes, Status> {
        let Incoming { path, route, headers, extensions, namespace } = incoming;
        let (node, request) = (self.node(), &body);
        let began_at = Instant::now();
        let run_as = move |principal| async move {
            let route = route.ok_or_else(|| self.routes.unimplemented(path))?;
            let namespace = namespace.unwrap_or_else(|| FoundNamespace::in_request(&node.registry, request));
            let hurry = node.supervisor.draining().clone();
            let class = route.method.class;
            let call =
                Call::new(self.components.clone(), Caller::of(headers), principal, class, namespace, hurry);
            self.run(route, call, request.clone()).await
        };
        let result = match self.components.security() {
            None => run_as(None).await,
            Some(security) => Box::pin(security.guard(path, headers, extensions, request, run_as)).await,
        };

        let result = result.map_err(status::from_error);
        let code = result.as_ref().map_or_else(Status::code, |_| Code::Ok);
        self.metrics.count_call(route.map_or("", |route| route.method.name()), code, began_at.elapsed());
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
        let Some(security) = self.components.security() else { return Ok(None) };
        security.identify(headers, extensions).await.map(Some)
    }

    /// Whether a load balancer should send clients here.
    pub fn is_ready(&self) -> bool {
        self.components.is_ready()
    }

    /// The node is no longer ready, but goes on serving.
    pub fn retire(&self) {
        self.components.retire();
    }

    pub fn engine(&self) -> &Engine {
        &self.components.engine
    }

    fn node(&self) -> &Node {
        &self.engine().node
    }
}
