//! Which of two clusters is a namespace's active cluster, and how that changes.
//!
//! Each failover raises the version by one, and the cluster with the higher version is believed. Knows nothing
//! of how entities get from one cluster to the other.

use std::fmt;
use std::time::Duration;

pub use outlast_proto::own::ReplicationRole;

use crate::namespace::{Copied, Namespace, NamespaceRegistry, Registration};
use crate::nexus::EndpointRegistry;
pub use crate::schema::replication::{Catalog, Handover, Peer, Replication};
use crate::{Context, Error, Result, Time, wire_span};

/// How long the active cluster stays in handover for a standby that does not catch up.
pub const HANDOVER_MAX: Duration = Duration::from_secs(20);
/// How far the other cluster's clock may be ahead.
const CLOCK_SKEW: Duration = Duration::from_secs(10);
const DIVERGED_INFIX: &str = ".diverged-";

/// Leaves out the secret.
impl fmt::Debug for Replication {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replication")
            .field("replication_role", &self.replication_role())
            .field("peer", &self.peer)
            .field("version", &self.version)
            .field("queue_id", &self.queue_id)
            .field("handover", &self.handover)
            .field("is_recovering", &self.is_recovering)
            .field("is_restored", &self.is_restored)
            .field("origin", &self.origin)
            .field("peer_incarnation", &self.peer_incarnation)
            .field("has_parents_to_tell", &self.has_parents_to_tell)
            .finish_non_exhaustive()
    }
}

impl Replication {
    /// Whether changes are made here, or were until a handover began.
    pub fn leads(&self) -> bool {
        matches!(self.replication_role(), ReplicationRole::Active | ReplicationRole::Handover)
    }

    /// An attempt that is under way goes on.
    pub fn begin_handover(&mut self, cx: &Context) -> Handover {
        self.set_replication_role(ReplicationRole::Handover);
        *self.handover.get_or_insert(Handover { stamp: cx.new_stamp(), give_up_at: cx.now + HANDOVER_MAX })
    }

    /// In place of a handover: the standby has more than this restored cluster, which has nothing to send.
    pub fn resign(&mut self) {
        if self.is_restored && self.leads() {
            self.set_replication_role(ReplicationRole::Standby);
            self.version += 1;
        }
    }

    /// Does nothing if that attempt has ended already.
    pub fn end_handover(&mut self, attempt: Handover, has_succeeded: bool) {
        if self.handover != Some(attempt) {
            return;
        }
        self.handover = None;
        if has_succeeded {
            self.version += 1;
            self.set_replication_role(ReplicationRole::Standby);
        } else {
            self.set_replication_role(ReplicationRole::Active);
        }
    }

    /// What one incarnation of the standby has taken from the replication queue, another lacks. So a new
    /// incarnation gets a new queue id, and with it a full copy.
    pub fn note_peer_incarnation(&mut self, incarnation: i64, now: Time) {
        let has_changed = self.peer_incarnation.replace(incarnation).is_some_and(|last| last != incarnation);
        if has_changed && self.leads() {
            if let Some(attempt) = self.handover {
                let has_succeeded = false;
                self.end_handover(attempt, has_succeeded);
            }
            self.queue_id = now.micros as u64;
        }
    }
}

impl Namespace {
    pub fn replication_role(&self) -> ReplicationRole {
        self.replication.as_ref().map_or(ReplicationRole::Active, |own| own.replication_role())
    }

    /// The namespace's replication, if it has a peer.
    pub fn replicated(&self) -> Option<&Replication> {
        self.replication.as_deref().filter(|own| !own.peer.is_empty())
    }

    /// The other cluster, if that is the active cluster.
    pub fn active_peer(&self) -> Option<&str> {
        let replication = self.replicated()?;
        (replication.replication_role() == ReplicationRole::Standby).then_some(&replication.peer)
    }

    pub fn failover_version(&self) -> i64 {
        self.replication.as_ref().map_or(0, |own| own.version)
    }

    /// Takes what the peer says of its own copy. `wins_ties` must be true on one cluster of the two.
    pub fn hear(&mut self, theirs: &Namespace, peer_secret: &[u8], wins_ties: bool, now: Time) {
        let (Some(own), Some(other)) = (self.replicated(), theirs.replication.as_deref()) else { return };
        let mut own = Replication { peer_secret: peer_secret.to_vec(), ..own.clone() };
        let is_tied = other.version == own.version && other.leads();
        let is_overruled = other.version > own.version || (is_tied && own.leads() && !wins_ties);
        if is_overruled {
            // A cluster that hands over steps down before the other's version rises. So if this one still leads, the
            // failover was forced.
            own.has_parents_to_tell |= own.leads();
            let role = if other.leads() {
                ReplicationRole::Standby
            } else if own.is_restored {
                ReplicationRole::Handover
            } else {
                ReplicationRole::Active
            };
            own.set_replication_role(role);
            own.version = other.version;
            own.handover = None;
            own.is_recovering = false;
        }
        if is_overruled || (is_tied && !own.leads()) {
            self.follow_settings(theirs, other.is_restored);
        }
        let lacks_changes = is_overruled
            && own.replication_role() == ReplicationRole::Active
            && own.queue_id != other.queue_id;
        self.replication = Some(own.into());
        if lacks_changes {
            self.go_back(now);
        }
    }

    /// Takes the peer's settings, and the later of the two times at which the namespace went back.
    fn follow_settings(&mut self, theirs: &Namespace, is_peer_restored: bool) {
        let copied = match theirs.copied {
            Some(other) if self.copied.is_none_or(|own| own.at < other.at) => Some(gone_back_at(other.at)),
            _ => self.copied,
        };
        // The settings in a backup count only once an operator has chosen to go on with it.
        if !is_peer_restored {
            self.clone_from(theirs);
        }
        self.copied = copied;
    }

    /// The copy with which the standby of `active_cluster` begins.
    pub fn as_standby(&self, active_cluster: &str, peer_secret: &[u8]) -> Self {
        let standby = Replication {
            replication_role: ReplicationRole::Standby.into(),
            peer: active_cluster.to_owned(),
            origin: active_cluster.to_owned(),
            ..Default::default()
        };
        let mut namespace = self.clone();
        namespace.replication = Some(standby.into());
        namespace.copied = None;
        let wins_ties = false;
        namespace.hear(self, peer_secret, wins_ties, Time::default());
        namespace
    }

    /// Makes a standby the active cluster, whatever the other is doing.
    pub fn take_over(&mut self, cx: &Context) -> Result<()> {
        let Some(own) =
            self.replication.as_mut().filter(|own| own.replication_role() == ReplicationRole::Standby)
        else {
            return Ok(());
        };
        if own.queue_id == 0 {
            return Err(Error::Precondition("the standby has yet to finish its first copy".into()));
        }
        own.set_replication_role(ReplicationRole::Active);
        own.version += 1;
        own.is_restored = false;
        self.go_back(cx.now);
        Ok(())
    }

    /// The namespace becomes active without all that the other cluster had.
    fn go_back(&mut self, now: Time) {
        if let Some(own) = &mut self.replication {
            own.is_recovering = true;
            own.has_parents_to_tell = true;
        }
        // Runs tell the two clusters' events apart by this time, and its second names the diverged namespace. So it
        // must be in a new second, even if the clock has gone back.
        let earliest = self.copied.as_ref().map_or(now, |copied| copied.at + Duration::from_secs(1));
        self.copied = Some(gone_back_at(now.max(earliest)));
    }

    /// The namespace is in a copy of a store, which has no replication queue and may be behind its peer.
    pub fn note_copied(&mut self, copied: Copied) {
        if let Some(own) = self.replication.as_mut().filter(|own| own.queue_id != 0 && !own.peer.is_empty()) {
            own.queue_id = copied.at.micros as u64;
            own.handover = None;
            own.is_restored = true;
            if own.leads() {
                own.set_replication_role(ReplicationRole::Handover);
            }
        }
        self.copied = Some(copied);
    }

    /// The prefix of the names of the namespaces that keep what this one has lost.
    pub fn diverged_prefix(&self) -> String {
        [self.name(), DIVERGED_INFIX].concat()
    }

    /// Where the events go that the active cluster has turned out to lack.
    pub fn diverged_name(&self) -> String {
        let at = jiff::Timestamp::from(self.copied.as_ref().map_or(Time::default(), |copied| copied.at));
        format!("{}{}", self.diverged_prefix(), at.strftime("%Y%m%d-%H%M%S"))
    }
}

impl NamespaceRegistry {
    /// Tells a store from its copies, which have the same cluster id. It is zero until the store is copied or goes
    /// back.
    pub fn incarnation(&self) -> i64 {
        self.cluster().copied.as_ref().map_or(0, |copied| copied.at.micros)
    }

    pub fn catalog(&self) -> Catalog {
        let namespaces =
            self.iter().filter(|namespace| namespace.replication_role() != ReplicationRole::Diverged);
        Catalog {
            namespace_ids: namespaces
                .map(|namespace| (namespace.name().to_owned(), namespace.id().to_owned()))
                .collect(),
            endpoints: self.endpoints().without_descriptions(),
        }
    }

    /// The catalog of the other cluster that the namespace is on.
    pub(crate) fn peer_catalog(&self, namespace: &Namespace) -> Option<&Catalog> {
        Some(&self.cluster().peers.get(&namespace.replicated()?.peer)?.catalog)
    }

    /// The id of the namespace that a workflow of `sender` means by `name`. Each cluster may have its own of that
    /// name, as with `default`. The one on the sender's first cluster is meant, so that a failover changes nothing.
    pub(crate) fn namespace_id_for(&self, sender: &Namespace, name: &str) -> Option<&str> {
        let here = self.find(name).map(|namespace| namespace.id());
        let there =
            self.peer_catalog(sender).and_then(|catalog| catalog.namespace_ids.get(name)).map(String::as_str);
        let began_there = sender.replicated().is_some_and(|own| own.origin == own.peer);
        if began_there { there.or(here) } else { here.or(there) }
    }

    /// The registry with the endpoint that a workflow of `caller` means: the one that has `id`, or else `name`.
    /// This cluster's comes before its peer's, and stands in if neither has the endpoint.
    pub fn endpoints_for(&self, caller: &Namespace, id: Option<&str>, name: &str) -> &EndpointRegistry {
        let Some(catalog) = self.peer_catalog(caller) else { return self.endpoints() };
        let both = [self.endpoints(), &catalog.endpoints];
        let by_id = id.and_then(|id| both.into_iter().find(|registry| registry.find(id).is_ok()));
        by_id
            .or_else(|| both.into_iter().find(|registry| registry.named(name).is_some()))
            .unwrap_or(self.endpoints())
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_forced_failover_has_a_diverged_namespace_of_its_own() {
        let mut namespace = Namespace::default();
        let mut name_after_going_back = |micros| {
            namespace.go_back(Time { micros });
            namespace.diverged_name()
        };
        let names = [5_000_000, 5_000_001, 1_000_000].map(&mut name_after_going_back);
        assert!(names.is_sorted_by(|a, b| a < b), "{names:?}");
    }
}
