//! Reading entities, their histories, due timers and replication queues.

use std::ops::Range;

use outlast_core::{EntityId, EventId, Events, Kind, NamespaceKey, RowId, Selector, Time};
use rusqlite::{Connection, Params, Result, Row, params};

use super::{NUMBER_MAX, sqlite_rowid};
use crate::{DueTimer, EntityRef, Record, Watched, alias_text};

pub fn all<T>(
    db: &Connection,
    sql: &str,
    params: impl Params,
    read: impl FnMut(&Row) -> Result<T>,
) -> Result<Vec<T>> {
    db.prepare_cached(sql)?.query_map(params, read)?.collect()
}

fn time(row: &Row, column: usize) -> Result<Option<Time>> {
    Ok(row.get::<_, Option<i64>>(column)?.map(|micros| Time { micros }))
}

/// From the first three columns.
fn entity_id(row: &Row) -> Result<EntityId> {
    Ok(EntityId { namespace: NamespaceKey(row.get(0)?), kind: Kind(row.get(1)?), name: row.get(2)? })
}

pub fn record(db: &Connection, entity_id: &EntityId, selector: &Selector) -> Result<Option<Record>> {
    // One statement, so that the row and its patches are of one moment.
    let sql = "SELECT m.key, m.version, m.wake_at_us, m.state, p.id & ?6, p.bytes FROM machines m
               LEFT JOIN patches p ON p.id BETWEEN m.key << 24 AND m.key << 24 | ?6
               WHERE m.key = coalesce(?5, (SELECT key FROM aliases WHERE (namespace, kind, name, alias) = (?1, ?2, ?3, ?4)))
                 AND (m.namespace, m.kind, m.name) = (?1, ?2, ?3)
               ORDER BY p.id";
    let row_id = if let Selector::RowId(row_id) = selector { Some(row_id.0) } else { None };
    let mut statement = db.prepare_cached(sql)?;
    let mut rows = statement.query(params![
        entity_id.namespace.0,
        entity_id.kind.0,
        entity_id.name,
        alias_text(selector),
        row_id,
        NUMBER_MAX
    ])?;
    let mut record = None;
    while let Some(row) = rows.next()? {
        let record = match &mut record {
            Some(record) => record,
            None => {
                let (row_id, version, state) = (RowId(row.get(0)?), row.get(1)?, row.get(3)?);
                record.insert(Record { row_id, version, wake_at: time(row, 2)?, state, patch_bytes: 0 })
            }
        };
        if let Some(number) = row.get::<_, Option<i64>>(4)? {
            let bytes = row.get_ref(5)?.as_blob()?;
            record.state.extend_from_slice(bytes);
            record.patch_bytes += if number == 0 { 0 } else { bytes.len() };
        }
    }
    Ok(record)
}

pub fn events(db: &Connection, row_id: RowId, ids: Range<EventId>, bytes_max: usize) -> Result<Vec<Events>> {
    let sql = "SELECT first_event_id, id & ?3, events FROM history WHERE id BETWEEN ?1 AND ?2 ORDER BY id";
    let mut statement = db.prepare_cached(sql)?;
    let mut rows =
        statement.query([sqlite_rowid(row_id, ids.start.0), sqlite_rowid(row_id, NUMBER_MAX), NUMBER_MAX])?;
    let mut batches = Vec::new();
    let mut bytes = 0;
    let mut next_id = ids.start;
    while next_id < ids.end
        && bytes <= bytes_max
        && let Some(row) = rows.next()?
    {
        let batch = Events {
            ids: EventId(row.get(0)?)..EventId(row.get(1)?) + 1,
            bytes: row.get::<_, Vec<u8>>(2)?.into(),
        };
        bytes += batch.bytes.len();
        next_id = batch.ids.end;
        batches.push(batch);
    }
    Ok(batches)
}

pub fn due_timers(db: &Connection, watched: &Watched, before: Time, limit: usize) -> Result<Vec<DueTimer>> {
    let sql = "SELECT namespace, kind, name, key, wake_at_us FROM machines WHERE wake_at_us < ? ORDER BY wake_at_us";
    let timer = |row: &Row| {
        Ok(DueTimer {
            entity_id: entity_id(row)?,
            row_id: RowId(row.get(3)?),
            at: Time { micros: row.get(4)? },
        })
    };
    let is_wanted = |timer: &Result<DueTimer>| match timer {
        Ok(timer) => watched.contains(&timer.entity_id),
        Err(_) => true,
    };
    db.prepare_cached(sql)?.query_map([before.micros], timer)?.filter(is_wanted).take(limit).collect()
}

pub fn entity_refs(db: &Connection, namespace: NamespaceKey, limit: usize) -> Result<Vec<EntityRef>> {
    let sql = "SELECT DISTINCT a.namespace, a.kind, a.name, key, version
               FROM aliases a JOIN machines USING (key) WHERE a.namespace = ? LIMIT ?";
    all(db, sql, [namespace.0, limit as i64], |row| {
        Ok(EntityRef { entity_id: entity_id(row)?, row_id: RowId(row.get(3)?), version: row.get(4)? })
    })
}

pub fn replication_tasks(db: &Connection, namespace: NamespaceKey, limit: usize) -> Result<Vec<Vec<u8>>> {
    let sql = "SELECT entry FROM unsent WHERE namespace = ? ORDER BY at_us, key, version LIMIT ?";
    all(db, sql, [namespace.0, limit as i64], |row| row.get(0))
}

pub fn scan(db: &Connection, after: RowId, limit: usize) -> Result<Vec<(EntityId, RowId)>> {
    let sql = "SELECT namespace, kind, name, key FROM machines WHERE key > ? ORDER BY key LIMIT ?";
    all(db, sql, [after.0, limit as i64], |row| Ok((entity_id(row)?, RowId(row.get(3)?))))
}
