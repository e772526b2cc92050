//! Ties the file to its write-ahead log. SQLite applies any log that it finds, and misses none that is gone.
//!
//! The mark is a number in the file's header. It starts at random each time that a server opens the file.
//! A checkpoint commits the next odd mark, copies the log into the file, and commits the even mark after that.
//! So:
//!
//! - While a log is in use, the file's own mark is odd. A file with an odd mark and no log has lost its log.
//! - Between checkpoints, the log's newest mark is even. Whatever then takes in the whole log, be it a clean stop,
//!   the `sqlite3` shell or its `.backup`, makes a file that needs no log. During one, the last two make a file
//!   that is whole, and that cannot be told from one that has lost its log.
//! - A log starts over only after a checkpoint, so it holds the file's mark or the next. Any other log is
//!   of another store, or of another time.

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read};
use std::path::Path;

use rusqlite::Connection;

use super::open::{WRITER_CACHE, beside, page_bytes, read_header};
use crate::OpenError;

const SCHEMA_VERSION_AT: usize = 40;
/// The suggested size of the cache. It is the one field of the header that is left for us to set.
const MARK_AT: usize = 48;
const LOG_HEADER_BYTES: usize = 32;
const FRAME_HEADER_BYTES: usize = 24;

pub fn read(db: &Connection) -> rusqlite::Result<u32> {
    // If it was never set, SQLite gives its default, which is negative.
    db.pragma_query_value(None, "default_cache_size", |row| Ok(row.get::<_, i64>(0)?.max(0) as u32))
}

pub fn commit(db: &Connection, mark: u32) -> rusqlite::Result<()> {
    let committed = db.execute_batch(&format!("PRAGMA default_cache_size = {mark}"));
    db.execute_batch(WRITER_CACHE).and(committed)
}

/// A first mark. It is even, and leaves room to count up.
pub fn random(db: &Connection) -> rusqlite::Result<u32> {
    db.query_row("SELECT random() & 0x3ffffffe", [], |row| row.get(0))
}

/// What a first page says. The version of the schema tells a file from a backup that `sqlite3` made of it.
#[derive(Clone, Copy, PartialEq)]
struct Identity {
    schema_version: u32,
    mark: u32,
}

impl Identity {
    fn of(page: &[u8]) -> Self {
        Self { schema_version: number(page, SCHEMA_VERSION_AT), mark: number(page, MARK_AT) }
    }
}

fn number(bytes: &[u8], at: usize) -> u32 {
    bytes.get(at..).and_then(<[u8]>::first_chunk).copied().map_or(0, u32::from_be_bytes)
}

/// Checks that the log beside the file is the file's own. Reads the bytes without SQLite, and changes nothing.
pub fn check_log(path: &Path) -> Result<(), OpenError> {
    let page_bytes = page_bytes(&read_header(path)?);
    let identity = || read_header(path).map(|header| Identity::of(&header));
    let check = |file: Identity| match File::open(beside(path, "-wal")?) {
        Ok(log) if log.metadata()?.len() > 0 => check_frames(BufReader::new(log), file, page_bytes),
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
        _ if file.mark % 2 == 1 => Err(OpenError::MissingLog),
        _ => Ok(()),
    };
    let file = identity()?;
    // A running server may have begun its log anew, or closed it, between the reads.
    check(file).or_else(|_| if identity()? == file { check(file) } else { Ok(()) })
}

fn check_frames(mut log: impl Read, file: Identity, page_bytes: usize) -> Result<(), OpenError> {
    let mut header = [0; LOG_HEADER_BYTES];
    let mut frame = vec![0; FRAME_HEADER_BYTES + page_bytes];
    let next = Identity { mark: file.mark.wrapping_add(1), ..file };
    let mut has_first_page = false;
    fill(&mut log, &mut header)?;
    // Frames with another salt are left from before the log started over.
    while fill(&mut log, &mut frame)? && frame[8..16] == header[16..24] {
        let page_number = number(&frame, 0);
        if page_number == 1 {
            if [file, next].contains(&Identity::of(&frame[FRAME_HEADER_BYTES..])) {
                return Ok(());
            }
            has_first_page = true;
        }
    }
    if has_first_page { Err(OpenError::ForeignLog) } else { Ok(()) }
}

/// Returns whether there were enough bytes.
fn fill(log: &mut impl Read, buffer: &mut [u8]) -> io::Result<bool> {
    match log.read_exact(buffer) {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(false),
        result => result.map(|()| true),
    }
}
