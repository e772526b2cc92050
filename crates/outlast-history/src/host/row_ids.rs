//! Keys for new entities. They are reserved ahead, since a step cannot wait for the store.

use std::ops::Range;

use outlast_core::{Result, RowId};
use outlast_store::Store;
use parking_lot::Mutex;

/// One for each thread that may be between `top_up` and `take`.
const SPARE_MIN: i64 = 1024;

#[derive(Default)]
pub struct RowIds {
    free: Mutex<Range<i64>>,
    reserving: tokio::sync::Mutex<()>,
}

impl RowIds {
    fn are_low(&self) -> bool {
        let free = self.free.lock();
        free.end - free.start < SPARE_MIN
    }

    pub async fn top_up(&self, store: &dyn Store) -> Result<()> {
        if self.are_low() {
            let _alone = self.reserving.lock().await;
            if self.are_low() {
                let reserved = store.reserve_row_ids().await?;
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
        RowId(self.free.lock().next().expect("the keys were topped up"))
    }
}
