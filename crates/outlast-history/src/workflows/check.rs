//! `outlast check`: is all that is stored what the histories say it should be?

use std::collections::{BTreeMap, BTreeSet};

use outlast_core::queue::{WHOLE_QUEUE, scopes};
use outlast_core::run::{Rebuild, Run};
use outlast_core::standalone::Standalone;
use outlast_core::{
    ConcurrencyPermit, Entity, EntityId, Error, EventId, Kind, QueueId, Result, RowId, Selector, Task, Time,
    Tombstone, require,
};
use outlast_store::{Record, Store};

/// What the runs say that a queue should hold.
#[derive(Default)]
struct Expected {
    tasks: u64,
    permits: BTreeMap<String, u64>,
}

/// Reports each fault, and gives the number of runs. The store must not change meanwhile.
pub async fn check(store: &Store, mut report: impl FnMut(String)) -> Result<u64> {
    let mut queued: BTreeMap<QueueId, Expected> =
        store.queues().await?.into_iter().map(|queue| (queue, Expected::default())).collect();
    // The queues of these hold tasks and permits that cannot be accounted for.
    let mut namespaces_with_damage = BTreeSet::new();
    let mut runs = 0;
    let mut after = RowId(0);
    while let page @ [.., (_, last)] = store.scan(after, 1000).await?.as_slice() {
        after = *last;
        for (entity_id, row_id) in page {
            let checked = match entity_id.kind {
                Kind::RUN => check_run(store, entity_id, *row_id, &mut queued).await,
                Kind::ACTIVITY => {
                    check_standalone(store, entity_id, *row_id, &mut queued).await.map(|()| None)
                }
                // Loading verifies the checksums.
                _ => load(store, entity_id, *row_id).await.map(|_| None),
            };
            if matches!(checked, Err(Error::Damaged(_))) {
                namespaces_with_damage.insert(entity_id.namespace);
            }
            let Some(faults) = checked.unwrap_or_else(|error| Some(vec![error.to_string()])) else {
                continue;
            };
            runs += u64::from(entity_id.kind == Kind::RUN);
            for fault in faults {
                report(format!("{entity_id}: {fault}"));
            }
        }
    }
    queued.retain(|queue, _| !namespaces_with_damage.contains(&queue.namespace));
    for (queue, expected) in queued {
        check_queue(store, &queue, expected, &mut report).await?;
    }
    Ok(runs)
}

async fn check_queue(
    store: &Store,
    queue: &QueueId,
    Expected { tasks, mut permits }: Expected,
    report: &mut impl FnMut(String),
) -> Result<()> {
    let name = queue.stored_name();
    let found: u64 = store.backlog_size(queue, Time::MAX).await?.iter().map(|size| size.count).sum();
    if found != tasks {
        report(format!("task queue {name:?} holds {found} tasks, where its runs wait for {tasks}"));
    }
    permits.entry(WHOLE_QUEUE.to_owned()).or_default();
    let counted = store.permits(queue, permits.keys().cloned().collect()).await?;
    for ((scope, held), found) in permits.into_iter().zip(counted) {
        if held != found {
            let whose = if scope == WHOLE_QUEUE { "in all".to_owned() } else { format!("for {scope:?}") };
            report(format!("task queue {name:?} counts {found} running {whose}, where its runs have {held}"));
        }
    }
    Ok(())
}

fn expect(queued: &mut BTreeMap<QueueId, Expected>, tasks: Vec<Task>, permits: Vec<ConcurrencyPermit>) {
    for task in tasks {
        queued.entry(task.queue).or_default().tasks += 1;
    }
    for ConcurrencyPermit { queue, key } in permits {
        let permits = &mut queued.entry(queue).or_default().permits;
        for scope in scopes(&key) {
            *permits.entry(scope.to_owned()).or_default() += 1;
        }
    }
}

/// Gives nothing for a tombstone, which has nothing to be compared with.
async fn load(store: &Store, entity_id: &EntityId, row_id: RowId) -> Result<Option<Record>> {
    let Some(record) = store.load(entity_id, &Selector::RowId(row_id)).await? else { return Ok(None) };
    Ok(Tombstone::restore(&record.state)?.is_none().then_some(record))
}

/// A standalone activity has no history to be compared with.
async fn check_standalone(
    store: &Store,
    entity_id: &EntityId,
    row_id: RowId,
    queued: &mut BTreeMap<QueueId, Expected>,
) -> Result<()> {
    let Some(record) = load(store, entity_id, row_id).await? else { return Ok(()) };
    let activity = Standalone::restore(&record.state)?;
    expect(queued, Vec::from_iter(activity.task()), Vec::from_iter(activity.permit()));
    let oversleeps = activity.next_deadline().is_some_and(|due| record.wake_at.is_none_or(|at| at > due));
    require!(!oversleeps, "it would not wake for its next deadline");
    Ok(())
}

/// Gives the run's faults, or nothing if the row holds no run.
async fn check_run(
    store: &Store,
    entity_id: &EntityId,
    row_id: RowId,
    queued: &mut BTreeMap<QueueId, Expected>,
) -> Result<Option<Vec<String>>> {
    let Some(record) = load(store, entity_id, row_id).await? else { return Ok(None) };
    let run = Run::restore(&record.state)?;
    expect(queued, run.backlog(), run.permits());

    let mut rebuild = Rebuild::of(&run);
    let mut next_id = EventId::FIRST;
    let mut replayed = Ok(());
    while replayed.is_ok()
        && let batches @ [.., last] = store.events(row_id, next_id..EventId::MAX, 1 << 20).await?.as_slice()
    {
        next_id = last.ids.end;
        for batch in batches {
            replayed = replayed.and(rebuild.replay(batch.decode()?));
        }
    }
    let mut faults = replayed.map_or_else(|fault| vec![fault], |()| rebuild.differences());

    let is_found_by = async |selector| {
        Result::<_>::Ok(store.load(entity_id, &selector).await?.is_some_and(|found| found.row_id == row_id))
    };
    let must_be_current = run.is_open() && !run.is_staged();
    let is_reachable = is_found_by(Selector::Current).await?
        || (!must_be_current && is_found_by(Selector::Id(run.run_id().into())).await?);
    if !is_reachable {
        faults.push("its workflow id does not lead to it".to_owned());
    }
    // A deadline that stays due, as an undelivered message's does, is rightly put off.
    let may_be_put_off = run.has_pending_messages() || !run.is_open();
    if run.next_deadline().is_some_and(|due| record.wake_at.is_none_or(|at| at > due && !may_be_put_off)) {
        faults.push("it would not wake for its next deadline".to_owned());
    }
    Ok(Some(faults.into_iter().map(|fault| format!("run {}: {fault}", run.run_id())).collect()))
}
