//! The other end of a run's Nexus calls. A call is printed when it is made, and waits for a command to answer it.

use std::collections::BTreeMap;

use outlast_core::namespace::{Namespace, Registration};
use outlast_core::nexus::{CALLBACK_TOKEN, OperationRef, Outcome};
use outlast_core::run::{Attempt, AttemptId, Content};
use outlast_core::{Context, OwnedRunId, Selector};
use outlast_proto::api::HistoryEvent;
use outlast_proto::api::nexus::{EndpointSpec, EndpointTarget, Link, endpoint_target, request};

use super::host::Host;
use super::phrase::Phrase;
use super::requests;

pub const ENDPOINT: &str = "payments";

/// The registration that holds the cluster's endpoints.
pub fn cluster_with_endpoint(cx: &Context) -> Namespace {
    let worker = endpoint_target::Worker { namespace: cx.namespace.name().into(), task_queue: "till".into() };
    let target = EndpointTarget { variant: Some(endpoint_target::Variant::Worker(worker)) };
    let spec = EndpointSpec { name: ENDPOINT.into(), target: Some(target), ..Default::default() };
    let mut cluster = Registration::of_cluster(cx).namespace().clone();
    cluster.endpoints.create(cx, spec, [1, 2]).unwrap();
    cluster
}

#[derive(Default)]
pub struct Handler {
    /// `charge#2` is the second request to start an operation named `charge`, and `cancel-charge#1` the first
    /// to cancel one.
    requests: BTreeMap<String, Request>,
}

#[derive(Clone)]
struct Request {
    run_id: OwnedRunId,
    attempt_id: AttemptId,
    /// What the callback token of a start says.
    operation: Option<OperationRef>,
}

impl Handler {
    /// Gives the line to print. `source` is the event that the attempt reads.
    pub fn receive(
        &mut self,
        cx: &Context,
        run_id: OwnedRunId,
        attempt: Attempt,
        source: HistoryEvent,
    ) -> String {
        let Content::Request { request, .. } = attempt.content else {
            return format!("Nexus callback: {:?}", Outcome::of_close(source.attributes).verdict());
        };
        let (name, operation) = match request.variant.unwrap() {
            request::Variant::StartOperation(start) => {
                let token = &start.callback_header[CALLBACK_TOKEN];
                let operation = cx.registry.endpoints().unseal(token, &cx.registry).unwrap();
                assert_eq!(operation.request_id, start.request_id);
                (start.operation, Some(operation))
            }
            request::Variant::CancelOperation(cancel) => (format!("cancel-{}", cancel.operation), None),
        };
        let mut numbered = (1..).map(|number| format!("{name}#{number}"));
        let name = numbered.find(|name| !self.requests.contains_key(name)).unwrap();
        let is_repeat = operation.is_some() && self.requests.values().any(|seen| seen.operation == operation);
        let line =
            format!("Nexus request {name}{}", if is_repeat { ", with the same request id" } else { "" });
        self.requests.insert(name, Request { run_id, attempt_id: attempt.id, operation });
        line
    }
}

/// `handler REQUEST OUTCOME` answers a request.
pub fn answer(host: &mut Host, phrase: &Phrase) {
    let request = host.clients().handler.requests[phrase.word(1)].clone();
    host.step(Selector::run(request.run_id.borrowed()), |step| {
        step.execution.run()?.end_attempt(step.cx, request.attempt_id, outcome(phrase));
        Ok(())
    });
}

/// `callback REQUEST OUTCOME [from=SENDER]` ends an operation, with the token of a request that started it.
pub fn call_back(host: &mut Host, phrase: &Phrase) {
    let operation = host.clients().handler.requests[phrase.word(1)].operation.clone().unwrap();
    let sender = Link { url: phrase.option("from").unwrap_or("handler").into(), ..Default::default() };
    let outcome = Outcome { links: vec![sender], ..outcome(phrase) };
    let callback_id = operation.callback_id(&outcome).unwrap();

    let caller = Selector::Operation(operation.scheduled_event_id(), operation.request_id.clone());
    let was_waiting = host.step(caller, |step| {
        Ok(step.execution.found().is_some_and(|run| run.complete_operation(step.cx, &operation, outcome)))
    });
    if was_waiting.unwrap() {
        return;
    }
    let is_repeat = host.step(Selector::Signal(callback_id), |step| Ok(step.execution.found().is_some()));
    host.output.push(if is_repeat.unwrap() { "a repeat" } else { "no open run waits for it" }.into());
}

/// `accepts`, `succeeds`, `fails`, `gives-up` or `errs KIND`
fn outcome(phrase: &Phrase) -> Outcome {
    match phrase.word(2) {
        "accepts" => Outcome::running("token".into()),
        "succeeds" => Outcome::success(None),
        word @ ("fails" | "gives-up") => {
            let is_canceled = word == "gives-up";
            Outcome::unsuccessful(is_canceled, requests::failure())
        }
        "errs" => Outcome::error(phrase.word(3), "the handler erred"),
        other => panic!("a handler cannot answer {other:?}"),
    }
}
