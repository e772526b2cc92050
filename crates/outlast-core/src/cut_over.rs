//! The record that a workflow was cut over from another server.
//!
//! The source's run stays open, so a later import would start it a second time. The record therefore outlives
//! the run, and goes only with its namespace. It is named after the workflow id, and so is on the run's shard.

pub use crate::schema::cut_over::MovedChain;
use crate::schema::cut_over::MovedChains;
use crate::state::{self, Part, Tracked};
use crate::{Change, Entity, Execution, Kind, Result, State, Time};

impl MovedChain {
    /// Whether `other` is the run that moved, or one that the source has started in its place since.
    pub fn covers(&self, other: &Self) -> bool {
        self.first_run_id == other.first_run_id && self.started_at <= other.started_at
    }
}

#[derive(Default)]
pub struct CutOverRecord {
    moved: Tracked<MovedChains>,
}

impl CutOverRecord {
    fn parts(&mut self) -> [&mut dyn Part; 1] {
        [&mut self.moved]
    }
}

impl Execution<CutOverRecord> {
    pub fn moved_chains(&self) -> Vec<MovedChain> {
        self.current.as_deref().map(|record| record.moved.chains.clone()).unwrap_or_default()
    }

    pub fn record(&mut self, chain: MovedChain) {
        let record = match &mut self.current {
            Some(record) => record,
            None => self.next.insert(Box::default()),
        };
        let chains = &mut record.moved.chains;
        chains.retain(|earlier| earlier.first_run_id != chain.first_run_id);
        chains.push(chain);
    }
}

impl Entity for CutOverRecord {
    const KIND: Kind = Kind::CUT_OVER;

    fn restore(bytes: &[u8]) -> Result<Self> {
        let mut record = Self::default();
        state::load(&mut record.parts(), bytes)?;
        Ok(record)
    }

    fn is_changed(&mut self) -> bool {
        self.moved.is_changed()
    }

    fn save(&mut self, _may_patch: bool) -> Option<Change> {
        self.is_changed().then(|| State::Whole(state::save_whole(&mut self.parts())).into())
    }

    fn undo(&mut self) {
        self.moved.undo();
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

#[cfg(test)]
mod tests {
    use super::CutOverRecord;
    use crate::schema::cut_over::StoredCutOverRecord;
    use crate::schema::testing::check_parts;

    #[test]
    fn the_schema_describes_every_stored_part() {
        check_parts!(CutOverRecord as StoredCutOverRecord {
            moved,
        });
    }
}
