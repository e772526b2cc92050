//! Completing a workflow task: its commands take effect all together, or not at all.

use std::collections::BTreeMap;
use std::time::Duration;

use outlast_proto::api::*;
use outlast_proto::token::TaskToken;

use super::Run;
use super::history::event;
use super::task::TaskMode;
use crate::deployment::{self, Version, VersionId};
use crate::failure::server_failure;
use crate::schema::run::{Sticky, WorkflowTask};
use crate::{Context, Entity, Error, EventId, Result, require, validate, wire_span};

/// How long tasks may do nothing but ask for another.
const HEARTBEATS_MAX: Duration = Duration::from_secs(30 * 60);
const STICKY_WAIT_DEFAULT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Completion {
    /// The next task is started, to go back in the response.
    pub has_next_task: bool,
    /// Activities that the worker offers to run itself, by scheduled event id.
    pub eager_activities: Vec<EventId>,
    /// Set if the task was discarded, so that its event ids will be used again.
    pub reset_history_event_id: EventId,
}

/// What the commands of one task share.
pub(super) struct Decision<'a> {
    pub cx: &'a Context,
    pub completed_id: EventId,
    pub identity: String,
    /// Buffered events that the worker has not seen.
    pub unseen_events: usize,
    pub eager_activities: Vec<EventId>,
    /// The metadata of the command at hand.
    pub user_metadata: Option<UserMetadata>,
    group_markers: Vec<EventGroupMarker>,
}

impl Decision<'_> {
    /// The event for the command at hand.
    pub fn event(&mut self, attributes: impl Into<EventKind>) -> HistoryEvent {
        let user_metadata = self.user_metadata.take();
        let event_group_markers = std::mem::take(&mut self.group_markers);
        HistoryEvent { user_metadata, event_group_markers, ..event(self.cx, attributes) }
    }
}

pub(super) struct BadCommand {
    /// Left out, it is the usual cause for that kind of command.
    cause: Option<WorkflowTaskFailedCause>,
    detail: String,
    /// Trying again cannot help, so the run ends.
    is_fatal: bool,
}

pub(super) type CommandResult = Result<(), BadCommand>;

impl BadCommand {
    pub fn because(cause: WorkflowTaskFailedCause, detail: impl ToString) -> Self {
        Self { cause: Some(cause), detail: detail.to_string(), is_fatal: false }
    }

    pub fn too_large(error: Error) -> Self {
        Self { is_fatal: true, ..error.into() }
    }

    pub fn check_pending(
        cause: WorkflowTaskFailedCause,
        what: &str,
        pending: usize,
        limit: usize,
    ) -> CommandResult {
        let detail = || format!("the number of pending {what}, {pending}, has reached the limit of {limit}");
        if pending < limit { Ok(()) } else { Err(Self::because(cause, detail())) }
    }

    fn or_cause(mut self, usual: WorkflowTaskFailedCause) -> Self {
        self.cause.get_or_insert(usual);
        self
    }
}

impl From<Error> for BadCommand {
    fn from(error: Error) -> Self {
        Self { cause: None, detail: error.to_string(), is_fatal: false }
    }
}

impl Run {
    /// The outer error changes nothing. The inner one goes to the worker too, but has ended the task.
    pub fn complete_task(
        &mut self,
        cx: &Context,
        token: &TaskToken,
        request: RespondWorkflowTaskCompletedRequest,
    ) -> Result<Result<Completion>> {
        let version = deployment::of_worker(request.deployment_options.as_ref())?;
        let version_id = VersionId::of(version.as_ref());
        let sticky = check(cx, &request, version_id)?;
        self.task_for(token)?;
        if sticky.as_ref().is_some_and(|sticky| self.must_replay(cx, sticky, &request.identity)) {
            return Ok(Err(Error::not_found(
                "the workflow was restored from a copy, so it must be replayed",
            )));
        }
        let task = self.task_for(token)?;
        let attempt = task.attempt;
        let is_forced = request.force_create_new_workflow_task;
        let is_heartbeat = is_forced && request.commands.is_empty() && request.messages.is_empty();
        let heartbeats_since = is_heartbeat.then(|| task.heartbeats_since.unwrap_or(task.scheduled_at));
        if heartbeats_since.is_some_and(|since| cx.now - since > HEARTBEATS_MAX) {
            self.time_out_task(cx);
            return Ok(Err(Error::not_found("workflow task heartbeat timeout")));
        }

        let mut completion = Completion::default();
        let completed = completed_attributes(task, &request, version);
        let completed_id = if task.is_speculative && self.leaves_no_trace(&request) {
            self.working.task = None;
            completion.reset_history_event_id = self.previous_started_id();
            EventId::NONE
        } else {
            self.write_task_events();
            self.write(event(cx, completed))
        };
        let mut decision = Decision {
            cx,
            completed_id,
            identity: request.identity,
            unseen_events: self.buffer.len(),
            eager_activities: Vec::new(),
            user_metadata: None,
            group_markers: Vec::new(),
        };
        self.working.sticky = sticky;
        if let Err(bad) = self.handle_commands(&mut decision, request.commands, request.messages) {
            self.undo();
            return self.fail_for_bad_command(cx, bad, attempt, decision.identity).map(Err);
        }
        completion.eager_activities = decision.eager_activities;
        completion.eager_activities.retain(|id| self.reroute_task(cx, *id) == version_id);

        let returns_task = request.return_new_workflow_task && self.stays_with(cx, version_id, is_forced);
        if !is_forced {
            self.reject_unprocessed_updates();
        } else if !returns_task {
            self.recall_updates();
        }
        if self.is_open() && (self.flush() || is_forced) {
            self.ensure_task(cx);
        }
        self.ensure_task_for_updates(cx, if returns_task { TaskMode::Speculative } else { TaskMode::Normal });
        if self.has_task() {
            self.task_mut().heartbeats_since = heartbeats_since;
            if returns_task {
                self.start_task(cx, &decision.identity);
                // The task stays with its worker, wherever routing points.
                self.task_mut().pending_version = None;
                completion.has_next_task = true;
            }
        }
        Ok(Ok(completion))
    }

    fn handle_commands(
        &mut self,
        decision: &mut Decision,
        commands: Vec<Command>,
        messages: Vec<ProtocolMessage>,
    ) -> CommandResult {
        let order: Vec<_> = messages.iter().map(|message| message.id.clone()).collect();
        let mut messages = messages.into_iter().map(|message| (message.id.clone(), message)).collect();
        for command in commands {
            self.handle_command(decision, command, &mut messages)?;
        }
        // The messages that no command named come last.
        for message in order.iter().filter_map(|id| messages.remove(id)) {
            self.handle_message(decision, message)
                .map_err(|bad| bad.or_cause(WorkflowTaskFailedCause::BadUpdateWorkflowExecutionMessage))?;
        }
        Ok(())
    }

    fn handle_command(
        &mut self,
        decision: &mut Decision,
        command: Command,
        messages: &mut BTreeMap<String, ProtocolMessage>,
    ) -> CommandResult {
        use {CommandKind::*, WorkflowTaskFailedCause::*};
        let attributes = command.attributes.expect("commands were checked for attributes");
        if is_close(&attributes) && decision.unseen_events > 0 {
            return Err(BadCommand::because(UnhandledCommand, ""));
        }
        validate::payload(decision.cx, "user_metadata", command.user_metadata.as_ref())
            .map_err(BadCommand::too_large)?;
        decision.user_metadata = command.user_metadata;
        decision.group_markers = command.event_group_markers;
        let (result, usual_cause) = match attributes {
            ScheduleActivityTaskCommandAttributes(a) => {
                (self.schedule_activity(decision, a), BadScheduleActivityAttributes)
            }
            RequestCancelActivityTaskCommandAttributes(a) => {
                (self.cancel_activity(decision, a), BadRequestCancelActivityAttributes)
            }
            StartTimerCommandAttributes(a) => (self.start_timer(decision, a), BadStartTimerAttributes),
            CancelTimerCommandAttributes(a) => (self.cancel_timer(decision, a), BadCancelTimerAttributes),
            RecordMarkerCommandAttributes(a) => (self.record_marker(decision, a), BadRecordMarkerAttributes),
            CompleteWorkflowExecutionCommandAttributes(a) => {
                (self.complete(decision, a), BadCompleteWorkflowExecutionAttributes)
            }
            FailWorkflowExecutionCommandAttributes(a) => {
                (self.fail(decision, a), BadFailWorkflowExecutionAttributes)
            }
            CancelWorkflowExecutionCommandAttributes(a) => {
                (self.cancel(decision, a), BadCancelWorkflowExecutionAttributes)
            }
            ContinueAsNewWorkflowExecutionCommandAttributes(a) => {
                (self.continue_as_new(decision, a), BadContinueAsNewAttributes)
            }
            StartChildWorkflowExecutionCommandAttributes(a) => {
                (self.start_child(decision, a), BadStartChildExecutionAttributes)
            }
            SignalExternalWorkflowExecutionCommandAttributes(a) => {
                (self.signal_external(decision, a), BadSignalWorkflowExecutionAttributes)
            }
            RequestCancelExternalWorkflowExecutionCommandAttributes(a) => {
                (self.cancel_external(decision, a), BadRequestCancelExternalWorkflowExecutionAttributes)
            }
            UpsertWorkflowSearchAttributesCommandAttributes(a) => {
                (self.change_search_attributes(decision, a), BadSearchAttributes)
            }
            ModifyWorkflowPropertiesCommandAttributes(a) => {
                (self.change_memo(decision, a), BadModifyWorkflowPropertiesAttributes)
            }
            ProtocolMessageCommandAttributes(a) => {
                let result = match messages.remove(&a.message_id) {
                    Some(message) => self.handle_message(decision, message),
                    None => Err(Error::invalid("message_id names no message of this task").into()),
                };
                (result, BadUpdateWorkflowExecutionMessage)
            }
            ScheduleNexusOperationCommandAttributes(a) => {
                (self.schedule_operation(decision, a), BadScheduleNexusOperationAttributes)
            }
            RequestCancelNexusOperationCommandAttributes(a) => {
                (self.cancel_operation(decision, a), BadRequestCancelNexusOperationAttributes)
            }
        };
        result.map_err(|bad| bad.or_cause(usual_cause))
    }

    fn record_marker(
        &mut self,
        decision: &mut Decision,
        mut command: RecordMarkerCommandAttributes,
    ) -> CommandResult {
        validate::name(&decision.cx.limits, "marker_name", &command.marker_name)?;
        validate::trim_causes(command.failure.as_mut());
        validate::payload(decision.cx, "RecordMarkerCommandAttributes.Details", Some(&command))
            .map_err(BadCommand::too_large)?;
        let RecordMarkerCommandAttributes { marker_name, details, header, failure } = command;
        let workflow_task_completed_event_id = decision.completed_id.0;
        self.write(decision.event(MarkerRecordedEventAttributes {
            marker_name,
            details,
            header,
            failure,
            workflow_task_completed_event_id,
        }));
        Ok(())
    }

    /// Gives the worker's error: as `Ok` if the failure is recorded.
    fn fail_for_bad_command(
        &mut self,
        cx: &Context,
        bad: BadCommand,
        attempt: i32,
        identity: String,
    ) -> Result<Error> {
        let cause = bad.cause.unwrap_or_default();
        let is_unhandled = cause == WorkflowTaskFailedCause::UnhandledCommand;
        // SDKs compare this text.
        let message = if is_unhandled { format!("{cause:?}") } else { format!("{cause:?}: {}", bad.detail) };
        if attempt > 1 && !is_unhandled && !bad.is_fatal {
            // The worker will only say the same again, so the task is left to time out.
            return Err(Error::Invalid(message));
        }
        if !is_unhandled {
            self.refuse_sent_updates();
        }
        let failure = Some(server_failure(&message));
        let failed = WorkflowTaskFailedEventAttributes {
            cause: cause.into(),
            failure,
            identity,
            ..Default::default()
        };
        self.end_task_in_failure(cx, failed);
        if bad.is_fatal {
            // The reason is in Temporal's words, which callers compare. The task's failure has the figures.
            let words = message.split_once(" size limit: ").map(|(words, _)| format!("{words} size limit."));
            self.terminate_for(cx, words.as_ref().unwrap_or(&message));
        }
        self.ensure_task(cx);
        Ok(Error::Invalid(message))
    }
}

#[expect(deprecated, reason = "workers still send their version in these fields")]
fn completed_attributes(
    task: &WorkflowTask,
    request: &RespondWorkflowTaskCompletedRequest,
    version: Option<Version>,
) -> WorkflowTaskCompletedEventAttributes {
    let options = request.deployment_options.as_ref();
    // A worker that has versioning off may still name its build.
    let unversioned_build = || {
        let build_id = &options?.build_id;
        let is_named = version.is_none() && !build_id.is_empty();
        is_named.then(|| WorkerVersionStamp { build_id: build_id.clone(), use_versioning: false })
    };
    WorkflowTaskCompletedEventAttributes {
        scheduled_event_id: task.scheduled_id,
        started_event_id: task.started_id,
        identity: request.identity.clone(),
        binary_checksum: request.binary_checksum.clone(),
        worker_version: request.worker_version_stamp.clone().or_else(unversioned_build),
        // Some SDKs send a default behavior though versioning is off.
        versioning_behavior: if version.is_some() { request.versioning_behavior } else { 0 },
        worker_deployment_name: options.map(|options| options.deployment_name.clone()).unwrap_or_default(),
        deployment_version: version,
        sdk_metadata: request.sdk_metadata.clone(),
        metering_metadata: request.metering_metadata,
        ..Default::default()
    }
}

/// Checks the request's shape, and gives the stickiness that it asks for.
#[expect(deprecated, reason = "workers still send their version in these fields")]
fn check(
    cx: &Context,
    request: &RespondWorkflowTaskCompletedRequest,
    version_id: VersionId,
) -> Result<Option<Sticky>> {
    let behavior: VersioningBehavior = validate::known("versioning_behavior", request.versioning_behavior)?;
    require!(
        behavior == VersioningBehavior::Unspecified
            || version_id != VersionId::default()
            || request.deployment.is_some(),
        "versioning_behavior needs deployment_options in the versioned mode"
    );
    validate::length(&cx.limits, "identity", &request.identity)?;
    // These stay in the run's state as reset points, and pass to its successors.
    let stamped = request.worker_version_stamp.as_ref().map_or("", |stamp| &stamp.build_id);
    let deployed = request.deployment_options.as_ref().map_or("", |options| &options.build_id);
    validate::length(&cx.limits, "binary_checksum", &request.binary_checksum)?;
    validate::length(&cx.limits, "worker_version_stamp.build_id", stamped)?;
    validate::length(&cx.limits, "deployment_options.build_id", deployed)?;
    let deployment = request.deployment_options.as_ref().map_or("", |options| &options.deployment_name);
    validate::length(&cx.limits, "deployment_options.deployment_name", deployment)?;
    for (index, command) in request.commands.iter().enumerate() {
        let attributes = command.attributes.as_ref();
        let attributes =
            attributes.ok_or_else(|| Error::Invalid(format!("commands[{index}] has no attributes")))?;
        require!(
            !is_close(attributes) || index + 1 == request.commands.len(),
            "invalid command sequence: commands[{index}] closes the workflow, and must be the last command"
        );
    }
    let Some(StickyExecutionAttributes { worker_task_queue: Some(queue), schedule_to_start_timeout }) =
        &request.sticky_attributes
    else {
        return Ok(None);
    };
    validate::queue_name(&cx.limits, "sticky_attributes.worker_task_queue.name", &queue.name)?;
    let wait = validate::duration("sticky_attributes.schedule_to_start_timeout", *schedule_to_start_timeout)?;
    let wait = if wait.is_zero() { STICKY_WAIT_DEFAULT } else { wait };
    Ok(Some(Sticky { queue: queue.name.clone(), timeout: wire_span(wait), version_id: version_id.0 }))
}

fn is_close(command: &CommandKind) -> bool {
    matches!(
        command,
        CommandKind::CompleteWorkflowExecutionCommandAttributes(_)
            | CommandKind::FailWorkflowExecutionCommandAttributes(_)
            | CommandKind::CancelWorkflowExecutionCommandAttributes(_)
            | CommandKind::ContinueAsNewWorkflowExecutionCommandAttributes(_)
    )
}
