//! Namespaces and their search attributes.

use std::collections::{BTreeMap, HashMap};

use outlast_core::namespace::Namespace;
use outlast_core::{Error, Limits, Result, require, search};
use outlast_proto::api::*;

use super::system::CLUSTER_NAME;
use crate::call::Call;
use crate::routes::Routes;

pub fn add(routes: &mut Routes) {
    routes.add(register).add(describe).add(list).add(add_attributes).add(list_attributes);
}

async fn register(call: Call, request: RegisterNamespaceRequest) -> Result<RegisterNamespaceResponse> {
    call.engine().namespaces.register(request).await?;
    Ok(Default::default())
}

async fn describe(call: Call, request: DescribeNamespaceRequest) -> Result<DescribeNamespaceResponse> {
    let namespace = if request.namespace.is_empty() && !request.id.is_empty() {
        let found = call.shared().directory().iter().find(|namespace| namespace.id() == request.id).cloned();
        found.ok_or(Error::NamespaceNotFound(request.id))?
    } else {
        call.namespace(&request.namespace)?
    };
    Ok(description(call.limits(), &namespace))
}

async fn list(call: Call, request: ListNamespacesRequest) -> Result<ListNamespacesResponse> {
    let most = call.limits().list_page_rows.max(1);
    let count =
        usize::try_from(request.page_size).ok().filter(|count| (1..most).contains(count)).unwrap_or(most);
    let directory = call.shared().directory();
    let mut rest = directory
        .iter()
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

async fn add_attributes(
    call: Call,
    request: AddSearchAttributesRequest,
) -> Result<AddSearchAttributesResponse> {
    require!(!request.search_attributes.is_empty(), "search_attributes is empty");
    let attributes = BTreeMap::from_iter(request.search_attributes);
    let namespace = call.namespace(&request.namespace)?;
    let add = |cx: &_, namespace: &mut Namespace| {
        attributes.iter().try_for_each(|(name, kind)| namespace.add_search_attribute(cx, name, *kind))
    };
    call.engine().namespaces.edit(namespace.name(), add).await?;
    Ok(Default::default())
}

async fn list_attributes(
    call: Call,
    request: ListSearchAttributesRequest,
) -> Result<ListSearchAttributesResponse> {
    let built_in = search::SYSTEM.iter().chain(search::PREDEFINED);
    Ok(ListSearchAttributesResponse {
        custom_attributes: HashMap::from_iter(call.namespace(&request.namespace)?.search_attributes.clone()),
        system_attributes: built_in.map(|(name, kind)| (name.to_string(), *kind as i32)).collect(),
        storage_schema: HashMap::new(),
    })
}
