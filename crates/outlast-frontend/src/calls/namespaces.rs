//! Namespaces.

use std::sync::Arc;

use outlast_core::access::Right;
use outlast_core::namespace::Namespace;
use outlast_core::replication::ReplicationRole;
use outlast_core::{Error, Result, require};
use outlast_proto::api::*;

use crate::call::Call;
use crate::method::{Access, Class, Meaning, Standby, Waits};
use crate::routes::Routes;
use crate::routing::Routing;

const BY_NAMESPACE: Routing = Routing::Registration(&[1]);

#[rustfmt::skip]
pub fn declare(routes: &mut Routes) {
    routes.add(register, BY_NAMESPACE, Access::Administer, Class::Control, Waits::Never, Standby::Forward);
    routes
        .add(describe, Routing::AnyNode, Access::Look, Class::Control, Waits::Never, Standby::ByRole)
        .with_fields(&[(Meaning::NamespaceId, &[2])]);
    routes.add(list, Routing::AnyNode, Access::Identified, Class::Bulky, Waits::Never, Standby::PreferCopy);
    routes.add(update, BY_NAMESPACE, Access::Administer, Class::Control, Waits::Never, Standby::Forward);
    routes.add(deprecate, BY_NAMESPACE, Access::Administer, Class::Control, Waits::Never, Standby::Forward);
    // The request may have the id of the namespace, and not its name.
    routes
        .add(delete, Routing::FoundByHandler, Access::Administer, Class::Control, Waits::Never, Standby::Forward)
        .with_fields(&[(Meaning::NamespaceId, &[2])]);
}

async fn register(call: Call, mut request: RegisterNamespaceRequest) -> Result<RegisterNamespaceResponse> {
    let archive = &call.system().archive;
    archive.approve(request.history_archival_state(), &mut request.history_archival_uri, "")?;
    archive.approve(request.visibility_archival_state(), &mut request.visibility_archival_uri, "")?;
    let replication = NamespaceReplicationConfig {
        active_cluster_name: request.active_cluster_name.clone(),
        clusters: request.clusters.clone(),
        state: ReplicationState::Unspecified.into(),
    };
    let has_standby = call.replicator().validate_config(&replication)?.is_some_and(|peer| !peer.is_empty());
    require!(
        ["", call.replicator().cluster_name()].contains(&&*replication.active_cluster_name),
        "a namespace is registered on its active cluster"
    );
    let namespace = request.namespace.clone();
    let promote_namespace = request.is_global_namespace;
    call.engine().namespaces.register(request).await?;
    if promote_namespace || has_standby {
        let replication_config = Some(replication);
        let promotion =
            UpdateNamespaceRequest { namespace, promote_namespace, replication_config, ..Default::default() };
        update(call, promotion).await?;
    }
    Ok(Default::default())
}

async fn update(call: Call, mut request: UpdateNamespaceRequest) -> Result<UpdateNamespaceResponse> {
    let name = call.namespace_in_any_role(&std::mem::take(&mut request.namespace))?.name().to_owned();
    let replication = request.replication_config.take().unwrap_or_default();
    call.replicator().validate_config(&replication)?;
    // A standby refuses any change of settings, but must be able to take over.
    if request != UpdateNamespaceRequest::default() {
        change_settings(&call, &name, request).await?;
    }
    call.replicator().configure(&name, replication).await?;
    let DescribeNamespaceResponse {
        namespace_info,
        config,
        replication_config,
        failover_version,
        is_global_namespace,
        ..
    } = description(&call, &*call.namespace_in_any_role(&name)?);
    Ok(UpdateNamespaceResponse {
        namespace_info,
        config,
        replication_config,
        failover_version,
        is_global_namespace,
    })
}

async fn change_settings(call: &Call, name: &str, mut request: UpdateNamespaceRequest) -> Result<()> {
    let archive = &call.system().archive;
    let update = call.engine().namespaces.edit(name, |cx, namespace| {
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
        if request.promote_namespace {
            namespace.replication.get_or_insert_default();
        }
        namespace.update(cx, request)
    });
    update.await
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
    let target = by_name_or_id(&call, &request.namespace, &request.namespace_id)?;
    let delete = call.engine().namespaces.edit_in_any_role(target.name(), |cx, namespace| {
        if let Some(own) = namespace.replicated().filter(|own| own.leads()) {
            let message = format!("it has a standby on {:?}; leave that out of its clusters first", own.peer);
            return Err(Error::Precondition(message));
        }
        cx.registry.endpoints().require_no_target_in(target.key())?;
        // Another namespace may have taken the name in the meantime.
        if namespace.key() != target.key() {
            return Err(Error::NamespaceNotFound(target.id().to_owned()));
        }
        namespace.delete(cx);
        Ok(())
    });
    delete.await?;
    call.components().namespace_limits.forget(target.key());
    Ok(DeleteNamespaceResponse { deleted_namespace: target.name().to_owned() })
}

async fn describe(call: Call, request: DescribeNamespaceRequest) -> Result<DescribeNamespaceResponse> {
    let namespace = by_name_or_id(&call, &request.namespace, &request.id)?;
    Ok(description(&call, &namespace))
}

fn by_name_or_id(call: &Call, name: &str, id: &str) -> Result<Arc<Namespace>> {
    if !name.is_empty() || id.is_empty() {
        return call.namespace_in_any_role(name);
    }
    let found = call.registry().iter().find(|namespace| namespace.id() == id).cloned();
    found.ok_or_else(|| Error::NamespaceNotFound(id.chars().take(1000).collect()))
}

async fn list(call: Call, request: ListNamespacesRequest) -> Result<ListNamespacesResponse> {
    let count = call.node().search.page_rows(request.page_size);
    let registry = call.registry();
    let mut rest = registry
        .iter()
        .filter(|namespace| call.may(Right::Look, namespace.name()))
        .filter(|namespace| namespace.name().as_bytes() >= request.next_page_token.as_slice());
    Ok(ListNamespacesResponse {
        namespaces: rest.by_ref().take(count).map(|namespace| description(&call, namespace)).collect(),
        next_page_token: rest.next().map(|namespace| namespace.name().into()).unwrap_or_default(),
    })
}

fn replication(here: &str, namespace: &Namespace) -> NamespaceReplicationConfig {
    let peer = namespace.replicated().map(|own| &*own.peer);
    let mut names = Vec::from_iter(peer.into_iter().chain([here]));
    names.sort();
    let cluster =
        |name: &str| ClusterReplicationConfig { cluster_name: name.to_owned(), ..Default::default() };
    let role = namespace.replication_role();
    let active = if role == ReplicationRole::Standby { peer.unwrap_or(here) } else { here };
    let state =
        if role == ReplicationRole::Handover { ReplicationState::Handover } else { ReplicationState::Normal };
    NamespaceReplicationConfig {
        active_cluster_name: active.to_owned(),
        clusters: names.into_iter().map(cluster).collect(),
        state: state.into(),
    }
}

fn description(call: &Call, namespace: &Namespace) -> DescribeNamespaceResponse {
    let limits = call.limits();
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
    DescribeNamespaceResponse {
        namespace_info: Some(NamespaceInfo {
            capabilities: Some(capabilities),
            limits: Some(limits),
            supports_schedules: true,
            ..namespace.info.clone()
        }),
        config: Some(namespace.config.clone()),
        replication_config: Some(replication(call.replicator().cluster_name(), namespace)),
        is_global_namespace: namespace.replication.is_some(),
        failover_version: namespace.replication.as_ref().map_or(0, |own| own.version),
        ..Default::default()
    }
}
