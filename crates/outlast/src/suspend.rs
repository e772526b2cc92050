//! Suspends the credentials of a store that will not hear of later revocations: a backup, or one that is restored.

use anyhow::Result;
use outlast_core::namespace::Registration;
use outlast_core::{Context, Entity, EntityId, Kind, NamespaceKey, RowId, Selector};
use outlast_store::{Edit, Store, Write};

pub const REMEDY: &str = "make a new first key with `outlast secure`, and use `outlast access resume`";

/// No server may be using the store. Gives what to print.
pub async fn suspend_access(store: &Store) -> Result<String> {
    let now = jiff::Timestamp::now().into();
    let entity_id = EntityId { namespace: NamespaceKey::ROOT, kind: Kind::NAMESPACE, name: String::new() };
    let (mut cluster, row_id, version) = match store.load(&entity_id, &Selector::Current).await? {
        Some(record) => (Registration::restore(&record.state)?, record.row_id, record.version),
        // A cluster that has only its first key may have stored nothing about itself yet.
        None => {
            let entropy = uuid::Uuid::new_v4().as_u128();
            let cx = Context::new(now, entropy, Default::default(), Default::default(), NamespaceKey::ROOT);
            (Registration::of_cluster(&cx), RowId(store.reserve_row_ids().await?.start), 0)
        }
    };
    let count = cluster.edit().credentials.suspend_all(now);
    let may_patch = false;
    let edits = vec![Edit { row_id, version, change: cluster.save(may_patch), ..Edit::default() }];
    store.commit(vec![Write { stream: 0, entity_id, edits }]).await.remove(0)?;
    let whose = match count {
        // The first key is in the settings, so the store does not show whether there is one.
        0 => "If the server is secured, its first key is suspended in the copy".to_owned(),
        _ => format!("The first key and {count} more are suspended in the copy"),
    };
    Ok(format!(
        "{whose}. To serve it, {REMEDY}. To move a store with its keys, copy it with --keep-access.\n"
    ))
}
