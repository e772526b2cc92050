//! Keeps caps true when tasks start on another node than their queue's.
//!
//! A queue counts permits in the store, and adds the starts that it has under way. But it does not know of
//! its last owner's starts, of eager ones from before it had a cap, or whether one that went unanswered
//! is still to land. So after any of those it has every history node finish or refuse them, before it counts.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::join_all;
use outlast_cluster::{NodeId, Request, ShardListener};
use outlast_core::{QueueId, Result, Role};
use parking_lot::Mutex;
use prost::Message;

use super::Shared;

const RETRY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Fences {
    wanted: AtomicU64,
    /// The generation that every history node has heard of.
    standing: tokio::sync::Mutex<u64>,
    /// The generation below which each other node's starts are refused here.
    floors: Mutex<BTreeMap<NodeId, u64>>,
}

impl Fences {
    pub fn raise(&self) {
        self.wanted.fetch_add(1, SeqCst);
    }
}

/// Goes with each start that takes a permit. As a request, it puts an end to those that came before it.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct FencingToken {
    #[prost(sfixed64, tag = 1)]
    node: NodeId,
    #[prost(uint64, tag = 2)]
    generation: u64,
}

impl Request for FencingToken {
    const METHOD: &str = "Fence";
    type Service = Shared;
    type Reply = ();

    async fn serve(&self, shared: &Arc<Shared>) -> Result<()> {
        shared.clone().refresh().await?;
        {
            let mut floors = shared.fences.floors.lock();
            floors.retain(|node, _| shared.cluster.has_node(*node));
            let floor = floors.entry(self.node).or_default();
            *floor = self.generation.max(*floor);
        }
        shared.matching.settle().await;
        Ok(())
    }
}

impl Shared {
    pub(crate) fn fencing_token(&self) -> FencingToken {
        FencingToken { node: self.cluster.id(), generation: self.fences.wanted.load(SeqCst) }
    }

    /// The caller must hold a permit of this node's matching.
    pub(crate) fn honours(&self, fencing_token: FencingToken, queue: &QueueId) -> bool {
        self.cluster.owner(queue.shard()) == Some(fencing_token.node)
            && self
                .fences
                .floors
                .lock()
                .get(&fencing_token.node)
                .is_none_or(|floor| *floor <= fencing_token.generation)
    }

    pub(crate) async fn fence_starts(&self) {
        let mut standing = self.fences.standing.lock().await;
        let fencing_token = self.fencing_token();
        if *standing < fencing_token.generation && !self.cluster.is_alone() {
            let insist = async |node| {
                while self.cluster.has_node(node)
                    && self.cluster.ask_node(node, &fencing_token).await.is_err()
                {
                    tokio::time::sleep(RETRY).await;
                }
            };
            join_all(self.cluster.nodes_with(Role::History).into_iter().map(insist)).await;
            *standing = fencing_token.generation;
        }
    }
}
