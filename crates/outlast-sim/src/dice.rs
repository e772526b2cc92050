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
    format!("{kind}-{}", SERIAL.replace(SERIAL.get() + 1))
}

/// The same for the whole seed.
pub fn is_on(name: &str) -> bool {
    mix(name.bytes().fold(SEED.get(), |hash, byte| hash.wrapping_mul(257) ^ u64::from(byte))) % 5 < 3
}

/// Whether to use a feature this time.
pub fn uses(name: &'static str, odds: f64) -> bool {
    journal::pass("Features", name, is_on(name) && chance(odds))
}

/// Picks among the choices that are on, by their weights.
pub fn choose<T: Copy>(kind: &'static str, choices: &[(&'static str, usize, T)]) -> Option<T> {
    let open = choices.iter().filter(|(name, ..)| is_on(name));
    let (name, _, choice) = any(open.flat_map(|choice| std::iter::repeat_n(choice, choice.1)))?;
    choices.iter().for_each(|(each, ..)| _ = journal::pass(kind, each, each == name));
    Some(*choice)
}

/// Whether a fault strikes this time.
pub fn strikes(name: &'static str, odds: f64) -> bool {
    let strikes = chance(odds * STORM.get()) && journal::pass("Faults", name, is_on(name));
    if strikes {
        note!("FAULT: {name}");
    }
    strikes
}
