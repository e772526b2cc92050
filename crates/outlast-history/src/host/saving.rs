//! Turns what a step did into edits for the store, and into news for the timers and task queues.

use std::sync::Arc;
use std::time::Duration;

use outlast_core::{
    Change, Context, Entity, EntityId, Execution, Found, RowId, State, Task, TaskRef, Time, Tombstone,
};
use outlast_store::{Disposition, Edit, PATCH_FROM_BYTES, Record, ReplicationTask};

use super::commit::Action;
use super::{QueueEvent, Shared};

/// A deadline that moves away by less is not written: waking early is harmless.
const WAKE_SLACK: Duration = Duration::from_secs(60);
const WAKE_AGAIN: Duration = Duration::from_secs(1);

/// What the store holds, or soon will, of one entity or tombstone.
#[derive(Clone, Copy, Default)]
pub struct Row {
    pub row_id: RowId,
    version: i64,
    wake_at: Option<Time>,
    pub whole_bytes: usize,
    pub patch_bytes: usize,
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

    fn is_new(&self) -> bool {
        self.version == 0
    }

    fn is_small(&self) -> bool {
        self.whole_bytes < PATCH_FROM_BYTES
    }
}

/// Where the members of an execution are stored.
pub struct Rows<'a> {
    pub current: &'a mut Row,
    /// It is new, unless the step's alias found a past entity or tombstone.
    pub past: &'a mut Row,
    pub next_row_id: Option<RowId>,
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
    pub shared: &'a Arc<Shared>,
    pub entity_id: &'a EntityId,
    pub now: Time,
    /// The namespace has a standby.
    pub has_standby: bool,
    pub edits: Vec<Edit>,
    pub actions: Vec<Action>,
}

impl Saving<'_> {
    /// Ends a step that succeeded. Returns whether it writes a row that is not current afterwards.
    pub fn save_execution<E: Entity>(
        &mut self,
        execution: &mut Execution<E>,
        Rows { current, past, next_row_id }: Rows,
        is_wake: bool,
        cx: &Context,
    ) -> bool {
        let woken = is_wake.then_some(execution.found);
        if let Some(tombstone) = execution.found_tombstone.take().filter(|_| is_wake) {
            let is_current = past.is_new();
            let has_expired =
                self.wake_tombstone(&tombstone, if is_current { &mut *current } else { &mut *past });
            execution.tombstone.take_if(|_| is_current && has_expired);
        }
        let mut tombstones = Vec::new();
        if let Some(entity) = &mut execution.past {
            let is_new = past.is_new();
            if is_new {
                past.row_id = self.shared.row_ids.take();
            }
            self.save(entity, past, woken == Some(Found::Past), is_new);
            tombstones.extend(tombstone_of(entity, cx));
        }
        if let Some(entity) = &mut execution.current {
            self.save(entity, current, woken == Some(Found::Current), next_row_id.is_some());
            tombstones.extend(tombstone_of(entity, cx));
        }
        if let (Some(mut entity), Some(row_id)) = (execution.next.take(), next_row_id) {
            self.supersede_tombstone(execution, current);
            *current = Row::new(row_id);
            self.save(&mut entity, current, false, false);
            execution.current = Some(entity);
        }
        execution.current.take_if(|entity| entity.is_deleted());
        for tombstone in tombstones {
            self.add_tombstone(tombstone, execution, current);
        }
        let current_row_id = execution.is_name_used().then_some(current.row_id);
        self.edits.iter().any(|edit| Some(edit.row_id) != current_row_id)
    }

    fn save(&mut self, entity: &mut impl Entity, row: &mut Row, was_woken: bool, is_superseded: bool) {
        // Patches may grow as large as the whole, which keeps the cost of a step constant on average.
        let change = entity.save(!row.is_small() && row.patch_bytes < row.whole_bytes);
        if let Some(skipping_clock) = self.shared.world.skipping_clock() {
            skipping_clock.note(row.row_id, entity);
        }
        let disposition = match entity.is_deleted() {
            true => Disposition::Delete(entity.aliases()),
            false if is_superseded => Disposition::Supersede(entity.aliases()),
            false => Disposition::Keep,
        };
        let wake_at = match (entity.next_deadline(), row.wake_at) {
            _ if entity.is_deleted() => None,
            (Some(due), _) if was_woken && due <= self.now => Some(self.now + WAKE_AGAIN),
            (due, _) if was_woken => due,
            (_, stored) if change.is_none() => stored,
            (Some(due), Some(stored)) if (stored..stored + WAKE_SLACK).contains(&due) => Some(stored),
            // The start of the task will soon bring a deadline back.
            (None, stored) if change.as_ref().is_some_and(|change| !change.enqueued.is_empty()) => stored,
            (due, _) => due,
        };
        self.update(row, RowUpdate { id: entity.id(), change, disposition, wake_at, was_woken });
    }

    /// With no entity in its way, it becomes current, so that the execution's aliases are still looked up.
    fn add_tombstone<E>(&mut self, tombstone: Tombstone, execution: &mut Execution<E>, current: &mut Row) {
        let mut row = Row::new(self.shared.row_ids.take());
        if execution.current.is_some() {
            return self.save_tombstone(
                &tombstone,
                &mut row,
                Disposition::Supersede(tombstone.aliases()),
                false,
            );
        }
        self.supersede_tombstone(execution, current);
        self.save_tombstone(&tombstone, &mut row, Disposition::Keep, false);
        (execution.tombstone, *current) = (Some(Arc::new(tombstone)), row);
    }

    fn supersede_tombstone<E>(&mut self, execution: &mut Execution<E>, current: &mut Row) {
        if let Some(tombstone) = execution.tombstone.take() {
            self.save_tombstone(&tombstone, current, Disposition::Supersede(tombstone.aliases()), false);
        }
    }

    /// Returns whether it has expired, and goes.
    fn wake_tombstone(&mut self, tombstone: &Tombstone, row: &mut Row) -> bool {
        let has_expired = tombstone.expires_at <= self.now;
        let disposition =
            if has_expired { Disposition::Delete(tombstone.aliases()) } else { Disposition::Keep };
        self.save_tombstone(tombstone, row, disposition, true);
        has_expired
    }

    fn save_tombstone(
        &mut self,
        tombstone: &Tombstone,
        row: &mut Row,
        disposition: Disposition,
        was_woken: bool,
    ) {
        let change = row.is_new().then(|| State::Whole(tombstone.to_state()).into());
        let wake_at = (!matches!(disposition, Disposition::Delete(_))).then_some(tombstone.expires_at);
        self.update(row, RowUpdate { id: &tombstone.id, change, disposition, wake_at, was_woken });
    }

    fn update(
        &mut self,
        row: &mut Row,
        RowUpdate { id, change, disposition, wake_at, was_woken }: RowUpdate,
    ) {
        let was_small = row.is_small();
        if let Some(due) = row.wake_at.filter(|_| was_woken) {
            self.shared.metrics.timer_lag.observe((self.now - due).as_secs_f64());
        }
        let (row_id, has_moved) = (row.row_id, wake_at != row.wake_at);
        if has_moved || was_woken {
            let (shared, entity_id) = (self.shared.clone(), self.entity_id.clone());
            self.actions.push(Box::new(move || shared.timers.set(row_id, entity_id, wake_at)));
        }
        if change.is_none() && disposition == Disposition::Keep && !has_moved {
            return;
        }
        if let Some(change) = &change {
            match &change.state {
                State::Whole(bytes) => (row.whole_bytes, row.patch_bytes) = (bytes.len(), 0),
                State::Patch(bytes) => row.patch_bytes += bytes.len(),
            }
            self.tell_queues(row_id, change);
        }
        let is_news = self.has_standby
            && !row.is_in_replication_queue
            && (change.is_some() || disposition != Disposition::Keep);
        row.is_in_replication_queue |= is_news;
        let replication_task = is_news.then(|| {
            let (kind, name, id) = (self.entity_id.kind.0.into(), self.entity_id.name.clone(), id.to_owned());
            Box::new(ReplicationTask { at: self.now, row_id: row_id.0, version: row.version, kind, name, id })
        });
        self.edits.push(Edit {
            replication_task,
            row_id,
            version: row.version,
            was_small,
            change,
            wake_at: has_moved.then_some(wake_at),
            disposition,
        });
        (row.version, row.wake_at) = (row.version + 1, wake_at);
    }

    fn tell_queues(&mut self, owner: RowId, Change { dequeued, enqueued, released, .. }: &Change) {
        if dequeued.is_empty() && enqueued.is_empty() && released.is_empty() {
            return;
        }
        let task_ref =
            |task: &Task| TaskRef { task: task.clone(), owner, owner_name: self.entity_id.name.clone() };
        let [gone, new] = [dequeued, enqueued].map(|tasks| tasks.iter().map(task_ref));
        let tasks = gone.map(QueueEvent::Dequeued).chain(new.map(QueueEvent::Enqueued));
        let events = Vec::from_iter(tasks.chain(released.iter().cloned().map(QueueEvent::Released)));
        let shared = self.shared.clone();
        self.actions.push(Box::new(move || events.into_iter().for_each(|event| shared.tell_queue(event))));
    }
}

fn tombstone_of(entity: &impl Entity, cx: &Context) -> Option<Tombstone> {
    if entity.is_deleted() { entity.tombstone(cx) } else { None }
}
