//! The source of all that is not deterministic: time, randomness and new tasks.

mod time_skipping;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use outlast_core::Time;
pub use time_skipping::TimeSkippingClock;
pub(crate) use time_skipping::{StepObserver, WatchGuard};

#[async_trait]
pub trait World: Send + Sync {
    fn now(&self) -> Time;

    fn entropy(&self) -> u128;

    /// Only the world of a test has one.
    fn skipping_clock(&self) -> Option<&Arc<TimeSkippingClock>> {
        None
    }

    /// Returns once `now` has moved on by about `duration`.
    async fn sleep(&self, duration: Duration) {
        tokio::time::sleep(duration).await;
    }

    /// Every task of a node starts here, so that a simulated crash can end them all.
    fn spawn(&self, work: BoxFuture<'static, ()>) {
        tokio::spawn(work);
    }
}
