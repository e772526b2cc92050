//! The families that are in memory. One that is in use stays, so a name never has two.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use outlast_core::{Address, Slot};
use parking_lot::Mutex;

/// A sweep ends at this many entries that are in use, since they all may be.
const BUSY_ENTRIES_MAX: usize = 4;
/// Its names, its locks, and what the allocator rounds up.
const EMPTY_ENTRY_BYTES: usize = 3072;

pub trait Evictable {
    fn is_idle(&self) -> bool;
}

pub struct Entry<T> {
    pub address: Address,
    pub slot: Slot,
    pub value: T,
    bytes: AtomicUsize,
    was_used: AtomicBool,
}

pub struct Cache<T> {
    bytes_max: usize,
    bytes: AtomicUsize,
    entries: Mutex<Entries<T>>,
}

struct Entries<T> {
    by_address: HashMap<Address, Arc<Entry<T>>>,
    /// A clock: an entry that was used since its last turn gets another.
    ring: VecDeque<Arc<Entry<T>>>,
}

impl<T: Evictable> Cache<T> {
    pub fn new(bytes_max: usize) -> Self {
        let entries = Mutex::new(Entries { by_address: HashMap::new(), ring: VecDeque::new() });
        Self { bytes_max, bytes: AtomicUsize::new(0), entries }
    }

    pub fn get(&self, address: Address, create: impl FnOnce() -> T) -> Arc<Entry<T>> {
        let mut entries = self.entries.lock();
        self.sweep(&mut entries);
        if let Some(entry) = entries.by_address.get(&address) {
            entry.was_used.store(true, Relaxed);
            return entry.clone();
        }
        let entry = Arc::new(Entry {
            slot: address.slot(),
            address,
            value: create(),
            bytes: 0.into(),
            was_used: true.into(),
        });
        self.weigh(&entry, 0);
        entries.by_address.insert(entry.address.clone(), entry.clone());
        entries.ring.push_back(entry.clone());
        entry
    }

    pub fn all(&self) -> Vec<Arc<Entry<T>>> {
        self.entries.lock().ring.iter().cloned().collect()
    }

    pub fn weigh(&self, entry: &Entry<T>, bytes: usize) {
        let bytes = EMPTY_ENTRY_BYTES + bytes;
        self.bytes.fetch_add(bytes.wrapping_sub(entry.bytes.swap(bytes, Relaxed)), Relaxed);
    }

    fn sweep(&self, entries: &mut Entries<T>) {
        // One large entry may have to push out many small ones.
        let mut busy = 0;
        while busy < BUSY_ENTRIES_MAX {
            let Some(entry) = entries.ring.pop_front_if(|_| self.bytes.load(Relaxed) > self.bytes_max) else {
                return;
            };
            // The map and the ring hold one reference each, and only this lock gives out more.
            let is_busy = Arc::strong_count(&entry) > 2 || !entry.value.is_idle();
            busy += usize::from(is_busy);
            if entry.was_used.swap(false, Relaxed) || is_busy {
                entries.ring.push_back(entry);
            } else {
                entries.by_address.remove(&entry.address);
                self.bytes.fetch_sub(entry.bytes.load(Relaxed), Relaxed);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use outlast_core::{Kind, NamespaceKey};

    use super::*;

    impl Evictable for () {
        fn is_idle(&self) -> bool {
            true
        }
    }

    #[test]
    fn large_entries_push_out_as_many_small_ones_as_they_must() {
        let (cache, large) = (Cache::new(8 << 20), 1 << 20);
        for number in 0..5000 {
            let address = Address { namespace: NamespaceKey(1), kind: Kind::RUN, name: number.to_string() };
            cache.weigh(&cache.get(address, || ()), if number < 4000 { 0 } else { large });
            assert!(cache.bytes.load(Relaxed) <= cache.bytes_max + large + EMPTY_ENTRY_BYTES);
        }
    }
}
