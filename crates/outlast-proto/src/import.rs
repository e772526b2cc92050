//! The methods through which `outlast import` fills a namespace.

use prost::Message;

use crate::api::*;

crate::own_requests!(ImportNamespaceRequest, ImportRunRequest, ImportScheduleRequest);

/// Among the `TemporalPauseInfo` of every run that waits for a cut-over.
pub const WAITING: &str = "Import:waiting";

#[derive(Clone, PartialEq, Message)]
pub struct ImportNamespaceRequest {
    #[prost(string, tag = 1)]
    pub namespace: String,
    /// An id by which imported histories know the namespace.
    #[prost(string, tag = 2)]
    pub former_id: String,
}

/// Does what it has the fields for, in their order. With none of them, it only asks how the run stands.
#[derive(Clone, PartialEq, Message)]
pub struct ImportRunRequest {
    #[prost(string, tag = 1)]
    pub namespace: String,
    #[prost(message, required, tag = 2)]
    pub execution: WorkflowExecution,
    /// Deletes what was imported of the run, and does nothing else.
    #[prost(bool, tag = 3)]
    pub discards: bool,
    /// Counts with a run's first events.
    #[prost(enumeration = "Standing", tag = 4)]
    pub standing: i32,
    /// For its `TemporalPauseInfo`, so that a later pass can find it.
    #[prost(string, repeated, tag = 5)]
    pub tags: Vec<String>,
    /// Those that it has already are skipped.
    #[prost(message, repeated, tag = 6)]
    pub events: Vec<HistoryEvent>,
    /// The source's, as of the last event. It has what history does not record.
    #[prost(message, optional, tag = 7)]
    pub description: Option<DescribeWorkflowExecutionResponse>,
    /// Lets it run. It goes with no events or description.
    #[prost(bool, tag = 8)]
    pub releases: bool,
    /// Of its chain. A chain that has been cut over does not take the runs that the source goes on to start.
    #[prost(string, tag = 9)]
    pub first_run_id: String,
    /// Tells those runs from the earlier ones of the chain.
    #[prost(message, optional, tag = 10)]
    pub start_time: Option<Timestamp>,
}

/// Among the runs of its workflow id, at the source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub enum Standing {
    Past = 0,
    /// It has closed, and no other has begun since.
    Latest = 1,
    Open = 2,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct ImportRunResponse {
    /// Zero if the run is not here.
    #[prost(int64, tag = 1)]
    pub last_event_id: i64,
    /// It waits for no cut-over, so an import leaves it alone.
    #[prost(bool, tag = 2)]
    pub is_live: bool,
    /// Another run is the current one of its workflow id.
    #[prost(bool, tag = 3)]
    pub is_past: bool,
    /// It has closed, and all of it is here.
    #[prost(bool, tag = 4)]
    pub is_complete: bool,
    /// It has a workflow task running or a message under way, so its history is about to grow.
    #[prost(bool, tag = 5)]
    pub is_unsettled: bool,
    /// Beside `is_live`: it was cut over before, and has since been deleted or replaced.
    #[prost(bool, tag = 6)]
    pub has_ended: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct ImportScheduleRequest {
    #[prost(string, tag = 1)]
    pub namespace: String,
    #[prost(string, tag = 2)]
    pub schedule_id: String,
    /// Left out, what was imported of the schedule is deleted.
    #[prost(message, optional, tag = 3)]
    pub description: Option<DescribeScheduleResponse>,
    #[prost(bool, tag = 4)]
    pub releases: bool,
    /// These two are passed to the next workflow that the schedule starts.
    #[prost(message, optional, tag = 5)]
    pub last_completion_result: Option<Payloads>,
    #[prost(message, optional, tag = 6)]
    pub continued_failure: Option<Failure>,
    /// Changes nothing. It goes with an empty description, which a server that does not know this field refuses.
    #[prost(bool, tag = 7)]
    pub only_asks: bool,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct ImportScheduleResponse {
    /// A schedule of that id waits for no cut-over, and was left alone.
    #[prost(bool, tag = 1)]
    pub was_live: bool,
}
