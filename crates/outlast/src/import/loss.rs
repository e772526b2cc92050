//! What an import cannot carry over, and so leaves behind only if it is told that it may.

use std::fmt;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use super::Import;
use super::ledger::Severity;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Loss {
    /// The task tokens of running activities. They end by id, or time out
    ActivityTokens,
    /// Archival, if the target has it turned off
    Archival,
    /// Batches that are running
    Batches,
    /// Assignments of runs to build ids
    BuildIds,
    /// The outcomes of Nexus operations and callbacks that are under way
    Nexus,
    /// Parents and children in namespaces that the target does not have
    OtherNamespaces,
    /// Limits of task queues that the target does not have
    QueueLimits,
    /// Workflow rules and bad binaries
    Rules,
    /// A schedule's buffered actions, or a last result that the source has deleted
    ScheduleState,
    /// Values that do not fit the type of their search attribute
    SearchAttributes,
    /// Standalone activities and Nexus operations that are open
    Standalone,
    /// Fields of events that this release does not know
    UnknownFields,
}

impl fmt::Display for Loss {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.to_possible_value().expect("none is hidden").get_name())
    }
}

impl Import {
    /// A loss stops a cut-over, unless it is accepted.
    pub(super) fn note_loss(&self, loss: Loss, subject: &str, text: &str) -> Result<()> {
        if self.accepted.contains(&loss) {
            self.ledger.note(Severity::Note, subject, text)
        } else {
            self.ledger.note_loss(loss, subject, text)
        }
    }

    /// For a loss within a history. A later pass would not read those events again, so they are not copied yet.
    pub(super) fn require_accepted(&self, loss: Loss, subject: &str, text: &str) -> Result<()> {
        ensure!(self.accepted.contains(&loss), "{text}; to copy it all the same, add --accept-loss {loss}");
        self.ledger.note(Severity::Note, subject, text)
    }
}
