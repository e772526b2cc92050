//! Makes one execution on the standby what it is on the active cluster.
//!
//! The execution's entity lock is held from before the fetch to after the write, so an older state can never
//! replace a newer one.

use std::collections::BTreeMap;
use std::sync::Arc;

use outlast_cluster::{Request, Routed};
use outlast_core::replication::ReplicationRole;
use outlast_core::run::is_same_event;
use outlast_core::{
    EntityId, Error, EventId, Events, Format, Kind, NamespaceKey, Projection, Result, RowId, Selector, Shard,
    State,
};
use outlast_history::host::{RawLock, Replica, Stored};
use outlast_proto::api::EventType;
use outlast_store::ReplicationTask;
use tokio::sync::MutexGuard;

use super::link::LONG_WAIT;
use super::{Assignment, Replicator};
use crate::schema::amend_replication::Amendment;
use crate::schema::{
    EventBatches, FetchEventsRequest, FetchMachinesRequest, FetchMachinesResponse, FetchedEntity,
    KeepDiverged,
};

/// One sync of one execution: [`Self::lock`], [`Self::prepare`], the fetch of [`Self::request`], and [`Self::finish`].
pub(super) struct Job<'a> {
    replicator: &'a Arc<Replicator>,
    assignment: &'a Assignment,
    entity_id: EntityId,
    entries: Vec<ReplicationTask>,
    /// This cluster may have changed the entities itself.
    may_have_diverged: bool,
    lock: RawLock,
    /// The entities that have been looked for here, by id, each with its last event if it was found.
    known: BTreeMap<String, Option<EventId>>,
    /// Once taken, it is kept until the execution is written.
    long_history_guard: Option<MutexGuard<'a, ()>>,
}

impl<'a> Job<'a> {
    pub fn shard(&self) -> Shard {
        self.entity_id.shard()
    }

    pub(super) async fn lock(
        replicator: &'a Arc<Replicator>,
        assignment: &'a Assignment,
        entity_id: EntityId,
        entries: Vec<ReplicationTask>,
        may_have_diverged: bool,
    ) -> Result<Self> {
        let lock = replicator.entities.lock_raw_to_write(entity_id.clone()).await?;
        replicator.require_standby(assignment.key, assignment.version)?;
        let known = entries.iter().map(|entry| (entry.id.clone(), None)).collect();
        let long_history_guard = None;
        Ok(Self {
            replicator,
            assignment,
            entity_id,
            entries,
            may_have_diverged,
            lock,
            known,
            long_history_guard,
        })
    }

    /// Finds out how far this cluster's entities have got. Their states are not kept, since thousands of jobs may
    /// wait for the active cluster at once.
    pub(super) async fn prepare(mut self) -> Result<Self> {
        for (id, stored) in self.load_own().await? {
            self.known.insert(id, Some(stored.projection.last_event_id));
        }
        Ok(self)
    }

    pub(super) fn request(&self, queue_id: u64) -> FetchMachinesRequest {
        let known = self.known.iter().map(|(id, last)| (id.clone(), last.unwrap_or(EventId::NONE).0));
        FetchMachinesRequest {
            namespace: self.assignment.name.clone(),
            namespace_key: self.assignment.key.0,
            version: self.assignment.version,
            kind: self.entity_id.kind.0.into(),
            name: self.entity_id.name.clone(),
            known: known.collect(),
            queue_id,
        }
    }

    /// Stores what was fetched, and gives back the entries, which are now done.
    pub(super) async fn finish(mut self, fetched: FetchMachinesResponse) -> Result<Vec<ReplicationTask>> {
        let theirs = self.replicas(fetched)?;
        // The active cluster's current entity may be a past one here, and so not looked for yet.
        let unseen = Vec::from_iter(theirs.keys().filter(|id| !self.known.contains_key(*id)).cloned());
        let is_new_here = unseen.is_empty() && self.known.values().all(Option::is_none);
        self.known.extend(unseen.into_iter().map(|id| (id, None)));
        let mut own = if is_new_here { BTreeMap::new() } else { self.load_own().await? };

        // Each pair is what is stored here, if anything, and what takes its place, if anything.
        let mut pairs = Vec::new();
        for (id, (row_id, mut replica)) in theirs {
            let Some(stored) = own.remove(&id) else {
                self.complete_history(row_id, &mut replica, EventId::NONE).await?;
                pairs.push((None, Some(replica)));
                continue;
            };
            let is_updated_in_place = can_become(&stored, &replica);
            let after = if is_updated_in_place { stored.projection.last_event_id } else { EventId::NONE };
            self.complete_history(row_id, &mut replica, after).await?;
            let has_diverged = !stored.projection.leads_to(&replica.projection)
                || (self.may_have_diverged && has_more(&stored, &replica)?);
            if has_diverged {
                self.keep_diverged(&stored).await?;
            }
            if is_updated_in_place {
                pairs.push((Some(stored), Some(replica)));
            } else {
                pairs.push((Some(stored), None));
                pairs.push((None, Some(replica)));
            }
        }
        // The active cluster has none of the entities that are left.
        for stored in own.into_values() {
            if self.may_have_diverged {
                self.keep_diverged(&stored).await?;
            }
            pairs.push((Some(stored), None));
        }
        let &Assignment { key, version, .. } = self.assignment;
        self.lock.replace(pairs, || self.replicator.require_standby(key, version).map(drop)).await?;
        Ok(self.entries)
    }

    /// Drops what is damaged, so that the active cluster's copy takes its place. What may have diverged has no
    /// other copy, and stays.
    async fn load_own(&self) -> Result<BTreeMap<String, Stored>> {
        let mut own = self.lock.load(self.known.keys()).await;
        if matches!(own, Err(Error::Damaged(_))) && !self.may_have_diverged {
            for selector in self.known.keys().cloned().map(Selector::Id).chain([Selector::Current]) {
                self.lock.delete_damaged(&selector).await?;
            }
            own = self.lock.load(self.known.keys()).await;
        }
        own.map_err(|error| error.about(&self.entity_id))
    }

    /// The active cluster's entities by id, each with its row id there.
    fn replicas(&self, fetched: FetchMachinesResponse) -> Result<BTreeMap<String, (i64, Replica)>> {
        let FetchMachinesResponse { entities, format } = fetched;
        if Format(format) > self.replicator.store.format() {
            // After a failover, a node here could drop the fields that it does not know.
            return Err(Error::Precondition(format!(
                "the active cluster's store has format {format}; upgrade every node of this cluster to follow it"
            )));
        }
        let mut replicas = BTreeMap::new();
        for FetchedEntity { row_id, is_current, state, events } in entities {
            let projection = Projection::of(self.entity_id.kind, &state)?;
            let id = projection.id().to_owned();
            let replica = Replica { state, projection, is_current, events: events.into_events() };
            replicas.insert(id, (row_id, replica));
        }
        Ok(replicas)
    }

    /// Waits until no other job has a long history in memory.
    async fn allow_long_history(&mut self) {
        if self.long_history_guard.is_none() {
            self.long_history_guard = Some(self.replicator.long_history.lock().await);
        }
    }

    /// Leaves the replica with exactly its events after `after`.
    async fn complete_history(
        &mut self,
        row_id: i64,
        replica: &mut Replica,
        mut after: EventId,
    ) -> Result<()> {
        let mut page = std::mem::take(&mut replica.events);
        page.retain(|batch| batch.ids.end > after + 1);
        let last = replica.projection.last_event_id;
        while !append(&mut replica.events, page, &mut after, last)? {
            self.allow_long_history().await;
            let request = FetchEventsRequest {
                namespace: self.assignment.name.clone(),
                row_id,
                after: after.0,
                last: last.0,
            };
            let batches: EventBatches =
                self.replicator.ask(&self.assignment.peer, &request, LONG_WAIT).await?;
            page = batches.into_events();
            if page.first().is_none_or(|batch| batch.ids.start != after + 1) {
                return Err(Error::Unavailable(format!(
                    "a run of {:?} was deleted while it was read",
                    self.entity_id.name
                )));
            }
        }
        Ok(())
    }

    /// Puts the entity, whole, in the namespace for what has diverged. Doing so again changes nothing.
    async fn keep_diverged(&mut self, stored: &Stored) -> Result<()> {
        if stored.projection.is_tombstone {
            return Ok(());
        }
        self.allow_long_history().await;
        let node = &self.replicator.node;
        let name = self.replicator.namespace(self.assignment.key)?.diverged_name();
        if node.registry.snapshot().find(&name).is_none() {
            self.replicator.amend(self.assignment.key, Amendment::CreateDiverged(name.clone())).await?;
        }
        let namespace = node.registry.snapshot().by_name(&name)?.clone();
        if namespace.replication_role() != ReplicationRole::Diverged {
            return Err(Error::Precondition(format!(
                "the namespace {name} is in the way of what has diverged"
            )));
        }
        let keep = KeepDiverged {
            namespace: namespace.key().0,
            kind: self.entity_id.kind.0.into(),
            name: self.entity_id.name.clone(),
            row_id: stored.record.row_id.0,
            state: stored.record.state.clone(),
            is_current: stored.is_current,
        };
        if node.cluster.ask(self.replicator, &keep).await? {
            let (id, run_id) = (&self.entity_id.name, stored.projection.id());
            tracing::warn!(?id, run_id, kept_in = ?name, "this cluster had what the active cluster lacks");
        }
        Ok(())
    }
}

/// Whether the stored entity can be updated in place. Otherwise it is deleted, and made anew.
fn can_become(stored: &Stored, replica: &Replica) -> bool {
    stored.projection.leads_to(&replica.projection) && (stored.is_current || !replica.is_current)
}

/// Whether the stored entity has something that the replica lacks, though the replica's history goes on from its own.
fn has_more(stored: &Stored, replica: &Replica) -> Result<bool> {
    let own = &stored.projection;
    if own.last_event_id == EventId::NONE {
        // With no history, nothing shows that one state came of the other.
        return Ok(stored.record.state != replica.state);
    }
    if own.buffered.is_empty() {
        return Ok(false);
    }
    // An event that is buffered here should be buffered in the replica too, or be among its new events.
    let mut later = replica.projection.buffered.clone();
    for batch in &replica.events {
        later.extend(batch.decode()?);
    }
    // A timer's firing was promised to nobody, and leaves the buffer if the workflow cancels the timer.
    let mut promised = own.buffered.iter().filter(|event| event.event_type() != EventType::TimerFired);
    Ok(promised.any(|event| !later.iter().any(|other| is_same_event(event, other))))
}

impl KeepDiverged {
    fn entity_id(&self) -> EntityId {
        EntityId {
            namespace: NamespaceKey(self.namespace),
            kind: Kind(self.kind as u8),
            name: self.name.clone(),
        }
    }
}

impl Routed for KeepDiverged {
    fn shard(&self) -> Shard {
        self.entity_id().shard()
    }
}

impl Request for KeepDiverged {
    const METHOD: &str = "KeepDiverged";
    type Service = Replicator;
    /// False if it had been copied already.
    type Reply = bool;

    async fn serve(&self, replicator: &Arc<Replicator>) -> Result<bool> {
        let entity_id = self.entity_id();
        let EntityId { namespace, kind, .. } = entity_id;
        let lock = replicator.entities.lock_raw_to_write(entity_id).await?;
        let original = Projection::of(kind, &self.state)?;
        let id = original.id().to_owned();
        let kept = lock.load([&id].into_iter()).await?;
        if kept.contains_key(&id) {
            return Ok(false);
        }
        let change = Projection::set_aside(kind, &self.state, namespace)?;
        let (State::Whole(state) | State::Patch(state)) = change.state;
        let ids = EventId::FIRST..original.last_event_id + 1;
        let mut events = replicator.store.events(RowId(self.row_id), ids, usize::MAX).await?;
        events.extend(change.events);
        let replica =
            Replica { projection: Projection::of(kind, &state)?, state, is_current: self.is_current, events };
        // The copy takes the place of the current entity, if one has been kept before.
        let superseded = kept.into_values().filter(|_| self.is_current).map(|old| {
            let (state, projection) = (old.record.state.clone(), old.projection.clone());
            (Some(old), Some(Replica { state, projection, is_current: false, events: Vec::new() }))
        });
        let pairs = superseded.chain([(None, Some(replica))]).collect();
        lock.replace(pairs, || Ok(())).await?;
        Ok(true)
    }
}

/// Takes the batches that go on from `after`, and advances `after`. Returns whether it has reached `last`.
fn append(events: &mut Vec<Events>, page: Vec<Events>, after: &mut EventId, last: EventId) -> Result<bool> {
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

#[cfg(test)]
mod tests {
    use outlast_proto::api::HistoryEvent;
    use outlast_store::Record;

    use super::*;

    fn has_more_with_buffered(event_type: EventType) -> bool {
        let mut projection = Projection::default();
        projection.last_event_id = EventId::FIRST;
        let replica = Replica {
            state: Vec::new(),
            projection: projection.clone(),
            is_current: true,
            events: Vec::new(),
        };
        projection.buffered.push(HistoryEvent { event_type: event_type.into(), ..Default::default() });
        let record =
            Record { row_id: RowId(1), version: 1, wake_at: None, state: Vec::new(), patch_bytes: 0 };
        has_more(&Stored { record, projection, is_current: true }, &replica).unwrap()
    }

    #[test]
    fn a_missing_signal_has_diverged_and_a_missing_timer_has_not() {
        assert!(has_more_with_buffered(EventType::WorkflowExecutionSignaled));
        assert!(!has_more_with_buffered(EventType::TimerFired));
    }
}
