//! Makes the Nexus calls that runs have recorded: to a worker, to another run, or to a URL outside.

use std::ops::ControlFlow;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use outlast_cluster::Request;
use outlast_core::namespace::Namespace;
use outlast_core::nexus::*;
use outlast_core::run::{Attempt, Content, Run};
use outlast_core::{Error, Execution, HistorySlice, NamespaceKey, QueueId, Result, Role, Selector, Time};
use outlast_matching::Until;
use outlast_proto::api::*;
use outlast_proto::token::{TaskKind, TaskToken};
use prost::Message;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout, timeout_at};

use super::answers::Answers;
use super::in_flight::{InFlight, Permit};
use super::remote::RemoteTask;
use super::{Dispatch, Workflows, relay};
use crate::host::{Service, Transaction, WireQueue};

/// Whoever waits for a worker can say better why a call timed out, so it gets to speak first.
const LEEWAY: Duration = Duration::from_secs(1);
/// How long the end of an operation waits for the answer to its cancellation.
const CANCEL_WAIT: Duration = Duration::from_secs(1);

/// The servers beyond the cluster. Each call is dropped when its time is up.
#[async_trait]
pub trait Outside: Send + Sync {
    /// Refuses a URL that would not be called.
    fn approve(&self, url: &str, is_endpoint: bool) -> Result<()>;

    /// One name for the URL's server, however that is spelled.
    fn origin(&self, url: &str) -> String;

    async fn request(&self, url: &str, request: nexus::Request) -> Outcome;

    /// `times` are when the workflow started and closed.
    async fn call_back(&self, to: callback::Nexus, outcome: Outcome, times: [Time; 2]) -> Outcome;
}

#[derive(Default)]
pub struct Nexus {
    outside: OnceLock<Arc<dyn Outside>>,
    /// Empty if the worker answered as it would a cancellation.
    pub answers: Answers<Option<Outcome>>,
    in_flight: InFlight,
}

impl Nexus {
    fn admit(&self, attempt: &Attempt, bytes_max: usize) -> Option<Permit> {
        let receiver = match (&attempt.content, self.outside.get()) {
            (Content::Request { request, .. }, _) => request.endpoint.clone(),
            (Content::Callback { to, .. }, Some(outside)) if to.url != INSIDE => outside.origin(&to.url),
            (Content::Callback { .. }, _) => INSIDE.to_owned(),
        };
        self.in_flight.admit(receiver, attempt.event_bytes, bytes_max)
    }
}

/// A start or a cancellation, with where its endpoint leads.
#[derive(Clone, PartialEq, Message)]
pub(super) struct NexusCall {
    #[prost(message, optional, tag = 1)]
    queue: Option<WireQueue>,
    /// In place of a queue.
    #[prost(string, tag = 2)]
    url: String,
    #[prost(message, required, tag = 3)]
    request: nexus::Request,
    /// Of the operation's start.
    #[prost(string, tag = 4)]
    request_id: String,
    #[prost(uint64, tag = 5)]
    timeout_us: u64,
}

/// How an operation has ended.
#[derive(Clone, PartialEq, Message)]
pub(super) struct Callback {
    #[prost(string, tag = 1)]
    pub token: String,
    #[prost(message, required, tag = 2)]
    pub outcome: Outcome,
}

pub fn register(workflows: &Arc<Workflows>) {
    workflows.shared().cluster.register::<AskWorker>(workflows);
    workflows.shared().cluster.register::<CompleteOperation>(workflows);
}

impl Workflows {
    /// Without it, no URL is allowed.
    pub fn set_outside(&self, outside: Arc<dyn Outside>) {
        assert!(self.nexus.outside.set(outside).is_ok(), "there is one way out");
    }

    pub fn outside(&self) -> Result<&dyn Outside> {
        let closed = || Error::invalid("no URL may be called, since the setting nexus_allowed_urls is empty");
        self.nexus.outside.get().map(Arc::as_ref).ok_or_else(closed)
    }

    pub(super) fn approve_callbacks(&self, request: &StartWorkflowExecutionRequest) -> Result<()> {
        request.completion_callbacks.iter().try_for_each(|it| match &it.variant {
            Some(callback::Variant::Nexus(to)) if to.url != INSIDE => self.outside()?.approve(&to.url, false),
            _ => Ok(()),
        })
    }

    /// Records the attempts that are due, and makes them once that is durable.
    pub(super) fn make_calls(self: &Arc<Self>, tx: &mut Transaction<Self>) {
        let (cx, mut begun) = (&tx.cx, Vec::new());
        for run in tx.execution.members().filter(|run| run.has_calls()) {
            for (attempt, room) in
                run.begin_attempts(cx, |it| self.nexus.admit(it, cx.limits.nexus_calls_bytes))
            {
                begun.push((
                    run.row_id(),
                    run.history_slice(attempt.event_id..attempt.event_id + 1),
                    attempt,
                    room,
                ));
            }
        }
        for (row_id, source, attempt, room) in begun {
            let (shared, workflows, entity_id) = (self.shared().clone(), self.clone(), tx.entity_id.clone());
            let from = tx.cx.namespace.clone();
            let work = async move {
                let (id, _room) = (attempt.id, room);
                let outcome = match timeout(
                    attempt.timeout + LEEWAY,
                    workflows.attempt(&from, attempt, source),
                )
                .await
                {
                    Ok(outcome) => outcome.unwrap_or_else(|error| Outcome::error("UNAVAILABLE", error)),
                    Err(_) => Outcome::error("UPSTREAM_TIMEOUT", "the request timed out"),
                };
                let record =
                    workflows.step(entity_id.namespace, &entity_id.name, Selector::RowId(row_id), |tx| {
                        if let Some(run) = tx.execution.found() {
                            run.end_attempt(&tx.cx, id, outcome);
                        }
                        Ok(())
                    });
                // If this fails, the attempt is made again when its time is up.
                _ = record.await;
            };
            tx.after_commit(move || shared.spawn(work));
        }
    }

    /// An error is worth another attempt: an operator can mend a setting, and a node can come back.
    async fn attempt(
        self: &Arc<Self>,
        from: &Namespace,
        attempt: Attempt,
        source: HistorySlice,
    ) -> Result<Outcome> {
        let event = self.shared().read_event(&source).await?;
        match (attempt.content, event.attributes) {
            (Content::Callback { mut to, link, started_at }, closing) => {
                let token = to.header.remove(OPERATION_TOKEN).unwrap_or_default();
                let outcome = Outcome { token, links: vec![link], ..Outcome::of_close(closing) };
                if to.url != INSIDE {
                    let closed_at = event.event_time.unwrap_or_default().into();
                    return Ok(self.outside()?.call_back(to, outcome, [started_at, closed_at]).await);
                }
                let token = to.header.get(CALLBACK_TOKEN).map_or("", String::as_str);
                match self.route_callback(token, outcome, from.replicated().map(|it| &*it.peer)).await {
                    Err(Error::Invalid(message)) => Ok(Outcome::error("BAD_REQUEST", message)),
                    Err(Error::NotFound(message)) => Ok(Outcome::error("NOT_FOUND", message)),
                    other => other.map(|()| Outcome::success(None)),
                }
            }
            (
                Content::Request { endpoint_id, mut request },
                Some(EventKind::NexusOperationScheduledEventAttributes(scheduled)),
            ) => {
                request.header.extend(scheduled.nexus_header);
                if let Some(nexus::request::Variant::StartOperation(start)) = &mut request.variant {
                    start.payload = scheduled.input;
                }
                let (request_id, timeout_us) = (scheduled.request_id, attempt.timeout.as_micros() as u64);
                let call = NexusCall { request: *request, request_id, timeout_us, ..Default::default() };
                self.call_endpoint(from, &endpoint_id, call).await
            }
            _ => Err(Error::damaged("a Nexus operation has no Scheduled event")),
        }
    }

    /// Makes the call on this cluster, or on the one that can reach the endpoint's target.
    async fn call_endpoint(
        self: &Arc<Self>,
        caller: &Namespace,
        endpoint_id: &str,
        mut call: NexusCall,
    ) -> Result<Outcome> {
        let (registry, name) = (self.shared().registry(), &call.request.endpoint);
        let callers_peer = caller.replicated().map(|it| &*it.peer);
        let endpoints = registry.endpoints_for(caller, Some(endpoint_id), name);
        let peer = match endpoints.destination(endpoint_id, name) {
            None => return Ok(Outcome::error("NOT_FOUND", "endpoint not registered")),
            Some(Destination::Queue(queue)) => {
                let handler = registry.by_key(queue.namespace);
                call.queue = Some(queue.into());
                handler.map_or(callers_peer, |it| it.active_peer())
            }
            Some(Destination::Url(url)) => {
                let is_own = std::ptr::eq(endpoints, registry.endpoints());
                let is_allowed = self.outside().is_ok_and(|outside| outside.approve(&url, true).is_ok());
                call.url = url;
                callers_peer.filter(|_| !is_own && !is_allowed)
            }
        };
        match peer {
            Some(peer) => Ok(self.relay(peer, relay::Content::NexusCall(call.into())).await?.outcome),
            None => self.call_here(call).await,
        }
    }

    pub(super) async fn call_here(self: &Arc<Self>, call: NexusCall) -> Result<Outcome> {
        let (shared, NexusCall { queue, url, mut request, request_id, timeout_us }) = (self.shared(), call);
        let Some(queue) = queue.map(QueueId::from) else {
            request
                .header
                .insert(REQUEST_TIMEOUT.to_owned(), timeout_header(Duration::from_micros(timeout_us)));
            return Ok(self.outside()?.request(&url, request).await);
        };
        let handler = shared.registry().by_key(queue.namespace).cloned();
        let handler =
            handler.ok_or_else(|| Error::Unavailable("the endpoint's namespace is not found".into()))?;
        // Its workers' polls go to the active cluster.
        shared.require_active(queue.namespace)?;
        // An operation is within a ramp or not by its id, as a workflow is.
        let version_queue =
            handler.deployments().destination(queue.kind, &queue.name, &request_id, false).version_queue;
        shared
            .cluster
            .ask(
                self,
                &AskWorker { queue: queue.in_version_queue(version_queue).into(), request, timeout_us },
            )
            .await
    }

    /// The operation that a callback token stands for.
    pub async fn unseal(&self, token: &str) -> Result<OperationRef> {
        // Out of touch, it might not know the key yet.
        self.shared().cluster.await_touch().await?;
        let registry = self.shared().registry();
        registry.endpoints().unseal(token, &registry)
    }

    /// Ends the operation that a callback token stands for, on the cluster where its caller is active.
    pub async fn complete_operation(self: &Arc<Self>, token: &str, outcome: Outcome) -> Result<()> {
        self.route_callback(token, outcome, None).await
    }

    /// The token may have been made by `handlers_peer`, for a caller that this cluster does not have.
    async fn route_callback(
        self: &Arc<Self>,
        token: &str,
        outcome: Outcome,
        handlers_peer: Option<&str>,
    ) -> Result<()> {
        let (unsealed, registry) = (self.unseal(token).await, self.shared().registry());
        let peer = match &unsealed {
            Ok(operation) => {
                registry.by_key(NamespaceKey(operation.namespace)).and_then(|it| it.active_peer())
            }
            Err(Error::Invalid(_)) => handlers_peer,
            Err(_) => None,
        };
        let Some(peer) = peer else { return self.complete_here(unsealed?, outcome).await };
        let callback = Callback { token: token.to_owned(), outcome };
        self.relay(peer, relay::Content::Callback(callback.into())).await.map(drop)
    }

    pub(super) async fn complete_here(
        self: &Arc<Self>,
        operation: OperationRef,
        outcome: Outcome,
    ) -> Result<()> {
        let is_taken = self.shared().cluster.ask(self, &CompleteOperation { operation, outcome }).await?;
        is_taken.then_some(()).ok_or_else(|| Error::not_found("operation not found, or already ended"))
    }

    pub fn answer_nexus_task(&self, token: &TaskToken, outcome: Option<Outcome>) -> Result<()> {
        let reply = self.take_nexus_task(token)?;
        _ = reply.ok_or_else(|| Error::not_found("Nexus task not found, or already expired"))?.send(outcome);
        Ok(())
    }

    pub(super) fn take_nexus_task(
        &self,
        token: &TaskToken,
    ) -> Result<Option<oneshot::Sender<Option<Outcome>>>> {
        self.shared().cluster.require(Role::Matching.shard_of(&token.workflow_id))?;
        Ok(self.nexus.answers.take(token))
    }
}

/// Waits for the queue's next poller, and then for its answer.
#[derive(Message)]
struct AskWorker {
    #[prost(message, required, tag = 1)]
    queue: WireQueue,
    #[prost(message, required, tag = 2)]
    request: nexus::Request,
    #[prost(uint64, tag = 3)]
    timeout_us: u64,
}

impl Request for AskWorker {
    const METHOD: &str = "AskWorker";
    type Service = Workflows;
    type Reply = Outcome;

    async fn serve(&self, workflows: &Arc<Workflows>) -> Result<Outcome> {
        let (shared, queue) = (workflows.shared(), QueueId::from(self.queue.clone()));
        let until = Instant::now() + Duration::from_micros(self.timeout_us);
        let late = |what| Ok(Outcome::error("UPSTREAM_TIMEOUT", format!("upstream timeout: {what}")));
        loop {
            shared.cluster.require(queue.shard())?;
            let Ok(poller) = timeout_at(until, shared.matching.next_poller(&queue)).await else {
                return late("no worker took the task");
            };
            let poller = poller.ok_or(Error::NotOwner(queue.shard()))?;
            let token = TaskToken {
                kind: TaskKind::Nexus.into(),
                namespace: queue.namespace.0,
                workflow_id: queue.split().1.to_owned(),
                run_id: self.request.endpoint.clone(),
                scheduled_event_id: 0,
                stamp: shared.world.entropy() as u64 | 1,
            };
            let (mut request, time_left) = (self.request.clone(), timeout_header(until - Instant::now()));
            // Older SDKs look for the second spelling.
            request
                .header
                .extend([REQUEST_TIMEOUT, "Request-Timeout"].map(|it| (it.to_owned(), time_left.clone())));
            let (task_token, request) = (token.encode_to_vec(), Some(request));
            let response = PollNexusTaskQueueResponse { task_token, request, ..Default::default() };
            let expected = workflows.nexus.answers.expect(&token, queue.shard());
            poller.deliver(Dispatch::remote(
                workflows,
                RemoteTask { token, response: response.encode_to_vec().into() },
            ));
            let is_start = matches!(self.request.variant, Some(nexus::request::Variant::StartOperation(_)));
            match timeout_at(until, expected.answer()).await {
                Ok(Some(Some(outcome))) => return Ok(outcome),
                Ok(Some(None)) if is_start => {
                    return Ok(Outcome::error("INTERNAL", "the worker gave no outcome"));
                }
                Ok(Some(None)) => return Ok(Outcome::success(None)),
                Ok(None) => {}
                Err(_) => return late("the worker did not answer"),
            }
        }
    }
}

#[derive(Message)]
struct CompleteOperation {
    #[prost(message, required, tag = 1)]
    operation: OperationRef,
    #[prost(message, required, tag = 2)]
    outcome: Outcome,
}

impl Request for CompleteOperation {
    const METHOD: &str = "CompleteOperation";
    type Service = Workflows;
    /// Whether the operation has ended by this callback, now or when it first came.
    type Reply = bool;

    async fn serve(&self, workflows: &Arc<Workflows>) -> Result<bool> {
        if self.complete(workflows).await? {
            return Ok(true);
        }
        let Self { operation, outcome } = self;
        let Some(id) = operation.callback_id(outcome) else { return Ok(false) };
        let has_come = |tx: &mut Transaction<Workflows>| Ok(tx.execution.found().is_some());
        workflows
            .step(NamespaceKey(operation.namespace), &operation.workflow_id, Selector::Signal(id), has_come)
            .await
    }
}

impl CompleteOperation {
    /// Returns whether the operation was waiting.
    async fn complete(&self, workflows: &Arc<Workflows>) -> Result<bool> {
        let OperationRef { namespace, workflow_id, scheduled_event_id: id, request_id } =
            self.operation.clone();
        // A caller that has closed keeps the outcome for a reset, even if its workflow id has a later run.
        let caller = Selector::Operation(id, request_id);
        // A standby may not know of the operation yet.
        workflows.shared().require_active(NamespaceKey(namespace))?;
        let complete = |tx: &mut Transaction<Workflows>| {
            let caller = tx.execution.found();
            caller.is_some_and(|run| run.complete_operation(&tx.cx, &self.operation, self.outcome.clone()))
        };
        let is_cancelling = move |execution: &Execution<Run>| {
            execution.current.as_ref().is_some_and(|run| run.is_cancelling(id))
        };
        // A cancellation often causes the end, and history should have the handler's answer to it first.
        let first = workflows.step(NamespaceKey(namespace), &workflow_id, caller.clone(), |tx| {
            if is_cancelling(tx.execution) {
                tx.watch(move |execution| (!is_cancelling(execution)).then_some(()))
                    .map(ControlFlow::Continue)
            } else {
                Ok(ControlFlow::Break(complete(tx)))
            }
        });
        let watch = match first.await? {
            ControlFlow::Break(was_waiting) => return Ok(was_waiting),
            ControlFlow::Continue(watch) => watch,
        };
        let until = Until { at: Instant::now() + CANCEL_WAIT, hurry: workflows.shared().draining.clone() };
        watch.wait(workflows.shared(), &until).await?;
        workflows.step(NamespaceKey(namespace), &workflow_id, caller, |tx| Ok(complete(tx))).await
    }
}
