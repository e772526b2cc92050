//! Keeps caps exact when tasks start on another node than their queue's.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use outlast_cluster::{NodeId, Request};
use outlast_core::{Error, QueueId, Result, Role};
use outlast_matching::StartPermit;
use parking_lot::Mutex;
use prost::Message;

use crate::node::{Dispatch, Node};

const RETRY: Duration = Duration::from_millis(100);

pub struct Fence {
    node: Arc<Node>,
    /// For this node's queues: the generation that every history node has heard of.
    announced: tokio::sync::Mutex<u64>,
    /// For this node's entities: the generation below which each node's starts are refused.
    floors: Mutex<BTreeMap<NodeId, u64>>,
}

/// Goes with each remote start. Sent as a request of its own, it puts an end to the starts of earlier generations.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct FencingToken {
    #[prost(sfixed64, tag = 1)]
    node: NodeId,
    #[prost(uint64, tag = 2)]
    generation: u64,
}

impl Fence {
    pub fn new(node: &Arc<Node>) -> Arc<Self> {
        let fence = Arc::new(Self {
            node: node.clone(),
            announced: tokio::sync::Mutex::default(),
            floors: Mutex::default(),
        });
        node.cluster.register::<FencingToken>(&fence);
        fence
    }

    pub fn token(&self) -> FencingToken {
        FencingToken { node: self.node.cluster.id(), generation: self.node.fence_generation.get() }
    }

    /// On the queue's node, before a count. Returns when no start of an earlier generation can still land.
    pub async fn fence_starts(&self) {
        let cluster = &self.node.cluster;
        let mut announced = self.announced.lock().await;
        let token = self.token();
        if *announced >= token.generation || cluster.is_alone() {
            return;
        }
        let announce_to = async |node| {
            while cluster.has_node(node) && cluster.ask_node(node, &token).await.is_err() {
                tokio::time::sleep(RETRY).await;
            }
        };
        join_all(cluster.nodes_with(Role::History).into_iter().map(announce_to)).await;
        *announced = token.generation;
    }

    /// On the task owner's node, within the step. The permit must be kept until that is committed.
    pub fn admit_start(&self, token: FencingToken, queue: &QueueId) -> Result<StartPermit<Dispatch>> {
        // The permit comes first. A fence that raises the floor after the check below then waits for this start.
        let permit = self.node.matching.permit_for_another();
        let is_from_owner = self.node.cluster.owner(queue.shard()) == Some(token.node);
        let is_fenced_off =
            self.floors.lock().get(&token.node).is_some_and(|floor| token.generation < *floor);
        if !is_from_owner || is_fenced_off {
            return Err(Error::NotOwner(queue.shard()));
        }
        Ok(permit)
    }

    fn raise_floor(&self, token: FencingToken) {
        let mut floors = self.floors.lock();
        floors.retain(|node, _| self.node.cluster.has_node(*node));
        let floor = floors.entry(token.node).or_default();
        *floor = token.generation.max(*floor);
    }
}

impl Request for FencingToken {
    const METHOD: &str = "Fence";
    type Service = Fence;
    type Reply = ();

    async fn serve(&self, fence: &Arc<Fence>) -> Result<()> {
        // Once this node knows of a new cap, it starts none of that queue's tasks eagerly.
        fence.node.refresh_namespaces().await?;
        fence.raise_floor(*self);
        fence.node.matching.settle().await;
        Ok(())
    }
}
