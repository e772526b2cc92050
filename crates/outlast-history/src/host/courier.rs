//! Carries what a machine has durably decided to send: at least once, and never in the sender's turn.

use std::sync::Arc;
use std::time::Duration;

use outlast_core::{Address, Alias, Context, Key, NamespaceKey, Result};

use super::{Service, Turn};

/// Before the one attempt that a courier repeats by itself.
const RETRY: Duration = Duration::from_millis(50);

/// A service whose machines have mail. Such a machine must have a deadline: after a crash or a delivery that
/// failed, its wake leads to [`Courier::send_mail`]. So mail that cannot be delivered waits in the store.
pub trait Courier: Service {
    type Letter: Send;
    type Answer: Send;

    /// The machine's key, if it has mail.
    fn sender(machine: &Self::Machine) -> Option<Key>;

    /// Hands in the answers, and takes the letters that are unanswered then.
    fn exchange(
        machine: &mut Self::Machine,
        cx: &Context,
        answers: Vec<(Self::Letter, Self::Answer)>,
    ) -> Vec<Self::Letter>;

    /// Leaves out the letters that must come again.
    fn deliver_all(
        self: &Arc<Self>,
        from: NamespaceKey,
        letters: Vec<Self::Letter>,
    ) -> impl Future<Output = Vec<(Self::Letter, Self::Answer)>> + Send;

    /// Sees to it that each machine with mail has a courier.
    fn send_mail(self: &Arc<Self>, turn: &mut Turn<Self>) {
        let senders: Vec<_> = turn.family.members().filter_map(|machine| Self::sender(machine)).collect();
        for key in senders {
            let (service, address) = (self.clone(), turn.address.clone());
            turn.after_commit(move || {
                if service.host().couriers.lock().insert(key) {
                    service.host().shared.spawn(carry(service.clone(), address, key));
                }
            });
        }
    }
}

/// What a courier has taken from its machine.
struct Mail<S: Courier> {
    letters: Vec<S::Letter>,
    /// Of the machine's namespace, if that can fail over.
    failover_version: Option<i64>,
}

/// The answers to a [`Mail`].
struct Replies<S: Courier> {
    answers: Vec<(S::Letter, S::Answer)>,
    failover_version: Option<i64>,
}

async fn carry<S: Courier>(service: Arc<S>, sender: Address, key: Key) {
    let (mut replies, mut has_failed) = (None, false);
    loop {
        replies = match collect(&service, &sender, key, replies).await {
            Ok(mail) if mail.letters.is_empty() => return,
            Ok(mail) => deliver(&service, sender.namespace, mail).await,
            Err(_) => None,
        };
        if replies.is_none() && has_failed {
            service.host().couriers.lock().remove(&key);
            return;
        }
        has_failed = replies.is_none();
        if has_failed {
            tokio::time::sleep(RETRY).await;
        }
    }
}

/// Gives nothing if no letter is answered. It stops when the namespace does, or a batch would take the targets
/// that it cannot reach for failures.
async fn deliver<S: Courier>(service: &Arc<S>, from: NamespaceKey, mail: Mail<S>) -> Option<Replies<S>> {
    let (shared, Mail { letters, failover_version }) = (&service.host().shared, mail);
    let has_stopped = shared.await_directory(|| shared.require_active(from).is_err());
    let answers = tokio::select! {
        biased;
        () = has_stopped, if failover_version.is_some() => return None,
        answers = service.deliver_all(from, letters) => answers,
    };
    (!answers.is_empty()).then_some(Replies { answers, failover_version })
}

/// With nothing to carry, the courier is dismissed.
async fn collect<S: Courier>(
    service: &Arc<S>,
    sender: &Address,
    key: Key,
    replies: Option<Replies<S>>,
) -> Result<Mail<S>> {
    let step = service.step(sender.namespace, &sender.name, Alias::Key(key), |turn| {
        let failover_version = turn.cx.namespace.replication.as_ref().map(|it| it.version);
        // After a failover and a failback, the other side may have moved the machine on.
        let replies = replies.filter(|it| it.failover_version.unwrap_or(0) == failover_version.unwrap_or(0));
        let answers = replies.map_or(Vec::new(), |it| it.answers);
        // Its wake calls another courier, wherever its namespace becomes active.
        let found = turn.family.found().filter(|_| !turn.rests);
        let letters = found.map_or(Vec::new(), |found| S::exchange(found, &turn.cx, answers));
        if letters.is_empty() {
            let service = service.clone();
            turn.after_commit(move || _ = service.host().couriers.lock().remove(&key));
        }
        Ok(Mail { letters, failover_version })
    });
    step.await
}
