//! The tasks that are stored nowhere, and whose callers wait in memory for a worker's answer.

use std::collections::BTreeMap;

use outlast_core::Shard;
use outlast_proto::token::TaskToken;
use parking_lot::Mutex;
use tokio::sync::oneshot;

/// A token's namespace and stamp.
type Key = (i64, u64);

#[derive(Default)]
pub struct Answers<T>(Mutex<BTreeMap<Key, (Shard, oneshot::Sender<T>)>>);

/// An answer that a caller waits for. Dropping it forgets the task.
pub struct Expected<'a, T> {
    answers: &'a Answers<T>,
    key: Key,
    answer: oneshot::Receiver<T>,
}

impl<T> Answers<T> {
    /// `shard` is the one whose owner the worker's answer will look for.
    pub fn expect(&self, token: &TaskToken, shard: Shard) -> Expected<'_, T> {
        let key = (token.namespace, token.stamp);
        let (reply, answer) = oneshot::channel();
        self.0.lock().insert(key, (shard, reply));
        Expected { answers: self, key, answer }
    }

    pub fn is_expected(&self, token: &TaskToken) -> bool {
        self.0.lock().contains_key(&(token.namespace, token.stamp))
    }

    pub fn take(&self, token: &TaskToken) -> Option<oneshot::Sender<T>> {
        self.0.lock().remove(&(token.namespace, token.stamp)).map(|(_, reply)| reply)
    }

    /// Forgets the tasks of the shards that this node no longer holds. Their callers look for another way.
    pub fn keep(&self, is_held: impl Fn(Shard) -> bool) {
        self.0.lock().retain(|_, (shard, _)| is_held(*shard));
    }
}

impl<T> Expected<'_, T> {
    /// Gives nothing if the task never reached a worker, or its shard has moved.
    pub async fn answer(mut self) -> Option<T> {
        (&mut self.answer).await.ok()
    }
}

impl<T> Drop for Expected<'_, T> {
    fn drop(&mut self) {
        self.answers.0.lock().remove(&self.key);
    }
}
