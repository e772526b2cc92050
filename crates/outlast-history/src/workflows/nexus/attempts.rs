//! One attempt at a start, cancellation or callback: to a worker, to another run, or to a URL outside.

use std::sync::Arc;
use std::time::Duration;

use outlast_core::namespace::Namespace;
use outlast_core::nexus::*;
use outlast_core::run::{Attempt, Content};
use outlast_core::{EntityId, Error, HistorySlice, QueueId, Result, RowId, Selector};
use outlast_proto::api::*;
use tokio::time::timeout;

use crate::host::{Service, Transaction};
use crate::schema::{NexusCall, relay_request};
use crate::workflows::Workflows;
use crate::workflows::in_flight::Permit;

/// Whoever waits for a worker can say better why a call timed out, so it gets to speak first.
const LEEWAY: Duration = Duration::from_secs(1);

/// An attempt that a run has recorded.
struct Begun {
    row_id: RowId,
    /// The event that has what is to be sent.
    source: HistorySlice,
    attempt: Attempt,
    _permit: Permit,
}

impl Workflows {
    /// Records the attempts that are due, and makes them once that is durable.
    pub(in crate::workflows) fn begin_nexus_attempts(self: &Arc<Self>, tx: &mut Transaction<Self>) {
        let bytes_max = tx.cx.limits.nexus_calls_bytes;
        let mut all_begun = Vec::new();
        for run in tx.execution.members().filter(|run| run.has_calls()) {
            for (attempt, permit) in run.begin_attempts(&tx.cx, |attempt| self.admit(attempt, bytes_max)) {
                let source = run.history_slice(attempt.event_id..=attempt.event_id);
                all_begun.push(Begun { row_id: run.row_id(), source, attempt, _permit: permit });
            }
        }
        for begun in all_begun {
            let work = self.clone().attempt_and_record(tx.cx.namespace.clone(), tx.entity_id.clone(), begun);
            let supervisor = self.node().supervisor.clone();
            tx.after_commit(move || supervisor.spawn(work));
        }
    }

    fn admit(&self, attempt: &Attempt, bytes_max: usize) -> Option<Permit> {
        let receiver = match (&attempt.content, &self.nexus.outside) {
            (Content::Request { request, .. }, _) => request.endpoint.clone(),
            (Content::Callback { to, .. }, Some(outside)) if to.url != INSIDE => outside.origin(&to.url),
            (Content::Callback { .. }, _) => INSIDE.to_owned(),
        };
        self.nexus.in_flight.admit(receiver, attempt.event_bytes, bytes_max)
    }

    async fn attempt_and_record(self: Arc<Self>, from: Arc<Namespace>, entity_id: EntityId, begun: Begun) {
        let Begun { row_id, source, attempt, _permit } = begun;
        let attempt_id = attempt.id;
        let outcome = match timeout(attempt.timeout + LEEWAY, self.attempt(&from, attempt, source)).await {
            Ok(Ok(outcome)) => outcome,
            Ok(Err(error)) => Outcome::error("UNAVAILABLE", error),
            Err(_) => Outcome::error("UPSTREAM_TIMEOUT", "the request timed out"),
        };
        let record = self.step(entity_id.namespace, &entity_id.name, Selector::RowId(row_id), |tx| {
            if let Some(run) = tx.execution.found() {
                run.end_attempt(&tx.cx, attempt_id, outcome);
            }
            Ok(())
        });
        // If this fails, the attempt is made again when its time is up.
        _ = record.await;
    }

    /// An error is worth another attempt: an operator can mend a setting, and a node can come back.
    async fn attempt(
        self: &Arc<Self>,
        from: &Namespace,
        attempt: Attempt,
        source: HistorySlice,
    ) -> Result<Outcome> {
        let event = self.node().histories.read_event(&source).await?;
        match (attempt.content, event.attributes) {
            (Content::Callback { mut to, link, started_at }, closing) => {
                let token = to.header.remove(OPERATION_TOKEN).unwrap_or_default();
                let outcome = Outcome { token, links: vec![link], ..Outcome::of_close(closing) };
                if to.url != INSIDE {
                    let closed_at = event.event_time.unwrap_or_default().into();
                    return Ok(self.outside()?.call_back(to, outcome, started_at, closed_at).await);
                }
                let token = to.header.get(CALLBACK_TOKEN).map_or("", String::as_str);
                match self.route_callback(token, outcome, peer_of(from)).await {
                    Ok(()) => Ok(Outcome::success(None)),
                    Err(Error::Invalid(message)) => Ok(Outcome::error("BAD_REQUEST", message)),
                    Err(Error::NotFound(message)) => Ok(Outcome::error("NOT_FOUND", message)),
                    Err(error) => Err(error),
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
                let call = NexusCall {
                    request: *request,
                    request_id: scheduled.request_id,
                    timeout_us: attempt.timeout.as_micros() as u64,
                    ..Default::default()
                };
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
        let (registry, name) = (self.node().registry.snapshot(), &call.request.endpoint);
        let endpoints = registry.endpoints_for(caller, Some(endpoint_id), name);
        let peer = match endpoints.destination(endpoint_id, name) {
            None => return Ok(Outcome::error("NOT_FOUND", "endpoint not registered")),
            Some(Destination::Queue(queue)) => {
                let handler = registry.by_key(queue.namespace);
                call.queue = Some(queue.into());
                handler.map_or(peer_of(caller), |handler| handler.active_peer())
            }
            Some(Destination::Url(url)) => {
                let is_own_endpoint = std::ptr::eq(endpoints, registry.endpoints());
                let is_allowed_here = self.approve_endpoint_url(&url).is_ok();
                call.url = url;
                peer_of(caller).filter(|_| !is_own_endpoint && !is_allowed_here)
            }
        };
        match peer {
            Some(peer) => {
                Ok(self.relay.send(peer, relay_request::Content::NexusCall(call.into())).await?.outcome)
            }
            None => self.call_here(call).await,
        }
    }

    pub(in crate::workflows) async fn call_here(self: &Arc<Self>, call: NexusCall) -> Result<Outcome> {
        let NexusCall { queue, url, mut request, request_id, timeout_us } = call;
        let Some(queue) = queue.map(QueueId::from) else {
            let time_left = timeout_header(Duration::from_micros(timeout_us));
            request.header.insert(REQUEST_TIMEOUT.to_owned(), time_left);
            return Ok(self.outside()?.request(&url, request).await);
        };
        let registry = &self.node().registry;
        let handler = registry.snapshot().by_key(queue.namespace).cloned();
        let handler =
            handler.ok_or_else(|| Error::Unavailable("the endpoint's namespace is not found".into()))?;
        // Its workers' polls go to the active cluster.
        registry.require_active(queue.namespace)?;
        // An operation is within a ramp or not by its id, as a workflow is.
        let asks_for_ramping = false;
        let destination =
            handler.deployments().destination(queue.kind, &queue.name, &request_id, asks_for_ramping);
        let version_queue = destination.version_queue;
        self.ask_worker(queue.in_version_queue(version_queue), request, timeout_us).await
    }
}

/// The other cluster of a replicated namespace.
fn peer_of(namespace: &Namespace) -> Option<&str> {
    namespace.replicated().map(|replication| &*replication.peer)
}
