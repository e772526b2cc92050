//! When a long poll ends.

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

#[derive(Clone)]
pub struct Until {
    pub at: Instant,
    /// Ends the poll sooner, because a node that carries the call is shutting down.
    pub hurry: CancellationToken,
}

impl Until {
    pub fn has_passed(&self) -> bool {
        self.at <= Instant::now() || self.hurry.is_cancelled()
    }

    /// Gives nothing if the poll ends before `work` does.
    pub async fn run<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            done = work => Some(done),
            () = tokio::time::sleep_until(self.at) => None,
            () = self.hurry.cancelled() => None,
        }
    }
}
