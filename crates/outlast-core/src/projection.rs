//! What follows from the stored state of an entity of any kind: all that is needed to put it in another store.

use outlast_proto::api::HistoryEvent;

use crate::batch::Batch;
use crate::cut_over::CutOverRecord;
use crate::run::{Fork, Run};
use crate::schedule::Schedule;
use crate::search::VisibilityRecord;
use crate::standalone::Standalone;
use crate::{
    Change, ConcurrencyPermit, Entity, Error, EventId, Kind, NamespaceKey, Result, Selector, State, Task,
    Time, Tombstone,
};

#[derive(Clone, Default)]
pub struct Projection {
    pub aliases: Vec<Selector>,
    pub deadline: Option<Time>,
    pub tasks: Vec<Task>,
    pub permits: Vec<ConcurrencyPermit>,
    pub visibility: Option<VisibilityRecord>,
    pub last_event_id: EventId,
    /// The events that wait for an id.
    pub buffered: Vec<HistoryEvent>,
    pub is_tombstone: bool,
    forks: Vec<Fork>,
}

impl Projection {
    pub fn of(kind: Kind, state: &[u8]) -> Result<Self> {
        if let Some(tombstone) = Tombstone::restore(state)? {
            let aliases = tombstone.aliases();
            let deadline = Some(tombstone.expires_at);
            return Ok(Self { aliases, deadline, is_tombstone: true, ..Self::default() });
        }
        Ok(match kind {
            Kind::RUN => {
                let run = Run::restore(state)?;
                Self {
                    tasks: run.backlog(),
                    permits: run.permits(),
                    last_event_id: run.last_event_id(),
                    buffered: run.buffered_events().cloned().collect(),
                    forks: run.forks().collect(),
                    ..Self::listed(&run, run.visibility())
                }
            }
            Kind::ACTIVITY => {
                let activity = Standalone::restore(state)?;
                let tasks = Vec::from_iter(activity.task());
                let permits = Vec::from_iter(activity.permit());
                Self { tasks, permits, ..Self::listed(&activity, activity.visibility()) }
            }
            Kind::SCHEDULE => {
                let schedule = Schedule::restore(state)?;
                Self::listed(&schedule, schedule.visibility())
            }
            Kind::BATCH => {
                let batch = Batch::restore(state)?;
                Self::listed(&batch, batch.visibility())
            }
            Kind::CUT_OVER => {
                // Nothing follows from the record, but damage must still be found.
                CutOverRecord::restore(state)?;
                Self::default()
            }
            Kind(other) => {
                return Err(Error::damaged(format!("no entity of a namespace has the kind {other}")));
            }
        })
    }

    fn listed(entity: &impl Entity, visibility: VisibilityRecord) -> Self {
        let aliases = entity.aliases();
        let deadline = entity.next_deadline();
        Self { aliases, deadline, visibility: Some(visibility), ..Self::default() }
    }

    /// Tells the entity from the others of its execution, on any cluster. It is empty for a kind that has no others.
    pub fn id(&self) -> &str {
        Selector::id_among(&self.aliases)
    }

    /// Whether this entity's history is the beginning of `later`'s.
    pub fn leads_to(&self, later: &Self) -> bool {
        let is_shared = |fork: &&Fork| EventId(fork.first_event_id) <= self.last_event_id;
        self.last_event_id <= later.last_event_id
            && self.forks.iter().filter(is_shared).eq(later.forks.iter().filter(is_shared))
    }

    /// The state as a diverged namespace is to store it. A run never moves there, so its buffered events join its
    /// history.
    pub fn set_aside(kind: Kind, state: &[u8], namespace: NamespaceKey) -> Result<Change> {
        let change = match kind {
            Kind::RUN => Run::restore(state)?.set_aside(namespace),
            Kind::ACTIVITY => Standalone::restore(state)?.set_aside(namespace),
            _ => None,
        };
        Ok(change.unwrap_or_else(|| State::Whole(state.to_vec()).into()))
    }
}
