//! Loads that are asked for together make one trip, which costs more than all else in them.

use std::sync::Arc;

use outlast_core::{Address, Alias};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::{Record, Result, StoreError};

const TOGETHER_MAX: usize = 32;

pub type Wanted = (Address, Alias);
pub type Found = Result<Option<Record>>;
type Waiting = Mutex<Vec<(Wanted, oneshot::Sender<Found>)>>;

#[derive(Default)]
pub struct Loads(Arc<Waiting>);

impl Loads {
    /// `fetch` answers in order. That of the first caller serves all who come before its task runs.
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
    let (wanted, replies): (Vec<_>, Vec<_>) = {
        let mut waiting = waiting.lock();
        let count = waiting.len().min(TOGETHER_MAX);
        waiting.drain(..count).unzip()
    };
    if wanted.is_empty() {
        return;
    }
    let found = fetch(wanted).await.unwrap_or_else(|error| vec![Err(error); replies.len()]);
    replies.into_iter().zip(found).for_each(|(reply, found)| drop(reply.send(found)));
}
