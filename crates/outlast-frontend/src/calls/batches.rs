//! Batches.

use outlast_core::Result;
use outlast_proto::api::*;

use crate::call::Call;
use crate::routes::Routes;

pub fn add(routes: &mut Routes) {
    routes.add(start).add(stop).add(describe).add(list);
}

async fn start(call: Call, request: StartBatchOperationRequest) -> Result<StartBatchOperationResponse> {
    call.system().batches.start(call.key(&request.namespace)?, request).await?;
    Ok(Default::default())
}

async fn stop(call: Call, request: StopBatchOperationRequest) -> Result<StopBatchOperationResponse> {
    let namespace = call.key(&request.namespace)?;
    call.system().batches.on(namespace, &request.job_id, |batch, cx| batch.stop(cx, request.reason)).await?;
    Ok(Default::default())
}

async fn describe(
    call: Call,
    request: DescribeBatchOperationRequest,
) -> Result<DescribeBatchOperationResponse> {
    call.system()
        .batches
        .on(call.key(&request.namespace)?, &request.job_id, |batch, _| Ok(batch.describe()))
        .await
}

async fn list(call: Call, request: ListBatchOperationsRequest) -> Result<ListBatchOperationsResponse> {
    call.system().batches.list(call.key(&request.namespace)?, request).await
}
