//! Stretches of history in encoded form. Joined end to end, they are a valid `History` message.

use std::ops::Range;

use bytes::Bytes;
use outlast_proto::api::{History, HistoryEvent};
use prost::Message;
use prost::encoding::{decode_varint, message};

use crate::{Error, Key, Result};

/// Events with consecutive ids.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Events {
    pub ids: Range<i64>,
    pub bytes: Bytes,
}

impl Events {
    pub fn decode(&self) -> Result<Vec<HistoryEvent>> {
        Ok(History::decode(self.bytes.clone()).map_err(Error::damaged)?.events)
    }

    /// Those of the events that are in `ids`.
    pub fn slice(&self, ids: Range<i64>) -> Result<Events> {
        let start = ids.start.clamp(self.ids.start, self.ids.end);
        let end = ids.end.clamp(start, self.ids.end);
        let from = skip(&self.bytes, start - self.ids.start)?;
        let length = skip(&self.bytes[from..], end - start)?;
        Ok(Events { ids: start..end, bytes: self.bytes.slice(from..from + length) })
    }
}

/// The length of the first `count` events.
fn skip(bytes: &[u8], count: i64) -> Result<usize> {
    let cut_short = || Error::damaged("a batch of events is cut short");
    let mut rest = bytes;
    for _ in 0..count {
        rest.split_off_first().ok_or_else(cut_short)?;
        let length = decode_varint(&mut rest).map_err(Error::damaged)?;
        rest.split_off(..length as usize).ok_or_else(cut_short)?;
    }
    Ok(bytes.len() - rest.len())
}

pub(crate) fn encode(event: &HistoryEvent, out: &mut Vec<u8>) {
    message::encode(1, event, out);
}

/// A stretch of one run's history: first what must be read from the store, then what was at hand.
#[derive(Clone, Debug, Default)]
pub struct Excerpt {
    pub key: Key,
    pub stored: Range<i64>,
    pub cached: Events,
}

/// The newest events of a run: those that this step wrote, and those that the next task will need.
#[derive(Default)]
pub(crate) struct Tail {
    bytes: Vec<u8>,
    /// Where each event ends in `bytes`.
    ends: Vec<usize>,
    saved: usize,
}

/// A read of a few events fetches whole batches, so batches stay small.
const BATCH_BYTES: usize = 128 << 10;
const TAIL_BYTES_MAX: usize = 512 << 10;

impl Tail {
    /// Returns the size of the event.
    pub fn push(&mut self, event: &HistoryEvent) -> usize {
        let before = self.bytes.len();
        encode(event, &mut self.bytes);
        self.ends.push(self.bytes.len());
        self.bytes.len() - before
    }

    fn offset(&self, index: usize) -> usize {
        index.checked_sub(1).map_or(0, |previous| self.ends[previous])
    }

    fn copy(&self, indexes: Range<usize>, next_id: i64) -> Events {
        let first_id = next_id - self.ends.len() as i64;
        let bytes = Bytes::copy_from_slice(&self.bytes[self.offset(indexes.start)..self.offset(indexes.end)]);
        Events { ids: first_id + indexes.start as i64..first_id + indexes.end as i64, bytes }
    }

    pub fn excerpt(&self, key: Key, ids: Range<i64>, next_id: i64) -> Excerpt {
        let first_id = next_id - self.ends.len() as i64;
        let end = ids.end.min(next_id);
        let start = ids.start.min(end);
        let index = |id: i64| (id - first_id).max(0) as usize;
        Excerpt {
            key,
            stored: start..first_id.clamp(start, end),
            cached: self.copy(index(start)..index(end), next_id),
        }
    }

    /// Returns the step's events in batches, and forgets those before `keep_from`.
    pub fn save(&mut self, keep_from: i64, next_id: i64) -> Vec<Events> {
        let (mut batches, count) = (Vec::new(), self.ends.len());
        while self.saved < count {
            let limit = self.offset(self.saved) + BATCH_BYTES;
            let end = self.ends.partition_point(|&end| end <= limit).max(self.saved + 1);
            batches.push(self.copy(self.saved..end, next_id));
            self.saved = end;
        }
        let mut forget = count.saturating_sub((next_id - keep_from).max(0) as usize);
        if self.bytes.len() - self.offset(forget) > TAIL_BYTES_MAX {
            forget = count;
        }
        if forget > 0 {
            let cut = self.offset(forget);
            self.bytes = self.bytes.split_off(cut);
            self.ends = self.ends[forget..].iter().map(|end| end - cut).collect();
            self.saved = self.ends.len();
        }
        batches
    }

    pub fn undo(&mut self) {
        self.bytes.truncate(self.offset(self.saved));
        self.ends.truncate(self.saved);
    }

    pub fn bytes_held(&self) -> usize {
        self.bytes.capacity()
    }
}
