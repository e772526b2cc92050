//! Who is calling, and whether they may.
//!
//! A call is judged once, where it enters the cluster, and before any handler sees it.

mod jwt;
mod rules;
mod tls;

use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use http::{Extensions, HeaderMap};
pub use jwt::Issuer;
use outlast_core::access::{EVERYWHERE, FIRST_KEY, Right};
use outlast_core::{Error, Result};
use outlast_history::host::Shared;
use outlast_proto::access::Credential;
use rules::{Need, Rules};
pub use tls::{CommonName, Tls, TlsFiles, read_pem};

/// The target of the log's lines about destructive and administrative calls.
pub const AUDIT: &str = "audit";
/// Lets scanners of secrets know a key, and us tell one from a JWT.
const KEY_PREFIX: &str = "outlast_";

/// Why a file or a setting cannot be used.
pub type Fault = Box<dyn std::error::Error + Send + Sync>;

pub fn new_key() -> String {
    let random = ring::rand::generate::<[u8; 32]>(&ring::rand::SystemRandom::new());
    format!("{KEY_PREFIX}{}", hex(&random.expect("the system has randomness").expose()))
}

/// A key is long and random, so a fast hash guards it as well as a slow one would.
pub fn sha256(key: &str) -> String {
    hex(ring::digest::digest(&ring::digest::SHA256, key.as_bytes()).as_ref())
}

fn hex(bytes: &[u8]) -> String {
    let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    digits.map(|digit| char::from(b"0123456789abcdef"[usize::from(digit)])).collect()
}

pub struct Principal {
    /// How it proved who it is, and that name: `key:ci`.
    label: String,
    permissions: Vec<String>,
}

impl Principal {
    fn new(proof: &str, name: &str, permissions: Vec<String>) -> Arc<Self> {
        Arc::new(Self { label: [proof, ":", name].concat(), permissions })
    }

    pub fn may(&self, right: Right, namespace: &str) -> bool {
        right.is_granted(&self.permissions, namespace)
    }

    pub fn require(&self, right: Right, namespace: &str) -> Result<()> {
        let refusal = || self.lacks(right, &format!("{namespace:.200}"));
        self.may(right, namespace).then_some(()).ok_or_else(refusal)
    }

    fn lacks(&self, right: Right, scope: &str) -> Error {
        Error::Denied(format!("{} lacks the permission {scope}:{}", self.label, right.role()))
    }
}

/// What vouches for callers, beside the credentials in the store.
pub struct Authorities {
    pub first_key_sha256: Option<String>,
    pub issuer: Option<Issuer>,
}

/// A server has this if it checks credentials.
pub(crate) struct Security {
    shared: Arc<Shared>,
    pub(crate) first_key: Option<Credential>,
    issuer: Option<Arc<Issuer>>,
    rules: Rules,
}

impl Security {
    pub fn new(shared: &Arc<Shared>, Authorities { first_key_sha256, issuer }: Authorities) -> Self {
        let first_key = first_key_sha256.map(|key_sha256| Credential {
            name: FIRST_KEY.to_owned(),
            permissions: vec![format!("{EVERYWHERE}:admin")],
            key_sha256,
        });
        let issuer = issuer.map(Arc::new).inspect(|issuer| shared.spawn(issuer.clone().keep_fresh()));
        Self { shared: shared.clone(), first_key, issuer, rules: Rules::new() }
    }

    /// A key or a JWT goes before a certificate.
    pub(crate) async fn identify(
        &self,
        headers: &HeaderMap,
        extensions: &Extensions,
    ) -> Result<Arc<Principal>> {
        let refuse = |cause: &str| Error::Unauthenticated(cause.to_owned());
        let directory = self.shared.directory();
        let (proof, found) = match (bearer(headers)?, &self.issuer, extensions.get()) {
            (Some(token), Some(issuer), _) if token.contains('.') => {
                return issuer.identify(token, self.shared.world.now()).await;
            }
            (Some(key), ..) => {
                let found = directory.credentials().of_key(&sha256(key), self.first_key.as_ref());
                ("key", found.ok_or_else(|| refuse("the API key is unknown, or has been revoked"))?)
            }
            (None, _, Some(CommonName(name))) => {
                let unknown = || refuse(&format!("the certificate's name {name:?} has been given no access"));
                ("certificate", directory.credentials().of_certificate(name).ok_or_else(unknown)?)
            }
            (None, _, None) => return Err(refuse("an API key, a JWT or a client certificate is needed")),
        };
        Ok(Principal::new(proof, &found.name, found.permissions.clone()))
    }

    /// Does `work` if the caller may. A method that is open to all has no principal.
    pub(crate) async fn guard<Work: Future<Output = Result<Bytes>>>(
        &self,
        path: &str,
        (headers, extensions): (&HeaderMap, &Extensions),
        request: &Bytes,
        work: impl FnOnce(Option<Arc<Principal>>) -> Work,
    ) -> Result<Bytes> {
        let rule = self.rules.find(path);
        if rule.is_some_and(|rule| rule.need == Need::Nothing) {
            return work(None).await;
        }
        // Out of touch, the node might not know of a revocation.
        self.shared.cluster.await_touch().await?;
        let mut change = pin!(self.shared.directory_changed.notified());
        let (principal, method) = (self.identify(headers, extensions).await?, crate::routes::method(path));
        let rule = rule.ok_or_else(|| {
            Error::Denied(format!("{method:.200} is not implemented by Outlast, so no role allows it"))
        })?;
        let claims = rule.read(request)?;
        let verdict = claims.judge(&principal, &self.shared.directory());
        // Before the call, which may take effect though its caller goes away or the server stops.
        if claims.is_audited {
            let (namespace, subject) = claims.for_log();
            let verdict = if verdict.is_ok() { "allowed" } else { "denied" };
            tracing::info!(target: AUDIT, caller = principal.label, method, namespace, subject, "{verdict}");
        }
        verdict?;
        let mut work = pin!(work(Some(principal)));
        // A long poll must not hand a task or an event to a key that was revoked while it waited.
        let may_wait = method.starts_with("Poll") || method == "GetWorkflowExecutionHistory";
        loop {
            tokio::select! {
                biased;
                () = &mut change, if may_wait => {}
                result = &mut work => return result,
            }
            change.set(self.shared.directory_changed.notified());
            claims.judge(&*self.identify(headers, extensions).await?, &self.shared.directory())?;
        }
    }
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
