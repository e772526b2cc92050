//! What a handler knows of its call, beside the request.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use outlast_core::access::Right;
use outlast_core::namespace::{Namespace, NamespaceRegistry};
use outlast_core::{Error, Limits, NamespaceKey, QueueId, Result, Role, require, validate};
use outlast_history::{Dispatcher, Engine, HistoryReader, Node, Workflows};
use outlast_matching::Until;
use outlast_proto::api::TaskQueueType;
use outlast_proto::token::{TaskKind, TaskToken};
use outlast_system::System;
use outlast_system::replication::Replicator;
use prost::Message;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::caller::Caller;
use crate::components::Components;
use crate::found_namespace::FoundNamespace;
use crate::method::Class;
use crate::namespace_limits::Pass;
use crate::security::Principal;

/// A long poll ends this long before the caller would give up on it.
const MARGIN: Duration = Duration::from_secs(1);

/// A handler may be run again with a clone, if its shard moves.
#[derive(Clone)]
pub struct Call(Arc<Inner>);

struct Inner {
    components: Arc<Components>,
    caller: Caller,
    /// Known only to the node that the client called.
    principal: Option<Arc<Principal>>,
    class: Class,
    namespace: FoundNamespace,
    came_at: Instant,
    hurry: CancellationToken,
    /// A call counts against its namespace's limits once, however often its handler runs.
    pass: OnceLock<Result<Pass>>,
    generated_id: OnceLock<String>,
}

impl Call {
    /// `hurry` ends the call's long poll.
    pub fn new(
        components: Arc<Components>,
        caller: Caller,
        principal: Option<Arc<Principal>>,
        class: Class,
        namespace: FoundNamespace,
        hurry: CancellationToken,
    ) -> Self {
        Self(Arc::new(Inner {
            components,
            generated_id: caller.generated_id.clone().map(OnceLock::from).unwrap_or_default(),
            caller,
            principal,
            class,
            namespace,
            came_at: Instant::now(),
            hurry,
            pass: OnceLock::new(),
        }))
    }

    /// The same call, to be served from this cluster's copy of its namespace.
    pub fn on_copy(&self) -> Self {
        let Inner { components, principal, class, namespace, hurry, .. } = &*self.0;
        let mut caller = self.caller_by_now();
        caller.takes_copy = true;
        Self::new(components.clone(), caller, principal.clone(), *class, namespace.clone(), hurry.clone())
    }

    pub fn caller(&self) -> &Caller {
        &self.0.caller
    }

    /// For passing the call on.
    pub fn caller_by_now(&self) -> Caller {
        let mut caller = self.caller().clone();
        caller.add_wait(self.0.came_at.elapsed());
        caller.generated_id = self.0.generated_id.get().cloned();
        caller
    }

    pub fn reader(&self) -> HistoryReader {
        self.caller().reader()
    }

    /// For an answer that depends on who asks. Whether the call may be made at all is settled already.
    pub fn may(&self, right: Right, namespace: &str) -> bool {
        match &self.0.principal {
            Some(principal) => principal.may(right, namespace),
            None => self.components().security().is_none(),
        }
    }

    /// For a request that brought no id. It stays the same when the call is run again, on any node.
    pub fn generated_id(&self) -> String {
        let random = || uuid::Builder::from_random_bytes(self.node().world.entropy().to_be_bytes());
        self.0.generated_id.get_or_init(|| random().into_uuid().to_string()).clone()
    }
}

/// The server.
impl Call {
    pub fn components(&self) -> &Arc<Components> {
        &self.0.components
    }

    pub fn engine(&self) -> &Engine {
        &self.components().engine
    }

    pub fn node(&self) -> &Arc<Node> {
        &self.engine().node
    }

    pub fn limits(&self) -> &Limits {
        &self.node().limits
    }

    pub fn registry(&self) -> Arc<NamespaceRegistry> {
        self.node().registry.snapshot()
    }

    pub fn dispatcher(&self) -> &Arc<Dispatcher> {
        &self.engine().dispatcher
    }

    pub fn workflows(&self) -> &Arc<Workflows> {
        &self.engine().workflows
    }

    pub fn system(&self) -> &System {
        &self.components().system
    }

    pub fn replicator(&self) -> &Arc<Replicator> {
        &self.system().replicator
    }
}

/// The call's namespace.
impl Call {
    pub fn found_namespace(&self) -> &FoundNamespace {
        &self.0.namespace
    }

    /// Requires the namespace to be active here. The first namespace that a call asks for is the one whose
    /// limits it counts against.
    pub fn namespace(&self, name: &str) -> Result<Arc<Namespace>> {
        let namespace = self.namespace_in_any_role(name)?;
        self.admit(&namespace)?;
        Ok(namespace)
    }

    pub fn namespace_key(&self, name: &str) -> Result<NamespaceKey> {
        Ok(self.namespace(name)?.key())
    }

    /// For a call about the namespace itself, which a standby serves too and no limit refuses.
    pub fn namespace_in_any_role(&self, name: &str) -> Result<Arc<Namespace>> {
        match self.0.namespace.get(&self.node().registry) {
            Some(namespace) if namespace.name() == name => Ok(namespace),
            _ => self.registry().by_name(name).cloned(),
        }
    }

    pub fn queue_id(&self, namespace: &str, kind: TaskQueueType, name: String) -> Result<QueueId> {
        let namespace = self.namespace_key(namespace)?;
        validate::queue_name(self.limits(), "task_queue.name", &name)?;
        Ok(QueueId::new(namespace, kind, name))
    }

    /// `namespace` may be left out beside a token.
    pub fn token(&self, namespace: &str, token: &[u8], kind: TaskKind) -> Result<TaskToken> {
        require!(!token.is_empty(), "task_token is not set");
        let is_valid =
            |token: &TaskToken| token.kind() == kind && token.stamp != 0 && !token.run_id.is_empty();
        let token = TaskToken::decode(token).ok().filter(is_valid);
        let token =
            token.ok_or_else(|| Error::Invalid(format!("task_token is not a valid {kind:?} task token")))?;
        let key = NamespaceKey(token.namespace);
        if namespace.is_empty() {
            let namespace = self.namespace_by_key(key);
            self.admit(&*namespace.ok_or_else(|| Error::not_found("the task's namespace is not found"))?)?;
        } else {
            require!(self.namespace_key(namespace)? == key, "task_token is from another namespace");
        }
        Ok(token)
    }

    fn namespace_by_key(&self, key: NamespaceKey) -> Option<Arc<Namespace>> {
        match self.0.namespace.get(&self.node().registry) {
            Some(namespace) if namespace.key() == key => Some(namespace),
            _ => self.registry().by_key(key).filter(|namespace| namespace.is_in_service()).cloned(),
        }
    }

    /// Requires the namespace to be active here, and counts the call against its limits.
    pub fn admit(&self, namespace: &Namespace) -> Result<()> {
        let Inner { components, caller, class, pass, .. } = &*self.0;
        if self.node().registry.is_inactive(namespace) && !caller.takes_copy {
            return Err(Error::NamespaceNotActive(namespace.key()));
        }
        if caller.is_admitted {
            return Ok(());
        }
        if pass.get().is_none() && *class != Class::Control && namespace.is_limited(self.limits()) {
            // One node sees all the namespace's calls, so its limits are exact however clients spread.
            let shard = namespace.key().shard(Role::Frontend);
            // Not `Cluster::require`, which allows only the shard that the method declares.
            if !self.node().cluster.owns(shard) {
                return Err(Error::NotOwner(shard));
            }
        }
        match pass.get_or_init(|| components.namespace_limits.admit(self.limits(), namespace, *class)) {
            Ok(_) => Ok(()),
            Err(refusal) => Err(refusal.clone()),
        }
    }
}

/// The call's deadline.
impl Call {
    pub fn timeout(&self) -> Option<Duration> {
        self.caller().timeout()
    }

    /// When a wait that cannot be repeated should end: in time for the caller to hear why.
    pub fn short_wait(&self, longest: Duration) -> Instant {
        let allowed = self.timeout().map(|timeout| timeout - MARGIN.min(timeout / 10));
        self.after(allowed.map_or(longest, |allowed| allowed.min(longest)))
    }

    /// When a long poll of at most `longest` should end.
    pub fn long_poll(&self, longest: Duration) -> Until {
        let allowed = self.timeout().map(|timeout| timeout.saturating_sub(MARGIN).max(timeout / 2));
        let at = self.after(allowed.map_or(longest, |allowed| allowed.min(longest)));
        Until { at, hurry: self.0.hurry.clone() }
    }

    /// When a wait of at most `longest` should end, if an empty answer must not come before the caller's
    /// deadline: its SDK would ask again with a fresh timeout, and so never give up.
    /// [`Self::require_time_left`] must follow the wait.
    pub fn wait_to_deadline(&self, longest: Duration) -> Until {
        let at = self.after(self.timeout().map_or(longest, |timeout| timeout.min(longest)));
        Until { at, hurry: self.0.hurry.clone() }
    }

    pub fn require_time_left(&self) -> Result<()> {
        if self.timeout().is_some_and(|timeout| self.after(timeout) <= Instant::now()) {
            return Err(Error::DeadlineExceeded("the call's deadline has passed".into()));
        }
        Ok(())
    }

    /// When the caller will have waited this long, on this node and on those that the call came through.
    fn after(&self, wait: Duration) -> Instant {
        self.0.came_at + wait.saturating_sub(self.caller().waited())
    }
}
