//! Spaces calls out, so that an import leaves a server's rate limit to the server's own clients.
//!
//! A refusal stops all calls for a moment and halves their rate, which then creeps back up.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};

const SECOND: Duration = Duration::from_secs(1);
/// The pause after a refusal. The server's allowance fills up again meanwhile.
const PAUSE: Duration = Duration::from_secs(1);
/// The rate's growth in each second without a refusal, so that the rate doubles in about half a minute.
const GROWTH: f64 = 1.02;
/// A refusal of fewer calls than this in a second says little about the limit.
const RECENT_CALLS_MIN: usize = 10;
/// Timers are coarser than the gap between calls at a high rate.
const CATCH_UP: Duration = Duration::from_millis(10);

pub struct Pacer {
    rps_max: f64,
    /// When the pacer last slowed down, and to what rate.
    slowed: Cell<Option<(Instant, f64)>>,
    next_at: Cell<Instant>,
    /// When the calls of the last second were made.
    recent: RefCell<VecDeque<Instant>>,
    /// Lets waiting calls through one at a time, in order.
    waiters: Mutex<()>,
}

impl Pacer {
    pub fn new(rps_max: Option<u32>) -> Self {
        Self {
            rps_max: rps_max.map_or(f64::INFINITY, f64::from),
            slowed: Cell::new(None),
            next_at: Cell::new(Instant::now()),
            recent: RefCell::default(),
            waiters: Mutex::new(()),
        }
    }

    fn rps(&self) -> f64 {
        let grown = self.slowed.get().map(|(at, rps)| rps * GROWTH.powf(at.elapsed().as_secs_f64()));
        grown.map_or(self.rps_max, |rps| rps.min(self.rps_max))
    }

    /// Returns when a call may be made.
    pub async fn wait(&self) {
        let _first_waiter = self.waiters.lock().await;
        while self.next_at.get() > Instant::now() {
            sleep_until(self.next_at.get()).await;
        }
        let now = Instant::now();
        self.next_at.set(self.next_at.get().max(now - CATCH_UP) + SECOND.div_f64(self.rps()));
        let mut recent = self.recent.borrow_mut();
        while recent.pop_front_if(|at| now - *at > SECOND).is_some() {}
        recent.push_back(now);
    }

    /// The server has refused a call as one too many.
    pub fn slow_down(&self) {
        // The calls that were under way together are refused together.
        if self.slowed.get().is_some_and(|(at, _)| at.elapsed() < PAUSE) {
            return;
        }
        let refused_rps = self.rps().min(self.recent.borrow().len().max(RECENT_CALLS_MIN) as f64);
        self.slowed.set(Some((Instant::now(), f64::max(refused_rps / 2.0, 1.0))));
        self.next_at.set(Instant::now() + PAUSE);
    }
}
