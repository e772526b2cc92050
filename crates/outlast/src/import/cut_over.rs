//! The last pass: makes sure that nothing but time moves the source, and then lets the copies run.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::{TryStreamExt, stream};
use outlast_core::Time;
use outlast_proto::api::*;
use outlast_proto::import::ImportRunRequest;

use super::Import;
use super::ledger::{Entry, Severity, State, subject};
use super::progress::say;
use super::schedules::Staging;

/// The pause between passes, so that whatever still runs shows itself.
const PASS_PAUSE: Duration = Duration::from_secs(3);
/// Temporal's lists lag behind its runs. A list that gains nothing in this time is taken to have caught up.
const LIST_LAG_MAX: Duration = Duration::from_secs(10);
/// An idle worker shows itself only when it begins a poll, and a poll lasts a minute.
const POLL_MAX: Duration = Duration::from_secs(70);
const QUEUES_AT_ONCE: usize = 32;
/// Longer than the first attempts of a workflow task can run.
const SETTLE_MAX: Duration = Duration::from_secs(150);
/// The identities in the events that a server causes by itself.
const SERVERS: [&str; 2] = ["history-service", "temporal-sys-parent-close-policy-workflow"];

impl Import {
    /// Gives what to print.
    pub(super) async fn cut_over(&self) -> Result<String> {
        self.note_unpaused_schedules(Severity::Moving).await?;
        self.require_standstill()?;
        self.pass(1).await?;
        self.note_pollers(Severity::Moving).await?;
        self.require_standstill()?;
        self.pass_until_settled().await?;
        self.note_unpaused_schedules(Severity::Moving).await?;
        self.copy_schedules(Staging::Stage).await?;
        self.list_leftovers().await?;
        self.note_pollers(Severity::Moving).await?;
        self.require_standstill()?;
        ensure!(
            self.ledger.count_notes(Severity::Fault)? == 0,
            "nothing was cut over, because not everything could be carried over; mend that, or leave it out with --query"
        );
        let losses = self.ledger.losses()?.join(",");
        ensure!(
            losses.is_empty(),
            "nothing was cut over, because of the losses above; mend them, or add --accept-loss {losses}"
        );

        self.lengthen_retention().await?;
        let release = async |entry: &mut Entry| {
            self.to
                .import(ImportRunRequest { releases: true, ..self.to.request_for(&entry.run) })
                .await
                .map(drop)
        };
        self.each_run("Releasing".to_owned(), &[State::Open, State::Closed], release).await?;
        let schedules = self.copy_schedules(Staging::Release).await?;
        let summary = self.ledger.summary()?;
        Ok(format!(
            "Cut over {summary}, and {schedules} schedules. Point workers and clients at the target, and unpause schedules there."
        ))
    }

    /// Makes passes until no run is about to change, and the source's lists have stood still.
    async fn pass_until_settled(&self) -> Result<()> {
        let began_at = Instant::now();
        let mut others = self.list_others().await?;
        for number in 2.. {
            // A message that arrives during a pass may come after the pass has read its receiver.
            let was_settled = self.ledger.count(State::Unsettled)? == 0;
            let changed_at = self.lists_changed_at.get();
            tokio::time::sleep(LIST_LAG_MAX.saturating_sub(changed_at.elapsed()).max(PASS_PAUSE)).await;
            let earlier = std::mem::replace(&mut others, self.list_others().await?);
            if !others.schedules.is_subset(&earlier.schedules) || others.activities > earlier.activities {
                self.lists_changed_at.set(Instant::now());
            }
            self.pass(number).await?;
            self.require_standstill()?;
            if self.lists_changed_at.get() != changed_at {
                say("The source's lists are still catching up.");
            } else if was_settled && self.ledger.count(State::Unsettled)? == 0 {
                break;
            } else if began_at.max(changed_at).elapsed() > SETTLE_MAX {
                let text = "it still has a workflow task running, or a message under way";
                let note =
                    async |entry: &mut Entry| self.ledger.note(Severity::Moving, &subject(&entry.run), text);
                self.each_run(String::new(), &[State::Unsettled], note).await?;
                self.require_standstill()?;
            }
        }
        Ok(())
    }

    async fn list_others(&self) -> Result<Others> {
        if self.query.is_some() {
            return Ok(Others::default());
        }
        Ok(Others {
            schedules: self.from.schedule_ids().await?,
            activities: self.count_open_activities().await?,
        })
    }

    fn require_standstill(&self) -> Result<()> {
        ensure!(
            self.ledger.count_notes(Severity::Moving)? == 0,
            "nothing was cut over, because the source is still moving; stop its clients and workers, and pause its schedules"
        );
        Ok(())
    }

    pub(super) async fn note_unpaused_schedules(&self, severity: Severity) -> Result<()> {
        if self.query.is_some() {
            return Ok(());
        }
        let check = async |id: &str, schedule: DescribeScheduleResponse| {
            let state = schedule.schedule.and_then(|it| it.state).unwrap_or_default();
            if state.paused || schedule.info.is_some_and(|info| info.future_action_times.is_empty()) {
                return Ok(());
            }
            self.ledger.note(severity, &format!("schedule {id:?}"), "it is not paused")
        };
        self.each_schedule(check).await
    }

    /// An idle worker moves no run, but it would do the source's work once a timer fires there.
    pub(super) async fn note_pollers(&self, severity: Severity) -> Result<()> {
        let check = async |queue: String| {
            let now = Time::from(jiff::Timestamp::now());
            let mut pollers = self.from.describe_queue(&queue, TaskQueueType::Workflow).await?.pollers;
            pollers.extend(self.from.describe_queue(&queue, TaskQueueType::Activity).await?.pollers);
            let latest = pollers.into_iter().map(|it| (now - time(it.last_access_time), it.identity)).min();
            let Some((age, worker)) = latest.filter(|(age, _)| *age < POLL_MAX) else { return Ok(()) };
            let age = age.as_secs();
            let left = POLL_MAX.as_secs() - age;
            let text = format!(
                "{worker:?} polled it {age} s ago; if that worker has stopped, try again in {left} s"
            );
            self.ledger.note(severity, &format!("task queue {queue:?}"), text)
        };
        stream::iter(self.ledger.queues()?.into_iter().map(Ok))
            .try_for_each_concurrent(QUEUES_AT_ONCE, check)
            .await
    }
}

/// What the source lists beside runs.
#[derive(Default)]
struct Others {
    schedules: BTreeSet<String>,
    /// The number of standalone activities that are open.
    activities: i64,
}

fn time(time: Option<Timestamp>) -> Time {
    time.unwrap_or_default().into()
}

/// When a worker last did something to the run that its history does not show.
pub fn touched_at(run: &DescribeWorkflowExecutionResponse) -> Time {
    let activities = run.pending_activities.iter().flat_map(|activity| {
        let cause = activity.last_failure.as_ref().and_then(|failure| failure.failure_info.as_ref());
        let has_timed_out = matches!(cause, Some(FailureInfo::TimeoutFailureInfo(_)));
        let failed_at = activity.last_attempt_complete_time.filter(|_| !has_timed_out);
        [activity.last_started_time, activity.last_heartbeat_time, failed_at]
    });
    activities
        .chain(run.pending_workflow_task.map(|task| task.started_time))
        .map(time)
        .max()
        .unwrap_or_default()
}

/// Whether a client or a worker has caused the event since `began_at`. `state` is the run's, a pass ago.
pub fn is_movement(state: State, began_at: Time, event: &HistoryEvent) -> bool {
    use EventKind::*;
    // An old event may have lain in a buffer, or in a run that lists did not show yet.
    if state != State::Open && time(event.event_time) < began_at {
        return false;
    }
    // What one run's events cause in another is judged in the first.
    match &event.attributes {
        Some(WorkflowExecutionStartedEventAttributes(it)) => {
            it.continued_execution_run_id.is_empty() && it.parent_workflow_execution.is_none()
        }
        Some(WorkflowTaskFailedEventAttributes(it)) => !SERVERS.contains(&&*it.identity),
        Some(WorkflowExecutionTerminatedEventAttributes(it)) => !SERVERS.contains(&&*it.identity),
        Some(WorkflowExecutionCancelRequestedEventAttributes(it)) => !SERVERS.contains(&&*it.identity),
        Some(WorkflowExecutionSignaledEventAttributes(it)) => !SERVERS.contains(&&*it.identity),
        Some(
            TimerFiredEventAttributes(_)
            | WorkflowTaskScheduledEventAttributes(_)
            | WorkflowTaskTimedOutEventAttributes(_)
            | WorkflowExecutionTimedOutEventAttributes(_)
            // This event is written when the attempt ends, even if it times out.
            | ActivityTaskStartedEventAttributes(_)
            | ActivityTaskTimedOutEventAttributes(_)
            | NexusOperationTimedOutEventAttributes(_)
            | ChildWorkflowExecutionStartedEventAttributes(_)
            | StartChildWorkflowExecutionFailedEventAttributes(_)
            | ChildWorkflowExecutionCompletedEventAttributes(_)
            | ChildWorkflowExecutionFailedEventAttributes(_)
            | ChildWorkflowExecutionCanceledEventAttributes(_)
            | ChildWorkflowExecutionTimedOutEventAttributes(_)
            | ChildWorkflowExecutionTerminatedEventAttributes(_)
            | ExternalWorkflowExecutionSignaledEventAttributes(_)
            | SignalExternalWorkflowExecutionFailedEventAttributes(_)
            | ExternalWorkflowExecutionCancelRequestedEventAttributes(_)
            | RequestCancelExternalWorkflowExecutionFailedEventAttributes(_),
        ) => false,
        _ => true,
    }
}
