//! An execution as the store has it, for moving entities between stores without running them.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::try_join_all;
use outlast_core::{
    Change, EntityId, Events, NamespaceKey, Projection, Result, RowId, Selector, State, Task,
};
use outlast_store::{Disposition, Edit, Record, ReplicationTask, Write};
use parking_lot::Mutex;

use super::Shared;
use super::commit::WriteStream;

const SCANNED_AT_ONCE: usize = 512;

/// Holds the execution's turn. None of its writes is on its way to the store.
pub struct RawLock {
    pub(super) shared: Arc<Shared>,
    pub(super) entity_id: EntityId,
    pub(super) stream: Arc<WriteStream>,
    pub(super) _guard: Mutex<Box<dyn Send>>,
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

impl Shared {
    /// The next change of the execution will be in the replication queue, though an earlier one is there already.
    pub async fn lock_raw_to_read(&self, entity_id: EntityId) -> Result<RawLock> {
        self.kinds.get(entity_id.kind)?.lock_raw(entity_id, false).await
    }

    pub async fn lock_raw_to_write(&self, entity_id: EntityId) -> Result<RawLock> {
        self.kinds.get(entity_id.kind)?.lock_raw(entity_id, true).await
    }

    /// The next entities of a namespace, as its replication queue would name them. Gives nothing at the end of the store.
    pub async fn scan(
        &self,
        namespace: NamespaceKey,
        after: RowId,
    ) -> Result<Option<(Vec<ReplicationTask>, RowId)>> {
        let page = self.store.scan(after, SCANNED_AT_ONCE).await?;
        let Some(&(_, last)) = page.last() else { return Ok(None) };
        let own = page.into_iter().filter(|(entity_id, _)| entity_id.namespace == namespace);
        let entries = own.map(async |(entity_id, row_id): (EntityId, RowId)| -> Result<_> {
            let Some(record) = self.store.load(&entity_id, &Selector::RowId(row_id)).await? else {
                return Ok(None);
            };
            let (kind, id) =
                (entity_id.kind.0.into(), Projection::of(entity_id.kind, &record.state)?.id().to_owned());
            Ok(Some(ReplicationTask {
                row_id: row_id.0,
                kind,
                name: entity_id.name,
                id,
                ..ReplicationTask::default()
            }))
        });
        Ok(Some((try_join_all(entries).await?.into_iter().flatten().collect(), last)))
    }
}

impl RawLock {
    /// By id: the current entity, and those of `ids` that are there.
    pub async fn load<'a>(&self, ids: impl Iterator<Item = &'a String>) -> Result<BTreeMap<String, Stored>> {
        let mut found = BTreeMap::new();
        for selector in
            std::iter::once(Selector::Current).chain(ids.cloned().map(Selector::Id)).collect::<Vec<_>>()
        {
            if !matches!(&selector, Selector::Id(id) if id.is_empty() || found.contains_key(id))
                && let Some(record) = self.shared.store.load(&self.entity_id, &selector).await?
            {
                let (projection, is_current) =
                    (Projection::of(self.entity_id.kind, &record.state)?, selector == Selector::Current);
                found.insert(projection.id().to_owned(), Stored { record, projection, is_current });
            }
        }
        Ok(found)
    }

    /// In one commit, turns each entity into its replica. With no replica it goes, and a replica with no
    /// entity is created. `may_write` has the last word.
    pub async fn replace(
        &self,
        mut pairs: Vec<(Option<Stored>, Option<Replica>)>,
        may_write: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let (shared, mut edits) = (&self.shared, Vec::new());
        // A name must be free before it is taken.
        pairs.sort_by_key(|(stored, _)| stored.is_none());
        for (stored, replica) in pairs {
            let (row_id, version) = match (&stored, &replica) {
                (Some(old), Some(new))
                    if (&old.record.state, old.is_current) == (&new.state, new.is_current) =>
                {
                    continue;
                }
                (Some(old), _) => (old.record.row_id, old.record.version),
                (None, Some(_)) => {
                    shared.row_ids.top_up(&*shared.store).await.map(|()| (shared.row_ids.take(), 0))?
                }
                (None, None) => continue,
            };
            edits.push(Edit { row_id, version, ..replacement(stored, replica) });
        }
        shared.committer.await_room().await;
        shared.cluster.require(self.entity_id.shard())?;
        may_write()?;
        let write = Write { stream: self.stream.id, entity_id: self.entity_id.clone(), edits };
        shared
            .committer
            .submit(&self.stream, (!write.edits.is_empty()).then_some(write), Vec::new())
            .wait()
            .await
    }
}

/// Without its key and version.
pub(super) fn replacement(stored: Option<Stored>, replica: Option<Replica>) -> Edit {
    let was_past = stored.as_ref().is_some_and(|it| !it.is_current);
    let old = stored.map(|it| it.projection).unwrap_or_default();
    let (disposition, state, new, events) = match replica {
        None => (Disposition::Delete(old.aliases), Vec::new(), Projection::default(), Vec::new()),
        Some(Replica { state, projection, is_current, events }) => {
            let disposition = if is_current || was_past {
                Disposition::Keep
            } else {
                Disposition::Supersede(projection.aliases.clone())
            };
            (disposition, state, projection, events)
        }
    };
    let (released, acquired) =
        if old.permits == new.permits { Default::default() } else { (old.permits, new.permits) };
    let change = Change {
        state: State::Whole(state),
        events,
        dequeued: missing_from(&old.tasks, &new.tasks),
        enqueued: missing_from(&new.tasks, &old.tasks),
        released,
        acquired,
        visibility: new.visibility.filter(|visibility| old.visibility.as_ref() != Some(visibility)),
    };
    Edit { change: Some(change), wake_at: Some(new.deadline), disposition, ..Edit::default() }
}

fn missing_from(tasks: &[Task], others: &[Task]) -> Vec<Task> {
    let others = BTreeMap::from_iter(others.iter().map(|task| (task.id, task)));
    tasks.iter().filter(|task| others.get(&task.id) != Some(task)).cloned().collect()
}
