//! JWTs, against an issuer on loopback.

use std::sync::{Arc, Mutex};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use outlast_proto::api::*;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tonic::Code;

use crate::access::Secured;
use crate::support::*;

struct Signer(&'static str, rcgen::KeyPair);

impl Signer {
    fn new(id: &'static str) -> Self {
        Self(id, rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap())
    }

    fn jwk(&self) -> Value {
        let (x, y) = self.1.public_key_raw()[1..].split_at(32);
        json!({"kty": "EC", "crv": "P-256", "kid": self.0, "x": BASE64.encode(x), "y": BASE64.encode(y)})
    }

    fn sign(&self, changes: Value) -> String {
        sign(self.0, Algorithm::ES256, &EncodingKey::from_ec_der(self.1.serialized_der()), changes)
    }
}

/// A null in `changes` removes its claim.
fn sign(id: &str, algorithm: Algorithm, key: &EncodingKey, changes: Value) -> String {
    let mut claims = json!({
        "iss": "https://issuer.test", "aud": ["api", "outlast"], "sub": "ada", "exp": 32_000_000_000_u64,
        "permissions": [7, "read:email", "default:Read", "other:worker"],
    });
    let claims = claims.as_object_mut().unwrap();
    claims.extend(changes.as_object().unwrap().clone());
    claims.retain(|_, value| !value.is_null());
    jsonwebtoken::encode(&Header { kid: Some(id.into()), ..Header::new(algorithm) }, &claims, key).unwrap()
}

/// Serves whatever text the lock holds.
async fn publish(text: Arc<Mutex<String>>) -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/keys", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((mut socket, _)) = listener.accept().await {
            _ = socket.read(&mut [0; 4096]).await;
            let answer = format!("HTTP/1.0 200 OK\r\n\r\n{}", text.lock().unwrap());
            _ = socket.write_all(answer.as_bytes()).await;
        }
    });
    url
}

async fn open(jwks: &str) -> Secured {
    Secured::new(
        &[],
        &[("auth.jwks", jwks), ("auth.issuer", "https://issuer.test"), ("auth.audience", "outlast")],
    )
    .await
}

fn count(namespace: &str) -> CountWorkflowExecutionsRequest {
    CountWorkflowExecutionsRequest { namespace: namespace.into(), ..Default::default() }
}

#[tokio::test]
async fn a_jwt_needs_the_issuers_signature_and_the_right_claims() {
    let signer = Signer::new("a");
    let file = tempfile::NamedTempFile::new().unwrap();
    let secret = json!({"kty": "oct", "kid": "shared", "k": BASE64.encode("secret")});
    let keys = json!({"keys": [{"kty": "novel"}, secret, signer.jwk()]});
    std::fs::write(&file, format!("\u{feff}{keys:#}\r\n")).unwrap();
    let server = open(file.path().to_str().unwrap()).await;

    let good = signer.sign(json!({}));
    assert_eq!(server.code(&good, count("default")).await, Code::Ok);
    assert_eq!(server.code(&good, count("other")).await, Code::PermissionDenied);
    assert_eq!(server.code(&good, start_request("a")).await, Code::PermissionDenied);
    assert_eq!(
        server.code(&signer.sign(json!({"permissions": null})), count("default")).await,
        Code::PermissionDenied
    );
    let everywhere = signer.sign(json!({"permissions": ["temporal-system:write"], "aud": "outlast"}));
    assert_eq!(server.code(&everywhere, start_request("a")).await, Code::Ok);

    let [head, _, signature] = Vec::from_iter(good.split('.'))[..] else { panic!() };
    let claims = everywhere.split('.').nth(1).unwrap();
    let shared = |id, secret: &[u8]| sign(id, Algorithm::HS256, &EncodingKey::from_secret(secret), json!({}));
    let refused = [
        (signer.sign(json!({"exp": 1_000_000})), "has expired"),
        (signer.sign(json!({"exp": null})), "exp"),
        (signer.sign(json!({"nbf": 31_000_000_000_u64})), "not valid yet"),
        (signer.sign(json!({"iss": "https://issuer.test/"})), "another issuer"),
        (signer.sign(json!({"iss": null})), "no iss"),
        (signer.sign(json!({"aud": "api"})), "another audience"),
        (signer.sign(json!({"aud": null})), "no aud"),
        (signer.sign(json!({"sub": null})), "sub"),
        (Signer::new("a").sign(json!({})), "signed"),
        (format!("{head}.{claims}.{signature}"), "signed"),
        (format!("{}.{claims}.", BASE64.encode(r#"{"alg":"none"}"#)), "header"),
        (shared("shared", b"secret"), "signed"),
        (shared("a", signer.1.public_key_raw()), "signed"),
    ];
    for (token, cause) in refused {
        let status = server.ask::<_, ()>(&token, count("default")).await.unwrap_err();
        assert!(
            status.code() == Code::Unauthenticated && status.message().contains(cause),
            "{cause}: {status}"
        );
    }
}

#[tokio::test]
async fn the_keys_follow_their_issuer() {
    let (old, new, text) = (Signer::new("old"), Signer::new("new"), Arc::new(Mutex::new("down".to_owned())));
    let server = open(&publish(text.clone()).await).await;
    let [by_old, by_new] = [&old, &new].map(|it| it.sign(json!({})));
    let passes = async |token: &str| (server.code(token, count("default")).await == Code::Ok).then_some(());
    assert_eq!(server.code(&by_old, count("default")).await, Code::Unavailable);

    *text.lock().unwrap() = json!({"keys": [old.jwk()]}).to_string();
    eventually(async || passes(&by_old).await).await;
    *text.lock().unwrap() = json!({"keys": [new.jwk()]}).to_string();
    eventually(async || passes(&by_new).await).await;
    assert_eq!(server.code(&by_old, count("default")).await, Code::Unauthenticated);
}

#[tokio::test]
async fn a_coordinate_may_lack_a_leading_zero_or_have_one_too_many() {
    let signer =
        std::iter::repeat_with(|| Signer::new("a")).find(|it| it.1.public_key_raw()[1] == 0).unwrap();
    let (x, y) = signer.1.public_key_raw()[1..].split_at(32);
    let mut key = signer.jwk();
    key["x"] = BASE64.encode(&x[1..]).into();
    key["y"] = BASE64.encode([&[0], y].concat()).into();
    let server = open(&publish(Arc::new(Mutex::new(json!({"keys": [key]}).to_string()))).await).await;
    assert_eq!(server.code(&signer.sign(json!({})), count("default")).await, Code::Ok);
}
