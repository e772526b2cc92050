//! Sees to it that a new store has the namespace `default`.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use outlast_cluster::{Request, Routed};
use outlast_core::{Error, Result, Role, Shard, wire_span};
use outlast_proto::api::RegisterNamespaceRequest;
use tokio::time::{Instant, sleep};

use super::Namespaces;
use crate::host::Service;
use crate::schema::RegisterDefault;

const DEFAULT: &str = "default";
const DEFAULT_RETENTION: Duration = Duration::from_secs(3 * 86_400);
/// On a clock that skips, runs that have ended must still be there after the longest sleep.
const SKIPPING_RETENTION: Duration = Duration::from_hours(200 * 365 * 24);
/// The node that is asked may die meanwhile.
const ATTEMPTS: usize = 3;
const RETRY: Duration = Duration::from_millis(50);
const CALL_WAIT_MAX: Duration = Duration::from_secs(5);

impl Routed for RegisterDefault {
    fn shard(&self) -> Shard {
        Namespaces::shard_of(DEFAULT)
    }
}

impl Request for RegisterDefault {
    const METHOD: &str = "RegisterDefault";
    type Service = Namespaces;
    type Reply = ();

    async fn serve(&self, namespaces: &Arc<Namespaces>) -> Result<()> {
        namespaces.register_if_missing(DEFAULT).await
    }
}

impl Namespaces {
    /// With the default retention.
    pub async fn register_if_missing(self: &Arc<Self>, name: &str) -> Result<()> {
        let node = self.node();
        let least = Duration::from_secs(node.limits.retention_seconds_min as u64);
        let usual =
            if node.world.skipping_clock().is_some() { SKIPPING_RETENTION } else { DEFAULT_RETENTION };
        let request = RegisterNamespaceRequest {
            namespace: name.to_owned(),
            workflow_execution_retention_period: wire_span(usual.max(least)),
            ..Default::default()
        };
        match self.register(request).await {
            Err(Error::NamespaceExists(_)) => Ok(()),
            result => result,
        }
    }

    /// For a node that has found its store new, and has joined its cluster.
    pub(crate) async fn register_default(self: &Arc<Self>) -> Result<()> {
        let cluster = &self.node().cluster;
        if cluster.has_role(Role::History) {
            for _ in 1..ATTEMPTS {
                if self.ask_for_default().await.is_ok() {
                    return Ok(());
                }
            }
            return self.ask_for_default().await;
        }
        if cluster.has_role(Role::Frontend) {
            // A history node may be started only once this node is ready, so calls wait instead.
            self.lacks_default.store(true, Relaxed);
            let namespaces = self.clone();
            self.node().supervisor.spawn(async move {
                while namespaces.ask_for_default().await.is_err() {
                    sleep(RETRY).await;
                }
                namespaces.lacks_default.store(false, Relaxed);
            });
        }
        Ok(())
    }

    async fn ask_for_default(self: &Arc<Self>) -> Result<()> {
        self.node().cluster.ask(self, &RegisterDefault {}).await
    }

    /// Holds a call back until the namespace is there.
    /// A worker gives up if its namespace is not found, but not if the server is unavailable.
    pub async fn await_default(&self) -> Result<()> {
        let mut since = None;
        while self.lacks_default.load(Relaxed) {
            if since.get_or_insert_with(Instant::now).elapsed() > CALL_WAIT_MAX {
                return Err(Error::Unavailable(
                    "the cluster is new, and has yet to reach a history node".into(),
                ));
            }
            sleep(RETRY).await;
        }
        Ok(())
    }
}
