//! Reads a JSON Web Key Set.
//!
//! Issuers stray from RFC 7518 in how they write numbers: Java's add a zero for the sign, some leave out the
//! leading zeros of a coordinate, and some use plain or padded Base64. The number is the same, so all are taken.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use jsonwebtoken::DecodingKey;
use serde::Deserialize;

use super::Fault;

/// What the verifier takes.
const RSA_BITS: std::ops::RangeInclusive<usize> = 2048..=8192;
const ED25519_BYTES: usize = 32;

#[derive(Deserialize)]
struct KeySet {
    keys: Vec<serde_json::Value>,
}

#[derive(Deserialize)]
#[serde(tag = "kty")]
enum PublicKey {
    #[serde(rename = "RSA")]
    Rsa { n: String, e: String },
    #[serde(rename = "EC")]
    EllipticCurve { crv: String, x: String, y: String },
    #[serde(rename = "OKP")]
    OctetKeyPair { crv: String, x: String },
    #[serde(rename = "oct")]
    SharedSecret {},
}

/// Gives the keys for signatures, each with its id, and logs those that cannot be used.
pub fn parse(text: &str) -> Result<Vec<(Option<String>, DecodingKey)>, Fault> {
    let KeySet { keys } = serde_json::from_str(text)?;
    let mut usable = Vec::new();
    for key in keys.iter().filter(|key| key["use"] != "enc") {
        let id = key["kid"].as_str();
        match decoding_key(key) {
            Ok(decoder) => usable.push((id.map(str::to_owned), decoder)),
            Err(cause) => {
                tracing::warn!(kid = id, cause = cause.to_string(), "a key of the JWKS cannot be used")
            }
        }
    }
    Ok(usable)
}

fn decoding_key(key: &serde_json::Value) -> Result<DecodingKey, Fault> {
    if let Some(purpose) = key["use"].as_str().filter(|purpose| *purpose != "sig") {
        return Err(format!("its use is {purpose:?}, and not \"sig\"").into());
    }
    match PublicKey::deserialize(key)? {
        PublicKey::Rsa { n, e } => {
            let modulus = number("n", &n)?;
            let bits = 8 * modulus.len() - modulus.first().map_or(0, |byte| byte.leading_zeros() as usize);
            // The verifier counts whole bytes.
            if !RSA_BITS.contains(&bits.next_multiple_of(8)) {
                return Err(format!("it has {bits} bits, where RSA needs 2048 to 8192").into());
            }
            Ok(DecodingKey::from_rsa_raw_components(&modulus, &number("e", &e)?))
        }
        PublicKey::EllipticCurve { crv, x, y } => {
            let width = match crv.as_str() {
                "P-256" => 32,
                "P-384" => 48,
                _ => return Err(format!("its curve is {crv:?}, and not P-256 or P-384").into()),
            };
            Ok(DecodingKey::from_ec_components(&coordinate("x", &x, width)?, &coordinate("y", &y, width)?)?)
        }
        PublicKey::OctetKeyPair { crv, x } => match bytes("x", &x)? {
            _ if crv != "Ed25519" => Err(format!("its curve is {crv:?}, and not Ed25519").into()),
            point if point.len() != ED25519_BYTES => Err(format!("x is not {ED25519_BYTES} bytes").into()),
            point => Ok(DecodingKey::from_ed_components(&BASE64_URL_SAFE_NO_PAD.encode(point))?),
        },
        PublicKey::SharedSecret {} => {
            Err("it is a shared secret, so whoever reads the set could sign".into())
        }
    }
}

fn bytes(field: &str, text: &str) -> Result<Vec<u8>, Fault> {
    let url_safe = text.trim().trim_end_matches('=').replace('+', "-").replace('/', "_");
    Ok(BASE64_URL_SAFE_NO_PAD.decode(url_safe).map_err(|error| format!("{field} is not Base64: {error}"))?)
}

/// Big-endian, with no leading zero.
fn number(field: &str, text: &str) -> Result<Vec<u8>, Fault> {
    Ok(bytes(field, text)?.into_iter().skip_while(|byte| *byte == 0).collect())
}

/// As the RFC would have it written: in exactly `width` bytes.
fn coordinate(field: &str, text: &str, width: usize) -> Result<String, Fault> {
    let number = number(field, text)?;
    let zeros =
        width.checked_sub(number.len()).ok_or_else(|| format!("{field} is too large for its curve"))?;
    Ok(BASE64_URL_SAFE_NO_PAD.encode([vec![0; zeros], number].concat()))
}
