//! One task queue's pollers, and their pairing with its tasks.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use outlast_core::queue::{Policy, RANKS, WHOLE_QUEUE};
use outlast_core::{Task, Ticket, Time};
use outlast_store::Heads;
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::backlog::{Backlog, slot};
use crate::level::Next;
use crate::limiter::{Limiter, Vacancy};
use crate::rate::Meter;
use crate::{MEMORY, Poll, Poller};

const IDENTITIES_MAX: usize = 1000;

pub struct Queue<D: Send + 'static> {
    pub backlog: Backlog,
    pub limiter: Limiter,
    pub is_sticky: bool,
    /// Longest waiting first.
    pollers: BTreeMap<u64, Poller<D>>,
    /// Callers who each want the next poller.
    claimants: VecDeque<oneshot::Sender<Poller<D>>>,
    polled_at: Option<Instant>,
    /// When each last polled, and the rate that it asked for.
    identities: BTreeMap<String, (Time, Option<f64>)>,
    /// When a rate limit that holds pollers back is looked at again.
    alarm: Option<Instant>,
    dispatched: [Meter; RANKS as usize],
}

/// What a queue wants done.
pub struct Progress<D: Send + 'static> {
    pub pairs: Vec<(Ticket, Poller<D>)>,
    pub read: Option<Read>,
    pub alarm: Option<Instant>,
}

/// A queue makes one at a time, and hands out no task meanwhile: it might not be the right one.
pub enum Read {
    Heads(Heads),
    Seats(Vec<String>),
}

/// What only memory knows of a queue.
#[derive(Default)]
pub struct Status {
    /// Each recent poller's identity, when it last polled, and the rate that it asked for.
    pub pollers: Vec<(String, Time, Option<f64>)>,
    pub worker_rate: Option<f64>,
    pub is_throttled: bool,
    /// For each rank, the tasks added and dispatched in a second.
    pub rates: [(f64, f64); RANKS as usize],
}

impl<D: Send> Queue<D> {
    pub fn new(policy: Arc<Policy>) -> Self {
        let (backlog, pollers, claimants, identities, dispatched, is_sticky) = Default::default();
        let limiter = Limiter::new(policy);
        Self {
            backlog,
            limiter,
            is_sticky,
            pollers,
            claimants,
            identities,
            dispatched,
            polled_at: None,
            alarm: None,
        }
    }

    pub fn add_poller(&mut self, poller: Poller<D>) {
        let Poll { identity, now, rate, .. } = &poller.poll;
        (self.limiter.worker_rate, self.is_sticky) = (*rate, poller.poll.is_sticky);
        self.polled_at = Some(Instant::now());
        if let Some(last) = self.identities.get_mut(identity) {
            *last = (*now, *rate);
        } else {
            self.identities.retain(|_, (last, _)| *now - *last < MEMORY);
            self.identities
                .extend((self.identities.len() < IDENTITIES_MAX).then(|| (identity.clone(), (*now, *rate))));
        }
        self.pollers.insert(poller.number, poller);
    }

    pub fn remove_poller(&mut self, number: u64) {
        if self.pollers.remove(&number).is_some() {
            self.polled_at = Some(Instant::now());
        }
    }

    pub fn end_polls(&mut self, ends: impl Fn(&Poll) -> bool) {
        self.pollers.retain(|_, poller| !ends(&poller.poll));
    }

    /// Its only worker has gone for good.
    pub fn abandon(&mut self) {
        self.pollers.clear();
        self.polled_at = None;
    }

    pub fn disown(&mut self) {
        self.abandon();
        self.claimants.clear();
    }

    pub fn add_claimant(&mut self, claimant: oneshot::Sender<Poller<D>>) {
        self.claimants.retain(|waiting| !waiting.is_closed());
        self.claimants.push_back(claimant);
    }

    pub fn claim(&mut self, task: &Task) -> Option<Poller<D>> {
        let now = Instant::now();
        let is_clear = !self.pollers.is_empty()
            && !self.is_reading()
            && self.limiter.allows(task, now)
            && self.backlog.is_clear_for(task, &self.limiter, now);
        let poller = is_clear.then(|| self.next_poller())??;
        self.backlog.added[slot(task.rank())].mark(now);
        self.begin_start(task, now);
        Some(poller)
    }

    pub fn start_eagerly(&mut self, task: &Task) -> bool {
        let is_allowed = !self.limiter.applies_to(task) && !self.backlog.has_rivals_of(task);
        if is_allowed {
            self.limiter.begin_start(task, Instant::now());
        }
        is_allowed
    }

    fn begin_start(&mut self, task: &Task, now: Instant) {
        self.limiter.begin_start(task, now);
        self.dispatched[slot(task.rank())].mark(now);
    }

    /// The start may have failed, or have been counted twice.
    pub fn end_start(&mut self, key: &str) {
        self.limiter.end_start(key);
        self.vacate(key);
    }

    pub fn vacate(&mut self, key: &str) {
        self.limiter.note_vacancy(key);
        if !key.is_empty() && self.limiter.policy.cap(key).is_some() {
            self.backlog.unpark(key);
        }
    }

    pub fn set_policy(&mut self, policy: Arc<Policy>) {
        self.limiter.policy = policy;
        self.distrust();
    }

    pub fn distrust(&mut self) {
        self.limiter.forget_rooms();
        self.backlog.distrust();
    }

    fn is_reading(&self) -> bool {
        self.backlog.is_reading() || self.limiter.is_counting()
    }

    fn next_poller(&mut self) -> Option<Poller<D>> {
        let (_, poller) = self.has_poller().then(|| self.pollers.pop_first())??;
        self.polled_at = Some(Instant::now());
        Some(poller)
    }

    fn has_poller(&mut self) -> bool {
        while let Some(first) = self.pollers.first_entry().filter(|first| first.get().reply.is_closed()) {
            first.remove();
        }
        !self.pollers.is_empty()
    }

    /// Serves claimants, and then as many tasks as pollers and limits allow.
    pub fn advance(&mut self) -> Progress<D> {
        while !self.claimants.is_empty()
            && let Some(poller) = self.next_poller()
        {
            if let Err(poller) = self.claimants.pop_front().expect("a claimant waits").send(poller) {
                self.pollers.insert(poller.number, poller);
            }
        }
        let (mut progress, now) = (Progress { pairs: Vec::new(), read: None, alarm: None }, Instant::now());
        while !self.is_reading() && self.has_poller() {
            match self.next(now) {
                (rank, Next::Take(line)) => {
                    let ticket =
                        self.backlog.take(rank, &line, &self.limiter).expect("the line has a ticket");
                    let (_, poller) = self.pollers.pop_first().expect("a poller waits");
                    self.polled_at = Some(now);
                    self.begin_start(&ticket.task, now);
                    progress.pairs.push((ticket, poller));
                }
                (rank, Next::ReadLine(line)) => {
                    progress.read = Some(Read::Heads(self.backlog.begin_read(rank, Some(line), now)));
                }
                (rank, Next::ReadPage) => {
                    progress.read = Some(Read::Heads(self.backlog.begin_read(rank, None, now)));
                }
                (_, Next::Count(scopes)) => {
                    self.limiter.begin_count(&scopes);
                    progress.read = Some(Read::Seats(scopes));
                }
                (_, Next::Rest(until)) => {
                    progress.alarm =
                        until.filter(|until| self.alarm.is_none_or(|set| set <= now || *until < set));
                    self.alarm = progress.alarm.or(self.alarm);
                    break;
                }
            }
        }
        progress
    }

    /// The limits of the whole queue come before those of its keys.
    fn next(&mut self, now: Instant) -> (i32, Next) {
        match (self.limiter.vacancy(WHOLE_QUEUE), self.limiter.wait(now)) {
            (Vacancy::Free, None) => self.backlog.next(&self.limiter, now),
            (Vacancy::Uncounted, None) => (RANKS, Next::Count(vec![WHOLE_QUEUE.to_owned()])),
            (_, until) => (RANKS, Next::Rest(until)),
        }
    }

    pub fn was_polled_within(&self, period: Duration) -> bool {
        !self.pollers.is_empty() || self.polled_at.is_some_and(|at| at.elapsed() < period)
    }

    pub fn idle(&self) -> Option<Duration> {
        if self.pollers.is_empty() { self.polled_at.map(|at| at.elapsed()) } else { Some(Duration::ZERO) }
    }

    pub fn status(&self, now: Time) -> Status {
        let recent = self.identities.iter().filter(|(_, (last, _))| now - *last < MEMORY);
        let instant = Instant::now();
        let rates =
            |slot: usize| (self.backlog.added[slot].rate(instant), self.dispatched[slot].rate(instant));
        Status {
            pollers: recent.map(|(identity, (last, rate))| (identity.clone(), *last, *rate)).collect(),
            worker_rate: self.limiter.worker_rate,
            is_throttled: !self.pollers.is_empty() && self.alarm.is_some_and(|at| at > instant),
            rates: std::array::from_fn(rates),
        }
    }

    pub fn is_in_use(&self, memory: Duration) -> bool {
        self.was_polled_within(memory)
            || self.backlog.is_busy()
            || self.limiter.is_busy()
            || self.claimants.iter().any(|it| !it.is_closed())
    }
}
