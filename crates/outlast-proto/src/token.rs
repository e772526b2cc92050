//! What callers hold as opaque bytes and send back.

use crate::api::WorkflowExecution;

include!(concat!(env!("OUT_DIR"), "/outlast.token.rs"));

impl TaskToken {
    /// No event schedules a standalone activity.
    pub fn is_standalone(&self) -> bool {
        self.kind() == TaskKind::Activity && self.scheduled_event_id == 0
    }

    pub fn execution(&self) -> WorkflowExecution {
        WorkflowExecution { workflow_id: self.workflow_id.clone(), run_id: self.run_id.clone() }
    }
}
