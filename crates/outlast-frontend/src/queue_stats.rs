//! The size, age and rates of a task queue's backlog, as Temporal's API gives them.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use outlast_core::deployment::VersionId;
use outlast_core::queue::PRIORITY_LEVELS;
use outlast_core::{QueueId, Result, wire_span};
use outlast_history::Node;
use outlast_matching::RATE_PERIOD;
use outlast_proto::api::TaskQueueStats;

pub struct QueueStats {
    pub total: TaskQueueStats,
    /// Of each priority level that is in use.
    pub by_priority_level: HashMap<i32, TaskQueueStats>,
}

/// Of a queue that this node owns: all of it, or `only` what one version serves.
pub async fn queue_stats(node: &Node, queue: &QueueId, only: Option<VersionId>) -> Result<QueueStats> {
    let now = node.world.now();
    let status = node.matching.status(queue, only, now);
    let version_queues =
        node.registry.snapshot().by_key(queue.namespace).map(|it| it.deployments().version_queues(queue));
    let mut sizes = Vec::new();
    for (version_queue, version_id) in version_queues.unwrap_or_default() {
        if only.is_none_or(|only| only == version_id) {
            let version_queue = queue.clone().in_version_queue(version_queue);
            sizes.extend(node.matching.backlog_size(&version_queue, now).await?);
        }
    }

    let stats_of = |levels: RangeInclusive<i32>| {
        let sizes = || sizes.iter().filter(|size| levels.contains(&size.priority_level));
        let rates = || (1..).zip(status.rates).filter(|(level, _)| levels.contains(level));
        let count = sizes().map(|size| size.count).sum::<u64>();
        let oldest = sizes().map(|size| size.oldest).min().unwrap_or(now);
        let metered_add_rate = rates().map(|(_, (added, _))| added).sum::<f64>();
        // A queue that nobody polls is not metered, but then all that was added is still there.
        let counted_add_rate =
            sizes().map(|size| size.recent_count).sum::<u64>() as f64 / RATE_PERIOD.as_secs_f64();
        TaskQueueStats {
            approximate_backlog_count: count as i64,
            approximate_backlog_age: wire_span(now - oldest),
            tasks_add_rate: metered_add_rate.max(counted_add_rate) as f32,
            tasks_dispatch_rate: rates().map(|(_, (_, dispatched))| dispatched).sum::<f64>() as f32,
            rate_limiting_active: status.is_throttled && count > 0,
        }
    };
    let is_used = |stats: &TaskQueueStats| stats.approximate_backlog_count > 0 || stats.tasks_add_rate > 0.0;
    let by_priority_level = (1..=PRIORITY_LEVELS).map(|level| (level, stats_of(level..=level)));
    Ok(QueueStats {
        total: stats_of(1..=PRIORITY_LEVELS),
        by_priority_level: by_priority_level.filter(|(_, stats)| is_used(stats)).collect(),
    })
}
