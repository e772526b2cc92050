//! Runs activities: those that the server hands out, with their heartbeats, and local ones.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::{OwnedSemaphorePermit, watch};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::{ActivityFn, WorkerState, keep_alive};
use crate::activity::Origin;
use crate::api::{self, Payloads, PollActivityTaskQueueResponse as Task, TimeoutType};
use crate::client::{Code, is_oversized, rpc};
use crate::replay::ledger::LocalRequest;
use crate::replay::{Outcome, panic_message};
use crate::{ActivityContext, ActivityInfo, Error, ErrorKind, Result};

/// Heartbeats are sent at a third of their timeout, so that one may be lost, and at least this often.
const HEARTBEAT_INTERVAL_MAX: Duration = Duration::from_secs(10);
/// How long an attempt may run on once the server has given it up. It may have no other limit.
const ABANDONED_GRACE: Duration = Duration::from_mins(1);

impl WorkerState {
    pub(super) async fn poll_activity(self: &Arc<Self>, slot: OwnedSemaphorePermit) -> Result<()> {
        let request = api::PollActivityTaskQueueRequest {
            namespace: self.client.namespace().into(),
            task_queue: api::queue(&self.queue),
            worker_instance_key: self.sticky_queue.name.clone(),
            deployment_options: self.deployment_options(),
            identity: self.client.identity().into(),
            ..Default::default()
        };
        let task = rpc!(self.client, poll_activity_task_queue, request).await?;
        if !task.task_token.is_empty() {
            self.spawn(slot, self.clone().handle_activity_task(task));
        }
        Ok(())
    }

    pub(super) fn find_activity(&self, name: &str) -> Result<Arc<ActivityFn>> {
        self.activities
            .get(name)
            .cloned()
            .ok_or_else(|| Error::unknown("activity", name, self.activities.keys()))
    }

    pub(super) async fn handle_activity_task(self: Arc<Self>, mut task: Task) {
        let api::WorkflowExecution { workflow_id, run_id } =
            task.workflow_execution.take().unwrap_or_default();
        let info = ActivityInfo {
            name: task.activity_type.take().unwrap_or_default().name,
            activity_id: std::mem::take(&mut task.activity_id),
            workflow_id,
            run_id: if run_id.is_empty() { std::mem::take(&mut task.activity_run_id) } else { run_id },
            attempt: task.attempt.unsigned_abs(),
        };
        let ctx = self.context(info, watch::Sender::new(task.heartbeat_details.take()), None);
        let input = task.input.take();
        let heartbeats = ctx.progress.subscribe();
        let attempt = async {
            let limit = api::duration_if_set(task.start_to_close_timeout).unwrap_or(Duration::MAX);
            match self.find_activity(&ctx.info.name) {
                Ok(activity) => self.attempt(activity, ctx.clone(), input, limit).await,
                Err(error) => Some(Err(error)),
            }
        };
        let mut cancel_requested = false;
        let outcome = tokio::select! {
            biased;
            outcome = attempt => outcome,
            () = self.send_heartbeats(&task, &ctx, heartbeats, &mut cancel_requested) => None,
        };
        // An attempt that passed its limit needs no report: the server has the same limit, and records a timeout.
        let Some(outcome) = outcome else { return };
        let reported = match outcome {
            Ok(result) => match self.report_success(&task, result).await {
                Err(error) if is_oversized(error.message()) => {
                    self.report_failure(&task, &ctx, error.context("the result is too large").non_retryable())
                        .await
                }
                reported => reported,
            },
            Err(error) if error.is_cancelled() && cancel_requested => self.report_cancellation(&task).await,
            Err(error) => self.report_failure(&task, &ctx, error).await,
        };
        if let Err(error) = reported {
            tracing::warn!(%error, activity = ?ctx.info, "the server did not take an activity's outcome");
        }
    }

    pub(super) async fn run_local_activity(
        self: Arc<Self>,
        activity: Arc<ActivityFn>,
        request: LocalRequest,
        execution: api::WorkflowExecution,
        origin: Origin,
    ) -> Outcome {
        let attempts = async {
            let progress = watch::Sender::new(None);
            let mut attempt = 0;
            loop {
                attempt += 1;
                let api::WorkflowExecution { workflow_id, run_id } = execution.clone();
                let name = request.name.into();
                let activity_id = format!("local-{}", request.op.0);
                let info = ActivityInfo { name, activity_id, workflow_id, run_id, attempt };
                let ctx = self.context(info, progress.clone(), Some(origin.clone()));
                let slot = self.local_activity_slots.acquire().await?;
                let outcome =
                    self.attempt(activity.clone(), ctx, request.input.clone(), request.start_to_close).await;
                drop(slot);
                let outcome = outcome.unwrap_or_else(|| Err(Error::timed_out(TimeoutType::StartToClose)));
                let Err(error) = &outcome else { return outcome };
                // A failure that the shutdown caused must not be recorded. Another worker will try again.
                if self.stopping.is_cancelled() {
                    return std::future::pending().await;
                }
                let Some(delay) = request.retry.delay_after(attempt, error) else { return outcome };
                sleep(delay).await;
            }
        };
        let outcome = timeout(request.schedule_to_close.unwrap_or(Duration::MAX), attempts).await;
        outcome.unwrap_or_else(|_| Err(Error::timed_out(TimeoutType::ScheduleToClose))).map_err(|error| {
            let info = api::FailureInfo::ActivityFailureInfo(Default::default());
            Error::with_info("activity failed", info).caused_by(error)
        })
    }

    fn context(
        &self,
        info: ActivityInfo,
        progress: watch::Sender<Option<Payloads>>,
        origin: Option<Origin>,
    ) -> ActivityContext {
        let converter = self.client.converter().clone();
        let shared = self.shared.clone();
        let info = Arc::new(info);
        let stop = self.stopping.child_token();
        ActivityContext { info, converter, shared, progress, stop, origin }
    }

    /// `None` if the attempt passed its limit and was dropped.
    async fn attempt(
        &self,
        activity: Arc<ActivityFn>,
        ctx: ActivityContext,
        input: Option<Payloads>,
        limit: Duration,
    ) -> Option<Outcome> {
        let info = ctx.info.clone();
        // The activity may have given clones of its context to other tasks, which should stop when it ends.
        let _stop_clones = ctx.stop.clone().drop_guard();
        let span = tracing::info_span!("activity", info.name, info.workflow_id, info.attempt);
        let run = AssertUnwindSafe(async move { activity(ctx, input).await }).catch_unwind().instrument(span);
        // In a task of its own, an activity that is slow to yield does not hold up its heartbeats.
        let outcome = match timeout(limit, AbortOnDropHandle::new(tokio::spawn(run))).await {
            Err(_timed_out) => None,
            Ok(Err(aborted)) => Some(Err(Error::from(aborted))),
            Ok(Ok(Err(panic))) => {
                let message = format!("the activity panicked: {}", panic_message(&*panic));
                Some(Err(Error::application("Panic", message)))
            }
            Ok(Ok(Ok(outcome))) => Some(outcome),
        };
        let error = match &outcome {
            Some(Ok(_)) => None,
            Some(Err(error)) => Some(error.to_string()),
            None => Some("timed out".to_owned()),
        };
        if let Some(error) = error {
            tracing::warn!(error, activity = ?info, "an attempt failed");
            self.counts.lock().activities_failed += 1;
        } else {
            self.counts.lock().activities_completed += 1;
        }
        outcome
    }

    /// Sends the first heartbeat at once, then only the latest of each interval. Returns when the server
    /// has given the attempt up, and it is time to drop it.
    async fn send_heartbeats(
        &self,
        task: &Task,
        ctx: &ActivityContext,
        mut heartbeats: watch::Receiver<Option<Payloads>>,
        cancel_requested: &mut bool,
    ) {
        let heartbeat_timeout = api::duration_if_set(task.heartbeat_timeout).unwrap_or(Duration::MAX);
        let interval = (heartbeat_timeout / 3).min(HEARTBEAT_INTERVAL_MAX);
        let is_kept_alive = keep_alive::is_requested(task);
        if is_kept_alive {
            // Most attempts end before they need one.
            let _ = timeout(interval, heartbeats.changed()).await;
        }
        loop {
            let silence_max = heartbeat_timeout.saturating_add(ABANDONED_GRACE);
            if !is_kept_alive && timeout(silence_max, heartbeats.changed()).await.is_err() {
                return;
            }
            let request = api::RecordActivityTaskHeartbeatRequest {
                namespace: self.client.namespace().into(),
                identity: self.client.identity().into(),
                task_token: task.task_token.clone(),
                details: heartbeats.borrow_and_update().clone(),
                ..Default::default()
            };
            let pause = sleep(interval);
            self.counts.lock().heartbeats_sent += 1;
            match rpc!(self.client, record_activity_task_heartbeat, request).await {
                Ok(answer) if answer.cancel_requested || answer.activity_paused || answer.activity_reset => {
                    *cancel_requested |= answer.cancel_requested;
                    ctx.stop.cancel();
                }
                Ok(_) => {}
                // The attempt timed out, or its workflow has ended.
                Err(error) if error.kind() == ErrorKind::Rpc(Code::NotFound) => {
                    ctx.stop.cancel();
                    return sleep(ABANDONED_GRACE).await;
                }
                Err(error) => tracing::warn!(%error, activity = ?ctx.info, "a heartbeat failed"),
            }
            pause.await;
        }
    }

    async fn report_success(&self, task: &Task, result: Option<Payloads>) -> Result<()> {
        let request = api::RespondActivityTaskCompletedRequest {
            namespace: self.client.namespace().into(),
            identity: self.client.identity().into(),
            task_token: task.task_token.clone(),
            result,
            ..Default::default()
        };
        rpc!(self.client, respond_activity_task_completed, request).await.map(drop)
    }

    async fn report_failure(&self, task: &Task, ctx: &ActivityContext, error: Error) -> Result<()> {
        let request = api::RespondActivityTaskFailedRequest {
            namespace: self.client.namespace().into(),
            identity: self.client.identity().into(),
            task_token: task.task_token.clone(),
            failure: Some(self.client.converter().encode_error(error.into_application())),
            // Throttling may have held this back, and the next attempt resumes from it.
            last_heartbeat_details: ctx.progress.borrow().clone(),
            ..Default::default()
        };
        rpc!(self.client, respond_activity_task_failed, request).await.map(drop)
    }

    async fn report_cancellation(&self, task: &Task) -> Result<()> {
        let request = api::RespondActivityTaskCanceledRequest {
            namespace: self.client.namespace().into(),
            identity: self.client.identity().into(),
            task_token: task.task_token.clone(),
            ..Default::default()
        };
        rpc!(self.client, respond_activity_task_canceled, request).await.map(drop)
    }
}
