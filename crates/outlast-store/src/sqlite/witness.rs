//! Notices a file that has been put back from a backup. The lock file outlives that, and says how far the
//! store got.
//!
//! The store has a random id, and a generation that rises at each start, each stop, and each change to a
//! namespace or to API keys. The lock file is told only once the generation is durable. So it is never ahead
//! after a crash, a move or a snapshot of the volume, and a lock file that another store left has another id.

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use rusqlite::Connection;

use crate::OpenError;

pub struct Witness {
    lock_file: File,
    /// The lock file knows of a later generation than the store has, so the store is a backup.
    is_ahead: AtomicBool,
}

fn lineage(db: &Connection) -> rusqlite::Result<(i64, i64)> {
    db.query_row("SELECT store, generation FROM lineage", [], |row| Ok((row.get(0)?, row.get(1)?)))
}

impl Witness {
    pub fn open(writer: &Connection, mut lock_file: File) -> Result<Self, OpenError> {
        let (store, generation) = lineage(writer)?;
        let mut seen = [[0; 8]; 2];
        // A new lock file is empty.
        let has_seen = lock_file.read_exact(seen.as_flattened_mut()).is_ok();
        let [seen_store, seen_generation] = seen.map(i64::from_be_bytes);
        let is_ahead = has_seen && seen_store == store && seen_generation > generation;
        let witness = Self { lock_file, is_ahead: is_ahead.into() };
        witness.advance(writer);
        Ok(witness)
    }

    pub fn is_ahead(&self) -> bool {
        self.is_ahead.load(SeqCst)
    }

    /// The store has been marked as restored.
    pub fn accept(&self, writer: &Connection) {
        self.is_ahead.store(false, SeqCst);
        self.advance(writer);
    }

    /// A witness that falls behind misses a restore and does no other harm, so a failure stops nothing.
    pub fn advance(&self, writer: &Connection) {
        if !self.is_ahead()
            && let Err(error) = self.try_advance(writer)
        {
            tracing::warn!(%error, "cannot note in the lock file how far the store has got");
        }
    }

    fn try_advance(&self, writer: &Connection) -> Result<(), OpenError> {
        writer.execute("UPDATE lineage SET generation = generation + 1", [])?;
        let (store, generation) = lineage(writer)?;
        let mut file = &self.lock_file;
        file.rewind()?;
        Ok(file.write_all([store, generation].map(i64::to_be_bytes).as_flattened())?)
    }
}
