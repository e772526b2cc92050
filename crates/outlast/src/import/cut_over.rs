//! The last pass: makes sure that nothing but time moves the source, and then lets the copies run.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use outlast_core::Time;
use outlast_proto::api::*;
use outlast_proto::import::ImportRunRequest;

use super::Import;
use super::ledger::{Entry, Gravity, State, subject};

/// Between passes, so that whatever still runs shows itself, and lists catch up.
const QUIET: Duration = Duration::from_secs(3);
/// Longer than the first attempts of a workflow task can run.
const SETTLE_MAX: Duration = Duration::from_secs(150);
/// Who signs what a server does by itself.
const SERVERS: [&str; 2] = ["history-service", "temporal-sys-parent-close-policy-workflow"];

impl Import {
    /// Gives what to print.
    pub(super) async fn cut_over(&self) -> Result<String> {
        self.require_paused_schedules().await?;
        self.require_no(Gravity::Moving)?;
        self.pass(1).await?;
        let (polls, began_at) = (self.polls().await?, Instant::now());
        for number in 2.. {
            // A message that arrives during a pass may miss its receiver's turn in it.
            let was_settled = self.ledger.count(State::Unsettled)? == 0;
            tokio::time::sleep(QUIET).await;
            self.pass(number).await?;
            for ((queue, _, worker), _) in
                self.polls().await?.iter().filter(|(by, at)| polls.get(by) < Some(at))
            {
                self.ledger.note(
                    Gravity::Moving,
                    &format!("task queue {queue:?}"),
                    format_args!("{worker:?} polls it"),
                )?;
            }
            self.require_no(Gravity::Moving)?;
            if was_settled && self.ledger.count(State::Unsettled)? == 0 {
                break;
            } else if began_at.elapsed() > SETTLE_MAX {
                let text = "it still has a workflow task running, or a message under way";
                let note =
                    async |entry: &mut Entry| self.ledger.note(Gravity::Moving, &subject(&entry.run), text);
                self.each_run(String::new(), &[State::Unsettled], note).await?;
                self.require_no(Gravity::Moving)?;
            }
        }
        self.require_paused_schedules().await?;
        self.carry_schedules(false).await?;
        self.list_leftovers().await?;
        self.require_no(Gravity::Moving)?;
        self.require_no(Gravity::Fault)?;

        let release = async |entry: &mut Entry| {
            self.to.import(ImportRunRequest { releases: true, ..self.to.about(&entry.run) }).await.map(drop)
        };
        self.each_run("Releasing".to_owned(), &[State::Open, State::Closed], release).await?;
        let (schedules, tally) = (self.carry_schedules(true).await?, self.ledger.tally()?);
        Ok(format!(
            "Cut over {tally}, and {schedules} schedules. Point workers and clients at the target, and unpause schedules there."
        ))
    }

    fn require_no(&self, gravity: Gravity) -> Result<()> {
        let advice = match gravity {
            Gravity::Moving => {
                "the source is still moving; stop its clients and workers, and pause its schedules"
            }
            _ => "not everything could be carried over; mend that, or leave it out with --query",
        };
        ensure!(self.ledger.count_notes(gravity)? == 0, "nothing was cut over, because {advice}");
        Ok(())
    }

    async fn require_paused_schedules(&self) -> Result<()> {
        if self.query.is_some() {
            return Ok(());
        }
        let check = async |id: &str, schedule: DescribeScheduleResponse| {
            let state = schedule.schedule.and_then(|it| it.state).unwrap_or_default();
            if state.paused || schedule.info.is_some_and(|info| info.future_action_times.is_empty()) {
                return Ok(());
            }
            self.ledger.note(Gravity::Moving, &format!("schedule {id:?}"), "it is not paused")
        };
        self.each_schedule(check).await
    }

    /// When each worker last polled, by queue, kind of task and worker. An idle one moves no run.
    async fn polls(&self) -> Result<BTreeMap<(String, TaskQueueType, String), Time>> {
        let (mut polls, queues) = (BTreeMap::new(), self.queues.borrow().clone());
        for queue in queues {
            for kind in [TaskQueueType::Workflow, TaskQueueType::Activity] {
                let pollers = self.describe_queue(&queue, kind).await?.pollers.into_iter();
                polls.extend(
                    pollers.map(|it| ((queue.clone(), kind, it.identity), time(it.last_access_time))),
                );
            }
        }
        Ok(polls)
    }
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
    // It may have lain in a buffer, or in a run that lists did not show yet.
    if state != State::Open && time(event.event_time) < began_at {
        return false;
    }
    // What one run's events cause in another is judged in the first.
    match &event.attributes {
        Some(WorkflowExecutionStartedEventAttributes(a)) => {
            a.continued_execution_run_id.is_empty() && a.parent_workflow_execution.is_none()
        }
        Some(WorkflowTaskFailedEventAttributes(a)) => !SERVERS.contains(&&*a.identity),
        Some(WorkflowExecutionTerminatedEventAttributes(a)) => !SERVERS.contains(&&*a.identity),
        Some(WorkflowExecutionCancelRequestedEventAttributes(a)) => !SERVERS.contains(&&*a.identity),
        Some(WorkflowExecutionSignaledEventAttributes(a)) => !SERVERS.contains(&&*a.identity),
        Some(
            TimerFiredEventAttributes(_)
            | WorkflowTaskScheduledEventAttributes(_)
            | WorkflowTaskTimedOutEventAttributes(_)
            | WorkflowExecutionTimedOutEventAttributes(_)
            // It is written when the attempt ends, however that is.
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
