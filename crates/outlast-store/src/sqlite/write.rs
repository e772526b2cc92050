//! Applies mutations, as one transaction.

use std::sync::LazyLock;

use outlast_core::RowId;
use rusqlite::types::ValueRef;
use rusqlite::{Connection, Error, Params, Result, params};

use super::layout::{
    self, NUMBER_MAX, columns, has_packed_key, ids_of, key_columns, names, packed_id, typed,
};
use crate::{EntityUpdate, LogTruncation, Mutation, Row, Table};

/// Made once, since a commit runs dozens.
struct Statements {
    insert: String,
    put: String,
    /// By the number of columns that are matched, from 1.
    deletes: Vec<String>,
}

fn statements(table: Table) -> &'static Statements {
    static ALL: LazyLock<[Statements; Table::ALL.len()]> = LazyLock::new(|| Table::ALL.map(Statements::of));
    &ALL[table as usize]
}

impl Statements {
    fn of(table: Table) -> Self {
        let (name, all) = (table.stored_name(), columns(table));
        let verb = if table == Table::IndexEntries { "INSERT OR IGNORE" } else { "INSERT" };
        let insert = format!("{verb} INTO {name} VALUES ({})", layout::places(all));
        let values = &all[key_columns(table).len()..];
        let new_values = Vec::from_iter(values.iter().map(|(name, _)| format!("excluded.{name}")));
        let put =
            format!("{insert} ON CONFLICT DO UPDATE SET ({}) = ({})", names(values), new_values.join(", "));
        let delete = |count| format!("DELETE FROM {name} WHERE {}", layout::compare(&all[..count], "="));
        Self { insert, put, deletes: (1..=all.len()).map(delete).collect() }
    }
}

/// With prepared statements, since `Connection::transaction` would parse two for each commit.
pub fn transaction(db: &Connection, mutations: &[Mutation]) -> Result<()> {
    let committed = begin(db, mutations).and_then(|()| run(db, "COMMIT", []).map(drop));
    // Some errors end the transaction by themselves.
    if !db.is_autocommit() {
        run(db, "ROLLBACK", [])?;
    }
    committed
}

/// Leaves the transaction open.
pub fn begin(db: &Connection, mutations: &[Mutation]) -> Result<()> {
    run(db, "BEGIN", [])?;
    mutations.iter().try_for_each(|mutation| apply(db, mutation).map(drop))
}

/// Gives the number of rows that changed.
fn apply(db: &Connection, mutation: &Mutation) -> Result<usize> {
    match mutation {
        Mutation::Insert(table, row) => run_on_row(db, &statements(*table).insert, *table, row),
        Mutation::Put(table, row) => run_on_row(db, &statements(*table).put, *table, row),
        Mutation::Delete(Table::Patches, entity) => {
            let ids = ids_of(entity.int(0));
            run(db, "DELETE FROM patches WHERE id >= ? AND id < ?", [ids.start, ids.end])
        }
        Mutation::Delete(table, row) => {
            run_on_row(db, &statements(*table).deletes[row.0.len() - 1], *table, row)
        }
        Mutation::UpdateEntity(update) => match update_entity(db, update)? {
            0 => Err(Error::StatementChangedRows(0)),
            changed => Ok(changed),
        },
        Mutation::AppendPatch(RowId(row_id), bytes) => {
            let ids = ids_of(*row_id);
            let sql = "SELECT coalesce(max(id), ?1) FROM patches WHERE id >= ?1 AND id < ?2";
            let previous: i64 = db.prepare_cached(sql)?.query_row([ids.start, ids.end], |row| row.get(0))?;
            run(db, &statements(Table::Patches).insert, params![(previous + 1).min(ids.end - 1), bytes])
        }
        Mutation::TruncateHistory { row_id: RowId(row_id), last_kept } => {
            let sql = "DELETE FROM history WHERE id > ? AND id < ?";
            run(db, sql, [packed_id(*row_id, *last_kept), ids_of(*row_id).end])
        }
        Mutation::AddPermits(key, sum) => add_permits(db, key, *sum),
        &Mutation::TruncateLog(LogTruncation { log_id, last, count }) => {
            match run(db, "DELETE FROM log WHERE log_id = ? AND number <= ?", [log_id, last])? {
                changed if changed as i64 == count => Ok(changed),
                changed => Err(Error::StatementChangedRows(changed)),
            }
        }
    }
}

fn update_entity(db: &Connection, update: &EntityUpdate) -> Result<usize> {
    let EntityUpdate { row_id: RowId(row_id), stored_version, version, wake_at, state } = update;
    // Naming `wake_at_us` at all would rewrite its index entry.
    let Some(wake_at) = wake_at else {
        let sql = "UPDATE machines SET version = ?, state = coalesce(?, state) WHERE key = ? AND version = ?";
        return run(db, sql, params![version, state, row_id, stored_version]);
    };
    let sql = "UPDATE machines SET wake_at_us = ?, version = ?, state = coalesce(?, state) WHERE key = ? AND version = ?";
    run(db, sql, params![wake_at.map(|at| at.micros), version, state, row_id, stored_version])
}

fn add_permits(db: &Connection, key: &Row, sum: i64) -> Result<usize> {
    let values = || typed(columns(Table::Permits), &key.0).chain([ValueRef::Integer(sum)]);
    let delete_if_zero =
        "DELETE FROM seats WHERE (namespace, kind, queue, scope) = (?, ?, ?, ?) AND taken + ? = 0";
    if sum < 0 && run_on_values(db, delete_if_zero, values())? == 1 {
        return Ok(1);
    }
    run_on_values(
        db,
        "INSERT INTO seats VALUES (?, ?, ?, ?, ?5) ON CONFLICT DO UPDATE SET taken = taken + ?5",
        values(),
    )
}

fn run_on_row(db: &Connection, sql: &str, table: Table, row: &Row) -> Result<usize> {
    if !has_packed_key(table) {
        return run_on_values(db, sql, typed(columns(table), &row.0));
    }
    let (row_id, number) = (row.int(0), row.int(1));
    if number > NUMBER_MAX {
        return Err(Error::IntegralValueOutOfRange(1, number));
    }
    let id = ValueRef::Integer(packed_id(row_id, number));
    run_on_values(db, sql, [id].into_iter().chain(typed(&columns(table)[1..], &row.0[2..])))
}

fn run_on_values<'a>(
    db: &Connection,
    sql: &str,
    values: impl Iterator<Item = ValueRef<'a>>,
) -> Result<usize> {
    let mut statement = db.prepare_cached(sql)?;
    layout::bind(&mut statement, values)?;
    statement.raw_execute()
}

fn run(db: &Connection, sql: &str, params: impl Params) -> Result<usize> {
    db.prepare_cached(sql)?.execute(params)
}
