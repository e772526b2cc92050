//! Turns events and errors into the lines of a transcript.

use outlast_core::Error;
use outlast_proto::api::*;

/// An event's id and type, with what tells it from others of its type.
pub fn of_event(event: &HistoryEvent) -> String {
    let head = format!("{} {:?}", event.event_id, event.event_type());
    match detail(event.attributes.as_ref().unwrap()) {
        Some(detail) => format!("{head} {detail}"),
        None => head,
    }
}

pub fn of_error(error: &Error) -> String {
    // What follows a full stop holds run ids.
    format!("error: {}", error.to_string().split(". ").next().unwrap())
}

fn detail(attributes: &EventKind) -> Option<String> {
    use EventKind::*;
    Some(match attributes {
        WorkflowExecutionStartedEventAttributes(a) => retry(a.attempt)?,
        WorkflowExecutionFailedEventAttributes(a) => format!("{:?}", a.retry_state()),
        WorkflowExecutionTimedOutEventAttributes(a) => format!("{:?}", a.retry_state()),
        WorkflowExecutionSignaledEventAttributes(a) => a.signal_name.clone(),
        TimerFiredEventAttributes(a) => a.timer_id.clone(),

        WorkflowTaskScheduledEventAttributes(a) => retry(a.attempt)?,
        WorkflowTaskStartedEventAttributes(a) if a.target_worker_deployment_version_changed => {
            "target-version-changed".into()
        }
        WorkflowTaskFailedEventAttributes(a) => format!("{:?}", a.cause()),
        WorkflowTaskTimedOutEventAttributes(a) => format!("{:?}", a.timeout_type()),

        ActivityTaskStartedEventAttributes(a) => retry(a.attempt)?,
        ActivityTaskFailedEventAttributes(a) => format!("{:?}", a.retry_state()),
        ActivityTaskTimedOutEventAttributes(a) => {
            format!("{:?} {:?}", timeout_type(a.failure.as_ref().unwrap()), a.retry_state())
        }

        StartChildWorkflowExecutionInitiatedEventAttributes(a) => a.workflow_id.clone(),
        StartChildWorkflowExecutionFailedEventAttributes(a) => format!("{} {:?}", a.workflow_id, a.cause()),
        ChildWorkflowExecutionStartedEventAttributes(a) => workflow_id(&a.workflow_execution),
        ChildWorkflowExecutionCompletedEventAttributes(a) => child(&a.workflow_execution, a.started_event_id),
        ChildWorkflowExecutionFailedEventAttributes(a) => child(&a.workflow_execution, a.started_event_id),
        ChildWorkflowExecutionCanceledEventAttributes(a) => child(&a.workflow_execution, a.started_event_id),
        ChildWorkflowExecutionTimedOutEventAttributes(a) => child(&a.workflow_execution, a.started_event_id),
        ChildWorkflowExecutionTerminatedEventAttributes(a) => {
            child(&a.workflow_execution, a.started_event_id)
        }
        SignalExternalWorkflowExecutionFailedEventAttributes(a) => format!("{:?}", a.cause()),
        RequestCancelExternalWorkflowExecutionFailedEventAttributes(a) => format!("{:?}", a.cause()),

        WorkflowExecutionUpdateAdmittedEventAttributes(a) => a.request.clone()?.meta?.update_id,
        WorkflowExecutionUpdateAcceptedEventAttributes(a) => a.protocol_instance_id.clone(),
        WorkflowExecutionUpdateCompletedEventAttributes(a) => a.meta.clone()?.update_id,

        NexusOperationScheduledEventAttributes(a) => a.operation.clone(),
        NexusOperationStartedEventAttributes(a) => format!("scheduled={}", a.scheduled_event_id),
        NexusOperationCompletedEventAttributes(a) => format!("scheduled={}", a.scheduled_event_id),
        NexusOperationFailedEventAttributes(a) => format!("scheduled={}", a.scheduled_event_id),
        NexusOperationCanceledEventAttributes(a) => format!("scheduled={}", a.scheduled_event_id),
        NexusOperationTimedOutEventAttributes(a) => {
            let cause = a.failure.as_ref().unwrap().cause.as_ref().unwrap();
            format!("scheduled={} {:?}", a.scheduled_event_id, timeout_type(cause))
        }
        _ => return None,
    })
}

fn retry(attempt: i32) -> Option<String> {
    (attempt > 1).then(|| format!("attempt={attempt}"))
}

fn workflow_id(execution: &Option<WorkflowExecution>) -> String {
    execution.as_ref().unwrap().workflow_id.clone()
}

fn child(execution: &Option<WorkflowExecution>, started_event_id: i64) -> String {
    format!("{} started={started_event_id}", workflow_id(execution))
}

fn timeout_type(failure: &Failure) -> TimeoutType {
    match &failure.failure_info {
        Some(FailureInfo::TimeoutFailureInfo(info)) => info.timeout_type(),
        other => panic!("a timeout has the failure {other:?}"),
    }
}
