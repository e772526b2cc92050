//! Reads rows.

use std::ops::Range;

use outlast_core::{EntityId, Kind, NamespaceKey, RowId, Time};
use rusqlite::types::ValueRef;
use rusqlite::{Connection, Result};

use super::layout::{self, NUMBER_MAX, Type, bind, columns, key_columns, read_row, read_whole_row, typed};
use crate::row::row;
use crate::{BacklogSize, DueTimer, Filter, Keys, Lookup, Output, Row, Select, Table, Watched};

pub fn select(db: &Connection, select: &Select) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    match &select.keys {
        Keys::Range(keys) => {
            let (condition, values) = layout::within(select.table, keys);
            select_where(db, select, &statement(select, &condition), values, &mut rows)?;
        }
        Keys::AnyOf(keys) => {
            let table = select.table;
            let condition = if layout::has_packed_key(table) {
                "id >= ? AND id < ?".to_owned()
            } else {
                layout::compare(key_columns(table), "=")
            };
            let sql = statement(select, &condition);
            let mut keys = Vec::from_iter(keys);
            if select.is_descending {
                keys.reverse();
            }
            for key in keys {
                let values = if layout::has_packed_key(table) {
                    let ids = layout::ids_of(key.int(0));
                    vec![ValueRef::Integer(ids.start), ValueRef::Integer(ids.end)]
                } else {
                    typed(key_columns(table), &key.0).collect()
                };
                select_where(db, select, &sql, values, &mut rows)?;
            }
        }
    }
    Ok(rows)
}

/// Takes the values of `condition`, then the ends of each filter of times, then the limit and the offset.
fn statement(select: &Select, condition: &str) -> String {
    let all = columns(select.table);
    let ((last, _), others) = all.split_last().expect("a table has columns");
    let mut rows = format!("FROM {} WHERE {condition}", select.table.stored_name());
    for filter in &select.filters {
        // The plus keeps SQLite from seeking by the filter.
        rows += &match filter {
            Filter::Time(column, _) => format!(" AND +{0} >= ? AND +{0} < ?", all[*column].0),
            Filter::MainAlias => " AND (+alias = '' OR +alias >= 'id:' AND +alias < 'id;')".to_owned(),
        };
    }
    let given = match select.output {
        Output::Rows => layout::names(all),
        Output::WithoutLastColumn => layout::names(others),
        Output::WithLengthOfLastColumn => format!("{}, length({last})", layout::names(others)),
        Output::Count if select.limit == usize::MAX => {
            return format!("SELECT count(*) {rows} LIMIT +? OFFSET +?");
        }
        Output::Count => return format!("SELECT count(*) FROM (SELECT 1 {rows} LIMIT +? OFFSET +?)"),
    };
    let direction = if select.is_descending { " DESC" } else { "" };
    let order =
        Vec::from_iter(key_columns(select.table).iter().map(|(name, _)| format!("{name}{direction}")));
    format!("SELECT {given} {rows} ORDER BY {} LIMIT +? OFFSET +?", order.join(", "))
}

/// Adds to `rows`, until they reach the select's limit.
fn select_where(
    db: &Connection,
    select: &Select,
    sql: &str,
    values: Vec<ValueRef>,
    rows: &mut Vec<Row>,
) -> Result<()> {
    let limit = i64::try_from(select.limit - rows.len()).unwrap_or(i64::MAX);
    let filters = select.filters.iter().flat_map(|filter| match filter {
        Filter::Time(_, times) => vec![times.start, times.end],
        Filter::MainAlias => Vec::new(),
    });
    let numbers = filters.chain([limit, select.offset as i64]).map(ValueRef::Integer);
    let mut statement = db.prepare_cached(sql)?;
    bind(&mut statement, values.into_iter().chain(numbers))?;

    let ((_, last), others) = columns(select.table).split_last().expect("a table has columns");
    let types = |last: Option<Type>| others.iter().map(|(_, kind)| *kind).chain(last);
    let mut found = statement.raw_query();
    while let Some(stored) = found.next()? {
        rows.push(match select.output {
            Output::Rows => read_row(select.table, types(Some(*last)), stored)?,
            Output::WithoutLastColumn => read_row(select.table, types(None), stored)?,
            Output::WithLengthOfLastColumn => read_row(select.table, types(Some(Type::Int)), stored)?,
            Output::Count => row![stored.get::<_, i64>(0)?],
        });
    }
    Ok(())
}

pub fn entity(db: &Connection, lookup: &Lookup) -> Result<Vec<Row>> {
    // One statement, so that the row and its patches are of one moment.
    macro_rules! with_row_id {
        ($row_id:literal) => {
            db.prepare_cached(concat!(
                "SELECT m.*, p.id, p.bytes FROM machines m
                 LEFT JOIN patches p ON p.id BETWEEN m.key << 24 AND m.key << 24 | 0xffffff
                 WHERE m.key = ",
                $row_id,
                " ORDER BY p.id"
            ))?
        };
    }
    let mut statement;
    match lookup {
        Lookup::RowId(RowId(row_id)) => {
            statement = with_row_id!("?");
            statement.raw_bind_parameter(1, row_id)?;
        }
        Lookup::Alias(key) => {
            statement =
                with_row_id!("(SELECT key FROM aliases WHERE (namespace, kind, name, alias) = (?, ?, ?, ?))");
            bind(&mut statement, typed(columns(Table::Aliases), &key.0))?;
        }
    }
    let patch_at = columns(Table::Entities).len();
    let (mut found, mut rows) = (statement.raw_query(), Vec::new());
    while let Some(stored) = found.next()? {
        if rows.is_empty() {
            rows.push(read_whole_row(Table::Entities, stored)?);
        }
        if let Some(id) = stored.get::<_, Option<i64>>(patch_at)? {
            rows.push(row![id >> 24, id & NUMBER_MAX, stored.get_ref(patch_at + 1)?.as_blob()?]);
        }
    }
    Ok(rows)
}

pub fn history(
    db: &Connection,
    RowId(row_id): RowId,
    event_ids: Range<i64>,
    bytes_max: usize,
) -> Result<Vec<Row>> {
    let mut statement = db.prepare_cached("SELECT * FROM history WHERE id >= ? AND id < ? ORDER BY id")?;
    let mut found =
        statement.query([layout::packed_id(row_id, event_ids.start), layout::ids_of(row_id).end])?;
    let mut batches = Vec::new();
    let mut bytes = 0;
    let mut next_id = event_ids.start;
    while next_id < event_ids.end
        && bytes <= bytes_max
        && let Some(stored) = found.next()?
    {
        let batch = read_whole_row(Table::History, stored)?;
        bytes += batch.bytes(3).len();
        next_id = batch.int(1) + 1;
        batches.push(batch);
    }
    Ok(batches)
}

pub fn due_timers(db: &Connection, watched: &Watched, before: Time, limit: usize) -> Result<Vec<DueTimer>> {
    let sql = "SELECT namespace, kind, name, key, wake_at_us FROM machines WHERE wake_at_us < ? ORDER BY wake_at_us";
    let timer = |row: &rusqlite::Row| {
        Ok(DueTimer {
            entity_id: EntityId {
                namespace: NamespaceKey(row.get(0)?),
                kind: Kind(row.get(1)?),
                name: row.get(2)?,
            },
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

pub fn backlog_size(db: &Connection, queue: &Row, recent_from: Time) -> Result<Vec<BacklogSize>> {
    let mut statement = db.prepare_cached(
        "SELECT rank, count(*), min(ready_at_us), sum(ready_at_us >= ?4) FROM backlog
         WHERE (namespace, kind, queue) = (?1, ?2, ?3) GROUP BY rank ORDER BY rank",
    )?;
    bind(
        &mut statement,
        typed(columns(Table::Backlog), &queue.0).chain([ValueRef::Integer(recent_from.micros)]),
    )?;
    let size = |row: &rusqlite::Row| {
        Ok(BacklogSize {
            priority_level: row.get(0)?,
            count: row.get::<_, i64>(1)?.unsigned_abs(),
            oldest: Time { micros: row.get(2)? },
            recent_count: row.get::<_, i64>(3)?.unsigned_abs(),
        })
    };
    statement.raw_query().mapped(size).collect()
}
