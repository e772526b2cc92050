//! Changing a live run's options: its priority, and its versioning override.

use outlast_proto::api::*;

use super::history::event;
use super::{Run, versioning};
use crate::{Context, Error, EventId, Result, require, validate};

impl Run {
    pub fn set_options(
        &mut self,
        cx: &Context,
        request: UpdateWorkflowExecutionOptionsRequest,
    ) -> Result<WorkflowExecutionOptions> {
        let before = self.options();
        let mut after = workflow_options_after(before.clone(), &request)?;
        validate::length(&cx.limits, "identity", &request.identity)?;
        self.require_open()?;
        if after.versioning_override != before.versioning_override {
            self.resolve_override(cx, &mut after.versioning_override)?;
        }
        let has_new_override = after.versioning_override != before.versioning_override;
        let priority = after.priority.filter(|priority| *priority != before.priority.unwrap_or_default());
        if has_new_override || priority.is_some() {
            let updated = WorkflowExecutionOptionsUpdatedEventAttributes {
                priority,
                unset_versioning_override: has_new_override && after.versioning_override.is_none(),
                versioning_override: after.versioning_override.filter(|_| has_new_override),
                identity: request.identity,
                ..Default::default()
            };
            self.admit(HistoryEvent { worker_may_ignore: true, ..event(cx, updated) });
        }
        Ok(self.options())
    }

    fn options(&self) -> WorkflowExecutionOptions {
        WorkflowExecutionOptions {
            priority: self.recorded.priority.clone(),
            versioning_override: self.versioning_override(),
            ..Default::default()
        }
    }

    pub(super) fn on_options_updated(
        &mut self,
        id: EventId,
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
}

pub(crate) fn workflow_options_after(
    mut options: WorkflowExecutionOptions,
    request: &UpdateWorkflowExecutionOptionsRequest,
) -> Result<WorkflowExecutionOptions> {
    let mask = request.update_mask.as_ref().ok_or_else(|| Error::invalid("update_mask is not set"))?;
    let wanted = request.workflow_execution_options.clone().unwrap_or_default();
    let priority = wanted.priority.unwrap_or_default();
    for path in &mask.paths {
        match fold_path(path).as_str() {
            "versioningoverride" => options.versioning_override.clone_from(&wanted.versioning_override),
            folded => require!(
                set_priority(options.priority.get_or_insert_default(), &priority, folded),
                "update_mask path {path:?} is not supported"
            ),
        }
    }
    versioning::normalise_override(&mut options.versioning_override)?;
    validate::priority(options.priority.as_ref())?;
    Ok(options)
}

/// Masks arrive in snake case and in camel case.
pub(super) fn fold_path(path: &str) -> String {
    path.replace('_', "").to_lowercase()
}

/// Copies the field at `path`. Returns whether there is one.
pub(super) fn set_priority(to: &mut Priority, from: &Priority, path: &str) -> bool {
    match path {
        "priority" => *to = from.clone(),
        "priority.prioritykey" => to.priority_key = from.priority_key,
        "priority.fairnesskey" => to.fairness_key = from.fairness_key.clone(),
        "priority.fairnessweight" => to.fairness_weight = from.fairness_weight,
        _ => return false,
    }
    true
}
