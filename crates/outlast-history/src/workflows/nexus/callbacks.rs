//! Ends a Nexus operation with the outcome that its callback brings.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use outlast_cluster::{Request, Routed};
use outlast_core::nexus::{OperationRef, Outcome};
use outlast_core::run::Run;
use outlast_core::{Error, Execution, NamespaceKey, Result, Role, Selector, Shard};
use outlast_matching::Until;
use tokio::time::Instant;

use crate::host::{Service, Transaction};
use crate::schema::relay_request::Content;
use crate::schema::{Callback, CompleteOperation};
use crate::workflows::Workflows;

/// How long the end of an operation waits for the answer to its cancellation.
const CANCEL_WAIT: Duration = Duration::from_secs(1);

impl Workflows {
    /// The operation that a callback token stands for.
    pub async fn unseal(&self, token: &str) -> Result<OperationRef> {
        // Out of touch, this node might not know the signing key yet.
        self.node().cluster.await_touch().await?;
        let registry = self.node().registry.snapshot();
        registry.endpoints().unseal(token, &registry)
    }

    /// Ends the operation that a callback token stands for, on the cluster where its caller is active.
    pub async fn complete_operation(self: &Arc<Self>, token: &str, outcome: Outcome) -> Result<()> {
        self.route_callback(token, outcome, None).await
    }

    /// The token may have been made by `handlers_peer`, for a caller that this cluster does not have.
    pub(super) async fn route_callback(
        self: &Arc<Self>,
        token: &str,
        outcome: Outcome,
        handlers_peer: Option<&str>,
    ) -> Result<()> {
        let unsealed = self.unseal(token).await;
        let registry = self.node().registry.snapshot();
        let peer = match &unsealed {
            Ok(operation) => {
                registry.by_key(NamespaceKey(operation.namespace)).and_then(|caller| caller.active_peer())
            }
            Err(Error::Invalid(_)) => handlers_peer,
            Err(_) => None,
        };
        let Some(peer) = peer else { return self.complete_here(unsealed?, outcome).await };
        let callback = Callback { token: token.to_owned(), outcome };
        self.relay.send(peer, Content::Callback(callback.into())).await?;
        Ok(())
    }

    pub(in crate::workflows) async fn complete_here(
        self: &Arc<Self>,
        operation: OperationRef,
        outcome: Outcome,
    ) -> Result<()> {
        self.node().cluster.ask(self, &CompleteOperation { operation, outcome }).await
    }
}

impl Routed for CompleteOperation {
    fn shard(&self) -> Shard {
        Role::History.shard_of(&self.operation.workflow_id)
    }
}

impl Request for CompleteOperation {
    const METHOD: &str = "CompleteOperation";
    type Service = Workflows;
    type Reply = ();

    async fn serve(&self, workflows: &Arc<Workflows>) -> Result<()> {
        let is_taken = self.complete(workflows).await? || self.has_come_before(workflows).await?;
        if is_taken { Ok(()) } else { Err(Error::not_found("operation not found, or already ended")) }
    }
}

impl CompleteOperation {
    /// Returns whether the operation was waiting.
    async fn complete(&self, workflows: &Arc<Workflows>) -> Result<bool> {
        let OperationRef { namespace, workflow_id, request_id, .. } = self.operation.clone();
        let scheduled_event_id = self.operation.scheduled_event_id();
        let (node, namespace) = (workflows.node(), NamespaceKey(namespace));
        // A caller that has closed keeps the outcome for a reset, even if its workflow id has a later run.
        let caller = Selector::Operation(scheduled_event_id, request_id);
        // A standby may not know of the operation yet.
        node.registry.require_active(namespace)?;
        let complete = |tx: &mut Transaction<Workflows>| {
            let caller = tx.execution.found();
            caller.is_some_and(|run| run.complete_operation(&tx.cx, &self.operation, self.outcome.clone()))
        };
        let is_cancelling = move |execution: &Execution<Run>| {
            execution.current.as_deref().is_some_and(|run| run.is_cancelling(scheduled_event_id))
        };
        // A cancellation often causes the end, and history should have the handler's answer to it first.
        let first_try = workflows.step(namespace, &workflow_id, caller.clone(), |tx| {
            if !is_cancelling(tx.execution) {
                return Ok(ControlFlow::Break(complete(tx)));
            }
            let cancelled = tx.watch(move |execution| (!is_cancelling(execution)).then_some(()))?;
            Ok(ControlFlow::Continue(cancelled))
        });
        let cancelled = match first_try.await? {
            ControlFlow::Break(was_waiting) => return Ok(was_waiting),
            ControlFlow::Continue(cancelled) => cancelled,
        };
        let until = Until { at: Instant::now() + CANCEL_WAIT, hurry: node.supervisor.draining().clone() };
        cancelled.wait(node, &until).await?;
        workflows.step(namespace, &workflow_id, caller, |tx| Ok(complete(tx))).await
    }

    /// A run remembers a callback as it does a signal, by an id.
    async fn has_come_before(&self, workflows: &Arc<Workflows>) -> Result<bool> {
        let Self { operation, outcome } = self;
        let Some(id) = operation.callback_id(outcome) else { return Ok(false) };
        let is_found = |tx: &mut Transaction<Workflows>| Ok(tx.execution.found().is_some());
        let namespace = NamespaceKey(operation.namespace);
        workflows.step(namespace, &operation.workflow_id, Selector::Signal(id), is_found).await
    }
}
