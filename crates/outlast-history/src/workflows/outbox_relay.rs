//! Delivers the outboxes of runs, in order for each receiver.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::{StreamExt, stream};
use outlast_cluster::{Request, Routed};
use outlast_core::run::{Answer, Ending, OutboxMessage, Refusal, Run};
use outlast_core::{Context, Error, HistorySlice, NamespaceKey, Result, Role, RowId, Shard};
use prost::Message;

use super::Workflows;
use crate::host::{OutboxRelay, Service};
use crate::schema::relay_request::Content;
use crate::schema::{RelayedMessage, SendMessage};

const RECEIVERS_AT_ONCE: usize = 64;
/// Of all outbox relays together, the source events that are being read, and the large ones on their way.
pub(super) const SOURCE_EVENTS_AT_ONCE: usize = 32;
const LARGE_BYTES: usize = 16 << 10;
/// Leaves room for about 500 retries to one namespace. Any number of runs may fall due together.
const RETRIES_BYTES_MAX: usize = 16 << 20;
/// No [`Refusal`] has this number.
const DELIVERED: i32 = 0;

/// Hears that a workflow which a schedule started has ended.
#[async_trait]
pub trait EndingListener: Send + Sync {
    async fn take_ending(
        self: Arc<Self>,
        namespace: NamespaceKey,
        schedule_id: &str,
        ending: Ending,
    ) -> Result<()>;
}

pub struct PendingMessage {
    message: OutboxMessage,
    /// Where the event with the message's payloads is, until that has been read.
    source: Option<HistorySlice>,
}

impl OutboxRelay for Workflows {
    type Message = PendingMessage;
    type Answer = Answer;

    fn sender(run: &Run) -> Option<RowId> {
        run.has_pending_messages().then(|| run.row_id())
    }

    fn exchange(run: &mut Run, cx: &Context, answers: Vec<(PendingMessage, Answer)>) -> Vec<PendingMessage> {
        for (pending, answer) in answers {
            run.acknowledge(cx, pending.message, answer);
        }
        run.messages(cx).map(|(message, source)| PendingMessage { message, source }).collect()
    }

    async fn deliver_all(
        self: &Arc<Self>,
        _: NamespaceKey,
        all_pending: Vec<PendingMessage>,
    ) -> Vec<(PendingMessage, Answer)> {
        let mut by_receiver = BTreeMap::<_, Vec<_>>::new();
        for pending in all_pending {
            let (namespace, workflow_id) = pending.message.receiver();
            by_receiver.entry((namespace.to_owned(), workflow_id.to_owned())).or_default().push(pending);
        }
        let rounds = stream::iter(by_receiver.into_values()).map(|pending| self.deliver_in_order(pending));
        let mut answers = rounds.buffer_unordered(RECEIVERS_AT_ONCE).concat().await;
        answers.sort_by_key(|(pending, _)| pending.message.id());
        answers
    }
}

impl Workflows {
    /// The messages have one receiver. Stops at the first that must be sent again.
    async fn deliver_in_order(
        self: &Arc<Self>,
        pending: Vec<PendingMessage>,
    ) -> Vec<(PendingMessage, Answer)> {
        let mut answers = Vec::new();
        let _retry_permit = match pending.first() {
            Some(first) if first.message.is_retry => {
                let (namespace, _) = first.message.receiver();
                let Some(permit) = self.retries.admit(namespace.to_owned(), 0, RETRIES_BYTES_MAX) else {
                    return answers;
                };
                Some(permit)
            }
            _ => None,
        };
        for PendingMessage { message, source } in pending {
            let mut request = SendMessage { message };
            match self.deliver(&mut request, source).await {
                Ok(answer) => {
                    answers.push((PendingMessage { message: request.message, source: None }, answer))
                }
                Err(error) => {
                    tracing::debug!(to = ?request.message.receiver(), %error, "a message will be sent again");
                    break;
                }
            }
        }
        answers
    }

    async fn deliver(
        self: &Arc<Self>,
        request: &mut SendMessage,
        source: Option<HistorySlice>,
    ) -> Result<Answer> {
        let node = self.node();
        let mut large_event_permit = None;
        if let Some(source) = source {
            let permit = self.source_events.acquire().await;
            request.message.source_event = node.histories.read_event(&source).await?;
            large_event_permit = (request.encoded_len() > LARGE_BYTES).then_some(permit);
        }
        let peer = request.message.peer(&node.registry.snapshot()).map(str::to_owned);
        let refusal = match peer {
            None => node.cluster.ask(self, request).await?,
            Some(peer) => {
                let content = Content::Message(Box::new(RelayedMessage { message: request.message.clone() }));
                request.message.discard_payloads();
                // The relay has a bound of its own, and a slow link must not hold up other messages.
                drop(large_event_permit);
                Box::pin(self.relay.send(&peer, content)).await?.refusal
            }
        };
        request.message.discard_payloads();
        Ok(Refusal::try_from(refusal).map_or(Answer::Done, Answer::Refused))
    }
}

impl Routed for SendMessage {
    fn shard(&self) -> Shard {
        let (_, name) = self.message.receiver();
        let is_for_schedule = self.message.ending().is_some();
        if is_for_schedule { Role::Worker.shard_of(name) } else { Role::History.shard_of(name) }
    }
}

impl Request for SendMessage {
    const METHOD: &str = "SendMessage";
    type Service = Workflows;
    /// A [`Refusal`], or [`DELIVERED`].
    type Reply = i32;

    async fn serve(&self, workflows: &Arc<Workflows>) -> Result<i32> {
        let node = workflows.node();
        let mut message = Cow::Borrowed(&self.message);
        // Out of touch, this node might not know of a new namespace.
        node.cluster.await_touch().await?;
        let Some(namespace) = message.namespace(&node.registry.snapshot()) else {
            return Ok(Refusal::NoNamespace.into());
        };
        // What a standby answers may be out of date.
        node.registry.require_active(namespace)?;
        message.require_same_failover(&node.registry.snapshot())?;
        if let Some(ending) = message.ending() {
            let schedules = workflows.schedules.upgrade();
            let schedules = schedules.ok_or_else(|| Error::Unavailable("schedules are not served".into()))?;
            let (_, schedule_id) = message.receiver();
            schedules.take_ending(namespace, schedule_id, ending).await?;
            return Ok(DELIVERED);
        }
        loop {
            let (_, workflow_id) = message.receiver();
            let step = workflows.step(namespace, workflow_id, message.selector(), |tx| {
                tx.execution.deliver(&tx.cx, &message)
            });
            match step.await? {
                Answer::Forward(run_id) => message.to_mut().forward(run_id),
                Answer::Refused(refusal) => return Ok(refusal.into()),
                Answer::Done => return Ok(DELIVERED),
            }
        }
    }
}
