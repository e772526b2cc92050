//! Turns what a step did into edits for the store, and into actions that tell the timers and task queues.

use std::sync::Arc;
use std::time::Duration;

use outlast_core::{
    Change, Context, Entity, EntityId, Execution, Found, RowId, State, Task, TaskRef, Time, Tombstone,
};
use outlast_store::{Disposition, Edit, PATCH_FROM_BYTES, Record, ReplicationTask};

use crate::node::{Action, Node, QueueEvent};
use crate::world::StepObserver;

/// A deadline that moves away by less is not written: waking early is harmless.
const WAKE_SLACK: Duration = Duration::from_secs(60);
/// For an entity that is still due after it has been woken.
const WAKE_AGAIN: Duration = Duration::from_secs(1);
/// Deadlines that follow a wake more closely than this wait for one another, and so share a commit and a task.
const WAKE_GAP: Duration = Duration::from_millis(10);

/// What the store holds, or soon will, of one entity or tombstone.
#[derive(Clone, Copy, Default)]
pub struct Row {
    pub row_id: RowId,
    version: i64,
    wake_at: Option<Time>,
    whole_bytes: usize,
    patch_bytes: usize,
    /// It has an entry in the replication queue, and has not been read for a standby since.
    pub is_in_replication_queue: bool,
}

impl Row {
    pub fn of(record: &Record) -> Self {
        let &Record { row_id, version, wake_at, patch_bytes, .. } = record;
        let whole_bytes = record.state.len() - patch_bytes;
        Self { row_id, version, wake_at, whole_bytes, patch_bytes, is_in_replication_queue: false }
    }

    fn new(row_id: RowId) -> Self {
        Self { row_id, ..Self::default() }
    }

    pub fn has_id(&self) -> bool {
        self.row_id != RowId::default()
    }

    pub fn bytes(&self) -> usize {
        self.whole_bytes + self.patch_bytes
    }

    fn is_new(&self) -> bool {
        self.version == 0
    }

    fn is_small(&self) -> bool {
        self.whole_bytes < PATCH_FROM_BYTES
    }

    /// Patches may grow as large as the whole, which keeps the cost of a step constant on average.
    fn may_patch(&self) -> bool {
        !self.is_small() && self.patch_bytes < self.whole_bytes
    }
}

/// Where the members of an execution are stored.
pub struct Rows<'a> {
    pub current: &'a mut Row,
    /// It is new, unless the step's selector found a past entity or tombstone.
    pub past: &'a mut Row,
    pub next_row_id: Option<RowId>,
}

/// What the step means for one member of the execution.
#[derive(Clone, Copy, Default)]
struct Member {
    was_woken: bool,
    /// It is not current from now on, so only its aliases will lead to it.
    is_superseded: bool,
}

/// What is to become of one row.
struct RowUpdate<'a> {
    id: &'a str,
    change: Option<Change>,
    disposition: Disposition,
    wake_at: Option<Time>,
    was_woken: bool,
}

pub struct Saving<'a> {
    pub node: &'a Node,
    pub entity_id: &'a EntityId,
    pub cx: &'a Context,
    pub observer: &'a StepObserver,
    /// The timers have woken the found entity or tombstone.
    pub is_wake: bool,
    /// The execution has a current entity, though that could not be loaded.
    pub is_current_damaged: bool,
    pub edits: Vec<Edit>,
    pub actions: Vec<Action>,
}

impl Saving<'_> {
    /// Ends a step that succeeded.
    pub fn save_execution<E: Entity>(&mut self, execution: &mut Execution<E>, rows: Rows) {
        let Rows { current: current_row, past: past_row, next_row_id } = rows;
        if let Some(tombstone) = execution.found_tombstone.take()
            && self.is_wake
        {
            let is_current = past_row.is_new();
            let row = if is_current { &mut *current_row } else { &mut *past_row };
            let has_expired = self.wake_tombstone(&tombstone, row);
            if is_current && has_expired {
                execution.tombstone = None;
            }
        }

        let woken = if self.is_wake { execution.found } else { Found::Nothing };
        let mut tombstones = Vec::new();
        if let Some(entity) = execution.past.as_deref_mut() {
            // Only an import creates an entity that is past from the start.
            let is_new = past_row.is_new();
            if is_new {
                past_row.row_id = self.node.row_ids.take();
            }
            self.save(entity, past_row, Member { was_woken: woken == Found::Past, is_superseded: is_new });
            tombstones.extend(self.tombstone_of(entity));
        }
        if let Some(entity) = execution.current.as_deref_mut() {
            let member = Member { was_woken: woken == Found::Current, is_superseded: next_row_id.is_some() };
            self.save(entity, current_row, member);
            tombstones.extend(self.tombstone_of(entity));
        }
        if let Some((mut entity, row_id)) = execution.next.take().zip(next_row_id) {
            self.supersede_tombstone(execution, current_row);
            *current_row = Row::new(row_id);
            self.save(&mut *entity, current_row, Member::default());
            execution.current = Some(entity);
        }

        if execution.current.as_deref().is_some_and(E::is_deleted) {
            execution.current = None;
        }
        for tombstone in tombstones {
            self.add_tombstone(tombstone, execution, current_row);
        }
    }

    fn save(&mut self, entity: &mut impl Entity, row: &mut Row, member: Member) {
        let Member { was_woken, is_superseded } = member;
        let change = entity.save(row.may_patch());
        self.observer.on_save(row.row_id, entity);
        let disposition = if entity.is_deleted() {
            Disposition::Delete(entity.aliases())
        } else if is_superseded {
            Disposition::Supersede(entity.aliases())
        } else {
            Disposition::Keep
        };
        let wake_at = match (entity.next_deadline(), row.wake_at) {
            _ if entity.is_deleted() => None,
            (Some(due), _) if was_woken && due <= self.cx.now => Some(self.cx.now + WAKE_AGAIN),
            (due, _) if was_woken => due,
            (_, stored) if change.is_none() => stored,
            (Some(due), Some(stored)) if (stored..stored + WAKE_SLACK).contains(&due) => Some(stored),
            // The start of the task will soon bring a deadline back.
            (None, stored) if change.as_ref().is_some_and(|change| !change.enqueued.is_empty()) => stored,
            (due, _) => due,
        };
        self.update(row, RowUpdate { id: entity.id(), change, disposition, wake_at, was_woken });
    }

    fn tombstone_of(&self, entity: &impl Entity) -> Option<Tombstone> {
        if entity.is_deleted() { entity.tombstone(self.cx) } else { None }
    }

    /// With no entity in its way the tombstone becomes current, so that the execution's aliases are still
    /// looked up.
    fn add_tombstone<E>(
        &mut self,
        tombstone: Tombstone,
        execution: &mut Execution<E>,
        current_row: &mut Row,
    ) {
        let mut row = Row::new(self.node.row_ids.take());
        if execution.current.is_some() || self.is_current_damaged {
            let update =
                RowUpdate::of_tombstone(&tombstone, &row, Disposition::Supersede(tombstone.aliases()));
            return self.update(&mut row, update);
        }
        self.supersede_tombstone(execution, current_row);
        let update = RowUpdate::of_tombstone(&tombstone, &row, Disposition::Keep);
        self.update(&mut row, update);
        execution.tombstone = Some(Arc::new(tombstone));
        *current_row = row;
    }

    fn supersede_tombstone<E>(&mut self, execution: &mut Execution<E>, row: &mut Row) {
        if let Some(tombstone) = execution.tombstone.take() {
            let update =
                RowUpdate::of_tombstone(&tombstone, row, Disposition::Supersede(tombstone.aliases()));
            self.update(row, update);
        }
    }

    /// Returns whether the tombstone has expired, and is deleted.
    fn wake_tombstone(&mut self, tombstone: &Tombstone, row: &mut Row) -> bool {
        let has_expired = tombstone.expires_at <= self.cx.now;
        let disposition =
            if has_expired { Disposition::Delete(tombstone.aliases()) } else { Disposition::Keep };
        let update = RowUpdate { was_woken: true, ..RowUpdate::of_tombstone(tombstone, row, disposition) };
        self.update(row, update);
        has_expired
    }

    /// Adds the row's edit, if it needs one, and makes `row` what the store will then hold.
    fn update(&mut self, row: &mut Row, update: RowUpdate) {
        let RowUpdate { id, change, disposition, wake_at, was_woken } = update;
        assert!(row.has_id(), "an entity is saved before it has a row id");
        if was_woken && let Some(due) = row.wake_at {
            self.node.metrics.count_wake(self.cx.now - due);
        }
        let has_deadline_moved = wake_at != row.wake_at;
        if was_woken {
            self.tell_timers(row.row_id, wake_at.map(|at| at.max(self.cx.now + WAKE_GAP)));
        } else if has_deadline_moved {
            self.tell_timers(row.row_id, wake_at);
        }
        let is_changed = change.is_some() || disposition != Disposition::Keep;
        if !is_changed && !has_deadline_moved {
            return;
        }

        let was_small = row.is_small();
        if let Some(change) = &change {
            assert_is_sound(change, row);
            match &change.state {
                State::Whole(bytes) => {
                    row.whole_bytes = bytes.len();
                    row.patch_bytes = 0;
                }
                State::Patch(bytes) => row.patch_bytes += bytes.len(),
            }
            self.actions.extend(tell_queues(self.node, self.entity_id, row.row_id, change));
        }
        let replication_task = if is_changed { self.replication_task(row, id) } else { None };
        // An edit is large, and most steps make only one.
        self.edits.reserve_exact(1);
        self.edits.push(Edit {
            replication_task,
            row_id: row.row_id,
            version: row.version,
            was_small,
            change,
            wake_at: has_deadline_moved.then_some(wake_at),
            disposition,
            is_conditional: false,
        });
        row.version += 1;
        row.wake_at = wake_at;
    }

    /// A row needs one entry in the replication queue, however often it changes before the standby reads it.
    fn replication_task(&self, row: &mut Row, id: &str) -> Option<Box<ReplicationTask>> {
        let has_standby = self.cx.namespace.replicated().is_some();
        if !has_standby || row.is_in_replication_queue {
            return None;
        }
        row.is_in_replication_queue = true;
        Some(Box::new(ReplicationTask {
            at: self.cx.now,
            row_id: row.row_id.0,
            version: row.version,
            kind: self.entity_id.kind.0.into(),
            name: self.entity_id.name.clone(),
            id: id.to_owned(),
        }))
    }

    fn tell_timers(&mut self, row_id: RowId, wake_at: Option<Time>) {
        let (timers, entity_id) = (self.node.timers.clone(), self.entity_id.clone());
        self.actions.push(Box::new(move || timers.set(row_id, entity_id, wake_at)));
    }
}

/// The action that tells the task queues of a change, if it concerns them.
pub fn tell_queues(node: &Node, entity_id: &EntityId, owner: RowId, change: &Change) -> Option<Action> {
    let Change { dequeued, enqueued, released, .. } = change;
    if dequeued.is_empty() && enqueued.is_empty() && released.is_empty() {
        return None;
    }
    let task_ref = |task: &Task| TaskRef { task: task.clone(), owner, owner_name: entity_id.name.clone() };
    let dequeued = dequeued.iter().map(task_ref).map(QueueEvent::Dequeued);
    let enqueued = enqueued.iter().map(task_ref).map(QueueEvent::Enqueued);
    let released = released.iter().cloned().map(QueueEvent::Released);
    let events: Vec<_> = dequeued.chain(enqueued).chain(released).collect();
    let notifier = node.notifier.clone();
    Some(Box::new(move || {
        for event in events {
            notifier.notify(event);
        }
    }))
}

impl<'a> RowUpdate<'a> {
    fn of_tombstone(tombstone: &'a Tombstone, row: &Row, disposition: Disposition) -> Self {
        let is_deleted = matches!(disposition, Disposition::Delete(_));
        Self {
            id: &tombstone.id,
            change: row.is_new().then(|| State::Whole(tombstone.to_state()).into()),
            disposition,
            wake_at: (!is_deleted).then_some(tombstone.expires_at),
            was_woken: false,
        }
    }
}

/// A store takes a change on trust, and one that broke these rules would damage the entity for good.
fn assert_is_sound(change: &Change, row: &Row) {
    assert!(
        matches!(change.state, State::Whole(_)) || row.may_patch(),
        "a patch is saved where the whole state is needed"
    );
    assert!(
        change.events.windows(2).all(|pair| pair[0].ids.end == pair[1].ids.start),
        "a step's events have a gap"
    );
}
