//! The file's rows, for copies.

use async_trait::async_trait;
use outlast_core::search::VisibilityRecord;
use outlast_core::{EntityId, Kind, NamespaceKey};
use rusqlite::types::ValueRef;
use rusqlite::{Connection, Error, params_from_iter};
use tokio::runtime::Handle;

use super::checkpoints::Checkpoints;
use super::write::run;
use super::{NUMBER_MAX, Sqlite, visibility_records};
use crate::copy::{Batches, Table, Tables};
use crate::row::{Row, Value};
use crate::{FORMAT, Result, UNFINISHED};

#[async_trait]
impl Tables for Sqlite {
    async fn rows_in(&self, table: &'static str) -> Result<u64> {
        let sql = format!("SELECT count(*) FROM {table}");
        self.readers.run(move |db| db.query_row(&sql, [], |row| row.get(0).map(i64::unsigned_abs))).await
    }

    async fn export(&self, table: Table, mut batches: Batches) -> Result<()> {
        let sql = match table {
            Table::Entities => "SELECT * FROM machines",
            Table::Aliases => "SELECT * FROM aliases",
            Table::Patches => "SELECT id >> 24, id & 0xffffff, bytes FROM patches",
            Table::History => "SELECT id >> 24, id & 0xffffff, first_event_id, events FROM history",
            Table::Garbage => "SELECT * FROM remains",
            Table::Backlog => "SELECT * FROM backlog",
            Table::Permits => "SELECT * FROM seats",
            Table::VisibilityRecords => {
                "SELECT key, namespace, kind, attributes, summary FROM listings JOIN machines USING (key)"
            }
        };
        let read = move |db: &Connection| {
            let (mut statement, runtime) = (db.prepare(sql)?, Handle::current());
            let (columns, mut rows) = (statement.column_count(), statement.raw_query());
            while let Some(row) = rows.next()? {
                let values = (0..columns).map(|column| match row.get_ref_unwrap(column) {
                    ValueRef::Integer(number) => Value::Int(number),
                    ValueRef::Text(bytes) | ValueRef::Blob(bytes) => bytes.into(),
                    ValueRef::Null | ValueRef::Real(_) => Value::Null,
                });
                if let Err(error) = runtime.block_on(batches.push(Row(values.collect()))) {
                    return Ok(Err(error));
                }
            }
            Ok(runtime.block_on(batches.flush()))
        };
        self.readers.run(read).await?
    }

    async fn begin_import(&self) -> Result<bool> {
        let is_empty = |db: &Connection| {
            Ok(!db.prepare("SELECT 1 FROM machines UNION ALL SELECT 1 FROM remains")?.exists([])?)
        };
        let is_empty = self.writer.run(is_empty).await?;
        if is_empty {
            self.set_format(UNFINISHED).await?;
        }
        Ok(is_empty)
    }

    async fn import(&self, table: Table, rows: Vec<Row>) -> Result<()> {
        let write = move |db: &Connection| {
            let transaction = db.unchecked_transaction()?;
            rows.iter().try_for_each(|row| insert(db, table, row))?;
            transaction.commit()
        };
        self.write(write).await
    }

    async fn finish_import(&self) -> Result<()> {
        self.set_format(FORMAT).await
    }
}

impl Sqlite {
    /// With a checkpoint, so that the file has the format even if it is moved without its log.
    async fn set_format(&self, format: i32) -> Result<()> {
        self.write(move |db| db.pragma_update(None, "user_version", format)).await?;
        self.checkpoint(Checkpoints::run).await
    }
}

fn insert(db: &Connection, table: Table, row: &Row) -> rusqlite::Result<()> {
    let sql = match table {
        Table::Patches | Table::History if row.int(1) > NUMBER_MAX => {
            return Err(Error::IntegralValueOutOfRange(1, row.int(1)));
        }
        Table::Entities => "INSERT INTO machines VALUES (?, ?, ?, CAST(? AS TEXT), ?, ?, ?)",
        Table::Aliases => "INSERT INTO aliases VALUES (?, ?, CAST(? AS TEXT), CAST(? AS TEXT), ?)",
        Table::Patches => "INSERT INTO patches VALUES (? << 24 | ?, ?)",
        Table::History => "INSERT INTO history VALUES (? << 24 | ?, ?, ?)",
        Table::Garbage => "INSERT INTO remains VALUES (?)",
        Table::Backlog => {
            "INSERT INTO backlog VALUES (?, ?, CAST(? AS TEXT), ?, CAST(? AS TEXT), ?, ?, ?, ?, CAST(? AS TEXT), ?)"
        }
        Table::Permits => "INSERT INTO seats VALUES (?, ?, CAST(? AS TEXT), CAST(? AS TEXT), ?)",
        Table::VisibilityRecords => {
            let (namespace, kind) = (NamespaceKey(row.int(1)), Kind(row.int(2) as u8));
            let visibility =
                VisibilityRecord { attributes: row.bytes(3).into(), summary: row.bytes(4).into() };
            return visibility_records::put(
                db,
                &EntityId { namespace, kind, name: String::new() },
                row.row_id(0),
                Some(&visibility),
            );
        }
    };
    let values = row.0.iter().map(|value| match value {
        Value::Null => ValueRef::Null,
        Value::Int(number) => ValueRef::Integer(*number),
        Value::Bytes(bytes) => ValueRef::Blob(bytes),
    });
    run(db, sql, params_from_iter(values)).map(drop)
}
