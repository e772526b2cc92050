//! The one function through which an event takes effect.

use outlast_proto::api::*;

use super::Run;
use super::child::ended_child;
use crate::{EventId, RunId, Time};

impl Run {
    /// A buffered event arrives here with no id, and not again when it is flushed.
    pub(super) fn apply(&mut self, event: &HistoryEvent) {
        use EventKind::*;
        use WorkflowExecutionStatus as Status;
        let id = EventId::of(event);
        let at = Time::from(event.event_time.unwrap_or_default());
        if at > self.working.latest_at {
            self.working.latest_at = at;
        }
        let Some(attributes) = &event.attributes else { return };
        match attributes {
            WorkflowExecutionStartedEventAttributes(a) => self.on_started(at, a, event),
            WorkflowExecutionCompletedEventAttributes(a) => {
                self.on_closed(at, Status::Completed, RunId(&a.new_execution_run_id))
            }
            WorkflowExecutionFailedEventAttributes(a) => {
                self.on_closed(at, Status::Failed, RunId(&a.new_execution_run_id))
            }
            WorkflowExecutionTimedOutEventAttributes(a) => {
                self.on_closed(at, Status::TimedOut, RunId(&a.new_execution_run_id))
            }
            WorkflowExecutionContinuedAsNewEventAttributes(a) => {
                self.on_closed(at, Status::ContinuedAsNew, RunId(&a.new_execution_run_id))
            }
            WorkflowExecutionCanceledEventAttributes(_) => self.on_closed(at, Status::Canceled, RunId::NONE),
            WorkflowExecutionTerminatedEventAttributes(_) => {
                self.on_closed(at, Status::Terminated, RunId::NONE)
            }

            WorkflowExecutionSignaledEventAttributes(_) => self.recorded.signal_count += 1,
            WorkflowExecutionCancelRequestedEventAttributes(_) => self.recorded.is_cancel_requested = true,
            WorkflowExecutionOptionsUpdatedEventAttributes(a) => {
                self.on_options_updated(id, a);
                self.on_callbacks_attached(at, &a.attached_completion_callbacks, &a.attached_request_id);
            }
            WorkflowExecutionPausedEventAttributes(a) => self.on_paused(at, Some(a)),
            WorkflowExecutionUnpausedEventAttributes(_) => self.on_paused(at, None),
            UpsertWorkflowSearchAttributesEventAttributes(a) => {
                self.upsert_search_attributes(&a.search_attributes)
            }
            WorkflowPropertiesModifiedEventAttributes(a) => self.upsert_memo(&a.upserted_memo),

            WorkflowTaskScheduledEventAttributes(a) => self.on_task_scheduled(id, at, a),
            WorkflowTaskStartedEventAttributes(_) => self.on_task_started(id, at),
            WorkflowTaskCompletedEventAttributes(a) => self.on_task_completed(id, at, a),
            WorkflowTaskFailedEventAttributes(a) if a.cause() == WorkflowTaskFailedCause::ResetWorkflow => {
                self.on_reset(at, RunId(&a.new_run_id))
            }
            WorkflowTaskFailedEventAttributes(_) | WorkflowTaskTimedOutEventAttributes(_) => {
                self.working.task = None
            }

            ActivityTaskScheduledEventAttributes(a) => self.on_activity_scheduled(id, at, a),
            ActivityTaskCancelRequestedEventAttributes(a) => {
                self.activities.edit(&EventId(a.scheduled_event_id), |activity| {
                    activity.cancel_requested_event_id = id.0
                });
            }
            ActivityTaskCompletedEventAttributes(a) => self.activities.remove(&EventId(a.scheduled_event_id)),
            ActivityTaskFailedEventAttributes(a) => self.activities.remove(&EventId(a.scheduled_event_id)),
            ActivityTaskTimedOutEventAttributes(a) => self.activities.remove(&EventId(a.scheduled_event_id)),
            ActivityTaskCanceledEventAttributes(a) => self.activities.remove(&EventId(a.scheduled_event_id)),

            TimerStartedEventAttributes(a) => self.on_timer_started(id, at, a),
            TimerFiredEventAttributes(a) => self.timers.remove(&EventId(a.started_event_id)),
            TimerCanceledEventAttributes(a) => self.timers.remove(&EventId(a.started_event_id)),

            StartChildWorkflowExecutionInitiatedEventAttributes(a) => self.on_child_initiated(id, a),
            ChildWorkflowExecutionStartedEventAttributes(a) => self.on_child_started(id, a),
            other if let Some(initiated_id) = ended_child(other) => self.on_child_ended(initiated_id),

            SignalExternalWorkflowExecutionInitiatedEventAttributes(a) => self.on_signal_initiated(id, a),
            ExternalWorkflowExecutionSignaledEventAttributes(a) => self.outbox.remove(&a.initiated_event_id),
            SignalExternalWorkflowExecutionFailedEventAttributes(a) => {
                self.outbox.remove(&a.initiated_event_id)
            }
            RequestCancelExternalWorkflowExecutionInitiatedEventAttributes(a) => {
                self.on_cancel_initiated(id, a)
            }
            ExternalWorkflowExecutionCancelRequestedEventAttributes(a) => {
                self.outbox.remove(&a.initiated_event_id)
            }
            RequestCancelExternalWorkflowExecutionFailedEventAttributes(a) => {
                self.outbox.remove(&a.initiated_event_id)
            }

            WorkflowExecutionUpdateAdmittedEventAttributes(a) => self.on_update_admitted(id, a),
            WorkflowExecutionUpdateAcceptedEventAttributes(a) => self.on_update_accepted(id, a),
            WorkflowExecutionUpdateCompletedEventAttributes(a) => self.on_update_completed(id, a),

            // Of the rest, markers and ActivityTaskStarted are for workers and readers alone.
            other => self.on_operation_event(id, at, other),
        }
    }
}
