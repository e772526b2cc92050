//! Checksums, which make damage to state or history an error, and not a wrong value.
//!
//! Each state, patch and batch of events is stored with a CRC-32 after it, in four bytes, least significant first.
//! That also covers the row id, and a batch's event ids, so that bytes in the wrong row are found too. A row that has
//! gone shows as a gap in the numbers. An entity's last patch leaves no gap, so only `outlast check` finds that loss.

use outlast_core::{Format, RowId};

use crate::row::{Row, Value};
use crate::{Result, StoreError, Table};

/// The tables whose last column ends in a checksum, beside the log.
pub const TABLES: [Table; 3] = [Table::Entities, Table::Patches, Table::History];
pub const CHECKSUM_BYTES: usize = 4;

fn checksum(numbers: impl IntoIterator<Item = i64>, bytes: &[u8]) -> [u8; CHECKSUM_BYTES] {
    let mut hasher = crc32fast::Hasher::new();
    for number in numbers {
        hasher.update(&number.to_le_bytes());
    }
    hasher.update(bytes);
    hasher.finalize().to_le_bytes()
}

fn covered_numbers(table: Table, row: &Row) -> impl Iterator<Item = i64> {
    let columns = if table == Table::History { 3 } else { 1 };
    (0..columns).map(|column| row.int(column))
}

/// A state or a patch, as it is stored.
pub fn of_state(row_id: RowId, bytes: &[u8]) -> Vec<u8> {
    [bytes, &checksum([row_id.0], bytes)].concat()
}

/// Completes a row of one of the [`TABLES`] with `bytes` and their checksum.
pub fn complete(table: Table, row: Row, bytes: &[u8]) -> Row {
    complete_from_parts(table, row, [bytes].into_iter())
}

/// As [`complete`], with the parts joined.
pub fn complete_from_parts<'a>(
    table: Table,
    mut row: Row,
    parts: impl Iterator<Item = &'a [u8]> + Clone,
) -> Row {
    let mut stored = Vec::with_capacity(parts.clone().map(<[u8]>::len).sum::<usize>() + CHECKSUM_BYTES);
    for part in parts {
        stored.extend_from_slice(part);
    }
    stored.extend(checksum(covered_numbers(table, &row), &stored));
    row.0.push(Value::Bytes(stored));
    row
}

/// Adds its checksum to a row of format 1.
pub fn add(table: Table, mut row: Row) -> Row {
    let bytes = row.take_bytes(row.0.len() - 1);
    row.0.pop();
    complete(table, row, &bytes)
}

pub fn is_intact(table: Table, row: &Row) -> bool {
    let parts = row.bytes(row.0.len() - 1).split_last_chunk();
    parts.is_some_and(|(bytes, stored)| *stored == checksum(covered_numbers(table, row), bytes))
}

/// Takes the bytes out of a row of one of the [`TABLES`], if they are intact. Only `check` and `copy` read a
/// store of format 1, which has no checksums.
pub fn take_verified(format: Format, table: Table, row: &mut Row) -> Result<Vec<u8>> {
    let last = row.0.len() - 1;
    if format < Format::CHECKSUMS {
        return Ok(row.take_bytes(last));
    }
    if !is_intact(table, row) {
        return Err(StoreError::Damaged(mismatch(table, row)));
    }
    let mut bytes = row.take_bytes(last);
    bytes.truncate(bytes.len() - CHECKSUM_BYTES);
    Ok(bytes)
}

/// Says what is wrong with a row that is not intact.
pub fn mismatch(table: Table, row: &Row) -> String {
    match table {
        Table::History => format!("events {} to {} do not match their checksum", row.int(2), row.int(1)),
        _ => "the state does not match its checksum".to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::row::row;

    #[test]
    fn the_stored_form_stays_the_same() {
        assert_eq!(of_state(RowId(7), b"1000"), b"1000\xeb\x53\x2e\x9a");
        let batch = complete(Table::History, row![7, 4, 3], b"1000");
        assert_eq!(batch.bytes(3), b"1000\x18\xc1\x69\x28");
    }

    #[test]
    fn any_changed_byte_or_number_is_found() {
        let batch = complete(Table::History, row![7, 4, 3], b"1000");
        assert!(is_intact(Table::History, &batch));
        for column in 0..3 {
            let mut moved = batch.clone();
            moved.0[column] = Value::Int(5);
            assert!(!is_intact(Table::History, &moved));
        }
        for index in 0..batch.bytes(3).len() {
            let mut bytes = batch.bytes(3).to_vec();
            bytes[index] ^= 8;
            assert!(!is_intact(Table::History, &row![7, 4, 3, bytes]));
            assert!(!is_intact(Table::History, &row![7, 4, 3, &batch.bytes(3)[..index]]));
        }
    }
}
