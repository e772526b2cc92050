//! Commits: one transaction at a time, each fenced by the node's lease.
//!
//! A commit is *in doubt* from when it is sent until its answer comes. If the connection breaks or goes silent,
//! it may have landed, may have failed, or may still be on its way. Reading cannot tell the last two apart.
//!
//! # The invariant
//!
//! When [`Writer::apply`] returns, its transaction has landed once or never will, and no transaction lands after
//! its lease is revoked. So whatever is loaded afterwards, here or by the next owner of a shard, is final. After
//! an error the caller must load again to learn which.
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
//! | The lease is revoked before step 3. | The fence is gone, so the transaction can no longer land. The commit returns `Failed`, and later ones are refused. |
//! | Another database takes over. | Step 3 still shows the outcome, but nothing is sent there under this lease (`identity.rs`). |
//! | The database loses commits that it acknowledged. | The serial is behind the writer's. Step 3 fails as if the lease were revoked, and later commits and renewals are refused, which is how the cluster notices. |

use std::sync::Arc;
use std::time::Duration;

use outlast_core::Format;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::format;
use super::leases::{Lease, REVOKED_KEPT};
use super::ops::Ops;
use super::pool::{PATIENCE, Pool, Request};
use crate::backend::random_id;
use crate::error::failed;
use crate::{Applied, NodeId, Result, StoreError};

const RETRY: Duration = Duration::from_millis(100);
/// How often a transaction is sent, if each time it turns out not to have landed.
const SENDS_MAX: usize = 3;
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
}

/// What a lease is taken for.
#[derive(Clone, Copy)]
pub enum Purpose {
    /// Needs a store that has been migrated. Under a running node, a restore or a failover may put back one that
    /// has not.
    Serving,
    /// A migration, a copy or a command.
    Maintenance,
}

/// What settling has shown of a commit in doubt.
struct Settled {
    /// With its new serial.
    lease: Lease,
    has_landed: bool,
}

impl Writer {
    pub fn new(pool: Arc<Pool>, lease: Arc<Mutex<Option<Lease>>>) -> Self {
        Self { pool, lease, is_in_doubt: false, settle_attempts: 0 }
    }

    pub async fn take(&mut self, node: NodeId, term: Duration, purpose: Purpose) -> Result<Lease> {
        if self.pool.is_snapshot {
            return Err(StoreError::Refused("a snapshot cannot be changed".into()));
        }
        // Under the lock that a change of format takes.
        let (now, term_us) = (self.pool.server.dialect.now_us, term.as_micros());
        let newest = Format::NEWEST;
        let is_migrated = match purpose {
            Purpose::Serving => {
                "format > 1 AND NOT EXISTS (SELECT 1 FROM outlast_machines WHERE machine = 0)"
            }
            Purpose::Maintenance => "format >= 0",
        };
        let if_understood = format!("FROM outlast_store WHERE format <= {newest} AND {is_migrated}");
        let sql = format!(
            "SELECT format FROM outlast_store FOR UPDATE;
             DELETE FROM outlast_revoked WHERE at_us < {now} - {};
             INSERT INTO outlast_leases SELECT {node}, {now} + {term_us}, {newest} {if_understood};
             INSERT INTO outlast_fences SELECT {node}, 0 {if_understood};
             SELECT 1 FROM outlast_fences WHERE node = {node}",
            REVOKED_KEPT.as_micros()
        );
        let rows = self.pool.ask(Request::WriteOnce(sql)).await?;
        format::check(&rows).map_err(|error| StoreError::Refused(error.to_string()))?;
        // A second row comes only if the lease was taken.
        if rows.len() < 2 {
            return Err(StoreError::Refused(
                "it has gone back to before its migration; restart this node".into(),
            ));
        }
        self.is_in_doubt = false;
        self.settle_attempts = 0;
        Ok(*self.lease.lock().insert(Lease { node, term, serial: 0 }))
    }

    /// The lease to commit under, once no commit is in doubt.
    pub async fn lease(&mut self) -> Result<Lease> {
        let lease = *self.lease.lock();
        match lease {
            // The caller of the last commit went away.
            Some(lease) if self.is_in_doubt => Ok(self.settle(lease).await?.lease),
            Some(lease) => Ok(lease),
            None => self.take(random_id(), UNATTENDED_TERM, Purpose::Maintenance).await,
        }
    }

    /// Sends a transaction, and again if it is known not to have landed, so callers do not notice a cut
    /// connection.
    pub async fn apply(&mut self, ops: &Ops) -> Result<Applied> {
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
            let error = match session.apply(Some(lease), ops).await {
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

/// Repeats an attempt for long enough to outlast a restart of the database.
pub async fn patiently<T, F: Future<Output = Result<T>>>(attempt: impl Fn() -> F) -> Result<T> {
    let give_up_at = Instant::now() + PATIENCE;
    loop {
        match attempt().await {
            Err(StoreError::Failed(_)) if Instant::now() < give_up_at => sleep(RETRY).await,
            result => return result,
        }
    }
}
