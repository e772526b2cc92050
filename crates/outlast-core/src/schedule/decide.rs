//! Which times become actions, and when those may start: catch-up, backfill and the overlap policies.
//!
//! Times are taken from the spec only while there is room for them. What does not fit stays behind a
//! cursor, so nothing is dropped, and state is small however far behind a schedule is.

use outlast_proto::api::ScheduleOverlapPolicy as Policy;

use super::{Action, CallKind, ManualRequest, Running, Schedule};
use crate::calendar::{Next, WORK_MAX};
use crate::{Time, span};

pub(super) const WAITING_MAX: usize = 1000;
pub(super) const STARTS_MAX: usize = 200;
/// Of the actions that wait, and of those being started. The rest of the room is for the clock.
pub(super) const BACKFILL_SHARE: usize = 100;

impl Schedule {
    /// Does a bounded part of what has become possible. Every step ends with it.
    pub(super) fn decide(&mut self, now: Time) {
        self.progress.has_more = false;
        // Starting one that waited makes room, and may use up the last action.
        self.promote(now);
        self.follow_clock(now);
        let mut work = 0;
        for order in self.manual_requests.iter().cloned().collect::<Vec<_>>() {
            self.follow_order(order, &mut work);
        }
        self.promote(now);
        if !self.may_act() {
            (self.progress.cursor, self.progress.due) = (None, None);
        }
    }

    pub(super) fn may_act(&self) -> bool {
        !self.state.paused && (!self.state.limited_actions || self.state.remaining_actions > 0)
    }

    pub(super) fn next_after(&self, after: Time, work: &mut usize) -> Next {
        self.spec()
            .as_ref()
            .map_or(Next::Never, |spec| spec.search(after.into(), &self.definition.seed, work))
    }

    fn follow_clock(&mut self, now: Time) {
        if !self.may_act() || self.progress.due.is_some_and(|due| due > now) {
            return;
        }
        self.progress.due = None;
        let (window, mut work) = (span(self.definition.policies.catchup_window), 0);
        while work < WORK_MAX {
            let cursor = *self.progress.cursor.get_or_insert(now);
            let (nominal, actual) = match self.next_after(cursor, &mut work) {
                Next::At { nominal, actual } => (Time::from(nominal), Time::from(actual)),
                Next::NotBefore(time) => {
                    self.progress.cursor = Some(time.into());
                    if Time::from(time) <= now {
                        break;
                    }
                    return self.progress.due = Some(time.into());
                }
                Next::Never => return self.progress.due = Some(Time::MAX),
            };
            if actual > now {
                return self.progress.due = Some(actual);
            } else if now - actual > window {
                self.info.missed_catchup_window += 1;
            } else if self.may_act() && self.can_admit(Policy::Unspecified, actual, usize::MAX) {
                let id = self.new_id();
                self.admit(Action { id, nominal, actual, ..Default::default() });
            } else {
                return;
            }
            self.progress.cursor = Some(nominal.max(self.progress.spec_since));
        }
        self.progress.has_more = true;
        // Counting each of millions of missed times would make those inside the window late too.
        let reach = window + span(self.definition.spec.jitter);
        let edge = Time { micros: now.micros - reach.as_micros() as i64 - 1 };
        self.progress.cursor = self.progress.cursor.max(Some(edge));
    }

    fn follow_order(&mut self, mut order: ManualRequest, work: &mut usize) {
        let manual = Action { policy: order.policy, is_manual: true, ..Default::default() };
        let Some(until) = order.until else {
            if self.can_admit(order.policy(), order.placed_at, usize::MAX) {
                self.manual_requests.remove(&order.id);
                let ManualRequest { id, at, shares_second, .. } = order;
                self.admit(Action { id, nominal: at, actual: at, shares_second, ..manual });
            }
            return;
        };
        let manual = Action { is_bulk: self.resolve(order.policy()) == Policy::AllowAll, ..manual };
        while self.can_admit(order.policy(), order.placed_at, BACKFILL_SHARE) {
            if *work >= WORK_MAX {
                self.progress.has_more = true;
                break;
            }
            match self.next_after(order.at, work) {
                Next::At { nominal, actual } if Time::from(nominal) <= until => {
                    let id = self.new_id();
                    order.at = nominal.into();
                    self.admit(Action { id, nominal: order.at, actual: actual.into(), ..manual.clone() });
                }
                Next::NotBefore(time) if Time::from(time) < until => order.at = time.into(),
                _ => return self.manual_requests.remove(&order.id),
            }
        }
        if self.manual_requests.get(&order.id) != Some(&order) {
            self.manual_requests.insert(order);
        }
    }

    fn resolve(&self, policy: Policy) -> Policy {
        if policy == Policy::Unspecified { self.definition.policies.overlap_policy() } else { policy }
    }

    fn would_skip(&self, policy: Policy) -> bool {
        let ahead = self.waiting.len() + usize::from(self.progress.running.is_some());
        matches!((policy, ahead), (Policy::Skip, 1..) | (Policy::BufferOne, 2..))
    }

    /// Whether an action that fell due at `due` can be judged now. If not, an answer or an ending
    /// is still to come, and leads here again.
    fn can_admit(&mut self, policy: Policy, due: Time, share: usize) -> bool {
        let policy = self.resolve(policy);
        if self.would_skip(policy)
            && let Some(running) = self.progress.running.as_mut().filter(|running| running.open_at < due)
        {
            running.plan(CallKind::Check);
            return false;
        }
        match policy {
            Policy::AllowAll => self.starts.len() < STARTS_MAX.min(share),
            Policy::BufferAll => self.waiting.len() < WAITING_MAX.min(share),
            _ => true,
        }
    }

    /// Applies the action's overlap policy.
    pub(super) fn admit(&mut self, action: Action) {
        let policy = self.resolve(action.policy());
        if policy == Policy::AllowAll {
            self.launch(action);
            return;
        } else if self.would_skip(policy) {
            return self.info.overlap_skipped += 1;
        }
        let visit = self.visit_for(&action);
        if visit != CallKind::None {
            // It would only stop the one that waited to stop another.
            let overtaken = self.waiting.iter().find(|earlier| self.visit_for(earlier) != CallKind::None);
            if let Some(id) = overtaken.map(|earlier| earlier.id) {
                self.waiting.remove(&id);
                self.info.overlap_skipped += 1;
            }
            self.progress.running.iter_mut().for_each(|running| running.plan(visit));
        }
        self.waiting.insert(action);
    }

    fn visit_for(&self, action: &Action) -> CallKind {
        match self.resolve(action.policy()) {
            Policy::CancelOther => CallKind::Cancel,
            Policy::TerminateOther => CallKind::Terminate,
            _ => CallKind::None,
        }
    }

    /// With nothing running, the action that has waited longest starts.
    fn promote(&mut self, now: Time) {
        while self.progress.running.is_none()
            && let Some(action) = { self.waiting.iter().next().cloned() }
        {
            let action_id = action.id;
            self.waiting.remove(&action_id);
            if self.launch(action) {
                let strongest = self.waiting.iter().map(|later| self.visit_for(later)).max();
                let pending_call = strongest.unwrap_or(CallKind::None).into();
                self.progress.running =
                    Some(Running { action_id, open_at: now, pending_call, ..Default::default() });
            }
        }
    }

    /// Decides that the action happens, unless the schedule was paused or used up while it waited.
    fn launch(&mut self, action: Action) -> bool {
        if !action.is_manual && !self.may_act() {
            return false;
        } else if !action.is_manual && self.state.limited_actions {
            self.edit_state().remaining_actions -= 1;
        }
        self.starts.insert(Action { workflow_id: self.definition.workflow_id(&action), ..action });
        true
    }
}

impl Running {
    pub(super) fn doubt(&mut self) {
        self.is_unconfirmed = true;
        self.plan(CallKind::Check);
    }

    fn plan(&mut self, visit: CallKind) {
        self.set_pending_call(self.pending_call().max(visit));
    }
}
