//! The seats that a run and its activities hold, which is what a queue's caps count.
//!
//! A run with a fairness key takes a seat when its first task starts. So a run that waits its turn is
//! simply one whose task is in the backlog.

use outlast_proto::api::{Priority, WorkflowExecutionStatus};

use super::{Recorded, Run, Working};
use crate::activity::Activity;
use crate::{Machine, Seat};

pub(super) fn key_of(priority: &Option<Priority>) -> &str {
    priority.as_ref().map_or("", |priority| &priority.fairness_key)
}

/// The key under which the run is, or would be, counted. Empty if it is not.
fn counted_key<'a>(working: &'a Working, recorded: &'a Recorded) -> &'a str {
    if working.shares_seat { "" } else { working.seat.as_deref().unwrap_or(key_of(&recorded.priority)) }
}

pub(super) fn needs_seat(working: &Working, recorded: &Recorded) -> bool {
    working.seat.is_none() && !counted_key(working, recorded).is_empty()
}

impl Run {
    pub(super) fn take_seat(&mut self) {
        if self.working.seat.is_none() {
            self.working.seat = Some(counted_key(&self.working, &self.recorded).to_owned());
        }
    }

    /// Work that carries straight on keeps its seat. A retry or the next cron run waits its turn again.
    pub(super) fn inherit_seat(&mut self, previous: &Run) {
        use WorkflowExecutionStatus::{ContinuedAsNew, Terminated};
        if self.first_run_id() != previous.first_run_id() || self.task_queue() != previous.task_queue() {
            return;
        }
        self.working.shares_seat = previous.working.shares_seat;
        // Within one chain, it is a reset that terminates a run as it makes the next.
        if previous.recorded.before().closed_at.is_none()
            && matches!(previous.status(), ContinuedAsNew | Terminated)
        {
            let key = key_of(&self.recorded.priority);
            self.working.seat = previous.working.seat.clone().filter(|held| held == key);
        }
    }

    fn own_seat(&self, working: &Working, recorded: &Recorded) -> Option<Seat> {
        let key = working.seat.as_ref().filter(|key| !key.is_empty() && recorded.closed_at.is_none())?;
        Some(Seat { queue: self.normal_queue(), key: key.clone() })
    }

    /// Nothing more is heard of a closed run's activities, so they give up their seats with it.
    fn activity_seat(&self, activity: Option<&Activity>, recorded: &Recorded) -> Option<Seat> {
        activity.filter(|_| recorded.closed_at.is_none())?.seat(self.namespace())
    }

    /// The seats that the step has given up, and those that it has taken.
    pub(super) fn seat_changes(&self) -> (Vec<Seat>, Vec<Seat>) {
        if self.is_or_was_dormant() {
            return (Vec::new(), self.seats());
        }
        let (was, is) = (self.recorded.before(), &*self.recorded);
        let own = (self.own_seat(self.working.before(), was), self.own_seat(&self.working, is));
        let activities = self.activities.changes();
        let activities =
            activities.map(|(old, new)| (self.activity_seat(old, was), self.activity_seat(new, is)));
        super::differences(std::iter::once(own).chain(activities))
    }

    pub fn seats(&self) -> Vec<Seat> {
        if self.is_dormant() {
            return Vec::new();
        }
        let activities = self.activities.iter().filter_map(|it| self.activity_seat(Some(it), &self.recorded));
        self.own_seat(&self.working, &self.recorded).into_iter().chain(activities).collect()
    }
}
