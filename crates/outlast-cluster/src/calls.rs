//! Calls between nodes. A request is first tried here, and goes wherever [`Error::NotOwner`] points.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use outlast_core::{Error, Result, Shard};
use outlast_store::NodeId;
use prost::Message;
use tokio::time::{Instant, sleep, timeout};

use crate::Cluster;

const PAUSE_FIRST: Duration = Duration::from_millis(5);
const PAUSE_MAX: Duration = Duration::from_millis(200);
/// The answer or refusal of a node that left in good order can arrive after the news that it has gone.
const LAST_WORDS: Duration = Duration::from_secs(1);
/// A call waits this long for its shard to have an owner, and so outlasts a takeover.
const PATIENCE_TERMS: u32 = 3;

/// The network between nodes. What arrives over it goes to [`Cluster::answer`].
#[async_trait]
pub trait Link: Send + Sync {
    /// Dropping the future should drop the answering one too.
    async fn send(&self, address: &str, request: Bytes) -> Result<Bytes, LinkError>;

    /// For the first node of a cluster to make.
    fn new_credentials(&self) -> Vec<u8>;

    fn use_credentials(&self, credentials: &[u8]) -> Result<()>;
}

#[derive(Clone, Debug)]
pub enum LinkError {
    /// It did not arrive, and never will.
    NotSent(String),
    Unanswered(String),
}

/// Something that one node asks of another.
pub trait Request: Message + Default + 'static {
    /// Releases that run side by side must agree on it.
    const METHOD: &str;
    type Service: Send + Sync + 'static;
    type Reply: Message + Default;

    /// It may be dropped at any await. From another node, any error but `NotOwner` comes as `Unavailable`.
    fn serve(&self, service: &Arc<Self::Service>) -> impl Future<Output = Result<Self::Reply>> + Send;
}

pub type Handler = Box<dyn Fn(Bytes) -> BoxFuture<'static, Result<Bytes>> + Send + Sync>;

#[derive(Message)]
struct Envelope {
    /// An address may have passed to another node.
    #[prost(sfixed64, tag = 1)]
    to: NodeId,
    /// The receiver first reads a shard map that is as new.
    #[prost(int64, tag = 2)]
    shard_map_version: i64,
    /// Empty, it asks for only that.
    #[prost(string, tag = 3)]
    method: String,
    #[prost(bytes = "bytes", tag = 4)]
    body: Bytes,
}

#[derive(Message)]
struct Answer {
    #[prost(bytes = "bytes", tag = 1)]
    body: Bytes,
    #[prost(string, optional, tag = 2)]
    error: Option<String>,
    /// It may be asked again.
    #[prost(bool, tag = 3)]
    is_misdirected: bool,
}

fn garbled(error: prost::DecodeError) -> Error {
    Error::Unavailable(format!("a message between nodes cannot be read: {error}"))
}

impl Cluster {
    pub fn register<R: Request>(&self, service: &Arc<R::Service>) {
        let service = Arc::downgrade(service);
        let handler = move |body: Bytes| {
            let service = service.upgrade().ok_or_else(|| Error::Unavailable("the node has stopped".into()));
            async move { Ok(R::decode(body).map_err(garbled)?.serve(&service?).await?.encode_to_vec().into()) }
                .boxed()
        };
        let earlier = self.handlers.write().insert(R::METHOD, Box::new(handler));
        assert!(earlier.is_none(), "{} has two handlers", R::METHOD);
    }

    /// Has the request served on whichever node can.
    pub async fn ask<R: Request>(&self, service: &Arc<R::Service>, request: &R) -> Result<R::Reply> {
        loop {
            let shard = match request.serve(service).await {
                Err(Error::NotOwner(shard)) => shard,
                result => return result,
            };
            if let Some(reply) = self.ask_owner::<R>(shard, || request.encode_to_vec()).await? {
                return Ok(reply);
            }
        }
    }

    /// Gives nothing once this node is the owner. `request` encodes an `R` for each attempt.
    pub async fn ask_owner<R: Request>(
        &self,
        shard: Shard,
        request: impl Fn() -> Vec<u8>,
    ) -> Result<Option<R::Reply>> {
        let (mut pause, mut waited, mut cause) =
            (PAUSE_FIRST, Duration::ZERO, "no node has that role".into());
        let lease = self.id();
        loop {
            if self.id() != lease {
                // The request may follow from a commit that the database has lost.
                return Err(Error::Unavailable("this node had to join its cluster afresh".into()));
            } else if self.owns(shard) {
                return Ok(None);
            }
            if let Some(owner) = self.owner(shard).filter(|owner| *owner != self.id()) {
                match self.send(owner, R::METHOD, request()).await {
                    Ok(reply) => return Message::decode(reply).map(Some).map_err(garbled),
                    Err(LinkError::Unanswered(cause)) => return Err(Error::Unavailable(cause)),
                    Err(LinkError::NotSent(why)) => cause = why,
                }
            }
            if waited > self.patience() {
                return Err(Error::Unavailable(format!(
                    "cannot reach a {} node: {cause}",
                    shard.role().name()
                )));
            }
            sleep(pause).await;
            (waited, pause) = (waited + pause, PAUSE_MAX.min(pause * 2));
        }
    }

    /// One attempt, which is given a lease's term.
    pub async fn ask_node<R: Request>(&self, node: NodeId, request: &R) -> Result<R::Reply, LinkError> {
        let late = |_| LinkError::Unanswered("a node did not answer in time".into());
        let sending = self.send(node, R::METHOD, request.encode_to_vec());
        let reply = timeout(self.patience() / PATIENCE_TERMS, sending).await.map_err(late)??;
        Message::decode(reply).map_err(|error| LinkError::Unanswered(garbled(error).to_string()))
    }

    pub async fn ask_each<R: Request>(&self, nodes: &[NodeId], request: &R) -> Vec<Result<R::Reply>> {
        let answers = join_all(nodes.iter().map(|node| self.ask_node(*node, request))).await;
        answers.into_iter().map(|answer| answer.map_err(Error::from)).collect()
    }

    pub async fn await_touch(&self) -> Result<()> {
        let mut since = None;
        while !self.is_in_touch() {
            let obstacle = self.obstacle.lock().clone();
            let since = since.get_or_insert_with(Instant::now);
            // A dead node's lease may be longer than this one's patience, which begins when that has lapsed.
            if let Some(passing_at) = obstacle.as_ref().and_then(|obstacle| obstacle.passing_at) {
                *since = passing_at.max(*since);
            }
            if since.elapsed() > self.patience() {
                let cause = obstacle.map(|obstacle| obstacle.cause);
                return Err(Error::Unavailable(
                    cause.unwrap_or("this node cannot reach the database".into()),
                ));
            }
            sleep(PAUSE_FIRST * 10).await;
        }
        Ok(())
    }

    fn patience(&self) -> Duration {
        self.membership.as_ref().map_or(Duration::from_secs(60), |membership| membership.term)
            * PATIENCE_TERMS
    }

    /// Once it has answered, the node has read a shard map as new as this one's.
    pub(crate) async fn ping(&self, node: NodeId) -> Result<Bytes, LinkError> {
        self.send(node, "", Vec::new()).await
    }

    /// Whether the node is at that address. The shard map need not list it.
    pub(crate) async fn ping_at(&self, link: &dyn Link, to: NodeId, address: &str) -> Result<()> {
        let answer =
            link.send(address, Envelope { to, ..Envelope::default() }.encode_to_vec().into()).await?;
        if Answer::decode(answer).map_err(garbled)?.is_misdirected {
            return Err(Error::Unavailable("another node answers there".into()));
        }
        Ok(())
    }

    async fn send(&self, to: NodeId, method: &str, body: Vec<u8>) -> Result<Bytes, LinkError> {
        let view = self.view();
        let envelope =
            Envelope { to, shard_map_version: view.version, method: method.into(), body: body.into() };
        let answer = match (&self.membership, view.shard_map.node(to)) {
            _ if to == self.id() => self.open(envelope).await,
            (Some(membership), Some(node)) => {
                let sending = membership.link.send(&node.address, envelope.encode_to_vec().into());
                let answer = tokio::select! {
                    biased;
                    answer = sending => answer?,
                    () = async {
                        view.node_signals[&to].gone.cancelled().await;
                        sleep(LAST_WORDS).await;
                    } => return Err(LinkError::Unanswered("a node died during the call".into())),
                };
                Answer::decode(answer).map_err(|error| LinkError::Unanswered(garbled(error).to_string()))?
            }
            _ => return Err(LinkError::NotSent("the node has left".into())),
        };
        match answer {
            Answer { is_misdirected: true, .. } => Err(LinkError::NotSent("its slots are moving".into())),
            Answer { error: Some(error), .. } => Err(LinkError::Unanswered(error)),
            Answer { body, .. } => Ok(body),
        }
    }

    /// Answers what came over the link.
    pub async fn answer(&self, request: Bytes) -> Bytes {
        let answer = match Envelope::decode(request) {
            Ok(envelope) => self.open(envelope).await,
            Err(error) => Answer { error: Some(garbled(error).to_string()), ..Answer::default() },
        };
        answer.encode_to_vec().into()
    }

    async fn open(&self, Envelope { to, shard_map_version, method, body }: Envelope) -> Answer {
        let misdirected = || Answer { is_misdirected: true, ..Answer::default() };
        if to != self.id() || self.catch_up(shard_map_version).await.is_err() {
            return misdirected();
        }
        let work = self.handlers.read().get(method.as_str()).map(|handler| handler(body));
        let result = match work {
            Some(work) => work.await,
            None if method.is_empty() => Ok(Bytes::new()),
            None => Err(Error::Unavailable(format!("a node of an older release does not know {method}"))),
        };
        match result {
            Ok(body) => Answer { body, ..Answer::default() },
            Err(Error::NotOwner(_)) => misdirected(),
            Err(error) => Answer { error: Some(error.to_string()), ..Answer::default() },
        }
    }
}

impl From<LinkError> for Error {
    fn from((LinkError::NotSent(cause) | LinkError::Unanswered(cause)): LinkError) -> Self {
        Self::Unavailable(cause)
    }
}
