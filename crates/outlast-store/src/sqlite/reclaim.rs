//! Shrinks the file, a few pages at a time.

use std::time::{Duration, Instant};

use rusqlite::{Connection, Result};

/// Free pages are used again, so moving pages to give back the last few is wasted work.
const SPARE_PAGES: i64 = 256;
const SPARE_FRACTION: i64 = 10;
/// Commits wait meanwhile.
const STEP: Duration = Duration::from_millis(5);

pub fn step(db: &Connection) -> Result<bool> {
    if !has_excess(db)? {
        return Ok(false);
    }
    let (transaction, began_at) = (db.unchecked_transaction()?, Instant::now());
    {
        // It gives a row for each page.
        let mut vacuum = db.prepare("PRAGMA incremental_vacuum(256)")?;
        let mut pages = vacuum.raw_query();
        while pages.next()?.is_some() && began_at.elapsed() < STEP {}
    }
    transaction.commit()?;
    let has_more = has_excess(db)?;
    if !has_more {
        // The file is cut when the log is folded into it, which an idle server would never do.
        db.query_row("PRAGMA wal_checkpoint(PASSIVE)", [], |_| Ok(()))?;
    }
    Ok(has_more)
}

fn has_excess(db: &Connection) -> Result<bool> {
    let pages = |pragma| db.pragma_query_value(None, pragma, |row| row.get::<_, i64>(0));
    Ok(pages("freelist_count")? > SPARE_PAGES.max(pages("page_count")? / SPARE_FRACTION))
}
