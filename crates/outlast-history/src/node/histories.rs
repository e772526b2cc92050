//! Reads history slices: their stored events from the store, and the rest from the event cache.

use std::sync::Arc;

use outlast_core::{Error, EventPage, Events, HistorySlice, Result};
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
        Ok(self.read_page(slice, bytes_max).await?.joined())
    }

    /// As [`Self::read`], with nothing copied.
    pub async fn read_page(&self, slice: &HistorySlice, bytes_max: usize) -> Result<EventPage> {
        let HistorySlice { row_id, stored, cached } = slice;
        if stored.is_empty() {
            return Ok(cached.clone());
        }
        let mut pieces = Vec::new();
        let mut end = stored.start;
        for batch in self.store.events(*row_id, stored.clone(), bytes_max).await? {
            if batch.ids.start > end {
                return Err(Error::damaged(format!("event {end} is missing")));
            }
            let part = batch.slice(end..stored.end)?;
            pieces.push(part.bytes);
            end = part.ids.end;
        }
        if end == stored.start {
            return Err(Error::not_found("the workflow's history has been deleted"));
        }
        if end == cached.ids.start {
            pieces.extend_from_slice(&cached.pieces);
            end = cached.ids.end;
        }
        Ok(EventPage { ids: stored.start..end, pieces })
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
