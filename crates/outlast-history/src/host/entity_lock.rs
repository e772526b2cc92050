//! The lock on an execution, and all of a step that may have to wait: for the lock, for the execution to be
//! loaded, and for the commit. What lies between is in `step.rs`.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use outlast_core::{
    Entity, EntityId, Error, Execution, Found, NamespaceKey, Projection, Result, RowId, Selector, Tombstone,
};
use outlast_store::Edit;
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::Service;
use super::cache::{Entry, Evictable};
use super::past_requests::PastRequests;
use super::raw_lock::{RawLock, Stored, deletion};
use super::saving::Row;
use super::step::{Effects, Input, Loaded, Step};
use super::transaction::Transaction;
use crate::node::{Node, Receipt, WriteStream};
use crate::world::StepObserver;

/// An execution's place in the cache.
pub struct Cell<S: Service> {
    stream: Arc<WriteStream>,
    loaded: Arc<Mutex<Option<Loaded<S>>>>,
}

impl<S: Service> Evictable for Cell<S> {
    fn is_idle(&self) -> bool {
        self.stream.is_idle()
    }
}

/// The right to run steps on one execution. Only one is held at a time.
pub struct EntityLock<'a, S: Service> {
    service: &'a Arc<S>,
    loaded: OwnedMutexGuard<Option<Loaded<S>>>,
    entry: Arc<Entry<Cell<S>>>,
}

/// What a raw lock is taken for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum RawAccess {
    Read,
    /// The store may be changed behind the cache's back.
    Write,
}

/// What a row of the store holds.
enum Restored<E> {
    Entity(Box<E>),
    Tombstone(Arc<Tombstone>),
}

/// The result of a step whose commit may still be under way.
struct Outcome<T> {
    result: Result<T>,
    receipt: Receipt,
}

impl<T> Outcome<T> {
    /// Even a refusal waits: it may rest on a write that has yet to land.
    async fn durable(self) -> Result<T> {
        self.receipt.wait().await?;
        self.result
    }
}

impl<'a, S: Service> EntityLock<'a, S> {
    pub(super) async fn new(service: &'a Arc<S>, entity_id: EntityId) -> Self {
        let new_cell = || Cell { stream: service.node().committer.new_stream(), loaded: Arc::default() };
        let entry = service.host().cache.get(entity_id, new_cell);
        Self::of(service, entry).await
    }

    pub(super) async fn of(service: &'a Arc<S>, entry: Arc<Entry<Cell<S>>>) -> Self {
        Self { service, loaded: entry.value.loaded.clone().lock_owned().await, entry }
    }

    pub fn namespace(&self) -> NamespaceKey {
        self.entry.entity_id.namespace
    }

    /// As [`Service::step`].
    pub async fn step<T: Send>(
        &mut self,
        selector: Selector,
        input: impl FnOnce(&mut Transaction<S>) -> Result<T> + Send,
    ) -> Result<T> {
        self.apply(selector, input).await?.durable().await
    }

    /// As [`Self::step`], but gives up the lock before it waits for the commit.
    pub async fn last_step<T: Send>(
        mut self,
        selector: Selector,
        input: impl FnOnce(&mut Transaction<S>) -> Result<T> + Send,
    ) -> Result<T> {
        let outcome = self.apply(selector, input).await?;
        drop(self);
        outcome.durable().await
    }

    /// What a step on `selector` would see. That may not be durable yet, so it can only help to choose a step.
    pub async fn peek(&mut self, selector: &Selector) -> Result<&Execution<S::Entity>> {
        self.prepare(selector).await?;
        Ok(&self.loaded().execution)
    }

    async fn apply<T: Send>(
        &mut self,
        selector: Selector,
        input: impl FnOnce(&mut Transaction<S>) -> Result<T> + Send,
    ) -> Result<Outcome<T>> {
        let past_row = self.prepare(&selector).await?;
        // The input's value travels apart, so that all kinds of step share one copy of the code.
        let mut input = Some(input);
        let mut value = None;
        let mut erased = |tx: &mut Transaction<S>| {
            let input = input.take().expect("a step runs its input once");
            value = Some(input(tx)?);
            Ok(())
        };
        let Outcome { result, receipt } = self.run(past_row, &mut erased)?;
        Ok(Outcome { result: result.map(|()| value.expect("the input has succeeded")), receipt })
    }

    /// Gives the row of the past entity that `selector` names.
    async fn prepare(&mut self, selector: &Selector) -> Result<Row> {
        let node = self.node();
        node.committer.await_room().await;
        node.cluster.require(self.entry.shard)?;
        if self.loaded.as_ref().is_none_or(|loaded| loaded.damage.is_some()) || self.stream().has_failed() {
            Box::pin(self.reload()).await?;
        }
        let past_row = self.find(selector).await?;
        if let Some(damage) = &self.loaded().damage
            && !past_row.has_id()
        {
            return Err(damage.clone());
        }
        node.row_ids.top_up().await?;
        // The lease may have run out meanwhile, and another node have moved the execution on.
        node.cluster.require(self.entry.shard)?;
        node.hot_keys.note_step(&self.entry.entity_id);
        Ok(past_row)
    }

    /// Runs the step, and submits what it did to the committer. A panic, such as a failed assertion, fails
    /// this transaction alone.
    fn run(&mut self, past_row: Row, input: Input<S>) -> Result<Outcome<()>> {
        let run_and_submit = AssertUnwindSafe(|| {
            let (service, entry) = (self.service, &self.entry);
            let loaded = self.loaded.as_mut().expect("the execution was loaded");
            let step = Step { service, entity_id: &entry.entity_id, pin: &|| entry.clone(), past_row };
            let mut effects = step.run(loaded, input);
            if let Some(damage) = &loaded.damage
                && effects.edits.iter().any(Edit::claims_name)
            {
                // The damaged entity is in the way. The next step reloads, which forgets this one.
                effects = Effects { result: Err(damage.clone()), edits: Vec::new(), actions: Vec::new() };
            }

            service.host().cache.weigh(entry, loaded.bytes());
            entry.set_spent(loaded.is_spent());
            let write = entry.value.stream.write(&entry.entity_id, effects.edits);
            let receipt = service.node().committer.submit(&entry.value.stream, write, effects.actions);
            Outcome { result: effects.result, receipt }
        });
        catch_unwind(run_and_submit).map_err(|_| {
            // The state may be half changed, but nothing of it was submitted.
            *self.loaded = None;
            Error::Internal("the server hit a fault of its own; the call changed nothing".into())
        })
    }

    /// Drops the execution from memory, once its writes have landed.
    pub(super) async fn unload(&mut self) {
        // Before the watchers go, since one of them may be about to hear what it waits for.
        // Whether the writes succeeded does not matter: the next step reads the store.
        _ = self.flush().await;
        *self.loaded = None;
        self.service.host().cache.weigh(&self.entry, 0);
    }

    /// Removes an entity of a deleted namespace, or has it begin to remove itself.
    pub(super) async fn erase(&mut self, row_id: RowId) -> Result<()> {
        // If the namespace is not active here, the entity goes on in another cluster or namespace.
        // So this copy must tell nobody of its end.
        let drain = |tx: &mut Transaction<S>| {
            Ok(tx.is_active() && tx.execution.found().is_some_and(|entity| entity.drain(&tx.cx)))
        };
        let deletes_itself = self.step(Selector::RowId(row_id), drain).await?;
        if deletes_itself {
            return Ok(());
        }
        let (node, entity_id) = (self.node(), &self.entry.entity_id);
        let Some(record) = node.store.load(entity_id, &Selector::RowId(row_id)).await? else { return Ok(()) };
        *self.loaded = None;
        StepObserver::begin(&*node.world).on_erase(row_id);
        let projection = Projection::of(entity_id.kind, &record.state)?;
        let edit = deletion(Stored { record, projection, is_current: true });
        let write = self.stream().write(entity_id, vec![edit]);
        node.committer.submit(self.stream(), write, Vec::new()).wait().await
    }

    pub(super) async fn into_raw(mut self, access: RawAccess) -> Result<RawLock> {
        // A failure shows in the stream.
        _ = self.flush().await;
        if self.stream().has_failed() || access == RawAccess::Write {
            self.unload().await;
            self.stream().clear_failure();
        }
        match &mut *self.loaded {
            Some(loaded) => loaded.current_row.is_in_replication_queue = false,
            None => self.entry.set_spent(true),
        }
        let node = self.node().clone();
        node.cluster.require(self.entry.shard)?;
        let entity_id = self.entry.entity_id.clone();
        let stream = self.stream().clone();
        Ok(RawLock::new(node, entity_id, stream, Box::new((self.loaded, self.entry))))
    }

    fn node(&self) -> &'a Arc<Node> {
        self.service.node()
    }

    fn stream(&self) -> &Arc<WriteStream> {
        &self.entry.value.stream
    }

    fn loaded(&mut self) -> &mut Loaded<S> {
        self.loaded.as_mut().expect("the execution was loaded")
    }

    /// Waits until nothing of this execution is on its way to the store.
    async fn flush(&mut self) -> Result<()> {
        self.node().committer.submit(self.stream(), None, Vec::new()).wait().await
    }

    async fn reload(&mut self) -> Result<()> {
        *self.loaded = None;
        // A write that has failed is the usual reason to reload.
        _ = self.flush().await;
        self.stream().clear_failure();
        let (current, damage) = match self.load(&Selector::Current).await {
            Err(damage @ Error::Damaged(_)) => (None, Some(damage)),
            current => (current?, None),
        };
        let (restored, row) = current.unzip();
        let mut execution = Execution::default();
        match restored {
            Some(Restored::Entity(entity)) => execution.current = Some(entity),
            Some(Restored::Tombstone(tombstone)) => execution.tombstone = Some(tombstone),
            None => {}
        }
        self.loaded.insert(Loaded::new(execution, row.unwrap_or_default())).damage = damage;
        Ok(())
    }

    async fn load(&mut self, selector: &Selector) -> Result<Option<(Restored<S::Entity>, Row)>> {
        self.restore(selector).await.map_err(|error| error.about(&self.entry.entity_id))
    }

    async fn restore(&mut self, selector: &Selector) -> Result<Option<(Restored<S::Entity>, Row)>> {
        let Some(record) = self.node().store.load(&self.entry.entity_id, selector).await? else {
            return Ok(None);
        };
        if let Some(tombstone) = Tombstone::restore(&record.state)? {
            return Ok(Some((Restored::Tombstone(Arc::new(tombstone)), Row::of(&record))));
        }
        let mut entity = Box::new(S::Entity::restore(&record.state)?);
        entity.place(record.row_id);
        Ok(Some((Restored::Entity(entity), Row::of(&record))))
    }

    /// Points the execution at the entity that `selector` names. Gives its row, if it is a past one.
    async fn find(&mut self, selector: &Selector) -> Result<Row> {
        let Loaded { execution, current_row, has_written_past, past_requests, .. } = self.loaded();
        // A step that failed or was dropped after its search may have left a past entity.
        execution.past = None;
        let current = execution.current.as_deref();
        let names_current_row = current_row.has_id() && *selector == Selector::RowId(current_row.row_id);
        let is_current = current.is_some_and(|entity| {
            *selector == Selector::Current || names_current_row || entity.answers_to(selector)
        });
        execution.found = if is_current { Found::Current } else { Found::Nothing };
        execution.found_tombstone = execution
            .tombstone
            .clone()
            .filter(|tombstone| names_current_row || tombstone.answers_to(selector));
        if current.is_some_and(|entity| !entity.has_predecessor()) {
            *past_requests = PastRequests::none();
        }
        let is_request = match selector {
            Selector::Current | Selector::RowId(_) | Selector::Id(_) => false,
            Selector::Start(_) | Selector::Signal(_) | Selector::Update(_) | Selector::Operation(..) => true,
        };
        let may_be_past = if is_request {
            execution.is_name_used() && past_requests.may_include(selector)
        } else {
            *selector != Selector::Current
        };
        if is_current || execution.found_tombstone.is_some() || !may_be_past {
            return Ok(Row::default());
        }

        if *has_written_past {
            self.flush().await?;
            self.loaded().has_written_past = false;
        }
        let Some((restored, row)) = self.load(selector).await? else {
            if is_request {
                let (store, entity_id) = (&self.node().store, &self.entry.entity_id);
                let loaded = self.loaded.as_mut().expect("the execution was loaded");
                Box::pin(loaded.past_requests.count_lookup(store, entity_id)).await;
            }
            return Ok(Row::default());
        };
        let execution = &mut self.loaded().execution;
        match restored {
            Restored::Entity(entity) => {
                execution.past = Some(entity);
                execution.found = Found::Past;
            }
            Restored::Tombstone(tombstone) => execution.found_tombstone = Some(tombstone),
        }
        Ok(row)
    }
}
