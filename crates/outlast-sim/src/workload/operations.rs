//! Nexus: the endpoint, the operations that workflows call, and their handler.

use std::time::Duration;

use outlast_core::wire_span;
use outlast_proto::api::nexus::start_operation_response::{Async, Sync, Variant as Start};
use outlast_proto::api::nexus::{endpoint_target, request::Variant as Asked, response::Variant as Answered};
use outlast_proto::api::*;
use tonic::Code::{AlreadyExists, NotFound};

use super::api::{message, request, send, send_until_answered};
use super::{NAMESPACE, QUEUE, payload, queue, span, span_for, workers};
use crate::dice::{chance, pick, uses};

const ENDPOINT: &str = "payments";
/// Only a reset can keep an operation waiting this long: its outcome may have gone to another run.
pub const PATIENCE: Duration = Duration::from_secs(240);

pub async fn set_up() {
    let worker = endpoint_target::Worker { namespace: NAMESPACE.to_owned(), task_queue: QUEUE.to_owned() };
    let target = Some(nexus::EndpointTarget { variant: Some(endpoint_target::Variant::Worker(worker)) });
    let spec = Some(nexus::EndpointSpec { name: ENDPOINT.to_owned(), description: None, target });
    send_until_answered(&CreateNexusEndpointRequest { spec }, &[AlreadyExists]).await;
}

/// The operation's service says whether it is synchronous, and its name is the type of the workflow that may back it.
pub fn operation(backer: WorkflowType) -> CommandKind {
    CommandKind::from(message!(ScheduleNexusOperationCommandAttributes {
        endpoint: ENDPOINT.to_owned(),
        service: pick(["now", "later", "later"]).to_owned(),
        operation: backer.name,
        schedule_to_close_timeout: wire_span(PATIENCE),
        schedule_to_start_timeout: span_for("operation's schedule-to-start timeout", 0.15, 1..1000),
        start_to_close_timeout: span_for("operation's start-to-close timeout", 0.15, 1..3000),
    }))
}

/// The id of the workflow that backs an asynchronous operation.
pub fn backer_id(request_id: &str) -> String {
    format!("backer-{request_id}")
}

pub async fn do_task(task: PollNexusTaskQueueResponse) {
    let variant = match task.request.and_then(|request| request.variant).expect("a task has a request") {
        _ if uses("Nexus handler errs", 0.15) => None,
        Asked::StartOperation(request) => start(request).await.map(|variant| {
            Answered::StartOperation(nexus::StartOperationResponse { variant: Some(variant) })
        }),
        Asked::CancelOperation(request) => {
            let workflow_execution =
                Some(message!(WorkflowExecution { workflow_id: request.operation_token }));
            let cancel = request!(RequestCancelWorkflowExecutionRequest { workflow_execution });
            send(&cancel, &[NotFound]).await.map(|_| Answered::CancelOperation(Default::default()))
        }
    };
    let task_token = task.task_token;
    if !workers::delay_or_drop().await {
        return;
    }
    if variant.is_some() {
        let response = Some(nexus::Response { variant });
        send(&request!(RespondNexusTaskCompletedRequest { task_token, response }), &[NotFound]).await;
    } else {
        let kind = if chance(0.2) { "BAD_REQUEST" } else { "UNAVAILABLE" };
        let failure = Some(outlast_core::nexus::handler_failure(kind, Default::default(), "a drill"));
        send(&request!(RespondNexusTaskFailedRequest { task_token, failure }), &[NotFound]).await;
    }
}

/// Gives nothing if the server could not be reached.
async fn start(request: nexus::StartOperationRequest) -> Option<Start> {
    if request.service == "now" {
        return Some(Start::SyncSuccess(message!(Sync { payload: Some(payload(&request.request_id)) })));
    }
    let to = callback::Nexus { url: request.callback, header: request.callback_header };
    let start = request!(StartWorkflowExecutionRequest {
        workflow_id: backer_id(&request.request_id),
        workflow_type: Some(request.operation.into()),
        task_queue: queue(QUEUE),
        workflow_task_timeout: span(1000..4000),
        identity: request.request_id.clone(),
        request_id: request.request_id,
        completion_callbacks: vec![message!(Callback { variant: Some(callback::Variant::Nexus(to)) })],
    });
    send(&start, &[]).await?.ok()?;
    Some(Start::AsyncSuccess(message!(Async { operation_token: start.workflow_id })))
}
