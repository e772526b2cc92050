//! An execution as the store has it, for moving entities between stores without running them.

use std::collections::BTreeMap;
use std::sync::Arc;

use outlast_core::{Change, EntityId, Events, Projection, Result, Selector, State, Task};
use outlast_store::{Disposition, Edit, Record};
use parking_lot::Mutex;

use crate::node::{Node, WriteStream};

/// Holds the execution's lock. None of the execution's writes is on its way to the store.
pub struct RawLock {
    pub(super) node: Arc<Node>,
    pub(super) entity_id: EntityId,
    pub(super) stream: Arc<WriteStream>,
    /// The mutex is never locked. It only makes this type `Sync`.
    _guard: Mutex<Box<dyn Send>>,
}

pub struct Stored {
    pub record: Record,
    pub projection: Projection,
    pub is_current: bool,
}

/// What an entity is to become.
pub struct Replica {
    pub state: Vec<u8>,
    pub projection: Projection,
    pub is_current: bool,
    /// Those that are not stored here yet.
    pub events: Vec<Events>,
}

impl RawLock {
    pub(super) fn new(
        node: Arc<Node>,
        entity_id: EntityId,
        stream: Arc<WriteStream>,
        guard: Box<dyn Send>,
    ) -> Self {
        Self { node, entity_id, stream, _guard: Mutex::new(guard) }
    }

    /// By id: the current entity, and those of `ids` that are there.
    pub async fn load<'a>(&self, ids: impl Iterator<Item = &'a String>) -> Result<BTreeMap<String, Stored>> {
        let selectors: Vec<_> =
            [Selector::Current].into_iter().chain(ids.cloned().map(Selector::Id)).collect();
        let mut found = BTreeMap::new();
        for selector in selectors {
            if matches!(&selector, Selector::Id(id) if id.is_empty() || found.contains_key(id)) {
                continue;
            }
            let Some(record) = self.node.store.load(&self.entity_id, &selector).await? else { continue };
            let projection = Projection::of(self.entity_id.kind, &record.state)?;
            let is_current = selector == Selector::Current;
            found.insert(projection.id().to_owned(), Stored { record, projection, is_current });
        }
        Ok(found)
    }

    /// In one commit, turns each entity into its replica. With no replica it is deleted, and a replica with no
    /// entity is created. `may_write` has the last word.
    pub async fn replace(
        &self,
        mut pairs: Vec<(Option<Stored>, Option<Replica>)>,
        may_write: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let node = &self.node;
        // A name must be free before it is taken.
        pairs.sort_by_key(|(stored, _)| stored.is_none());
        let mut edits = Vec::new();
        for pair in pairs {
            match pair {
                (Some(old), Some(new)) => {
                    if old.record.state != new.state || old.is_current != new.is_current {
                        edits.push(replacement(old, new));
                    }
                }
                (Some(old), None) => edits.push(deletion(old)),
                (None, Some(new)) => {
                    node.row_ids.top_up().await?;
                    edits.push(Edit { row_id: node.row_ids.take(), ..creation(new) });
                }
                (None, None) => {}
            }
        }
        node.committer.await_room().await;
        node.cluster.require(self.entity_id.shard())?;
        may_write()?;
        let write = self.stream.write(&self.entity_id, edits);
        node.committer.submit(&self.stream, write, Vec::new()).wait().await
    }
}

/// The edit has no row id yet.
fn creation(new: Replica) -> Edit {
    let disposition = if new.is_current {
        Disposition::Keep
    } else {
        Disposition::Supersede(new.projection.aliases.clone())
    };
    Edit { disposition, ..difference(Projection::default(), new) }
}

fn replacement(old: Stored, new: Replica) -> Edit {
    let becomes_past = old.is_current && !new.is_current;
    let disposition =
        if becomes_past { Disposition::Supersede(new.projection.aliases.clone()) } else { Disposition::Keep };
    let Record { row_id, version, .. } = old.record;
    Edit { row_id, version, disposition, ..difference(old.projection, new) }
}

pub(super) fn deletion(mut old: Stored) -> Edit {
    let disposition = Disposition::Delete(std::mem::take(&mut old.projection.aliases));
    let nothing = Replica {
        state: Vec::new(),
        projection: Projection::default(),
        is_current: false,
        events: Vec::new(),
    };
    let Record { row_id, version, .. } = old.record;
    Edit { row_id, version, disposition, ..difference(old.projection, nothing) }
}

/// The change and the deadline that turn an entity with the projection `old` into `replica`.
fn difference(old: Projection, replica: Replica) -> Edit {
    let Replica { state, projection: new, events, .. } = replica;
    let (released, acquired) =
        if old.permits == new.permits { (Vec::new(), Vec::new()) } else { (old.permits, new.permits) };
    let change = Change {
        state: State::Whole(state),
        events,
        dequeued: missing_from(&old.tasks, &new.tasks),
        enqueued: missing_from(&new.tasks, &old.tasks),
        released,
        acquired,
        visibility: new.visibility.filter(|visibility| old.visibility.as_ref() != Some(visibility)),
    };
    Edit { change: Some(change), wake_at: Some(new.deadline), ..Edit::default() }
}

fn missing_from(tasks: &[Task], others: &[Task]) -> Vec<Task> {
    let others = BTreeMap::from_iter(others.iter().map(|task| (task.id, task)));
    tasks.iter().filter(|task| others.get(&task.id) != Some(task)).cloned().collect()
}
