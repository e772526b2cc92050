//! A node joins only once it has reached a member, and that member has reached it. Otherwise it would take
//! shards that nobody can call.

use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use outlast_core::Result;
use outlast_store::NodeId;
use prost::Message;
use tokio::time::{Instant, sleep};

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

/// Why this node cannot join, though it reaches the database.
#[derive(Clone)]
pub struct Obstacle {
    pub cause: String,
    /// When it was last seen to be nothing but the leases of dead nodes, which lapse by themselves.
    pub passing_at: Option<Instant>,
}

/// The ends of the leases when a node first found the members silent.
#[derive(Default)]
pub struct Vigil(Option<Vec<(NodeId, i64)>>);

impl Vigil {
    /// Whether no member has renewed its lease since.
    async fn finds_all_dead(&mut self, membership: &Membership, members: &[Node]) -> Result<bool> {
        let mut ends = within(membership.term, membership.leases().ends()).await?;
        ends.retain(|(node, _)| members.iter().any(|member| member.id == *node));
        let first_seen = self.0.get_or_insert_with(|| ends.clone());
        Ok(ends.iter().all(|end| first_seen.contains(end)))
    }
}

impl Cluster {
    /// Returns whether one of `members` reaches this node. If none does, it says why, and pauses.
    pub(crate) async fn probe(&self, membership: &Membership, members: &[Node], vigil: &mut Vigil) -> bool {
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
        let is_passing =
            failure.is_none() && vigil.finds_all_dead(membership, members).await.unwrap_or(false);
        let addresses = Vec::from_iter(members.iter().map(|member| &member.address));
        let cause = match failure {
            Some(cause) => format!(
                "the other nodes cannot reach this one at {:?} ({cause}), so it takes no slots. \
                 Set --cluster-listen or --cluster-advertise to an address that they can reach",
                membership.address
            ),
            None if is_passing => {
                format!("waiting for the leases of the silent nodes at {addresses:?} to lapse")
            }
            None => format!(
                "none of the nodes at {addresses:?} answers, so this one takes no slots until their leases lapse. \
                 If they are running, check their --cluster-listen and --cluster-advertise"
            ),
        };
        let obstacle = Obstacle { cause: cause.clone(), passing_at: is_passing.then(Instant::now) };
        let is_news = self.obstacle.lock().replace(obstacle).is_none_or(|last| last.cause != cause);
        match (is_news, is_passing) {
            (true, true) => tracing::info!("{cause}"),
            (true, false) => tracing::warn!("{cause}"),
            (false, _) => {}
        }
        sleep(RETRY).await;
        false
    }
}
