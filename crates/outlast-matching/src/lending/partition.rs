//! The pollers and tasks of one version that wait on this node, and when to report them. Does no I/O.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use outlast_core::queue::PRIORITY_LEVELS;
use outlast_core::{Task, TaskRef};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::{Loan, Order, Report, STAY_MAX};
use crate::backlog::index_of;
use crate::poller_group::PollerGroup;
use crate::queue::Effects;
use crate::rate::Meter;
use crate::{Outcome, Poller};

/// The least time between the reports of a partition that gets about as many polls as it has tasks. Most of its
/// shortages end by themselves in that time, for no message at all.
pub const REPORT_GAP: Duration = Duration::from_millis(5);
/// The time between reports that have no news, while tasks wait or the root keeps none.
const REPEAT_GAP: Duration = Duration::from_millis(100);
/// Polls and starts are about as many if neither rate is more than this times the other.
const BALANCE_RATIO_MAX: f64 = 1.5;
const UNANSWERED_REPORTS_MAX: usize = 4;
/// Any more are handed over to the root, the oldest first.
const HELD_TASKS_MAX: usize = 1024;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// The queue is not busy on this node. In every other phase the partition has a reporter.
    Quiet,
    Opening,
    Open,
    /// It holds tasks, but the root gets its pollers.
    Yielding,
    /// Until its reporter has paused, and calls [`Partition::allow_opening`].
    Closed,
}

pub struct Partition<D: Send + 'static> {
    phase: Phase,
    pollers: PollerGroup<D>,
    /// Oldest first, each with the time from which it is held.
    held: VecDeque<(TaskRef, Instant)>,
    /// The held tasks that have been paired with a poller.
    starting: VecDeque<TaskRef>,
    /// Of the polls that clients have sent to this node.
    poll_rate: Meter<1>,
    /// Of the tasks of this node's entities, whoever starts them.
    start_rate: Meter<1>,
    rate_min: f64,
    unreported_starts: [u32; PRIORITY_LEVELS as usize],
    unfilled: Vec<Loan>,
    last_report: LastReport,
    unanswered_reports: usize,
    reporter: Arc<Notify>,
    /// When the reporter looks again by itself.
    reporter_wakes_at: Instant,
    needs_reporter: bool,
}

/// What the root knows.
struct LastReport {
    serial: u64,
    at: Instant,
    /// The root still keeps the report, and so can give the partition an order.
    is_kept: bool,
    has_idle_pollers: bool,
    /// Less the pollers that have been borrowed since.
    held_tasks: usize,
}

/// What a partition's reporter is to do next.
pub enum Duty {
    /// With the report's serial.
    Send(u64, Report),
    Wait(Instant, Arc<Notify>),
    Stop,
}

impl<D: Send> Partition<D> {
    /// It opens at `rate_min` polls and starts a second, and closes at half of that.
    pub fn new(rate_min: f64) -> Self {
        let now = Instant::now();
        Self {
            phase: Phase::Quiet,
            pollers: PollerGroup::new(None),
            held: VecDeque::new(),
            starting: VecDeque::new(),
            poll_rate: Meter::default(),
            start_rate: Meter::default(),
            rate_min,
            unreported_starts: Default::default(),
            unfilled: Vec::new(),
            last_report: LastReport {
                serial: 0,
                at: now,
                is_kept: false,
                has_idle_pollers: false,
                held_tasks: 0,
            },
            unanswered_reports: 0,
            reporter: Arc::default(),
            reporter_wakes_at: now,
            needs_reporter: false,
        }
    }

    pub fn is_quiet(&self) -> bool {
        self.phase == Phase::Quiet
    }

    pub fn takes_pollers(&self) -> bool {
        self.phase == Phase::Open
    }

    pub fn takes_tasks(&self) -> bool {
        matches!(self.phase, Phase::Open | Phase::Yielding)
    }

    pub fn pollers(&mut self) -> &mut PollerGroup<D> {
        &mut self.pollers
    }

    pub fn count_poll(&mut self, now: Instant) {
        self.poll_rate.mark(1, now);
        self.open_if_busy(now);
    }

    pub fn count_start(&mut self, now: Instant) {
        self.start_rate.mark(1, now);
        self.open_if_busy(now);
    }

    pub fn count_loan(&mut self) {
        self.last_report.held_tasks = self.last_report.held_tasks.saturating_sub(1);
    }

    fn rate(&self, now: Instant) -> f64 {
        self.poll_rate.rate(now) + self.start_rate.rate(now)
    }

    fn open_if_busy(&mut self, now: Instant) {
        if self.is_quiet() && self.rate(now) >= self.rate_min {
            self.phase = Phase::Opening;
            self.last_report.is_kept = false;
            self.unanswered_reports = 0;
            self.needs_reporter = true;
        }
    }

    /// Returns true once for each time that the partition begins to open.
    pub fn take_need_for_reporter(&mut self) -> bool {
        std::mem::take(&mut self.needs_reporter)
    }

    /// [`Self::advance`] must follow, and gives the root all that waits here.
    pub fn close(&mut self) {
        if !self.is_quiet() {
            self.phase = Phase::Closed;
            self.starting.clear();
            self.reporter.notify_one();
        }
    }

    pub fn allow_opening(&mut self) {
        self.phase = Phase::Quiet;
    }

    /// A poller for a task that has no backlog row.
    pub fn claim(&mut self, task: &Task, now: Instant) -> Option<Poller<D>> {
        let poller = self.take_poller(now)?;
        self.start_rate.mark(1, now);
        self.unreported_starts[index_of(task.priority_level())] += 1;
        Some(poller)
    }

    /// A poller whose time is up is still here if the node was paused, and its lender may have given up on it.
    pub fn take_poller(&mut self, now: Instant) -> Option<Poller<D>> {
        while self.takes_pollers() {
            let poller = self.pollers.take_longest_waiting()?;
            if now < poller.poll.until.at {
                return Some(poller);
            }
        }
        None
    }

    pub fn hold(&mut self, task_ref: TaskRef, now: Instant) {
        if task_ref.task.is_ranked() {
            self.close();
        }
        self.held.push_back((task_ref, now));
    }

    /// Returns whether the partition had begun the task's start.
    pub fn let_go(&mut self, task_ref: &TaskRef) -> bool {
        // The news may be of an earlier task with the same id, so all must match. The owner is quickest to compare.
        let is_same = |other: &TaskRef| other.owner == task_ref.owner && other == task_ref;
        if let Some(index) = self.starting.iter().position(is_same) {
            self.starting.remove(index);
            return true;
        }
        self.held.retain(|(held, _)| !is_same(held));
        false
    }

    /// Pairs tasks with pollers, and gives the root what may not stay.
    pub fn advance(&mut self, effects: &mut Effects<D>, now: Instant) {
        while !self.held.is_empty()
            && let Some(poller) = self.take_poller(now)
            && let Some((task_ref, _)) = self.held.pop_front()
        {
            self.starting.push_back(task_ref.clone());
            self.unreported_starts[index_of(task_ref.task.priority_level())] += 1;
            effects.partition_starts.push((task_ref, poller));
        }
        while self.must_hand_over(now)
            && let Some((task_ref, _)) = self.held.pop_front()
        {
            effects.handed_over.push(task_ref);
        }
        if !self.takes_tasks() {
            self.pollers.send_away(usize::MAX, || Outcome::ToRoot);
        } else if let Some(due) = self.next_duty_at(now).filter(|due| *due < self.reporter_wakes_at) {
            self.reporter_wakes_at = due;
            self.reporter.notify_one();
        }
    }

    fn held_since(&self) -> Option<Instant> {
        self.held.front().map(|(_, since)| *since)
    }

    fn must_hand_over(&self, now: Instant) -> bool {
        !self.takes_tasks()
            || self.held.len() > HELD_TASKS_MAX
            || self.held_since().is_some_and(|since| since + STAY_MAX <= now)
    }

    fn next_duty_at(&self, now: Instant) -> Option<Instant> {
        let hand_over_at = self.held_since().map(|since| since + STAY_MAX);
        self.next_report_at(now).into_iter().chain(hand_over_at).min()
    }

    fn next_report_at(&self, now: Instant) -> Option<Instant> {
        let last = &self.last_report;
        if self.unanswered_reports >= UNANSWERED_REPORTS_MAX {
            return None;
        }
        if !last.is_kept && self.phase != Phase::Open {
            return Some(last.at);
        }
        let knows_of_pollers = self.pollers.pollers.is_empty() || (last.is_kept && last.has_idle_pollers);
        let knows_of_tasks = self.held.is_empty() || (last.is_kept && last.held_tasks > 0);
        let has_news = !knows_of_pollers || !knows_of_tasks || !self.unfilled.is_empty();
        if has_news {
            return Some(if self.is_balanced(now) { last.at + REPORT_GAP } else { last.at });
        }
        (!last.is_kept || !self.held.is_empty()).then_some(last.at + REPEAT_GAP)
    }

    fn is_balanced(&self, now: Instant) -> bool {
        let (polls, starts) = (self.poll_rate.rate(now), self.start_rate.rate(now));
        polls.max(starts) <= BALANCE_RATIO_MAX * polls.min(starts)
    }

    pub fn next_duty(&mut self, now: Instant) -> Duty {
        if self.rate(now) < self.rate_min / 2.0 {
            self.close();
        }
        if self.phase == Phase::Closed {
            return Duty::Stop;
        }
        if self.next_report_at(now).is_some_and(|due| due <= now) {
            let report = self.report(now);
            return Duty::Send(self.last_report.serial, report);
        }
        self.reporter_wakes_at = self.next_duty_at(now).unwrap_or(now + 2 * STAY_MAX);
        Duty::Wait(self.reporter_wakes_at, self.reporter.clone())
    }

    fn report(&mut self, now: Instant) -> Report {
        let report = Report {
            is_opening: self.phase == Phase::Opening,
            is_yielding: self.phase == Phase::Yielding,
            idle_pollers: self.pollers.pollers.len(),
            held_tasks: self.held.len(),
            longest_wait: now - self.held_since().unwrap_or(now),
            unfilled: std::mem::take(&mut self.unfilled),
            polls: self.pollers.take_last_polls(),
            starts: std::mem::take(&mut self.unreported_starts),
        };
        self.unanswered_reports += 1;
        self.last_report = LastReport {
            serial: self.last_report.serial + 1,
            at: now,
            is_kept: true,
            has_idle_pollers: report.idle_pollers > 0,
            held_tasks: report.held_tasks,
        };
        report
    }

    /// `order` answers the report with this serial.
    pub fn obey(&mut self, serial: u64, order: Order) {
        self.unanswered_reports -= 1;
        // The answer to an earlier report may make the last report untrue.
        if serial == self.last_report.serial || order != Order::CarryOn {
            self.last_report.is_kept = false;
        }
        match order {
            _ if self.phase == Phase::Closed => {}
            Order::CarryOn => {}
            Order::Open => self.phase = Phase::Open,
            Order::Yield(pollers) => {
                self.phase = Phase::Yielding;
                self.pollers.send_away(pollers, || Outcome::ToRoot);
            }
            Order::Lend(loans) => loans.into_iter().for_each(|loan| self.lend(loan)),
            Order::Close => self.close(),
        }
    }

    fn lend(&mut self, Loan { borrower, pollers }: Loan) {
        let lent = self.pollers.send_away(pollers, || Outcome::LendTo(borrower));
        if lent < pollers {
            self.unfilled.push(Loan { borrower, pollers: pollers - lent });
        }
    }
}
