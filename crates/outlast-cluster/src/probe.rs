//! A node joins only once it has reached a member, and that member has reached it. Otherwise it would take
//! shards that nobody can call.

use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use outlast_core::Result;
use outlast_store::NodeId;
use tokio::time::{Instant, sleep};

use crate::schema::DialBack;
use crate::{AskError, Cluster, Membership, Node, RETRY, Request, within};

impl Request for DialBack {
    const METHOD: &str = "DialBack";
    type Service = Cluster;
    type Reply = ();

    async fn serve(&self, cluster: &Arc<Cluster>) -> Result<()> {
        let Membership { transport, term, .. } =
            cluster.membership.as_ref().expect("only a member has the handler");
        // The caller waits for a term, and should hear the cause.
        within(*term / 2, cluster.ping_at(&**transport, self.node, &self.address)).await
    }
}

/// Why this node cannot join, though it reaches the database.
#[derive(Clone)]
pub struct Obstacle {
    pub cause: String,
    /// When the obstacle was last seen to be nothing but the leases of dead nodes, which lapse by themselves.
    pub transient_at: Option<Instant>,
}

/// Tells members that are dead from members that this node cannot reach: only the latter renew their leases.
#[derive(Default)]
pub struct SilentMembers {
    /// When each lease was to lapse, at the time that this node first found the members silent.
    first_expiries: Option<Vec<(NodeId, i64)>>,
}

impl SilentMembers {
    /// Whether no member has renewed its lease since the first call of this.
    async fn are_all_dead(&mut self, membership: &Membership, members: &[Node]) -> Result<bool> {
        let mut expiries = within(membership.term, membership.leases().ends()).await?;
        expiries.retain(|(node, _)| members.iter().any(|member| member.id == *node));
        let first_expiries = self.first_expiries.get_or_insert_with(|| expiries.clone());
        Ok(expiries.iter().all(|expiry| first_expiries.contains(expiry)))
    }
}

impl Cluster {
    /// Returns whether one of `members` reaches this node. If none does, records why, and pauses.
    pub(crate) async fn probe(
        &self,
        membership: &Membership,
        members: &[Node],
        silent_members: &mut SilentMembers,
    ) -> bool {
        let request = DialBack { node: self.id(), address: membership.address.clone() };
        let mut answers =
            FuturesUnordered::from_iter(members.iter().map(|member| self.ask_node(member.id, &request)));
        let mut failure = None;
        while let Some(answer) = answers.next().await {
            match answer {
                Ok(()) => return true,
                Err(AskError::Answered(error)) => failure = Some(error),
                Err(AskError::Transport(_)) => {}
            }
        }
        let is_transient =
            failure.is_none() && silent_members.are_all_dead(membership, members).await.unwrap_or(false);
        let addresses = Vec::from_iter(members.iter().map(|member| &member.address));
        let cause = match failure {
            Some(cause) => format!(
                "the other nodes cannot reach this one at {:?} ({cause}), so it takes no shards. \
                 Set --cluster-listen or --cluster-advertise to an address that they can reach",
                membership.address
            ),
            None if is_transient => {
                format!("waiting for the leases of the silent nodes at {addresses:?} to lapse")
            }
            None => format!(
                "none of the nodes at {addresses:?} answers, so this one takes no shards until their leases lapse. \
                 If they are running, check their --cluster-listen and --cluster-advertise"
            ),
        };
        let obstacle = Obstacle { cause: cause.clone(), transient_at: is_transient.then(Instant::now) };
        let last = self.obstacle.lock().replace(obstacle);
        let is_new_cause = last.is_none_or(|last| last.cause != cause);
        if is_new_cause && is_transient {
            tracing::info!("{cause}");
        } else if is_new_cause {
            tracing::warn!("{cause}");
        }
        sleep(RETRY).await;
        false
    }
}
