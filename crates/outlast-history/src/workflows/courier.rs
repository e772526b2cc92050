//! Delivers the outboxes of runs, in order for each receiver.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use futures_util::{StreamExt, stream};
use outlast_core::run::{Answer, Letter, Run};
use outlast_core::{Context, Error, Key, NamespaceKey, Result};

use super::Workflows;
use crate::host::{Courier, Service};

const RECEIVERS_AT_ONCE: usize = 64;

impl Courier for Workflows {
    type Letter = Letter;
    type Answer = Answer;

    fn sender(run: &Run) -> Option<Key> {
        run.has_mail().then(|| run.key())
    }

    fn exchange(run: &mut Run, cx: &Context, answers: Vec<(Letter, Answer)>) -> Vec<Letter> {
        answers.into_iter().for_each(|(letter, answer)| run.acknowledge(cx, letter, answer));
        run.letters(cx).collect()
    }

    async fn deliver_all(self: &Arc<Self>, _: NamespaceKey, letters: Vec<Letter>) -> Vec<(Letter, Answer)> {
        let mut by_receiver = BTreeMap::<_, Vec<_>>::new();
        for letter in letters {
            let (namespace, workflow_id) = letter.receiver();
            by_receiver.entry((namespace.to_owned(), workflow_id.to_owned())).or_default().push(letter);
        }
        let rounds = stream::iter(by_receiver.into_values()).map(|letters| self.deliver_in_order(letters));
        let mut answers = rounds.buffer_unordered(RECEIVERS_AT_ONCE).concat().await;
        answers.sort_by_key(|(letter, _)| letter.id());
        answers
    }
}

impl Workflows {
    /// Stops at the first letter that must come again.
    async fn deliver_in_order(self: &Arc<Self>, letters: Vec<Letter>) -> Vec<(Letter, Answer)> {
        let mut answers = Vec::new();
        for mut letter in letters {
            match self.deliver(&mut letter).await {
                Ok(answer) => answers.push((letter, answer)),
                Err(error) => {
                    tracing::debug!(to = ?letter.receiver(), %error, "a message will be sent again");
                    break;
                }
            }
        }
        answers
    }

    async fn deliver(self: &Arc<Self>, letter: &mut Letter) -> Result<Answer> {
        if let Some(source) = letter.source.take() {
            letter.enclose(self.shared().read_event(&source).await?);
        }
        let Some(namespace) = letter.namespace(&self.shared().directory()) else {
            return Ok(Answer::NO_NAMESPACE);
        };
        if let Some(ending) = letter.ending() {
            let schedules = self.schedules.get().and_then(Weak::upgrade);
            let schedules = schedules.ok_or_else(|| Error::Unavailable("schedules are not served".into()))?;
            return schedules
                .take_ending(namespace, letter.receiver().1, ending)
                .await
                .map(|()| Answer::Done);
        }
        loop {
            let (_, workflow_id) = letter.receiver();
            match self
                .step(namespace, workflow_id, letter.alias(), |turn| turn.family.deliver(&turn.cx, letter))
                .await?
            {
                Answer::Forward(run_id) => letter.forward(run_id),
                answer => {
                    letter.discard_payloads();
                    return Ok(answer);
                }
            }
        }
    }
}
