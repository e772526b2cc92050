//! Row ids for new entities. They are reserved ahead, since a step cannot wait for the store.

use std::ops::Range;
use std::sync::Arc;

use outlast_core::{Result, RowId};
use outlast_store::Store;
use parking_lot::Mutex;

/// Enough for every thread that may be between `top_up` and `take`.
const SPARE_MIN: i64 = 1024;

pub struct RowIds {
    store: Arc<Store>,
    free: Mutex<Range<i64>>,
    reserving: tokio::sync::Mutex<()>,
}

impl RowIds {
    pub(super) fn new(store: &Arc<Store>) -> Self {
        Self { store: store.clone(), free: Mutex::default(), reserving: tokio::sync::Mutex::default() }
    }

    fn are_low(&self) -> bool {
        let free = self.free.lock();
        free.end - free.start < SPARE_MIN
    }

    pub async fn top_up(&self) -> Result<()> {
        if self.are_low() {
            let _alone = self.reserving.lock().await;
            if self.are_low() {
                let reserved = self.store.reserve_row_ids().await?;
                *self.free.lock() = reserved;
            }
        }
        Ok(())
    }

    /// No step may be under way.
    pub fn discard(&self) {
        *self.free.lock() = Range::default();
    }

    pub fn take(&self) -> RowId {
        RowId(self.free.lock().next().expect("the row ids were topped up"))
    }
}
