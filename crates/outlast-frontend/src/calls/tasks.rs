//! How workers answer workflow tasks and queries.

use outlast_core::{NamespaceKey, Result, validate};
use outlast_proto::Spliced;
use outlast_proto::api::*;
use outlast_proto::token::TaskKind;

use crate::call::Call;
use crate::method::{Access, Class, Standby, Waits};
use crate::routes::Routes;
use crate::routing::Routing;

const BY_TOKEN: Routing = Routing::TaskToken(&[1]);
const BY_EXECUTION: Routing = Routing::WorkflowId(&[2, 1]);

pub fn declare(routes: &mut Routes) {
    routes
        .add(complete, BY_TOKEN, Access::Work, Class::Report, Waits::Never, Standby::Forward)
        .may_return_tasks();
    routes.add(fail, BY_TOKEN, Access::Work, Class::Report, Waits::Never, Standby::Forward);
    routes.add(answer_query, BY_TOKEN, Access::Work, Class::Report, Waits::Never, Standby::Forward);
    routes.add(clear_stickiness, BY_EXECUTION, Access::Work, Class::Other, Waits::Never, Standby::Forward);
}

async fn complete(
    call: Call,
    request: RespondWorkflowTaskCompletedRequest,
) -> Result<Spliced<RespondWorkflowTaskCompletedResponse>> {
    let token = call.token(&request.namespace, &request.task_token, TaskKind::Workflow)?;
    call.workflows().complete_task(token, request).await
}

async fn fail(
    call: Call,
    request: RespondWorkflowTaskFailedRequest,
) -> Result<RespondWorkflowTaskFailedResponse> {
    let token = call.token(&request.namespace, &request.task_token, TaskKind::Workflow)?;
    call.workflows()
        .on_run(NamespaceKey(token.namespace), &token.execution(), |run, cx| {
            run.fail_task(cx, &token, request)
        })
        .await?;
    Ok(Default::default())
}

async fn answer_query(
    call: Call,
    mut request: RespondQueryTaskCompletedRequest,
) -> Result<RespondQueryTaskCompletedResponse> {
    let token = call.token(&request.namespace, &request.task_token, TaskKind::Query)?;
    validate::trim_causes(request.failure.as_mut());
    let RespondQueryTaskCompletedRequest { completed_type, query_result, error_message, failure, .. } =
        request;
    let answer =
        WorkflowQueryResult { result_type: completed_type, answer: query_result, error_message, failure };
    call.workflows().answer_query(&token, answer)?;
    Ok(Default::default())
}

async fn clear_stickiness(
    call: Call,
    request: ResetStickyTaskQueueRequest,
) -> Result<ResetStickyTaskQueueResponse> {
    let execution = request.execution.unwrap_or_default();
    let clear = call.workflows().on_run(call.namespace_key(&request.namespace)?, &execution, |run, _| {
        run.clear_stickiness();
        Ok(Default::default())
    });
    clear.await
}
