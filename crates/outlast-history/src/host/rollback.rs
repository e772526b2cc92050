//! Sets the guard against workers that are ahead of the store, on every namespace. No node may have a shard.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use outlast_cluster::{NodeId, Rollback};
use outlast_core::namespace::{Copied, Registration};
use outlast_core::{Context, Entity, EntityId, NamespaceKey, Result, RowId, Selector, Time};
use outlast_store::{Edit, EntityRef, Store, Write};

use super::Shared;

impl Shared {
    pub(super) async fn guard_namespaces(&self, rollback: Rollback) -> Result<()> {
        let writes = guards(&*self.store, rollback, self.world.now(), self.world.entropy()).await?;
        let commits = writes.into_iter().map(|write| {
            let stream = Arc::new(self.committer.new_stream());
            self.committer.submit(&stream, Some(Write { stream: stream.id, ..write }), Vec::new()).wait()
        });
        join_all(commits).await.into_iter().collect()
    }
}

/// For a store that other tools than `outlast copy` have restored. A database's nodes may be running.
pub async fn mark_restored(store: &dyn Store, now: Time, entropy: u128) -> Result<()> {
    if let Some(leases) = store.leases() {
        return outlast_cluster::report_restore(leases, entropy as NodeId & NodeId::MAX).await;
    }
    let results = store.commit(guards(store, Rollback::Restore, now, entropy).await?).await;
    results.into_iter().collect::<Result<(), _>>()?;
    Ok(store.accept_restore().await?)
}

async fn guards(store: &dyn Store, rollback: Rollback, now: Time, entropy: u128) -> Result<Vec<Write>> {
    // The nodes have discarded their keys, so a run that starts from now on has a higher one.
    let row_ids_end = store.reserve_row_ids().await?.start;
    let mut registrations = Vec::new();
    for EntityRef { entity_id, row_id, .. } in
        store.entity_refs(NamespaceKey::ROOT, i32::MAX as usize).await?
    {
        if entity_id.kind == Registration::KIND
            && let Some(record) = store.load(&entity_id, &Selector::RowId(row_id)).await?
        {
            registrations.push((entity_id, row_id, record.version, Registration::restore(&record.state)?));
        }
    }
    // A cluster that has only its first key may have stored nothing about itself yet.
    if rollback == Rollback::Restore && !registrations.iter().any(|(entity_id, ..)| entity_id.name.is_empty())
    {
        let cx = Context::new(now, entropy, Arc::default(), Arc::default(), NamespaceKey::ROOT);
        let entity_id =
            EntityId { namespace: NamespaceKey::ROOT, kind: Registration::KIND, name: String::new() };
        registrations.push((entity_id, RowId(row_ids_end), 0, Registration::of_cluster(&cx)));
    }
    let mut writes = Vec::new();
    for (entity_id, row_id, version, mut registration) in registrations {
        let namespace = registration.edit();
        // Runs tell one guard from the next by its time.
        let at = namespace.copied.as_ref().map_or(now, |last| now.max(last.at + Duration::from_micros(1)));
        let copied = Copied { at, row_ids_end, started_before: None };
        match rollback {
            Rollback::Failover => namespace.note_database_failover(copied),
            Rollback::Restore => namespace.note_copied(copied),
        }
        // After a failover the nodes write lost revocations back, and clients must not be locked out.
        if rollback == Rollback::Restore && entity_id.name.is_empty() {
            namespace.credentials.suspend_all(now);
        }
        let edit = Edit { row_id, version, change: registration.save(false), ..Edit::default() };
        writes.push(Write { stream: 0, entity_id, edits: vec![edit] });
    }
    Ok(writes)
}

#[cfg(test)]
mod tests {
    use outlast_proto::access::Credential;
    use outlast_store::Sqlite;

    use super::*;

    #[tokio::test]
    async fn a_restore_suspends_the_first_key_of_a_cluster_that_had_stored_nothing() {
        let store = Sqlite::in_memory().unwrap();
        mark_restored(&store, Time { micros: 1 }, 7).await.unwrap();
        let entity_id =
            EntityId { namespace: NamespaceKey::ROOT, kind: Registration::KIND, name: String::new() };
        let record = store.load(&entity_id, &Selector::Current).await.unwrap().unwrap();
        let cluster = Registration::restore(&record.state).unwrap();
        let first = Credential { key_sha256: "first".into(), ..Credential::default() };
        assert!(cluster.namespace().credentials.of_key("first", Some(&first)).unwrap().is_suspended);
    }
}
