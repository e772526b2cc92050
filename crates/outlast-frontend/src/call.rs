//! What a handler knows of its call, beside the request.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::HeaderMap;
use outlast_core::namespace::Namespace;
use outlast_core::{Error, Limits, NamespaceKey, Result, require};
use outlast_history::host::Shared;
use outlast_history::{Engine, HistoryReader, Workflows};
use outlast_proto::token::{TaskKind, TaskToken};
use outlast_system::System;
use prost::Message;
use tokio::time::Instant;

use crate::Frontend;
use crate::admission::{Admission, Pass, Purpose};

/// A long poll ends this long before the caller would give up on it.
const MARGIN: Duration = Duration::from_secs(1);

pub struct Call {
    frontend: Arc<Frontend>,
    /// How long the caller will wait, if it said.
    pub timeout: Option<Duration>,
    pub reader: HistoryReader,
    purpose: Purpose,
    pass: OnceLock<Result<Pass>>,
}

impl Call {
    pub fn new(frontend: Arc<Frontend>, headers: &HeaderMap) -> Self {
        let header = |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
        let reader = HistoryReader {
            follows_next_run: header("supported-features").contains("follows-next-run-id"),
            is_viewer: matches!(header("client-name"), "temporal-cli" | "temporal-ui"),
        };
        let timeout = parse_timeout(header("grpc-timeout"));
        Self { frontend, timeout, reader, purpose: Purpose::Other, pass: OnceLock::new() }
    }

    pub fn with_purpose(self, purpose: Purpose) -> Self {
        Self { purpose, ..self }
    }

    pub fn system(&self) -> &System {
        &self.frontend.system
    }

    pub fn admission(&self) -> &Admission {
        &self.frontend.admission
    }

    pub fn engine(&self) -> &Engine {
        &self.frontend.engine
    }

    pub fn shared(&self) -> &Shared {
        &self.engine().shared
    }

    pub fn limits(&self) -> &Limits {
        &self.shared().limits
    }

    pub fn workflows(&self) -> &Arc<Workflows> {
        &self.engine().workflows
    }

    /// The first namespace that a call asks for is the one whose limits it counts against.
    pub fn namespace(&self, name: &str) -> Result<Arc<Namespace>> {
        let namespace = self.shared().directory().by_name(name)?.clone();
        self.admit(&namespace).map(|()| namespace)
    }

    fn admit(&self, namespace: &Namespace) -> Result<()> {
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
            let directory = self.shared().directory();
            let home = directory.by_key(NamespaceKey(token.namespace)).filter(|it| it.is_in_service());
            self.admit(home.ok_or_else(|| Error::not_found("the task's namespace is not found"))?)?;
        } else {
            require!(self.key(namespace)?.0 == token.namespace, "task_token is from another namespace");
        }
        Ok(token)
    }

    /// When a wait that cannot be repeated should end: in time for the caller to hear why.
    pub fn short_wait(&self, longest: Duration) -> Instant {
        Instant::now()
            + self.timeout.map_or(longest, |timeout| (timeout - MARGIN.min(timeout / 10)).min(longest))
    }

    /// When a long poll of at most `longest` should end.
    pub fn long_poll(&self, longest: Duration) -> Instant {
        let allowed = self.timeout.map(|timeout| timeout.saturating_sub(MARGIN).max(timeout / 2));
        Instant::now() + allowed.map_or(longest, |allowed| allowed.min(longest))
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
