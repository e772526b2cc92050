//! Describing task queues, and setting their limits.

use std::collections::BTreeSet;

use outlast_core::namespace::Namespace;
use outlast_core::queue::{Policy, WHOLE_QUEUE};
use outlast_core::{Context, QueueId, Result, require, validate};
use outlast_matching::UNLIMITED_RATE;
use outlast_proto::api::describe_task_queue_response::EffectiveRateLimit;
use outlast_proto::api::*;
use outlast_proto::own::{Caps, QueueCapsRequest, QueueCapsResponse, Usage};

use crate::call::Call;
use crate::method::{Access, Class, Field, Meaning, Standby, Waits};
use crate::queue_stats::{QueueStats, queue_stats};
use crate::routes::Routes;
use crate::routing::Routing;

/// In one description, since each adds an entry to the answer.
const BUILD_IDS_MAX: usize = 10_000;

/// To set either cap is to intervene.
const CAPS_FIELDS: &[Field] =
    &[(Meaning::Namespace, &[1]), (Meaning::Subject, &[2]), (Meaning::Change, &[4]), (Meaning::Change, &[5])];

const BY_QUEUE: Routing = Routing::TaskQueue(&[2, 1]);
const BY_NAMESPACE: Routing = Routing::Registration(&[1]);

#[rustfmt::skip]
pub fn declare(routes: &mut Routes) {
    routes.add(describe, BY_QUEUE, Access::Read, Class::Other, Waits::Never, Standby::PreferActive);
    routes.add(list_partitions, Routing::AnyNode, Access::Read, Class::Bulky, Waits::Never, Standby::PreferCopy);
    routes.add(configure, BY_NAMESPACE, Access::Intervene, Class::Other, Waits::Never, Standby::Forward);
    // Only a call that sets a cap needs the namespace's registration.
    routes
        .add(caps, Routing::FoundByHandler, Access::Read, Class::Other, Waits::Never, Standby::PreferActive)
        .with_fields(CAPS_FIELDS);
}

#[expect(deprecated, reason = "the CLI asks in the enhanced mode")]
async fn describe(call: Call, request: DescribeTaskQueueRequest) -> Result<DescribeTaskQueueResponse> {
    if request.api_mode() != DescribeTaskQueueMode::Enhanced {
        let kind = match request.task_queue_type() {
            TaskQueueType::Unspecified => TaskQueueType::Workflow,
            kind => kind,
        };
        return describe_kind(&call, &request, kind).await;
    }
    // This mode knows only the deprecated versioning by build id. By that, the whole queue is unversioned.
    let mut unversioned = TaskQueueVersionInfo::default();
    let mut unused = TaskQueueVersionInfo::default();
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
        call.queue_id(&request.namespace, kind, request.task_queue.clone().unwrap_or_default().name)?;
    call.node().cluster.require(queue.shard())?;
    let namespace = call.namespace(&request.namespace)?;
    let policy = namespace.policy(&queue);
    let status = call.node().matching.status(&queue, None, call.node().world.now());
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
        let QueueStats { total, by_priority_level } = queue_stats(call.node(), &queue, None).await?;
        response.task_queue_status = request.include_task_queue_status.then(|| TaskQueueStatus {
            backlog_count_hint: total.approximate_backlog_count,
            rate_per_second: rate.map_or(UNLIMITED_RATE, |(rate, _)| rate),
            ..Default::default()
        });
        response.stats = Some(total);
        response.stats_by_priority_key = by_priority_level;
    }
    Ok(response)
}

/// A queue has no partitions, so it is shown as its only one.
async fn list_partitions(
    call: Call,
    request: ListTaskQueuePartitionsRequest,
) -> Result<ListTaskQueuePartitionsResponse> {
    let name = request.task_queue.unwrap_or_default().name;
    let queue = call.queue_id(&request.namespace, TaskQueueType::Workflow, name)?;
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
    let name = request.namespace.clone();
    let kind = validate::known("task_queue_type", request.task_queue_type)?;
    let queue = call.queue_id(&name, kind, request.task_queue.clone())?;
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
    let activity_queue = call.queue_id(&name, TaskQueueType::Activity, task_queue)?;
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
    let [activity_policy, workflow_policy] = if activities.is_some() || workflows.is_some() {
        call.engine().namespaces.edit(&name, edit).await?
    } else {
        // An edit would be announced to every node.
        let namespace = call.namespace(&name)?;
        [&activity_queue, &workflow_queue].map(|queue| namespace.policy(queue))
    };

    let mut scopes = BTreeSet::from([WHOLE_QUEUE.to_owned(), key.clone()]);
    if key.is_empty() {
        scopes.extend(activity_policy.caps.keys().chain(workflow_policy.caps.keys()).cloned());
    }
    Ok(QueueCapsResponse {
        activities: usage(&call, &activity_queue, &activity_policy, &scopes).await?,
        workflows: usage(&call, &workflow_queue, &workflow_policy, &scopes).await?,
    })
}

/// The cap of each scope, and how many permits it has taken.
async fn usage(call: &Call, queue: &QueueId, policy: &Policy, scopes: &BTreeSet<String>) -> Result<Caps> {
    let taken = call.dispatcher().permits_taken(queue, scopes.iter().cloned().collect()).await?;
    let mut caps = Caps { each_key: policy.default_cap, ..Caps::default() };
    for (scope, running) in scopes.iter().zip(taken) {
        let usage = Usage { running, running_max: policy.cap(scope) };
        if scope == WHOLE_QUEUE {
            caps.whole_queue = usage;
        } else {
            caps.keys.insert(scope.clone(), usage);
        }
    }
    Ok(caps)
}
