//! What a store would hold of one run. Every save is checked as `outlast check` would check it.

use outlast_core::run::{Rebuild, Run};
use outlast_core::search::VisibilityRecord;
use outlast_core::{Entity, OwnedRunId, RunId, Selector, State};
use outlast_proto::api::{HistoryEvent, WorkflowExecutionInfo};

use super::lines;

#[derive(Default)]
pub struct StoredRun {
    pub run_id: OwnedRunId,
    pub history: Vec<HistoryEvent>,
    /// The selectors that find the run once another has taken its place.
    pub aliases: Vec<Selector>,
    state: Vec<u8>,
    visibility: Option<VisibilityRecord>,
    /// As of the latest visibility record.
    transition_count: i64,
}

impl StoredRun {
    pub fn new(run_id: RunId) -> Self {
        Self { run_id: run_id.to_owned(), ..Self::default() }
    }

    pub fn load(&self) -> Run {
        Run::restore(&self.state).unwrap()
    }

    /// Stores what a step did to the run, and prints the new events.
    pub fn save(&mut self, run: &mut Run, output: &mut Vec<String>) {
        let may_patch = !self.state.is_empty();
        let Some(change) = run.save(may_patch) else { return };
        match change.state {
            State::Whole(bytes) => self.state = bytes,
            State::Patch(bytes) => self.state.extend(bytes),
        }
        for event in change.events.iter().flat_map(|batch| batch.decode().unwrap()) {
            output.push(lines::of_event(&event));
            self.history.push(event);
        }
        if change.visibility.is_some() {
            self.visibility = change.visibility;
            self.transition_count = run.info().state_transition_count;
        }
        self.check();
    }

    fn check(&self) {
        let run = self.load();
        // A step that leaves out the visibility record must not have changed it. The exception is the count of
        // transitions: lists keep the count at the close, while a closed run still steps to empty its outbox.
        let info = WorkflowExecutionInfo { state_transition_count: self.transition_count, ..run.info() };
        assert_eq!(self.visibility, Some(VisibilityRecord::of_run(&info)));
        let mut rebuild = Rebuild::of(&run);
        rebuild.replay(self.history.clone()).unwrap();
        assert_eq!(rebuild.differences(), [""; 0]);
    }
}
