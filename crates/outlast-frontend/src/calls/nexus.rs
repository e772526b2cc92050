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

const PAGE_DEFAULT: usize = 100;

pub fn declare(routes: &mut Routes) {
    routes.add(create, Access::Administer, Class::Other, Waits::Never, Standby::Forward);
    routes.add(get, Access::Read, Class::Other, Waits::Never, Standby::PreferCopy);
    routes.add(list, Access::Read, Class::Bulky, Waits::Never, Standby::PreferCopy);
    routes.add(update, Access::Administer, Class::Other, Waits::Never, Standby::Forward);
    routes.add(delete, Access::Administer, Class::Other, Waits::Never, Standby::Forward);
    routes.add(task_completed, Access::Work, Class::Report, Waits::Never, Standby::Forward);
    routes.add(task_failed, Access::Work, Class::Report, Waits::Never, Standby::Forward);
}

fn approve(call: &Call, spec: Option<EndpointSpec>) -> Result<EndpointSpec> {
    let spec = spec.ok_or_else(|| Error::invalid("spec is not set"))?;
    if let Some(endpoint_target::Variant::External(it)) =
        spec.target.as_ref().and_then(|it| it.variant.as_ref())
    {
        call.workflows().approve_endpoint_url(&it.url)?;
    }
    Ok(spec)
}

async fn create(call: Call, request: CreateNexusEndpointRequest) -> Result<CreateNexusEndpointResponse> {
    let (spec, secret) = (approve(&call, request.spec)?, [(); 2].map(|()| call.node().world.entropy()));
    let edit =
        call.engine().namespaces.edit_cluster(|cx, cluster| cluster.endpoints.create(cx, spec, secret));
    Ok(CreateNexusEndpointResponse { endpoint: Some(edit.await?) })
}

async fn update(call: Call, request: UpdateNexusEndpointRequest) -> Result<UpdateNexusEndpointResponse> {
    let (spec, id, version) = (approve(&call, request.spec)?, request.id, request.version);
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
    let endpoint = call.registry().endpoints().find(&request.id)?.1.clone();
    Ok(GetNexusEndpointResponse { endpoint: Some(endpoint) })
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
        Start::SyncSuccess(it) => Outcome { links: it.links, ..Outcome::success(it.payload) },
        Start::AsyncSuccess(it) => {
            let token = if it.operation_token.is_empty() { it.operation_id } else { it.operation_token };
            Outcome { links: it.links, ..Outcome::running(token) }
        }
        Start::Failure(it) => {
            Outcome::unsuccessful(matches!(it.failure_info, Some(FailureInfo::CanceledFailureInfo(_))), it)
        }
        Start::OperationError(it) => {
            let failure = failures::from_message(it.failure.unwrap_or_default());
            Outcome::unsuccessful(it.operation_state == "canceled", failure)
        }
    });
    outcome.iter().try_for_each(Outcome::check_token)?;
    call.workflows().answer_nexus_task(&token, outcome).map(|()| Default::default())
}

#[expect(deprecated, reason = "older SDKs answer in this field")]
async fn task_failed(
    call: Call,
    request: RespondNexusTaskFailedRequest,
) -> Result<RespondNexusTaskFailedResponse> {
    let token = call.token(&request.namespace, &request.task_token, TaskKind::Nexus)?;
    let failure = match (request.failure, request.error) {
        (Some(it @ Failure { failure_info: Some(FailureInfo::NexusHandlerFailureInfo(_)), .. }), _) => it,
        (None, Some(error)) => {
            let failure = handler_failure(&error.error_type, error.retry_behavior(), "");
            Failure { cause: error.failure.map(|it| failures::from_message(it).into()), ..failure }
        }
        _ => return Err(Error::invalid("failure must be set, with nexus_handler_failure_info")),
    };
    call.workflows().answer_nexus_task(&token, Some(Outcome::mishap(failure))).map(|()| Default::default())
}
