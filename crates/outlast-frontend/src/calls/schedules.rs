//! Schedules.

use outlast_core::schedule::Schedule;
use outlast_core::search::Query;
use outlast_core::{Kind, Result};
use outlast_proto::api::*;

use crate::call::Call;
use crate::method::{Access, Class, Standby, Waits};
use crate::routes::Routes;
use crate::routing::Routing;

const BY_ID: Routing = Routing::ScheduleId(&[2]);

pub fn declare(routes: &mut Routes) {
    routes.add(create, BY_ID, Access::Intervene, Class::Other, Waits::Never, Standby::Forward);
    routes.add(describe, BY_ID, Access::Read, Class::Other, Waits::Never, Standby::PreferActive);
    routes.add(update, BY_ID, Access::Intervene, Class::Other, Waits::Never, Standby::Forward);
    routes.add(patch, BY_ID, Access::Intervene, Class::Other, Waits::Never, Standby::Forward);
    routes.add(matching_times, BY_ID, Access::Read, Class::Bulky, Waits::Never, Standby::PreferCopy);
    routes.add(delete, BY_ID, Access::Intervene, Class::Other, Waits::Never, Standby::Forward);
    routes.add(list, Routing::AnyNode, Access::Read, Class::Bulky, Waits::Never, Standby::PreferCopy);
    routes.add(count, Routing::AnyNode, Access::Read, Class::Bulky, Waits::Never, Standby::PreferCopy);
}

async fn create(call: Call, request: CreateScheduleRequest) -> Result<CreateScheduleResponse> {
    let conflict_token =
        call.engine().schedules.create(call.namespace_key(&request.namespace)?, request).await?;
    Ok(CreateScheduleResponse { conflict_token })
}

async fn describe(call: Call, request: DescribeScheduleRequest) -> Result<DescribeScheduleResponse> {
    call.engine().schedules.describe(call.namespace_key(&request.namespace)?, &request.schedule_id).await
}

async fn update(call: Call, request: UpdateScheduleRequest) -> Result<UpdateScheduleResponse> {
    call.engine().schedules.update(call.namespace_key(&request.namespace)?, request).await?;
    Ok(Default::default())
}

async fn patch(call: Call, request: PatchScheduleRequest) -> Result<PatchScheduleResponse> {
    call.engine().schedules.patch(call.namespace_key(&request.namespace)?, request).await?;
    Ok(Default::default())
}

async fn matching_times(
    call: Call,
    request: ListScheduleMatchingTimesRequest,
) -> Result<ListScheduleMatchingTimesResponse> {
    let start_time =
        call.engine().schedules.matching_times(call.namespace_key(&request.namespace)?, request).await?;
    Ok(ListScheduleMatchingTimesResponse { start_time })
}

async fn delete(call: Call, request: DeleteScheduleRequest) -> Result<DeleteScheduleResponse> {
    call.engine().schedules.delete(call.namespace_key(&request.namespace)?, &request.schedule_id).await?;
    Ok(Default::default())
}

async fn list(call: Call, request: ListSchedulesRequest) -> Result<ListSchedulesResponse> {
    let namespace = call.namespace(&request.namespace)?;
    call.engine().schedules.list(&namespace, request).await
}

async fn count(call: Call, request: CountSchedulesRequest) -> Result<CountSchedulesResponse> {
    use count_schedules_response::AggregationGroup;
    let namespace = call.namespace(&request.namespace)?;
    let query = Query::parse(&request.query, Schedule::ATTRIBUTE_SCHEMA, &namespace, call.limits())?;
    let counted = call.node().search.count(namespace.key(), Kind::SCHEDULE, query).await?;
    let groups = counted
        .groups
        .into_iter()
        .map(|(value, count)| AggregationGroup { group_values: vec![value], count });
    Ok(CountSchedulesResponse { count: counted.count, groups: groups.collect() })
}
