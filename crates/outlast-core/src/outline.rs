//! A stored machine of any kind, as much of it as one must know to put its state in another store.

use outlast_proto::api::HistoryEvent;

use crate::batch::Batch;
use crate::cut_over::CutOverRecord;
use crate::run::{Fork, Run};
use crate::schedule::Schedule;
use crate::search::Listing;
use crate::standalone::Standalone;
use crate::{Alias, Change, Error, Kind, Machine, NamespaceKey, Result, Seat, State, Task, Time, Tombstone};

#[derive(Clone, Default)]
pub struct Outline {
    pub aliases: Vec<Alias>,
    pub deadline: Option<Time>,
    pub tasks: Vec<Task>,
    pub seats: Vec<Seat>,
    pub listing: Option<Listing>,
    pub last_event_id: i64,
    /// The events that wait for an id.
    pub buffered: Vec<HistoryEvent>,
    pub is_tombstone: bool,
    forks: Vec<Fork>,
}

impl Outline {
    pub fn of(kind: Kind, state: &[u8]) -> Result<Self> {
        if let Some(tombstone) = Tombstone::restore(state)? {
            let (aliases, deadline) = (tombstone.aliases(), Some(tombstone.expires_at));
            return Ok(Self { aliases, deadline, is_tombstone: true, ..Self::default() });
        }
        Ok(match kind {
            Kind::RUN => {
                let run = Run::restore(state)?;
                Self {
                    tasks: run.backlog(),
                    seats: run.seats(),
                    last_event_id: run.next_event_id() - 1,
                    buffered: run.buffered_events().cloned().collect(),
                    forks: run.forks().collect(),
                    ..Self::listed(&run, Listing::of_run(&run.info()))
                }
            }
            Kind::ACTIVITY => {
                let activity = Standalone::restore(state)?;
                let (tasks, seats) = (Vec::from_iter(activity.task()), Vec::from_iter(activity.seat()));
                Self { tasks, seats, ..Self::listed(&activity, activity.listing()) }
            }
            Kind::SCHEDULE => Schedule::restore(state).map(|it| Self::listed(&it, it.listing()))?,
            Kind::BATCH => Batch::restore(state).map(|it| Self::listed(&it, it.listing()))?,
            Kind::CUT_OVER => CutOverRecord::restore(state).map(|_| Self::default())?,
            Kind(other) => {
                return Err(Error::damaged(format!("no machine of a namespace has the kind {other}")));
            }
        })
    }

    fn listed(machine: &impl Machine, listing: Listing) -> Self {
        let (aliases, deadline) = (machine.aliases(), machine.next_deadline());
        Self { aliases, deadline, listing: Some(listing), ..Self::default() }
    }

    /// Tells it from the others of its family, on any cluster. It is empty for a kind that has no others.
    pub fn id(&self) -> &str {
        Alias::id_among(&self.aliases)
    }

    /// Whether its history is the beginning of the other's.
    pub fn leads_to(&self, later: &Self) -> bool {
        let is_shared = |fork: &&Fork| fork.first_event_id <= self.last_event_id;
        self.last_event_id <= later.last_event_id
            && self.forks.iter().filter(is_shared).eq(later.forks.iter().filter(is_shared))
    }

    /// The state for another namespace, in which it will never move. So its buffered events join its history.
    pub fn set_aside(kind: Kind, state: &[u8], namespace: NamespaceKey) -> Result<Change> {
        let change = match kind {
            Kind::RUN => Run::restore(state)?.set_aside(namespace),
            Kind::ACTIVITY => Standalone::restore(state)?.set_aside(namespace),
            _ => None,
        };
        Ok(change.unwrap_or_else(|| State::Whole(state.to_vec()).into()))
    }
}
