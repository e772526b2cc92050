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
pub use view::Times;

use crate::calendar::Spec;
use crate::schema::schedule::{
    Action, CallKind, Definition, LastCompletion, ManualRequest, Progress, RecentRequest, Running,
};
use crate::state::{self, Part, Row, Table, Tracked};
use crate::time::earliest;
use crate::{Change, Context, Entity, Error, Execution, Kind, Result, RowId, Time, Work};

/// How soon after a crash the commands are taken up again.
const COMMAND_RETRY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Schedule {
    definition: Tracked<Definition>,
    state: Tracked<ScheduleState>,
    progress: Tracked<Progress>,
    /// Only the counts, the times and the recent actions.
    info: Tracked<ScheduleInfo>,
    last_completion: Tracked<LastCompletion>,
    /// Triggers and backfills whose times have yet to be taken.
    manual_requests: Table<ManualRequest>,
    /// Actions that wait for the running workflow to end.
    waiting: Table<Action>,
    /// Actions that are decided, and not yet known to have happened.
    starts: Table<Action>,
    recent_requests: Table<RecentRequest>,
    // The rest is not stored.
    row_id: RowId,
    spec: OnceCell<Result<Arc<Spec>, String>>,
    is_deleted: bool,
}

impl Row for ManualRequest {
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
            &mut self.last_completion,
            &mut self.manual_requests,
            &mut self.waiting,
            &mut self.starts,
            &mut self.recent_requests,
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

    /// Spends the conflict token, since an update would overwrite the change.
    fn edit_state(&mut self) -> &mut api::ScheduleState {
        self.progress.conflict_token += 1;
        &mut self.state
    }

    /// The workflows that the schedule started go on.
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
        state::is_changed(&self.parts())
    }

    fn save(&mut self, may_patch: bool) -> Option<Change> {
        if !self.is_changed() {
            state::undo(&mut self.parts());
            return None;
        }
        let visibility = self.is_visibility_changed().then(|| self.visibility());
        let state = state::save(&mut self.parts(), may_patch);
        Some(Change { visibility, ..state.into() })
    }

    fn undo(&mut self) {
        state::undo(&mut self.parts());
        self.spec = OnceCell::new();
        self.is_deleted = false;
    }

    fn next_deadline(&self) -> Option<Time> {
        let commands = self.has_commands().then(|| self.progress.latest_at + COMMAND_RETRY);
        earliest([commands, self.progress.due.filter(|due| *due < Time::MAX)])
    }

    fn work(&self) -> Vec<Work> {
        if self.has_commands() { vec![Work::Other] } else { Vec::new() }
    }

    fn is_deleted(&self) -> bool {
        self.is_deleted
    }

    fn is_staged(&self) -> bool {
        self.progress.is_staged
    }

    fn recover(&mut self, _: &Context) {
        // Only a schedule with a running workflow is borrowed mutably, since that makes it copy its progress.
        if self.progress.running.is_some()
            && !self.is_staged()
            && let Some(running) = &mut self.progress.running
        {
            running.mark_unconfirmed();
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
