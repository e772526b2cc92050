//! Workers' heartbeats and shutdowns, and lists of workers.

use std::sync::Arc;
use std::time::Duration;

use outlast_cluster::{Request, Routed};
use outlast_core::search::{Filter, Query};
use outlast_core::{Error, NamespaceKey, QueueId, Result, Role, Shard, require, validate};
use outlast_history::Node;
use outlast_matching::{WORKER_ATTRIBUTE_SCHEMA, Worker};
use outlast_proto::api::*;
use tokio::time::timeout;

use crate::call::Call;
use crate::components::Components;
use crate::method::{Access, Class, Standby, Waits};
use crate::routes::Routes;
use crate::routing::Routing;
use crate::schema::{RecordHeartbeats, WorkerShutdown};

/// Keeps a page, which shows some things twice, under the 4 MiB that clients take.
const PAGE_BYTES: usize = 1 << 20;
/// What rides along with a call is not worth holding it up for longer.
const IN_PASSING_WAIT: Duration = Duration::from_secs(1);

/// One node keeps all the workers of a namespace.
const BY_NAMESPACE: Routing = Routing::Namespace(Role::Matching);

pub fn declare(routes: &mut Routes) {
    routes.add(heartbeat, BY_NAMESPACE, Access::Work, Class::Other, Waits::Never, Standby::Forward);
    routes.add(shut_down, Routing::AnyNode, Access::Work, Class::Control, Waits::Never, Standby::Forward);
    routes.add(describe, BY_NAMESPACE, Access::Read, Class::Other, Waits::Never, Standby::PreferActive);
    routes.add(list, BY_NAMESPACE, Access::Read, Class::Bulky, Waits::Never, Standby::PreferActive);
    routes.add(count, BY_NAMESPACE, Access::Read, Class::Bulky, Waits::Never, Standby::PreferActive);
}

pub fn register_requests(components: &Arc<Components>) {
    let node = &components.engine.node;
    node.cluster.register::<RecordHeartbeats>(components);
    node.cluster.register::<WorkerShutdown>(node);
}

impl Routed for RecordHeartbeats {
    fn shard(&self) -> Shard {
        NamespaceKey(self.namespace).shard(Role::Matching)
    }
}

impl Request for RecordHeartbeats {
    const METHOD: &str = "RecordHeartbeats";
    type Service = Components;
    type Reply = ();

    async fn serve(&self, components: &Arc<Components>) -> Result<()> {
        let node = &components.engine.node;
        let (namespace, now) = (NamespaceKey(self.namespace), node.world.now());
        self.heartbeats
            .iter()
            .try_for_each(|heartbeat| components.workers.record(&node.limits, namespace, heartbeat, now))
    }
}

async fn heartbeat(
    call: Call,
    request: RecordWorkerHeartbeatRequest,
) -> Result<RecordWorkerHeartbeatResponse> {
    let heartbeats = RecordHeartbeats {
        namespace: call.namespace_key(&request.namespace)?.0,
        heartbeats: request.worker_heartbeat,
    };
    heartbeats.serve(call.components()).await?;
    Ok(Default::default())
}

/// For heartbeats that come with another call, which does not fail if they are lost.
pub async fn record_in_passing(call: &Call, namespace: NamespaceKey, heartbeats: Vec<WorkerHeartbeat>) {
    if !heartbeats.is_empty() {
        let (node, heartbeats) = (call.node(), RecordHeartbeats { namespace: namespace.0, heartbeats });
        _ = timeout(IN_PASSING_WAIT, node.cluster.ask(call.components(), &heartbeats)).await;
    }
}

impl Request for WorkerShutdown {
    const METHOD: &str = "WorkerShutdown";
    type Service = Node;
    type Reply = ();

    async fn serve(&self, node: &Arc<Node>) -> Result<()> {
        let sticky_queue =
            QueueId::new(NamespaceKey(self.namespace), TaskQueueType::Workflow, self.sticky_queue.clone());
        node.matching.release_worker(&self.worker_key, &sticky_queue);
        Ok(())
    }
}

async fn shut_down(call: Call, request: ShutdownWorkerRequest) -> Result<ShutdownWorkerResponse> {
    validate::length(call.limits(), "worker_instance_key", &request.worker_instance_key)?;
    let namespace = call.namespace_key(&request.namespace)?;
    let cluster = &call.node().cluster;
    let (worker_key, sticky_queue) = (request.worker_instance_key, request.sticky_task_queue);
    let shutdown = WorkerShutdown { namespace: namespace.0, worker_key, sticky_queue };
    let nodes = Vec::from_iter(cluster.nodes().iter().map(|node| node.id));
    cluster.ask_each(&nodes, &shutdown).await;
    record_in_passing(&call, namespace, Vec::from_iter(request.worker_heartbeat)).await;
    Ok(Default::default())
}

async fn describe(call: Call, request: DescribeWorkerRequest) -> Result<DescribeWorkerResponse> {
    let namespace = call.namespace_key(&request.namespace)?;
    let key = request.worker_instance_key;
    validate::name(call.limits(), "worker_instance_key", &key)?;
    let worker = call.components().workers.get(namespace, &key, call.node().world.now());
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
    let node = call.node();
    let namespace = call.namespace_key(namespace)?;
    let filter = filter(call, query)?;
    let search = async {
        let mut found = Vec::new();
        for worker in call.components().workers.list(namespace, from, node.world.now()) {
            if worker.matches(&filter) {
                found.push(worker);
            }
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
    let rows = call.node().search.page_rows(request.page_size);
    let mut response = ListWorkersResponse::default();
    let mut bytes = 0;
    for worker in find(&call, &request.namespace, &request.query, from).await? {
        let heartbeat = worker.heartbeat();
        if response.workers.len() == rows || bytes > PAGE_BYTES {
            response.next_page_token = heartbeat.worker_instance_key.into();
            break;
        }
        bytes += worker.bytes();
        response.workers.push(summary(heartbeat.clone()));
        response.workers_info.push(WorkerInfo { worker_heartbeat: Some(heartbeat) });
    }
    Ok(response)
}

async fn count(call: Call, request: CountWorkersRequest) -> Result<CountWorkersResponse> {
    let found = find(&call, &request.namespace, &request.query, String::new()).await?;
    Ok(CountWorkersResponse { count: found.len() as i64 })
}

fn summary(heartbeat: WorkerHeartbeat) -> WorkerListInfo {
    let host = heartbeat.host_info.unwrap_or_default();
    WorkerListInfo {
        worker_instance_key: heartbeat.worker_instance_key,
        worker_identity: heartbeat.worker_identity,
        task_queue: heartbeat.task_queue,
        deployment_version: heartbeat.deployment_version,
        sdk_name: heartbeat.sdk_name,
        sdk_version: heartbeat.sdk_version,
        status: heartbeat.status,
        start_time: heartbeat.start_time,
        host_name: host.host_name,
        worker_grouping_key: host.worker_grouping_key,
        process_id: host.process_id,
        plugins: heartbeat.plugins,
        drivers: heartbeat.drivers,
    }
}
