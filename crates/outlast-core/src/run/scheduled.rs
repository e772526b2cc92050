//! Runs that a schedule starts. The last run of the chain tells the schedule how it ended, so a
//! schedule neither polls nor keeps anything in memory.

use outlast_proto::api::*;

use super::{OutboxMessage, Run, close, start};
use crate::schema::run::{MessageKind, OutboxEntry, ScheduledBy};
use crate::search::Value;
use crate::{Context, Execution, OwnedRunId, Result, RunId, Time};

/// How the chain that an action started has ended.
#[derive(Clone, Debug, Default)]
pub struct Ending {
    pub request_id: String,
    pub first_run_id: OwnedRunId,
    pub status: WorkflowExecutionStatus,
    pub result: Option<Payloads>,
    pub failure: Option<Failure>,
}

/// Refuses what a start would refuse, and fills in the same defaults.
pub(crate) fn check_start(cx: &Context, request: &mut StartWorkflowExecutionRequest) -> Result<()> {
    start::normalise(cx, request)?;
    start::check_sizes(cx, request)
}

impl Execution<Run> {
    /// The step's selector is the request id. Gives the id of the chain's first run, and when it started.
    pub fn start_scheduled(
        &mut self,
        cx: &Context,
        schedule_id: &str,
        request: StartWorkflowExecutionRequest,
    ) -> Result<(OwnedRunId, Time)> {
        let by = ScheduledBy { schedule_id: schedule_id.to_owned(), request_id: request.request_id.clone() };
        // A repeat is recognised even if it is no longer valid, or the first run has been deleted.
        if let Some(run) = self.members().find(|run| run.working.scheduled_by.as_deref() == Some(&by)) {
            return Ok((run.first_run_id().to_owned(), run.origin.first_started_at));
        }
        let started = self.start(cx, request)?;
        if let Some(run) = &mut self.next {
            run.working.scheduled_by = Some(Box::new(by));
        }
        Ok((started.first_run_id, cx.now))
    }

    /// The open run of the chain that began with `first_run_id`.
    pub fn open_run_of(&mut self, first_run_id: RunId) -> Option<&mut Run> {
        self.current.as_deref_mut().filter(|run| run.is_open() && run.first_run_id() == first_run_id)
    }
}

impl Run {
    /// An imported run has only a search attribute to show for its schedule.
    pub(super) fn find_schedule(&mut self, cx: &Context) {
        const NAME: &str = "TemporalScheduledById";
        let Some(payload) = self.search_attributes.fields().remove(NAME) else { return };
        match Value::parse(NAME, IndexedValueType::Keyword, &payload) {
            Ok(Some(Value::Keyword(schedule_id))) => {
                self.working.scheduled_by =
                    Some(ScheduledBy { schedule_id, request_id: String::new() }.into())
            }
            Ok(_) => {}
            Err(error) => cx.warn(format!("the run's schedule will not hear of its end: {error}")),
        }
    }

    /// The run has just closed.
    pub(super) fn send_to_schedule(&mut self, cx: &Context) {
        let is_last = self.recorded.successor_run_id.is_empty() && self.working.reset_run_id.is_empty();
        let Some(by) = self.working.scheduled_by.as_ref().filter(|_| is_last) else { return };
        let to = WorkflowExecution { workflow_id: by.schedule_id.clone(), run_id: by.request_id.clone() };
        let id = self.next_message_id();
        let namespace = &cx.namespace;
        self.outbox.insert(OutboxEntry::new(
            id,
            MessageKind::ReportToSchedule,
            namespace.name(),
            namespace.id(),
            to,
        ));
    }
}

impl OutboxMessage {
    /// What the message says, if its receiver is a schedule.
    pub fn ending(&self) -> Option<Ending> {
        use WorkflowExecutionStatus::*;
        let closing = self
            .source_event
            .attributes
            .as_ref()
            .filter(|_| self.entry.kind() == MessageKind::ReportToSchedule)?;
        let (status, result, failure) = match closing {
            EventKind::WorkflowExecutionCompletedEventAttributes(a) => (Completed, a.result.clone(), None),
            EventKind::WorkflowExecutionFailedEventAttributes(a) => (Failed, None, a.failure.clone()),
            EventKind::WorkflowExecutionTimedOutEventAttributes(_) => {
                (TimedOut, None, Some(close::run_timeout()))
            }
            EventKind::WorkflowExecutionCanceledEventAttributes(_) => (Canceled, None, None),
            _ => (Terminated, None, None),
        };
        let request_id = self.entry.to.run_id.clone();
        let first_run_id = OwnedRunId(self.from_first_run_id.clone());
        Some(Ending { request_id, first_run_id, status, result, failure })
    }
}
