//! Namespaces.

use std::sync::Arc;

use outlast_core::access::Right;
use outlast_core::namespace::{CLUSTER_NAME, Namespace};
use outlast_core::{Error, Limits, Result, require};
use outlast_proto::api::*;

use crate::call::Call;
use crate::routes::Routes;

pub fn add(routes: &mut Routes) {
    routes.add(register).add(describe).add(list).add(update).add(deprecate).add(delete);
}

async fn register(call: Call, mut request: RegisterNamespaceRequest) -> Result<RegisterNamespaceResponse> {
    let archive = &call.system().archive;
    archive.approve(request.history_archival_state(), &mut request.history_archival_uri, "")?;
    archive.approve(request.visibility_archival_state(), &mut request.visibility_archival_uri, "")?;
    call.engine().namespaces.register(request).await?;
    Ok(Default::default())
}

async fn update(call: Call, mut request: UpdateNamespaceRequest) -> Result<UpdateNamespaceResponse> {
    let (named, archive) = (call.namespace(&request.namespace)?, &call.system().archive);
    let update = call.engine().namespaces.edit(named.name(), |cx, namespace| {
        let (wanted, old) = (request.config.get_or_insert_default(), &namespace.config);
        archive.approve(
            wanted.history_archival_state(),
            &mut wanted.history_archival_uri,
            &old.history_archival_uri,
        )?;
        archive.approve(
            wanted.visibility_archival_state(),
            &mut wanted.visibility_archival_uri,
            &old.visibility_archival_uri,
        )?;
        namespace.update(cx, request)?;
        Ok(description(&cx.limits, namespace))
    });
    let DescribeNamespaceResponse { namespace_info, config, replication_config, .. } = update.await?;
    Ok(UpdateNamespaceResponse { namespace_info, config, replication_config, ..Default::default() })
}

async fn deprecate(call: Call, request: DeprecateNamespaceRequest) -> Result<DeprecateNamespaceResponse> {
    let update_info =
        Some(UpdateNamespaceInfo { state: NamespaceState::Deprecated.into(), ..Default::default() });
    update(call, UpdateNamespaceRequest { namespace: request.namespace, update_info, ..Default::default() })
        .await?;
    Ok(Default::default())
}

async fn delete(call: Call, request: DeleteNamespaceRequest) -> Result<DeleteNamespaceResponse> {
    require!(
        request.namespace.is_empty() || request.namespace_id.is_empty(),
        "only one of namespace and namespace_id may be set"
    );
    let doomed = by_name_or_id(&call, &request.namespace, &request.namespace_id)?;
    let delete = call.engine().namespaces.edit(doomed.name(), |cx, namespace| {
        cx.directory.endpoints().require_no_target_in(doomed.key())?;
        // Another may have taken its name in the meantime.
        let is_same = namespace.key() == doomed.key();
        is_same.then(|| namespace.delete(cx)).ok_or_else(|| Error::NamespaceNotFound(doomed.id().to_owned()))
    });
    delete.await?;
    call.admission().forget(doomed.key());
    Ok(DeleteNamespaceResponse { deleted_namespace: doomed.name().to_owned() })
}

async fn describe(call: Call, request: DescribeNamespaceRequest) -> Result<DescribeNamespaceResponse> {
    let namespace = by_name_or_id(&call, &request.namespace, &request.id)?;
    Ok(description(call.limits(), &namespace))
}

fn by_name_or_id(call: &Call, name: &str, id: &str) -> Result<Arc<Namespace>> {
    if !name.is_empty() || id.is_empty() {
        return call.namespace(name);
    }
    let found = call.shared().directory().iter().find(|namespace| namespace.id() == id).cloned();
    found.ok_or_else(|| Error::NamespaceNotFound(id.chars().take(1000).collect()))
}

async fn list(call: Call, request: ListNamespacesRequest) -> Result<ListNamespacesResponse> {
    let most = call.limits().list_page_rows.max(1);
    let count =
        usize::try_from(request.page_size).ok().filter(|count| (1..most).contains(count)).unwrap_or(most);
    let directory = call.shared().directory();
    let mut rest = directory
        .iter()
        .filter(|namespace| call.may(Right::Look, namespace.name()))
        .filter(|namespace| namespace.name().as_bytes() >= request.next_page_token.as_slice());
    Ok(ListNamespacesResponse {
        namespaces: rest
            .by_ref()
            .take(count)
            .map(|namespace| description(call.limits(), namespace))
            .collect(),
        next_page_token: rest.next().map(|namespace| namespace.name().into()).unwrap_or_default(),
    })
}

fn description(limits: &Limits, namespace: &Namespace) -> DescribeNamespaceResponse {
    let capabilities = namespace_info::Capabilities {
        eager_workflow_start: true,
        sync_update: true,
        async_update: true,
        workflow_pause: true,
        reported_problems_search_attribute: limits.problem_failures > 0,
        worker_heartbeats: true,
        standalone_activities: true,
        standalone_activity_start_delay: true,
        worker_poll_complete_on_shutdown: true,
        ..Default::default()
    };
    let limits = namespace_info::Limits {
        blob_size_limit_error: limits.payload_bytes as i64,
        memo_size_limit_error: limits.memo_bytes as i64,
        ..Default::default()
    };
    let cluster = ClusterReplicationConfig { cluster_name: CLUSTER_NAME.to_owned(), ..Default::default() };
    DescribeNamespaceResponse {
        namespace_info: Some(NamespaceInfo {
            capabilities: Some(capabilities),
            limits: Some(limits),
            ..namespace.info.clone()
        }),
        config: Some(namespace.config.clone()),
        replication_config: Some(NamespaceReplicationConfig {
            active_cluster_name: CLUSTER_NAME.to_owned(),
            clusters: vec![cluster],
            state: ReplicationState::Normal.into(),
        }),
        ..Default::default()
    }
}
