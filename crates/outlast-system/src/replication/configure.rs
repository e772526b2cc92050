//! Applies the replication settings that an operator gives a namespace: its standby, its active cluster and its state.

use std::collections::BTreeSet;
use std::sync::Arc;

use outlast_core::namespace::Namespace;
use outlast_core::replication::ReplicationRole;
use outlast_core::{Error, Result, Role, require, validate};
use outlast_proto::api::{NamespaceReplicationConfig, ReplicationState};

use super::Replicator;
use super::link::precondition;

impl Replicator {
    /// Refuses what no state of the namespace would allow. If `wanted` lists clusters, gives the name of the
    /// standby among them, which is empty if there is to be none.
    pub fn validate_config(&self, wanted: &NamespaceReplicationConfig) -> Result<Option<String>> {
        validate::known::<ReplicationState>("replication_config.state", wanted.state)?;
        let here = self.cluster_name();
        let mut others = BTreeSet::from_iter(wanted.clusters.iter().map(|cluster| &*cluster.cluster_name));
        let has_here = others.remove(here);
        for name in others.iter().copied().chain([&*wanted.active_cluster_name]) {
            if !name.is_empty() && name != here {
                self.peer(name)?;
            }
        }
        require!(has_here || others.is_empty(), "clusters must include this one, {here:?}");
        require!(others.len() <= 1, "a namespace can have one standby, so clusters may name two");
        Ok(has_here.then(|| others.pop_first().unwrap_or_default().to_owned()))
    }

    /// What `wanted` leaves empty stays as it is.
    pub async fn configure(self: &Arc<Self>, name: &str, wanted: NamespaceReplicationConfig) -> Result<()> {
        // Each of the steps below changes the registration.
        self.node.cluster.require(Role::History.shard_of(name))?;
        let known = self.node.registry.snapshot().by_name(name)?.clone();
        if let Some(peer) = self.validate_config(&wanted)?
            && peer != peer_of(&known)
        {
            self.set_standby(&known, &peer).await?;
        }
        if !wanted.active_cluster_name.is_empty() {
            let may_force = false;
            self.make_active(known.key(), &wanted.active_cluster_name, may_force).await?;
        }
        match (wanted.state(), self.namespace(known.key())?.replication_role()) {
            (ReplicationState::Handover, _) => self.enter_handover(name).await,
            (ReplicationState::Normal, ReplicationRole::Handover) => self.leave_handover(name).await,
            (ReplicationState::Normal, ReplicationRole::Standby) if wanted.active_cluster_name.is_empty() => {
                Err(Error::NamespaceNotActive(known.key()))
            }
            _ => Ok(()),
        }
    }

    /// Stops all changes to the namespace. It begins no attempt at a failover, so it has no deadline.
    pub(super) async fn enter_handover(&self, name: &str) -> Result<()> {
        let edit = self.namespaces.edit(name, |_, namespace| {
            namespace.replication.get_or_insert_default().set_replication_role(ReplicationRole::Handover);
            Ok(namespace.key())
        });
        let key = edit.await?;
        self.entities.quiesce(key).await
    }

    /// Ends any attempt at a failover too. After a restore, it chooses to go on with the restored copy.
    pub(super) async fn leave_handover(&self, name: &str) -> Result<()> {
        let edit = self.namespaces.edit(name, |_, namespace| {
            let own = namespace.replication.get_or_insert_default();
            own.set_replication_role(ReplicationRole::Active);
            own.handover = None;
            own.is_restored = false;
            Ok(())
        });
        edit.await
    }

    /// An empty `peer` ends replication.
    async fn set_standby(self: &Arc<Self>, known: &Namespace, peer: &str) -> Result<()> {
        self.store_peer(known.name(), peer).await?;
        if peer.is_empty() {
            return self.entities.drop_replication_queue(known.key()).await;
        }
        // The operator should hear at once if the other cluster will not have the namespace.
        let Err(error) = self.exchange_heartbeats(known.key(), None).await else { return Ok(()) };
        self.store_peer(known.name(), peer_of(known)).await?;
        self.entities.drop_replication_queue(known.key()).await?;
        Err(precondition(error))
    }

    /// Also begins a new replication queue, so the peer makes a full copy.
    async fn store_peer(&self, name: &str, peer: &str) -> Result<()> {
        let edit = self.namespaces.edit(name, |cx, namespace| {
            let own = namespace.replication.get_or_insert_default();
            if let Some(attempt) = own.handover {
                let has_succeeded = false;
                own.end_handover(attempt, has_succeeded);
            }
            own.peer = peer.to_owned();
            own.queue_id = cx.new_stamp();
            Ok(())
        });
        edit.await
    }
}

/// Empty if the namespace is not replicated.
fn peer_of(namespace: &Namespace) -> &str {
    namespace.replicated().map_or("", |own| &own.peer)
}
