//! Requests other than signals that must take effect once, such as a cancel request.
//!
//! The run that such a request changes keeps its id beside those of signals. So a copy that is sent again is
//! known even after the workflow id has passed to another run.

use super::{Run, signal_selector};
use crate::{Entity, Execution, Result, RunId, Selector};

pub struct Once<'a> {
    /// Empty if the request has no id.
    key: String,
    run_id: RunId<'a>,
}

impl<'a> Once<'a> {
    /// With no `run_id`, the request is for the current run.
    pub fn new(method: &str, request_id: &str, run_id: RunId<'a>) -> Self {
        let key = if request_id.is_empty() { String::new() } else { format!("{method}:{request_id}") };
        Self { key, run_id }
    }

    pub fn selector(&self) -> Selector {
        signal_selector(self.run_id, &self.key)
    }

    /// Acts, unless an earlier copy has. Gives nothing if there is no run. The step's selector is [`Self::selector`].
    pub fn apply(
        &self,
        execution: &mut Execution<Run>,
        act: impl FnOnce(&mut Run) -> Result<()>,
    ) -> Option<Result<()>> {
        if execution.deleted_run_took(&self.key) {
            return Some(Ok(()));
        }
        let run = execution.signal_target(self.run_id).ok()?;
        if run.signals.contains(&self.key) {
            return Some(Ok(()));
        }
        let result = act(run);
        // A request that changed nothing has no effect to repeat, and there may be any number of those.
        if result.is_ok() && run.is_changed() && !self.key.is_empty() {
            run.remember_request(&self.key);
        }
        Some(result)
    }
}
