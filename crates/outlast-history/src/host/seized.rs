//! A family as the store has it, for moving machines between stores without running them.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::try_join_all;
use outlast_core::{Address, Alias, Change, Events, Key, NamespaceKey, Outline, Result, State, Task};
use outlast_store::{Edit, Fate, Record, Unsent, Write};
use parking_lot::Mutex;

use super::Shared;
use super::commit::Lane;

const SCANNED_AT_ONCE: usize = 512;

/// Holds the family's turn. None of its writes is on its way to the store.
pub struct Seized {
    pub(super) shared: Arc<Shared>,
    pub(super) address: Address,
    pub(super) lane: Arc<Lane>,
    pub(super) _turn: Mutex<Box<dyn Send>>,
}

pub struct Stored {
    pub record: Record,
    pub outline: Outline,
    pub is_current: bool,
}

/// What a machine is to become.
pub struct Replica {
    pub state: Vec<u8>,
    pub outline: Outline,
    pub is_current: bool,
    /// Those that are not stored here yet.
    pub events: Vec<Events>,
}

impl Shared {
    /// The next change of the family will be in the feed, though an earlier one is there already.
    pub async fn seize_to_read(&self, address: Address) -> Result<Seized> {
        self.kinds.get(address.kind)?.seize(address, false).await
    }

    pub async fn seize_to_write(&self, address: Address) -> Result<Seized> {
        self.kinds.get(address.kind)?.seize(address, true).await
    }

    /// The next machines of a namespace, as its feed would name them. Gives nothing at the end of the store.
    pub async fn scan(&self, namespace: NamespaceKey, after: Key) -> Result<Option<(Vec<Unsent>, Key)>> {
        let page = self.store.scan(after, SCANNED_AT_ONCE).await?;
        let Some(&(_, last)) = page.last() else { return Ok(None) };
        let own = page.into_iter().filter(|(address, _)| address.namespace == namespace);
        let entries = own.map(async |(address, key): (Address, Key)| -> Result<_> {
            let Some(record) = self.store.load(&address, &Alias::Key(key)).await? else { return Ok(None) };
            let (kind, id) =
                (address.kind.0.into(), Outline::of(address.kind, &record.state)?.id().to_owned());
            Ok(Some(Unsent { key: key.0, kind, name: address.name, id, ..Unsent::default() }))
        });
        Ok(Some((try_join_all(entries).await?.into_iter().flatten().collect(), last)))
    }
}

impl Seized {
    /// By id: the current machine, and those of `ids` that are there.
    pub async fn load<'a>(&self, ids: impl Iterator<Item = &'a String>) -> Result<BTreeMap<String, Stored>> {
        let mut found = BTreeMap::new();
        for alias in std::iter::once(Alias::Current).chain(ids.cloned().map(Alias::Id)).collect::<Vec<_>>() {
            if !matches!(&alias, Alias::Id(id) if id.is_empty() || found.contains_key(id))
                && let Some(record) = self.shared.store.load(&self.address, &alias).await?
            {
                let (outline, is_current) =
                    (Outline::of(self.address.kind, &record.state)?, alias == Alias::Current);
                found.insert(outline.id().to_owned(), Stored { record, outline, is_current });
            }
        }
        Ok(found)
    }

    /// In one commit, turns each machine into its replica. With no replica it goes, and a replica with no
    /// machine is created. `may_write` has the last word.
    pub async fn replace(
        &self,
        mut pairs: Vec<(Option<Stored>, Option<Replica>)>,
        may_write: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let (shared, mut edits) = (&self.shared, Vec::new());
        // A name must be free before it is taken.
        pairs.sort_by_key(|(stored, _)| stored.is_none());
        for (stored, replica) in pairs {
            let (key, version) = match (&stored, &replica) {
                (Some(old), Some(new))
                    if (&old.record.state, old.is_current) == (&new.state, new.is_current) =>
                {
                    continue;
                }
                (Some(old), _) => (old.record.key, old.record.version),
                (None, Some(_)) => {
                    shared.keys.top_up(&*shared.store).await.map(|()| (shared.keys.take(), 0))?
                }
                (None, None) => continue,
            };
            edits.push(Edit { key, version, ..replacement(stored, replica) });
        }
        shared.committer.await_room().await;
        shared.cluster.require(self.address.slot())?;
        may_write()?;
        let write = Write { lane: self.lane.id, address: self.address.clone(), edits };
        shared
            .committer
            .submit(&self.lane, (!write.edits.is_empty()).then_some(write), Vec::new())
            .wait()
            .await
    }
}

/// Without its key and version.
pub(super) fn replacement(stored: Option<Stored>, replica: Option<Replica>) -> Edit {
    let was_past = stored.as_ref().is_some_and(|it| !it.is_current);
    let old = stored.map(|it| it.outline).unwrap_or_default();
    let (fate, state, new, events) = match replica {
        None => (Fate::Goes(old.aliases), Vec::new(), Outline::default(), Vec::new()),
        Some(Replica { state, outline, is_current, events }) => {
            let fate =
                if is_current || was_past { Fate::Stays } else { Fate::Retires(outline.aliases.clone()) };
            (fate, state, outline, events)
        }
    };
    let (vacated, seated) = if old.seats == new.seats { Default::default() } else { (old.seats, new.seats) };
    let change = Change {
        state: State::Whole(state),
        events,
        dequeued: missing_from(&old.tasks, &new.tasks),
        enqueued: missing_from(&new.tasks, &old.tasks),
        vacated,
        seated,
        listing: new.listing.filter(|listing| old.listing.as_ref() != Some(listing)),
    };
    Edit { change: Some(change), wake_at: Some(new.deadline), fate, ..Edit::default() }
}

fn missing_from(tasks: &[Task], others: &[Task]) -> Vec<Task> {
    let others = BTreeMap::from_iter(others.iter().map(|task| (task.id, task)));
    tasks.iter().filter(|task| others.get(&task.id) != Some(task)).cloned().collect()
}
