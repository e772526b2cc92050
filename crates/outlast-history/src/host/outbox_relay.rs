//! Carries what an entity has durably decided to send: at least once, and never in the sender's turn.

use std::sync::Arc;
use std::time::Duration;

use outlast_core::{Context, EntityId, NamespaceKey, Result, RowId, Selector};

use super::{Service, Transaction};

/// Before the one attempt that an outbox relay repeats by itself.
const RETRY: Duration = Duration::from_millis(50);

/// A service whose entities have mail. Such an entity must have a deadline: after a crash or a delivery that
/// failed, its wake leads to [`OutboxRelay::send_pending_messages`]. So mail that cannot be delivered waits in the store.
pub trait OutboxRelay: Service {
    type Message: Send;
    type Answer: Send;

    /// The entity's key, if it has mail.
    fn sender(entity: &Self::Entity) -> Option<RowId>;

    /// Hands in the answers, and takes the messages that are unanswered then.
    fn exchange(
        entity: &mut Self::Entity,
        cx: &Context,
        answers: Vec<(Self::Message, Self::Answer)>,
    ) -> Vec<Self::Message>;

    /// Leaves out the messages that must come again.
    fn deliver_all(
        self: &Arc<Self>,
        from: NamespaceKey,
        messages: Vec<Self::Message>,
    ) -> impl Future<Output = Vec<(Self::Message, Self::Answer)>> + Send;

    /// Sees to it that each entity with mail has an outbox relay.
    fn send_pending_messages(self: &Arc<Self>, tx: &mut Transaction<Self>) {
        let senders: Vec<_> = tx.execution.members().filter_map(|entity| Self::sender(entity)).collect();
        for row_id in senders {
            let (service, entity_id) = (self.clone(), tx.entity_id.clone());
            tx.after_commit(move || {
                if service.host().outbox_relays.lock().insert(row_id) {
                    service.host().shared.spawn(carry(service.clone(), entity_id, row_id));
                }
            });
        }
    }
}

/// What an outbox relay has taken from its entity.
struct PendingMessages<S: OutboxRelay> {
    messages: Vec<S::Message>,
    /// Of the entity's namespace, if that can fail over.
    failover_version: Option<i64>,
}

/// The answers to a [`PendingMessages`].
struct Replies<S: OutboxRelay> {
    answers: Vec<(S::Message, S::Answer)>,
    failover_version: Option<i64>,
}

async fn carry<S: OutboxRelay>(service: Arc<S>, sender: EntityId, row_id: RowId) {
    let (mut replies, mut has_failed) = (None, false);
    loop {
        replies = match collect(&service, &sender, row_id, replies).await {
            Ok(pending) if pending.messages.is_empty() => return,
            Ok(pending) => deliver(&service, sender.namespace, pending).await,
            Err(_) => None,
        };
        if replies.is_none() && has_failed {
            service.host().outbox_relays.lock().remove(&row_id);
            return;
        }
        has_failed = replies.is_none();
        if has_failed {
            tokio::time::sleep(RETRY).await;
        }
    }
}

/// Gives nothing if no message is answered. It stops when the namespace does, or a batch would take the targets
/// that it cannot reach for failures.
async fn deliver<S: OutboxRelay>(
    service: &Arc<S>,
    from: NamespaceKey,
    pending: PendingMessages<S>,
) -> Option<Replies<S>> {
    let (shared, PendingMessages { messages, failover_version }) = (&service.host().shared, pending);
    let has_stopped = shared.await_registry(|| shared.require_active(from).is_err());
    let answers = tokio::select! {
        biased;
        () = has_stopped, if failover_version.is_some() => return None,
        answers = service.deliver_all(from, messages) => answers,
    };
    (!answers.is_empty()).then_some(Replies { answers, failover_version })
}

/// With nothing to carry, the outbox relay is dismissed.
async fn collect<S: OutboxRelay>(
    service: &Arc<S>,
    sender: &EntityId,
    row_id: RowId,
    replies: Option<Replies<S>>,
) -> Result<PendingMessages<S>> {
    let step = service.step(sender.namespace, &sender.name, Selector::RowId(row_id), |tx| {
        let failover_version = tx.cx.namespace.replication.as_ref().map(|it| it.version);
        // After a failover and a failback, the other side may have moved the entity on.
        let replies = replies.filter(|it| it.failover_version.unwrap_or(0) == failover_version.unwrap_or(0));
        let answers = replies.map_or(Vec::new(), |it| it.answers);
        // Its wake calls another outbox relay, wherever its namespace becomes active.
        let found = tx.execution.found().filter(|_| !tx.is_inactive);
        let messages = found.map_or(Vec::new(), |found| S::exchange(found, &tx.cx, answers));
        if messages.is_empty() {
            let service = service.clone();
            tx.after_commit(move || _ = service.host().outbox_relays.lock().remove(&row_id));
        }
        Ok(PendingMessages { messages, failover_version })
    });
    step.await
}
