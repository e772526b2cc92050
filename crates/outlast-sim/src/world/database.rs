//! The store as a node sees it: far away, fenced by leases, and as unreliable as its contract allows.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_trait::async_trait;
use outlast_core::{Address, Alias, Events, Key, NamespaceKey, QueueId, Ticket, Time};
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
const RESERVED_KEYS: i64 = 10_000;

/// With its version.
type Roster = (i64, Vec<u8>);

thread_local! {
    /// When each ends, in true time.
    static LEASES: RefCell<BTreeMap<NodeId, Duration>> = RefCell::default();
    static ROSTER: RefCell<Roster> = RefCell::default();
    /// For a scripted case: the next request with this kind of stall has a long one.
    pub static NEXT_STALL: Cell<&'static str> = const { Cell::new("") };
    /// The second site's tables, leases and roster.
    static ELSEWHERE: RefCell<(Tables, BTreeMap<NodeId, Duration>, Roster)> = RefCell::default();
    static NEXT_KEY: Cell<i64> = const { Cell::new(1) };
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
    roster: Roster,
    next_key: i64,
}

impl Replica {
    pub fn cut_off() -> Self {
        note!("FAULT: the replica is cut off");
        AHEAD.take();
        Self {
            tables: TABLES.with_borrow(Clone::clone),
            leases: LEASES.with_borrow(Clone::clone),
            roster: ROSTER.with_borrow(Clone::clone),
            next_key: NEXT_KEY.get(),
        }
    }

    /// With `keeps_identity`, it stands for the same server on a snapshot of its disk.
    pub async fn take_over(self, keeps_identity: bool) {
        note!("FAULT: the database dies");
        IS_DOWN.set(true);
        // A node that has lost slots or keys, but no commit, relies on its lease running out meanwhile.
        let may_be_quick = (ROSTER.with_borrow(|it| it.0), NEXT_KEY.get()) == (self.roster.0, self.next_key);
        dice::wait(if may_be_quick { 0..pick([10, 8000]) } else { 5000..8000 }).await;
        note!("promotes the replica");
        journal::pass("Rollback", "commits are lost", AHEAD.with_borrow(|it| !it.is_empty()));
        journal::pass("Rollback", "changes of slots or keys are lost", !may_be_quick);
        LOST.with_borrow_mut(|lost| lost.extend(AHEAD.take()));
        TABLES.set(self.tables);
        LEASES.set(self.leases);
        ROSTER.set(self.roster);
        NEXT_KEY.set(self.next_key);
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
        let (tables, leases, roster) = ELSEWHERE.take();
        ELSEWHERE.set((TABLES.replace(tables), LEASES.replace(leases), ROSTER.replace(roster)));
    };
    if site == 0 {
        return work();
    }
    swap();
    (work(), swap()).0
}

pub struct Connection {
    site: usize,
    /// Left out, it answers at once and never fails.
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
        let ([stalls, fails, is_unacknowledged], (reply, answer)) = (faults, oneshot::channel());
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
                    return drop(reply.send(value));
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
    journal::pass("Faults", "commit is fenced off", is_fenced);
    let mut failed_lanes = BTreeSet::new();
    let write = |write: &Write| {
        let is_stale =
            TABLES.with_borrow(|tables| tables.may_go_back && FAILOVERS.get() > 0 && !tables.fits(write));
        if is_fenced
            || is_stale
            || failed_lanes.contains(&write.lane)
            || strikes("one write is refused", 0.02)
        {
            note!("refuses a write of {:?}", write.address.name);
            failed_lanes.insert(write.lane);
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
        let (lease, count) = (self.lease.load(Relaxed), group.len());
        self.ask(COMMIT, move || commit(lease, &group)).await.unwrap_or_else(|error| vec![Err(error); count])
    }

    async fn load(&self, address: &Address, alias: &Alias) -> Result<Option<Record>> {
        let (address, alias) = (address.clone(), alias.clone());
        self.read(move |tables| tables.load(&address, &alias)).await
    }

    async fn events(&self, key: Key, ids: Range<i64>, bytes_max: usize) -> Result<Vec<Events>> {
        self.read(move |tables| tables.events(key, ids, bytes_max)).await
    }

    async fn alarms(&self, watched: Watched, before: Time, limit: usize) -> Result<Vec<Alarm>> {
        self.read(move |tables| tables.alarms(&watched, before, limit)).await
    }

    async fn backlog(&self, queue: &QueueId, heads: Heads) -> Result<Vec<Ticket>> {
        let queue = queue.clone();
        self.read(move |tables| tables.backlog(&queue, heads)).await
    }

    async fn backlog_size(&self, queue: &QueueId, recent_from: Time) -> Result<Vec<BacklogSize>> {
        let queue = queue.clone();
        self.read(move |tables| tables.backlog_size(&queue, recent_from)).await
    }

    async fn seats(&self, queue: &QueueId, scopes: Vec<String>) -> Result<Vec<u64>> {
        let keys: Vec<_> = scopes.into_iter().map(|scope| (queue.clone(), scope)).collect();
        self.read(move |tables| keys.iter().map(|key| tables.seats.get(key).copied().unwrap_or(0)).collect())
            .await
    }

    async fn queues(&self) -> Result<Vec<QueueId>> {
        self.read(Tables::queues).await
    }

    async fn residents(&self, namespace: NamespaceKey, limit: usize) -> Result<Vec<Resident>> {
        self.read(move |tables| {
            tables.residents().filter(|it| it.address.namespace == namespace).take(limit).collect()
        })
        .await
    }

    async fn unsent(&self, namespace: NamespaceKey, limit: usize) -> Result<Vec<Unsent>> {
        self.read(move |tables| {
            let own = tables.unsent.iter().filter(|(id, _)| id.0 == namespace);
            own.take(limit).map(|(_, entry)| entry.clone()).collect()
        })
        .await
    }

    async fn forget_unsent(&self, namespace: NamespaceKey, entries: Vec<Unsent>) -> Result<()> {
        let forget = move |tables: &mut Tables| {
            entries.iter().for_each(|it| _ = tables.unsent.remove(&(namespace, it.at, it.key, it.version)));
        };
        self.ask(COMMIT, move || TABLES.with_borrow_mut(forget)).await
    }

    async fn reclaim(&self) -> Result<bool> {
        Ok(false)
    }

    async fn scan(&self, after: Key, limit: usize) -> Result<Vec<(Address, Key)>> {
        let is_later = move |it: &Resident| it.key > after;
        self.read(move |tables| {
            tables.residents().filter(is_later).take(limit).map(|it| (it.address, it.key)).collect()
        })
        .await
    }

    /// A file gives out again the keys of its newest machines, if they have been deleted.
    async fn reserve_keys(&self) -> Result<Range<i64>> {
        let is_shared = self.is_shared;
        self.read(move |tables| match is_shared {
            true => NEXT_KEY.replace(NEXT_KEY.get() + RESERVED_KEYS)..NEXT_KEY.get(),
            false => tables.machines.keys().next_back().map_or(1, |key| key.0 + 1)..i64::MAX,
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

    async fn renew(&self, node: NodeId, term: Duration, known_version: i64) -> Result<Option<Roll>> {
        let renew = move |leases: &mut BTreeMap<NodeId, Duration>| {
            let now = clock::elapsed();
            *leases.get_mut(&node)? = now + term;
            let (live, lapsed) = leases.keys().partition(|node| leases[node] > now);
            let (version, roster) = ROSTER.with_borrow(|(version, roster)| {
                (*version, (*version != known_version).then(|| roster.clone()))
            });
            LOST.with_borrow(|lost| !lost.contains(&node)).then_some(Roll { live, lapsed, version, roster })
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
                journal::pass("Faults", "node is taken for dead", only_if_lapsed);
            }
            is_gone
        };
        self.ask(LEASE, move || LEASES.with_borrow_mut(revoke)).await
    }

    async fn swap_roster(&self, version: i64, roster: Vec<u8>) -> Result<bool> {
        let swap = move |stored: &mut (i64, Vec<u8>)| {
            let is_current = stored.0 == version;
            if is_current {
                note!("stores roster {} {}", version + 1, checksum(&roster));
                *stored = (version + 1, roster);
            }
            is_current
        };
        self.ask(LEASE, move || ROSTER.with_borrow_mut(swap)).await
    }
}
