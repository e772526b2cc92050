//! Swaps a namespace's active cluster and its standby.
//!
//! This page describes a planned failover. A forced one has no protocol: the standby raises its own version, and
//! the other cluster steps down when it hears of that.
//!
//! # Invariant
//!
//! A planned failover loses nothing, and never leaves two clusters active.
//!
//! The active cluster alone decides, in one commit. It makes that commit only when **no node of it can still
//! change the namespace, and its replication queue is empty.** The standby becomes active only on hearing of it.
//!
//! # Sequence
//!
//! 1. The operator's call comes to the active cluster, or the standby passes it on. The active cluster sends its
//!    catalog and a heartbeat. It refuses if the standby cannot be reached, has no full copy, or is far behind.
//! 2. The active cluster enters *handover*: it commits that role, and an *attempt* with a stamp and a deadline.
//!    From then on its steps can only read, and calls that would change the namespace wait.
//! 3. The standby goes on reading the replication queue. Each of its requests names the entries that it has
//!    stored, and only those are deleted.
//! 4. When a request finds the queue empty, [`Replicator::finish_handover`] waits until every node knows of the
//!    handover and has committed what it began before. It then looks at the queue again. If entries have come
//!    meanwhile, step 3 goes on.
//! 5. The active cluster steps down: one commit ends the attempt, raises the version, and makes it the standby.
//! 6. The other cluster hears of a higher version from a peer that is not active, and so becomes active. The
//!    answer to the request of step 4 tells it, as does any later heartbeat in either direction.
//!
//! An attempt that has not reached step 5 within [`HANDOVER_MAX`] is given up, and the same cluster is active
//! again. Stepping down and giving up both name the attempt, so only the first of the two takes effect.
//!
//! # After a crash
//!
//! The role, the version and the attempt are stored in the namespace's registration. After step 2, nothing depends
//! on the operator's call, so a call that is cut off does not show how the failover has ended.
//!
//! | Who dies, and when | What follows |
//! |---|---|
//! | Either cluster, before step 2 | Nothing has changed. |
//! | The active cluster, between steps 2 and 5 | It comes back in handover. The standby's requests finish the attempt, or `active.rs` gives it up once its deadline has passed. |
//! | The standby or the link, between steps 2 and 5 | The active cluster gives up at the deadline, unless the standby catches up first. Entries that the standby had stored and not yet named are fetched again, which does no harm. |
//! | Either cluster or the link, between steps 5 and 6 | Neither cluster is active. Both keep sending heartbeats, and the first to get through brings about step 6. If the old active cluster is gone for good, an operator forces the failover, and the standby already has everything. |
//! | Either cluster, after step 6 | The failover is complete, and each comes back in its new role. |

use std::sync::Arc;
use std::time::Duration;

use outlast_cluster::{Request, Routed};
use outlast_core::namespace::Namespace;
use outlast_core::replication::{HANDOVER_MAX, Handover, ReplicationRole};
use outlast_core::{Error, NamespaceKey, Result, Role, Shard, require, validate};
use outlast_proto::own::FailoverNamespaceRequest;
use tokio::time::{Instant, sleep, timeout};

use super::link::precondition;
use super::{RETRY_PAUSE, Replicator};
use crate::schema::ReplicationLag;
use crate::schema::amend_replication::Amendment;

/// How long a standby that is to take over tries to reach the active cluster.
const REACH_WAIT: Duration = Duration::from_secs(5);
/// With [`REACH_WAIT`], it is within the 10 seconds that the `temporal` CLI waits for an answer.
const LAG_WAIT: Duration = Duration::from_secs(2);
/// With more lag, a handover would stall clients and may well not finish.
const LAG_MAX: Duration = Duration::from_secs(10);

impl Replicator {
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

    /// Makes the cluster named `wanted` the active one, from whichever role this cluster has.
    pub(super) async fn make_active(
        self: &Arc<Self>,
        key: NamespaceKey,
        wanted: &str,
        may_force: bool,
    ) -> Result<()> {
        let namespace = self.namespace(key)?;
        let is_wanted_here = wanted == self.cluster_name();
        require!(
            is_wanted_here || namespace.replicated().is_some_and(|own| own.peer == wanted),
            "{wanted:?} is not among the clusters of the namespace"
        );
        match namespace.replication_role() {
            ReplicationRole::Diverged => Err(Error::NamespaceNotActive(key)),
            ReplicationRole::Active | ReplicationRole::Handover if is_wanted_here => Ok(()),
            ReplicationRole::Active | ReplicationRole::Handover => self.hand_over(&namespace).await,
            ReplicationRole::Standby if is_wanted_here => self.take_over(&namespace, may_force).await,
            ReplicationRole::Standby => {
                // The peer may not have heard yet that this cluster has stepped down.
                self.exchange_heartbeats(key, None).await.map_err(precondition)?;
                Ok(())
            }
        }
    }

    /// The operator's call, on the active cluster.
    async fn hand_over(self: &Arc<Self>, namespace: &Namespace) -> Result<()> {
        let key = namespace.key();
        let heartbeat = async {
            // Workflows must find the same namespaces and endpoints on the standby from their first task on.
            self.share_catalog(&self.replication(key)?.peer).await?;
            self.exchange_heartbeats(key, None).await
        };
        let theirs = match heartbeat.await {
            Ok(answer) => answer.theirs(),
            Err(error) => {
                let advice = "to force a failover, run `outlast failover --force` on the standby";
                return Err(refusal(&format!("the standby cannot be reached: {error}; {advice}")));
            }
        };
        let own = self.replication(key)?;
        if !own.leads() {
            // The heartbeat has shown that the peer is active already.
            return Ok(());
        }
        if own.is_restored && theirs.queue_id != 0 {
            return self.resign(namespace).await;
        }
        if own.queue_id != theirs.queue_id {
            return Err(refusal("the standby has yet to finish its copy"));
        }
        if own.is_recovering {
            return Err(refusal("this cluster is still recovering from a forced failover"));
        }
        if own.replication_role() == ReplicationRole::Active
            && self.replication_queue_age(key).await? > LAG_MAX
        {
            return Err(refusal(&format!("the standby is more than {LAG_MAX:?} behind")));
        }
        self.attempt_handover(namespace).await?;
        let has_stepped_down = self.replication(key)?.version != own.version;
        if !has_stepped_down {
            return Err(refusal(&format!("the standby did not catch up within {HANDOVER_MAX:?}")));
        }
        self.announce_step_down(key).await
    }

    /// A restored cluster has nothing that the standby lacks, so it steps down with no handover.
    async fn resign(self: &Arc<Self>, namespace: &Namespace) -> Result<()> {
        let resign = self.namespaces.edit(namespace.name(), |_, namespace| {
            if let Some(own) = &mut namespace.replication {
                own.resign();
            }
            Ok(())
        });
        resign.await?;
        self.announce_step_down(namespace.key()).await
    }

    /// Enters handover, and returns when the attempt has ended, either way.
    async fn attempt_handover(self: &Arc<Self>, namespace: &Namespace) -> Result<()> {
        let key = namespace.key();
        let begin = self.namespaces.edit(namespace.name(), |cx, namespace| {
            Ok(namespace.replication.get_or_insert_default().begin_handover(cx))
        });
        let attempt = begin.await?;
        let has_ended = || !self.replication(key).is_ok_and(|own| own.handover == Some(attempt));
        if timeout(HANDOVER_MAX, self.node.registry.wait_until(has_ended)).await.is_err() {
            self.amend(key, Amendment::GiveUp(attempt)).await?;
        }
        Ok(())
    }

    /// The standby has just found the replication queue empty. Steps down, unless commits under way refill it.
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

    async fn announce_step_down(self: &Arc<Self>, key: NamespaceKey) -> Result<()> {
        let Err(error) = self.exchange_heartbeats(key, None).await else { return Ok(()) };
        let advice = "if it does not become active by itself, force it with `outlast failover`";
        Err(Error::Precondition(format!(
            "this cluster has stepped down, but the other may not have heard ({error}); {advice}"
        )))
    }

    /// The operator's call, on the standby.
    async fn take_over(self: &Arc<Self>, namespace: &Namespace, may_force: bool) -> Result<()> {
        let key = namespace.key();
        let Err(error) = self.reach_peer(key).await else {
            // This error sends the call on to the active cluster, which hands over, so that nothing is lost.
            return if self.replication(key)?.leads() { Ok(()) } else { Err(Error::NamespaceNotActive(key)) };
        };
        let request = ReplicationLag { namespace: key.0 };
        let lag = match timeout(LAG_WAIT, self.node.cluster.ask(self, &request)).await {
            Ok(Ok(lag_ms)) => format!("at least {} s", lag_ms / 1000),
            _ => "unknown".to_owned(),
        };
        if !may_force {
            return Err(refusal(&format!(
                "the active cluster cannot be asked to hand over ({error}). It may still be running, and this \
                 cluster's lag is {lag}. To go on without what has not arrived, stop that cluster if you can, and \
                 run `outlast failover --force --active-cluster {}` with this one's --address and this --namespace",
                self.cluster_name()
            )));
        }
        self.namespaces.edit_in_any_role(namespace.name(), |cx, namespace| namespace.take_over(cx)).await?;
        tracing::warn!(namespace = ?namespace.name(), %error, lag, "this cluster has taken over by force");
        Ok(())
    }

    /// Exchanges heartbeats, trying for long enough to outlast a short break of the link.
    async fn reach_peer(self: &Arc<Self>, key: NamespaceKey) -> Result<()> {
        let heartbeats = async {
            let began_at = Instant::now();
            loop {
                match self.exchange_heartbeats(key, None).await {
                    Err(Error::Unavailable(_)) if began_at.elapsed() + RETRY_PAUSE < REACH_WAIT => {
                        sleep(RETRY_PAUSE / 2).await
                    }
                    answer => return answer.map(drop),
                }
            }
        };
        let silent = |_| Error::Unavailable(format!("it has not answered in {REACH_WAIT:?}"));
        timeout(REACH_WAIT, heartbeats).await.map_err(silent)?
    }
}

fn refusal(why: &str) -> Error {
    Error::Precondition(format!("nothing has changed, because {why}"))
}

impl Routed for ReplicationLag {
    fn shard(&self) -> Shard {
        NamespaceKey(self.namespace).shard(Role::Worker)
    }
}

impl Request for ReplicationLag {
    const METHOD: &str = "ReplicationLag";
    type Service = Replicator;
    /// In milliseconds.
    type Reply = u64;

    async fn serve(&self, replicator: &Arc<Replicator>) -> Result<u64> {
        let namespace = replicator.namespace(NamespaceKey(self.namespace))?;
        Ok(replicator.status(&namespace)?.lag_ms)
    }
}
