//! Reset: a new run that shares a run's history up to one workflow task.

use outlast_proto::api::*;

use super::history::{event, outcome_links};
use super::operation::reported_operation;
use super::task::SERVER_IDENTITY;
use super::{Run, no_such_run, update, workflow_options_after};
use crate::schema::run::{LateOutcome, UndonePeriod};
use crate::{
    Context, Error, EventId, Execution, Limits, OwnedRunId, Result, RunId, Time, events, require, validate,
};

const UNDONE_MAX: usize = 20;

/// How a run that a reset reads stands to the run that is reset.
#[derive(Clone, Copy, PartialEq)]
pub enum Relation {
    Base,
    /// A later run of the base's chain.
    Successor,
    /// A run that an earlier reset made. It may have got outcomes of operations that the base began.
    Sibling,
}

/// A checked request.
pub struct ResetPlan {
    request: ResetWorkflowExecutionRequest,
    reapplied: Reapplied,
    afterwards: Vec<UpdateWorkflowExecutionOptionsRequest>,
}

/// A reset under way, which takes the events of the base run and of those that it continued as.
pub struct Reset {
    plan: ResetPlan,
    /// The new run, with the events before the reset point.
    run: Box<Run>,
    /// The size of the base run's history, if that run is the end of its chain.
    source_bytes: Option<usize>,
}

/// Collects what happened after the reset point and must not be lost.
struct Reapplied {
    keeps_signals: bool,
    keeps_updates: bool,
    keeps_operations: bool,
    encoded: Vec<u8>,
    count: usize,
    late_outcomes: Vec<LateOutcome>,
}

impl ResetPlan {
    pub fn new(cx: &Context, request: ResetWorkflowExecutionRequest) -> Result<Self> {
        validate::name(&cx.limits, "request_id", &request.request_id)?;
        validate::length(&cx.limits, "identity", &request.identity)?;
        validate::payload(cx, "reason", Some(&request.reason))?;
        let afterwards = request.post_reset_operations.iter().map(|operation| {
            let Some(post_reset_operation::Variant::UpdateWorkflowOptions(wanted)) =
                operation.variant.clone()
            else {
                return Err(Error::Unimplemented("post_reset_operations can only update options".into()));
            };
            let update = UpdateWorkflowExecutionOptionsRequest {
                workflow_execution_options: wanted.workflow_execution_options,
                update_mask: wanted.update_mask,
                identity: request.identity.clone(),
                ..Default::default()
            };
            workflow_options_after(Default::default(), &update)?;
            Ok(update)
        });
        let afterwards = afterwards.collect::<Result<_>>()?;
        let kept = |kind| !request.reset_reapply_exclude_types().any(|excluded| excluded == kind);
        let old_style = request.reset_reapply_type();
        let reapplied = Reapplied {
            keeps_signals: kept(ResetReapplyExcludeType::Signal) && old_style != ResetReapplyType::None,
            keeps_updates: kept(ResetReapplyExcludeType::Update)
                && !matches!(old_style, ResetReapplyType::None | ResetReapplyType::Signal),
            keeps_operations: kept(ResetReapplyExcludeType::Nexus),
            encoded: Vec::new(),
            count: 0,
            late_outcomes: Vec::new(),
        };
        Ok(Self { request, reapplied, afterwards })
    }

    pub fn begin(self, cx: &Context, base: &Run) -> Result<Reset> {
        let point = self.request.workflow_task_finish_event_id;
        let last = base.recorded.last_event_id;
        require!((2..=last).contains(&point), "workflow_task_finish_event_id must be from 2 to {last}");
        let execution = WorkflowExecution { run_id: cx.new_id(), ..base.execution() };
        let mut run = Box::new(Run::blank_of(base.namespace(), execution));
        run.working.scheduled_by.clone_from(&base.working.scheduled_by);
        // The base is a predecessor, even if the current run has been deleted.
        run.working.has_predecessor = true;
        let has_continued = base.status() == WorkflowExecutionStatus::ContinuedAsNew;
        let source_bytes = (!has_continued).then_some(base.recorded.history_bytes as usize);
        Ok(Reset { plan: self, run, source_bytes })
    }
}

impl Reset {
    /// An estimate of the most history that the reset will keep in memory.
    pub fn expected_bytes(&self, limits: &Limits) -> usize {
        self.source_bytes.unwrap_or(limits.history_bytes)
    }

    /// Takes the next event. One that is buffered has the id 0.
    pub fn take(&mut self, event: HistoryEvent, source: Relation) {
        let point = EventId(self.plan.request.workflow_task_finish_event_id);
        if source == Relation::Base && (EventId::FIRST..point).contains(&EventId::of(&event)) {
            self.run.write(event);
        } else {
            self.plan.reapplied.consider(&event, source);
        }
    }

    /// Takes the outcomes of operations that came after `source` had closed.
    pub fn take_late_outcomes(&mut self, source: &Run) {
        if self.plan.reapplied.keeps_operations {
            self.plan.reapplied.late_outcomes.extend(source.late_outcomes.iter().cloned());
        }
    }

    /// Whether the new run will wait for a Nexus operation that was scheduled before the reset point.
    pub fn awaits_operations(&self) -> bool {
        self.plan.reapplied.keeps_operations && !self.run.operations.is_empty()
    }

    /// A chain may be of any length, so its reader must stop once no run could hold what it has found.
    pub fn require_room(&self, limits: &Limits) -> Result<()> {
        let Reapplied { count, encoded, .. } = &self.plan.reapplied;
        require_room(limits, *count, encoded.len())
    }
}

impl Reapplied {
    /// Answers from children and other workflows count only from the base run, since their ids mean nothing in another.
    fn consider(&mut self, event: &HistoryEvent, source: Relation) {
        use EventType::*;
        let is_from_base = source == Relation::Base;
        let is_kept = match event.event_type() {
            _ if source == Relation::Sibling => {
                let operation = event.attributes.as_ref().and_then(reported_operation);
                self.keeps_operations && operation.is_some_and(|(_, request_id)| !request_id.is_empty())
            }
            WorkflowExecutionSignaled => self.keeps_signals,
            WorkflowExecutionUpdateAdmitted | WorkflowExecutionUpdateAccepted => self.keeps_updates,
            WorkflowExecutionOptionsUpdated => true,
            NexusOperationStarted
            | NexusOperationCompleted
            | NexusOperationFailed
            | NexusOperationCanceled
            | NexusOperationTimedOut
            | NexusOperationCancelRequestCompleted
            | NexusOperationCancelRequestFailed => is_from_base && self.keeps_operations,
            ChildWorkflowExecutionStarted
            | StartChildWorkflowExecutionFailed
            | ChildWorkflowExecutionCompleted
            | ChildWorkflowExecutionFailed
            | ChildWorkflowExecutionCanceled
            | ChildWorkflowExecutionTimedOut
            | ChildWorkflowExecutionTerminated
            | ExternalWorkflowExecutionSignaled
            | SignalExternalWorkflowExecutionFailed
            | ExternalWorkflowExecutionCancelRequested
            | RequestCancelExternalWorkflowExecutionFailed => is_from_base,
            _ => false,
        };
        if is_kept {
            events::encode(event, &mut self.encoded);
            self.count += 1;
        }
    }
}

/// A new run past the limits would be terminated at once, and the open one lost with it.
fn require_room(limits: &Limits, events: usize, bytes: usize) -> Result<()> {
    let Limits { history_events, history_bytes, .. } = *limits;
    if events > history_events || bytes > history_bytes {
        return Err(Error::Precondition(format!(
            "the new run would be past the limit of {history_events} events or {history_bytes} bytes; \
             reset to another task, or reapply less"
        )));
    }
    Ok(())
}

impl Execution<Run> {
    /// The step's selector names the base run. Gives the new run's id.
    pub fn reset(&mut self, cx: &Context, reset: Reset) -> Result<OwnedRunId> {
        let ResetPlan { request, reapplied, afterwards } = reset.plan;
        let mut run = *reset.run;
        let base = self.found().ok_or_else(no_such_run)?;
        let run_id = run.run_id().to_owned();
        require!(
            run.has_task(),
            "workflow_task_finish_event_id {} does not end a workflow task",
            request.workflow_task_finish_event_id
        );
        if run.running_task().is_none() {
            run.start_task(cx, SERVER_IDENTITY);
            // No worker has the task, so the run has yet to wait for a permit.
            run.working.permit = None;
        }
        let info = FailureInfo::ResetWorkflowFailureInfo(Default::default());
        let failed = WorkflowTaskFailedEventAttributes {
            scheduled_event_id: run.task_mut().scheduled_id,
            started_event_id: run.task_mut().started_id,
            cause: WorkflowTaskFailedCause::ResetWorkflow.into(),
            failure: Some(Failure {
                message: request.reason.clone(),
                failure_info: Some(info),
                ..Default::default()
            }),
            identity: SERVER_IDENTITY.to_owned(),
            base_run_id: base.run_id().into(),
            new_run_id: run.run_id().into(),
            ..Default::default()
        };
        let failed_id = run.write(event(cx, failed));
        run.remember_start(base.start_request_id(), EventType::WorkflowExecutionStarted, EventId::FIRST);
        run.remember_start(request.request_id, EventType::WorkflowTaskFailed, failed_id);
        for event in events::decode_each(&reapplied.encoded) {
            run.reapply(cx, event?);
        }
        for LateOutcome { operation, outcome } in reapplied.late_outcomes {
            run.take_callback(cx, &operation, outcome);
        }
        run.note_undone(cx, base);
        for update in afterwards {
            run.set_options(cx, update)?;
        }
        run.working.earlier_reset_run_id =
            std::mem::replace(&mut base.working.reset_run_id, run.run_id().into());
        if let Some(current) = self.current.as_deref_mut().filter(|current| current.is_open()) {
            let is_same_chain = current.first_run_id() == run.first_run_id();
            if is_same_chain {
                current.working.reset_run_id = run.run_id().into();
                run.adopt_callbacks(cx, current);
            }
            current.end_by_force(cx, super::close::terminated(cx, &request.reason, "history-resetter", None));
            if is_same_chain {
                run.close_children_left_by(current);
            }
        }
        run.ensure_task(cx);
        require_room(&cx.limits, run.recorded.last_event_id as usize, run.recorded.history_bytes as usize)?;
        self.next = Some(Box::new(run));
        Ok(run_id)
    }
}

/// The id in the outbox of the signal or cancel request that an event answers.
fn answered_message(kind: &EventKind) -> Option<i64> {
    use EventKind::*;
    Some(match kind {
        ExternalWorkflowExecutionSignaledEventAttributes(a) => a.initiated_event_id,
        SignalExternalWorkflowExecutionFailedEventAttributes(a) => a.initiated_event_id,
        ExternalWorkflowExecutionCancelRequestedEventAttributes(a) => a.initiated_event_id,
        RequestCancelExternalWorkflowExecutionFailedEventAttributes(a) => a.initiated_event_id,
        _ => return None,
    })
}

impl Run {
    pub fn was_reset_by(&self, request_id: &str) -> bool {
        self.starts.get(request_id).is_some_and(|start| start.event_type() == EventType::WorkflowTaskFailed)
    }

    /// The runs of other resets that may have got the outcome of an operation that this run began or shared.
    pub fn sibling_run_ids(&self) -> impl Iterator<Item = RunId<'_>> {
        let ids = [RunId(&self.working.reset_run_id), RunId(&self.working.earlier_reset_run_id)];
        ids.into_iter().filter(|run_id| !run_id.is_none())
    }

    fn note_undone(&mut self, cx: &Context, base: &Run) {
        let undone = &mut self.working.undone;
        undone.clone_from(&base.working.undone);
        if let Some(from) = base.recorded.closed_at {
            undone.push(UndonePeriod { from, until: cx.now });
        }
        undone.drain(..undone.len().saturating_sub(UNDONE_MAX));
    }

    /// Whether a reset has cut the run that closed at this time from the chain that led to this run.
    pub(super) fn has_undone(&self, closed_at: Time) -> bool {
        self.working.undone.iter().any(|undone| (undone.from..=undone.until).contains(&closed_at))
    }

    /// Writes an event from after the reset point, if it still applies to this run.
    fn reapply(&mut self, cx: &Context, earlier: HistoryEvent) {
        let is_unstarted = |id| self.children.get(&id).is_some_and(|child| !child.is_started);
        let admitted = |request: Option<outlast_proto::api::update::Request>| {
            let request = request.filter(|request| !self.knows_update(update::id_of(request)))?;
            let origin = UpdateAdmittedEventOrigin::Reapply.into();
            Some(WorkflowExecutionUpdateAdmittedEventAttributes { request: Some(request), origin }.into())
        };
        let attributes = match earlier.attributes {
            Some(EventKind::WorkflowExecutionUpdateAdmittedEventAttributes(a)) => admitted(a.request),
            Some(EventKind::WorkflowExecutionUpdateAcceptedEventAttributes(a)) => {
                admitted(a.accepted_request)
            }
            Some(EventKind::ChildWorkflowExecutionStartedEventAttributes(a)) => {
                is_unstarted(EventId(a.initiated_event_id)).then(|| a.into())
            }
            Some(EventKind::StartChildWorkflowExecutionFailedEventAttributes(a)) => {
                is_unstarted(EventId(a.initiated_event_id)).then(|| a.into())
            }
            // What was answered is not sent again: its target's id may be another workflow's by now.
            Some(answer) if let Some(id) = answered_message(&answer) => self.outbox.get(&id).map(|_| answer),
            Some(other) if !self.may_reapply(&other) => None,
            // It is the reset that sends the signal now.
            Some(EventKind::WorkflowExecutionSignaledEventAttributes(a)) => Some(
                WorkflowExecutionSignaledEventAttributes { external_workflow_execution: None, ..a }.into(),
            ),
            other => other.and_then(|mut other| {
                if let Some((initiated_id, started_id)) = outcome_links(&mut other) {
                    *started_id =
                        self.children.get(&initiated_id).filter(|child| child.is_started)?.started_event_id;
                }
                Some(other)
            }),
        };
        if let Some(attributes) = attributes {
            let links = earlier.links;
            let worker_may_ignore = earlier.worker_may_ignore;
            self.write(HistoryEvent { links, worker_may_ignore, ..event(cx, attributes) });
        }
    }

    /// Timeouts start over, but timers keep their time.
    pub(super) fn on_reset(&mut self, at: Time, run_id: RunId) {
        self.working.task = None;
        let started = &self.origin.started;
        let recorded = &mut *self.recorded;
        recorded.reset_at = Some(at);
        recorded.reset_as = run_id.into();
        recorded.execution_deadline = at.deadline(started.workflow_execution_timeout);
        recorded.run_deadline = at.deadline(started.workflow_run_timeout).or(recorded.execution_deadline);
        for id in self.activities.keys() {
            self.edit_activity(id, |activity| {
                activity.scheduled_at = at;
                activity.ready_at = at;
            });
        }
    }
}
