//! Permission to start a task.
//!
//! A running task holds a [`ConcurrencyPermit`], which the store counts. Until the commit that starts the task
//! has landed, the store does not know of it, and a [`StartPermit`] stands in. `limiter.rs` adds up the two.

use std::sync::{Arc, OnceLock};

use outlast_core::{ConcurrencyPermit, Task};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{Matching, Poller, State};

/// Permission to start one task. It counts against the queue's caps until it is dropped, by when the start
/// must have been committed or have failed.
pub struct StartPermit<D: Send + 'static> {
    /// Missing if the task takes no concurrency permit, or if the queue on this node does not count it.
    counted_in: Option<(Arc<Matching<D>>, ConcurrencyPermit)>,
    _round: Option<Arc<Round>>,
}

impl<D: Send> Drop for StartPermit<D> {
    fn drop(&mut self) {
        if let Some((matching, permit)) = self.counted_in.take() {
            matching.change(&permit.queue, |queue| queue.end_start(&permit.key));
        }
    }
}

/// The start permits that were given out between two calls of [`Matching::settle`]. Each holds its round,
/// which ends when the last of them is dropped.
pub struct Round {
    end: DropGuard,
    /// Held so that the next round cannot end before this round.
    next: OnceLock<Arc<Round>>,
}

impl Round {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { end: CancellationToken::new().drop_guard(), next: OnceLock::new() })
    }
}

impl<D: Send> State<D> {
    /// For a start in a partition, whose queue has no cap so far.
    pub(crate) fn uncounted_permit(&self, task: &Task) -> StartPermit<D> {
        StartPermit { counted_in: None, _round: task.takes_permit.then(|| self.round.clone()) }
    }
}

impl<D: Send + 'static> Matching<D> {
    /// Takes a poller for a task that is not in the backlog, if one waits and no task or limit is in the way.
    /// As for [`Owner::start`](crate::Owner::start), the poller must be kept until the start is committed.
    pub fn claim(self: &Arc<Self>, task: &Task) -> Option<Poller<D>> {
        let state = self.state.read();
        let mut queue = state.lock_queue(&task.queue)?;
        let (mut poller, permit) = match queue.claim_in_partition(task) {
            Some(poller) => (poller, state.uncounted_permit(task)),
            None => (queue.claim(task)?, self.start_permit(&state, task)),
        };
        poller.permit = Some(permit);
        Some(poller)
    }

    /// Permission to start a task without a poll, if no limit applies to it and it would overtake no task of
    /// a higher priority or of another fairness key.
    pub fn permit_eager(self: &Arc<Self>, task: &Task) -> Option<StartPermit<D>> {
        let state = self.state_with(&task.queue);
        let is_allowed = state.lock_queue(&task.queue)?.start_eagerly(task);
        is_allowed.then(|| self.start_permit(&state, task))
    }

    /// For a start that another node's queue has allowed, so that [`Self::settle`] waits for that start too.
    pub fn permit_for_another(&self) -> StartPermit<D> {
        StartPermit { counted_in: None, _round: Some(self.state.read().round.clone()) }
    }

    /// For a start that the queue's limiter has just begun to count.
    pub(crate) fn start_permit(self: &Arc<Self>, state: &State<D>, task: &Task) -> StartPermit<D> {
        if !task.takes_permit {
            return state.uncounted_permit(task);
        }
        let permit = ConcurrencyPermit {
            queue: task.queue.whole().into_owned(),
            key: task.priority.fairness_key.clone(),
        };
        StartPermit { counted_in: Some((self.clone(), permit)), _round: Some(state.round.clone()) }
    }

    /// The release of a concurrency permit has been committed.
    pub fn release_permit(self: &Arc<Self>, permit: &ConcurrencyPermit) {
        self.change(&permit.queue, |queue| queue.release_permit(&permit.key));
    }

    /// Returns when every start now under way that takes a concurrency permit has landed or failed.
    pub async fn settle(&self) {
        let next = Round::new();
        let round = std::mem::replace(&mut self.state.write().round, next.clone());
        round.next.get_or_init(|| next);
        let end = round.end.token().clone();
        drop(round);
        end.cancelled().await;
    }
}
