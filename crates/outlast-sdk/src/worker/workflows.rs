//! Takes a workflow task from the poll to its completion.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::OwnedSemaphorePermit;
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::cache::Cached;
use super::{WorkerState, keep_alive};
use crate::activity::Origin;
use crate::api::{self, CommandAttributes, Event, HistoryEvent, PollWorkflowTaskQueueResponse as Task};
use crate::client::{is_oversized, rpc};
use crate::replay::ledger::OpId;
use crate::replay::{Completion, Fault, Outcome, Progress, Run, RunHandle};
use crate::{Error, Result, race};

/// The share of a task's timeout after which it is completed, and another is asked for, so that local
/// activities can go on.
const TASK_HEARTBEAT_AT: f64 = 0.7;
const TASK_TIMEOUT_DEFAULT: Duration = Duration::from_secs(10);
/// More would keep a fan-out from spreading over the workers.
const EAGER_ACTIVITIES_MAX: usize = 3;

/// Yields nothing for an activity that the code stopped waiting for.
type LocalActivities = JoinSet<Option<(OpId, Outcome)>>;

impl WorkerState {
    pub(super) async fn poll_workflow(
        self: &Arc<Self>,
        queue: api::TaskQueue,
        slot: OwnedSemaphorePermit,
    ) -> Result<()> {
        let request = api::PollWorkflowTaskQueueRequest {
            namespace: self.client.namespace().into(),
            task_queue: Some(queue),
            worker_instance_key: self.sticky_queue.name.clone(),
            deployment_options: self.deployment_options(),
            identity: self.client.identity().into(),
            ..Default::default()
        };
        let task = rpc!(self.client, poll_workflow_task_queue, request).await?;
        if !task.task_token.is_empty() {
            self.spawn(slot, self.clone().handle_workflow_task(task));
        }
        Ok(())
    }

    async fn handle_workflow_task(self: Arc<Self>, task: Task) {
        let received = Instant::now();
        let run_id = task.workflow_execution.clone().unwrap_or_default().run_id;
        let entry = self.cache.check_out(&run_id);
        let mut cached = entry.lock().await;
        if task.query.is_some() {
            self.answer_query(task, &cached).await;
        } else {
            // A completion can bring the next task with it. Local activities run on across those.
            let mut next = Some((task, received));
            let mut locals = LocalActivities::new();
            while let Some((task, received)) = next {
                let next_task = self.process_task(task, received, &mut cached, &mut locals).await;
                next = next_task.map(|task| (task, Instant::now()));
            }
        }
        drop(cached);
        if self.cache.check_in(&run_id, entry) {
            self.counts.lock().cache_evictions += 1;
        }
    }

    /// Leaves the run in `cached` only if the server now agrees with it. Returns the next task, if given.
    async fn process_task(
        self: &Arc<Self>,
        mut task: Task,
        received: Instant,
        cached: &mut Option<Cached>,
        locals: &mut LocalActivities,
    ) -> Option<Task> {
        let is_cache_hit = self.look_up(&task, cached).is_some();
        let run = cached.take().filter(|_| is_cache_hit).map(|cached| cached.run);
        if run.is_none() {
            *locals = LocalActivities::new();
        }
        let origin = Origin::default();
        let (run, completion) = match self.run_task(&mut task, received, run, locals, &origin).await {
            Ok(ran) => ran,
            Err(fault) => {
                self.fail_task(&task, fault).await;
                return None;
            }
        };
        let closed = completion.closed;
        let unfinished = completion.unfinished;
        let response = match self.complete_task(&task, completion).await {
            Ok(response) => response,
            Err(error) if is_oversized(error.message()) => {
                self.fail_task(&task, Fault::new(error.context("the task's commands are too large"))).await;
                return None;
            }
            Err(error) => {
                // `UnhandledCommand` is no fault: an event came as the run ended, and the next task has it.
                if error.message() != "UnhandledCommand" {
                    tracing::warn!(%error, execution = ?task.workflow_execution, "the server refused a workflow task");
                }
                self.counts.lock().workflow_tasks_failed += 1;
                return None;
            }
        };
        self.counts.lock().workflow_tasks_completed += 1;

        let next = response.workflow_task.filter(|next| !next.task_token.is_empty());
        // Local activities stop with this chain of tasks, so a run that awaits them cannot be kept past it.
        let may_cache = if unfinished { next.is_some() } else { self.settings.cached_workflows_max > 0 };
        let mut keep = may_cache && !closed;
        let mut started_event_id = task.started_event_id;
        let is_discarded = response.reset_history_event_id != 0;
        if !is_discarded {
            origin.recorded.cancel();
        } else if keep {
            started_event_id = response.reset_history_event_id;
            keep = run.call(move |run| Ok(run.discard_task(started_event_id))).await.unwrap_or(false);
        }
        *cached = keep.then_some(Cached { run, started_event_id });
        next
    }

    /// The cached run, if it is in the state that the task follows. Counts the hit or the miss.
    fn look_up<'a>(&self, task: &Task, cached: &'a Option<Cached>) -> Option<&'a RunHandle> {
        let is_current =
            |it: &&Cached| it.started_event_id == task.previous_started_event_id && !it.run.is_lost();
        let run = cached.as_ref().filter(is_current).map(|cached| &cached.run);
        let mut counts = self.counts.lock();
        if run.is_some() {
            counts.cache_hits += 1;
        } else if task.previous_started_event_id > 0 {
            counts.cache_misses += 1;
        }
        run
    }

    fn host(&self, task: &Task) -> Result<RunHandle, Fault> {
        let workflows = self.workflows.clone();
        let converter = self.client.converter().clone();
        let workflow_id = task.workflow_execution.clone().unwrap_or_default().workflow_id;
        self.threads.host(|| Run::new(workflows, converter, workflow_id))
    }

    /// The task's events from all their pages, and with `from_start` those before them too.
    async fn events(&self, task: &mut Task, from_start: bool) -> Result<Vec<HistoryEvent>, Fault> {
        let execution = task.workflow_execution.clone();
        let fetch = async |token| {
            let events = self.client.events_from(execution.clone(), token).await;
            events.map_err(|error| Fault::new(error.context("cannot fetch the history")))
        };
        let mut events = task.history.take().unwrap_or_default().events;
        if !task.next_page_token.is_empty() {
            events.extend(fetch(std::mem::take(&mut task.next_page_token)).await?);
        }
        let first_id = events.first().map_or(i64::MAX, |event| event.event_id);
        if from_start && first_id > 1 {
            // The task's own events are kept, since the history may lack a speculative or transient task.
            let earlier = fetch(Vec::new()).await?.into_iter().take_while(|event| event.event_id < first_id);
            events.splice(..0, earlier);
        }
        if task.query.is_none() {
            events.truncate(events.partition_point(|event| event.event_id <= task.started_event_id));
            if events.last().is_none_or(|last| last.event_id != task.started_event_id) {
                return Err(Fault::new("the history ends before the task's start"));
            }
        }
        Ok(events)
    }

    async fn run_task(
        self: &Arc<Self>,
        task: &mut Task,
        received: Instant,
        run: Option<RunHandle>,
        locals: &mut LocalActivities,
        origin: &Origin,
    ) -> Result<(RunHandle, Completion), Fault> {
        let events = self.events(task, run.is_none()).await?;
        let run = match run {
            Some(run) => run,
            None => self.host(task)?,
        };
        let heartbeat_at = received + task_timeout(&events).mul_f64(TASK_HEARTBEAT_AT);
        let messages = std::mem::take(&mut task.messages);
        let queries = std::mem::take(&mut task.queries);
        let mut progress = run.call(move |run| run.start_task(&events, messages, queries)).await?;
        loop {
            let requests = match progress {
                Progress::Finished(completion) => return Ok((run, completion)),
                Progress::AwaitsLocalActivities(requests) => requests,
            };
            for request in requests {
                let activity = self.find_activity(request.name).map_err(Fault::new)?;
                let op = request.op;
                let unwanted = request.unwanted.clone();
                let execution = task.workflow_execution.clone();
                let outcome = self.clone().run_local_activity(
                    activity,
                    request,
                    execution.unwrap_or_default(),
                    origin.clone(),
                );
                locals.spawn(unwanted.run_until_cancelled_owned(async move { (op, outcome.await) }));
            }
            // The deadline goes first, or a stream of quick results could outlast the task.
            let must_end =
                race(tokio::time::sleep_until(heartbeat_at), origin.completion_requested.cancelled());
            progress = tokio::select! {
                biased;
                _ = must_end => Progress::Finished(run.call(|run| Ok(run.finish_task())).await?),
                Some(joined) = locals.join_next() => match joined.map_err(Fault::new)? {
                    Some((op, outcome)) => run.call(move |run| run.finish_local_activity(op, outcome)).await?,
                    None => Progress::AwaitsLocalActivities(Vec::new()),
                },
            };
        }
    }

    async fn complete_task(
        self: &Arc<Self>,
        task: &Task,
        mut completion: Completion,
    ) -> Result<api::RespondWorkflowTaskCompletedResponse> {
        for call in scheduled_activities(&mut completion.commands) {
            let is_registered = self.has_activity(call);
            keep_alive::set_default_timeouts(call, is_registered);
        }
        let takes_more_work = !self.draining.is_cancelled();
        let mut slots =
            if takes_more_work { self.reserve_activities(&mut completion.commands) } else { Vec::new() };
        let sticky = takes_more_work && self.settings.cached_workflows_max > 0;
        let request = api::RespondWorkflowTaskCompletedRequest {
            namespace: self.client.namespace().into(),
            identity: self.client.identity().into(),
            task_token: task.task_token.clone(),
            commands: completion.commands,
            messages: completion.messages,
            query_results: completion.query_results,
            sticky_attributes: sticky.then(|| api::StickyExecutionAttributes {
                worker_task_queue: Some(self.sticky_queue.clone()),
                schedule_to_start_timeout: api::duration(self.settings.sticky_timeout),
            }),
            force_create_new_workflow_task: completion.unfinished,
            return_new_workflow_task: sticky || completion.unfinished,
            deployment_options: self.deployment_options(),
            versioning_behavior: self.behavior(task.workflow_type.as_ref().map_or("", |it| &it.name)).into(),
            ..Default::default()
        };
        let mut response = rpc!(self.client, respond_workflow_task_completed, request).await?;
        for (activity, slot) in response.activity_tasks.drain(..).zip(slots.drain(..)) {
            self.spawn(slot, self.clone().handle_activity_task(activity));
        }
        Ok(response)
    }

    /// On another queue, the same name may belong to another SDK's worker.
    fn has_activity(&self, call: &api::ScheduleActivityTaskCommandAttributes) -> bool {
        call.task_queue.as_ref().is_some_and(|it| it.name == self.queue)
            && call.activity_type.as_ref().is_some_and(|it| self.activities.contains_key(it.name.as_str()))
    }

    /// Asks to be handed, with the server's answer, the activities that this worker has room for.
    fn reserve_activities(&self, commands: &mut [api::Command]) -> Vec<OwnedSemaphorePermit> {
        let mut slots = Vec::new();
        for call in scheduled_activities(commands) {
            if slots.len() < EAGER_ACTIVITIES_MAX
                && self.has_activity(call)
                && let Ok(slot) = self.activity_slots.clone().try_acquire_owned()
            {
                call.request_eager_execution = true;
                slots.push(slot);
            }
        }
        slots
    }

    async fn fail_task(&self, task: &Task, fault: Fault) {
        tracing::error!(execution = ?task.workflow_execution, task.attempt, "a workflow task failed: {}", fault.message);
        self.counts.lock().workflow_tasks_failed += 1;
        // Temporal retries a failed task at once. Letting later attempts time out keeps that from spinning.
        if task.attempt > 1 {
            return;
        }
        let request = api::RespondWorkflowTaskFailedRequest {
            namespace: self.client.namespace().into(),
            identity: self.client.identity().into(),
            task_token: task.task_token.clone(),
            cause: fault.cause.into(),
            failure: Some(self.client.converter().encode_error(Error::new(fault.message))),
            ..Default::default()
        };
        if let Err(error) = rpc!(self.client, respond_workflow_task_failed, request).await {
            tracing::warn!(%error, "cannot report a failed workflow task");
        }
    }

    /// Answers a query that came without a task. A run that was rebuilt for it is not kept.
    async fn answer_query(&self, mut task: Task, cached: &Option<Cached>) {
        let query = task.query.clone().unwrap_or_default();
        let answered = async {
            if let Some(run) = self.look_up(&task, cached) {
                return run.call(move |run| Ok(run.query(&query))).await;
            }
            let events = self.events(&mut task, true).await?;
            self.host(&task)?.call(move |run| run.replay(&events).map(|()| run.query(&query))).await
        };
        let result = answered.await.unwrap_or_else(|fault| {
            api::failed_query(self.client.converter().encode_error(Error::new(fault.message)))
        });
        let request = api::RespondQueryTaskCompletedRequest {
            namespace: self.client.namespace().into(),
            task_token: task.task_token,
            completed_type: result.result_type,
            query_result: result.answer,
            error_message: result.error_message,
            failure: result.failure,
            ..Default::default()
        };
        if let Err(error) = rpc!(self.client, respond_query_task_completed, request).await {
            tracing::warn!(%error, "cannot answer a query");
        }
    }
}

fn scheduled_activities(
    commands: &mut [api::Command],
) -> impl Iterator<Item = &mut api::ScheduleActivityTaskCommandAttributes> {
    commands.iter_mut().filter_map(|command| match &mut command.attributes {
        Some(CommandAttributes::ScheduleActivityTaskCommandAttributes(call)) => Some(call),
        _ => None,
    })
}

fn task_timeout(events: &[HistoryEvent]) -> Duration {
    let timeout = events.iter().rev().find_map(|event| match &event.attributes {
        Some(Event::WorkflowTaskScheduledEventAttributes(scheduled)) => {
            api::duration_if_set(scheduled.start_to_close_timeout)
        }
        _ => None,
    });
    timeout.unwrap_or(TASK_TIMEOUT_DEFAULT)
}
