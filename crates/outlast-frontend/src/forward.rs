//! Any node takes any call. Its handler runs there until it needs a shard that another node owns, which
//! is before it has changed anything, and then the call goes to that node as it came.
//!
//! So a handler may change the machines of one shard only.

use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::select_all;
use outlast_cluster::{NodeId, Request};
use outlast_core::{Error, Result, Role, Shard};
use outlast_proto::api::multi_operation_execution_failure::OperationStatus;
use prost::Message;
use tokio_util::sync::CancellationToken;

use crate::admission::Purpose;
use crate::call::{Call, Caller};
use crate::routes::Route;
use crate::{Frontend, status};

#[derive(Message)]
pub struct Forward {
    #[prost(string, tag = 1)]
    path: String,
    #[prost(bytes = "bytes", tag = 2)]
    body: Bytes,
    #[prost(message, required, tag = 3)]
    caller: Caller,
}

#[derive(Message)]
pub struct Forwarded {
    #[prost(bytes = "bytes", tag = 1)]
    body: Bytes,
    #[prost(message, optional, tag = 2)]
    refusal: Option<OperationStatus>,
}

impl Request for Forward {
    const METHOD: &str = "Call";
    type Service = Frontend;
    type Reply = Forwarded;

    async fn serve(&self, frontend: &Arc<Frontend>) -> Result<Forwarded> {
        let (route, hurry) = (frontend.routes.find(&self.path)?, CancellationToken::new());
        let call = Call::new(frontend.clone(), self.caller.clone(), None, route.purpose, hurry.clone());
        let mut work = pin!(frontend.run(route, &self.path, call, self.body.clone()));
        let leaving = |node: &NodeId| Box::pin(frontend.engine.node.cluster.leaving(*node));
        let result = tokio::select! {
            biased;
            result = &mut work => result,
            _ = select_all(self.caller.via.iter().map(leaving)) => {
                hurry.cancel();
                work.await
            }
        };
        match result {
            Ok(body) => Ok(Forwarded { body, refusal: None }),
            Err(elsewhere @ Error::NotOwner(_)) => Err(elsewhere),
            Err(error) => Ok(Forwarded { body: Bytes::new(), refusal: Some(status::describe(error)) }),
        }
    }
}

impl Frontend {
    pub(crate) async fn run(&self, route: &Route, path: &str, call: Call, body: Bytes) -> Result<Bytes> {
        let answer = match self.follow(route, path, call.clone(), body.clone()).await {
            Err(Error::NamespaceNotActive(key)) => {
                Box::pin(self.serve_inactive(key, route, path, call, body)).await?
            }
            answer => answer?,
        };
        // A node that wakes from a pause holds tasks which may have timed out and gone to others by now.
        match crate::routes::method(path) {
            _ if self.engine.node.cluster.is_in_touch() => Ok(answer),
            _ if route.purpose == Purpose::TaskPoll => Ok(Bytes::new()),
            "RespondWorkflowTaskCompleted" | "StartWorkflowExecution" => {
                Err(Error::Unavailable("this node lost touch with its cluster during the call".into()))
            }
            _ => Ok(answer),
        }
    }

    pub(crate) async fn follow(&self, route: &Route, path: &str, call: Call, body: Bytes) -> Result<Bytes> {
        let cluster = &self.engine.node.cluster;
        let method = crate::routes::method(path);
        let mut admitted = self.gate.admit_via(&call.caller.via, method, route.purpose, &body).await?;
        // Out of touch, it might not know of a change to a namespace.
        cluster.await_touch().await?;
        loop {
            let shard = match admitted.serve(route.handle(call.clone(), body.clone())).await {
                Err(Error::NotOwner(shard)) if may_pass_on(&call.caller, shard) => shard,
                result => return result,
            };
            let forward = || {
                let mut caller = call.caller_by_now();
                caller.via.push(cluster.id());
                caller.is_admitted = shard.role() != Role::Frontend;
                Forward { path: path.to_owned(), body: body.clone(), caller }.encode_to_vec()
            };
            if let Some(Forwarded { body, refusal }) =
                Box::pin(cluster.ask_owner::<Forward>(shard, forward)).await?
            {
                return refusal.map_or(Ok(body), |status| Err(Error::Relayed(status.into())));
            }
        }
    }
}

/// A call goes from the client's node to the frontend that keeps its namespace's limits, if it has any,
/// and from there to its owner. A node that gets it by mistake sends it back.
fn may_pass_on(caller: &Caller, to: Shard) -> bool {
    caller.via.is_empty() || (!caller.is_admitted && to.role() != Role::Frontend)
}
