//! What an operator can do to a live run: pause it, change its options, and steer its activities.

use outlast_proto::api::{self, *};

use super::history::event;
use super::{Run, versioning};
use crate::activity::{self, Activity};
use crate::schema::run::Pause;
use crate::{Context, Error, Result, Time, require, span, validate};

#[derive(Clone)]
pub enum ActivitySelector {
    Id(String),
    Type(String),
    All,
}

#[derive(Clone)]
pub enum ActivityChange {
    Pause {
        identity: String,
        reason: String,
    },
    Unpause {
        resets_attempts: bool,
        clears_heartbeat: bool,
        jitter: Option<api::Duration>,
    },
    Reset {
        clears_heartbeat: bool,
        keeps_paused: bool,
        restores_options: bool,
        jitter: Option<api::Duration>,
    },
    SetOptions {
        options: Box<ActivityOptions>,
        paths: Vec<String>,
    },
    RestoreOptions,
}

impl Run {
    pub fn pause(&mut self, cx: &Context, request: PauseWorkflowExecutionRequest) -> Result<()> {
        let PauseWorkflowExecutionRequest { identity, reason, request_id, .. } = request;
        check_note(cx, &identity, &reason, &request_id)?;
        self.require_open()?;
        match &self.recorded.pause {
            Some(pause) if !request_id.is_empty() && pause.request_id == request_id => {}
            Some(_) => return Err(Error::Precondition("workflow is already paused.".into())),
            None => {
                let paused =
                    event(cx, WorkflowExecutionPausedEventAttributes { identity, reason, request_id });
                self.admit(HistoryEvent { worker_may_ignore: true, ..paused });
            }
        }
        Ok(())
    }

    pub fn unpause(&mut self, cx: &Context, request: UnpauseWorkflowExecutionRequest) -> Result<()> {
        let UnpauseWorkflowExecutionRequest { identity, reason, request_id, .. } = request;
        check_note(cx, &identity, &reason, &request_id)?;
        self.require_open()?;
        self.recorded.pause.as_ref().ok_or_else(|| Error::Precondition("workflow is not paused.".into()))?;
        let unpaused = event(cx, WorkflowExecutionUnpausedEventAttributes { identity, reason, request_id });
        self.receive(cx, HistoryEvent { worker_may_ignore: true, ..unpaused });
        Ok(())
    }

    pub(super) fn on_paused(&mut self, at: Time, paused: Option<&WorkflowExecutionPausedEventAttributes>) {
        self.recorded.pause = paused.cloned().map(|paused| {
            let info = WorkflowExecutionPauseInfo {
                identity: paused.identity,
                paused_time: at.wire(),
                reason: paused.reason,
            };
            Box::new(Pause { info, request_id: paused.request_id })
        });
        let status =
            if paused.is_some() { WorkflowExecutionStatus::Paused } else { WorkflowExecutionStatus::Running };
        self.recorded.set_status(status);
        self.hold_activities(at, paused.is_some());
    }

    pub fn set_options(
        &mut self,
        cx: &Context,
        request: UpdateWorkflowExecutionOptionsRequest,
    ) -> Result<WorkflowExecutionOptions> {
        let (priority, versioning_override) = (self.recorded.priority.clone(), self.versioning_override());
        let before = WorkflowExecutionOptions { priority, versioning_override, ..Default::default() };
        let mut after = workflow_options_after(before.clone(), &request)?;
        validate::length(&cx.limits, "identity", &request.identity)?;
        self.require_open()?;
        if after.versioning_override != before.versioning_override {
            self.resolve_override(cx, &mut after.versioning_override)?;
        }
        let moves = after.versioning_override != before.versioning_override;
        let priority = after.priority.filter(|it| *it != before.priority.unwrap_or_default());
        if moves || priority.is_some() {
            let updated = WorkflowExecutionOptionsUpdatedEventAttributes {
                priority,
                unset_versioning_override: moves && after.versioning_override.is_none(),
                versioning_override: after.versioning_override.filter(|_| moves),
                identity: request.identity,
                ..Default::default()
            };
            self.admit(HistoryEvent { worker_may_ignore: true, ..event(cx, updated) });
        }
        let (priority, versioning_override) = (self.recorded.priority.clone(), self.versioning_override());
        Ok(WorkflowExecutionOptions { priority, versioning_override, ..Default::default() })
    }

    pub(super) fn on_options_updated(
        &mut self,
        id: i64,
        event: &WorkflowExecutionOptionsUpdatedEventAttributes,
    ) {
        self.remember_start(
            event.attached_request_id.clone(),
            EventType::WorkflowExecutionOptionsUpdated,
            id,
        );
        if event.priority.is_some() {
            self.recorded.priority = event.priority.clone();
        }
        if event.unset_versioning_override || event.versioning_override.is_some() {
            self.recorded.versioning.get_or_insert_default().versioning_override =
                event.versioning_override.clone();
        }
    }

    /// Writes no event, and stops no running attempt. Gives the options of the last activity changed.
    pub fn change_activities(
        &mut self,
        cx: &Context,
        selector: &ActivitySelector,
        change: &ActivityChange,
    ) -> Result<ActivityOptions> {
        self.require_open()?;
        let is_selected = |activity: &&Activity| match selector {
            ActivitySelector::Id(id) => activity.id == *id,
            ActivitySelector::Type(name) => activity.type_name == *name,
            ActivitySelector::All => true,
        };
        let ids: Vec<_> =
            self.activities.iter().filter(is_selected).map(|it| it.scheduled_event_id).collect();
        let run_timeout = span(self.origin.started.workflow_run_timeout);
        let mut options = Err(Error::not_found("no pending activity matches"));
        for id in ids {
            options = Ok(self.edit_activity(id, |activity| {
                change.apply(cx, activity, run_timeout).map(|()| activity.options.clone())
            })?);
        }
        // A deadline that passed during a pause must end the activity before a worker can get it.
        self.wake(cx);
        options
    }
}

impl ActivityChange {
    pub fn to_options(
        options: Option<ActivityOptions>,
        mask: Option<FieldMask>,
        restores: bool,
    ) -> Result<Self> {
        let paths = mask.unwrap_or_default().paths;
        require!(restores == paths.is_empty(), "exactly one of update_mask and restore_original must be set");
        Ok(if restores {
            Self::RestoreOptions
        } else {
            Self::SetOptions { options: options.unwrap_or_default().into(), paths }
        })
    }

    /// Finds the faults that no activity would make right.
    pub(crate) fn check(&self) -> Result<()> {
        match self {
            Self::Unpause { jitter, .. } | Self::Reset { jitter, .. } => {
                validate::duration("jitter", *jitter).map(drop)
            }
            Self::SetOptions { options, paths } => {
                options_after(Default::default(), options, paths).map(drop)
            }
            Self::Pause { .. } | Self::RestoreOptions => Ok(()),
        }
    }

    fn apply(&self, cx: &Context, activity: &mut Activity, run_timeout: std::time::Duration) -> Result<()> {
        let run_soon = |activity: &mut Activity, jitter: &Option<api::Duration>| {
            let jitter = cx.jitter(validate::duration("jitter", *jitter)?);
            if !activity.is_running() {
                activity.requeue(cx.now, cx.now + jitter);
            }
            Ok(())
        };
        match self {
            Self::Pause { identity, reason } => {
                check_note(cx, identity, reason, "")?;
                use pending_activity_info::{PauseInfo, pause_info::*};
                let manual = PausedBy::Manual(Manual { identity: identity.clone(), reason: reason.clone() });
                activity.pause.get_or_insert(Box::new(PauseInfo {
                    pause_time: cx.now.wire(),
                    paused_by: Some(manual),
                }));
                Ok(())
            }
            Self::Unpause { .. } if activity.pause.is_none() => Ok(()),
            Self::Unpause { resets_attempts, clears_heartbeat, jitter } => {
                activity.pause = None;
                if *resets_attempts {
                    activity.attempt = 1;
                }
                if *clears_heartbeat {
                    activity.clear_heartbeat();
                }
                run_soon(activity, jitter)
            }
            Self::Reset { clears_heartbeat, keeps_paused, restores_options, jitter } => {
                activity.attempt = 1;
                if *restores_options {
                    Self::RestoreOptions.apply(cx, activity, run_timeout)?;
                }
                if activity.is_running() {
                    (activity.is_reset, activity.reset_clears_heartbeat) = (true, *clears_heartbeat);
                } else if *clears_heartbeat {
                    activity.clear_heartbeat();
                }
                activity.pause = activity.pause.take().filter(|_| *keeps_paused);
                run_soon(activity, jitter)
            }
            Self::SetOptions { options, paths } => {
                let mut merged = options_after(activity.options.clone(), options, paths)?;
                activity::normalise(cx, &mut merged, run_timeout)?;
                activity.set_options(cx.now, merged);
                Ok(())
            }
            Self::RestoreOptions => {
                activity
                    .original_options
                    .clone()
                    .into_iter()
                    .for_each(|options| activity.set_options(cx.now, *options));
                Ok(())
            }
        }
    }
}

pub(crate) fn workflow_options_after(
    mut options: WorkflowExecutionOptions,
    request: &UpdateWorkflowExecutionOptionsRequest,
) -> Result<WorkflowExecutionOptions> {
    let mask = request.update_mask.as_ref().ok_or_else(|| Error::invalid("update_mask is not set"))?;
    let wanted = request.workflow_execution_options.clone().unwrap_or_default();
    let priority = wanted.priority.unwrap_or_default();
    for path in &mask.paths {
        match fold(path).as_str() {
            "versioningoverride" => options.versioning_override.clone_from(&wanted.versioning_override),
            folded => require!(
                set_priority(options.priority.get_or_insert_default(), &priority, folded),
                "update_mask path {path:?} is not supported"
            ),
        }
    }
    versioning::normalise_override(&mut options.versioning_override)?;
    validate::priority(options.priority.as_ref()).map(|()| options)
}

fn options_after(
    mut options: ActivityOptions,
    wanted: &ActivityOptions,
    paths: &[String],
) -> Result<ActivityOptions> {
    for path in paths {
        require!(set_option(&mut options, wanted, &fold(path)), "update_mask path {path:?} is not supported");
    }
    Ok(options)
}

fn check_note(cx: &Context, identity: &str, reason: &str, request_id: &str) -> Result<()> {
    validate::length(&cx.limits, "identity", identity)?;
    validate::length(&cx.limits, "reason", reason)?;
    validate::length(&cx.limits, "request_id", request_id)
}

/// Masks arrive in snake case and in camel case.
fn fold(path: &str) -> String {
    path.replace('_', "").to_lowercase()
}

/// Copies the field at `path`, if there is one.
fn set_option(to: &mut ActivityOptions, from: &ActivityOptions, path: &str) -> bool {
    let (policy, wanted) =
        (to.retry_policy.get_or_insert_default(), from.retry_policy.clone().unwrap_or_default());
    match path {
        // The last is how the `temporal` CLI spells it.
        "taskqueue" | "taskqueue.name" | "taskqueuename" => to.task_queue = from.task_queue.clone(),
        "scheduletoclosetimeout" => to.schedule_to_close_timeout = from.schedule_to_close_timeout,
        "scheduletostarttimeout" => to.schedule_to_start_timeout = from.schedule_to_start_timeout,
        "starttoclosetimeout" => to.start_to_close_timeout = from.start_to_close_timeout,
        "heartbeattimeout" => to.heartbeat_timeout = from.heartbeat_timeout,
        "retrypolicy" => *policy = wanted,
        "retrypolicy.initialinterval" => policy.initial_interval = wanted.initial_interval,
        "retrypolicy.backoffcoefficient" => policy.backoff_coefficient = wanted.backoff_coefficient,
        "retrypolicy.maximuminterval" => policy.maximum_interval = wanted.maximum_interval,
        "retrypolicy.maximumattempts" => policy.maximum_attempts = wanted.maximum_attempts,
        "retrypolicy.nonretryableerrortypes" => {
            policy.non_retryable_error_types = wanted.non_retryable_error_types
        }
        _ => {
            return set_priority(
                to.priority.get_or_insert_default(),
                &from.priority.clone().unwrap_or_default(),
                path,
            );
        }
    }
    true
}

fn set_priority(to: &mut Priority, from: &Priority, path: &str) -> bool {
    match path {
        "priority" => *to = from.clone(),
        "priority.prioritykey" => to.priority_key = from.priority_key,
        "priority.fairnesskey" => to.fairness_key = from.fairness_key.clone(),
        "priority.fairnessweight" => to.fairness_weight = from.fairness_weight,
        _ => return false,
    }
    true
}
