//! Counts of what a worker has done.

/// A snapshot from [`RunningWorker::metrics`](super::RunningWorker::metrics).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Metrics {
    /// Workflow tasks whose completion the server took.
    pub workflow_tasks_completed: u64,
    /// Workflow tasks that failed here or were refused there.
    pub workflow_tasks_failed: u64,
    /// Tasks and queries that found their run in memory.
    pub cache_hits: u64,
    /// Tasks and queries that had to replay. A run's first task is neither a hit nor a miss.
    pub cache_misses: u64,
    /// Runs that were dropped to make room.
    pub cache_evictions: u64,
    /// Runs in memory now.
    pub cached_workflows: u64,
    /// Attempts at activities, local or not, that succeeded.
    pub activities_completed: u64,
    /// Attempts that failed, timed out or were cancelled.
    pub activities_failed: u64,
    /// Heartbeats that were sent, after throttling.
    pub heartbeats_sent: u64,
    /// Polls that failed even after retries.
    pub poll_errors: u64,
}

impl Metrics {
    /// The share of lookups that needed no replay, once there has been one.
    pub fn cache_hit_rate(&self) -> Option<f64> {
        let lookups = self.cache_hits + self.cache_misses;
        (lookups > 0).then(|| self.cache_hits as f64 / lookups as f64)
    }
}
