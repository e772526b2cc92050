//! The executions that are in memory. One that is in use stays, so a name never has two.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use outlast_core::{EntityId, Shard};
use parking_lot::Mutex;

/// A sweep ends at this many entries that are in use, since they all may be.
const BUSY_ENTRIES_MAX: usize = 4;
/// Most runs are brief, and are not asked for once they have ended. They leave as this many others come.
const NEWCOMERS: usize = 512;
/// An entry's names and locks, and what the allocator rounds up.
const EMPTY_ENTRY_BYTES: usize = 3072;

pub trait Evictable {
    fn is_idle(&self) -> bool;
}

pub struct Entry<T> {
    pub entity_id: EntityId,
    pub shard: Shard,
    pub value: T,
    bytes: AtomicUsize,
    was_used: AtomicBool,
    is_spent: AtomicBool,
}

impl<T> Entry<T> {
    /// A spent entry holds nothing that is likely to be wanted again.
    pub fn set_spent(&self, is_spent: bool) {
        self.is_spent.store(is_spent, Relaxed);
    }
}

pub struct Cache<T> {
    bytes_max: usize,
    bytes: AtomicUsize,
    entries: Mutex<Entries<T>>,
}

struct Entries<T> {
    by_entity_id: HashMap<EntityId, Arc<Entry<T>>>,
    newcomers: VecDeque<Arc<Entry<T>>>,
    /// The clock algorithm: an entry that was used since the last sweep passed it goes round again.
    ring: VecDeque<Arc<Entry<T>>>,
}

impl<T: Evictable> Cache<T> {
    pub fn new(bytes_max: usize) -> Self {
        let entries = Mutex::new(Entries {
            by_entity_id: HashMap::new(),
            newcomers: VecDeque::new(),
            ring: VecDeque::new(),
        });
        Self { bytes_max, bytes: AtomicUsize::new(0), entries }
    }

    pub fn get(&self, entity_id: EntityId, create: impl FnOnce() -> T) -> Arc<Entry<T>> {
        let mut entries = self.entries.lock();
        self.sweep(&mut entries);
        if let Some(entry) = entries.by_entity_id.get(&entity_id) {
            entry.was_used.store(true, Relaxed);
            return entry.clone();
        }
        let entry = Arc::new(Entry {
            shard: entity_id.shard(),
            entity_id,
            value: create(),
            bytes: AtomicUsize::new(0),
            was_used: AtomicBool::new(true),
            is_spent: AtomicBool::new(false),
        });
        self.weigh(&entry, 0);
        entries.by_entity_id.insert(entry.entity_id.clone(), entry.clone());
        entries.newcomers.push_back(entry.clone());
        if entries.newcomers.len() > NEWCOMERS {
            let eldest = entries.newcomers.pop_front().expect("there are many");
            if eldest.is_spent.load(Relaxed) && !is_busy(&eldest) {
                self.remove(&mut entries, &eldest);
            } else {
                entries.ring.push_back(eldest);
            }
        }
        entry
    }

    pub fn all(&self) -> Vec<Arc<Entry<T>>> {
        let entries = self.entries.lock();
        entries.ring.iter().chain(&entries.newcomers).cloned().collect()
    }

    /// Records how much memory the entry's value takes.
    pub fn weigh(&self, entry: &Entry<T>, bytes: usize) {
        let bytes = EMPTY_ENTRY_BYTES + bytes;
        let old_bytes = entry.bytes.swap(bytes, Relaxed);
        // If the entry has shrunk, the difference wraps round, and adding it subtracts.
        self.bytes.fetch_add(bytes.wrapping_sub(old_bytes), Relaxed);
    }

    fn sweep(&self, entries: &mut Entries<T>) {
        // One large entry may have to push out many small ones.
        let mut busy = 0;
        while busy < BUSY_ENTRIES_MAX && self.bytes.load(Relaxed) > self.bytes_max {
            // A ring that is all busy must not shield the newcomers.
            let prefers_newcomer = entries.ring.len() < entries.newcomers.len() || busy > 0;
            let newcomer = entries.newcomers.pop_front_if(|_| prefers_newcomer);
            let Some(entry) = newcomer.or_else(|| entries.ring.pop_front()) else { return };
            let is_busy = is_busy(&entry);
            busy += usize::from(is_busy);
            if entry.was_used.swap(false, Relaxed) || is_busy {
                entries.ring.push_back(entry);
            } else {
                self.remove(entries, &entry);
            }
        }
    }

    fn remove(&self, entries: &mut Entries<T>, entry: &Entry<T>) {
        entries.by_entity_id.remove(&entry.entity_id);
        self.bytes.fetch_sub(entry.bytes.load(Relaxed), Relaxed);
    }
}

/// The map and one of the two queues hold a reference each, and only the cache's lock gives out more.
fn is_busy<T: Evictable>(entry: &Arc<Entry<T>>) -> bool {
    Arc::strong_count(entry) > 2 || !entry.value.is_idle()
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
    fn spent_entries_leave_before_it_is_full_unless_they_are_in_use() {
        let cache = Cache::new(usize::MAX);
        let get = |name: usize| {
            cache.get(EntityId { namespace: NamespaceKey(1), kind: Kind::RUN, name: name.to_string() }, || ())
        };
        let _in_use = get(0);
        for number in 0..5000 {
            get(number).set_spent(number != 1);
        }
        let kept = Vec::from_iter(cache.all().iter().map(|entry| entry.entity_id.name.clone()));
        assert_eq!((&*kept[0], &*kept[1], kept.len()), ("0", "1", 2 + NEWCOMERS));
    }

    #[test]
    fn large_entries_push_out_as_many_small_ones_as_they_must() {
        let (cache, large) = (Cache::new(8 << 20), 1 << 20);
        for number in 0..5000 {
            let entity_id =
                EntityId { namespace: NamespaceKey(1), kind: Kind::RUN, name: number.to_string() };
            cache.weigh(&cache.get(entity_id, || ()), if number < 4000 { 0 } else { large });
            assert!(cache.bytes.load(Relaxed) <= cache.bytes_max + large + EMPTY_ENTRY_BYTES);
        }
    }
}
