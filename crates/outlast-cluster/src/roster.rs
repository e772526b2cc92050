//! The one value that the nodes agree on: who they are, and who has which slots.

use outlast_core::slot::mix;
use outlast_core::{Role, Slot, Slots};
use outlast_store::NodeId;
use prost::Message;

use crate::Rollback;

#[derive(Clone, PartialEq, Message)]
#[prost(skip_debug)]
pub struct Roster {
    #[prost(message, repeated, tag = 1)]
    pub nodes: Vec<Node>,
    /// What the nodes know each other by.
    #[prost(bytes = "vec", tag = 2)]
    pub credentials: Vec<u8>,
    /// The [identity](outlast_store::Leases::identity) of the database that the nodes last ran on.
    #[prost(string, tag = 3)]
    pub database: String,
    /// While it is set, nodes give up their slots and are given none.
    #[prost(enumeration = "Rollback", optional, tag = 4)]
    pub rollback: Option<i32>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Node {
    #[prost(sfixed64, tag = 1)]
    pub id: NodeId,
    #[prost(string, tag = 2)]
    pub address: String,
    #[prost(enumeration = "Role", repeated, tag = 3)]
    pub roles: Vec<i32>,
    /// It wants no slots.
    #[prost(bool, tag = 4)]
    pub is_leaving: bool,
    /// A [bitmap](Slots::bitmap). A slot is taken out only by this node, or once its lease is revoked.
    #[prost(bytes = "vec", tag = 5)]
    pub slots: Vec<u8>,
    #[prost(string, tag = 6)]
    pub release: String,
}

impl Node {
    pub(crate) fn new(id: NodeId, address: &str, roles: &[Role]) -> Self {
        let (address, release) = (address.to_owned(), env!("CARGO_PKG_VERSION").to_owned());
        let roles = roles.iter().map(|role| *role as i32).collect();
        Self { id, address, roles, is_leaving: false, slots: Slots::none().bitmap().to_vec(), release }
    }

    pub fn has(&self, role: Role) -> bool {
        self.roles.contains(&role.into())
    }
}

impl Roster {
    pub fn node(&self, id: NodeId) -> Option<&Node> {
        self.nodes.iter().find(|node| node.id == id)
    }

    pub fn node_mut(&mut self, id: NodeId) -> Option<&mut Node> {
        self.nodes.iter_mut().find(|node| node.id == id)
    }

    /// For each role, the nodes that want its slots.
    pub fn candidates(&self) -> [Vec<NodeId>; Role::ALL.len()] {
        let wants = |role| self.nodes.iter().filter(move |node| node.has(role) && !node.is_leaving);
        Role::ALL.map(|role| wants(role).map(|node| node.id).collect())
    }

    /// Who should have each slot. The highest score wins, so a node that comes or goes moves no slot
    /// between the others.
    fn heirs(&self) -> impl Fn(Slot) -> Option<NodeId> + use<> {
        let candidates = self.candidates();
        move |slot| match &candidates[slot.role() as usize][..] {
            [only] => Some(*only),
            rivals => rivals.iter().copied().max_by_key(|id| mix(*id as u64 ^ mix(slot.0.into()))),
        }
    }

    /// Those of a node's slots that should not go to another.
    pub fn kept_by(&self, node: &Node) -> Slots {
        if self.rollback.is_some() {
            return Slots::none();
        }
        let heir = self.heirs();
        Slot::all_in(&node.slots).filter(|slot| heir(*slot).is_none_or(|heir| heir == node.id)).collect()
    }

    pub fn assign_free_slots(&mut self) {
        if self.rollback.is_some() {
            return;
        }
        let (heir, mut free) = (self.heirs(), Slots::all().bitmap().to_vec());
        for node in &self.nodes {
            free.iter_mut().zip(&node.slots).for_each(|(free, taken)| *free &= !taken);
        }
        for slot in Slot::all_in(&free) {
            if let Some(node) = heir(slot).and_then(|heir| self.node_mut(heir)) {
                slot.put_in(&mut node.slots);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Lets each node give up what it should, and returns how many slots changed hands.
    fn settle(roster: &mut Roster) -> usize {
        let before = roster.clone();
        for node in &mut roster.nodes {
            node.slots = before.kept_by(node).bitmap().to_vec();
        }
        roster.assign_free_slots();
        let pairs = before.nodes.iter().zip(&roster.nodes);
        pairs.map(|(old, new)| Slot::all_in(&new.slots).filter(|slot| !slot.is_in(&old.slots)).count()).sum()
    }

    fn shares(roster: &Roster) -> Vec<usize> {
        roster.nodes.iter().map(|node| Slot::all_in(&node.slots).count()).collect()
    }

    #[test]
    fn a_new_node_takes_its_share_and_nothing_else_moves() {
        let mut roster = Roster::default();
        for count in 1..=8 {
            roster.nodes.push(Node::new(count as NodeId, "", &[Role::History]));
            let (moved, shares) = (settle(&mut roster), shares(&roster));
            assert_eq!((moved, shares.iter().sum()), (shares[count - 1], 4096));
            assert!(shares.iter().all(|share| share.abs_diff(4096 / count) < 100), "{shares:?}");
        }
    }

    #[test]
    fn a_leaving_node_keeps_only_what_nobody_can_take() {
        let nodes = vec![Node::new(1, "", &Role::ALL), Node::new(2, "", &[Role::History])];
        let mut roster = Roster { nodes, ..Roster::default() };
        settle(&mut roster);
        roster.nodes[0].is_leaving = true;
        settle(&mut roster);
        assert_eq!(shares(&roster), [3 * 4096, 4096]);
    }
}
