//! Describing task queues, and setting their limits.

use std::collections::BTreeSet;

use outlast_core::deployment::VersionId;
use outlast_core::namespace::Namespace;
use outlast_core::queue::{PRIORITY_LEVELS, WHOLE_QUEUE};
use outlast_core::{Context, QueueId, Result, require, validate, wire_span};
use outlast_history::Node;
use outlast_matching::{RATE_PERIOD, UNLIMITED_RATE};
use outlast_proto::api::describe_task_queue_response::EffectiveRateLimit;
use outlast_proto::api::*;
use outlast_proto::own::{Caps, QueueCapsRequest, QueueCapsResponse, Usage};

use crate::call::Call;
use crate::routes::Routes;

/// In one description, since each adds an entry to the answer.
const BUILD_IDS_MAX: usize = 10_000;

pub fn add(routes: &mut Routes) {
    routes.add(describe).add(list_partitions).add(configure).add(caps);
}

pub fn queue_id(call: &Call, namespace: &str, kind: TaskQueueType, name: String) -> Result<QueueId> {
    let namespace = call.key(namespace)?;
    validate::queue_name(call.limits(), "task_queue.name", &name)?;
    Ok(QueueId { namespace, kind, name })
}

#[expect(deprecated, reason = "the CLI asks in the enhanced mode")]
async fn describe(call: Call, request: DescribeTaskQueueRequest) -> Result<DescribeTaskQueueResponse> {
    if request.api_mode() != DescribeTaskQueueMode::Enhanced {
        return describe_kind(&call, &request, request.task_queue_type().max(TaskQueueType::Workflow)).await;
    }
    // This mode knows only the deprecated versioning by build id. By that, the whole queue is unversioned.
    let (mut unversioned, mut unused) = (TaskQueueVersionInfo::default(), TaskQueueVersionInfo::default());
    let mut kinds = BTreeSet::from_iter(request.task_queue_types());
    kinds.remove(&TaskQueueType::Unspecified);
    if kinds.is_empty() {
        kinds.extend([TaskQueueType::Workflow, TaskQueueType::Activity]);
    }
    for kind in kinds {
        let DescribeTaskQueueResponse { pollers, stats, .. } = describe_kind(&call, &request, kind).await?;
        let no_tasks = stats.is_some().then(TaskQueueStats::default);
        unused.types_info.insert(kind.into(), TaskQueueTypeInfo { pollers: Vec::new(), stats: no_tasks });
        unversioned.types_info.insert(kind.into(), TaskQueueTypeInfo { pollers, stats });
    }
    if request.report_task_reachability {
        unversioned.task_reachability = BuildIdTaskReachability::Reachable.into();
    }

    let selection =
        request.versions.unwrap_or(TaskQueueVersionSelection { unversioned: true, ..Default::default() });
    require!(selection.build_ids.len() <= BUILD_IDS_MAX, "versions.build_ids has more than {BUILD_IDS_MAX}");
    let mut response = DescribeTaskQueueResponse::default();
    response.versions_info.extend(selection.build_ids.into_iter().map(|build_id| (build_id, unused.clone())));
    if selection.unversioned || selection.all_active || response.versions_info.contains_key("") {
        response.versions_info.insert(String::new(), unversioned);
    }
    Ok(response)
}

#[expect(deprecated, reason = "older clients ask for the status")]
async fn describe_kind(
    call: &Call,
    request: &DescribeTaskQueueRequest,
    kind: TaskQueueType,
) -> Result<DescribeTaskQueueResponse> {
    let queue =
        queue_id(call, &request.namespace, kind, request.task_queue.clone().unwrap_or_default().name)?;
    call.node().cluster.require(queue.shard())?;
    let namespace = call.namespace(&request.namespace)?;
    let (policy, now) = (namespace.policy(&queue), call.node().world.now());
    let status = call.node().matching.status(&queue, None, now);
    let rate = policy.rate().map(|rate| (rate, RateLimitSource::Api));
    let rate = rate.or(status.worker_rate.map(|rate| (rate, RateLimitSource::Worker)));
    let mut response = DescribeTaskQueueResponse {
        pollers: status.pollers,
        versioning_info: namespace.deployments().route(kind, &queue.name).map(|route| route.info.clone()),
        effective_rate_limit: rate.map(|(rate, source)| EffectiveRateLimit {
            requests_per_second: rate as f32,
            rate_limit_source: source.into(),
        }),
        config: request.report_config.then_some(policy.config),
        ..Default::default()
    };
    if request.report_stats || request.include_task_queue_status {
        let (total, by_priority_level) = stats(call.node(), &queue, None).await?;
        response.task_queue_status = request.include_task_queue_status.then(|| TaskQueueStatus {
            backlog_count_hint: total.approximate_backlog_count,
            rate_per_second: rate.map_or(UNLIMITED_RATE, |(rate, _)| rate),
            ..Default::default()
        });
        (response.stats, response.stats_by_priority_key) =
            (Some(total), by_priority_level.into_iter().collect());
    }
    Ok(response)
}

/// Of all priority levels together, and of each that is in use. It may be confined to what one version serves.
pub async fn stats(
    node: &Node,
    queue: &QueueId,
    only: Option<VersionId>,
) -> Result<(TaskQueueStats, Vec<(i32, TaskQueueStats)>)> {
    let (now, mut sizes) = (node.world.now(), Vec::new());
    let status = node.matching.status(queue, only, now);
    let version_queues =
        node.registry.snapshot().by_key(queue.namespace).map(|it| it.deployments().version_queues(queue));
    for (version_queue, version_id) in version_queues.unwrap_or_default() {
        if only.is_none_or(|only| only == version_id) {
            sizes.extend(
                node.matching.backlog_size(&queue.clone().in_version_queue(version_queue), now).await?,
            );
        }
    }
    let of = |priority_levels: std::ops::RangeInclusive<i32>| {
        let sizes = || sizes.iter().filter(|size| priority_levels.contains(&size.priority_level));
        let rates = || {
            (1..)
                .zip(status.rates)
                .filter(|(priority_level, _)| priority_levels.contains(priority_level))
                .map(|(_, rates)| rates)
        };
        // A queue that nobody polls is not metered, but then all that was added is still there.
        let still_there =
            sizes().map(|size| size.recent_count).sum::<u64>() as f64 / RATE_PERIOD.as_secs_f64();
        let count = sizes().map(|size| size.count).sum::<u64>();
        TaskQueueStats {
            approximate_backlog_count: count as i64,
            approximate_backlog_age: wire_span(now - sizes().map(|size| size.oldest).min().unwrap_or(now)),
            tasks_add_rate: rates().map(|(added, _)| added).sum::<f64>().max(still_there) as f32,
            tasks_dispatch_rate: rates().map(|(_, dispatched)| dispatched).sum::<f64>() as f32,
            rate_limiting_active: status.is_throttled && count > 0,
        }
    };
    let by_priority_level =
        (1..=PRIORITY_LEVELS).map(|priority_level| (priority_level, of(priority_level..=priority_level)));
    let is_used = |stats: &TaskQueueStats| stats.approximate_backlog_count > 0 || stats.tasks_add_rate > 0.0;
    Ok((of(1..=PRIORITY_LEVELS), by_priority_level.filter(|(_, stats)| is_used(stats)).collect()))
}

/// A queue is all in one piece.
async fn list_partitions(
    call: Call,
    request: ListTaskQueuePartitionsRequest,
) -> Result<ListTaskQueuePartitionsResponse> {
    let name = request.task_queue.unwrap_or_default().name;
    let queue = queue_id(&call, &request.namespace, TaskQueueType::Workflow, name)?;
    let partitions = vec![TaskQueuePartitionMetadata { key: queue.name, ..Default::default() }];
    Ok(ListTaskQueuePartitionsResponse {
        activity_task_queue_partitions: partitions.clone(),
        workflow_task_queue_partitions: partitions,
    })
}

async fn configure(
    call: Call,
    request: UpdateTaskQueueConfigRequest,
) -> Result<UpdateTaskQueueConfigResponse> {
    let (name, kind) =
        (request.namespace.clone(), validate::known("task_queue_type", request.task_queue_type)?);
    let queue = queue_id(&call, &name, kind, request.task_queue.clone())?;
    require!(kind != TaskQueueType::Unspecified, "task_queue_type is not set");
    let edit = |cx: &Context, namespace: &mut Namespace| {
        let mut policy = namespace.policy(&queue);
        policy.configure(cx, request)?;
        namespace.set_policy(policy.clone())?;
        Ok(UpdateTaskQueueConfigResponse { config: Some(policy.config) })
    };
    call.engine().namespaces.edit(&name, edit).await
}

async fn caps(call: Call, request: QueueCapsRequest) -> Result<QueueCapsResponse> {
    let QueueCapsRequest { namespace: name, task_queue, fairness_key: key, activities, workflows } = request;
    validate::fairness_key("fairness_key", &key)?;
    let activity_queue = queue_id(&call, &name, TaskQueueType::Activity, task_queue)?;
    let workflow_queue = QueueId { kind: TaskQueueType::Workflow, ..activity_queue.clone() };
    let edit = |_: &Context, namespace: &mut Namespace| {
        for (queue, cap) in [(&activity_queue, activities), (&workflow_queue, workflows)] {
            let Some(cap) = cap else { continue };
            let mut policy = namespace.policy(queue);
            policy.set_cap(&key, cap.running_max);
            namespace.set_policy(policy)?;
        }
        Ok([&activity_queue, &workflow_queue].map(|queue| namespace.policy(queue)))
    };
    let policies = match activities.or(workflows) {
        Some(_) => call.engine().namespaces.edit(&name, edit).await?,
        // An edit would be announced to every node.
        None => call
            .namespace(&name)
            .map(|it| [&activity_queue, &workflow_queue].map(|queue| it.policy(queue)))?,
    };

    let mut keys = BTreeSet::from([WHOLE_QUEUE.to_owned(), key.clone()]);
    keys.extend(policies.iter().filter(|_| key.is_empty()).flat_map(|policy| policy.caps.keys().cloned()));
    let mut response = QueueCapsResponse::default();
    let kinds = [(activity_queue, &mut response.activities), (workflow_queue, &mut response.workflows)];
    for ((queue, Caps { whole_queue, each_key, keys: usages }), policy) in kinds.into_iter().zip(policies) {
        let taken = call.dispatcher().permits_taken(&queue, keys.iter().cloned().collect()).await?;
        let usage =
            |(key, running): (&String, u64)| (key.clone(), Usage { running, running_max: policy.cap(key) });
        usages.extend(keys.iter().zip(taken).map(usage));
        (*whole_queue, *each_key) = (usages.remove(WHOLE_QUEUE).unwrap_or_default(), policy.default_cap);
    }
    Ok(response)
}
