//! Task queues: polling them and describing them.

use std::time::Duration;

use outlast_core::{Error, QueueId, Result, validate, wire_span};
use outlast_matching::Poll;
use outlast_proto::Spliced;
use outlast_proto::api::*;

use crate::call::Call;
use crate::routes::Routes;

const POLL_WAIT: Duration = Duration::from_secs(60);
const POLL_TIMEOUT_MIN: Duration = Duration::from_secs(2);

pub fn add(routes: &mut Routes) {
    routes.add(poll_workflow_task).add(poll_activity_task).add(shut_down_worker).add(describe);
}

fn queue_id(call: &Call, namespace: &str, kind: TaskQueueType, queue: Option<TaskQueue>) -> Result<QueueId> {
    let (namespace, name) = (call.key(namespace)?, queue.unwrap_or_default().name);
    validate::name(call.limits(), "task_queue.name", &name)?;
    Ok(QueueId { namespace, kind, name })
}

fn poll(
    call: &Call,
    queue: QueueId,
    identity: String,
    worker_key: String,
    is_versioned: bool,
) -> Result<Poll> {
    validate::length(call.limits(), "identity", &identity)?;
    validate::length(call.limits(), "worker_instance_key", &worker_key)?;
    if call.timeout.is_some_and(|timeout| timeout < POLL_TIMEOUT_MIN) {
        return Err(Error::Precondition(format!("a poll needs a deadline of at least {POLL_TIMEOUT_MIN:?}")));
    } else if is_versioned {
        // Serving it as unversioned would hand it workflows that it cannot replay.
        return Err(Error::Unimplemented("worker versioning is not implemented by Outlast".into()));
    }
    Ok(Poll { queue, identity, worker_key, now: call.shared().world.now(), until: call.long_poll(POLL_WAIT) })
}

/// The same fields say so in both kinds of poll.
macro_rules! is_versioned {
    ($request:ident) => {{
        #[expect(deprecated, reason = "workers still ask for versioning in the old way")]
        let old_way = $request.worker_version_capabilities.is_some_and(|version| version.use_versioning);
        old_way
            || $request
                .deployment_options
                .is_some_and(|it| it.worker_versioning_mode() == WorkerVersioningMode::Versioned)
    }};
}

async fn poll_workflow_task(
    call: Call,
    request: PollWorkflowTaskQueueRequest,
) -> Result<Spliced<PollWorkflowTaskQueueResponse>> {
    let queue = queue_id(&call, &request.namespace, TaskQueueType::Workflow, request.task_queue)?;
    let poll = poll(&call, queue, request.identity, request.worker_instance_key, is_versioned!(request))?;
    call.workflows().poll_workflow_task(poll).await
}

async fn poll_activity_task(
    call: Call,
    request: PollActivityTaskQueueRequest,
) -> Result<PollActivityTaskQueueResponse> {
    let queue = queue_id(&call, &request.namespace, TaskQueueType::Activity, request.task_queue)?;
    let poll = poll(&call, queue, request.identity, request.worker_instance_key, is_versioned!(request))?;
    call.workflows().poll_activity_task(poll).await
}

async fn shut_down_worker(call: Call, request: ShutdownWorkerRequest) -> Result<ShutdownWorkerResponse> {
    validate::length(call.limits(), "worker_instance_key", &request.worker_instance_key)?;
    let sticky = QueueId {
        namespace: call.key(&request.namespace)?,
        kind: TaskQueueType::Workflow,
        name: request.sticky_task_queue,
    };
    call.shared().matching.release_worker(&request.worker_instance_key, &sticky);
    Ok(Default::default())
}

#[expect(deprecated, reason = "the CLI asks in the enhanced mode")]
async fn describe(call: Call, request: DescribeTaskQueueRequest) -> Result<DescribeTaskQueueResponse> {
    let describe_kind = async |kind| {
        let queue = queue_id(&call, &request.namespace, kind, request.task_queue.clone())?;
        let now = call.shared().world.now();
        let pollers = call.shared().matching.pollers(&queue, now).into_iter();
        let pollers = pollers.map(|(identity, at)| PollerInfo {
            identity,
            last_access_time: at.wire(),
            ..Default::default()
        });
        let mut info = TaskQueueTypeInfo { pollers: pollers.collect(), stats: None };
        if request.report_stats || request.include_task_queue_status {
            let backlog = call.shared().store.backlog_size(&queue).await?;
            info.stats = Some(TaskQueueStats {
                approximate_backlog_count: backlog.count as i64,
                approximate_backlog_age: wire_span(now - backlog.oldest.unwrap_or(now)),
                ..Default::default()
            });
        }
        Result::<_>::Ok(info)
    };
    let mut response = DescribeTaskQueueResponse::default();
    if request.api_mode() == DescribeTaskQueueMode::Enhanced {
        let mut version = TaskQueueVersionInfo::default();
        let kinds = [TaskQueueType::Workflow, TaskQueueType::Activity].into_iter();
        for kind in kinds.filter(|kind| {
            request.task_queue_types.is_empty() || request.task_queue_types().any(|it| it == *kind)
        }) {
            version.types_info.insert(kind.into(), describe_kind(kind).await?);
        }
        response.versions_info.insert(String::new(), version);
    } else {
        let TaskQueueTypeInfo { pollers, stats } =
            describe_kind(request.task_queue_type().max(TaskQueueType::Workflow)).await?;
        let backlog_count_hint = stats.unwrap_or_default().approximate_backlog_count;
        response.task_queue_status = request
            .include_task_queue_status
            .then(|| TaskQueueStatus { backlog_count_hint, ..Default::default() });
        (response.pollers, response.stats) = (pollers, stats);
    }
    Ok(response)
}
