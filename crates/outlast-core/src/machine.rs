//! What every state machine has in common, and the forms in which its changes are stored.

use std::sync::Arc;

use crate::search::Listing;
use crate::{Context, Events, QueueId, Result, Seat, Task, Time, Tombstone};

/// A namespace as rows and tokens name it. It is random, so that a standby can use the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NamespaceKey(pub i64);

impl NamespaceKey {
    /// Holds what belongs to no namespace, such as the namespaces themselves.
    pub const ROOT: NamespaceKey = NamespaceKey(0);
}

/// Names one stored machine. Keys rise, so fresh work stays on neighbouring pages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(pub i64);

/// The kind of a machine. The numbers are stored.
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

/// Names a [`Family`]: for runs, a workflow id.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address {
    pub namespace: NamespaceKey,
    pub kind: Kind,
    pub name: String,
}

/// Picks one machine of a family.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Alias {
    Current,
    Key(Key),
    Id(String),
    /// The one that took the start or reset with this request id.
    Start(String),
    /// The one that took the signal with this request id.
    Signal(String),
    /// The run that knows the update with this id. A past run is found only if it continued as new.
    Update(String),
    /// The latest run that has yet to get the outcome of the Nexus operation with this event id and request id.
    Operation(i64, String),
}

impl Alias {
    /// In the API, an empty run id means the current run.
    pub fn run(run_id: &str) -> Self {
        if run_id.is_empty() { Self::Current } else { Self::Id(run_id.to_owned()) }
    }

    /// Empty if there is none.
    pub fn id_among(aliases: &[Alias]) -> &str {
        aliases
            .iter()
            .find_map(|alias| if let Self::Id(id) = alias { Some(&**id) } else { None })
            .unwrap_or("")
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum State {
    Whole(Vec<u8>),
    /// Goes after what is stored already.
    Patch(Vec<u8>),
}

/// What a step did to one machine.
#[derive(Clone, Debug, PartialEq)]
pub struct Change {
    pub state: State,
    pub events: Vec<Events>,
    pub dequeued: Vec<Task>,
    pub enqueued: Vec<Task>,
    pub vacated: Vec<Seat>,
    pub seated: Vec<Seat>,
    /// What lists are to show from now on. Left out, they show what they did.
    pub listing: Option<Listing>,
}

impl Change {
    /// Of all in it that can be large.
    pub fn bytes(&self) -> usize {
        let (State::Whole(state) | State::Patch(state)) = &self.state;
        let listing = self.listing.as_ref().map_or(0, |it| it.attributes.len() + it.summary.len());
        let tasks = (self.dequeued.len() + self.enqueued.len()) * size_of::<Task>();
        state.len() + listing + tasks + self.events.iter().map(|batch| batch.bytes.len()).sum::<usize>()
    }
}

impl From<State> for Change {
    fn from(state: State) -> Self {
        let (events, dequeued, enqueued, vacated, seated) = Default::default();
        Self { state, events, dequeued, enqueued, vacated, seated, listing: None }
    }
}

/// What has gone and what is new, given each thing as it was and as it is.
pub(crate) fn differences<T: PartialEq>(
    pairs: impl Iterator<Item = (Option<T>, Option<T>)>,
) -> (Vec<T>, Vec<T>) {
    let (mut gone, mut new) = (Vec::new(), Vec::new());
    for (before, after) in pairs.filter(|(before, after)| before != after) {
        gone.extend(before);
        new.extend(after);
    }
    (gone, new)
}

/// What moves a machine on without time passing.
pub enum Work {
    /// A task that waits for a worker.
    Queued(QueueId),
    /// An activity that has been running since then.
    Attempt(Time),
    /// A running workflow task, or a message on its way.
    Other,
}

pub trait Machine: Sized + Send + 'static {
    const KIND: Kind;

    /// `state` is the last whole state, followed by every patch since.
    fn restore(state: &[u8]) -> Result<Self>;

    /// Learns where it is stored: after `restore`, and before its first `save`.
    fn place(&mut self, _: Key) {}

    /// Follows every step that succeeds, before its machines are saved.
    fn conclude(_: &mut Family<Self>, _: &Context) {}

    /// Whether the step so far has changed what is stored of it.
    fn is_changed(&mut self) -> bool;

    /// Ends a step. Returns nothing if the step changed nothing; a patch only if `may_patch`.
    fn save(&mut self, may_patch: bool) -> Option<Change>;

    /// Forgets all that the step did.
    fn undo(&mut self);

    /// When the machine next needs waking. Waking it early must be harmless.
    fn next_deadline(&self) -> Option<Time>;

    /// What a clock that skips must wait for.
    fn work(&self) -> Vec<Work> {
        Vec::new()
    }

    /// Whether it is only kept for the record.
    fn has_ended(&self) -> bool {
        false
    }

    /// Whether the machine is to leave the store, with its history, at the end of this step.
    fn is_deleted(&self) -> bool;

    /// What is to be kept in its place, now that it is deleted.
    fn tombstone(&self, _: &Context) -> Option<Tombstone> {
        None
    }

    /// Its namespace has been deleted. Returns whether it will see to its own deletion, as it must
    /// if it has tasks to withdraw or others to tell. Otherwise it is removed as it is.
    fn wind_up(&mut self, _: &Context) -> bool {
        false
    }

    /// It has been imported, and until the cut-over nothing else may change it.
    fn is_dormant(&self) -> bool {
        false
    }

    /// After a forced failover, other machines may have lost what it has told them, or heard from them.
    fn recover(&mut self, _: &Context) {}

    /// A step's `now` is never before this.
    fn latest_time(&self) -> Time {
        Time::default()
    }

    /// Tells it from the others of its family, if it can have any.
    fn id(&self) -> &str {
        ""
    }

    /// The aliases that still find this machine once another has taken its place. Lists need an id.
    fn aliases(&self) -> Vec<Alias> {
        Vec::new()
    }

    fn answers_to(&self, _: &Alias) -> bool {
        false
    }

    /// Whether it took the place of another.
    fn has_predecessor(&self) -> bool {
        false
    }

    /// Memory held beyond what its stored state suggests.
    fn extra_bytes(&self) -> usize {
        0
    }
}

/// The machines of one name that a step can see. They change in one commit.
pub struct Family<M> {
    pub current: Option<M>,
    /// An earlier one, if that is what the step's alias found, or what an import creates.
    pub past: Option<M>,
    /// One that the step creates, to take the place of `current`.
    pub next: Option<M>,
    pub found: Found,
    /// Stands in the place of `current`, which was deleted.
    pub tombstone: Option<Arc<Tombstone>>,
    /// What the step's alias found, if the machine that it names was deleted. `found` is then nothing.
    pub found_tombstone: Option<Arc<Tombstone>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Found {
    Nothing,
    Current,
    Past,
}

impl<M> Default for Family<M> {
    fn default() -> Self {
        let (current, past, next, tombstone, found_tombstone) = Default::default();
        Self { current, past, next, found: Found::Nothing, tombstone, found_tombstone }
    }
}

impl<M> Family<M> {
    /// The machine that the step's alias names.
    pub fn found(&mut self) -> Option<&mut M> {
        match self.found {
            Found::Nothing => None,
            Found::Current => self.current.as_mut(),
            Found::Past => self.past.as_mut(),
        }
    }

    /// The machine that will be current when the step ends.
    pub fn newest(&mut self) -> Option<&mut M> {
        self.next.as_mut().or(self.current.as_mut())
    }

    /// Whether a machine that the step creates takes the place of another, or of a tombstone.
    pub fn is_name_used(&self) -> bool {
        self.current.is_some() || self.tombstone.is_some()
    }

    /// Oldest first.
    pub fn members(&mut self) -> impl Iterator<Item = &mut M> {
        [&mut self.past, &mut self.current, &mut self.next].into_iter().flatten()
    }
}
