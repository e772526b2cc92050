//! Every choice that a seed makes.
//!
//! Each feature and fault has a name, and is on in some seeds and off in the others. A seed with few
//! of them reaches states that one with all of them would always be knocked out of.

use std::cell::Cell;
use std::ops::Range;
use std::time::Duration;

use outlast_core::shard::mix;

use crate::journal::{self, note};

thread_local! {
    static SEED: Cell<u64> = const { Cell::new(0) };
    static SERIAL: Cell<u64> = const { Cell::new(0) };
    /// Multiplies the odds of every fault.
    static STORM: Cell<f64> = const { Cell::new(0.0) };
}

pub fn seed(seed: u64) {
    SEED.set(mix(seed));
    fastrand::seed(mix(seed));
}

pub fn set_storm(strength: f64) {
    STORM.set(strength);
}

pub fn chance(odds: f64) -> bool {
    fastrand::f64() < odds
}

pub fn pick<T>(choices: impl IntoIterator<Item = T>) -> T {
    any(choices).expect("there is a choice")
}

/// As [`pick`], where there may be nothing to pick.
pub fn any<T>(choices: impl IntoIterator<Item = T>) -> Option<T> {
    fastrand::choice(Vec::from_iter(choices))
}

pub fn millis(range: Range<u64>) -> Duration {
    Duration::from_millis(fastrand::u64(range))
}

pub async fn wait(range_ms: Range<u64>) {
    tokio::time::sleep(millis(range_ms)).await;
}

/// A name that nothing else in the seed has.
pub fn tag(kind: &str) -> String {
    let serial = SERIAL.get();
    SERIAL.set(serial + 1);
    format!("{kind}-{serial}")
}

/// Whether a feature or fault is on, which it is in three seeds of five. That follows from its name, so a new name
/// changes what every seed does.
pub fn is_on(name: &str) -> bool {
    let hash = name.bytes().fold(SEED.get(), |hash, byte| hash.wrapping_mul(257) ^ u64::from(byte));
    mix(hash) % 5 < 3
}

/// Whether to use a feature this time.
pub fn uses(name: &'static str, odds: f64) -> bool {
    journal::record_path("Features", name, is_on(name) && chance(odds))
}

/// Picks among the choices that are on, by their weights.
pub fn choose<T: Copy>(kind: &'static str, choices: &[(&'static str, usize, T)]) -> Option<T> {
    let enabled = choices.iter().filter(|(name, ..)| is_on(name));
    let weighted = enabled.flat_map(|row @ (_, weight, _)| std::iter::repeat_n(row, *weight));
    let (chosen, _, choice) = any(weighted)?;
    for (name, ..) in choices {
        journal::record_path(kind, name, name == chosen);
    }
    Some(*choice)
}

/// Whether a fault strikes this time.
pub fn strikes(name: &'static str, odds: f64) -> bool {
    let strikes = chance(odds * STORM.get()) && journal::record_path("Faults", name, is_on(name));
    if strikes {
        note!("FAULT: {name}");
    }
    strikes
}
