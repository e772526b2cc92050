//! The long part of the migration from format 1: every state, patch and batch of events gets its checksum, and every
//! visibility record the index entries that format 1 lacks.
//!
//! # The invariant
//!
//! While the migration is under way, the entity with row id 0 is its *marker*, and holds a [`Migration`]: the
//! rows up to that one have been migrated, and the later ones have not. Nothing else uses a store that has a marker.
//!
//! # The sequence
//!
//! 1. The backend raises the format and adds the marker, in one transaction. Older releases now refuse the store.
//! 2. Each further transaction migrates one page of rows, and moves the marker past them.
//! 3. The last transaction deletes the marker.
//!
//! # Crashes
//!
//! | What happens | What follows |
//! |---|---|
//! | The process is killed at any point. | The marker is true to the rows, so the next start goes on from it. |
//! | Several nodes start together. | A transaction needs the version of the marker that was read before its page. So one node's lands, and the others wait and read the marker again. |

use std::time::{Duration, Instant};

use outlast_core::{Format, RowId};
use prost::Message;

use crate::error::failed;
use crate::row::{Row, Value, row};
use crate::schema::Migration;
use crate::select::Pages;
use crate::table::entity;
use crate::{Applied, Backend, EntityUpdate, Mutation, Output, Result, Select, Table, checksum, index};

/// No entity has it, since row ids begin at 1.
const MARKER: RowId = RowId(0);
/// In the order in which they are read. A place here is a stored number.
const TABLES: [Table; 4] = [Table::Entities, Table::Patches, Table::History, Table::VisibilityRecords];
const REPORT_EVERY: Duration = Duration::from_secs(2);
/// How long a node leaves the work to another that got there first.
const YIELD_FOR: Duration = Duration::from_secs(1);

async fn read_marker(backend: &dyn Backend) -> Result<Option<Row>> {
    Ok(backend.select(Select::of_row_ids(Table::Entities, [MARKER])).await?.pop())
}

pub async fn is_under_way(backend: &dyn Backend) -> Result<bool> {
    Ok(read_marker(backend).await?.is_some())
}

/// Returns at once if no migration is under way.
pub async fn finish(backend: &dyn Backend) -> Result<()> {
    let mut reported_at: Option<Instant> = None;
    let mut pages = Pages::of_all(Table::Entities);
    while let Some(marker) = read_marker(backend).await? {
        let done = Migration::decode(marker.bytes(entity::STATE)).map_err(failed)?;
        if reported_at.is_none_or(|at| at.elapsed() >= REPORT_EVERY) {
            report(backend, &done).await?;
            reported_at = Some(Instant::now());
        }
        let mutations = next_transaction(backend, &mut pages, done, marker.int(entity::VERSION)).await?;
        match backend.write(mutations, &[]).await? {
            Applied::Landed => {}
            refusal if read_marker(backend).await?.as_ref() == Some(&marker) => return refusal.must_land(),
            _ => tokio::time::sleep(YIELD_FOR).await,
        }
    }
    if reported_at.is_some() {
        tracing::info!("the store has been migrated to format {}", Format::CHECKSUMS);
    }
    Ok(())
}

impl Migration {
    /// Gives nothing once every table is done.
    fn current_table(&self) -> Option<Table> {
        TABLES.get(self.table as usize).copied()
    }

    /// Where the rows that are done end.
    fn end(&self) -> Row {
        let last_key = Row(self.last_key.iter().copied().map(Value::Int).collect());
        let last_key = if self.last_key.is_empty() { row![MARKER] } else { last_key };
        last_key.end()
    }
}

async fn next_transaction(
    backend: &dyn Backend,
    pages: &mut Pages,
    done: Migration,
    version: i64,
) -> Result<Vec<Mutation>> {
    let move_marker = |to: Migration| update_state(MARKER, version, version + 1, to.encode_to_vec());
    let Some(table) = done.current_table() else {
        return Ok(vec![move_marker(done), Mutation::Delete(Table::Entities, row![MARKER])]);
    };
    pages.skip_to(table, done.end());
    let Some(rows) = pages.next(backend).await? else {
        return Ok(vec![move_marker(Migration { table: done.table + 1, last_key: Vec::new() })]);
    };
    let last = rows.last().expect("a page has rows");
    let last_key = (0..table.key_columns()).map(|column| last.int(column)).collect();
    let mut mutations = vec![move_marker(Migration { last_key, ..done })];
    if table == Table::VisibilityRecords {
        let entries = index::entries_of(backend, &rows).await?.into_iter().filter(index::is_new_in_format_2);
        mutations.extend(entries.map(|entry| Mutation::Insert(Table::IndexEntries, entry)));
    } else {
        mutations.extend(rows.into_iter().map(|row| add_checksum(table, row)));
    }
    Ok(mutations)
}

fn add_checksum(table: Table, row: Row) -> Mutation {
    let mut row = checksum::add(table, row);
    if table != Table::Entities {
        return Mutation::Put(table, row);
    }
    let version = row.int(entity::VERSION);
    update_state(row.row_id(entity::ROW_ID), version, version, row.take_bytes(entity::STATE))
}

fn update_state(row_id: RowId, stored_version: i64, version: i64, state: Vec<u8>) -> Mutation {
    Mutation::UpdateEntity(EntityUpdate {
        row_id,
        stored_version,
        version,
        wake_at: None,
        state: Some(state),
    })
}

/// The share is estimated from row ids, since counting the rows would take long itself.
async fn report(backend: &dyn Backend, done: &Migration) -> Result<()> {
    let Some(table) = done.current_table() else { return Ok(()) };
    let one_end = Select::range(table, row![MARKER].end()..Row::default().end())
        .limit(1)
        .output(Output::WithoutLastColumn);
    let row_id_of =
        async |select| Result::<_>::Ok(backend.select(select).await?.first().map_or(0, |row| row.int(0)));
    let (lowest, highest) = (row_id_of(one_end.clone()).await?, row_id_of(one_end.descending()).await?);
    let passed = done.last_key.first().map_or(0, |row_id| row_id - lowest);
    tracing::info!(
        "migrating the store to format {}: step {} of {} is about {}% done",
        Format::CHECKSUMS,
        done.table + 1,
        TABLES.len(),
        100 * passed / (highest - lowest + 1)
    );
    Ok(())
}
