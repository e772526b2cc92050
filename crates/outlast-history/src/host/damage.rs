//! Deletes an entity whose state cannot be read, and so can take no step.

use outlast_core::{Context, Projection, Result, Selector, State, Tombstone};
use outlast_store::{Deletion, Edit, ReplicationTask};

use super::RawLock;
use super::saving::tell_queues;
use crate::node::Action;

impl RawLock {
    /// Deletes the entity that `selector` names, if its state cannot be read. Returns whether it did. Its parent,
    /// children and callbacks are not told, since only its state names them.
    pub async fn delete_damaged(&self, selector: &Selector) -> Result<bool> {
        let (node, entity_id) = (&self.node, &self.entity_id);
        let permits_of = |kind, state: &[u8]| Some(Projection::of(kind, state).ok()?.permits);
        let deletion = node.store.deletion_of_damaged(entity_id, selector, permits_of).await?;
        let Some(Deletion { id, was_current, mut edit, guards }) = deletion else {
            let is_only_in_quarantine = node.store.is_only_in_quarantine(entity_id).await?;
            return Ok(is_only_in_quarantine && node.store.discard_quarantine(entity_id).await?);
        };
        node.row_ids.top_up().await?;
        node.cluster.require(entity_id.shard())?;

        let (limits, registry) = (node.limits.clone(), node.registry.snapshot());
        let cx = Context::new(node.world.now(), node.world.entropy(), limits, registry, entity_id.namespace);
        let mut actions = Vec::new();
        let mut tombstone = None;
        if !node.registry.is_inactive(&cx.namespace) {
            actions.extend(
                edit.change.as_ref().and_then(|change| tell_queues(node, entity_id, edit.row_id, change)),
            );
            if cx.namespace.replicated().is_some() {
                edit.replication_task = Some(Box::new(ReplicationTask {
                    at: cx.now,
                    row_id: edit.row_id.0,
                    version: edit.version,
                    kind: entity_id.kind.0.into(),
                    name: entity_id.name.clone(),
                    id: id.clone(),
                }));
            }
            // Only a kind that has ids has past entities.
            if was_current && !id.is_empty() {
                tombstone =
                    Tombstone::of_damaged(&cx, id.clone()).map(|it| self.creation_of(&it, &mut actions));
            }
        }
        let write = self.stream.write(entity_id, [edit].into_iter().chain(tombstone).chain(guards).collect());
        let (receipt, namespace) = (node.committer.submit(&self.stream, write, actions), cx.namespace);
        receipt.wait().await?;
        if was_current {
            // Not before, or the entity would go on from an earlier state.
            node.store.discard_quarantine(entity_id).await?;
        }
        tracing::warn!(namespace = ?namespace.name(), run_id = ?id, "deleted the damaged {entity_id}");
        Ok(true)
    }

    fn creation_of(&self, tombstone: &Tombstone, actions: &mut Vec<Action>) -> Edit {
        let (row_id, wake_at) = (self.node.row_ids.take(), Some(tombstone.expires_at));
        let (timers, entity_id) = (self.node.timers.clone(), self.entity_id.clone());
        actions.push(Box::new(move || timers.set(row_id, entity_id, wake_at)));
        let change = Some(State::Whole(tombstone.to_state()).into());
        Edit { row_id, change, wake_at: Some(wake_at), ..Edit::default() }
    }
}
