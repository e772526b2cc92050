//! Calls between nodes.
//!
//! A [`Routed`] request declares its shard, and goes to that shard's owner. Any other [`Request`] goes to the nodes
//! that its caller names. Both travel in a [`Call`], whose [`Answer`] has the reply or the whole [`Error`].

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use outlast_core::{Error, Result, Role, Shard};
use outlast_store::NodeId;
use prost::Message;
use tokio::time::{Instant, sleep, timeout};

use crate::schema::{Answer, Call};
use crate::{Cluster, Scope, stopped};

const PAUSE_FIRST: Duration = Duration::from_millis(5);
const PAUSE_MAX: Duration = Duration::from_millis(200);
/// The answer of a node that left in good order can arrive this long after the shard map that lacks the node.
const LATE_ANSWER_GRACE: Duration = Duration::from_secs(1);
/// A call waits for this many terms for its shard to have an owner, and so outlasts a takeover.
const PATIENCE_TERMS: u32 = 3;
/// Stands in for a lease's term in a cluster of one.
const TERM_ALONE: Duration = Duration::from_secs(60);
const LEASE_CHECK_EVERY: Duration = Duration::from_millis(50);
/// The method that asks only for the shard map to be read.
const PING: &str = "";

/// The network between nodes. What arrives over it goes to [`Cluster::answer`].
#[async_trait]
pub trait Transport: Send + Sync {
    /// Dropping the future should drop the future that answers it too.
    async fn send(&self, address: &str, call: Call) -> Result<Answer, TransportError>;

    /// The first node of a cluster makes these, and the others find them in the shard map.
    fn new_credentials(&self) -> Vec<u8>;

    fn use_credentials(&self, credentials: &[u8]) -> Result<()>;
}

#[derive(Clone, Debug)]
pub enum TransportError {
    /// The request has had no effect, and never will.
    NotSent(String),
    /// The request may have taken effect, or may yet.
    Unanswered(String),
}

/// Why one attempt at a request has brought no reply.
#[derive(Debug)]
pub enum AskError {
    Transport(TransportError),
    /// The node has answered with this error.
    Answered(Error),
}

/// Something that one node asks of another.
pub trait Request: Message + Default + 'static {
    /// The request's name on the wire, which is that of its message. Releases that run side by side must agree on it.
    const METHOD: &str;
    type Service: Send + Sync + 'static;
    type Reply: Message + Default;

    /// The future may be dropped at any await. After `NotOwner`, the request may be served again on any node.
    fn serve(&self, service: &Arc<Self::Service>) -> impl Future<Output = Result<Self::Reply>> + Send;
}

/// A request that only the owner of a shard can serve.
pub trait Routed: Request {
    /// The one shard that [`Request::serve`] may touch.
    fn shard(&self) -> Shard;
}

pub type Handler = Box<dyn Fn(Bytes) -> BoxFuture<'static, Result<Bytes>> + Send + Sync>;

fn unreadable(error: prost::DecodeError) -> Error {
    Error::Unavailable(format!("a message between nodes cannot be read: {error}"))
}

fn unreachable(role: Role, cause: &str) -> Error {
    Error::Unavailable(format!("cannot reach a {} node: {cause}", role.name()))
}

impl Cluster {
    /// Lets other nodes ask `R` of this one, for as long as `service` lives.
    pub fn register<R: Request>(&self, service: &Arc<R::Service>) {
        let service = Arc::downgrade(service);
        let handler = move |body: Bytes| {
            let service = service.upgrade().ok_or_else(stopped);
            let serve = async move {
                let request = R::decode(body).map_err(unreadable)?;
                let reply = request.serve(&service?).await?;
                Ok(reply.encode_to_vec().into())
            };
            serve.boxed()
        };
        let earlier = self.handlers.write().insert(R::METHOD, Box::new(handler));
        assert!(earlier.is_none(), "{} has two handlers", R::METHOD);
    }

    /// Has the request served by the owner of its shard, which may be this node. If no answer comes, the error is
    /// `Unavailable`, and the request may have taken effect.
    pub async fn ask<R: Routed>(&self, service: &Arc<R::Service>, request: &R) -> Result<R::Reply> {
        let shard = request.shard();
        loop {
            if !self.owns(shard)
                && let Some(reply) = self.ask_owner::<R>(shard, || request.encode_to_vec()).await?
            {
                return Ok(reply);
            }
            match Scope::Only(shard).confine(request.serve(service)).await {
                Err(Error::NotOwner(moved)) if moved == shard => {}
                result => return result,
            }
        }
    }

    /// Asks the shard's owner, and waits for it to have one. Gives nothing once this node is the owner.
    /// `request` encodes an `R` for each attempt.
    pub async fn ask_owner<R: Request>(
        &self,
        shard: Shard,
        request: impl Fn() -> Vec<u8>,
    ) -> Result<Option<R::Reply>> {
        let first_id = self.id();
        let mut pause = PAUSE_FIRST;
        let mut waited = Duration::ZERO;
        let mut cause = "no node has that role".to_owned();
        loop {
            if self.id() != first_id {
                // The request may follow from a commit that the database has lost.
                return Err(Error::Unavailable("this node had to join its cluster afresh".into()));
            }
            if self.owns(shard) {
                return Ok(None);
            }
            if let Some(owner) = self.owner(shard).filter(|owner| *owner != self.id()) {
                match self.send(owner, Some(shard), R::METHOD, request()).await {
                    Ok(reply) => return Message::decode(reply).map(Some).map_err(unreadable),
                    Err(AskError::Transport(TransportError::NotSent(why))) => cause = why,
                    Err(error) => return Err(error.into()),
                }
            }
            if waited > self.patience() {
                return Err(unreachable(shard.role(), &cause));
            }
            sleep(pause).await;
            waited += pause;
            pause = PAUSE_MAX.min(pause * 2);
        }
    }

    /// As [`Self::ask_node`], of the node that has the request's shard.
    pub async fn ask_once<R: Routed>(&self, request: &R) -> Result<R::Reply, AskError> {
        let shard = request.shard();
        let owner =
            self.owner(shard).ok_or_else(|| TransportError::NotSent("no node has that role".into()))?;
        self.attempt(owner, Some(shard), request).await
    }

    /// Makes one attempt, and waits for its answer for a lease's term.
    pub async fn ask_node<R: Request>(&self, node: NodeId, request: &R) -> Result<R::Reply, AskError> {
        self.attempt(node, None, request).await
    }

    async fn attempt<R: Request>(
        &self,
        node: NodeId,
        shard: Option<Shard>,
        request: &R,
    ) -> Result<R::Reply, AskError> {
        let late = |_| TransportError::Unanswered("a node did not answer in time".into());
        let sending = self.send(node, shard, R::METHOD, request.encode_to_vec());
        let reply = timeout(self.term(), sending).await.map_err(late)??;
        Message::decode(reply)
            .map_err(|error| TransportError::Unanswered(unreadable(error).to_string()).into())
    }

    pub async fn ask_each<R: Request>(&self, nodes: &[NodeId], request: &R) -> Vec<Result<R::Reply>> {
        let answers = join_all(nodes.iter().map(|node| self.ask_node(*node, request))).await;
        answers.into_iter().map(|answer| answer.map_err(Error::from)).collect()
    }

    /// Gives the replies of all the nodes that have the role, and waits for a dead one to be evicted. The request may be
    /// served more than once.
    pub async fn ask_all_with<R: Request>(&self, role: Role, request: &R) -> Result<Vec<R::Reply>> {
        let give_up_at = Instant::now() + self.patience();
        loop {
            match self.ask_each(&self.nodes_with(role), request).await.into_iter().collect() {
                Err(Error::Unavailable(_)) if Instant::now() < give_up_at => sleep(PAUSE_MAX).await,
                Err(Error::Unavailable(cause)) => return Err(unreachable(role, &cause)),
                replies => return replies,
            }
        }
    }

    /// Waits until this node [is in touch](Self::is_in_touch), or fails with the reason that it is not.
    pub async fn await_touch(&self) -> Result<()> {
        let mut waiting_since = None;
        while !self.is_in_touch() {
            let since = waiting_since.get_or_insert_with(Instant::now);
            let obstacle = self.obstacle.lock().clone();
            // A dead node's lease may be longer than this node's patience, so waiting for that does not count.
            if let Some(transient_at) = obstacle.as_ref().and_then(|obstacle| obstacle.transient_at) {
                *since = transient_at.max(*since);
            }
            if since.elapsed() > self.patience() {
                return Err(Error::Unavailable(match obstacle {
                    Some(obstacle) => obstacle.cause,
                    None => "this node cannot reach the database".into(),
                }));
            }
            sleep(LEASE_CHECK_EVERY).await;
        }
        Ok(())
    }

    fn term(&self) -> Duration {
        self.membership.as_ref().map_or(TERM_ALONE, |membership| membership.term)
    }

    fn patience(&self) -> Duration {
        self.term() * PATIENCE_TERMS
    }

    /// Once it has answered, the node has read a shard map as new as this one's.
    pub(crate) async fn ping(&self, node: NodeId) -> Result<Bytes, AskError> {
        self.send(node, None, PING, Vec::new()).await
    }

    /// Checks that the node is at that address. The shard map need not list the node.
    pub(crate) async fn ping_at(&self, transport: &dyn Transport, to: NodeId, address: &str) -> Result<()> {
        let ping = Call { to, ..Call::default() };
        if transport.send(address, ping).await?.is_misdirected {
            return Err(Error::Unavailable("another node answers there".into()));
        }
        Ok(())
    }

    async fn send(
        &self,
        to: NodeId,
        shard: Option<Shard>,
        method: &str,
        body: Vec<u8>,
    ) -> Result<Bytes, AskError> {
        let view = self.view();
        let call = Call {
            to,
            shard: shard.map(|Shard(shard)| shard.into()),
            shard_map_version: view.version,
            method: method.into(),
            body: body.into(),
        };
        let answer = if to == self.id() {
            self.answer(call).await
        } else {
            let (Some(membership), Some(node)) = (&self.membership, view.shard_map.node(to)) else {
                return Err(TransportError::NotSent("the node has left".into()).into());
            };
            let sending = membership.transport.send(&node.address, call);
            let death = async {
                view.node_signals[&to].gone.cancelled().await;
                sleep(LATE_ANSWER_GRACE).await;
            };
            tokio::select! {
                biased;
                answer = sending => answer?,
                () = death => return Err(TransportError::Unanswered("a node died during the call".into()).into()),
            }
        };
        match answer {
            Answer { is_misdirected: true, .. } => {
                Err(TransportError::NotSent("its shards are moving".into()).into())
            }
            Answer { error: Some(error), .. } => Err(AskError::Answered(error.into())),
            Answer { body, .. } => Ok(body),
        }
    }

    /// Answers what came over the transport.
    pub async fn answer(&self, Call { to, shard, shard_map_version, method, body }: Call) -> Answer {
        let misdirected = || Answer { is_misdirected: true, ..Answer::default() };
        if to != self.id() || self.catch_up(shard_map_version).await.is_err() {
            return misdirected();
        }
        let scope = match shard.map(|shard| Shard(shard as u16)) {
            Some(shard) if !self.owns(shard) => return misdirected(),
            Some(shard) => Scope::Only(shard),
            None => Scope::NoShard,
        };
        let work = self.handlers.read().get(method.as_str()).map(|handler| handler(body));
        let result = match work {
            Some(work) => scope.confine(work).await,
            None if method == PING => Ok(Bytes::new()),
            None => Err(Error::Unavailable(format!("a node of an older release does not know {method}"))),
        };
        match result {
            Ok(body) => Answer { body, ..Answer::default() },
            Err(Error::NotOwner(_)) => misdirected(),
            Err(error) => Answer { error: Some(error.into()), ..Answer::default() },
        }
    }
}

impl From<TransportError> for AskError {
    fn from(error: TransportError) -> Self {
        Self::Transport(error)
    }
}

impl From<AskError> for Error {
    fn from(error: AskError) -> Self {
        match error {
            AskError::Transport(error) => error.into(),
            AskError::Answered(error) => error,
        }
    }
}

impl From<TransportError> for Error {
    fn from(error: TransportError) -> Self {
        let (TransportError::NotSent(cause) | TransportError::Unanswered(cause)) = error;
        Self::Unavailable(cause)
    }
}
