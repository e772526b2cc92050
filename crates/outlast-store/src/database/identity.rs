//! Tells one database from the replica or backup that takes its place.
//!
//! A lease writes only to the database that it was taken on. Its fence is not enough for that: a replica may have all
//! of the node's own commits, and lack another node's, on which this node's next write rests.

use super::pool::{Request, Session};
use crate::Result;
use crate::error::failed;

/// A promotion or a point-in-time recovery begins a new timeline, and a restored dump has new tables. Some
/// hosted services withhold the functions, which must not keep a node from running.
const POSTGRES_IDENTITY: &str = "
    DO $$ BEGIN
        PERFORM set_config('outlast.server', concat(
            'system ', system_identifier, ', timeline ', left(pg_walfile_name(pg_current_wal_lsn()), 8), ', '
        ), true) FROM pg_control_system();
    EXCEPTION WHEN insufficient_privilege OR feature_not_supported OR undefined_function
        OR object_not_in_prerequisite_state THEN NULL;
    END $$;
    SET LOCAL bytea_output = hex;
    SELECT convert_to(concat(current_setting('outlast.server', true), 'table ', 'outlast_store'::regclass::oid), 'UTF8')";
const MYSQL_IDENTITY: &str = "
    SELECT concat('server ', @@server_uuid, ', table of ', create_time) FROM information_schema.tables
    WHERE table_schema = database() AND table_name = 'outlast_store'";

/// The system and the table that a PostgreSQL identity names, if it names both.
pub fn system_and_table(identity: &str) -> Option<(&str, &str)> {
    let (system, rest) = identity.strip_prefix("system ")?.split_once(',')?;
    Some((system, rest.split_once("table ")?.1))
}

impl Session {
    pub async fn identity(&mut self) -> Result<String> {
        let sql = if self.pool.server.dialect.name == "mysql" { MYSQL_IDENTITY } else { POSTGRES_IDENTITY };
        let rows = self.ask(Request::Write(sql.to_owned())).await?;
        rows.first().map(|row| row.text(0)).ok_or_else(|| failed("the database has lost its tables"))
    }

    /// For a pool of one connection. It is asked once, so behind a pooler that keeps it open through a failover, only
    /// the next renewal shows the change.
    pub async fn is_on_leased_database(&mut self) -> Result<bool> {
        self.connect().await?;
        let leased = self.pool.server.leased_identity();
        if leased.is_some() && *self.pool.identity.lock() != leased {
            let identity = Some(self.identity().await?);
            *self.pool.identity.lock() = identity;
        }
        Ok(leased.is_none() || *self.pool.identity.lock() == leased)
    }
}
