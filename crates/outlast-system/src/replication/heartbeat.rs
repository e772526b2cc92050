//! How the two clusters learn of each other: each heartbeat, and each answer, carries the whole registration.

use std::fmt;
use std::sync::Arc;

use outlast_core::namespace::{Namespace, Registration};
use outlast_core::replication::{Replication, ReplicationRole};
use outlast_core::{Error, NamespaceKey, Result, Role, validate};
use outlast_store::ReplicationTask;

use super::link::{HEARTBEAT_WAIT, LONG_WAIT, has_peer};
use super::standby::copy_needs_same_release;
use super::{RETRY_PAUSE, Replicator};
use crate::schema::amend_replication::Amendment;
use crate::schema::greet_peer_request::SyncRequest;
use crate::schema::{GreetPeerRequest, GreetPeerResponse, Heartbeat, Identity, ScanNamespace};

outlast_proto::own_requests!(GreetPeerRequest);

/// Leaves out the secret.
impl fmt::Debug for Heartbeat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Heartbeat")
            .field("cluster_name", &self.cluster_name)
            .field("cluster_id", &self.cluster_id)
            .field("incarnation", &self.incarnation)
            .field("namespace", &self.namespace)
            .finish_non_exhaustive()
    }
}

impl Heartbeat {
    /// Says nothing of any namespace.
    fn of(Identity { name, id, incarnation }: Identity) -> Self {
        Self { cluster_name: name, cluster_id: id, incarnation, ..Self::default() }
    }

    fn sender(&self) -> Identity {
        Identity {
            name: self.cluster_name.clone(),
            id: self.cluster_id.clone(),
            incarnation: self.incarnation,
        }
    }

    /// The namespace's replication, as the sender sees it.
    fn replication(&self) -> Replication {
        self.namespace.replicated().cloned().unwrap_or_default()
    }
}

impl GreetPeerResponse {
    fn only(heartbeat: Heartbeat) -> Self {
        Self { heartbeat, serves_batches: true, ..Self::default() }
    }

    /// The namespace's replication, as the peer sees it.
    pub(super) fn theirs(&self) -> Replication {
        self.heartbeat.replication()
    }
}

impl Replicator {
    fn heartbeat(&self, key: NamespaceKey) -> Result<Heartbeat> {
        let registry = self.node.registry.snapshot();
        let mut namespace = Arc::unwrap_or_clone(self.namespace(key)?);
        if let Some(own) = &mut namespace.replication {
            own.peer_secret.clear();
        }
        let callback_secret = registry.endpoints().secret().into();
        Ok(Heartbeat { namespace, callback_secret, ..Heartbeat::of(self.identity()) })
    }

    /// Asks who answers at the peer's address.
    pub(super) async fn ask_identity(&self, peer: &str) -> Result<Identity> {
        let request = GreetPeerRequest {
            namespace: String::new(),
            heartbeat: Heartbeat::of(self.identity()),
            sync_request: Some(SyncRequest::Identity(())),
        };
        let response: GreetPeerResponse = self.ask(peer, &request, HEARTBEAT_WAIT).await?;
        Ok(response.heartbeat.sender())
    }

    async fn send_heartbeat(
        &self,
        key: NamespaceKey,
        sync_request: Option<SyncRequest>,
    ) -> Result<GreetPeerResponse> {
        let heartbeat = self.heartbeat(key)?;
        let peer = self.replication(key)?.peer;
        let wait = if sync_request.is_some() { LONG_WAIT } else { HEARTBEAT_WAIT };
        let request =
            GreetPeerRequest { namespace: heartbeat.namespace.name().to_owned(), heartbeat, sync_request };
        let response: GreetPeerResponse = self.ask(&peer, &request, wait).await?;
        self.recognise(&response.heartbeat.cluster_name, &response.heartbeat.cluster_id)?;
        Ok(response)
    }

    /// Tells the peer how this cluster stands, and acts on its answer.
    pub(super) async fn exchange_heartbeats(
        self: &Arc<Self>,
        key: NamespaceKey,
        sync_request: Option<SyncRequest>,
    ) -> Result<GreetPeerResponse> {
        let response = self.send_heartbeat(key, sync_request).await?;
        self.receive_heartbeat(&response.heartbeat).await?;
        Ok(response)
    }

    /// Lifts the start-up fence once the peer's answer is stored, or the peer cannot be asked. An old active cluster
    /// thus steps down before it fires a single timer.
    pub(super) async fn confirm_active(self: Arc<Self>, key: NamespaceKey) {
        while let Ok(response) = self.send_heartbeat(key, None).await
            && self.receive_heartbeat(&response.heartbeat).await.is_err()
        {
            tokio::time::sleep(RETRY_PAUSE).await;
        }
        self.node.lift_startup_fence(key);
    }

    /// Stores whatever the peer's heartbeat changes in this cluster's registration.
    async fn receive_heartbeat(self: &Arc<Self>, heartbeat: &Heartbeat) -> Result<()> {
        let own = self.namespace(heartbeat.namespace.key())?;
        let mut updated = Namespace::clone(&own);
        self.apply_heartbeat(&mut updated, heartbeat)?;
        // Nearly always nothing changes, and an edit would be announced to every node.
        if updated != *own {
            self.amend(own.key(), Amendment::ApplyHeartbeat(heartbeat.clone().into())).await?;
        }
        Ok(())
    }

    pub(super) fn apply_heartbeat(&self, own: &mut Namespace, heartbeat: &Heartbeat) -> Result<()> {
        let (here, there) = (self.cluster_name(), &*heartbeat.cluster_name);
        // A cluster that has taken over may have dropped this one as its peer, which must step down all the same.
        let is_paired = has_peer(&heartbeat.namespace, here) || has_superseded(&heartbeat.namespace, own);
        if !has_peer(own, there) || !is_paired {
            return Err(Error::Precondition(format!(
                "{here:?} does not replicate {} with {there:?}",
                own.name()
            )));
        }
        let now = self.node.world.now();
        let wins_ties = here > there;
        own.hear(&heartbeat.namespace, &heartbeat.callback_secret, wins_ties, now);
        if let Some(replication) = &mut own.replication {
            replication.note_peer_incarnation(heartbeat.incarnation, now);
        }
        Ok(())
    }

    pub async fn answer_heartbeat(self: &Arc<Self>, request: GreetPeerRequest) -> Result<GreetPeerResponse> {
        let GreetPeerRequest { heartbeat, sync_request, .. } = request;
        let key = heartbeat.namespace.key();
        let theirs = heartbeat.replication();
        self.recognise(&heartbeat.cluster_name, &heartbeat.cluster_id)?;
        if sync_request == Some(SyncRequest::Identity(())) {
            return Ok(GreetPeerResponse::only(Heartbeat::of(self.identity())));
        }
        // An old active cluster need only hear that it is to step down. Its incarnation is not checked at its
        // address, since a cluster that is starting may not take calls yet.
        let is_superseded =
            self.namespace(key).is_ok_and(|known| has_superseded(&known, &heartbeat.namespace));
        if is_superseded && !self.is_known_incarnation(&heartbeat.sender())? && theirs.leads() {
            return Ok(GreetPeerResponse::only(self.heartbeat(key)?));
        }
        self.admit(&heartbeat.sender()).await?;
        let is_new_here = self.node.registry.snapshot().by_key(key).is_none();
        if is_new_here && theirs.leads() && theirs.peer == self.site.name {
            self.become_standby(&heartbeat).await?;
        }
        let known = self.namespace(key)?;
        // A former peer must step down too.
        if !has_peer(&known, &heartbeat.cluster_name) && has_superseded(&known, &heartbeat.namespace) {
            return Ok(GreetPeerResponse::only(self.heartbeat(key)?));
        }
        self.receive_heartbeat(&heartbeat).await?;
        let own = self.replication(key)?;
        let is_from_standby = own.leads() && own.version == theirs.version;
        let (entries, age_us) = match sync_request {
            Some(SyncRequest::Scan(_)) => return Err(copy_needs_same_release()),
            Some(SyncRequest::ScanNamespace(scan)) if is_from_standby => {
                (self.serve_scan(key, scan).await?, 0)
            }
            Some(SyncRequest::ReplicationQueue(done))
                if is_from_standby && own.queue_id == theirs.queue_id =>
            {
                self.serve_replication_queue(key, &own, done.entries).await?
            }
            _ => (Vec::new(), 0),
        };
        // The heartbeat is made last, so that it tells of a handover that has just finished.
        Ok(GreetPeerResponse { entries, age_us, ..GreetPeerResponse::only(self.heartbeat(key)?) })
    }

    async fn serve_scan(&self, key: NamespaceKey, scan: ScanNamespace) -> Result<Vec<ReplicationTask>> {
        if scan.after.is_none() {
            // From here on, whatever the scan misses is in the replication queue.
            self.entities.quiesce(key).await?;
        }
        self.scan(key, scan.after.as_ref()).await
    }

    /// Deletes the entries that are `done`. Gives the oldest that are left, and the age of the first in microseconds.
    async fn serve_replication_queue(
        self: &Arc<Self>,
        key: NamespaceKey,
        own: &Replication,
        done: Vec<ReplicationTask>,
    ) -> Result<(Vec<ReplicationTask>, u64)> {
        self.store.forget_replication_tasks(key, done).await?;
        let entries = self.store.replication_tasks(key, self.site.batch_sizes.page_entries).await?;
        let mut age_us = 0;
        if let Some(oldest) = entries.first() {
            age_us = (self.node.world.now() - oldest.at).as_micros() as u64;
        } else if let Some(attempt) = own.handover {
            self.finish_handover(key, attempt).await?;
        }
        Ok((entries, age_us))
    }

    /// An empty namespace of the same name makes way, as the `default` of a new server must.
    async fn become_standby(self: &Arc<Self>, heartbeat: &Heartbeat) -> Result<()> {
        let (theirs, here) = (&heartbeat.namespace, self.cluster_name());
        let name = theirs.name();
        validate::name(&self.node.limits, "namespace", name)?;
        self.node.cluster.require(Role::History.shard_of(name))?;
        let _alone = self.becoming_standby.lock().await;
        if self.node.registry.snapshot().by_key(theirs.key()).is_some() {
            return Ok(());
        }
        let taken =
            || Error::Precondition(format!("{here:?} has a namespace {name} of its own, which is not empty"));
        let namesake = self.node.registry.snapshot().find(name).cloned();
        if let Some(namesake) = &namesake {
            self.node.registry.snapshot().endpoints().require_no_target_in(namesake.key())?;
            if namesake.replicated().is_some() || self.has_entities(namesake.key()).await? {
                return Err(taken());
            }
            // Otherwise a workflow could start in the namesake before it is deleted.
            self.enter_handover(name).await?;
            self.entities.quiesce(namesake.key()).await?;
            if self.has_entities(namesake.key()).await? {
                self.leave_handover(name).await?;
                return Err(taken());
            }
        }
        let is_stopped_namesake = |namespace: &Namespace| {
            namesake.as_ref().is_some_and(|namesake| namesake.key() == namespace.key())
                && namespace.replication_role() == ReplicationRole::Handover
        };
        let change = self.namespaces.change(name, |tx| {
            match tx.execution.current.as_deref_mut().filter(|current| current.namespace().is_in_service()) {
                Some(current) if current.namespace().key() == theirs.key() => return Ok(()),
                Some(current) if is_stopped_namesake(current.namespace()) => current.edit().delete(&tx.cx),
                Some(_) => return Err(taken()),
                None => {}
            }
            let standby = theirs.as_standby(&heartbeat.cluster_name, &heartbeat.callback_secret);
            tx.execution.next = Some(Box::new(Registration::of(standby)));
            Ok(())
        });
        change.await
    }

    async fn has_entities(&self, key: NamespaceKey) -> Result<bool> {
        Ok(!self.store.entity_refs(key, 1).await?.is_empty())
    }
}

/// Whether `new` has taken over from `old`, which does not know that yet.
fn has_superseded(new: &Namespace, old: &Namespace) -> bool {
    let (Some(new), Some(old)) = (&new.replication, &old.replication) else { return false };
    new.leads() && new.version > old.version
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn debug_output_shows_no_secret() {
        let secret = vec![201, 202, 203];
        let replication =
            Replication { peer: "west".into(), peer_secret: secret.clone(), ..Default::default() };
        let mut heartbeat = Heartbeat { callback_secret: secret.clone(), ..Default::default() };
        heartbeat.namespace.replication = Some(Box::new(replication));
        heartbeat.namespace.endpoints.secret = secret.clone();

        let output = format!("{heartbeat:?}");
        assert!(output.contains("west") && output.contains("EndpointRegistry"), "{output}");
        assert!(!output.contains(&format!("{secret:?}")), "{output}");
    }
}
