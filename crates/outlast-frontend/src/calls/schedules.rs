//! Schedules.

use outlast_core::Result;
use outlast_proto::api::*;

use crate::call::Call;
use crate::routes::Routes;

pub fn add(routes: &mut Routes) {
    routes.add(create).add(describe).add(update).add(patch).add(matching_times).add(delete);
}

async fn create(call: Call, request: CreateScheduleRequest) -> Result<CreateScheduleResponse> {
    let conflict_token = call.engine().schedules.create(call.key(&request.namespace)?, request).await?;
    Ok(CreateScheduleResponse { conflict_token })
}

async fn describe(call: Call, request: DescribeScheduleRequest) -> Result<DescribeScheduleResponse> {
    call.engine().schedules.describe(call.key(&request.namespace)?, &request.schedule_id).await
}

async fn update(call: Call, request: UpdateScheduleRequest) -> Result<UpdateScheduleResponse> {
    call.engine().schedules.update(call.key(&request.namespace)?, request).await?;
    Ok(Default::default())
}

async fn patch(call: Call, request: PatchScheduleRequest) -> Result<PatchScheduleResponse> {
    call.engine().schedules.patch(call.key(&request.namespace)?, request).await?;
    Ok(Default::default())
}

async fn matching_times(
    call: Call,
    request: ListScheduleMatchingTimesRequest,
) -> Result<ListScheduleMatchingTimesResponse> {
    let start_time = call.engine().schedules.matching_times(call.key(&request.namespace)?, request).await?;
    Ok(ListScheduleMatchingTimesResponse { start_time })
}

async fn delete(call: Call, request: DeleteScheduleRequest) -> Result<DeleteScheduleResponse> {
    call.engine().schedules.delete(call.key(&request.namespace)?, &request.schedule_id).await?;
    Ok(Default::default())
}
