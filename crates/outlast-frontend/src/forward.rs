//! Any node takes any call. It reads the call's routing key, and sends the call as it came to the node that owns
//! that shard. Only there is the request decoded, and its handler run.
//!
//! If the shard moves meanwhile, the handler fails with [`Error::NotOwner`], and the call is sent again.

use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::select_all;
use outlast_cluster::{NodeId, Request, Scope};
use outlast_core::namespace::Namespace;
use outlast_core::{Error, NamespaceKey, Result, Role, Shard};
use prost::Message;
use tokio_util::sync::CancellationToken;

use crate::Frontend;
use crate::call::Call;
use crate::caller::Caller;
use crate::fields::text_at;
use crate::found_namespace::FoundNamespace;
use crate::method::{Class, Method};
use crate::routes::Route;
use crate::routing::Routing;
use crate::schema::ForwardCall;

impl Frontend {
    /// Runs the call on whichever node, of whichever cluster, can serve it.
    pub(crate) async fn run(&self, route: &Route, call: Call, body: Bytes) -> Result<Bytes> {
        let answer = match self.run_in_cluster(route, call.clone(), body.clone()).await {
            Err(Error::NamespaceNotActive(key)) => {
                Box::pin(self.serve_inactive(key, route, call, body)).await?
            }
            answer => answer?,
        };
        if self.node().cluster.is_in_touch() {
            return Ok(answer);
        }
        // A node that wakes from a pause holds tasks which may have timed out and gone to others by now.
        if route.method.class == Class::TaskPoll {
            Ok(Bytes::new())
        } else if route.method.returns_tasks {
            Err(Error::Unavailable("this node lost touch with its cluster during the call".into()))
        } else {
            Ok(answer)
        }
    }

    /// Admits the call, and runs its handler here or on the node that owns its shard.
    pub(crate) async fn run_in_cluster(&self, route: &Route, call: Call, body: Bytes) -> Result<Bytes> {
        let cluster = &self.node().cluster;
        let via = &call.caller().via;
        let mut admitted = self.gate.admit(&route.method, call.found_namespace(), via, &body).await?;
        // Out of touch, this node might not know of a change to a namespace.
        cluster.await_touch().await?;
        loop {
            let run_here = async {
                let scope = route_call(&route.method, &call, &body)?;
                scope.confine(route.handle(call.clone(), body.clone())).await
            };
            let shard = match admitted.serve(run_here).await {
                Err(Error::NotOwner(shard)) if may_pass_on(call.caller(), shard) => shard,
                result => return result,
            };
            let forward = || {
                let mut caller = call.caller_by_now();
                caller.via.push(cluster.id());
                caller.is_admitted = shard.role() != Role::Frontend;
                ForwardCall { path: route.method.path.clone(), body: body.clone(), caller }.encode_to_vec()
            };
            // With no response, this node has become the owner meanwhile.
            if let Some(response) = Box::pin(cluster.ask_owner::<ForwardCall>(shard, forward)).await? {
                return Ok(response);
            }
        }
    }
}

/// Fails with `NotOwner` if the call is for another node. Otherwise gives the shards that its handler may touch.
fn route_call(method: &Method, call: &Call, request: &Bytes) -> Result<Scope> {
    let cluster = &call.node().cluster;
    // A node that is alone owns every shard, and only debug builds check the scope.
    if cluster.is_alone() && !cfg!(debug_assertions) {
        return Ok(Scope::AnyShard);
    }
    let namespace = find_namespace(method, call, request);
    let namespace_key = namespace.as_ref().map_or(NamespaceKey::ROOT, |namespace| namespace.key());
    let scope = method.routing.scope(namespace_key, request);
    let Scope::Only(shard) = scope else { return Ok(scope) };
    if cluster.is_alone() || method.is_routed_late {
        return Ok(scope);
    }
    // The shard's owner will take the call for one that has been counted against its namespace's limits.
    if method.class != Class::Control && method.routing != Routing::Cluster {
        // The handler says why there is no namespace.
        let Some(namespace) = namespace else { return Ok(scope) };
        call.admit(&namespace)?;
    }
    if cluster.owns(shard) { Ok(scope) } else { Err(Error::NotOwner(shard)) }
}

fn find_namespace(method: &Method, call: &Call, request: &Bytes) -> Option<Arc<Namespace>> {
    match method.routing {
        // Some of these requests do not open with their namespace.
        Routing::Registration(path) => call.namespace_in_any_role(text_at(request, path)).ok(),
        _ => call.found_namespace().get_afresh(&call.node().registry, request),
    }
}

/// A call goes from the client's node to the frontend that keeps its namespace's limits, if it has any,
/// and from there to its owner. A node that gets it by mistake sends it back.
fn may_pass_on(caller: &Caller, to: Shard) -> bool {
    caller.via.is_empty() || (!caller.is_admitted && to.role() != Role::Frontend)
}

impl Request for ForwardCall {
    const METHOD: &str = "ForwardCall";
    type Service = Frontend;
    type Reply = Bytes;

    async fn serve(&self, frontend: &Arc<Frontend>) -> Result<Bytes> {
        let (node, routes) = (frontend.node(), &frontend.routes);
        let route = routes.find(&self.path).ok_or_else(|| routes.unimplemented(&self.path))?;
        let namespace = FoundNamespace::in_request(&node.registry, &self.body);
        let hurry = CancellationToken::new();
        // The client's node has judged the caller.
        let principal = None;
        let (components, caller) = (frontend.components.clone(), self.caller.clone());
        let call = Call::new(components, caller, principal, route.method.class, namespace, hurry.clone());

        let mut work = pin!(frontend.run(route, call, self.body.clone()));
        let leaving = |id: &NodeId| Box::pin(node.cluster.leaving(*id));
        let result = tokio::select! {
            biased;
            result = &mut work => result,
            // A node that the call came through is shutting down, and waits for the answer.
            _ = select_all(self.caller.via.iter().map(leaving)) => {
                hurry.cancel();
                work.await
            }
        };
        result.map_err(|error| match error {
            // This node has already tried the copy and the other cluster, and the sender must not try them again:
            // it may not know all that the call has done, such as the id that it was given.
            Error::NamespaceNotActive(_) => Error::Unavailable(error.to_string()),
            error => error,
        })
    }
}
