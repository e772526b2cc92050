//! What must hold of tasks and pollers when no fault is about, whichever nodes they are on.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::time::Duration;

use outlast_core::{QueueId, TaskRef, Time};
use outlast_proto::api::*;

use super::commits::PUNCTUAL_FROM;
use super::ledger::StoredRun;
use super::model::MODEL;
use crate::dice;
use crate::journal::ensure;
use crate::workload::{NAMESPACE, versions};
use crate::world::clock;

/// Under the time for which a node may hold a task, so that lending itself must be prompt.
const WAIT_MAX: Duration = Duration::from_millis(250);
const UNEVEN_WAIT_MAX: Duration = Duration::from_secs(1);

thread_local! {
    /// The workflow tasks that workers have got, each by its run id and Started event.
    static RECEIVED: RefCell<BTreeSet<(String, i64)>> = RefCell::default();
    /// Those whose start was stored with no fault about. Event times cannot tell, once a clock has jumped back.
    static STORED_IN_CALM: RefCell<BTreeSet<(String, i64)>> = RefCell::default();
}

fn is_calm_since(period: Duration) -> bool {
    clock::elapsed().saturating_sub(period) >= PUNCTUAL_FROM.get()
}

pub fn note_received(run_id: &str, started_event_id: i64) {
    RECEIVED.with_borrow_mut(|received| received.insert((run_id.to_owned(), started_event_id)));
}

/// A timeout blames a worker, so a worker must have had the task.
pub fn check_timeout(name: &str, run: &StoredRun, event: &HistoryEvent) {
    let task = |started_id| (run.state.run_id().to_string(), started_id);
    if event.event_type() == EventType::WorkflowTaskStarted && is_calm_since(Duration::ZERO) {
        STORED_IN_CALM.with_borrow_mut(|tasks| tasks.insert(task(event.event_id)));
    }
    let Some(EventKind::WorkflowTaskTimedOutEventAttributes(timed_out)) = &event.attributes else { return };
    let started_id = timed_out.started_event_id;
    let Some(started) = run.events.iter().find(|event| event.event_id == started_id) else { return };
    let time = |event: &HistoryEvent| Time::from(event.event_time.unwrap_or_default());
    // A speculative task's start is stored only with its timeout.
    let began_in_calm = STORED_IN_CALM.with_borrow(|tasks| tasks.contains(&task(started_id)))
        && is_calm_since(time(event) - time(started));
    if began_in_calm && !run.is_from_reset {
        let was_received = RECEIVED.with_borrow(|received| received.contains(&task(started_id)));
        ensure!(was_received, "task {started_id} of {name} times out, though no worker got it");
    }
}

/// Runs beside an open poll of the queue, for ever. No task may wait there for long meanwhile.
pub async fn watch_backlog<Never>(kind: TaskQueueType, name: &str) -> Never {
    let wait_max = if dice::is_on("uneven latency") { UNEVEN_WAIT_MAX } else { WAIT_MAX };
    loop {
        let before = if is_calm_since(Duration::ZERO) { free_tasks(kind, name) } else { Vec::new() };
        tokio::time::sleep(wait_max).await;
        if !before.is_empty() {
            for task_ref in free_tasks(kind, name) {
                let owner = &task_ref.owner_name;
                ensure!(
                    !before.contains(&task_ref),
                    "a task of {owner} waits {wait_max:?} while a poller idles"
                );
            }
        }
    }
}

/// The queued tasks that any poller of the queue could have.
fn free_tasks(kind: TaskQueueType, name: &str) -> Vec<TaskRef> {
    MODEL.with_borrow(|model| {
        let namespace = model.namespaces().find(|namespace| namespace.name() == NAMESPACE);
        let Some(namespace) = namespace.filter(|_| !versions::is_on()) else { return Vec::new() };
        let queue = QueueId::new(namespace.key(), kind, name.to_owned());
        if namespace.policy(&queue).has_limits() {
            return Vec::new();
        }
        model.backlog.values().filter(|task_ref| task_ref.task.queue == queue).cloned().collect()
    })
}
