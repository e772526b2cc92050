//! The database that a URL names: how to reach it, what SQL it speaks, and whether it can be trusted.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use futures_util::TryStreamExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;

use super::pool::{Connection, PATIENCE, within};
use super::tls::Tls;
use super::url::{DatabaseUrl, Options};
use super::{mysql, postgres};
use crate::Result;
use crate::error::failed;
use crate::row::Row;

const READERS: usize = 6;

/// The SQL in which databases differ.
pub struct Dialect {
    pub name: &'static str,
    /// The step to each format, as far as the last that changed a table. Each can be repeated, by many nodes at once,
    /// and spares older binaries.
    pub steps: &'static [&'static str],
    /// Gives a row if the tables are there.
    pub find_tables: &'static str,
    /// Gives whether the database is a replica, and whether it leaves commits unsynced.
    pub inspect: &'static str,
    /// The settings that make it sync them.
    pub syncing: &'static str,
    pub before_read: &'static str,
    pub begin: &'static str,
    pub begin_snapshot: fn(idle_max: Duration) -> String,
    pub commit: &'static str,
    pub now_us: &'static str,
    /// The entities whose shards are in a bitmap, by the index of due timers. It ends with a condition.
    pub entities_in: fn(bitmap: &str) -> String,
}

/// Which of a URL's hosts will do.
#[derive(Clone, Copy, PartialEq)]
enum Wanted {
    Any,
    Primary,
}

type Connecting = BoxFuture<'static, Result<Box<dyn Connection>>>;

/// One of the hosts that a URL lists.
pub struct Endpoint {
    pub host: String,
    /// For errors.
    pub label: String,
    pub connect: Box<dyn Fn() -> Connecting + Send + Sync>,
}

pub struct Server {
    pub dialect: &'static Dialect,
    pub readers: usize,
    /// Of the database that the node's lease was taken on.
    leased_identity: Mutex<Option<String>>,
    /// How often that has changed. Older connections may be to a former primary, so they are not used again.
    generation: AtomicU64,
    allows_unsynced: bool,
    endpoints: Vec<Endpoint>,
    /// The endpoint to try first.
    primary: AtomicUsize,
}

impl Server {
    /// Takes its own options out of the URL, and leaves the rest to the driver.
    pub fn new(url: &DatabaseUrl) -> Result<Self> {
        let (tls, options) =
            Tls::from_options(if url.is_mysql() { url.options() } else { postgres::options(url) })?;
        let mut readers = READERS;
        let mut allows_unsynced = false;
        let mut rest = Options::new();
        for (name, value) in options {
            let wrong = |expected: &str| failed(format!("{name} must be {expected}, not {value:?}"));
            match name.as_str() {
                "readers" => {
                    let number = value.parse().ok().filter(|number| (1..=1000).contains(number));
                    readers = number.ok_or_else(|| wrong("from 1 to 1000"))?;
                }
                "allow_unsynced" => allows_unsynced = value.parse().map_err(|_| wrong("true or false"))?,
                _ => rest.push((name, value)),
            }
        }
        let (dialect, endpoints) = if url.is_mysql() {
            (&mysql::DIALECT, vec![mysql::endpoint(url, &rest, tls)?])
        } else {
            (&postgres::DIALECT, postgres::endpoints(url, rest, &tls)?)
        };
        Ok(Self {
            dialect,
            readers,
            leased_identity: Mutex::default(),
            generation: AtomicU64::new(0),
            allows_unsynced,
            endpoints,
            primary: AtomicUsize::new(0),
        })
    }

    pub fn leased_identity(&self) -> Option<String> {
        self.leased_identity.lock().clone()
    }

    pub fn note_lease_on(&self, identity: &str) {
        let last = self.leased_identity.lock().replace(identity.to_owned());
        self.generation.fetch_add(last.is_some_and(|last| last != identity).into(), Relaxed);
    }

    pub fn generation(&self) -> u64 {
        self.generation.load(Relaxed)
    }

    pub fn hosts(&self) -> Vec<String> {
        self.endpoints.iter().map(|endpoint| endpoint.host.clone()).collect()
    }

    /// Connects to the first host that answers, even a replica.
    pub async fn connect(&self) -> Result<Box<dyn Connection>> {
        self.find_host(Wanted::Any).await
    }

    pub async fn connect_to_primary(self: &Arc<Self>) -> Result<Box<dyn Connection>> {
        // In a task of its own, so that the search gets past a silent host even if every caller gives up.
        let server = self.clone();
        tokio::spawn(async move { server.find_host(Wanted::Primary).await }).await.map_err(failed)?
    }

    async fn find_host(&self, wanted: Wanted) -> Result<Box<dyn Connection>> {
        let first = self.primary.load(Relaxed);
        let count = self.endpoints.len();
        let mut causes = Vec::new();
        for index in (first..count).chain(0..first) {
            let endpoint = &self.endpoints[index];
            let attempt = async {
                let mut connection = (endpoint.connect)().await?;
                if wanted == Wanted::Primary {
                    self.inspect(&mut *connection).await?;
                }
                Ok(connection)
            };
            match within(if count == 1 { PATIENCE } else { PATIENCE / 2 }, attempt).await {
                Ok(connection) => {
                    self.primary.store(index, Relaxed);
                    return Ok(connection);
                }
                Err(error) if count == 1 => return Err(error),
                Err(error) => causes.push(format!("{}: {}", endpoint.label, error.into_cause())),
            }
        }
        Err(failed(causes.join("; ")))
    }

    /// Asks on each new connection, since a restart or a failover may have changed the answer.
    async fn inspect(&self, connection: &mut dyn Connection) -> Result<()> {
        let facts: Vec<Row> = connection.rows(self.dialect.inspect.to_owned()).try_collect().await?;
        let is_replica = facts[0].int(0) != 0;
        let is_unsynced = facts[0].int(1) != 0;
        if is_replica {
            Err(failed("the database is read-only, as a replica is"))
        } else if is_unsynced && !self.allows_unsynced {
            Err(failed(format!(
                "the database does not sync its commits, so a power cut would lose acknowledged work. \
                 Set {}, or add allow_unsynced=true to the URL if that is meant",
                self.dialect.syncing
            )))
        } else {
            Ok(())
        }
    }

    /// Follows each commit. A database that gives up waiting for its standby still reports success.
    pub async fn confirm_commit(&self, connection: &mut dyn Connection) -> Result<()> {
        if !self.allows_unsynced && connection.has_left_standby_behind().await? {
            return Err(failed(
                "the database's synchronous standby has not confirmed a commit. Attach a standby, turn \
                 synchronous replication off, or add allow_unsynced=true to the URL",
            ));
        }
        Ok(())
    }
}
