//! Reads history slices: their stored events from the store, and the rest from the event cache.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use outlast_core::{Error, Events, HistorySlice, Result};
use outlast_proto::api::HistoryEvent;
use outlast_store::Store;

/// About how much history goes into one response.
pub const PAGE_BYTES: usize = 1 << 20;
/// Small, so that other calls get to run between the pages of a long read.
const SCAN_PAGE_BYTES: usize = 64 << 10;

pub struct Histories {
    store: Arc<Store>,
}

impl Histories {
    pub(super) fn new(store: &Arc<Store>) -> Self {
        Self { store: store.clone() }
    }

    /// The events of `slice`, or as many of the first as come to about `bytes_max`.
    pub async fn read(&self, slice: &HistorySlice, bytes_max: usize) -> Result<Events> {
        let HistorySlice { row_id, stored, cached } = slice;
        if stored.is_empty() {
            return Ok(cached.clone());
        }
        let mut bytes = BytesMut::new();
        let mut end = stored.start;
        for batch in self.store.events(*row_id, stored.clone(), bytes_max).await? {
            if batch.ids.start > end {
                return Err(Error::damaged(format!("event {end} is missing")));
            }
            let part = batch.slice(end..stored.end)?;
            bytes.extend_from_slice(&part.bytes);
            end = part.ids.end;
        }
        if end == stored.start {
            return Err(Error::not_found("the workflow's history has been deleted"));
        }
        if end == cached.ids.start {
            bytes.extend_from_slice(&cached.bytes);
            end = cached.ids.end;
        }
        Ok(Events { ids: stored.start..end, bytes: bytes.freeze() })
    }

    /// The one event of `slice`.
    pub async fn read_event(&self, slice: &HistorySlice) -> Result<HistoryEvent> {
        let mut events = self.read(slice, 0).await?.decode()?;
        events.pop().ok_or_else(|| Error::damaged("an event is missing"))
    }

    /// Gives `take` every event of `slice`, in order.
    pub async fn read_each(&self, mut slice: HistorySlice, mut take: impl FnMut(HistoryEvent)) -> Result<()> {
        loop {
            let page = self.read(&slice, SCAN_PAGE_BYTES).await?;
            for event in page.decode_each() {
                take(event?);
            }
            if page.ids.end >= slice.stored.end {
                return Ok(());
            }
            slice.stored.start = page.ids.end;
        }
    }
}

/// Both are encoded events. Copies nothing if there are no `more`.
pub fn join_events(events: Bytes, more: &[u8]) -> Bytes {
    if more.is_empty() { events } else { [&events, more].concat().into() }
}
