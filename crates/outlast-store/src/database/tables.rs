//! The database's rows, for copies.

use async_trait::async_trait;
use futures_util::TryStreamExt;
use outlast_core::{Kind, NamespaceKey};

use super::fold::{Changes, Op};
use super::pool::{PATIENCE, Request, within};
use super::writer::must_land;
use super::{Database, LONG, ids};
use crate::copy::{Batches, Table, Tables};
use crate::row::{Row, row};
use crate::{FORMAT, Leases, Result, UNFINISHED};

#[async_trait]
impl Tables for Database {
    async fn rows_in(&self, table: &'static str) -> Result<u64> {
        let request = Request::Read(format!("SELECT count(*) FROM outlast_{table}"));
        Ok(self.readers.ask_within(LONG, request).await?[0].int(0) as u64)
    }

    async fn export(&self, table: Table, mut batches: Batches) -> Result<()> {
        // How many of the columns are packed in the first one.
        let (packed, sql) = match table {
            Table::Entities => {
                (0, "machine, namespace, kind, name, version, wake_at_us, state FROM outlast_machines")
            }
            Table::Aliases => (3, "id, alias, machine FROM outlast_aliases"),
            Table::Patches => (0, "machine, number, bytes FROM outlast_patches"),
            Table::History => (0, "machine, last_event, first_event, events FROM outlast_history"),
            Table::Garbage => (0, "machine FROM outlast_remains"),
            Table::Backlog => (9, "id, owner_name, priority FROM outlast_backlog"),
            Table::Permits => (4, "id, sum(taken) FROM outlast_seats GROUP BY id HAVING sum(taken) <> 0"),
            Table::VisibilityRecords => (
                0,
                "machine, namespace, kind, attributes, summary FROM outlast_listings JOIN outlast_machines USING (machine)",
            ),
        };
        let mut session = self.searchers.pool.session().await?;
        session.ask(Request::Begin(LONG)).await?;
        let mut connection = session.take_connection().await?;
        let mut rows = connection.rows(format!("SELECT {sql}"));
        while let Some(mut row) = within(6 * PATIENCE, rows.try_next()).await? {
            if packed > 0 {
                let id = ids::unpack(row.bytes(0));
                row.0.splice(..1, id.0.into_iter().take(packed));
            }
            batches.push(row).await?;
        }
        drop(rows);
        session.give_back(connection);
        session.end().await;
        batches.flush().await
    }

    async fn begin_import(&self) -> Result<bool> {
        let node = self.writer.lock().await.lease().await?.node;
        let sql = format!(
            "SELECT 1 FROM outlast_store FOR UPDATE;
             UPDATE outlast_store SET format = {UNFINISHED}
             WHERE NOT EXISTS (SELECT 1 FROM outlast_machines) AND NOT EXISTS (SELECT 1 FROM outlast_remains)
                 AND NOT EXISTS (SELECT 1 FROM outlast_leases WHERE node <> {node});
             SELECT 1 FROM outlast_store WHERE format = {UNFINISHED}"
        );
        // A second row comes only if the format was changed.
        let is_marked = self.control.ask(Request::WriteOnce(sql)).await?.len() == 2;
        if !is_marked {
            self.revoke(node, false).await?;
        }
        Ok(is_marked)
    }

    async fn import(&self, table: Table, rows: Vec<Row>) -> Result<()> {
        let (mut writer, mut changes) = (self.writer.lock().await, Changes::default());
        let node = writer.lease().await?.node;
        for row in rows {
            let (op, row) = match table {
                Table::Entities => {
                    changes.create(
                        row.row_id(0),
                        &row.entity_id(1),
                        row.int(4),
                        row.0[5].clone(),
                        row.0[6].clone(),
                    );
                    continue;
                }
                Table::Aliases => {
                    (Op::Claim, row![ids::alias(&row.entity_id(0), row.bytes(3)), row.bytes(3), row.int(4)])
                }
                Table::Patches => (Op::PutPatch, row),
                Table::History => (
                    Op::AppendHistory,
                    row![row.int(0), row.int(1), row.int(2), row.bytes(3).len() as i64, row.bytes(3)],
                ),
                Table::Garbage => (Op::AddGarbage, row),
                Table::Backlog => (
                    Op::Enqueue,
                    row![ids::pack(&row.0[..9]), row.int(3), row.int(6), row.bytes(9), row.bytes(10)],
                ),
                Table::Permits => (Op::AddPermits, row![ids::pack(&row.0[..4]), node, row.int(4)]),
                Table::VisibilityRecords => {
                    let (namespace, kind) = (NamespaceKey(row.int(1)), Kind(row.int(2) as u8));
                    changes.reindex(namespace, kind, row.row_id(0), None, Some(row.bytes(3)));
                    (Op::PutVisibilityRecord, row![row.int(0), row.bytes(3), row.bytes(4)])
                }
            };
            changes.push(op, row);
        }
        writer.apply(&changes).await.and_then(must_land)
    }

    async fn finish_import(&self) -> Result<()> {
        let node = self.writer.lock().await.lease().await?.node;
        self.revoke(node, false).await?;
        self.control
            .ask(Request::Write(format!("UPDATE outlast_store SET format = {FORMAT}")))
            .await
            .map(drop)
    }
}
