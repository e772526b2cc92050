//! A standalone activity, as descriptions and lists show it.

use outlast_proto::api::*;
use prost::Message;

use super::{Ending, Origin, Standalone, Status};
use crate::namespace::Namespace;
use crate::search::{AttributeSchema, Value, VisibilityRecord};
use crate::{Error, Result, Time, require, span, wire_span};

impl Standalone {
    pub const ATTRIBUTE_SCHEMA: &AttributeSchema = &AttributeSchema {
        has_search_attributes: true,
        synonyms: &[("ActivityId", "WorkflowId"), ("ActivityType", "WorkflowType")],
        attributes: &[],
        statuses: &["Running", "Completed", "Failed", "Canceled", "Terminated", "TimedOut"],
    };

    /// Gives nothing while the activity is open.
    pub fn outcome(&self) -> Option<PollActivityExecutionResponse> {
        let outcome = Some(self.progress.outcome.clone()?);
        let run_id = self.run_id().into();
        Some(PollActivityExecutionResponse { run_id, outcome, ..Default::default() })
    }

    fn long_poll_token(&self) -> Vec<u8> {
        format!("{}/{}", self.run_id(), self.progress.transitions).into()
    }

    /// Gives nothing while the activity is as the request's token saw it. A closed activity has a token too,
    /// because Temporal's UI asks again without a pause for as long as its page is open.
    pub fn describe(
        &self,
        request: &DescribeActivityExecutionRequest,
    ) -> Result<Option<DescribeActivityExecutionResponse>> {
        let seen = &request.long_poll_token;
        let token = self.long_poll_token();
        require!(seen.is_empty() || !request.run_id.is_empty(), "long_poll_token needs run_id");
        require!(
            seen.is_empty() || seen.starts_with(self.run_id().0.as_bytes()),
            "long_poll_token is not from a description of this run"
        );
        Ok((*seen != token).then(|| DescribeActivityExecutionResponse {
            run_id: self.run_id().into(),
            info: Some(self.info()),
            input: request.include_input.then(|| self.origin.request.input.clone()).flatten(),
            outcome: request.include_outcome.then(|| self.progress.outcome.clone()).flatten(),
            long_poll_token: token,
            callbacks: Vec::new(),
        }))
    }

    fn info(&self) -> ActivityExecutionInfo {
        let Origin { request, .. } = &*self.origin;
        let options = &self.activity.options;
        let summary = self.summary();
        let mut pending = self.activity.describe();
        if !self.is_open() {
            pending.state = 0;
            pending.current_retry_interval = None;
            pending.next_attempt_schedule_time = None;
        }
        if self.activity.is_running() && !self.is_open() {
            pending.last_attempt_complete_time = summary.close_time;
            if let (Status::Failed | Status::TimedOut, Some(Ending::Failure(failure))) = (
                self.progress.status(),
                self.progress.outcome.as_ref().and_then(|outcome| outcome.value.as_ref()),
            ) {
                pending.last_failure = Some(failure.clone());
            }
        }
        ActivityExecutionInfo {
            activity_id: summary.activity_id,
            run_id: summary.run_id,
            activity_type: summary.activity_type,
            status: summary.status,
            task_queue: summary.task_queue,
            schedule_time: summary.schedule_time,
            execution_time: summary.execution_time,
            close_time: summary.close_time,
            execution_duration: summary.execution_duration,
            state_transition_count: self.progress.transitions,
            run_state: pending.state,
            attempt: pending.attempt,
            heartbeat_details: pending.heartbeat_details,
            last_heartbeat_time: pending.last_heartbeat_time,
            last_started_time: pending.last_started_time,
            expiration_time: pending.expiration_time,
            last_failure: pending.last_failure,
            last_worker_identity: pending.last_worker_identity,
            current_retry_interval: pending.current_retry_interval,
            last_attempt_complete_time: pending.last_attempt_complete_time,
            next_attempt_schedule_time: pending.next_attempt_schedule_time,
            schedule_to_close_timeout: options.schedule_to_close_timeout,
            schedule_to_start_timeout: options.schedule_to_start_timeout,
            start_to_close_timeout: options.start_to_close_timeout,
            heartbeat_timeout: options.heartbeat_timeout,
            start_delay: options.start_delay,
            retry_policy: options.retry_policy.clone(),
            priority: options.priority.clone(),
            search_attributes: Some(request.search_attributes.clone().unwrap_or_default()),
            header: request.header.clone(),
            user_metadata: request.user_metadata.clone(),
            links: request.links.clone(),
            canceled_reason: self
                .progress
                .cancel
                .as_ref()
                .map(|cancel| cancel.reason.clone())
                .unwrap_or_default(),
            ..Default::default()
        }
    }

    /// What changes with every step is left out until the activity closes.
    fn summary(&self) -> ActivityExecutionListInfo {
        let activity = &self.activity;
        let created_at = self.origin.created_at;
        let closed_at = self.progress.closed_at;
        ActivityExecutionListInfo {
            activity_id: activity.id.clone(),
            run_id: self.run_id().into(),
            activity_type: Some(activity.type_name.clone().into()),
            task_queue: activity.options.task_queue.clone().unwrap_or_default().name,
            status: self.progress.status,
            schedule_time: created_at.wire(),
            execution_time: activity.scheduled_at.wire(),
            close_time: closed_at.and_then(Time::wire),
            execution_duration: closed_at.and_then(|at| wire_span(at - created_at)),
            state_transition_count: closed_at.map_or(0, |_| self.progress.transitions),
            ..Default::default()
        }
    }

    pub(crate) fn visibility(&self) -> VisibilityRecord {
        let summary = self.summary();
        let closed_at = self.progress.closed_at;
        let mut visibility = VisibilityRecord::new(
            &summary.activity_id,
            self.origin.created_at,
            closed_at,
            summary.encode_to_vec(),
        );
        visibility.add("ExecutionStatus", Value::Keyword(format!("{:?}", self.progress.status())));
        visibility.add("WorkflowType", Value::Keyword(self.activity.type_name.clone()));
        visibility.add("RunId", Value::Keyword(summary.run_id));
        visibility.add("TaskQueue", Value::Keyword(summary.task_queue));
        visibility.add("ExecutionTime", Value::Datetime(self.activity.scheduled_at));
        if closed_at.is_some() {
            visibility
                .add("ExecutionDuration", Value::Int(span(summary.execution_duration).as_nanos() as i64));
            visibility.add("StateTransitionCount", Value::Int(summary.state_transition_count));
        }
        if let Some(sent) = &self.origin.request.search_attributes {
            visibility.add_sent_search_attributes(sent, &self.origin.relabelled);
        }
        visibility
    }
}

impl VisibilityRecord {
    pub fn activity_info(&self, namespace: &Namespace) -> Result<ActivityExecutionListInfo> {
        let summary = ActivityExecutionListInfo::decode(self.summary.as_slice()).map_err(Error::damaged)?;
        Ok(ActivityExecutionListInfo {
            search_attributes: Some(self.search_attributes(namespace)),
            ..summary
        })
    }
}
