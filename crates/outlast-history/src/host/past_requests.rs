//! Spares an execution a read of the store for each request that none of its past entities has taken.
//!
//! A request that the current entity does not know may have been taken by a past one, which only its alias in the store
//! shows. Nearly every request is new, so a Bloom filter of those aliases answers for nearly all.
//!
//! The filter must hold every alias that the store does, or a resent request would take effect twice. It is made from
//! the store under the entity lock, once the execution's writes have landed. It then hears of each step's edits. Whatever
//! else changes an execution's rows drops the execution from memory, and the filter with it.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use outlast_core::{EntityId, Selector};
use outlast_store::{Disposition, Edit, Store};

/// To look up one alias costs about as much as to read this many in a row.
const ALIASES_FOR_A_LOOKUP: usize = 128;
const LOOKUPS_BEFORE_FIRST_READ: usize = 8;
/// An execution with more has no filter.
const ALIASES_MAX: usize = 1 << 17;
/// A filter has at least a byte for each alias, and is wrong at most 3 times in 100. At this size it fills further, and
/// is wrong up to 15 times in 100.
const FILTER_BYTES_MAX: usize = 64 << 10;
const FILTER_BYTES_MIN: usize = 256;
const BITS_SET_BY_AN_ALIAS: u32 = 3;

pub enum PastRequests {
    /// Each request must be looked up.
    Unknown {
        lookups: usize,
        next_read_at: usize,
    },
    Known(BloomFilter),
}

impl Default for PastRequests {
    fn default() -> Self {
        Self::Unknown { lookups: 0, next_read_at: LOOKUPS_BEFORE_FIRST_READ }
    }
}

impl PastRequests {
    pub fn none() -> Self {
        Self::Known(BloomFilter::default())
    }

    pub fn may_include(&self, selector: &Selector) -> bool {
        match self {
            Self::Unknown { .. } => true,
            Self::Known(filter) => filter.may_contain(hash(selector)),
        }
    }

    pub fn add(&mut self, edits: &[Edit]) {
        for edit in edits {
            if let (Self::Known(filter), Disposition::Supersede(aliases)) = (&mut *self, &edit.disposition)
                && !filter.add(&Vec::from_iter(aliases.iter().map(hash)))
            {
                *self = Self::default();
            }
        }
    }

    /// Makes the filter once that costs no more than the lookups so far have. The store must have all the execution's
    /// writes.
    pub async fn count_lookup(&mut self, store: &Store, entity_id: &EntityId) {
        let Self::Unknown { lookups, next_read_at } = self else { return };
        *lookups += 1;
        if lookups < next_read_at {
            return;
        }
        *next_read_at *= 4;
        let (mut hashes, mut filter) = (Vec::new(), BloomFilter::default());
        let limit = ALIASES_MAX.min(*lookups * ALIASES_FOR_A_LOOKUP);
        let has_read_all = store.each_alias(entity_id, limit, |alias| hashes.push(hash(&alias))).await;
        // After a failure the lookups go on, which is only slower.
        if has_read_all == Ok(true) && filter.add(&hashes) {
            *self = Self::Known(filter);
        }
    }

    pub fn memory_bytes(&self) -> usize {
        if let Self::Known(filter) = self { filter.bytes.len() } else { 0 }
    }
}

/// It is the same in every process, as the simulator needs.
fn hash(selector: &Selector) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(selector)
}

#[derive(Default)]
pub struct BloomFilter {
    bytes: Box<[u8]>,
    /// How many more hashes it can take.
    room: usize,
}

impl BloomFilter {
    /// The first call gives the filter its size, with room for as many again. Returns whether there was room.
    fn add(&mut self, hashes: &[u64]) -> bool {
        if self.bytes.is_empty() {
            self.room = (2 * hashes.len()).clamp(FILTER_BYTES_MIN, ALIASES_MAX);
            self.bytes = vec![0; self.room.min(FILTER_BYTES_MAX)].into();
        }
        let Some(room) = self.room.checked_sub(hashes.len()) else { return false };
        self.room = room;
        for hash in hashes {
            for (index, bit) in self.bits_of(*hash) {
                self.bytes[index] |= bit;
            }
        }
        true
    }

    fn may_contain(&self, hash: u64) -> bool {
        !self.bytes.is_empty() && self.bits_of(hash).all(|(index, bit)| self.bytes[index] & bit != 0)
    }

    /// Each as the index of its byte, and its mask.
    fn bits_of(&self, hash: u64) -> impl Iterator<Item = (usize, u8)> + use<> {
        let bits = 8 * self.bytes.len() as u64;
        let bit = move |number| hash.rotate_left(number * u64::BITS / BITS_SET_BY_AN_ALIAS) % bits;
        (0..BITS_SET_BY_AN_ALIAS).map(bit).map(|bit| (bit as usize / 8, 1 << (bit % 8)))
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    fn signals(numbers: Range<usize>) -> impl Iterator<Item = Selector> {
        numbers.map(|number| Selector::Signal(number.to_string()))
    }

    /// Each range is a superseded run's signals.
    #[track_caller]
    fn check(runs: &[Range<usize>], wrong_in_10_000: Range<usize>) {
        let mut past = PastRequests::none();
        for run in runs {
            past.add(&[Edit {
                disposition: Disposition::Supersede(signals(run.clone()).collect()),
                ..Edit::default()
            }]);
        }
        assert!(runs.iter().cloned().flat_map(signals).all(|signal| past.may_include(&signal)));
        let wrong = signals(1_000_000..1_010_000).filter(|signal| past.may_include(signal)).count();
        assert!(wrong_in_10_000.contains(&wrong), "{wrong}");
        assert!(past.memory_bytes() <= FILTER_BYTES_MAX);
    }

    #[test]
    fn a_filter_knows_every_past_request_and_few_others() {
        check(&[], 0..1);
        check(&[0..3500, 3500..7000], 0..350);
        check(&[0..70_000, 70_000..ALIASES_MAX], 0..1600);
    }

    #[test]
    fn a_filter_that_is_too_full_is_dropped() {
        check(&[0..3500, 3500..7000, 7000..7001, 7001..7002], 10_000..10_001);
    }
}
