//! The store that many nodes share, in PostgreSQL or MySQL.
//!
//! Only `postgres/` and `mysql/` know which. The rest speaks the SQL that they have in common, with its
//! values written in as numbers and hexadecimal.

mod fold;
mod format;
mod ids;
mod leases;
mod mysql;
mod pool;
mod postgres;
mod queues;
mod searches;
mod server;
mod tables;
mod tls;
mod url;
mod writer;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
pub use ids::ID_BYTES_MAX;
use leases::Lease;
use outlast_core::{Address, Alias, Events, Key, NamespaceKey, QueueId, Ticket, Time};
use parking_lot::Mutex;
use pool::{Pool, Request, failed};
use searches::Searchers;
use server::Server;
use writer::Writer;

pub use self::url::DatabaseUrl;
use crate::loads::{Found, Loads, Wanted};
use crate::row::{Row, Value, row};
use crate::{
    Alarm, BacklogSize, Cursor, Heads, KEYS_END, Leases, OpenError, Page, Record, Resident, Result, Search,
    Store, Tally, Unsent, Watched, Write, alias_text, search,
};

const KEYS_AT_ONCE: i64 = 1 << 14;
/// For work that grows with the store.
const LONG: Duration = Duration::from_secs(3600);

pub struct Database {
    writer: tokio::sync::Mutex<Writer>,
    /// The writer's, where a renewal can see it without waiting for a commit.
    lease: Arc<Mutex<Option<Lease>>>,
    renewals: Arc<Pool>,
    /// For the other changes to leases, the roster and keys.
    control: Arc<Pool>,
    readers: Arc<Pool>,
    loads: Loads,
    searchers: Searchers,
}

impl Database {
    pub async fn open(url: &DatabaseUrl) -> Result<Self, OpenError> {
        let server = Arc::new(Server::new(url)?);
        let store = Self::new(&server, |size| Pool::new(&server, size));
        format::migrate(&store.control).await?;
        Ok(store)
    }

    pub async fn snapshot(url: &DatabaseUrl) -> Result<Self, OpenError> {
        let server = Arc::new(Server::new(url)?);
        let pool = Pool::snapshot(&server, LONG).await?;
        let store = Self::new(&server, |_| pool.clone());
        format::read(&pool).await?.ok_or(OpenError::Foreign)?;
        Ok(store)
    }

    pub fn hosts(url: &DatabaseUrl) -> Result<Vec<String>> {
        Ok(Server::new(url)?.hosts())
    }

    fn new(server: &Server, pool: impl Fn(usize) -> Arc<Pool>) -> Self {
        let lease = Arc::<Mutex<_>>::default();
        Self {
            writer: Writer::new(pool(1), lease.clone()).into(),
            lease,
            renewals: pool(1),
            control: pool(2),
            readers: pool(server.readers),
            loads: Loads::default(),
            searchers: Searchers::new(pool(searches::CONNECTIONS)),
        }
    }
}

/// Between commas.
fn listed<T: ToString>(values: &[T]) -> String {
    Vec::from_iter(values.iter().map(T::to_string)).join(",")
}

fn at_most(count: usize) -> i64 {
    count.try_into().unwrap_or(i64::MAX)
}

async fn load_all(readers: Arc<Pool>, wanted: Vec<Wanted>) -> Result<Vec<Found>> {
    let request = wanted.iter().map(|(address, alias)| {
        let key = if let Alias::Key(key) = alias { Some(*key) } else { None };
        row![ids::alias(address, alias_text(alias).as_bytes()), key]
    });
    let mut rows = readers.ask(Request::Load(request.collect())).await?;
    rows.sort_by_key(|row| (row.int(9), row.maybe_int(7)));
    let mut found = vec![Ok(None); wanted.len()];
    for rows in rows.chunk_by(|a, b| a.int(9) == b.int(9)) {
        let (first, place) = (&rows[0], rows[0].int(9) as usize - 1);
        let (wake_at, state) = (first.maybe_int(5).map(|micros| Time { micros }), first.bytes(6).to_vec());
        let mut record = Record { key: first.key(0), version: first.int(4), wake_at, state, patch_bytes: 0 };
        for row in rows.iter().filter(|row| row.maybe_int(7).is_some()) {
            record.state.extend(row.bytes(8));
            record.patch_bytes += if row.int(7) == 0 { 0 } else { row.bytes(8).len() };
        }
        found[place] = Ok((first.address(1) == wanted[place].0).then_some(record));
    }
    Ok(found)
}

#[async_trait]
impl Store for Database {
    async fn commit(&self, group: Vec<Write>) -> Vec<Result<()>> {
        self.writer.lock().await.commit(&group).await
    }

    async fn load(&self, address: &Address, alias: &Alias) -> Result<Option<Record>> {
        let readers = self.readers.clone();
        self.loads.load((address.clone(), alias.clone()), |wanted| load_all(readers, wanted)).await
    }

    async fn events(&self, key: Key, ids: Range<i64>, bytes_max: usize) -> Result<Vec<Events>> {
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        let mut rows =
            self.readers.ask(Request::Events(row![key, ids.start, ids.end, at_most(bytes_max)])).await?;
        rows.sort_by_key(|row| row.int(0));
        let batch =
            |row: Row| Events { ids: row.int(0)..row.int(1) + 1, bytes: row.bytes(2).to_vec().into() };
        Ok(rows.into_iter().map(batch).collect())
    }

    async fn alarms(
        &self,
        Watched { slots, resting }: Watched,
        before: Time,
        limit: usize,
    ) -> Result<Vec<Alarm>> {
        if slots.iter().next().is_none() {
            return Ok(Vec::new());
        }
        let sql = format!(
            "SELECT namespace, kind, name, machine, wake_at_us FROM {} AND wake_at_us < {}{} ORDER BY wake_at_us LIMIT {}",
            (self.readers.server.dialect.machines_in)(&Value::from(slots.bitmap()).to_string()),
            before.micros,
            String::from_iter(resting.iter().map(|it| format!(" AND namespace <> {}", it.0))),
            at_most(limit)
        );
        let alarm = |row: &Row| Alarm { address: row.address(0), key: row.key(3), at: row.time(4) };
        Ok(self.readers.read(sql).await?.iter().map(alarm).collect())
    }

    async fn backlog(&self, queue: &QueueId, heads: Heads) -> Result<Vec<Ticket>> {
        queues::backlog(&self.readers, queue, heads).await
    }

    async fn backlog_size(&self, queue: &QueueId, recent_from: Time) -> Result<Vec<BacklogSize>> {
        queues::backlog_size(&self.readers, queue, recent_from).await
    }

    async fn seats(&self, queue: &QueueId, scopes: Vec<String>) -> Result<Vec<u64>> {
        queues::seats(&self.readers, queue, scopes).await
    }

    async fn queues(&self) -> Result<Vec<QueueId>> {
        queues::in_use(&self.readers).await
    }

    async fn residents(&self, namespace: NamespaceKey, limit: usize) -> Result<Vec<Resident>> {
        let sql = format!(
            "SELECT DISTINCT * FROM (
                 SELECT namespace, kind, name, machine, version
                 FROM outlast_aliases JOIN outlast_machines USING (machine) WHERE {} ORDER BY id LIMIT {}
             ) residents ORDER BY machine",
            ids::within(&ids::under(&[namespace.into()])),
            at_most(limit)
        );
        let resident = |row: &Row| Resident { address: row.address(0), key: row.key(3), version: row.int(4) };
        Ok(self.readers.read(sql).await?.iter().map(resident).collect())
    }

    async fn unsent(&self, namespace: NamespaceKey, limit: usize) -> Result<Vec<Unsent>> {
        let feed = ids::within(&ids::under(&[namespace.into()]));
        let sql =
            format!("SELECT entry FROM outlast_unsent WHERE {feed} ORDER BY id LIMIT {}", at_most(limit));
        self.readers.read(sql).await?.iter().map(|row| Unsent::read(row.bytes(0))).collect()
    }

    async fn forget_unsent(&self, namespace: NamespaceKey, entries: Vec<Unsent>) -> Result<()> {
        if entries.is_empty() {
            return Ok(());
        }
        let ids = Vec::from_iter(entries.iter().map(|entry| Value::from(ids::unsent(namespace, entry))));
        let sql = format!("DELETE FROM outlast_unsent WHERE id IN ({})", listed(&ids));
        self.control.ask(Request::Write(sql)).await.map(drop)
    }

    /// Giving back space is the database's own job.
    async fn reclaim(&self) -> Result<bool> {
        let remains = "SELECT machine FROM outlast_remains ORDER BY machine LIMIT 256";
        let remains = Vec::from_iter(self.readers.read(remains.into()).await?.iter().map(|row| row.int(0)));
        let seats = "SELECT id, node, taken FROM outlast_seats WHERE node NOT IN (SELECT node FROM outlast_fences) LIMIT 256";
        let seats = self.readers.read(seats.into()).await?;
        if remains.is_empty() && seats.is_empty() {
            return Ok(false);
        }
        self.writer.lock().await.reclaim(remains, seats).await.map(|()| true)
    }

    async fn scan(&self, after: Key, limit: usize) -> Result<Vec<(Address, Key)>> {
        let sql = format!(
            "SELECT namespace, kind, name, machine FROM outlast_machines WHERE machine > {} ORDER BY machine LIMIT {}",
            after.0,
            at_most(limit)
        );
        Ok(self.readers.read(sql).await?.iter().map(|row| (row.address(0), row.key(3))).collect())
    }

    async fn reserve_keys(&self) -> Result<Range<i64>> {
        // A copy brings keys that were never reserved here.
        let highest = |table| format!("(SELECT coalesce(max(machine), 0) FROM outlast_{table})");
        let sql = format!(
            "UPDATE outlast_store SET last_key = greatest(last_key, {}, {}) + {KEYS_AT_ONCE};
             SELECT last_key + 1 FROM outlast_store",
            highest("machines"),
            highest("remains")
        );
        let end = self.control.ask(Request::Write(sql)).await?[0].int(0);
        if end > KEYS_END {
            Err(failed("the store has used all its keys"))
        } else {
            Ok(end - KEYS_AT_ONCE..end)
        }
    }

    async fn list(&self, search: Search, after: Option<Cursor>) -> Result<Page> {
        self.searchers.run(search, move |reader| search::list(reader, after.clone())).await
    }

    async fn count(&self, search: Search) -> Result<Tally> {
        self.searchers.run(search, search::count).await
    }

    fn name(&self) -> &'static str {
        self.readers.server.dialect.name
    }

    fn leases(&self) -> Option<&dyn Leases> {
        if self.readers.is_snapshot { None } else { Some(self) }
    }
}
