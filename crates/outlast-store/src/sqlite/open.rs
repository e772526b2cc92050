//! Opening the file: is it ours, is it free, and how is it synced.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use outlast_core::Format;
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OpenFlags};

use super::checkpoints::Checkpoints;
use super::mark;
use crate::{MissingLog, OpenError};

/// "Outl", in the place that SQLite keeps for the file's owner.
const APPLICATION_ID: i32 = 0x4f75_746c;
/// Offsets in the file's header. The format is SQLite's `user_version`.
const APPLICATION_ID_AT: usize = 68;
const FORMAT_AT: usize = 60;
const PAGE_BYTES_AT: usize = 16;
/// Of a new file. A checkpoint makes two system calls for each page, which rule the cost of large payloads.
const PAGE_BYTES: u32 = 16 << 10;
/// Small, since most commits walk the whole cache.
pub const WRITER_CACHE: &str = "PRAGMA cache_size = -4096";
/// SQLite's default, which the mark would replace.
const READER_CACHE: &str = "PRAGMA cache_size = -2000";
/// The step to each format, as far as the last that changed a table.
const STEPS: &[&str] = &[include_str!("schema.sql"), include_str!("format_2.sql")];

impl From<rusqlite::Error> for OpenError {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => Self::Damaged(error.to_string()),
            _ => Self::Sqlite(error),
        }
    }
}

pub fn writer(path: &Path) -> Result<(Connection, Checkpoints, Lock), OpenError> {
    // Closing any handle on a file drops this process's SQLite locks on it, so a store that may be
    // open is locked before it is looked at. Nothing is put beside a file that is not ours.
    let early_lock = lock_path(path).ok().filter(|lock| lock.exists()).map(|path| lock(&path)).transpose()?;
    match read_header(path) {
        Ok(header) if !header.is_empty() => check_header(&header)?,
        Err(error) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
        _ => {
            create_private(path)?;
        }
    }
    check_length(path)?;
    mark::check_log(path)?;
    let lock = early_lock.map_or_else(|| lock(&lock_path(path)?), Ok)?;

    let mut db = connect(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
    // The format may have changed in the log alone, which a refusal must not fold into the file.
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    let Format(format) = check_format(&db)?;
    if format == 1 {
        check_pages(&db)?;
    }
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false)?;
    db.execute_batch("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA checkpoint_fullfsync = ON")?;
    if format == 0 {
        // Before the log exists, so that the header says whose file it is.
        migrate(&db, 0)?;
    }
    // What is deleted is overwritten with zeros.
    db.execute_batch("PRAGMA journal_mode = WAL; PRAGMA cache_spill = OFF; PRAGMA secure_delete = ON")?;
    let checkpoints = Checkpoints::start(&mut db)?;
    if (1..Format::NEWEST.0).contains(&format) {
        migrate(&db, format)?;
        checkpoints.run(&db)?;
    }
    Ok((db, checkpoints, lock))
}

pub fn reader(path: &Path) -> Result<Connection, OpenError> {
    ready(connect(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?)
}

/// A reader that can also fold the log into the file.
pub fn searcher(path: &Path) -> Result<Connection, OpenError> {
    let db = connect(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
    db.execute_batch("PRAGMA query_only = ON; PRAGMA synchronous = FULL; PRAGMA checkpoint_fullfsync = ON")?;
    ready(db)
}

/// For a transaction that is never committed, and so writes nothing.
pub fn previewer(path: &Path) -> Result<Connection, OpenError> {
    let db = connect(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
    db.execute_batch("PRAGMA cache_spill = OFF; PRAGMA temp_store = MEMORY")?;
    Ok(db)
}

/// SQLite opens the log at the first read, when there may be no file descriptor left.
fn ready(db: Connection) -> Result<Connection, OpenError> {
    check_format(&db)?;
    db.execute_batch(READER_CACHE)?;
    Ok(db)
}

pub fn snapshot(path: &Path, missing_log: MissingLog) -> Result<(Connection, Format), OpenError> {
    check_header(&read_header(path)?)?;
    check_length(path)?;
    match mark::check_log(path) {
        Err(OpenError::MissingLog) if missing_log == MissingLog::Accept => {}
        checked => checked?,
    }
    let db = reader(path)?;
    db.execute_batch("BEGIN")?;
    let format = check_format(&db)?;
    Ok((db, format))
}

pub fn in_memory() -> Result<Connection, OpenError> {
    let db = Connection::open_in_memory()?;
    db.set_prepared_statement_cache_capacity(128);
    migrate(&db, 0)?;
    Ok(db)
}

fn connect(path: &Path, access: OpenFlags) -> Result<Connection, OpenError> {
    // An absolute path cannot be taken for a URI.
    let (path, flags) = (fs::canonicalize(path)?, access | OpenFlags::SQLITE_OPEN_NO_MUTEX);
    let db = Connection::open_with_flags_and_vfs(path, flags, super::vfs::layer())?;
    // Otherwise a statement whose plan might depend on its values is parsed anew each time.
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_QPSG, true)?;
    db.set_prepared_statement_cache_capacity(128);
    Ok(db)
}

fn migrate(db: &Connection, format: i32) -> rusqlite::Result<()> {
    if format == 0 {
        db.execute_batch(&format!("PRAGMA page_size = {PAGE_BYTES}; PRAGMA auto_vacuum = INCREMENTAL"))?;
    }
    let steps = String::from_iter(STEPS.iter().copied().skip(format as usize));
    db.execute_batch(&format!(
        "BEGIN; {steps} PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {}; COMMIT",
        Format::NEWEST
    ))
}

pub fn read_header(path: &Path) -> io::Result<Vec<u8>> {
    let mut header = Vec::new();
    File::open(path)?.take(100).read_to_end(&mut header)?;
    Ok(header)
}

/// A file of format 1 has pages of 4 KiB, and keeps them.
pub fn page_bytes(header: &[u8]) -> usize {
    match header.get(PAGE_BYTES_AT..).and_then(<[u8]>::first_chunk).copied().map(u16::from_be_bytes) {
        Some(1) => 1 << 16,
        Some(bytes @ 512..) => bytes.into(),
        _ => PAGE_BYTES as usize,
    }
}

/// Judges the bytes without SQLite, which would roll back or checkpoint another program's database.
fn check_header(header: &[u8]) -> Result<(), OpenError> {
    let number = |offset: usize| header.get(offset..)?.first_chunk().copied().map(i32::from_be_bytes);
    match (header.starts_with(b"SQLite format 3\0"), number(APPLICATION_ID_AT), number(FORMAT_AT)) {
        (true, Some(APPLICATION_ID), Some(format)) if format <= Format::NEWEST.0 => Ok(()),
        (true, Some(APPLICATION_ID), Some(format)) => Err(OpenError::Newer(format)),
        _ => Err(OpenError::Foreign),
    }
}

/// SQLite sees when whole pages are missing. But it pads a part of one with zeros, and deletes the log of
/// an empty file. While there is a log, a crash may rightly have left part of a page.
fn check_length(path: &Path) -> Result<(), OpenError> {
    let has_log = |suffix| beside(path, suffix).and_then(fs::metadata).is_ok_and(|log| log.len() > 0);
    let is_cut = match fs::metadata(path)?.len() {
        0 => has_log("-wal"),
        bytes => {
            let has_whole_pages = bytes.is_multiple_of(page_bytes(&read_header(path)?) as u64);
            !has_whole_pages && !has_log("-wal") && !has_log("-journal")
        }
    };
    if is_cut { Err(OpenError::Damaged("the file is cut short".into())) } else { Ok(()) }
}

/// The migration from format 1 reads every row, and could never get past a broken page. By then the older release,
/// which serves around such a page, would refuse the file too.
fn check_pages(db: &Connection) -> Result<(), OpenError> {
    tracing::info!("checking the store's pages before it is migrated");
    let verdict: String = db.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
    if verdict == "ok" { Ok(()) } else { Err(OpenError::Damaged(verdict.replace('\n', " "))) }
}

fn check_format(db: &Connection) -> Result<Format, OpenError> {
    // As a query, it also finds a damaged schema.
    crate::error::check_format(db.query_row("SELECT * FROM pragma_user_version", [], |row| row.get(0))?)
}

/// Beside the real file, so that a link to it leads to the same lock.
fn lock_path(path: &Path) -> io::Result<PathBuf> {
    beside(path, "-lock")
}

pub fn beside(path: &Path, suffix: &str) -> io::Result<PathBuf> {
    let mut name = fs::canonicalize(path)?.into_os_string();
    name.push(suffix);
    Ok(name.into())
}

pub struct Lock(File);

impl Lock {
    pub fn file(&self) -> io::Result<File> {
        self.0.try_clone()
    }
}

impl Drop for Lock {
    /// Closing is not enough: a process that another thread is starting shares the file for a moment.
    fn drop(&mut self) {
        _ = self.0.unlock();
    }
}

fn lock(path: &Path) -> Result<Lock, OpenError> {
    let file = create_private(path)?;
    match file.try_lock() {
        Ok(()) => Ok(Lock(file)),
        Err(TryLockError::WouldBlock) => Err(OpenError::InUse),
        Err(TryLockError::Error(error)) => Err(error.into()),
    }
}

/// SQLite gives its log the same permissions.
fn create_private(path: &Path) -> io::Result<File> {
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    let file = options.read(true).write(true).create(true).truncate(false).open(path)?;
    #[cfg(unix)]
    file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o600))?;
    Ok(file)
}
