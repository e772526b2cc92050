//! Connections: what a driver must offer, how many are kept, and how long an answer is waited for.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::TryStreamExt;
use futures_util::stream::BoxStream;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::leases::Lease;
use super::ops::Ops;
use super::read;
use super::server::Server;
use crate::error::failed;
use crate::{Applied, Result, Row, Select};

/// A database that is silent for this long is taken to have gone.
pub const PATIENCE: Duration = Duration::from_secs(10);
/// A large commit is given as much more time as it would need at this rate.
const SLOWEST_BYTES_PER_SECOND: usize = 1 << 20;

/// What a driver must offer.
#[async_trait]
pub trait Connection: Send {
    fn is_closed(&self) -> bool;

    /// Sends statements in one message, and gives the rows of them all.
    fn rows(&mut self, sql: String) -> BoxStream<'_, Result<Row>>;

    /// Finds each entity by its row id, or else by the id of an alias. Gives a row for each patch, in any order:
    /// row id, namespace, kind, name, version, wake_at, state, the patch's number and bytes, and the place in
    /// `wanted`, from 1.
    async fn load(&mut self, wanted: &[Row]) -> Result<Vec<Row>>;

    /// `range` is a row id, a first event id, an end id and the most bytes. Gives a row for each batch, in any
    /// order: first event, last event and events.
    async fn events(&mut self, range: &Row) -> Result<Vec<Row>>;

    /// One transaction, which first moves the serial of any lease on by one. An error leaves its outcome unknown.
    async fn apply(&mut self, lease: Option<Lease>, ops: &Ops) -> Result<Applied>;

    /// Whether the last commit returned without a synchronous standby that the database is set to wait for.
    async fn has_left_standby_behind(&mut self) -> Result<bool>;
}

#[derive(Clone)]
pub enum Request {
    Read(String),
    /// Statements that land together, and can be repeated.
    Write(String),
    /// The same, but not to be repeated.
    WriteOnce(String),
    /// Fixes what the connection sees. The database ends that if it is left idle for so long.
    Begin(Duration),
    /// Each is the id of an alias, and a row id or none.
    Load(Vec<Row>),
    Events(Row),
}

pub struct Pool {
    pub server: Arc<Server>,
    /// Each with the server's generation when it was taken into use.
    idle: Mutex<Vec<(u64, Box<dyn Connection>)>>,
    permits: Arc<Semaphore>,
    /// The pool's one connection stays in one transaction, and cannot be replaced.
    pub is_snapshot: bool,
    /// Of the database that the newest connection is to, once that has been asked.
    pub identity: Mutex<Option<String>>,
}

impl Pool {
    pub fn new(server: &Arc<Server>, size: usize) -> Arc<Self> {
        let permits = Semaphore::new(size).into();
        Arc::new(Self {
            server: server.clone(),
            idle: Mutex::default(),
            permits,
            is_snapshot: false,
            identity: Mutex::default(),
        })
    }

    pub async fn snapshot(server: &Arc<Server>, idle_max: Duration) -> Result<Arc<Self>> {
        let mut connection = within(PATIENCE, server.connect()).await?;
        within(PATIENCE, connection.rows((server.dialect.begin_snapshot)(idle_max)).try_collect::<Vec<_>>())
            .await?;
        let (idle, permits) = (Mutex::new(vec![(server.generation(), connection)]), Semaphore::new(1).into());
        Ok(Arc::new(Self {
            server: server.clone(),
            idle,
            permits,
            is_snapshot: true,
            identity: Mutex::default(),
        }))
    }

    pub async fn session(self: &Arc<Self>) -> Result<Session> {
        let permit =
            async { Ok(self.permits.clone().acquire_owned().await.expect("the semaphore is never closed")) };
        let _permit = within(PATIENCE, permit).await?;
        let (generation, idle) = (self.server.generation(), self.idle.lock().pop());
        let connection = idle.and_then(|(its, it)| (its == generation && !it.is_closed()).then_some(it));
        Ok(Session {
            pool: self.clone(),
            connection,
            generation,
            is_in_transaction: self.is_snapshot,
            patience: PATIENCE,
            _permit,
        })
    }

    pub async fn ask(self: &Arc<Self>, request: Request) -> Result<Vec<Row>> {
        self.ask_within(PATIENCE, request).await
    }

    pub async fn ask_within(self: &Arc<Self>, patience: Duration, request: Request) -> Result<Vec<Row>> {
        self.with_session(move |mut session| async move {
            session.patience = patience;
            session.ask(request).await
        })
        .await
    }

    /// In a task of its own, so that a caller who goes away does not cost a connection.
    pub async fn with_session<T: Send + 'static, Work: Future<Output = Result<T>> + Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(Session) -> Work,
    ) -> Result<T> {
        tokio::spawn(work(self.session().await?)).await.map_err(failed)?
    }

    pub async fn select(self: &Arc<Self>, select: Select) -> Result<Vec<Row>> {
        let select = |mut session| async move { read::select_all(&mut session, vec![select]).await };
        Ok(self.with_session(select).await?.remove(0))
    }

    pub async fn read(self: &Arc<Self>, sql: String) -> Result<Vec<Row>> {
        self.ask(Request::Read(sql)).await
    }
}

/// The use of one of a pool's connections. The connection is kept only if the last request ended well.
pub struct Session {
    pub pool: Arc<Pool>,
    connection: Option<Box<dyn Connection>>,
    generation: u64,
    is_in_transaction: bool,
    pub patience: Duration,
    _permit: OwnedSemaphorePermit,
}

impl Session {
    pub async fn connect(&mut self) -> Result<()> {
        if self.connection.is_none() {
            if self.is_in_transaction {
                return Err(failed("the connection was lost in the middle of a transaction"));
            }
            self.pool.identity.lock().take();
            self.connection =
                Some(within(self.patience.min(PATIENCE), self.pool.server.connect_to_primary()).await?);
        }
        Ok(())
    }

    async fn take_connection(&mut self) -> Result<Box<dyn Connection>> {
        self.connect().await?;
        Ok(self.connection.take().expect("the session has connected"))
    }

    /// A connection may have broken while it was idle, so a new one gets a second try.
    pub async fn ask(&mut self, request: Request) -> Result<Vec<Row>> {
        let may_repeat =
            self.connection.is_some() && !self.is_in_transaction && !matches!(request, Request::WriteOnce(_));
        let (pool, patience) = (self.pool.clone(), self.patience);
        let tries = async {
            match self.ask_once(&request).await {
                Err(_) if may_repeat => self.ask_once(&request).await,
                answer => answer,
            }
        };
        // What broke this connection has probably broken the others.
        within(patience, tries).await.inspect_err(|_| pool.idle.lock().clear())
    }

    async fn ask_once(&mut self, request: &Request) -> Result<Vec<Row>> {
        let (mut connection, dialect) = (self.take_connection().await?, self.pool.server.dialect);
        let rows = match request {
            Request::Load(wanted) => connection.load(wanted).await?,
            Request::Events(range) => connection.events(range).await?,
            Request::Begin(_) if self.is_in_transaction => Vec::new(),
            Request::Begin(idle_max) => {
                connection.rows((dialect.begin_snapshot)(*idle_max)).try_collect().await?
            }
            Request::Read(sql) => {
                let before = if self.is_in_transaction { "" } else { dialect.before_read };
                connection.rows(format!("{before}{sql}")).try_collect().await?
            }
            Request::Write(sql) | Request::WriteOnce(sql) => {
                let sql = format!("{}; {sql}; {}", dialect.begin, dialect.commit);
                let rows = connection.rows(sql).try_collect().await?;
                self.pool.server.confirm_commit(&mut *connection).await?;
                rows
            }
        };
        self.is_in_transaction |= matches!(request, Request::Begin(_));
        self.connection = Some(connection);
        Ok(rows)
    }

    /// Follows [`Request::Begin`], if the connection is to be kept.
    pub async fn end(mut self) {
        if !self.pool.is_snapshot {
            _ = self.ask(Request::Read(self.pool.server.dialect.commit.to_owned())).await;
            self.is_in_transaction = false;
        }
    }

    pub async fn apply(&mut self, lease: Option<Lease>, ops: &Ops) -> Result<Applied> {
        if !self.is_on_leased_database().await? {
            // The connection may be to a former primary, which would go on answering.
            self.connection = None;
            return Ok(Applied::Fenced);
        }
        let mut connection = self.take_connection().await?;
        let bytes: usize = ops.0.iter().flatten().map(Row::weight).sum();
        let patience = PATIENCE + Duration::from_secs((bytes / SLOWEST_BYTES_PER_SECOND) as u64);
        let commit = async {
            let applied = connection.apply(lease, ops).await?;
            if applied == Applied::Landed {
                self.pool.server.confirm_commit(&mut *connection).await?;
            }
            Ok(applied)
        };
        let applied = within(patience, commit).await?;
        self.connection = Some(connection);
        Ok(applied)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // A snapshot's connection must stay in its transaction, and any other must be in none.
        if self.is_in_transaction == self.pool.is_snapshot {
            self.pool
                .idle
                .lock()
                .extend(self.connection.take().map(|connection| (self.generation, connection)));
        }
    }
}

pub async fn within<T>(patience: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    let answer = tokio::time::timeout(patience, work).await;
    answer.unwrap_or_else(|_| Err(failed(format!("the database gave no answer in {patience:?}"))))
}
