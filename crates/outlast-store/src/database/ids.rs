//! Keys of several columns, packed into bytes that sort as the columns do.
//!
//! Any stretch of an index is then one range of one column, which every database reads the same way.

use std::ops::Range;

use outlast_core::{EntityId, Kind, NamespaceKey, QueueId, RowId, Task};
use ring::digest::{SHA256, digest};

use crate::ReplicationTask;
use crate::plan::{IndexEntry, Position};
use crate::row::{Row, Value, row};

/// The longest name that fits in an index, even if all of it needs escaping.
pub const ID_BYTES_MAX: usize = 1200;
/// An index entry keeps this much of a name or value, and a hash of the whole.
pub const CLIP_BYTES: usize = 512;
pub const POSITION_BYTES: usize = 24;

/// The first byte of a text. That of a number is its length in bytes, plus one. A negative number starts with
/// zero, and has all eight bytes.
const TEXT: u8 = 0x10;

pub fn pack(values: &[Value]) -> Vec<u8> {
    let mut id = Vec::with_capacity(96);
    for value in values {
        match value {
            Value::Null => unreachable!("no key has an empty column"),
            Value::Int(number) => {
                let skipped = number.leading_zeros() as usize / 8;
                id.push(if *number < 0 { 0 } else { 9 - skipped as u8 });
                id.extend(&number.to_be_bytes()[skipped..]);
            }
            Value::Bytes(bytes) => {
                id.push(TEXT);
                for byte in bytes {
                    id.push(*byte);
                    // Two zeros end the text, so a zero within it is escaped.
                    if *byte == 0 {
                        id.push(1);
                    }
                }
                id.extend([0, 0]);
            }
        }
    }
    id
}

pub fn unpack(id: &[u8]) -> Row {
    let (mut bytes, mut values) = (id.iter().copied(), Vec::new());
    while let Some(tag) = bytes.next() {
        values.push(match tag {
            TEXT => {
                let unescaped = || bytes.next().filter(|byte| *byte != 0 || bytes.next() == Some(1));
                Value::Bytes(std::iter::from_fn(unescaped).collect())
            }
            _ => {
                let digits = bytes.by_ref().take(if tag == 0 { 8 } else { usize::from(tag) - 1 });
                Value::Int(digits.fold(0, |number, byte| number << 8 | i64::from(byte)))
            }
        });
    }
    Row(values)
}

/// The ids that begin with these columns.
pub fn under(columns: &[Value]) -> Range<Vec<u8>> {
    let start = pack(columns);
    let end = [&start[..], &[0xff]].concat();
    start..end
}

/// The condition that a row's id is in the range.
pub fn within(ids: &Range<Vec<u8>>) -> String {
    format!("id >= {} AND id < {}", Value::from(&ids.start[..]), Value::from(&ids.end[..]))
}

pub fn just_after(id: &[u8]) -> Vec<u8> {
    [id, &[0]].concat()
}

fn hash(bytes: &[u8]) -> Vec<u8> {
    digest(&SHA256, bytes).as_ref()[..20].to_vec()
}

pub fn alias(entity_id: &EntityId, alias: &[u8]) -> Vec<u8> {
    let hash = if alias.is_empty() { Vec::new() } else { hash(alias) };
    pack(&row![entity_id.namespace, entity_id.kind, &*entity_id.name, hash].0)
}

pub fn replication_task(namespace: NamespaceKey, entry: &ReplicationTask) -> Vec<u8> {
    pack(&row![namespace, entry.at, entry.row_id, entry.version].0)
}

/// A queue's three columns, and more.
pub fn in_queue(queue: &QueueId, Row(rest): Row) -> Vec<Value> {
    [row![queue.namespace, queue.kind as i64, &*queue.stored_name()].0, rest].concat()
}

pub fn task(owner: RowId, task: &Task) -> Vec<u8> {
    let (priority_level, key, takes_permit) =
        (i64::from(task.priority_level()), &*task.priority.fairness_key, i64::from(task.takes_permit));
    pack(&in_queue(&task.queue, row![priority_level, key, takes_permit, task.ready_at, owner, task.id]))
}

/// Shortens a long value. The result keeps its order among short values, and differs from that of any other
/// long value.
pub fn clip(bytes: &[u8]) -> Vec<u8> {
    if bytes.len() <= CLIP_BYTES {
        bytes.to_vec()
    } else {
        [&bytes[..CLIP_BYTES], &[1], &hash(bytes)].concat()
    }
}

pub fn index_entry(namespace: NamespaceKey, kind: Kind, (name, value, at): &IndexEntry) -> Vec<u8> {
    [pack(&row![namespace, kind, clip(name), clip(value)].0), position(*at)].concat()
}

/// Eight bytes that sort as the number does.
pub fn fixed(number: i64) -> [u8; 8] {
    (number ^ i64::MIN).to_be_bytes()
}

pub fn position(at: Position) -> Vec<u8> {
    [at.closed_us, at.started_us, at.row_id].map(fixed).concat()
}

/// From the last bytes of an index entry.
pub fn position_of(index_entry: &[u8]) -> Position {
    let (numbers, _) = index_entry[index_entry.len() - POSITION_BYTES..].as_chunks::<8>();
    let [closed_us, started_us, row_id] =
        [0, 1, 2].map(|index| i64::from_be_bytes(numbers[index]) ^ i64::MIN);
    Position { closed_us, started_us, row_id }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_sort_as_their_columns_and_give_them_back() {
        let texts: [&[u8]; 7] = [b"", b"\0", b"\0\0", b"\0\x01", b"\x01", b"a", b"a\xff"];
        let numbers = [i64::MIN, -256, -1, 0, 1, 255, 256, i64::MAX];
        let rows =
            Vec::from_iter(texts.iter().flat_map(|text| numbers.map(|number| row![*text, number, "end"])));
        let ids = Vec::from_iter(rows.iter().map(|row| pack(&row.0)));
        assert!(ids.is_sorted_by(|a, b| a < b));
        assert_eq!(Vec::from_iter(ids.iter().map(|id| unpack(id))), rows);
    }
}
