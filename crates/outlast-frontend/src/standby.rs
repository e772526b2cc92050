//! What becomes of a call whose namespace is not active here: it is served from the copy, waits for a
//! failover to end, or goes to the other cluster.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use outlast_core::namespace::Namespace;
use outlast_core::replication::{Replication, ReplicationRole};
use outlast_core::{Error, NamespaceKey, Result};

use crate::Frontend;
use crate::call::Call;
use crate::method::{Class, Standby};
use crate::routes::Route;

const FAILOVER_WAIT: Duration = Duration::from_secs(10);
/// After a forced failover, a former active cluster that is up after all gets this long to answer.
const FORMER_ACTIVE_WAIT: Duration = Duration::from_secs(2);

/// What a method's [`Standby`] policy comes to for one call.
#[derive(Debug, PartialEq)]
pub(crate) enum Preference {
    Copy,
    Active,
    OnlyActive,
}

impl Preference {
    pub fn of(policy: Standby, is_viewer: bool, is_standby: bool) -> Self {
        match policy {
            Standby::Forward => Self::OnlyActive,
            Standby::PreferActive => Self::Active,
            Standby::PreferCopy => Self::Copy,
            Standby::ByReader if !is_viewer => Self::Active,
            Standby::ByRole | Standby::ByReader if is_standby => Self::Active,
            Standby::ByRole | Standby::ByReader => Self::Copy,
        }
    }
}

/// A response or a refusal, from whichever cluster is active.
struct Answer(Result<Bytes>);

impl Frontend {
    pub(crate) async fn serve_inactive(
        &self,
        key: NamespaceKey,
        route: &Route,
        call: Call,
        body: Bytes,
    ) -> Result<Bytes> {
        let from_copy = || self.run_in_cluster(route, call.on_copy(), body.clone());
        let is_standby = || {
            let role = call.registry().by_key(key).map(|namespace| namespace.replication_role());
            role == Some(ReplicationRole::Standby)
        };
        let preference = Preference::of(route.method.standby, call.reader().is_viewer, is_standby());
        if preference == Preference::Copy {
            match from_copy().await {
                Err(Error::NotFound(_)) if is_standby() => {}
                // The call would have waited for a change.
                Err(Error::NamespaceNotActive(_)) => {}
                answer => return answer,
            }
        }
        match self.ask_active_cluster(key, route, &call, &body).await {
            Ok(Answer(answer)) => answer,
            Err(_) if preference == Preference::Active => from_copy().await,
            Err(error) => Err(error),
        }
    }

    /// An error says why no cluster has answered.
    async fn ask_active_cluster(
        &self,
        key: NamespaceKey,
        route: &Route,
        call: &Call,
        body: &Bytes,
    ) -> Result<Answer> {
        // The call is charged for as long as it waits, but needs no permit.
        let mut admitted = self.gate.admit(&route.method, call.found_namespace(), &[], body).await?;
        admitted.release_permit();
        let registry = &self.node().registry;
        let until = call.short_wait(FAILOVER_WAIT);
        loop {
            let changed = registry.changed();
            let namespace = registry.snapshot().by_key(key).filter(|it| it.is_in_service()).cloned();
            let namespace =
                namespace.ok_or_else(|| Error::Unavailable("the namespace is changing".into()))?;
            // A sender that is as up to date as this cluster takes it for the active one. Word of a failover is
            // then on its way, so the call is not sent back.
            if let Some(replication) = namespace.replicated()
                && replication.replication_role() == ReplicationRole::Standby
                && call.caller().failover_version < Some(replication.version)
            {
                return self.ask_peer(&namespace, replication, route, call, body).await;
            }
            if namespace.replication_role() == ReplicationRole::Diverged {
                let message =
                    "the namespace keeps what was lost in a failover, and can only be read or deleted";
                return Err(Error::Precondition(message.into()));
            }
            if !registry.is_inactive(&namespace) {
                match self.run_in_cluster(route, call.clone(), body.clone()).await {
                    Err(Error::NamespaceNotActive(_)) => {}
                    answer => return Ok(Answer(answer)),
                }
            }
            tokio::time::timeout_at(until, changed).await.map_err(|_| Error::NamespaceNotActive(key))?;
        }
    }

    async fn ask_peer(
        &self,
        namespace: &Namespace,
        replication: &Replication,
        route: &Route,
        call: &Call,
        body: &Bytes,
    ) -> Result<Answer> {
        let headers = call.caller_by_now().headers(replication.version);
        let headers = headers.ok_or(Error::NamespaceNotActive(namespace.key()))?;
        let relay = call.replicator().relay(&replication.peer, &route.method.path, headers, body.clone());
        let is_task_poll = route.method.class == Class::TaskPoll;
        tokio::select! {
            biased;
            answer = relay => match answer {
                Ok(_) | Err(Error::Relayed(_)) => Ok(Answer(answer)),
                Err(error) => Err(Error::Unavailable(format!("the active cluster cannot be reached: {error}"))),
            },
            () = self.node().supervisor.draining().cancelled(), if is_task_poll => Ok(Answer(Ok(Bytes::new()))),
            () = self.has_taken_over(namespace) => Err(Error::Unavailable("the namespace has failed over".into())),
        }
    }

    /// Returns when this cluster has become active by force. The other may never answer then.
    async fn has_taken_over(&self, before: &Namespace) {
        let registry = &self.node().registry;
        let is_forced = |now: &Arc<Namespace>| {
            now.replication_role() == ReplicationRole::Active && now.copied != before.copied
        };
        registry.wait_until(|| registry.snapshot().by_key(before.key()).is_some_and(is_forced)).await;
        tokio::time::sleep(FORMER_ACTIVE_WAIT).await;
    }
}
