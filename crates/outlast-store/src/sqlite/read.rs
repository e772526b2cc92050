//! The queries.

use std::ops::Range;

use outlast_core::{Address, Alias, Events, Key, Kind, NamespaceKey, Time};
use rusqlite::{Connection, Params, Result, Row, params};

use super::{NUMBER_MAX, row_id};
use crate::{Alarm, Record, Resident, Watched, alias_text};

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
fn address(row: &Row) -> Result<Address> {
    Ok(Address { namespace: NamespaceKey(row.get(0)?), kind: Kind(row.get(1)?), name: row.get(2)? })
}

pub fn record(db: &Connection, address: &Address, alias: &Alias) -> Result<Option<Record>> {
    // One statement, so that the row and its patches are of one moment.
    let sql = "SELECT m.key, m.version, m.wake_at_us, m.state, p.id & ?6, p.bytes FROM machines m
               LEFT JOIN patches p ON p.id BETWEEN m.key << 24 AND m.key << 24 | ?6
               WHERE m.key = coalesce(?5, (SELECT key FROM aliases WHERE (namespace, kind, name, alias) = (?1, ?2, ?3, ?4)))
                 AND (m.namespace, m.kind, m.name) = (?1, ?2, ?3)
               ORDER BY p.id";
    let key = if let Alias::Key(key) = alias { Some(key.0) } else { None };
    let mut statement = db.prepare_cached(sql)?;
    let mut rows = statement.query(params![
        address.namespace.0,
        address.kind.0,
        address.name,
        alias_text(alias),
        key,
        NUMBER_MAX
    ])?;
    let mut record = None;
    while let Some(row) = rows.next()? {
        let record = match &mut record {
            Some(record) => record,
            None => {
                let (key, version, state) = (Key(row.get(0)?), row.get(1)?, row.get(3)?);
                record.insert(Record { key, version, wake_at: time(row, 2)?, state, patch_bytes: 0 })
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

pub fn events(db: &Connection, key: Key, ids: Range<i64>, bytes_max: usize) -> Result<Vec<Events>> {
    let sql = "SELECT first_event_id, id & ?3, events FROM history WHERE id BETWEEN ?1 AND ?2 ORDER BY id";
    let mut statement = db.prepare_cached(sql)?;
    let mut rows = statement.query([row_id(key, ids.start), row_id(key, NUMBER_MAX), NUMBER_MAX])?;
    let (mut batches, mut bytes, mut next_id) = (Vec::new(), 0, ids.start);
    while next_id < ids.end
        && bytes <= bytes_max
        && let Some(row) = rows.next()?
    {
        let batch =
            Events { ids: row.get(0)?..row.get::<_, i64>(1)? + 1, bytes: row.get::<_, Vec<u8>>(2)?.into() };
        (bytes, next_id) = (bytes + batch.bytes.len(), batch.ids.end);
        batches.push(batch);
    }
    Ok(batches)
}

pub fn alarms(db: &Connection, watched: &Watched, before: Time, limit: usize) -> Result<Vec<Alarm>> {
    let sql = "SELECT namespace, kind, name, key, wake_at_us FROM machines WHERE wake_at_us < ? ORDER BY wake_at_us";
    let alarm = |row: &Row| {
        Ok(Alarm { address: address(row)?, key: Key(row.get(3)?), at: Time { micros: row.get(4)? } })
    };
    let is_wanted = |alarm: &Result<Alarm>| !alarm.as_ref().is_ok_and(|it| !watched.contains(&it.address));
    db.prepare_cached(sql)?.query_map([before.micros], alarm)?.filter(is_wanted).take(limit).collect()
}

pub fn residents(db: &Connection, namespace: NamespaceKey, limit: usize) -> Result<Vec<Resident>> {
    let sql = "SELECT DISTINCT a.namespace, a.kind, a.name, key, version
               FROM aliases a JOIN machines USING (key) WHERE a.namespace = ? LIMIT ?";
    all(db, sql, [namespace.0, limit as i64], |row| {
        Ok(Resident { address: address(row)?, key: Key(row.get(3)?), version: row.get(4)? })
    })
}

pub fn unsent(db: &Connection, namespace: NamespaceKey, limit: usize) -> Result<Vec<Vec<u8>>> {
    let sql = "SELECT entry FROM unsent WHERE namespace = ? ORDER BY at_us, key, version LIMIT ?";
    all(db, sql, [namespace.0, limit as i64], |row| row.get(0))
}

pub fn scan(db: &Connection, after: Key, limit: usize) -> Result<Vec<(Address, Key)>> {
    let sql = "SELECT namespace, kind, name, key FROM machines WHERE key > ? ORDER BY key LIMIT ?";
    all(db, sql, [after.0, limit as i64], |row| Ok((address(row)?, Key(row.get(3)?))))
}
