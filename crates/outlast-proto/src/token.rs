//! What callers hold as opaque bytes and send back.

use bytes::Bytes;
use prost::Message;

use crate::api::WorkflowExecution;

/// Names one start of one task.
#[derive(Clone, PartialEq, Message)]
pub struct TaskToken {
    #[prost(enumeration = "TaskKind", tag = 1)]
    pub kind: i32,
    #[prost(int64, tag = 2)]
    pub namespace: i64,
    /// Or the id of a standalone activity.
    #[prost(string, tag = 3)]
    pub workflow_id: String,
    #[prost(string, tag = 4)]
    pub run_id: String,
    #[prost(int64, tag = 5)]
    pub scheduled_event_id: i64,
    /// Random, so that it stays unique when a store is restored under running workers.
    #[prost(fixed64, tag = 6)]
    pub stamp: u64,
}

impl TaskToken {
    /// No event schedules a standalone activity.
    pub fn is_standalone(&self) -> bool {
        self.kind() == TaskKind::Activity && self.scheduled_event_id == 0
    }

    pub fn execution(&self) -> WorkflowExecution {
        WorkflowExecution { workflow_id: self.workflow_id.clone(), run_id: self.run_id.clone() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub enum TaskKind {
    Unknown = 0,
    Workflow = 1,
    Activity = 2,
    Query = 3,
    /// Its token has the task queue in place of a workflow id, and the endpoint in place of a run id.
    Nexus = 50,
}

/// A place in one run's history.
#[derive(Clone, PartialEq, Message)]
pub struct PageToken {
    #[prost(string, tag = 1)]
    pub run_id: String,
    #[prost(int64, tag = 2)]
    pub next_event_id: i64,
    /// Set for a workflow task, whose history must end where it did when the task started.
    #[prost(int64, optional, tag = 3)]
    pub end_event_id: Option<i64>,
    /// That task's own events, if they are not stored.
    #[prost(bytes = "bytes", tag = 4)]
    pub unwritten: Bytes,
    /// Where in an archived history to look for the next event.
    #[prost(uint64, tag = 5)]
    pub archive_offset: u64,
}
