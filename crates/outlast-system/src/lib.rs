//! The work that goes on in the background: archival, batches, and giving back space.
//!
//! Knows nothing of gRPC.

mod archive;
mod batches;

use std::sync::Arc;
use std::time::Duration;

pub use archive::{Archive, Roots};
pub use batches::Batches;
use outlast_core::{NamespaceKey, Role};
use outlast_history::Engine;
use outlast_history::host::Shared;

const RECLAIM_EVERY: Duration = Duration::from_secs(5);
/// Leaves most of the writer's time to commits.
const RECLAIM_PAUSE: Duration = Duration::from_millis(20);

pub struct System {
    pub archive: Arc<Archive>,
    pub batches: Arc<Batches>,
}

impl System {
    /// Must come before the engine starts.
    pub fn start(engine: &Engine, archive_roots: Roots) -> Self {
        engine.shared.spawn(reclaim(engine.shared.clone()));
        Self { archive: Archive::new(engine, archive_roots), batches: Batches::new(engine) }
    }
}

async fn reclaim(shared: Arc<Shared>) {
    let mut has_more = false;
    loop {
        tokio::time::sleep(if has_more { RECLAIM_PAUSE } else { RECLAIM_EVERY }).await;
        has_more = shared.cluster.owns(NamespaceKey::ROOT.slot(Role::Worker))
            && shared.store.reclaim().await.unwrap_or_else(|error| {
                tracing::error!(%error, "cannot give back unused space");
                false
            });
    }
}
