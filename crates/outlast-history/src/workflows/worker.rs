//! What workers call: polls, and the completion of workflow tasks.

use std::sync::Arc;

use bytes::Bytes;
use outlast_core::{NamespaceKey, Result, Selector};
use outlast_matching::Poll;
use outlast_proto::Spliced;
use outlast_proto::api::*;
use outlast_proto::token::TaskToken;

use super::Workflows;

impl Workflows {
    /// Gives the encoded response, which is empty if no task came.
    pub async fn poll(&self, poll: Poll) -> Result<Bytes> {
        let Some(dispatch) = self.shared().matching.poll(poll).await? else { return Ok(Bytes::new()) };
        // A worker that got an error would back off, and keep the queue's other tasks waiting.
        Ok(dispatch.encode(self.shared()).await.unwrap_or_default())
    }

    pub async fn complete_task(
        self: &Arc<Self>,
        token: TaskToken,
        mut request: RespondWorkflowTaskCompletedRequest,
    ) -> Result<Spliced<RespondWorkflowTaskCompletedResponse>> {
        let (identity, answers) = (request.identity.clone(), std::mem::take(&mut request.query_results));
        let step = self.on_execution(
            NamespaceKey(token.namespace),
            &token.workflow_id,
            Selector::run(&token.run_id),
            |tx| {
                let run = tx.execution.run()?;
                let completion = match run.complete_task(&tx.cx, &token, request)? {
                    Ok(completion) => completion,
                    Err(error) => return Ok(Err(error)),
                };
                // Before the next task is given the queries that are left.
                let answered = tx.live.take_answered(answers);
                let next_task =
                    completion.has_next_task.then(|| self.hand_over_task(run, tx.live, true)).flatten();
                let activities = self.start_eagerly(tx, &completion.eager_activities, &identity);
                tx.after_commit(answered);
                Ok(Ok((next_task, activities, completion.reset_history_event_id)))
            },
        );
        let (next_task, activities, reset_history_event_id) = step.await??;
        let mut response = Spliced::<RespondWorkflowTaskCompletedResponse>::default();
        response.message.reset_history_event_id = reset_history_event_id;
        // The completion is durable, so it must not fail now. A task that cannot be read is taken back.
        if let Some(task) = next_task
            && let Ok(task) = task.complete(self.shared()).await
        {
            (response.message.workflow_task, response.history) = (Some(task.message), task.history);
        }
        for activity in activities {
            response.message.activity_tasks.extend(activity.complete(self.shared()).await.ok());
        }
        Ok(response)
    }
}
