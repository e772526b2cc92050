//! How the two sides learn of each other: each greeting and each answer carries the whole registration.

use std::sync::Arc;

use outlast_cluster::Request;
use outlast_core::namespace::{Namespace, Registration};
use outlast_core::replication::{Handover, Replication, Side};
use outlast_core::{Error, Key, NamespaceKey, Result, Role};
use outlast_store::Unsent;
use prost::{Message, Oneof};

use super::link::{GREETING_WAIT, Identity, LONG_WAIT};
use super::{BEAT, Replicator};

pub(super) const ENTRIES_AT_ONCE: usize = 512;

outlast_proto::own_requests!(GreetPeerRequest);

#[derive(Clone, PartialEq, Message)]
pub struct Greeting {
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

impl Greeting {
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
    greeting: Greeting,
    #[prost(oneof = "Wish", tags = "3, 4, 5")]
    wish: Option<Wish>,
}

/// What the caller asks for. Only a standby scans, or reads the feed.
#[derive(Clone, PartialEq, Oneof)]
pub enum Wish {
    /// The machines after this key, for a full copy.
    #[prost(int64, tag = 3)]
    Scan(i64),
    /// The oldest entries of the feed, now that it has these.
    #[prost(message, tag = 4)]
    Feed(Entries),
    /// Only who answers at this address.
    #[prost(message, tag = 5)]
    Identity(()),
}

#[derive(Clone, PartialEq, Message)]
pub struct Entries(#[prost(message, repeated, tag = 1)] pub Vec<Unsent>);

#[derive(Clone, PartialEq, Message)]
pub struct GreetPeerResponse {
    #[prost(message, required, tag = 1)]
    greeting: Greeting,
    #[prost(message, repeated, tag = 2)]
    pub entries: Vec<Unsent>,
    /// Where the scan goes on, unless it has ended.
    #[prost(int64, optional, tag = 3)]
    pub scanned_to: Option<i64>,
    /// Of the oldest entry of the feed.
    #[prost(uint64, tag = 4)]
    pub age_us: u64,
}

impl GreetPeerResponse {
    pub fn theirs(&self) -> Replication {
        self.greeting.namespace.replicated().cloned().unwrap_or_default()
    }
}

impl Replicator {
    fn greeting(&self, key: NamespaceKey) -> Result<Greeting> {
        let (directory, mut namespace) =
            (self.shared.directory(), Arc::unwrap_or_clone(self.namespace(key)?));
        namespace.replication.iter_mut().for_each(|own| own.peer_secret.clear());
        let callback_secret = directory.endpoints().secret().into();
        Ok(Greeting { namespace, callback_secret, ..Greeting::of(self.identity()) })
    }

    pub(super) async fn ask_identity(&self, peer: &str) -> Result<Identity> {
        let (greeting, wish) = (Greeting::of(self.identity()), Some(Wish::Identity(())));
        let request = GreetPeerRequest { namespace: String::new(), greeting, wish };
        let response: GreetPeerResponse = self.ask(peer, &request, GREETING_WAIT).await?;
        Ok(response.greeting.sender())
    }

    async fn send_greeting(&self, key: NamespaceKey, wish: Option<Wish>) -> Result<GreetPeerResponse> {
        let (greeting, peer) = (self.greeting(key)?, self.replication(key)?.peer);
        let wait = if wish.is_some() { LONG_WAIT } else { GREETING_WAIT };
        let request = GreetPeerRequest { namespace: greeting.namespace.name().to_owned(), greeting, wish };
        let response: GreetPeerResponse = self.ask(&peer, &request, wait).await?;
        self.recognise(&response.greeting.cluster_name, &response.greeting.cluster_id).map(|()| response)
    }

    /// Tells the peer how this side stands, and acts on its answer.
    pub(super) async fn greet(
        self: &Arc<Self>,
        key: NamespaceKey,
        wish: Option<Wish>,
    ) -> Result<GreetPeerResponse> {
        let response = self.send_greeting(key, wish).await?;
        self.hear(&response.greeting).await.map(|()| response)
    }

    /// The node has just started. An old active side thus steps down before it fires a single timer.
    pub(super) async fn make_sure(self: Arc<Self>, key: NamespaceKey) {
        while let Ok(response) = self.send_greeting(key, None).await
            && self.hear(&response.greeting).await.is_err()
        {
            tokio::time::sleep(BEAT).await;
        }
        self.shared.stop_hesitating(key);
    }

    async fn hear(self: &Arc<Self>, greeting: &Greeting) -> Result<()> {
        let own = self.namespace(greeting.namespace.key())?;
        let mut heard = Namespace::clone(&own);
        self.take_greeting(&mut heard, greeting)?;
        // Nearly always there is no news, and a change would be announced to every node.
        if heard != *own {
            self.amend(own.key(), Amendment::Hear(greeting.clone().into())).await?;
        }
        Ok(())
    }

    fn take_greeting(&self, own: &mut Namespace, greeting: &Greeting) -> Result<()> {
        let (here, there) = (self.cluster_name(), &*greeting.cluster_name);
        let has_peer = |it: &Namespace, peer: &str| it.replicated().is_some_and(|it| it.peer == peer);
        // A side that has taken over may have given this one up, which must step down all the same.
        let is_paired = has_peer(&greeting.namespace, here) || has_outlived(&greeting.namespace, own);
        if !has_peer(own, there) || !is_paired {
            return Err(Error::Precondition(format!(
                "{here:?} does not replicate {} with {there:?}",
                own.name()
            )));
        }
        let now = self.shared.world.now();
        own.hear(&greeting.namespace, &greeting.callback_secret, here > there, now);
        own.replication.iter_mut().for_each(|own| own.note_peer_incarnation(greeting.incarnation, now));
        Ok(())
    }

    pub async fn answer_greeting(self: &Arc<Self>, request: GreetPeerRequest) -> Result<GreetPeerResponse> {
        let GreetPeerRequest { greeting, wish, .. } = request;
        let (key, theirs) =
            (greeting.namespace.key(), greeting.namespace.replicated().cloned().unwrap_or_default());
        self.recognise(&greeting.cluster_name, &greeting.cluster_id)?;
        if wish == Some(Wish::Identity(())) {
            return Ok(GreetPeerResponse { greeting: Greeting::of(self.identity()), ..Default::default() });
        }
        // An old side need only hear that it is to step down. One that is starting may not take calls yet.
        let is_outlived = self.namespace(key).is_ok_and(|known| has_outlived(&known, &greeting.namespace));
        if is_outlived && !self.is_known_incarnation(&greeting.sender())? && theirs.leads() {
            return Ok(GreetPeerResponse { greeting: self.greeting(key)?, ..Default::default() });
        }
        self.admit(&greeting.sender()).await?;
        if self.shared.directory().by_key(key).is_none() && theirs.leads() && theirs.peer == self.site.name {
            self.become_standby(&greeting).await?;
        }
        let known = self.namespace(key)?;
        if known.replicated().is_none_or(|own| own.peer != greeting.cluster_name)
            && has_outlived(&known, &greeting.namespace)
        {
            return Ok(GreetPeerResponse { greeting: self.greeting(key)?, ..Default::default() });
        }
        self.hear(&greeting).await?;
        let (own, mut response) = (self.replication(key)?, GreetPeerResponse::default());
        match wish.filter(|_| own.leads() && own.version == theirs.version) {
            Some(Wish::Scan(after)) => {
                if after == 0 {
                    // From here on, whatever the scan misses is in the feed.
                    self.shared.quiesce(key).await?;
                }
                if let Some((entries, Key(last))) = self.shared.scan(key, Key(after)).await? {
                    (response.entries, response.scanned_to) = (entries, Some(last));
                }
            }
            Some(Wish::Feed(Entries(done))) if own.feed == theirs.feed => {
                self.shared.store.forget_unsent(key, done).await?;
                response.entries = self.shared.store.unsent(key, ENTRIES_AT_ONCE).await?;
                match (response.entries.first(), own.handover) {
                    (Some(oldest), _) => {
                        response.age_us = (self.shared.world.now() - oldest.at).as_micros() as u64
                    }
                    (None, Some(attempt)) => self.finish_handover(key, attempt).await?,
                    (None, None) => {}
                }
            }
            _ => {}
        }
        Ok(GreetPeerResponse { greeting: self.greeting(key)?, ..response })
    }

    /// An empty namespace of the same name makes way, as the `default` of a new server must.
    async fn become_standby(self: &Arc<Self>, greeting: &Greeting) -> Result<()> {
        let (theirs, here) = (&greeting.namespace, self.cluster_name());
        let name = theirs.name();
        outlast_core::validate::name(&self.shared.limits, "namespace", name)?;
        self.shared.cluster.require(Role::History.slot_of(name))?;
        let _alone = self.becoming_standby.lock().await;
        if self.shared.directory().by_key(theirs.key()).is_some() {
            return Ok(());
        }
        let taken =
            || Error::Precondition(format!("{here:?} has a namespace {name} of its own, which is not empty"));
        let rival = self.shared.directory().find(name).cloned();
        if let Some(rival) = &rival {
            self.shared.directory().endpoints().require_no_target_in(rival.key())?;
            if rival.replicated().is_some() || !self.shared.store.residents(rival.key(), 1).await?.is_empty()
            {
                return Err(taken());
            }
            // Or a workflow could start in it before it goes.
            self.set_frozen(name, true).await?;
            self.shared.quiesce(rival.key()).await?;
            if !self.shared.store.residents(rival.key(), 1).await?.is_empty() {
                return self.set_frozen(name, false).await.and(Err(taken()));
            }
        }
        let change = self.namespaces.change(name, |turn| {
            match turn.family.current.as_mut().filter(|it| it.namespace().is_in_service()) {
                Some(it) if it.namespace().key() == theirs.key() => return Ok(()),
                Some(it)
                    if rival.is_some_and(|rival| rival.key() == it.namespace().key())
                        && it.namespace().side() == Side::Frozen =>
                {
                    it.edit().delete(&turn.cx)
                }
                Some(_) => return Err(taken()),
                None => {}
            }
            let standby = theirs.as_standby(&greeting.cluster_name, &greeting.callback_secret);
            turn.family.next = Some(Registration::of(standby));
            Ok(())
        });
        change.await
    }

    pub(super) async fn amend(self: &Arc<Self>, key: NamespaceKey, amendment: Amendment) -> Result<()> {
        self.shared.cluster.ask(self, &Amend { namespace: key.0, amendment: Some(amendment) }).await
    }
}

/// Whether the first has taken over from the second, which does not know that yet.
fn has_outlived(new: &Namespace, old: &Namespace) -> bool {
    let sides = new.replication.as_ref().zip(old.replication.as_ref());
    sides.is_some_and(|(new, old)| new.leads() && new.version > old.version)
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
    Hear(Box<Greeting>),
    /// The standby has finished a full copy, as of the start of this feed.
    #[prost(fixed64, tag = 3)]
    Copied(u64),
    #[prost(message, tag = 4)]
    HandOver(Handover),
    #[prost(message, tag = 5)]
    GiveUp(Handover),
    /// Every machine has heard of the forced failover to this version.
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
            let change = namespaces.change(name, |turn| {
                if !turn.family.current.as_ref().is_some_and(|it| it.namespace().is_in_service()) {
                    turn.family.next = Some(Registration::diverged_from(&turn.cx, &known, name));
                }
                Ok(())
            });
            return change.await;
        }
        let edit = namespaces.edit_any_side(known.name(), |_, namespace| {
            let (was, is_same) = (namespace.side(), namespace.key() == known.key());
            let own = namespace.replication.as_mut().filter(|_| is_same);
            let own = own.ok_or_else(|| Error::NamespaceNotFound(known.name().to_owned()))?;
            match &self.amendment {
                Some(Amendment::Hear(greeting)) => replicator.take_greeting(namespace, greeting)?,
                Some(Amendment::Copied(feed)) if !own.leads() => (own.feed, own.is_restored) = (*feed, false),
                Some(Amendment::HandOver(attempt)) => own.end_handover(*attempt, true),
                Some(Amendment::GiveUp(attempt)) => own.end_handover(*attempt, false),
                Some(Amendment::Recovered(version)) if own.version == *version => own.is_recovering = false,
                Some(Amendment::ParentsTold(version)) if own.version == *version => {
                    own.has_parents_to_tell = false
                }
                _ => {}
            }
            Ok(Some(namespace.side()).filter(|side| *side != was))
        });
        edit.await?.inspect(
            |side| tracing::info!(namespace = ?known.name(), ?side, "this cluster has changed sides"),
        );
        Ok(())
    }
}
