//! Updates, and update-with-start.

use outlast_core::{Error, Result, require};
use outlast_proto::api::execute_multi_operation_request::operation::Operation;
use outlast_proto::api::execute_multi_operation_response::{Response, response::Response as Part};
use outlast_proto::api::*;

use super::workflows::{HISTORY_WAIT, StartLink, or_archived};
use crate::call::Call;
use crate::method::{Access, Class, Standby, Waits};
use crate::routes::Routes;
use crate::routing::Routing;

const BY_EXECUTION: Routing = Routing::WorkflowId(&[2, 1]);
const BY_UPDATE_REF: Routing = Routing::WorkflowId(&[2, 1, 1]);
const BY_START: Routing = Routing::WorkflowId(&[2, 1, 2]);

/// An update that has no id gets one on the client's node, which sends the call again if its shard moves.
pub fn declare(routes: &mut Routes) {
    routes
        .add(update, BY_EXECUTION, Access::Write, Class::Other, Waits::AfterWork, Standby::Forward)
        .begins_on_clients_node();
    routes.add(poll, BY_UPDATE_REF, Access::Read, Class::Finish, Waits::LongPoll, Standby::Forward);
    routes
        .add(update_with_start, BY_START, Access::Write, Class::Start, Waits::AfterWork, Standby::Forward)
        .begins_on_clients_node();
}

/// Gives the update an id, if it has none.
fn give_id(call: &Call, request: &mut UpdateWorkflowExecutionRequest) {
    if let Some(update) = &mut request.request
        && let Some(meta) = &mut update.meta
        && meta.update_id.is_empty()
    {
        meta.update_id = call.generated_id();
    }
}

async fn update(
    call: Call,
    mut request: UpdateWorkflowExecutionRequest,
) -> Result<UpdateWorkflowExecutionResponse> {
    // First, since a call that has been given an id cannot go to another cluster.
    let namespace = call.namespace_key(&request.namespace)?;
    give_id(&call, &mut request);
    let response = call.workflows().update(namespace, request, call.wait_to_deadline(HISTORY_WAIT)).await?;
    call.require_time_left()?;
    Ok(response)
}

async fn poll(
    call: Call,
    request: PollWorkflowExecutionUpdateRequest,
) -> Result<PollWorkflowExecutionUpdateResponse> {
    let reference = request.update_ref.ok_or_else(|| Error::invalid("update_ref is not set"))?;
    let namespace = call.namespace(&request.namespace)?;
    let until = call.wait_to_deadline(HISTORY_WAIT);
    let stored =
        call.workflows().poll_update(namespace.key(), reference.clone(), request.wait_policy, until).await;
    let UpdateWorkflowExecutionResponse { outcome, stage, update_ref, .. } =
        or_archived(stored, || call.system().archive.update_outcome(&namespace, reference)).await?;
    call.require_time_left()?;
    Ok(PollWorkflowExecutionUpdateResponse { outcome, stage, update_ref, ..Default::default() })
}

async fn update_with_start(
    call: Call,
    request: ExecuteMultiOperationRequest,
) -> Result<ExecuteMultiOperationResponse> {
    let namespace = call.namespace_key(&request.namespace)?;
    let operations: Vec<_> = request.operations.into_iter().map(|operation| operation.operation).collect();
    let Ok([Some(Operation::StartWorkflow(mut start)), Some(Operation::UpdateWorkflow(mut update))]) =
        <[_; 2]>::try_from(operations)
    else {
        return Err(Error::invalid("operations must be exactly a start and an update"));
    };
    for named in [&start.namespace, &update.namespace] {
        require!(
            named.is_empty() || *named == request.namespace,
            "an operation's namespace differs from the request's"
        );
    }
    give_id(&call, &mut update);
    start.namespace = request.namespace;
    let link = StartLink::of(&start);
    let (started, updated) = call
        .workflows()
        .update_with_start(namespace, start, update, call.wait_to_deadline(HISTORY_WAIT))
        .await?;
    call.require_time_left()?;
    let parts = [Part::StartWorkflow(link.response(started)), Part::UpdateWorkflow(updated)];
    Ok(ExecuteMultiOperationResponse {
        responses: parts.map(|part| Response { response: Some(part) }).into(),
    })
}
