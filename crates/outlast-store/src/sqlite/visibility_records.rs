//! Writing, listing and counting visibility records. The SQL is fixed: a query only picks what to bind.

use std::collections::{BinaryHeap, HashSet};
use std::ops::{ControlFlow, Range};

use outlast_core::search::{Attributes, VisibilityRecord};
use outlast_core::{EntityId, RowId};
use rusqlite::types::ValueRef;
use rusqlite::{CachedStatement, Connection, OptionalExtension, Result, Rows, params};

use super::write::run;
use crate::Search;
use crate::plan::{self, IndexEntry, Plan, Position, Scan};
use crate::search::{Groups, Index};

/// Writes only the index entries that differ from those of the visibility record that it replaces.
pub fn put(
    db: &Connection,
    entity_id: &EntityId,
    RowId(row_id): RowId,
    visibility: Option<&VisibilityRecord>,
) -> Result<()> {
    let sql = "SELECT attributes FROM listings WHERE key = ?";
    let old: Option<Vec<u8>> = db.prepare_cached(sql)?.query_row([row_id], |row| row.get(0)).optional()?;
    let entries_of = |attributes| plan::index_entries(attributes, row_id);
    let old = old.as_deref().map(Attributes).map(entries_of).unwrap_or_default();
    let new = visibility.map(VisibilityRecord::attributes).map(entries_of).unwrap_or_default();
    let run_for = |sql: &str, (name, value, at): &IndexEntry| {
        let EntityId { namespace, kind, .. } = entity_id;
        run(db, sql, params![namespace.0, kind.0, name, value, at.closed_us, at.started_us, row_id])
    };
    for index_entry in old.difference(&new) {
        let sql = "DELETE FROM terms WHERE (namespace, kind, name, value, closed_us, started_us, key) = (?, ?, ?, ?, ?, ?, ?)";
        run_for(sql, index_entry)?;
    }
    for index_entry in new.difference(&old) {
        run_for("INSERT OR IGNORE INTO terms VALUES (?, ?, ?, ?, ?, ?, ?)", index_entry)?;
    }
    match visibility {
        Some(VisibilityRecord { attributes, summary }) => {
            let sql = "INSERT INTO listings VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET attributes = ?2, summary = ?3";
            run(db, sql, params![row_id, attributes, summary])
        }
        None => run(db, "DELETE FROM listings WHERE key = ?", [row_id]),
    }
    .map(drop)
}

/// One search, which must run inside one transaction.
pub struct Reader<'a> {
    pub db: &'a Connection,
    pub search: &'a Search,
    /// Asked between rows, since judging one is work that SQLite does not see.
    pub must_stop: &'a dyn Fn() -> Result<()>,
}

impl Index for Reader<'_> {
    type Error = rusqlite::Error;

    fn search(&self) -> &Search {
        self.search
    }

    fn size(&self, scans: &[Scan], most: u64) -> Result<u64> {
        scans.iter().try_fold(0, |rows, scan| {
            (self.must_stop)()?;
            let mut statement =
                self.prepare("SELECT count(*) FROM (SELECT 1", scan, None, "LIMIT +:most)")?;
            statement.raw_bind_parameter(":most", (most - rows) as i64)?;
            Ok(rows + only_count(statement)?)
        })
    }

    fn name_after(&self, names: Range<Vec<u8>>, rows: i64) -> Result<Option<Vec<u8>>> {
        let end = "ORDER BY name LIMIT 1 OFFSET :far";
        let mut statement = self.prepare("SELECT name", &Scan::Names(names), None, end)?;
        statement.raw_bind_parameter(":far", rows)?;
        statement.raw_query().next()?.map(|row| row.get(0).map(String::into_bytes)).transpose()
    }

    fn count_index_entries(&self, plan: &Plan, scans: &[Scan]) -> Result<Option<u64>> {
        let count = |scan| only_count(self.prepare("SELECT count(*)", scan, Some(plan), "")?);
        scans.iter().map(count).sum::<Result<_>>().map(Some)
    }

    fn count_values(&self, plan: &Plan, scan: &Scan) -> Result<Option<Groups>> {
        let mut statement = self.prepare("SELECT value, count(*)", scan, Some(plan), "GROUP BY value")?;
        let groups = statement.raw_query().mapped(|row| Ok((row.get(0)?, row.get::<_, i64>(1)? as u64)));
        groups.take(self.search.limit + 1).collect::<Result<_>>().map(Some)
    }

    fn visibility_records(&self, row_ids: &[i64]) -> impl Iterator<Item = Result<VisibilityRecord>> {
        row_ids.iter().map(|row_id| {
            let mut load =
                self.db.prepare_cached("SELECT attributes, summary FROM listings WHERE key = ?")?;
            load.query_row([row_id], |row| {
                Ok(VisibilityRecord { attributes: row.get(0)?, summary: row.get(1)? })
            })
        })
    }

    fn each(
        &self,
        plan: &Plan,
        scans: &[Scan],
        mut visit: impl FnMut(Attributes, i64, Option<Position>) -> ControlFlow<()>,
    ) -> Result<()> {
        let mut load = self.db.prepare_cached("SELECT attributes FROM listings WHERE key = ?")?;
        let mut is_last = |row_id: i64, position| -> Result<bool> {
            (self.must_stop)()?;
            let mut rows = load.query([row_id])?;
            let Some(row) = rows.next()? else { return Ok(false) };
            Ok(visit(Attributes(row.get_ref(0)?.as_blob()?), row_id, position).is_break())
        };
        if plan::can_merge(scans) {
            return self.merge(plan, scans, |position| is_last(position.row_id, Some(position)));
        }
        let mut seen = HashSet::new();
        for scan in scans {
            for row_id in
                self.prepare("SELECT key", scan, Some(plan), "")?.raw_query().mapped(|row| row.get(0))
            {
                let row_id = row_id?;
                if seen.insert(row_id) && is_last(row_id, None)? {
                    return Ok(());
                }
            }
        }
        Ok(())
    }
}

fn only_count(mut statement: CachedStatement) -> Result<u64> {
    Ok(statement.raw_query().next()?.map_or(Ok(0), |row| row.get::<_, i64>(0))? as u64)
}

impl<'a> Reader<'a> {
    /// Visits the positions of ordered scans from the greatest down, each once, until `is_last`.
    fn merge(
        &self,
        plan: &Plan,
        scans: &[Scan],
        mut is_last: impl FnMut(Position) -> Result<bool>,
    ) -> Result<()> {
        let order = "ORDER BY closed_us DESC, started_us DESC, key DESC";
        let prepare = |scan| self.prepare("SELECT closed_us, started_us, key", scan, Some(plan), order);
        let mut statements = scans.iter().map(prepare).collect::<Result<Vec<_>>>()?;
        let mut streams: Vec<_> = statements.iter_mut().map(|statement| statement.raw_query()).collect();
        let next = |rows: &mut Rows| -> Result<_> {
            let Some(row) = rows.next()? else { return Ok(None) };
            Ok(Some(Position { closed_us: row.get(0)?, started_us: row.get(1)?, row_id: row.get(2)? }))
        };
        let (mut heads, mut last) = (BinaryHeap::new(), None);
        for (index, rows) in streams.iter_mut().enumerate() {
            heads.extend(next(rows)?.map(|position| (position, index)));
        }
        while let Some((position, index)) = heads.pop() {
            if last.replace(position) != Some(position) && is_last(position)? {
                break;
            }
            heads.extend(next(&mut streams[index])?.map(|position| (position, index)));
        }
        Ok(())
    }

    /// With a plan, index entries outside its start times are left out.
    fn prepare(
        &self,
        select: &str,
        scan: &Scan,
        plan: Option<&Plan>,
        end: &str,
    ) -> Result<CachedStatement<'a>> {
        let (number, blob) = (ValueRef::Integer, ValueRef::Blob);
        let mut values = vec![number(self.search.namespace.0), number(self.search.kind.0.into())];
        let mut sql = format!("{select} FROM ");
        match scan {
            Scan::Names(names) => {
                sql += "aliases WHERE (namespace, kind) = (?, ?) AND name >= ? AND name < ?
                        AND (alias = '' OR alias >= 'id:' AND alias < 'id;')";
                values.extend([ValueRef::Text(&names.start), ValueRef::Text(&names.end)]);
            }
            Scan::IndexEntries { name, values: range, positions } => {
                sql += "terms WHERE (namespace, kind, name) = (?, ?, ?)";
                values.extend([blob(name), blob(&range.start)]);
                if scan.is_ordered() {
                    sql += " AND value = ?";
                } else {
                    sql += " AND value >= ? AND value < ?";
                    values.push(blob(&range.end));
                }
                // Within one value these are the ends of the scan. Across values they only drop rows.
                if scan.is_ordered() || plan.is_some() {
                    sql += " AND (closed_us, started_us, key) >= (?, ?, ?) AND (closed_us, started_us, key) < (?, ?, ?)";
                    let ends = [positions.start, positions.end];
                    values.extend(
                        ends.iter().flat_map(|end| [end.closed_us, end.started_us, end.row_id]).map(number),
                    );
                }
                if let Some(plan) = plan {
                    sql += " AND +started_us >= ? AND +started_us < ?";
                    values.extend([plan.started_us.start, plan.started_us.end].map(number));
                }
            }
        }
        let mut statement = self.db.prepare_cached(&format!("{sql} {end}"))?;
        for (index, value) in (1..).zip(values) {
            statement.raw_bind_parameter::<usize, _>(index, value)?;
        }
        Ok(statement)
    }
}
