//! The points that a run can be reset to by naming a build of its workers.

use outlast_proto::api::*;

use super::Run;
use crate::{Context, EventId, Time};

const RESET_POINTS_MAX: usize = 20;

impl Run {
    /// Remembers the first task that each build of the worker completed.
    #[expect(deprecated, reason = "workers still send their version in these fields")]
    pub(super) fn note_reset_point(
        &mut self,
        id: EventId,
        at: Time,
        completed: &WorkflowTaskCompletedEventAttributes,
    ) {
        let stamped = completed.worker_version.as_ref().map_or("", |version| &version.build_id);
        let build_id = completed.deployment_version.as_ref().map_or(stamped, |version| &version.build_id);
        let checksum = &completed.binary_checksum;
        let is_same =
            |point: &ResetPointInfo| point.build_id == build_id && point.binary_checksum == *checksum;
        if (build_id.is_empty() && checksum.is_empty()) || self.reset_points.points.iter().any(is_same) {
            return;
        }
        let point = ResetPointInfo {
            build_id: build_id.to_owned(),
            binary_checksum: checksum.clone(),
            run_id: self.run_id().into(),
            first_workflow_task_completed_id: id.0,
            create_time: at.wire(),
            expire_time: None,
            resettable: true,
        };
        let points = &mut self.reset_points.points;
        points.push(point);
        points.drain(..points.len().saturating_sub(RESET_POINTS_MAX));
    }

    /// The points that a successor takes over, each good for as long as its run is kept.
    pub(super) fn inherited_reset_points(&self, cx: &Context) -> Option<ResetPoints> {
        let mut points = self.reset_points.points.clone();
        points.retain_mut(|point| {
            point.expire_time = point.expire_time.or((cx.now + cx.namespace.retention()).wire());
            point.expire_time.is_some_and(|at| Time::from(at) > cx.now)
        });
        (!points.is_empty()).then_some(ResetPoints { points })
    }
}
