//! What a schedule shows of itself.

use std::sync::Arc;

use outlast_proto::api::{self, *};

use super::{Schedule, edit};
use crate::calendar::{Next, Spec, WORK_MAX};
use crate::{Error, Result, Time};

const FUTURE_TIMES: usize = 10;
const MATCHING_TIMES: usize = 1000;
/// The work that all the times of one answer may take.
const ANSWER_WORK_MAX: usize = 16 * WORK_MAX;

/// A spec's times, with their jitter. It needs no entity lock, and each item takes a bounded amount of work:
/// `None` stands for a search that has found nothing yet.
pub struct Times {
    spec: Option<Arc<Spec>>,
    seed: String,
    after: Time,
    until: Time,
    wanted: usize,
    work: usize,
    work_max: usize,
}

impl Times {
    /// Whether the times ended for lack of work, with more perhaps to be found.
    pub fn have_given_up(&self) -> bool {
        self.wanted > 0 && self.work >= self.work_max
    }

    pub(super) fn at_most(self, count: usize, work_max: usize) -> Self {
        Self { wanted: self.wanted.min(count), work_max, ..self }
    }
}

impl Iterator for Times {
    type Item = Option<Timestamp>;

    fn next(&mut self) -> Option<Self::Item> {
        let spec = self.spec.as_ref().filter(|_| self.wanted > 0 && !self.have_given_up())?;
        match spec.search(self.after.into(), &self.seed, &mut self.work) {
            Next::At { nominal, actual } if Time::from(actual) <= self.until => {
                self.after = nominal.into();
                self.wanted -= 1;
                Some(Time::from(actual).wire())
            }
            Next::NotBefore(time) if Time::from(time) < self.until => {
                self.after = time.into();
                Some(None)
            }
            _ => {
                self.wanted = 0;
                None
            }
        }
    }
}

impl Schedule {
    fn times(&self, after: Time, until: Time, wanted: usize) -> Times {
        let spec = self.spec().clone().ok();
        let seed = self.definition.seed.clone();
        Times { spec, seed, after, until, wanted, work: 0, work_max: ANSWER_WORK_MAX }
    }

    pub fn matching_times(&self, request: &ListScheduleMatchingTimesRequest) -> Result<Times> {
        let (start, end) = edit::period(request.start_time, request.end_time)?;
        if let Err(cause) = self.spec() {
            return Err(Error::Precondition(format!("the schedule's spec is no longer valid: {cause}")));
        }
        Ok(self.times(start, end, MATCHING_TIMES))
    }

    /// A paused schedule shows what it would do.
    pub fn future_times(&self, now: Time) -> Times {
        // The time that the schedule sleeps until may be past already, but for its jitter.
        let after = self.progress.cursor.filter(|_| self.progress.due > Some(now)).unwrap_or(now);
        let left =
            if self.state.limited_actions { self.state.remaining_actions as usize } else { usize::MAX };
        let wanted = if self.progress.due == Some(Time::MAX) { 0 } else { left.min(FUTURE_TIMES) };
        self.times(after, Time::MAX, wanted)
    }

    /// The description lacks the future times, which [`Self::future_times`] finds.
    #[expect(deprecated, reason = "no other field can say why nothing starts")]
    pub fn describe(&self) -> DescribeScheduleResponse {
        let definition = self.definition.clone();
        let running = self.progress.running.iter().filter_map(|running| running.execution.clone());
        let mut info = ScheduleInfo {
            buffer_size: self.waiting.len() as i64,
            running_workflows: running.collect(),
            ..self.info.clone()
        };
        if let Err(cause) = self.spec() {
            info.invalid_schedule_error.clone_from(cause);
        }
        let action = Some(schedule_action::Action::StartWorkflow(definition.workflow));
        DescribeScheduleResponse {
            schedule: Some(api::Schedule {
                spec: Some(definition.spec),
                action: Some(ScheduleAction { action }),
                policies: Some(definition.policies),
                state: Some(self.state.clone()),
            }),
            info: Some(info),
            memo: definition.memo,
            search_attributes: definition.search_attributes,
            conflict_token: self.conflict_token(),
        }
    }
}
