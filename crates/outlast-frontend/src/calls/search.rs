//! Listing and counting workflows.

use outlast_core::namespace::Namespace;
use outlast_core::run::Run;
use outlast_core::search::Query;
use outlast_core::{Kind, Result, Time, require, validate};
use outlast_proto::api::*;

use crate::call::Call;
use crate::method::{Access, Class, Standby, Waits};
use crate::routes::Routes;
use crate::routing::Routing;

pub fn declare(routes: &mut Routes) {
    routes.add(list, Routing::AnyNode, Access::Read, Class::Bulky, Waits::Never, Standby::PreferCopy);
    routes.add(scan, Routing::AnyNode, Access::Read, Class::Bulky, Waits::Never, Standby::PreferCopy);
    routes.add(count, Routing::AnyNode, Access::Read, Class::Bulky, Waits::Never, Standby::PreferCopy);
    routes.add(list_open, Routing::AnyNode, Access::Read, Class::Bulky, Waits::Never, Standby::PreferCopy);
    routes.add(list_closed, Routing::AnyNode, Access::Read, Class::Bulky, Waits::Never, Standby::PreferCopy);
}

fn parse(call: &Call, namespace: &Namespace, query: &str) -> Result<Query> {
    Query::parse(query, Run::ATTRIBUTE_SCHEMA, namespace, call.limits())
}

async fn page(
    call: &Call,
    namespace: &str,
    query: &str,
    size: i32,
    token: &[u8],
) -> Result<(Vec<WorkflowExecutionInfo>, Vec<u8>)> {
    let namespace = call.namespace(namespace)?;
    let listed = call
        .node()
        .search
        .list(namespace.key(), Kind::RUN, parse(call, &namespace, query)?, size, token)
        .await?;
    let executions = listed.visibility_records.iter().map(|visibility| visibility.run_info(&namespace));
    Ok((executions.collect::<Result<_>>()?, listed.next_page_token))
}

async fn list(call: Call, request: ListWorkflowExecutionsRequest) -> Result<ListWorkflowExecutionsResponse> {
    let (executions, next_page_token) =
        page(&call, &request.namespace, &request.query, request.page_size, &request.next_page_token).await?;
    Ok(ListWorkflowExecutionsResponse { executions, next_page_token })
}

async fn scan(call: Call, request: ScanWorkflowExecutionsRequest) -> Result<ScanWorkflowExecutionsResponse> {
    let (executions, next_page_token) =
        page(&call, &request.namespace, &request.query, request.page_size, &request.next_page_token).await?;
    Ok(ScanWorkflowExecutionsResponse { executions, next_page_token })
}

async fn count(
    call: Call,
    request: CountWorkflowExecutionsRequest,
) -> Result<CountWorkflowExecutionsResponse> {
    use count_workflow_executions_response::AggregationGroup;
    let namespace = call.namespace(&request.namespace)?;
    let counted = call
        .node()
        .search
        .count(namespace.key(), Kind::RUN, parse(&call, &namespace, &request.query)?)
        .await?;
    let groups = counted
        .groups
        .into_iter()
        .map(|(value, count)| AggregationGroup { group_values: vec![value], count });
    Ok(CountWorkflowExecutionsResponse { count: counted.count, groups: groups.collect() })
}

async fn list_open(
    call: Call,
    request: ListOpenWorkflowExecutionsRequest,
) -> Result<ListOpenWorkflowExecutionsResponse> {
    use list_open_workflow_executions_request::Filters;
    let filter = match request.filters {
        Some(Filters::ExecutionFilter(filter)) => and_equals("WorkflowId", &filter.workflow_id),
        Some(Filters::TypeFilter(filter)) => and_equals("WorkflowType", &filter.name),
        None => String::new(),
    };
    let query = format!("CloseTime IS NULL{}{filter}", and_during("StartTime", request.start_time_filter)?);
    let (executions, next_page_token) =
        page(&call, &request.namespace, &query, request.maximum_page_size, &request.next_page_token).await?;
    Ok(ListOpenWorkflowExecutionsResponse { executions, next_page_token })
}

async fn list_closed(
    call: Call,
    request: ListClosedWorkflowExecutionsRequest,
) -> Result<ListClosedWorkflowExecutionsResponse> {
    use {WorkflowExecutionStatus::*, list_closed_workflow_executions_request::Filters};
    let filter = match request.filters {
        Some(Filters::ExecutionFilter(filter)) => and_equals("WorkflowId", &filter.workflow_id),
        Some(Filters::TypeFilter(filter)) => and_equals("WorkflowType", &filter.name),
        Some(Filters::StatusFilter(filter)) => {
            let status = validate::known("status_filter.status", filter.status)?;
            require!(
                !matches!(status, Unspecified | Running | Paused),
                "status_filter must name a closed status"
            );
            and_equals("ExecutionStatus", status.as_str_name())
        }
        None => String::new(),
    };
    // As in Temporal, whatever the filter's name says.
    let query =
        format!("CloseTime IS NOT NULL{}{filter}", and_during("CloseTime", request.start_time_filter)?);
    let (executions, next_page_token) =
        page(&call, &request.namespace, &query, request.maximum_page_size, &request.next_page_token).await?;
    Ok(ListClosedWorkflowExecutionsResponse { executions, next_page_token })
}

fn and_equals(name: &str, value: &str) -> String {
    format!(" AND {name} = '{}'", value.replace('\\', r"\\").replace('\'', "''"))
}

fn and_during(name: &str, filter: Option<StartTimeFilter>) -> Result<String> {
    /// Go's clients send the first second of the year 1 for no time.
    const UNSET_SECONDS: i64 = -62_135_596_800;
    let StartTimeFilter { earliest_time, latest_time } = filter.unwrap_or_default();
    let [earliest, latest] = [earliest_time, latest_time].map(|time| {
        time.filter(|time| time.seconds > UNSET_SECONDS).map(|time| Time::from(time).min(Time::MAX))
    });
    require!(earliest.zip(latest).is_none_or(|(a, b)| a <= b), "earliest_time is after latest_time");
    let bounds = [(">=", earliest), ("<=", latest)].into_iter();
    // A query gives a time in nanoseconds.
    Ok(bounds.filter_map(|(sign, time)| Some(format!(" AND {name} {sign} {}000", time?.micros))).collect())
}
