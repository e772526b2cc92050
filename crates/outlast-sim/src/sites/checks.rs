//! What must hold of two clusters: at each write, and once the faults have stopped.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use outlast_core::batch::Batch;
use outlast_core::namespace::Namespace;
use outlast_core::replication::ReplicationRole;
use outlast_core::run::Run;
use outlast_core::schedule::Schedule;
use outlast_core::standalone::Standalone;
use outlast_core::{Entity as _, Kind, NamespaceKey, Projection, Selector};
use outlast_proto::api::*;
use outlast_store::Write;

use super::workload::IDLE;
use super::{NEIGHBOUR, handover};
use crate::checks::model::{Entity, MODEL, Model};
use crate::journal::{self, checksum, ensure, note};
use crate::workload::NAMESPACE;
use crate::world::database;

const VALID: &str = "states are valid";

/// What a caller has been told is durable.
#[derive(Clone, Debug, PartialEq)]
pub enum Promise {
    Run(String),
    Signal(String),
    Completion(String),
}

thread_local! {
    static PROMISES: RefCell<Vec<Promise>> = RefCell::default();
    static ROLES: Cell<[Option<ReplicationRole>; 2]> = const { Cell::new([None; 2]) };
    /// The key of the namespace that fails over.
    static KEY: Cell<Option<NamespaceKey>> = const { Cell::new(None) };
    static MAY_BE_FORCED: Cell<bool> = const { Cell::new(false) };
}

pub fn promise(promise: Promise) {
    PROMISES.with_borrow_mut(|promises| promises.push(promise));
}

pub fn allow_force() {
    MAY_BE_FORCED.set(true);
}

pub fn may_be_forced() -> bool {
    MAY_BE_FORCED.get()
}

/// Whether the write is a step of the namespace that fails over, and adds to its replication queue.
pub fn is_replicated(Write { entity_id, edits, .. }: &Write) -> bool {
    Some(entity_id.namespace) == KEY.get() && edits.iter().any(|edit| edit.replication_task.is_some())
}

/// The site's role as it is stored. There is none until the namespace is replicated.
pub fn replication_role(site: usize) -> Option<ReplicationRole> {
    ROLES.get()[site]
}

fn replicated(model: &Model) -> Option<Namespace> {
    model.namespaces().find(|it| it.name() == NAMESPACE && it.replicated().is_some())
}

/// Whether the second site has finished its first copy.
pub fn has_copy() -> bool {
    read(1, replicated).is_some_and(|it| it.replicated().is_some_and(|own| own.queue_id != 0))
}

pub fn check_write(site: usize, model: &Model, write @ Write { entity_id, edits, .. }: &Write) {
    let states = || {
        edits.iter().flat_map(|edit| model.entities.get(&edit.row_id)).map(|it| checksum(&it.record.state))
    };
    note!("site {site} stores {:?} {}", entity_id.name, states().collect::<String>());
    if entity_id.kind == Kind::NAMESPACE {
        note_replication_role(site, model);
    } else if entity_id.kind == Kind::BATCH {
        journal::record_path("Replication", "diverged batch is kept", Some(entity_id.namespace) != KEY.get());
    }
    if !MAY_BE_FORCED.get() {
        let leads = |role: &Option<ReplicationRole>| {
            matches!(role, Some(ReplicationRole::Active | ReplicationRole::Handover))
        };
        ensure!(!ROLES.get().iter().all(leads), "both clusters are active");
        ensure!(
            !is_replicated(write) || replication_role(site) != Some(ReplicationRole::Standby),
            "the standby moves {:?} on",
            entity_id.name
        );
    }
}

/// Follows a write of any namespace.
fn note_replication_role(site: usize, model: &Model) {
    use ReplicationRole::{Active, Diverged, Handover, Standby};
    let namespace = replicated(model);
    let mut roles = ROLES.get();
    let before = roles[site];
    let after = namespace.as_ref().map(Namespace::replication_role);
    roles[site] = after;
    KEY.set(namespace.as_ref().map(Namespace::key).or(KEY.get()));

    let has_moved = |from, to| before == Some(from) && after == Some(to);
    if has_moved(Active, Handover) {
        handover::strike(site);
    }
    let is_forced = namespace.is_some_and(|it| it.replicated().is_some_and(|own| own.is_recovering));
    for (path, is_taken) in [
        ("planned failover", has_moved(Handover, Standby)),
        ("handover is given up", has_moved(Handover, Active)),
        ("forced failover", is_forced),
        ("old active cluster steps down", has_moved(Active, Standby)),
        ("diverged events are kept", model.namespaces().any(|it| it.replication_role() == Diverged)),
    ] {
        journal::record_path("Replication", path, is_taken);
    }
    note!("the clusters are {roles:?}");
    ROLES.set(roles);
}

fn read<T>(site: usize, read: impl FnOnce(&Model) -> T) -> T {
    database::at(site, || MODEL.with_borrow(read))
}

fn events(entity: &Entity) -> Vec<HistoryEvent> {
    entity.history.iter().flat_map(|batch| batch.decode().expect("events are valid")).collect()
}

/// An entity's state and history, and whether it is current.
type Content = (Vec<u8>, Vec<HistoryEvent>, bool);

/// The entities of the namespace that fails over, by name and id.
fn contents(model: &Model) -> BTreeMap<(String, String), Content> {
    let key = replicated(model).map(|it| it.key());
    let own = model.entities.values().filter(|it| Some(it.entity_id.namespace) == key);
    own.map(|it @ Entity { entity_id, record, .. }| {
        let id = Projection::of(entity_id.kind, &record.state).expect(VALID).id().to_owned();
        let is_current =
            model.load(entity_id, &Selector::Current).is_some_and(|current| current.row_id == record.row_id);
        ((entity_id.name.clone(), id), (record.state.clone(), events(it), is_current))
    })
    .collect()
}

/// Something that has yet to end, or to reach the standby.
pub fn unfinished() -> Option<String> {
    let active = match ROLES.get() {
        [Some(ReplicationRole::Active), Some(ReplicationRole::Standby)] => 0,
        [Some(ReplicationRole::Standby), Some(ReplicationRole::Active)] => 1,
        roles => return Some(format!("the clusters are {roles:?}")),
    };
    let left = read(active, |model| {
        let key = replicated(model)?.key();
        let mut own = model.entities.values().filter(|it| it.entity_id.namespace == key);
        let busy = own.find(|Entity { entity_id, record, .. }| match entity_id.kind {
            Kind::RUN if entity_id.name.starts_with(IDLE) => false,
            Kind::BATCH => Batch::restore(&record.state).expect(VALID).is_running(),
            Kind::RUN => {
                Run::restore(&record.state).is_ok_and(|run| run.is_open() || run.has_pending_messages())
            }
            Kind::ACTIVITY => Standalone::restore(&record.state).expect(VALID).is_open(),
            _ => {
                let described = Schedule::restore(&record.state).expect(VALID).describe();
                described.schedule.and_then(|it| it.state).is_some_and(|state| state.remaining_actions > 0)
                    || described.info.is_some_and(|info| !info.running_workflows.is_empty())
            }
        });
        Some(format!("{:?} has not ended", busy?.entity_id.name))
    });
    let replication_tasks = || {
        (0..2)
            .find(|site| database::has_replication_tasks(*site))
            .map(|site| format!("site {site} has a replication queue"))
    };
    let differs = || {
        let [own, copy] = [active, 1 - active].map(|site| read(site, contents));
        let odd = own.keys().chain(copy.keys()).find(|id| own.get(id) != copy.get(id))?;
        Some(format!("the clusters differ in {odd:?}"))
    };
    left.or_else(|| read(0, unfinished_in_neighbour)).or_else(replication_tasks).or_else(differs)
}

/// A child whose parent was lost in a forced failover is never told to begin.
fn unfinished_in_neighbour(model: &Model) -> Option<String> {
    let key = model.namespaces().find(|it| it.name() == NEIGHBOUR)?.key();
    let mut own = model.entities.values().filter(|it| it.entity_id.namespace == key);
    let busy = own.find(|entity| {
        let run = Run::restore(&entity.record.state).expect(VALID);
        run.has_pending_messages() || (run.is_open() && !MAY_BE_FORCED.get())
    });
    Some(format!("{:?} has not ended in the neighbour", busy?.entity_id.name))
}

/// Each batch terminates the runs that it names. After a forced failover, a batch may have been replicated with more
/// done than its runs show.
pub fn batches_have_skipped_nothing() {
    read(0, |model| {
        let own = || model.entities.values().filter(|it| Some(it.entity_id.namespace) == KEY.get());
        for batch in own().filter(|it| it.entity_id.kind == Kind::BATCH && !MAY_BE_FORCED.get()) {
            let described = Batch::restore(&batch.record.state).expect(VALID).describe();
            let is_target = |name: &str| described.executions.iter().any(|it| it.business_id == name);
            let targets = own().filter(|it| is_target(&it.entity_id.name));
            let open = targets.filter(|it| Run::restore(&it.record.state).expect(VALID).is_open()).count();
            let named = described.executions.len() as i64;
            let counted = described.total_operation_count;
            ensure!(named == counted, "a batch has counted {counted} of its {named} targets");
            ensure!(open as i64 <= described.failure_operation_count, "a batch has skipped {open} runs");
        }
    });
}

/// All that could have been promised, as often as the site's namespaces of this role hold it.
fn stored_effects(site: usize, role: ReplicationRole) -> Vec<Promise> {
    read(site, |model| {
        let keys =
            Vec::from_iter(model.namespaces().filter(|it| it.replication_role() == role).map(|it| it.key()));
        let own = model.entities.values().filter(|it| keys.contains(&it.entity_id.namespace));
        own.flat_map(|entity| {
            let projection = Projection::of(entity.entity_id.kind, &entity.record.state).expect(VALID);
            let id = projection.id().to_owned();
            // After a forced failover, a seed may end while a run of the neighbour is open.
            let events = events(entity).into_iter().chain(projection.buffered);
            let effects = events.filter_map(|event| match event.attributes? {
                EventKind::WorkflowExecutionSignaledEventAttributes(a) => {
                    Some(Promise::Signal(a.signal_name))
                }
                EventKind::ActivityTaskCompletedEventAttributes(a) => Some(Promise::Completion(a.identity)),
                _ => None,
            });
            effects.chain([Promise::Run(id)])
        })
        .collect()
    })
}

/// Only a forced failover may lose anything, and then it is kept aside.
pub fn nothing_is_lost() {
    let [active, kept] = [ReplicationRole::Active, ReplicationRole::Diverged]
        .map(|role| [stored_effects(0, role), stored_effects(1, role)].concat());
    ensure!(
        kept.is_empty() || MAY_BE_FORCED.get(),
        "{:?} has diverged, with no forced failover",
        kept.first()
    );
    for promise in PROMISES.take() {
        let count = active.iter().filter(|it| **it == promise).count();
        ensure!(
            count == 1 || (count == 0 && kept.contains(&promise)),
            "the active cluster has {promise:?} {count} times"
        );
    }
}
