//! Keeps caps exact when tasks start on another node than their queue's.
//!
//! # Invariant
//!
//! No start takes a queue, or one of its fairness keys, past its cap on concurrency permits.
//!
//! Only the store knows how many permits are taken. A queue counts them there, subtracts that and its own
//! starts under way from the cap, and starts no more tasks than are left until it counts again. This is exact
//! if **every start that can still land after the count began is one that the queue knows to be under way.**
//! The fence makes that true. Without it, a queue would not know of:
//!
//! - the starts that its last owner asked for, before the queue's shard moved;
//! - eager starts on other nodes, which ask no queue for as long as they know of no cap;
//! - a start that it asked for itself, and gave up on for want of an answer.
//!
//! # Sequence
//!
//! 1. The queue's node raises its *generation* after each event that can cause such a start: a rebalance, a
//!    change to any namespace, and a remote start that goes unanswered.
//! 2. Each remote start carries a [`FencingToken`], which is the asking node's id and generation. In the step
//!    that would start a task that takes a permit, [`Fence::admit_start`] refuses a token whose node does not own
//!    the queue, or whose generation is below that node's *floor*.
//! 3. Before each count, matching calls [`Fence::fence_starts`]. If the generation has risen since the last
//!    time, that sends the token to every history node, until the node answers or leaves the shard map.
//! 4. A history node reads a shard map as new as the sender's, as for any request, and reads the namespaces. It
//!    raises the sender's floor. It then waits until every start that it has admitted or made eagerly is
//!    committed or has failed, and answers.
//! 5. The queue counts. Each earlier start is now either in the store, or refused for good.
//!
//! A refused start changes nothing. Its task is offered again a second later, with a current token.
//!
//! # After a crash
//!
//! Nothing of this protocol is stored.
//!
//! | Who dies, and when | What follows |
//! |---|---|
//! | The queue's node, at any point | Its starts may still be on their way. The next owner gets the queue in a rebalance, so it fences before its first count. Step 4 waits for the dead node's starts that were admitted, and step 2 refuses the rest. |
//! | A history node, before it commits a start | The start is unanswered, so the queue raises its generation. The task keeps its backlog row, and the entity's next node starts it. |
//! | A history node, after the commit and before its answer | The queue raises its generation, and its next count includes the permit. No worker has the task, so it times out like any that is lost. |
//! | A history node, during step 4 | The queue asks again until the node leaves the shard map. By then the node's lease has been revoked, which waits for its commit under way and refuses later ones. Queues that need a count wait meanwhile. |
//! | A history node, after step 4 | It comes back with no floors, but under a new id. Requests that were sent to its old id are refused. |

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use outlast_cluster::{NodeId, Request};
use outlast_core::{Error, QueueId, Result, Role};
use outlast_matching::StartPermit;
use parking_lot::Mutex;

use crate::node::{Dispatch, Node};
use crate::schema::FencingToken;

const RETRY: Duration = Duration::from_millis(100);

pub struct Fence {
    node: Arc<Node>,
    /// For this node's queues: the generation that every history node has heard of.
    announced: tokio::sync::Mutex<u64>,
    /// For this node's entities: the generation below which each node's starts are refused.
    floors: Mutex<BTreeMap<NodeId, u64>>,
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
    const METHOD: &str = "FencingToken";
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
