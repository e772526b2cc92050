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
/// How many of the actions that wait, and of those being started, a backfill may have. The rest of the room is for
/// the clock.
pub(super) const BACKFILL_SHARE: usize = 100;

impl Schedule {
    /// Does a bounded part of what has become possible. Every step ends with it.
    pub(super) fn decide(&mut self, now: Time) {
        self.progress.has_more = false;
        // Starting an action that waited makes room, and may use up the last action.
        self.promote(now);
        self.follow_clock(now);
        let mut work = 0;
        for request in self.manual_requests.iter().cloned().collect::<Vec<_>>() {
            self.follow_request(request, &mut work);
        }
        self.promote(now);
        if !self.may_act() {
            self.progress.cursor = None;
            self.progress.due = None;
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

    /// Admits the spec's times up to `now`, and notes when the next one is due.
    fn follow_clock(&mut self, now: Time) {
        if !self.may_act() || self.progress.due.is_some_and(|due| due > now) {
            return;
        }
        self.progress.due = None;
        let window = span(self.definition.policies.catchup_window);
        let mut work = 0;
        while work < WORK_MAX {
            let cursor = *self.progress.cursor.get_or_insert(now);
            let (nominal, actual) = match self.next_after(cursor, &mut work) {
                Next::At { nominal, actual } => (Time::from(nominal), Time::from(actual)),
                Next::NotBefore(time) => {
                    self.progress.cursor = Some(time.into());
                    if Time::from(time) <= now {
                        break;
                    }
                    self.progress.due = Some(time.into());
                    return;
                }
                Next::Never => {
                    self.progress.due = Some(Time::MAX);
                    return;
                }
            };
            if actual > now {
                self.progress.due = Some(actual);
                return;
            }
            if now - actual > window {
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

    /// Admits a trigger, or as many times of a backfill as there is room for.
    fn follow_request(&mut self, mut request: ManualRequest, work: &mut usize) {
        let manual = Action { policy: request.policy, is_manual: true, ..Default::default() };
        let Some(until) = request.until else {
            if self.can_admit(request.policy(), request.placed_at, usize::MAX) {
                self.manual_requests.remove(&request.id);
                let ManualRequest { id, at, shares_second, .. } = request;
                self.admit(Action { id, nominal: at, actual: at, shares_second, ..manual });
            }
            return;
        };
        let manual = Action { is_bulk: self.resolve(request.policy()) == Policy::AllowAll, ..manual };
        while self.can_admit(request.policy(), request.placed_at, BACKFILL_SHARE) {
            if *work >= WORK_MAX {
                self.progress.has_more = true;
                break;
            }
            match self.next_after(request.at, work) {
                Next::At { nominal, actual } if Time::from(nominal) <= until => {
                    let id = self.new_id();
                    request.at = nominal.into();
                    self.admit(Action { id, nominal: request.at, actual: actual.into(), ..manual.clone() });
                }
                Next::NotBefore(time) if Time::from(time) < until => request.at = time.into(),
                _ => {
                    self.manual_requests.remove(&request.id);
                    return;
                }
            }
        }
        if self.manual_requests.get(&request.id) != Some(&request) {
            self.manual_requests.insert(request);
        }
    }

    fn resolve(&self, policy: Policy) -> Policy {
        if policy == Policy::Unspecified { self.definition.policies.overlap_policy() } else { policy }
    }

    fn would_skip(&self, policy: Policy) -> bool {
        let ahead = self.waiting.len() + usize::from(self.progress.running.is_some());
        match policy {
            Policy::Skip => ahead >= 1,
            Policy::BufferOne => ahead >= 2,
            _ => false,
        }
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
        }
        if self.would_skip(policy) {
            self.info.overlap_skipped += 1;
            return;
        }
        let call = self.call_for(&action);
        if call != CallKind::None {
            // An earlier action that waits to stop the running workflow would itself be stopped by this one, so it is
            // skipped.
            let overtaken = self.waiting.iter().find(|earlier| self.call_for(earlier) != CallKind::None);
            if let Some(id) = overtaken.map(|earlier| earlier.id) {
                self.waiting.remove(&id);
                self.info.overlap_skipped += 1;
            }
            if let Some(running) = &mut self.progress.running {
                running.plan(call);
            }
        }
        self.waiting.insert(action);
    }

    fn call_for(&self, action: &Action) -> CallKind {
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
                let strongest = self.waiting.iter().map(|later| self.call_for(later)).max();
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
        }
        if !action.is_manual && self.state.limited_actions {
            self.edit_state().remaining_actions -= 1;
        }
        self.starts.insert(Action { workflow_id: self.definition.workflow_id(&action), ..action });
        true
    }
}

impl Running {
    /// The workflow may have ended on another cluster, so the schedule must check.
    pub(super) fn mark_unconfirmed(&mut self) {
        self.is_unconfirmed = true;
        self.plan(CallKind::Check);
    }

    fn plan(&mut self, call: CallKind) {
        self.set_pending_call(self.pending_call().max(call));
    }
}
