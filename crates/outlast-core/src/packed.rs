//! A table that only grows, such as the ids of a run's signals, held in little more memory than its ids need.
//!
//! A run may have thousands of such rows, and asks of them only whether an id is among them. As rows of a [`Table`] they
//! would crowd other runs out of the cache, and take long to load. So whenever the state is saved whole, the rows that
//! are settled move into one sorted string of bytes, which is stored and loaded as it is.
//!
//! That string has two fields for each row, each after its length as a varint: the key, and the row's message without its
//! id. A key is the 16 bytes of a UUID, if the id is one as SDKs write them. Otherwise it is the id, after as many bytes
//! of 255 as make it longer than that. The rows are in order of key.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::marker::PhantomData;

use prost::DecodeError;
use prost::encoding::{self, decode_varint, encode_varint};
use uuid::Uuid;

use crate::state::{Extent, Part, Row, Table};

const UUID_BYTES: usize = 16;
/// No UTF-8 has this byte.
const PADDING: u8 = 0xff;
/// A search finds its block by halving, and then reads the block's rows in turn.
const BLOCK_ROWS: usize = 16;

pub trait PackableRow: Row<Key = String> {
    fn id_mut(&mut self) -> &mut String;

    /// Whether the row is not expected to change again.
    fn is_settled(&self) -> bool {
        true
    }
}

/// Its two fields are parts of the state. A recent row hides a packed one with the same id.
#[derive(Default)]
pub struct PackedTable<R: PackableRow> {
    pub recent: Table<R>,
    pub packed: Packed<R>,
}

impl<R: PackableRow> PackedTable<R> {
    /// A settled row that has changed after all counts twice, until it is packed again.
    pub fn len(&self) -> usize {
        self.recent.len() + self.packed.len
    }

    pub fn contains(&self, id: &str) -> bool {
        self.recent.get(id).is_some() || self.packed.find(id).is_some()
    }

    pub fn get(&self, id: &str) -> Option<R> {
        self.recent.get(id).cloned().or_else(|| Some(unpack(id.to_owned(), self.packed.find(id)?)))
    }

    pub fn insert(&mut self, row: R) {
        self.recent.insert(row);
    }

    /// In order of id.
    pub fn rows(&self) -> impl Iterator<Item = R> + use<R> {
        let packed = entries(&self.packed.bytes).map(|(key, message)| unpack::<R>(id_of(key), message));
        let rows = packed.chain(self.recent.iter().cloned());
        BTreeMap::from_iter(rows.map(|row| (row.key(), row))).into_values()
    }

    /// Must be followed by a save of the whole state, since no patch shows it and it cannot be undone.
    pub fn pack(&mut self) {
        let mut added = BTreeMap::new();
        for mut row in self.recent.iter().filter(|row| row.is_settled()).cloned().collect::<Vec<_>>() {
            let id = std::mem::take(row.id_mut());
            added.insert(key_of(&id).into_owned(), row.encode_to_vec());
            self.recent.remove(&id);
        }
        if !added.is_empty() {
            self.packed = self.packed.with(&added);
        }
    }
}

#[derive(Default)]
pub struct Packed<R> {
    bytes: Box<[u8]>,
    /// Where in `bytes` each block begins.
    blocks: Box<[usize]>,
    len: usize,
    row: PhantomData<R>,
}

impl<R> Packed<R> {
    fn new(bytes: Box<[u8]>) -> Self {
        let (mut blocks, mut len, mut rest) = (Vec::new(), 0, &bytes[..]);
        let mut start = 0;
        while take_entry(&mut rest).is_some() {
            if len % BLOCK_ROWS == 0 {
                blocks.push(start);
            }
            len += 1;
            start = bytes.len() - rest.len();
        }
        Self { bytes, blocks: blocks.into(), len, row: PhantomData }
    }

    /// Gives the row's message.
    fn find(&self, id: &str) -> Option<&[u8]> {
        if self.len == 0 {
            return None;
        }
        let wanted = key_of(id);
        let from = |start: &usize| entries(&self.bytes[*start..]);
        let later =
            self.blocks.partition_point(|start| from(start).next().is_some_and(|(key, _)| *key <= *wanted));
        let mut block = from(self.blocks[..later].last()?).take(BLOCK_ROWS);
        block.find(|(key, _)| **key == *wanted).map(|(_, message)| message)
    }

    /// `added` has messages by key.
    fn with(&self, added: &BTreeMap<Vec<u8>, Vec<u8>>) -> Self {
        let mut bytes = Vec::with_capacity(self.bytes.len() + added.len() * 2 * UUID_BYTES);
        let mut put = |(key, message): (&[u8], &[u8])| {
            for field in [key, message] {
                encode_varint(field.len() as u64, &mut bytes);
                bytes.extend_from_slice(field);
            }
        };
        let mut old = entries(&self.bytes).peekable();
        for (key, message) in added {
            while let Some(earlier) = old.next_if(|(old_key, _)| **old_key < **key) {
                put(earlier);
            }
            old.next_if(|(replaced_key, _)| **replaced_key == **key);
            put((key, message));
        }
        old.for_each(put);
        Self::new(bytes.into())
    }
}

/// It changes only by [`PackedTable::pack`].
impl<R: PackableRow> Part for Packed<R> {
    fn is_changed(&self) -> bool {
        false
    }

    fn save(&mut self, tag: u32, extent: Extent, out: &mut Vec<u8>) {
        if extent == Extent::Whole && self.len > 0 {
            encoding::encode_key(tag, encoding::WireType::LengthDelimited, out);
            encode_varint(self.bytes.len() as u64, out);
            out.extend_from_slice(&self.bytes);
        }
    }

    fn load(&mut self, value: &[u8], _is_removal: bool) -> Result<(), DecodeError> {
        for (_, message) in entries(value).filter(|(_, message)| !message.is_empty()) {
            R::decode(message)?;
        }
        *self = Self::new(value.into());
        Ok(())
    }

    fn undo(&mut self) {}

    fn memory_bytes(&self) -> usize {
        self.bytes.len() + size_of_val(&*self.blocks)
    }
}

/// Each key, with its message.
fn entries(mut bytes: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    std::iter::from_fn(move || take_entry(&mut bytes))
}

fn take_entry<'a>(bytes: &mut &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
    let mut field = || {
        let length = decode_varint(bytes).ok()?;
        bytes.split_off(..length as usize)
    };
    Some((field()?, field()?))
}

fn key_of(id: &str) -> Cow<'_, [u8]> {
    let is_written_as_id = |uuid: &Uuid| uuid.hyphenated().encode_lower(&mut Uuid::encode_buffer()) == id;
    match Uuid::try_parse(id).ok().filter(is_written_as_id) {
        Some(uuid) => Cow::Owned(uuid.into_bytes().into()),
        None if id.len() > UUID_BYTES => Cow::Borrowed(id.as_bytes()),
        None => Cow::Owned([&[PADDING; UUID_BYTES + 1][id.len()..], id.as_bytes()].concat()),
    }
}

fn id_of(key: &[u8]) -> String {
    let padding = key.iter().take_while(|byte| **byte == PADDING).count();
    match Uuid::from_slice(key) {
        Ok(uuid) => uuid.to_string(),
        Err(_) => String::from_utf8_lossy(&key[padding..]).into_owned(),
    }
}

fn unpack<R: PackableRow>(id: String, message: &[u8]) -> R {
    let mut row = R::decode(message).expect("the message was checked when it was loaded");
    *row.id_mut() = id;
    row
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::schema::run::{SignalRequest, Update};
    use crate::state;

    fn parts<R: PackableRow>(table: &mut PackedTable<R>) -> [&mut dyn Part; 2] {
        [&mut table.recent, &mut table.packed]
    }

    fn uuid(number: usize) -> Uuid {
        Uuid::new_v5(&Uuid::NAMESPACE_OID, &number.to_le_bytes())
    }

    /// Among them are ids that a careless key would take for one another.
    fn ids() -> Vec<String> {
        let of_number = |number| {
            let uuid = uuid(number);
            let others = [uuid.to_string().to_uppercase(), uuid.simple().to_string(), "x".repeat(number)];
            others.into_iter().chain([uuid.to_string(), format!("{number:016}"), format!("é\0{number}")])
        };
        let lookalikes = [Uuid::from_bytes(*b"0000000000000001"), Uuid::max(), Uuid::nil()];
        (0..140).flat_map(of_number).chain(lookalikes.map(String::from)).collect()
    }

    #[test]
    fn it_holds_what_a_map_does_through_packing_loading_and_undoing() {
        let (ids, mut stored) = (ids(), Vec::new());
        let (mut table, mut expected) = (PackedTable::default(), BTreeMap::new());
        for step in 0..3 * ids.len() {
            let id = &ids[step * 37 % ids.len()];
            assert_eq!(table.get(id).as_ref(), expected.get(id), "{id:?}");
            assert_eq!(table.contains(id), expected.contains_key(id), "{id:?}");
            let completed_event_id = step as i64 % 5;
            let row = Update { id: id.clone(), completed_event_id, ..Update::default() };
            table.insert(row.clone());
            if step % 7 == 6 {
                state::undo(&mut parts(&mut table));
                continue;
            }
            expected.insert(id.clone(), row);
            if step % 50 == 0 {
                table.pack();
                stored = state::save_whole(&mut parts(&mut table));
            } else {
                stored.extend(state::save_patch(&mut parts(&mut table)));
            }
            if step % 120 == 0 {
                table = PackedTable::default();
                state::load(&mut parts(&mut table), &stored).unwrap();
                assert!(table.rows().eq(expected.values().cloned()));
                assert!(step > ids.len() || table.len() == expected.len());
            }
        }
    }

    #[test]
    fn a_uuid_takes_under_twenty_bytes() {
        let mut table = PackedTable::default();
        for number in 0..1000 {
            table.insert(SignalRequest { id: uuid(number).into() });
        }
        table.pack();
        assert!(state::save_whole(&mut parts(&mut table)).len() < 20 * 1000);
        assert!(state::memory_bytes(&parts(&mut table)) < 20 * 1000);
    }

    #[test]
    fn the_stored_form_stays_the_same() {
        let mut table = PackedTable::default();
        table.insert(Update { id: "0123456789abcdef".into(), completed_event_id: 7, ..Update::default() });
        table.insert(Update { id: Uuid::from_u128(1).into(), completed_event_id: 9, ..Update::default() });
        table.pack();
        let uuid = b"\x10\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x01\x02\x18\x09";
        assert_eq!(*table.packed.bytes, [&uuid[..], b"\x11\xff0123456789abcdef\x02\x18\x07"].concat());
    }
}
