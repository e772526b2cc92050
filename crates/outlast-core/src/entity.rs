//! What every entity has in common, and the forms in which its changes are stored.

use std::fmt;
use std::sync::Arc;

use crate::search::VisibilityRecord;
use crate::{
    ConcurrencyPermit, Context, EventId, Events, QueueId, Result, RunId, Task, Time, Tombstone, state,
};

/// A namespace as rows and tokens name it. It is random, so that a standby can use the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NamespaceKey(pub i64);

impl NamespaceKey {
    /// The key of what belongs to no namespace, such as the namespaces themselves.
    pub const ROOT: NamespaceKey = NamespaceKey(0);
}

/// Names one stored entity. Row ids rise, so fresh work stays on neighbouring pages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RowId(pub i64);

/// The kind of an entity. The numbers are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Kind(pub u8);

impl Kind {
    pub const NAMESPACE: Kind = Kind(1);
    pub const RUN: Kind = Kind(2);
    pub const SCHEDULE: Kind = Kind(3);
    pub const BATCH: Kind = Kind(4);
    /// A standalone activity.
    pub const ACTIVITY: Kind = Kind(7);
    /// The record that a workflow was cut over from another server.
    pub const CUT_OVER: Kind = Kind(12);
}

/// Names an [`Execution`]: for runs, a workflow id.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EntityId {
    pub namespace: NamespaceKey,
    pub kind: Kind,
    pub name: String,
}

/// As a report names it.
impl fmt::Display for EntityId {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let noun = match self.kind {
            Kind::NAMESPACE => "namespace",
            Kind::RUN => "workflow",
            Kind::SCHEDULE => "schedule",
            Kind::BATCH => "batch",
            Kind::ACTIVITY => "activity",
            _ => "record",
        };
        write!(out, "{noun} {:?}", self.name)
    }
}

/// Picks one entity of an execution.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Selector {
    Current,
    RowId(RowId),
    /// The entity with this run id.
    Id(String),
    /// The entity that took the start or reset with this request id.
    Start(String),
    /// The entity that took the signal with this request id.
    Signal(String),
    /// The run that knows the update with this id. A past run is found only if it continued as new.
    Update(String),
    /// The latest run that has yet to get the outcome of the Nexus operation with this event id and request id.
    Operation(EventId, String),
}

impl Selector {
    /// The run with this id, or the current run for [`RunId::NONE`].
    pub fn run(run_id: RunId) -> Self {
        if run_id.is_none() { Self::Current } else { Self::Id(run_id.into()) }
    }

    /// The id among an entity's aliases, or empty if there is none.
    pub fn id_among(aliases: &[Selector]) -> &str {
        let id = aliases.iter().find_map(|alias| match alias {
            Self::Id(id) => Some(id.as_str()),
            _ => None,
        });
        id.unwrap_or("")
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum State {
    Whole(Vec<u8>),
    /// Goes after what is stored already.
    Patch(Vec<u8>),
}

/// What a step did to one entity.
#[derive(Clone, Debug, PartialEq)]
pub struct Change {
    pub state: State,
    pub events: Vec<Events>,
    pub dequeued: Vec<Task>,
    pub enqueued: Vec<Task>,
    pub released: Vec<ConcurrencyPermit>,
    pub acquired: Vec<ConcurrencyPermit>,
    /// What lists are to show from now on. Left out, they show what they did.
    pub visibility: Option<VisibilityRecord>,
}

impl Change {
    /// The size of all in the change that can be large.
    pub fn bytes(&self) -> usize {
        let (State::Whole(state) | State::Patch(state)) = &self.state;
        let visibility =
            self.visibility.as_ref().map_or(0, |record| record.attributes.len() + record.summary.len());
        let tasks = (self.dequeued.len() + self.enqueued.len()) * size_of::<Task>();
        state.len() + visibility + tasks + self.events.iter().map(|batch| batch.bytes.len()).sum::<usize>()
    }
}

impl From<State> for Change {
    fn from(state: State) -> Self {
        Self {
            state,
            events: Vec::new(),
            dequeued: Vec::new(),
            enqueued: Vec::new(),
            released: Vec::new(),
            acquired: Vec::new(),
            visibility: None,
        }
    }
}

/// What has gone and what is new, given each thing as it was and as it is.
pub(crate) fn differences<T: PartialEq>(
    pairs: impl Iterator<Item = (Option<T>, Option<T>)>,
) -> (Vec<T>, Vec<T>) {
    let mut gone = Vec::new();
    let mut new = Vec::new();
    for (before, after) in pairs.filter(|(before, after)| before != after) {
        gone.extend(before);
        new.extend(after);
    }
    (gone, new)
}

/// What moves an entity on without time passing.
pub enum Work {
    /// A task that waits for a worker.
    Queued(QueueId),
    /// An activity that has been running since then.
    Attempt(Time),
    /// A running workflow task, or a message on its way.
    Other,
}

/// A state machine that the host caches, commits and wakes. It changes only in steps.
pub trait Entity: Sized + Send + 'static {
    const KIND: Kind;

    /// `state` is the last whole state, followed by every patch since.
    fn restore(state: &[u8]) -> Result<Self>;

    /// Tells the entity where it is stored: after `restore`, and before its first `save`.
    fn place(&mut self, _: RowId) {}

    /// Follows every step that succeeds, before its entities are saved.
    fn conclude(_: &mut Execution<Self>, _: &Context) {}

    /// Whether the step so far has changed the entity's stored state.
    fn is_changed(&mut self) -> bool;

    /// Ends a step. Returns nothing if the step changed nothing; a patch only if `may_patch`.
    fn save(&mut self, may_patch: bool) -> Option<Change>;

    /// Forgets all that the step did.
    fn undo(&mut self);

    /// When the entity next needs waking. Waking it early must be harmless.
    fn next_deadline(&self) -> Option<Time>;

    /// What a clock that skips must wait for.
    fn work(&self) -> Vec<Work> {
        Vec::new()
    }

    /// Whether the entity is only kept for the record.
    fn has_ended(&self) -> bool {
        false
    }

    /// Whether the entity is to leave the store, with its history, at the end of this step.
    fn is_deleted(&self) -> bool;

    /// What is to be kept in the entity's place, now that it is deleted.
    fn tombstone(&self, _: &Context) -> Option<Tombstone> {
        None
    }

    /// Called when the entity's namespace has been deleted. Returns whether the entity will see to its own deletion,
    /// as it must if it has tasks to withdraw or others to tell. Otherwise the host removes it as it is.
    fn drain(&mut self, _: &Context) -> bool {
        false
    }

    /// Whether the entity has been imported and waits for its cut-over. Until then only an import may change it.
    fn is_staged(&self) -> bool {
        false
    }

    /// Called after a forced failover, which may have lost messages between this entity and others.
    fn recover(&mut self, _: &Context) {}

    /// A step's `now` is never before this.
    fn latest_time(&self) -> Time {
        Time::default()
    }

    /// Tells the entity from the others of its execution, if it can have any.
    fn id(&self) -> &str {
        ""
    }

    /// The selectors that still find this entity once another has taken its place. Lists need an id.
    fn aliases(&self) -> Vec<Selector> {
        Vec::new()
    }

    fn answers_to(&self, _: &Selector) -> bool {
        false
    }

    /// Whether the entity took the place of another.
    fn has_predecessor(&self) -> bool {
        false
    }

    /// Roughly how much memory the entity takes. `stored_bytes` counts all its patches, of which memory holds only
    /// the latest values.
    fn memory_bytes(&mut self, stored_bytes: usize) -> usize {
        state::decoded_bytes(stored_bytes)
    }
}

/// The entities of one name that a step can see. They change in one commit.
///
/// Each is boxed, since an entity is kilobytes large and most places are empty.
pub struct Execution<E> {
    pub current: Option<Box<E>>,
    /// An earlier entity, if that is what the step's selector found, or what an import creates.
    pub past: Option<Box<E>>,
    /// An entity that the step creates, to take the place of `current`.
    pub next: Option<Box<E>>,
    pub found: Found,
    /// Stands in the place of `current`, which was deleted.
    pub tombstone: Option<Arc<Tombstone>>,
    /// What the step's selector found, if the entity that it names was deleted. `found` is then nothing.
    pub found_tombstone: Option<Arc<Tombstone>>,
}

/// Which entity of an [`Execution`] the step's selector names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Found {
    Nothing,
    Current,
    Past,
}

impl<E> Default for Execution<E> {
    fn default() -> Self {
        Self {
            current: None,
            past: None,
            next: None,
            found: Found::Nothing,
            tombstone: None,
            found_tombstone: None,
        }
    }
}

impl<E> Execution<E> {
    /// The entity that the step's selector names.
    pub fn found(&mut self) -> Option<&mut E> {
        match self.found {
            Found::Nothing => None,
            Found::Current => self.current.as_deref_mut(),
            Found::Past => self.past.as_deref_mut(),
        }
    }

    /// The entity that will be current when the step ends.
    pub fn newest(&mut self) -> Option<&mut E> {
        self.next.as_deref_mut().or(self.current.as_deref_mut())
    }

    /// Whether an entity that the step creates takes the place of another, or of a tombstone.
    pub fn is_name_used(&self) -> bool {
        self.current.is_some() || self.tombstone.is_some()
    }

    /// Oldest first.
    pub fn members(&mut self) -> impl Iterator<Item = &mut E> {
        [&mut self.past, &mut self.current, &mut self.next].into_iter().filter_map(Option::as_deref_mut)
    }
}
