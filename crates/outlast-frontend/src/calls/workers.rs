//! Workers' heartbeats and farewells, and lists of workers.

use std::sync::Arc;
use std::time::Duration;

use outlast_cluster::Request;
use outlast_core::search::{Filter, Query};
use outlast_core::{Error, NamespaceKey, QueueId, Result, Role, require, validate};
use outlast_history::Node;
use outlast_matching::{WORKER_ATTRIBUTE_SCHEMA, Worker};
use outlast_proto::api::*;
use prost::Message;
use tokio::time::timeout;

use crate::backend::Backend;
use crate::call::Call;
use crate::method::{Access, Class, Standby, Waits};
use crate::routes::Routes;

/// Keeps a page, which shows some things twice, under the 4 MiB that clients take.
const PAGE_BYTES: usize = 1 << 20;
/// What rides along with a call is not worth holding it up for longer.
const ASIDE_MAX: Duration = Duration::from_secs(1);

pub fn declare(routes: &mut Routes) {
    routes.add(heartbeat, Access::Work, Class::Other, Waits::Never, Standby::Forward);
    routes.add(shut_down, Access::Work, Class::Control, Waits::Never, Standby::Forward);
    routes.add(describe, Access::Read, Class::Other, Waits::Never, Standby::PreferActive);
    routes.add(list, Access::Read, Class::Bulky, Waits::Never, Standby::PreferActive);
    routes.add(count, Access::Read, Class::Bulky, Waits::Never, Standby::PreferActive);
}

pub fn register_requests(backend: &Arc<Backend>) {
    let node = &backend.engine.node;
    node.cluster.register::<Beats>(backend);
    node.cluster.register::<WorkerShutdown>(node);
}

/// One node keeps all the workers of a namespace.
fn require_home(node: &Node, namespace: NamespaceKey) -> Result<()> {
    node.cluster.require(namespace.shard(Role::Matching))
}

#[derive(Message)]
struct Beats {
    #[prost(int64, tag = 1)]
    namespace: i64,
    #[prost(message, repeated, tag = 2)]
    beats: Vec<WorkerHeartbeat>,
}

impl Request for Beats {
    const METHOD: &str = "Beats";
    type Service = Backend;
    type Reply = ();

    async fn serve(&self, backend: &Arc<Backend>) -> Result<()> {
        let node = &backend.engine.node;
        let (namespace, now) = (NamespaceKey(self.namespace), node.world.now());
        require_home(node, namespace)?;
        self.beats.iter().try_for_each(|beat| backend.workers.record(&node.limits, namespace, beat, now))
    }
}

async fn heartbeat(
    call: Call,
    request: RecordWorkerHeartbeatRequest,
) -> Result<RecordWorkerHeartbeatResponse> {
    let beats =
        Beats { namespace: call.namespace_key(&request.namespace)?.0, beats: request.worker_heartbeat };
    beats.serve(call.backend()).await.map(|()| Default::default())
}

pub async fn record_in_passing(call: &Call, namespace: NamespaceKey, beats: Vec<WorkerHeartbeat>) {
    if !beats.is_empty() {
        let (node, beats) = (call.node(), Beats { namespace: namespace.0, beats });
        _ = timeout(ASIDE_MAX, node.cluster.ask(call.backend(), &beats)).await;
    }
}

/// Goes to every node, since the worker's queues may be on any.
#[derive(Message)]
struct WorkerShutdown {
    #[prost(int64, tag = 1)]
    namespace: i64,
    #[prost(string, tag = 2)]
    worker_key: String,
    #[prost(string, tag = 3)]
    sticky_queue: String,
}

impl Request for WorkerShutdown {
    const METHOD: &str = "Farewell";
    type Service = Node;
    type Reply = ();

    async fn serve(&self, node: &Arc<Node>) -> Result<()> {
        let (namespace, name) = (NamespaceKey(self.namespace), self.sticky_queue.clone());
        node.matching
            .release_worker(&self.worker_key, &QueueId { namespace, kind: TaskQueueType::Workflow, name });
        Ok(())
    }
}

async fn shut_down(call: Call, request: ShutdownWorkerRequest) -> Result<ShutdownWorkerResponse> {
    validate::length(call.limits(), "worker_instance_key", &request.worker_instance_key)?;
    let (namespace, cluster) = (call.namespace_key(&request.namespace)?, &call.node().cluster);
    let (worker_key, sticky_queue) = (request.worker_instance_key, request.sticky_task_queue);
    let shutdown = WorkerShutdown { namespace: namespace.0, worker_key, sticky_queue };
    cluster.ask_each(&cluster.nodes_with(Role::Matching), &shutdown).await;
    record_in_passing(&call, namespace, Vec::from_iter(request.worker_heartbeat)).await;
    Ok(Default::default())
}

async fn describe(call: Call, request: DescribeWorkerRequest) -> Result<DescribeWorkerResponse> {
    let (namespace, key) = (call.namespace_key(&request.namespace)?, request.worker_instance_key);
    validate::name(call.limits(), "worker_instance_key", &key)?;
    require_home(call.node(), namespace)?;
    let worker = call.backend().workers.get(namespace, &key, call.node().world.now());
    let worker =
        worker.ok_or_else(|| Error::NotFound(format!("worker {key:?} is not known to be running")))?;
    Ok(DescribeWorkerResponse {
        worker_info: Some(WorkerInfo { worker_heartbeat: Some(worker.heartbeat()) }),
    })
}

fn filter(call: &Call, query: &str) -> Result<Filter> {
    let query = Query::parse(query, &WORKER_ATTRIBUTE_SCHEMA, &Default::default(), call.limits())?;
    require!(query.order.is_empty() && query.group.is_none(), "workers cannot be ordered or grouped");
    Ok(query.filter)
}

/// A costly query on many workers must neither hold up other calls nor go on for ever.
async fn find(call: &Call, namespace: &str, query: &str, from: String) -> Result<Vec<Arc<Worker>>> {
    let (node, namespace, filter) = (call.node(), call.namespace_key(namespace)?, filter(call, query)?);
    require_home(node, namespace)?;
    let search = async {
        let mut found = Vec::new();
        for worker in call.backend().workers.list(namespace, from, node.world.now()) {
            found.extend(worker.matches(&filter).then_some(worker));
            tokio::task::consume_budget().await;
        }
        found
    };
    node.search.within_time_limit(search).await
}

#[expect(deprecated, reason = "the CLI reads the whole heartbeats")]
async fn list(call: Call, request: ListWorkersRequest) -> Result<ListWorkersResponse> {
    let from = String::from_utf8(request.next_page_token);
    let from = from.map_err(|_| Error::invalid("next_page_token is not from a list of workers"))?;
    let most = call.limits().list_page_rows.max(1);
    let rows =
        usize::try_from(request.page_size).ok().filter(|rows| (1..most).contains(rows)).unwrap_or(most);
    let (mut response, mut bytes) = (ListWorkersResponse::default(), 0);
    for worker in find(&call, &request.namespace, &request.query, from).await? {
        let beat = worker.heartbeat();
        if response.workers.len() == rows || bytes > PAGE_BYTES {
            response.next_page_token = beat.worker_instance_key.into();
            break;
        }
        bytes += worker.bytes();
        response.workers.push(summary(beat.clone()));
        response.workers_info.push(WorkerInfo { worker_heartbeat: Some(beat) });
    }
    Ok(response)
}

async fn count(call: Call, request: CountWorkersRequest) -> Result<CountWorkersResponse> {
    let found = find(&call, &request.namespace, &request.query, String::new()).await?;
    Ok(CountWorkersResponse { count: found.len() as i64 })
}

fn summary(beat: WorkerHeartbeat) -> WorkerListInfo {
    let host = beat.host_info.unwrap_or_default();
    WorkerListInfo {
        worker_instance_key: beat.worker_instance_key,
        worker_identity: beat.worker_identity,
        task_queue: beat.task_queue,
        deployment_version: beat.deployment_version,
        sdk_name: beat.sdk_name,
        sdk_version: beat.sdk_version,
        status: beat.status,
        start_time: beat.start_time,
        host_name: host.host_name,
        worker_grouping_key: host.worker_grouping_key,
        process_id: host.process_id,
        plugins: beat.plugins,
        drivers: beat.drivers,
    }
}
