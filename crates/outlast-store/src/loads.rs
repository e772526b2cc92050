//! Loads that are asked for together share one round trip, since that is most of what a load costs.

use std::sync::Arc;

use futures_util::future::join_all;
use outlast_core::{EntityId, Selector};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::{Record, Result, StoreError};

const TOGETHER_MAX: usize = 32;

pub type Wanted = (EntityId, Selector);
pub type Found = Result<Option<Record>>;
type Waiting = Mutex<Vec<(Wanted, oneshot::Sender<Found>)>>;

#[derive(Default)]
pub struct Loads(Arc<Waiting>);

impl Loads {
    /// `fetch` must answer in order. The first caller's `fetch` serves all who come before its task runs.
    pub async fn load<Trip: Future<Output = Result<Vec<Found>>> + Send + 'static>(
        &self,
        wanted: Wanted,
        fetch: impl FnOnce(Vec<Wanted>) -> Trip + Send + 'static,
    ) -> Found {
        let (reply, found) = oneshot::channel();
        let is_first = {
            let mut waiting = self.0.lock();
            waiting.push((wanted, reply));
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
    fetch: impl FnOnce(Vec<Wanted>) -> Trip,
) {
    let (wanted, mut replies): (Vec<_>, Vec<_>) = {
        let mut waiting = waiting.lock();
        let count = waiting.len().min(TOGETHER_MAX);
        waiting.drain(..count).unzip()
    };
    let found = tokio::select! {
        biased;
        // Otherwise the reads of callers who have given up would gather behind a slow disk.
        _ = join_all(replies.iter_mut().map(oneshot::Sender::closed)) => return,
        found = fetch(wanted) => found,
    };
    let found = found.unwrap_or_else(|error| vec![Err(error); replies.len()]);
    for (reply, found) in replies.into_iter().zip(found) {
        _ = reply.send(found);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use outlast_core::{Kind, NamespaceKey};

    use super::*;

    fn wanted(name: usize) -> Wanted {
        (EntityId { namespace: NamespaceKey(1), kind: Kind::RUN, name: name.to_string() }, Selector::Current)
    }

    #[tokio::test]
    async fn callers_share_trips_and_each_gets_its_own_answer() {
        let fetch = |all: Vec<Wanted>| async move {
            let answer = |(entity_id, _): &Wanted| {
                Err(StoreError::Refused(format!("{} of {}", entity_id.name, all.len())))
            };
            Ok(all.iter().map(answer).collect())
        };
        let loads = Loads::default();
        let found = join_all((0..20).map(|name| loads.load(wanted(name), fetch))).await;
        assert_eq!(
            found,
            Vec::from_iter((0..20).map(|name| Err(StoreError::Refused(format!("{name} of 20")))))
        );
    }

    #[tokio::test]
    async fn a_trip_ends_when_its_callers_have_gone() {
        let (alive, ended) = oneshot::channel::<()>();
        let fetch = |_| async move {
            let _alive = alive;
            std::future::pending().await
        };
        assert_eq!(Loads::default().load(wanted(0), fetch).now_or_never(), None);
        assert!(ended.await.is_err());
    }
}
