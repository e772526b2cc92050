//! Keeps every namespace in memory, and knows which of them are active here.
//!
//! The entities of a namespace that is not active can be read, but neither wake nor change.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use outlast_core::namespace::{Namespace, NamespaceRegistry, Registration};
use outlast_core::replication::ReplicationRole;
use outlast_core::{Entity, Error, NamespaceKey, Result, RowId, Selector};
use outlast_store::{EntityRef, Store};
use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;
use tokio::sync::futures::Notified;

/// No stored row has this version.
const UNKNOWN_VERSION: i64 = -1;

pub struct Registry {
    store: Arc<Store>,
    snapshot: RwLock<Arc<NamespaceRegistry>>,
    /// Rises with each new snapshot.
    version: AtomicU64,
    has_changed: Notify,
    /// The rows that the snapshot was read from. Locked for the whole of an [`Update`].
    rows: tokio::sync::Mutex<Rows>,
    /// These were active when the node started, and may have been taken over while it was down.
    startup_fenced: Mutex<BTreeSet<NamespaceKey>>,
}

type Rows = BTreeMap<RowId, Row>;

#[derive(Clone, Copy, PartialEq)]
struct Row {
    version: i64,
    namespace: NamespaceKey,
}

impl Registry {
    pub(super) fn new(store: &Arc<Store>) -> Arc<Self> {
        Arc::new(Self {
            store: store.clone(),
            snapshot: RwLock::default(),
            version: AtomicU64::new(0),
            has_changed: Notify::new(),
            rows: tokio::sync::Mutex::default(),
            startup_fenced: Mutex::default(),
        })
    }

    /// Every namespace, as of now.
    pub fn snapshot(&self) -> Arc<NamespaceRegistry> {
        self.snapshot.read().clone()
    }

    /// A snapshot that is taken after this call is current for as long as the version stays the same.
    pub fn version(&self) -> u64 {
        self.version.load(SeqCst)
    }

    /// Ready at the first change after this call.
    pub fn changed(&self) -> Notified<'_> {
        self.has_changed.notified()
    }

    /// Asks `is_met` now, and again at each change.
    pub async fn wait_until(&self, is_met: impl Fn() -> bool) {
        loop {
            let changed = self.changed();
            if is_met() {
                return;
            }
            changed.await;
        }
    }

    pub fn is_inactive(&self, namespace: &Namespace) -> bool {
        let Some(replication) = &namespace.replication else { return false };
        replication.replication_role() != ReplicationRole::Active
            || self.startup_fenced.lock().contains(&namespace.key())
    }

    pub fn require_active(&self, key: NamespaceKey) -> Result<()> {
        if self.snapshot().by_key(key).is_some_and(|namespace| self.is_inactive(namespace)) {
            return Err(Error::NamespaceNotActive(key));
        }
        Ok(())
    }

    pub(super) fn inactive_namespaces(&self) -> Vec<NamespaceKey> {
        self.inactive_in(&self.snapshot())
    }

    fn inactive_in(&self, snapshot: &NamespaceRegistry) -> Vec<NamespaceKey> {
        let inactive = snapshot.all().filter(|namespace| self.is_inactive(namespace));
        inactive.map(|namespace| namespace.key()).collect()
    }

    /// Until a namespace's peer has been asked, a node that starts must not act on what it last knew.
    pub(super) fn raise_startup_fence(&self) {
        let snapshot = self.snapshot();
        let leading = snapshot.iter().filter(|namespace| namespace.replicated().is_some_and(|it| it.leads()));
        self.startup_fenced.lock().extend(leading.map(|namespace| namespace.key()));
    }

    pub fn startup_fenced_namespaces(&self) -> Vec<NamespaceKey> {
        self.startup_fenced.lock().iter().copied().collect()
    }

    pub(super) fn lift_startup_fence(&self, namespace: NamespaceKey) {
        self.startup_fenced.lock().remove(&namespace);
        self.has_changed.notify_waiters();
    }

    /// Has the next update load every namespace, whatever its version.
    pub(crate) async fn invalidate(&self) {
        for row in self.rows.lock().await.values_mut() {
            row.version = UNKNOWN_VERSION;
        }
    }

    /// Reads what has changed in the store. Gives nothing if the snapshot is true to it.
    pub(super) async fn read_update(&self) -> Result<Option<Update<'_>>> {
        let old_rows = self.rows.lock().await;
        let mut new_rows = Rows::new();
        let mut changed = Vec::new();
        for EntityRef { entity_id, row_id, version } in
            self.store.entity_refs(NamespaceKey::ROOT, i32::MAX as usize).await?
        {
            if entity_id.kind != Registration::KIND {
                continue;
            }
            if let Some(unchanged) = old_rows.get(&row_id).filter(|row| row.version == version) {
                new_rows.insert(row_id, *unchanged);
            } else if let Some(record) = self.store.load(&entity_id, &Selector::RowId(row_id)).await? {
                let registration = Registration::restore(&record.state)?;
                let namespace = registration.namespace().key();
                new_rows.insert(row_id, Row { version: record.version, namespace });
                changed.push(registration);
            }
        }
        if new_rows == *old_rows {
            return Ok(None);
        }

        // A file may give a deleted registration's row id to the next registration.
        let is_gone = |(row_id, old): &(&RowId, &Row)| {
            new_rows.get(row_id).is_none_or(|new| new.namespace != old.namespace)
        };
        let removed: Vec<_> = old_rows.iter().filter(is_gone).map(|(_, row)| row.namespace).collect();
        let mut snapshot = Arc::unwrap_or_clone(self.snapshot());
        for &namespace in &removed {
            snapshot.remove(namespace);
        }
        for registration in &changed {
            snapshot.insert(registration.namespace().clone());
        }
        let snapshot = Arc::new(snapshot);
        Ok(Some(Update { registry: self, rows: old_rows, new_rows, snapshot, removed, changed }))
    }
}

/// A new snapshot that has been read, and that nobody sees until it is published. No other update can begin
/// while this one is kept.
pub(super) struct Update<'a> {
    registry: &'a Registry,
    rows: tokio::sync::MutexGuard<'a, Rows>,
    new_rows: Rows,
    snapshot: Arc<NamespaceRegistry>,
    removed: Vec<NamespaceKey>,
    changed: Vec<Registration>,
}

impl Update<'_> {
    pub fn removed(&self) -> &[NamespaceKey] {
        &self.removed
    }

    pub fn changed(&self) -> impl Iterator<Item = &Namespace> {
        self.changed.iter().map(Registration::namespace)
    }

    /// Whether publishing will end some namespace's time of not being active.
    pub fn resumes_a_namespace(&self) -> bool {
        let still_inactive = self.registry.inactive_in(&self.snapshot);
        self.registry.inactive_namespaces().iter().any(|namespace| !still_inactive.contains(namespace))
    }

    pub fn publish(&mut self) {
        self.rows.clone_from(&self.new_rows);
        let mut published = self.registry.snapshot.write();
        self.registry.version.fetch_add(1, SeqCst);
        *published = self.snapshot.clone();
        drop(published);
        self.registry.has_changed.notify_waiters();
    }
}
