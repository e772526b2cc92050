//! Makes API keys, and hashes them. The server only ever holds the hash of a key.

use outlast_core::access::KEY_PREFIX;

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
