//! Who is calling, and whether they may.
//!
//! A call is judged once, where it enters the cluster, and before any handler sees it.

mod callbacks;
mod files;
mod jwks;
mod jwt;
mod keys;
mod principal;
mod revocations;
mod rules;
mod tls;

use std::borrow::Cow;
use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
pub use files::{read_pem, read_text};
use http::{Extensions, HeaderMap};
pub use jwt::Issuer;
pub use keys::{new_key, sha256};
use outlast_core::access::{Credentials, EVERYWHERE, FIRST_KEY, Right, has_expired};
use outlast_core::{Error, Result, Time};
use outlast_history::{Engine, Node};
use outlast_proto::access::Credential;
use outlast_system::System;
pub use principal::Principal;
use revocations::RevocationSync;
use rules::Rules;
pub use tls::{CommonName, Tls, TlsFiles};

use crate::method::{Access, Method, name_in};

/// The target of the log's lines about destructive and administrative calls.
pub const AUDIT: &str = "audit";

/// These words tell the denial of a method that does not exist from the denial of a caller.
pub const NOT_IMPLEMENTED: &str = "is not implemented by Outlast";

/// Why a file or a setting cannot be used.
pub type Fault = Box<dyn std::error::Error + Send + Sync>;

/// What vouches for callers, beside the credentials in the store.
pub struct Authorities {
    pub first_key: Option<FirstKey>,
    pub issuer: Option<Issuer>,
}

pub struct FirstKey {
    pub sha256: String,
    /// A copy of a store trusts the key only if it is known to be newer than the copy.
    pub created_at: Option<Time>,
}

/// How a caller proves who it is.
enum Proof<'a> {
    Jwt(&'a str, &'a Issuer),
    Key { sha256: String },
    Certificate { common_name: &'a str },
}

/// A server has this if it checks credentials.
pub(crate) struct Security {
    node: Arc<Node>,
    pub(crate) first_key: Option<Credential>,
    pub(crate) revocations: Arc<RevocationSync>,
    issuer: Option<Arc<Issuer>>,
    rules: Rules,
}

impl Security {
    pub fn new<'a>(
        engine: &Engine,
        system: &System,
        Authorities { first_key, issuer }: Authorities,
        methods: impl Iterator<Item = &'a Method>,
    ) -> Self {
        let first_key = first_key.map(|FirstKey { sha256, created_at }| Credential {
            name: FIRST_KEY.to_owned(),
            permissions: vec![format!("{EVERYWHERE}:admin")],
            key_sha256: sha256,
            created_at: created_at.and_then(Time::wire),
            ..Default::default()
        });
        Self {
            node: engine.node.clone(),
            first_key,
            revocations: RevocationSync::new(engine, system),
            issuer: issuer.map(Arc::new),
            rules: Rules::new(methods),
        }
    }

    pub fn start(&self) {
        if let Some(first_key) = self.first_key.clone() {
            self.node.supervisor.spawn(warn_if_suspended(self.node.clone(), first_key));
        }
        if let Some(issuer) = &self.issuer {
            self.node.supervisor.spawn(issuer.clone().keep_fresh());
        }
        self.revocations.start();
    }

    /// A key or a JWT goes before a certificate.
    fn proof<'a>(&'a self, headers: &'a HeaderMap, extensions: &'a Extensions) -> Result<Proof<'a>> {
        match (bearer(headers)?, &self.issuer, extensions.get()) {
            (Some(token), Some(issuer), _) if token.contains('.') => Ok(Proof::Jwt(token, issuer)),
            (Some(key), ..) => Ok(Proof::Key { sha256: sha256(key) }),
            (None, _, Some(CommonName(common_name))) => Ok(Proof::Certificate { common_name }),
            (None, _, None) => Err(refuse("an API key, a JWT or a client certificate is needed")),
        }
    }

    /// What the cluster keeps for the caller, which for a JWT is nothing.
    fn credential<'a>(&self, proof: &Proof, all: &'a Credentials) -> Option<Cow<'a, Credential>> {
        let stored = match proof {
            Proof::Jwt(..) => None,
            Proof::Key { sha256 } => all.of_key(sha256, self.first_key.as_ref()),
            Proof::Certificate { common_name } => all.of_certificate(common_name).map(Cow::Borrowed),
        };
        stored.filter(|credential| !self.revocations.has_seen_revoked(credential))
    }

    pub(crate) async fn identify(
        &self,
        headers: &HeaderMap,
        extensions: &Extensions,
    ) -> Result<Arc<Principal>> {
        self.principal(&self.proof(headers, extensions)?).await
    }

    async fn principal(&self, proof: &Proof<'_>) -> Result<Arc<Principal>> {
        let (registry, now) = (self.node.registry.snapshot(), self.node.world.now());
        let (kind, found) = match (proof, self.credential(proof, registry.credentials())) {
            (Proof::Jwt(token, issuer), _) => return issuer.identify(token, now).await,
            (Proof::Key { .. }, Some(found)) => ("key", found),
            (Proof::Key { .. }, None) => return Err(refuse("the API key is unknown, or has been revoked")),
            (Proof::Certificate { .. }, Some(found)) => ("certificate", found),
            (Proof::Certificate { common_name }, None) => {
                return Err(refuse(format!(
                    "the certificate's name {common_name:?} has been given no access"
                )));
            }
        };
        let name = &found.name;
        if has_expired(&found, now) {
            return Err(refuse(format!("the access of the {kind} {name:?} has expired")));
        }
        if found.is_suspended {
            return Err(refuse(suspension(kind, &found)));
        }
        Ok(Principal::new(kind, name, found.permissions.clone()))
    }

    /// Expiry does not count: a client that renews its key or JWT in time must not see its waiting calls fail.
    fn is_revoked(&self, proof: &Proof, principal: &Principal) -> bool {
        if matches!(proof, Proof::Jwt(..)) {
            return false;
        }
        let registry = self.node.registry.snapshot();
        let Some(credential) = self.credential(proof, registry.credentials()) else { return true };
        credential.is_suspended || credential.permissions != principal.permissions()
    }

    /// Does `work` if the caller may. A method that is open to all has no principal.
    pub(crate) async fn guard<Work: Future<Output = Result<Bytes>>>(
        &self,
        path: &str,
        headers: &HeaderMap,
        extensions: &Extensions,
        request: &Bytes,
        work: impl FnOnce(Option<Arc<Principal>>) -> Work,
    ) -> Result<Bytes> {
        let rule = self.rules.find(path);
        match rule.map(|rule| rule.access) {
            Some(Access::Anyone) => return work(None).await,
            Some(Access::AnyoneButBadKey) if bearer(headers)?.is_none() => return work(None).await,
            // Two clusters that start together must not wait for each other.
            Some(Access::Transfer) => {}
            _ => self.revocations.await_first_exchange().await,
        }
        // Out of touch, the node might not know of a revocation. Just after a restore, keys have yet to be suspended.
        self.node.cluster.await_touch().await?;
        self.node.cluster.await_restore_guard().await;
        let mut change = pin!(self.node.registry.changed());
        let method = name_in(path);
        let proof = self.proof(headers, extensions)?;
        let principal = self.principal(&proof).await?;
        let rule = rule
            .ok_or_else(|| Error::Denied(format!("{method:.200} {NOT_IMPLEMENTED}, so no role allows it")))?;
        let claims = rule.read(request)?;
        let verdict = claims.judge(&principal, &self.node.registry.snapshot());
        // Before the call, which may take effect though its caller goes away or the server stops.
        if claims.is_audited {
            let (namespace, subject) = claims.for_log();
            let verdict = if verdict.is_ok() { "allowed" } else { "denied" };
            tracing::info!(target: AUDIT, caller = principal.label(), method, namespace, subject, "{verdict}");
        }
        verdict?;
        let mut work = pin!(work(Some(principal.clone())));
        // Any call may wait: for a worker, for a permit, or for a failover.
        let ends_with_revocation = rule.access != Access::ManageCredentials;
        let response = loop {
            tokio::select! {
                biased;
                () = &mut change, if ends_with_revocation => {}
                result = &mut work => break result?,
            }
            change.set(self.node.registry.changed());
            if self.is_revoked(&proof, &principal) {
                let label = principal.label();
                return Err(refuse(format!(
                    "{label} was revoked during the call, which may have taken effect"
                )));
            }
        };
        match &rule.response_with_callbacks {
            Some(kind)
                if claims.require(Right::Work, &principal, &self.node.registry.snapshot()).is_err() =>
            {
                callbacks::mask(kind, response)
            }
            _ => Ok(response),
        }
    }
}

/// Why a credential is suspended, and what to do about it.
fn suspension(kind: &str, credential: &Credential) -> String {
    let name = &credential.name;
    let remedy = match name.as_str() {
        FIRST_KEY if credential.created_at.is_none() => {
            "its hash has no @TIME, so it counts as older than the copy: make a new key with `outlast secure`, \
             put the HASH@TIME of its admin.sha256 in place of the hash, in auth.admin_sha256 if that is set, \
             and restart the server"
        }
        FIRST_KEY => {
            "delete admin.sha256, run `outlast secure` again, renew auth.admin_sha256 if that is set, \
             and restart the server"
        }
        _ => "an admin can end that with `outlast access resume`",
    };
    format!(
        "the {kind} {name:?} is suspended, because this store is a copy and knows of no later revocation; {remedy}"
    )
}

/// Without this warning, a server that nobody can call would only say that it is ready.
async fn warn_if_suspended(node: Arc<Node>, first_key: Credential) {
    _ = node.cluster.await_touch().await;
    node.cluster.await_restore_guard().await;
    let registry = node.registry.snapshot();
    let found = registry.credentials().of_key(&first_key.key_sha256, Some(&first_key));
    if found.is_some_and(|it| it.is_suspended) {
        tracing::warn!("{}", suspension("key", &first_key));
    }
}

fn refuse(cause: impl Into<String>) -> Error {
    Error::Unauthenticated(cause.into())
}

fn bearer(headers: &HeaderMap) -> Result<Option<&str>> {
    let Some(value) = headers.get(http::header::AUTHORIZATION) else { return Ok(None) };
    let text = value.to_str().unwrap_or("?");
    let (scheme, token) = text.split_once(' ').unwrap_or((text, ""));
    if !scheme.eq_ignore_ascii_case("bearer") && !text.is_empty() {
        return Err(Error::Unauthenticated("the authorization header must begin with Bearer".into()));
    }
    Ok(Some(token.trim()).filter(|token| !token.is_empty()))
}
