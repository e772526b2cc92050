//! Lets any node change what a namespace's registration says of replication, by asking the node that has it.

use std::sync::Arc;

use outlast_cluster::{Request, Routed};
use outlast_core::namespace::{Namespace, Registration};
use outlast_core::{Error, NamespaceKey, Result, Shard};
use outlast_history::Namespaces;

use super::Replicator;
use crate::schema::AmendReplication;
use crate::schema::amend_replication::Amendment;

impl Replicator {
    pub(super) async fn amend(self: &Arc<Self>, key: NamespaceKey, amendment: Amendment) -> Result<()> {
        let name = self.namespace(key)?.name().to_owned();
        self.node
            .cluster
            .ask(self, &AmendReplication { namespace: key.0, name, amendment: Some(amendment) })
            .await
    }

    /// Does nothing if a namespace has that name already.
    async fn create_diverged(&self, original: &Namespace, name: &str) -> Result<()> {
        let change = self.namespaces.change(name, |tx| {
            if !tx.execution.current.as_deref().is_some_and(|current| current.namespace().is_in_service()) {
                tx.execution.next = Some(Box::new(Registration::diverged_from(&tx.cx, original, name)));
            }
            Ok(())
        });
        change.await
    }
}

impl Routed for AmendReplication {
    fn shard(&self) -> Shard {
        match &self.amendment {
            Some(Amendment::CreateDiverged(name)) => Namespaces::shard_of(name),
            _ => Namespaces::shard_of(&self.name),
        }
    }
}

impl Request for AmendReplication {
    const METHOD: &str = "AmendReplication";
    type Service = Replicator;
    type Reply = ();

    async fn serve(&self, replicator: &Arc<Replicator>) -> Result<()> {
        let key = NamespaceKey(self.namespace);
        if let Some(Amendment::CreateDiverged(name)) = &self.amendment {
            return replicator.create_diverged(&*replicator.namespace(key)?, name).await;
        }
        // By name, since the sender's registry may have a new namespace before this node's has.
        let edit = replicator.namespaces.edit_in_any_role(&self.name, |_, namespace| {
            let old_role = namespace.replication_role();
            // The name may have passed to another namespace.
            let is_same = namespace.key() == key;
            let own = namespace.replication.as_mut().filter(|_| is_same);
            let own = own.ok_or_else(|| Error::NamespaceNotFound(self.name.clone()))?;
            match &self.amendment {
                Some(Amendment::ApplyHeartbeat(heartbeat)) => {
                    replicator.apply_heartbeat(namespace, heartbeat)?
                }
                Some(Amendment::Copied(queue_id)) if !own.leads() => {
                    own.queue_id = *queue_id;
                    own.is_restored = false;
                }
                Some(amendment @ (Amendment::HandOver(attempt) | Amendment::GiveUp(attempt))) => {
                    let has_succeeded = matches!(amendment, Amendment::HandOver(_));
                    own.end_handover(*attempt, has_succeeded);
                }
                Some(Amendment::Recovered(version)) if own.version == *version => own.is_recovering = false,
                Some(Amendment::ParentsTold(version)) if own.version == *version => {
                    own.has_parents_to_tell = false;
                }
                _ => {}
            }
            let new_role = namespace.replication_role();
            Ok((new_role != old_role).then_some(new_role))
        });
        if let Some(replication_role) = edit.await? {
            tracing::info!(namespace = ?self.name, ?replication_role, "this cluster has changed its role");
        }
        Ok(())
    }
}
