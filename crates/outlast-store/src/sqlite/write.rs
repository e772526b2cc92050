//! One group of writes, as one transaction.

use std::collections::BTreeMap;

use outlast_core::{Address, Alias, Change, Key, State};
use rusqlite::{Connection, Error, Params, Result, params};

use super::reclaim::Eraser;
use super::{NUMBER_MAX, listings, queues, row_id};
use crate::{Edit, Fate, INLINE_STATE_BYTES_MAX, StoreError, Write, alias_text};

/// A refusal is rare, so the group starts over without that write. That spares each write a savepoint.
pub fn group(db: &Connection, writes: &[Write]) -> Result<Vec<crate::Result<()>>> {
    let mut refused: BTreeMap<u64, (usize, StoreError)> = BTreeMap::new();
    let result =
        |refused: &BTreeMap<u64, (usize, StoreError)>, index: usize| match refused.get(&writes[index].lane) {
            Some((first, error)) if *first <= index => Err(error.clone()),
            _ => Ok(()),
        };
    'again: loop {
        let (transaction, mut eraser) = (db.unchecked_transaction()?, Eraser::default());
        for (index, write) in writes.iter().enumerate() {
            if result(&refused, index).is_err() {
                continue;
            }
            match write
                .edits
                .iter()
                .try_for_each(|edit| apply(db, &write.address, edit, &mut eraser))
                .map_err(StoreError::from)
            {
                Ok(()) => continue,
                Err(error @ StoreError::Refused(_)) => refused.insert(write.lane, (index, error)),
                Err(error) => return Ok(vec![Err(error); writes.len()]),
            };
            continue 'again;
        }
        let landed = writes.iter().enumerate().filter(|(index, _)| result(&refused, *index).is_ok());
        queues::put_seats(db, landed.flat_map(|(_, write)| &write.edits).flat_map(|edit| &edit.change))?;
        transaction.commit()?;
        return Ok((0..writes.len()).map(|index| result(&refused, index)).collect());
    }
}

pub fn run(db: &Connection, sql: &str, params: impl Params) -> Result<usize> {
    db.prepare_cached(sql)?.execute(params)
}

fn apply(db: &Connection, address: &Address, edit: &Edit, eraser: &mut Eraser) -> Result<()> {
    let state = edit.change.as_ref().map(|change| &change.state);
    put_row(db, address, edit, state)?;
    if let Some(change) = &edit.change {
        put_change(db, address, edit, change)?;
    }
    match &edit.fate {
        Fate::Stays => Ok(()),
        Fate::Retires(aliases) => {
            remove_alias(db, address, &Alias::Current, edit.key)?;
            let sql = "INSERT OR REPLACE INTO aliases VALUES (?, ?, ?, ?, ?)";
            aliases.iter().try_for_each(|alias| on_alias(db, sql, address, alias, edit.key))
        }
        Fate::Goes(aliases) => {
            run(db, "DELETE FROM machines WHERE key = ?", [edit.key.0])?;
            listings::put(db, address, edit.key, None)?;
            if !eraser.erase_history(db, edit.key)? {
                run(db, "INSERT INTO remains VALUES (?)", [edit.key.0])?;
            }
            run(db, "DELETE FROM patches WHERE id BETWEEN ? AND ?", all_rows(edit.key))?;
            aliases
                .iter()
                .chain([&Alias::Current])
                .try_for_each(|alias| remove_alias(db, address, alias, edit.key))
        }
    }
}

fn put_row(db: &Connection, address: &Address, edit: &Edit, state: Option<&State>) -> Result<()> {
    let Edit { key: Key(key), version, .. } = *edit;
    let inline = match state {
        Some(State::Whole(bytes)) if bytes.len() <= INLINE_STATE_BYTES_MAX => Some(bytes.as_slice()),
        Some(State::Whole(_)) => Some([].as_slice()),
        _ => None,
    };
    let wake_at = edit.wake_at.map(|at| at.map(|at| at.micros));
    let changed = match wake_at {
        _ if version == 0 => {
            on_alias(db, "INSERT INTO aliases VALUES (?, ?, ?, ?, ?)", address, &Alias::Current, edit.key)?;
            let row =
                params![key, address.namespace.0, address.kind.0, address.name, wake_at.flatten(), inline];
            run(db, "INSERT INTO machines VALUES (?, ?, ?, ?, 1, ?, ?)", row)?
        }
        // Naming `wake_at_us` at all would rewrite its index entry.
        None => {
            let sql = "UPDATE machines SET version = ?2 + 1, state = coalesce(?3, state) WHERE key = ?1 AND version = ?2";
            run(db, sql, params![key, version, inline])?
        }
        Some(wake_at) => {
            let sql = "UPDATE machines SET version = ?2 + 1, state = coalesce(?3, state), wake_at_us = ?4
                       WHERE key = ?1 AND version = ?2";
            run(db, sql, params![key, version, inline, wake_at])?
        }
    };
    if changed == 1 { Ok(()) } else { Err(Error::StatementChangedRows(changed)) }
}

fn put_change(db: &Connection, address: &Address, edit: &Edit, change: &Change) -> Result<()> {
    let [first, last] = all_rows(edit.key);
    match &change.state {
        State::Whole(bytes) => {
            if edit.version > 0 {
                run(db, "DELETE FROM patches WHERE id BETWEEN ? AND ?", [first, last])?;
            }
            if bytes.len() > INLINE_STATE_BYTES_MAX {
                run(db, "INSERT INTO patches VALUES (?, ?)", params![first, bytes])?;
            }
        }
        State::Patch(bytes) => {
            let sql = "SELECT coalesce(max(id), ?1) FROM patches WHERE id BETWEEN ?1 AND ?2";
            let previous: i64 = db.prepare_cached(sql)?.query_row([first, last], |row| row.get(0))?;
            run(db, "INSERT INTO patches VALUES (?, ?)", params![last.min(previous + 1), bytes])?;
        }
    }
    if let Some(listing) = &change.listing {
        listings::put(db, address, edit.key, Some(listing))?;
    }
    for batch in &change.events {
        if batch.ids.end > NUMBER_MAX {
            return Err(Error::IntegralValueOutOfRange(0, batch.ids.end));
        }
        let row = params![row_id(edit.key, batch.ids.end - 1), batch.ids.start, &batch.bytes[..]];
        run(db, "INSERT INTO history VALUES (?, ?, ?)", row)?;
    }
    queues::put_tasks(db, edit.key, &address.name, change)
}

pub fn all_rows(key: Key) -> [i64; 2] {
    [row_id(key, 0), row_id(key, NUMBER_MAX)]
}

fn remove_alias(db: &Connection, address: &Address, alias: &Alias, key: Key) -> Result<()> {
    let sql = "DELETE FROM aliases WHERE (namespace, kind, name, alias, key) = (?, ?, ?, ?, ?)";
    on_alias(db, sql, address, alias, key)
}

fn on_alias(db: &Connection, sql: &str, address: &Address, alias: &Alias, key: Key) -> Result<()> {
    run(db, sql, params![address.namespace.0, address.kind.0, address.name, alias_text(alias), key.0])
        .map(drop)
}
