//! How the two sides learn of each other: each heartbeat and each answer carries the whole registration.

use std::sync::Arc;

use outlast_cluster::Request;
use outlast_core::namespace::{Namespace, Registration};
use outlast_core::replication::{Handover, Replication, ReplicationRole};
use outlast_core::{Error, NamespaceKey, Result, Role, RowId};
use outlast_store::ReplicationTask;
use prost::{Message, Oneof};

use super::link::{HEARTBEAT_WAIT, Identity, LONG_WAIT};
use super::{BEAT, Replicator};

pub(super) const ENTRIES_AT_ONCE: usize = 512;

outlast_proto::own_requests!(GreetPeerRequest);

#[derive(Clone, PartialEq, Message)]
pub struct Heartbeat {
    #[prost(string, tag = 1)]
    cluster_name: String,
    #[prost(string, tag = 2)]
    cluster_id: String,
    #[prost(message, required, tag = 3)]
    namespace: Namespace,
    #[prost(bytes = "vec", tag = 4)]
    callback_secret: Vec<u8>,
    #[prost(int64, tag = 5)]
    incarnation: i64,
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
}

#[derive(Clone, PartialEq, Message)]
pub struct GreetPeerRequest {
    #[prost(string, tag = 1)]
    namespace: String,
    #[prost(message, required, tag = 2)]
    heartbeat: Heartbeat,
    #[prost(oneof = "SyncRequest", tags = "3, 4, 5")]
    sync_request: Option<SyncRequest>,
}

/// What the caller asks for. Only a standby scans, or reads the replication queue.
#[derive(Clone, PartialEq, Oneof)]
pub enum SyncRequest {
    /// The entities after this key, for a full copy.
    #[prost(int64, tag = 3)]
    Scan(i64),
    /// The oldest entries of the replication queue, now that it has these.
    #[prost(message, tag = 4)]
    ReplicationQueue(Entries),
    /// Only who answers at this address.
    #[prost(message, tag = 5)]
    Identity(()),
}

#[derive(Clone, PartialEq, Message)]
pub struct Entries(#[prost(message, repeated, tag = 1)] pub Vec<ReplicationTask>);

#[derive(Clone, PartialEq, Message)]
pub struct GreetPeerResponse {
    #[prost(message, required, tag = 1)]
    heartbeat: Heartbeat,
    #[prost(message, repeated, tag = 2)]
    pub entries: Vec<ReplicationTask>,
    /// Where the scan goes on, unless it has ended.
    #[prost(int64, optional, tag = 3)]
    pub scanned_to: Option<i64>,
    /// Of the oldest entry of the replication queue.
    #[prost(uint64, tag = 4)]
    pub age_us: u64,
}

impl GreetPeerResponse {
    pub fn theirs(&self) -> Replication {
        self.heartbeat.namespace.replicated().cloned().unwrap_or_default()
    }
}

impl Replicator {
    fn heartbeat(&self, key: NamespaceKey) -> Result<Heartbeat> {
        let (registry, mut namespace) =
            (self.node.registry.snapshot(), Arc::unwrap_or_clone(self.namespace(key)?));
        namespace.replication.iter_mut().for_each(|own| own.peer_secret.clear());
        let callback_secret = registry.endpoints().secret().into();
        Ok(Heartbeat { namespace, callback_secret, ..Heartbeat::of(self.identity()) })
    }

    pub(super) async fn ask_identity(&self, peer: &str) -> Result<Identity> {
        let (heartbeat, sync_request) = (Heartbeat::of(self.identity()), Some(SyncRequest::Identity(())));
        let request = GreetPeerRequest { namespace: String::new(), heartbeat, sync_request };
        let response: GreetPeerResponse = self.ask(peer, &request, HEARTBEAT_WAIT).await?;
        Ok(response.heartbeat.sender())
    }

    async fn send_heartbeat(
        &self,
        key: NamespaceKey,
        sync_request: Option<SyncRequest>,
    ) -> Result<GreetPeerResponse> {
        let (heartbeat, peer) = (self.heartbeat(key)?, self.replication(key)?.peer);
        let wait = if sync_request.is_some() { LONG_WAIT } else { HEARTBEAT_WAIT };
        let request =
            GreetPeerRequest { namespace: heartbeat.namespace.name().to_owned(), heartbeat, sync_request };
        let response: GreetPeerResponse = self.ask(&peer, &request, wait).await?;
        self.recognise(&response.heartbeat.cluster_name, &response.heartbeat.cluster_id).map(|()| response)
    }

    /// Tells the peer how this side stands, and acts on its answer.
    pub(super) async fn exchange_heartbeats(
        self: &Arc<Self>,
        key: NamespaceKey,
        sync_request: Option<SyncRequest>,
    ) -> Result<GreetPeerResponse> {
        let response = self.send_heartbeat(key, sync_request).await?;
        self.hear(&response.heartbeat).await.map(|()| response)
    }

    /// The node has just started. An old active cluster thus steps down before it fires a single timer.
    pub(super) async fn confirm_active(self: Arc<Self>, key: NamespaceKey) {
        while let Ok(response) = self.send_heartbeat(key, None).await
            && self.hear(&response.heartbeat).await.is_err()
        {
            tokio::time::sleep(BEAT).await;
        }
        self.node.lift_startup_fence(key);
    }

    async fn hear(self: &Arc<Self>, heartbeat: &Heartbeat) -> Result<()> {
        let own = self.namespace(heartbeat.namespace.key())?;
        let mut heard = Namespace::clone(&own);
        self.take_heartbeat(&mut heard, heartbeat)?;
        // Nearly always there is no news, and a change would be announced to every node.
        if heard != *own {
            self.amend(own.key(), Amendment::Hear(heartbeat.clone().into())).await?;
        }
        Ok(())
    }

    fn take_heartbeat(&self, own: &mut Namespace, heartbeat: &Heartbeat) -> Result<()> {
        let (here, there) = (self.cluster_name(), &*heartbeat.cluster_name);
        let has_peer = |it: &Namespace, peer: &str| it.replicated().is_some_and(|it| it.peer == peer);
        // A side that has taken over may have given this one up, which must step down all the same.
        let is_paired = has_peer(&heartbeat.namespace, here) || has_outlived(&heartbeat.namespace, own);
        if !has_peer(own, there) || !is_paired {
            return Err(Error::Precondition(format!(
                "{here:?} does not replicate {} with {there:?}",
                own.name()
            )));
        }
        let now = self.node.world.now();
        own.hear(&heartbeat.namespace, &heartbeat.callback_secret, here > there, now);
        own.replication.iter_mut().for_each(|own| own.note_peer_incarnation(heartbeat.incarnation, now));
        Ok(())
    }

    pub async fn answer_heartbeat(self: &Arc<Self>, request: GreetPeerRequest) -> Result<GreetPeerResponse> {
        let GreetPeerRequest { heartbeat, sync_request, .. } = request;
        let (key, theirs) =
            (heartbeat.namespace.key(), heartbeat.namespace.replicated().cloned().unwrap_or_default());
        self.recognise(&heartbeat.cluster_name, &heartbeat.cluster_id)?;
        if sync_request == Some(SyncRequest::Identity(())) {
            return Ok(GreetPeerResponse { heartbeat: Heartbeat::of(self.identity()), ..Default::default() });
        }
        // An old side need only hear that it is to step down. One that is starting may not take calls yet.
        let is_outlived = self.namespace(key).is_ok_and(|known| has_outlived(&known, &heartbeat.namespace));
        if is_outlived && !self.is_known_incarnation(&heartbeat.sender())? && theirs.leads() {
            return Ok(GreetPeerResponse { heartbeat: self.heartbeat(key)?, ..Default::default() });
        }
        self.admit(&heartbeat.sender()).await?;
        if self.node.registry.snapshot().by_key(key).is_none()
            && theirs.leads()
            && theirs.peer == self.site.name
        {
            self.become_standby(&heartbeat).await?;
        }
        let known = self.namespace(key)?;
        if known.replicated().is_none_or(|own| own.peer != heartbeat.cluster_name)
            && has_outlived(&known, &heartbeat.namespace)
        {
            return Ok(GreetPeerResponse { heartbeat: self.heartbeat(key)?, ..Default::default() });
        }
        self.hear(&heartbeat).await?;
        let (own, mut response) = (self.replication(key)?, GreetPeerResponse::default());
        match sync_request.filter(|_| own.leads() && own.version == theirs.version) {
            Some(SyncRequest::Scan(after)) => {
                if after == 0 {
                    // From here on, whatever the scan misses is in the replication queue.
                    self.entities.quiesce(key).await?;
                }
                if let Some((entries, RowId(last))) = self.entities.scan(key, RowId(after)).await? {
                    (response.entries, response.scanned_to) = (entries, Some(last));
                }
            }
            Some(SyncRequest::ReplicationQueue(Entries(done))) if own.queue_id == theirs.queue_id => {
                self.store.forget_replication_tasks(key, done).await?;
                response.entries = self.store.replication_tasks(key, ENTRIES_AT_ONCE).await?;
                match (response.entries.first(), own.handover) {
                    (Some(oldest), _) => {
                        response.age_us = (self.node.world.now() - oldest.at).as_micros() as u64
                    }
                    (None, Some(attempt)) => self.finish_handover(key, attempt).await?,
                    (None, None) => {}
                }
            }
            _ => {}
        }
        Ok(GreetPeerResponse { heartbeat: self.heartbeat(key)?, ..response })
    }

    /// An empty namespace of the same name makes way, as the `default` of a new server must.
    async fn become_standby(self: &Arc<Self>, heartbeat: &Heartbeat) -> Result<()> {
        let (theirs, here) = (&heartbeat.namespace, self.cluster_name());
        let name = theirs.name();
        outlast_core::validate::name(&self.node.limits, "namespace", name)?;
        self.node.cluster.require(Role::History.shard_of(name))?;
        let _alone = self.becoming_standby.lock().await;
        if self.node.registry.snapshot().by_key(theirs.key()).is_some() {
            return Ok(());
        }
        let taken =
            || Error::Precondition(format!("{here:?} has a namespace {name} of its own, which is not empty"));
        let rival = self.node.registry.snapshot().find(name).cloned();
        if let Some(rival) = &rival {
            self.node.registry.snapshot().endpoints().require_no_target_in(rival.key())?;
            if rival.replicated().is_some() || !self.store.entity_refs(rival.key(), 1).await?.is_empty() {
                return Err(taken());
            }
            // Or a workflow could start in it before it goes.
            self.set_in_handover(name, true).await?;
            self.entities.quiesce(rival.key()).await?;
            if !self.store.entity_refs(rival.key(), 1).await?.is_empty() {
                return self.set_in_handover(name, false).await.and(Err(taken()));
            }
        }
        let change = self.namespaces.change(name, |tx| {
            match tx.execution.current.as_mut().filter(|it| it.namespace().is_in_service()) {
                Some(it) if it.namespace().key() == theirs.key() => return Ok(()),
                Some(it)
                    if rival.is_some_and(|rival| rival.key() == it.namespace().key())
                        && it.namespace().replication_role() == ReplicationRole::Handover =>
                {
                    it.edit().delete(&tx.cx)
                }
                Some(_) => return Err(taken()),
                None => {}
            }
            let standby = theirs.as_standby(&heartbeat.cluster_name, &heartbeat.callback_secret);
            tx.execution.next = Some(Registration::of(standby));
            Ok(())
        });
        change.await
    }

    pub(super) async fn amend(self: &Arc<Self>, key: NamespaceKey, amendment: Amendment) -> Result<()> {
        self.node.cluster.ask(self, &Amend { namespace: key.0, amendment: Some(amendment) }).await
    }
}

/// Whether the first has taken over from the second, which does not know that yet.
fn has_outlived(new: &Namespace, old: &Namespace) -> bool {
    let roles = new.replication.as_ref().zip(old.replication.as_ref());
    roles.is_some_and(|(new, old)| new.leads() && new.version > old.version)
}

/// Changes a namespace's registration, on the node that has it.
#[derive(Message)]
pub(super) struct Amend {
    #[prost(int64, tag = 1)]
    namespace: i64,
    #[prost(oneof = "Amendment", tags = "2, 3, 4, 5, 6, 7, 8")]
    amendment: Option<Amendment>,
}

#[derive(Clone, PartialEq, Oneof)]
pub(super) enum Amendment {
    #[prost(message, boxed, tag = 2)]
    Hear(Box<Heartbeat>),
    /// The standby has finished a full copy, as of the start of this replication queue.
    #[prost(fixed64, tag = 3)]
    Copied(u64),
    #[prost(message, tag = 4)]
    HandOver(Handover),
    #[prost(message, tag = 5)]
    GiveUp(Handover),
    /// Every entity has heard of the forced failover to this version.
    #[prost(int64, tag = 6)]
    Recovered(i64),
    /// Makes a namespace of this name, to keep what has diverged.
    #[prost(string, tag = 7)]
    MakeRoom(String),
    /// The parents in this cluster's other namespaces have heard of the failover to this version.
    #[prost(int64, tag = 8)]
    ParentsTold(i64),
}

impl Request for Amend {
    const METHOD: &str = "AmendReplication";
    type Service = Replicator;
    type Reply = ();

    async fn serve(&self, replicator: &Arc<Replicator>) -> Result<()> {
        let (namespaces, known) =
            (&replicator.namespaces, replicator.namespace(NamespaceKey(self.namespace))?);
        if let Some(Amendment::MakeRoom(name)) = &self.amendment {
            let change = namespaces.change(name, |tx| {
                if !tx.execution.current.as_ref().is_some_and(|it| it.namespace().is_in_service()) {
                    tx.execution.next = Some(Registration::diverged_from(&tx.cx, &known, name));
                }
                Ok(())
            });
            return change.await;
        }
        let edit = namespaces.edit_in_any_role(known.name(), |_, namespace| {
            let (was, is_same) = (namespace.replication_role(), namespace.key() == known.key());
            let own = namespace.replication.as_mut().filter(|_| is_same);
            let own = own.ok_or_else(|| Error::NamespaceNotFound(known.name().to_owned()))?;
            match &self.amendment {
                Some(Amendment::Hear(heartbeat)) => replicator.take_heartbeat(namespace, heartbeat)?,
                Some(Amendment::Copied(queue_id)) if !own.leads() => {
                    (own.queue_id, own.is_restored) = (*queue_id, false)
                }
                Some(Amendment::HandOver(attempt)) => own.end_handover(*attempt, true),
                Some(Amendment::GiveUp(attempt)) => own.end_handover(*attempt, false),
                Some(Amendment::Recovered(version)) if own.version == *version => own.is_recovering = false,
                Some(Amendment::ParentsTold(version)) if own.version == *version => {
                    own.has_parents_to_tell = false
                }
                _ => {}
            }
            Ok(Some(namespace.replication_role()).filter(|replication_role| *replication_role != was))
        });
        edit.await?.inspect(
            |replication_role| tracing::info!(namespace = ?known.name(), ?replication_role, "this cluster has changed sides"),
        );
        Ok(())
    }
}
