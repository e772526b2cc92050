//! A schedule that comes from another server's description of it.

use outlast_proto::api::*;
use outlast_proto::import::{ImportScheduleRequest, ImportScheduleResponse};

use super::{Running, Schedule};
use crate::{Context, Entity, Execution, Result};

impl Execution<Schedule> {
    /// The times that passed before the schedule's release are not made up for.
    pub fn import(&mut self, cx: &Context, request: ImportScheduleRequest) -> Result<ImportScheduleResponse> {
        if request.only_asks {
            let was_live = self.current.as_deref().is_some_and(|schedule| !schedule.is_staged());
            return Ok(ImportScheduleResponse { was_live });
        }
        let Some(DescribeScheduleResponse { schedule, info, memo, search_attributes, .. }) =
            request.description
        else {
            let staged = self.current.as_deref_mut().filter(|schedule| schedule.is_staged());
            let was_live = staged.is_none();
            if let Some(schedule) = staged {
                schedule.delete();
            }
            return Ok(ImportScheduleResponse { was_live });
        };
        match &mut self.current {
            Some(earlier) if earlier.is_staged() => earlier.define(cx, schedule)?,
            Some(_) => return Ok(ImportScheduleResponse { was_live: true }),
            None => {
                let schedule_id = request.schedule_id;
                self.create(cx, CreateScheduleRequest { schedule_id, schedule, ..Default::default() })?;
            }
        }
        let schedule = self.schedule()?;
        let mut info = info.unwrap_or_default();
        let mut attributes = search_attributes.unwrap_or_default();
        // The others are the source's own bookkeeping.
        attributes.indexed_fields.retain(|name, _| cx.namespace.search_attributes.contains_key(name));
        schedule.set_memo_and_attributes(cx, Some(memo.unwrap_or_default()), Some(attributes))?;

        let running = info.running_workflows.pop().filter(|_| request.releases).map(|execution| {
            let action_id = schedule.new_id();
            let execution = Some(execution);
            let mut running = Running { action_id, execution, ..Default::default() };
            running.mark_unconfirmed();
            running
        });
        schedule.progress.running = running;
        schedule.progress.is_staged = !request.releases;
        schedule.last_completion.result = request.last_completion_result;
        schedule.last_completion.failure = request.continued_failure;
        *schedule.info = ScheduleInfo {
            action_count: info.action_count,
            missed_catchup_window: info.missed_catchup_window,
            overlap_skipped: info.overlap_skipped,
            buffer_dropped: info.buffer_dropped,
            recent_actions: info.recent_actions,
            create_time: info.create_time,
            update_time: info.update_time,
            ..Default::default()
        };
        Ok(ImportScheduleResponse { was_live: false })
    }
}
