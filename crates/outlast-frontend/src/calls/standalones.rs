//! Standalone activities. Workers report on them as on any other.

use std::time::Duration;

use outlast_core::search::Query;
use outlast_core::standalone::Standalone;
use outlast_core::{Kind, OwnedRunId, Result, RunId};
use outlast_proto::api::*;

use crate::call::Call;
use crate::method::{Access, Class, Standby, Waits};
use crate::routes::Routes;
use crate::routing::Routing;

const WAIT: Duration = Duration::from_secs(20);

const BY_ID: Routing = Routing::ActivityId(&[2]);

pub fn declare(routes: &mut Routes) {
    routes.add(start, Routing::ActivityId(&[4]), Access::Write, Class::Start, Waits::Never, Standby::Forward);
    routes.add(describe, BY_ID, Access::Read, Class::Other, Waits::AfterWork, Standby::PreferActive);
    routes.add(poll, BY_ID, Access::Read, Class::Finish, Waits::LongPoll, Standby::Forward);
    routes.add(cancel, BY_ID, Access::Intervene, Class::Finish, Waits::Never, Standby::Forward);
    routes.add(terminate, BY_ID, Access::Intervene, Class::Finish, Waits::Never, Standby::Forward);
    routes.add(delete, BY_ID, Access::Intervene, Class::Other, Waits::Never, Standby::Forward);
    routes.add(list, Routing::AnyNode, Access::Read, Class::Bulky, Waits::Never, Standby::PreferCopy);
    routes.add(count, Routing::AnyNode, Access::Read, Class::Bulky, Waits::Never, Standby::PreferCopy);
}

async fn start(call: Call, request: StartActivityExecutionRequest) -> Result<StartActivityExecutionResponse> {
    call.engine().standalones.start(call.namespace_key(&request.namespace)?, request).await
}

async fn describe(
    call: Call,
    request: DescribeActivityExecutionRequest,
) -> Result<DescribeActivityExecutionResponse> {
    let namespace = call.namespace_key(&request.namespace)?;
    let (id, run_id) = (request.activity_id.clone(), OwnedRunId(request.run_id.clone()));
    let look = move |activity: &Standalone| activity.describe(&request);
    call.engine().standalones.wait_for(namespace, &id, run_id.borrowed(), call.long_poll(WAIT), look).await
}

async fn poll(call: Call, request: PollActivityExecutionRequest) -> Result<PollActivityExecutionResponse> {
    let namespace = call.namespace_key(&request.namespace)?;
    let (id, run_id) = (&request.activity_id, RunId(&request.run_id));
    call.engine()
        .standalones
        .wait_for(namespace, id, run_id, call.long_poll(WAIT), |activity| Ok(activity.outcome()))
        .await
}

async fn cancel(
    call: Call,
    request: RequestCancelActivityExecutionRequest,
) -> Result<RequestCancelActivityExecutionResponse> {
    let namespace = call.namespace_key(&request.namespace)?;
    let (id, run_id) = (request.activity_id.clone(), OwnedRunId(request.run_id.clone()));
    call.engine()
        .standalones
        .on(namespace, &id, run_id.borrowed(), |activity, cx| activity.cancel(cx, request))
        .await?;
    Ok(Default::default())
}

async fn terminate(
    call: Call,
    request: TerminateActivityExecutionRequest,
) -> Result<TerminateActivityExecutionResponse> {
    let namespace = call.namespace_key(&request.namespace)?;
    let (id, run_id) = (request.activity_id.clone(), OwnedRunId(request.run_id.clone()));
    call.engine()
        .standalones
        .on(namespace, &id, run_id.borrowed(), |activity, cx| activity.terminate(cx, request))
        .await?;
    Ok(Default::default())
}

async fn delete(
    call: Call,
    request: DeleteActivityExecutionRequest,
) -> Result<DeleteActivityExecutionResponse> {
    let namespace = call.namespace_key(&request.namespace)?;
    call.engine().standalones.delete(namespace, &request.activity_id, RunId(&request.run_id)).await?;
    Ok(Default::default())
}

async fn list(call: Call, request: ListActivityExecutionsRequest) -> Result<ListActivityExecutionsResponse> {
    let namespace = call.namespace(&request.namespace)?;
    let token = &request.next_page_token;
    let query = Query::parse(&request.query, Standalone::ATTRIBUTE_SCHEMA, &namespace, call.limits())?;
    let listed =
        call.node().search.list(namespace.key(), Kind::ACTIVITY, query, request.page_size, token).await?;
    let executions = listed
        .visibility_records
        .iter()
        .map(|record| record.activity_info(&namespace))
        .collect::<Result<_>>()?;
    Ok(ListActivityExecutionsResponse { executions, next_page_token: listed.next_page_token })
}

async fn count(
    call: Call,
    request: CountActivityExecutionsRequest,
) -> Result<CountActivityExecutionsResponse> {
    use count_activity_executions_response::AggregationGroup;
    let namespace = call.namespace(&request.namespace)?;
    let query = Query::parse(&request.query, Standalone::ATTRIBUTE_SCHEMA, &namespace, call.limits())?;
    let counted = call.node().search.count(namespace.key(), Kind::ACTIVITY, query).await?;
    let groups = counted
        .groups
        .into_iter()
        .map(|(value, count)| AggregationGroup { group_values: vec![value], count });
    Ok(CountActivityExecutionsResponse { count: counted.count, groups: groups.collect() })
}
