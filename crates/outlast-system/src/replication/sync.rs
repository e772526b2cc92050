//! Makes one family on the standby what it is on the active side.
//!
//! The family's turn is held from before the question to after the write, so an older answer can never land on
//! a newer one.

use std::collections::BTreeMap;
use std::sync::Arc;

use outlast_cluster::Request;
use outlast_core::replication::Side;
use outlast_core::{Address, Error, Events, Key, Kind, NamespaceKey, Outline, Result, State};
use outlast_history::host::{Replica, Shared, Stored};
use outlast_proto::api::HistoryEvent;
use prost::Message;
use tokio::sync::MutexGuard;

use super::fetch::{Batches, FetchEventsRequest, FetchMachinesRequest, FetchMachinesResponse};
use super::greeting::Amendment;
use super::link::LONG_WAIT;
use super::{Post, Replicator};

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
    /// The machines to look at, beside each side's current one. A run and its successor thus come together.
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
        let address = Address { namespace, kind: Kind(self.kind as u8), name: self.name.clone() };
        let post = || {
            let post = Some(replicator.post(namespace)?).filter(|it| !it.leads && it.version == self.version);
            post.ok_or_else(|| Error::Unavailable("the namespace has failed over".into()))
        };
        let family = replicator.shared.seize_to_write(address.clone()).await?;
        let mut job = Job { replicator, post: post()?, address, room: None };
        let mut own = family.load(self.ids.iter()).await?;
        let theirs = job.fetch(self, &own).await?;
        // Their current machine may be a past one here.
        let unseen = Vec::from_iter(
            theirs.keys().filter(|id| !own.contains_key(*id) && !self.ids.contains(id)).cloned(),
        );
        if !unseen.is_empty() {
            own.extend(family.load(unseen.iter()).await?);
        }
        let mut pairs = Vec::new();
        for (id, (key, mut replica)) in theirs {
            let mut stored = own.remove(&id);
            let after =
                stored.as_ref().filter(|it| can_become(it, &replica)).map(|it| it.outline.last_event_id);
            job.complete_history(key, &mut replica, after.unwrap_or(0)).await?;
            if let Some(stored) = &stored
                && (!stored.outline.leads_to(&replica.outline)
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
        family.replace(pairs, || post().map(drop)).await
    }
}

/// Otherwise it is deleted, and made anew.
fn can_become(stored: &Stored, replica: &Replica) -> bool {
    stored.outline.leads_to(&replica.outline) && (stored.is_current || !replica.is_current)
}

/// Of a machine whose history the replica goes on from: whether something else of it would be lost.
fn has_more(stored: &Stored, replica: &Replica) -> Result<bool> {
    let own = &stored.outline;
    if own.last_event_id == 0 {
        // With no history, nothing shows that one state came of the other.
        return Ok(stored.record.state != replica.state);
    }
    let mut later = replica.outline.buffered.clone();
    for batch in replica.events.iter().filter(|_| !own.buffered.is_empty()) {
        later.extend(batch.decode()?);
    }
    let is_same =
        |a: &HistoryEvent, b: &HistoryEvent| (a.event_time, &a.attributes) == (b.event_time, &b.attributes);
    Ok(own.buffered.iter().any(|event| !later.iter().any(|other| is_same(event, other))))
}

struct Job<'a> {
    replicator: &'a Arc<Replicator>,
    post: Post,
    address: Address,
    room: Option<MutexGuard<'a, ()>>,
}

impl Job<'_> {
    /// By id, with each one's key on the other side.
    async fn fetch(
        &self,
        sync: &Sync,
        own: &BTreeMap<String, Stored>,
    ) -> Result<BTreeMap<String, (i64, Replica)>> {
        let stored = own.iter().map(|(id, it)| (id.clone(), it.outline.last_event_id));
        let request = FetchMachinesRequest {
            namespace: self.post.name.clone(),
            namespace_key: sync.namespace,
            version: sync.version,
            kind: sync.kind,
            name: sync.name.clone(),
            known: sync.ids.iter().map(|id| (id.clone(), 0)).chain(stored).collect(),
        };
        let FetchMachinesResponse(machines) =
            self.replicator.ask(&self.post.peer, &request, LONG_WAIT).await?;
        let replicas = machines.into_iter().map(|it| {
            let (outline, events) = (Outline::of(self.address.kind, &it.state)?, it.events.into_events());
            Ok((
                outline.id().to_owned(),
                (it.key, Replica { state: it.state, outline, is_current: it.is_current, events }),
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
    async fn complete_history(&mut self, key: i64, replica: &mut Replica, mut after: i64) -> Result<()> {
        let mut page = std::mem::take(&mut replica.events);
        page.retain(|batch| batch.ids.end > after + 1);
        let last = replica.outline.last_event_id;
        while !append(&mut replica.events, page, &mut after, last)? {
            self.make_room().await;
            let request = FetchEventsRequest { namespace: self.post.name.clone(), key, after, last };
            page =
                self.replicator.ask::<_, Batches>(&self.post.peer, &request, LONG_WAIT).await?.into_events();
            if page.first().is_none_or(|batch| batch.ids.start != after + 1) {
                return Err(Error::Unavailable(format!(
                    "a run of {:?} went while it was read",
                    self.address.name
                )));
            }
        }
        Ok(())
    }

    /// Puts the machine, whole, in a namespace of its own. Doing so again changes nothing.
    async fn keep(&mut self, stored: &Stored) -> Result<()> {
        if stored.outline.is_tombstone {
            return Ok(());
        }
        self.make_room().await;
        let (shared, name) =
            (&self.replicator.shared, self.replicator.namespace(self.post.key)?.diverged_name());
        if shared.directory().find(&name).is_none() {
            self.replicator.amend(self.post.key, Amendment::MakeRoom(name.clone())).await?;
        }
        let namespace = shared.directory().by_name(&name)?.clone();
        if namespace.side() != Side::Diverged {
            return Err(Error::Precondition(format!(
                "the namespace {name} is in the way of what has diverged"
            )));
        }
        let keep = Keep {
            namespace: namespace.key().0,
            kind: self.address.kind.0.into(),
            name: self.address.name.clone(),
            key: stored.record.key.0,
            state: stored.record.state.clone(),
            is_current: stored.is_current,
        };
        if shared.cluster.ask(shared, &keep).await? {
            let (id, run_id) = (&self.address.name, stored.outline.id());
            tracing::warn!(?id, run_id, kept_in = ?name, "this side had what the active side lacks");
        }
        Ok(())
    }
}

/// Copies a machine into the namespace for what has diverged. There it may be another node's, as a batch is.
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
    key: i64,
    #[prost(bytes = "vec", tag = 5)]
    state: Vec<u8>,
    #[prost(bool, tag = 6)]
    is_current: bool,
}

impl Request for Keep {
    const METHOD: &str = "KeepDiverged";
    type Service = Shared;
    /// False if it had been copied already.
    type Reply = bool;

    async fn serve(&self, shared: &Arc<Shared>) -> Result<bool> {
        let (namespace, kind) = (NamespaceKey(self.namespace), Kind(self.kind as u8));
        let family = shared.seize_to_write(Address { namespace, kind, name: self.name.clone() }).await?;
        let original = Outline::of(kind, &self.state)?;
        let id = original.id().to_owned();
        let kept = family.load([&id].into_iter()).await?;
        if kept.contains_key(&id) {
            return Ok(false);
        }
        let change = Outline::set_aside(kind, &self.state, namespace)?;
        let (State::Whole(state) | State::Patch(state)) = change.state;
        let mut events =
            shared.store.events(Key(self.key), 1..original.last_event_id + 1, usize::MAX).await?;
        events.extend(change.events);
        let replica =
            Replica { outline: Outline::of(kind, &state)?, state, is_current: self.is_current, events };
        let retired = kept.into_values().filter(|_| self.is_current).map(|old| {
            let (state, outline) = (old.record.state.clone(), old.outline.clone());
            (Some(old), Some(Replica { state, outline, is_current: false, events: Vec::new() }))
        });
        family.replace(retired.chain([(None, Some(replica))]).collect(), || Ok(())).await.map(|()| true)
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
