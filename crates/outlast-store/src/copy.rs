//! Copies one store to another, of any kind, table by table. Knows nothing of SQL.

use std::mem;
use std::sync::Arc;

use async_trait::async_trait;
use ring::digest::{Context, SHA256};
use tokio::sync::mpsc;

use crate::row::{Row, Value};
use crate::{Location, OpenError, Result, Store, StoreError};

const BATCH_BYTES: usize = 1 << 20;

/// A table that is copied, with the columns in which every store gives and takes it.
///
/// Nothing else is copied. Leases and the shard map belong to the cluster that made them, and a replication
/// queue to the store that its standby followed. Index entries follow from visibility records.
#[derive(Clone, Copy, PartialEq)]
pub enum Table {
    /// row id, namespace, kind, name, version, wake_at, state
    Entities,
    /// namespace, kind, name, alias, row id
    Aliases,
    /// row id, number, bytes
    Patches,
    /// row id, last event, first event, events
    History,
    /// row id
    Garbage,
    /// namespace, kind, queue, priority level, fairness key, takes permit, ready at, owner, task, owner's name,
    /// priority
    Backlog,
    /// namespace, kind, queue, scope, taken
    Permits,
    /// row id, namespace, kind, attributes, summary
    VisibilityRecords,
}

/// Each with its name in SQL. `sqlite/schema.sql` explains the names.
const TABLES: [(Table, &str); 8] = [
    (Table::Entities, "machines"),
    (Table::Aliases, "aliases"),
    (Table::Patches, "patches"),
    (Table::History, "history"),
    (Table::Garbage, "remains"),
    (Table::Backlog, "backlog"),
    (Table::Permits, "seats"),
    (Table::VisibilityRecords, "listings"),
];

#[async_trait]
pub trait Tables: Store {
    async fn rows_in(&self, table: &'static str) -> Result<u64>;

    /// Gives the table's rows to `batches`, in any order.
    async fn export(&self, table: Table, batches: Batches) -> Result<()>;

    /// Marks the store as unfinished, if it is empty and nobody else is using it. Returns whether it was.
    async fn begin_import(&self) -> Result<bool>;

    async fn import(&self, table: Table, rows: Vec<Row>) -> Result<()>;

    async fn finish_import(&self) -> Result<()>;
}

/// Gathers exported rows into batches. The export waits while a batch has yet to be taken.
pub struct Batches {
    sender: mpsc::Sender<Vec<Row>>,
    rows: Vec<Row>,
    bytes: usize,
}

impl Batches {
    pub async fn push(&mut self, row: Row) -> Result<()> {
        self.bytes += row.weight();
        self.rows.push(row);
        if self.bytes < BATCH_BYTES { Ok(()) } else { self.flush().await }
    }

    pub async fn flush(&mut self) -> Result<()> {
        self.bytes = 0;
        let sent = self.sender.send(mem::take(&mut self.rows)).await;
        sent.map_err(|_| StoreError::Failed("the copy was given up".into()))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Progress {
    pub is_verifying: bool,
    pub rows_done: u64,
    pub rows: u64,
}

/// A checksum of a table's rows that does not depend on their order.
#[derive(Default, PartialEq)]
struct Checksum(u128);

impl Checksum {
    fn add(&mut self, Row(values): &Row) {
        let mut hash = Context::new(&SHA256);
        for value in values {
            let (kind, number, bytes) = match value {
                Value::Null => (0, 0, &[][..]),
                Value::Int(number) => (1, *number, &[][..]),
                Value::Bytes(bytes) => (2, bytes.len() as i64, &bytes[..]),
            };
            for part in [&[kind][..], &number.to_be_bytes(), bytes] {
                hash.update(part);
            }
        }
        let hash = *hash.finish().as_ref().first_chunk().expect("the hash has 32 bytes");
        self.0 = self.0.wrapping_add(u128::from_be_bytes(hash));
    }
}

/// A copy that has been read back and found the same. Nothing else can open it until it is finished.
pub struct Verified {
    pub rows: u64,
    target: Arc<dyn Tables>,
}

impl Verified {
    pub fn store(&self) -> &dyn Store {
        &*self.target
    }

    pub async fn finish(self) -> Result<()> {
        self.target.finish_import().await
    }
}

/// What to do with a file that has lost its write-ahead log, and so perhaps its newest commits.
#[derive(Clone, Copy, PartialEq)]
pub enum MissingLog {
    Refuse,
    Accept,
}

pub async fn copy(
    from: &Location,
    to: &Location,
    missing_log: MissingLog,
    mut report: impl FnMut(Progress),
) -> Result<Verified, OpenError> {
    let about = |doing: &str, location: &Location, error| {
        OpenError::Other(format!("cannot {doing} {location:?}: {error}"))
    };
    let refuse = |why: &str| Err(about("copy to", to, OpenError::Other(why.into())));
    if matches!(to, Location::Memory) {
        return refuse("it keeps nothing");
    }
    let source = from.snapshot_tables(missing_log).await.map_err(|error| about("open", from, error))?;
    let target = to.open_tables().await.map_err(|error| about("open", to, error))?;
    let reading = |error: StoreError| about("read", from, error.into());
    let writing = |error: StoreError| about("copy to", to, error.into());
    if !target.begin_import().await.map_err(writing)? {
        return refuse("it holds data or is in use; it was left as it is");
    }
    let mut rows = 0;
    for (_, name) in TABLES {
        rows += source.rows_in(name).await.map_err(reading)?;
    }
    let mut progress = Progress { is_verifying: false, rows_done: 0, rows };
    let mut checksums = Vec::new();
    for (table, _) in TABLES {
        let mut checksum = Checksum::default();
        let import = async |rows: Vec<Row>| {
            rows.iter().for_each(|row| checksum.add(row));
            progress.rows_done += rows.len() as u64;
            target.import(table, rows).await.map_err(writing)?;
            report(progress);
            Ok(())
        };
        each_batch(&*source, table, reading, import).await?;
        checksums.push(checksum);
    }
    let index_entries = source.rows_in("terms").await.map_err(reading)?;
    // A snapshot keeps its database from giving back space.
    drop(source);

    progress = Progress { is_verifying: true, rows_done: 0, rows: progress.rows_done };
    for ((table, name), expected) in TABLES.into_iter().zip(checksums) {
        let mut checksum = Checksum::default();
        let verify = async |rows: Vec<Row>| {
            rows.iter().for_each(|row| checksum.add(row));
            progress.rows_done += rows.len() as u64;
            report(progress);
            Ok(())
        };
        each_batch(&*target, table, writing, verify).await?;
        if checksum != expected {
            return refuse(&format!("its {name} differ from what was written"));
        }
    }
    if target.rows_in("terms").await.map_err(writing)? != index_entries {
        return refuse("its visibility index differs from the original's");
    }
    Ok(Verified { rows: progress.rows, target })
}

async fn each_batch(
    store: &dyn Tables,
    table: Table,
    explain: impl Fn(StoreError) -> OpenError,
    mut visit: impl AsyncFnMut(Vec<Row>) -> Result<(), OpenError>,
) -> Result<(), OpenError> {
    let (sender, mut batches) = mpsc::channel(1);
    let give =
        async { store.export(table, Batches { sender, rows: Vec::new(), bytes: 0 }).await.map_err(explain) };
    let take = async {
        while let Some(rows) = batches.recv().await {
            visit(rows).await?;
        }
        Ok(())
    };
    tokio::try_join!(give, take).map(drop)
}
