//! Stretches of history in encoded form. Joined end to end, they are a valid `History` message.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::Bytes;
use outlast_proto::api::{History, HistoryEvent};
use prost::Message;
use prost::encoding::{
    WireType, decode_varint, encode_key, encode_varint, encoded_len_varint, key_len, message,
};

use crate::{Error, EventId, Result, RowId};

/// Events with consecutive ids.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Events {
    pub ids: Range<EventId>,
    pub bytes: Bytes,
}

impl Events {
    pub fn decode(&self) -> Result<Vec<HistoryEvent>> {
        Ok(History::decode(self.bytes.clone()).map_err(Error::damaged)?.events)
    }

    /// Decodes one at a time: a decoded event takes ten times the memory of a small encoded one.
    pub fn decode_each(&self) -> impl Iterator<Item = Result<HistoryEvent>> {
        decode_each(&self.bytes)
    }

    /// Those of the events that are in `ids`.
    pub fn slice(&self, ids: Range<EventId>) -> Result<Events> {
        let start = ids.start.clamp(self.ids.start, self.ids.end);
        let end = ids.end.clamp(start, self.ids.end);
        let from = length_of_first(&self.bytes, start - self.ids.start)?;
        let length = length_of_first(&self.bytes[from..], end - start)?;
        Ok(Events { ids: start..end, bytes: self.bytes.slice(from..from + length) })
    }
}

/// The encoded size of the first `count` events.
fn length_of_first(bytes: &[u8], count: i64) -> Result<usize> {
    let cut_short = || Error::damaged("a batch of events is cut short");
    let mut rest = bytes;
    for _ in 0..count {
        // Each event follows a key of one byte, and its length.
        rest.split_off_first().ok_or_else(cut_short)?;
        let length = decode_varint(&mut rest).map_err(Error::damaged)?;
        rest.split_off(..length as usize).ok_or_else(cut_short)?;
    }
    Ok(bytes.len() - rest.len())
}

pub(crate) fn decode_each(mut bytes: &[u8]) -> impl Iterator<Item = Result<HistoryEvent>> {
    std::iter::from_fn(move || {
        bytes.split_off_first()?;
        Some(HistoryEvent::decode_length_delimited(&mut bytes).map_err(Error::damaged))
    })
}

pub(crate) fn encode(event: &HistoryEvent, out: &mut Vec<u8>) {
    message::encode(1, event, out);
}

/// Events with consecutive ids, in the pieces in which they were found. A response can take those without joining them.
#[derive(Clone, Debug, Default)]
pub struct EventPage {
    pub ids: Range<EventId>,
    pub pieces: Vec<Bytes>,
}

impl EventPage {
    /// Copies nothing if there is one piece.
    pub fn joined(mut self) -> Events {
        let bytes = if self.pieces.len() == 1 { self.pieces.remove(0) } else { self.pieces.concat().into() };
        Events { ids: self.ids, bytes }
    }
}

/// A stretch of one run's history: first what must be read from the store, then what was at hand.
#[derive(Clone, Debug, Default)]
pub struct HistorySlice {
    pub row_id: RowId,
    pub stored: Range<EventId>,
    pub cached: EventPage,
}

/// The newest events of a run: those that this step wrote, and those that its tasks will need.
#[derive(Default)]
pub(crate) struct EventCache {
    /// Each on its own, so that a large one is shared with the store and with readers, not copied.
    events: VecDeque<Bytes>,
    bytes: usize,
    /// How many of `events` are from earlier steps.
    saved: usize,
}

/// A read of a few events fetches whole batches, so batches stay small.
const BATCH_BYTES: usize = 16 << 10;
const EVENT_CACHE_BYTES_MAX: usize = 512 << 10;

impl EventCache {
    /// Returns the size of the event.
    pub fn push(&mut self, event: &HistoryEvent) -> usize {
        let length = event.encoded_len();
        let bytes = key_len(1) + encoded_len_varint(length as u64) + length;
        let mut encoded = Vec::with_capacity(bytes);
        encode_key(1, WireType::LengthDelimited, &mut encoded);
        encode_varint(length as u64, &mut encoded);
        event.encode_raw(&mut encoded);
        self.events.push_back(encoded.into());
        self.bytes += bytes;
        bytes
    }

    /// The events at `indexes`, with the small ones joined.
    fn batches(&self, mut indexes: Range<usize>, next_id: EventId) -> impl Iterator<Item = Events> {
        let first_id = next_id - self.events.len() as i64;
        std::iter::from_fn(move || {
            let start = indexes.next()?;
            let mut length = self.events[start].len();
            while !indexes.is_empty() && length + self.events[indexes.start].len() <= BATCH_BYTES {
                length += self.events[indexes.start].len();
                indexes.start += 1;
            }
            let end = indexes.start;
            let bytes = if end - start == 1 {
                self.events[start].clone()
            } else {
                let mut joined = Vec::with_capacity(length);
                for event in self.events.range(start..end) {
                    joined.extend_from_slice(event);
                }
                joined.into()
            };
            Some(Events { ids: first_id + start as i64..first_id + end as i64, bytes })
        })
    }

    pub fn history_slice(&self, row_id: RowId, ids: Range<EventId>, next_id: EventId) -> HistorySlice {
        let first_id = next_id - self.events.len() as i64;
        let end = ids.end.min(next_id);
        let start = ids.start.min(end);
        let cached_ids = start.max(first_id)..end.max(first_id);
        let indexes = (cached_ids.start - first_id) as usize..(cached_ids.end - first_id) as usize;
        let pieces = self.batches(indexes, next_id).map(|batch| batch.bytes).collect();
        HistorySlice {
            row_id,
            stored: start..first_id.clamp(start, end),
            cached: EventPage { ids: cached_ids, pieces },
        }
    }

    /// Returns the step's events in batches. Forgets those before `keep_from`, and the oldest if the cache is full.
    pub fn save(&mut self, keep_from: EventId, next_id: EventId) -> Vec<Events> {
        let batches = self.batches(self.saved..self.events.len(), next_id).collect();
        let needed = (next_id - keep_from).max(0) as usize;
        while self.events.len() > needed || self.bytes > EVENT_CACHE_BYTES_MAX {
            self.bytes -= self.events.pop_front().expect("the cache is not empty").len();
        }
        self.saved = self.events.len();
        if self.events.capacity() > 8 * (self.saved + 2) {
            self.events.shrink_to_fit();
        }
        batches
    }

    pub fn undo(&mut self) {
        self.bytes -= self.events.drain(self.saved..).map(|event| event.len()).sum::<usize>();
    }

    pub fn bytes_held(&self) -> usize {
        self.bytes + self.events.capacity() * size_of::<Bytes>()
    }
}
