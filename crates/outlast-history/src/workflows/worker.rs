//! The completion of a workflow task, whose response may carry the tasks that follow from it.

use std::sync::Arc;

use outlast_core::run::{StartedActivity, StartedWorkflowTask};
use outlast_core::{EventId, NamespaceKey, Result, RunId, Selector, WorkflowId};
use outlast_proto::Spliced;
use outlast_proto::api::{RespondWorkflowTaskCompletedRequest, RespondWorkflowTaskCompletedResponse};
use outlast_proto::token::TaskToken;

use super::Workflows;
use crate::host::Service;
use crate::node::StartedTask;

struct Completed {
    /// Boxed, as are the futures that read the tasks, or every completion would carry room for them.
    next_task: Option<Box<StartedTask<StartedWorkflowTask>>>,
    activities: Vec<StartedTask<StartedActivity>>,
    reset_history_event_id: EventId,
}

impl Workflows {
    pub async fn complete_task(
        self: &Arc<Self>,
        token: TaskToken,
        mut request: RespondWorkflowTaskCompletedRequest,
    ) -> Result<Spliced<RespondWorkflowTaskCompletedResponse>> {
        let identity = request.identity.clone();
        let query_answers = std::mem::take(&mut request.query_results);
        let (namespace, selector) = (NamespaceKey(token.namespace), Selector::run(RunId(&token.run_id)));
        let step = self.on_execution(namespace, WorkflowId(&token.workflow_id), selector, |tx| {
            let run = tx.execution.run()?;
            let completion = match run.complete_task(&tx.cx, &token, request)? {
                Ok(completion) => completion,
                // The run has recorded that the task failed, so the step succeeds though the call does not.
                Err(refusal) => return Ok(Err(refusal)),
            };
            // Before the next task is given the queries that are left.
            let answer_queries = tx.live.take_answered(query_answers);
            // This worker has the run in its cache, so it needs only the new events.
            let is_partial = true;
            let next_task = if completion.has_next_task { run.started_task(is_partial) } else { None };
            let next_task = next_task.map(|started| Box::new(self.with_queries(started, run, tx.live)));
            let activities = self.start_eagerly(tx, &completion.eager_activities, &identity);
            tx.after_commit(answer_queries);
            let reset_history_event_id = completion.reset_history_event_id;
            Ok(Ok(Completed { next_task, activities, reset_history_event_id }))
        });
        let Completed { next_task, activities, reset_history_event_id } = step.await??;

        // The completion is durable, so it must not fail now. A task that cannot be read is requeued.
        let histories = &self.node().histories;
        let mut response = Spliced::<RespondWorkflowTaskCompletedResponse>::default();
        response.message.reset_history_event_id = reset_history_event_id.0;
        if let Some(task) = next_task
            && let Ok(task) = Box::pin(task.into_response(histories)).await
        {
            response.message.workflow_task = Some(task.message);
            response.history = task.history;
        }
        for activity in activities {
            let task = Box::pin(activity.into_response(histories)).await.ok();
            response.message.activity_tasks.extend(task.and_then(|task| task.decode().ok()));
        }
        Ok(response)
    }
}
