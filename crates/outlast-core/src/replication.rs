//! Which of two clusters is a namespace's active cluster, and how that changes.
//!
//! Each failover raises the version by one, and the side with the higher version is believed. Knows nothing
//! of how entities get from one side to the other.

use std::time::Duration;

pub use outlast_proto::own::ReplicationRole;

use crate::namespace::{Copied, Namespace, NamespaceRegistry, Registration};
use crate::nexus::EndpointRegistry;
pub use crate::schema::replication::{Catalog, Handover, Peer, Replication};
use crate::{Context, Error, Result, Time, wire_span};

/// How long the active cluster stays frozen for a standby that does not catch up.
pub const HANDOVER_MAX: Duration = Duration::from_secs(20);
/// How far the other cluster's clock may be ahead.
const CLOCK_SKEW: Duration = Duration::from_secs(10);
const DIVERGED_INFIX: &str = ".diverged-";

impl Replication {
    /// Whether changes are made here, or were until it froze.
    pub fn leads(&self) -> bool {
        matches!(self.replication_role(), ReplicationRole::Active | ReplicationRole::Handover)
    }

    /// An attempt that is under way goes on.
    pub fn begin_handover(&mut self, cx: &Context) -> Handover {
        self.set_replication_role(ReplicationRole::Handover);
        *self.handover.get_or_insert(Handover { stamp: cx.new_stamp(), give_up_at: cx.now + HANDOVER_MAX })
    }

    /// In place of a handover: the standby has more than this side, which has nothing to send.
    pub fn resign(&mut self) {
        if self.is_restored && self.leads() {
            (self.replication_role, self.version) = (ReplicationRole::Standby.into(), self.version + 1);
        }
    }

    /// Does nothing if that attempt has ended already.
    pub fn end_handover(&mut self, attempt: Handover, has_succeeded: bool) {
        if self.handover.take_if(|it| *it == attempt).is_some() {
            self.version += i64::from(has_succeeded);
            self.set_replication_role(if has_succeeded {
                ReplicationRole::Standby
            } else {
                ReplicationRole::Active
            });
        }
    }

    /// What one incarnation of the standby has taken from the replication queue, another lacks. So that one gets a new replication queue.
    pub fn note_peer_incarnation(&mut self, incarnation: i64, now: Time) {
        let has_changed = self.peer_incarnation.replace(incarnation).is_some_and(|last| last != incarnation);
        if has_changed && self.leads() {
            self.handover.into_iter().for_each(|attempt| self.end_handover(attempt, false));
            self.queue_id = now.micros as u64;
        }
    }
}

impl Namespace {
    pub fn replication_role(&self) -> ReplicationRole {
        self.replication.as_ref().map_or(ReplicationRole::Active, |it| it.replication_role())
    }

    /// Only if it has a peer.
    pub fn replicated(&self) -> Option<&Replication> {
        self.replication.as_deref().filter(|it| !it.peer.is_empty())
    }

    /// The other cluster, if that is the active cluster.
    pub fn active_peer(&self) -> Option<&str> {
        self.replicated().filter(|it| it.replication_role() == ReplicationRole::Standby).map(|it| &*it.peer)
    }

    pub fn failover_version(&self) -> i64 {
        self.replication.as_ref().map_or(0, |it| it.version)
    }

    /// Takes what the peer says of its own copy. `wins_ties` must be true on one cluster of the two.
    pub fn hear(&mut self, theirs: &Namespace, peer_secret: &[u8], wins_ties: bool, now: Time) {
        let (Some(own), Some(other)) = (self.replicated(), theirs.replication.as_deref()) else { return };
        let mut own = Replication { peer_secret: peer_secret.to_vec(), ..own.clone() };
        let is_tied = other.version == own.version && other.leads();
        let is_overruled = other.version > own.version || (is_tied && own.leads() && !wins_ties);
        if is_overruled {
            // A side that hands over has stepped down before the other's version rises, so this one was forced to.
            own.has_parents_to_tell |= own.leads();
            own.set_replication_role(match (other.leads(), own.is_restored) {
                (true, _) => ReplicationRole::Standby,
                (false, true) => ReplicationRole::Handover,
                (false, false) => ReplicationRole::Active,
            });
            (own.version, own.handover, own.is_recovering) = (other.version, None, false);
        }
        if is_overruled || (is_tied && !own.leads()) {
            let is_newer = |it: &&Copied| self.copied.as_ref().is_none_or(|own| own.at < it.at);
            let copied = theirs.copied.as_ref().filter(is_newer).map(|it| gone_back_at(it.at));
            let copied = copied.or(self.copied.take());
            // The settings in a backup count only once an operator has chosen to go on with it.
            if !other.is_restored {
                self.clone_from(theirs);
            }
            self.copied = copied;
        }
        let lacks_some = is_overruled
            && own.replication_role() == ReplicationRole::Active
            && own.queue_id != other.queue_id;
        self.replication = Some(own.into());
        if lacks_some {
            self.go_back(now);
        }
    }

    /// What the peer of that cluster begins with.
    pub fn as_standby(&self, active_cluster: &str, peer_secret: &[u8]) -> Self {
        let (peer, origin) = (active_cluster.to_owned(), active_cluster.to_owned());
        let standby = Replication {
            replication_role: ReplicationRole::Standby.into(),
            peer,
            origin,
            ..Default::default()
        };
        let mut namespace = self.clone();
        (namespace.replication, namespace.copied) = (Some(standby.into()), None);
        namespace.hear(self, peer_secret, false, Time::default());
        namespace
    }

    /// Makes a standby the active cluster, whatever the other is doing.
    pub fn take_over(&mut self, cx: &Context) -> Result<()> {
        let Some(own) =
            self.replication.as_mut().filter(|it| it.replication_role() == ReplicationRole::Standby)
        else {
            return Ok(());
        };
        if own.queue_id == 0 {
            return Err(Error::Precondition("the standby has yet to finish its first copy".into()));
        }
        own.set_replication_role(ReplicationRole::Active);
        (own.version, own.is_restored) = (own.version + 1, false);
        self.go_back(cx.now);
        Ok(())
    }

    /// It becomes active without all that the other side had.
    fn go_back(&mut self, now: Time) {
        self.replication
            .iter_mut()
            .for_each(|own| (own.is_recovering, own.has_parents_to_tell) = (true, true));
        // Runs tell the two sides' events apart by this time, so it must be new.
        let earliest = self.copied.as_ref().map_or(now, |it| it.at + Duration::from_micros(1));
        self.copied = Some(gone_back_at(now.max(earliest)));
    }

    /// It is in a copy of a store, which has no replication queue and may be behind its peer.
    pub fn note_copied(&mut self, copied: Copied) {
        if let Some(own) = self.replication.as_mut().filter(|it| it.queue_id != 0 && !it.peer.is_empty()) {
            (own.queue_id, own.handover, own.is_restored) = (copied.at.micros as u64, None, true);
            if own.leads() {
                own.set_replication_role(ReplicationRole::Handover);
            }
        }
        self.copied = Some(copied);
    }

    /// How the names of the namespaces begin that keep what this one has lost.
    pub fn diverged_prefix(&self) -> String {
        [self.name(), DIVERGED_INFIX].concat()
    }

    /// Where the events go that the active cluster has turned out to lack.
    pub fn diverged_name(&self) -> String {
        let at = jiff::Timestamp::from(self.copied.as_ref().map_or(Time::default(), |it| it.at));
        format!("{}{}", self.diverged_prefix(), at.strftime("%Y%m%d-%H%M%S"))
    }
}

impl NamespaceRegistry {
    /// Tells a store from its copies, which have the same cluster id. It is zero until the store is copied or goes back.
    pub fn incarnation(&self) -> i64 {
        self.cluster().copied.as_ref().map_or(0, |copied| copied.at.micros)
    }

    pub fn catalog(&self) -> Catalog {
        let namespaces = self.iter().filter(|it| it.replication_role() != ReplicationRole::Diverged);
        Catalog {
            namespace_ids: namespaces.map(|it| (it.name().to_owned(), it.id().to_owned())).collect(),
            endpoints: self.endpoints().without_descriptions(),
        }
    }

    /// Of the other cluster that the namespace is on.
    pub(crate) fn peer_catalog(&self, namespace: &Namespace) -> Option<&Catalog> {
        Some(&self.cluster().peers.get(&namespace.replicated()?.peer)?.catalog)
    }

    /// The id of the namespace that a workflow of `sender` means by `name`. Each cluster may have its own of that
    /// name, as with `default`. The one on the sender's first cluster is meant, so that a failover changes nothing.
    pub(crate) fn namespace_id_for(&self, sender: &Namespace, name: &str) -> Option<&str> {
        let here = self.find(name).map(|it| it.id());
        let there = self.peer_catalog(sender).and_then(|it| it.namespace_ids.get(name)).map(String::as_str);
        let began_there = sender.replicated().is_some_and(|it| it.origin == it.peer);
        if began_there { there.or(here) } else { here.or(there) }
    }

    /// The registry with the endpoint that a workflow of `caller` means: the one that has `id`, or else `name`.
    /// This cluster's comes before its peer's, and stands in if neither has the endpoint.
    pub fn endpoints_for(&self, caller: &Namespace, id: Option<&str>, name: &str) -> &EndpointRegistry {
        let Some(catalog) = self.peer_catalog(caller) else { return self.endpoints() };
        let both = [self.endpoints(), &catalog.endpoints];
        let by_id = id.and_then(|id| both.into_iter().find(|it| it.find(id).is_ok()));
        by_id.or_else(|| both.into_iter().find(|it| it.named(name).is_some())).unwrap_or(self.endpoints())
    }
}

fn gone_back_at(at: Time) -> Copied {
    Copied { at, row_ids_end: 0, started_before: Some(at + CLOCK_SKEW) }
}

impl Registration {
    pub fn diverged_from(cx: &Context, original: &Namespace, name: &str) -> Self {
        let mut registration = Self::of_cluster(cx);
        let namespace = registration.edit();
        namespace.info.name = name.to_owned();
        namespace.info.state = outlast_proto::api::NamespaceState::Registered.into();
        namespace.info.description = format!(
            "What this cluster had of {} and the active one lacks. It stays until you delete it.",
            original.name()
        );
        namespace.config.workflow_execution_retention_ttl = wire_span(original.retention());
        namespace.search_attributes.clone_from(&original.search_attributes);
        namespace.replication = Some(
            Replication { replication_role: ReplicationRole::Diverged.into(), ..Default::default() }.into(),
        );
        registration
    }
}
