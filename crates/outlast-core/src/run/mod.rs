//! One run of a workflow. Each file beside this one has one feature whole.
//!
//! What history records changes only in [`Run::apply`], so that live commands, reset and
//! `outlast check` cannot disagree. What history does not record is in [`Working`] and in the
//! tables that say so.

mod activity;
mod activity_change;
mod apply;
mod attempt;
mod callback;
mod chain;
mod check;
mod child;
mod close;
mod commands;
mod concurrency_permit;
mod delivery;
mod describe;
mod heartbeat;
mod history;
mod import;
mod once;
mod operation;
mod options;
mod outbox;
mod pause;
mod properties;
mod query;
mod report;
mod reset;
mod reset_points;
mod restore;
mod retention;
mod scheduled;
mod signal;
mod start;
mod task;
mod timer;
mod update;
mod versioning;
mod visibility;

use outlast_proto::api::*;
use outlast_proto::token::{TaskKind, TaskToken};

pub use activity::StartedActivity;
pub use activity_change::{ActivityChange, ActivitySelector};
pub use attempt::{Attempt, AttemptId, Content};
pub use chain::as_continued;
pub use check::Rebuild;
pub use commands::Completion;
pub use history::is_same_event;
pub use once::Once;
pub(crate) use options::workflow_options_after;
pub use outbox::{Answer, OutboxMessage, Refusal};
pub use query::QueryRoute;
pub use reset::{Relation, Reset, ResetPlan};
pub(crate) use restore::Fork;
pub use retention::Unarchived;
pub use scheduled::Ending;
pub(crate) use scheduled::check_start;
pub(crate) use signal::check as check_signal;
pub use signal::signal_selector;
pub use start::{Started, split_signal_with_start};
pub use task::StartedWorkflowTask;
pub use update::{UpdateProgress, check_update, update_selector};

use crate::activity::Activity;
pub use crate::activity::{ActivityRef, ActivityReport};
use crate::entity::differences;
use crate::events::EventCache;
use crate::metric_event::MetricEvent;
use crate::packed::PackedTable;
use crate::schema::run::{
    AdmittedUpdate, BufferedEvent, Call, Child, LateOutcome, Operation, Origin, OutboxEntry, Property,
    Recorded, Reported, Retention, SignalRequest, StartRequest, Timer, Update, Working,
};
use crate::state::{self, Part, Table, Tracked};
use crate::time::earliest;
use crate::{
    Change, Context, Entity, Error, EventId, Execution, Kind, NamespaceKey, OwnedRunId, Result, RowId, RunId,
    Selector, Task, Time, Tombstone, Work, WorkflowId,
};

#[derive(Default)]
pub struct Run {
    origin: Tracked<Origin>,
    recorded: Tracked<Recorded>,
    working: Tracked<Working>,
    activities: Table<Activity>,
    timers: Table<Timer>,
    children: Table<Child>,
    updates: PackedTable<Update>,
    memo: Table<Property>,
    search_attributes: Table<Property>,
    reset_points: Tracked<ResetPoints>,
    outbox: Table<OutboxEntry>,
    operations: Table<Operation>,
    /// History records what is to be called, but not the attempts.
    calls: Table<Call>,
    // History records none of the rest.
    reported: Tracked<Reported>,
    buffer: Table<BufferedEvent>,
    admitted: Table<AdmittedUpdate>,
    starts: Table<StartRequest>,
    signals: PackedTable<SignalRequest>,
    late_outcomes: Table<LateOutcome>,
    // These are not stored.
    row_id: RowId,
    event_cache: EventCache,
    successor: Option<Box<Run>>,
    /// Updates that this step ended without an event.
    dropped_updates: Vec<(String, Result<Failure>)>,
}

impl Run {
    fn blank(namespace: NamespaceKey, run_id: OwnedRunId) -> Self {
        let mut run = Self::default();
        run.origin.namespace = namespace.0;
        run.origin.run_id = run_id.into();
        run
    }

    /// For a history that exists already. The first events of older servers leave the workflow id out.
    fn blank_of(namespace: NamespaceKey, execution: WorkflowExecution) -> Self {
        let mut run = Self::blank(namespace, OwnedRunId(execution.run_id));
        run.origin.started.workflow_id = execution.workflow_id;
        run
    }

    /// A part's place here is its stored number.
    fn parts(&mut self) -> [&mut dyn Part; 21] {
        [
            &mut self.origin,
            &mut self.recorded,
            &mut self.working,
            &mut self.activities,
            &mut self.timers,
            &mut self.children,
            &mut self.updates.recent,
            &mut self.memo,
            &mut self.search_attributes,
            &mut self.reset_points,
            &mut self.outbox,
            &mut self.buffer,
            &mut self.admitted,
            &mut self.starts,
            &mut self.signals.recent,
            &mut self.reported,
            &mut self.operations,
            &mut self.calls,
            &mut self.late_outcomes,
            &mut self.signals.packed,
            &mut self.updates.packed,
        ]
    }

    pub fn namespace(&self) -> NamespaceKey {
        NamespaceKey(self.origin.namespace)
    }

    pub fn row_id(&self) -> RowId {
        self.row_id
    }

    pub fn workflow_id(&self) -> WorkflowId<'_> {
        WorkflowId(&self.origin.started.workflow_id)
    }

    pub fn run_id(&self) -> RunId<'_> {
        RunId(&self.origin.run_id)
    }

    pub fn first_run_id(&self) -> RunId<'_> {
        RunId(&self.origin.started.first_execution_run_id)
    }

    pub fn execution(&self) -> WorkflowExecution {
        WorkflowExecution { workflow_id: self.workflow_id().into(), run_id: self.run_id().into() }
    }

    pub fn status(&self) -> WorkflowExecutionStatus {
        self.recorded.status()
    }

    pub fn is_open(&self) -> bool {
        self.recorded.closed_at.is_none()
    }

    /// Whether the run's last workflow task went wrong, with nothing new to mend it.
    pub fn is_failing(&self) -> bool {
        self.is_open() && self.working.task_failures > 0
    }

    fn require_open(&self) -> Result<()> {
        if self.is_open() { Ok(()) } else { Err(Error::not_found("workflow execution already completed")) }
    }

    fn task_queue(&self) -> &str {
        self.origin.started.task_queue.as_ref().map_or("", |queue| &queue.name)
    }

    pub fn token(&self, kind: TaskKind, scheduled_event_id: EventId, stamp: u64) -> TaskToken {
        let WorkflowExecution { workflow_id, run_id } = self.execution();
        let namespace = self.origin.namespace;
        let scheduled_event_id = scheduled_event_id.0;
        TaskToken { kind: kind.into(), namespace, workflow_id, run_id, scheduled_event_id, stamp }
    }

    /// What the step so far has taken out of the backlog, and what it has put in.
    pub fn backlog_changes(&self) -> (Vec<Task>, Vec<Task>) {
        if self.is_or_was_staged() {
            return (Vec::new(), self.backlog());
        }
        let workflow = (
            self.queued_task(self.working.before(), self.recorded.before()),
            self.queued_task(&self.working, &self.recorded),
        );
        let queued = |activity: Option<&Activity>| activity?.task(self.namespace());
        let activities = self.activities.changes().map(|(before, after)| (queued(before), queued(after)));
        differences(std::iter::once(workflow).chain(activities))
    }

    /// All of the run's tasks that wait for a worker.
    pub fn backlog(&self) -> Vec<Task> {
        if self.is_staged() {
            return Vec::new();
        }
        let activities = self.activities.iter().filter_map(|activity| activity.task(self.namespace()));
        self.queued_task(&self.working, &self.recorded).into_iter().chain(activities).collect()
    }

    /// Whether `task` still waits for a worker.
    pub fn has_queued(&self, task: &Task) -> bool {
        let queued = match task.queue.kind {
            TaskQueueType::Workflow => self.queued_task(&self.working, &self.recorded),
            _ => self
                .activities
                .get(&task.scheduled_event_id())
                .and_then(|activity| activity.task(self.namespace())),
        };
        queued.as_ref() == Some(task)
    }

    /// Does all that is due, in the order in which it fell due.
    pub fn wake(&mut self, cx: &Context) {
        type Handler = fn(&mut Run, &Context);
        let last_event_id = self.last_event_id();
        let buffered = self.buffer.len();
        while self.is_open() {
            let deadlines: [(Option<Time>, Handler); 5] = [
                (self.recorded.run_deadline, Self::time_out),
                (self.task_deadline(), Self::wake_task),
                (self.timers.next_deadline(), Self::fire_timer),
                (self.activities.next_deadline(), Self::wake_activity),
                (self.operations.next_deadline(), Self::time_out_operation),
            ];
            let due = deadlines.into_iter().filter(|(at, _)| at.is_some_and(|at| at <= cx.now));
            let Some((_, handle)) = due.min_by_key(|(at, _)| *at) else { break };
            handle(self, cx);
        }
        let has_new_events = last_event_id != self.last_event_id() || buffered != self.buffer.len();
        if has_new_events {
            self.ensure_task(cx);
        }
    }
}

impl Entity for Run {
    const KIND: Kind = Kind::RUN;

    fn restore(bytes: &[u8]) -> Result<Self> {
        let mut run = Self::default();
        state::load(&mut run.parts(), bytes)?;
        if run.last_event_id() < EventId::FIRST {
            return Err(Error::damaged("a run has no events"));
        }
        Ok(run)
    }

    fn place(&mut self, row_id: RowId) {
        self.row_id = row_id;
    }

    fn conclude(execution: &mut Execution<Self>, cx: &Context) {
        for run in execution.members().filter(|run| !run.is_staged()) {
            run.enforce_limits(cx);
            run.abandon_updates();
            if !run.is_open() && run.recorded.before().closed_at.is_none() {
                let events = run.recorded.last_event_id;
                let bytes = run.recorded.history_bytes;
                cx.record_metric(MetricEvent::RunClosed { status: run.status(), events, bytes });
            }
        }
        if let Some(successor) = execution.current.as_deref_mut().and_then(|run| run.successor.take()) {
            execution.next = Some(successor);
        }
        let is_name_used = execution.is_name_used();
        if let Some(next) = execution.next.as_deref_mut().filter(|next| !next.is_staged()) {
            if is_name_used {
                next.working.has_predecessor = true;
            }
            if let Some(previous) = &execution.current {
                assert!(!previous.is_open(), "a workflow id would have two open runs");
                next.inherit_permit(previous);
            }
            cx.record_metric(MetricEvent::RunStarted);
        }
        for run in execution.members() {
            run.report(cx);
            run.reroute(cx);
            run.back_off_outbox(cx);
            run.note_fork(cx);
        }
    }

    fn is_changed(&mut self) -> bool {
        state::is_changed(&self.parts())
    }

    fn save(&mut self, may_patch: bool) -> Option<Change> {
        self.dropped_updates.clear();
        if !self.is_changed() {
            self.undo();
            return None;
        }
        assert!(
            self.buffer.is_empty() || self.running_task().is_some(),
            "events are buffered behind no task"
        );
        let before = self.recorded.before();
        assert!(
            before.closed_at.is_none() || before.closed_at == self.recorded.closed_at,
            "a closed run was reopened, or closed again"
        );
        let first_new_id = self.first_new_event_id();
        self.working.transitions += 1;
        let (dequeued, enqueued) = self.backlog_changes();
        let (released, acquired) = self.permit_changes();
        let events = self.event_cache.save(self.first_needed_event_id(), self.next_event_id());
        assert_eq!(
            events.first().map_or(self.next_event_id(), |batch| batch.ids.start),
            first_new_id,
            "the step's events do not follow the stored history"
        );
        let visibility = self.is_visibility_changed().then(|| self.visibility());
        let has_just_closed = self.recorded.before().closed_at != self.recorded.closed_at;
        let is_patch = may_patch && !has_just_closed;
        if !is_patch {
            self.signals.pack();
            self.updates.pack();
        }
        let state = state::save(&mut self.parts(), is_patch);
        Some(Change { state, events, dequeued, enqueued, released, acquired, visibility })
    }

    fn undo(&mut self) {
        state::undo(&mut self.parts());
        self.event_cache.undo();
        self.successor = None;
        self.dropped_updates.clear();
    }

    fn next_deadline(&self) -> Option<Time> {
        if self.is_staged() {
            return None;
        }
        let outbox = self.outbox_deadline();
        let call = self.calls.next_deadline();
        if !self.is_open() {
            return earliest([outbox, call, self.working.retention.map(Retention::deadline)]);
        }
        let timer = self.timers.next_deadline();
        let activity = self.activities.next_deadline();
        let task = self.task_deadline();
        let operation = self.operations.next_deadline();
        earliest([outbox, call, self.recorded.run_deadline, task, timer, activity, operation])
    }

    fn work(&self) -> Vec<Work> {
        let mut work = Vec::new();
        if self.has_pending_messages() || self.is_calling() {
            work.push(Work::Other);
        }
        if self.is_open() && !self.is_staged() {
            work.extend(self.running_task().map(|_| Work::Other));
            work.extend(self.queued_task(&self.working, &self.recorded).map(|task| Work::Queued(task.queue)));
            work.extend(self.activities.iter().filter_map(|activity| activity.work(self.namespace())));
        }
        work
    }

    fn has_ended(&self) -> bool {
        !self.is_open() && !self.has_calls()
    }

    fn is_deleted(&self) -> bool {
        self.working.is_pending_deletion && !self.has_pending_messages() && !self.has_calls()
    }

    fn tombstone(&self, cx: &Context) -> Option<Tombstone> {
        // An imported run that never went live has taken no request here.
        let closed_at = self.recorded.closed_at.filter(|_| !self.is_staged())?;
        let mut tombstone = Tombstone::new(cx, closed_at + cx.namespace.retention(), self.aliases())?;
        tombstone.first_run_id = self.first_run_id().into();
        tombstone.start_request_id = self.start_request_id();
        tombstone.status = self.recorded.status;
        tombstone.closed_at = Some(closed_at);
        Some(tombstone)
    }

    fn drain(&mut self, cx: &Context) -> bool {
        self.delete(cx);
        true
    }

    fn is_staged(&self) -> bool {
        self.working.staged.is_some()
    }

    fn recover(&mut self, cx: &Context) {
        if !self.is_staged() {
            self.resync_relatives(cx);
        }
    }

    fn id(&self) -> &str {
        self.run_id().0
    }

    fn latest_time(&self) -> Time {
        self.working.latest_at
    }

    fn aliases(&self) -> Vec<Selector> {
        let starts = self.starts.keys().into_iter().map(Selector::Start);
        let signals = self.signals.rows().map(|signal| Selector::Signal(signal.id));
        let updates = self.updates_passed_on().map(Selector::Update);
        let id = Selector::Id(self.run_id().into());
        starts.chain(signals).chain(updates).chain(self.operation_aliases()).chain([id]).collect()
    }

    fn answers_to(&self, selector: &Selector) -> bool {
        match selector {
            Selector::Id(run_id) => self.run_id() == RunId(run_id),
            Selector::Start(request_id) => self.starts.get(request_id).is_some(),
            Selector::Signal(request_id) => self.signals.contains(request_id),
            Selector::Update(update_id) => self.knows_update(update_id),
            Selector::Operation(event_id, request_id) => {
                self.awaited_operation(*event_id, request_id).is_some()
            }
            Selector::Current | Selector::RowId(_) => false,
        }
    }

    fn has_predecessor(&self) -> bool {
        self.working.has_predecessor
    }

    fn memory_bytes(&mut self, _stored_bytes: usize) -> usize {
        state::memory_bytes(&self.parts()) + self.event_cache.bytes_held()
    }
}

impl Execution<Run> {
    /// The run that the step's selector names.
    pub fn run(&mut self) -> Result<&mut Run> {
        self.found().ok_or_else(no_such_run)
    }
}

fn no_such_run() -> Error {
    Error::not_found("workflow execution not found")
}

#[cfg(test)]
mod tests {
    use super::Run;
    use super::attempt::CallId;
    use crate::EventId;
    use crate::schema::run::{SignalRequest, StoredRun, Update};
    use crate::schema::testing::check_parts;

    // The schema gives the keys of removed rows as bare numbers.
    impl From<EventId> for i64 {
        fn from(id: EventId) -> i64 {
            id.0
        }
    }

    impl From<CallId> for i64 {
        fn from(id: CallId) -> i64 {
            id.0
        }
    }

    #[test]
    fn the_schema_describes_every_stored_part() {
        check_parts!(Run as StoredRun {
            origin,
            recorded,
            working,
            activities / removed_activities,
            timers / removed_timers,
            children / removed_children,
            updates / removed_updates,
            memo / removed_memo,
            search_attributes / removed_search_attributes,
            reset_points,
            outbox / removed_outbox,
            buffer / removed_buffer,
            admitted / removed_admitted,
            starts / removed_starts,
            signals / removed_signals,
            reported,
            operations / removed_operations,
            calls / removed_calls,
            late_outcomes / removed_late_outcomes,
        } and packed {
            signals(SignalRequest::default()) => packed_signals,
            updates(Update { completed_event_id: 1, ..Update::default() }) => packed_updates,
        });
    }
}
