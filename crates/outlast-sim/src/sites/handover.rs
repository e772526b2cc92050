//! Faults aimed at the moment at which a handover begins, which is too brief for chance to hit.

use std::cell::Cell;

use outlast_core::replication::ReplicationRole;
use outlast_store::Write;

use super::{checks, sever, workload};
use crate::dice::{self, uses};
use crate::journal::{self, note};
use crate::world::executor::Process;

thread_local! {
    /// The site whose next commit of a change is to be slow.
    static SLOW_SITE: Cell<Option<usize>> = const { Cell::new(None) };
}

/// The handover has just been stored, and no node knows of it yet.
pub fn strike(site: usize) {
    if uses("link is down for longer than a handover may take", 0.2) {
        Process::WORLD.spawn(async {
            sever([true; 2]);
            dice::wait(21_000..23_000).await;
            sever([false; 2]);
        });
    } else if uses("starts race a freeze", 0.8) {
        SLOW_SITE.set(Some(site));
        for _ in 0..4 {
            Process::WORLD.spawn(async move {
                dice::wait(0..5).await;
                workload::start_idle_run(Some(site)).await;
            });
        }
    }
}

/// Comes before each commit.
pub async fn delay(site: usize, group: &[&Write]) {
    let is_late = SLOW_SITE.get() == Some(site)
        && checks::replication_role(site) == Some(ReplicationRole::Handover)
        && group.iter().copied().any(checks::is_replicated);
    if is_late {
        SLOW_SITE.take();
        journal::record_path("Replication", "write lands after the handover began", true);
        note!("FAULT: a commit that began before the handover is slow");
        dice::wait(500..3000).await;
    }
}
