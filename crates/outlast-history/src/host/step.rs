//! One step: load, apply, save, submit. Once loaded, it never awaits, so it cannot be half done.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use outlast_core::{
    Context, Entity, EntityId, Error, Execution, Found, NamespaceKey, Projection, Result, RowId, Selector,
    Time, Tombstone,
};
use outlast_store::{Edit, Write};
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::cache::{Entry, Evictable};
use super::commit::{Action, Receipt, WriteStream};
use super::raw_lock::{RawLock, Stored, replacement};
use super::saving::{Row, Rows, Saving};
use super::transaction::{Transaction, Watcher};
use super::{Service, Shared, TimeSkippingClock};

/// A state's small values take several times their encoded size in memory. Past this size it is mostly payloads.
const SMALL_VALUES_BYTES: usize = 1 << 20;

pub struct Cell<S: Service> {
    stream: Arc<WriteStream>,
    loaded: Arc<Mutex<Option<Loaded<S>>>>,
}

impl<S: Service> Cell<S> {
    fn new(stream: WriteStream) -> Self {
        Self { stream: Arc::new(stream), loaded: Arc::default() }
    }
}

impl<S: Service> Evictable for Cell<S> {
    fn is_idle(&self) -> bool {
        self.stream.is_idle()
    }
}

struct Loaded<S: Service> {
    execution: Execution<S::Entity>,
    /// Of the current entity, or of the tombstone in its place.
    current: Row,
    live: S::Live,
    watchers: Vec<Watcher<S::Entity>>,
    /// Past entities are not cached, so their writes must land before they are read again.
    has_written_past: bool,
}

/// What a row of the store holds.
enum Restored<E> {
    Entity(E),
    Tombstone(Arc<Tombstone>),
}

/// An execution's turn.
pub struct EntityLock<'a, S: Service> {
    service: &'a Arc<S>,
    loaded: OwnedMutexGuard<Option<Loaded<S>>>,
    entry: Arc<Entry<Cell<S>>>,
}

/// A step's input. Its value travels apart, so that all kinds of step share one copy of the code.
type Input<'a, S> = &'a mut (dyn FnMut(&mut Transaction<S>) -> Result<()> + Send);

pub struct Outcome<T> {
    result: Result<T>,
    receipt: Receipt,
}

impl<T> Outcome<T> {
    /// Even a refusal waits: it may rest on a write that has yet to land.
    pub async fn durable(self) -> Result<T> {
        self.receipt.wait().await?;
        self.result
    }
}

impl<'a, S: Service> EntityLock<'a, S> {
    pub(super) async fn new(service: &'a Arc<S>, entity_id: EntityId) -> Self {
        let entry =
            service.host().cache.get(entity_id, || Cell::new(service.host().shared.committer.new_stream()));
        Self::of(service, entry).await
    }

    pub(super) async fn of(service: &'a Arc<S>, entry: Arc<Entry<Cell<S>>>) -> Self {
        Self { service, loaded: entry.value.loaded.clone().lock_owned().await, entry }
    }

    pub(super) async fn forget(&mut self) {
        // Before the watchers go, since one of them may be about to hear what it waits for.
        _ = self.settle().await;
        *self.loaded = None;
        self.service.host().cache.weigh(&self.entry, 0);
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

    /// As [`Self::step`], but gives up the turn before it waits for the commit.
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

    pub(super) async fn apply<T: Send>(
        &mut self,
        selector: Selector,
        input: impl FnOnce(&mut Transaction<S>) -> Result<T> + Send,
    ) -> Result<Outcome<T>> {
        let past = self.prepare(&selector).await?;
        let (mut input, mut value) = (Some(input), None);
        let mut once =
            |tx: &mut Transaction<S>| input.take().expect("it runs once")(tx).map(|it| value = Some(it));
        let Outcome { result, receipt } = self.run_guarded(past, &mut once)?;
        Ok(Outcome { result: result.map(|()| value.expect("the input has run")), receipt })
    }

    /// All of a step that may have to wait. Gives the row of the past entity that `selector` names.
    async fn prepare(&mut self, selector: &Selector) -> Result<Row> {
        let shared = self.shared();
        shared.committer.await_room().await;
        shared.cluster.require(self.entry.shard)?;
        if self.loaded.is_none() || self.entry.value.stream.has_failed.load(SeqCst) {
            Box::pin(self.reload()).await?;
        }
        let past = self.find(selector).await?;
        shared.row_ids.top_up(&*shared.store).await?;
        // The lease may have run out meanwhile, and another node have moved the execution on.
        shared.cluster.require(self.entry.shard)?;
        shared.hot_keys.note(&self.entry.entity_id);
        Ok(past)
    }

    fn run_guarded(&mut self, past: Row, input: Input<S>) -> Result<Outcome<()>> {
        let outcome = catch_unwind(AssertUnwindSafe(|| self.run(past, input)));
        outcome.map_err(|_| {
            // The state may be half changed, but nothing of it was submitted.
            *self.loaded = None;
            Error::Internal("the server hit a fault of its own; the call changed nothing".into())
        })
    }

    /// Removes an entity of a deleted namespace, or has it begin to remove itself.
    pub(super) async fn erase(&mut self, row_id: RowId) -> Result<()> {
        // One that rests has a twin that goes on, or a namespace that does, so it must tell nobody.
        let drain = |tx: &mut Transaction<S>| {
            Ok(!tx.is_inactive && tx.execution.found().is_some_and(|entity| entity.drain(&tx.cx)))
        };
        if self.step(Selector::RowId(row_id), drain).await? {
            return Ok(());
        }
        let Some(record) = self.shared().store.load(&self.entry.entity_id, &Selector::RowId(row_id)).await?
        else {
            return Ok(());
        };
        *self.loaded = None;
        self.shared()
            .world
            .skipping_clock()
            .into_iter()
            .for_each(|skipping_clock| skipping_clock.forget(row_id));
        let (version, projection) =
            (record.version, Projection::of(self.entry.entity_id.kind, &record.state)?);
        let edits = vec![Edit {
            row_id,
            version,
            ..replacement(Some(Stored { record, projection, is_current: true }), None)
        }];
        let stream = &self.entry.value.stream;
        let write = Write { stream: stream.id, entity_id: self.entry.entity_id.clone(), edits };
        self.shared().committer.submit(stream, Some(write), Vec::new()).wait().await
    }

    /// With `forgets`, the store may be changed behind the cache's back.
    pub(super) async fn lock_raw(mut self, forgets: bool) -> Result<RawLock> {
        _ = self.settle().await;
        if self.entry.value.stream.has_failed.load(SeqCst) || forgets {
            self.forget().await;
            self.entry.value.stream.has_failed.store(false, SeqCst);
        }
        self.loaded.iter_mut().for_each(|loaded| loaded.current.is_in_replication_queue = false);
        self.entry.is_spent.fetch_or(self.loaded.is_none(), SeqCst);
        let shared = self.shared().clone();
        shared.cluster.require(self.entry.shard)?;
        let (entity_id, stream) = (self.entry.entity_id.clone(), self.entry.value.stream.clone());
        let guard: Box<dyn Send> = Box::new((self.loaded, self.entry));
        Ok(RawLock { shared, entity_id, stream, _guard: guard.into() })
    }

    fn shared(&self) -> &'a Arc<Shared> {
        &self.service.host().shared
    }

    /// Waits until nothing of this execution is on its way to the store.
    async fn settle(&mut self) -> Result<()> {
        self.shared().committer.submit(&self.entry.value.stream, None, Vec::new()).wait().await
    }

    async fn reload(&mut self) -> Result<()> {
        *self.loaded = None;
        _ = self.settle().await;
        self.entry.value.stream.has_failed.store(false, SeqCst);
        let (restored, current) = self.load(&Selector::Current).await?.unzip();
        let mut execution = Execution::default();
        match restored {
            Some(Restored::Entity(entity)) => execution.current = Some(entity),
            Some(Restored::Tombstone(tombstone)) => execution.tombstone = Some(tombstone),
            None => {}
        }
        *self.loaded = Some(Loaded {
            execution,
            current: current.unwrap_or_default(),
            live: S::Live::default(),
            watchers: Vec::new(),
            has_written_past: false,
        });
        Ok(())
    }

    async fn load(&mut self, selector: &Selector) -> Result<Option<(Restored<S::Entity>, Row)>> {
        let Some(record) = self.shared().store.load(&self.entry.entity_id, selector).await? else {
            return Ok(None);
        };
        if let Some(tombstone) = Tombstone::restore(&record.state)? {
            return Ok(Some((Restored::Tombstone(Arc::new(tombstone)), Row::of(&record))));
        }
        let mut entity = S::Entity::restore(&record.state)?;
        entity.place(record.row_id);
        Ok(Some((Restored::Entity(entity), Row::of(&record))))
    }

    fn loaded(&mut self) -> &mut Loaded<S> {
        self.loaded.as_mut().expect("the family was loaded")
    }

    /// Points the execution at the entity that `selector` names. Gives its row, if it is a past one.
    async fn find(&mut self, selector: &Selector) -> Result<Row> {
        let Loaded { execution, current: row, has_written_past, .. } = self.loaded();
        // A step that failed or was dropped after its search may have left one.
        execution.past = None;
        let (current, is_its_row_id) = (execution.current.as_ref(), *selector == Selector::RowId(row.row_id));
        let is_current = current.is_some_and(|entity| {
            *selector == Selector::Current || is_its_row_id || entity.answers_to(selector)
        });
        execution.found_tombstone =
            execution.tombstone.clone().filter(|it| is_its_row_id || it.answers_to(selector));
        let may_be_past = match selector {
            Selector::Current => false,
            Selector::RowId(_) | Selector::Id(_) => true,
            Selector::Start(_) | Selector::Signal(_) | Selector::Update(_) | Selector::Operation(..) => {
                execution.tombstone.is_some() || current.is_some_and(Entity::has_predecessor)
            }
        };
        execution.found = if is_current { Found::Current } else { Found::Nothing };
        if is_current || execution.found_tombstone.is_some() || !may_be_past {
            return Ok(Row::default());
        }
        if *has_written_past {
            self.settle().await?;
            self.loaded().has_written_past = false;
        }
        let Some((restored, row)) = self.load(selector).await? else { return Ok(Row::default()) };
        let execution = &mut self.loaded().execution;
        match restored {
            Restored::Entity(entity) => (execution.past, execution.found) = (Some(entity), Found::Past),
            Restored::Tombstone(tombstone) => execution.found_tombstone = Some(tombstone),
        }
        Ok(row)
    }

    fn run(&mut self, mut past: Row, input: Input<S>) -> Outcome<()> {
        let (service, shared, entry) = (self.service, self.shared(), &self.entry);
        let Loaded { execution, current, live, watchers, has_written_past } =
            self.loaded.as_mut().expect("it was loaded");
        let (entity_id, skipping_clock) = (&entry.entity_id, shared.world.skipping_clock());
        let standstill = skipping_clock.map(TimeSkippingClock::begin_step);
        let now = execution.members().map(|entity| entity.latest_time()).fold(shared.world.now(), Time::max);
        let mut cx = Context::new(
            now,
            shared.world.entropy(),
            shared.limits.clone(),
            shared.registry(),
            entity_id.namespace,
        );
        cx.serving_since = *shared.serving_since.read();
        let pin = &|| entry.clone() as _;
        let (is_inactive, has_standby) =
            (shared.is_inactive(&cx.namespace), cx.namespace.replicated().is_some());
        let (actions, is_wake, is_import) = Default::default();
        let mut tx = Transaction {
            cx,
            entity_id,
            execution,
            live,
            watchers,
            actions,
            pin,
            skipping_clock,
            is_wake,
            is_inactive,
            is_import,
        };
        let result = input(&mut tx).and_then(|()| tx.vet());
        let mut saving =
            Saving { shared, entity_id, now, has_standby, edits: Vec::new(), actions: Vec::new() };
        if result.is_ok() && !is_inactive {
            S::Entity::conclude(tx.execution, &tx.cx);
            let next_row_id = tx.execution.next.as_mut().map(|next| {
                let row_id = shared.row_ids.take();
                next.place(row_id);
                row_id
            });
            service.conclude(&mut tx);
            tx.ask_watchers();
            for warning in tx.cx.take_warnings() {
                tracing::warn!(namespace = ?tx.cx.namespace.name(), id = ?entity_id.name, "{warning}");
            }
            let metric_events = tx.cx.take_metric_events();
            if !metric_events.is_empty() {
                let (shared, namespace) = (shared.clone(), tx.cx.namespace.clone());
                saving.actions.push(Box::new(move || shared.metrics.count(namespace.name(), &metric_events)));
            }
            let Transaction { cx, execution, actions, is_wake, .. } = tx;
            let rows = Rows { current, past: &mut past, next_row_id };
            *has_written_past |= saving.save_execution(execution, rows, is_wake, &cx);
            saving.actions.extend(actions);
        } else {
            saving.actions = if result.is_ok() { tx.actions } else { Vec::new() };
            execution.next = None;
            execution.members().for_each(Entity::undo);
        }
        (execution.past, execution.found_tombstone) = (None, None);
        saving.actions.extend(standstill.map(|it| Box::new(move || drop(it)) as Action));
        let stored_bytes =
            if execution.is_name_used() { current.whole_bytes + current.patch_bytes } else { 0 };
        let state_bytes = stored_bytes + 3 * stored_bytes.min(SMALL_VALUES_BYTES);
        let extra_bytes = execution.current.as_ref().map_or(0, Entity::extra_bytes);
        service.host().cache.weigh(entry, size_of::<Loaded<S>>() + state_bytes + extra_bytes);
        entry.is_spent.store(execution.current.as_ref().is_none_or(Entity::has_ended), SeqCst);

        let (Saving { edits, actions, .. }, stream) = (saving, &entry.value.stream);
        let write =
            (!edits.is_empty()).then(|| Write { stream: stream.id, entity_id: entity_id.clone(), edits });
        Outcome { result, receipt: shared.committer.submit(stream, write, actions) }
    }
}
