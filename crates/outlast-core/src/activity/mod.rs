//! The life of one activity: attempts, timeouts, heartbeats and retries.
//!
//! Knows nothing of the workflow that scheduled it, or of history.

mod attempt;

use std::time::Duration;

pub use attempt::{ActivityRef, ActivityReport, Outcome, not_running};
use outlast_proto::api::*;

use crate::deployment::VersionQueue;
use crate::failure::{shorten, timeout};
use crate::metric_event::{AttemptOutcome, MetricEvent};
pub use crate::schema::activity::{Activity, Phase};
use crate::state::Row;
use crate::time::tighter;
use crate::{
    ConcurrencyPermit, Context, EventId, NamespaceKey, QueueId, Result, Task, Time, Work, require, retry,
    span, validate, wire_span,
};

/// The longest that the SDKs leave between two heartbeats, whatever the timeout.
const HEARTBEAT_INTERVAL_MAX: Duration = Duration::from_mins(1);

impl Row for Activity {
    type Key = EventId;

    fn key(&self) -> EventId {
        EventId(self.scheduled_event_id)
    }

    fn name(&self) -> Option<&str> {
        Some(&self.id)
    }

    fn deadline(&self) -> Option<Time> {
        let backoff = (self.phase() == Phase::BackingOff).then_some(self.ready_at);
        crate::time::earliest([backoff, self.next_timeout().map(|(at, _)| at)])
    }
}

/// Fills in the defaults, and refuses what makes no sense. Zero means unlimited.
pub fn normalise(cx: &Context, options: &mut ActivityOptions, run_timeout: Duration) -> Result<()> {
    validate::task_queue(&cx.limits, &mut options.task_queue)?;
    validate::priority(options.priority.as_ref())?;
    retry::normalise(options.retry_policy.get_or_insert_default())?;
    let overall = validate::duration("schedule_to_close_timeout", options.schedule_to_close_timeout)?;
    let queued = validate::duration("schedule_to_start_timeout", options.schedule_to_start_timeout)?;
    let attempt = validate::duration("start_to_close_timeout", options.start_to_close_timeout)?;
    let heartbeat = validate::duration("heartbeat_timeout", options.heartbeat_timeout)?;
    require!(
        !overall.is_zero() || !attempt.is_zero(),
        "start_to_close_timeout or schedule_to_close_timeout must be set"
    );
    let overall = tighter(overall, run_timeout);
    let attempt = tighter(attempt, overall);
    options.schedule_to_close_timeout = wire_span(overall);
    options.schedule_to_start_timeout = wire_span(tighter(queued, overall));
    options.start_to_close_timeout = wire_span(attempt);
    options.heartbeat_timeout = wire_span(heartbeat.min(attempt));
    Ok(())
}

impl Activity {
    pub fn is_running(&self) -> bool {
        self.phase() == Phase::Running
    }

    pub fn is_cancel_requested(&self) -> bool {
        self.cancel_requested_event_id != 0
    }

    fn is_waiting_for_worker(&self) -> bool {
        self.phase() == Phase::Queued && self.pause.is_none() && !self.is_workflow_paused
    }

    /// The activity's task in the backlog, if it waits for a worker.
    pub fn task(&self, namespace: NamespaceKey) -> Option<Task> {
        self.is_waiting_for_worker().then(|| Task {
            queue: queue_of(namespace, &self.options).in_version_queue(VersionQueue(self.version_queue)),
            priority: self.options.priority.clone().unwrap_or_default(),
            ready_at: self.ready_at,
            id: self.scheduled_event_id,
            takes_permit: true,
        })
    }

    /// An attempt keeps the permit that it was given, whatever becomes of the options.
    pub fn permit(&self, namespace: NamespaceKey) -> Option<ConcurrencyPermit> {
        let options = self.options_at_start.as_deref().unwrap_or(&self.options);
        let key = options.priority.as_ref().map_or("", |priority| &priority.fairness_key);
        self.is_running()
            .then(|| ConcurrencyPermit { queue: queue_of(namespace, options), key: key.to_owned() })
    }

    pub fn work(&self, namespace: NamespaceKey) -> Option<Work> {
        let attempt = self.started_at.filter(|_| self.is_running()).map(Work::Attempt);
        attempt.or_else(|| Some(Work::Queued(self.task(namespace)?.queue)))
    }

    fn give_up_at(&self) -> Option<Time> {
        self.scheduled_at.deadline(self.options.schedule_to_close_timeout)
    }

    pub fn next_timeout(&self) -> Option<(Time, TimeoutType)> {
        let started_at = self.started_at.filter(|_| self.is_running());
        let queued_at = self.is_waiting_for_worker().then_some(self.ready_at);
        // The operator who paused the activity gets the chance to extend this timeout.
        let scheduled_at = self.pause.is_none().then_some(self.scheduled_at);
        let after = |since: Option<Time>, timeout| since?.deadline(timeout);
        // The first wins a tie. An attempt that starts in the commit that schedules it has the same time
        // for both, but on Temporal it starts later, so its own timeouts come after schedule-to-close.
        [
            (after(queued_at, self.options.schedule_to_start_timeout), TimeoutType::ScheduleToStart),
            (after(scheduled_at, self.options.schedule_to_close_timeout), TimeoutType::ScheduleToClose),
            (after(started_at, self.options.start_to_close_timeout), TimeoutType::StartToClose),
            (self.heartbeat_deadline(), TimeoutType::Heartbeat),
        ]
        .into_iter()
        .filter_map(|(at, kind)| Some((at?, kind)))
        .min_by_key(|(at, _)| *at)
    }

    fn heartbeat_deadline(&self) -> Option<Time> {
        let started_at = self.started_at.filter(|_| self.is_running())?;
        let heard_at = started_at.max(self.heartbeat_at.unwrap_or(started_at));
        heard_at.deadline(self.options.heartbeat_timeout).max(self.heartbeat_grace_until)
    }

    /// Silence while the server was away says nothing of the worker, and a retry would run beside it.
    /// Returns whether the worker has been given more time.
    fn grant_heartbeat_grace(&mut self, cx: &Context) -> bool {
        let until = cx.serving_since + span(self.options.heartbeat_timeout).min(HEARTBEAT_INTERVAL_MAX);
        // Shards that keep moving must not extend a grace, but one that ended during an outage was of no use.
        let is_granted =
            until > cx.now && self.heartbeat_grace_until.is_none_or(|end| end < cx.serving_since);
        if is_granted {
            self.heartbeat_grace_until = Some(until);
        }
        is_granted
    }

    pub fn start(&mut self, cx: &Context, worker: &str) {
        assert!(!self.is_running(), "an activity would have two attempts running");
        self.set_phase(Phase::Running);
        self.started_at = Some(cx.now);
        self.stamp = cx.new_stamp();
        self.worker = worker.to_owned();
    }

    /// Has the present attempt wait for a worker from `ready_at` on.
    pub fn requeue(&mut self, now: Time, ready_at: Time) {
        self.set_phase(if ready_at > now { Phase::BackingOff } else { Phase::Queued });
        self.ready_at = ready_at;
        self.started_at = None;
        self.stamp = 0;
        self.options_at_start = None;
        self.heartbeat_grace_until = None;
    }

    /// A backoff under way follows the new retry policy.
    pub fn set_options(&mut self, now: Time, options: ActivityOptions) {
        let replaced = std::mem::replace(&mut self.options, options);
        if self.is_running() {
            self.options_at_start.get_or_insert(Box::new(replaced.clone()));
        }
        self.original_options.get_or_insert(Box::new(replaced));
        if let (Phase::BackingOff, Some(failed_at), Some(policy)) =
            (self.phase(), self.last_failed_at, &self.options.retry_policy)
        {
            self.requeue(now, now.max(failed_at + retry::backoff(policy, self.attempt - 1)));
        }
    }

    pub fn heartbeat(&mut self, now: Time, details: Option<Payloads>) {
        self.heartbeat_at = Some(now);
        self.heartbeat_details = details;
        self.heartbeat_grace_until = None;
    }

    pub fn clear_heartbeat(&mut self) {
        self.heartbeat_at = None;
        self.heartbeat_details = None;
    }

    /// Ends the present attempt and arranges the next, or says why there is none.
    pub fn retry(&mut self, cx: &Context, failure: &Failure) -> Result<(), RetryState> {
        if self.is_cancel_requested() {
            return Err(RetryState::CancelRequested);
        }
        if let Some(FailureInfo::TimeoutFailureInfo(info)) = &failure.failure_info
            && matches!(info.timeout_type(), TimeoutType::ScheduleToStart | TimeoutType::ScheduleToClose)
        {
            return Err(RetryState::Timeout);
        }
        let policy = self.options.retry_policy.as_ref();
        let delay = match retry::delay(policy, self.attempt, failure, cx.now, self.give_up_at()) {
            // The operator who paused the activity gets the chance to mend it.
            Err(RetryState::MaximumAttemptsReached | RetryState::Timeout) if self.pause.is_some() => {
                Duration::ZERO
            }
            delay => delay?,
        };
        self.attempt = self.attempt.saturating_add(1);
        self.last_failure = Some(Box::new(shorten(failure, cx.limits.retry_failure_bytes)));
        self.last_failed_at = Some(cx.now);
        self.is_reset = false;
        if std::mem::take(&mut self.reset_clears_heartbeat) {
            self.clear_heartbeat();
        }
        self.requeue(cx.now, cx.now + delay);
        cx.record_metric(MetricEvent::Attempt(AttemptOutcome::Retried));
        Ok(())
    }

    /// Acts on the deadline that has come. If that ends the activity, gives its failure.
    pub fn wake(&mut self, cx: &Context) -> Option<(Failure, RetryState)> {
        let Some((_, kind)) = self.next_timeout().filter(|(at, _)| *at <= cx.now) else {
            // No timeout is due, so the backoff has ended.
            self.requeue(cx.now, self.ready_at);
            return None;
        };
        if kind == TimeoutType::Heartbeat && self.grant_heartbeat_grace(cx) {
            return None;
        }
        let mut failure = timeout(format!("activity {kind:?} timeout"), kind);
        let Err(retry_state) = self.retry(cx, &failure) else { return None };
        if retry_state == RetryState::Timeout
            && matches!(kind, TimeoutType::StartToClose | TimeoutType::Heartbeat)
        {
            let message = "activity ScheduleToClose timeout leaves no time for another attempt";
            failure = timeout(message.to_owned(), TimeoutType::ScheduleToClose);
        }
        if let Some(FailureInfo::TimeoutFailureInfo(info)) = &mut failure.failure_info {
            info.last_heartbeat_details = self.heartbeat_details.clone();
        }
        failure.cause = self.last_failure.clone();
        cx.record_metric(MetricEvent::Attempt(AttemptOutcome::TimedOut));
        Some((failure, retry_state))
    }

    pub fn describe(&self) -> PendingActivityInfo {
        let state = match (self.is_running(), self.pause.is_some()) {
            _ if self.is_cancel_requested() => PendingActivityState::CancelRequested,
            (true, true) => PendingActivityState::PauseRequested,
            (true, false) => PendingActivityState::Started,
            (false, true) => PendingActivityState::Paused,
            (false, false) => PendingActivityState::Scheduled,
        };
        let retry_at = (self.phase() == Phase::BackingOff && self.pause.is_none()).then_some(self.ready_at);
        let queue = |queue: &TaskQueue| TaskQueue {
            name: queue.name.clone(),
            normal_name: queue.name.clone(),
            kind: 0,
        };
        let task_queue = self.options.task_queue.as_ref().map(queue);
        PendingActivityInfo {
            activity_id: self.id.clone(),
            activity_type: Some(self.type_name.clone().into()),
            state: state.into(),
            heartbeat_details: self.heartbeat_details.clone(),
            last_heartbeat_time: self.heartbeat_at.and_then(Time::wire),
            last_started_time: self.started_at.and_then(Time::wire),
            attempt: self.attempt,
            maximum_attempts: self.options.retry_policy.as_ref().map_or(0, |policy| policy.maximum_attempts),
            scheduled_time: self.ready_at.wire(),
            expiration_time: self.give_up_at().and_then(Time::wire),
            last_failure: self.last_failure.as_deref().cloned(),
            last_worker_identity: self.worker.clone(),
            current_retry_interval: retry_at
                .zip(self.last_failed_at)
                .and_then(|(to, from)| wire_span(to - from)),
            last_attempt_complete_time: self.last_failed_at.and_then(Time::wire),
            next_attempt_schedule_time: retry_at.and_then(Time::wire),
            paused: self.pause.is_some(),
            pause_info: self.pause.as_deref().cloned(),
            priority: self.options.priority.clone(),
            activity_options: Some(ActivityOptions { task_queue, ..self.options.clone() }),
            ..Default::default()
        }
    }
}

fn queue_of(namespace: NamespaceKey, options: &ActivityOptions) -> QueueId {
    let name = options.task_queue.as_ref().map(|queue| queue.name.clone()).unwrap_or_default();
    QueueId::new(namespace, TaskQueueType::Activity, name)
}
