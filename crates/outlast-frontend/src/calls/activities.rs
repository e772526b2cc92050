//! What workers report of activities, and what operators do to them.

use outlast_core::run::{ActivityChange, ActivityRef, ActivityReport, ActivitySelector};
use outlast_core::{Error, NamespaceKey, Result, RunId, WorkflowId, require, validate};
use outlast_history::OwnerKind;
use outlast_proto::api::*;
use outlast_proto::token::TaskKind;

use crate::call::Call;
use crate::method::{Access, Class, Standby, Waits};
use crate::routes::Routes;
use crate::routing::Routing;

const BY_TOKEN: Routing = Routing::TaskToken(&[1]);
const BY_IDS: Routing = Routing::WorkflowOrActivityId(&[2], &[4]);
const BY_EXECUTION: Routing = Routing::WorkflowId(&[2, 1]);

pub fn declare(routes: &mut Routes) {
    routes.add(heartbeat, BY_TOKEN, Access::Work, Class::Report, Waits::Never, Standby::Forward);
    routes.add(complete, BY_TOKEN, Access::Work, Class::Report, Waits::Never, Standby::Forward);
    routes.add(fail, BY_TOKEN, Access::Work, Class::Report, Waits::Never, Standby::Forward);
    routes.add(cancel, BY_TOKEN, Access::Work, Class::Report, Waits::Never, Standby::Forward);
    routes.add(heartbeat_by_id, BY_IDS, Access::Work, Class::Report, Waits::Never, Standby::Forward);
    routes.add(complete_by_id, BY_IDS, Access::Work, Class::Report, Waits::Never, Standby::Forward);
    routes.add(fail_by_id, BY_IDS, Access::Work, Class::Report, Waits::Never, Standby::Forward);
    routes.add(cancel_by_id, BY_IDS, Access::Work, Class::Report, Waits::Never, Standby::Forward);
    routes.add(pause, BY_EXECUTION, Access::Intervene, Class::Other, Waits::Never, Standby::Forward);
    routes.add(unpause, BY_EXECUTION, Access::Intervene, Class::Other, Waits::Never, Standby::Forward);
    routes.add(reset, BY_EXECUTION, Access::Intervene, Class::Other, Waits::Never, Standby::Forward);
    routes.add(set_options, BY_EXECUTION, Access::Intervene, Class::Other, Waits::Never, Standby::Forward);
}

/// The activity that a report is about, and who makes it.
struct Subject {
    namespace: NamespaceKey,
    execution: WorkflowExecution,
    activity: ActivityRef,
    identity: String,
}

/// Each request has its own type for the same fields.
macro_rules! by_token {
    ($call:ident, $request:ident) => {{
        let token = $call.token(&$request.namespace, &$request.task_token, TaskKind::Activity)?;
        let (namespace, execution) = (NamespaceKey(token.namespace), token.execution());
        Subject { namespace, execution, activity: ActivityRef::Token(token), identity: $request.identity }
    }};
}

macro_rules! by_id {
    ($call:ident, $request:ident) => {{
        validate::name($call.limits(), "activity_id", &$request.activity_id)?;
        Subject {
            namespace: $call.namespace_key(&$request.namespace)?,
            execution: WorkflowExecution { workflow_id: $request.workflow_id, run_id: $request.run_id },
            activity: ActivityRef::Id($request.activity_id),
            identity: $request.identity,
        }
    }};
}

impl Subject {
    async fn report(
        self,
        call: &Call,
        mut report: ActivityReport,
    ) -> Result<RecordActivityTaskHeartbeatResponse> {
        let Self { namespace, execution, activity, identity } = self;
        validate::length(call.limits(), "identity", &identity)?;
        let (owner, activity_id) = match &activity {
            ActivityRef::Token(token) => (OwnerKind::of_token(token), &token.workflow_id),
            ActivityRef::Id(id) => (OwnerKind::of_workflow_id(WorkflowId(&execution.workflow_id)), id),
        };
        if owner == OwnerKind::Standalone {
            let standalones = &call.engine().standalones;
            let step = standalones.on(namespace, activity_id, RunId(&execution.run_id), |standalone, cx| {
                standalone.report(cx, &activity, report, &identity)
            });
            return Box::pin(step).await;
        }
        let step = call.workflows().on_run(namespace, &execution, |run, cx| {
            let is_heartbeat = matches!(report, ActivityReport::Heartbeat(_));
            let refusal = run.refuse_excess_details(cx, &activity, &mut report).filter(|_| is_heartbeat);
            Ok((run.report_activity(cx, &activity, report, &identity)?, refusal))
        });
        match step.await? {
            // An error in place of a request to stop would keep the activity running. And where the other
            // SDKs log the error, Java's throws it in the activity, which would fail.
            (response, Some(refusal)) if response == Default::default() && !call.caller().is_java_sdk => {
                Err(refusal)
            }
            (response, _) => Ok(response),
        }
    }

    /// For the calls whose response is empty.
    async fn finish<R: Default>(self, call: &Call, report: ActivityReport) -> Result<R> {
        self.report(call, report).await?;
        Ok(R::default())
    }
}

fn failed(mut failure: Option<Failure>, last_heartbeat: Option<Payloads>) -> ActivityReport {
    validate::trim_causes(failure.as_mut());
    ActivityReport::Failed { failure: failure.map(Box::new), last_heartbeat }
}

async fn heartbeat(
    call: Call,
    request: RecordActivityTaskHeartbeatRequest,
) -> Result<RecordActivityTaskHeartbeatResponse> {
    by_token!(call, request).report(&call, ActivityReport::Heartbeat(request.details)).await
}

async fn heartbeat_by_id(
    call: Call,
    request: RecordActivityTaskHeartbeatByIdRequest,
) -> Result<RecordActivityTaskHeartbeatByIdResponse> {
    let RecordActivityTaskHeartbeatResponse { cancel_requested, activity_paused, activity_reset } =
        by_id!(call, request).report(&call, ActivityReport::Heartbeat(request.details)).await?;
    Ok(RecordActivityTaskHeartbeatByIdResponse { cancel_requested, activity_paused, activity_reset })
}

async fn complete(
    call: Call,
    request: RespondActivityTaskCompletedRequest,
) -> Result<RespondActivityTaskCompletedResponse> {
    by_token!(call, request).finish(&call, ActivityReport::Completed(request.result)).await
}

async fn complete_by_id(
    call: Call,
    request: RespondActivityTaskCompletedByIdRequest,
) -> Result<RespondActivityTaskCompletedByIdResponse> {
    by_id!(call, request).finish(&call, ActivityReport::Completed(request.result)).await
}

async fn fail(
    call: Call,
    request: RespondActivityTaskFailedRequest,
) -> Result<RespondActivityTaskFailedResponse> {
    let info = request.failure.as_ref().map(|failure| &failure.failure_info);
    require!(
        matches!(info, None | Some(Some(FailureInfo::ApplicationFailureInfo(_)))),
        "failure must have application_failure_info"
    );
    by_token!(call, request).finish(&call, failed(request.failure, request.last_heartbeat_details)).await
}

async fn fail_by_id(
    call: Call,
    request: RespondActivityTaskFailedByIdRequest,
) -> Result<RespondActivityTaskFailedByIdResponse> {
    by_id!(call, request).finish(&call, failed(request.failure, request.last_heartbeat_details)).await
}

async fn cancel(
    call: Call,
    request: RespondActivityTaskCanceledRequest,
) -> Result<RespondActivityTaskCanceledResponse> {
    by_token!(call, request).finish(&call, ActivityReport::Canceled(request.details)).await
}

async fn cancel_by_id(
    call: Call,
    request: RespondActivityTaskCanceledByIdRequest,
) -> Result<RespondActivityTaskCanceledByIdResponse> {
    by_id!(call, request).finish(&call, ActivityReport::Canceled(request.details)).await
}

/// Each request has its own type for the same choice.
macro_rules! selector {
    ($module:ident, $choice:expr $(, $all:ident)?) => {
        match $choice {
            Some($module::Activity::Id(id)) => ActivitySelector::Id(id),
            Some($module::Activity::Type(name)) => ActivitySelector::Type(name),
            $(Some($module::Activity::$all(true)) => ActivitySelector::All,)?
            _ => return Err(Error::invalid("activity is not set")),
        }
    };
}

async fn change(
    call: Call,
    namespace: String,
    execution: Option<WorkflowExecution>,
    selector: ActivitySelector,
    change: ActivityChange,
) -> Result<ActivityOptions> {
    let execution = execution.unwrap_or_default();
    call.workflows()
        .on_run(call.namespace_key(&namespace)?, &execution, |run, cx| {
            run.change_activities(cx, &selector, &change)
        })
        .await
}

async fn pause(call: Call, request: PauseActivityRequest) -> Result<PauseActivityResponse> {
    let selector = selector!(pause_activity_request, request.activity);
    let pause = ActivityChange::Pause { identity: request.identity, reason: request.reason };
    change(call, request.namespace, request.execution, selector, pause).await?;
    Ok(Default::default())
}

async fn unpause(call: Call, request: UnpauseActivityRequest) -> Result<UnpauseActivityResponse> {
    let selector = selector!(unpause_activity_request, request.activity, UnpauseAll);
    let unpause = ActivityChange::Unpause {
        resets_attempts: request.reset_attempts,
        clears_heartbeat: request.reset_heartbeat,
        jitter: request.jitter,
    };
    change(call, request.namespace, request.execution, selector, unpause).await?;
    Ok(Default::default())
}

async fn reset(call: Call, request: ResetActivityRequest) -> Result<ResetActivityResponse> {
    let selector = selector!(reset_activity_request, request.activity, MatchAll);
    let reset = ActivityChange::Reset {
        clears_heartbeat: request.reset_heartbeat,
        keeps_paused: request.keep_paused,
        restores_options: request.restore_original_options,
        jitter: request.jitter,
    };
    change(call, request.namespace, request.execution, selector, reset).await?;
    Ok(Default::default())
}

async fn set_options(
    call: Call,
    request: UpdateActivityOptionsRequest,
) -> Result<UpdateActivityOptionsResponse> {
    let selector = selector!(update_activity_options_request, request.activity, MatchAll);
    let options =
        ActivityChange::to_options(request.activity_options, request.update_mask, request.restore_original)?;
    let activity_options = Some(change(call, request.namespace, request.execution, selector, options).await?);
    Ok(UpdateActivityOptionsResponse { activity_options })
}
