//! An activity that a client starts, with no workflow.
//!
//! Its attempts, timeouts and retries are those of any [`Activity`]. What a workflow's history would
//! hold is in its state instead: the input, the request to cancel, and the outcome.

mod start;
mod view;

use outlast_proto::api::ActivityExecutionStatus as Status;
use outlast_proto::api::activity_execution_outcome::Value as Ending;
use outlast_proto::api::*;
use outlast_proto::token::{TaskKind, TaskToken};

use crate::activity::{Activity, ActivityRef, ActivityReport, Outcome};
use crate::deployment::VersionId;
use crate::entity::differences;
use crate::schema::standalone::{Origin, Progress};
use crate::state::{self, Part, Row, Tracked};
use crate::{
    Change, ConcurrencyPermit, Context, Entity, Error, Execution, Kind, NamespaceKey, Result, RunId,
    Selector, Task, Time, Tombstone, Work, expiry, search, validate,
};

#[derive(Default)]
pub struct Standalone {
    origin: Tracked<Origin>,
    activity: Tracked<Activity>,
    progress: Tracked<Progress>,
    /// Not stored.
    is_deleted: bool,
}

impl Standalone {
    /// A part's place here is its stored number.
    fn parts(&mut self) -> [&mut dyn Part; 3] {
        [&mut self.origin, &mut self.activity, &mut self.progress]
    }

    pub(crate) fn set_aside(mut self, namespace: NamespaceKey) -> Option<Change> {
        self.origin.namespace = namespace.0;
        let may_patch = false;
        self.save(may_patch)
    }

    fn namespace(&self) -> NamespaceKey {
        NamespaceKey(self.origin.namespace)
    }

    pub fn run_id(&self) -> RunId<'_> {
        RunId(&self.origin.run_id)
    }

    pub fn is_open(&self) -> bool {
        self.progress.status() == Status::Running
    }

    /// The activity, while it is open: as it was before the step, and as it is.
    fn before_and_after(&self) -> [Option<&Activity>; 2] {
        let was_open = self.progress.before().status() == Status::Running;
        [was_open.then(|| self.activity.before()), self.is_open().then_some(&*self.activity)]
    }

    fn tasks(&self) -> [Option<Task>; 2] {
        self.before_and_after().map(|activity| activity?.task(self.namespace()))
    }

    fn permits(&self) -> [Option<ConcurrencyPermit>; 2] {
        self.before_and_after().map(|activity| activity?.permit(self.namespace()))
    }

    /// The activity's task in the backlog, if it waits for a worker.
    pub fn task(&self) -> Option<Task> {
        self.activity.task(self.namespace()).filter(|_| self.is_open())
    }

    /// The activity's task, if the step has made that ready.
    pub fn new_task(&self) -> Option<Task> {
        let [before, after] = self.tasks();
        after.filter(|task| before.as_ref() != Some(task))
    }

    pub fn permit(&self) -> Option<ConcurrencyPermit> {
        self.activity.permit(self.namespace()).filter(|_| self.is_open())
    }

    /// Puts the task in the version queue that a new workflow of the same id would get, and gives the version that
    /// may start it.
    pub fn reroute(&mut self, cx: &Context) -> VersionId {
        let queue = self.activity.options.task_queue.as_ref().map_or("", |queue| &queue.name);
        let to =
            cx.namespace.deployments().usual_destination(TaskQueueType::Activity, queue, &self.activity.id);
        if self.is_open() && self.activity.version_queue != to.version_queue.0 {
            self.activity.version_queue = to.version_queue.0;
        }
        to.version_id()
    }

    pub fn start_attempt(
        &mut self,
        cx: &Context,
        identity: &str,
    ) -> (TaskToken, PollActivityTaskQueueResponse) {
        self.activity.start(cx, identity);
        let Origin { namespace, run_id, request, .. } = &*self.origin;
        let token = TaskToken {
            kind: TaskKind::Activity.into(),
            namespace: *namespace,
            workflow_id: request.activity_id.clone(),
            run_id: run_id.clone(),
            scheduled_event_id: self.activity.scheduled_event_id,
            stamp: self.activity.stamp,
        };
        let response = PollActivityTaskQueueResponse {
            activity_run_id: run_id.clone(),
            input: request.input.clone(),
            header: request.header.clone(),
            ..self.activity.poll_response(cx, &token)
        };
        (token, response)
    }

    /// The task never reached the worker that it was started for.
    pub fn requeue(&mut self, cx: &Context, token: &TaskToken) {
        if self.is_open() && self.activity.stamp == token.stamp {
            let ready_at = self.activity.ready_at;
            self.activity.requeue(cx.now, ready_at);
            self.cancel_unless_running(cx);
        }
    }

    /// Takes what a worker has to say. The response matters for heartbeats only.
    pub fn report(
        &mut self,
        cx: &Context,
        reference: &ActivityRef,
        report: ActivityReport,
        identity: &str,
    ) -> Result<RecordActivityTaskHeartbeatResponse> {
        let is_stale = matches!(reference, ActivityRef::Token(token) if token.stamp != self.activity.stamp);
        if is_stale || !self.is_open() {
            return Err(Error::not_found("activity task not found"));
        }
        if matches!(report, ActivityReport::Canceled(_))
            && self.activity.is_running()
            && self.progress.cancel.is_none()
        {
            // The Python SDK's tests look for the first words.
            let message = "invalid transition from Started: the activity was not asked to cancel";
            return Err(Error::Precondition(message.into()));
        }
        let (response, outcome) = self.activity.report(cx, reference, report, identity)?;
        match outcome {
            None => {}
            Some(Outcome::Completed(result)) => {
                let ending = Ending::Result(result.unwrap_or_default());
                self.close(cx, Status::Completed, ending, RetryState::Unspecified)
            }
            Some(Outcome::Failed(failure, why)) => {
                self.close(cx, Status::Failed, Ending::Failure(*failure), why)
            }
            Some(Outcome::Canceled(details)) => self.close_as_canceled(cx, details),
        }
        Ok(response)
    }

    /// A running attempt learns of the request by its next heartbeat.
    pub fn cancel(&mut self, cx: &Context, request: RequestCancelActivityExecutionRequest) -> Result<()> {
        check_note(cx, &request.identity, &request.reason, &request.request_id)?;
        match &self.progress.cancel {
            Some(earlier) if is_repeat(&request.request_id, &earlier.request_id) => return Ok(()),
            Some(_) if self.is_open() => {
                return Err(Error::Precondition("cancellation already requested".into()));
            }
            _ => self.require_open()?,
        }
        // No event records it, so the number of the step stands in.
        self.activity.cancel_requested_event_id = self.progress.transitions;
        self.progress.cancel = Some(request);
        self.cancel_unless_running(cx);
        Ok(())
    }

    fn cancel_unless_running(&mut self, cx: &Context) {
        if let Some(cancel) = self.progress.cancel.as_ref().filter(|_| !self.activity.is_running()) {
            let payloads = vec![search::json_payload(&cancel.reason.as_str().into())];
            self.close_as_canceled(cx, Some(Payloads { payloads }));
        }
    }

    fn close_as_canceled(&mut self, cx: &Context, details: Option<Payloads>) {
        let identity =
            self.progress.cancel.as_ref().map(|cancel| cancel.identity.clone()).unwrap_or_default();
        let info = FailureInfo::CanceledFailureInfo(CanceledFailureInfo { details, identity });
        self.stop(cx, Status::Canceled, "Activity canceled".to_owned(), info);
    }

    pub fn terminate(&mut self, cx: &Context, request: TerminateActivityExecutionRequest) -> Result<()> {
        let TerminateActivityExecutionRequest { identity, reason, request_id, .. } = request;
        check_note(cx, &identity, &reason, &request_id)?;
        if !is_repeat(&request_id, &self.progress.terminate_request_id) {
            self.require_open()?;
            self.progress.terminate_request_id = request_id;
            let info = FailureInfo::TerminatedFailureInfo(TerminatedFailureInfo { identity });
            self.stop(cx, Status::Terminated, reason, info);
        }
        Ok(())
    }

    pub fn delete(&mut self, cx: &Context) {
        // Closing gives up its task and its permit.
        if self.is_open() {
            let info = FailureInfo::TerminatedFailureInfo(Default::default());
            self.stop(cx, Status::Terminated, "Delete activity execution".to_owned(), info);
        }
        self.is_deleted = true;
    }

    fn require_open(&self) -> Result<()> {
        if self.is_open() {
            return Ok(());
        }
        Err(Error::Precondition(format!("the activity has ended: {:?}", self.progress.status())))
    }

    fn stop(&mut self, cx: &Context, status: Status, message: String, info: FailureInfo) {
        let failure = Failure { message, failure_info: Some(info), ..Default::default() };
        self.close(cx, status, Ending::Failure(failure), RetryState::Unspecified);
    }

    fn close(&mut self, cx: &Context, status: Status, ending: Ending, retry_state: RetryState) {
        assert!(self.is_open(), "a standalone activity was closed twice");
        let progress = &mut *self.progress;
        progress.set_status(status);
        progress.closed_at = Some(cx.now);
        progress.expires_at = Some(expiry::after(cx, cx.now));
        progress.outcome =
            Some(ActivityExecutionOutcome { value: Some(ending), retry_state: retry_state.into() });
    }

    /// Does all that is due.
    pub fn wake(&mut self, cx: &Context) {
        while !self.is_deleted && self.next_deadline().is_some_and(|at| at <= cx.now) {
            if let Some((closed_at, expires_at)) = self.progress.closed_at.zip(self.progress.expires_at) {
                let expires_at = expiry::review(cx, closed_at, expires_at, &mut self.progress.was_kept_again);
                self.progress.expires_at = Some(expires_at);
                self.is_deleted = expires_at <= cx.now;
            } else if let Some((failure, why)) = self.activity.wake(cx) {
                self.close(cx, Status::TimedOut, Ending::Failure(failure), why);
            }
        }
    }
}

fn is_repeat(request_id: &str, earlier: &str) -> bool {
    !request_id.is_empty() && request_id == earlier
}

fn check_note(cx: &Context, identity: &str, reason: &String, request_id: &str) -> Result<()> {
    validate::length(&cx.limits, "identity", identity)?;
    validate::length(&cx.limits, "request_id", request_id)?;
    validate::payload(cx, "reason", Some(reason))
}

impl Entity for Standalone {
    const KIND: Kind = Kind::ACTIVITY;

    fn restore(bytes: &[u8]) -> Result<Self> {
        let mut standalone = Self::default();
        state::load(&mut standalone.parts(), bytes)?;
        Ok(standalone)
    }

    fn conclude(execution: &mut Execution<Self>, cx: &Context) {
        for standalone in execution.members() {
            if standalone.is_changed() {
                standalone.reroute(cx);
                standalone.progress.transitions += 1;
                standalone.progress.latest_at = cx.now;
            }
        }
    }

    fn is_changed(&mut self) -> bool {
        state::is_changed(&self.parts())
    }

    fn save(&mut self, may_patch: bool) -> Option<Change> {
        if !self.is_changed() {
            state::undo(&mut self.parts());
            return None;
        }
        let (dequeued, enqueued) = differences(std::iter::once(self.tasks().into()));
        let (released, acquired) = differences(std::iter::once(self.permits().into()));
        let visibility = (self.progress.before().status != self.progress.status).then(|| self.visibility());
        let state = state::save(&mut self.parts(), may_patch);
        Some(Change { state, events: Vec::new(), dequeued, enqueued, released, acquired, visibility })
    }

    fn undo(&mut self) {
        state::undo(&mut self.parts());
        self.is_deleted = false;
    }

    fn next_deadline(&self) -> Option<Time> {
        if self.is_open() { self.activity.deadline() } else { self.progress.expires_at }
    }

    fn work(&self) -> Vec<Work> {
        Vec::from_iter(self.activity.work(self.namespace()).filter(|_| self.is_open()))
    }

    fn has_ended(&self) -> bool {
        !self.is_open()
    }

    fn is_deleted(&self) -> bool {
        self.is_deleted
    }

    fn tombstone(&self, cx: &Context) -> Option<Tombstone> {
        Tombstone::new(cx, self.progress.expires_at?, self.aliases())
    }

    fn drain(&mut self, cx: &Context) -> bool {
        self.delete(cx);
        true
    }

    fn latest_time(&self) -> Time {
        self.progress.latest_at
    }

    fn id(&self) -> &str {
        self.run_id().0
    }

    fn aliases(&self) -> Vec<Selector> {
        let request_id = Some(self.origin.request.request_id.clone()).filter(|id| !id.is_empty());
        request_id.map(Selector::Start).into_iter().chain([Selector::Id(self.run_id().into())]).collect()
    }

    fn answers_to(&self, selector: &Selector) -> bool {
        self.aliases().contains(selector)
    }

    fn has_predecessor(&self) -> bool {
        self.origin.has_predecessor
    }
}

impl Execution<Standalone> {
    /// The activity that the step's selector names.
    pub fn activity(&mut self) -> Result<&mut Standalone> {
        self.found().ok_or_else(|| Error::not_found("activity execution not found"))
    }
}

#[cfg(test)]
mod tests {
    use super::Standalone;
    use crate::schema::standalone::StoredStandalone;
    use crate::schema::testing::check_parts;

    #[test]
    fn the_schema_describes_every_stored_part() {
        check_parts!(Standalone as StoredStandalone {
            origin,
            activity,
            progress,
        });
    }
}
