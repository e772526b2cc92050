//! State that knows what the present step changed.
//!
//! That one fact gives patches, whose size follows the step and not the state; undo, so that a
//! refused call changes nothing; and the backlog, which is the difference between two states.
//!
//! Stored state is a protobuf message. Part `n` puts its values in field `2n`, and the keys that it
//! removed in field `2n + 1`. A later value replaces an earlier one. Each entity's `Stored` message in
//! `proto/outlast/` lists its parts.

use std::borrow::Borrow;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Deref, DerefMut};

use prost::encoding::{WireType, decode_key, decode_varint, encode_key, encode_varint, message};
use prost::{DecodeError, Message};

use crate::{Error, Result, State, Time};

/// One numbered piece of an entity's state. Its number is its place in the entity's list: add new parts at the end.
pub trait Part {
    fn is_changed(&self) -> bool;
    /// Ends the step, and writes the part to `out` as field `tag`.
    fn save(&mut self, tag: u32, extent: Extent, out: &mut Vec<u8>);
    fn load(&mut self, value: &[u8], is_removal: bool) -> Result<(), DecodeError>;
    fn undo(&mut self);
    /// Roughly how much memory the part takes.
    fn memory_bytes(&self) -> usize;
}

#[derive(Clone, Copy, PartialEq)]
pub enum Extent {
    Whole,
    /// Only what the step touched.
    Patch,
}

pub fn is_changed(parts: &[&mut dyn Part]) -> bool {
    parts.iter().any(|part| part.is_changed())
}

/// Roughly how much memory an encoded state takes once it is decoded.
pub fn decoded_bytes(encoded_bytes: usize) -> usize {
    // Small values take several times their encoded size. Past this size a state is mostly payloads.
    const SMALL_VALUES_BYTES: usize = 1 << 20;
    encoded_bytes + 3 * encoded_bytes.min(SMALL_VALUES_BYTES)
}

pub fn memory_bytes(parts: &[&mut dyn Part]) -> usize {
    parts.iter().map(|part| part.memory_bytes()).sum()
}

pub fn undo(parts: &mut [&mut dyn Part]) {
    for part in parts {
        part.undo();
    }
}

pub fn save(parts: &mut [&mut dyn Part], may_patch: bool) -> State {
    if may_patch { State::Patch(save_patch(parts)) } else { State::Whole(save_whole(parts)) }
}

pub fn save_whole(parts: &mut [&mut dyn Part]) -> Vec<u8> {
    encode(parts, Extent::Whole)
}

pub fn save_patch(parts: &mut [&mut dyn Part]) -> Vec<u8> {
    encode(parts, Extent::Patch)
}

fn encode(parts: &mut [&mut dyn Part], extent: Extent) -> Vec<u8> {
    let mut out = Vec::with_capacity(1024);
    for (part, number) in parts.iter_mut().zip(1..) {
        part.save(2 * number, extent, &mut out);
    }
    out
}

pub fn load(parts: &mut [&mut dyn Part], mut state: &[u8]) -> Result<()> {
    if state.is_empty() {
        return Err(Error::damaged("the state is missing"));
    }
    while !state.is_empty() {
        let (tag, _) = decode_key(&mut state).map_err(Error::damaged)?;
        let length = decode_varint(&mut state).map_err(Error::damaged)?;
        let value =
            state.split_off(..length as usize).ok_or_else(|| Error::damaged("a value is cut short"))?;
        let number = tag as usize / 2;
        let is_removal = tag % 2 == 1;
        let part = number.checked_sub(1).and_then(|index| parts.get_mut(index));
        let part = part.ok_or_else(|| Error::damaged("a part is unknown"))?;
        part.load(value, is_removal).map_err(Error::damaged)?;
    }
    Ok(())
}

/// A larger value is mostly payloads, which take no longer to encode than to copy.
const KEPT_ENCODED_BYTES_MAX: usize = 1024;
/// In a table of this many rows, most are saved again before they change, so they are kept encoded.
const KEPT_ENCODED_FROM_ROWS: usize = 4;

/// A small value, stored whole when it changes.
#[derive(Default)]
pub struct Tracked<T> {
    value: T,
    /// Set when the step first borrows the value mutably.
    before: Option<Box<T>>,
    /// The encoded size of the value, as it was last saved or loaded.
    bytes: usize,
    /// The field as it was last saved, if that save found it untouched. Such a value is likely to stay as it is.
    encoded: Option<Box<[u8]>>,
}

impl<T> Tracked<T> {
    /// The value when the step began.
    pub fn before(&self) -> &T {
        self.before.as_deref().unwrap_or(&self.value)
    }
}

impl<T> Deref for Tracked<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T: Clone> DerefMut for Tracked<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.before.get_or_insert_with(|| Box::new(self.value.clone()));
        &mut self.value
    }
}

impl<T: Message + Default + PartialEq> Part for Tracked<T> {
    fn is_changed(&self) -> bool {
        self.before.as_deref().is_some_and(|before| *before != self.value)
    }

    fn save(&mut self, tag: u32, extent: Extent, out: &mut Vec<u8>) {
        let was_touched = self.before.take().is_some();
        if !was_touched && extent == Extent::Patch {
            return;
        }
        if let Some(encoded) = self.encoded.as_ref().filter(|_| !was_touched) {
            return out.extend_from_slice(encoded);
        }
        let start = out.len();
        message::encode(tag, &self.value, out);
        self.bytes = out.len() - start;
        self.encoded = (!was_touched && self.bytes <= KEPT_ENCODED_BYTES_MAX).then(|| out[start..].into());
    }

    fn load(&mut self, value: &[u8], _is_removal: bool) -> Result<(), DecodeError> {
        self.value = T::decode(value)?;
        self.bytes = value.len();
        self.encoded = None;
        Ok(())
    }

    fn undo(&mut self) {
        if let Some(before) = self.before.take() {
            self.value = *before;
        }
    }

    fn memory_bytes(&self) -> usize {
        decoded_bytes(self.bytes) + self.encoded.as_ref().map_or(0, |encoded| encoded.len())
    }
}

pub trait Row: Message + Default + Clone + PartialEq {
    type Key: Message + Default + Clone + Ord;

    fn key(&self) -> Self::Key;

    /// A second way to find the row. It must not change.
    fn name(&self) -> Option<&str> {
        None
    }

    fn deadline(&self) -> Option<Time> {
        None
    }
}

/// A row with its encoded size, which takes nearly as long to work out as the row does to encode.
struct Measured<R> {
    row: Box<R>,
    bytes: usize,
    /// The row as it was last saved, if that was worth keeping and the row has not been edited since.
    encoded: Option<Box<[u8]>>,
}

impl<R: Row> Measured<R> {
    fn encode(&mut self, tag: u32, may_keep: bool, out: &mut Vec<u8>) {
        encode_key(tag, WireType::LengthDelimited, out);
        encode_varint(self.bytes as u64, out);
        if let Some(encoded) = &self.encoded {
            return out.extend_from_slice(encoded);
        }
        let start = out.len();
        self.row.encode_raw(out);
        assert_eq!(out.len() - start, self.bytes, "a row has changed since it was measured");
        self.encoded = (may_keep && self.bytes <= KEPT_ENCODED_BYTES_MAX).then(|| out[start..].into());
    }
}

/// A collection that may grow large. No operation but iteration costs more than its logarithm.
pub struct Table<R: Row> {
    rows: BTreeMap<R::Key, Measured<R>>,
    names: BTreeSet<(String, R::Key)>,
    deadlines: BTreeSet<(Time, R::Key)>,
    bytes: usize,
    /// Each row that the step has touched, as it was. `None` stands for a row that did not exist.
    before: BTreeMap<R::Key, Option<Box<R>>>,
}

impl<R: Row> Default for Table<R> {
    fn default() -> Self {
        Self {
            rows: BTreeMap::new(),
            names: BTreeSet::new(),
            deadlines: BTreeSet::new(),
            bytes: 0,
            before: BTreeMap::new(),
        }
    }
}

impl<R: Row> Table<R> {
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    /// The encoded size of all rows.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &R> {
        self.rows.values().map(|measured| &*measured.row)
    }

    pub fn keys(&self) -> Vec<R::Key> {
        self.rows.keys().cloned().collect()
    }

    pub fn get<Q: Ord + ?Sized>(&self, key: &Q) -> Option<&R>
    where
        R::Key: Borrow<Q>,
    {
        self.rows.get(key).map(|measured| &*measured.row)
    }

    pub fn named(&self, name: &str) -> Option<&R> {
        let (found, key) = self.names.range((name.to_owned(), R::Key::default())..).next()?;
        self.get(key).filter(|_| found == name)
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.deadlines.first().map(|(deadline, _)| *deadline)
    }

    /// The row whose deadline is next.
    pub fn next_due(&self) -> Option<&R> {
        self.get(&self.deadlines.first()?.1)
    }

    /// The rows that the step touched, as they were and as they are.
    pub fn changes(&self) -> impl Iterator<Item = (Option<&R>, Option<&R>)> {
        self.before.iter().map(|(key, before)| (before.as_deref(), self.get(key)))
    }

    pub fn insert(&mut self, row: R) {
        let key = row.key();
        let old = self.take(&key);
        self.before.entry(key).or_insert(old);
        self.put(Box::new(row));
    }

    pub fn remove(&mut self, key: &R::Key) {
        if let Some(old) = self.take(key) {
            self.before.entry(key.clone()).or_insert(Some(old));
        }
    }

    pub fn clear(&mut self) {
        for key in self.keys() {
            self.remove(&key);
        }
    }

    pub fn edit<T>(&mut self, key: &R::Key, edit: impl FnOnce(&mut R) -> T) -> Option<T> {
        let Measured { row, bytes, encoded } = self.rows.get_mut(key)?;
        *encoded = None;
        self.before.entry(key.clone()).or_insert_with(|| Some(row.clone()));
        let old_deadline = row.deadline();
        let result = edit(row);
        // Not in a release build, where copying a key would cost an allocation.
        debug_assert!(row.key() == *key, "an edit changed the key of a row");
        let new_deadline = row.deadline();
        if new_deadline != old_deadline {
            if let Some(deadline) = old_deadline {
                self.deadlines.remove(&(deadline, key.clone()));
            }
            self.deadlines.extend(new_deadline.map(|deadline| (deadline, key.clone())));
        }
        self.bytes -= *bytes;
        *bytes = row.encoded_len();
        self.bytes += *bytes;
        Some(result)
    }

    fn put(&mut self, row: Box<R>) {
        if let Some(name) = row.name() {
            self.names.insert((name.to_owned(), row.key()));
        }
        if let Some(deadline) = row.deadline() {
            self.deadlines.insert((deadline, row.key()));
        }
        let bytes = row.encoded_len();
        self.bytes += bytes;
        self.rows.insert(row.key(), Measured { row, bytes, encoded: None });
    }

    fn take(&mut self, key: &R::Key) -> Option<Box<R>> {
        let Measured { row, bytes, .. } = self.rows.remove(key)?;
        if let Some(name) = row.name() {
            self.names.remove(&(name.to_owned(), key.clone()));
        }
        if let Some(deadline) = row.deadline() {
            self.deadlines.remove(&(deadline, key.clone()));
        }
        self.bytes -= bytes;
        Some(row)
    }
}

impl<R: Row> Part for Table<R> {
    fn is_changed(&self) -> bool {
        !self.before.is_empty() && self.changes().any(|(before, after)| before != after)
    }

    fn save(&mut self, tag: u32, extent: Extent, out: &mut Vec<u8>) {
        // Most of an entity's tables are never used.
        if self.is_empty() && self.before.is_empty() {
            return;
        }
        let touched = std::mem::take(&mut self.before);
        if self.is_empty() {
            // An emptied tree would keep its last node allocated.
            *self = Self::default();
        }
        let may_keep = self.len() >= KEPT_ENCODED_FROM_ROWS;
        if extent == Extent::Whole {
            for row in self.rows.values_mut() {
                row.encode(tag, may_keep, out);
            }
            return;
        }
        for key in touched.keys() {
            match self.rows.get_mut(key) {
                Some(row) => row.encode(tag, may_keep, out),
                None => message::encode(tag + 1, key, out),
            }
        }
    }

    fn load(&mut self, value: &[u8], is_removal: bool) -> Result<(), DecodeError> {
        if is_removal {
            self.take(&R::Key::decode(value)?);
        } else {
            let row = R::decode(value)?;
            self.take(&row.key());
            self.put(Box::new(row));
        }
        Ok(())
    }

    fn undo(&mut self) {
        if self.before.is_empty() {
            return;
        }
        for (key, before) in std::mem::take(&mut self.before) {
            self.take(&key);
            if let Some(row) = before {
                self.put(row);
            }
        }
    }

    fn memory_bytes(&self) -> usize {
        let kept_bytes_max = self.bytes.min(self.len() * KEPT_ENCODED_BYTES_MAX);
        decoded_bytes(self.bytes) + kept_bytes_max
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::schema::run::{Sticky, Timer};

    #[derive(Default)]
    struct Parts(Tracked<Sticky>, Table<Timer>);

    impl Parts {
        fn all(&mut self) -> [&mut dyn Part; 2] {
            [&mut self.0, &mut self.1]
        }
    }

    #[test]
    fn what_is_saved_is_what_the_parts_hold_whatever_they_have_kept_encoded() {
        let (mut parts, mut stored) = (Parts::default(), Vec::new());
        for step in 0..600 {
            let (id, fire_at) = (step * 7 % 11, Time { micros: step * 7919 % 1000 });
            let key = crate::EventId(id);
            match step % 5 {
                0 | 1 => parts.1.insert(Timer { started_event_id: id, id: id.to_string(), fire_at }),
                2 => _ = parts.1.edit(&key, |timer| timer.fire_at = fire_at),
                3 => parts.0.queue = "q".repeat(step as usize * 3),
                _ => parts.1.remove(&key),
            }
            if step % 7 == 6 {
                undo(&mut parts.all());
            } else if step % 3 == 0 {
                stored = save_whole(&mut parts.all());
            } else {
                stored.extend(save_patch(&mut parts.all()));
            }
            let mut loaded = Parts::default();
            load(&mut loaded.all(), &stored).unwrap();
            assert_eq!(*loaded.0, *parts.0);
            assert!(loaded.1.iter().eq(parts.1.iter()), "step {step}");
            assert_eq!(loaded.1.bytes(), parts.1.bytes());
            assert_eq!(parts.1.next_deadline(), parts.1.iter().map(|timer| timer.fire_at).min());
        }
    }
}
