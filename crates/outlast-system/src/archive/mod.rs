//! Copies closed runs to a folder or a bucket, and reads them back.
//!
//! No caller's text is ever part of a path: names are made of times, UUIDs and hashes.

mod history;
mod rebuilt;
mod roots;
mod visibility;

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use outlast_core::namespace::Namespace;
use outlast_core::{EntityId, Error, NamespaceKey, Result, RowId, Selector, WorkflowId};
use outlast_history::host::Service;
use outlast_history::{Archiver, Engine, Node, Workflows};
use outlast_proto::api::ArchivalState;
use parking_lot::Mutex;
use roots::Place;
pub use roots::Roots;
use uuid::Uuid;

const PAGE_BYTES: usize = 1 << 20;
/// For each namespace, so that one whose bucket is slow holds up no other.
const RUNS_AT_ONCE: usize = 16;
/// A run that finds no room asks again later.
const RUNS_WAITING_MAX: usize = 4096;

pub struct Archive {
    node: Arc<Node>,
    workflows: Arc<Workflows>,
    roots: Roots,
    /// A namespace is here for as long as a task works through its runs.
    waiting: Mutex<BTreeMap<NamespaceKey, BTreeMap<RowId, EntityId>>>,
}

impl Archiver for Archive {
    fn archive(self: Arc<Self>, entity_id: EntityId, row_id: RowId) {
        let namespace = entity_id.namespace;
        let mut waiting = self.waiting.lock();
        let runs = waiting.entry(namespace).or_insert_with(|| {
            self.node.supervisor.spawn(self.clone().work_through(namespace));
            BTreeMap::new()
        });
        if runs.len() < RUNS_WAITING_MAX {
            runs.insert(row_id, entity_id);
        }
    }
}

impl Archive {
    pub(crate) fn new(engine: &Engine, roots: Roots) -> Arc<Self> {
        let (node, workflows) = (engine.node.clone(), engine.workflows.clone());
        let archive = Arc::new(Self { node, workflows, roots, waiting: Mutex::default() });
        engine.workflows.set_archiver(Arc::<Self>::downgrade(&archive));
        archive
    }

    /// Checks the URI that a caller wants in place of `old`. Fills it in if archival is enabled and it is empty.
    pub fn approve(&self, state: ArchivalState, uri: &mut String, old: &str) -> Result<()> {
        if state == ArchivalState::Enabled && uri.is_empty() {
            *uri = if old.is_empty() { self.roots.first().unwrap_or_default() } else { old }.to_owned();
        }
        // Archival can be turned off even if its root is no longer allowed.
        let is_new = !uri.is_empty() && uri != old;
        if state == ArchivalState::Enabled || is_new {
            self.roots.resolve(uri)?;
        }
        Ok(())
    }

    fn place(&self, uri: &str, namespace: &Namespace, kind: &str) -> Result<Place> {
        let root = self.roots.resolve(uri).map_err(|refusal| Error::Precondition(refusal.to_string()))?;
        Ok(root.join(namespace.id()).join(kind))
    }

    /// If no run is waiting, the namespace is removed under the same lock, so that the next run starts a new task.
    fn take_waiting(&self, namespace: NamespaceKey) -> Option<BTreeMap<RowId, EntityId>> {
        let mut waiting = self.waiting.lock();
        let runs = std::mem::take(waiting.get_mut(&namespace)?);
        if runs.is_empty() {
            waiting.remove(&namespace);
            return None;
        }
        Some(runs)
    }

    async fn work_through(self: Arc<Self>, namespace: NamespaceKey) {
        while let Some(runs) = self.take_waiting(namespace) {
            let copies = stream::iter(runs).map(|(row_id, entity_id)| self.copy(entity_id, row_id));
            let results: Vec<_> = copies.buffer_unordered(RUNS_AT_ONCE).collect().await;
            let errors: Vec<_> = results.into_iter().filter_map(Result::err).collect();
            if let (Some(error), Some(namespace)) =
                (errors.first(), self.node.registry.snapshot().by_key(namespace))
            {
                let (namespace, runs) = (namespace.name(), errors.len());
                tracing::error!(?namespace, runs, %error, "cannot archive; the runs are kept until it works");
            }
        }
    }

    /// Archives one run, and notes that in the run. A repeat writes the same objects again.
    async fn copy(&self, entity_id: EntityId, row_id: RowId) -> Result<()> {
        let look = self.workflows.step(entity_id.namespace, &entity_id.name, Selector::RowId(row_id), |tx| {
            let Some(run) = tx.execution.found() else { return Ok(None) };
            let Some(unarchived) = run.unarchived(&tx.cx) else { return Ok(None) };
            Ok(Some((unarchived, run.info(), run.history_slice(..), tx.cx.namespace.clone())))
        });
        let Some((unarchived, info, events, namespace)) = look.await? else { return Ok(()) };
        // The history goes first, so that whatever is listed can be read.
        if let Some(uri) = &unarchived.history {
            self.put_history(uri, &namespace, &info.execution.clone().unwrap_or_default(), events).await?;
        }
        if let Some(uri) = &unarchived.visibility {
            self.put_visibility(uri, &namespace, &info).await?;
        }
        let note = self.workflows.step(entity_id.namespace, &entity_id.name, Selector::RowId(row_id), |tx| {
            if let Some(run) = tx.execution.found() {
                run.note_archived(&unarchived);
            }
            Ok(())
        });
        note.await
    }
}

/// Stands for a workflow id in the name of an object.
fn hash(workflow_id: WorkflowId) -> String {
    Uuid::new_v5(&Uuid::NAMESPACE_OID, workflow_id.0.as_bytes()).simple().to_string()
}

fn unwritable(cause: impl std::fmt::Display) -> Error {
    Error::Unavailable(cause.to_string())
}

/// The cause can name the server's folders and keys, so only the log has it.
fn unreadable(error: object_store::Error) -> Error {
    tracing::error!(%error, "cannot read the archive");
    Error::Unavailable("the archive cannot be read; the server's log says why".into())
}
