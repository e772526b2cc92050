//! Applies logs to the tables. `mod.rs` describes the protocol.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use super::group::{Group, is_quarantine, quarantine_id};
use super::unapplied::{Quarantines, Segment};
use crate::error::failed;
use crate::fold::{Batches, Fold};
use crate::row::{Row, row};
use crate::{Applied, Backend, LogTruncation, Mutation, Output, Result, Select, Store, Table, Write};

/// Whose logs a read must see.
#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    ThisNode,
    AllNodes,
}

/// Orders a node's passes over the logs among the calls that need one, so that one pass serves many calls.
#[derive(Default)]
pub struct Passes {
    one_at_a_time: tokio::sync::Mutex<()>,
    /// Counts the calls and the passes.
    clock: AtomicU64,
    /// When the last pass of each [`Scope`] began that has ended well.
    began_at: [AtomicU64; 2],
    /// How often the logs may have got writes of this node's executions that it does not have in memory.
    invalidations: AtomicU64,
    /// Those that a pass has made up for.
    invalidations_met: AtomicU64,
}

impl Passes {
    fn now(&self) -> u64 {
        self.clock.fetch_add(1, SeqCst) + 1
    }

    pub fn invalidate(&self) {
        self.invalidations.fetch_add(1, SeqCst);
    }

    fn is_invalid(&self) -> bool {
        self.invalidations.load(SeqCst) > self.invalidations_met.load(SeqCst)
    }
}

/// The numbers of each log's groups, by the log's id.
type Listing = BTreeMap<i64, Vec<i64>>;

/// One pass, which applies what the logs held when it began.
struct Pass<'a> {
    store: &'a Store,
    scope: Scope,
    /// The last number to apply of each node's log.
    ends: BTreeMap<i64, i64>,
    /// What this node had in memory.
    segments: Vec<Arc<Segment>>,
    /// Those that the tables have refused.
    quarantines: Quarantines,
}

#[derive(PartialEq)]
enum Progress {
    Done,
    /// The logs are no longer as they were listed.
    ListAgain,
}

impl Store {
    /// Brings the tables up to date with this node's commits.
    pub async fn apply_log(&self) -> Result<()> {
        self.apply_logs(Scope::ThisNode).await
    }

    /// Makes sure that memory has all that the tables lack of this node's executions.
    pub(crate) async fn await_takeover(&self) -> Result<()> {
        if self.log.passes.is_invalid() { self.apply_log().await } else { Ok(()) }
    }

    /// The tables, with all that the logs of `scope` have acknowledged.
    pub(crate) async fn tables(&self, scope: Scope) -> Result<Arc<dyn Backend>> {
        let Err(error) = self.apply_logs(scope).await else { return Ok(self.backend.clone()) };
        if self.log.passes.is_invalid() || self.leases().is_some() {
            return Err(error);
        }
        // Reads go on while a file's disk is full.
        let preview = async {
            let groups = Group::read(&*self.backend, row![self.log.id].range()).await?;
            let (_, mutations) = self.derive(&Fold::of(writes_of(&groups)), Batches::Joined).await?;
            self.backend.preview(mutations).await
        };
        preview.await.map_err(|_| error)
    }

    pub(crate) async fn apply_logs(&self, scope: Scope) -> Result<()> {
        let (log, is_shared) = (&self.log, self.leases().is_some());
        let passes = &log.passes;
        let scope = if is_shared && !passes.is_invalid() { scope } else { Scope::ThisNode };
        let is_applied =
            || scope == Scope::ThisNode && !passes.is_invalid() && log.unapplied.lock().is_empty();
        if log.is_read_only || is_applied() {
            return Ok(());
        }
        let (asked_at, last_began_at) = (passes.now(), &passes.began_at[scope as usize]);
        let _alone = passes.one_at_a_time.lock().await;
        if last_began_at.load(SeqCst) > asked_at || is_applied() {
            return Ok(());
        }

        let began_at = passes.now();
        match scope {
            Scope::ThisNode => Box::pin(self.apply_and_forget()).await?,
            Scope::AllNodes => Box::pin(Pass::new(self, scope).run()).await?,
        }
        last_began_at.store(began_at, SeqCst);
        Ok(())
    }

    /// Applies this node's log, and after a takeover all others too.
    async fn apply_and_forget(&self) -> Result<()> {
        let (log, invalidations) = (&self.log, self.log.passes.invalidations.load(SeqCst));
        let mut pass = Pass::new(self, Scope::ThisNode);
        let own_end = pass.ends[&log.id];
        if log.passes.is_invalid() {
            pass.scope = Scope::AllNodes;
            pass.ends.clear();
            pass.quarantines.clear();
        }
        pass.run().await?;

        if self.leases().is_some() {
            let ends = pass.ends.into_iter().chain([(log.id, own_end)]);
            let none_left =
                ends.map(|(log_id, last)| Mutation::TruncateLog(LogTruncation { log_id, last, count: 0 }));
            self.backend.write(none_left.collect(), &[]).await?.must_land()?;
        }
        log.unapplied.lock().forget(pass.segments.len());
        log.passes.invalidations_met.store(invalidations, SeqCst);
        Ok(())
    }
}

impl<'a> Pass<'a> {
    fn new(store: &'a Store, scope: Scope) -> Self {
        let mut unapplied = store.log.unapplied.lock();
        let segments = unapplied.seal();
        // A later group of this node's has not been acknowledged.
        let own_end = segments.last().and_then(|segment| segment.numbers.last()).map_or(0, |number| *number);
        let ends = BTreeMap::from([(store.log.id, own_end)]);
        Self { store, scope, ends, segments, quarantines: unapplied.quarantines.clone() }
    }

    async fn run(&mut self) -> Result<()> {
        let mut listing = self.list().await?;
        for (log_id, numbers) in listing.range(0..) {
            self.ends.entry(*log_id).or_insert(numbers[numbers.len() - 1]);
        }
        while self.apply_listed(&listing).await? == Progress::ListAgain {
            listing = self.list().await?;
        }
        self.store.log.unapplied.lock().quarantines = self.quarantines.clone();
        Ok(())
    }

    async fn list(&self) -> Result<Listing> {
        let ranges = match self.scope {
            Scope::AllNodes => vec![Row::default().range()],
            // In this order, since groups move from the first to the second.
            Scope::ThisNode => vec![row![self.store.log.id].range(), Row::default()..row![0]],
        };
        let mut listing = Listing::new();
        for keys in ranges {
            let select = Select::range(Table::Log, keys).output(Output::WithoutLastColumn);
            for key in self.store.backend.select_for_commit(select).await? {
                listing.entry(key.int(0)).or_default().push(key.int(1));
            }
        }
        Ok(listing)
    }

    /// Quarantines come first, as their ids are the lowest.
    async fn apply_listed(&mut self, listing: &Listing) -> Result<Progress> {
        self.quarantines.retain(|log_id, _| listing.contains_key(log_id));
        for (&log_id, numbers) in listing {
            let progress = if is_quarantine(log_id) {
                self.apply_quarantine(log_id, numbers).await?
            } else {
                let due = numbers.partition_point(|number| Some(number) <= self.ends.get(&log_id));
                self.apply_log(log_id, &numbers[..due]).await?
            };
            if progress == Progress::ListAgain {
                return Ok(progress);
            }
        }
        Ok(Progress::Done)
    }

    async fn apply_log(&self, log_id: i64, numbers: &[i64]) -> Result<Progress> {
        if numbers.is_empty() {
            return Ok(Progress::Done);
        }
        let truncation = truncation(log_id, numbers);
        let is_at_hand = log_id == self.store.log.id && self.quarantines.is_empty();
        if let Some(segment) = self.segments.iter().find(|segment| is_at_hand && segment.numbers == numbers)
            && self.transact(&segment.fold, truncation).await? == Applied::Landed
        {
            return Ok(Progress::Done);
        }

        let Some(groups) = self.read(log_id, numbers).await? else { return Ok(Progress::ListAgain) };
        let is_quarantined = |write: &Write| self.quarantines.contains_key(&quarantine_id(&write.entity_id));
        let follows_quarantine = !self.quarantines.is_empty() && writes_of(&groups).any(is_quarantined);
        if !follows_quarantine
            && self.transact(&Fold::of(writes_of(&groups)), truncation).await? == Applied::Landed
        {
            return Ok(Progress::Done);
        }
        if self.is_still_logged(truncation).await? {
            self.quarantine(groups, truncation).await?;
        }
        Ok(Progress::ListAgain)
    }

    async fn apply_quarantine(&mut self, log_id: i64, numbers: &[i64]) -> Result<Progress> {
        if self.quarantines.get(&log_id) == Some(&numbers.len()) {
            return Ok(Progress::Done);
        }
        let Some(groups) = self.read(log_id, numbers).await? else { return Ok(Progress::ListAgain) };
        let truncation = truncation(log_id, numbers);
        match self.transact(&Fold::of(writes_of(&groups)), truncation).await? {
            Applied::Landed => _ = self.quarantines.remove(&log_id),
            Applied::Refused(why) if self.is_still_logged(truncation).await? => {
                let entity_id = &groups[0].writes[0].entity_id;
                tracing::error!(why, "the tables refuse logged writes of {entity_id}, so it stands still");
                self.quarantines.insert(log_id, numbers.len());
            }
            _ => return Ok(Progress::ListAgain),
        }
        Ok(Progress::Done)
    }

    /// Gives nothing if another node has applied some of them.
    async fn read(&self, log_id: i64, numbers: &[i64]) -> Result<Option<Vec<Group>>> {
        let keys = row![log_id]..row![log_id, numbers[numbers.len() - 1]].end();
        let groups = Group::read(&*self.store.backend, keys).await?;
        Ok(groups.iter().map(|group| &group.number).eq(numbers).then_some(groups))
    }

    async fn transact(&self, fold: &Fold, truncation: LogTruncation) -> Result<Applied> {
        let write = |mut mutations: Vec<Mutation>| {
            mutations.insert(0, Mutation::TruncateLog(truncation));
            self.store.backend.write_unfenced(mutations)
        };
        self.store.write_fold(fold, Batches::Joined, write).await
    }

    /// Tells a refusal that is the groups' own fault from one that is due to another node's having applied some.
    async fn is_still_logged(&self, LogTruncation { log_id, last, count }: LogTruncation) -> Result<bool> {
        let groups = Select::range(Table::Log, row![log_id]..row![log_id, last].end()).output(Output::Count);
        Ok(self.store.backend.select_for_commit(groups).await?[0].int(0) == count)
    }

    /// Moves each execution's writes to its quarantine. Those that the tables take do not stay there.
    async fn quarantine(&self, groups: Vec<Group>, truncation: LogTruncation) -> Result<()> {
        let mut by_log_id = BTreeMap::<_, Vec<_>>::new();
        for write in groups.into_iter().flat_map(|group| group.writes) {
            by_log_id.entry(quarantine_id(&write.entity_id)).or_default().push(write);
        }
        let mut mutations = vec![Mutation::TruncateLog(truncation)];
        for (log_id, writes) in by_log_id {
            let group = Group { log_id, number: truncation.last, writes };
            mutations.push(Mutation::Insert(Table::Log, group.to_row(self.store.format())));
        }
        match self.store.backend.write_unfenced(mutations).await? {
            Applied::Refused(why) if self.is_still_logged(truncation).await? => Err(failed(why)),
            _ => Ok(()),
        }
    }
}

fn writes_of(groups: &[Group]) -> impl Iterator<Item = &Write> {
    groups.iter().flat_map(|group| &group.writes)
}

fn truncation(log_id: i64, numbers: &[i64]) -> LogTruncation {
    LogTruncation { log_id, last: numbers[numbers.len() - 1], count: numbers.len() as i64 }
}
