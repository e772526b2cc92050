//! Reading the backlog and the permits.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use outlast_core::{NamespaceKey, QueueId, Task, TaskRef, Time};
use prost::Message;

use super::comma_separated;
use super::ids::{self, in_queue, within};
use super::pool::{Pool, failed};
use crate::row::{Row, Value, row};
use crate::{BacklogSize, Heads, Result};

/// Of a task's id, the columns that name its fairness queue.
const FAIRNESS_QUEUE_COLUMNS: usize = 6;
const FIRST_READ_ROWS: usize = 64;

/// Reads many short fairness queues at once, and passes over the rest of a long one.
pub async fn backlog(pool: &Arc<Pool>, queue: &QueueId, heads: Heads) -> Result<Vec<TaskRef>> {
    let Heads { priority_level, from, after, fairness_queues, depth } = heads;
    let priority_level = i64::from(priority_level);
    let mut unread = ids::under(&in_queue(queue, row![priority_level]));
    unread.start =
        ids::pack(&in_queue(queue, row![priority_level, &*from.key, i64::from(from.takes_permit)]));
    if let Some((ready_at, owner, id)) = after {
        let last = row![priority_level, &*from.key, i64::from(from.takes_permit), ready_at, owner, id];
        unread.start = ids::just_after(&ids::pack(&in_queue(queue, last)));
    }
    let mut task_refs = Vec::new();
    let mut limit = depth.max(FIRST_READ_ROWS);
    let mut fairness_queues_seen = 0;
    // Of the fairness queue that the last row was in: the id at which it ends, and its rows so far.
    let mut fairness_queue_end = Vec::new();
    let mut in_fairness_queue = 0;
    loop {
        let sql = format!(
            "SELECT id, owner_name, priority FROM outlast_backlog WHERE {} ORDER BY id LIMIT {limit}",
            within(&unread)
        );
        let rows = pool.read(sql).await?;
        let found_before = task_refs.len();
        for row in &rows {
            let id = ids::unpack(row.bytes(0));
            if *row.bytes(0) >= *fairness_queue_end {
                fairness_queue_end = ids::under(&id.0[..FAIRNESS_QUEUE_COLUMNS]).end;
                fairness_queues_seen += 1;
                in_fairness_queue = 0;
            }
            in_fairness_queue += 1;
            if fairness_queues_seen <= fairness_queues && in_fairness_queue <= depth {
                let priority = Message::decode(row.bytes(2)).map_err(failed)?;
                let (takes_permit, ready_at) = (id.int(5) == 1, id.time(6));
                let task = Task { queue: queue.clone(), priority, ready_at, id: id.int(8), takes_permit };
                task_refs.push(TaskRef { task, owner: id.row_id(7), owner_name: row.text(1) });
            }
        }
        if rows.len() < limit || (fairness_queues_seen, in_fairness_queue) >= (fairness_queues, depth) {
            return Ok(task_refs);
        }
        unread.start = if in_fairness_queue < depth {
            ids::just_after(rows[limit - 1].bytes(0))
        } else {
            fairness_queue_end.clone()
        };
        limit = 2 * (task_refs.len() - found_before).max(1);
    }
}

pub async fn backlog_size(pool: &Arc<Pool>, queue: &QueueId, recent_from: Time) -> Result<Vec<BacklogSize>> {
    let sql = format!(
        "SELECT task_rank, count(*), min(ready_at_us), count(CASE WHEN ready_at_us >= {} THEN 1 END)
         FROM outlast_backlog WHERE {} GROUP BY task_rank ORDER BY task_rank",
        recent_from.micros,
        within(&ids::under(&in_queue(queue, row![])))
    );
    let size = |row: &Row| {
        let (count, recent_count) = (row.int(1) as u64, row.int(3) as u64);
        BacklogSize { priority_level: row.int(0) as i32, count, oldest: row.time(2), recent_count }
    };
    Ok(pool.read(sql).await?.iter().map(size).collect())
}

pub async fn permits(pool: &Arc<Pool>, queue: &QueueId, scopes: Vec<String>) -> Result<Vec<u64>> {
    let ids = Vec::from_iter(scopes.iter().map(|scope| ids::pack(&in_queue(queue, row![&**scope]))));
    let mut taken = BTreeMap::new();
    for ids in ids.chunks(1000) {
        let ids = comma_separated(&Vec::from_iter(ids.iter().cloned().map(Value::Bytes)));
        let sql = format!("SELECT id, sum(taken) FROM outlast_seats WHERE id IN ({ids}) GROUP BY id");
        taken.extend(
            pool.read(sql).await?.iter().map(|row| (row.bytes(0).to_vec(), row.int(1).unsigned_abs())),
        );
    }
    Ok(ids.iter().map(|id| taken.get(id).copied().unwrap_or(0)).collect())
}

pub async fn in_use(pool: &Arc<Pool>) -> Result<Vec<QueueId>> {
    let queue = |id: Row| {
        let kind = (id.int(1) as i32).try_into().map_err(failed)?;
        Ok(QueueId::from_stored(NamespaceKey(id.int(0)), kind, id.text(2)))
    };
    let acquired =
        pool.read("SELECT id FROM outlast_seats GROUP BY id HAVING sum(taken) <> 0".into()).await?;
    let mut queues =
        acquired.iter().map(|row| queue(ids::unpack(row.bytes(0)))).collect::<Result<BTreeSet<_>>>()?;
    let mut unread = ids::under(&[]);
    while let Some(row) = pool
        .read(format!("SELECT id FROM outlast_backlog WHERE {} ORDER BY id LIMIT 1", within(&unread)))
        .await?
        .pop()
    {
        let id = ids::unpack(row.bytes(0));
        unread.start = ids::under(&id.0[..3]).end;
        queues.insert(queue(id)?);
    }
    Ok(Vec::from_iter(queues))
}
