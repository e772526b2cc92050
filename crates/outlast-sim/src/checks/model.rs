//! What the store should hold, going by the writes that have landed. It is kept apart from the store's own rows, so
//! that the checks do not rest on how those are derived.

use std::cell::RefCell;
use std::collections::BTreeMap;

use outlast_core::namespace::{Namespace, Registration};
use outlast_core::queue::{FairnessQueue, scopes};
use outlast_core::search::{Query, VisibilityRecord};
use outlast_core::{
    Change, Entity as _, EntityId, EventId, Events, Kind, QueueId, RowId, Selector, State, Task, TaskRef,
    Time,
};
use outlast_store::{Disposition, Edit, Record, Search, Store, Write};

use super::commits;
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
pub struct Model {
    pub entities: BTreeMap<RowId, Entity>,
    aliases: BTreeMap<EntityId, Vec<(Selector, RowId)>>,
    pub backlog: BTreeMap<Place, TaskRef>,
    pub permits: BTreeMap<(QueueId, String), u64>,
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

/// The ids and the bytes of a history, wherever its batches end.
fn joined(batches: &[Events]) -> (Vec<i64>, Vec<u8>) {
    let ids = batches.iter().flat_map(|batch| batch.ids.start.0..batch.ids.end.0);
    (ids.collect(), Vec::from_iter(batches.iter().map(|batch| &batch.bytes[..])).concat())
}

thread_local! {
    pub static MODEL: RefCell<Model> = RefCell::default();
}

impl Model {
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

    fn edit(&mut self, entity_id: &EntityId, edit: &Edit) {
        let (row_id, name) = (edit.row_id, &entity_id.name);
        let aliases = self.aliases.entry(entity_id.clone()).or_default();
        if edit.claims_name() {
            let is_name_free = aliases.iter().all(|(selector, _)| *selector != Selector::Current);
            ensure!(is_name_free, "{name} has two current entities");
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

    pub fn namespaces(&self) -> impl Iterator<Item = Namespace> {
        let own = self.entities.values().filter(|entity| entity.entity_id.kind == Kind::NAMESPACE);
        own.map(|it| Registration::restore(&it.record.state).expect("states are valid").namespace().clone())
    }

    /// Reads each entity back from the store.
    pub async fn compare_entities_with(&self, store: &Store) -> outlast_store::Result<()> {
        for (row_id, Entity { entity_id, history, .. }) in &self.entities {
            let name = &entity_id.name;
            let selectors = self.aliases[entity_id].iter().map(|(selector, _)| selector.clone());
            for selector in selectors.chain([Selector::RowId(*row_id)]) {
                let is_same = store.load(entity_id, &selector).await? == self.load(entity_id, &selector);
                ensure!(is_same, "the store has another {selector:?} of {name} than was written");
            }
            let stored = store.events(*row_id, EventId::FIRST..EventId::MAX, usize::MAX).await?;
            ensure!(
                joined(&stored) == joined(history),
                "the store has another history of {name} than was written"
            );
        }
        Ok(())
    }

    /// Reads everything back from the store.
    pub async fn compare_with(&self, store: &Store) -> outlast_store::Result<()> {
        let row_ids = store.scan(RowId(0), usize::MAX).await?.into_iter().map(|(_, row_id)| row_id);
        ensure!(row_ids.eq(self.entities.keys().copied()), "the store has other entities than were written");
        self.compare_entities_with(store).await?;
        let mut listed = BTreeMap::<_, Vec<_>>::new();
        for Entity { entity_id, visibility, .. } in self.entities.values() {
            listed.entry((entity_id.namespace, entity_id.kind)).or_default().extend(visibility);
        }
        for ((namespace, kind), written) in listed {
            let search = Search { namespace, kind, query: Query::default(), limit: written.len() + 1 };
            let found = store.list(search.clone(), None).await?.visibility_records;
            let is_same = found.len() == written.len() && written.iter().all(|record| found.contains(record));
            ensure!(is_same, "the store lists other entities of {kind:?} than were written");
            let counted = store.count(search).await?.total;
            ensure!(
                counted == written.len() as u64,
                "the index has {counted} entities of {kind:?}, of {}",
                written.len()
            );
        }
        Ok(())
    }
}
