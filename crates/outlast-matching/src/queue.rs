//! One task queue, and the pairing of its tasks with its pollers.
//!
//! Each version queue has a backlog of its own, so a version that is away holds up no other. They share the limits.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use outlast_core::deployment::{Routing, Version, VersionId, VersionQueue};
use outlast_core::queue::{PRIORITY_LEVELS, Policy, WHOLE_QUEUE};
use outlast_core::{Task, TaskRef, Time};
use outlast_proto::api::PollerInfo;
use outlast_store::Heads;
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::backlog::{Backlog, priority_index};
use crate::limiter::{Limiter, Vacancy};
use crate::poller_group::PollerGroup;
use crate::priority_level::{Next, earlier};
use crate::{MEMORY, Poll, Poller};

pub struct Queue<D: Send + 'static> {
    pub limiter: Limiter,
    pub is_sticky: bool,
    routing: Routing,
    backlogs: BTreeMap<VersionQueue, Box<Backlog>>,
    groups: BTreeMap<VersionId, PollerGroup<D>>,
    /// Callers who each want the next poller of a version queue.
    claimants: VecDeque<(VersionQueue, oneshot::Sender<Poller<D>>)>,
    /// When a rate limit that holds pollers back is looked at again.
    alarm: Option<Instant>,
    /// Version queues take turns, from the one after this.
    served_last: VersionQueue,
    /// With this many teams, those that have gone are forgotten.
    groups_max: usize,
    /// Whoever was moving tasks between version queues may have died, so that is done again when a version's workers
    /// appear, and when news may have been lost.
    needs_rerouting: bool,
}

/// What a queue wants done.
pub struct Progress<D: Send + 'static> {
    pub pairs: Vec<(TaskRef, Poller<D>)>,
    pub read: Option<Read>,
    pub alarm: Option<Instant>,
    pub needs_rerouting: bool,
}

/// A queue makes one at a time, and hands out no task meanwhile: it might not be the right one.
pub enum Read {
    Heads(VersionQueue, Heads),
    Permits(Vec<String>),
}

/// What only memory knows of a queue.
#[derive(Default)]
pub struct Status {
    pub pollers: Vec<PollerInfo>,
    pub worker_rate: Option<f64>,
    pub is_throttled: bool,
    /// For each priority level, the tasks added and dispatched in a second.
    pub rates: [(f64, f64); PRIORITY_LEVELS as usize],
}

impl<D: Send> Queue<D> {
    pub fn new(policy: Arc<Policy>, routing: Option<Routing>) -> Self {
        let mut queue = Self {
            limiter: Limiter::new(policy),
            is_sticky: false,
            routing: Routing::default(),
            backlogs: [(VersionQueue::MAIN, Box::default())].into(),
            groups: BTreeMap::new(),
            claimants: VecDeque::new(),
            alarm: None,
            served_last: VersionQueue::MAIN,
            groups_max: 0,
            needs_rerouting: false,
        };
        routing.into_iter().for_each(|routing| queue.set_routing(routing));
        queue
    }

    pub fn set_routing(&mut self, routing: Routing) {
        self.routing = routing;
        VersionQueue::UNPINNED
            .into_iter()
            .for_each(|version_queue| _ = self.backlogs.entry(version_queue).or_default());
    }

    /// Only a worker brings a pinned version queue into memory.
    pub fn with_backlog(&mut self, version_queue: VersionQueue, change: impl FnOnce(&mut Backlog)) {
        if let Some(backlog) = self.backlogs.get_mut(&version_queue) {
            change(backlog);
        }
    }

    pub fn add_poller(&mut self, poller: Poller<D>) {
        (self.limiter.worker_rate, self.is_sticky) = (poller.poll.rate, poller.poll.is_sticky);
        if self.groups.get(&poller.version_id).is_none_or(|group| group.polled_at.is_none()) {
            self.forget_old_groups();
            self.backlogs.entry(VersionQueue::pinned(poller.version_id)).or_default();
            self.needs_rerouting |= poller.poll.version.is_some() || self.routing != Routing::default();
        }
        self.groups
            .entry(poller.version_id)
            .or_insert_with(|| PollerGroup::new(poller.poll.version.clone()))
            .add(poller);
    }

    /// Only each time that their number has doubled, since thousands of versions may arrive together.
    fn forget_old_groups(&mut self) {
        if self.groups.len() >= self.groups_max {
            self.groups.retain(|_, group| group.was_polled_within(MEMORY));
            self.backlogs.retain(|version_queue, backlog| {
                VersionQueue::UNPINNED.contains(version_queue)
                    || backlog.is_busy()
                    || self.groups.contains_key(&VersionId(version_queue.0))
            });
            self.groups_max = 2 * self.groups.len();
        }
    }

    pub fn remove_poller(&mut self, version_id: VersionId, number: u64) {
        self.groups.get_mut(&version_id).and_then(|group| group.remove(number));
    }

    pub fn end_polls(&mut self, ends: impl Fn(&Poll) -> bool) {
        self.groups.values_mut().for_each(|group| group.pollers.retain(|_, poller| !ends(&poller.poll)));
    }

    /// Its only worker has gone for good.
    pub fn abandon(&mut self) {
        self.end_polls(|_| true);
        self.groups.values_mut().for_each(|group| group.polled_at = None);
    }

    pub fn disown(&mut self) {
        self.abandon();
        self.claimants.clear();
    }

    pub fn add_claimant(&mut self, version_queue: VersionQueue, claimant: oneshot::Sender<Poller<D>>) {
        self.claimants.retain(|(_, waiting)| !waiting.is_closed());
        self.claimants.push_back((version_queue, claimant));
    }

    pub fn claim(&mut self, task: &Task) -> Option<Poller<D>> {
        let (version_queue, now) = (task.queue.version_queue(), Instant::now());
        let is_clear = self.groups.get_mut(&self.routing.serving(version_queue))?.first().is_some()
            && !self.is_reading()
            && self.limiter.allows(task, now)
            && self.backlogs.get_mut(&version_queue)?.is_clear_for(task, &self.limiter, now);
        let poller = is_clear.then(|| self.next_poller(version_queue))??;
        self.with_backlog(version_queue, |backlog| {
            backlog.added[priority_index(task.priority_level())].mark(now)
        });
        self.begin_start(version_queue, task, now);
        Some(poller)
    }

    pub fn start_eagerly(&mut self, task: &Task) -> bool {
        let has_rivals =
            self.backlogs.get(&task.queue.version_queue()).is_some_and(|it| it.has_rivals_of(task));
        let is_allowed = !self.limiter.applies_to(task) && !has_rivals;
        if is_allowed {
            self.limiter.begin_start(task, Instant::now());
        }
        is_allowed
    }

    fn begin_start(&mut self, version_queue: VersionQueue, task: &Task, now: Instant) {
        self.limiter.begin_start(task, now);
        self.with_backlog(version_queue, |backlog| {
            backlog.dispatched[priority_index(task.priority_level())].mark(now)
        });
        self.served_last = version_queue;
    }

    /// The start may have failed, or have been counted twice.
    pub fn end_start(&mut self, key: &str) {
        self.limiter.end_start(key);
        self.release_permit(key);
    }

    pub fn release_permit(&mut self, key: &str) {
        self.limiter.note_vacancy(key);
        if !key.is_empty() && self.limiter.policy.cap(key).is_some() {
            self.backlogs.values_mut().for_each(|backlog| backlog.unpark(key));
        }
    }

    pub fn set_policy(&mut self, policy: Arc<Policy>) {
        self.limiter.policy = policy;
        self.invalidate();
    }

    pub fn invalidate(&mut self) {
        self.limiter.forget_rooms();
        let is_versioned =
            self.routing != Routing::default() || self.groups.values().any(|it| it.version.is_some());
        self.needs_rerouting |= is_versioned && self.idle().is_some();
        self.backlogs.values_mut().for_each(|backlog| backlog.invalidate());
    }

    fn is_reading(&self) -> bool {
        self.backlogs.values().any(|backlog| backlog.is_reading()) || self.limiter.is_counting()
    }

    fn next_poller(&mut self, version_queue: VersionQueue) -> Option<Poller<D>> {
        let group = self.groups.get_mut(&self.routing.serving(version_queue))?;
        group.first().and_then(|number| group.remove(number))
    }

    fn has_poller(&mut self) -> bool {
        self.groups.values_mut().any(|group| group.first().is_some())
    }

    fn serve_claimants(&mut self) {
        let mut place = 0;
        while let Some(&(version_queue, _)) = self.claimants.get(place)
            && self.has_poller()
        {
            let Some(poller) = self.next_poller(version_queue) else {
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
        let (needs_rerouting, now) = (std::mem::take(&mut self.needs_rerouting), Instant::now());
        let mut progress = Progress { pairs: Vec::new(), read: None, alarm: None, needs_rerouting };
        while !self.is_reading() && self.has_poller() {
            let (version_queue, priority_level, next) = self.next(now);
            let backlog = self.backlogs.get_mut(&version_queue).expect("the lane is in memory");
            match next {
                Next::Take(fairness_queue) => {
                    let task_ref = backlog
                        .take(priority_level, &fairness_queue, &self.limiter)
                        .expect("the line has a ticket");
                    let group = self
                        .groups
                        .get_mut(&self.routing.serving(version_queue))
                        .expect("the lane has a team");
                    let (_, poller) = group.pollers.pop_first().expect("a poller waits");
                    group.polled_at = Some(now);
                    self.begin_start(version_queue, &task_ref.task, now);
                    progress.pairs.push((task_ref, poller));
                }
                Next::ReadFairnessQueue(fairness_queue) => {
                    progress.read = Some(Read::Heads(
                        version_queue,
                        backlog.begin_read(priority_level, Some(fairness_queue), now),
                    ))
                }
                Next::ReadPage => {
                    progress.read =
                        Some(Read::Heads(version_queue, backlog.begin_read(priority_level, None, now)))
                }
                Next::Count(scopes) => {
                    self.limiter.begin_count(&scopes);
                    progress.read = Some(Read::Permits(scopes));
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
    fn next(&mut self, now: Instant) -> (VersionQueue, i32, Next) {
        match (self.limiter.vacancy(WHOLE_QUEUE), self.limiter.wait(now)) {
            (Vacancy::Free, None) => self.next_of_version_queues(now),
            (Vacancy::Uncounted, None) => {
                (VersionQueue::MAIN, PRIORITY_LEVELS, Next::Count(vec![WHOLE_QUEUE.to_owned()]))
            }
            (_, until) => (VersionQueue::MAIN, PRIORITY_LEVELS, Next::Rest(until)),
        }
    }

    /// Of the version queues that have a poller, the one with the most urgent thing to do.
    fn next_of_version_queues(&mut self, now: Instant) -> (VersionQueue, i32, Next) {
        let (mut best, mut rest_until) = (None::<(VersionQueue, i32, Next)>, None);
        let turn = |version_queue: VersionQueue, priority_level: i32| {
            (priority_level, version_queue <= self.served_last)
        };
        for (&version_queue, backlog) in &mut self.backlogs {
            if self
                .groups
                .get_mut(&self.routing.serving(version_queue))
                .and_then(PollerGroup::first)
                .is_none()
            {
                continue;
            }
            match (backlog.next(&self.limiter, now), &best) {
                ((_, Next::Rest(until)), _) => rest_until = earlier(rest_until, until),
                ((priority_level, _), Some((other, other_priority_level, _)))
                    if turn(*other, *other_priority_level) <= turn(version_queue, priority_level) => {}
                ((priority_level, next), _) => best = Some((version_queue, priority_level, next)),
            }
        }
        best.unwrap_or((VersionQueue::MAIN, PRIORITY_LEVELS, Next::Rest(rest_until)))
    }

    pub fn idle(&self) -> Option<Duration> {
        self.groups.values().filter_map(PollerGroup::idle).min()
    }

    pub fn idle_by_version(&self) -> Vec<(Option<Version>, Duration)> {
        let recent = self.groups.values().filter(|group| group.was_polled_within(MEMORY));
        recent.filter_map(|group| Some((group.version.clone(), group.idle()?))).collect()
    }

    pub fn was_polled_within(&self, version_queue: VersionQueue, period: Duration) -> bool {
        self.groups
            .get(&self.routing.serving(version_queue))
            .is_some_and(|group| group.was_polled_within(period))
    }

    /// Of what one version serves, or else of all.
    pub fn status(&self, only: Option<VersionId>, now: Time) -> Status {
        let (instant, is_wanted) =
            (Instant::now(), |version_id: VersionId| only.is_none_or(|only| only == version_id));
        let groups =
            || self.groups.iter().filter(|(version_id, _)| is_wanted(**version_id)).map(|(_, group)| group);
        let rates = |priority_index: usize| {
            let served = self
                .backlogs
                .iter()
                .filter(|(version_queue, _)| is_wanted(self.routing.serving(**version_queue)));
            served.fold((0.0, 0.0), |(added, dispatched), (_, it)| {
                (
                    added + it.added[priority_index].rate(instant),
                    dispatched + it.dispatched[priority_index].rate(instant),
                )
            })
        };
        Status {
            pollers: groups().flat_map(|group| group.recent(now)).collect(),
            worker_rate: self.limiter.worker_rate,
            is_throttled: groups().any(|group| !group.pollers.is_empty())
                && self.alarm.is_some_and(|at| at > instant),
            rates: std::array::from_fn(rates),
        }
    }

    pub fn is_in_use(&self, memory: Duration) -> bool {
        self.groups.values().any(|group| group.was_polled_within(memory))
            || self.backlogs.values().any(|backlog| backlog.is_busy())
            || self.limiter.is_busy()
            || self.claimants.iter().any(|(_, it)| !it.is_closed())
    }
}
