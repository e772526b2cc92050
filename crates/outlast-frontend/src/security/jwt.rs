//! JWTs, checked against the keys that their issuer publishes.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{DecodingKey, Validation};
use outlast_core::{Error, Result, Time};
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::time::Instant;
use url::Url;

use super::files::decode_text;
use super::{Fault, Principal, jwks};

const REFRESH: Duration = Duration::from_secs(60);
/// A token that names an unknown key has the keys read again, but no more often than this.
const REFRESH_MIN: Duration = Duration::from_secs(1);
const FETCH_TIMEOUT: Duration = Duration::from_secs(5);
const JWKS_BYTES_MAX: usize = 1 << 20;
/// For clocks that disagree.
const LEEWAY_SECONDS: f64 = 30.0;
const REMEMBERED_MAX: usize = 1024;

pub struct Issuer {
    name: String,
    audience: String,
    jwks: String,
    /// Missing if `jwks` is a file.
    client: Option<reqwest::Client>,
    keys: Mutex<Arc<Keys>>,
    read_at: tokio::sync::Mutex<Instant>,
}

#[derive(Default)]
struct Keys {
    /// The key set as it was read. Missing until one could be.
    source: Option<Vec<u8>>,
    by_id: Vec<(Option<String>, DecodingKey)>,
    /// Tokens that these keys have verified: a signature costs more to check than a call to serve.
    remembered: Mutex<HashMap<String, Verified>>,
}

#[derive(Clone)]
struct Verified {
    principal: Arc<Principal>,
    from_seconds: f64,
    until_seconds: f64,
}

#[derive(Deserialize)]
struct Claims {
    sub: String,
    exp: f64,
    nbf: Option<f64>,
    permissions: Option<Vec<serde_json::Value>>,
}

fn refuse(cause: impl std::fmt::Display) -> Error {
    Error::Unauthenticated(format!("the JWT is refused: {cause}"))
}

impl Issuer {
    /// `jwks` is a URL or a file. An issuer that is down does not keep the server from starting.
    pub async fn open(name: &str, audience: &str, jwks: &str) -> Result<Self, Fault> {
        let client = jwks.contains("://").then(|| client(jwks)).transpose()?;
        let (name, audience, jwks) = (name.to_owned(), audience.to_owned(), jwks.to_owned());
        let issuer =
            Self { name, audience, jwks, client, keys: Mutex::default(), read_at: Instant::now().into() };
        match issuer.read().await {
            Err(error) if issuer.client.is_some() => tracing::error!(?error, "cannot read the JWKS"),
            read => read?,
        }
        Ok(issuer)
    }

    pub(super) async fn keep_fresh(self: Arc<Self>) {
        loop {
            tokio::time::sleep(REFRESH).await;
            self.refresh().await;
        }
    }

    async fn refresh(&self) {
        let mut read_at = self.read_at.lock().await;
        if read_at.elapsed() >= REFRESH_MIN {
            // Set before the read too, since a caller that goes away cuts the read short.
            *read_at = Instant::now();
            if let Err(error) = self.read().await {
                tracing::error!(?error, "cannot read the JWKS");
            }
            *read_at = Instant::now();
        }
    }

    /// The old keys stay in use unless a key set could be read, even an empty one.
    async fn read(&self) -> Result<(), Fault> {
        let source = match &self.client {
            Some(client) => fetch(client, &self.jwks).await?,
            None => tokio::fs::read(&self.jwks).await?,
        };
        // Reading the same set again would log its unusable keys again, and forget the verified tokens.
        if self.keys.lock().source.as_ref() != Some(&source) {
            let by_id = jwks::parse(&decode_text(&source))?;
            *self.keys.lock() = Arc::new(Keys { source: Some(source), by_id, remembered: Mutex::default() });
        }
        if self.keys.lock().by_id.is_empty() {
            return Err("it holds no public RSA, EC or Ed25519 key for signatures".into());
        }
        Ok(())
    }

    pub(super) async fn identify(&self, token: &str, now: Time) -> Result<Arc<Principal>> {
        let remembered = self.keys.lock().remembered.lock().get(token).cloned();
        let verified = match remembered {
            Some(verified) => verified,
            None => self.verify(token).await?,
        };
        let now_seconds = now.micros as f64 / 1e6;
        if now_seconds > verified.until_seconds + LEEWAY_SECONDS {
            return Err(refuse("it has expired"));
        }
        if now_seconds < verified.from_seconds - LEEWAY_SECONDS {
            return Err(refuse("it is not valid yet"));
        }
        Ok(verified.principal)
    }

    async fn verify(&self, token: &str) -> Result<Verified> {
        let header = jsonwebtoken::decode_header(token).map_err(|_| refuse("its header cannot be read"))?;
        let fits = |id: &Option<String>| id.is_none() || header.kid.is_none() || *id == header.kid;
        if !self.keys.lock().by_id.iter().any(|(id, _)| fits(id)) {
            self.refresh().await;
        }
        let keys = self.keys.lock().clone();
        if keys.by_id.is_empty() {
            return Err(Error::Unavailable("the server has no keys for JWTs; its log says why".into()));
        }
        let mut rules = Validation::new(header.alg);
        rules.set_issuer(&[&self.name]);
        rules.set_audience(&[&self.audience]);
        rules.set_required_spec_claims(&["iss", "aud"]);
        // Times are judged at each call.
        rules.validate_exp = false;
        let decoded = keys.by_id.iter().filter(|(id, _)| fits(id)).find_map(|(_, key)| {
            match jsonwebtoken::decode::<Claims>(token, key, &rules).map_err(|error| error.into_kind()) {
                Ok(decoded) => Some(Ok(decoded.claims)),
                Err(ErrorKind::InvalidIssuer) => Some(Err(refuse("it is from another issuer"))),
                Err(ErrorKind::InvalidAudience) => Some(Err(refuse("it is for another audience"))),
                Err(ErrorKind::MissingRequiredClaim(claim)) => {
                    Some(Err(refuse(format!("it has no {claim}"))))
                }
                Err(ErrorKind::Json(error)) => Some(Err(refuse(error))),
                Err(_) => None,
            }
        });
        let Claims { sub, exp, nbf, permissions } =
            decoded.unwrap_or_else(|| Err(refuse("none of the issuer's keys has signed it")))?;
        let permissions = permissions.iter().flatten().filter_map(|it| Some(it.as_str()?.to_owned()));
        let principal = Principal::new("jwt", &sub, permissions.collect());
        let verified = Verified { principal, from_seconds: nbf.unwrap_or_default(), until_seconds: exp };
        let mut remembered = keys.remembered.lock();
        if remembered.len() >= REMEMBERED_MAX {
            remembered.clear();
        }
        remembered.insert(token.to_owned(), verified.clone());
        Ok(verified)
    }
}

fn client(url: &str) -> Result<reqwest::Client, Fault> {
    #[expect(deprecated, reason = "the other provider needs more than a C compiler to build")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let url = Url::parse(url)?;
    let builder = reqwest::Client::builder().timeout(FETCH_TIMEOUT);
    let builder = match (url.scheme(), url.host_str()) {
        ("https", _) => builder.https_only(true),
        ("http", Some("localhost" | "127.0.0.1" | "[::1]")) => {
            builder.no_proxy().redirect(reqwest::redirect::Policy::none())
        }
        _ => return Err("a URL must begin with https://, unless it is on loopback".into()),
    };
    Ok(builder.build()?)
}

async fn fetch(client: &reqwest::Client, url: &str) -> Result<Vec<u8>, Fault> {
    let mut body = Vec::new();
    let read = async {
        let mut response = client.get(url).send().await?.error_for_status()?;
        while body.len() <= JWKS_BYTES_MAX
            && let Some(chunk) = response.chunk().await?
        {
            body.extend_from_slice(&chunk);
        }
        Ok(())
    };
    // The URL may hold a secret.
    read.await.map_err(reqwest::Error::without_url)?;
    if body.len() > JWKS_BYTES_MAX { Err("it is larger than 1 MiB".into()) } else { Ok(body) }
}
