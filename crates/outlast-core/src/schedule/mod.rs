//! A schedule: an entity that starts workflows at the times of its spec, and on request.
//!
//! An action is decided in one commit (`decide.rs`), carried out under a request id that follows
//! from that decision, and recorded in another commit (`command.rs`). A crash in between repeats the
//! request, which the workflow id recognises. Knows nothing of how times are found: see `calendar`.

mod command;
mod decide;
mod edit;
mod import;
#[cfg(test)]
mod tests;
mod view;
mod visibility;

use std::cell::OnceCell;
use std::sync::Arc;
use std::time::Duration;

pub use command::{Answer, ScheduleCommand};
use outlast_proto::api::{self, *};
use prost::Message;
pub use view::Times;

use crate::calendar::Spec;
use crate::state::{self, Part, Row, Table, Tracked};
use crate::time::earliest;
use crate::{Change, Context, Entity, Error, Execution, Kind, Result, RowId, State, Time, Work};

/// How soon after a crash the commands are taken up again.
const COMMAND_RETRY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Schedule {
    definition: Tracked<Definition>,
    state: Tracked<ScheduleState>,
    progress: Tracked<Progress>,
    /// Only the counts, the times and the recent actions.
    info: Tracked<ScheduleInfo>,
    legacy: Tracked<Legacy>,
    /// Triggers and backfills whose times have yet to be taken.
    orders: Table<Order>,
    /// Actions that wait for the running workflow to end.
    waiting: Table<Action>,
    /// Actions that are decided, and not yet known to have happened.
    starts: Table<Action>,
    calls: Table<edit::Call>,
    // The rest is not stored.
    row_id: RowId,
    spec: OnceCell<Result<Arc<Spec>, String>>,
    is_deleted: bool,
}

/// What only its owner changes.
#[derive(Clone, PartialEq, Message)]
struct Definition {
    #[prost(string, tag = 1)]
    id: String,
    /// Tells it from other schedules that had or will have its id. Seeds jitter and request ids.
    #[prost(string, tag = 2)]
    seed: String,
    #[prost(message, required, tag = 3)]
    spec: ScheduleSpec,
    #[prost(message, required, tag = 4)]
    workflow: NewWorkflowExecutionInfo,
    #[prost(message, required, tag = 5)]
    policies: SchedulePolicies,
    #[prost(message, optional, tag = 6)]
    memo: Option<Memo>,
    #[prost(message, optional, tag = 7)]
    search_attributes: Option<SearchAttributes>,
    #[prost(string, tag = 8)]
    create_request_id: String,
    /// See [`crate::search::relabelled`].
    #[prost(btree_map = "string, message", tag = 20)]
    relabelled: std::collections::BTreeMap<String, Payload>,
}

#[derive(Clone, PartialEq, Message)]
struct Progress {
    /// The spec's times up to this one are dealt with. Unset while the schedule may not act.
    #[prost(message, optional, tag = 1)]
    cursor: Option<Time>,
    /// When to look at the spec again. Unset while the next time waits for something else.
    #[prost(message, optional, tag = 2)]
    due: Option<Time>,
    /// When the spec was last replaced. At most one earlier time is still owed.
    #[prost(message, required, tag = 3)]
    spec_since: Time,
    #[prost(message, optional, tag = 4)]
    running: Option<Running>,
    /// The last step left work undone, so as to stay short.
    #[prost(bool, tag = 5)]
    has_more: bool,
    /// Of orders, actions and calls.
    #[prost(uint64, tag = 6)]
    last_id: u64,
    #[prost(uint64, tag = 7)]
    conflict_token: u64,
    #[prost(message, required, tag = 8)]
    latest_at: Time,
    #[prost(bool, tag = 9)]
    is_staged: bool,
    /// The last second in which a trigger came for that same second.
    #[prost(message, optional, tag = 10)]
    triggered_second: Option<Time>,
}

/// The one workflow that overlap policies are about. Those started under ALLOW_ALL are not tracked.
#[derive(Clone, PartialEq, Message)]
struct Running {
    #[prost(uint64, tag = 1)]
    action_id: u64,
    /// The first run of its chain. Unset until the start is recorded.
    #[prost(message, optional, tag = 2)]
    execution: Option<WorkflowExecution>,
    /// It had not ended by then.
    #[prost(message, required, tag = 3)]
    open_at: Time,
    #[prost(enumeration = "Visit", tag = 4)]
    visit: i32,
    /// It may have ended on another cluster, and then no news of that will come.
    #[prost(bool, tag = 5)]
    is_in_doubt: bool,
}

/// What the schedule has to do to its running workflow. Each includes the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, prost::Enumeration)]
enum Visit {
    None = 0,
    /// News of its end may be on the way, so nothing is skipped until it is seen to be open.
    Look = 1,
    Cancel = 2,
    Terminate = 3,
}

/// What the next workflow inherits from the earlier ones.
#[derive(Clone, PartialEq, Message)]
struct Legacy {
    #[prost(message, optional, tag = 1)]
    result: Option<Payloads>,
    #[prost(message, optional, tag = 2)]
    failure: Option<Failure>,
}

#[derive(Clone, PartialEq, Message)]
struct Order {
    #[prost(uint64, tag = 1)]
    id: u64,
    /// A trigger's time, or the time after which a backfill goes on.
    #[prost(message, required, tag = 2)]
    at: Time,
    /// Set for a backfill.
    #[prost(message, optional, tag = 3)]
    until: Option<Time>,
    #[prost(enumeration = "ScheduleOverlapPolicy", tag = 4)]
    policy: i32,
    #[prost(message, required, tag = 5)]
    placed_at: Time,
    /// See [`Action::shares_second`].
    #[prost(bool, tag = 6)]
    shares_second: bool,
}

#[derive(Clone, PartialEq, Message)]
struct Action {
    #[prost(uint64, tag = 1)]
    id: u64,
    #[prost(message, required, tag = 2)]
    nominal: Time,
    /// With jitter.
    #[prost(message, required, tag = 3)]
    actual: Time,
    /// Unspecified stands for the schedule's, whatever that is by then.
    #[prost(enumeration = "ScheduleOverlapPolicy", tag = 4)]
    policy: i32,
    /// From an order, so that neither a pause nor the limit on actions applies.
    #[prost(bool, tag = 5)]
    is_manual: bool,
    /// Fixed with the decision, so that a repeat goes to the same place even after an update.
    #[prost(string, tag = 6)]
    workflow_id: String,
    /// From a backfill under ALLOW_ALL, which no running workflow holds back.
    #[prost(bool, tag = 7)]
    is_bulk: bool,
    /// From a trigger in a second that the spec or another trigger has too. Its workflow id needs more than the time.
    #[prost(bool, tag = 8)]
    shares_second: bool,
}

impl Row for Order {
    type Key = u64;

    fn key(&self) -> u64 {
        self.id
    }
}

impl Row for Action {
    type Key = u64;

    fn key(&self) -> u64 {
        self.id
    }
}

impl Schedule {
    /// A part's place here is its stored number.
    fn parts(&mut self) -> [&mut dyn Part; 9] {
        [
            &mut self.definition,
            &mut self.state,
            &mut self.progress,
            &mut self.info,
            &mut self.legacy,
            &mut self.orders,
            &mut self.waiting,
            &mut self.starts,
            &mut self.calls,
        ]
    }

    pub fn row_id(&self) -> RowId {
        self.row_id
    }

    fn new_id(&mut self) -> u64 {
        self.progress.last_id += 1;
        self.progress.last_id
    }

    /// A stored spec can stop being valid, if its time zone leaves the database. It then never matches.
    fn spec(&self) -> &Result<Arc<Spec>, String> {
        self.spec.get_or_init(|| Spec::compile(&mut self.definition.spec.clone()).map(Arc::new))
    }

    /// For each change that an update would overwrite.
    fn edit_state(&mut self) -> &mut api::ScheduleState {
        self.progress.conflict_token += 1;
        &mut self.state
    }

    /// The workflows that it started go on.
    pub fn delete(&mut self) {
        self.is_deleted = true;
    }
}

impl Entity for Schedule {
    const KIND: Kind = Kind::SCHEDULE;

    fn restore(bytes: &[u8]) -> Result<Self> {
        let mut schedule = Self::default();
        state::load(&mut schedule.parts(), bytes)?;
        Ok(schedule)
    }

    fn place(&mut self, row_id: RowId) {
        self.row_id = row_id;
    }

    fn conclude(execution: &mut Execution<Self>, cx: &Context) {
        let Some(schedule) = execution.newest().filter(|schedule| !schedule.is_deleted) else { return };
        if !schedule.is_staged() {
            schedule.decide(cx.now);
        }
        if schedule.is_changed() {
            schedule.progress.latest_at = cx.now;
            if let Some(Err(cause)) = schedule.spec.get() {
                cx.warn(format!("the schedule will not act until its spec is updated: {cause}"));
            }
        }
    }

    fn is_changed(&mut self) -> bool {
        self.parts().iter().any(|part| part.is_changed())
    }

    fn save(&mut self, may_patch: bool) -> Option<Change> {
        if !self.is_changed() {
            self.parts().into_iter().for_each(|part| part.undo());
            return None;
        }
        let visibility = self.is_visibility_changed().then(|| self.visibility());
        let bytes = state::save(&mut self.parts(), !may_patch);
        let state = if may_patch { State::Patch(bytes) } else { State::Whole(bytes) };
        Some(Change { visibility, ..state.into() })
    }

    fn undo(&mut self) {
        self.parts().into_iter().for_each(|part| part.undo());
        (self.spec, self.is_deleted) = (OnceCell::new(), false);
    }

    fn next_deadline(&self) -> Option<Time> {
        let commands = self.has_commands().then(|| self.progress.latest_at + COMMAND_RETRY);
        earliest([commands, self.progress.due.filter(|due| *due < Time::MAX)])
    }

    fn work(&self) -> Vec<Work> {
        Vec::from_iter(self.has_commands().then_some(Work::Other))
    }

    fn is_deleted(&self) -> bool {
        self.is_deleted
    }

    fn is_staged(&self) -> bool {
        self.progress.is_staged
    }

    fn recover(&mut self, _: &Context) {
        if self.progress.running.is_some() && !self.is_staged() {
            self.progress.running.iter_mut().for_each(Running::doubt);
        }
    }

    fn latest_time(&self) -> Time {
        self.progress.latest_at
    }
}

impl Execution<Schedule> {
    pub fn schedule(&mut self) -> Result<&mut Schedule> {
        self.newest().ok_or_else(|| Error::not_found("schedule not found"))
    }
}
