//! Delivers the outboxes of runs, in order for each receiver.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use futures_util::{StreamExt, stream};
use outlast_cluster::Request;
use outlast_core::run::{Answer, Letter, Refusal, Run};
use outlast_core::{Context, Error, Excerpt, Key, NamespaceKey, Result};
use prost::Message;

use super::Workflows;
use super::relay::Content;
use crate::host::{Courier, Service};

const RECEIVERS_AT_ONCE: usize = 64;
/// Of all couriers together, the enclosures that are being read, and the large ones on their way.
pub(super) const ENCLOSURES_AT_ONCE: usize = 32;
const LARGE_BYTES: usize = 16 << 10;
/// Of the retries to one namespace, which is about 500. Any number of runs may fall due together.
const RETRIES_BYTES_MAX: usize = 16 << 20;

/// With where its enclosure is, until that has been read.
type Mail = (Letter, Option<Excerpt>);

impl Courier for Workflows {
    type Letter = Mail;
    type Answer = Answer;

    fn sender(run: &Run) -> Option<Key> {
        run.has_mail().then(|| run.key())
    }

    fn exchange(run: &mut Run, cx: &Context, answers: Vec<(Mail, Answer)>) -> Vec<Mail> {
        answers.into_iter().for_each(|((letter, _), answer)| run.acknowledge(cx, letter, answer));
        run.letters(cx).collect()
    }

    async fn deliver_all(self: &Arc<Self>, _: NamespaceKey, mail: Vec<Mail>) -> Vec<(Mail, Answer)> {
        let mut by_receiver = BTreeMap::<_, Vec<_>>::new();
        for mail in mail {
            let (namespace, workflow_id) = mail.0.receiver();
            by_receiver.entry((namespace.to_owned(), workflow_id.to_owned())).or_default().push(mail);
        }
        let rounds = stream::iter(by_receiver.into_values()).map(|mail| self.deliver_in_order(mail));
        let mut answers = rounds.buffer_unordered(RECEIVERS_AT_ONCE).concat().await;
        answers.sort_by_key(|((letter, _), _)| letter.id());
        answers
    }
}

impl Workflows {
    /// Stops at the first letter that must come again.
    async fn deliver_in_order(self: &Arc<Self>, mail: Vec<Mail>) -> Vec<(Mail, Answer)> {
        let retry = mail.first().filter(|(letter, _)| letter.is_retry);
        let permit =
            retry.map(|(letter, _)| self.retries.admit(letter.receiver().0.to_owned(), 0, RETRIES_BYTES_MAX));
        let mut answers = Vec::new();
        if let Some(None) = permit {
            return answers;
        }
        for (letter, source) in mail {
            let mut post = Post(letter);
            match self.deliver(&mut post, source).await {
                Ok(answer) => answers.push(((post.0, None), answer)),
                Err(error) => {
                    tracing::debug!(to = ?post.0.receiver(), %error, "a message will be sent again");
                    break;
                }
            }
        }
        answers
    }

    async fn deliver(self: &Arc<Self>, post: &mut Post, source: Option<Excerpt>) -> Result<Answer> {
        let mut large = None;
        if let Some(source) = source {
            let room = self.enclosures.acquire().await;
            post.0.enclosure = self.shared().read_event(&source).await?;
            large = (post.encoded_len() > LARGE_BYTES).then_some(room);
        }
        let peer = post.0.peer(&self.shared().directory()).map(str::to_owned);
        let refusal = match peer {
            None => self.shared().cluster.ask(self, post).await?,
            Some(peer) => {
                let content = Content::Letter(post.clone().into());
                post.0.discard_payloads();
                // The relay has a bound of its own, and a slow link must not hold up other letters.
                drop(large);
                Box::pin(self.relay(&peer, content)).await?.refusal
            }
        };
        post.0.discard_payloads();
        Ok(Refusal::try_from(refusal).map_or(Answer::Done, Answer::Refused))
    }
}

#[derive(Clone, PartialEq, Message)]
pub struct Post(#[prost(message, required, tag = 1)] Letter);

impl Request for Post {
    const METHOD: &str = "Post";
    type Service = Workflows;
    /// A [`Refusal`], or zero.
    type Reply = i32;

    async fn serve(&self, workflows: &Arc<Workflows>) -> Result<i32> {
        let mut letter = Cow::Borrowed(&self.0);
        // Out of touch, it might not know of a new namespace.
        workflows.shared().cluster.await_touch().await?;
        let Some(namespace) = letter.namespace(&workflows.shared().directory()) else {
            return Ok(Refusal::NoNamespace.into());
        };
        // What a standby answers may be out of date.
        workflows.shared().require_active(namespace)?;
        letter.require_same_failover(&workflows.shared().directory())?;
        if let Some(ending) = letter.ending() {
            let schedules = workflows.schedules.get().and_then(Weak::upgrade);
            let schedules = schedules.ok_or_else(|| Error::Unavailable("schedules are not served".into()))?;
            return schedules.take_ending(namespace, letter.receiver().1, ending).await.map(|()| 0);
        }
        loop {
            let ((_, workflow_id), alias) = (letter.receiver(), letter.alias());
            match workflows
                .step(namespace, workflow_id, alias, |turn| turn.family.deliver(&turn.cx, &letter))
                .await?
            {
                Answer::Forward(run_id) => letter.to_mut().forward(run_id),
                Answer::Refused(refusal) => return Ok(refusal.into()),
                Answer::Done => return Ok(0),
            }
        }
    }
}
