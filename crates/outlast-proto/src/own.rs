//! Outlast's own methods, for what Temporal's API has no words for.

use prost::{Message, Name};

pub const PACKAGE: &str = "outlast.v1";

/// The gRPC path of the method that takes `Request`.
pub fn path<Request: Name>() -> String {
    format!("/{PACKAGE}.OutlastService/{}", Request::NAME.trim_end_matches("Request"))
}

/// Changes the caps that it names, if any, and asks how they stand.
#[derive(Clone, PartialEq, Message)]
pub struct QueueCapsRequest {
    #[prost(string, tag = 1)]
    pub namespace: String,
    #[prost(string, tag = 2)]
    pub task_queue: String,
    /// Empty for the caps of every key that has none of its own.
    #[prost(string, tag = 3)]
    pub fairness_key: String,
    #[prost(message, optional, tag = 4)]
    pub activities: Option<Cap>,
    #[prost(message, optional, tag = 5)]
    pub workflows: Option<Cap>,
}

impl Name for QueueCapsRequest {
    const NAME: &str = "QueueCapsRequest";
    const PACKAGE: &str = PACKAGE;
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct Cap {
    /// Left out, the cap is removed.
    #[prost(uint32, optional, tag = 1)]
    pub running_max: Option<u32>,
}

#[derive(Clone, PartialEq, Message)]
pub struct QueueCapsResponse {
    #[prost(message, required, tag = 1)]
    pub activities: Caps,
    #[prost(message, required, tag = 2)]
    pub workflows: Caps,
}

#[derive(Clone, PartialEq, Message)]
pub struct Caps {
    #[prost(message, required, tag = 1)]
    pub whole_queue: Usage,
    #[prost(uint32, optional, tag = 2)]
    pub each_key: Option<u32>,
    /// The key that was asked about, or else those that have a cap of their own.
    #[prost(btree_map = "string, message", tag = 3)]
    pub keys: std::collections::BTreeMap<String, Usage>,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct Usage {
    #[prost(uint64, tag = 1)]
    pub running: u64,
    #[prost(uint32, optional, tag = 2)]
    pub running_max: Option<u32>,
}
