//! The record that a workflow was cut over from another server.
//!
//! The source's run stays open, so a later import would start it a second time. The record therefore outlives
//! the run, and goes only with its namespace. It has the name of the workflow id, and so the same shard as the run.

use prost::Message;

use crate::state::{self, Part, Tracked};
use crate::{Change, Entity, Execution, Kind, Result, State, Time};

/// A chain of runs that was open when it was cut over.
#[derive(Clone, PartialEq, Message)]
pub struct MovedChain {
    #[prost(string, tag = 1)]
    pub first_run_id: String,
    /// When the run that was open had started, by the source's clock.
    #[prost(message, required, tag = 2)]
    pub started_at: Time,
}

impl MovedChain {
    /// Whether `other` is the run that moved, or one that the source has started in its place since.
    pub fn covers(&self, other: &Self) -> bool {
        self.first_run_id == other.first_run_id && self.started_at <= other.started_at
    }
}

#[derive(Clone, PartialEq, Message)]
struct Chains(#[prost(message, repeated, tag = 1)] Vec<MovedChain>);

#[derive(Default)]
pub struct CutOverRecord(Tracked<Chains>);

impl Execution<CutOverRecord> {
    pub fn moved_chains(&self) -> Vec<MovedChain> {
        self.current.as_ref().map(|record| record.0.0.clone()).unwrap_or_default()
    }

    pub fn record(&mut self, chain: MovedChain) {
        let record = match &mut self.current {
            Some(record) => record,
            None => self.next.insert(CutOverRecord::default()),
        };
        let Chains(chains) = &mut *record.0;
        chains.retain(|earlier| earlier.first_run_id != chain.first_run_id);
        chains.push(chain);
    }
}

impl Entity for CutOverRecord {
    const KIND: Kind = Kind::CUT_OVER;

    fn restore(bytes: &[u8]) -> Result<Self> {
        let mut record = Self::default();
        state::load(&mut [&mut record.0], bytes)?;
        Ok(record)
    }

    fn is_changed(&mut self) -> bool {
        self.0.is_changed()
    }

    fn save(&mut self, _: bool) -> Option<Change> {
        self.0.is_changed().then(|| State::Whole(state::save(&mut [&mut self.0], true)).into())
    }

    fn undo(&mut self) {
        self.0.undo();
    }

    fn next_deadline(&self) -> Option<Time> {
        None
    }

    fn has_ended(&self) -> bool {
        true
    }

    fn is_deleted(&self) -> bool {
        false
    }
}
