//! Updates: a request that the workflow may refuse without leaving a trace, or accept and answer.

use outlast_proto::api::{self, *};
use outlast_proto::{pack, unpack};
use prost::Message;

use super::commands::{CommandResult, Decision};
use super::task::TaskMode;
use super::{Run, no_such_run};
use crate::packed::PackableRow;
use crate::schema::run::{AdmittedUpdate, Update, WorkflowTask};
use crate::state::Row;
use crate::{
    Context, Error, EventId, Execution, HistorySlice, Limits, Result, RunId, Selector, require, validate,
};

/// From this attempt of its workflow task on, a run takes no updates or queries.
pub(super) const FAILING_ATTEMPT: i32 = 3;
/// Events that a capable worker can unlearn when a speculative task is discarded.
const DISCARDABLE_EVENTS: i64 = 10;

impl Row for Update {
    type Key = String;

    fn key(&self) -> String {
        self.id.clone()
    }
}

impl PackableRow for Update {
    fn id_mut(&mut self) -> &mut String {
        &mut self.id
    }

    fn is_settled(&self) -> bool {
        self.completed_event_id != 0
    }
}

impl Row for AdmittedUpdate {
    type Key = i64;

    fn key(&self) -> i64 {
        self.arrival
    }

    fn name(&self) -> Option<&str> {
        Some(id_of(&self.request))
    }
}

pub(super) fn id_of(request: &api::update::Request) -> &str {
    request.meta.as_ref().map_or("", |meta| &meta.update_id)
}

pub enum UpdateProgress {
    Admitted,
    Accepted,
    /// The outcome is in this event.
    Completed(HistorySlice),
    Failed(Box<Failure>),
}

pub fn check_update(limits: &Limits, request: &api::update::Request) -> Result<()> {
    require!(request.meta.is_some(), "request.meta is not set");
    validate::length(limits, "request.meta.update_id", id_of(request))?;
    validate::name(limits, "request.input.name", request.input.as_ref().map_or("", |input| &input.name))?;
    if !request.completion_callbacks.is_empty() {
        return Err(Error::Unimplemented("request.completion_callbacks are not supported".into()));
    }
    Ok(())
}

/// The selector of an update's step. Without a run id, an earlier run may have accepted the update already.
pub fn update_selector(run_id: RunId, update_id: &str) -> Selector {
    if run_id.is_none() { Selector::Update(update_id.to_owned()) } else { Selector::run(run_id) }
}

impl Execution<Run> {
    /// Whether the step's [`update_selector`] found a run whose effects the current run has taken over. To
    /// another chain, or after a reset that left the update out, the same id is a new update.
    pub fn has_passed_on_update(&self) -> bool {
        let Some(current) = &self.current else { return false };
        let past = self.past.as_deref().map(|run| (run.first_run_id(), run.recorded.closed_at));
        let deleted = self.found_tombstone.as_ref().map(|run| (RunId(&run.first_run_id), run.closed_at));
        let Some((first_run_id, Some(closed_at))) = past.or(deleted) else { return false };
        first_run_id == current.first_run_id() && !current.has_undone(closed_at)
    }

    /// The run that answers for an update. The step's selector is the update's.
    pub fn update_target(&mut self, run_id: RunId) -> Result<&mut Run> {
        if !run_id.is_none() {
            self.run()
        } else if self.has_passed_on_update() {
            let deleted = || Error::not_found("the update was accepted by a run that has since been deleted");
            self.past.as_deref_mut().ok_or_else(deleted)
        } else {
            self.current.as_deref_mut().ok_or_else(no_such_run)
        }
    }
}

fn aborted() -> Error {
    Error::not_found("workflow update was aborted by closing workflow")
}

fn server_refusal(kind: &str, message: &str) -> Failure {
    let info = ApplicationFailureInfo { r#type: kind.to_owned(), non_retryable: true, ..Default::default() };
    let failure_info = Some(FailureInfo::ApplicationFailureInfo(info));
    Failure { message: message.to_owned(), source: "Server".to_owned(), failure_info, ..Default::default() }
}

impl Run {
    pub(super) fn has_update_to_wait_for(&self, id: &str) -> bool {
        let is_completed = self.updates.get(id).is_some_and(|update| update.completed_event_id != 0);
        is_completed || (self.is_open() && self.knows_update(id))
    }

    /// The ids of the updates whose effects live on in the run that this one continued as. An update that the
    /// continue-as-new cut short has failed to its caller, who may send it again.
    pub(super) fn updates_passed_on(&self) -> impl Iterator<Item = String> {
        let has_continued = self.status() == WorkflowExecutionStatus::ContinuedAsNew;
        self.updates
            .rows()
            .filter(move |update| has_continued && update.completed_event_id != 0)
            .map(|update| update.id)
    }

    /// An update that a reset put back is forgotten, as any rejected one is, once a task has passed it over.
    pub(super) fn knows_update(&self, id: &str) -> bool {
        let is_live = |update: Update| {
            update.accepted_event_id != 0 || update.admitted_event_id > self.recorded.previous_started_id
        };
        self.updates.get(id).is_some_and(is_live) || self.admitted.named(id).is_some()
    }

    /// Does nothing for an update that the run knows already.
    pub fn admit_update(&mut self, cx: &Context, request: api::update::Request) -> Result<()> {
        let limits = &cx.limits;
        validate::payload(cx, "update input", request.input.as_ref())?;
        if self.knows_update(id_of(&request)) {
            return Ok(());
        }
        self.require_open()?;
        if self.recorded.pause.is_some() {
            return Err(Error::Precondition("Workflow is paused. Cannot update the workflow.".into()));
        }
        if self.working.task_failures + 1 >= FAILING_ATTEMPT {
            let message = "Unable to perform workflow execution update due to Workflow Task in failed state.";
            return Err(Error::NotReady(message.into()));
        }
        self.require_not_closing()?;
        if self.updates.len() + self.admitted.len() >= limits.updates {
            return Err(Error::Precondition(format!(
                "the run has reached its limit of {} updates",
                limits.updates
            )));
        }
        let in_flight = self.admitted.len() + self.recorded.open_update_count as usize;
        if in_flight >= limits.updates_in_flight
            || self.admitted.bytes() + request.encoded_len() > limits.updates_in_flight_bytes
        {
            let message = format!("the run has too many or too large updates in flight: {in_flight}");
            return Err(Error::Exhausted(ResourceExhaustedCause::ConcurrentLimit, message));
        }
        let arrival = self.admitted.iter().next_back().map_or(0, |last| last.arrival + 1);
        self.admitted.insert(AdmittedUpdate { arrival, request, sent_with: 0 });
        self.ensure_task_for_updates(cx, TaskMode::Speculative);
        Ok(())
    }

    /// Where an update stands, at the end of a step.
    pub fn update_progress(&self, id: &str) -> Result<UpdateProgress> {
        if let Some((_, ending)) = self.dropped_updates.iter().find(|(dropped, _)| dropped == id) {
            return ending.clone().map(|failure| UpdateProgress::Failed(failure.into()));
        }
        Ok(match self.updates.get(id) {
            Some(Update { completed_event_id: id @ 1.., .. }) => {
                UpdateProgress::Completed(self.history_slice(EventId(id)..=EventId(id)))
            }
            Some(Update { accepted_event_id: 1.., .. }) if self.is_open() => UpdateProgress::Accepted,
            Some(Update { accepted_event_id: 1.., .. }) => {
                let message =
                    "Workflow Update failed because the Workflow completed before the Update completed.";
                UpdateProgress::Failed(server_refusal("AcceptedUpdateCompletedWorkflow", message).into())
            }
            _ if self.is_open() && self.knows_update(id) => UpdateProgress::Admitted,
            _ => return Err(Error::NotFound(format!("update {id:?} not found"))),
        })
    }

    pub(super) fn ensure_task_for_updates(&mut self, cx: &Context, mode: TaskMode) {
        if self.admitted.is_empty() || !self.is_open() || self.has_task() || self.working.awaits_parent {
            return;
        }
        if self.recorded.pause.is_none() {
            self.schedule_task(cx, mode);
        }
    }

    /// Whether a speculative task that ends like this can be forgotten.
    pub(super) fn leaves_no_trace(&self, request: &RespondWorkflowTaskCompletedRequest) -> bool {
        let can_unlearn =
            request.capabilities.is_some_and(|can| can.discard_speculative_workflow_task_with_events);
        let delivered_events = self.last_event_id() - self.previous_started_id() - 1;
        let is_rejection = |message: &ProtocolMessage| {
            message.body.as_ref().and_then(unpack::<api::update::Rejection>).is_some()
        };
        let discardable_events = if can_unlearn { DISCARDABLE_EVENTS } else { 0 };
        request.commands.is_empty()
            && !request.force_create_new_workflow_task
            && request.messages.iter().all(is_rejection)
            && delivered_events <= discardable_events
    }

    /// The keys of the admitted updates that a task has carried to a worker.
    fn sent_updates(&self) -> Vec<i64> {
        self.admitted.iter().filter(|update| update.sent_with != 0).map(Row::key).collect()
    }

    fn unsent_updates(&self) -> Vec<i64> {
        self.admitted.iter().filter(|update| update.sent_with == 0).map(Row::key).collect()
    }

    pub(super) fn send_updates(&mut self, stamp: u64) {
        for arrival in self.unsent_updates() {
            self.admitted.edit(&arrival, |update| update.sent_with = stamp);
        }
    }

    /// The next task has to carry the sent updates again.
    pub(super) fn recall_updates(&mut self) {
        for arrival in self.sent_updates() {
            self.admitted.edit(&arrival, |update| update.sent_with = 0);
        }
    }

    pub(super) fn update_messages(&self, task: &WorkflowTask) -> Vec<ProtocolMessage> {
        let message = |AdmittedUpdate { request, .. }: &AdmittedUpdate| ProtocolMessage {
            id: format!("{}/request", id_of(request)),
            protocol_instance_id: id_of(request).to_owned(),
            body: Some(pack(request)),
            sequencing_id: Some(SequencingId::EventId(task.started_id - 1)),
        };
        self.admitted.iter().filter(|update| update.sent_with == task.stamp).map(message).collect()
    }

    fn drop_updates(&mut self, arrivals: Vec<i64>, ending: impl Fn() -> Result<Failure>) {
        for arrival in arrivals {
            if let Some(update) = self.admitted.get(&arrival) {
                self.dropped_updates.push((id_of(&update.request).to_owned(), ending()));
            }
            self.admitted.remove(&arrival);
        }
    }

    pub(super) fn reject_unprocessed_updates(&mut self) {
        if self.is_open() {
            let message =
                "The worker completed its task without a word on the update. It may not support updates.";
            self.drop_updates(self.sent_updates(), || Ok(server_refusal("UnprocessedUpdate", message)));
        }
    }

    /// The task that carried the sent updates made a bad command, and would make it again.
    pub(super) fn refuse_sent_updates(&mut self) {
        let message = "Unable to perform workflow execution update due to unexpected workflow task failure.";
        self.drop_updates(self.sent_updates(), || Err(Error::NotReady(message.into())));
    }

    /// A closed run will accept no more.
    pub(super) fn abandon_updates(&mut self) {
        if self.is_open() {
            return;
        }
        let goes_on = !self.recorded.successor_run_id.is_empty() || !self.working.reset_run_id.is_empty();
        self.drop_updates(self.admitted.keys(), || {
            if goes_on {
                Err(Error::Exhausted(ResourceExhaustedCause::BusyWorkflow, "workflow is closing".into()))
            } else {
                Err(aborted())
            }
        });
    }

    pub(super) fn handle_message(
        &mut self,
        decision: &mut Decision,
        message: ProtocolMessage,
    ) -> CommandResult {
        let id = message.protocol_instance_id;
        let body = message.body.unwrap_or_default();
        let recorded = self.updates.get(&id);
        let admitted = self.admitted.named(&id).cloned();
        let awaits_verdict =
            admitted.is_some() || recorded.as_ref().is_some_and(|update| update.accepted_event_id == 0);
        if let Some(mut rejection) = unpack::<api::update::Rejection>(&body) {
            require!(awaits_verdict, "update {id:?} is rejected, but was not waiting for a verdict");
            validate::trim_causes(rejection.failure.as_mut());
            if let Some(update) = &admitted {
                self.admitted.remove(&update.arrival);
            }
            self.dropped_updates.push((id, Ok(rejection.failure.unwrap_or_default())));
        } else if !self.is_open() {
            // The message comes after the command that closed the run, where no event can go.
            self.drop_updates(admitted.iter().map(Row::key).collect(), || Err(aborted()));
        } else if let Some(acceptance) = unpack::<api::update::Acceptance>(&body) {
            require!(awaits_verdict, "update {id:?} is accepted, but was not waiting for a verdict");
            if let Some(update) = &admitted {
                self.admitted.remove(&update.arrival);
            }
            self.write(decision.event(WorkflowExecutionUpdateAcceptedEventAttributes {
                protocol_instance_id: id,
                accepted_request_message_id: acceptance.accepted_request_message_id,
                accepted_request_sequencing_event_id: acceptance.accepted_request_sequencing_event_id,
                accepted_request: admitted.map(|update| update.request),
            }));
        } else if let Some(api::update::Response { meta, mut outcome }) = unpack(&body) {
            let open =
                recorded.filter(|update| update.accepted_event_id != 0 && update.completed_event_id == 0);
            let open =
                open.ok_or_else(|| Error::Invalid(format!("update {id:?} is answered, but is not open")))?;
            require!(meta.as_ref().is_some_and(|meta| meta.update_id == id), "meta.update_id is not {id:?}");
            require!(outcome.is_some(), "outcome is not set");
            if let Some(api::update::outcome::Value::Failure(failure)) =
                outcome.as_mut().and_then(|outcome| outcome.value.as_mut())
            {
                validate::trim_causes(Some(failure));
            }
            validate::payload(decision.cx, "update outcome", outcome.as_ref())
                .map_err(super::commands::BadCommand::too_large)?;
            let accepted_event_id = open.accepted_event_id;
            self.write(decision.event(WorkflowExecutionUpdateCompletedEventAttributes {
                meta,
                outcome,
                accepted_event_id,
            }));
        } else {
            return Err(
                Error::invalid("a message is no valid update Acceptance, Rejection or Response").into()
            );
        }
        Ok(())
    }

    pub(super) fn on_update_admitted(
        &mut self,
        EventId(admitted_event_id): EventId,
        event: &WorkflowExecutionUpdateAdmittedEventAttributes,
    ) {
        let id = event.request.as_ref().map_or("", id_of).to_owned();
        self.updates.insert(Update { id, admitted_event_id, ..Default::default() });
    }

    pub(super) fn on_update_accepted(
        &mut self,
        id: EventId,
        event: &WorkflowExecutionUpdateAcceptedEventAttributes,
    ) {
        self.recorded.open_update_count += 1;
        self.updates.insert(Update {
            id: event.protocol_instance_id.clone(),
            accepted_event_id: id.0,
            ..Default::default()
        });
    }

    pub(super) fn on_update_completed(
        &mut self,
        id: EventId,
        event: &WorkflowExecutionUpdateCompletedEventAttributes,
    ) {
        self.recorded.open_update_count = self.recorded.open_update_count.saturating_sub(1);
        if let Some(update) = self.updates.get(event.meta.as_ref().map_or("", |meta| &meta.update_id)) {
            self.updates.insert(Update { completed_event_id: id.0, ..update });
        }
    }
}
