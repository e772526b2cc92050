//! Commits: one transaction at a time, each fenced by the lease, and none left with an unknown outcome.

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
use super::{format, listed};
use crate::plan::{OPEN, Position};
use crate::row::{Row, row};
use crate::{ERASED_BYTES_MAX, FORMAT, NodeId, ROW_BYTES, Result, StoreError, Write};

const RETRY: Duration = Duration::from_millis(100);
const SENDS_MAX: usize = 3;
/// A heavier group is split.
const TRANSACTION_BYTES_MAX: usize = 16 << 20;
const RECENT_VISIBILITY_RECORDS_MAX: usize = 4096;
const RECENT_VISIBILITY_BYTES_MAX: usize = 1024;
/// Of the lease that a store takes by itself, if it must write and has been given none.
const UNATTENDED_TERM: Duration = Duration::from_secs(60);

pub struct Writer {
    pool: Arc<Pool>,
    lease: Arc<Mutex<Option<Lease>>>,
    /// A transaction was sent, and its answer has not come.
    is_in_doubt: bool,
    /// At settling that. Those of a caller that went away may have landed too.
    attempts: i64,
    /// The attributes of open entities, each true of one version. They spare a read before a close.
    recent: BTreeMap<RowId, (i64, Vec<u8>)>,
}

impl Writer {
    pub fn new(pool: Arc<Pool>, lease: Arc<Mutex<Option<Lease>>>) -> Self {
        Self { pool, lease, is_in_doubt: false, attempts: 0, recent: BTreeMap::new() }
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
        (self.is_in_doubt, self.attempts, self.recent) = (false, 0, BTreeMap::new());
        Ok(*self.lease.lock().insert(Lease { node, term, serial: 0 }))
    }

    pub async fn lease(&mut self) -> Result<Lease> {
        let lease = *self.lease.lock();
        match lease {
            // The caller of the last commit went away.
            Some(lease) if self.is_in_doubt => Ok(self.settle(lease).await?.0),
            Some(lease) => Ok(lease),
            None => {
                let random = ring::rand::generate(&ring::rand::SystemRandom::new()).map_err(failed)?;
                self.take(NodeId::from_be_bytes(random.expose()) & NodeId::MAX, UNATTENDED_TERM).await
            }
        }
    }

    /// A refusal is rare, so the group is halved until it is found. That spares each write a savepoint.
    pub async fn commit(&mut self, group: &[Write]) -> Vec<Result<()>> {
        let (mut results, mut ends) = (Vec::new(), vec![group.len()]);
        let mut refused = BTreeMap::<u64, StoreError>::new();
        while let Some(&end) = ends.last() {
            let part = &group[results.len()..end];
            let writes = Vec::from_iter(part.iter().filter(|write| !refused.contains_key(&write.stream)));
            let is_heavy = writes.len() > 1 && weight(&writes) > TRANSACTION_BYTES_MAX;
            let outcome =
                if is_heavy { Ok(Applied::Refused(String::new())) } else { self.land(&writes).await };
            match outcome {
                Ok(Applied::Landed) => {}
                Ok(Applied::Refused(_)) if writes.len() > 1 => {
                    ends.push(end - part.len() / 2);
                    continue;
                }
                Ok(Applied::Refused(why)) => _ = refused.insert(writes[0].stream, StoreError::Refused(why)),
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

    async fn land(&mut self, writes: &[&Write]) -> Result<Applied> {
        let Some(mut fold) = Fold::new(writes) else {
            return Ok(Applied::Refused("a write contradicts an earlier one".into()));
        };
        if fold.entities.is_empty() {
            return Ok(Applied::Landed);
        }
        let node = self.lease().await?.node;
        // What is read here is still so at the commit, or else a version is not.
        let (mut stored, mut unknown, mut gone) = (BTreeMap::new(), Vec::new(), Vec::new());
        for (row_id, entity) in &fold.entities {
            match self.recent.remove(row_id) {
                Some((version, attributes)) if version == entity.stored_version => {
                    stored.insert(*row_id, attributes);
                }
                _ if entity.stored_version > 0 && entity.changes_visibility() => unknown.push(row_id.0),
                _ => {}
            }
            gone.extend(entity.is_gone.then_some(row_id.0));
        }
        if !unknown.is_empty() {
            let sql = format!(
                "SELECT machine, attributes FROM outlast_listings WHERE machine IN ({})",
                listed(&unknown)
            );
            stored.extend(self.read(sql).await?.iter().map(|row| (row.row_id(0), row.bytes(1).to_vec())));
        }
        let mut changes = fold.changes(node, &stored);
        let unerased = self.erase(&gone, &mut changes).await?;
        gone[..unerased].iter().for_each(|row_id| changes.push(Op::AddGarbage, row![*row_id]));

        let applied = self.apply(&changes).await?;
        for (row_id, entity) in
            fold.entities.iter().filter(|(_, it)| applied == Applied::Landed && !it.is_gone)
        {
            if let Some(attributes) =
                entity.visibility.map(|it| it.attributes.clone()).or(stored.remove(row_id))
                && attributes.len() <= RECENT_VISIBILITY_BYTES_MAX
                && Position::of(Attributes(&attributes), row_id.0).closed_us == OPEN
            {
                self.recent.insert(*row_id, (entity.version, attributes));
            }
        }
        while self.recent.len() > RECENT_VISIBILITY_RECORDS_MAX {
            self.recent.pop_first();
        }
        Ok(applied)
    }

    /// Erases one transaction's share of these entities' histories. It works from the end, so that a reader
    /// meets no gap. `row_ids` rise; gives how many of the first are not done with.
    async fn erase(&self, row_ids: &[i64], changes: &mut Changes) -> Result<usize> {
        if row_ids.is_empty() {
            return Ok(0);
        }
        let sql = format!(
            "SELECT machine, last_event, size FROM outlast_history WHERE machine IN ({})
             ORDER BY machine DESC, last_event DESC LIMIT {}",
            listed(row_ids),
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
        kept.iter().for_each(|row| changes.push(Op::Erase, row![row.int(0), row.int(1)]));
        row_ids[unerased..].iter().for_each(|row_id| changes.push(Op::Erase, row![*row_id, 0]));
        Ok(unerased)
    }

    /// Erases what entities left, and takes over the counts of permits that revoked leases left.
    pub async fn reclaim(&mut self, garbage: Vec<i64>, permits: Vec<Row>) -> Result<()> {
        let (node, mut changes) = (self.lease().await?.node, Changes::default());
        let unerased = self.erase(&garbage, &mut changes).await?;
        garbage[unerased..].iter().for_each(|row_id| changes.push(Op::Forget, row![*row_id]));
        // As sums, so that the total stays right if two nodes do this at once.
        let mut sums = BTreeMap::<_, i64>::new();
        for row in &permits {
            *sums.entry((row.bytes(0), row.int(1))).or_default() -= row.int(2);
            *sums.entry((row.bytes(0), node)).or_default() += row.int(2);
        }
        sums.into_iter()
            .for_each(|((id, node), sum)| changes.push(Op::ConcurrencyPermit, row![id, node, sum]));
        self.apply(&changes).await.and_then(must_land)
    }

    async fn read(&self, sql: String) -> Result<Vec<Row>> {
        patiently(|| self.pool.read(sql.clone())).await
    }

    /// Sends it again if it is known not to have landed, so callers do not notice a cut connection.
    pub async fn apply(&mut self, changes: &Changes) -> Result<Applied> {
        let (mut lease, pool) = (self.lease().await?, self.pool.clone());
        let connect = || async {
            let mut session = pool.session().await?;
            session.connect().await.map(|()| session)
        };
        let mut sends = 0;
        loop {
            let mut session = patiently(connect).await?;
            (self.is_in_doubt, sends) = (true, sends + 1);
            let error = match session.apply(lease, changes).await {
                Ok(applied) => {
                    lease.serial += i64::from(applied == Applied::Landed);
                    (*self.lease.lock(), self.is_in_doubt) = (Some(lease), false);
                    return Ok(applied);
                }
                Err(error) => error,
            };
            drop(session);
            tracing::warn!(%error, "a commit has no outcome yet; asking the database what became of it");
            match self.settle(lease).await? {
                (_, true) => return Ok(Applied::Landed),
                (_, false) if sends == SENDS_MAX => return Err(error),
                (moved, false) => lease = moved,
            }
        }
    }

    /// Moves the serial on by an even number. That waits for the transaction in doubt, bars it if it is still
    /// on its way, and shows whether it landed. Until then nothing may be reloaded, so this never gives up.
    ///
    /// Each attempt moves it further. Only a transaction that writes waits for a synchronous standby, and a
    /// standby that has this one has the transaction in doubt too.
    async fn settle(&mut self, lease: Lease) -> Result<(Lease, bool)> {
        let Lease { node, serial, .. } = lease;
        let quiet_until = Instant::now() + PATIENCE;
        let (rows, moved) = loop {
            self.attempts += 1;
            let moved = serial + 2 * self.attempts;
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
        (self.is_in_doubt, self.attempts) = (false, 0);
        match rows.first().map(|row| row.int(0)) {
            Some(odd @ (0 | 1)) => {
                Ok((*self.lease.lock().insert(Lease { serial: moved + odd, ..lease }), odd == 1))
            }
            _ => Err(failed("this node lost its lease in the middle of a commit")),
        }
    }
}

pub fn must_land(applied: Applied) -> Result<()> {
    match applied {
        Applied::Landed => Ok(()),
        Applied::Refused(why) => Err(StoreError::Refused(why)),
        Applied::Fenced => Err(StoreError::Refused("this node has lost its lease".into())),
    }
}

/// Outlasts a restart of the database.
async fn patiently<T, F: Future<Output = Result<T>>>(attempt: impl Fn() -> F) -> Result<T> {
    let give_up_at = Instant::now() + PATIENCE;
    loop {
        match attempt().await {
            Err(_) if Instant::now() < give_up_at => sleep(RETRY).await,
            result => return result,
        }
    }
}

fn weight(writes: &[&Write]) -> usize {
    let changes = writes.iter().flat_map(|write| &write.edits).flat_map(|edit| &edit.change);
    let weights = changes.map(|change| {
        let (State::Whole(state) | State::Patch(state)) = &change.state;
        let events: usize = change.events.iter().map(|batch| batch.bytes.len()).sum();
        state.len()
            + events
            + change.visibility.as_ref().map_or(0, |it| it.summary.len() + it.attributes.len())
    });
    weights.sum()
}
