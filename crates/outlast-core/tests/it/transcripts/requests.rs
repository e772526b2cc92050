//! Turns the words of a transcript into start requests and workflow commands.

use outlast_core::nexus::INSIDE;
use outlast_core::wire_span;
use outlast_proto::api::*;

use super::phrase::{Phrase, duration};
use super::{nexus, versions};

/// The task queue of all that has no `queue=` option.
pub const QUEUE: &str = "orders";

pub fn start(phrase: &Phrase) -> StartWorkflowExecutionRequest {
    let conflict_policy =
        phrase.enum_value("conflict", "WORKFLOW_ID_CONFLICT_POLICY", WorkflowIdConflictPolicy::from_str_name);
    StartWorkflowExecutionRequest {
        workflow_id: phrase.workflow_id().into(),
        workflow_type: Some("Order".into()),
        task_queue: task_queue(phrase),
        request_id: phrase.text("request"),
        workflow_execution_timeout: phrase.span("execution-timeout"),
        workflow_run_timeout: phrase.span("run-timeout"),
        workflow_start_delay: phrase.span("delay"),
        workflow_id_reuse_policy: reuse_policy(phrase),
        workflow_id_conflict_policy: conflict_policy,
        cron_schedule: phrase.text("cron"),
        retry_policy: retry_policy(phrase),
        request_eager_execution: phrase.has("eager"),
        completion_callbacks: if phrase.has("callback") { vec![completion_callback()] } else { Vec::new() },
        versioning_override: phrase.option("override").and_then(versions::versioning_override),
        ..Default::default()
    }
}

pub fn command(phrase: &Phrase) -> Command {
    let id = phrase.word(1).to_owned();
    let attributes: CommandKind = match phrase.word(0) {
        "activity" => schedule_activity(phrase).into(),
        "cancel-activity" => {
            RequestCancelActivityTaskCommandAttributes { scheduled_event_id: id.parse().unwrap() }.into()
        }
        "timer" => StartTimerCommandAttributes {
            timer_id: id,
            start_to_fire_timeout: wire_span(duration(phrase.word(2))),
        }
        .into(),
        "cancel-timer" => CancelTimerCommandAttributes { timer_id: id }.into(),
        "marker" => RecordMarkerCommandAttributes { marker_name: id, ..Default::default() }.into(),
        "child" => start_child(phrase).into(),
        "signal" => SignalExternalWorkflowExecutionCommandAttributes {
            execution: Some(WorkflowExecution { workflow_id: id, run_id: String::new() }),
            signal_name: phrase.word(2).into(),
            child_workflow_only: phrase.has("child-only"),
            ..Default::default()
        }
        .into(),
        "cancel" => RequestCancelExternalWorkflowExecutionCommandAttributes {
            workflow_id: id,
            child_workflow_only: phrase.has("child-only"),
            ..Default::default()
        }
        .into(),
        "operation" => schedule_operation(phrase).into(),
        "cancel-operation" => {
            RequestCancelNexusOperationCommandAttributes { scheduled_event_id: id.parse().unwrap() }.into()
        }
        "return" => CompleteWorkflowExecutionCommandAttributes::default().into(),
        "raise" => FailWorkflowExecutionCommandAttributes { failure: Some(failure()) }.into(),
        "give-up" => CancelWorkflowExecutionCommandAttributes::default().into(),
        "continue-as-new" => continue_as_new(phrase).into(),
        other => panic!("there is no workflow command {other:?}"),
    };
    Command { attributes: Some(attributes), ..Default::default() }
}

pub fn failure() -> Failure {
    let failure_info = Some(FailureInfo::ApplicationFailureInfo(Default::default()));
    Failure { message: "declined".into(), failure_info, ..Default::default() }
}

fn schedule_activity(phrase: &Phrase) -> ScheduleActivityTaskCommandAttributes {
    ScheduleActivityTaskCommandAttributes {
        activity_id: phrase.word(1).into(),
        activity_type: Some("Charge".into()),
        task_queue: task_queue(phrase),
        schedule_to_start_timeout: phrase.span("to-start"),
        start_to_close_timeout: phrase.span("attempt"),
        schedule_to_close_timeout: phrase.span("total"),
        heartbeat_timeout: phrase.span("heartbeat"),
        retry_policy: retry_policy(phrase),
        ..Default::default()
    }
}

#[expect(deprecated, reason = "a command may still name another namespace")]
fn start_child(phrase: &Phrase) -> StartChildWorkflowExecutionCommandAttributes {
    StartChildWorkflowExecutionCommandAttributes {
        namespace: phrase.text("namespace"),
        workflow_id: phrase.word(1).into(),
        workflow_type: Some("Order".into()),
        task_queue: phrase.option("queue").map(|name| name.to_owned().into()),
        workflow_run_timeout: phrase.span("run-timeout"),
        workflow_id_reuse_policy: reuse_policy(phrase),
        parent_close_policy: phrase.enum_value(
            "close",
            "PARENT_CLOSE_POLICY",
            ParentClosePolicy::from_str_name,
        ),
        retry_policy: retry_policy(phrase),
        ..Default::default()
    }
}

fn schedule_operation(phrase: &Phrase) -> ScheduleNexusOperationCommandAttributes {
    ScheduleNexusOperationCommandAttributes {
        endpoint: phrase.option("endpoint").unwrap_or(nexus::ENDPOINT).into(),
        service: "till".into(),
        operation: phrase.word(1).into(),
        schedule_to_start_timeout: phrase.span("to-start"),
        start_to_close_timeout: phrase.span("to-close"),
        schedule_to_close_timeout: phrase.span("total"),
        ..Default::default()
    }
}

fn continue_as_new(phrase: &Phrase) -> ContinueAsNewWorkflowExecutionCommandAttributes {
    ContinueAsNewWorkflowExecutionCommandAttributes {
        retry_policy: retry_policy(phrase),
        initial_versioning_behavior: phrase.enum_value(
            "versioning",
            "CONTINUE_AS_NEW_VERSIONING_BEHAVIOR",
            ContinueAsNewVersioningBehavior::from_str_name,
        ),
        ..Default::default()
    }
}

fn task_queue(phrase: &Phrase) -> Option<TaskQueue> {
    Some(phrase.option("queue").unwrap_or(QUEUE).to_owned().into())
}

fn retry_policy(phrase: &Phrase) -> Option<RetryPolicy> {
    Some(RetryPolicy { maximum_attempts: phrase.option("attempts")?.parse().unwrap(), ..Default::default() })
}

fn reuse_policy(phrase: &Phrase) -> i32 {
    phrase.enum_value("reuse", "WORKFLOW_ID_REUSE_POLICY", WorkflowIdReusePolicy::from_str_name)
}

fn completion_callback() -> Callback {
    let receiver = callback::Nexus { url: INSIDE.into(), ..Default::default() };
    Callback { variant: Some(callback::Variant::Nexus(receiver)), ..Default::default() }
}
