//! Polling task queues.

use std::time::Duration;

use outlast_core::deployment::{self, Version};
use outlast_core::{Error, QueueId, Result, require, validate};
use outlast_matching::Poll;
use outlast_proto::api::*;

use super::workers;
use crate::call::Call;
use crate::method::{Access, Class, Standby, Waits};
use crate::routes::{Encoded, Routes, USE_DEPLOYMENTS};
use crate::routing::Routing;

const POLL_WAIT: Duration = Duration::from_secs(60);
const POLL_TIMEOUT_MIN: Duration = Duration::from_secs(2);

const BY_QUEUE: Routing = Routing::TaskQueue(&[2, 1]);
const BY_NEXUS_QUEUE: Routing = Routing::TaskQueue(&[3, 1]);

pub fn declare(routes: &mut Routes) {
    // The poll of a busy queue waits on the node that its client has called.
    routes
        .add(poll_workflow, BY_QUEUE, Access::Work, Class::TaskPoll, Waits::LongPoll, Standby::Forward)
        .begins_on_clients_node();
    routes
        .add(poll_activity, BY_QUEUE, Access::Work, Class::TaskPoll, Waits::LongPoll, Standby::Forward)
        .begins_on_clients_node();
    routes.add(poll_nexus, BY_NEXUS_QUEUE, Access::Work, Class::TaskPoll, Waits::LongPoll, Standby::Forward);
}

/// The same fields are in every kind of poll.
macro_rules! poll {
    ($call:ident, $request:ident, $kind:ident) => {{
        #[expect(deprecated, reason = "workers still ask for versioning in the old way")]
        let versions_by_build_id =
            $request.worker_version_capabilities.is_some_and(|version| version.use_versioning);
        let version = deployment::of_worker($request.deployment_options.as_ref())?;
        if versions_by_build_id && version.is_none() {
            // Serving it as unversioned would hand it workflows that it cannot replay.
            return Err(Error::Unimplemented(format!(
                "versioning by build id is not implemented{USE_DEPLOYMENTS}"
            )));
        }
        let named = $request.task_queue.unwrap_or_default();
        // These queues belong to one process and not to its version, which they would soon fill.
        let is_private = matches!(named.kind(), TaskQueueKind::Sticky | TaskQueueKind::WorkerCommands);
        let version = version.filter(|_| !is_private);
        let queue = $call.queue_id(&$request.namespace, TaskQueueType::$kind, named.name)?;
        let poll = poll(&$call, queue, $request.identity, $request.worker_instance_key, version)?;
        if let Some(version) = &poll.version {
            Box::pin(enrol(&$call, &$request.namespace, &poll.queue, version)).await?;
        }
        poll
    }};
}

fn poll(
    call: &Call,
    queue: QueueId,
    identity: String,
    worker_key: String,
    version: Option<Version>,
) -> Result<Poll> {
    validate::length(call.limits(), "identity", &identity)?;
    validate::length(call.limits(), "worker_instance_key", &worker_key)?;
    if call.timeout().is_some_and(|timeout| timeout < POLL_TIMEOUT_MIN) {
        return Err(Error::Precondition(format!("a poll needs a deadline of at least {POLL_TIMEOUT_MIN:?}")));
    }
    let now = call.node().world.now();
    let until = call.long_poll(POLL_WAIT);
    Ok(Poll { queue, identity, worker_key, version, rate: None, is_sticky: false, now, until })
}

/// Returns once the version is known to poll the queue.
async fn enrol(call: &Call, namespace: &str, queue: &QueueId, version: &Version) -> Result<()> {
    while !call.namespace(namespace)?.deployments().has_queue(version, queue.kind, &queue.name) {
        call.components().enrolments.enrol(namespace, queue, version).await?;
    }
    Ok(())
}

async fn poll_workflow(call: Call, request: PollWorkflowTaskQueueRequest) -> Result<Encoded> {
    let is_sticky = request.task_queue.as_ref().is_some_and(|queue| queue.kind() == TaskQueueKind::Sticky);
    call.dispatcher().poll(Poll { is_sticky, ..poll!(call, request, Workflow) }).await.map(Encoded)
}

async fn poll_activity(call: Call, request: PollActivityTaskQueueRequest) -> Result<Encoded> {
    let poll = poll!(call, request, Activity);
    let rate = request.task_queue_metadata.and_then(|metadata| metadata.max_tasks_per_second);
    require!(rate.is_none_or(|rate| rate >= 0.0), "max_tasks_per_second is negative or not a number");
    call.dispatcher().poll(Poll { rate: rate.filter(|rate| rate.is_finite()), ..poll }).await.map(Encoded)
}

async fn poll_nexus(call: Call, request: PollNexusTaskQueueRequest) -> Result<Encoded> {
    let poll = poll!(call, request, Nexus);
    workers::record_in_passing(&call, poll.queue.namespace, request.worker_heartbeat).await;
    call.dispatcher().poll(poll).await.map(Encoded)
}
