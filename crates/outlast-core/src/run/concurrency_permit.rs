//! The permits that a run and its activities hold, which is what a queue's caps count.
//!
//! A run with a fairness key takes a permit when its first task starts. So a run that waits for a permit is
//! simply one whose task is in the backlog.

use outlast_proto::api::{Priority, WorkflowExecutionStatus};

use super::{Recorded, Run, Working};
use crate::activity::Activity;
use crate::{ConcurrencyPermit, Entity};

pub(super) fn key_of(priority: &Option<Priority>) -> &str {
    priority.as_ref().map_or("", |priority| &priority.fairness_key)
}

/// The key under which the run is, or would be, counted. Empty if it is not.
fn counted_key<'a>(working: &'a Working, recorded: &'a Recorded) -> &'a str {
    if working.shares_permit { "" } else { working.permit.as_deref().unwrap_or(key_of(&recorded.priority)) }
}

pub(super) fn needs_permit(working: &Working, recorded: &Recorded) -> bool {
    working.permit.is_none() && !counted_key(working, recorded).is_empty()
}

impl Run {
    pub(super) fn acquire_permit(&mut self) {
        if self.working.permit.is_none() {
            self.working.permit = Some(counted_key(&self.working, &self.recorded).to_owned());
        }
    }

    /// Work that carries straight on keeps its permit. A retry or the next cron run waits for a new one.
    pub(super) fn inherit_permit(&mut self, previous: &Run) {
        use WorkflowExecutionStatus::{ContinuedAsNew, Terminated};
        if self.first_run_id() != previous.first_run_id() || self.task_queue() != previous.task_queue() {
            return;
        }
        self.working.shares_permit = previous.working.shares_permit;
        // Within one chain, it is a reset that terminates a run as it makes the next.
        if previous.recorded.before().closed_at.is_none()
            && matches!(previous.status(), ContinuedAsNew | Terminated)
        {
            let key = key_of(&self.recorded.priority);
            self.working.permit = previous.working.permit.clone().filter(|permit_key| permit_key == key);
        }
    }

    fn own_permit(&self, working: &Working, recorded: &Recorded) -> Option<ConcurrencyPermit> {
        let key = working.permit.as_ref().filter(|key| !key.is_empty() && recorded.closed_at.is_none())?;
        Some(ConcurrencyPermit { queue: self.normal_queue(), key: key.clone() })
    }

    /// Nothing more is heard of a closed run's activities, so they give up their permits with it.
    fn activity_permit(&self, activity: Option<&Activity>, recorded: &Recorded) -> Option<ConcurrencyPermit> {
        activity.filter(|_| recorded.closed_at.is_none())?.permit(self.namespace())
    }

    /// The permits that the step has given up, and those that it has taken.
    pub(super) fn permit_changes(&self) -> (Vec<ConcurrencyPermit>, Vec<ConcurrencyPermit>) {
        if self.is_or_was_staged() {
            return (Vec::new(), self.permits());
        }
        let before = self.recorded.before();
        let after = &*self.recorded;
        let own = (self.own_permit(self.working.before(), before), self.own_permit(&self.working, after));
        let activities = self
            .activities
            .changes()
            .map(|(old, new)| (self.activity_permit(old, before), self.activity_permit(new, after)));
        super::differences(std::iter::once(own).chain(activities))
    }

    pub fn permits(&self) -> Vec<ConcurrencyPermit> {
        if self.is_staged() {
            return Vec::new();
        }
        let activities = self
            .activities
            .iter()
            .filter_map(|activity| self.activity_permit(Some(activity), &self.recorded));
        self.own_permit(&self.working, &self.recorded).into_iter().chain(activities).collect()
    }
}
