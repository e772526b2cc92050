//! Makes the tables of an empty database, and migrates those of an older format.
//!
//! No node of an older release may commit once a newer one has written. So the format rises in a transaction
//! that finds no older lease, under the lock that taking a lease needs. The steps come before that. They
//! spare older nodes and can be repeated, so a crash or a second node at any point does no harm.

use std::sync::Arc;
use std::time::Duration;

use super::LONG;
use super::pool::{Pool, Request};
use crate::row::Row;
use crate::{FORMAT, OpenError};

const LEASES_READ_EVERY: Duration = Duration::from_millis(200);

/// Gives the store's format, or nothing if the store has yet to be made.
pub async fn read(pool: &Arc<Pool>) -> Result<Option<i32>, OpenError> {
    if pool.read(pool.server.dialect.find_tables.into()).await?.is_empty() {
        return Ok(None);
    }
    check(&pool.read("SELECT format FROM outlast_store".into()).await?)
}

pub fn check(rows: &[Row]) -> Result<Option<i32>, OpenError> {
    rows.first().map(|row| crate::check_format(row.int(0) as i32)).transpose()
}

pub async fn migrate(pool: &Arc<Pool>) -> Result<(), OpenError> {
    let dialect = pool.server.dialect;
    while let format @ ..FORMAT = read(pool).await?.unwrap_or(0) {
        if format > 0 {
            await_older_leases(pool).await?;
            tracing::info!("migrating the store from format {format} to format {FORMAT}");
        }
        for step in &dialect.formats[format as usize..] {
            pool.ask_within(LONG, Request::Write(step.trim_end().trim_end_matches(';').into())).await?;
        }
        // Deleting a fence waits for its node's commit, and refuses the later ones.
        let sql = format!(
            "SELECT format FROM outlast_store FOR UPDATE;
             DELETE FROM outlast_leases WHERE format < {FORMAT} AND expires_at_us <= {};
             DELETE FROM outlast_fences WHERE node NOT IN (SELECT node FROM outlast_leases);
             UPDATE outlast_store SET format = {FORMAT}
             WHERE format = {format} AND NOT EXISTS (SELECT 1 FROM outlast_leases WHERE format < {FORMAT})",
            dialect.now_us
        );
        pool.ask(Request::Write(sql)).await?;
    }
    Ok(())
}

/// A node that was killed leaves a lease, which lapses. A node that is running renews its lease.
async fn await_older_leases(pool: &Arc<Pool>) -> Result<(), OpenError> {
    let sql = format!(
        "SELECT node, expires_at_us FROM outlast_leases WHERE format < {FORMAT} AND expires_at_us > {}",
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
