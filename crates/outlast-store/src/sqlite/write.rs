//! One group of writes, as one transaction.

use std::collections::BTreeMap;

use outlast_core::{Address, Alias, Key, NamespaceKey};
use prost::Message;
use rusqlite::{Connection, Error, Params, Result, params};

use super::reclaim::Eraser;
use super::{NUMBER_MAX, listings, queues, row_id};
use crate::merged::Merged;
use crate::{Edit, Fate, StoreError, Unsent, Write, alias_text};

/// A refusal is rare, so the group starts over to find it, and again without it. That spares each write
/// a savepoint.
pub fn group(db: &Connection, writes: &[Write]) -> Result<Vec<crate::Result<()>>> {
    let transaction = db.unchecked_transaction()?;
    match apply(db, writes, &mut Eraser::default()).map_err(StoreError::from) {
        Ok(()) => return transaction.commit().map(|()| vec![Ok(()); writes.len()]),
        Err(StoreError::Refused(_)) => drop(transaction),
        Err(error) => return Ok(vec![Err(error); writes.len()]),
    }
    let mut results = vec![Ok(()); writes.len()];
    'again: loop {
        let (transaction, mut eraser) = (db.unchecked_transaction()?, Eraser::default());
        for (index, write) in writes.iter().enumerate() {
            if results[index].is_err() {
                continue;
            }
            match apply(db, std::slice::from_ref(write), &mut eraser).map_err(StoreError::from) {
                Ok(()) => continue,
                Err(error @ StoreError::Refused(_)) => {
                    let lane = (index..writes.len()).filter(|later| writes[*later].lane == write.lane);
                    lane.for_each(|later| results[later] = Err(error.clone()));
                }
                Err(error) => return Ok(vec![Err(error); writes.len()]),
            };
            continue 'again;
        }
        return transaction.commit().map(|()| results);
    }
}

pub fn run(db: &Connection, sql: &str, params: impl Params) -> Result<usize> {
    db.prepare_cached(sql)?.execute(params)
}

fn apply(db: &Connection, writes: &[Write], eraser: &mut Eraser) -> Result<()> {
    let mut machines = BTreeMap::new();
    for Write { address, edits, .. } in writes {
        for edit in edits {
            let machine = machines.entry(edit.key).or_insert_with(|| Merged::before(address, edit));
            machine.take(edit).ok_or(Error::StatementChangedRows(0))?;
            put_edit(db, address, edit)?;
        }
    }
    for (key, machine) in &machines {
        put_row(db, *key, machine)?;
        put_rest(db, *key, machine, eraser)?;
    }
    queues::put_seats(db, writes.iter().flat_map(|write| &write.edits).flat_map(|edit| &edit.change))
}

/// What cannot be merged with the machine's other edits.
fn put_edit(db: &Connection, address: &Address, edit: &Edit) -> Result<()> {
    if let Some(unsent) = &edit.unsent {
        let row = params![
            address.namespace.0,
            unsent.at.micros,
            unsent.key,
            unsent.version,
            unsent.encode_to_vec()
        ];
        run(db, "INSERT INTO unsent VALUES (?, ?, ?, ?, ?)", row)?;
    }
    if edit.claims_name() {
        on_alias(db, "INSERT INTO aliases VALUES (?, ?, ?, ?, ?)", address, &Alias::Current, edit.key)?;
    }
    if let Some(change) = &edit.change {
        for batch in &change.events {
            if batch.ids.end > NUMBER_MAX {
                return Err(Error::IntegralValueOutOfRange(0, batch.ids.end));
            }
            let row = params![row_id(edit.key, batch.ids.end - 1), batch.ids.start, &batch.bytes[..]];
            run(db, "INSERT INTO history VALUES (?, ?, ?)", row)?;
        }
        queues::put_tasks(db, edit.key, &address.name, change)?;
    }
    match &edit.fate {
        Fate::Stays => Ok(()),
        Fate::Retires(aliases) => {
            remove_alias(db, address, &Alias::Current, edit.key)?;
            let sql = "INSERT OR REPLACE INTO aliases VALUES (?, ?, ?, ?, ?)";
            aliases.iter().try_for_each(|alias| on_alias(db, sql, address, alias, edit.key))
        }
        Fate::Goes(aliases) => {
            let mut aliases = aliases.iter().chain([&Alias::Current]);
            aliases.try_for_each(|alias| remove_alias(db, address, alias, edit.key))
        }
    }
}

fn put_row(db: &Connection, Key(key): Key, machine: &Merged) -> Result<()> {
    let Merged { address: Address { namespace, kind, name }, stored_version, version, .. } = machine;
    let (inline, wake_at) = (machine.inline(), machine.wake_at.map(|at| at.map(|at| at.micros)));
    let changed = match wake_at {
        _ if *stored_version == 0 => {
            let row = params![key, namespace.0, kind.0, name, version, wake_at.flatten(), inline];
            run(db, "INSERT INTO machines VALUES (?, ?, ?, ?, ?, ?, ?)", row)?
        }
        // Naming `wake_at_us` at all would rewrite its index entry.
        None => {
            let sql =
                "UPDATE machines SET version = ?, state = coalesce(?, state) WHERE key = ? AND version = ?";
            run(db, sql, params![version, inline, key, stored_version])?
        }
        Some(wake_at) => {
            let sql = "UPDATE machines SET wake_at_us = ?, version = ?, state = coalesce(?, state)
                       WHERE key = ? AND version = ?";
            run(db, sql, params![wake_at, version, inline, key, stored_version])?
        }
    };
    if changed == 1 { Ok(()) } else { Err(Error::StatementChangedRows(changed)) }
}

fn put_rest(db: &Connection, key: Key, machine: &Merged, eraser: &mut Eraser) -> Result<()> {
    let [first, last] = all_rows(key);
    if machine.clears_patches() {
        run(db, "DELETE FROM patches WHERE id BETWEEN ? AND ?", [first, last])?;
    }
    if machine.changes_listing() {
        listings::put(db, machine.address, key, machine.listing.filter(|_| !machine.is_gone))?;
    }
    if machine.is_gone {
        run(db, "DELETE FROM machines WHERE key = ?", [key.0])?;
        if !eraser.erase_history(db, key)? {
            run(db, "INSERT INTO remains VALUES (?)", [key.0])?;
        }
        return Ok(());
    }
    if let Some(bytes) = machine.large() {
        run(db, "INSERT INTO patches VALUES (?, ?)", params![first, bytes])?;
    }
    if !machine.patch.is_empty() {
        let sql = "SELECT coalesce(max(id), ?1) FROM patches WHERE id BETWEEN ?1 AND ?2";
        let previous: i64 = db.prepare_cached(sql)?.query_row([first, last], |row| row.get(0))?;
        run(db, "INSERT INTO patches VALUES (?, ?)", params![last.min(previous + 1), machine.patch])?;
    }
    Ok(())
}

pub fn forget_unsent(db: &Connection, namespace: NamespaceKey, entries: &[Unsent]) -> Result<()> {
    let transaction = db.unchecked_transaction()?;
    for Unsent { at, key, version, .. } in entries {
        let sql = "DELETE FROM unsent WHERE (namespace, at_us, key, version) = (?, ?, ?, ?)";
        run(db, sql, [namespace.0, at.micros, *key, *version])?;
    }
    transaction.commit()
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
