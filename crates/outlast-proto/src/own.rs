//! Outlast's own methods, for what Temporal's API has no words for.

use prost::{Message, Name};

pub const PACKAGE: &str = "outlast.v1";

/// The gRPC path of the method that takes `Request`.
pub fn path<Request: Name>() -> String {
    format!("/{PACKAGE}.OutlastService/{}", Request::NAME.trim_end_matches("Request"))
}

/// Makes each of these messages the request of the method that it is named after.
#[macro_export]
macro_rules! own_requests {
    ($($request:ident),*) => {$(
        impl prost::Name for $request {
            const NAME: &str = stringify!($request);
            const PACKAGE: &str = $crate::own::PACKAGE;
        }
    )*};
}

own_requests!(ClusterStatusRequest, QueueCapsRequest, ReplicationStatusRequest, SurveyRequest);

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

#[derive(Clone, PartialEq, Message)]
pub struct ClusterStatusRequest {}

/// Rates are estimated from a sample of the last minute's steps, or of fewer on a busy node.
#[derive(Clone, PartialEq, Message)]
pub struct ClusterStatusResponse {
    #[prost(message, repeated, tag = 1)]
    pub nodes: Vec<NodeStatus>,
    /// The busiest, in order.
    #[prost(message, repeated, tag = 2)]
    pub shards: Vec<BusyShard>,
    /// Likewise.
    #[prost(message, repeated, tag = 3)]
    pub workflows: Vec<BusyWorkflow>,
}

#[derive(Clone, PartialEq, Message)]
pub struct NodeStatus {
    /// Where the other nodes reach it. Empty for a server that cannot have others.
    #[prost(string, tag = 1)]
    pub address: String,
    #[prost(string, tag = 2)]
    pub release: String,
    /// How many it has, for each of its roles.
    #[prost(btree_map = "string, uint32", tag = 3)]
    pub shards: std::collections::BTreeMap<String, u32>,
    #[prost(bool, tag = 4)]
    pub is_leaving: bool,
    /// Why it did not answer.
    #[prost(string, tag = 5)]
    pub error: String,
    #[prost(double, tag = 6)]
    pub steps_per_second: f64,
    /// Its values of the limits on which the nodes disagree.
    #[prost(btree_map = "string, uint64", tag = 20)]
    pub limits: std::collections::BTreeMap<String, u64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct BusyShard {
    #[prost(string, tag = 1)]
    pub role: String,
    #[prost(uint32, tag = 2)]
    pub number: u32,
    #[prost(string, tag = 3)]
    pub node: String,
    #[prost(double, tag = 4)]
    pub steps_per_second: f64,
}

#[derive(Clone, PartialEq, Message)]
pub struct BusyWorkflow {
    #[prost(string, tag = 1)]
    pub namespace: String,
    #[prost(string, tag = 2)]
    pub workflow_id: String,
    #[prost(uint32, tag = 3)]
    pub shard: u32,
    #[prost(double, tag = 4)]
    pub steps_per_second: f64,
}

/// Asks what Temporal's API does not tell, and an explanation needs.
#[derive(Clone, PartialEq, Message)]
pub struct SurveyRequest {
    #[prost(string, tag = 1)]
    pub namespace: String,
    /// Without it, only the queues that have been polled lately are listed, and the store is not read.
    #[prost(bool, tag = 2)]
    pub counts_work: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct SurveyResponse {
    /// By the server's clock.
    #[prost(message, optional, tag = 1)]
    pub now: Option<crate::api::Timestamp>,
    #[prost(int64, tag = 2)]
    pub history_events_max: i64,
    #[prost(int64, tag = 3)]
    pub history_bytes_max: i64,
    /// Without workers' sticky queues.
    #[prost(message, repeated, tag = 4)]
    pub queues: Vec<SurveyedQueue>,
}

#[derive(Clone, PartialEq, Message)]
pub struct SurveyedQueue {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(enumeration = "crate::api::TaskQueueType", tag = 2)]
    pub kind: i32,
    /// Since a poll was last open, if one was in the last five minutes. Zero while one is.
    #[prost(uint64, optional, tag = 3)]
    pub idle_ms: Option<u64>,
    #[prost(uint64, tag = 4)]
    pub backlog: u64,
    /// When the task that has waited longest became ready.
    #[prost(message, optional, tag = 5)]
    pub oldest: Option<crate::api::Timestamp>,
    /// Of activities.
    #[prost(uint64, tag = 6)]
    pub running: u64,
    #[prost(message, repeated, tag = 7)]
    pub poller_groups: Vec<SurveyedPollerGroup>,
    /// The versions to which tasks in its backlog are pinned.
    #[prost(message, repeated, tag = 8)]
    pub pins: Vec<crate::api::WorkerDeploymentVersion>,
}

/// The workers of one version, or of none, that have polled a queue in the last five minutes.
#[derive(Clone, PartialEq, Message)]
pub struct SurveyedPollerGroup {
    #[prost(message, optional, tag = 1)]
    pub version: Option<crate::api::WorkerDeploymentVersion>,
    #[prost(uint64, tag = 2)]
    pub idle_ms: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct ReplicationStatusRequest {
    #[prost(string, tag = 1)]
    pub namespace: String,
}

/// As the side that answers sees it.
#[derive(Clone, PartialEq, Message)]
pub struct ReplicationStatusResponse {
    #[prost(enumeration = "ReplicationRole", tag = 1)]
    pub replication_role: i32,
    /// The other cluster. Empty if the namespace is not replicated.
    #[prost(string, tag = 2)]
    pub peer: String,
    /// The standby has every change that is older than this.
    #[prost(uint64, tag = 3)]
    pub lag_ms: u64,
    /// The standby has yet to finish a full copy.
    #[prost(bool, tag = 4)]
    pub is_copying: bool,
    /// What holds replication up, if anything does.
    #[prost(string, tag = 5)]
    pub error: String,
    /// The namespaces that keep what only this side had.
    #[prost(string, repeated, tag = 6)]
    pub diverged: Vec<String>,
}

/// What one cluster's copy of a namespace is for. The numbers are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub enum ReplicationRole {
    Active = 0,
    /// It is the active cluster, but changes nothing, so that the standby can catch up.
    Handover = 1,
    Standby = 2,
    /// It keeps what another namespace lost in a failover, and never runs.
    Diverged = 3,
}
