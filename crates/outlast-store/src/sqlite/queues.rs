//! The backlog, and the counts of concurrency permits.

use std::collections::{BTreeMap, BTreeSet};

use outlast_core::queue::{FairnessQueue, scopes};
use outlast_core::{Change, NamespaceKey, QueueId, RowId, Task, TaskRef, Time};
use prost::Message;
use rusqlite::types::FromSqlError;
use rusqlite::{Connection, OptionalExtension, Result, Row, params};

use super::read::all;
use super::write::run;
use crate::{BacklogSize, Heads};

/// Parameters that begin with a queue's three columns.
macro_rules! in_queue {
    ($queue:expr, $($rest:expr),*) => {
        params![$queue.namespace.0, $queue.kind as i32, $queue.stored_name(), $($rest),*]
    };
}

pub fn put_tasks(db: &Connection, RowId(owner): RowId, owner_name: &str, change: &Change) -> Result<()> {
    for task @ Task { queue, priority, ready_at, id, takes_permit } in &change.dequeued {
        let sql = "DELETE FROM backlog
                   WHERE (namespace, kind, queue, rank, fairness_key, takes_seat, ready_at_us, owner, task)
                       = (?, ?, ?, ?, ?, ?, ?, ?, ?)";
        let key = &priority.fairness_key;
        run(db, sql, in_queue![queue, task.priority_level(), key, takes_permit, ready_at.micros, owner, id])?;
    }
    for task @ Task { queue, priority, ready_at, id, takes_permit } in &change.enqueued {
        let (key, priority) = (&priority.fairness_key, priority.encode_to_vec());
        let row = in_queue![
            queue,
            task.priority_level(),
            key,
            takes_permit,
            ready_at.micros,
            owner,
            id,
            owner_name,
            priority
        ];
        run(db, "INSERT INTO backlog VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", row)?;
    }
    Ok(())
}

/// Takes a whole group's changes, since they mostly cancel out.
pub fn put_permits<'a>(db: &Connection, changes: impl Iterator<Item = &'a Change>) -> Result<()> {
    let mut sums = BTreeMap::<_, i64>::new();
    for change in changes {
        for (permits, step) in [(&change.released, -1), (&change.acquired, 1)] {
            for permit in permits {
                for scope in scopes(&permit.key) {
                    *sums.entry((&permit.queue, scope)).or_default() += step;
                }
            }
        }
    }
    for ((queue, scope), sum) in sums.into_iter().filter(|(_, sum)| *sum != 0) {
        let delete_if_zero =
            "DELETE FROM seats WHERE (namespace, kind, queue, scope) = (?, ?, ?, ?) AND taken + ? = 0";
        if sum > 0 || run(db, delete_if_zero, in_queue![queue, scope, sum])? == 0 {
            let sql =
                "INSERT INTO seats VALUES (?, ?, ?, ?, ?5) ON CONFLICT DO UPDATE SET taken = taken + ?5";
            run(db, sql, in_queue![queue, scope, sum])?;
        }
    }
    Ok(())
}

pub fn permits(db: &Connection, queue: &QueueId, scope: &str) -> Result<u64> {
    let sql = "SELECT taken FROM seats WHERE (namespace, kind, queue, scope) = (?, ?, ?, ?)";
    let taken = db.prepare_cached(sql)?.query_row(in_queue![queue, scope], |row| count(row, 0));
    Ok(taken.optional()?.unwrap_or(0))
}

fn count(row: &Row, column: usize) -> Result<u64> {
    row.get(column).map(i64::unsigned_abs)
}

pub fn backlog(
    db: &Connection,
    queue: &QueueId,
    Heads { priority_level, from, mut after, fairness_queues, depth }: Heads,
) -> Result<Vec<TaskRef>> {
    let sql = "SELECT priority, ready_at_us, task, takes_seat, owner, owner_name FROM backlog
               WHERE (namespace, kind, queue, rank) = (?, ?, ?, ?)
                 AND (fairness_key, takes_seat, ready_at_us, owner, task) > (?, ?, ?, ?, ?)
               ORDER BY fairness_key, takes_seat, ready_at_us, owner, task";
    let task_ref = |row: &Row| {
        let priority = Message::decode(row.get_ref(0)?.as_blob()?).map_err(FromSqlError::other)?;
        let (ready_at, id, takes_permit) = (Time { micros: row.get(1)? }, row.get(2)?, row.get(3)?);
        let task = Task { queue: queue.clone(), priority, ready_at, id, takes_permit };
        Ok(TaskRef { task, owner: RowId(row.get(4)?), owner_name: row.get(5)? })
    };
    let (mut statement, mut task_refs) = (db.prepare_cached(sql)?, Vec::new());
    let mut next = (from.key, i32::from(from.takes_permit));
    for _ in 0..fairness_queues {
        let mut fairness_queue = None;
        let (ready_at, RowId(owner), id) = after.take().unwrap_or((Time { micros: i64::MIN }, RowId(0), 0));
        let start = in_queue![queue, priority_level, next.0, next.1, ready_at.micros, owner, id];
        for task_ref in statement.query_map(start, task_ref)?.take(depth) {
            let task_ref = task_ref?;
            if *fairness_queue.get_or_insert_with(|| task_ref.task.fairness_queue())
                != task_ref.task.fairness_queue()
            {
                break;
            }
            task_refs.push(task_ref);
        }
        let Some(FairnessQueue { key, takes_permit }) = fairness_queue else { break };
        next = (key, i32::from(takes_permit) + 1);
    }
    Ok(task_refs)
}

pub fn backlog_size(db: &Connection, queue: &QueueId, recent_from: Time) -> Result<Vec<BacklogSize>> {
    let sql = "SELECT rank, count(*), min(ready_at_us), sum(ready_at_us >= ?4) FROM backlog
               WHERE (namespace, kind, queue) = (?1, ?2, ?3) GROUP BY rank ORDER BY rank";
    all(db, sql, in_queue![queue, recent_from.micros], |row| {
        let oldest = Time { micros: row.get(2)? };
        Ok(BacklogSize {
            priority_level: row.get(0)?,
            count: count(row, 1)?,
            oldest,
            recent_count: count(row, 3)?,
        })
    })
}

pub fn in_use(db: &Connection) -> Result<Vec<QueueId>> {
    let queue = |row: &Row| {
        let kind = row.get::<_, i32>(1)?.try_into().map_err(FromSqlError::other)?;
        Ok(QueueId::from_stored(NamespaceKey(row.get(0)?), kind, row.get(2)?))
    };
    let mut queues =
        BTreeSet::from_iter(all(db, "SELECT DISTINCT namespace, kind, queue FROM seats", [], queue)?);
    // From each queue to the next, past every priority level, and so without reading its tasks.
    let mut next = db.prepare_cached(
        "SELECT namespace, kind, queue FROM backlog WHERE (namespace, kind, queue, rank) > (?, ?, ?, ?)
         ORDER BY namespace, kind, queue LIMIT 1",
    )?;
    let mut found = next.query_row(params![i64::MIN, 0, "", 0], queue).optional()?;
    while let Some(last) = found {
        found = next.query_row(in_queue![last, i32::MAX], queue).optional()?;
        queues.insert(last);
    }
    Ok(Vec::from_iter(queues))
}
