//! What a batch does to each of its targets.

use outlast_proto::api::start_batch_operation_request::Operation;
use outlast_proto::api::*;

use super::{Order, Reset, Target};
use crate::run::{
    ActivityChange, ActivitySelector, Run, check_signal, signal_selector, workflow_options_after,
};
use crate::{Context, Error, Execution, Found, Result, RunId, Selector, require, validate};

/// Doing an action twice, as may happen after a crash, is like doing it once.
#[derive(Clone)]
pub enum Action {
    Signal(SignalWorkflowExecutionRequest),
    Cancel(RequestCancelWorkflowExecutionRequest),
    Terminate(TerminateWorkflowExecutionRequest),
    /// A chain may have gained several runs since it was listed, so a delete takes more than one step.
    Delete,
    SetOptions(UpdateWorkflowExecutionOptionsRequest),
    ChangeActivities(ActivitySelector, ActivityChange),
    /// A reset reads histories, so it takes more than one step.
    Reset(Reset),
}

/// Each operation has its own type for the same choice.
macro_rules! selector {
    ($module:ident, $choice:expr) => {
        match $choice {
            Some($module::Activity::Type(name)) if !name.is_empty() => ActivitySelector::Type(name),
            Some($module::Activity::MatchAll(true)) => ActivitySelector::All,
            _ => return Err(Error::invalid("the operation needs an activity type, or match_all")),
        }
    };
}

impl Action {
    /// Gives the operation's type and its author too. All targets get the same `request_id`.
    #[expect(deprecated, reason = "clients of Temporal 1.31 know only the older names of the types")]
    pub(super) fn of(
        order: &StartBatchOperationRequest,
        request_id: &str,
    ) -> Result<(Self, BatchOperationType, String)> {
        use BatchOperationType as Type;
        let reason = order.reason.clone();
        let request_id = request_id.to_owned();
        Ok(match order.operation.clone().ok_or_else(|| Error::invalid("operation is not set"))? {
            Operation::SignalOperation(BatchOperationSignal { signal, input, header, identity }) => {
                let request = SignalWorkflowExecutionRequest {
                    signal_name: signal,
                    input,
                    header,
                    identity: identity.clone(),
                    request_id,
                    ..Default::default()
                };
                (Self::Signal(request), Type::Signal, identity)
            }
            Operation::CancellationOperation(BatchOperationCancellation { identity }) => {
                let request = RequestCancelWorkflowExecutionRequest {
                    reason,
                    identity: identity.clone(),
                    ..Default::default()
                };
                (Self::Cancel(request), Type::Cancel, identity)
            }
            Operation::TerminationOperation(BatchOperationTermination { details, identity }) => {
                let request = TerminateWorkflowExecutionRequest {
                    reason,
                    details,
                    identity: identity.clone(),
                    ..Default::default()
                };
                (Self::Terminate(request), Type::Terminate, identity)
            }
            Operation::DeletionOperation(operation) => (Self::Delete, Type::Delete, operation.identity),
            Operation::ResetOperation(operation) => {
                let identity = operation.identity.clone();
                (Self::Reset(Reset::new(operation, reason, request_id)?), Type::Reset, identity)
            }
            Operation::UpdateWorkflowOptionsOperation(operation) => {
                let request = UpdateWorkflowExecutionOptionsRequest {
                    workflow_execution_options: operation.workflow_execution_options,
                    update_mask: operation.update_mask,
                    identity: operation.identity.clone(),
                    ..Default::default()
                };
                (Self::SetOptions(request), Type::UpdateExecutionOptions, operation.identity)
            }
            Operation::UnpauseActivitiesOperation(operation) => {
                let change = ActivityChange::Unpause {
                    resets_attempts: operation.reset_attempts,
                    clears_heartbeat: operation.reset_heartbeat,
                    jitter: operation.jitter,
                };
                let selector = selector!(batch_operation_unpause_activities, operation.activity);
                (Self::ChangeActivities(selector, change), Type::UnpauseActivity, operation.identity)
            }
            Operation::ResetActivitiesOperation(operation) => {
                let change = ActivityChange::Reset {
                    clears_heartbeat: operation.reset_heartbeat,
                    keeps_paused: operation.keep_paused,
                    restores_options: operation.restore_original_options,
                    jitter: operation.jitter,
                };
                let selector = selector!(batch_operation_reset_activities, operation.activity);
                (Self::ChangeActivities(selector, change), Type::ResetActivity, operation.identity)
            }
            Operation::UpdateActivityOptionsOperation(operation) => {
                // A mask with no options would clear those fields of every activity.
                require!(
                    operation.activity_options.is_some() != operation.restore_original,
                    "exactly one of activity_options and restore_original must be set"
                );
                let change = ActivityChange::to_options(
                    operation.activity_options,
                    operation.update_mask,
                    operation.restore_original,
                )?;
                let selector = selector!(batch_operation_update_activity_options, operation.activity);
                (Self::ChangeActivities(selector, change), Type::UpdateActivityOptions, operation.identity)
            }
            _ => {
                let message = "batches of standalone activities and Nexus operations are not supported";
                return Err(Error::Unimplemented(message.into()));
            }
        })
    }

    /// Refuses at once what every target would refuse.
    pub(super) fn check(&self, cx: &Context) -> Result<()> {
        match self {
            Self::Signal(request) => check_signal(cx, request),
            Self::Terminate(request) => validate::payload(cx, "details", request.details.as_ref()),
            Self::Cancel(_) | Self::Delete => Ok(()),
            Self::SetOptions(request) => workflow_options_after(Default::default(), request).map(drop),
            Self::ChangeActivities(_, change) => change.check(),
            Self::Reset(reset) => reset.check(cx),
        }
    }

    /// What is meant for an open run follows its chain, if the run has moved on since it was listed.
    pub fn selector(&self, target: &Target) -> Selector {
        let follows = !matches!(self, Self::Delete | Self::Reset(_)) && target.follows_chain();
        let run_id = if follows { RunId::NONE } else { target.run_id() };
        match self {
            Self::Signal(request) => signal_selector(run_id, &request.request_id),
            _ => Selector::run(run_id),
        }
    }

    /// Does the action. The step's selector is [`Self::selector`].
    pub fn apply(
        &self,
        cx: &Context,
        execution: &mut Execution<Run>,
        order: &Order,
        target: &Target,
    ) -> Result<()> {
        // No run has taken this signal yet, so it is for the current one.
        if execution.found == Found::Nothing && matches!(self.selector(target), Selector::Signal(_)) {
            execution.found = Found::Current;
        }
        let run = execution.run()?;
        run.require_chain(target.first_run_id())?;
        order.require_selected(cx, run)?;
        match self.clone() {
            Self::Signal(request) => execution.signal(cx, request),
            Self::Cancel(request) => run.request_cancel(cx, request),
            Self::Terminate(request) => run.terminate(cx, request),
            Self::Delete => {
                run.delete(cx);
                Ok(())
            }
            Self::SetOptions(request) => run.set_options(cx, request).map(drop),
            Self::ChangeActivities(selector, change) => {
                let is_new = run.remember_request(&order.request_id);
                if is_new {
                    run.change_activities(cx, &selector, &change)?;
                }
                Ok(())
            }
            Self::Reset(_) => unreachable!("a reset is not one step"),
        }
    }
}
