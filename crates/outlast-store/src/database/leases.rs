//! Leases, and the shard map.
//!
//! A lease has two rows. Renewals change the one in `outlast_leases`, and commits change its fence in
//! `outlast_fences`, so neither waits for the other. A revoked lease's fence moves to `outlast_revoked`.

use std::collections::BTreeMap;
use std::time::Duration;

use async_trait::async_trait;
use outlast_core::Format;

use super::Database;
use super::identity::system_and_table;
use super::ops::{Op, Ops};
use super::pool::{Request, Session};
use super::writer::Purpose;
use crate::row::{Value, row};
use crate::{LeaseStatus, Leases, NodeId, Result};

/// How long a revoked lease can still show whether the database has all its commits.
pub const REVOKED_KEPT: Duration = Duration::from_hours(30 * 24);
const RENEWAL_PATIENCE_MIN: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub struct Lease {
    pub node: NodeId,
    pub term: Duration,
    /// The serial in the lease's fence when the last transaction ended. See `writer.rs`.
    pub serial: i64,
}

impl Database {
    /// Revokes the lease that this store has taken by itself, if it has had to write.
    pub async fn give_up_lease(&self) -> Result<()> {
        let lease = self.lease.lock().take();
        if let Some(lease) = lease {
            self.revoke(lease.node, false).await?;
        }
        Ok(())
    }

    /// Takes over some of the counts of permits that revoked leases left. Returns whether there were any.
    pub(super) async fn adopt_permits(&self) -> Result<bool> {
        let sql = "SELECT id, node, taken FROM outlast_seats WHERE node NOT IN (SELECT node FROM outlast_fences) LIMIT 256";
        let counts = self.readers.read(sql.into()).await?;
        if counts.is_empty() {
            return Ok(false);
        }
        let mut writer = self.writer.lock().await;
        let this_node = writer.lease().await?.node;
        // As sums, so that the total stays right if two nodes do this at once.
        let mut sums = BTreeMap::<_, i64>::new();
        for count in &counts {
            *sums.entry((count.bytes(0), count.int(1))).or_default() -= count.int(2);
            *sums.entry((count.bytes(0), this_node)).or_default() += count.int(2);
        }
        let mut ops = Ops::default();
        for ((id, node), sum) in sums {
            ops.push(Op::AddPermits, row![id, node, sum]);
        }
        writer.apply(&ops).await?.must_land()?;
        Ok(true)
    }
}

#[async_trait]
impl Leases for Database {
    async fn take(&self, node: NodeId, term: Duration) -> Result<String> {
        let mut writer = self.writer.lock().await;
        // With more patience than a renewal has, since this may be the first connection.
        let identity =
            self.renewals.with_session(|mut session| async move { session.identity().await }).await?;
        writer.take(node, term, Purpose::Serving).await?;
        self.renewals.server.note_lease_on(&identity);
        Ok(identity)
    }

    async fn renew(&self, node: NodeId, term: Duration, known_version: i64) -> Result<Option<LeaseStatus>> {
        let acknowledged =
            self.lease.lock().filter(|lease| lease.node == node).map_or(0, |lease| lease.serial);
        let now = self.renewals.server.dialect.now_us;
        let sql = format!(
            "UPDATE outlast_leases SET expires_at_us = {now} + {} WHERE node = {node};
             SELECT roster_version, (SELECT serial FROM outlast_fences WHERE node = {node}), format FROM outlast_store;
             SELECT node, expires_at_us - {now}, format FROM outlast_leases ORDER BY node",
            term.as_micros()
        );
        let patience = (term / 2).max(RENEWAL_PATIENCE_MIN);
        let rows = self.renewals.ask_within(patience, Request::Write(sql)).await?;
        let (store, leases) = (&rows[0], &rows[1..]);
        // The fence is gone if the lease was revoked, and behind if the database has lost a commit.
        if store.maybe_int(1).is_none_or(|serial| serial < acknowledged) {
            return Ok(None);
        }
        let understood_by_all = leases.iter().map(|lease| Format(lease.int(2) as i32)).min();
        self.follow_format(Format(store.int(2) as i32), understood_by_all).await?;

        let mut status = LeaseStatus { version: store.int(0), ..LeaseStatus::default() };
        for lease in leases {
            let (node, left_us) = (lease.int(0), lease.int(1));
            if left_us > 0 {
                status.live.push(node);
            } else {
                status.lapsed.push(node);
            }
        }
        if status.version != known_version {
            // In a request of its own, so that a node that stops reading a long answer holds no lock meanwhile.
            let sql = "SELECT roster_version, roster FROM outlast_store".to_owned();
            let rows = self.renewals.ask_within(patience, Request::Read(sql)).await?;
            status.version = rows[0].int(0);
            status.shard_map = Some(rows[0].bytes(1).to_vec());
        }
        Ok(Some(status))
    }

    fn serial(&self) -> i64 {
        self.lease.lock().map_or(0, |lease| lease.serial)
    }

    async fn has_lost_commits(&self, node: NodeId, serial: i64) -> Result<bool> {
        let has_them =
            |table| format!("SELECT 1 FROM outlast_{table} WHERE node = {node} AND serial >= {serial}");
        let sql = format!("{} UNION ALL {}", has_them("fences"), has_them("revoked"));
        Ok(serial > 0 && self.renewals.read(sql).await?.is_empty())
    }

    async fn identity(&self) -> Result<String> {
        let ask = |mut session: Session| async move {
            session.patience = RENEWAL_PATIENCE_MIN;
            session.identity().await
        };
        self.renewals.with_session(ask).await
    }

    /// Only a dump gives a PostgreSQL system new tables. On another system they may be a logical replica's, and
    /// MySQL also makes a table anew to optimize it.
    fn shows_restore(&self, was: &str, is: &str) -> bool {
        let parts = system_and_table(was).zip(system_and_table(is));
        parts.is_some_and(|((old_system, old_table), (system, table))| {
            old_system == system && old_table != table
        })
    }

    async fn ends(&self) -> Result<Vec<(NodeId, i64)>> {
        let rows = self.control.read("SELECT node, expires_at_us FROM outlast_leases".into()).await?;
        Ok(rows.iter().map(|row| (row.int(0), row.int(1))).collect())
    }

    async fn revoke(&self, node: NodeId, only_if_lapsed: bool) -> Result<bool> {
        let now = self.control.server.dialect.now_us;
        let condition = if only_if_lapsed { format!("AND expires_at_us <= {now}") } else { String::new() };
        let its_fence = format!(
            "outlast_fences WHERE node = {node} AND NOT EXISTS (SELECT 1 FROM outlast_leases WHERE node = {node})"
        );
        // A commit under way has locked its fence, so moving that waits for it.
        let sql = format!(
            "DELETE FROM outlast_leases WHERE node = {node} {condition};
             INSERT INTO outlast_revoked SELECT node, serial, {now} FROM {its_fence} FOR UPDATE;
             DELETE FROM {its_fence};
             SELECT 1 FROM outlast_fences WHERE node = {node}"
        );
        Ok(self.control.ask(Request::Write(sql)).await?.is_empty())
    }

    async fn swap_shard_map(&self, version: i64, shard_map: Vec<u8>) -> Result<bool> {
        let sql = format!(
            "SELECT roster_version FROM outlast_store FOR UPDATE;
             UPDATE outlast_store SET roster_version = {version} + 1, roster = {} WHERE roster_version = {version}",
            Value::from(shard_map)
        );
        Ok(self.control.ask(Request::WriteOnce(sql)).await?[0].int(0) == version)
    }
}
