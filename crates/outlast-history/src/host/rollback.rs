//! Sets the guard against workers that are ahead of the store, on every namespace. No node may have a slot.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use outlast_cluster::{NodeId, Rollback};
use outlast_core::namespace::{Copied, Registration};
use outlast_core::{Address, Alias, Context, Key, Machine, NamespaceKey, Result, Time};
use outlast_store::{Edit, Resident, Store, Write};

use super::Shared;

impl Shared {
    pub(super) async fn guard_namespaces(&self, rollback: Rollback) -> Result<()> {
        let writes = guards(&*self.store, rollback, self.world.now(), self.world.entropy()).await?;
        let commits = writes.into_iter().map(|write| {
            let lane = Arc::new(self.committer.new_lane());
            self.committer.submit(&lane, Some(Write { lane: lane.id, ..write }), Vec::new()).wait()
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
    let keys_end = store.reserve_keys().await?.start;
    let mut registrations = Vec::new();
    for Resident { address, key, .. } in store.residents(NamespaceKey::ROOT, i32::MAX as usize).await? {
        if address.kind == Registration::KIND
            && let Some(record) = store.load(&address, &Alias::Key(key)).await?
        {
            registrations.push((address, key, record.version, Registration::restore(&record.state)?));
        }
    }
    // A cluster that has only its first key may have stored nothing about itself yet.
    if rollback == Rollback::Restore && !registrations.iter().any(|(address, ..)| address.name.is_empty()) {
        let cx = Context::new(now, entropy, Arc::default(), Arc::default(), NamespaceKey::ROOT);
        let address =
            Address { namespace: NamespaceKey::ROOT, kind: Registration::KIND, name: String::new() };
        registrations.push((address, Key(keys_end), 0, Registration::of_cluster(&cx)));
    }
    let mut writes = Vec::new();
    for (address, key, version, mut registration) in registrations {
        let namespace = registration.edit();
        // Runs tell one guard from the next by its time.
        let at = namespace.copied.as_ref().map_or(now, |last| now.max(last.at + Duration::from_micros(1)));
        let copied = Copied { at, keys_end, started_before: None };
        match rollback {
            Rollback::Failover => namespace.note_database_failover(copied),
            Rollback::Restore => namespace.note_copied(copied),
        }
        // After a failover the nodes write lost revocations back, and clients must not be locked out.
        if rollback == Rollback::Restore && address.name.is_empty() {
            namespace.credentials.suspend_all(now);
        }
        let edit = Edit { key, version, change: registration.save(false), ..Edit::default() };
        writes.push(Write { lane: 0, address, edits: vec![edit] });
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
        let address =
            Address { namespace: NamespaceKey::ROOT, kind: Registration::KIND, name: String::new() };
        let record = store.load(&address, &Alias::Current).await.unwrap().unwrap();
        let cluster = Registration::restore(&record.state).unwrap();
        let first = Credential { key_sha256: "first".into(), ..Credential::default() };
        assert!(cluster.namespace().credentials.of_key("first", Some(&first)).unwrap().is_suspended);
    }
}
