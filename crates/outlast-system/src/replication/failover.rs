//! What an operator asks for, and what the active cluster does by itself.
//!
//! A planned failover freezes the active cluster, waits until its replication queue is empty, and makes it the standby. Only
//! then does the other side hear that it is active, so there are never two.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join, try_join_all};
use outlast_cluster::Request;
use outlast_core::namespace::Namespace;
use outlast_core::replication::{HANDOVER_MAX, Handover, ReplicationRole};
use outlast_core::{Error, NamespaceKey, Result, Role, RowId, require, validate};
use outlast_proto::api::{NamespaceReplicationConfig, ReplicationState};
use prost::Message;
use tokio::time::{Instant, sleep, timeout};

use super::heartbeat::Amendment;
use super::link::precondition;
use super::{Assignment, BEAT, Replicator, restored};

/// How long a standby that is to take over tries to reach the active cluster.
const SILENCE: Duration = Duration::from_secs(5);
/// With [`SILENCE`], it is within the 10 seconds that the `temporal` CLI waits for an answer.
const LAG_WAIT: Duration = Duration::from_secs(2);
/// With more, freezing would stall clients for a handover that may well not finish.
const LAG_MAX: Duration = Duration::from_secs(10);
const RECOVERED_AT_ONCE: usize = 256;

outlast_proto::own_requests!(FailoverNamespaceRequest);

/// As a change of the active cluster in `UpdateNamespace`, which has no way to ask for force.
#[derive(Clone, PartialEq, Message)]
pub struct FailoverNamespaceRequest {
    #[prost(string, tag = 1)]
    pub namespace: String,
    #[prost(string, tag = 2)]
    pub active_cluster_name: String,
    /// A standby that cannot reach the active cluster takes over with what it has.
    #[prost(bool, tag = 3)]
    pub may_force: bool,
}

/// Asks the node that tends a namespace for its lag, in milliseconds.
#[derive(Message)]
pub(super) struct Lag(#[prost(int64, tag = 1)] i64);

impl Request for Lag {
    const METHOD: &str = "ReplicationLag";
    type Service = Replicator;
    type Reply = u64;

    async fn serve(&self, replicator: &Arc<Replicator>) -> Result<u64> {
        Ok(replicator.status(&*replicator.namespace(NamespaceKey(self.0))?)?.lag_ms)
    }
}

impl Replicator {
    /// Refuses what no state of the namespace would allow. Gives the standby that is asked for, or an empty
    /// name for none.
    pub fn vet(&self, wanted: &NamespaceReplicationConfig) -> Result<Option<String>> {
        validate::known::<ReplicationState>("replication_config.state", wanted.state)?;
        let (here, active) = (self.cluster_name(), &*wanted.active_cluster_name);
        let mut others = BTreeSet::from_iter(wanted.clusters.iter().map(|it| &*it.cluster_name));
        let has_here = others.remove(here);
        for name in others.iter().chain([&active]).filter(|name| ![here, ""].contains(name)) {
            self.peer(name)?;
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
        if let Some(peer) =
            self.vet(&wanted)?.filter(|peer| peer != known.replicated().map_or("", |it| &it.peer))
        {
            self.set_standby(&known, peer).await?;
        }
        if !wanted.active_cluster_name.is_empty() {
            self.make_active(known.key(), &wanted.active_cluster_name, false).await?;
        }
        match (wanted.state(), self.namespace(known.key())?.replication_role()) {
            (ReplicationState::Handover, _) => self.set_in_handover(name, true).await,
            (ReplicationState::Normal, ReplicationRole::Handover) => self.set_in_handover(name, false).await,
            (ReplicationState::Normal, ReplicationRole::Standby) if wanted.active_cluster_name.is_empty() => {
                Err(Error::NamespaceNotActive(known.key()))
            }
            _ => Ok(()),
        }
    }

    pub async fn fail_over(self: &Arc<Self>, request: FailoverNamespaceRequest) -> Result<()> {
        let FailoverNamespaceRequest { namespace, active_cluster_name, may_force } = request;
        let key = self.node.registry.snapshot().by_name(&namespace)?.key();
        validate::name(&self.node.limits, "active_cluster_name", &active_cluster_name)?;
        self.node.cluster.require(Role::History.shard_of(&namespace))?;
        // The command has a default namespace, and success there would be taken for the failover that was meant.
        require!(
            self.namespace(key)?.replicated().is_some(),
            "the namespace {namespace:?} is not replicated"
        );
        self.make_active(key, &active_cluster_name, may_force).await
    }

    pub(super) async fn set_in_handover(&self, name: &str, is_in_handover: bool) -> Result<()> {
        let edit = self.namespaces.edit(name, |_, namespace| {
            let own = namespace.replication.get_or_insert_default();
            own.set_replication_role(if is_in_handover {
                ReplicationRole::Handover
            } else {
                ReplicationRole::Active
            });
            (own.handover, own.is_restored) =
                (own.handover.filter(|_| is_in_handover), own.is_restored && is_in_handover);
            Ok(namespace.key())
        });
        let key = edit.await?;
        if is_in_handover { self.entities.quiesce(key).await } else { Ok(()) }
    }

    async fn set_standby(self: &Arc<Self>, known: &Namespace, peer: String) -> Result<()> {
        let set = |peer: String| {
            self.namespaces.edit(known.name(), |cx, namespace| {
                let own = namespace.replication.get_or_insert_default();
                own.handover.into_iter().for_each(|attempt| own.end_handover(attempt, false));
                (own.peer, own.queue_id) = (peer, cx.new_stamp());
                Ok(())
            })
        };
        set(peer.clone()).await?;
        let mut outcome = Ok(());
        if !peer.is_empty() {
            // The operator should hear at once if the other cluster will not have it.
            let Err(error) = self.exchange_heartbeats(known.key(), None).await else { return Ok(()) };
            outcome = Err(precondition(error));
            set(known.replicated().map(|it| it.peer.clone()).unwrap_or_default()).await?;
        }
        self.entities.drop_replication_queue(known.key()).await.and(outcome)
    }

    async fn make_active(self: &Arc<Self>, key: NamespaceKey, wanted: &str, may_force: bool) -> Result<()> {
        let namespace = self.namespace(key)?;
        let is_here = wanted == self.cluster_name();
        require!(
            is_here || namespace.replicated().is_some_and(|it| it.peer == wanted),
            "{wanted:?} is not among the clusters of the namespace"
        );
        match (namespace.replication_role(), is_here) {
            (ReplicationRole::Diverged, _) => Err(Error::NamespaceNotActive(key)),
            (ReplicationRole::Active | ReplicationRole::Handover, true) => Ok(()),
            (ReplicationRole::Active | ReplicationRole::Handover, false) => self.hand_over(&namespace).await,
            (ReplicationRole::Standby, true) => self.take_over(&namespace, may_force).await,
            (ReplicationRole::Standby, false) => {
                self.exchange_heartbeats(key, None).await.map(drop).map_err(precondition)
            }
        }
    }

    async fn hand_over(self: &Arc<Self>, namespace: &Namespace) -> Result<()> {
        let (key, node) = (namespace.key(), &self.node);
        let refuse = |why: &str| Err(Error::Precondition(format!("nothing has changed, because {why}")));
        // Its workflows must find the same namespaces and endpoints there from their first task on.
        let heartbeat = async {
            self.share_catalog(&self.replication(key)?.peer).await?;
            self.exchange_heartbeats(key, None).await
        };
        let theirs = match heartbeat.await {
            Ok(answer) => answer.theirs(),
            Err(error) => {
                let advice = "to force a failover, run `outlast failover --force` on the standby";
                return refuse(&format!("the standby cannot be reached: {error}; {advice}"));
            }
        };
        let own = self.replication(key)?;
        if !own.leads() {
            return Ok(());
        } else if own.is_restored && theirs.queue_id != 0 {
            let resign = |_: &_, it: &mut Namespace| Ok(it.replication.as_mut().map(|own| own.resign()));
            self.namespaces.edit(namespace.name(), resign).await?;
            return self.pass_the_word(key).await;
        } else if own.queue_id != theirs.queue_id {
            return refuse("the standby has yet to finish its copy");
        } else if own.is_recovering {
            return refuse("this side is still recovering from a forced failover");
        } else if own.replication_role() == ReplicationRole::Active
            && self.replication_queue_age(key).await? > LAG_MAX
        {
            return refuse(&format!("the standby is more than {LAG_MAX:?} behind"));
        }
        let begin_handover = self.namespaces.edit(namespace.name(), |cx, namespace| {
            Ok(namespace.replication.get_or_insert_default().begin_handover(cx))
        });
        let attempt = begin_handover.await?;
        let has_ended = node
            .registry
            .wait_until(|| !self.replication(key).is_ok_and(|own| own.handover == Some(attempt)));
        if timeout(HANDOVER_MAX, has_ended).await.is_err() {
            self.amend(key, Amendment::GiveUp(attempt)).await?;
        }
        if self.replication(key)?.version == own.version {
            return refuse(&format!("the standby did not catch up within {HANDOVER_MAX:?}"));
        }
        self.pass_the_word(key).await
    }

    async fn pass_the_word(self: &Arc<Self>, key: NamespaceKey) -> Result<()> {
        self.exchange_heartbeats(key, None).await.map(drop).map_err(|error| {
            let advice = "if it does not become active by itself, force it with `outlast failover`";
            Error::Precondition(format!(
                "this side has stepped down, but the other may not have heard ({error}); {advice}"
            ))
        })
    }

    /// The standby has just found the replication queue empty.
    pub(super) async fn finish_handover(
        self: &Arc<Self>,
        key: NamespaceKey,
        attempt: Handover,
    ) -> Result<()> {
        self.entities.quiesce(key).await?;
        if self.store.replication_tasks(key, 1).await?.is_empty() {
            self.amend(key, Amendment::HandOver(attempt)).await?;
        }
        Ok(())
    }

    async fn take_over(self: &Arc<Self>, namespace: &Namespace, may_force: bool) -> Result<()> {
        let key = namespace.key();
        let Err(error) = self.reach_peer(key).await else {
            // An active cluster that answers is asked to hand over, so that nothing is lost.
            return if self.replication(key)?.leads() { Ok(()) } else { Err(Error::NamespaceNotActive(key)) };
        };
        let lag = match timeout(LAG_WAIT, self.node.cluster.ask(self, &Lag(key.0))).await {
            Ok(Ok(lag_ms)) => format!("at least {} s", lag_ms / 1000),
            _ => "unknown".to_owned(),
        };
        if !may_force {
            return Err(Error::Precondition(format!(
                "nothing has changed, because the active side cannot be asked to hand over ({error}). It may still \
                 be running, and this side's lag is {lag}. To go on without what has not arrived, stop that side \
                 if you can, and run `outlast failover --force --active-cluster {}` with this one's --address and \
                 this --namespace",
                self.cluster_name()
            )));
        }
        self.namespaces.edit_in_any_role(namespace.name(), |cx, it| it.take_over(cx)).await?;
        tracing::warn!(namespace = ?namespace.name(), %error, lag, "this cluster has taken over by force");
        Ok(())
    }

    /// Outlasts a short break of the link.
    async fn reach_peer(self: &Arc<Self>, key: NamespaceKey) -> Result<()> {
        let heartbeats = async {
            let began_at = Instant::now();
            loop {
                match self.exchange_heartbeats(key, None).await {
                    Err(Error::Unavailable(_)) if began_at.elapsed() + BEAT < SILENCE => {
                        sleep(BEAT / 2).await
                    }
                    answer => return answer.map(drop),
                }
            }
        };
        let silent = |_| Error::Unavailable(format!("it has not answered in {SILENCE:?}"));
        timeout(SILENCE, heartbeats).await.map_err(silent)?
    }

    /// Never returns.
    pub(super) async fn lead(self: &Arc<Self>, assignment: &Assignment) {
        let beat = || async {
            let own = self.replication(assignment.key)?;
            if let Some(attempt) = own.handover.filter(|it| it.give_up_at < self.node.world.now()) {
                self.amend(assignment.key, Amendment::GiveUp(attempt)).await?;
            }
            let has_copy =
                self.exchange_heartbeats(assignment.key, None).await?.theirs().queue_id == own.queue_id;
            if own.is_restored {
                return Err(restored());
            }
            self.note_progress(
                assignment,
                Some(self.replication_queue_age(assignment.key).await?).filter(|_| has_copy),
            );
            Ok(())
        };
        let beats = async {
            loop {
                self.insist(assignment, beat).await;
                sleep(BEAT).await;
            }
        };
        join(beats, self.recover(assignment)).await;
    }

    /// Each entity came over as of a moment of its own, so one may wait for a word that another has sent.
    async fn recover(self: &Arc<Self>, assignment: &Assignment) {
        if !self.replication(assignment.key).is_ok_and(|own| own.is_recovering) {
            return;
        }
        let round = |after| async move {
            let page = self.store.scan(after, RECOVERED_AT_ONCE).await?;
            let own = page.iter().filter(|(entity_id, _)| entity_id.namespace == assignment.key);
            try_join_all(own.map(|(entity_id, row_id)| self.entities.recover(entity_id, *row_id))).await?;
            Ok(page.last().map(|(_, row_id)| *row_id))
        };
        let mut next = Some(RowId(0));
        while let Some(after) = next {
            next = self.insist(assignment, || round(after)).await;
        }
        self.insist(assignment, || self.amend(assignment.key, Amendment::Recovered(assignment.version)))
            .await;
    }
}
