//! Talking to one workflow.

use std::borrow::Borrow;
use std::marker::PhantomData;

use super::{Client, RunSummary, request_id, rpc};
use crate::api::{self, Event, TimeoutType, UpdateWorkflowExecutionLifecycleStage as Stage, update};
use crate::versioning::Override;
use crate::{Data, Error, Query, Result, Signal, Update};

/// A workflow whose result is an `O`. Messages go to the latest run with its id.
///
/// The handle that started a workflow cannot cancel, terminate or update a later one with the same id.
pub struct WorkflowHandle<O> {
    client: Client,
    id: String,
    run_id: String,
    /// Empty unless this handle started the workflow.
    first_run_id: String,
    output: PhantomData<fn() -> O>,
}

impl<O> Clone for WorkflowHandle<O> {
    fn clone(&self) -> Self {
        Self {
            client: self.client.clone(),
            id: self.id.clone(),
            run_id: self.run_id.clone(),
            first_run_id: self.first_run_id.clone(),
            output: PhantomData,
        }
    }
}

impl<O> std::fmt::Debug for WorkflowHandle<O> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("WorkflowHandle").field("id", &self.id).field("run_id", &self.run_id).finish()
    }
}

impl<O> WorkflowHandle<O> {
    pub(super) fn new(client: Client, id: String, run_id: String) -> Self {
        Self { client, id, run_id, first_run_id: String::new(), output: PhantomData }
    }

    pub(super) fn of_first_run(self) -> Self {
        Self { first_run_id: self.run_id.clone(), ..self }
    }

    /// The workflow's id.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The run that the start returned, if this handle came from a start.
    pub fn run_id(&self) -> Option<&str> {
        (!self.run_id.is_empty()).then_some(&self.run_id)
    }

    /// Waits for the end, following the workflow through continue-as-new, retries and cron.
    pub async fn result(&self) -> Result<O>
    where
        O: Data,
    {
        let mut run_id = self.run_id.clone();
        let converter = self.client.converter();
        loop {
            let (next_run_id, outcome) = match self.close_event(&run_id).await? {
                Event::WorkflowExecutionCompletedEventAttributes(end) => {
                    (end.new_execution_run_id, Ok(end.result))
                }
                Event::WorkflowExecutionContinuedAsNewEventAttributes(end) => {
                    (end.new_execution_run_id, Ok(None))
                }
                Event::WorkflowExecutionFailedEventAttributes(end) => {
                    (end.new_execution_run_id, Err(converter.error(end.failure)))
                }
                Event::WorkflowExecutionTimedOutEventAttributes(end) => {
                    (end.new_execution_run_id, Err(Error::timed_out(TimeoutType::StartToClose)))
                }
                Event::WorkflowExecutionCanceledEventAttributes(_) => return Err(Error::cancelled()),
                Event::WorkflowExecutionTerminatedEventAttributes(end) => {
                    return Err(Error::terminated(&end.reason));
                }
                other => return Err(Error::new(format!("the run ended with {:?}", other.event_type()))),
            };
            if next_run_id.is_empty() {
                return converter.decode(outcome?);
            }
            run_id = next_run_id;
        }
    }

    /// Returns once the signal is stored, which is before the workflow has read it.
    pub async fn signal<T: Data>(&self, signal: Signal<T>, value: impl Borrow<T>) -> Result<()> {
        let request = api::SignalWorkflowExecutionRequest {
            namespace: self.client.namespace().into(),
            workflow_execution: self.latest_run(),
            signal_name: signal.name.into(),
            input: self.client.converter().arguments(value.borrow())?,
            identity: self.client.identity().into(),
            request_id: request_id(),
            ..Default::default()
        };
        rpc!(self.client, signal_workflow_execution, request).await.map(drop)
    }

    /// Asks a worker. The answer reflects every signal that was stored before.
    pub async fn query<I: Data, R: Data>(&self, query: Query<I, R>, input: impl Borrow<I>) -> Result<R> {
        let query_args = self.client.converter().arguments(input.borrow())?;
        let request = api::QueryWorkflowRequest {
            namespace: self.client.namespace().into(),
            execution: self.latest_run(),
            query: Some(api::WorkflowQuery { query_type: query.name.into(), query_args, header: None }),
            ..Default::default()
        };
        self.client.converter().decode(rpc!(self.client, query_workflow, request).await?.query_result)
    }

    /// Sends an update and waits for its result.
    pub async fn update<I: Data, R: Data>(&self, update: Update<I, R>, input: impl Borrow<I>) -> Result<R> {
        self.start_update(&request_id(), update, input).await?.await
    }

    /// Sends an update and waits only until the workflow has accepted or refused it. The future that
    /// this returns gives the result or the refusal. A run takes each id once, and repeats its answer.
    pub async fn start_update<I: Data, R: Data, V: Borrow<I>>(
        &self,
        update_id: &str,
        update: Update<I, R>,
        input: V,
    ) -> Result<impl Future<Output = Result<R>> + use<O, I, R, V>> {
        let client = self.client.clone();
        let until = |stage: Stage| Some(update::WaitPolicy { lifecycle_stage: stage.into() });
        let args = client.converter().arguments(input.borrow())?;
        let request = api::UpdateWorkflowExecutionRequest {
            namespace: client.namespace().into(),
            workflow_execution: self.latest_run(),
            first_execution_run_id: self.first_run_id.clone(),
            wait_policy: until(Stage::Accepted),
            request: Some(update::Request {
                meta: Some(update::Meta { update_id: update_id.into(), identity: client.identity().into() }),
                input: Some(update::Input { name: update.name.into(), args, header: None }),
                ..Default::default()
            }),
        };
        // The server may forget an update until it is accepted, so the whole request is repeated until then.
        // Afterwards only the run that accepted it knows it, so the polls name that run.
        let accepted = loop {
            let response = rpc!(client, update_workflow_execution, request.clone()).await?;
            if response.stage() >= Stage::Accepted {
                break response;
            }
        };
        let poll = api::PollWorkflowExecutionUpdateRequest {
            namespace: request.namespace,
            update_ref: accepted.update_ref,
            identity: client.identity().into(),
            wait_policy: until(Stage::Completed),
        };
        Ok(async move {
            let mut outcome = accepted.outcome;
            let converter = client.converter();
            loop {
                match outcome.and_then(|outcome| outcome.value) {
                    Some(update::outcome::Value::Success(result)) => return converter.decode(Some(result)),
                    Some(update::outcome::Value::Failure(failure)) => {
                        return Err(converter.error(Some(failure)));
                    }
                    None => {
                        outcome = rpc!(client, poll_workflow_execution_update, poll.clone()).await?.outcome
                    }
                }
            }
        })
    }

    /// Asks the workflow to stop. It gets to clean up, and may refuse.
    pub async fn cancel(&self) -> Result<()> {
        let request = api::RequestCancelWorkflowExecutionRequest {
            namespace: self.client.namespace().into(),
            workflow_execution: self.latest_run(),
            first_execution_run_id: self.first_run_id.clone(),
            identity: self.client.identity().into(),
            request_id: request_id(),
            ..Default::default()
        };
        rpc!(self.client, request_cancel_workflow_execution, request).await.map(drop)
    }

    /// Ends the workflow at once, without running any more of its code.
    pub async fn terminate(&self, reason: &str) -> Result<()> {
        let request = api::TerminateWorkflowExecutionRequest {
            namespace: self.client.namespace().into(),
            workflow_execution: self.latest_run(),
            first_execution_run_id: self.first_run_id.clone(),
            identity: self.client.identity().into(),
            reason: reason.into(),
            ..Default::default()
        };
        rpc!(self.client, terminate_workflow_execution, request).await.map(drop)
    }

    /// Routes the workflow as given from its next task on, or with `None` as its workers say.
    pub async fn set_versioning(&self, routing: Option<Override>) -> Result<()> {
        let options = api::WorkflowExecutionOptions {
            versioning_override: routing.map(Override::into_wire),
            ..Default::default()
        };
        let request = api::UpdateWorkflowExecutionOptionsRequest {
            namespace: self.client.namespace().into(),
            workflow_execution: self.latest_run(),
            workflow_execution_options: Some(options),
            update_mask: Some(prost_wkt_types::FieldMask { paths: vec!["versioning_override".into()] }),
            identity: self.client.identity().into(),
        };
        rpc!(self.client, update_workflow_execution_options, request).await.map(drop)
    }

    /// The state of the latest run.
    pub async fn describe(&self) -> Result<RunSummary> {
        let namespace = self.client.namespace().into();
        let request = api::DescribeWorkflowExecutionRequest { namespace, execution: self.latest_run() };
        let response = rpc!(self.client, describe_workflow_execution, request).await?;
        Ok(RunSummary::new(response.workflow_execution_info.unwrap_or_default(), &self.client))
    }

    /// The events so far of the run that the start returned, or else of the latest run.
    pub async fn history(&self) -> Result<api::History> {
        self.client.history(&self.id, &self.run_id).await
    }

    fn latest_run(&self) -> Option<api::WorkflowExecution> {
        api::execution(&self.id, "")
    }

    async fn close_event(&self, run_id: &str) -> Result<Event> {
        let mut request = api::GetWorkflowExecutionHistoryRequest {
            namespace: self.client.namespace().into(),
            execution: api::execution(&self.id, run_id),
            wait_new_event: true,
            history_event_filter_type: api::HistoryEventFilterType::CloseEvent.into(),
            ..Default::default()
        };
        loop {
            let page = rpc!(self.client, get_workflow_execution_history, request.clone()).await?;
            match page.history.unwrap_or_default().events.pop().and_then(|event| event.attributes) {
                Some(event) => return Ok(event),
                None => request.next_page_token = page.next_page_token,
            }
        }
    }
}
