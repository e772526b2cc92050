//! What callers hold as opaque bytes and send back.

use crate::api::WorkflowExecution;

include!(concat!(env!("OUT_DIR"), "/outlast.token.rs"));

impl TaskToken {
    pub fn execution(&self) -> WorkflowExecution {
        WorkflowExecution { workflow_id: self.workflow_id.clone(), run_id: self.run_id.clone() }
    }
}
