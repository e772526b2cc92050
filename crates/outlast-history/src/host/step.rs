//! One step: load, apply, save, submit. Once loaded, it never awaits, so it cannot be half done.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use outlast_core::{
    Address, Alias, Context, Error, Family, Found, Key, Machine, NamespaceKey, Outline, Result, Time,
    Tombstone,
};
use outlast_store::{Edit, Write};
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::cache::{Entry, Evictable};
use super::commit::{Action, Lane, Receipt};
use super::saving::{Row, Rows, Saving};
use super::seized::{Seized, Stored, replacement};
use super::turn::{Turn, Watcher};
use super::{Service, Shared, Skipper};

/// A state's small values take several times their encoded size in memory. Past this size it is mostly payloads.
const SMALL_VALUES_BYTES: usize = 1 << 20;

pub struct Cell<S: Service> {
    lane: Arc<Lane>,
    loaded: Arc<Mutex<Option<Loaded<S>>>>,
}

impl<S: Service> Cell<S> {
    fn new(lane: Lane) -> Self {
        Self { lane: Arc::new(lane), loaded: Arc::default() }
    }
}

impl<S: Service> Evictable for Cell<S> {
    fn is_idle(&self) -> bool {
        self.lane.is_idle()
    }
}

struct Loaded<S: Service> {
    family: Family<S::Machine>,
    /// Of the current machine, or of the tombstone in its place.
    current: Row,
    live: S::Live,
    watchers: Vec<Watcher<S::Machine>>,
    /// Past machines are not cached, so their writes must land before they are read again.
    has_written_past: bool,
}

/// What a row of the store holds.
enum Restored<M> {
    Machine(M),
    Tombstone(Arc<Tombstone>),
}

/// A family's turn.
pub struct Held<'a, S: Service> {
    service: &'a Arc<S>,
    loaded: OwnedMutexGuard<Option<Loaded<S>>>,
    entry: Arc<Entry<Cell<S>>>,
}

/// A step's input. Its value travels apart, so that all kinds of step share one copy of the code.
type Input<'a, S> = &'a mut (dyn FnMut(&mut Turn<S>) -> Result<()> + Send);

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

impl<'a, S: Service> Held<'a, S> {
    pub(super) async fn new(service: &'a Arc<S>, address: Address) -> Self {
        let entry =
            service.host().cache.get(address, || Cell::new(service.host().shared.committer.new_lane()));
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
        self.entry.address.namespace
    }

    /// As [`Service::step`].
    pub async fn step<T: Send>(
        &mut self,
        alias: Alias,
        input: impl FnOnce(&mut Turn<S>) -> Result<T> + Send,
    ) -> Result<T> {
        self.apply(alias, input).await?.durable().await
    }

    /// As [`Self::step`], but gives up the turn before it waits for the commit.
    pub async fn last_step<T: Send>(
        mut self,
        alias: Alias,
        input: impl FnOnce(&mut Turn<S>) -> Result<T> + Send,
    ) -> Result<T> {
        let outcome = self.apply(alias, input).await?;
        drop(self);
        outcome.durable().await
    }

    /// What a step on `alias` would see. That may not be durable yet, so it can only help to choose a step.
    pub async fn peek(&mut self, alias: &Alias) -> Result<&Family<S::Machine>> {
        self.prepare(alias).await?;
        Ok(&self.loaded().family)
    }

    pub(super) async fn apply<T: Send>(
        &mut self,
        alias: Alias,
        input: impl FnOnce(&mut Turn<S>) -> Result<T> + Send,
    ) -> Result<Outcome<T>> {
        let past = self.prepare(&alias).await?;
        let (mut input, mut value) = (Some(input), None);
        let mut once =
            |turn: &mut Turn<S>| input.take().expect("it runs once")(turn).map(|it| value = Some(it));
        let Outcome { result, receipt } = self.run_guarded(past, &mut once)?;
        Ok(Outcome { result: result.map(|()| value.expect("the input has run")), receipt })
    }

    /// All of a step that may have to wait. Gives the row of the past machine that `alias` names.
    async fn prepare(&mut self, alias: &Alias) -> Result<Row> {
        let shared = self.shared();
        shared.committer.await_room().await;
        shared.cluster.require(self.entry.slot)?;
        if self.loaded.is_none() || self.entry.value.lane.has_failed.load(SeqCst) {
            Box::pin(self.reload()).await?;
        }
        let past = self.find(alias).await?;
        shared.keys.top_up(&*shared.store).await?;
        // The lease may have run out meanwhile, and another node have moved the family on.
        shared.cluster.require(self.entry.slot)?;
        shared.heat.note(&self.entry.address);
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

    /// Removes a machine of a deleted namespace, or has it begin to remove itself.
    pub(super) async fn erase(&mut self, key: Key) -> Result<()> {
        // One that rests has a twin that goes on, or a namespace that does, so it must tell nobody.
        let wind_up = |turn: &mut Turn<S>| {
            Ok(!turn.rests && turn.family.found().is_some_and(|machine| machine.wind_up(&turn.cx)))
        };
        if self.step(Alias::Key(key), wind_up).await? {
            return Ok(());
        }
        let Some(record) = self.shared().store.load(&self.entry.address, &Alias::Key(key)).await? else {
            return Ok(());
        };
        *self.loaded = None;
        self.shared().world.skipper().into_iter().for_each(|skipper| skipper.forget(key));
        let (version, outline) = (record.version, Outline::of(self.entry.address.kind, &record.state)?);
        let edits = vec![Edit {
            key,
            version,
            ..replacement(Some(Stored { record, outline, is_current: true }), None)
        }];
        let lane = &self.entry.value.lane;
        let write = Write { lane: lane.id, address: self.entry.address.clone(), edits };
        self.shared().committer.submit(lane, Some(write), Vec::new()).wait().await
    }

    /// With `forgets`, the store may be changed behind the cache's back.
    pub(super) async fn seize(mut self, forgets: bool) -> Result<Seized> {
        _ = self.settle().await;
        if self.entry.value.lane.has_failed.load(SeqCst) || forgets {
            self.forget().await;
            self.entry.value.lane.has_failed.store(false, SeqCst);
        }
        self.loaded.iter_mut().for_each(|loaded| loaded.current.is_in_feed = false);
        self.entry.is_spent.fetch_or(self.loaded.is_none(), SeqCst);
        let shared = self.shared().clone();
        shared.cluster.require(self.entry.slot)?;
        let (address, lane) = (self.entry.address.clone(), self.entry.value.lane.clone());
        let turn: Box<dyn Send> = Box::new((self.loaded, self.entry));
        Ok(Seized { shared, address, lane, _turn: turn.into() })
    }

    fn shared(&self) -> &'a Arc<Shared> {
        &self.service.host().shared
    }

    /// Waits until nothing of this family is on its way to the store.
    async fn settle(&mut self) -> Result<()> {
        self.shared().committer.submit(&self.entry.value.lane, None, Vec::new()).wait().await
    }

    async fn reload(&mut self) -> Result<()> {
        *self.loaded = None;
        _ = self.settle().await;
        self.entry.value.lane.has_failed.store(false, SeqCst);
        let (restored, current) = self.load(&Alias::Current).await?.unzip();
        let mut family = Family::default();
        match restored {
            Some(Restored::Machine(machine)) => family.current = Some(machine),
            Some(Restored::Tombstone(tombstone)) => family.tombstone = Some(tombstone),
            None => {}
        }
        *self.loaded = Some(Loaded {
            family,
            current: current.unwrap_or_default(),
            live: S::Live::default(),
            watchers: Vec::new(),
            has_written_past: false,
        });
        Ok(())
    }

    async fn load(&mut self, alias: &Alias) -> Result<Option<(Restored<S::Machine>, Row)>> {
        let Some(record) = self.shared().store.load(&self.entry.address, alias).await? else {
            return Ok(None);
        };
        if let Some(tombstone) = Tombstone::restore(&record.state)? {
            return Ok(Some((Restored::Tombstone(Arc::new(tombstone)), Row::of(&record))));
        }
        let mut machine = S::Machine::restore(&record.state)?;
        machine.place(record.key);
        Ok(Some((Restored::Machine(machine), Row::of(&record))))
    }

    fn loaded(&mut self) -> &mut Loaded<S> {
        self.loaded.as_mut().expect("the family was loaded")
    }

    /// Points the family at the machine that `alias` names. Gives its row, if it is a past one.
    async fn find(&mut self, alias: &Alias) -> Result<Row> {
        let Loaded { family, current: row, has_written_past, .. } = self.loaded();
        // A step that failed or was dropped after its search may have left one.
        family.past = None;
        let (current, is_its_key) = (family.current.as_ref(), *alias == Alias::Key(row.key));
        let is_current = current
            .is_some_and(|machine| *alias == Alias::Current || is_its_key || machine.answers_to(alias));
        family.found_tombstone = family.tombstone.clone().filter(|it| is_its_key || it.answers_to(alias));
        let may_be_past = match alias {
            Alias::Current => false,
            Alias::Key(_) | Alias::Id(_) => true,
            Alias::Start(_) | Alias::Signal(_) | Alias::Update(_) | Alias::Operation(..) => {
                family.tombstone.is_some() || current.is_some_and(Machine::has_predecessor)
            }
        };
        family.found = if is_current { Found::Current } else { Found::Nothing };
        if is_current || family.found_tombstone.is_some() || !may_be_past {
            return Ok(Row::default());
        }
        if *has_written_past {
            self.settle().await?;
            self.loaded().has_written_past = false;
        }
        let Some((restored, row)) = self.load(alias).await? else { return Ok(Row::default()) };
        let family = &mut self.loaded().family;
        match restored {
            Restored::Machine(machine) => (family.past, family.found) = (Some(machine), Found::Past),
            Restored::Tombstone(tombstone) => family.found_tombstone = Some(tombstone),
        }
        Ok(row)
    }

    fn run(&mut self, mut past: Row, input: Input<S>) -> Outcome<()> {
        let (service, shared, entry) = (self.service, self.shared(), &self.entry);
        let Loaded { family, current, live, watchers, has_written_past } =
            self.loaded.as_mut().expect("it was loaded");
        let (address, skipper) = (&entry.address, shared.world.skipper());
        let standstill = skipper.map(Skipper::begin_step);
        let now = family.members().map(|machine| machine.latest_time()).fold(shared.world.now(), Time::max);
        let mut cx = Context::new(
            now,
            shared.world.entropy(),
            shared.limits.clone(),
            shared.directory(),
            address.namespace,
        );
        cx.serving_since = *shared.serving_since.read();
        let pin = &|| entry.clone() as _;
        let (rests, is_fed) = (shared.rests(&cx.namespace), cx.namespace.replicated().is_some());
        let (actions, is_wake, is_import) = Default::default();
        let mut turn =
            Turn { cx, address, family, live, watchers, actions, pin, skipper, is_wake, rests, is_import };
        let result = input(&mut turn).and_then(|()| turn.vet());
        let mut saving = Saving { shared, address, now, is_fed, edits: Vec::new(), actions: Vec::new() };
        if result.is_ok() && !rests {
            S::Machine::conclude(turn.family, &turn.cx);
            let next_key = turn.family.next.as_mut().map(|next| {
                let key = shared.keys.take();
                next.place(key);
                key
            });
            service.conclude(&mut turn);
            turn.ask_watchers();
            for warning in turn.cx.take_warnings() {
                tracing::warn!(namespace = ?turn.cx.namespace.name(), id = ?address.name, "{warning}");
            }
            let tallies = turn.cx.take_tallies();
            if !tallies.is_empty() {
                let (shared, namespace) = (shared.clone(), turn.cx.namespace.clone());
                saving.actions.push(Box::new(move || shared.metrics.count(namespace.name(), &tallies)));
            }
            let Turn { cx, family, actions, is_wake, .. } = turn;
            let rows = Rows { current, past: &mut past, next_key };
            *has_written_past |= saving.save_family(family, rows, is_wake, &cx);
            saving.actions.extend(actions);
        } else {
            saving.actions = if result.is_ok() { turn.actions } else { Vec::new() };
            family.next = None;
            family.members().for_each(Machine::undo);
        }
        (family.past, family.found_tombstone) = (None, None);
        saving.actions.extend(standstill.map(|it| Box::new(move || drop(it)) as Action));
        let stored_bytes = if family.is_name_used() { current.whole_bytes + current.patch_bytes } else { 0 };
        let state_bytes = stored_bytes + 3 * stored_bytes.min(SMALL_VALUES_BYTES);
        let extra_bytes = family.current.as_ref().map_or(0, Machine::extra_bytes);
        service.host().cache.weigh(entry, size_of::<Loaded<S>>() + state_bytes + extra_bytes);
        entry.is_spent.store(family.current.as_ref().is_none_or(Machine::has_ended), SeqCst);

        let (Saving { edits, actions, .. }, lane) = (saving, &entry.value.lane);
        let write = (!edits.is_empty()).then(|| Write { lane: lane.id, address: address.clone(), edits });
        Outcome { result, receipt: shared.committer.submit(lane, write, actions) }
    }
}
