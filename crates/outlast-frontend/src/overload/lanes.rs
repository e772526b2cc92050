//! How many calls of one namespace are served at once. The rest stand in line, which costs nobody any
//! time, or are refused. So commits stay short, and another namespace's calls do not wait behind a flood.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use outlast_core::{NamespaceKey, Result};
use outlast_history::host::Shared;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::line_is_full;

/// A request takes one more seat for each this much.
const SEAT_BYTES: usize = 32 << 10;
/// A crowd that takes longer to clear is no mere burst.
const FLOOD_AFTER: Duration = Duration::from_millis(500);
/// How much longer the line may be until then.
const BURST_FACTOR: usize = 8;
/// How many more seats, and places in line, there are for calls that finish work.
const FINISHING_FACTOR: usize = 8;
/// What a flood of new work keeps, however much there is to finish.
const NEW_SEATS_MIN: f64 = 2.0;

#[derive(Clone, Copy, PartialEq)]
pub enum Lane {
    Finishing,
    New,
    /// Searches and resets, which may read for seconds.
    Bulky,
}

pub struct Lanes {
    shared: Arc<Shared>,
    namespace: NamespaceKey,
    states: Mutex<[State; 3]>,
}

#[derive(Default)]
struct State {
    taken: usize,
    /// How many calls have been seated, ever.
    seated: usize,
    /// Each with the seats that it needs.
    line: VecDeque<(usize, oneshot::Sender<Seat>)>,
    /// When the line grew as long as there are seats, if it has not been empty since.
    crowded_at: Option<Instant>,
    /// The seats that a flood of new work has earned.
    earned: f64,
}

impl State {
    fn is_flooded(&self) -> bool {
        self.crowded_at.is_some_and(|at| at.elapsed() > FLOOD_AFTER)
    }

    fn is_full(&mut self, line_max: usize) -> bool {
        let line_max = line_max.saturating_mul(if self.is_flooded() { 1 } else { BURST_FACTOR });
        if self.line.len() > line_max {
            // What was let in as a burst has turned out to be a flood, so its tail is refused too.
            self.line.pop_back();
        }
        self.line.len() >= line_max
    }
}

pub struct Seat {
    lanes: Arc<Lanes>,
    lane: Lane,
    count: usize,
    /// How many finishing calls had been seated when it was taken.
    finishing_before: usize,
}

impl Lanes {
    pub fn new(shared: Arc<Shared>, namespace: NamespaceKey) -> Arc<Self> {
        Arc::new(Self { shared, namespace, states: Mutex::default() })
    }

    pub fn is_full(&self, lane: Lane) -> bool {
        let state = &mut self.states.lock()[lane as usize];
        !state.line.is_empty() && state.is_full(self.size(lane).1)
    }

    pub async fn enter(self: &Arc<Self>, lane: Lane, request_bytes: usize) -> Result<Seat> {
        let (count, (seats, line_max)) = (1 + request_bytes / SEAT_BYTES, self.size(lane));
        let seat = {
            let mut states = self.states.lock();
            let state = &mut states[lane as usize];
            if state.line.is_empty() && state.taken < seats {
                return Ok(self.seat(&mut states, lane, count));
            } else if state.is_full(line_max) {
                return Err(line_is_full());
            } else if state.line.len() >= seats {
                state.crowded_at.get_or_insert_with(Instant::now);
            }
            let (sender, seat) = oneshot::channel();
            state.line.push_back((count, sender));
            seat
        };
        seat.await.map_err(|_| line_is_full())
    }

    /// The seats, and the places in line.
    fn size(&self, lane: Lane) -> (usize, usize) {
        let limits = &self.shared.limits;
        let (seats, factor) = match lane {
            Lane::Finishing => (limits.namespace_calls_at_once, FINISHING_FACTOR),
            Lane::New => (limits.namespace_calls_at_once, 1),
            Lane::Bulky => (limits.namespace_searches_at_once, 1),
        };
        (seats.max(1).saturating_mul(factor), limits.namespace_calls_in_line.saturating_mul(factor))
    }

    fn seat(self: &Arc<Self>, states: &mut [State; 3], lane: Lane, count: usize) -> Seat {
        let state = &mut states[lane as usize];
        (state.taken, state.seated) = (state.taken + count, state.seated + 1);
        Seat { lanes: self.clone(), lane, count, finishing_before: states[Lane::Finishing as usize].seated }
    }
}

impl Seat {
    /// How many seats its lane is to have now that its call is done.
    ///
    /// A flood of new work gets only those that the work accepted before it leaves free. That shows late,
    /// so the number creeps: up by one for each round of calls, and down by an eighth.
    fn seats_after(&self, states: &mut [State; 3]) -> usize {
        let Lanes { shared, namespace, .. } = &*self.lanes;
        let finishing = states[Lane::Finishing as usize].seated - self.finishing_before;
        let (state, (seats, _)) = (&mut states[self.lane as usize], self.lanes.size(self.lane));
        match self.lane {
            Lane::Bulky if state.is_flooded() => 1,
            Lane::New if state.is_flooded() => {
                let earned = state.earned.max(NEW_SEATS_MIN);
                let has_room = earned as usize + finishing < seats && !shared.lag.is_behind(*namespace);
                state.earned = if has_room { earned + 1.0 / earned } else { earned - 0.125 };
                seats.min(earned as usize)
            }
            _ => {
                state.earned = 0.0;
                seats
            }
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let (mut states, lane) = (self.lanes.states.lock(), self.lane as usize);
        let (seats, mut seated) = (self.seats_after(&mut states), Vec::new());
        states[lane].taken -= self.count;
        while states[lane].taken < seats
            && let Some((count, caller)) = states[lane].line.pop_front()
        {
            if !caller.is_closed() {
                seated.push((caller, self.lanes.seat(&mut states, self.lane, count)));
            }
        }
        if states[lane].line.is_empty() {
            states[lane].crowded_at = None;
        }
        // A seat whose caller has just gone comes back here.
        drop(states);
        seated.into_iter().for_each(|(caller, seat)| drop(caller.send(seat)));
    }
}
