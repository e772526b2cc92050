//! Commits: one transaction at a time, each fenced by the node's lease.
//!
//! A commit is *in doubt* from when it is sent until its answer comes. If the connection breaks or goes silent,
//! it may have landed, may have failed, or may still be on its way. Reading cannot tell the last two apart.
//!
//! # The invariant
//!
//! When [`Writer::commit`] returns, each of its transactions has landed once or never will, and no transaction
//! lands after its lease is revoked. So whatever is loaded afterwards, here or by the next owner of a shard, is
//! final. `Ok` means that a write is durable, and `Refused` that it did not land. After `Failed` the caller
//! must load again to learn which.
//!
//! This rests on the lease's *fence*: a row of `outlast_fences` with a number, the *serial*. Every transaction
//! begins by raising the serial by one from the value that the writer knows, and is refused if it finds another
//! value or no row. That also locks the fence until the transaction ends.
//!
//! # The sequence
//!
//! 1. The writer notes that it is in doubt, and sends the transaction with serial `s`.
//! 2. If an answer comes, that is the outcome. The serial is `s + 1` if the transaction landed, and else `s`.
//! 3. If none comes, or the database says that it stopped waiting for its synchronous standby, the writer
//!    *settles* the commit: it raises the serial by an even number. That waits for the transaction if it is
//!    running, and bars it if it has yet to arrive.
//! 4. The serial is now an odd distance from `s` if the transaction landed, and an even distance if it did not.
//! 5. If it did not land, the writer sends it again with the new serial, up to three sends in all.
//!
//! # Crashes
//!
//! | What happens | What follows |
//! |---|---|
//! | The node dies or is paused after step 1. | Nothing was acknowledged. Before another node takes its shards, it revokes the lease by deleting the fence, which waits and bars as step 3 does. |
//! | The node is paused within a transaction. | PostgreSQL commits in one call, so nothing stays open. MySQL takes two messages, and ends a transaction that is idle for half a term. |
//! | The answer to step 3 is lost, or the database is away. | Step 3 is repeated without end, each time to a higher serial. Attempts that land keep the distance odd or even, and one that arrives late finds the serial past it and does nothing. |
//! | The caller's future is dropped while the commit is in doubt. | It stays in doubt, and may still land. The next transaction settles it first. Until then, or until the lease is revoked, a load is not final. |
//! | The lease is revoked before step 3. | The fence is gone, so the transaction can no longer land, but nothing shows whether it did. The commit returns `Failed`, and later ones are refused. |
//! | The database loses commits that it acknowledged. | The serial is behind the writer's. Step 3 fails as if the lease were revoked, and later commits and renewals are refused, which is how the cluster notices. |

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use outlast_core::search::Attributes;
use outlast_core::{RowId, State};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::fold::{Changes, Fold, Op};
use super::leases::Lease;
use super::pool::{Applied, PATIENCE, Pool, Request, failed};
use super::{comma_separated, format};
use crate::plan::{OPEN, Position};
use crate::row::{Row, row};
use crate::{ERASED_BYTES_MAX, FORMAT, NodeId, ROW_BYTES, Result, StoreError, Write};

const RETRY: Duration = Duration::from_millis(100);
/// How often a transaction is sent, if each time it turns out not to have landed.
const SENDS_MAX: usize = 3;
/// A heavier group is split.
const TRANSACTION_BYTES_MAX: usize = 16 << 20;
const RECENT_VISIBILITY_RECORDS_MAX: usize = 4096;
const RECENT_VISIBILITY_BYTES_MAX: usize = 1024;
/// The term of the lease that a store takes by itself, if it must write and has been given none.
const UNATTENDED_TERM: Duration = Duration::from_secs(60);

pub struct Writer {
    pool: Arc<Pool>,
    lease: Arc<Mutex<Option<Lease>>>,
    /// A transaction was sent, and its answer has not come.
    is_in_doubt: bool,
    /// The attempts to settle the commit in doubt. They are counted across callers, since those of a caller that
    /// went away may have landed too.
    settle_attempts: i64,
    /// The visibility attributes of open entities, each with the entity's version at the time. They spare a read
    /// when the entity closes.
    recent_attributes: BTreeMap<RowId, (i64, Vec<u8>)>,
}

/// What settling has shown of a commit in doubt.
struct Settled {
    /// With its new serial.
    lease: Lease,
    has_landed: bool,
}

impl Writer {
    pub fn new(pool: Arc<Pool>, lease: Arc<Mutex<Option<Lease>>>) -> Self {
        Self { pool, lease, is_in_doubt: false, settle_attempts: 0, recent_attributes: BTreeMap::new() }
    }

    pub async fn take(&mut self, node: NodeId, term: Duration) -> Result<Lease> {
        if self.pool.is_snapshot {
            return Err(StoreError::Refused("a snapshot cannot be changed".into()));
        }
        // Under the lock that a change of format takes.
        let (now, term_us) = (self.pool.server.dialect.now_us, term.as_micros());
        let if_understood = format!("FROM outlast_store WHERE format BETWEEN 0 AND {FORMAT}");
        let sql = format!(
            "SELECT format FROM outlast_store FOR UPDATE;
             INSERT INTO outlast_leases SELECT {node}, {now} + {term_us}, {FORMAT} {if_understood};
             INSERT INTO outlast_fences SELECT {node}, 0 {if_understood}"
        );
        let rows = self.pool.ask(Request::WriteOnce(sql)).await?;
        format::check(&rows).map_err(|error| StoreError::Refused(error.to_string()))?;
        self.is_in_doubt = false;
        self.settle_attempts = 0;
        self.recent_attributes.clear();
        Ok(*self.lease.lock().insert(Lease { node, term, serial: 0 }))
    }

    /// The lease to commit under, once no commit is in doubt.
    pub async fn lease(&mut self) -> Result<Lease> {
        let lease = *self.lease.lock();
        match lease {
            // The caller of the last commit went away.
            Some(lease) if self.is_in_doubt => Ok(self.settle(lease).await?.lease),
            Some(lease) => Ok(lease),
            None => {
                let random = ring::rand::generate(&ring::rand::SystemRandom::new()).map_err(failed)?;
                self.take(NodeId::from_be_bytes(random.expose()) & NodeId::MAX, UNATTENDED_TERM).await
            }
        }
    }

    /// Refusals are rare, so no write gets a savepoint. Instead a refused group is halved until the write at
    /// fault is found.
    pub async fn commit(&mut self, group: &[Write]) -> Vec<Result<()>> {
        let mut results = Vec::new();
        // Where each part that is still to be tried ends. The last is next.
        let mut ends = vec![group.len()];
        // By stream.
        let mut refused = BTreeMap::<u64, StoreError>::new();
        while let Some(&end) = ends.last() {
            let part = &group[results.len()..end];
            let writes = Vec::from_iter(part.iter().filter(|write| !refused.contains_key(&write.stream)));
            if writes.len() > 1 && weight(&writes) > TRANSACTION_BYTES_MAX {
                ends.push(end - part.len() / 2);
                continue;
            }
            let outcome = self.land(&writes).await;
            match outcome {
                Ok(Applied::Landed) => {}
                Ok(Applied::Refused(_)) if writes.len() > 1 => {
                    ends.push(end - part.len() / 2);
                    continue;
                }
                Ok(Applied::Refused(why)) => {
                    refused.insert(writes[0].stream, StoreError::Refused(why));
                }
                Ok(Applied::Fenced) | Err(_) => {
                    results.resize(group.len(), outcome.and_then(must_land));
                    break;
                }
            }
            results.extend(part.iter().map(|write| refused.get(&write.stream).cloned().map_or(Ok(()), Err)));
            ends.pop();
        }
        results
    }

    /// Commits the writes as one transaction.
    async fn land(&mut self, writes: &[&Write]) -> Result<Applied> {
        let Some(mut fold) = Fold::new(writes) else {
            return Ok(Applied::Refused("a write contradicts an earlier one".into()));
        };
        if fold.entities.is_empty() {
            return Ok(Applied::Landed);
        }
        let node = self.lease().await?.node;
        // If these attributes change before the commit, so does a version, and the transaction is refused.
        let mut stored = BTreeMap::new();
        let mut unknown = Vec::new();
        let mut gone = Vec::new();
        for (row_id, entity) in &fold.entities {
            match self.recent_attributes.remove(row_id) {
                Some((version, attributes)) if version == entity.stored_version => {
                    stored.insert(*row_id, attributes);
                }
                _ if entity.stored_version > 0 && entity.changes_visibility() => unknown.push(row_id.0),
                _ => {}
            }
            if entity.is_gone {
                gone.push(row_id.0);
            }
        }
        if !unknown.is_empty() {
            let sql = format!(
                "SELECT machine, attributes FROM outlast_listings WHERE machine IN ({})",
                comma_separated(&unknown)
            );
            stored.extend(self.read(sql).await?.iter().map(|row| (row.row_id(0), row.bytes(1).to_vec())));
        }
        let mut changes = fold.changes(node, &stored);
        let unerased = self.erase(&gone, &mut changes).await?;
        for row_id in &gone[..unerased] {
            changes.push(Op::AddGarbage, row![*row_id]);
        }

        let applied = self.apply(&changes).await?;
        if applied == Applied::Landed {
            self.remember_attributes(&fold, stored);
        }
        Ok(applied)
    }

    /// `stored` has the attributes from before the transaction, where they were known.
    fn remember_attributes(&mut self, fold: &Fold, mut stored: BTreeMap<RowId, Vec<u8>>) {
        for (row_id, entity) in fold.entities.iter().filter(|(_, entity)| !entity.is_gone) {
            let written = entity.visibility.map(|visibility| visibility.attributes.clone());
            if let Some(attributes) = written.or(stored.remove(row_id))
                && attributes.len() <= RECENT_VISIBILITY_BYTES_MAX
                && Position::of(Attributes(&attributes), row_id.0).closed_us == OPEN
            {
                self.recent_attributes.insert(*row_id, (entity.version, attributes));
            }
        }
        while self.recent_attributes.len() > RECENT_VISIBILITY_RECORDS_MAX {
            self.recent_attributes.pop_first();
        }
    }

    /// Erases one transaction's share of these entities' histories. It works from the end, so that a reader
    /// meets no gap. `row_ids` must be in rising order. Gives how many of the first still have history.
    async fn erase(&self, row_ids: &[i64], changes: &mut Changes) -> Result<usize> {
        if row_ids.is_empty() {
            return Ok(0);
        }
        let sql = format!(
            "SELECT machine, last_event, size FROM outlast_history WHERE machine IN ({})
             ORDER BY machine DESC, last_event DESC LIMIT {}",
            comma_separated(row_ids),
            ERASED_BYTES_MAX / ROW_BYTES + 1
        );
        let mut bytes = 0;
        let is_beyond_share = |row: &Row| {
            let before = bytes;
            bytes += row.int(2) + ROW_BYTES;
            before >= ERASED_BYTES_MAX
        };
        let kept = self.read(sql).await?.into_iter().find(is_beyond_share);
        let unerased = kept.as_ref().map_or(0, |row| row_ids.partition_point(|row_id| *row_id <= row.int(0)));
        if let Some(row) = &kept {
            changes.push(Op::EraseHistory, row![row.int(0), row.int(1)]);
        }
        for row_id in &row_ids[unerased..] {
            changes.push(Op::EraseHistory, row![*row_id, 0]);
        }
        Ok(unerased)
    }

    /// Erases the history of deleted entities, and takes over the counts of permits that revoked leases left.
    pub async fn reclaim(&mut self, garbage: Vec<i64>, permits: Vec<Row>) -> Result<()> {
        let node = self.lease().await?.node;
        let mut changes = Changes::default();
        let unerased = self.erase(&garbage, &mut changes).await?;
        for row_id in &garbage[unerased..] {
            changes.push(Op::RemoveGarbage, row![*row_id]);
        }
        // As sums, so that the total stays right if two nodes do this at once.
        let mut sums = BTreeMap::<_, i64>::new();
        for row in &permits {
            *sums.entry((row.bytes(0), row.int(1))).or_default() -= row.int(2);
            *sums.entry((row.bytes(0), node)).or_default() += row.int(2);
        }
        for ((id, node), sum) in sums {
            changes.push(Op::AddPermits, row![id, node, sum]);
        }
        self.apply(&changes).await.and_then(must_land)
    }

    async fn read(&self, sql: String) -> Result<Vec<Row>> {
        patiently(|| self.pool.read(sql.clone())).await
    }

    /// Sends a transaction, and again if it is known not to have landed, so callers do not notice a cut
    /// connection.
    pub async fn apply(&mut self, changes: &Changes) -> Result<Applied> {
        let mut lease = self.lease().await?;
        let pool = self.pool.clone();
        let connect = || async {
            let mut session = pool.session().await?;
            session.connect().await.map(|()| session)
        };
        let mut sends = 0;
        loop {
            let mut session = patiently(connect).await?;
            self.is_in_doubt = true;
            sends += 1;
            let error = match session.apply(lease, changes).await {
                Ok(applied) => {
                    if applied == Applied::Landed {
                        lease.serial += 1;
                    }
                    *self.lease.lock() = Some(lease);
                    self.is_in_doubt = false;
                    return Ok(applied);
                }
                Err(error) => error,
            };
            drop(session);
            tracing::warn!(%error, "a commit has no outcome yet; asking the database what became of it");
            let settled = self.settle(lease).await?;
            if settled.has_landed {
                return Ok(Applied::Landed);
            }
            if sends == SENDS_MAX {
                return Err(error);
            }
            lease = settled.lease;
        }
    }

    /// Steps 3 and 4. Nothing may be loaded again until they are done, so this never gives up.
    ///
    /// Each attempt moves the serial further, because only a transaction that writes waits for a synchronous
    /// standby. A standby that has the attempt has the transaction in doubt too.
    async fn settle(&mut self, lease: Lease) -> Result<Settled> {
        let Lease { node, serial, .. } = lease;
        let quiet_until = Instant::now() + PATIENCE;
        let (rows, moved) = loop {
            self.settle_attempts += 1;
            let moved = serial + 2 * self.settle_attempts;
            let sql = format!(
                "UPDATE outlast_fences SET serial = {moved} + (serial - {serial}) % 2
                 WHERE node = {node} AND serial >= {serial} AND serial < {moved};
                 SELECT serial - {moved} FROM outlast_fences WHERE node = {node}"
            );
            match self.pool.ask(Request::WriteOnce(sql)).await {
                Ok(rows) => break (rows, moved),
                Err(_) if Instant::now() < quiet_until => {}
                Err(error) => tracing::error!(%error, "commits are waiting for the database"),
            }
            sleep(RETRY).await;
        };
        self.is_in_doubt = false;
        self.settle_attempts = 0;
        let has_landed = match rows.first().map(|row| row.int(0)) {
            Some(0) => false,
            Some(1) => true,
            // The fence is gone, or the database has gone back to before the transaction's serial.
            _ => return Err(failed("this node lost its lease in the middle of a commit")),
        };
        let lease = Lease { serial: moved + i64::from(has_landed), ..lease };
        *self.lease.lock() = Some(lease);
        Ok(Settled { lease, has_landed })
    }
}

pub fn must_land(applied: Applied) -> Result<()> {
    match applied {
        Applied::Landed => Ok(()),
        Applied::Refused(why) => Err(StoreError::Refused(why)),
        Applied::Fenced => Err(StoreError::Refused("this node has lost its lease".into())),
    }
}

/// Repeats an attempt for long enough to outlast a restart of the database.
async fn patiently<T, F: Future<Output = Result<T>>>(attempt: impl Fn() -> F) -> Result<T> {
    let give_up_at = Instant::now() + PATIENCE;
    loop {
        match attempt().await {
            Err(_) if Instant::now() < give_up_at => sleep(RETRY).await,
            result => return result,
        }
    }
}

/// About how many bytes the writes hold.
fn weight(writes: &[&Write]) -> usize {
    let changes = writes.iter().flat_map(|write| &write.edits).flat_map(|edit| &edit.change);
    let weights = changes.map(|change| {
        let (State::Whole(state) | State::Patch(state)) = &change.state;
        let events: usize = change.events.iter().map(|batch| batch.bytes.len()).sum();
        state.len()
            + events
            + change.visibility.as_ref().map_or(0, |record| record.summary.len() + record.attributes.len())
    });
    weights.sum()
}
