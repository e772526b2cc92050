//! A run's part in task dispatch: which of its tasks are ready, and what starting one means.

use std::sync::Arc;

use outlast_core::deployment::VersionId;
use outlast_core::run::{Run, StartedActivity, StartedWorkflowTask};
use outlast_core::{Context, EventId, NamespaceKey, QueueId, Result, Task, validate};
use outlast_proto::api::{StartWorkflowExecutionRequest, TaskQueueType};
use outlast_proto::token::{TaskKind, TaskToken};

use super::Workflows;
use super::held_queries::HeldQueries;
use crate::dispatch::{TaskOwner, require_version_id};
use crate::host::Transaction;
use crate::node::{Dispatch, StartedTask};

impl TaskOwner for Workflows {
    fn start_queued(
        &self,
        tx: &mut Transaction<Self>,
        task: &Task,
        identity: &str,
        version_id: VersionId,
    ) -> Result<Option<Dispatch>> {
        let Some(run) = tx.execution.found() else { return Ok(None) };
        // A task whose time ran out a moment ago must not start.
        run.wake(&tx.cx);
        let wanted = run.reroute_task(&tx.cx, task.scheduled_event_id());
        if !run.has_queued(task) {
            return Ok(None);
        }
        require_version_id(task, wanted, version_id)?;
        Ok(Some(self.start_task(run, &tx.cx, tx.live, task, identity)))
    }

    async fn requeue(self: &Arc<Self>, token: &TaskToken) -> Result<()> {
        // These two kinds are stored nowhere. With its reply dropped, the caller looks for another worker.
        match token.kind() {
            TaskKind::Query => return self.take_query(token).map(drop),
            TaskKind::Nexus => return self.take_nexus_task(token).map(drop),
            _ => {}
        }
        let execution = token.execution();
        let step = self.on_run(NamespaceKey(token.namespace), &execution, |run, cx| {
            match token.kind() {
                TaskKind::Activity => run.requeue_activity(cx, token.clone()),
                _ => run.requeue_task(cx, token),
            }
            Ok(())
        });
        step.await
    }

    fn reroute(run: &mut Run, cx: &Context, task: &Task) {
        if run.has_queued(task) {
            run.reroute_task(cx, task.scheduled_event_id());
        }
    }

    fn skip_sticky_queue(run: &mut Run, cx: &Context, task: &Task) {
        if run.has_queued(task) && run.awaited_sticky_queue().is_some() {
            run.skip_sticky_queue(cx);
        }
    }
}

impl Workflows {
    /// Starts each task that the step has made ready, if a poller waits for it.
    pub(super) fn start_ready_tasks(&self, tx: &mut Transaction<Self>) {
        let Some(run) = tx.execution.newest().filter(|run| run.is_open()) else { return };
        let (_, mut ready) = run.backlog_changes();
        if let Some(first) = ready.first()
            && run.awaited_sticky_queue().as_ref() == Some(&first.queue)
            && self.dispatcher.is_sticky_worker_unavailable(&first.queue)
        {
            run.skip_sticky_queue(&tx.cx);
            (_, ready) = run.backlog_changes();
        }
        let mut deliveries = Vec::new();
        for task in &ready {
            if let Some(poller) = self.dispatcher.claim_poller(task) {
                let dispatch = self.start_task(run, &tx.cx, tx.live, task, &poller.poll.identity);
                deliveries.push((poller, dispatch));
            }
        }
        if !deliveries.is_empty() {
            tx.after_commit(|| {
                for (poller, dispatch) in deliveries {
                    poller.deliver(dispatch);
                }
            });
        }
    }

    fn start_task(
        &self,
        run: &mut Run,
        cx: &Context,
        queries: &HeldQueries,
        task: &Task,
        identity: &str,
    ) -> Dispatch {
        if task.queue.kind == TaskQueueType::Activity {
            let started = run.start_activity(cx, task.scheduled_event_id(), identity);
            return Dispatch::Activity(Box::new(self.dispatcher.track(started)));
        }
        let is_sticky = run.start_task(cx, identity);
        let started = run.started_task(is_sticky).expect("the workflow task has just started");
        Dispatch::Workflow(Box::new(self.with_queries(started, run, queries)))
    }

    /// Adds the queries that wait for the run's workflow task.
    pub(super) fn with_queries(
        &self,
        mut started: StartedWorkflowTask,
        run: &Run,
        queries: &HeldQueries,
    ) -> StartedTask<StartedWorkflowTask> {
        started.response.queries = queries.of(run);
        self.dispatcher.track(started)
    }

    /// Starts those of the activities that their queues let the worker have at once. The ids are in order.
    pub(super) fn start_eagerly(
        &self,
        tx: &mut Transaction<Self>,
        scheduled_event_ids: &[EventId],
        identity: &str,
    ) -> Vec<StartedTask<StartedActivity>> {
        let Some(run) = tx.execution.found().filter(|_| !scheduled_event_ids.is_empty()) else {
            return Vec::new();
        };
        let (_, ready) = run.backlog_changes();
        let mut activities = Vec::new();
        let mut permits = Vec::new();
        for task in
            ready.iter().filter(|task| scheduled_event_ids.binary_search(&task.scheduled_event_id()).is_ok())
        {
            if let Some(permit) = self.dispatcher.permit_eager(task) {
                activities.push(self.dispatcher.track(run.start_activity(
                    &tx.cx,
                    task.scheduled_event_id(),
                    identity,
                )));
                permits.push(permit);
            }
        }
        tx.after_commit(|| drop(permits));
        activities
    }

    /// Makes an eager start an ordinary one, unless its queue lets it begin at once.
    pub(super) fn permit_eager_start(
        &self,
        tx: &mut Transaction<Self>,
        request: &mut StartWorkflowExecutionRequest,
    ) -> Result<()> {
        validate::task_queue(&tx.cx.limits, &mut request.task_queue)?;
        validate::priority(request.priority.as_ref())?;
        let name = request.task_queue.clone().unwrap_or_default().name;
        let queue = QueueId::new(tx.entity_id.namespace, TaskQueueType::Workflow, name);
        let priority = request.priority.clone().unwrap_or_default();
        let takes_permit = !priority.fairness_key.is_empty();
        let first_task = Task { queue, priority, ready_at: tx.cx.now, id: 0, takes_permit };
        let permit = self.dispatcher.permit_eager(&first_task);
        request.request_eager_execution = permit.is_some();
        tx.after_commit(|| drop(permit));
        Ok(())
    }
}
