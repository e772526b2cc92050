//! One task queue, and the pairing of its tasks with its pollers.
//!
//! Each lane has a backlog of its own, so a crew that is away holds up no other. They share the limits.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use outlast_core::deployment::{Crew, Crews, Lane, Version};
use outlast_core::queue::{Policy, RANKS, WHOLE_QUEUE};
use outlast_core::{Task, Ticket, Time};
use outlast_proto::api::PollerInfo;
use outlast_store::Heads;
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::backlog::{Backlog, slot};
use crate::level::{Next, earlier};
use crate::limiter::{Limiter, Vacancy};
use crate::team::Team;
use crate::{MEMORY, Poll, Poller};

pub struct Queue<D: Send + 'static> {
    pub limiter: Limiter,
    pub is_sticky: bool,
    crews: Crews,
    backlogs: BTreeMap<Lane, Box<Backlog>>,
    teams: BTreeMap<Crew, Team<D>>,
    /// Callers who each want the next poller of a lane.
    claimants: VecDeque<(Lane, oneshot::Sender<Poller<D>>)>,
    /// When a rate limit that holds pollers back is looked at again.
    alarm: Option<Instant>,
    /// Lanes take turns, from the one after this.
    served_last: Lane,
    /// With this many teams, those that have gone are forgotten.
    teams_max: usize,
    /// Whoever was moving tasks between lanes may have died, so that is done again when a version's workers
    /// appear, and when news may have been lost.
    needs_steering: bool,
}

/// What a queue wants done.
pub struct Progress<D: Send + 'static> {
    pub pairs: Vec<(Ticket, Poller<D>)>,
    pub read: Option<Read>,
    pub alarm: Option<Instant>,
    pub needs_steering: bool,
}

/// A queue makes one at a time, and hands out no task meanwhile: it might not be the right one.
pub enum Read {
    Heads(Lane, Heads),
    Seats(Vec<String>),
}

/// What only memory knows of a queue.
#[derive(Default)]
pub struct Status {
    pub pollers: Vec<PollerInfo>,
    pub worker_rate: Option<f64>,
    pub is_throttled: bool,
    /// For each rank, the tasks added and dispatched in a second.
    pub rates: [(f64, f64); RANKS as usize],
}

impl<D: Send> Queue<D> {
    pub fn new(policy: Arc<Policy>, crews: Option<Crews>) -> Self {
        let mut queue = Self {
            limiter: Limiter::new(policy),
            is_sticky: false,
            crews: Crews::default(),
            backlogs: [(Lane::MAIN, Box::default())].into(),
            teams: BTreeMap::new(),
            claimants: VecDeque::new(),
            alarm: None,
            served_last: Lane::MAIN,
            teams_max: 0,
            needs_steering: false,
        };
        crews.into_iter().for_each(|crews| queue.set_crews(crews));
        queue
    }

    pub fn set_crews(&mut self, crews: Crews) {
        self.crews = crews;
        Lane::UNPINNED.into_iter().for_each(|lane| _ = self.backlogs.entry(lane).or_default());
    }

    /// Only a worker brings a pinned lane into memory.
    pub fn with_backlog(&mut self, lane: Lane, change: impl FnOnce(&mut Backlog)) {
        if let Some(backlog) = self.backlogs.get_mut(&lane) {
            change(backlog);
        }
    }

    pub fn add_poller(&mut self, poller: Poller<D>) {
        (self.limiter.worker_rate, self.is_sticky) = (poller.poll.rate, poller.poll.is_sticky);
        if self.teams.get(&poller.crew).is_none_or(|team| team.polled_at.is_none()) {
            self.forget_old_teams();
            self.backlogs.entry(Lane::pinned(poller.crew)).or_default();
            self.needs_steering |= poller.poll.version.is_some() || self.crews != Crews::default();
        }
        self.teams.entry(poller.crew).or_insert_with(|| Team::new(poller.poll.version.clone())).add(poller);
    }

    /// Only each time that their number has doubled, since thousands of versions may arrive together.
    fn forget_old_teams(&mut self) {
        if self.teams.len() >= self.teams_max {
            self.teams.retain(|_, team| team.was_polled_within(MEMORY));
            self.backlogs.retain(|lane, backlog| {
                Lane::UNPINNED.contains(lane) || backlog.is_busy() || self.teams.contains_key(&Crew(lane.0))
            });
            self.teams_max = 2 * self.teams.len();
        }
    }

    pub fn remove_poller(&mut self, crew: Crew, number: u64) {
        self.teams.get_mut(&crew).and_then(|team| team.remove(number));
    }

    pub fn end_polls(&mut self, ends: impl Fn(&Poll) -> bool) {
        self.teams.values_mut().for_each(|team| team.pollers.retain(|_, poller| !ends(&poller.poll)));
    }

    /// Its only worker has gone for good.
    pub fn abandon(&mut self) {
        self.end_polls(|_| true);
        self.teams.values_mut().for_each(|team| team.polled_at = None);
    }

    pub fn disown(&mut self) {
        self.abandon();
        self.claimants.clear();
    }

    pub fn add_claimant(&mut self, lane: Lane, claimant: oneshot::Sender<Poller<D>>) {
        self.claimants.retain(|(_, waiting)| !waiting.is_closed());
        self.claimants.push_back((lane, claimant));
    }

    pub fn claim(&mut self, task: &Task) -> Option<Poller<D>> {
        let (lane, now) = (task.queue.lane(), Instant::now());
        let is_clear = self.teams.get_mut(&self.crews.serving(lane))?.first().is_some()
            && !self.is_reading()
            && self.limiter.allows(task, now)
            && self.backlogs.get_mut(&lane)?.is_clear_for(task, &self.limiter, now);
        let poller = is_clear.then(|| self.next_poller(lane))??;
        self.with_backlog(lane, |backlog| backlog.added[slot(task.rank())].mark(now));
        self.begin_start(lane, task, now);
        Some(poller)
    }

    pub fn start_eagerly(&mut self, task: &Task) -> bool {
        let has_rivals = self.backlogs.get(&task.queue.lane()).is_some_and(|it| it.has_rivals_of(task));
        let is_allowed = !self.limiter.applies_to(task) && !has_rivals;
        if is_allowed {
            self.limiter.begin_start(task, Instant::now());
        }
        is_allowed
    }

    fn begin_start(&mut self, lane: Lane, task: &Task, now: Instant) {
        self.limiter.begin_start(task, now);
        self.with_backlog(lane, |backlog| backlog.dispatched[slot(task.rank())].mark(now));
        self.served_last = lane;
    }

    /// The start may have failed, or have been counted twice.
    pub fn end_start(&mut self, key: &str) {
        self.limiter.end_start(key);
        self.vacate(key);
    }

    pub fn vacate(&mut self, key: &str) {
        self.limiter.note_vacancy(key);
        if !key.is_empty() && self.limiter.policy.cap(key).is_some() {
            self.backlogs.values_mut().for_each(|backlog| backlog.unpark(key));
        }
    }

    pub fn set_policy(&mut self, policy: Arc<Policy>) {
        self.limiter.policy = policy;
        self.distrust();
    }

    pub fn distrust(&mut self) {
        self.limiter.forget_rooms();
        let is_versioned =
            self.crews != Crews::default() || self.teams.values().any(|it| it.version.is_some());
        self.needs_steering |= is_versioned && self.idle().is_some();
        self.backlogs.values_mut().for_each(|backlog| backlog.distrust());
    }

    fn is_reading(&self) -> bool {
        self.backlogs.values().any(|backlog| backlog.is_reading()) || self.limiter.is_counting()
    }

    fn next_poller(&mut self, lane: Lane) -> Option<Poller<D>> {
        let team = self.teams.get_mut(&self.crews.serving(lane))?;
        team.first().and_then(|number| team.remove(number))
    }

    fn has_poller(&mut self) -> bool {
        self.teams.values_mut().any(|team| team.first().is_some())
    }

    fn serve_claimants(&mut self) {
        let mut place = 0;
        while let Some(&(lane, _)) = self.claimants.get(place)
            && self.has_poller()
        {
            let Some(poller) = self.next_poller(lane) else {
                place += 1;
                continue;
            };
            if let Err(poller) = self.claimants.remove(place).expect("it was just seen").1.send(poller) {
                self.add_poller(poller);
            }
        }
    }

    /// Serves claimants, and then as many tasks as pollers and limits allow.
    pub fn advance(&mut self) -> Progress<D> {
        self.serve_claimants();
        let (needs_steering, now) = (std::mem::take(&mut self.needs_steering), Instant::now());
        let mut progress = Progress { pairs: Vec::new(), read: None, alarm: None, needs_steering };
        while !self.is_reading() && self.has_poller() {
            let (lane, rank, next) = self.next(now);
            let backlog = self.backlogs.get_mut(&lane).expect("the lane is in memory");
            match next {
                Next::Take(line) => {
                    let ticket = backlog.take(rank, &line, &self.limiter).expect("the line has a ticket");
                    let team = self.teams.get_mut(&self.crews.serving(lane)).expect("the lane has a team");
                    let (_, poller) = team.pollers.pop_first().expect("a poller waits");
                    team.polled_at = Some(now);
                    self.begin_start(lane, &ticket.task, now);
                    progress.pairs.push((ticket, poller));
                }
                Next::ReadLine(line) => {
                    progress.read = Some(Read::Heads(lane, backlog.begin_read(rank, Some(line), now)))
                }
                Next::ReadPage => {
                    progress.read = Some(Read::Heads(lane, backlog.begin_read(rank, None, now)))
                }
                Next::Count(scopes) => {
                    self.limiter.begin_count(&scopes);
                    progress.read = Some(Read::Seats(scopes));
                }
                Next::Rest(until) => {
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
    fn next(&mut self, now: Instant) -> (Lane, i32, Next) {
        match (self.limiter.vacancy(WHOLE_QUEUE), self.limiter.wait(now)) {
            (Vacancy::Free, None) => self.next_of_lanes(now),
            (Vacancy::Uncounted, None) => (Lane::MAIN, RANKS, Next::Count(vec![WHOLE_QUEUE.to_owned()])),
            (_, until) => (Lane::MAIN, RANKS, Next::Rest(until)),
        }
    }

    /// Of the lanes that have a poller, the one with the most urgent thing to do.
    fn next_of_lanes(&mut self, now: Instant) -> (Lane, i32, Next) {
        let (mut best, mut rest_until) = (None::<(Lane, i32, Next)>, None);
        let turn = |lane: Lane, rank: i32| (rank, lane <= self.served_last);
        for (&lane, backlog) in &mut self.backlogs {
            if self.teams.get_mut(&self.crews.serving(lane)).and_then(Team::first).is_none() {
                continue;
            }
            match (backlog.next(&self.limiter, now), &best) {
                ((_, Next::Rest(until)), _) => rest_until = earlier(rest_until, until),
                ((rank, _), Some((other, other_rank, _)))
                    if turn(*other, *other_rank) <= turn(lane, rank) => {}
                ((rank, next), _) => best = Some((lane, rank, next)),
            }
        }
        best.unwrap_or((Lane::MAIN, RANKS, Next::Rest(rest_until)))
    }

    pub fn idle(&self) -> Option<Duration> {
        self.teams.values().filter_map(Team::idle).min()
    }

    pub fn idle_by_version(&self) -> Vec<(Option<Version>, Duration)> {
        let recent = self.teams.values().filter(|team| team.was_polled_within(MEMORY));
        recent.filter_map(|team| Some((team.version.clone(), team.idle()?))).collect()
    }

    pub fn was_polled_within(&self, lane: Lane, period: Duration) -> bool {
        self.teams.get(&self.crews.serving(lane)).is_some_and(|team| team.was_polled_within(period))
    }

    /// Of what one crew serves, or else of all.
    pub fn status(&self, only: Option<Crew>, now: Time) -> Status {
        let (instant, is_wanted) = (Instant::now(), |crew: Crew| only.is_none_or(|only| only == crew));
        let teams = || self.teams.iter().filter(|(crew, _)| is_wanted(**crew)).map(|(_, team)| team);
        let rates = |slot: usize| {
            let served = self.backlogs.iter().filter(|(lane, _)| is_wanted(self.crews.serving(**lane)));
            served.fold((0.0, 0.0), |(added, dispatched), (_, it)| {
                (added + it.added[slot].rate(instant), dispatched + it.dispatched[slot].rate(instant))
            })
        };
        Status {
            pollers: teams().flat_map(|team| team.recent(now)).collect(),
            worker_rate: self.limiter.worker_rate,
            is_throttled: teams().any(|team| !team.pollers.is_empty())
                && self.alarm.is_some_and(|at| at > instant),
            rates: std::array::from_fn(rates),
        }
    }

    pub fn is_in_use(&self, memory: Duration) -> bool {
        self.teams.values().any(|team| team.was_polled_within(memory))
            || self.backlogs.values().any(|backlog| backlog.is_busy())
            || self.limiter.is_busy()
            || self.claimants.iter().any(|(_, it)| !it.is_closed())
    }
}
