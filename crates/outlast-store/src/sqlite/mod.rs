//! The embedded store: one SQLite file, one writer, a few readers.

mod checkpoints;
mod log;
mod mark;
mod open;
mod queues;
mod read;
mod reclaim;
mod searchers;
mod tables;
mod visibility_records;
mod witness;
mod write;
mod write_buffer;

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use checkpoints::Checkpoints;
use outlast_core::{EntityId, EventId, Events, Kind, NamespaceKey, QueueId, RowId, Selector, TaskRef, Time};
use parking_lot::Mutex;
use reclaim::Step;
use rusqlite::{Connection, ErrorCode};
use searchers::{Log, Searchers};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use witness::Witness;

use crate::loads::{Loads, Wanted};
use crate::{
    BacklogSize, Cursor, DueTimer, EntityRef, Heads, MissingLog, OpenError, Page, ROW_IDS_END, Record,
    ReplicationTask, Result, Search, Store, StoreError, Tally, Watched, Write, search,
};

const READERS: usize = 4;
/// How long a stop may spend on the history that deleted entities left.
const LAST_ERASING: Duration = Duration::from_secs(5);

pub struct Sqlite {
    // Readers close first, so that the writer's close folds the log into the file.
    readers: Arc<Pool>,
    loads: Loads,
    searchers: Searchers,
    writer: Arc<Pool>,
    /// Only for a file that is open for writing.
    checkpoints: Option<Arc<Checkpoints>>,
    /// Only for a file that is open for writing.
    witness: Option<Arc<Witness>>,
    _lock: Option<open::Lock>,
}

struct Pool {
    idle: Mutex<Vec<Connection>>,
    permits: Arc<Semaphore>,
}

impl Pool {
    fn new(connections: Vec<Connection>) -> Arc<Self> {
        Arc::new(Self { permits: Semaphore::new(connections.len()).into(), idle: Mutex::new(connections) })
    }

    async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        self.run_mut(|db| work(db)).await
    }

    async fn run_mut<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&mut Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        let permit = self.permits.clone().acquire_owned().await.expect("the semaphore is never closed");
        let pool = self.clone();
        let done = tokio::task::spawn_blocking(move || {
            let mut connection = pool.idle.lock().pop().expect("there is a connection for each permit");
            let result = work(&mut connection);
            pool.idle.lock().push(connection);
            drop(permit);
            result
        });
        Ok(done.await.map_err(|error| StoreError::Failed(error.to_string()))??)
    }

    /// For a thread that may block.
    fn run_blocking<T>(&self, work: impl FnOnce(&Connection) -> T) -> T {
        let _permit = Handle::current().block_on(self.permits.acquire());
        let connection = self.idle.lock().pop().expect("there is a connection for each permit");
        let result = work(&connection);
        self.idle.lock().push(connection);
        result
    }
}

impl Sqlite {
    /// Creates the file if need be. No other server can open it meanwhile.
    pub fn open(path: &Path) -> Result<Self, OpenError> {
        let (writer, checkpoints, lock) = open::writer(path)?;
        let witness = Witness::open(&writer, lock.file()?)?;
        let pool = |count, open: fn(&Path) -> _| {
            (0..count).map(|_| open(path)).collect::<Result<_, OpenError>>().map(Pool::new)
        };
        let writer = Pool::new(vec![writer]);
        let checkpoints = Arc::new(checkpoints);
        let log = Log {
            path: open::beside(path, "-wal")?,
            writer: writer.clone(),
            checkpoints: checkpoints.clone(),
        };
        let searchers = Searchers::new(pool(searchers::CONNECTIONS, open::searcher)?, Some(log));
        Ok(Self {
            readers: pool(READERS, open::reader)?,
            loads: Loads::default(),
            searchers,
            writer,
            checkpoints: Some(checkpoints),
            witness: Some(witness.into()),
            _lock: Some(lock),
        })
    }

    /// Sees the file as it is now, whatever a server goes on to write. Refuses writes.
    pub fn snapshot(path: &Path) -> Result<Self, OpenError> {
        Self::snapshot_with(path, MissingLog::Refuse)
    }

    pub(crate) fn snapshot_with(path: &Path, missing_log: MissingLog) -> Result<Self, OpenError> {
        open::snapshot(path, missing_log).map(Self::on_one_connection)
    }

    /// A store that is lost when it is dropped.
    pub fn in_memory() -> Result<Self, OpenError> {
        open::in_memory().map(Self::on_one_connection)
    }

    fn on_one_connection(connection: Connection) -> Self {
        let pool = Pool::new(vec![connection]);
        Self {
            readers: pool.clone(),
            loads: Loads::default(),
            searchers: Searchers::new(pool.clone(), None),
            writer: pool,
            checkpoints: None,
            witness: None,
            _lock: None,
        }
    }

    async fn write<T: Send + 'static>(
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
}

impl Drop for Sqlite {
    /// A large history that was deleted just before a stop would stay in the file until the next start.
    fn drop(&mut self) {
        let idle = self.writer.idle.lock();
        let (Some(checkpoints), Some(db)) = (&self.checkpoints, idle.first()) else { return };
        let began_at = Instant::now();
        while began_at.elapsed() < LAST_ERASING && checkpoints.run_if_due(db).is_ok() {
            let has_erased_any = reclaim::erase_garbage(db).unwrap_or(false);
            if !has_erased_any {
                break;
            }
        }
        if checkpoints.run_if_due(db).is_ok()
            && let Some(witness) = &self.witness
        {
            witness.advance(db);
        }
    }
}

#[async_trait]
impl Store for Sqlite {
    async fn commit(&self, group: Vec<Write>) -> Vec<Result<()>> {
        let count = group.len();
        let has_namespace = group.iter().any(|write| write.entity_id.kind == Kind::NAMESPACE);
        let witness = self.witness.clone().filter(|_| has_namespace);
        let commit = move |db: &Connection| {
            let results = write::group(db, &group)?;
            if let Some(witness) = &witness {
                witness.advance(db);
            }
            Ok(results)
        };
        self.write(commit).await.unwrap_or_else(|error| vec![Err(error); count])
    }

    async fn load(&self, entity_id: &EntityId, selector: &Selector) -> Result<Option<Record>> {
        let readers = self.readers.clone();
        let fetch = |wanted: Vec<Wanted>| async move {
            let record =
                |db: &Connection, (entity_id, selector): &Wanted| Ok(read::record(db, entity_id, selector)?);
            readers.run(move |db| Ok(wanted.iter().map(|wanted| record(db, wanted)).collect())).await
        };
        self.loads.load((entity_id.clone(), selector.clone()), fetch).await
    }

    async fn events(&self, row_id: RowId, ids: Range<EventId>, bytes_max: usize) -> Result<Vec<Events>> {
        self.readers.run(move |db| read::events(db, row_id, ids, bytes_max)).await
    }

    async fn due_timers(&self, watched: Watched, before: Time, limit: usize) -> Result<Vec<DueTimer>> {
        self.readers.run(move |db| read::due_timers(db, &watched, before, limit)).await
    }

    async fn backlog(&self, queue: &QueueId, heads: Heads) -> Result<Vec<TaskRef>> {
        let queue = queue.clone();
        self.readers.run(move |db| queues::backlog(db, &queue, heads)).await
    }

    async fn backlog_size(&self, queue: &QueueId, recent_from: Time) -> Result<Vec<BacklogSize>> {
        let queue = queue.clone();
        self.readers.run(move |db| queues::backlog_size(db, &queue, recent_from)).await
    }

    async fn permits(&self, queue: &QueueId, scopes: Vec<String>) -> Result<Vec<u64>> {
        let queue = queue.clone();
        self.readers
            .run(move |db| scopes.iter().map(|scope| queues::permits(db, &queue, scope)).collect())
            .await
    }

    async fn queues(&self) -> Result<Vec<QueueId>> {
        self.readers.run(queues::in_use).await
    }

    async fn entity_refs(&self, namespace: NamespaceKey, limit: usize) -> Result<Vec<EntityRef>> {
        self.readers.run(move |db| read::entity_refs(db, namespace, limit)).await
    }

    async fn replication_tasks(&self, namespace: NamespaceKey, limit: usize) -> Result<Vec<ReplicationTask>> {
        let entries = self.readers.run(move |db| read::replication_tasks(db, namespace, limit)).await?;
        entries.iter().map(|entry| ReplicationTask::read(entry)).collect()
    }

    async fn forget_replication_tasks(
        &self,
        namespace: NamespaceKey,
        entries: Vec<ReplicationTask>,
    ) -> Result<()> {
        self.write(move |db| write::forget_replication_tasks(db, namespace, &entries)).await
    }

    async fn reclaim(&self) -> Result<bool> {
        let step = self.write(reclaim::step).await?;
        match step {
            Step::HasMore => {}
            // The file is cut when the log is copied into it.
            Step::HasShrunk => self.checkpoint(Checkpoints::run).await?,
            Step::HadNothing => self.checkpoint(Checkpoints::run_if_idle).await?,
        }
        Ok(step == Step::HasMore)
    }

    async fn scan(&self, after: RowId, limit: usize) -> Result<Vec<(EntityId, RowId)>> {
        self.readers.run(move |db| read::scan(db, after, limit)).await
    }

    /// A file has one node, which gets all the row ids.
    async fn reserve_row_ids(&self) -> Result<Range<i64>> {
        self.readers
            .run(|db| {
                let sql = "SELECT max((SELECT coalesce(max(key), 0) FROM machines), (SELECT coalesce(max(key), 0) FROM remains))";
                db.query_row(sql, [], |row| Ok(row.get::<_, i64>(0)? + 1..ROW_IDS_END))
            })
            .await
    }

    async fn list(&self, search: Search, after: Option<Cursor>) -> Result<Page> {
        self.searchers.run(search, move |reader| search::list(&reader, after.clone())).await
    }

    async fn count(&self, search: Search) -> Result<Tally> {
        self.searchers.run(search, |reader| search::count(&reader)).await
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
        self.write(accept).await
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

/// The highest number within an entity, in the tables `history` and `patches`.
const NUMBER_MAX: i64 = (1 << 24) - 1;

/// The `id` of a row of `history` or `patches`.
fn sqlite_rowid(row_id: RowId, number: i64) -> i64 {
    row_id.0 << 24 | number.clamp(0, NUMBER_MAX)
}
