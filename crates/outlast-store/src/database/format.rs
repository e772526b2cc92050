//! Makes the tables of an empty database, and raises the format of an older one.
//!
//! No node may commit under a format that it does not understand. Each lease records the newest that its node does.
//! So the format rises in a transaction that finds no older lease, under the lock that taking a lease needs. The
//! steps that change tables come before that. They spare older nodes and can be repeated, so a crash or a second
//! node at any point does no harm.
//!
//! - **From format 1** the format rises as the store is opened, and no older node may be running.
//! - **From a later format** a new node joins the older ones, and writes their format. The first renewal that finds
//!   no older lease raises it, and each other node learns of that at its own next renewal.

use std::sync::Arc;
use std::time::Duration;

use outlast_core::Format;

use super::pool::{Pool, Request};
use super::{Database, LONG};
use crate::error::check_format;
use crate::{OpenError, Result, Row};

const LEASES_READ_EVERY: Duration = Duration::from_millis(200);

/// Gives the store's format, or nothing if the store has yet to be made.
pub async fn read(pool: &Arc<Pool>) -> Result<Option<Format>, OpenError> {
    if pool.read(pool.server.dialect.find_tables.into()).await?.is_empty() {
        return Ok(None);
    }
    check(&pool.read("SELECT format FROM outlast_store".into()).await?)
}

pub fn check(rows: &[Row]) -> Result<Option<Format>, OpenError> {
    rows.first().map(|row| check_format(row.int(0) as i32)).transpose()
}

/// Gives the format that the store then has.
pub async fn prepare(pool: &Arc<Pool>) -> Result<Format, OpenError> {
    loop {
        let format = read(pool).await?.unwrap_or(Format(0));
        if format == Format(1) {
            await_older_leases(pool).await?;
        }
        for step in pool.server.dialect.steps.iter().skip(format.0 as usize) {
            pool.ask_within(LONG, Request::Write(step.trim_end().trim_end_matches(';').into())).await?;
        }
        match format {
            Format(0) => raise(pool, format).await?,
            Format(1) => begin_migration(pool).await?,
            _ => return Ok(format),
        }
    }
}

/// Does nothing if the format has moved, or an older lease is there.
async fn raise(pool: &Arc<Pool>, from: Format) -> Result<()> {
    let newest = Format::NEWEST;
    let sql = format!(
        "SELECT format FROM outlast_store FOR UPDATE;
         UPDATE outlast_store SET format = {newest}
         WHERE format = {from} AND NOT EXISTS (SELECT 1 FROM outlast_leases WHERE format < {newest})"
    );
    pool.ask(Request::Write(sql)).await.map(drop)
}

/// Step 1 of `migration.rs`. Does nothing if a lease of format 1 is live.
async fn begin_migration(pool: &Arc<Pool>) -> Result<()> {
    // Deleting a fence waits for its node's commit, and refuses the later ones.
    let sql = format!(
        "SELECT format FROM outlast_store FOR UPDATE;
         DELETE FROM outlast_leases WHERE format = 1 AND expires_at_us <= {};
         DELETE FROM outlast_fences WHERE node NOT IN (SELECT node FROM outlast_leases);
         INSERT INTO outlast_machines (machine, namespace, kind, name, slot, version, state)
         SELECT 0, 0, 0, x'', 0, 1, x'' FROM outlast_store
         WHERE format = 1 AND NOT EXISTS (SELECT 1 FROM outlast_leases WHERE format = 1);
         UPDATE outlast_store SET format = {}
         WHERE format = 1 AND EXISTS (SELECT 1 FROM outlast_machines WHERE machine = 0)",
        pool.server.dialect.now_us,
        Format::CHECKSUMS
    );
    pool.ask(Request::Write(sql)).await.map(drop)
}

impl Database {
    /// Follows each renewal, with what that has read.
    pub(super) async fn follow_format(
        &self,
        stored: Format,
        understood_by_all: Option<Format>,
    ) -> Result<()> {
        if std::mem::replace(&mut *self.format.lock(), stored) != stored {
            tracing::info!("the store now has format {stored}");
        }
        if (Format::CHECKSUMS..Format::NEWEST).contains(&stored) && understood_by_all >= Some(Format::NEWEST)
        {
            raise(&self.renewals, stored).await?;
        }
        Ok(())
    }
}

/// A node that was killed leaves a lease, which lapses. A node that is running renews its lease.
async fn await_older_leases(pool: &Arc<Pool>) -> Result<(), OpenError> {
    let sql = format!(
        "SELECT node, expires_at_us FROM outlast_leases WHERE format = 1 AND expires_at_us > {}",
        pool.server.dialect.now_us
    );
    let first_seen = pool.read(sql.clone()).await?;
    let mut live = first_seen.clone();
    if !live.is_empty() {
        tracing::info!("waiting for the leases of an older release to lapse");
    }
    while !live.is_empty() {
        tokio::time::sleep(LEASES_READ_EVERY).await;
        live = pool.read(sql.clone()).await?;
        if live.iter().any(|lease| !first_seen.contains(lease)) {
            return Err(OpenError::OlderNode);
        }
    }
    Ok(())
}
