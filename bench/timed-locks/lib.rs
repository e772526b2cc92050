//! The part of `parking_lot` that the server uses, with a clock. `use.patch` builds the server on it, for `bench/locks`.
//!
//! Locks that guard the same type share a tally. Ten times a second, all tallies are written to the file that
//! `TIMED_LOCKS` names, one to a line: holds, nanoseconds held, and the name.

use std::any::type_name;
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::ops::{Deref, DerefMut};
use std::pin::pin;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

#[derive(Default)]
struct Tally {
    holds: AtomicU64,
    held_ns: AtomicU64,
}

static TALLIES: LazyLock<parking_lot::Mutex<BTreeMap<&str, &Tally>>> = LazyLock::new(|| {
    if let Ok(path) = std::env::var("TIMED_LOCKS") {
        std::thread::spawn(move || keep_writing(&path));
    }
    parking_lot::Mutex::default()
});

fn keep_writing(path: &str) {
    let line = |(name, tally): (&&str, &&Tally)| {
        format!("{} {} {name}\n", tally.holds.load(Relaxed), tally.held_ns.load(Relaxed))
    };
    let draft = format!("{path}.new");
    loop {
        std::thread::sleep(Duration::from_millis(100));
        let lines = String::from_iter(TALLIES.lock().iter().map(line));
        std::fs::write(&draft, lines)
            .and_then(|()| std::fs::rename(&draft, path))
            .expect("TIMED_LOCKS is writable");
    }
}

impl Tally {
    fn named(name: &'static str) -> &'static Self {
        TALLIES.lock().entry(name).or_insert_with(|| Box::leak(Box::default()))
    }

    fn add(&self, held: Duration) {
        self.held_ns.fetch_add(held.as_nanos() as u64, Relaxed);
        self.holds.fetch_add(1, Relaxed);
    }

    fn hold(&'static self) -> Hold {
        Hold { tally: self, since: Instant::now() }
    }
}

struct Hold {
    tally: &'static Tally,
    since: Instant,
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.tally.add(self.since.elapsed());
    }
}

/// Counts each poll of `task` as a hold, since no other thread can do that task's work meanwhile. A poll is long, and
/// wakes threads that may take its core, so it is timed by its thread's CPU.
pub async fn timed<T>(name: &'static str, task: impl Future<Output = T>) -> T {
    let (tally, mut task) = (Tally::named(name), pin!(task));
    poll_fn(|context| {
        let before = thread_cpu();
        let poll = task.as_mut().poll(context);
        tally.add(thread_cpu() - before);
        poll
    })
    .await
}

fn thread_cpu() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().expect("CPU time is not negative")
}

pub struct Guard<Inner> {
    // First, so that the hold ends before the release, which may wake another thread.
    _hold: Hold,
    inner: Inner,
}

pub type MutexGuard<'a, T> = Guard<parking_lot::MutexGuard<'a, T>>;
pub type RwLockWriteGuard<'a, T> = Guard<parking_lot::RwLockWriteGuard<'a, T>>;
/// Readers do not keep each other out, so they are not timed.
pub use parking_lot::RwLockReadGuard;

impl<Inner: Deref> Deref for Guard<Inner> {
    type Target = Inner::Target;

    fn deref(&self) -> &Self::Target {
        &self.inner
    }
}

impl<Inner: DerefMut> DerefMut for Guard<Inner> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.inner
    }
}

impl<'a, T> RwLockWriteGuard<'a, T> {
    pub fn downgrade(guard: Self) -> RwLockReadGuard<'a, T> {
        parking_lot::RwLockWriteGuard::downgrade(guard.inner)
    }
}

pub struct Mutex<T> {
    inner: parking_lot::Mutex<T>,
    tally: &'static Tally,
}

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self { inner: value.into(), tally: Tally::named(type_name::<T>()) }
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        Guard { inner: self.inner.lock(), _hold: self.tally.hold() }
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        Some(Guard { inner: self.inner.try_lock()?, _hold: self.tally.hold() })
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.inner.get_mut()
    }
}

impl<T: Default> Default for Mutex<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T> From<T> for Mutex<T> {
    fn from(value: T) -> Self {
        Self::new(value)
    }
}

pub struct RwLock<T> {
    inner: parking_lot::RwLock<T>,
    tally: &'static Tally,
}

impl<T> RwLock<T> {
    pub fn new(value: T) -> Self {
        Self { inner: value.into(), tally: Tally::named(type_name::<T>()) }
    }

    pub fn read(&self) -> RwLockReadGuard<'_, T> {
        self.inner.read()
    }

    pub fn write(&self) -> RwLockWriteGuard<'_, T> {
        Guard { inner: self.inner.write(), _hold: self.tally.hold() }
    }
}

impl<T: Default> Default for RwLock<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}
