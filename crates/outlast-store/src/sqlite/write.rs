//! One group of writes, as one transaction.

use std::collections::BTreeMap;

use outlast_core::{EntityId, NamespaceKey, RowId, Selector};
use prost::Message;
use rusqlite::{Connection, Error, Params, Result, params};

use super::reclaim::Eraser;
use super::{NUMBER_MAX, queues, sqlite_rowid, visibility_records};
use crate::merged::Merged;
use crate::{Disposition, Edit, ReplicationTask, StoreError, Write, alias_text};

/// Refusals are rare, so no write gets a savepoint. Instead a refused group starts over write by write to find
/// the one at fault, and then starts over again without it.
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
                    for later in index..writes.len() {
                        if writes[later].stream == write.stream {
                            results[later] = Err(error.clone());
                        }
                    }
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
    let mut entities = BTreeMap::new();
    for Write { entity_id, edits, .. } in writes {
        for edit in edits {
            let entity = entities.entry(edit.row_id).or_insert_with(|| Merged::before(entity_id, edit));
            entity.take(edit).ok_or(Error::StatementChangedRows(0))?;
            put_edit(db, entity_id, edit)?;
        }
    }
    for (row_id, entity) in &entities {
        put_row(db, *row_id, entity)?;
        put_rest(db, *row_id, entity, eraser)?;
    }
    queues::put_permits(db, writes.iter().flat_map(|write| &write.edits).flat_map(|edit| &edit.change))
}

/// What cannot be merged with the entity's other edits.
fn put_edit(db: &Connection, entity_id: &EntityId, edit: &Edit) -> Result<()> {
    if let Some(replication_task) = &edit.replication_task {
        let row = params![
            entity_id.namespace.0,
            replication_task.at.micros,
            replication_task.row_id,
            replication_task.version,
            replication_task.encode_to_vec()
        ];
        run(db, "INSERT INTO unsent VALUES (?, ?, ?, ?, ?)", row)?;
    }
    if edit.claims_name() {
        on_alias(
            db,
            "INSERT INTO aliases VALUES (?, ?, ?, ?, ?)",
            entity_id,
            &Selector::Current,
            edit.row_id,
        )?;
    }
    if let Some(change) = &edit.change {
        for batch in &change.events {
            if batch.ids.end.0 > NUMBER_MAX {
                return Err(Error::IntegralValueOutOfRange(0, batch.ids.end.0));
            }
            let row =
                params![sqlite_rowid(edit.row_id, batch.ids.end.0 - 1), batch.ids.start.0, &batch.bytes[..]];
            run(db, "INSERT INTO history VALUES (?, ?, ?)", row)?;
        }
        queues::put_tasks(db, edit.row_id, &entity_id.name, change)?;
    }
    match &edit.disposition {
        Disposition::Keep => Ok(()),
        Disposition::Supersede(selectors) => {
            remove_alias(db, entity_id, &Selector::Current, edit.row_id)?;
            let sql = "INSERT OR REPLACE INTO aliases VALUES (?, ?, ?, ?, ?)";
            selectors.iter().try_for_each(|selector| on_alias(db, sql, entity_id, selector, edit.row_id))
        }
        Disposition::Delete(selectors) => {
            let mut selectors = selectors.iter().chain([&Selector::Current]);
            selectors.try_for_each(|selector| remove_alias(db, entity_id, selector, edit.row_id))
        }
    }
}

fn put_row(db: &Connection, RowId(row_id): RowId, entity: &Merged) -> Result<()> {
    let Merged { entity_id: EntityId { namespace, kind, name }, stored_version, version, .. } = entity;
    let (inline, wake_at) = (entity.inline(), entity.wake_at.map(|at| at.map(|at| at.micros)));
    let changed = match wake_at {
        _ if *stored_version == 0 => {
            let row = params![row_id, namespace.0, kind.0, name, version, wake_at.flatten(), inline];
            run(db, "INSERT INTO machines VALUES (?, ?, ?, ?, ?, ?, ?)", row)?
        }
        // Naming `wake_at_us` at all would rewrite its index entry.
        None => {
            let sql =
                "UPDATE machines SET version = ?, state = coalesce(?, state) WHERE key = ? AND version = ?";
            run(db, sql, params![version, inline, row_id, stored_version])?
        }
        Some(wake_at) => {
            let sql = "UPDATE machines SET wake_at_us = ?, version = ?, state = coalesce(?, state)
                       WHERE key = ? AND version = ?";
            run(db, sql, params![wake_at, version, inline, row_id, stored_version])?
        }
    };
    if changed == 1 { Ok(()) } else { Err(Error::StatementChangedRows(changed)) }
}

/// The entity's patches and visibility record, or its deletion.
fn put_rest(db: &Connection, row_id: RowId, entity: &Merged, eraser: &mut Eraser) -> Result<()> {
    let [first, last] = all_rows(row_id);
    if entity.clears_patches() {
        run(db, "DELETE FROM patches WHERE id BETWEEN ? AND ?", [first, last])?;
    }
    if entity.changes_visibility() {
        visibility_records::put(db, entity.entity_id, row_id, entity.visibility.filter(|_| !entity.is_gone))?;
    }
    if entity.is_gone {
        run(db, "DELETE FROM machines WHERE key = ?", [row_id.0])?;
        if !eraser.erase_history(db, row_id)? {
            run(db, "INSERT INTO remains VALUES (?)", [row_id.0])?;
        }
        return Ok(());
    }
    if let Some(bytes) = entity.large() {
        run(db, "INSERT INTO patches VALUES (?, ?)", params![first, bytes])?;
    }
    if !entity.patch.is_empty() {
        let sql = "SELECT coalesce(max(id), ?1) FROM patches WHERE id BETWEEN ?1 AND ?2";
        let previous: i64 = db.prepare_cached(sql)?.query_row([first, last], |row| row.get(0))?;
        run(db, "INSERT INTO patches VALUES (?, ?)", params![last.min(previous + 1), entity.patch])?;
    }
    Ok(())
}

pub fn forget_replication_tasks(
    db: &Connection,
    namespace: NamespaceKey,
    entries: &[ReplicationTask],
) -> Result<()> {
    let transaction = db.unchecked_transaction()?;
    for ReplicationTask { at, row_id, version, .. } in entries {
        let sql = "DELETE FROM unsent WHERE (namespace, at_us, key, version) = (?, ?, ?, ?)";
        run(db, sql, [namespace.0, at.micros, *row_id, *version])?;
    }
    transaction.commit()
}

/// The first and last `id` that an entity can have in `history` and `patches`.
pub fn all_rows(row_id: RowId) -> [i64; 2] {
    [sqlite_rowid(row_id, 0), sqlite_rowid(row_id, NUMBER_MAX)]
}

fn remove_alias(db: &Connection, entity_id: &EntityId, selector: &Selector, row_id: RowId) -> Result<()> {
    let sql = "DELETE FROM aliases WHERE (namespace, kind, name, alias, key) = (?, ?, ?, ?, ?)";
    on_alias(db, sql, entity_id, selector, row_id)
}

fn on_alias(
    db: &Connection,
    sql: &str,
    entity_id: &EntityId,
    selector: &Selector,
    row_id: RowId,
) -> Result<()> {
    run(
        db,
        sql,
        params![entity_id.namespace.0, entity_id.kind.0, entity_id.name, alias_text(selector), row_id.0],
    )
    .map(drop)
}
