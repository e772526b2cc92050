//! Loads that are asked for together share one round trip, since that is most of what a load costs.

use std::sync::Arc;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::{Lookup, Result, Row, StoreError};

const TOGETHER_MAX: usize = 32;

pub type Found = Result<Vec<Row>>;
type Waiting = Mutex<Vec<(Lookup, oneshot::Sender<Found>)>>;

#[derive(Default)]
pub struct Loads(Arc<Waiting>);

impl Loads {
    /// `fetch` must answer in order. The first caller's `fetch` serves all who come before its task runs.
    pub async fn load<Trip: Future<Output = Result<Vec<Found>>> + Send + 'static>(
        &self,
        lookup: Lookup,
        fetch: impl FnOnce(Vec<Lookup>) -> Trip + Send + 'static,
    ) -> Found {
        let (reply, found) = oneshot::channel();
        let is_first = {
            let mut waiting = self.0.lock();
            waiting.push((lookup, reply));
            waiting.len() % TOGETHER_MAX == 1
        };
        if is_first {
            tokio::spawn(make_trip(self.0.clone(), fetch));
        }
        found.await.unwrap_or_else(|_| Err(StoreError::Failed("a read was given up".into())))
    }
}

async fn make_trip<Trip: Future<Output = Result<Vec<Found>>>>(
    waiting: Arc<Waiting>,
    fetch: impl FnOnce(Vec<Lookup>) -> Trip,
) {
    let (lookups, mut replies): (Vec<_>, Vec<_>) = {
        let mut waiting = waiting.lock();
        let count = waiting.len().min(TOGETHER_MAX);
        waiting.drain(..count).unzip()
    };
    let found = tokio::select! {
        biased;
        // Otherwise the reads of callers who have given up would gather behind a slow disk.
        _ = join_all(replies.iter_mut().map(oneshot::Sender::closed)) => return,
        found = fetch(lookups) => found,
    };
    let found = found.unwrap_or_else(|error| vec![Err(error); replies.len()]);
    for (reply, found) in replies.into_iter().zip(found) {
        _ = reply.send(found);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use outlast_core::RowId;

    use super::*;

    fn lookup(row_id: i64) -> Lookup {
        Lookup::RowId(RowId(row_id))
    }

    #[tokio::test]
    async fn callers_share_trips_and_each_gets_its_own_answer() {
        let fetch = |all: Vec<Lookup>| async move {
            let answer = |lookup: &Lookup| Err(StoreError::Refused(format!("{lookup:?} of {}", all.len())));
            Ok(all.iter().map(answer).collect())
        };
        let loads = Loads::default();
        let found = join_all((0..20).map(|row_id| loads.load(lookup(row_id), fetch))).await;
        assert_eq!(
            found,
            Vec::from_iter(
                (0..20).map(|row_id| Err(StoreError::Refused(format!("{:?} of 20", lookup(row_id)))))
            )
        );
    }

    #[tokio::test]
    async fn a_trip_ends_when_its_callers_have_gone() {
        let (alive, ended) = oneshot::channel::<()>();
        let fetch = |_| async move {
            let _alive = alive;
            std::future::pending().await
        };
        assert_eq!(Loads::default().load(lookup(0), fetch).now_or_never(), None);
        assert!(ended.await.is_err());
    }
}
