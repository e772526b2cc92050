//! Polling task queues, and ceasing to.

use std::time::Duration;

use outlast_core::{Error, QueueId, Result, require, validate};
use outlast_matching::Poll;
use outlast_proto::Spliced;
use outlast_proto::api::*;

use super::queues::queue_id;
use super::workers;
use crate::call::Call;
use crate::routes::Routes;

const POLL_WAIT: Duration = Duration::from_secs(60);
const POLL_TIMEOUT_MIN: Duration = Duration::from_secs(2);

pub fn add(routes: &mut Routes) {
    routes.add(poll_workflow_task).add(poll_activity_task).add(poll_nexus_task).add(shut_down_worker);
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
    let (now, until) = (call.shared().world.now(), call.long_poll(POLL_WAIT));
    Ok(Poll { queue, identity, worker_key, rate: None, now, until })
}

/// The same fields say so in every kind of poll.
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
    let queue = queue_id(
        &call,
        &request.namespace,
        TaskQueueType::Workflow,
        request.task_queue.unwrap_or_default().name,
    )?;
    let poll = poll(&call, queue, request.identity, request.worker_instance_key, is_versioned!(request))?;
    call.workflows().poll_workflow_task(poll).await
}

async fn poll_activity_task(
    call: Call,
    request: PollActivityTaskQueueRequest,
) -> Result<PollActivityTaskQueueResponse> {
    let queue = queue_id(
        &call,
        &request.namespace,
        TaskQueueType::Activity,
        request.task_queue.unwrap_or_default().name,
    )?;
    let poll = poll(&call, queue, request.identity, request.worker_instance_key, is_versioned!(request))?;
    let rate = request.task_queue_metadata.and_then(|metadata| metadata.max_tasks_per_second);
    require!(rate.is_none_or(|rate| rate >= 0.0), "max_tasks_per_second is negative or not a number");
    call.workflows().poll_activity_task(Poll { rate: rate.filter(|rate| rate.is_finite()), ..poll }).await
}

/// Nothing makes Nexus tasks. But a worker that has a Nexus handler would hang if its polls were refused.
async fn poll_nexus_task(
    call: Call,
    request: PollNexusTaskQueueRequest,
) -> Result<PollNexusTaskQueueResponse> {
    let queue = queue_id(
        &call,
        &request.namespace,
        TaskQueueType::Nexus,
        request.task_queue.unwrap_or_default().name,
    )?;
    // A heartbeat that rides along is not worth failing its call for.
    _ = workers::record(&call, queue.namespace, &request.worker_heartbeat);
    let poll = poll(&call, queue, request.identity, request.worker_instance_key, is_versioned!(request))?;
    call.shared().matching.poll(poll).await?;
    Ok(Default::default())
}

async fn shut_down_worker(call: Call, request: ShutdownWorkerRequest) -> Result<ShutdownWorkerResponse> {
    validate::length(call.limits(), "worker_instance_key", &request.worker_instance_key)?;
    let sticky = QueueId {
        namespace: call.key(&request.namespace)?,
        kind: TaskQueueType::Workflow,
        name: request.sticky_task_queue,
    };
    call.shared().matching.release_worker(&request.worker_instance_key, &sticky);
    _ = workers::record(&call, sticky.namespace, request.worker_heartbeat.as_slice());
    Ok(Default::default())
}
