//! Deletes large histories and shrinks the file, a few pages at a time.

use std::time::{Duration, Instant};

use outlast_core::RowId;
use rusqlite::{Connection, OptionalExtension, Result};

use super::write::{all_rows, run};
use crate::{ERASED_BYTES_MAX, ROW_BYTES};

/// Free pages are used again, so moving pages to give back the last few is wasted work.
const SPARE_PAGES: i64 = 256;
const SPARE_FRACTION: i64 = 10;
/// How long one step may move pages. Commits wait meanwhile.
const STEP: Duration = Duration::from_millis(5);

/// Deletes one transaction's share of history.
#[derive(Default)]
pub struct Eraser {
    bytes: i64,
}

impl Eraser {
    /// Returns whether the whole history has gone. Works from the end, so that a reader meets no gap.
    pub fn erase_history(&mut self, db: &Connection, row_id: RowId) -> Result<bool> {
        let [first, last] = all_rows(row_id);
        let mut kept = None;
        let sql = "SELECT id, length(events) FROM history WHERE id BETWEEN ? AND ? ORDER BY id DESC";
        for row in db.prepare_cached(sql)?.query_map([first, last], |row| <(i64, i64)>::try_from(row))? {
            let (id, bytes) = row?;
            if self.bytes >= ERASED_BYTES_MAX {
                kept = Some(id);
                break;
            }
            self.bytes += bytes + ROW_BYTES;
        }
        run(db, "DELETE FROM history WHERE id BETWEEN ? AND ?", [kept.map_or(first, |id| id + 1), last])?;
        Ok(kept.is_none())
    }
}

/// Erases one transaction's share of the history of deleted entities. Returns whether there was any.
pub fn erase_garbage(db: &Connection) -> Result<bool> {
    let next = || db.prepare_cached("SELECT key FROM remains")?.query_row([], |row| row.get(0)).optional();
    let (transaction, mut eraser) = (db.unchecked_transaction()?, Eraser::default());
    while let Some(row_id) = next()?
        && eraser.erase_history(db, RowId(row_id))?
    {
        run(db, "DELETE FROM remains WHERE key = ?", [row_id])?;
    }
    transaction.commit().map(|()| eraser.bytes > 0)
}

#[derive(PartialEq)]
pub enum Step {
    HasMore,
    HasShrunk,
    HadNothing,
}

pub fn step(db: &Connection) -> Result<Step> {
    if erase_garbage(db)? {
        return Ok(Step::HasMore);
    } else if !has_excess(db)? {
        return Ok(Step::HadNothing);
    }
    let (transaction, began_at) = (db.unchecked_transaction()?, Instant::now());
    {
        // The statement moves one page for each row that is read.
        let mut vacuum = db.prepare("PRAGMA incremental_vacuum(256)")?;
        let mut pages = vacuum.raw_query();
        while pages.next()?.is_some() && began_at.elapsed() < STEP {}
    }
    transaction.commit()?;
    Ok(if has_excess(db)? { Step::HasMore } else { Step::HasShrunk })
}

fn has_excess(db: &Connection) -> Result<bool> {
    let pages = |pragma| db.pragma_query_value(None, pragma, |row| row.get::<_, i64>(0));
    Ok(pages("freelist_count")? > SPARE_PAGES.max(pages("page_count")? / SPARE_FRACTION))
}
