//! A workflow's activities, and the events that they write.

use outlast_proto::api::*;
use outlast_proto::token::{TaskKind, TaskToken};
use prost::Message;

use super::Run;
use super::commands::{BadCommand, CommandResult, Decision};
use super::history::event;
use crate::activity::{self, Activity, ActivityRef, ActivityReport, Outcome, not_running};
use crate::state::Row;
use crate::{Context, EventId, HistorySlice, Result, Time, require, search, span, validate};

/// An activity task, but for its input, which is in the Scheduled event.
pub struct StartedActivity {
    pub token: TaskToken,
    pub response: PollActivityTaskQueueResponse,
    pub scheduled: HistorySlice,
}

/// What `own` leaves unset, it takes from `inherited`.
pub(super) fn inherit_priority(inherited: Option<&Priority>, own: Option<Priority>) -> Option<Priority> {
    let Some(mut priority) = inherited.cloned() else { return own };
    // A protobuf merge copies just the fields that are set.
    priority.merge(own.unwrap_or_default().encode_to_vec().as_slice()).expect("it was just encoded");
    Some(priority)
}

impl Run {
    pub(super) fn schedule_activity(
        &mut self,
        decision: &mut Decision,
        command: ScheduleActivityTaskCommandAttributes,
    ) -> CommandResult {
        let limits = &decision.cx.limits;
        validate::name(limits, "activity_id", &command.activity_id)?;
        validate::name(
            limits,
            "activity_type.name",
            command.activity_type.as_ref().map_or("", |kind| &kind.name),
        )?;
        let mut options = ActivityOptions {
            task_queue: command.task_queue,
            schedule_to_close_timeout: command.schedule_to_close_timeout,
            schedule_to_start_timeout: command.schedule_to_start_timeout,
            start_to_close_timeout: command.start_to_close_timeout,
            heartbeat_timeout: command.heartbeat_timeout,
            retry_policy: command.retry_policy,
            priority: command.priority,
            start_delay: None,
        };
        activity::normalise(decision.cx, &mut options, span(self.origin.started.workflow_run_timeout))?;
        validate::payload(decision.cx, "ScheduleActivityTaskCommandAttributes.Input", command.input.as_ref())
            .and_then(|()| validate::payload(decision.cx, "header", command.header.as_ref()))
            .map_err(BadCommand::too_large)?;
        let cause = WorkflowTaskFailedCause::PendingActivitiesLimitExceeded;
        BadCommand::check_pending(cause, "activities", self.activities.len(), limits.pending_activities)?;
        if self.activities.named(&command.activity_id).is_some() {
            let detail = format!("activity {:?} is pending already", command.activity_id);
            return Err(BadCommand::because(WorkflowTaskFailedCause::ScheduleActivityDuplicateId, detail));
        }
        let id = self.write(decision.event(ActivityTaskScheduledEventAttributes {
            activity_id: command.activity_id,
            activity_type: command.activity_type,
            header: command.header,
            input: command.input,
            task_queue: options.task_queue,
            schedule_to_close_timeout: options.schedule_to_close_timeout,
            schedule_to_start_timeout: options.schedule_to_start_timeout,
            start_to_close_timeout: options.start_to_close_timeout,
            heartbeat_timeout: options.heartbeat_timeout,
            retry_policy: options.retry_policy,
            priority: options.priority,
            workflow_task_completed_event_id: decision.completed_id.0,
            ..Default::default()
        }));
        if command.request_eager_execution {
            decision.eager_activities.push(id);
        }
        Ok(())
    }

    pub(super) fn on_activity_scheduled(
        &mut self,
        id: EventId,
        at: Time,
        event: &ActivityTaskScheduledEventAttributes,
    ) {
        self.activities.insert(Activity {
            scheduled_event_id: id.0,
            id: event.activity_id.clone(),
            type_name: event.activity_type.clone().unwrap_or_default().name,
            options: ActivityOptions {
                task_queue: event.task_queue.clone(),
                schedule_to_close_timeout: event.schedule_to_close_timeout,
                schedule_to_start_timeout: event.schedule_to_start_timeout,
                start_to_close_timeout: event.start_to_close_timeout,
                heartbeat_timeout: event.heartbeat_timeout,
                retry_policy: event.retry_policy.clone(),
                priority: inherit_priority(self.recorded.priority.as_ref(), event.priority.clone()),
                start_delay: None,
            },
            scheduled_at: at,
            ready_at: at,
            attempt: 1,
            is_workflow_paused: self.recorded.pause.is_some(),
            ..Default::default()
        });
    }

    pub(super) fn cancel_activity(
        &mut self,
        decision: &mut Decision,
        command: RequestCancelActivityTaskCommandAttributes,
    ) -> CommandResult {
        let scheduled_event_id = command.scheduled_event_id;
        let id = EventId(scheduled_event_id);
        let is_running = self.activities.get(&id).map(Activity::is_running);
        let ends_activity = |buffered: &HistoryEvent| {
            use EventType::*;
            matches!(
                buffered.event_type(),
                ActivityTaskCompleted | ActivityTaskFailed | ActivityTaskTimedOut | ActivityTaskCanceled
            ) && buffered.get_initial_command_event_id() == Some(scheduled_event_id)
        };
        require!(
            is_running.is_some() || self.buffered_events().any(ends_activity),
            "no pending activity has the scheduled_event_id {scheduled_event_id}"
        );
        let workflow_task_completed_event_id = decision.completed_id.0;
        self.write(decision.event(ActivityTaskCancelRequestedEventAttributes {
            scheduled_event_id,
            workflow_task_completed_event_id,
        }));
        if is_running == Some(false) {
            // Buffered, because the worker has predicted the ids of the command events that follow.
            let canceled = self.canceled_unstarted(decision.cx, id, &decision.identity);
            self.add_to_buffer(canceled);
        }
        Ok(())
    }

    fn canceled_unstarted(&self, cx: &Context, id: EventId, identity: &str) -> HistoryEvent {
        let details = Payloads { payloads: vec![search::json_payload(&"ACTIVITY_ID_NOT_STARTED".into())] };
        event(cx, self.canceled(id, EventId::NONE, Some(details), identity))
    }

    fn canceled(
        &self,
        id: EventId,
        started_event_id: EventId,
        details: Option<Payloads>,
        identity: &str,
    ) -> EventKind {
        EventKind::from(ActivityTaskCanceledEventAttributes {
            details,
            latest_cancel_requested_event_id: self.activity(id).cancel_requested_event_id,
            scheduled_event_id: id.0,
            started_event_id: started_event_id.0,
            identity: identity.to_owned(),
            ..Default::default()
        })
    }

    pub(super) fn activity(&self, id: EventId) -> &Activity {
        self.activities.get(&id).expect("the activity is pending")
    }

    pub(super) fn edit_activity<T>(&mut self, id: EventId, edit: impl FnOnce(&mut Activity) -> T) -> T {
        self.activities.edit(&id, edit).expect("the activity is pending")
    }

    /// Starts an activity that waits in the backlog.
    pub fn start_activity(&mut self, cx: &Context, id: EventId, identity: &str) -> StartedActivity {
        self.edit_activity(id, |activity| activity.start(cx, identity));
        let activity = self.activity(id);
        let token = self.token(TaskKind::Activity, id, activity.stamp);
        let response = PollActivityTaskQueueResponse {
            workflow_type: self.origin.started.workflow_type.clone(),
            workflow_execution: Some(self.execution()),
            ..activity.poll_response(cx, &token)
        };
        StartedActivity { token, response, scheduled: self.history_slice(id..=id) }
    }

    /// The task never reached the worker that it was started for.
    pub fn requeue_activity(&mut self, cx: &Context, token: TaskToken) {
        let Ok(activity) = self.find_activity(&ActivityRef::Token(token)) else { return };
        let id = activity.key();
        if activity.is_cancel_requested() {
            self.receive(cx, self.canceled_unstarted(cx, id, ""));
        } else {
            self.edit_activity(id, |activity| activity.requeue(cx.now, activity.ready_at));
        }
    }

    pub(super) fn find_activity(&self, reference: &ActivityRef) -> Result<&Activity> {
        self.require_open()?;
        let found = match reference {
            ActivityRef::Token(token) => self
                .activities
                .get(&EventId(token.scheduled_event_id))
                .filter(|activity| activity.stamp == token.stamp),
            ActivityRef::Id(id) => self.activities.named(id),
        };
        found.ok_or_else(not_running)
    }

    /// Takes what a worker has to say. The response matters for heartbeats only.
    pub fn report_activity(
        &mut self,
        cx: &Context,
        reference: &ActivityRef,
        report: ActivityReport,
        identity: &str,
    ) -> Result<RecordActivityTaskHeartbeatResponse> {
        let id = self.find_activity(reference)?.key();
        let (response, outcome) =
            self.edit_activity(id, |activity| activity.report(cx, reference, report, identity))?;
        let Some(outcome) = outcome else { return Ok(response) };
        let started_event_id = self.write_activity_started(cx, id);
        let ending = match outcome {
            Outcome::Completed(result) => EventKind::from(ActivityTaskCompletedEventAttributes {
                result,
                scheduled_event_id: id.0,
                started_event_id: started_event_id.0,
                identity: identity.to_owned(),
                ..Default::default()
            }),
            Outcome::Failed(failure, retry_state) => EventKind::from(ActivityTaskFailedEventAttributes {
                failure: Some(*failure),
                scheduled_event_id: id.0,
                started_event_id: started_event_id.0,
                identity: identity.to_owned(),
                retry_state: retry_state.into(),
                ..Default::default()
            }),
            Outcome::Canceled(details) => self.canceled(id, started_event_id, details, identity),
        };
        self.receive(cx, event(cx, ending));
        Ok(response)
    }

    pub(super) fn wake_activity(&mut self, cx: &Context) {
        let id = self.activities.next_due().expect("an activity is due").key();
        let Some((failure, retry_state)) = self.edit_activity(id, |activity| activity.wake(cx)) else {
            return;
        };
        let timed_out = ActivityTaskTimedOutEventAttributes {
            failure: Some(failure),
            scheduled_event_id: id.0,
            started_event_id: self.write_activity_started(cx, id).0,
            retry_state: retry_state.into(),
        };
        self.admit(event(cx, timed_out));
    }

    /// Only the last attempt is recorded, and only when it ends. Gives the event's id, if it has one yet.
    fn write_activity_started(&mut self, cx: &Context, id: EventId) -> EventId {
        let activity = self.activity(id);
        let Some(started_at) = activity.started_at else { return EventId::NONE };
        let started = ActivityTaskStartedEventAttributes {
            scheduled_event_id: id.0,
            identity: activity.worker.clone(),
            request_id: cx.new_id(),
            attempt: activity.attempt,
            last_failure: activity.last_failure.as_deref().cloned(),
            ..Default::default()
        };
        self.admit(HistoryEvent { event_time: started_at.wire(), ..event(cx, started) })
    }

    /// Keeps every activity from workers, as for a paused or closed run, or lets them go again.
    pub(super) fn set_activities_paused(&mut self, now: Time, is_paused: bool) {
        for id in self.activities.keys() {
            self.edit_activity(id, |activity| {
                activity.is_workflow_paused = is_paused;
                if !is_paused && !activity.is_running() {
                    activity.requeue(now, activity.ready_at.max(now));
                }
            });
        }
    }
}
