//! A run, as lists show it.

use std::collections::BTreeMap;
use std::time::Duration;

use outlast_proto::api::*;
use prost::Message;

use super::Run;
use crate::namespace::Namespace;
use crate::search::{AttributeSchema, Value, VisibilityRecord};
use crate::state::Part;
use crate::{Error, Result, Time, span, wire_span};

impl Run {
    pub const ATTRIBUTE_SCHEMA: &AttributeSchema = &AttributeSchema {
        has_search_attributes: true,
        synonyms: &[],
        attributes: &[],
        statuses: &[
            "Running",
            "Completed",
            "Failed",
            "Canceled",
            "Terminated",
            "ContinuedAsNew",
            "TimedOut",
            "Paused",
        ],
    };

    /// The same as [`VisibilityRecord::of_run`] gives for [`Self::info`], with no attribute made into JSON and back.
    pub fn visibility(&self) -> VisibilityRecord {
        let own = self.search_attributes.iter().map(|property| (&property.name, &property.value));
        let mut values = BTreeMap::new();
        for (name, payload) in own.chain(&self.reported.relabelled) {
            values.insert(name.as_str(), Value::labelled(name, payload));
        }
        for (name, value) in self.server_attributes() {
            values.insert(name, value);
        }
        let mut visibility = VisibilityRecord::of_run(&self.listed_info());
        for (name, value) in values.into_iter().filter_map(|(name, value)| Some((name, value?))) {
            visibility.add(name, value);
        }
        visibility
    }

    /// Whether the step touched anything that a list shows. Most steps do not.
    pub(super) fn is_visibility_changed(&self) -> bool {
        let before = self.recorded.before();
        (before.status, &before.priority) != (self.recorded.status, &self.recorded.priority)
            || self.working.before().staged != self.working.staged
            || self.memo.is_changed()
            || self.search_attributes.is_changed()
            || self.reported.is_changed()
            || self.is_versioning_changed()
    }
}

impl VisibilityRecord {
    /// What changes with every step is left out until the run closes.
    pub fn of_run(info: &WorkflowExecutionInfo) -> Self {
        let unnamed = WorkflowExecution::default();
        let execution = info.execution.as_ref().unwrap_or(&unnamed);
        let summary = WorkflowExecutionInfo {
            memo: info.memo.clone(),
            priority: info.priority.clone(),
            parent_namespace_id: info.parent_namespace_id.clone(),
            // Most runs are the first of their chain, and then the id is not stored twice.
            first_run_id: if info.first_run_id == execution.run_id {
                String::new()
            } else {
                info.first_run_id.clone()
            },
            ..Default::default()
        };
        let time = |time: Option<Timestamp>| Time::from(time.unwrap_or_default());
        let started_at = time(info.start_time);
        let closed_at = info.close_time.map(Time::from);
        let mut visibility =
            Self::new(&execution.workflow_id, started_at, closed_at, summary.encode_to_vec());

        let status = (1..).zip(Run::ATTRIBUTE_SCHEMA.statuses).find(|(number, _)| *number == info.status);
        let parent = info.parent_execution.as_ref();
        let root = info.root_execution.as_ref();
        let root = root.filter(|root| *root != execution);
        let keywords = [
            ("ExecutionStatus", status.map(|(_, name)| *name)),
            ("WorkflowType", info.r#type.as_ref().map(|kind| &*kind.name)),
            ("RunId", Some(&*execution.run_id)),
            ("TaskQueue", Some(&*info.task_queue)),
            ("ParentWorkflowId", parent.map(|parent| &*parent.workflow_id)),
            ("ParentRunId", parent.map(|parent| &*parent.run_id)),
            ("RootWorkflowId", root.map(|root| &*root.workflow_id)),
            ("RootRunId", root.map(|root| &*root.run_id)),
        ];
        for (name, text) in keywords {
            if let Some(text) = text {
                visibility.add(name, Value::Keyword(text.to_owned()));
            }
        }
        visibility.add("ExecutionTime", Value::Datetime(time(info.execution_time)));
        if closed_at.is_some() {
            visibility.add("ExecutionDuration", Value::Int(span(info.execution_duration).as_nanos() as i64));
            visibility.add("HistoryLength", Value::Int(info.history_length));
            visibility.add("HistorySizeBytes", Value::Int(info.history_size_bytes));
            visibility.add("StateTransitionCount", Value::Int(info.state_transition_count));
        }
        if let Some(attributes) = &info.search_attributes {
            visibility.add_search_attributes(attributes);
        }
        visibility
    }

    /// The reverse of [`VisibilityRecord::of_run`].
    pub fn run_info(&self, namespace: &Namespace) -> Result<WorkflowExecutionInfo> {
        let summary = WorkflowExecutionInfo::decode(self.summary.as_slice()).map_err(Error::damaged)?;
        let get = self.attributes().system();
        let keyword = |name| if let Some(Value::Keyword(text)) = get(name) { Some(text) } else { None };
        let number = |name| if let Some(Value::Int(number)) = get(name) { Some(number) } else { None };
        let time = |name| if let Some(Value::Datetime(time)) = get(name) { time.wire() } else { None };
        let execution =
            |id, run_id| Some(WorkflowExecution { workflow_id: keyword(id)?, run_id: keyword(run_id)? });
        let status = keyword("ExecutionStatus").unwrap_or_default();
        Ok(WorkflowExecutionInfo {
            execution: execution("WorkflowId", "RunId"),
            parent_execution: execution("ParentWorkflowId", "ParentRunId"),
            root_execution: execution("RootWorkflowId", "RootRunId"),
            first_run_id: match summary.first_run_id.as_str() {
                "" => keyword("RunId").unwrap_or_default(),
                other => other.to_owned(),
            },
            r#type: keyword("WorkflowType").map(Into::into),
            task_queue: keyword("TaskQueue").unwrap_or_default(),
            status: (1..)
                .zip(Run::ATTRIBUTE_SCHEMA.statuses)
                .find(|(_, name)| **name == status)
                .map_or(0, |(number, _)| number),
            start_time: time("StartTime"),
            execution_time: time("ExecutionTime"),
            close_time: time("CloseTime"),
            execution_duration: number("ExecutionDuration")
                .and_then(|nanos| wire_span(Duration::from_nanos(nanos as u64))),
            history_length: number("HistoryLength").unwrap_or_default(),
            history_size_bytes: number("HistorySizeBytes").unwrap_or_default(),
            state_transition_count: number("StateTransitionCount").unwrap_or_default(),
            search_attributes: Some(self.search_attributes(namespace)),
            ..summary
        })
    }
}
