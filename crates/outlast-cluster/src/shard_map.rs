//! The one value that the nodes agree on: who they are, and who has which shards.

use std::time::Duration;

use outlast_core::shard::mix;
use outlast_core::{Error, Result, Role, Shard, Shards};
use outlast_store::{LeaseStatus, Leases, NodeId};
use prost::Message;

pub use crate::schema::{Node, ShardMap};

impl Node {
    pub(crate) fn new(id: NodeId, address: &str, roles: &[Role]) -> Self {
        Self {
            id,
            address: address.to_owned(),
            roles: roles.iter().map(|role| *role as i32).collect(),
            is_leaving: false,
            shards: Shards::none().bitmap().to_vec(),
            release: env!("CARGO_PKG_VERSION").to_owned(),
            term_ms: 0,
        }
    }

    pub fn has(&self, role: Role) -> bool {
        self.roles.contains(&role.into())
    }
}

impl ShardMap {
    pub fn longest_term(&self) -> Duration {
        Duration::from_millis(self.nodes.iter().map(|node| node.term_ms).max().unwrap_or(0))
    }

    /// The shard map that came with a renewal. It is empty before the first swap.
    pub fn of(status: &LeaseStatus) -> Result<Self> {
        Self::decode(status.shard_map.as_deref().unwrap_or_default()).map_err(Error::damaged)
    }

    /// Stores this as the version after `version`. Returns false if another swap came first.
    pub async fn swap_in(&self, leases: &dyn Leases, version: i64) -> Result<bool> {
        Ok(leases.swap_shard_map(version, self.encode_to_vec()).await?)
    }

    /// Frees the node's shards. It must have stopped serving them, or have had its lease revoked.
    pub fn remove(&mut self, id: NodeId) {
        self.nodes.retain(|node| node.id != id);
    }

    pub fn node(&self, id: NodeId) -> Option<&Node> {
        self.nodes.iter().find(|node| node.id == id)
    }

    pub fn node_mut(&mut self, id: NodeId) -> Option<&mut Node> {
        self.nodes.iter_mut().find(|node| node.id == id)
    }

    /// For each role, the nodes that want its shards.
    pub fn candidates(&self) -> [Vec<NodeId>; Role::ALL.len()] {
        let wants = |role| self.nodes.iter().filter(move |node| node.has(role) && !node.is_leaving);
        Role::ALL.map(|role| wants(role).map(|node| node.id).collect())
    }

    /// Says which node should have each shard. This is rendezvous hashing: the highest score wins, so a node
    /// that comes or goes moves no shard between the others.
    fn preferred_owners(&self) -> impl Fn(Shard) -> Option<NodeId> + use<> {
        let candidates = self.candidates();
        let score = |node: NodeId, shard: Shard| mix(node as u64 ^ mix(shard.0.into()));
        move |shard| match &candidates[shard.role() as usize][..] {
            [only] => Some(*only),
            nodes => nodes.iter().copied().max_by_key(|node| score(*node, shard)),
        }
    }

    /// Those of a node's shards that should not go to another node. A shard that nobody wants stays.
    pub fn kept_by(&self, node: &Node) -> Shards {
        if self.rollback.is_some() {
            return Shards::none();
        }
        let preferred_owner = self.preferred_owners();
        let stays = |shard: &Shard| preferred_owner(*shard).is_none_or(|owner| owner == node.id);
        Shard::all_in(&node.shards).filter(stays).collect()
    }

    /// Gives each shard that nobody has to the node that should have it.
    pub fn assign_free_shards(&mut self) {
        if self.rollback.is_some() {
            return;
        }
        let mut free = Shards::all().bitmap().to_vec();
        for node in &self.nodes {
            for (free_bits, taken_bits) in free.iter_mut().zip(&node.shards) {
                *free_bits &= !taken_bits;
            }
        }
        let preferred_owner = self.preferred_owners();
        for shard in Shard::all_in(&free) {
            if let Some(node) = preferred_owner(shard).and_then(|owner| self.node_mut(owner)) {
                shard.put_in(&mut node.shards);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Lets each node give up what it should, and returns how many shards changed hands.
    fn settle(shard_map: &mut ShardMap) -> usize {
        let before = shard_map.clone();
        for node in &mut shard_map.nodes {
            node.shards = before.kept_by(node).bitmap().to_vec();
        }
        shard_map.assign_free_shards();
        let pairs = before.nodes.iter().zip(&shard_map.nodes);
        pairs
            .map(|(old, new)| Shard::all_in(&new.shards).filter(|shard| !shard.is_in(&old.shards)).count())
            .sum()
    }

    fn shares(shard_map: &ShardMap) -> Vec<usize> {
        shard_map.nodes.iter().map(|node| Shard::all_in(&node.shards).count()).collect()
    }

    #[test]
    fn a_new_node_takes_its_share_and_nothing_else_moves() {
        let mut shard_map = ShardMap::default();
        for count in 1..=8 {
            shard_map.nodes.push(Node::new(count as NodeId, "", &[Role::History]));
            let moved = settle(&mut shard_map);
            let shares = shares(&shard_map);
            assert_eq!((moved, shares.iter().sum()), (shares[count - 1], 4096));
            assert!(shares.iter().all(|share| share.abs_diff(4096 / count) < 100), "{shares:?}");
        }
    }

    #[test]
    fn the_longest_term_is_that_of_any_node() {
        let nodes = [1000, 30_000, 5000].map(|term_ms| Node { term_ms, ..Node::new(1, "", &Role::ALL) });
        let shard_map = ShardMap { nodes: nodes.into(), ..ShardMap::default() };
        assert_eq!(shard_map.longest_term(), Duration::from_secs(30));
    }

    #[test]
    fn a_leaving_node_keeps_only_what_nobody_can_take() {
        let nodes = vec![Node::new(1, "", &Role::ALL), Node::new(2, "", &[Role::History])];
        let mut shard_map = ShardMap { nodes, ..ShardMap::default() };
        settle(&mut shard_map);
        shard_map.nodes[0].is_leaving = true;
        settle(&mut shard_map);
        assert_eq!(shares(&shard_map), [3 * 4096, 4096]);
    }
}
