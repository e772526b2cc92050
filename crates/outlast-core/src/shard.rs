//! How work is divided between nodes: every name hashes to one of the shards of a role.

pub use crate::schema::common::Role;
use crate::{EntityId, Kind, NamespaceKey, QueueId};

/// An idle shard costs nothing, so there are enough for any cluster.
pub const SHARDS_PER_ROLE: u16 = 4096;

impl Role {
    pub const ALL: [Role; 4] = [Role::Frontend, Role::History, Role::Matching, Role::Worker];

    pub fn name(self) -> &'static str {
        match self {
            Role::Frontend => "frontend",
            Role::History => "history",
            Role::Matching => "matching",
            Role::Worker => "worker",
        }
    }

    pub fn shards(self) -> impl Iterator<Item = Shard> {
        (0..SHARDS_PER_ROLE).map(move |number| Shard(self as u16 * SHARDS_PER_ROLE + number))
    }

    /// Stores keep the result, so it must never change.
    pub fn shard_of(self, name: &str) -> Shard {
        self.shard_at(fnv(name))
    }

    fn shard_at(self, hash: u64) -> Shard {
        Shard(self as u16 * SHARDS_PER_ROLE + mix(hash) as u16 % SHARDS_PER_ROLE)
    }
}

fn fnv(name: &str) -> u64 {
    let add_byte = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    name.bytes().fold(0xcbf2_9ce4_8422_2325, add_byte)
}

/// SplitMix64's last step: numbers that differ little come out far apart.
pub fn mix(mut number: u64) -> u64 {
    number = (number ^ number >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    number = (number ^ number >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    number ^ number >> 31
}

/// Shards are numbered through all roles: the first role's, then the second's, and so on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shard(pub u16);

impl Shard {
    pub const COUNT: usize = Role::ALL.len() * SHARDS_PER_ROLE as usize;

    /// The shard's number within its role.
    pub fn number(self) -> u16 {
        self.0 % SHARDS_PER_ROLE
    }

    pub fn role(self) -> Role {
        Role::ALL[usize::from(self.0 / SHARDS_PER_ROLE)]
    }

    /// See [`Shards::bitmap`].
    pub fn is_in(self, bitmap: &[u8]) -> bool {
        bitmap.get(usize::from(self.0 / 8)).is_some_and(|byte| (byte >> (self.0 % 8)) & 1 == 1)
    }

    pub fn put_in(self, bitmap: &mut [u8]) {
        bitmap[usize::from(self.0 / 8)] |= 1 << (self.0 % 8);
    }

    /// Goes 64 shards at a time, and visits only the bits that are set.
    pub fn all_in(bitmap: &[u8]) -> impl Iterator<Item = Shard> {
        (0..Shard::COUNT as u16 / 64).zip(bitmap.as_chunks().0).flat_map(|(index, word)| {
            let mut bits = u64::from_le_bytes(*word);
            (0..bits.count_ones()).map(move |_| {
                let lowest = bits.trailing_zeros() as u16;
                bits &= bits - 1;
                Shard(index * 64 + lowest)
            })
        })
    }
}

impl EntityId {
    pub fn shard(&self) -> Shard {
        match self.kind {
            Kind::SCHEDULE => Role::Worker.shard_of(&self.name),
            // A namespace's batches are counted and started in one place.
            Kind::BATCH => self.namespace.shard(Role::Worker),
            _ => Role::History.shard_of(&self.name),
        }
    }
}

impl NamespaceKey {
    /// For what a role keeps of a namespace as a whole.
    pub fn shard(self, role: Role) -> Shard {
        role.shard_of(&self.0.to_string())
    }

    /// For the namespace's task queues of this name. Many namespaces use the same names, such as `default`.
    pub fn queue_shard(self, name: &str) -> Shard {
        Role::Matching.shard_at(fnv(name) ^ mix(self.0 as u64))
    }
}

impl QueueId {
    /// All kinds and version queues of one name are together.
    pub fn shard(&self) -> Shard {
        self.namespace.queue_shard(&self.name)
    }
}

/// A set of shards.
#[derive(Clone, Debug, PartialEq)]
pub struct Shards(Box<[u8; Shard::COUNT / 8]>);

impl Shards {
    pub fn none() -> Self {
        Self(Box::new([0; _]))
    }

    pub fn all() -> Self {
        Self(Box::new([u8::MAX; _]))
    }

    pub fn contains(&self, shard: Shard) -> bool {
        shard.is_in(self.bitmap())
    }

    pub fn iter(&self) -> impl Iterator<Item = Shard> {
        Shard::all_in(self.bitmap())
    }

    /// Shard `n` is bit `n % 8` of byte `n / 8`, counting from the lowest.
    pub fn bitmap(&self) -> &[u8] {
        &self.0[..]
    }
}

impl FromIterator<Shard> for Shards {
    fn from_iter<I: IntoIterator<Item = Shard>>(shards: I) -> Self {
        let mut set = Self::none();
        for shard in shards {
            shard.put_in(&mut set.0[..]);
        }
        set
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn queues_of_one_name_spread_by_their_namespaces() {
        let shards = Shards::from_iter((0..100).map(|key| NamespaceKey(key).queue_shard("default")));
        assert!(shards.iter().count() > 90 && shards.iter().all(|shard| shard.role() == Role::Matching));
    }

    #[test]
    fn sequential_ids_spread_evenly() {
        let forms: [fn(usize) -> String; 3] =
            [|n| n.to_string(), |n| format!("order-{n:08}"), |n| format!("{}-eu", n * 4096)];
        for form in forms {
            let mut counts = vec![0; Shard::COUNT];
            for number in 0..409_600 {
                counts[usize::from(Role::History.shard_of(&form(number)).0)] += 1;
            }
            // Five standard deviations either side of 100.
            assert!(Role::History.shards().all(|shard| (50..=150).contains(&counts[usize::from(shard.0)])));
        }
    }
}
