//! Nexus endpoints, and what the workers behind them answer.

use outlast_core::nexus::{Outcome, handler_failure};
use outlast_core::{Error, Result};
use outlast_proto::api::nexus::start_operation_response::Variant as Start;
use outlast_proto::api::nexus::{EndpointSpec, endpoint_target, response};
use outlast_proto::api::*;
use outlast_proto::token::TaskKind;

use crate::call::Call;
use crate::method::{Access, Class, Standby, Waits};
use crate::nexus::failures;
use crate::routes::Routes;
use crate::routing::Routing;

const PAGE_DEFAULT: usize = 100;

const BY_TOKEN: Routing = Routing::TaskToken(&[3]);

pub fn declare(routes: &mut Routes) {
    routes.add(create, Routing::Cluster, Access::Administer, Class::Other, Waits::Never, Standby::Forward);
    routes.add(get, Routing::AnyNode, Access::Read, Class::Other, Waits::Never, Standby::PreferCopy);
    routes.add(list, Routing::AnyNode, Access::Read, Class::Bulky, Waits::Never, Standby::PreferCopy);
    routes.add(update, Routing::Cluster, Access::Administer, Class::Other, Waits::Never, Standby::Forward);
    routes.add(delete, Routing::Cluster, Access::Administer, Class::Other, Waits::Never, Standby::Forward);
    routes.add(task_completed, BY_TOKEN, Access::Work, Class::Report, Waits::Never, Standby::Forward);
    routes.add(task_failed, BY_TOKEN, Access::Work, Class::Report, Waits::Never, Standby::Forward);
}

fn approve(call: &Call, spec: Option<EndpointSpec>) -> Result<EndpointSpec> {
    let spec = spec.ok_or_else(|| Error::invalid("spec is not set"))?;
    if let Some(endpoint_target::Variant::External(external)) =
        spec.target.as_ref().and_then(|it| it.variant.as_ref())
    {
        call.workflows().approve_endpoint_url(&external.url)?;
    }
    Ok(spec)
}

async fn create(call: Call, request: CreateNexusEndpointRequest) -> Result<CreateNexusEndpointResponse> {
    let spec = approve(&call, request.spec)?;
    let secret = [call.node().world.entropy(), call.node().world.entropy()];
    let edit =
        call.engine().namespaces.edit_cluster(|cx, cluster| cluster.endpoints.create(cx, spec, secret));
    Ok(CreateNexusEndpointResponse { endpoint: Some(edit.await?) })
}

async fn update(call: Call, request: UpdateNexusEndpointRequest) -> Result<UpdateNexusEndpointResponse> {
    let UpdateNexusEndpointRequest { id, version, spec } = request;
    let spec = approve(&call, spec)?;
    let edit =
        call.engine().namespaces.edit_cluster(|cx, cluster| cluster.endpoints.update(cx, &id, version, spec));
    Ok(UpdateNexusEndpointResponse { endpoint: Some(edit.await?) })
}

async fn delete(call: Call, request: DeleteNexusEndpointRequest) -> Result<DeleteNexusEndpointResponse> {
    let DeleteNexusEndpointRequest { id, version } = request;
    call.engine().namespaces.edit_cluster(|_, cluster| cluster.endpoints.remove(&id, version)).await?;
    Ok(Default::default())
}

async fn get(call: Call, request: GetNexusEndpointRequest) -> Result<GetNexusEndpointResponse> {
    let registry = call.registry();
    let (_, endpoint) = registry.endpoints().find(&request.id)?;
    Ok(GetNexusEndpointResponse { endpoint: Some(endpoint.clone()) })
}

async fn list(call: Call, request: ListNexusEndpointsRequest) -> Result<ListNexusEndpointsResponse> {
    let count = usize::try_from(request.page_size).map_err(|_| Error::invalid("page_size is negative"))?;
    let count = if count == 0 { PAGE_DEFAULT } else { count }.min(call.limits().list_page_rows.max(1));
    let registry = call.registry();
    let mut rest = registry.endpoints().iter().filter(|(name, _)| {
        name.as_bytes() >= request.next_page_token.as_slice()
            && (request.name.is_empty() || request.name == *name)
    });
    Ok(ListNexusEndpointsResponse {
        endpoints: rest.by_ref().take(count).map(|(_, endpoint)| endpoint.clone()).collect(),
        next_page_token: rest.next().map(|(name, _)| name.into()).unwrap_or_default(),
    })
}

#[expect(deprecated, reason = "older SDKs answer in these fields")]
async fn task_completed(
    call: Call,
    request: RespondNexusTaskCompletedRequest,
) -> Result<RespondNexusTaskCompletedResponse> {
    let token = call.token(&request.namespace, &request.task_token, TaskKind::Nexus)?;
    let start = match request.response.and_then(|response| response.variant) {
        Some(response::Variant::StartOperation(start)) => start.variant,
        _ => None,
    };
    let outcome = start.map(|start| match start {
        Start::SyncSuccess(success) => Outcome { links: success.links, ..Outcome::success(success.payload) },
        Start::AsyncSuccess(started) => {
            let token = if started.operation_token.is_empty() {
                started.operation_id
            } else {
                started.operation_token
            };
            Outcome { links: started.links, ..Outcome::running(token) }
        }
        Start::Failure(failure) => {
            let is_canceled = matches!(failure.failure_info, Some(FailureInfo::CanceledFailureInfo(_)));
            Outcome::unsuccessful(is_canceled, failure)
        }
        Start::OperationError(error) => {
            let is_canceled = error.operation_state == "canceled";
            Outcome::unsuccessful(is_canceled, failures::from_message(error.failure.unwrap_or_default()))
        }
    });
    if let Some(outcome) = &outcome {
        outcome.check_token()?;
    }
    call.workflows().answer_nexus_task(&token, outcome)?;
    Ok(Default::default())
}

#[expect(deprecated, reason = "older SDKs answer in this field")]
async fn task_failed(
    call: Call,
    request: RespondNexusTaskFailedRequest,
) -> Result<RespondNexusTaskFailedResponse> {
    let token = call.token(&request.namespace, &request.task_token, TaskKind::Nexus)?;
    let failure = match (request.failure, request.error) {
        (Some(failure @ Failure { failure_info: Some(FailureInfo::NexusHandlerFailureInfo(_)), .. }), _) => {
            failure
        }
        (None, Some(error)) => {
            let failure = handler_failure(&error.error_type, error.retry_behavior(), "");
            Failure { cause: error.failure.map(|it| failures::from_message(it).into()), ..failure }
        }
        _ => return Err(Error::invalid("failure must be set, with nexus_handler_failure_info")),
    };
    call.workflows().answer_nexus_task(&token, Some(Outcome::mishap(failure)))?;
    Ok(Default::default())
}
