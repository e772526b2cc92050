//! Shrinks the file, a few pages at a time.

use std::time::{Duration, Instant};

use rusqlite::{Connection, Result};

/// Free pages are used again, so moving pages to give back the last few is wasted work.
const SPARE_BYTES: i64 = 1 << 20;
const SPARE_FRACTION: i64 = 10;
/// How long one step may move pages. Commits wait meanwhile.
const STEP: Duration = Duration::from_millis(5);

#[derive(PartialEq)]
pub enum Step {
    HasMore,
    HasShrunk,
    HadNothing,
}

pub fn step(db: &Connection) -> Result<Step> {
    if !has_excess(db)? {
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
    let number = |pragma| db.pragma_query_value(None, pragma, |row| row.get::<_, i64>(0));
    let spare_pages = (SPARE_BYTES / number("page_size")?).max(number("page_count")? / SPARE_FRACTION);
    Ok(number("freelist_count")? > spare_pages)
}
