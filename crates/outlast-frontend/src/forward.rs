//! Any node takes any call. Its handler runs there until it needs a shard that another node owns, which
//! is before it has changed anything, and then the call goes to that node as it came.
//!
//! So a handler may change the entities of one shard only.

use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::select_all;
use outlast_cluster::{NodeId, Request};
use outlast_core::{Error, Result, Role, Shard};
use prost::Message;
use tokio_util::sync::CancellationToken;

use crate::call::Call;
use crate::caller::Caller;
use crate::found_namespace::FoundNamespace;
use crate::method::Class;
use crate::routes::Route;
use crate::schema::{ForwardCall, ForwardCallReply};
use crate::{Frontend, status};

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
            let shard = match admitted.serve(route.handle(call.clone(), body.clone())).await {
                Err(Error::NotOwner(shard)) if may_pass_on(call.caller(), shard) => shard,
                result => return result,
            };
            let forward = || {
                let mut caller = call.caller_by_now();
                caller.via.push(cluster.id());
                caller.is_admitted = shard.role() != Role::Frontend;
                ForwardCall { path: route.method.path.clone(), body: body.clone(), caller }.encode_to_vec()
            };
            match Box::pin(cluster.ask_owner::<ForwardCall>(shard, forward)).await? {
                Some(ForwardCallReply { refusal: Some(status), .. }) => {
                    return Err(Error::Relayed(status.into()));
                }
                Some(ForwardCallReply { body, refusal: None }) => return Ok(body),
                // This node has become the owner meanwhile.
                None => {}
            }
        }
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
    type Reply = ForwardCallReply;

    async fn serve(&self, frontend: &Arc<Frontend>) -> Result<ForwardCallReply> {
        let (node, routes) = (frontend.node(), &frontend.routes);
        let route = routes.find(&self.path).ok_or_else(|| routes.unimplemented(&self.path))?;
        let namespace = FoundNamespace::in_request(&node.registry, &self.body);
        let hurry = CancellationToken::new();
        // The client's node has judged the caller.
        let principal = None;
        let (backend, caller) = (frontend.backend.clone(), self.caller.clone());
        let call = Call::new(backend, caller, principal, route.method.class, namespace, hurry.clone());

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
        match result {
            Ok(body) => Ok(ForwardCallReply { body, refusal: None }),
            Err(not_owner @ Error::NotOwner(_)) => Err(not_owner),
            Err(error) => Ok(ForwardCallReply { body: Bytes::new(), refusal: Some(status::describe(error)) }),
        }
    }
}
