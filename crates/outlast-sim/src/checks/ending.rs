//! What must hold of the store as a whole: at any time, and once the faults have stopped.

use futures_util::FutureExt;
use outlast_core::batch::Batch;
use outlast_core::namespace::Registration;
use outlast_core::run::Run;
use outlast_core::schedule::Schedule;
use outlast_core::standalone::Standalone;
use outlast_core::{Entity as _, Kind, Tombstone};
use outlast_store::Store;

use super::commits::RETENTION;
use super::ledger::LEDGER;
use crate::checks::model::{Entity, MODEL};
use crate::journal::ensure;
use crate::workload::operator::{SCHEDULED_ACTIONS, SHORT_RETENTION};
use crate::world::database::{self, Connection};

/// `outlast check`: each run is rebuilt from its history, and compared with all that is stored.
pub fn audit(site: usize) {
    // After an injected refusal, sound writes pass through quarantine. One that does not fit is a violation itself.
    let report = |fault: String| ensure!(fault.ends_with("wait in the log"), "the audit finds that {fault}");
    let model = database::at(site, || MODEL.with_borrow(Clone::clone));
    let on_snapshot = at_once(async {
        let snapshot = Store::of_snapshot(Connection::direct(site)).await?;
        outlast_history::check(&snapshot, report).await?;
        outlast_core::Result::<()>::Ok(model.compare_entities_with(&snapshot).await?)
    });
    ensure!(matches!(on_snapshot, Some(Ok(()))), "the audit fails: {on_snapshot:?}");
    let comparison = database::on_scratch_tables(site, || {
        at_once(model.compare_with(&Store::new(Connection::direct(site))))
    });
    ensure!(matches!(comparison, Some(Ok(()))), "the store cannot be read back: {comparison:?}");
}

fn at_once<T>(work: impl Future<Output = T>) -> Option<T> {
    tokio::task::unconstrained(work).now_or_never()
}

/// Something that has yet to end.
pub fn unfinished() -> Option<String> {
    MODEL.with_borrow(|model| {
        let queued = || Some(format!("the backlog holds {:?}", model.backlog.values().next()?));
        let acquired = || Some(format!("a concurrency permit is held in {:?}", model.permits.keys().next()?));
        model.entities.values().rev().find_map(left_to_do).or_else(queued).or_else(acquired)
    })
}

/// Gives nothing if the entity is done.
fn left_to_do(Entity { entity_id, record, .. }: &Entity) -> Option<String> {
    let (state, valid) = (&record.state, "states are valid");
    let is_orphan = MODEL.with_borrow(|model| model.namespaces().all(|it| it.key() != entity_id.namespace));
    let once_closed = if RETENTION.get() == SHORT_RETENTION {
        Some("has not expired")
    } else {
        is_orphan.then_some("has outlived its namespace")
    };
    let left = match entity_id.kind {
        _ if Tombstone::is_stored_in(state) => is_orphan.then_some("has outlived its namespace")?,
        Kind::ACTIVITY if Standalone::restore(state).expect(valid).is_open() => "is open",
        Kind::ACTIVITY => once_closed?,
        Kind::RUN => match Run::restore(state).expect(valid) {
            run if run.is_open() => "is open",
            run if run.has_pending_messages() => "has messages to send",
            run if run.has_calls() => "has callbacks to make",
            _ => once_closed?,
        },
        Kind::SCHEDULE => {
            let info = Schedule::restore(state).expect(valid).describe().info.unwrap_or_default();
            let is_its_own = |id: &&String| id.starts_with(&entity_id.name);
            let started = LEDGER.with_borrow(|ledger| ledger.keys().filter(is_its_own).count()) as i64;
            ensure!(started <= SCHEDULED_ACTIONS, "{} has started {started} workflows", entity_id.name);
            let is_done = started == SCHEDULED_ACTIONS && info.action_count == SCHEDULED_ACTIONS;
            (!is_done || !info.running_workflows.is_empty()).then_some("has actions left")?
        }
        Kind::BATCH => Batch::restore(state).expect(valid).is_running().then_some("is running")?,
        Kind::NAMESPACE => {
            Registration::restore(state).expect(valid).next_deadline().map(|_| "is being deleted")?
        }
        _ => "is of a kind that the simulator does not know",
    };
    Some(format!("{} #{} {left}", entity_id.name, record.row_id.0))
}
