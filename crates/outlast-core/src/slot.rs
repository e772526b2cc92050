//! How work is divided between nodes: every name hashes to one of the slots of a role.

use crate::{Address, Kind, QueueId};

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

    pub fn role(self) -> Role {
        Role::ALL[usize::from(self.0 / SLOTS_PER_ROLE)]
    }
}

impl Address {
    pub fn slot(&self) -> Slot {
        let is_background = matches!(self.kind, Kind::SCHEDULE | Kind::BATCH);
        if is_background { Role::Worker } else { Role::History }.slot_of(&self.name)
    }
}

impl QueueId {
    /// All kinds of one name are together.
    pub fn slot(&self) -> Slot {
        Role::Matching.slot_of(&self.name)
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

    pub fn contains(&self, Slot(slot): Slot) -> bool {
        self.0[usize::from(slot / 8)] >> (slot % 8) & 1 == 1
    }

    pub fn iter(&self) -> impl Iterator<Item = Slot> {
        Role::ALL.into_iter().flat_map(Role::slots).filter(|slot| self.contains(*slot))
    }

    /// Slot `n` is bit `n % 8` of byte `n / 8`, counting from the lowest.
    pub fn bitmap(&self) -> &[u8] {
        &self.0[..]
    }
}

impl FromIterator<Slot> for Slots {
    fn from_iter<I: IntoIterator<Item = Slot>>(slots: I) -> Self {
        let mut set = Self::none();
        slots.into_iter().for_each(|Slot(slot)| set.0[usize::from(slot / 8)] |= 1 << (slot % 8));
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
