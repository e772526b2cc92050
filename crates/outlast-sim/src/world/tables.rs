//! The store's contents, in plain maps. It takes no time, and has no faults.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use outlast_core::namespace::{Namespace, Registration};
use outlast_core::queue::{FairnessQueue, scopes};
use outlast_core::search::VisibilityRecord;
use outlast_core::{
    Change, Entity as _, EntityId, EventId, Events, Kind, NamespaceKey, QueueId, RowId, Selector, State,
    Task, TaskRef, Time,
};
use outlast_store::*;

use crate::checks::commits;
use crate::journal::{self, ensure};
use crate::sites::checks as sites;

#[derive(Clone)]
pub struct Entity {
    pub entity_id: EntityId,
    pub record: Record,
    pub history: Vec<Events>,
    visibility: Option<VisibilityRecord>,
}

#[derive(Clone, Default)]
pub struct Tables {
    pub entities: BTreeMap<RowId, Entity>,
    aliases: BTreeMap<EntityId, Vec<(Selector, RowId)>>,
    pub backlog: BTreeMap<Place, TaskRef>,
    pub permits: BTreeMap<(QueueId, String), u64>,
    pub replication_tasks: BTreeMap<(NamespaceKey, Time, i64, i64), ReplicationTask>,
    /// Set if the store is one of two clusters', which have checks of their own.
    pub site: Option<usize>,
    /// The store may lose its last commits, which the ledger cannot follow.
    pub may_go_back: bool,
}

/// The key of a backlog row, in the order in which a store reads the rows.
type Place = (QueueId, i32, FairnessQueue, Time, RowId, i64);

fn place(task: &Task, owner: RowId) -> Place {
    (task.queue.clone(), task.priority_level(), task.fairness_queue(), task.ready_at, owner, task.id)
}

thread_local! {
    pub static TABLES: RefCell<Tables> = RefCell::default();
}

impl Tables {
    /// A real store refuses a write that does not fit. Here that is a violation: no owner sends one.
    pub fn write(&mut self, write: &Write) {
        for edit in &write.edits {
            self.edit(&write.entity_id, edit);
        }
        match self.site {
            Some(site) => sites::check_write(site, self, write),
            None if self.may_go_back => {}
            None => commits::check_execution(&write.entity_id),
        }
    }

    /// Whether a real store would take the write.
    pub fn fits(&self, Write { entity_id, edits, .. }: &Write) -> bool {
        let is_name_free = self.load(entity_id, &Selector::Current).is_none_or(|current| {
            edits.iter().any(|edit| edit.row_id == current.row_id && edit.disposition != Disposition::Keep)
        });
        edits.iter().all(|edit| {
            let version = self.entities.get(&edit.row_id).map_or(0, |it| it.record.version);
            version == edit.version && (is_name_free || !edit.claims_name())
        })
    }

    fn edit(&mut self, entity_id: &EntityId, edit: &Edit) {
        let (row_id, name) = (edit.row_id, &entity_id.name);
        let aliases = self.aliases.entry(entity_id.clone()).or_default();
        if let Some(task) = edit.replication_task.as_deref() {
            self.replication_tasks
                .insert((entity_id.namespace, task.at, task.row_id, task.version), task.clone());
        }
        if edit.claims_name() {
            let is_name_free = aliases.iter().all(|(selector, _)| *selector != Selector::Current);
            ensure!(is_name_free, "{name} has two current machines");
            aliases.push((Selector::Current, row_id));
        }
        let entity = self.entities.entry(row_id).or_insert_with(|| {
            let record = Record { row_id, version: 0, wake_at: None, state: Vec::new(), patch_bytes: 0 };
            Entity { entity_id: entity_id.clone(), record, history: Vec::new(), visibility: None }
        });
        let (record, version) = (&mut entity.record, edit.version);
        ensure!(record.version == version, "{name} is written from version {version}, which is not stored");
        record.version = version + 1;
        if let Some(wake_at) = edit.wake_at {
            record.wake_at = wake_at;
        }
        if let Some(change) = &edit.change {
            journal::record_path("Features", "state in patches", matches!(change.state, State::Patch(_)));
            match &change.state {
                State::Whole(state) => {
                    record.state = state.clone();
                    record.patch_bytes = 0;
                }
                State::Patch(patch) => {
                    record.state.extend(patch);
                    record.patch_bytes += patch.len();
                }
            }
            entity.history.extend(change.events.iter().cloned());
            if let Some(visibility) = &change.visibility {
                entity.visibility = Some(visibility.clone());
            }
        }
        if self.site.is_none() && !self.may_go_back {
            commits::check_edit(entity_id, edit, &record.state);
        }
        match &edit.disposition {
            Disposition::Keep => {}
            Disposition::Supersede(own) => {
                aliases.retain(|(alias, to)| {
                    (alias, *to) != (&Selector::Current, row_id) && !own.contains(alias)
                });
                aliases.extend(own.iter().map(|alias| (alias.clone(), row_id)));
            }
            Disposition::Delete(own) => {
                aliases.retain(|(alias, to)| {
                    *to != row_id || *alias != Selector::Current && !own.contains(alias)
                });
                ensure!(aliases.iter().all(|(_, to)| *to != row_id), "{name} leaves an alias behind");
                self.entities.remove(&row_id);
            }
        }
        if let Some(change) = &edit.change {
            self.edit_queues(row_id, name, change);
        }
    }

    fn edit_queues(&mut self, owner: RowId, name: &str, change: &Change) {
        for task in &change.dequeued {
            let row = self.backlog.remove(&place(task, owner));
            ensure!(row.is_some(), "{name} dequeues a task that is not in the backlog");
        }
        for task in &change.enqueued {
            let task_ref = TaskRef { task: task.clone(), owner, owner_name: name.to_owned() };
            ensure!(
                self.backlog.insert(place(task, owner), task_ref).is_none(),
                "{name} queues a task twice"
            );
        }
        for (permits, difference) in [(&change.acquired, 1), (&change.released, -1)] {
            for (queue, scope) in
                permits.iter().flat_map(|it| scopes(&it.key).map(|scope| (&it.queue, scope)))
            {
                let taken = self.permits.entry((queue.clone(), scope.to_owned())).or_default();
                *taken =
                    taken.checked_add_signed(difference).expect("a permit is acquired before it is released");
            }
        }
        self.permits.retain(|_, taken| *taken > 0);
    }

    pub fn load(&self, entity_id: &EntityId, selector: &Selector) -> Option<Record> {
        let row_id = match selector {
            Selector::RowId(row_id) => row_id,
            _ => &self.aliases.get(entity_id)?.iter().find(|(each, _)| each == selector)?.1,
        };
        self.entities.get(row_id).filter(|entity| entity.entity_id == *entity_id).map(|it| it.record.clone())
    }

    pub fn events(&self, row_id: RowId, ids: Range<EventId>, bytes_max: usize) -> Vec<Events> {
        let history = self.entities.get(&row_id).into_iter().flat_map(|entity| &entity.history);
        let wanted = history.filter(|batch| batch.ids.end > ids.start && batch.ids.start < ids.end);
        let mut batches = Vec::new();
        let mut bytes = 0;
        for batch in wanted {
            if bytes > bytes_max {
                break;
            }
            bytes += batch.bytes.len();
            batches.push(batch.clone());
        }
        batches
    }

    pub fn due_timers(&self, watched: &Watched, before: Time, limit: usize) -> Vec<DueTimer> {
        let timer = |Entity { entity_id, record, .. }: &Entity| {
            let at = record.wake_at.filter(|at| *at < before && watched.contains(entity_id))?;
            Some(DueTimer { at, row_id: record.row_id, entity_id: entity_id.clone() })
        };
        let mut due_timers: Vec<_> = self.entities.values().filter_map(timer).collect();
        due_timers.sort_by_key(|timer| timer.at);
        due_timers.truncate(limit);
        journal::record_path("Features", "page of timers is full", due_timers.len() == limit);
        due_timers
    }

    pub fn entity_refs(&self) -> impl Iterator<Item = EntityRef> {
        self.entities.values().map(|Entity { entity_id, record, .. }| EntityRef {
            entity_id: entity_id.clone(),
            row_id: record.row_id,
            version: record.version,
        })
    }

    pub fn namespaces(&self) -> impl Iterator<Item = Namespace> {
        let own = self.entities.values().filter(|entity| entity.entity_id.kind == Kind::NAMESPACE);
        own.map(|it| Registration::restore(&it.record.state).expect("states are valid").namespace().clone())
    }

    pub fn queues(&self) -> Vec<QueueId> {
        let queues = self.backlog.keys().map(|it| &it.0).chain(self.permits.keys().map(|it| &it.0));
        BTreeSet::from_iter(queues).into_iter().cloned().collect()
    }

    fn queued(&self, queue: &QueueId) -> Vec<&TaskRef> {
        self.backlog.values().filter(|task_ref| task_ref.task.queue == *queue).collect()
    }

    pub fn backlog(
        &self,
        queue: &QueueId,
        Heads { priority_level, from, after, fairness_queues, depth }: Heads,
    ) -> Vec<TaskRef> {
        let mut task_refs = self.queued(queue);
        task_refs.retain(|task_ref| {
            task_ref.task.priority_level() == priority_level && task_ref.task.fairness_queue() >= from
        });
        task_refs.retain(|it| {
            it.task.fairness_queue() > from || Some((it.task.ready_at, it.owner, it.task.id)) > after
        });
        let by_fairness_queue = task_refs
            .chunk_by(|a, b| a.task.fairness_queue() == b.task.fairness_queue())
            .take(fairness_queues);
        by_fairness_queue
            .flat_map(|fairness_queue| fairness_queue.iter().take(depth).copied().cloned())
            .collect()
    }

    pub fn backlog_size(&self, queue: &QueueId, recent_from: Time) -> Vec<BacklogSize> {
        let size = |task_refs: &[&TaskRef]| BacklogSize {
            priority_level: task_refs[0].task.priority_level(),
            count: task_refs.len() as u64,
            oldest: task_refs.iter().map(|task_ref| task_ref.task.ready_at).min().unwrap_or_default(),
            recent_count: task_refs.iter().filter(|task_ref| task_ref.task.ready_at >= recent_from).count()
                as u64,
        };
        self.queued(queue)
            .chunk_by(|a, b| a.task.priority_level() == b.task.priority_level())
            .map(size)
            .collect()
    }

    fn matches<'a>(&'a self, search: &'a Search) -> impl Iterator<Item = (RowId, &'a VisibilityRecord)> {
        let own = self.entities.iter().filter(|(_, Entity { entity_id, .. })| {
            (entity_id.namespace, entity_id.kind) == (search.namespace, search.kind)
        });
        own.filter_map(|(row_id, entity)| Some((*row_id, entity.visibility.as_ref()?)))
            .filter(|(_, visibility)| search.query.filter.matches(visibility.attributes()))
    }

    pub fn list(&self, search: &Search, after: Option<Cursor>) -> Page {
        let mut picker = Picker::new(search, after);
        for (row_id, visibility) in self.matches(search) {
            picker.offer(visibility.attributes(), row_id.0);
        }
        let visibility_records = picker
            .row_ids()
            .into_iter()
            .map(|row_id| self.entities[&RowId(row_id)].visibility.clone().ok_or(()));
        picker.into_page(None, visibility_records).expect("each match has a visibility record")
    }

    /// The workload asks for no groups.
    pub fn count(&self, search: &Search) -> Tally {
        Tally { total: self.matches(search).count() as u64, ..Tally::default() }
    }
}
