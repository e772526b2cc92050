//! How work is divided between nodes: every name hashes to one of the slots of a role.

use crate::{Address, Kind, NamespaceKey, QueueId};

/// An idle slot costs nothing, so there are enough for any cluster.
pub const SLOTS_PER_ROLE: u16 = 4096;

/// The numbers are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, prost::Enumeration)]
pub enum Role {
    /// Serves clients, and keeps namespaces' limits.
    Frontend = 0,
    /// Hosts workflows and namespaces.
    History = 1,
    /// Hosts task queues.
    Matching = 2,
    /// Hosts schedules and batches, and gives back space.
    Worker = 3,
}

impl Role {
    pub const ALL: [Role; 4] = [Role::Frontend, Role::History, Role::Matching, Role::Worker];

    pub fn name(self) -> &'static str {
        ["frontend", "history", "matching", "worker"][self as usize]
    }

    pub fn slots(self) -> impl Iterator<Item = Slot> {
        (0..SLOTS_PER_ROLE).map(move |number| Slot(self as u16 * SLOTS_PER_ROLE + number))
    }

    /// Stores keep the result, so it must never change.
    pub fn slot_of(self, name: &str) -> Slot {
        let fnv = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        let hash = mix(name.bytes().fold(0xcbf2_9ce4_8422_2325, fnv));
        Slot(self as u16 * SLOTS_PER_ROLE + hash as u16 % SLOTS_PER_ROLE)
    }
}

/// SplitMix64's last step: numbers that differ little come out far apart.
pub fn mix(mut number: u64) -> u64 {
    number = (number ^ number >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    number = (number ^ number >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    number ^ number >> 31
}

/// Numbered through all roles.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slot(pub u16);

impl Slot {
    pub const COUNT: usize = Role::ALL.len() * SLOTS_PER_ROLE as usize;

    /// Within its role.
    pub fn number(self) -> u16 {
        self.0 % SLOTS_PER_ROLE
    }

    pub fn role(self) -> Role {
        Role::ALL[usize::from(self.0 / SLOTS_PER_ROLE)]
    }

    /// See [`Slots::bitmap`].
    pub fn is_in(self, bitmap: &[u8]) -> bool {
        bitmap.get(usize::from(self.0 / 8)).is_some_and(|byte| byte >> (self.0 % 8) & 1 == 1)
    }

    pub fn put_in(self, bitmap: &mut [u8]) {
        bitmap[usize::from(self.0 / 8)] |= 1 << (self.0 % 8);
    }

    pub fn all_in(bitmap: &[u8]) -> impl Iterator<Item = Slot> {
        (0..Slot::COUNT as u16 / 64).zip(bitmap.as_chunks().0).flat_map(|(index, word)| {
            let mut bits = u64::from_le_bytes(*word);
            (0..bits.count_ones()).map(move |_| {
                let lowest = bits.trailing_zeros() as u16;
                bits &= bits - 1;
                Slot(index * 64 + lowest)
            })
        })
    }
}

impl Address {
    pub fn slot(&self) -> Slot {
        match self.kind {
            Kind::SCHEDULE => Role::Worker.slot_of(&self.name),
            // A namespace's batches are counted and started in one place.
            Kind::BATCH => self.namespace.slot(Role::Worker),
            _ => Role::History.slot_of(&self.name),
        }
    }
}

impl NamespaceKey {
    /// For what a role keeps of a namespace as a whole.
    pub fn slot(self, role: Role) -> Slot {
        role.slot_of(&self.0.to_string())
    }
}

impl QueueId {
    /// All kinds and lanes of one name are together.
    pub fn slot(&self) -> Slot {
        Role::Matching.slot_of(self.split().1)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Slots(Box<[u8; Slot::COUNT / 8]>);

impl Slots {
    pub fn none() -> Self {
        Self(Box::new([0; _]))
    }

    pub fn all() -> Self {
        Self(Box::new([u8::MAX; _]))
    }

    pub fn contains(&self, slot: Slot) -> bool {
        slot.is_in(self.bitmap())
    }

    pub fn iter(&self) -> impl Iterator<Item = Slot> {
        Slot::all_in(self.bitmap())
    }

    /// Slot `n` is bit `n % 8` of byte `n / 8`, counting from the lowest.
    pub fn bitmap(&self) -> &[u8] {
        &self.0[..]
    }
}

impl FromIterator<Slot> for Slots {
    fn from_iter<I: IntoIterator<Item = Slot>>(slots: I) -> Self {
        let mut set = Self::none();
        slots.into_iter().for_each(|slot| slot.put_in(&mut set.0[..]));
        set
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sequential_ids_spread_evenly() {
        let forms: [fn(usize) -> String; 3] =
            [|n| n.to_string(), |n| format!("order-{n:08}"), |n| format!("{}-eu", n * 4096)];
        for form in forms {
            let mut counts = vec![0; Slot::COUNT];
            (0..409_600).for_each(|n| counts[usize::from(Role::History.slot_of(&form(n)).0)] += 1);
            // Five standard deviations either side of 100.
            assert!(Role::History.slots().all(|slot| (50..=150).contains(&counts[usize::from(slot.0)])));
        }
    }
}
