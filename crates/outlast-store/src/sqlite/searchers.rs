//! Where searches run: on connections of their own, and the slow ones one at a time.
//!
//! So they leave a core to the writes, and a quick search never waits for a slow one.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use rusqlite::{Connection, ErrorCode, ffi};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Pool;
use super::checkpoints::Checkpoints;
use super::visibility_records::Reader;
use crate::{Result, Search};

pub const CONNECTIONS: usize = 3;
const QUICK: Duration = Duration::from_millis(100);
/// Twice what the log is cut back to.
const LOG_BYTES_MAX: u64 = 64 << 20;

pub struct Searchers {
    pool: Arc<Pool>,
    slow_turn: Arc<Semaphore>,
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
struct Leash {
    is_abandoned: AtomicBool,
    began: OnceLock<Instant>,
    /// Set if it may take the turn without starting over.
    slow_turn: Option<Arc<Semaphore>>,
    permit: OnceLock<OwnedSemaphorePermit>,
}

impl Leash {
    fn must_stop(&self) -> bool {
        let is_slow =
            || self.permit.get().is_none() && self.began.get_or_init(Instant::now).elapsed() > QUICK;
        let take_turn = || self.permit.set(self.slow_turn.clone()?.try_acquire_owned().ok()?).ok();
        self.is_abandoned.load(Relaxed) || is_slow() && take_turn().is_none()
    }
}

struct AbandonOnDrop(Arc<Leash>);

impl Drop for AbandonOnDrop {
    fn drop(&mut self) {
        self.0.is_abandoned.store(true, Relaxed);
    }
}

impl Searchers {
    pub fn new(pool: Arc<Pool>, log: Option<Log>) -> Self {
        Self { pool, slow_turn: Semaphore::new(1).into(), log }
    }

    /// A search that began during a slow one, and is slow too, starts over when its turn comes.
    pub async fn run<T: Send + 'static>(
        &self,
        search: Search,
        work: impl Fn(Reader) -> rusqlite::Result<T> + Send + Sync + 'static,
    ) -> Result<T> {
        let (job, mut permit) = (Arc::new((search, work)), OnceLock::new());
        loop {
            let is_alone = permit.get().is_some() || self.slow_turn.available_permits() > 0;
            if is_alone {
                self.let_log_start_over().await;
            }
            let (slow_turn, job) = (is_alone.then(|| self.slow_turn.clone()), job.clone());
            let leash =
                Arc::new(Leash { is_abandoned: false.into(), began: OnceLock::new(), slow_turn, permit });
            let guard = AbandonOnDrop(leash.clone());
            let log = self.log.clone();
            let search = move |db: &mut Connection| {
                let answer = attempt(db, &leash, &job.0, &job.1);
                if let Some(log) = log.filter(|_| leash.permit.get().is_some()) {
                    // The log has grown behind a slow search. Left to the writer, all that would hold up commits.
                    _ = log.checkpoints.run_beside(&log.writer, db);
                }
                answer
            };
            if let Some(answer) = self.pool.run_mut(search).await? {
                return Ok(answer);
            }
            drop(guard);
            permit =
                self.slow_turn.clone().acquire_owned().await.expect("the semaphore is never closed").into();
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

/// Gives nothing if the leash stopped it.
fn attempt<T>(
    db: &mut Connection,
    leash: &Arc<Leash>,
    search: &Search,
    work: impl Fn(Reader) -> rusqlite::Result<T>,
) -> rusqlite::Result<Option<T>> {
    let interrupted = || rusqlite::Error::SqliteFailure(ffi::Error::new(ffi::SQLITE_INTERRUPT), None);
    let must_stop = || if leash.must_stop() { Err(interrupted()) } else { Ok(()) };
    // A snapshot is inside a transaction already.
    let needs_transaction = db.is_autocommit();
    if needs_transaction {
        db.execute_batch("BEGIN")?;
    }
    let held = leash.clone();
    let result = db.progress_handler(10_000, Some(move || held.must_stop()));
    let result = result.and_then(|()| work(Reader { db, search, must_stop: &must_stop }));
    db.progress_handler(0, None::<fn() -> bool>)?;
    if needs_transaction && !db.is_autocommit() {
        db.execute_batch("COMMIT")?;
    }
    match result {
        Err(error) if error.sqlite_error_code() == Some(ErrorCode::OperationInterrupted) => Ok(None),
        result => result.map(Some),
    }
}
