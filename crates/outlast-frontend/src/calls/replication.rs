//! Other clusters: telling this one of them, and what they call.

use outlast_core::Result;
use outlast_history::RelayResponse;
use outlast_proto::api::*;
use outlast_proto::own::{FailoverNamespaceRequest, ReplicationStatusRequest, ReplicationStatusResponse};
use outlast_system::replication::{
    FetchEventsRequest, FetchExecutionsRequest, FetchMachinesRequest, GreetPeerRequest, RelayMessageRequest,
    ShareCatalogRequest,
};
use prost::Message;

use crate::call::Call;
use crate::method::{Access, Class, Meaning, Standby, Waits};
use crate::routes::Routes;
use crate::routing::Routing;

const BY_NAMESPACE: Routing = Routing::Registration(&[1]);

#[rustfmt::skip]
pub fn declare(routes: &mut Routes) {
    routes.add(upsert, Routing::Cluster, Access::Administer, Class::Other, Waits::Never, Standby::Forward);
    routes.add(remove, Routing::Cluster, Access::Administer, Class::Other, Waits::Never, Standby::Forward);
    routes.add(list, Routing::Cluster, Access::Read, Class::Bulky, Waits::Never, Standby::PreferCopy);
    // Only a namespace that is replicated has a node that knows its lag.
    routes
        .add(status, Routing::FoundByHandler, Access::Read, Class::Other, Waits::Never, Standby::Forward)
        .with_fields(&[(Meaning::Namespace, &[1])]);
    routes
        .add(fail_over, BY_NAMESPACE, Access::Administer, Class::Control, Waits::Never, Standby::Forward)
        .with_fields(&[(Meaning::Namespace, &[1]), (Meaning::Subject, &[2])]);
    routes.add(receive_relayed, Routing::AnyNode, Access::Transfer, Class::Control, Waits::Never, Standby::Forward);
    // Only a catalog that has changed is stored.
    routes.add(receive_catalog, Routing::FoundByHandler, Access::Transfer, Class::Control, Waits::Never, Standby::Forward);
    // Only a heartbeat that makes this cluster a standby needs a shard.
    routes.add(heartbeat, Routing::FoundByHandler, Access::Transfer, Class::Control, Waits::Never, Standby::Forward);
    routes.add(fetch_executions, Routing::AnyNode, Access::Transfer, Class::Control, Waits::Never, Standby::Forward);
    // The shard depends on the kind of entity.
    routes.add(fetch_entities, Routing::FoundByHandler, Access::Transfer, Class::Control, Waits::Never, Standby::Forward);
    routes.add(fetch_events, Routing::AnyNode, Access::Transfer, Class::Control, Waits::Never, Standby::Forward);
}

async fn heartbeat(call: Call, request: GreetPeerRequest) -> Result<impl Message> {
    call.replicator().answer_heartbeat(request).await
}

async fn fetch_executions(call: Call, request: FetchExecutionsRequest) -> Result<impl Message> {
    Ok(call.replicator().fetch_executions(request).await)
}

async fn fetch_entities(call: Call, request: FetchMachinesRequest) -> Result<impl Message> {
    call.replicator().fetch_entities(&request).await
}

async fn fetch_events(call: Call, request: FetchEventsRequest) -> Result<impl Message> {
    call.replicator().fetch_events(request).await
}

async fn fail_over(call: Call, request: FailoverNamespaceRequest) -> Result<()> {
    call.replicator().fail_over(request).await
}

async fn receive_relayed(call: Call, request: RelayMessageRequest) -> Result<RelayResponse> {
    call.replicator().receive_relayed(call.workflows(), request).await
}

async fn receive_catalog(call: Call, request: ShareCatalogRequest) -> Result<()> {
    call.replicator().receive_catalog(request).await
}

async fn upsert(call: Call, request: AddOrUpdateRemoteClusterRequest) -> Result<()> {
    call.replicator().add_peer(request).await
}

async fn remove(call: Call, request: RemoveRemoteClusterRequest) -> Result<()> {
    call.replicator().remove_peer(&request.cluster_name).await
}

async fn list(call: Call, _: ListClustersRequest) -> Result<ListClustersResponse> {
    let cluster = |name: &str, cluster_id, address, is_enabled| ClusterMetadata {
        cluster_name: name.to_owned(),
        cluster_id,
        address,
        initial_failover_version: 1,
        history_shard_count: 1,
        is_connection_enabled: is_enabled,
        is_replication_enabled: is_enabled,
        ..Default::default()
    };
    let own_id = call.engine().namespaces.cluster_id().await?;
    let (no_address, is_enabled) = (String::new(), true);
    let own = cluster(call.replicator().cluster_name(), own_id, no_address, is_enabled);
    let peers = call.registry().cluster().peers.clone().into_iter();
    let peers = peers.map(|(name, peer)| cluster(&name, peer.id, peer.address, peer.is_enabled));
    Ok(ListClustersResponse {
        clusters: [own].into_iter().chain(peers).collect(),
        next_page_token: Vec::new(),
    })
}

async fn status(call: Call, request: ReplicationStatusRequest) -> Result<ReplicationStatusResponse> {
    call.replicator().status(&*call.namespace_in_any_role(&request.namespace)?)
}
