//! The store as a node sees it: far away, fenced by leases, and as unreliable as its contract allows.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_trait::async_trait;
use outlast_core::{EntityId, EventId, Events, NamespaceKey, QueueId, RowId, Selector, TaskRef, Time};
use outlast_store::*;
use tokio::sync::oneshot;

use super::clock;
use super::executor::Process;
use super::network::{self, Host};
use super::tables::{TABLES, Tables};
use crate::dice::{self, pick, strikes};
use crate::journal::{self, checksum, note};

/// The names of the faults of one kind of request: it stalls, fails, or is done and not acknowledged.
type Faults = [&'static str; 3];

const COMMIT: Faults = ["commit stalls", "commit fails", "commit lands unacknowledged"];
const LEASE: Faults = ["lease call stalls", "lease call fails", "lease call lands unacknowledged"];
const READ: Faults = ["read stalls", "read fails", "read fails"];
const RESERVED_ROW_IDS: i64 = 10_000;

/// The shard map's version, and its bytes.
type ShardMap = (i64, Vec<u8>);

thread_local! {
    /// When each lease ends, in true time.
    static LEASES: RefCell<BTreeMap<NodeId, Duration>> = RefCell::default();
    static SHARD_MAP: RefCell<ShardMap> = RefCell::default();
    /// For a scripted case: the next request with this kind of stall has a long one.
    pub static NEXT_STALL: Cell<&'static str> = const { Cell::new("") };
    /// The second site's tables, leases and shard map.
    static SECOND_SITE: RefCell<(Tables, BTreeMap<NodeId, Duration>, ShardMap)> = RefCell::default();
    static NEXT_ROW_ID: Cell<i64> = const { Cell::new(1) };
    /// How often a replica has taken over.
    pub static FAILOVERS: Cell<u32> = const { Cell::new(0) };
    static IDENTITY: Cell<u32> = const { Cell::new(0) };
    static IS_DOWN: Cell<bool> = const { Cell::new(false) };
    /// The leases that have committed since the replica was cut off.
    static AHEAD: RefCell<BTreeSet<NodeId>> = RefCell::default();
    /// The leases whose commits the database has lost.
    static LOST: RefCell<BTreeSet<NodeId>> = RefCell::default();
}

/// The first site's database, as it was when its replica was cut off.
pub struct Replica {
    tables: Tables,
    leases: BTreeMap<NodeId, Duration>,
    shard_map: ShardMap,
    next_row_id: i64,
}

impl Replica {
    pub fn cut_off() -> Self {
        note!("FAULT: the replica is cut off");
        AHEAD.take();
        Self {
            tables: TABLES.with_borrow(Clone::clone),
            leases: LEASES.with_borrow(Clone::clone),
            shard_map: SHARD_MAP.with_borrow(Clone::clone),
            next_row_id: NEXT_ROW_ID.get(),
        }
    }

    /// With `keeps_identity`, the replica stands for the same server on a snapshot of its disk.
    pub async fn take_over(self, keeps_identity: bool) {
        note!("FAULT: the database dies");
        IS_DOWN.set(true);
        // A node that has lost shards or row ids, but no commit, relies on its lease running out meanwhile.
        let has_same_shard_map = SHARD_MAP.with_borrow(|(version, _)| *version) == self.shard_map.0;
        let may_be_quick = has_same_shard_map && NEXT_ROW_ID.get() == self.next_row_id;
        dice::wait(if may_be_quick { 0..pick([10, 8000]) } else { 5000..8000 }).await;
        note!("promotes the replica");
        journal::record_path("Rollback", "commits are lost", AHEAD.with_borrow(|it| !it.is_empty()));
        journal::record_path("Rollback", "changes of slots or keys are lost", !may_be_quick);
        LOST.with_borrow_mut(|lost| lost.extend(AHEAD.take()));
        TABLES.set(self.tables);
        LEASES.set(self.leases);
        SHARD_MAP.set(self.shard_map);
        NEXT_ROW_ID.set(self.next_row_id);
        IDENTITY.set(IDENTITY.get() + u32::from(!keeps_identity));
        FAILOVERS.set(FAILOVERS.get() + 1);
        IS_DOWN.set(false);
    }
}

fn has_lost_commits(lease: NodeId) -> bool {
    LEASES.with_borrow(|leases| leases.contains_key(&lease)) && LOST.with_borrow(|it| it.contains(&lease))
}

/// Does `work` with that site's database in the place of the first's.
pub fn at<T>(site: usize, work: impl FnOnce() -> T) -> T {
    let swap = || {
        let (tables, leases, shard_map) = SECOND_SITE.take();
        SECOND_SITE.set((TABLES.replace(tables), LEASES.replace(leases), SHARD_MAP.replace(shard_map)));
    };
    if site == 0 {
        return work();
    }
    swap();
    let result = work();
    swap();
    result
}

pub struct Connection {
    site: usize,
    /// A connection that is from no host answers at once, and never fails.
    from: Option<Host>,
    is_shared: bool,
    lease: AtomicI64,
}

impl Connection {
    pub fn direct(site: usize) -> Self {
        Self { site, from: None, is_shared: false, lease: 0.into() }
    }

    pub fn to_database(site: usize, from: Host) -> Self {
        Self { site, from: Some(from), is_shared: true, lease: 0.into() }
    }

    /// Once a file is opened, no write of the process that had it before can land.
    pub fn to_file(site: usize, from: Host) -> Self {
        let lock = fastrand::i64(1..);
        at(site, || LEASES.set([(lock, Duration::MAX)].into()));
        Self { site, from: Some(from), is_shared: false, lease: lock.into() }
    }

    /// A request that has been sent goes ahead, whatever becomes of its sender.
    async fn ask<T: Send + 'static>(
        &self,
        faults: Faults,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        let site = self.site;
        let work = move || at(site, work);
        let Some(host) = self.from else { return Ok(work()) };
        let [stalls, fails, is_unacknowledged] = faults;
        let (reply, answer) = oneshot::channel();
        let stall = move || async move {
            if NEXT_STALL.get() == stalls {
                NEXT_STALL.take();
                dice::wait(4000..4001).await;
            } else if strikes(stalls, 0.015) {
                dice::wait(0..pick([100, 1000, 8000])).await;
            }
        };
        let failovers = FAILOVERS.get();
        let is_connected = move || !IS_DOWN.get() && FAILOVERS.get() == failovers;
        Process::WORLD.spawn(async move {
            stall().await;
            if network::cross(host, Host::Database).await && is_connected() && !strikes(fails, 0.02) {
                let value = work();
                stall().await;
                if network::cross(Host::Database, host).await && !strikes(is_unacknowledged, 0.02) {
                    // The sender may have gone.
                    _ = reply.send(value);
                    return;
                }
            }
            network::notice_loss().await;
        });
        answer.await.map_err(|_| StoreError::Failed("the connection broke".to_owned()))
    }

    async fn read<T: Send + 'static>(&self, read: impl FnOnce(&Tables) -> T + Send + 'static) -> Result<T> {
        self.ask(READ, || TABLES.with_borrow(read)).await
    }
}

fn commit(lease: NodeId, group: &[Write]) -> Vec<Result<()>> {
    let is_fenced = !LEASES.with_borrow(|leases| leases.contains_key(&lease)) || has_lost_commits(lease);
    journal::record_path("Faults", "commit is fenced off", is_fenced);
    let mut failed_streams = BTreeSet::new();
    let write = |write: &Write| {
        let is_stale =
            TABLES.with_borrow(|tables| tables.may_go_back && FAILOVERS.get() > 0 && !tables.fits(write));
        if is_fenced
            || is_stale
            || failed_streams.contains(&write.stream)
            || strikes("one write is refused", 0.02)
        {
            note!("refuses a write of {:?}", write.entity_id.name);
            failed_streams.insert(write.stream);
            return Err(StoreError::Refused("the write was not wanted".to_owned()));
        }
        TABLES.with_borrow_mut(|tables| tables.write(write));
        AHEAD.with_borrow_mut(|ahead| ahead.insert(lease));
        Ok(())
    };
    group.iter().map(write).collect()
}

#[async_trait]
impl Store for Connection {
    async fn commit(&self, group: Vec<Write>) -> Vec<Result<()>> {
        crate::sites::handover::delay(self.site, &group).await;
        let lease = self.lease.load(Relaxed);
        let count = group.len();
        self.ask(COMMIT, move || commit(lease, &group)).await.unwrap_or_else(|error| vec![Err(error); count])
    }

    async fn load(&self, entity_id: &EntityId, selector: &Selector) -> Result<Option<Record>> {
        let (entity_id, selector) = (entity_id.clone(), selector.clone());
        self.read(move |tables| tables.load(&entity_id, &selector)).await
    }

    async fn events(&self, row_id: RowId, ids: Range<EventId>, bytes_max: usize) -> Result<Vec<Events>> {
        self.read(move |tables| tables.events(row_id, ids, bytes_max)).await
    }

    async fn due_timers(&self, watched: Watched, before: Time, limit: usize) -> Result<Vec<DueTimer>> {
        self.read(move |tables| tables.due_timers(&watched, before, limit)).await
    }

    async fn backlog(&self, queue: &QueueId, heads: Heads) -> Result<Vec<TaskRef>> {
        let queue = queue.clone();
        self.read(move |tables| tables.backlog(&queue, heads)).await
    }

    async fn backlog_size(&self, queue: &QueueId, recent_from: Time) -> Result<Vec<BacklogSize>> {
        let queue = queue.clone();
        self.read(move |tables| tables.backlog_size(&queue, recent_from)).await
    }

    async fn permits(&self, queue: &QueueId, scopes: Vec<String>) -> Result<Vec<u64>> {
        let keys: Vec<_> = scopes.into_iter().map(|scope| (queue.clone(), scope)).collect();
        self.read(move |tables| {
            keys.iter().map(|key| tables.permits.get(key).copied().unwrap_or(0)).collect()
        })
        .await
    }

    async fn queues(&self) -> Result<Vec<QueueId>> {
        self.read(Tables::queues).await
    }

    async fn entity_refs(&self, namespace: NamespaceKey, limit: usize) -> Result<Vec<EntityRef>> {
        self.read(move |tables| {
            tables.entity_refs().filter(|it| it.entity_id.namespace == namespace).take(limit).collect()
        })
        .await
    }

    async fn replication_tasks(&self, namespace: NamespaceKey, limit: usize) -> Result<Vec<ReplicationTask>> {
        self.read(move |tables| {
            let own = tables.replication_tasks.iter().filter(|((key, ..), _)| *key == namespace);
            own.take(limit).map(|(_, entry)| entry.clone()).collect()
        })
        .await
    }

    async fn forget_replication_tasks(
        &self,
        namespace: NamespaceKey,
        entries: Vec<ReplicationTask>,
    ) -> Result<()> {
        let forget = move |tables: &mut Tables| {
            for entry in &entries {
                tables.replication_tasks.remove(&(namespace, entry.at, entry.row_id, entry.version));
            }
        };
        self.ask(COMMIT, move || TABLES.with_borrow_mut(forget)).await
    }

    async fn reclaim(&self) -> Result<bool> {
        Ok(false)
    }

    async fn scan(&self, after: RowId, limit: usize) -> Result<Vec<(EntityId, RowId)>> {
        let is_later = move |it: &EntityRef| it.row_id > after;
        self.read(move |tables| {
            tables.entity_refs().filter(is_later).take(limit).map(|it| (it.entity_id, it.row_id)).collect()
        })
        .await
    }

    /// A file gives out again the row ids of its newest entities, if they have been deleted.
    async fn reserve_row_ids(&self) -> Result<Range<i64>> {
        let is_shared = self.is_shared;
        self.read(move |tables| {
            if is_shared {
                let first = NEXT_ROW_ID.get();
                NEXT_ROW_ID.set(first + RESERVED_ROW_IDS);
                first..first + RESERVED_ROW_IDS
            } else {
                tables.entities.keys().next_back().map_or(1, |row_id| row_id.0 + 1)..i64::MAX
            }
        })
        .await
    }

    async fn list(&self, search: Search, after: Option<Cursor>) -> Result<Page> {
        self.read(move |tables| tables.list(&search, after)).await
    }

    async fn count(&self, search: Search) -> Result<Tally> {
        self.read(move |tables| tables.count(&search)).await
    }

    fn leases(&self) -> Option<&dyn Leases> {
        self.is_shared.then_some(self)
    }
}

#[async_trait]
impl Leases for Connection {
    async fn take(&self, node: NodeId, term: Duration) -> Result<()> {
        self.ask(LEASE, move || LEASES.with_borrow_mut(|it| it.insert(node, clock::elapsed() + term)))
            .await?;
        note!("takes the lease {node:x}");
        self.lease.store(node, Relaxed);
        Ok(())
    }

    async fn renew(&self, node: NodeId, term: Duration, known_version: i64) -> Result<Option<LeaseStatus>> {
        let renew = move |leases: &mut BTreeMap<NodeId, Duration>| {
            let now = clock::elapsed();
            *leases.get_mut(&node)? = now + term;
            let (live, lapsed) = leases.keys().partition(|node| leases[node] > now);
            let (version, shard_map) = SHARD_MAP.with_borrow(|(version, shard_map)| {
                (*version, (*version != known_version).then(|| shard_map.clone()))
            });
            LOST.with_borrow(|lost| !lost.contains(&node)).then_some(LeaseStatus {
                live,
                lapsed,
                version,
                shard_map,
            })
        };
        self.ask(LEASE, move || LEASES.with_borrow_mut(renew)).await
    }

    async fn has_lost_commits(&self) -> Result<bool> {
        let lease = self.lease.load(Relaxed);
        self.ask(LEASE, move || has_lost_commits(lease)).await
    }

    async fn identity(&self) -> Result<String> {
        self.ask(READ, || format!("database {}", IDENTITY.get())).await
    }

    async fn ends(&self) -> Result<Vec<(NodeId, i64)>> {
        let ends = |leases: &BTreeMap<NodeId, Duration>| {
            Vec::from_iter(leases.iter().map(|(node, end)| (*node, end.as_micros() as i64)))
        };
        self.ask(READ, move || LEASES.with_borrow(ends)).await
    }

    async fn revoke(&self, node: NodeId, only_if_lapsed: bool) -> Result<bool> {
        let revoke = move |leases: &mut BTreeMap<NodeId, Duration>| {
            let is_gone = !only_if_lapsed || leases.get(&node).is_none_or(|end| *end <= clock::elapsed());
            if is_gone && leases.remove(&node).is_some() {
                note!("revokes the lease {node:x}");
                journal::record_path("Faults", "node is taken for dead", only_if_lapsed);
            }
            is_gone
        };
        self.ask(LEASE, move || LEASES.with_borrow_mut(revoke)).await
    }

    async fn swap_shard_map(&self, version: i64, shard_map: Vec<u8>) -> Result<bool> {
        let swap = move |stored: &mut ShardMap| {
            let is_current = stored.0 == version;
            if is_current {
                note!("stores roster {} {}", version + 1, checksum(&shard_map));
                *stored = (version + 1, shard_map);
            }
            is_current
        };
        self.ask(LEASE, move || SHARD_MAP.with_borrow_mut(swap)).await
    }
}
