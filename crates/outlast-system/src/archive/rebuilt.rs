//! The reads that need a run's state, which is rebuilt from its archived history.
//!
//! Each gives nothing unless it names a run, and that run is in the archive.

use outlast_core::namespace::Namespace;
use outlast_core::run::{Run, UpdateProgress};
use outlast_core::{Error, Result};
use outlast_history::HistoryReader;
use outlast_proto::api::update::{Outcome, UpdateRef, outcome};
use outlast_proto::api::*;
use tokio::time::Instant;

use super::Archive;

impl Archive {
    /// `inspect` sees each event go by.
    async fn rebuild(
        &self,
        namespace: &Namespace,
        execution: &WorkflowExecution,
        mut inspect: impl FnMut(&HistoryEvent),
    ) -> Result<Option<Run>> {
        let Some(mut source) = self.open_history(namespace, execution, 0).await? else { return Ok(None) };
        let mut run = Run::before_replay(namespace.key(), execution.clone());
        while let Some(event) = source.next().await? {
            inspect(&event);
            run.replay(vec![event]).map_err(Error::damaged)?;
        }
        if run.is_open() {
            return Err(Error::damaged("an archived history has no close event"));
        }
        Ok(Some(run))
    }

    pub async fn describe(
        &self,
        namespace: &Namespace,
        execution: &WorkflowExecution,
    ) -> Result<Option<DescribeWorkflowExecutionResponse>> {
        let run = self.rebuild(namespace, execution, |_| {}).await?;
        // History does not record that a callback was made, so each would seem to be waiting.
        Ok(run.map(|run| DescribeWorkflowExecutionResponse { callbacks: Vec::new(), ..run.describe() }))
    }

    pub async fn update_outcome(
        &self,
        namespace: &Namespace,
        reference: UpdateRef,
    ) -> Result<Option<UpdateWorkflowExecutionResponse>> {
        let mut recorded = None;
        let find_outcome = |event: &HistoryEvent| {
            if let Some(EventKind::WorkflowExecutionUpdateCompletedEventAttributes(done)) = &event.attributes
                && done.meta.as_ref().is_some_and(|meta| meta.update_id == reference.update_id)
            {
                recorded = done.outcome.clone();
            }
        };
        let execution = reference.workflow_execution.clone().unwrap_or_default();
        let Some(run) = self.rebuild(namespace, &execution, find_outcome).await? else { return Ok(None) };
        let outcome = match run.update_progress(&reference.update_id)? {
            UpdateProgress::Failed(failure) => {
                Some(Outcome { value: Some(outcome::Value::Failure(*failure)) })
            }
            _ => recorded,
        };
        Ok(Some(UpdateWorkflowExecutionResponse {
            update_ref: Some(reference),
            outcome,
            stage: UpdateWorkflowExecutionLifecycleStage::Completed.into(),
            ..Default::default()
        }))
    }

    pub async fn query(
        &self,
        namespace: &Namespace,
        request: QueryWorkflowRequest,
        until: Instant,
    ) -> Result<Option<QueryWorkflowResponse>> {
        let execution = request.execution.clone().unwrap_or_default();
        let Some(run) = self.rebuild(namespace, &execution, |_| {}).await? else { return Ok(None) };
        let read = GetWorkflowExecutionHistoryRequest { execution: Some(execution), ..Default::default() };
        let Some(first_page) = self.history(namespace, read, HistoryReader::default()).await? else {
            return Ok(None);
        };
        self.workflows.query_archived(&run, &first_page.message, request, until).await.map(Some)
    }
}
