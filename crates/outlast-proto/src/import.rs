//! The methods through which `outlast import` fills a namespace.

pub use crate::v1::{
    ImportNamespaceRequest, ImportRunRequest, ImportRunResponse, ImportScheduleRequest,
    ImportScheduleResponse, Standing,
};

crate::own_requests!(ImportNamespaceRequest, ImportRunRequest, ImportScheduleRequest);

/// Among the `TemporalPauseInfo` of every run that waits for a cut-over.
pub const WAITING: &str = "Import:waiting";
