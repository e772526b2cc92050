//! Where searches run: on connections of their own, and the slow ones one at a time.
//!
//! So they leave a core to the writes, and a quick search never waits for a slow one.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use rusqlite::Connection;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::checkpoints::Checkpoints;
use super::{Pool, read};
use crate::{Select, Snapshot, SnapshotJob, SnapshotJobResult};

pub const CONNECTIONS: usize = 3;
const QUICK: Duration = Duration::from_millis(100);
/// Twice what the log is cut back to.
const LOG_BYTES_MAX: u64 = 64 << 20;

pub struct Searchers {
    pool: Arc<Pool>,
    /// Has one permit, which the slow search that is running holds.
    slow_search: Arc<Semaphore>,
    log: Option<Log>,
}

/// The write-ahead log's file, and what it takes to empty it.
#[derive(Clone)]
pub struct Log {
    pub path: PathBuf,
    pub writer: Arc<Pool>,
    pub checkpoints: Arc<Checkpoints>,
}

/// Decides whether a running search may go on.
struct Watchdog {
    /// Nobody waits for the search, or it has turned out slow and must wait its turn.
    is_stopped: AtomicBool,
    began: OnceLock<Instant>,
    /// Set if the search may become the one slow search without starting over.
    slow_search: Option<Arc<Semaphore>>,
    /// Set once it is the one slow search.
    permit: OnceLock<OwnedSemaphorePermit>,
}

impl Watchdog {
    fn must_stop(&self) -> bool {
        if self.is_stopped.load(Relaxed) {
            return true;
        }
        let needs_permit =
            self.permit.get().is_none() && self.began.get_or_init(Instant::now).elapsed() > QUICK;
        if needs_permit && !self.try_to_take_permit() {
            self.is_stopped.store(true, Relaxed);
        }
        self.is_stopped.load(Relaxed)
    }

    fn try_to_take_permit(&self) -> bool {
        let permit = self.slow_search.clone().and_then(|slow_search| slow_search.try_acquire_owned().ok());
        permit.is_some_and(|permit| self.permit.set(permit).is_ok())
    }
}

struct AbandonOnDrop(Arc<Watchdog>);

impl Drop for AbandonOnDrop {
    fn drop(&mut self) {
        self.0.is_stopped.store(true, Relaxed);
    }
}

impl Searchers {
    pub fn new(pool: Arc<Pool>, log: Option<Log>) -> Self {
        Self { pool, slow_search: Semaphore::new(1).into(), log }
    }

    /// A search that began during a slow one, and is slow too, starts over once it has the permit.
    pub async fn run(&self, job: SnapshotJob) -> SnapshotJobResult {
        let mut permit = OnceLock::new();
        loop {
            let is_alone = permit.get().is_some() || self.slow_search.available_permits() > 0;
            if is_alone {
                self.let_log_start_over().await;
            }
            let slow_search = is_alone.then(|| self.slow_search.clone());
            let job = job.clone();
            let watchdog =
                Arc::new(Watchdog { is_stopped: false.into(), began: OnceLock::new(), slow_search, permit });
            let guard = AbandonOnDrop(watchdog.clone());
            let log = self.log.clone();
            let search = move |db: &mut Connection| {
                let answer = attempt(db, &watchdog, &job);
                if let Some(log) = log.filter(|_| watchdog.permit.get().is_some()) {
                    // The log has grown behind a slow search. Left to the writer, all that would hold up commits.
                    _ = log.checkpoints.run_beside(&log.writer, db);
                }
                answer
            };
            if let Some(answer) = self.pool.run_mut(search).await? {
                return answer;
            }
            drop(guard);
            permit =
                self.slow_search.clone().acquire_owned().await.expect("the semaphore is never closed").into();
        }
    }

    /// The log starts over only in a moment when nobody reads it. Searches that follow each other
    /// without a gap would let it fill the disk.
    async fn let_log_start_over(&self) {
        if let Some(Log { path, writer, checkpoints }) = &self.log
            && path.metadata().is_ok_and(|log| log.len() > LOG_BYTES_MAX)
        {
            let _all = self.pool.permits.acquire_many(CONNECTIONS as u32).await;
            let checkpoints = checkpoints.clone();
            // On a full disk this fails, and searches go on.
            _ = writer.run(move |db| Ok(checkpoints.run(db))).await;
        }
    }
}

/// Gives nothing if the watchdog stopped it.
fn attempt(
    db: &mut Connection,
    watchdog: &Arc<Watchdog>,
    job: &SnapshotJob,
) -> rusqlite::Result<Option<SnapshotJobResult>> {
    // A snapshot is inside a transaction already.
    let needs_transaction = db.is_autocommit();
    if needs_transaction {
        db.execute_batch("BEGIN")?;
    }
    let for_handler = watchdog.clone();
    db.progress_handler(10_000, Some(move || for_handler.must_stop()))?;
    let select = |selects: Vec<Select>| selects.iter().map(|select| Ok(read::select(db, select)?)).collect();
    // Judging a row is work that SQLite does not see.
    let result = job(&Snapshot { select: &select, may_go_on: &|| !watchdog.must_stop() });
    db.progress_handler(0, None::<fn() -> bool>)?;
    if needs_transaction && !db.is_autocommit() {
        db.execute_batch("COMMIT")?;
    }
    let was_stopped = result.is_err() && watchdog.is_stopped.load(Relaxed);
    Ok((!was_stopped).then_some(result))
}
