//! Where a batch resets each run to.

use outlast_proto::api::reset_options::Target as Point;
use outlast_proto::api::*;

use crate::run::ResetPlan;
use crate::{Context, Error, EventId, Result, require};

#[derive(Clone)]
pub struct Reset {
    /// The request lacks only the run and the event.
    pub request: ResetWorkflowExecutionRequest,
    point: Point,
    is_within_run: bool,
}

impl Reset {
    #[expect(deprecated, reason = "clients still describe a reset in the older fields")]
    pub(super) fn new(operation: BatchOperationReset, reason: String, request_id: String) -> Result<Self> {
        let target = match operation.reset_type() {
            ResetType::FirstWorkflowTask => Some(Point::FirstWorkflowTask(())),
            ResetType::LastWorkflowTask => Some(Point::LastWorkflowTask(())),
            ResetType::Unspecified => None,
        };
        let reset_reapply_type = operation.reset_reapply_type;
        let options =
            operation.options.unwrap_or(ResetOptions { target, reset_reapply_type, ..Default::default() });
        let request = ResetWorkflowExecutionRequest {
            reason,
            request_id,
            identity: operation.identity,
            reset_reapply_type: options.reset_reapply_type,
            reset_reapply_exclude_types: options.reset_reapply_exclude_types,
            post_reset_operations: operation.post_reset_operations,
            ..Default::default()
        };
        let point = options.target.ok_or_else(|| Error::invalid("the reset's target is not set"))?;
        Ok(Self { request, point, is_within_run: options.current_run_only })
    }

    pub(super) fn check(&self, cx: &Context) -> Result<()> {
        require!(self.point != Point::BuildId(String::new()), "build_id is empty");
        ResetPlan::new(cx, self.request.clone()).map(drop)
    }

    pub fn needs_history(&self) -> bool {
        matches!(self.point, Point::FirstWorkflowTask(()) | Point::LastWorkflowTask(()))
    }

    /// `history` is the type and id of each event, if it is needed.
    pub fn request_for(
        &self,
        run: WorkflowExecutionInfo,
        history: &[(EventType, EventId)],
    ) -> Result<ResetWorkflowExecutionRequest> {
        let mut execution = run.execution.unwrap_or_default();
        let ids = |wanted| history.iter().filter(move |(kind, _)| *kind == wanted).map(|(_, id)| *id);
        let mut completed = ids(EventType::WorkflowTaskCompleted);
        let first_attempt = ids(EventType::WorkflowTaskScheduled).next().map(|id| id + 1);
        let event_id = match &self.point {
            Point::FirstWorkflowTask(()) => completed.next().or(first_attempt),
            Point::LastWorkflowTask(()) => completed.next_back().or(first_attempt),
            Point::WorkflowTaskId(id) => Some(EventId(*id)),
            Point::BuildId(build_id) => {
                let mut points = run.auto_reset_points.unwrap_or_default().points.into_iter();
                let point = points.find(|point| point.build_id == *build_id);
                point.filter(|point| point.run_id == execution.run_id || !self.is_within_run).map(|point| {
                    execution.run_id = point.run_id;
                    EventId(point.first_workflow_task_completed_id)
                })
            }
        };
        let event_id =
            event_id.ok_or_else(|| Error::Precondition("the run has no such point to reset to".into()))?;
        Ok(ResetWorkflowExecutionRequest {
            workflow_task_finish_event_id: event_id.0,
            workflow_execution: Some(execution),
            ..self.request.clone()
        })
    }
}
