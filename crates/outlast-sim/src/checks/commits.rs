//! What must hold of each write as it lands. The write then goes into the ledger.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::Duration;

use outlast_core::queue::scopes;
use outlast_core::run::Run;
use outlast_core::{ConcurrencyPermit, Entity, EntityId, Kind, Time, Tombstone, span};
use outlast_proto::api::*;
use outlast_store::{Disposition, Edit};

use super::ledger::{self, Effect, Execution, LEDGER, Snapshot, StoredRun, TICK};
use crate::journal::{self, checksum, ensure, note};
use crate::workload::operator::SCRATCH;
use crate::workload::{operations, standalones};
use crate::world::clock;

/// How late a timer may be when nothing is wrong.
const LATENESS_MAX: Duration = Duration::from_millis(500);

thread_local! {
    /// By kind of queue and scope.
    pub static CAPS: RefCell<BTreeMap<(TaskQueueType, &'static str), usize>> = RefCell::default();
    pub static RETENTION: Cell<Duration> = const { Cell::new(Duration::ZERO) };
    /// From this true time on, no fault is left to hold a timer up.
    pub static PUNCTUAL_FROM: Cell<Duration> = const { Cell::new(Duration::MAX) };
}

/// A namespace that comes and goes may have one workflow id in each of its lives.
fn is_in_ledger(entity_id: &EntityId) -> bool {
    entity_id.kind == Kind::RUN && !entity_id.name.starts_with(SCRATCH)
}

pub fn check_edit(entity_id: &EntityId, edit: &Edit, state: &[u8]) {
    let name = &entity_id.name;
    let batches = edit.change.iter().flat_map(|change| &change.events);
    let events: Vec<_> = batches.flat_map(|batch| batch.decode().expect("events are valid")).collect();
    let listed = || events.iter().map(|it| format!(" {} {:?}", it.event_id, it.event_type()));
    let disposition = match edit.disposition {
        Disposition::Keep => "",
        Disposition::Supersede(_) => " and retires it",
        Disposition::Delete(_) => " and deletes it",
    };
    note!(
        "stores {name:?} #{} {}{}{disposition}",
        edit.row_id.0,
        checksum(state),
        listed().collect::<String>()
    );
    if Tombstone::is_stored_in(state) {
        check_tombstone(entity_id, edit);
    } else if entity_id.kind == Kind::ACTIVITY && !name.starts_with(SCRATCH) {
        standalones::check_edit(entity_id, edit, state);
    } else if entity_id.kind == Kind::BATCH && matches!(edit.disposition, Disposition::Delete(_)) {
        // The batch's job id is free again, so a late copy of its start makes another batch.
        ledger::forget(&Effect::Signal(name.clone()));
    } else if is_in_ledger(entity_id) {
        check_run_edit(name, edit, state, events);
    }
}

fn check_run_edit(name: &str, edit: &Edit, state: &[u8], events: Vec<HistoryEvent>) {
    let (was_open, had_pending_messages, index) = LEDGER.with_borrow_mut(|ledger| {
        let execution = ledger.entry(name.to_owned()).or_default();
        if edit.version == 0 {
            execution.runs.push(StoredRun { row_id: edit.row_id, ..StoredRun::default() });
        }
        let index = execution.runs.iter().rposition(|run| run.row_id == edit.row_id).expect("it was created");
        let was_open = execution.runs[index].now().is_open;
        let had_pending_messages = execution.runs[index].state.has_pending_messages();
        record(execution, index, edit, Run::restore(state).expect("states are valid"), events);
        (was_open, had_pending_messages, index)
    });
    ledger::read(name, |execution| {
        let run = &execution.runs[index];
        let first_new = run.at(TICK.get()).events;
        ensure!(was_open || first_new == 0 || first_new == run.events.len(), "{name} grows after its close");
        for index in first_new..run.events.len() {
            check_event(name, run, index);
        }
        if !run.state.is_open() && !run.state.has_pending_messages() && (was_open || had_pending_messages) {
            check_parent_close_policy(name, run);
        }
        let closed_at = Time::from(run.events[run.events.len() - 1].event_time.unwrap_or_default());
        let has_expired = !run.state.is_open() && closed_at + RETENTION.get() <= clock::highest();
        ensure!(
            run.now().is_kept || has_expired || execution.may_be_deleted,
            "{name} is deleted for no reason"
        );
    });
}

/// A deletion that leaves a tombstone forgets no request.
fn check_tombstone(entity_id: &EntityId, edit: &Edit) {
    journal::record_path("Features", "deletion leaves a tombstone", true);
    if is_in_ledger(entity_id) && edit.version == 0 {
        LEDGER.with_borrow_mut(|ledger| {
            let execution = ledger.get_mut(&entity_id.name).expect("a run has just been deleted");
            execution.forgets_from.take_if(|tick| *tick == TICK.get() + 1);
        });
    }
}

/// The runs that handed their state on to `run` must not have completed the update already. One that a
/// continue-as-new cut short has failed to its caller, who may send it again.
fn check_update_is_new(name: &str, run: &StoredRun, update_id: &str) {
    let is_completion = |event: &EventKind| match event {
        EventKind::WorkflowExecutionUpdateCompletedEventAttributes(completed) => {
            completed.meta.as_ref().is_some_and(|meta| meta.update_id == update_id)
        }
        _ => false,
    };
    ledger::read(name, |execution| {
        let was_reset = execution.runs.iter().any(|run| run.is_from_reset);
        let is_repeat = execution.runs.iter().any(|earlier| {
            earlier.state.status() == WorkflowExecutionStatus::ContinuedAsNew
                && earlier.row_id != run.row_id
                && earlier.state.first_run_id() == run.state.first_run_id()
                && earlier.has(is_completion)
        });
        ensure!(
            !is_repeat || was_reset || execution.forgets_from.is_some(),
            "{name} accepts {update_id} twice"
        );
    });
}

/// Adds an edit of the run at `index` to the ledger, and checks that no request is lost or takes effect twice.
fn record(execution: &mut Execution, index: usize, edit: &Edit, state: Run, events: Vec<HistoryEvent>) {
    let tick = TICK.get() + 1;
    let name = state.workflow_id().to_string();
    let buffered: Vec<_> = state.buffered_events().filter_map(Effect::of).collect();
    let mut effects: Vec<_> = events.iter().filter_map(Effect::of).chain(buffered.clone()).collect();
    let run = &mut execution.runs[index];

    let signals = |effects: &[Effect]| {
        Vec::from_iter(effects.iter().filter(|effect| matches!(effect, Effect::Signal(_))).cloned())
    };
    ensure!(signals(&effects).starts_with(&signals(&run.buffered)), "{name} loses or reorders a signal");
    for effect in std::mem::replace(&mut run.buffered, buffered) {
        let place = effects.iter().position(|each| *each == effect);
        ensure!(place.map(|place| effects.remove(place)).is_some(), "{name} loses the buffered {effect:?}");
    }
    if edit.version == 0
        && let Some(reset) = effects.iter().rfind(|effect| matches!(effect, Effect::Reset(_))).cloned()
    {
        // The other effects are copies from the run that was reset.
        run.is_from_reset = true;
        effects = vec![reset];
    }

    let is_cancel = |it: &HistoryEvent| it.event_type() == EventType::WorkflowExecutionCancelRequested;
    run.events.extend(events);
    let all_events = || run.events.iter().chain(state.buffered_events());
    let snapshot = Snapshot {
        tick,
        status: state.status(),
        is_open: state.is_open(),
        is_current: (edit.version == 0 || run.now().is_current) && edit.disposition == Disposition::Keep,
        is_kept: !matches!(edit.disposition, Disposition::Delete(_)),
        is_cancel_requested: all_events().any(is_cancel),
        events: run.events.len(),
        signals: ledger::count_signals(all_events()),
    };
    ensure!(state.last_event_id().0 == snapshot.events as i64, "the state and history of {name} end apart");
    run.snapshots.push(snapshot);
    run.state = state;

    for effect in effects {
        ensure!(!execution.remembers(&effect, tick), "{effect:?} takes effect twice in {name}");
        execution.effects.push((effect, index, tick));
    }
    if !snapshot.is_kept {
        execution.forgets_from.get_or_insert(tick);
    }
}

fn check_event(name: &str, run: &StoredRun, index: usize) {
    let event = &run.events[index];
    let earlier = &run.events[..index];
    let id = event.event_id;
    journal::record_path("Events", event.event_type().as_str_name(), true);
    ensure!(id == index as i64 + 1, "event {id} of {name} stands in place {}", index + 1);
    let time = |event: &HistoryEvent| Time::from(event.event_time.unwrap_or_default());
    ensure!(time(event) <= clock::highest(), "event {id} of {name} has a time that no clock has told");

    if let Some(EventKind::WorkflowExecutionUpdateAcceptedEventAttributes(accepted)) = &event.attributes {
        check_update_is_new(name, run, &accepted.protocol_instance_id);
    }

    super::dispatch::check_timeout(name, run, event);

    let Some(begun_by) = ledger::ended_by(event) else { return };
    let Some(beginning) = ledger::awaited(earlier).remove(&begun_by) else {
        return journal::violate(format!("event {id} of {name} ends {begun_by}, which is not pending"));
    };
    use EventKind::*;
    match (&beginning.attributes, event.attributes.as_ref().expect("an outcome has attributes")) {
        (Some(TimerStartedEventAttributes(timer)), TimerFiredEventAttributes(_)) => {
            let duration = span(timer.start_to_fire_timeout);
            let took = time(event) - time(beginning);
            ensure!(took >= duration, "timer {begun_by} of {name} fires after {took:?} of {duration:?}");
            let is_calm = clock::elapsed().saturating_sub(took) >= PUNCTUAL_FROM.get();
            let is_late = is_calm && !run.is_from_reset && took > duration + LATENESS_MAX;
            ensure!(!is_late, "timer {begun_by} of {name} takes {took:?} for {duration:?}");
        }
        (Some(SignalExternalWorkflowExecutionInitiatedEventAttributes(sent)), outcome) => {
            let to = sent.workflow_execution.clone().unwrap_or_default().workflow_id;
            let effect = Effect::Signal(sent.signal_name.clone());
            let has_arrived = ledger::read(&to, |execution| execution.took(&effect).is_some());
            let is_reported = matches!(outcome, ExternalWorkflowExecutionSignaledEventAttributes(_));
            ensure!(has_arrived || !is_reported, "{name} hears that {to} has {effect:?}, which it lacks");
        }
        (_, NexusOperationCompletedEventAttributes(done)) => {
            let is_its_own = done.result.as_ref().is_some_and(|it| it.data == done.request_id.as_bytes());
            let has_completed = |run: &StoredRun| run.now().status == WorkflowExecutionStatus::Completed;
            let is_backed = ledger::read(&operations::backer_id(&done.request_id), |it| {
                it.runs.iter().any(has_completed)
            });
            ensure!(
                is_its_own || is_backed,
                "operation {begun_by} of {name} gets a result that nobody gave it"
            );
        }
        (_, NexusOperationTimedOutEventAttributes(_)) => {
            let is_lost = !run.is_from_reset && time(event) - time(beginning) >= operations::PATIENCE;
            ensure!(!is_lost, "operation {begun_by} of {name} never gets its outcome");
        }
        (_, ChildWorkflowExecutionCompletedEventAttributes(done)) => {
            let WorkflowExecution { workflow_id, run_id } =
                done.workflow_execution.clone().unwrap_or_default();
            let status =
                ledger::read(&workflow_id, |execution| execution.run(&run_id).map(|it| it.now().status));
            let is_true = status == Some(WorkflowExecutionStatus::Completed);
            ensure!(is_true, "{name} hears that {workflow_id} has completed, where it is {status:?}");
        }
        _ => {}
    }
}

/// A closed run has no more to send, so each child must have had what its close policy says.
fn check_parent_close_policy(name: &str, parent: &StoredRun) {
    let extended = parent.state.describe();
    if extended.workflow_extended_info.is_some_and(|info| !info.reset_run_id.is_empty()) {
        return;
    }
    let closed_at =
        parent.snapshots.iter().find(|snapshot| !snapshot.is_open).map_or(0, |snapshot| snapshot.tick);
    for child in extended.pending_children.iter().filter(|child| !child.run_id.is_empty()) {
        let has_met_policy = |execution: &Execution, tick| match execution.current_at(tick) {
            Some((run, snapshot)) if snapshot.is_open && run.state.first_run_id().0 == child.run_id => {
                let policy = child.parent_close_policy();
                policy == ParentClosePolicy::Abandon
                    || policy == ParentClosePolicy::RequestCancel && snapshot.is_cancel_requested
            }
            _ => true,
        };
        let id = &child.workflow_id;
        let is_met = ledger::read(id, |it| (closed_at..=TICK.get() + 1).any(|tick| has_met_policy(it, tick)));
        ensure!(is_met, "{name} has closed without applying its close policy to {id}");
    }
}

/// Follows the last edit of a write.
pub fn check_execution(entity_id: &EntityId) {
    TICK.set(TICK.get() + 1);
    if entity_id.kind == Kind::ACTIVITY {
        return check_caps();
    }
    if !is_in_ledger(entity_id) {
        return;
    }
    let name = &entity_id.name;
    let holds_permits = ledger::read(name, |execution| {
        let open: Vec<_> = execution.kept_at(TICK.get()).filter(|(_, snapshot)| snapshot.is_open).collect();
        ensure!(open.len() <= 1, "{name} has {} open runs", open.len());
        ensure!(open.iter().all(|(_, snapshot)| snapshot.is_current), "{name} does not lead to its open run");
        open.iter().any(|(run, _)| !run.state.permits().is_empty())
    });
    if holds_permits {
        check_caps();
    }
}

fn check_caps() {
    CAPS.with_borrow(|caps| {
        if caps.is_empty() {
            return;
        }
        let mut permits = ledger::among_kept(|run| run.state.is_open().then(|| run.state.permits())).concat();
        permits.extend(standalones::permits());
        for (&(kind, scope), &cap) in caps {
            let is_counted = |permit: &&ConcurrencyPermit| {
                permit.queue.kind == kind && scopes(&permit.key).any(|own| own == scope)
            };
            let running = permits.iter().filter(is_counted).count();
            journal::record_path("Features", "cap is reached", running == cap);
            ensure!(running <= cap, "{running} of {kind:?} run for key {scope:?}, where the cap is {cap}");
        }
    });
}
