//! The task that sends one partition's reports, from when it begins to open until it has closed.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::time::{Instant, sleep, sleep_until};

use super::partition::Duty;
use super::{Partition, PartitionId};
use crate::Matching;

/// Keeps a partition that its root refuses from asking with each poll.
const REOPEN_PAUSE: Duration = Duration::from_secs(1);

impl<D: Send + 'static> Matching<D> {
    pub(crate) async fn run_reporter(self: Arc<Self>, id: PartitionId) {
        self.report_until_closed(&id).await;
        sleep(REOPEN_PAUSE).await;
        self.change_partition(&id, Partition::allow_opening);
    }

    /// A report is not dropped when the next is sent, since its order may be on the way.
    async fn report_until_closed(self: &Arc<Self>, id: &PartitionId) {
        let Some(peers) = self.peers() else { return };
        let mut orders = FuturesUnordered::new();
        while let Some(duty) = self.change_partition(id, |partition| partition.next_duty(Instant::now())) {
            match duty {
                Duty::Send(serial, report) => {
                    orders.push(peers.clone().report(id.clone(), report).map(move |order| (serial, order)));
                }
                Duty::Wait(until, woken) => tokio::select! {
                    biased;
                    Some((serial, order)) = orders.next() => {
                        self.change_partition(id, |partition| partition.obey(serial, order));
                    }
                    () = woken.notified() => {}
                    () = sleep_until(until) => {}
                },
                Duty::Stop => return,
            }
        }
    }

    fn change_partition<T>(
        self: &Arc<Self>,
        id: &PartitionId,
        change: impl FnOnce(&mut Partition<D>) -> T,
    ) -> Option<T> {
        self.change(&id.queue, |queue| queue.partitions.get_mut(&id.version_id).map(change))?
    }
}
