//! Applies the events that come from outside a run: outcomes, signals, cancellation and reset.

use super::ledger::Op;
use super::scope::{self, Scope};
use super::{Fault, unread_signals};
use crate::Error;
use crate::api::{self, Event, Failure, FailureInfo, TimeoutType, WorkflowTaskFailedCause};

/// No workflow code runs here. That code sees all of a task's events at once, so it can never cancel a timer
/// whose firing is already in history, or end without having had the chance to read a signal.
pub fn apply(event_id: i64, event: &Event) -> Result<(), Fault> {
    scope::with(|scope| apply_to(scope, event_id, event))
}

fn apply_to(scope: &mut Scope, event_id: i64, event: &Event) -> Result<(), Fault> {
    use Event::*;
    let decode =
        |failure: &Option<Failure>| scope.converter.decode_error(failure.clone()).map_err(Fault::new);
    let activity_failed = |scheduled_event_id, cause| {
        let info = api::ActivityFailureInfo { scheduled_event_id, ..Default::default() };
        let error = Error::with_info("activity failed", FailureInfo::ActivityFailureInfo(info));
        (scheduled_event_id, Err(error.caused_by(cause)))
    };
    let child_failed = |initiated_event_id, execution: &Option<_>, cause| {
        let workflow_execution = execution.clone();
        let info = api::ChildWorkflowExecutionFailureInfo {
            initiated_event_id,
            workflow_execution,
            ..Default::default()
        };
        let error =
            Error::with_info("child workflow failed", FailureInfo::ChildWorkflowExecutionFailureInfo(info));
        (initiated_event_id, Err(error.caused_by(cause)))
    };
    let refused =
        |id, cause: &str| (id, Err(Error::application(cause, format!("the server refused: {cause}"))));

    let (command_event_id, outcome) = match event {
        TimerFiredEventAttributes(it) => (it.started_event_id, Ok(None)),
        ActivityTaskCompletedEventAttributes(it) => (it.scheduled_event_id, Ok(it.result.clone())),
        ActivityTaskFailedEventAttributes(it) => activity_failed(it.scheduled_event_id, decode(&it.failure)?),
        ActivityTaskTimedOutEventAttributes(it) => {
            activity_failed(it.scheduled_event_id, decode(&it.failure)?)
        }
        ActivityTaskCanceledEventAttributes(it) => activity_failed(it.scheduled_event_id, Error::cancelled()),
        ChildWorkflowExecutionCompletedEventAttributes(it) => (it.initiated_event_id, Ok(it.result.clone())),
        ChildWorkflowExecutionFailedEventAttributes(it) => {
            child_failed(it.initiated_event_id, &it.workflow_execution, decode(&it.failure)?)
        }
        ChildWorkflowExecutionCanceledEventAttributes(it) => {
            child_failed(it.initiated_event_id, &it.workflow_execution, Error::cancelled())
        }
        ChildWorkflowExecutionTimedOutEventAttributes(it) => child_failed(
            it.initiated_event_id,
            &it.workflow_execution,
            Error::timed_out(TimeoutType::StartToClose),
        ),
        ChildWorkflowExecutionTerminatedEventAttributes(it) => {
            child_failed(it.initiated_event_id, &it.workflow_execution, Error::terminated(""))
        }
        StartChildWorkflowExecutionFailedEventAttributes(it) => {
            refused(it.initiated_event_id, &format!("{:?}", it.cause()))
        }
        ExternalWorkflowExecutionSignaledEventAttributes(it) => (it.initiated_event_id, Ok(None)),
        SignalExternalWorkflowExecutionFailedEventAttributes(it) => {
            refused(it.initiated_event_id, &format!("{:?}", it.cause()))
        }
        ExternalWorkflowExecutionCancelRequestedEventAttributes(it) => (it.initiated_event_id, Ok(None)),
        RequestCancelExternalWorkflowExecutionFailedEventAttributes(it) => {
            refused(it.initiated_event_id, &format!("{:?}", it.cause()))
        }
        other => return apply_other(scope, event_id, other),
    };
    scope.ledger.resolve_event(command_event_id, outcome);
    Ok(())
}

/// Applies an event that ends no operation.
fn apply_other(scope: &mut Scope, event_id: i64, event: &Event) -> Result<(), Fault> {
    match event {
        Event::WorkflowExecutionStartedEventAttributes(start) => {
            // A reset copies this event, so its run id is the one under which the code first ran.
            scope.reseed(&start.original_execution_run_id);
            if !start.workflow_id.is_empty() {
                scope.info.workflow_id.clone_from(&start.workflow_id);
            }
            scope.info.name = start.workflow_type.clone().unwrap_or_default().name;
            scope.info.task_queue = start.task_queue.clone().unwrap_or_default().name;
            scope.info.attempt = start.attempt.unsigned_abs();
            scope.info.parent_id = start.parent_workflow_execution.clone().map(|parent| parent.workflow_id);
            scope.start = start.clone();
            unread_signals::restore(scope).map_err(Fault::new)?;
        }
        Event::WorkflowTaskFailedEventAttributes(failed)
            if failed.cause() == WorkflowTaskFailedCause::ResetWorkflow =>
        {
            scope.reseed(&failed.new_run_id);
        }
        Event::WorkflowExecutionSignaledEventAttributes(signal) => {
            let queue = scope.signals.entry(signal.signal_name.clone()).or_default();
            queue.push_back((event_id, signal.input.clone()));
        }
        Event::WorkflowExecutionCancelRequestedEventAttributes(_) => {
            scope.cancelled = true;
            scope.ledger.ops.values_mut().for_each(Op::wake);
        }
        Event::ChildWorkflowExecutionStartedEventAttributes(child) => {
            scope.ledger.child_started(child.initiated_event_id);
        }
        _ => {}
    }
    Ok(())
}
