//! Delivers the outboxes of runs, in order for each receiver.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use futures_util::{StreamExt, stream};
use outlast_cluster::Request;
use outlast_core::run::{Answer, OutboxMessage, Refusal, Run};
use outlast_core::{Context, Error, HistorySlice, NamespaceKey, Result, RowId};
use prost::Message;

use super::Workflows;
use super::relay::Content;
use crate::host::{OutboxRelay, Service};

const RECEIVERS_AT_ONCE: usize = 64;
/// Of all outbox relays together, the source events that are being read, and the large ones on their way.
pub(super) const SOURCE_EVENTS_AT_ONCE: usize = 32;
const LARGE_BYTES: usize = 16 << 10;
/// Of the retries to one namespace, which is about 500. Any number of runs may fall due together.
const RETRIES_BYTES_MAX: usize = 16 << 20;

/// With where its source event is, until that has been read.
type PendingMessage = (OutboxMessage, Option<HistorySlice>);

impl OutboxRelay for Workflows {
    type Message = PendingMessage;
    type Answer = Answer;

    fn sender(run: &Run) -> Option<RowId> {
        run.has_pending_messages().then(|| run.row_id())
    }

    fn exchange(run: &mut Run, cx: &Context, answers: Vec<(PendingMessage, Answer)>) -> Vec<PendingMessage> {
        answers.into_iter().for_each(|((message, _), answer)| run.acknowledge(cx, message, answer));
        run.messages(cx).collect()
    }

    async fn deliver_all(
        self: &Arc<Self>,
        _: NamespaceKey,
        pending: Vec<PendingMessage>,
    ) -> Vec<(PendingMessage, Answer)> {
        let mut by_receiver = BTreeMap::<_, Vec<_>>::new();
        for pending in pending {
            let (namespace, workflow_id) = pending.0.receiver();
            by_receiver.entry((namespace.to_owned(), workflow_id.to_owned())).or_default().push(pending);
        }
        let rounds = stream::iter(by_receiver.into_values()).map(|pending| self.deliver_in_order(pending));
        let mut answers = rounds.buffer_unordered(RECEIVERS_AT_ONCE).concat().await;
        answers.sort_by_key(|((message, _), _)| message.id());
        answers
    }
}

impl Workflows {
    /// Stops at the first message that must come again.
    async fn deliver_in_order(
        self: &Arc<Self>,
        pending: Vec<PendingMessage>,
    ) -> Vec<(PendingMessage, Answer)> {
        let retry = pending.first().filter(|(message, _)| message.is_retry);
        let permit = retry
            .map(|(message, _)| self.retries.admit(message.receiver().0.to_owned(), 0, RETRIES_BYTES_MAX));
        let mut answers = Vec::new();
        if let Some(None) = permit {
            return answers;
        }
        for (message, source) in pending {
            let mut request = SendMessage(message);
            match self.deliver(&mut request, source).await {
                Ok(answer) => answers.push(((request.0, None), answer)),
                Err(error) => {
                    tracing::debug!(to = ?request.0.receiver(), %error, "a message will be sent again");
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
        let mut large = None;
        if let Some(source) = source {
            let room = self.source_events.acquire().await;
            request.0.source_event = self.shared().read_event(&source).await?;
            large = (request.encoded_len() > LARGE_BYTES).then_some(room);
        }
        let peer = request.0.peer(&self.shared().registry()).map(str::to_owned);
        let refusal = match peer {
            None => self.shared().cluster.ask(self, request).await?,
            Some(peer) => {
                let content = Content::Message(request.clone().into());
                request.0.discard_payloads();
                // The relay has a bound of its own, and a slow link must not hold up other messages.
                drop(large);
                Box::pin(self.relay(&peer, content)).await?.refusal
            }
        };
        request.0.discard_payloads();
        Ok(Refusal::try_from(refusal).map_or(Answer::Done, Answer::Refused))
    }
}

#[derive(Clone, PartialEq, Message)]
pub struct SendMessage(#[prost(message, required, tag = 1)] OutboxMessage);

impl Request for SendMessage {
    const METHOD: &str = "Post";
    type Service = Workflows;
    /// A [`Refusal`], or zero.
    type Reply = i32;

    async fn serve(&self, workflows: &Arc<Workflows>) -> Result<i32> {
        let mut message = Cow::Borrowed(&self.0);
        // Out of touch, it might not know of a new namespace.
        workflows.shared().cluster.await_touch().await?;
        let Some(namespace) = message.namespace(&workflows.shared().registry()) else {
            return Ok(Refusal::NoNamespace.into());
        };
        // What a standby answers may be out of date.
        workflows.shared().require_active(namespace)?;
        message.require_same_failover(&workflows.shared().registry())?;
        if let Some(ending) = message.ending() {
            let schedules = workflows.schedules.get().and_then(Weak::upgrade);
            let schedules = schedules.ok_or_else(|| Error::Unavailable("schedules are not served".into()))?;
            return schedules.take_ending(namespace, message.receiver().1, ending).await.map(|()| 0);
        }
        loop {
            let ((_, workflow_id), selector) = (message.receiver(), message.selector());
            match workflows
                .step(namespace, workflow_id, selector, |tx| tx.execution.deliver(&tx.cx, &message))
                .await?
            {
                Answer::Forward(run_id) => message.to_mut().forward(run_id),
                Answer::Refused(refusal) => return Ok(refusal.into()),
                Answer::Done => return Ok(0),
            }
        }
    }
}
