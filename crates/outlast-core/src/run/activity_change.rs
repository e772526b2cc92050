//! What an operator can do to a run's pending activities: pause them, reset them, and change their options.

use std::time::Duration;

use outlast_proto::api::{self, *};

use super::Run;
use super::options::{fold_path, set_priority};
use super::pause::check_note;
use crate::activity::{self, Activity};
use crate::state::Row;
use crate::{Context, Error, Result, require, span, validate};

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
        let ids: Vec<_> = self.activities.iter().filter(is_selected).map(Row::key).collect();
        let run_timeout = span(self.origin.started.workflow_run_timeout);
        let mut options = None;
        for id in ids {
            self.edit_activity(id, |activity| change.apply(cx, activity, run_timeout))?;
            options = Some(self.activity(id).options.clone());
        }
        // A deadline that passed during a pause must end the activity before a worker can get it.
        self.wake(cx);
        options.ok_or_else(|| Error::not_found("no pending activity matches"))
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

    fn apply(&self, cx: &Context, activity: &mut Activity, run_timeout: Duration) -> Result<()> {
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
                    activity.is_reset = true;
                    activity.reset_clears_heartbeat = *clears_heartbeat;
                } else if *clears_heartbeat {
                    activity.clear_heartbeat();
                }
                if !*keeps_paused {
                    activity.pause = None;
                }
                run_soon(activity, jitter)
            }
            Self::SetOptions { options, paths } => {
                let mut merged = options_after(activity.options.clone(), options, paths)?;
                activity::normalise(cx, &mut merged, run_timeout)?;
                activity.set_options(cx.now, merged);
                Ok(())
            }
            Self::RestoreOptions => {
                if let Some(original) = activity.original_options.clone() {
                    activity.set_options(cx.now, *original);
                }
                Ok(())
            }
        }
    }
}

fn options_after(
    mut options: ActivityOptions,
    wanted: &ActivityOptions,
    paths: &[String],
) -> Result<ActivityOptions> {
    for path in paths {
        require!(
            set_option(&mut options, wanted, &fold_path(path)),
            "update_mask path {path:?} is not supported"
        );
    }
    Ok(options)
}

/// Copies the field at `path`. Returns whether there is one.
fn set_option(to: &mut ActivityOptions, from: &ActivityOptions, path: &str) -> bool {
    let policy = to.retry_policy.get_or_insert_default();
    let wanted = from.retry_policy.clone().unwrap_or_default();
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
