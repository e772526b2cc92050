//! A schedule, as lists show it.
//!
//! The summary is the schedule itself, less its payloads and pending work. Future times are found from
//! it at each list, so they do not go stale while it is paused.

use outlast_proto::api::*;

use super::{Definition, Schedule, Times};
use crate::calendar::WORK_MAX;
use crate::namespace::Namespace;
use crate::search::{AttributeSchema, Value, VisibilityRecord};
use crate::state::{self, Part};
use crate::{Entity, Result, Time};

pub(super) const PAUSED_ATTRIBUTE: &str = "TemporalSchedulePaused";
/// How many recent actions a list shows, and how many future times.
const TIMES_SHOWN: usize = 5;
/// How many rules of each kind a list shows.
const RULES_SHOWN: usize = 10;

impl Schedule {
    pub const ATTRIBUTE_SCHEMA: &AttributeSchema = &AttributeSchema {
        has_search_attributes: true,
        synonyms: &[("ScheduleId", "WorkflowId")],
        attributes: &[],
        statuses: &["Running"],
    };

    pub(super) fn is_visibility_changed(&self) -> bool {
        self.definition.is_changed()
            || self.state.is_changed()
            || self.progress.before().due != self.progress.due
            || self.info.before().recent_actions != self.info.recent_actions
    }

    pub(crate) fn visibility(&self) -> VisibilityRecord {
        let Definition { id, seed, spec, workflow, memo, search_attributes, .. } = &*self.definition;
        let mut summary = Self::default();
        let kept = &mut *summary.definition;
        kept.id = id.clone();
        kept.seed = seed.clone();
        kept.spec = spec.clone();
        kept.memo = memo.clone();
        kept.workflow.workflow_type.clone_from(&workflow.workflow_type);
        *summary.state = self.state.clone();
        summary.progress.cursor = self.progress.cursor;
        summary.progress.due = self.progress.due;
        let recent = &self.info.recent_actions;
        summary.info.recent_actions = recent[recent.len().saturating_sub(TIMES_SHOWN)..].into();

        let created_at = self.info.create_time.unwrap_or_default().into();
        let mut visibility =
            VisibilityRecord::new(id, created_at, None, state::save_whole(&mut summary.parts()));
        visibility.add("ExecutionStatus", Value::Keyword("Running".to_owned()));
        visibility
            .add("WorkflowType", Value::Keyword(workflow.workflow_type.clone().unwrap_or_default().name));
        visibility.add("TaskQueue", Value::Keyword(workflow.task_queue.clone().unwrap_or_default().name));
        visibility.add(PAUSED_ATTRIBUTE, Value::Bool(self.state.paused));
        if let Some(sent) = search_attributes {
            visibility.add_sent_search_attributes(sent, &self.definition.relabelled);
        }
        visibility
    }
}

impl VisibilityRecord {
    /// The entry lacks the future times, which come beside it.
    pub fn schedule_entry(&self, namespace: &Namespace, now: Time) -> Result<(ScheduleListEntry, Times)> {
        let schedule = Schedule::restore(&self.summary)?;
        // A page holds many schedules, so each gets less work than a description does.
        let times = schedule.future_times(now).at_most(TIMES_SHOWN, WORK_MAX);
        let Definition { id, mut spec, workflow, memo, .. } = schedule.definition.clone();
        spec.timezone_data.clear();
        spec.structured_calendar.truncate(RULES_SHOWN);
        spec.exclude_structured_calendar.truncate(RULES_SHOWN);
        spec.interval.truncate(RULES_SHOWN);
        let info = ScheduleListInfo {
            spec: Some(spec),
            workflow_type: workflow.workflow_type,
            notes: schedule.state.notes.clone(),
            paused: schedule.state.paused,
            recent_actions: schedule.info.recent_actions.clone(),
            ..Default::default()
        };
        let mut attributes = self.search_attributes(namespace);
        attributes.indexed_fields.remove(PAUSED_ATTRIBUTE);
        let search_attributes = Some(attributes).filter(|all| !all.indexed_fields.is_empty());
        Ok((ScheduleListEntry { schedule_id: id, memo, search_attributes, info: Some(info) }, times))
    }
}
