//! The store that many nodes share, in PostgreSQL or MySQL.
//!
//! Only `postgres/` and `mysql/` know which. The rest speaks the SQL that they have in common, with its
//! values written in as numbers and hexadecimal.
//!
//! `writer.rs` describes how commits are fenced, and what becomes of a commit in doubt.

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
use outlast_core::{EntityId, EventId, Events, NamespaceKey, QueueId, RowId, Selector, TaskRef, Time};
use parking_lot::Mutex;
use pool::{Pool, Request, failed};
use searches::Searchers;
use server::Server;
use writer::Writer;

pub use self::url::DatabaseUrl;
use crate::loads::{Found, Loads, Wanted};
use crate::row::{Row, Value, row};
use crate::{
    BacklogSize, Cursor, DueTimer, EntityRef, Heads, Leases, OpenError, Page, ROW_IDS_END, Record,
    ReplicationTask, Result, Search, Store, Tally, Watched, Write, alias_text, search,
};

const ROW_IDS_AT_ONCE: i64 = 1 << 14;
/// How long to wait for work that grows with the store.
const LONG: Duration = Duration::from_secs(3600);

pub struct Database {
    writer: tokio::sync::Mutex<Writer>,
    /// The writer's lease, where a renewal can see it without waiting for a commit.
    lease: Arc<Mutex<Option<Lease>>>,
    renewals: Arc<Pool>,
    /// For the writes that no lease fences: revocations, the shard map, row ids, and forgetting replication
    /// tasks.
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

fn comma_separated<T: ToString>(values: &[T]) -> String {
    Vec::from_iter(values.iter().map(T::to_string)).join(",")
}

/// A limit, as a number that SQL takes.
fn at_most(count: usize) -> i64 {
    count.try_into().unwrap_or(i64::MAX)
}

async fn load_all(readers: Arc<Pool>, wanted: Vec<Wanted>) -> Result<Vec<Found>> {
    let request = wanted.iter().map(|(entity_id, selector)| {
        let row_id = if let Selector::RowId(row_id) = selector { Some(*row_id) } else { None };
        row![ids::alias(entity_id, alias_text(selector).as_bytes()), row_id]
    });
    // The columns of `Connection::load`.
    const ROW_ID: usize = 0;
    const ENTITY_ID: usize = 1;
    const VERSION: usize = 4;
    const WAKE_AT: usize = 5;
    const STATE: usize = 6;
    const PATCH_NUMBER: usize = 7;
    const PATCH: usize = 8;
    const PLACE: usize = 9;
    let mut rows = readers.ask(Request::Load(request.collect())).await?;
    rows.sort_by_key(|row| (row.int(PLACE), row.maybe_int(PATCH_NUMBER)));
    let mut found = vec![Ok(None); wanted.len()];
    for rows in rows.chunk_by(|a, b| a.int(PLACE) == b.int(PLACE)) {
        let first = &rows[0];
        let mut record = Record {
            row_id: first.row_id(ROW_ID),
            version: first.int(VERSION),
            wake_at: first.maybe_int(WAKE_AT).map(|micros| Time { micros }),
            state: first.bytes(STATE).to_vec(),
            patch_bytes: 0,
        };
        for row in rows {
            let Some(number) = row.maybe_int(PATCH_NUMBER) else { continue };
            record.state.extend(row.bytes(PATCH));
            // Number 0 is a large whole state.
            if number != 0 {
                record.patch_bytes += row.bytes(PATCH).len();
            }
        }
        // A row id may be that of another execution's entity.
        let index = first.int(PLACE) as usize - 1;
        let (wanted_id, _) = &wanted[index];
        found[index] = Ok((first.entity_id(ENTITY_ID) == *wanted_id).then_some(record));
    }
    Ok(found)
}

#[async_trait]
impl Store for Database {
    async fn commit(&self, group: Vec<Write>) -> Vec<Result<()>> {
        self.writer.lock().await.commit(&group).await
    }

    async fn load(&self, entity_id: &EntityId, selector: &Selector) -> Result<Option<Record>> {
        let readers = self.readers.clone();
        self.loads.load((entity_id.clone(), selector.clone()), |wanted| load_all(readers, wanted)).await
    }

    async fn events(&self, row_id: RowId, ids: Range<EventId>, bytes_max: usize) -> Result<Vec<Events>> {
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        let mut rows = self
            .readers
            .ask(Request::Events(row![row_id, ids.start.0, ids.end.0, at_most(bytes_max)]))
            .await?;
        rows.sort_by_key(|row| row.int(0));
        let batch = |row: Row| Events {
            ids: EventId(row.int(0))..EventId(row.int(1)) + 1,
            bytes: row.bytes(2).to_vec().into(),
        };
        Ok(rows.into_iter().map(batch).collect())
    }

    async fn due_timers(
        &self,
        Watched { shards, inactive_namespaces }: Watched,
        before: Time,
        limit: usize,
    ) -> Result<Vec<DueTimer>> {
        if shards.iter().next().is_none() {
            return Ok(Vec::new());
        }
        let sql = format!(
            "SELECT namespace, kind, name, machine, wake_at_us FROM {} AND wake_at_us < {}{} ORDER BY wake_at_us LIMIT {}",
            (self.readers.server.dialect.entities_in)(&Value::from(shards.bitmap()).to_string()),
            before.micros,
            String::from_iter(inactive_namespaces.iter().map(|key| format!(" AND namespace <> {}", key.0))),
            at_most(limit)
        );
        let timer =
            |row: &Row| DueTimer { entity_id: row.entity_id(0), row_id: row.row_id(3), at: row.time(4) };
        Ok(self.readers.read(sql).await?.iter().map(timer).collect())
    }

    async fn backlog(&self, queue: &QueueId, heads: Heads) -> Result<Vec<TaskRef>> {
        queues::backlog(&self.readers, queue, heads).await
    }

    async fn backlog_size(&self, queue: &QueueId, recent_from: Time) -> Result<Vec<BacklogSize>> {
        queues::backlog_size(&self.readers, queue, recent_from).await
    }

    async fn permits(&self, queue: &QueueId, scopes: Vec<String>) -> Result<Vec<u64>> {
        queues::permits(&self.readers, queue, scopes).await
    }

    async fn queues(&self) -> Result<Vec<QueueId>> {
        queues::in_use(&self.readers).await
    }

    async fn entity_refs(&self, namespace: NamespaceKey, limit: usize) -> Result<Vec<EntityRef>> {
        let sql = format!(
            "SELECT DISTINCT * FROM (
                 SELECT namespace, kind, name, machine, version
                 FROM outlast_aliases JOIN outlast_machines USING (machine) WHERE {} ORDER BY id LIMIT {}
             ) entities ORDER BY machine",
            ids::within(&ids::under(&[namespace.into()])),
            at_most(limit)
        );
        let entity_ref =
            |row: &Row| EntityRef { entity_id: row.entity_id(0), row_id: row.row_id(3), version: row.int(4) };
        Ok(self.readers.read(sql).await?.iter().map(entity_ref).collect())
    }

    async fn replication_tasks(&self, namespace: NamespaceKey, limit: usize) -> Result<Vec<ReplicationTask>> {
        let replication_queue = ids::within(&ids::under(&[namespace.into()]));
        let sql = format!(
            "SELECT entry FROM outlast_unsent WHERE {replication_queue} ORDER BY id LIMIT {}",
            at_most(limit)
        );
        self.readers.read(sql).await?.iter().map(|row| ReplicationTask::read(row.bytes(0))).collect()
    }

    async fn forget_replication_tasks(
        &self,
        namespace: NamespaceKey,
        entries: Vec<ReplicationTask>,
    ) -> Result<()> {
        if entries.is_empty() {
            return Ok(());
        }
        let ids =
            Vec::from_iter(entries.iter().map(|entry| Value::from(ids::replication_task(namespace, entry))));
        let sql = format!("DELETE FROM outlast_unsent WHERE id IN ({})", comma_separated(&ids));
        self.control.ask(Request::Write(sql)).await.map(drop)
    }

    /// Giving back space is the database's own job.
    async fn reclaim(&self) -> Result<bool> {
        let garbage = "SELECT machine FROM outlast_remains ORDER BY machine LIMIT 256";
        let garbage = Vec::from_iter(self.readers.read(garbage.into()).await?.iter().map(|row| row.int(0)));
        let permits = "SELECT id, node, taken FROM outlast_seats WHERE node NOT IN (SELECT node FROM outlast_fences) LIMIT 256";
        let permits = self.readers.read(permits.into()).await?;
        if garbage.is_empty() && permits.is_empty() {
            return Ok(false);
        }
        self.writer.lock().await.reclaim(garbage, permits).await.map(|()| true)
    }

    async fn scan(&self, after: RowId, limit: usize) -> Result<Vec<(EntityId, RowId)>> {
        let sql = format!(
            "SELECT namespace, kind, name, machine FROM outlast_machines WHERE machine > {} ORDER BY machine LIMIT {}",
            after.0,
            at_most(limit)
        );
        Ok(self.readers.read(sql).await?.iter().map(|row| (row.entity_id(0), row.row_id(3))).collect())
    }

    async fn reserve_row_ids(&self) -> Result<Range<i64>> {
        // A copy brings row ids that were never reserved here.
        let highest = |table| format!("(SELECT coalesce(max(machine), 0) FROM outlast_{table})");
        let sql = format!(
            "UPDATE outlast_store SET last_key = greatest(last_key, {}, {}) + {ROW_IDS_AT_ONCE};
             SELECT last_key + 1 FROM outlast_store",
            highest("machines"),
            highest("remains")
        );
        let end = self.control.ask(Request::Write(sql)).await?[0].int(0);
        if end > ROW_IDS_END {
            Err(failed("the store has used all its row ids"))
        } else {
            Ok(end - ROW_IDS_AT_ONCE..end)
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
