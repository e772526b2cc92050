//! How many calls of one namespace are served at once. The rest stand in line, which costs nobody any
//! time, or are refused. So commits stay short, and another namespace's calls do not wait behind a flood.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use outlast_core::{NamespaceKey, Result};
use outlast_history::Node;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::queue_is_full;

/// A request takes one more permit for each this much.
const PERMIT_BYTES: usize = 32 << 10;
/// A crowd that takes longer to clear is no mere burst.
const FLOOD_AFTER: Duration = Duration::from_millis(500);
/// How much longer the line may be until then.
const BURST_FACTOR: usize = 8;
/// How many more permits, and places in line, there are for calls that finish work.
const FINISHING_FACTOR: usize = 8;
/// What a flood of new work keeps, however much there is to finish.
const NEW_PERMITS_MIN: f64 = 2.0;

#[derive(Clone, Copy, PartialEq)]
pub enum RequestClass {
    Finishing,
    New,
    /// Searches and resets, which may read for seconds.
    Bulky,
}

pub struct AdmissionQueues {
    node: Arc<Node>,
    namespace: NamespaceKey,
    states: Mutex<[State; 3]>,
}

#[derive(Default)]
struct State {
    taken: usize,
    /// How many calls have been seated, ever.
    admitted: usize,
    /// Each with the permits that it needs.
    queue: VecDeque<(usize, oneshot::Sender<AdmissionPermit>)>,
    /// When the line grew as long as there are permits, if it has not been empty since.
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
    class: RequestClass,
    count: usize,
    /// How many finishing calls had been seated when it was taken.
    finishing_before: usize,
}

impl AdmissionQueues {
    pub fn new(node: Arc<Node>, namespace: NamespaceKey) -> Arc<Self> {
        Arc::new(Self { node, namespace, states: Mutex::default() })
    }

    pub fn is_full(&self, class: RequestClass) -> bool {
        let state = &mut self.states.lock()[class as usize];
        !state.queue.is_empty() && state.is_full(self.size(class).1)
    }

    pub async fn enter(
        self: &Arc<Self>,
        class: RequestClass,
        request_bytes: usize,
    ) -> Result<AdmissionPermit> {
        let (count, (permits, queue_max)) = (1 + request_bytes / PERMIT_BYTES, self.size(class));
        let permit = {
            let mut states = self.states.lock();
            let state = &mut states[class as usize];
            if state.queue.is_empty() && state.taken < permits {
                return Ok(self.permit(&mut states, class, count));
            } else if state.is_full(queue_max) {
                return Err(queue_is_full());
            } else if state.queue.len() >= permits {
                state.crowded_at.get_or_insert_with(Instant::now);
            }
            let (sender, permit) = oneshot::channel();
            state.queue.push_back((count, sender));
            permit
        };
        permit.await.map_err(|_| queue_is_full())
    }

    /// The permits, and the places in line.
    fn size(&self, class: RequestClass) -> (usize, usize) {
        let limits = &self.node.limits;
        let (permits, factor) = match class {
            RequestClass::Finishing => (limits.namespace_calls_at_once, FINISHING_FACTOR),
            RequestClass::New => (limits.namespace_calls_at_once, 1),
            RequestClass::Bulky => (limits.namespace_searches_at_once, 1),
        };
        (permits.max(1).saturating_mul(factor), limits.namespace_calls_in_line.saturating_mul(factor))
    }

    fn permit(
        self: &Arc<Self>,
        states: &mut [State; 3],
        class: RequestClass,
        count: usize,
    ) -> AdmissionPermit {
        let state = &mut states[class as usize];
        (state.taken, state.admitted) = (state.taken + count, state.admitted + 1);
        AdmissionPermit {
            queues: self.clone(),
            class,
            count,
            finishing_before: states[RequestClass::Finishing as usize].admitted,
        }
    }
}

impl AdmissionPermit {
    /// How many permits its request class is to have now that its call is done.
    ///
    /// A flood of new work gets only those that the work accepted before it leaves free. That shows late,
    /// so the number creeps: up by one for each round of calls, and down by an eighth.
    fn permits_after(&self, states: &mut [State; 3]) -> usize {
        let AdmissionQueues { node, namespace, .. } = &*self.queues;
        let finishing = states[RequestClass::Finishing as usize].admitted - self.finishing_before;
        let (state, (permits, _)) = (&mut states[self.class as usize], self.queues.size(self.class));
        match self.class {
            RequestClass::Bulky if state.is_flooded() => 1,
            RequestClass::New if state.is_flooded() => {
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
        let (mut states, class) = (self.queues.states.lock(), self.class as usize);
        let (permits, mut admitted) = (self.permits_after(&mut states), Vec::new());
        states[class].taken -= self.count;
        while states[class].taken < permits
            && let Some((count, caller)) = states[class].queue.pop_front()
        {
            if !caller.is_closed() {
                admitted.push((caller, self.queues.permit(&mut states, self.class, count)));
            }
        }
        if states[class].queue.is_empty() {
            states[class].crowded_at = None;
        }
        // A permit whose caller has just gone comes back here.
        drop(states);
        admitted.into_iter().for_each(|(caller, permit)| drop(caller.send(permit)));
    }
}
