//! True time, and each node's idea of it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::Duration;

use outlast_core::Time;
use tokio::time::Instant;

use super::network::Host;
use crate::journal::note;

const EPOCH: Time = Time { micros: 1_800_000_000_000_000 };

thread_local! {
    static START: Instant = Instant::now();
    static ERRORS_US: RefCell<BTreeMap<Host, i64>> = RefCell::default();
    static HIGHEST: Cell<Time> = const { Cell::new(EPOCH) };
}

pub fn elapsed() -> Duration {
    START.with(Instant::elapsed)
}

pub fn read(host: Host) -> Time {
    let error_us = ERRORS_US.with_borrow(|errors| errors.get(&host).copied().unwrap_or(0));
    let time = Time { micros: (EPOCH + elapsed()).micros + error_us };
    HIGHEST.set(HIGHEST.get().max(time));
    time
}

/// The latest time that any clock has told.
pub fn highest() -> Time {
    HIGHEST.get()
}

pub fn shift(host: Host, by_ms: i64) {
    note!("moves the clock of {host:?} by {by_ms} ms");
    ERRORS_US.with_borrow_mut(|errors| *errors.entry(host).or_default() += by_ms * 1000);
}
