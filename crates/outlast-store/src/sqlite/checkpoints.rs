//! Copies the log into the file, between the two commits that `mark.rs` describes.
//!
//! SQLite's own checkpoints are off, since they know nothing of marks and fail in silence. While ours
//! fail, so does every write.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE;
use rusqlite::hooks::Wal;
use rusqlite::{Connection, ffi};

use super::{Pool, mark};
use crate::{Result, StoreError};

/// Fewer checkpoints write a hot page to the file less often.
const DUE_AT_BYTES: i64 = 16_000_000;
/// If a reader kept the log from starting over, the next checkpoint comes after this much more.
const AGAIN_AFTER_BYTES: i64 = 1_000_000;
const IDLE: Duration = Duration::from_secs(1);
/// What the log is cut back to under load.
const LOG_BYTES: i64 = 32 << 20;

pub struct Checkpoints {
    page_bytes: i64,
    log: Arc<Mutex<Log>>,
    /// Held throughout a checkpoint.
    state: Mutex<State>,
}

#[derive(Clone, Copy, Default)]
struct Log {
    /// Of its pages.
    bytes: i64,
    /// When the log was last written, unless it has been cut since.
    written_at: Option<Instant>,
}

#[derive(Default)]
struct State {
    mark: u32,
    /// Zero while checkpoints fail, so that each write tries one first.
    due_at_bytes: i64,
    /// SQLite does not sync a checkpoint that readers cut short, and does not copy its pages again.
    has_unsynced_pages: bool,
    /// Unsynced pages may have been dropped by a failed sync. Only a restart copies them again.
    needs_restart: bool,
}

impl Checkpoints {
    pub fn start(writer: &mut Connection) -> Result<Self> {
        let log = Arc::<Mutex<Log>>::default();
        let reported = log.clone();
        let page_bytes: i64 = writer.pragma_query_value(None, "page_size", |row| row.get(0))?;
        writer.wal_hook(Some(move |_: &mut Wal, pages: i32| {
            *reported.lock() = Log { bytes: i64::from(pages) * page_bytes, written_at: Some(Instant::now()) };
            Ok(())
        }))?;
        writer.pragma_update(None, "journal_size_limit", LOG_BYTES)?;
        // The log must hold the file's mark before it holds a new one.
        mark::commit(writer, mark::read(writer)?)?;
        let checkpoints = Self {
            page_bytes,
            log,
            state: Mutex::new(State { mark: mark::random(writer)?, ..State::default() }),
        };
        checkpoints.run(writer).map(|()| checkpoints)
    }

    /// Must come before each write.
    pub fn run_if_due(&self, writer: &Connection) -> Result<()> {
        let is_due = self.state.try_lock().is_some_and(|state| self.log.lock().bytes >= state.due_at_bytes);
        if is_due { self.run(writer) } else { Ok(()) }
    }

    /// Also cuts the log, whose old frames may hold what has since been deleted.
    pub fn run_if_idle(&self, writer: &Connection) -> Result<()> {
        if self.log.lock().written_at.is_none_or(|at| at.elapsed() < IDLE) {
            return Ok(());
        }
        writer.pragma_update(None, "journal_size_limit", 0)?;
        let result = self.run(writer);
        writer.pragma_update(None, "journal_size_limit", LOG_BYTES)?;
        // A log that has started over holds only the mark.
        let mut log = self.log.lock();
        if result.is_ok() && log.bytes == self.page_bytes {
            log.written_at = None;
        }
        result
    }

    pub fn run(&self, writer: &Connection) -> Result<()> {
        self.checkpoint(writer, |mark| commit_mark(writer, mark))
    }

    /// Copies a long log on another connection, so that commits go on meanwhile.
    pub fn run_beside(&self, writer: &Pool, copier: &Connection) -> Result<()> {
        if self.log.lock().bytes < DUE_AT_BYTES {
            return Ok(());
        }
        self.checkpoint(copier, |mark| writer.run_blocking(|db| commit_mark(db, mark)))
    }

    fn checkpoint(
        &self,
        copier: &Connection,
        commit_mark: impl Fn(u32) -> rusqlite::Result<()>,
    ) -> Result<()> {
        let Some(mut state) = self.state.try_lock() else { return Ok(()) };
        state.due_at_bytes = 0;
        if !state.needs_restart {
            match state.checkpoint(copier, commit_mark) {
                Ok(()) => {
                    state.due_at_bytes = DUE_AT_BYTES.max(self.log.lock().bytes + AGAIN_AFTER_BYTES);
                    return Ok(());
                }
                Err(error) if !state.needs_restart => return Err(stopped(error)),
                Err(_) => {}
            }
        }
        Err(stopped("disk I/O error; restart the server once the disk is sound"))
    }
}

impl State {
    fn checkpoint(
        &mut self,
        copier: &Connection,
        commit_mark: impl Fn(u32) -> rusqlite::Result<()>,
    ) -> rusqlite::Result<()> {
        if self.mark.is_multiple_of(2) {
            commit_mark(self.mark + 1)?;
            self.mark += 1;
        }
        let is_cut_short = |row: &rusqlite::Row| Ok(row.get::<_, i64>(1)? != row.get::<_, i64>(2)?);
        match copier.query_row("PRAGMA wal_checkpoint(PASSIVE)", [], is_cut_short) {
            Ok(is_cut_short) => self.has_unsynced_pages = is_cut_short,
            Err(error) => {
                let code = error.sqlite_error().map(|error| error.extended_code.get());
                self.needs_restart = self.has_unsynced_pages && code == Some(ffi::SQLITE_IOERR_FSYNC);
                return Err(error);
            }
        }
        commit_mark(self.mark + 1).map(|()| self.mark += 1)
    }
}

/// While the mark may be odd, closing must leave the log where it is.
fn commit_mark(writer: &Connection, mark: u32) -> rusqlite::Result<()> {
    writer.set_db_config(SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    mark::commit(writer, mark)?;
    writer.set_db_config(SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, mark % 2 == 1).map(drop)
}

fn stopped(cause: impl std::fmt::Display) -> StoreError {
    StoreError::Failed(format!(
        "writes have stopped, since the log cannot be copied into the store's file: {cause}"
    ))
}
