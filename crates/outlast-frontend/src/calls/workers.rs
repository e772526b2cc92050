//! Workers' heartbeats, and lists of workers.

use std::sync::Arc;

use outlast_core::search::{Filter, Query};
use outlast_core::{Error, NamespaceKey, Result, require, validate};
use outlast_matching::{WORKER_VOCABULARY, Worker};
use outlast_proto::api::*;

use crate::call::Call;
use crate::routes::Routes;

/// Keeps a page, which shows some things twice, under the 4 MiB that clients take.
const PAGE_BYTES: usize = 1 << 20;

pub fn add(routes: &mut Routes) {
    routes.add(heartbeat).add(describe).add(list).add(count);
}

pub fn record(call: &Call, namespace: NamespaceKey, beats: &[WorkerHeartbeat]) -> Result<()> {
    let shared = call.shared();
    beats
        .iter()
        .try_for_each(|beat| shared.workers.record(&shared.limits, namespace, beat, shared.world.now()))
}

async fn heartbeat(
    call: Call,
    request: RecordWorkerHeartbeatRequest,
) -> Result<RecordWorkerHeartbeatResponse> {
    record(&call, call.key(&request.namespace)?, &request.worker_heartbeat)?;
    Ok(Default::default())
}

async fn describe(call: Call, request: DescribeWorkerRequest) -> Result<DescribeWorkerResponse> {
    let (namespace, key) = (call.key(&request.namespace)?, request.worker_instance_key);
    validate::name(call.limits(), "worker_instance_key", &key)?;
    let worker = call.shared().workers.get(namespace, &key, call.shared().world.now());
    let worker =
        worker.ok_or_else(|| Error::NotFound(format!("worker {key:?} is not known to be running")))?;
    Ok(DescribeWorkerResponse {
        worker_info: Some(WorkerInfo { worker_heartbeat: Some(worker.heartbeat()) }),
    })
}

fn filter(call: &Call, query: &str) -> Result<Filter> {
    let query = Query::parse(query, &WORKER_VOCABULARY, &Default::default(), call.limits())?;
    require!(query.order.is_empty() && query.group.is_none(), "workers cannot be ordered or grouped");
    Ok(query.filter)
}

/// A costly query on many workers must neither hold up other calls nor go on for ever.
async fn find(call: &Call, namespace: &str, query: &str, from: String) -> Result<Vec<Arc<Worker>>> {
    let (shared, namespace, filter) = (call.shared(), call.key(namespace)?, filter(call, query)?);
    let search = async {
        let mut found = Vec::new();
        for worker in shared.workers.list(namespace, from, shared.world.now()) {
            found.extend(worker.matches(&filter).then_some(worker));
            tokio::task::consume_budget().await;
        }
        Ok(found)
    };
    shared.in_time(search).await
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
