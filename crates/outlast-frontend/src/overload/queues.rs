//! How many calls of one namespace are served at once. The rest wait in a queue, which costs nobody
//! any time, or are refused. So commits stay short, and another namespace's calls do not wait behind a flood.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use outlast_core::{NamespaceKey, Result};
use outlast_history::Node;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::queue_is_full;
use crate::method::Class;

/// A request takes one more permit for each this much.
const PERMIT_BYTES: usize = 32 << 10;
/// A crowd that takes longer to clear is no mere burst.
const FLOOD_AFTER: Duration = Duration::from_millis(500);
/// How much longer the queue may be until then.
const BURST_FACTOR: usize = 8;
/// How many more permits, and places in the queue, there are for calls that finish work.
const FINISHING_FACTOR: usize = 8;
/// What a flood of new work keeps, however much there is to finish.
const NEW_PERMITS_MIN: f64 = 2.0;

/// Each pool has its own admission permits, and its own queue of calls that wait for one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pool {
    Finishing,
    New,
    Bulky,
}

impl Pool {
    /// Gives nothing for a class that takes no permit.
    pub fn of(class: Class) -> Option<Self> {
        match class {
            Class::Control | Class::TaskPoll => None,
            Class::Report | Class::Finish => Some(Self::Finishing),
            Class::Start | Class::Other => Some(Self::New),
            Class::Bulky => Some(Self::Bulky),
        }
    }
}

struct PoolSize {
    permits: usize,
    queue_max: usize,
}

pub struct AdmissionQueues {
    node: Arc<Node>,
    namespace: NamespaceKey,
    states: Mutex<[State; 3]>,
}

#[derive(Default)]
struct State {
    taken: usize,
    /// How many calls have been given permits, ever.
    admitted: usize,
    /// Each with the permits that it needs.
    queue: VecDeque<(usize, oneshot::Sender<AdmissionPermit>)>,
    /// When the queue grew as long as there are permits, if it has not been empty since.
    crowded_at: Option<Instant>,
    /// The permits that a flood of new work has earned.
    earned: f64,
}

impl State {
    fn is_flooded(&self) -> bool {
        self.crowded_at.is_some_and(|at| at.elapsed() > FLOOD_AFTER)
    }

    fn is_full(&mut self, queue_max: usize) -> bool {
        let queue_max = queue_max.saturating_mul(if self.is_flooded() { 1 } else { BURST_FACTOR });
        if self.queue.len() > queue_max {
            // What was let in as a burst has turned out to be a flood, so its tail is refused too.
            self.queue.pop_back();
        }
        self.queue.len() >= queue_max
    }
}

pub struct AdmissionPermit {
    queues: Arc<AdmissionQueues>,
    pool: Pool,
    count: usize,
    /// How many finishing calls had been admitted when this permit was taken.
    finishing_before: usize,
}

impl AdmissionQueues {
    pub fn new(node: Arc<Node>, namespace: NamespaceKey) -> Arc<Self> {
        Arc::new(Self { node, namespace, states: Mutex::default() })
    }

    pub fn is_full(&self, pool: Pool) -> bool {
        let state = &mut self.states.lock()[pool as usize];
        !state.queue.is_empty() && state.is_full(self.size(pool).queue_max)
    }

    pub async fn enter(self: &Arc<Self>, pool: Pool, request_bytes: usize) -> Result<AdmissionPermit> {
        let count = 1 + request_bytes / PERMIT_BYTES;
        let PoolSize { permits, queue_max } = self.size(pool);
        let permit = {
            let mut states = self.states.lock();
            let state = &mut states[pool as usize];
            if state.queue.is_empty() && state.taken < permits {
                return Ok(self.permit(&mut states, pool, count));
            }
            if state.is_full(queue_max) {
                return Err(queue_is_full());
            }
            if state.queue.len() >= permits {
                state.crowded_at.get_or_insert_with(Instant::now);
            }
            let (sender, permit) = oneshot::channel();
            state.queue.push_back((count, sender));
            permit
        };
        permit.await.map_err(|_| queue_is_full())
    }

    fn size(&self, pool: Pool) -> PoolSize {
        let limits = &self.node.limits;
        let (permits, factor) = match pool {
            Pool::Finishing => (limits.namespace_calls_at_once, FINISHING_FACTOR),
            Pool::New => (limits.namespace_calls_at_once, 1),
            Pool::Bulky => (limits.namespace_searches_at_once, 1),
        };
        PoolSize {
            permits: permits.max(1).saturating_mul(factor),
            queue_max: limits.namespace_calls_in_line.saturating_mul(factor),
        }
    }

    fn permit(self: &Arc<Self>, states: &mut [State; 3], pool: Pool, count: usize) -> AdmissionPermit {
        let state = &mut states[pool as usize];
        state.taken += count;
        state.admitted += 1;
        AdmissionPermit {
            queues: self.clone(),
            pool,
            count,
            finishing_before: states[Pool::Finishing as usize].admitted,
        }
    }
}

impl AdmissionPermit {
    /// How many permits its pool is to have now that its call is done.
    ///
    /// A flood of new work gets only those that the work accepted before it leaves free. That shows late,
    /// so the number creeps: up by one for each round of calls, and down by an eighth.
    fn permits_after(&self, states: &mut [State; 3]) -> usize {
        let AdmissionQueues { node, namespace, .. } = &*self.queues;
        let finishing = states[Pool::Finishing as usize].admitted - self.finishing_before;
        let state = &mut states[self.pool as usize];
        let permits = self.queues.size(self.pool).permits;
        match self.pool {
            Pool::Bulky if state.is_flooded() => 1,
            Pool::New if state.is_flooded() => {
                let earned = state.earned.max(NEW_PERMITS_MIN);
                let has_room = earned as usize + finishing < permits && !node.lag.is_behind(*namespace);
                state.earned = if has_room { earned + 1.0 / earned } else { earned - 0.125 };
                permits.min(earned as usize)
            }
            _ => {
                state.earned = 0.0;
                permits
            }
        }
    }
}

impl Drop for AdmissionPermit {
    fn drop(&mut self) {
        let mut states = self.queues.states.lock();
        let pool = self.pool as usize;
        let permits = self.permits_after(&mut states);
        let mut admitted = Vec::new();
        states[pool].taken -= self.count;
        while states[pool].taken < permits
            && let Some((count, caller)) = states[pool].queue.pop_front()
        {
            if !caller.is_closed() {
                admitted.push((caller, self.queues.permit(&mut states, self.pool, count)));
            }
        }
        if states[pool].queue.is_empty() {
            states[pool].crowded_at = None;
        }
        // A permit whose caller has just gone is dropped below, and must be able to take the lock.
        drop(states);
        for (caller, permit) in admitted {
            _ = caller.send(permit);
        }
    }
}
