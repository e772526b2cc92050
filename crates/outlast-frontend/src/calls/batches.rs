//! Batches.

use outlast_core::{Result, Role};
use outlast_proto::api::*;

use crate::call::Call;
use crate::method::{Access, Class, Standby, Waits};
use crate::routes::Routes;
use crate::routing::Routing;

const BY_NAMESPACE: Routing = Routing::Namespace(Role::Worker);

pub fn declare(routes: &mut Routes) {
    routes.add(start, BY_NAMESPACE, Access::Intervene, Class::Bulky, Waits::Never, Standby::Forward);
    routes.add(stop, BY_NAMESPACE, Access::Intervene, Class::Control, Waits::Never, Standby::Forward);
    routes.add(describe, BY_NAMESPACE, Access::Read, Class::Other, Waits::Never, Standby::ByRole);
    routes.add(list, Routing::AnyNode, Access::Read, Class::Bulky, Waits::Never, Standby::PreferCopy);
}

async fn start(call: Call, request: StartBatchOperationRequest) -> Result<StartBatchOperationResponse> {
    call.system().batches.start(call.namespace_key(&request.namespace)?, request).await?;
    Ok(Default::default())
}

async fn stop(call: Call, request: StopBatchOperationRequest) -> Result<StopBatchOperationResponse> {
    let namespace = call.namespace_key(&request.namespace)?;
    call.system()
        .batches
        .step_on_job(namespace, &request.job_id, |batch, cx| batch.stop(cx, request.reason))
        .await?;
    Ok(Default::default())
}

async fn describe(
    call: Call,
    request: DescribeBatchOperationRequest,
) -> Result<DescribeBatchOperationResponse> {
    call.system()
        .batches
        .step_on_job(
            call.namespace_key(&request.namespace)?,
            &request.job_id,
            |batch, _| Ok(batch.describe()),
        )
        .await
}

async fn list(call: Call, request: ListBatchOperationsRequest) -> Result<ListBatchOperationsResponse> {
    call.system().batches.list(call.namespace_key(&request.namespace)?, request).await
}
