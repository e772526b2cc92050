//! Encrypts or compresses payloads before they leave the process.

use std::collections::HashMap;
use std::sync::Arc;

use axum::body::Bytes;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::Response;
use axum::routing::post;
use axum::{Json, Router, extract::DefaultBodyLimit, middleware::map_response};
use prost::Message;
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::rand::{SecureRandom, SystemRandom};

pub use crate::api::Payload;
use crate::api::{self, Payloads};
use crate::data::{encoding, with_encoding};
use crate::{Error, Result};

/// Transforms every payload, and every error's message, on its way to and from the server.
///
/// Search attributes, ids and names stay plain, since the server must read them. A codec runs on
/// workflow threads, so it must not wait for the network.
pub trait Codec: Send + Sync + 'static {
    /// Wraps a payload. The result need not be the same each time.
    fn encode(&self, payload: Payload) -> Result<Payload>;
    /// Undoes `encode`, and returns unchanged any payload that `encode` did not make.
    fn decode(&self, payload: Payload) -> Result<Payload>;
}

const ENCRYPTED: &str = "binary/encrypted";
const KEY_ID: &str = "encryption-key-id";

/// AES-256-GCM. Each payload names its key, so keys can be rotated.
///
/// The data is a random 12-byte nonce, then the sealed `Payload` message, then the tag. Random
/// nonces are safe for 2³² payloads under one key.
#[derive(Clone)]
pub struct AesGcm {
    current_key_id: String,
    keys: HashMap<Vec<u8>, LessSafeKey>,
}

impl AesGcm {
    /// Encrypts with this key.
    pub fn new(key_id: &str, key: &[u8; 32]) -> Self {
        Self { current_key_id: key_id.into(), keys: HashMap::new() }.or_decrypt_with(key_id, key)
    }

    /// Also reads what was encrypted with this key. An id that is already known keeps its key.
    #[must_use]
    pub fn or_decrypt_with(mut self, key_id: &str, key: &[u8; 32]) -> Self {
        let key = UnboundKey::new(&AES_256_GCM, key).expect("the key has the cipher's length");
        self.keys.entry(key_id.into()).or_insert(LessSafeKey::new(key));
        self
    }
}

impl Codec for AesGcm {
    fn encode(&self, payload: Payload) -> Result<Payload> {
        let mut nonce = [0; NONCE_LEN];
        let mut sealed = payload.encode_to_vec();
        SystemRandom::new().fill(&mut nonce).map_err(|_| Error::new("the system gave no random bytes"))?;
        self.keys[self.current_key_id.as_bytes()]
            .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::empty(), &mut sealed)
            .map_err(|_| Error::new("the payload is too long to encrypt"))?;
        let mut payload = with_encoding(ENCRYPTED, [&nonce[..], &sealed].concat());
        payload.metadata.insert(KEY_ID.into(), self.current_key_id.clone().into());
        Ok(payload)
    }

    fn decode(&self, mut payload: Payload) -> Result<Payload> {
        if encoding(&payload) != ENCRYPTED.as_bytes() {
            return Ok(payload);
        }
        let id = payload.metadata.remove(KEY_ID).unwrap_or_default();
        let fail = |why| Error::new(format!("cannot decrypt with the key `{}`: {why}", id.escape_ascii()));
        let key = self.keys.get(&id).ok_or_else(|| fail("the codec has no such key"))?;
        let wrong_key = || fail("the key is wrong or the payload is damaged");
        let (nonce, sealed) = payload.data.split_first_chunk_mut().ok_or_else(wrong_key)?;
        let nonce = Nonce::assume_unique_for_key(*nonce);
        let opened = key.open_in_place(nonce, Aad::empty(), sealed).map_err(|_| wrong_key())?;
        Ok(Payload::decode(&*opened)?)
    }
}

/// Serves `/encode` and `/decode`, so that the `temporal` CLI and web UIs can show payloads.
///
/// Whoever reaches it can decrypt, so it serves only on loopback. To go further, put authentication on its
/// [router](Self::router).
pub struct CodecServer {
    codec: Arc<dyn Codec>,
    origin: Option<HeaderValue>,
}

/// A UI sends a whole page of history at once, in base64.
const REQUEST_BYTES_MAX: usize = 64 << 20;

impl CodecServer {
    /// A server that no web page may call.
    pub fn new(codec: impl Codec) -> Self {
        Self { codec: Arc::new(codec), origin: None }
    }

    /// Lets pages from one origin, such as `http://localhost:8233`, call the server.
    pub fn allow_origin(self, origin: &str) -> Result<Self> {
        Ok(Self { origin: Some(origin.parse()?), ..self })
    }

    /// The routes, to mount in a server of your own.
    pub fn router(self) -> Router {
        let route = |change: Change| {
            let codec = self.codec.clone();
            let answer = move |json: Bytes| async move {
                let changed = change_payloads(&*codec, change, &json);
                changed.map(Json).map_err(|error| (StatusCode::BAD_REQUEST, error.to_string()))
            };
            post(answer).options(async || StatusCode::NO_CONTENT)
        };
        let routes =
            Router::new().route("/encode", route(Codec::encode)).route("/decode", route(Codec::decode));
        let add_cors_headers = move |mut response: Response| {
            if let Some(origin) = self.origin.clone() {
                let names = HeaderValue::from_static("authorization, content-type, x-namespace");
                response.headers_mut().extend([
                    (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin),
                    (header::ACCESS_CONTROL_ALLOW_HEADERS, names),
                ]);
            }
            std::future::ready(response)
        };
        routes.layer(DefaultBodyLimit::max(REQUEST_BYTES_MAX)).layer(map_response(add_cors_headers))
    }

    /// Serves until the future is dropped.
    pub async fn serve(self, listener: tokio::net::TcpListener) -> Result<()> {
        let address = listener.local_addr()?;
        if !address.ip().to_canonical().is_loopback() {
            return Err(Error::new(format!(
                "anyone who reaches {address} could decrypt; listen on loopback, or serve `router()` behind authentication"
            )));
        }
        Ok(axum::serve(listener, self.router()).await?)
    }
}

/// [`Codec::encode`] or [`Codec::decode`].
type Change = fn(&dyn Codec, Payload) -> Result<Payload>;

fn change_payloads(codec: &dyn Codec, change: Change, json: &[u8]) -> Result<serde_json::Value> {
    let given = api::from_json::<Payloads>(json)?.payloads;
    let payloads = given.into_iter().map(|payload| change(codec, payload)).collect::<Result<_>>()?;
    api::to_json(&Payloads { payloads })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::{Converter, plain};

    #[test]
    fn old_keys_still_decrypt_and_wrong_ones_are_named() {
        let secret = plain(&"secret".to_owned()).unwrap();
        let sealed = AesGcm::new("old", &[1; 32]).encode(secret.clone()).unwrap();
        let rotated = AesGcm::new("new", &[2; 32]);
        let refusal = |codec: &AesGcm, payload| codec.decode(payload).unwrap_err().to_string();
        assert!(refusal(&rotated, sealed.clone()).contains("`old`: the codec has no such key"));
        assert!(refusal(&AesGcm::new("old", &[2; 32]), sealed.clone()).contains("the key is wrong"));

        let rotated = rotated.or_decrypt_with("old", &[1; 32]);
        assert!(refusal(&rotated, Payload { data: vec![0; 3], ..sealed.clone() }).contains("damaged"));
        assert_eq!(rotated.decode(sealed).unwrap(), secret);
        assert_eq!(rotated.decode(secret.clone()).unwrap(), secret);
    }

    #[test]
    fn errors_are_encrypted_down_to_their_last_cause() {
        let converter = Converter { codec: Some(Arc::new(AesGcm::new("k", &[1; 32]))) };
        let failure =
            converter.encode_error(Error::new("secret").caused_by(Error::typed("secret 2".to_owned())));
        assert!(!String::from_utf8_lossy(&failure.encode_to_vec()).contains("secret"));
        let error = converter.error(Some(failure));
        assert_eq!(error.to_string(), "secret: secret 2");
        assert_eq!(error.downcast::<String>().unwrap(), "secret 2");
    }
}
