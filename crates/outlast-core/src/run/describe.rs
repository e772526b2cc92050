//! A run, as Describe shows it.

use outlast_proto::api::*;

use super::Run;
use crate::activity::Activity;
use crate::{Time, wire_span};

impl Run {
    pub fn history_bytes(&self) -> u64 {
        self.recorded.history_bytes as u64
    }

    /// As lists show it: each search attribute is labelled with its registered type.
    pub fn info(&self) -> WorkflowExecutionInfo {
        self.info_with(self.indexed_search_attributes())
    }

    fn info_with(&self, search_attributes: SearchAttributes) -> WorkflowExecutionInfo {
        WorkflowExecutionInfo {
            search_attributes: Some(search_attributes),
            auto_reset_points: Some(self.reset_points.clone()),
            versioning_info: self.versioning_info(),
            worker_deployment_name: self.deployment_name().to_owned(),
            ..self.listed_info()
        }
    }

    /// What a visibility record is made of, but for the search attributes.
    pub(super) fn listed_info(&self) -> WorkflowExecutionInfo {
        let started = &self.origin.started;
        let recorded = &self.recorded;
        WorkflowExecutionInfo {
            execution: Some(self.execution()),
            r#type: started.workflow_type.clone(),
            task_queue: self.task_queue().to_owned(),
            status: recorded.status,
            start_time: recorded.reset_at.unwrap_or(self.origin.first_started_at).wire(),
            execution_time: self.execution_time().wire(),
            close_time: recorded.closed_at.and_then(Time::wire),
            execution_duration: recorded.closed_at.and_then(|at| wire_span(at - self.execution_time())),
            history_length: recorded.last_event_id,
            history_size_bytes: recorded.history_bytes,
            state_transition_count: self.working.transitions,
            parent_namespace_id: started.parent_workflow_namespace_id.clone(),
            parent_execution: started.parent_workflow_execution.clone(),
            root_execution: Some(self.root()),
            first_run_id: self.first_run_id().into(),
            memo: Some(Memo { fields: self.memo.fields() }),
            priority: recorded.priority.clone(),
            ..Default::default()
        }
    }

    pub fn describe(&self) -> DescribeWorkflowExecutionResponse {
        let started = &self.origin.started;
        let recorded = &self.recorded;
        let children = self.children.iter().map(|child| PendingChildExecutionInfo {
            workflow_id: child.first_run.workflow_id.clone(),
            run_id: if child.is_started { child.first_run.run_id.clone() } else { String::new() },
            workflow_type_name: child.type_name.clone(),
            initiated_id: child.initiated_event_id,
            parent_close_policy: child.close_policy,
        });
        let task = self.working.task.as_ref().map(|task| PendingWorkflowTaskInfo {
            state: match task.started_at {
                Some(_) => PendingWorkflowTaskState::Started.into(),
                None => PendingWorkflowTaskState::Scheduled.into(),
            },
            scheduled_time: task.scheduled_at.wire(),
            original_scheduled_time: task.heartbeats_since.unwrap_or(task.scheduled_at).wire(),
            started_time: task.started_at.and_then(Time::wire),
            attempt: task.attempt,
        });
        let requests = self.starts.iter().filter(|start| !self.was_reset_by(&start.id)).map(|start| {
            let event_type = start.event_type;
            let event_id = start.event_id;
            (start.id.clone(), RequestIdInfo { event_type, event_id, buffered: event_id == 0 })
        });
        DescribeWorkflowExecutionResponse {
            execution_config: Some(WorkflowExecutionConfig {
                task_queue: started.task_queue.clone(),
                workflow_execution_timeout: started.workflow_execution_timeout,
                workflow_run_timeout: started.workflow_run_timeout,
                default_workflow_task_timeout: started.workflow_task_timeout,
                user_metadata: self.origin.user_metadata.clone(),
            }),
            workflow_execution_info: Some(self.info_with(self.sent_search_attributes())),
            pending_activities: self.activities.iter().map(Activity::describe).collect(),
            pending_children: children.collect(),
            pending_workflow_task: task,
            pending_nexus_operations: self.describe_operations(),
            callbacks: self.describe_callbacks(),
            workflow_extended_info: Some(WorkflowExecutionExtendedInfo {
                execution_expiration_time: recorded.execution_deadline.and_then(Time::wire),
                run_expiration_time: recorded.run_deadline.and_then(Time::wire),
                cancel_requested: recorded.is_cancel_requested,
                last_reset_time: recorded.reset_at.and_then(Time::wire),
                original_start_time: self.origin.first_started_at.wire(),
                reset_run_id: self.working.reset_run_id.clone(),
                request_id_infos: requests.collect(),
                pause_info: recorded.pause.as_ref().map(|pause| pause.info.clone()),
                ..Default::default()
            }),
        }
    }
}
