//! Delivers what an entity has durably decided to send: at least once, and never under the sender's lock.

use std::sync::Arc;
use std::time::Duration;

use outlast_cluster::NodeId;
use outlast_core::{Context, EntityId, NamespaceKey, Result, RowId, Selector};

use super::{Service, Transaction};

/// Before the one attempt that a relay repeats by itself.
const RETRY: Duration = Duration::from_millis(50);

/// A service whose entities have an outbox.
///
/// An entity with messages must have a deadline: after a crash or a delivery that failed, its wake leads to
/// [`OutboxRelay::send_pending_messages`]. So a message that cannot be delivered waits in the store.
pub trait OutboxRelay: Service {
    type Message: Send;
    type Answer: Send;

    /// The entity's row id, if it has messages to send.
    fn sender(entity: &Self::Entity) -> Option<RowId>;

    /// Hands in the answers, and takes the messages that are unanswered then.
    fn exchange(
        entity: &mut Self::Entity,
        cx: &Context,
        answers: Vec<(Self::Message, Self::Answer)>,
    ) -> Vec<Self::Message>;

    /// Leaves out the messages that must be sent again.
    fn deliver_all(
        self: &Arc<Self>,
        from: NamespaceKey,
        messages: Vec<Self::Message>,
    ) -> impl Future<Output = Vec<(Self::Message, Self::Answer)>> + Send;

    /// Sees to it that each entity with messages has a relay running.
    fn send_pending_messages(self: &Arc<Self>, tx: &mut Transaction<Self>) {
        let senders: Vec<_> = tx.execution.members().filter_map(|entity| Self::sender(entity)).collect();
        for row_id in senders {
            let (service, entity_id) = (self.clone(), tx.entity_id.clone());
            tx.after_commit(move || {
                let is_first = service.host().outbox_relays.lock().insert(row_id);
                if is_first {
                    service.node().supervisor.spawn(relay(service.clone(), entity_id, row_id));
                }
            });
        }
    }
}

/// What a relay has taken from its entity.
struct PendingMessages<S: OutboxRelay> {
    messages: Vec<S::Message>,
    /// Of the entity's namespace, if that can fail over.
    failover_version: Option<i64>,
    lease: NodeId,
}

/// The answers to some [`PendingMessages`].
struct Replies<S: OutboxRelay> {
    answers: Vec<(S::Message, S::Answer)>,
    failover_version: Option<i64>,
    lease: NodeId,
}

/// Ends when the outbox is empty, or after two rounds in a row with no answer.
async fn relay<S: OutboxRelay>(service: Arc<S>, sender: EntityId, row_id: RowId) {
    let mut replies = None;
    let mut has_last_round_failed = false;
    loop {
        replies = match exchange(&service, &sender, row_id, replies).await {
            Ok(pending) if pending.messages.is_empty() => return,
            Ok(pending) => deliver(&service, sender.namespace, pending).await,
            Err(_) => None,
        };
        if replies.is_some() {
            has_last_round_failed = false;
        } else if has_last_round_failed {
            return end_relay(&*service, row_id);
        } else {
            has_last_round_failed = true;
            tokio::time::sleep(RETRY).await;
        }
    }
}

fn end_relay(service: &impl Service, row_id: RowId) {
    service.host().outbox_relays.lock().remove(&row_id);
}

/// Gives nothing if no message is answered.
async fn deliver<S: OutboxRelay>(
    service: &Arc<S>,
    from: NamespaceKey,
    pending: PendingMessages<S>,
) -> Option<Replies<S>> {
    let PendingMessages { messages, failover_version, lease } = pending;
    let registry = &service.node().registry;
    // Delivery stops with the namespace, or a batch would count the targets that it cannot reach as failures.
    let is_no_longer_active = registry.wait_until(|| registry.require_active(from).is_err());
    let answers = tokio::select! {
        biased;
        () = is_no_longer_active, if failover_version.is_some() => return None,
        answers = service.deliver_all(from, messages) => answers,
    };
    (!answers.is_empty()).then_some(Replies { answers, failover_version, lease })
}

/// A step that hands in the replies, and takes the next messages. If there are none, it ends the relay.
async fn exchange<S: OutboxRelay>(
    service: &Arc<S>,
    sender: &EntityId,
    row_id: RowId,
    replies: Option<Replies<S>>,
) -> Result<PendingMessages<S>> {
    let step = service.step(sender.namespace, &sender.name, Selector::RowId(row_id), |tx| {
        let failover_version = tx.cx.namespace.replication.as_ref().map(|replication| replication.version);
        let lease = service.node().cluster.id();
        let answers = match replies {
            // A new lease may be on a database that has lost what the receivers did.
            Some(replies) if replies.lease != lease => Vec::new(),
            Some(replies) if replies.failover_version.unwrap_or(0) == failover_version.unwrap_or(0) => {
                replies.answers
            }
            // After a failover and a failback, the other cluster may have moved the entity on.
            _ => Vec::new(),
        };
        let is_active = tx.is_active();
        let messages = match tx.execution.found() {
            Some(entity) if is_active => S::exchange(entity, &tx.cx, answers),
            // The entity's wake starts another relay, wherever its namespace becomes active.
            _ => Vec::new(),
        };
        if messages.is_empty() {
            let service = service.clone();
            tx.after_commit(move || end_relay(&*service, row_id));
        }
        Ok(PendingMessages { messages, failover_version, lease })
    });
    step.await
}
