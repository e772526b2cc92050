//! A node joins only once it has reached a member, and that member has reached it. Otherwise it would take
//! slots that nobody can call.

use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use outlast_core::Result;
use outlast_store::NodeId;
use prost::Message;
use tokio::time::sleep;

use crate::member::{RETRY, within};
use crate::{Cluster, Membership, Node, Request};

#[derive(Message)]
pub struct DialBack {
    #[prost(sfixed64, tag = 1)]
    node: NodeId,
    #[prost(string, tag = 2)]
    address: String,
}

#[derive(Message)]
pub struct Dialled {
    #[prost(string, optional, tag = 1)]
    failure: Option<String>,
}

impl Request for DialBack {
    const METHOD: &str = "DialBack";
    type Service = Cluster;
    type Reply = Dialled;

    async fn serve(&self, cluster: &Arc<Cluster>) -> Result<Dialled> {
        let Membership { link, term, .. } =
            cluster.membership.as_ref().expect("only a member has the handler");
        // The caller waits for a term, and should hear the cause.
        let answer = within(*term / 2, cluster.ping_at(&**link, self.node, &self.address)).await;
        Ok(Dialled { failure: answer.err().map(|error| error.to_string()) })
    }
}

impl Cluster {
    /// Returns whether one of `members` reaches this node. If none does, it says why, and pauses.
    pub(crate) async fn probe(&self, membership: &Membership, members: &[Node]) -> bool {
        let request = DialBack { node: self.id(), address: membership.address.clone() };
        let mut answers =
            FuturesUnordered::from_iter(members.iter().map(|it| self.ask_node(it.id, &request)));
        let mut failure = None;
        while let Some(answer) = answers.next().await {
            match answer {
                Ok(Dialled { failure: None }) => return true,
                Ok(dialled) => failure = dialled.failure,
                Err(_) => {}
            }
        }
        let obstacle = match failure {
            Some(cause) => format!(
                "the other nodes cannot reach this one at {:?} ({cause}), so it takes no slots. \
                 Set --cluster-listen or --cluster-advertise to an address that they can reach",
                membership.address
            ),
            None => format!(
                "none of the nodes at {:?} answers, so this one takes no slots until their leases lapse. \
                 If they are running, check their --cluster-listen and --cluster-advertise",
                Vec::from_iter(members.iter().map(|member| &member.address))
            ),
        };
        if self.obstacle.lock().replace(obstacle.clone()).as_ref() != Some(&obstacle) {
            tracing::warn!("{obstacle}");
        }
        sleep(RETRY).await;
        false
    }
}
