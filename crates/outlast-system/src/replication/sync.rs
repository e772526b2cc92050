//! Makes one execution on the standby what it is on the active cluster.
//!
//! The execution's turn is held from before the question to after the write, so an older answer can never land on
//! a newer one.

use std::collections::BTreeMap;
use std::sync::Arc;

use outlast_cluster::Request;
use outlast_core::replication::ReplicationRole;
use outlast_core::{EntityId, Error, Events, Kind, NamespaceKey, Projection, Result, RowId, State};
use outlast_history::host::{Replica, Stored};
use outlast_proto::api::HistoryEvent;
use prost::Message;
use tokio::sync::MutexGuard;

use super::fetch::{Batches, FetchEventsRequest, FetchMachinesRequest, FetchMachinesResponse};
use super::heartbeat::Amendment;
use super::link::LONG_WAIT;
use super::{Assignment, Replicator};

#[derive(Message)]
pub(super) struct Sync {
    #[prost(int64, tag = 1)]
    pub namespace: i64,
    #[prost(int64, tag = 2)]
    pub version: i64,
    #[prost(uint32, tag = 3)]
    pub kind: u32,
    #[prost(string, tag = 4)]
    pub name: String,
    /// The entities to look at, beside each side's current one. A run and its successor thus come together.
    #[prost(string, repeated, tag = 5)]
    pub ids: Vec<String>,
    /// This side may have changed them itself.
    #[prost(bool, tag = 6)]
    pub is_suspect: bool,
}

impl Request for Sync {
    const METHOD: &str = "SyncFamily";
    type Service = Replicator;
    type Reply = ();

    async fn serve(&self, replicator: &Arc<Replicator>) -> Result<()> {
        let namespace = NamespaceKey(self.namespace);
        let entity_id = EntityId { namespace, kind: Kind(self.kind as u8), name: self.name.clone() };
        let assignment = || {
            let assignment =
                Some(replicator.assignment(namespace)?).filter(|it| !it.leads && it.version == self.version);
            assignment.ok_or_else(|| Error::Unavailable("the namespace has failed over".into()))
        };
        let lock = replicator.entities.lock_raw_to_write(entity_id.clone()).await?;
        let mut job = Job { replicator, assignment: assignment()?, entity_id, room: None };
        let mut own = lock.load(self.ids.iter()).await?;
        let theirs = job.fetch(self, &own).await?;
        // Their current entity may be a past one here.
        let unseen = Vec::from_iter(
            theirs.keys().filter(|id| !own.contains_key(*id) && !self.ids.contains(id)).cloned(),
        );
        if !unseen.is_empty() {
            own.extend(lock.load(unseen.iter()).await?);
        }
        let mut pairs = Vec::new();
        for (id, (row_id, mut replica)) in theirs {
            let mut stored = own.remove(&id);
            let after =
                stored.as_ref().filter(|it| can_become(it, &replica)).map(|it| it.projection.last_event_id);
            job.complete_history(row_id, &mut replica, after.unwrap_or(0)).await?;
            if let Some(stored) = &stored
                && (!stored.projection.leads_to(&replica.projection)
                    || (self.is_suspect && has_more(stored, &replica)?))
            {
                job.keep(stored).await?;
            }
            pairs.extend(stored.take_if(|_| after.is_none()).map(|stored| (Some(stored), None)));
            pairs.push((stored, Some(replica)));
        }
        for stored in own.into_values() {
            if self.is_suspect {
                job.keep(&stored).await?;
            }
            pairs.push((Some(stored), None));
        }
        lock.replace(pairs, || assignment().map(drop)).await
    }
}

/// Otherwise it is deleted, and made anew.
fn can_become(stored: &Stored, replica: &Replica) -> bool {
    stored.projection.leads_to(&replica.projection) && (stored.is_current || !replica.is_current)
}

/// Of an entity whose history the replica goes on from: whether something else of it would be lost.
fn has_more(stored: &Stored, replica: &Replica) -> Result<bool> {
    let own = &stored.projection;
    if own.last_event_id == 0 {
        // With no history, nothing shows that one state came of the other.
        return Ok(stored.record.state != replica.state);
    }
    let mut later = replica.projection.buffered.clone();
    for batch in replica.events.iter().filter(|_| !own.buffered.is_empty()) {
        later.extend(batch.decode()?);
    }
    let is_same =
        |a: &HistoryEvent, b: &HistoryEvent| (a.event_time, &a.attributes) == (b.event_time, &b.attributes);
    Ok(own.buffered.iter().any(|event| !later.iter().any(|other| is_same(event, other))))
}

struct Job<'a> {
    replicator: &'a Arc<Replicator>,
    assignment: Assignment,
    entity_id: EntityId,
    room: Option<MutexGuard<'a, ()>>,
}

impl Job<'_> {
    /// By id, with each one's key on the other side.
    async fn fetch(
        &self,
        sync: &Sync,
        own: &BTreeMap<String, Stored>,
    ) -> Result<BTreeMap<String, (i64, Replica)>> {
        let stored = own.iter().map(|(id, it)| (id.clone(), it.projection.last_event_id));
        let request = FetchMachinesRequest {
            namespace: self.assignment.name.clone(),
            namespace_key: sync.namespace,
            version: sync.version,
            kind: sync.kind,
            name: sync.name.clone(),
            known: sync.ids.iter().map(|id| (id.clone(), 0)).chain(stored).collect(),
        };
        let FetchMachinesResponse(entities) =
            self.replicator.ask(&self.assignment.peer, &request, LONG_WAIT).await?;
        let replicas = entities.into_iter().map(|it| {
            let (projection, events) =
                (Projection::of(self.entity_id.kind, &it.state)?, it.events.into_events());
            Ok((
                projection.id().to_owned(),
                (it.row_id, Replica { state: it.state, projection, is_current: it.is_current, events }),
            ))
        });
        replicas.collect()
    }

    async fn make_room(&mut self) {
        if self.room.is_none() {
            self.room = Some(self.replicator.long_history.lock().await);
        }
    }

    /// Leaves the replica with exactly its events after `after`.
    async fn complete_history(&mut self, row_id: i64, replica: &mut Replica, mut after: i64) -> Result<()> {
        let mut page = std::mem::take(&mut replica.events);
        page.retain(|batch| batch.ids.end > after + 1);
        let last = replica.projection.last_event_id;
        while !append(&mut replica.events, page, &mut after, last)? {
            self.make_room().await;
            let request = FetchEventsRequest { namespace: self.assignment.name.clone(), row_id, after, last };
            page = self
                .replicator
                .ask::<_, Batches>(&self.assignment.peer, &request, LONG_WAIT)
                .await?
                .into_events();
            if page.first().is_none_or(|batch| batch.ids.start != after + 1) {
                return Err(Error::Unavailable(format!(
                    "a run of {:?} went while it was read",
                    self.entity_id.name
                )));
            }
        }
        Ok(())
    }

    /// Puts the entity, whole, in a namespace of its own. Doing so again changes nothing.
    async fn keep(&mut self, stored: &Stored) -> Result<()> {
        if stored.projection.is_tombstone {
            return Ok(());
        }
        self.make_room().await;
        let (node, name) =
            (&self.replicator.node, self.replicator.namespace(self.assignment.key)?.diverged_name());
        if node.registry.snapshot().find(&name).is_none() {
            self.replicator.amend(self.assignment.key, Amendment::MakeRoom(name.clone())).await?;
        }
        let namespace = node.registry.snapshot().by_name(&name)?.clone();
        if namespace.replication_role() != ReplicationRole::Diverged {
            return Err(Error::Precondition(format!(
                "the namespace {name} is in the way of what has diverged"
            )));
        }
        let keep = Keep {
            namespace: namespace.key().0,
            kind: self.entity_id.kind.0.into(),
            name: self.entity_id.name.clone(),
            row_id: stored.record.row_id.0,
            state: stored.record.state.clone(),
            is_current: stored.is_current,
        };
        if node.cluster.ask(self.replicator, &keep).await? {
            let (id, run_id) = (&self.entity_id.name, stored.projection.id());
            tracing::warn!(?id, run_id, kept_in = ?name, "this side had what the active side lacks");
        }
        Ok(())
    }
}

/// Copies an entity into the namespace for what has diverged. There it may be another node's, as a batch is.
#[derive(Message)]
pub(super) struct Keep {
    /// The one to copy it into.
    #[prost(int64, tag = 1)]
    namespace: i64,
    #[prost(uint32, tag = 2)]
    kind: u32,
    #[prost(string, tag = 3)]
    name: String,
    /// Of the original, whose events are read from the store.
    #[prost(int64, tag = 4)]
    row_id: i64,
    #[prost(bytes = "vec", tag = 5)]
    state: Vec<u8>,
    #[prost(bool, tag = 6)]
    is_current: bool,
}

impl Request for Keep {
    const METHOD: &str = "KeepDiverged";
    type Service = Replicator;
    /// False if it had been copied already.
    type Reply = bool;

    async fn serve(&self, replicator: &Arc<Replicator>) -> Result<bool> {
        let (namespace, kind) = (NamespaceKey(self.namespace), Kind(self.kind as u8));
        let lock = replicator
            .entities
            .lock_raw_to_write(EntityId { namespace, kind, name: self.name.clone() })
            .await?;
        let original = Projection::of(kind, &self.state)?;
        let id = original.id().to_owned();
        let kept = lock.load([&id].into_iter()).await?;
        if kept.contains_key(&id) {
            return Ok(false);
        }
        let change = Projection::set_aside(kind, &self.state, namespace)?;
        let (State::Whole(state) | State::Patch(state)) = change.state;
        let mut events =
            replicator.store.events(RowId(self.row_id), 1..original.last_event_id + 1, usize::MAX).await?;
        events.extend(change.events);
        let replica =
            Replica { projection: Projection::of(kind, &state)?, state, is_current: self.is_current, events };
        let superseded = kept.into_values().filter(|_| self.is_current).map(|old| {
            let (state, projection) = (old.record.state.clone(), old.projection.clone());
            (Some(old), Some(Replica { state, projection, is_current: false, events: Vec::new() }))
        });
        lock.replace(superseded.chain([(None, Some(replica))]).collect(), || Ok(())).await.map(|()| true)
    }
}

/// Takes the batches that go on from `after`, and moves that on. Returns whether it has reached `last`.
fn append(events: &mut Vec<Events>, page: Vec<Events>, after: &mut i64, last: i64) -> Result<bool> {
    for batch in page {
        if batch.ids.start > *after + 1 {
            break;
        }
        let part = batch.slice(*after + 1..last + 1)?;
        *after = part.ids.end - 1;
        events.push(part);
    }
    Ok(*after >= last)
}
