//! What a handler knows of its call, beside the request.

use std::ops::Deref;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::HeaderMap;
use outlast_cluster::NodeId;
use outlast_core::access::Right;
use outlast_core::namespace::Namespace;
use outlast_core::{Error, Limits, NamespaceKey, Result, Role, require};
use outlast_history::{Dispatcher, Engine, HistoryReader, Node, Workflows};
use outlast_matching::Until;
use outlast_proto::token::{TaskKind, TaskToken};
use outlast_system::System;
use outlast_system::replication::Replicator;
use prost::Message;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::Frontend;
use crate::admission::{Admission, Pass, Purpose};
use crate::security::Principal;

/// A long poll ends this long before the caller would give up on it.
const MARGIN: Duration = Duration::from_secs(1);

const FAILOVER_VERSION: &str = "outlast-failover-version";

/// The names under which Temporal's tools call.
const CLI: &str = "temporal-cli";
const WEB_UI: &str = "temporal-ui";
const JAVA_SDK: &str = "temporal-java";

/// All that goes with a call from node to node, beside the request.
#[derive(Clone, PartialEq, Message)]
pub struct Caller {
    /// How long it will wait, if it said.
    #[prost(uint64, optional, tag = 1)]
    timeout_us: Option<u64>,
    /// How long it had waited when the call came to this node.
    #[prost(uint64, tag = 2)]
    waited_us: u64,
    #[prost(bool, tag = 3)]
    follows_next_run: bool,
    #[prost(bool, tag = 4)]
    is_viewer: bool,
    /// The nodes that have passed the call on.
    #[prost(sfixed64, repeated, tag = 5)]
    pub via: Vec<NodeId>,
    /// One of them has counted it against its namespace's limits.
    #[prost(bool, tag = 6)]
    pub is_admitted: bool,
    /// See [`Call::own_id`].
    #[prost(string, optional, tag = 7)]
    own_id: Option<String>,
    /// Of the namespace, on the cluster that has passed the call on.
    #[prost(int64, optional, tag = 8)]
    pub failover_version: Option<i64>,
    /// A namespace that is not active here will do.
    #[prost(bool, tag = 9)]
    takes_copy: bool,
    #[prost(bool, tag = 20)]
    is_web_ui: bool,
    #[prost(bool, tag = 21)]
    pub is_java_sdk: bool,
}

impl Caller {
    pub fn of(headers: &HeaderMap) -> Self {
        let mut caller = Self::default();
        // There are few, and a look-up would parse and hash its name.
        for (name, value) in headers {
            let text = || value.to_str().unwrap_or_default();
            match name.as_str() {
                "grpc-timeout" => caller.timeout_us = parse_timeout(text()).map(micros),
                "supported-features" => caller.follows_next_run |= text().contains("follows-next-run-id"),
                "client-name" => {
                    caller.is_web_ui = text() == WEB_UI;
                    caller.is_java_sdk = text() == JAVA_SDK;
                    caller.is_viewer = caller.is_web_ui || text() == CLI;
                }
                FAILOVER_VERSION => caller.failover_version = text().parse().ok(),
                _ => {}
            }
        }
        caller
    }
}

fn micros(duration: Duration) -> u64 {
    duration.as_micros().try_into().unwrap_or(u64::MAX)
}

/// A handler may be run again with a clone, if its shard moves.
#[derive(Clone)]
pub struct Call(Arc<Facts>);

pub struct Facts {
    pub frontend: Arc<Frontend>,
    pub caller: Caller,
    /// Known only to the node that the client called.
    principal: Option<Arc<Principal>>,
    purpose: Purpose,
    came_at: Instant,
    hurry: CancellationToken,
    pass: OnceLock<Result<Pass>>,
    own_id: OnceLock<String>,
}

impl Deref for Call {
    type Target = Facts;

    fn deref(&self) -> &Facts {
        &self.0
    }
}

impl Call {
    /// `hurry` ends its long poll.
    pub fn new(
        frontend: Arc<Frontend>,
        caller: Caller,
        principal: Option<Arc<Principal>>,
        purpose: Purpose,
        hurry: CancellationToken,
    ) -> Self {
        Self(Arc::new(Facts {
            frontend,
            own_id: caller.own_id.clone().map(OnceLock::from).unwrap_or_default(),
            caller,
            principal,
            purpose,
            came_at: Instant::now(),
            hurry,
            pass: OnceLock::new(),
        }))
    }

    /// The same call, to be served from this cluster's copy of its namespace.
    pub fn on_copy(&self) -> Self {
        let caller = Caller { takes_copy: true, ..self.caller_by_now() };
        Self::new(self.frontend.clone(), caller, self.principal.clone(), self.purpose, self.hurry.clone())
    }

    /// For passing it on to another cluster. Gives nothing if that would not know it for the same call.
    pub fn headers(&self, failover_version: i64) -> Option<Vec<(&'static str, String)>> {
        let caller = Some(self.caller_by_now()).filter(|caller| caller.own_id.is_none())?;
        // The header has room for eight digits.
        let left_ms =
            caller.timeout_us.map(|all| (all.saturating_sub(caller.waited_us) / 1000).min(99_999_999));
        let headers = [
            (FAILOVER_VERSION, Some(failover_version.to_string())),
            ("grpc-timeout", left_ms.map(|left| format!("{left}m"))),
            ("supported-features", caller.follows_next_run.then(|| "follows-next-run-id".to_owned())),
            ("client-name", caller.is_viewer.then(|| if caller.is_web_ui { WEB_UI } else { CLI }.to_owned())),
        ];
        Some(headers.into_iter().filter_map(|(name, value)| Some((name, value?))).collect())
    }

    /// For an answer that depends on who asks. Whether the call may be made at all is settled already.
    pub fn may(&self, right: Right, namespace: &str) -> bool {
        let is_open = self.frontend.security.get().is_none();
        self.principal.as_ref().map_or(is_open, |principal| principal.may(right, namespace))
    }

    /// For a request that brought no id. It stays the same when the call is run again, here or elsewhere.
    pub fn own_id(&self) -> String {
        let random = || uuid::Builder::from_random_bytes(self.node().world.entropy().to_be_bytes());
        self.own_id.get_or_init(|| random().into_uuid().to_string()).clone()
    }

    pub fn caller_by_now(&self) -> Caller {
        let waited_us = self.caller.waited_us + micros(self.came_at.elapsed());
        Caller { waited_us, own_id: self.own_id.get().cloned(), ..self.caller.clone() }
    }

    pub fn timeout(&self) -> Option<Duration> {
        self.caller.timeout_us.map(Duration::from_micros)
    }

    pub fn reader(&self) -> HistoryReader {
        let Caller { follows_next_run, is_viewer, is_web_ui, .. } = self.caller;
        HistoryReader { follows_next_run, is_viewer, is_web_ui }
    }

    pub fn system(&self) -> &System {
        &self.frontend.system
    }

    pub fn replicator(&self) -> &Arc<Replicator> {
        &self.system().replicator
    }

    pub fn admission(&self) -> &Admission {
        &self.frontend.admission
    }

    pub fn engine(&self) -> &Engine {
        &self.frontend.engine
    }

    pub fn node(&self) -> &Arc<Node> {
        &self.engine().node
    }

    pub fn dispatcher(&self) -> &Arc<Dispatcher> {
        &self.engine().dispatcher
    }

    pub fn limits(&self) -> &Limits {
        &self.node().limits
    }

    pub fn workflows(&self) -> &Arc<Workflows> {
        &self.engine().workflows
    }

    /// The first namespace that a call asks for is the one whose limits it counts against.
    pub fn namespace(&self, name: &str) -> Result<Arc<Namespace>> {
        let namespace = self.node().registry.snapshot().by_name(name)?.clone();
        self.admit(&namespace).map(|()| namespace)
    }

    /// For a call about the namespace itself, which either side serves and no limit refuses.
    pub fn registration(&self, name: &str) -> Result<Arc<Namespace>> {
        self.node().registry.snapshot().by_name(name).cloned()
    }

    fn admit(&self, namespace: &Namespace) -> Result<()> {
        if self.node().registry.is_inactive(namespace) && !self.caller.takes_copy {
            return Err(Error::NamespaceNotActive(namespace.key()));
        } else if self.caller.is_admitted {
            return Ok(());
        } else if self.pass.get().is_none()
            && self.purpose != Purpose::Control
            && namespace.is_limited(self.limits())
        {
            // One node sees all its calls, so the limits are exact however clients spread.
            self.node().cluster.require(namespace.key().shard(Role::Frontend))?;
        }
        let pass = self.pass.get_or_init(|| self.admission().admit(self.limits(), namespace, self.purpose));
        pass.as_ref().map(drop).map_err(Error::clone)
    }

    pub fn key(&self, namespace: &str) -> Result<NamespaceKey> {
        Ok(self.namespace(namespace)?.key())
    }

    /// `namespace` may be left out beside a token.
    pub fn token(&self, namespace: &str, token: &[u8], kind: TaskKind) -> Result<TaskToken> {
        require!(!token.is_empty(), "task_token is not set");
        let token = TaskToken::decode(token)
            .ok()
            .filter(|it| it.kind() == kind && it.stamp != 0 && !it.run_id.is_empty());
        let token =
            token.ok_or_else(|| Error::Invalid(format!("task_token is not a valid {kind:?} task token")))?;
        if namespace.is_empty() {
            let registry = self.node().registry.snapshot();
            let home = registry.by_key(NamespaceKey(token.namespace)).filter(|it| it.is_in_service());
            self.admit(home.ok_or_else(|| Error::not_found("the task's namespace is not found"))?)?;
        } else {
            require!(self.key(namespace)?.0 == token.namespace, "task_token is from another namespace");
        }
        Ok(token)
    }

    /// When a wait that cannot be repeated should end: in time for the caller to hear why.
    pub fn short_wait(&self, longest: Duration) -> Instant {
        self.after(
            self.timeout().map_or(longest, |timeout| (timeout - MARGIN.min(timeout / 10)).min(longest)),
        )
    }

    /// When a long poll of at most `longest` should end.
    pub fn long_poll(&self, longest: Duration) -> Until {
        let allowed = self.timeout().map(|timeout| timeout.saturating_sub(MARGIN).max(timeout / 2));
        let at = self.after(allowed.map_or(longest, |allowed| allowed.min(longest)));
        Until { at, hurry: self.hurry.clone() }
    }

    /// When a wait of at most `longest` should end, if an empty answer must not come before the caller's
    /// deadline: its SDK would ask again with a fresh timeout, and so never give up.
    /// [`Self::require_time_left`] must follow the wait.
    pub fn wait_to_deadline(&self, longest: Duration) -> Until {
        let at = self.after(self.timeout().map_or(longest, |timeout| timeout.min(longest)));
        Until { at, hurry: self.hurry.clone() }
    }

    pub fn require_time_left(&self) -> Result<()> {
        if self.timeout().is_some_and(|timeout| self.after(timeout) <= Instant::now()) {
            return Err(Error::DeadlineExceeded("the call's deadline has passed".into()));
        }
        Ok(())
    }

    fn after(&self, wait: Duration) -> Instant {
        self.came_at + wait.saturating_sub(Duration::from_micros(self.caller.waited_us))
    }
}

fn parse_timeout(text: &str) -> Option<Duration> {
    let (digits, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    Some(unit * digits.parse().ok()?)
}
