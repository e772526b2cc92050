//! Carries what a machine has durably decided to send: at least once, and never in the sender's turn.

use std::sync::Arc;
use std::time::Duration;

use outlast_core::{Address, Alias, Context, Error, Key, NamespaceKey, Result};

use super::{Service, Turn};

const RETRY_FIRST: Duration = Duration::from_millis(20);
const RETRY_MAX: Duration = Duration::from_secs(5);

/// A service whose machines have mail. Such a machine must have a deadline: after a crash, its
/// wake leads to [`Courier::send_mail`].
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

async fn carry<S: Courier>(service: Arc<S>, sender: Address, key: Key) {
    let (mut answers, mut pause) = (Vec::new(), RETRY_FIRST);
    loop {
        let has_failed = match collect(&service, &sender, key, std::mem::take(&mut answers)).await {
            Ok(letters) if letters.is_empty() => return,
            Ok(letters) => {
                answers = service.deliver_all(sender.namespace, letters).await;
                answers.is_empty()
            }
            // The new owner sends another courier when the machine wakes.
            Err(Error::Elsewhere(_)) if !service.host().shared.cluster.holds(sender.slot()) => {
                service.host().couriers.lock().remove(&key);
                return;
            }
            Err(_) => true,
        };
        if has_failed {
            tokio::time::sleep(pause).await;
        }
        pause = if has_failed { (pause * 2).min(RETRY_MAX) } else { RETRY_FIRST };
    }
}

/// With nothing to carry, the courier is dismissed.
async fn collect<S: Courier>(
    service: &Arc<S>,
    sender: &Address,
    key: Key,
    answers: Vec<(S::Letter, S::Answer)>,
) -> Result<Vec<S::Letter>> {
    let step = service.step(sender.namespace, &sender.name, Alias::Key(key), |turn| {
        // Its wake calls another courier, wherever its namespace becomes active.
        let found = turn.family.found().filter(|_| !turn.rests);
        let letters = found.map_or(Vec::new(), |found| S::exchange(found, &turn.cx, answers));
        if letters.is_empty() {
            let service = service.clone();
            turn.after_commit(move || _ = service.host().couriers.lock().remove(&key));
        }
        Ok(letters)
    });
    step.await
}
