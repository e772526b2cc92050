//! Sending an update and waiting for it.

use std::sync::Arc;

use outlast_core::run::{Started, UpdateProgress, check_update, update_selector};
use outlast_core::{Error, NamespaceKey, OwnedRunId, Result, RunId, Selector, WorkflowId, require, validate};
use outlast_matching::Until;
use outlast_proto::api::update::{Outcome, Request, UpdateRef, WaitPolicy, outcome};
use outlast_proto::api::{UpdateWorkflowExecutionLifecycleStage as Stage, *};

use super::{Workflows, member};
use crate::host::{Service, Transaction, Watch};

/// The places of the two operations of an update-with-start, by which an error says which one failed.
const START: usize = 0;
const UPDATE: usize = 1;

struct Waiting {
    reference: UpdateRef,
    watch: Watch<Result<UpdateProgress>>,
}

/// Waits from this step on, so that a rejection, which leaves no trace, cannot be missed.
fn watch(
    tx: &mut Transaction<Workflows>,
    run_id: OwnedRunId,
    update_id: String,
    stage: Stage,
) -> Result<Waiting> {
    let workflow_execution =
        WorkflowExecution { workflow_id: tx.entity_id.name.clone(), run_id: run_id.clone().into() };
    let reference = UpdateRef { workflow_execution: Some(workflow_execution), update_id: update_id.clone() };
    let watch = tx.watch(move |execution| {
        let run = member(execution, run_id.borrowed())?;
        match run.update_progress(&update_id) {
            Ok(UpdateProgress::Admitted) if stage > Stage::Admitted => None,
            Ok(UpdateProgress::Accepted) if stage > Stage::Accepted => None,
            progress => Some(progress),
        }
    })?;
    Ok(Waiting { reference, watch })
}

fn admit(
    tx: &mut Transaction<Workflows>,
    run_id: OwnedRunId,
    request: Request,
    stage: Stage,
) -> Result<Waiting> {
    let update_id = request.meta.clone().unwrap_or_default().update_id;
    let deleted = || Error::not_found("the run that this request started has since been deleted");
    member(tx.execution, run_id.borrowed()).ok_or_else(deleted)?.admit_update(&tx.cx, request)?;
    watch(tx, run_id, update_id, stage)
}

impl Workflows {
    fn check_request(&self, request: UpdateWorkflowExecutionRequest) -> Result<(Request, Stage)> {
        let update = request.request.unwrap_or_default();
        check_update(&self.node().limits, &update)?;
        match request.wait_policy.unwrap_or_default().lifecycle_stage() {
            Stage::Admitted => {
                Err(Error::Denied("waiting only until an update is admitted is not allowed".into()))
            }
            Stage::Unspecified => Ok((update, Stage::Completed)),
            stage => Ok((update, stage)),
        }
    }

    pub async fn update(
        self: &Arc<Self>,
        namespace: NamespaceKey,
        mut request: UpdateWorkflowExecutionRequest,
        until: Until,
    ) -> Result<UpdateWorkflowExecutionResponse> {
        let execution = request.workflow_execution.take().unwrap_or_default();
        let run_id = RunId(&execution.run_id);
        let first_run_id = OwnedRunId(request.first_execution_run_id.clone());
        let (update, stage) = self.check_request(request)?;
        let selector = update_selector(run_id, update.meta.as_ref().map_or("", |meta| &meta.update_id));
        let waiting = self.on_execution(namespace, WorkflowId(&execution.workflow_id), selector, |tx| {
            let run = tx.execution.update_target(run_id)?;
            run.require_chain(first_run_id.borrowed())?;
            let run_id = run.run_id().to_owned();
            admit(tx, run_id, update, stage)
        });
        self.await_update(namespace, waiting.await?, &until).await
    }

    pub async fn poll_update(
        self: &Arc<Self>,
        namespace: NamespaceKey,
        reference: UpdateRef,
        policy: Option<WaitPolicy>,
        until: Until,
    ) -> Result<UpdateWorkflowExecutionResponse> {
        let execution = reference.workflow_execution.unwrap_or_default();
        let run_id = RunId(&execution.run_id);
        let stage = policy.unwrap_or_default().lifecycle_stage();
        validate::length(&self.node().limits, "update_id", &reference.update_id)?;
        let selector = update_selector(run_id, &reference.update_id);
        let waiting = self.on_execution(namespace, WorkflowId(&execution.workflow_id), selector, |tx| {
            let run_id = tx.execution.update_target(run_id)?.run_id().to_owned();
            watch(tx, run_id, reference.update_id, stage)
        });
        self.await_update(namespace, waiting.await?, &until).await
    }

    /// Both take effect in one commit, or neither does.
    pub async fn update_with_start(
        self: &Arc<Self>,
        namespace: NamespaceKey,
        start: StartWorkflowExecutionRequest,
        request: UpdateWorkflowExecutionRequest,
        until: Until,
    ) -> Result<(Started, UpdateWorkflowExecutionResponse)> {
        check_start(&start)
            .and_then(|()| self.approve_callbacks(&start))
            .map_err(|error| error.in_operation(START))?;
        let checked = check_target(&start, &request).and_then(|()| self.check_request(request));
        let (update, stage) = checked.map_err(|error| error.in_operation(UPDATE))?;
        let update_id = update.meta.clone().unwrap_or_default().update_id;
        validate::name(&self.node().limits, "workflow_id", &start.workflow_id)?;
        loop {
            let mut lock = self.lock(namespace, &start.workflow_id).await;
            let by_update = update_selector(RunId::NONE, &update_id);
            let is_repeat = lock.peek(&by_update).await?.has_passed_on_update();
            let selector = if is_repeat { by_update } else { Selector::Start(start.request_id.clone()) };
            let both = lock.last_step(selector, |tx| {
                let started = if is_repeat {
                    let run = tx.execution.update_target(RunId::NONE);
                    let is_own = false;
                    run.map_err(|error| error.in_operation(UPDATE))?.started(is_own)
                } else {
                    let started = tx.execution.start_for_update(&tx.cx, start.clone(), &update_id);
                    started.map_err(|error| error.in_operation(START))?
                };
                let waiting = admit(tx, started.run_id.clone(), update.clone(), stage)
                    .map_err(|error| error.in_operation(UPDATE))?;
                Ok((started, waiting))
            });
            let (started, waiting) = both.await?;
            match self.await_update(namespace, waiting, &until).await {
                // The run that the update joined closed before seeing it. The caller wants a new one then.
                Err(Error::NotFound(_)) if !started.is_own && !until.has_passed() => {}
                response => return Ok((started, response.map_err(|error| error.in_operation(UPDATE))?)),
            }
        }
    }

    async fn await_update(
        self: &Arc<Self>,
        namespace: NamespaceKey,
        waiting: Waiting,
        until: &Until,
    ) -> Result<UpdateWorkflowExecutionResponse> {
        let Waiting { reference, watch } = waiting;
        let progress = match watch.wait(self.node(), until).await? {
            Some(progress) => progress?,
            None => {
                let execution = reference.workflow_execution.clone().unwrap_or_default();
                let look =
                    self.on_run(namespace, &execution, |run, _| run.update_progress(&reference.update_id));
                match look.await {
                    // The update was rejected just now. The caller sends it again, and hears why.
                    Err(Error::NotFound(_)) => UpdateProgress::Admitted,
                    progress => progress?,
                }
            }
        };
        let (stage, outcome) = match progress {
            UpdateProgress::Admitted => (Stage::Admitted, None),
            UpdateProgress::Accepted => (Stage::Accepted, None),
            UpdateProgress::Failed(failure) => {
                (Stage::Completed, Some(Outcome { value: Some(outcome::Value::Failure(*failure)) }))
            }
            UpdateProgress::Completed(event) => {
                match self.node().histories.read_event(&event).await?.attributes {
                    Some(EventKind::WorkflowExecutionUpdateCompletedEventAttributes(done)) => {
                        (Stage::Completed, done.outcome)
                    }
                    _ => return Err(Error::damaged("an update has no Completed event")),
                }
            }
        };
        Ok(UpdateWorkflowExecutionResponse {
            update_ref: Some(reference),
            outcome,
            stage: stage.into(),
            ..Default::default()
        })
    }
}

fn check_start(start: &StartWorkflowExecutionRequest) -> Result<()> {
    require!(start.cron_schedule.is_empty(), "cron_schedule is not allowed with an update");
    require!(
        start.workflow_start_delay.unwrap_or_default() == Default::default(),
        "workflow_start_delay is not allowed with an update"
    );
    require!(!start.request_eager_execution, "request_eager_execution is not allowed with an update");
    Ok(())
}

fn check_target(
    start: &StartWorkflowExecutionRequest,
    update: &UpdateWorkflowExecutionRequest,
) -> Result<()> {
    let WorkflowExecution { workflow_id, run_id } = update.workflow_execution.clone().unwrap_or_default();
    require!(workflow_id == start.workflow_id, "the update's workflow_id differs from the start's");
    require!(
        run_id.is_empty() && update.first_execution_run_id.is_empty(),
        "run ids are not allowed with a start"
    );
    Ok(())
}
