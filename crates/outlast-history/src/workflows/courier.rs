//! Delivers outboxes: at least once, in order for each receiver, and never in the sender's turn.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use outlast_core::run::{Answer, Letter};
use outlast_core::{Address, Alias, Key, Result};

use super::Workflows;
use crate::host::{Service, Turn};

const RECEIVERS_AT_ONCE: usize = 64;
const RETRY_FIRST: Duration = Duration::from_millis(20);
const RETRY_MAX: Duration = Duration::from_secs(5);

impl Workflows {
    /// Sees to it that each run with mail has a courier. After a crash, a wake leads here.
    pub(super) fn send_mail(self: &Arc<Self>, turn: &mut Turn<Self>) {
        let senders: Vec<_> =
            turn.family.members().filter(|run| run.has_mail()).map(|run| run.key()).collect();
        for key in senders {
            let (workflows, address) = (self.clone(), turn.address.clone());
            turn.after_commit(move || {
                if workflows.couriers.lock().insert(key) {
                    workflows.shared().spawn(workflows.clone().carry(address, key));
                }
            });
        }
    }

    async fn carry(self: Arc<Self>, sender: Address, key: Key) {
        let (mut answers, mut pause) = (Vec::new(), RETRY_FIRST);
        loop {
            let has_failed = match self.collect(&sender, key, std::mem::take(&mut answers)).await {
                Ok(letters) if letters.is_empty() => return,
                Ok(letters) => {
                    answers = self.deliver_all(letters).await;
                    answers.is_empty()
                }
                Err(_) => true,
            };
            if has_failed {
                tokio::time::sleep(pause).await;
            }
            pause = if has_failed { (pause * 2).min(RETRY_MAX) } else { RETRY_FIRST };
        }
    }

    /// Hands in the answers, and takes what is in the outbox then. With nothing, the courier is dismissed.
    async fn collect(
        self: &Arc<Self>,
        sender: &Address,
        key: Key,
        answers: Vec<(Letter, Answer)>,
    ) -> Result<Vec<Letter>> {
        self.step(sender.namespace, &sender.name, Alias::Key(key), |turn| {
            let mut letters = Vec::new();
            if let Some(run) = turn.family.found() {
                answers.into_iter().for_each(|(letter, answer)| run.acknowledge(&turn.cx, letter, answer));
                letters.extend(run.letters(&turn.cx));
            }
            if letters.is_empty() {
                let workflows = self.clone();
                turn.after_commit(move || _ = workflows.couriers.lock().remove(&key));
            }
            Ok(letters)
        })
        .await
    }

    async fn deliver_all(self: &Arc<Self>, letters: Vec<Letter>) -> Vec<(Letter, Answer)> {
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
