//! What becomes of a call whose namespace is not active here: it is served from the copy, waits for a
//! failover to end, or goes to the other cluster.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use outlast_core::namespace::Namespace;
use outlast_core::replication::ReplicationRole;
use outlast_core::{Error, NamespaceKey, Result};
use tonic::Code;

use crate::Frontend;
use crate::admission::Purpose;
use crate::call::Call;
use crate::routes::{self, Route};

const FAILOVER_WAIT: Duration = Duration::from_secs(10);
/// An old side that is up after all gets this long to answer.
const LAST_WORDS: Duration = Duration::from_secs(2);

/// Which side answers.
#[derive(PartialEq)]
enum Preference {
    /// Unless it lacks what is asked for, which may have been started a moment ago.
    Copy,
    /// Unless it cannot be reached. A worker must see all of a history, a run or schedule is read in order to be
    /// reset or updated, and only the active cluster has pollers.
    Active,
    OnlyActive,
}

impl Preference {
    fn of(method: &str, is_viewer: bool, is_standby: bool) -> Self {
        let begins = |verbs: &[&str]| verbs.iter().any(|verb| method.starts_with(verb));
        match method {
            "GetWorkflowExecutionHistory" if !is_viewer => Self::Active,
            _ if is_standby && begins(&["Describe", "GetWorkflowExecutionHistory"]) => Self::Active,
            "DescribeActivityExecution" | "DescribeTaskQueue" | "QueueCaps" | "Survey" => Self::Active,
            "DescribeSchedule" | "CountWorkers" | "DescribeWorker" | "ListWorkers" => Self::Active,
            _ if begins(&["Count", "Describe", "Get", "List", "Scan"]) => Self::Copy,
            _ => Self::OnlyActive,
        }
    }
}

fn is_not_found(error: &Error) -> bool {
    matches!(error, Error::NotFound(_))
        || matches!(error, Error::Relayed(it) if it.code == Code::NotFound as i32)
}

impl Frontend {
    pub(crate) async fn serve_inactive(
        &self,
        key: NamespaceKey,
        route: &Route,
        path: &str,
        call: Call,
        body: Bytes,
    ) -> Result<Bytes> {
        let from_copy = || self.follow(route, path, call.on_copy(), body.clone());
        let is_standby = || {
            self.engine
                .node
                .registry
                .snapshot()
                .by_key(key)
                .is_some_and(|it| it.replication_role() == ReplicationRole::Standby)
        };
        let preference = Preference::of(routes::method(path), call.reader().is_viewer, is_standby());
        if preference == Preference::Copy {
            match from_copy().await {
                Err(error) if is_not_found(&error) && is_standby() => {}
                // It would have waited for a change.
                Err(Error::NamespaceNotActive(_)) => {}
                answer => return answer,
            }
        }
        match self.ask_active_cluster(key, route, path, &call, &body).await {
            Ok(answer) => answer,
            Err(_) if preference == Preference::Active => from_copy().await,
            Err(error) => Err(error),
        }
    }

    /// The outer error says why no side has answered.
    async fn ask_active_cluster(
        &self,
        key: NamespaceKey,
        route: &Route,
        path: &str,
        call: &Call,
        body: &Bytes,
    ) -> Result<Result<Bytes>> {
        // It is charged for as long as it waits, but needs no permit.
        let mut admitted = self.gate.admit(routes::method(path), route.purpose, body).await?;
        admitted.serve(async {}).await;
        let (node, until) = (&self.engine.node, call.short_wait(FAILOVER_WAIT));
        loop {
            let changed = node.registry.changed();
            let namespace = node.registry.snapshot().by_key(key).filter(|it| it.is_in_service()).cloned();
            let namespace =
                namespace.ok_or_else(|| Error::Unavailable("the namespace is changing".into()))?;
            let own = namespace.replicated().filter(|it| it.replication_role() == ReplicationRole::Standby);
            // A sender that is as up to date takes this side for the active one, so that news is on its way.
            if let Some(own) = own.filter(|own| call.caller.failover_version < Some(own.version)) {
                let headers = call.headers(own.version).ok_or(Error::NamespaceNotActive(key))?;
                let relay = self.system.replicator.relay(&own.peer, path, headers, body.clone());
                tokio::select! {
                    biased;
                    answer = relay => return match answer {
                        Ok(_) | Err(Error::Relayed(_)) => Ok(answer),
                        Err(error) => Err(Error::Unavailable(format!("the active side cannot be reached: {error}"))),
                    },
                    () = node.supervisor.draining().cancelled(), if route.purpose == Purpose::TaskPoll => return Ok(Ok(Bytes::new())),
                    () = self.has_taken_over(&namespace) => return Err(Error::Unavailable("the namespace has failed over".into())),
                }
            } else if namespace.replication_role() == ReplicationRole::Diverged {
                let message =
                    "the namespace keeps what was lost in a failover, and can only be read or deleted";
                return Err(Error::Precondition(message.into()));
            } else if !node.registry.is_inactive(&namespace) {
                match self.follow(route, path, call.clone(), body.clone()).await {
                    Err(Error::NamespaceNotActive(_)) => {}
                    answer => return Ok(answer),
                }
            }
            tokio::time::timeout_at(until, changed).await.map_err(|_| Error::NamespaceNotActive(key))?;
        }
    }

    /// Returns when this side has become active by force. The other may never answer then.
    async fn has_taken_over(&self, before: &Namespace) {
        let node = &self.engine.node;
        let is_forced = |now: &Arc<Namespace>| {
            now.replication_role() == ReplicationRole::Active && now.copied != before.copied
        };
        node.registry
            .wait_until(|| node.registry.snapshot().by_key(before.key()).is_some_and(is_forced))
            .await;
        tokio::time::sleep(LAST_WORDS).await;
    }
}
