//! The embedded store: one SQLite file, one writer, a few readers.

mod checkpoints;
mod layout;
mod mark;
mod open;
mod pool;
mod read;
mod searchers;
mod vacuum;
mod vfs;
mod witness;
mod write;
mod write_buffer;

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use checkpoints::Checkpoints;
use outlast_core::{Format, Kind, RowId, Time};
use pool::Pool;
use rusqlite::{Connection, ErrorCode};
use searchers::{Log, Searchers};
use tokio::sync::OwnedSemaphorePermit;
use vacuum::Step;
use witness::Witness;

use crate::error::{UNFINISHED, failed};
use crate::loads::Loads;
use crate::{
    Applied, Backend, BacklogSize, DueTimer, Lookup, MissingLog, Mutation, OpenError, ROW_IDS_END, Result,
    Row, Select, SnapshotJob, SnapshotJobResult, StoreError, Watched, Write,
};

const READERS: usize = 4;

pub struct Sqlite {
    format: Format,
    // Readers close first, so that the writer's close folds the log into the file.
    readers: Arc<Pool>,
    loads: Loads,
    searchers: Searchers,
    writer: Arc<Pool>,
    /// Only for a file that is open for writing.
    checkpoints: Option<Arc<Checkpoints>>,
    /// Only for a file that is open for writing.
    witness: Option<Arc<Witness>>,
    /// Only for a file that is open for writing.
    path: Option<PathBuf>,
    _lock: Option<open::Lock>,
    /// A preview keeps the file's writer waiting.
    _writer_permit: Option<OwnedSemaphorePermit>,
}

impl Sqlite {
    /// Creates the file if need be. No other server can open it meanwhile.
    pub fn open(path: &Path) -> Result<Self, OpenError> {
        let (writer, checkpoints, lock) = open::writer(path)?;
        let witness = Witness::open(&writer, lock.file()?)?;
        let connections =
            |count, open: fn(&Path) -> _| (0..count).map(|_| open(path)).collect::<Result<_, OpenError>>();
        let writer = Pool::with_threads("sqlite-writer", vec![writer])?;
        let checkpoints = Arc::new(checkpoints);
        let log = Log {
            path: open::beside(path, "-wal")?,
            writer: writer.clone(),
            checkpoints: checkpoints.clone(),
        };
        let searchers =
            Searchers::new(Pool::new(connections(searchers::CONNECTIONS, open::searcher)?), Some(log));
        Ok(Self {
            format: Format::NEWEST,
            readers: Pool::with_threads("sqlite-reader", connections(READERS, open::reader)?)?,
            loads: Loads::default(),
            searchers,
            writer,
            checkpoints: Some(checkpoints),
            witness: Some(witness.into()),
            path: Some(open::beside(path, "")?),
            _lock: Some(lock),
            _writer_permit: None,
        })
    }

    /// Sees the file as it is now, whatever a server goes on to write. Refuses writes.
    pub fn snapshot(path: &Path, missing_log: MissingLog) -> Result<Self, OpenError> {
        let (connection, format) = open::snapshot(path, missing_log)?;
        Ok(Self::on_one_connection(connection, format))
    }

    /// A store that is lost when it is dropped.
    pub fn in_memory() -> Result<Self, OpenError> {
        Ok(Self::on_one_connection(open::in_memory()?, Format::NEWEST))
    }

    fn on_one_connection(connection: Connection, format: Format) -> Self {
        let pool = Pool::new(vec![connection]);
        Self {
            format,
            readers: pool.clone(),
            loads: Loads::default(),
            searchers: Searchers::new(pool.clone(), None),
            writer: pool,
            checkpoints: None,
            witness: None,
            path: None,
            _lock: None,
            _writer_permit: None,
        }
    }

    async fn on_writer<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        let checkpoints = self.checkpoints.clone();
        let write = move |db: &Connection| -> Result<T> {
            if let Some(checkpoints) = &checkpoints {
                checkpoints.run_if_due(db)?;
            }
            Ok(work(db)?)
        };
        self.writer.run(|db| Ok(write(db))).await?
    }

    async fn checkpoint(&self, run: fn(&Checkpoints, &Connection) -> Result<()>) -> Result<()> {
        let Some(checkpoints) = self.checkpoints.clone() else { return Ok(()) };
        self.writer.run(move |db| Ok(run(&checkpoints, db))).await?
    }

    /// With a checkpoint, so that the file has the format even if it is moved without its log.
    async fn record_format(&self, number: i32) -> Result<()> {
        self.on_writer(move |db| db.pragma_update(None, "user_version", number)).await?;
        self.checkpoint(Checkpoints::run).await
    }
}

impl Drop for Sqlite {
    fn drop(&mut self) {
        let (Some(checkpoints), Some(witness)) = (&self.checkpoints, &self.witness) else { return };
        self.writer.run_if_idle(|db| {
            if checkpoints.run_if_due(db).is_ok() {
                witness.advance(db);
            }
        });
    }
}

#[async_trait]
impl Backend for Sqlite {
    fn name(&self) -> &'static str {
        "sqlite"
    }

    fn format(&self) -> Format {
        self.format
    }

    async fn write(&self, mutations: Vec<Mutation>, writes: &[&Write]) -> Result<Applied> {
        let has_namespace = writes.iter().any(|write| write.entity_id.kind == Kind::NAMESPACE);
        let witness = self.witness.clone().filter(|_| has_namespace);
        let commit = move |db: &Connection| {
            write::transaction(db, &mutations)?;
            if let Some(witness) = &witness {
                witness.advance(db);
            }
            Ok(())
        };
        // A failed checkpoint is no fault of these mutations.
        match self.on_writer(move |db| Ok(commit(db).map_err(|error: rusqlite::Error| error.into()))).await? {
            Ok(()) => Ok(Applied::Landed),
            Err(StoreError::Refused(why)) => Ok(Applied::Refused(why)),
            Err(error) => Err(error),
        }
    }

    async fn preview(&self, mutations: Vec<Mutation>) -> Result<Arc<dyn Backend>> {
        let (path, format) = (self.path.clone().ok_or_else(|| failed("the store has no file"))?, self.format);
        let permit =
            self.writer.permits.clone().acquire_owned().await.expect("the semaphore is never closed");
        let preview = tokio::task::spawn_blocking(move || {
            let db = open::previewer(&path).map_err(failed)?;
            write::begin(&db, &mutations)?;
            let mut preview = Self::on_one_connection(db, format);
            preview._writer_permit = Some(permit);
            Result::<_>::Ok(preview)
        });
        Ok(Arc::new(preview.await.map_err(failed)??))
    }

    async fn select(&self, select: Select) -> Result<Vec<Row>> {
        self.readers.run(move |db| read::select(db, &select)).await
    }

    async fn select_for_commit(&self, select: Select) -> Result<Vec<Row>> {
        self.writer.run(move |db| read::select(db, &select)).await
    }

    async fn run(&self, job: SnapshotJob) -> SnapshotJobResult {
        self.searchers.run(job).await
    }

    async fn load(&self, lookup: Lookup) -> Result<Vec<Row>> {
        let readers = self.readers.clone();
        let fetch = |lookups: Vec<Lookup>| async move {
            readers
                .run(move |db| Ok(lookups.iter().map(|lookup| Ok(read::entity(db, lookup)?)).collect()))
                .await
        };
        self.loads.load(lookup, fetch).await
    }

    async fn history(&self, row_id: RowId, event_ids: Range<i64>, bytes_max: usize) -> Result<Vec<Row>> {
        self.readers.run(move |db| read::history(db, row_id, event_ids, bytes_max)).await
    }

    async fn due_timers(&self, watched: Watched, before: Time, limit: usize) -> Result<Vec<DueTimer>> {
        self.readers.run(move |db| read::due_timers(db, &watched, before, limit)).await
    }

    async fn backlog_size(&self, queue: Row, recent_from: Time) -> Result<Vec<BacklogSize>> {
        self.readers.run(move |db| read::backlog_size(db, &queue, recent_from)).await
    }

    /// A file has one node, which gets all the row ids.
    async fn reserve_row_ids(&self) -> Result<Range<i64>> {
        let sql = "SELECT max((SELECT coalesce(max(key), 0) FROM machines), (SELECT coalesce(max(key), 0) FROM remains))";
        self.readers.run(|db| db.query_row(sql, [], |row| Ok(row.get::<_, i64>(0)? + 1..ROW_IDS_END))).await
    }

    fn index_text_bytes_max(&self) -> usize {
        usize::MAX
    }

    async fn compact(&self) -> Result<bool> {
        let step = self.on_writer(vacuum::step).await?;
        match step {
            Step::HasMore => {}
            // The file is cut when the log is copied into it.
            Step::HasShrunk => self.checkpoint(Checkpoints::run).await?,
            Step::HadNothing => self.checkpoint(Checkpoints::run_if_idle).await?,
        }
        Ok(step == Step::HasMore)
    }

    fn is_restored(&self) -> bool {
        self.witness.as_ref().is_some_and(|witness| witness.is_ahead())
    }

    async fn accept_restore(&self) -> Result<()> {
        let witness = self.witness.clone();
        let accept = move |db: &Connection| {
            if let Some(witness) = &witness {
                witness.accept(db);
            }
            Ok(())
        };
        self.on_writer(accept).await
    }

    async fn begin_copy(&self) -> Result<bool> {
        let has_rows = |db: &Connection| {
            db.prepare("SELECT 1 FROM machines UNION ALL SELECT 1 FROM remains")?.exists([])
        };
        if self.writer.run(has_rows).await? {
            return Ok(false);
        }
        self.record_format(UNFINISHED).await?;
        Ok(true)
    }

    async fn finish_copy(&self) -> Result<()> {
        self.record_format(Format::NEWEST.0).await
    }
}

impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            None | Some(ErrorCode::ConstraintViolation | ErrorCode::TooBig | ErrorCode::DatabaseCorrupt) => {
                Self::Refused(error.to_string())
            }
            Some(_) => Self::Failed(error.to_string()),
        }
    }
}
