//! Makes the Nexus calls that runs have recorded: to a worker, to another run, or to a URL outside.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use outlast_cluster::Request;
use outlast_core::deployment::Lane;
use outlast_core::nexus::*;
use outlast_core::run::{Attempt, Content, Run};
use outlast_core::{Alias, Error, Excerpt, Family, NamespaceKey, QueueId, Result, Role, Time};
use outlast_matching::Until;
use outlast_proto::api::*;
use outlast_proto::token::{TaskKind, TaskToken};
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout, timeout_at};

use super::afar::Relayed;
use super::answers::Answers;
use super::{Delivery, Workflows};
use crate::host::{Service, Turn, WireQueue};

/// What a call counts for beside its payload. It also bounds the sockets that calls hold.
const CALL_BYTES: usize = 32 << 10;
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
    /// By receiver, so that one that is down holds up no other.
    bytes_held: Arc<Mutex<BTreeMap<String, usize>>>,
}

struct Room {
    bytes_held: Arc<Mutex<BTreeMap<String, usize>>>,
    receiver: String,
    bytes: usize,
}

impl Nexus {
    fn admit(&self, attempt: &Attempt, bytes_max: usize) -> Option<Room> {
        let receiver = match (&attempt.content, self.outside.get()) {
            (Content::Request { request, .. }, _) => request.endpoint.clone(),
            (Content::Callback { to, .. }, Some(outside)) if to.url != INSIDE => outside.origin(&to.url),
            (Content::Callback { .. }, _) => INSIDE.to_owned(),
        };
        let bytes = CALL_BYTES + attempt.event_bytes;
        let mut all = self.bytes_held.lock();
        let held = all.entry(receiver.clone()).or_default();
        (*held == 0 || *held + bytes <= bytes_max).then(|| {
            *held += bytes;
            Room { bytes_held: self.bytes_held.clone(), receiver, bytes }
        })
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        let mut all = self.bytes_held.lock();
        let held = all.remove_entry(&self.receiver).map(|(receiver, held)| (receiver, held - self.bytes));
        all.extend(held.filter(|(_, held)| *held > 0));
    }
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
    pub(super) fn make_calls(self: &Arc<Self>, turn: &mut Turn<Self>) {
        let (cx, mut begun) = (&turn.cx, Vec::new());
        for run in turn.family.members().filter(|run| run.has_calls()) {
            for (attempt, room) in
                run.begin_attempts(cx, |it| self.nexus.admit(it, cx.limits.nexus_calls_bytes))
            {
                begun.push((run.key(), run.excerpt(attempt.event_id..attempt.event_id + 1), attempt, room));
            }
        }
        for (key, source, attempt, room) in begun {
            let (shared, workflows, address) = (self.shared().clone(), self.clone(), turn.address.clone());
            let work = async move {
                let (id, _room) = (attempt.id, room);
                let outcome =
                    match timeout(attempt.timeout + LEEWAY, workflows.attempt(attempt, source)).await {
                        Ok(outcome) => outcome.unwrap_or_else(|error| Outcome::error("UNAVAILABLE", error)),
                        Err(_) => Outcome::error("UPSTREAM_TIMEOUT", "the request timed out"),
                    };
                let record = workflows.step(address.namespace, &address.name, Alias::Key(key), |turn| {
                    if let Some(run) = turn.family.found() {
                        run.end_attempt(&turn.cx, id, outcome);
                    }
                    Ok(())
                });
                // If this fails, the attempt is made again when its time is up.
                _ = record.await;
            };
            turn.after_commit(move || shared.spawn(work));
        }
    }

    /// An error is worth another attempt: an operator can mend a setting, and a node can come back.
    async fn attempt(self: &Arc<Self>, attempt: Attempt, source: Excerpt) -> Result<Outcome> {
        let shared = self.shared();
        let event = shared.read_event(&source).await?;
        match (attempt.content, event.attributes) {
            (Content::Callback { mut to, link, started_at }, closing) => {
                let token = to.header.remove(OPERATION_TOKEN).unwrap_or_default();
                let outcome = Outcome { token, links: vec![link], ..Outcome::of_close(closing) };
                if to.url != INSIDE {
                    let closed_at = event.event_time.unwrap_or_default().into();
                    return Ok(self.outside()?.call_back(to, outcome, [started_at, closed_at]).await);
                }
                let token = to.header.get(CALLBACK_TOKEN).map_or("", String::as_str);
                let delivery = async { self.complete_operation(self.unseal(token).await?, outcome).await };
                match delivery.await {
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
                let destination = shared.directory().endpoints().destination(&endpoint_id, &request.endpoint);
                match destination {
                    Some(Destination::Queue(queue)) => {
                        // An operation is within a ramp or not by its id, as a workflow is.
                        let lane = shared.directory().by_key(queue.namespace).map_or(Lane::MAIN, |it| {
                            it.registry()
                                .destination(queue.kind, &queue.name, &scheduled.request_id, false)
                                .lane
                        });
                        let (queue, timeout_us) = (queue.in_lane(lane), attempt.timeout.as_micros() as u64);
                        let ask = AskWorker { queue: queue.into(), request: *request, timeout_us };
                        shared.cluster.ask(self, &ask).await
                    }
                    Some(Destination::Url(url)) => {
                        request.header.insert(REQUEST_TIMEOUT.to_owned(), timeout_header(attempt.timeout));
                        Ok(self.outside()?.request(&url, *request).await)
                    }
                    None => Ok(Outcome::error("NOT_FOUND", "endpoint not registered")),
                }
            }
            _ => Err(Error::damaged("a Nexus operation has no Scheduled event")),
        }
    }

    /// The operation that a callback token stands for.
    pub async fn unseal(&self, token: &str) -> Result<OperationRef> {
        // Out of touch, it might not know the key yet.
        self.shared().cluster.await_touch().await?;
        let directory = self.shared().directory();
        directory.endpoints().unseal(token, &directory)
    }

    pub async fn complete_operation(
        self: &Arc<Self>,
        operation: OperationRef,
        outcome: Outcome,
    ) -> Result<()> {
        let was_waiting = self.shared().cluster.ask(self, &CompleteOperation { operation, outcome }).await?;
        was_waiting.then_some(()).ok_or_else(|| Error::not_found("operation not found, or already ended"))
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
        self.shared().cluster.require(Role::Matching.slot_of(&token.workflow_id))?;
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
            shared.cluster.require(queue.slot())?;
            let Ok(poller) = timeout_at(until, shared.matching.next_poller(&queue)).await else {
                return late("no worker took the task");
            };
            let poller = poller.ok_or(Error::Elsewhere(queue.slot()))?;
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
            let expected = workflows.nexus.answers.expect(&token, queue.slot());
            poller.deliver(Delivery::relayed(
                workflows,
                Relayed { token, response: response.encode_to_vec().into() },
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
    /// Whether the operation was waiting.
    type Reply = bool;

    async fn serve(&self, workflows: &Arc<Workflows>) -> Result<bool> {
        let OperationRef { namespace, workflow_id, scheduled_event_id: id, .. } = self.operation.clone();
        // A standby may not know of the operation yet.
        workflows.shared().require_active(NamespaceKey(namespace))?;
        let complete = |turn: &mut Turn<Workflows>| {
            let caller = turn.family.found();
            caller.is_some_and(|run| run.complete_operation(&turn.cx, &self.operation, self.outcome.clone()))
        };
        let is_cancelling =
            move |family: &Family<Run>| family.current.as_ref().is_some_and(|run| run.is_cancelling(id));
        // A cancellation often causes the end, and history should have the handler's answer to it first.
        let first = workflows.step(NamespaceKey(namespace), &workflow_id, Alias::Current, |turn| {
            if is_cancelling(turn.family) {
                turn.watch(move |family| (!is_cancelling(family)).then_some(())).map(ControlFlow::Continue)
            } else {
                Ok(ControlFlow::Break(complete(turn)))
            }
        });
        let watch = match first.await? {
            ControlFlow::Break(was_waiting) => return Ok(was_waiting),
            ControlFlow::Continue(watch) => watch,
        };
        let until = Until { at: Instant::now() + CANCEL_WAIT, hurry: workflows.shared().draining.clone() };
        watch.wait(workflows.shared(), &until).await?;
        workflows.step(NamespaceKey(namespace), &workflow_id, Alias::Current, |turn| Ok(complete(turn))).await
    }
}
