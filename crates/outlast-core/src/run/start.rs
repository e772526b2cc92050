//! Starting a run, and what happens when its workflow id is taken.

use std::time::Duration;

use outlast_proto::api::*;
use prost::Message;

use super::history::event;
use super::{Run, versioning};
use crate::calendar::Cron;
use crate::schema::run::StartRequest;
use crate::state::Row;
use crate::time::{earliest, tighter};
use crate::{
    Context, Error, EventId, Execution, OwnedRunId, Result, RunId, Time, Tombstone, require, retry, search,
    span, validate, wire_span,
};

const TASK_TIMEOUT_DEFAULT: Duration = Duration::from_secs(10);
const TASK_TIMEOUT_MAX: Duration = Duration::from_secs(120);

impl Row for StartRequest {
    type Key = String;

    fn key(&self) -> String {
        self.id.clone()
    }
}

pub struct Started {
    pub run_id: OwnedRunId,
    pub first_run_id: OwnedRunId,
    /// False if the request joined a run that another had started.
    pub is_own: bool,
    pub status: WorkflowExecutionStatus,
}

impl Started {
    fn joined_deleted(run: &Tombstone) -> Self {
        Self {
            run_id: OwnedRunId(run.run_id.clone()),
            first_run_id: OwnedRunId(run.first_run_id.clone()),
            is_own: false,
            status: run.status.try_into().unwrap_or_default(),
        }
    }
}

/// Fills in the defaults, and refuses what makes no sense. Children and successors pass through here too.
pub(super) fn normalise(cx: &Context, request: &mut StartWorkflowExecutionRequest) -> Result<()> {
    let limits = &cx.limits;
    validate::name(limits, "workflow_id", &request.workflow_id)?;
    validate::name(limits, "workflow_type.name", &request.workflow_type.get_or_insert_default().name)?;
    validate::task_queue(limits, &mut request.task_queue)?;
    validate::length(limits, "request_id", &request.request_id)?;
    validate::length(limits, "identity", &request.identity)?;
    validate::priority(request.priority.as_ref())?;
    validate::links(&request.links)?;
    validate::user_metadata(request.user_metadata.as_ref())?;
    validate::trim_causes(request.continued_failure.as_mut());
    search::normalise(&cx.namespace, &mut request.search_attributes)?;
    // Nulls are dropped, and then a set that is left empty.
    request.search_attributes.take_if(|all| search::drop_removals(&mut all.indexed_fields));
    request.memo.take_if(|memo| search::drop_removals(&mut memo.fields));
    versioning::normalise_override(&mut request.versioning_override)?;
    let queue = request.task_queue.as_ref().map_or("", |queue| &queue.name);
    versioning::check_override(cx, &request.versioning_override, queue)?;
    request.request_eager_execution =
        request.request_eager_execution && versioning::is_for_starter(cx, request)?;
    if let Some(policy) = &mut request.retry_policy {
        retry::normalise(policy)?;
    }
    super::callback::normalise(cx, request)?;
    normalise_timeouts(request)?;

    let delay = validate::duration("workflow_start_delay", request.workflow_start_delay)?;
    if !request.cron_schedule.is_empty() {
        require!(delay.is_zero(), "cron_schedule and workflow_start_delay may not be used together");
        let cron = Cron::parse(&request.cron_schedule);
        let cron = cron.map_err(|cause| Error::Invalid(format!("invalid cron_schedule: {cause}")))?;
        require!(cron.next_after(cx.now.into()).is_some(), "cron_schedule never matches");
    }
    check_policies(request)
}

/// No timeout is longer than the one that encloses it.
fn normalise_timeouts(request: &mut StartWorkflowExecutionRequest) -> Result<()> {
    let execution = validate::duration("workflow_execution_timeout", request.workflow_execution_timeout)?;
    let run = tighter(validate::duration("workflow_run_timeout", request.workflow_run_timeout)?, execution);
    let task = validate::duration("workflow_task_timeout", request.workflow_task_timeout)?;
    let task = if task.is_zero() { TASK_TIMEOUT_DEFAULT } else { task.min(TASK_TIMEOUT_MAX) };
    if !run.is_zero() {
        request.workflow_run_timeout = wire_span(run);
    }
    request.workflow_task_timeout = wire_span(tighter(task, run));
    Ok(())
}

/// Spells out what a checked request means at this moment.
#[expect(deprecated, reason = "clients still send TERMINATE_IF_RUNNING")]
pub(super) fn resolve(cx: &Context, request: &mut StartWorkflowExecutionRequest) {
    if request.workflow_id_reuse_policy() == WorkflowIdReusePolicy::TerminateIfRunning {
        request.set_workflow_id_conflict_policy(WorkflowIdConflictPolicy::TerminateExisting);
    }
    if let Some(cron) = super::chain::stored_cron(cx, &request.cron_schedule)
        && let Some(first) = cron.next_after(cx.now.into())
    {
        request.workflow_start_delay = wire_span(Time::from(first) - cx.now);
    }
}

#[expect(deprecated, reason = "clients still send TERMINATE_IF_RUNNING")]
fn check_policies(request: &StartWorkflowExecutionRequest) -> Result<()> {
    use {WorkflowIdConflictPolicy as Conflict, WorkflowIdReusePolicy as Reuse};
    let reuse = validate::known("workflow_id_reuse_policy", request.workflow_id_reuse_policy)?;
    let conflict = validate::known("workflow_id_conflict_policy", request.workflow_id_conflict_policy)?;
    match (reuse, conflict) {
        (Reuse::TerminateIfRunning, Conflict::Unspecified) => {}
        (Reuse::TerminateIfRunning, _) | (Reuse::RejectDuplicate, Conflict::TerminateExisting) => {
            return Err(Error::Invalid(format!(
                "workflow_id_reuse_policy {reuse:?} may not be used with workflow_id_conflict_policy {conflict:?}"
            )));
        }
        _ => {}
    }
    let options = request.on_conflict_options.unwrap_or_default();
    require!(
        options.attach_request_id || !options.attach_completion_callbacks,
        "on_conflict_options.attach_completion_callbacks needs attach_request_id"
    );
    Ok(())
}

/// This is not part of [`normalise`], because a command that breaks one of these limits ends its run.
pub(super) fn check_sizes(cx: &Context, request: &StartWorkflowExecutionRequest) -> Result<()> {
    validate::payload(cx, "input", request.input.as_ref())?;
    validate::payload(cx, "header", request.header.as_ref())?;
    validate::memo_size(&cx.limits, request.memo.as_ref().map_or(0, Message::encoded_len))?;
    search::check_size(&cx.limits, request.search_attributes.iter().flat_map(|all| &all.indexed_fields))
}

/// Event 1 for the first run of a chain.
pub(super) fn first_attributes(
    cx: &Context,
    run_id: RunId,
    request: StartWorkflowExecutionRequest,
) -> WorkflowExecutionStartedEventAttributes {
    let expires_at = cx.now.deadline(request.workflow_execution_timeout);
    WorkflowExecutionStartedEventAttributes {
        workflow_id: request.workflow_id,
        workflow_type: request.workflow_type,
        task_queue: request.task_queue,
        input: request.input,
        header: request.header,
        memo: request.memo,
        search_attributes: request.search_attributes,
        workflow_execution_timeout: request.workflow_execution_timeout,
        workflow_run_timeout: request.workflow_run_timeout,
        workflow_task_timeout: request.workflow_task_timeout,
        workflow_execution_expiration_time: expires_at.and_then(Time::wire),
        first_workflow_task_backoff: wire_span(span(request.workflow_start_delay)),
        initiator: if request.cron_schedule.is_empty() {
            ContinueAsNewInitiator::Unspecified.into()
        } else {
            ContinueAsNewInitiator::CronSchedule.into()
        },
        cron_schedule: request.cron_schedule,
        retry_policy: request.retry_policy,
        continued_failure: request.continued_failure,
        last_completion_result: request.last_completion_result,
        completion_callbacks: request.completion_callbacks,
        identity: request.identity,
        priority: request.priority,
        versioning_override: request.versioning_override,
        eager_execution_accepted: request.request_eager_execution,
        attempt: 1,
        original_execution_run_id: run_id.into(),
        first_execution_run_id: run_id.into(),
        ..Default::default()
    }
}

impl Execution<Run> {
    /// The step's selector is the request id.
    pub fn start(&mut self, cx: &Context, mut request: StartWorkflowExecutionRequest) -> Result<Started> {
        normalise(cx, &mut request)?;
        check_sizes(cx, &request)?;
        resolve(cx, &mut request);
        if let Some(deleted) = &self.found_tombstone {
            return Ok(Started {
                is_own: deleted.start_request_id == request.request_id,
                ..Started::joined_deleted(deleted)
            });
        }
        if let Some(run) = self.found()
            && let Some(earlier) = run.starts.get(&request.request_id)
        {
            return Ok(run.started(earlier.event_type() == EventType::WorkflowExecutionStarted));
        }
        let run_id = OwnedRunId(cx.new_id());
        if let Some(run) = self.make_room(cx, &request, run_id.borrowed())? {
            run.attach(cx, request)?;
            return Ok(run.as_joined());
        }
        let identity = request.identity.clone();
        let run = self.next.insert(Box::new(Run::first(cx, run_id, request, |_| {})));
        run.ensure_task(cx);
        if run.origin.started.eager_execution_accepted {
            run.start_task(cx, &identity);
        }
        Ok(run.as_own())
    }

    /// As [`Self::start`], unless the update is for the current run whatever the policies say.
    pub fn start_for_update(
        &mut self,
        cx: &Context,
        request: StartWorkflowExecutionRequest,
        update_id: &str,
    ) -> Result<Started> {
        // A resent request finds the run that it started, which may have continued as new before it saw the update.
        let missed = self.past.as_deref().filter(|run| !run.knows_update(update_id));
        match &self.current {
            Some(run) if run.has_update_to_wait_for(update_id) => Ok(run.as_joined()),
            Some(run) if missed.is_some_and(|past| past.first_run_id() == run.first_run_id()) => {
                Ok(run.as_joined())
            }
            _ => self.start(cx, request),
        }
    }

    /// The step's selector is the signal's.
    pub fn signal_with_start(
        &mut self,
        cx: &Context,
        mut start: StartWorkflowExecutionRequest,
        signal: SignalWorkflowExecutionRequest,
    ) -> Result<Started> {
        let conflict = start.workflow_id_conflict_policy();
        require!(
            conflict != WorkflowIdConflictPolicy::Fail,
            "workflow_id_conflict_policy Fail is not allowed here"
        );
        normalise(cx, &mut start)?;
        check_sizes(cx, &start)?;
        resolve(cx, &mut start);
        super::signal::check(cx, &signal)?;
        if let Some(deleted) = &self.found_tombstone {
            return Ok(Started::joined_deleted(deleted));
        }
        if let Some(run) = self.found().filter(|run| run.signals.contains(&signal.request_id)) {
            return Ok(run.as_joined());
        }
        if start.workflow_id_conflict_policy() == WorkflowIdConflictPolicy::Unspecified {
            start.set_workflow_id_conflict_policy(WorkflowIdConflictPolicy::UseExisting);
        }
        let run_id = OwnedRunId(cx.new_id());
        if let Some(run) = self.make_room(cx, &start, run_id.borrowed())? {
            run.signal(cx, signal, None)?;
            run.ensure_task_now(cx);
            return Ok(run.as_joined());
        }
        let run = self.next.insert(Box::new(Run::first(cx, run_id, start, |_| {})));
        run.signal(cx, signal, None)?;
        Ok(run.as_own())
    }

    /// Applies the reuse and conflict policies. Gives the open run, if the request is to use it.
    pub(super) fn make_room(
        &mut self,
        cx: &Context,
        request: &StartWorkflowExecutionRequest,
        run_id: RunId,
    ) -> Result<Option<&mut Run>> {
        let Some(run) = &mut self.current else { return Ok(None) };
        let obstacle = if run.is_open() {
            match request.workflow_id_conflict_policy() {
                WorkflowIdConflictPolicy::UseExisting => return Ok(Some(run)),
                WorkflowIdConflictPolicy::TerminateExisting => {
                    run.make_way_for(cx, run_id);
                    return Ok(None);
                }
                _ => "is already running",
            }
        } else {
            match request.workflow_id_reuse_policy() {
                WorkflowIdReusePolicy::RejectDuplicate => {
                    "already finished, and the reuse policy rejects duplicates"
                }
                WorkflowIdReusePolicy::AllowDuplicateFailedOnly
                    if run.status() == WorkflowExecutionStatus::Completed =>
                {
                    "already finished successfully, and the reuse policy allows duplicates only after failure"
                }
                _ => return Ok(None),
            }
        };
        Err(Error::AlreadyStarted {
            message: format!(
                "Workflow execution {obstacle}. WorkflowId: {}, RunId: {}.",
                run.workflow_id(),
                run.run_id()
            ),
            run_id: run.run_id().to_owned(),
            request_id: run.start_request_id(),
        })
    }
}

impl Run {
    /// The first run of a chain, with event 1 and no task yet.
    pub(super) fn first(
        cx: &Context,
        run_id: OwnedRunId,
        mut request: StartWorkflowExecutionRequest,
        amend: impl FnOnce(&mut WorkflowExecutionStartedEventAttributes),
    ) -> Self {
        request.request_eager_execution &= span(request.workflow_start_delay).is_zero();
        let request_id = std::mem::take(&mut request.request_id);
        let links = std::mem::take(&mut request.links);
        let user_metadata = request.user_metadata.take();
        let mut attributes = first_attributes(cx, run_id.borrowed(), request);
        amend(&mut attributes);
        let mut run = Self::blank(cx.namespace.key(), run_id);
        run.write(HistoryEvent { user_metadata, links, ..event(cx, attributes) });
        run.remember_start(request_id, EventType::WorkflowExecutionStarted, EventId::FIRST);
        run
    }

    pub(super) fn remember_start(&mut self, id: String, event_type: EventType, event_id: EventId) {
        if !id.is_empty() {
            self.starts.insert(StartRequest { id, event_type: event_type.into(), event_id: event_id.0 });
        }
    }

    pub(super) fn start_request_id(&self) -> String {
        let start =
            self.starts.iter().find(|start| start.event_type() == EventType::WorkflowExecutionStarted);
        start.map(|start| start.id.clone()).unwrap_or_default()
    }

    pub fn started(&self, is_own: bool) -> Started {
        Started { is_own, ..self.as_joined() }
    }

    fn as_own(&self) -> Started {
        Started { is_own: true, ..self.as_joined() }
    }

    fn as_joined(&self) -> Started {
        Started {
            run_id: self.run_id().to_owned(),
            first_run_id: self.first_run_id().to_owned(),
            is_own: false,
            status: self.status(),
        }
    }

    /// Records what a start that joins this run asks to attach to it.
    fn attach(&mut self, cx: &Context, request: StartWorkflowExecutionRequest) -> Result<()> {
        let Some(options) = request.on_conflict_options else { return Ok(()) };
        let attached_completion_callbacks =
            if options.attach_completion_callbacks { request.completion_callbacks } else { Vec::new() };
        self.require_room_for(cx, &attached_completion_callbacks)?;
        let attached_request_id = if options.attach_request_id { request.request_id } else { String::new() };
        let links = if options.attach_links { request.links } else { Vec::new() };
        let attributes = WorkflowExecutionOptionsUpdatedEventAttributes {
            attached_request_id,
            attached_completion_callbacks,
            ..Default::default()
        };
        self.admit(HistoryEvent { links, worker_may_ignore: true, ..event(cx, attributes) });
        Ok(())
    }

    pub(super) fn on_started(
        &mut self,
        at: Time,
        attributes: &WorkflowExecutionStartedEventAttributes,
        event: &HistoryEvent,
    ) {
        self.upsert_memo(&attributes.memo);
        self.upsert_search_attributes(&attributes.search_attributes);
        self.begin_versioning(attributes);
        let mut started = attributes.clone();
        *self.reset_points = started.prev_auto_reset_points.take().unwrap_or_default();
        started.continued_failure = None;
        if !self.origin.started.workflow_id.is_empty() {
            started.workflow_id.clone_from(&self.origin.started.workflow_id);
        }
        self.on_callbacks_attached(at, &std::mem::take(&mut started.completion_callbacks), "");
        if started.retry_policy.is_none() && started.cron_schedule.is_empty() {
            // No later run will begin as this one did, so only history needs the payloads.
            started.input = None;
            started.header = None;
            started.last_completion_result = None;
            started.memo = None;
            started.search_attributes = None;
        }
        let first_task_at = at + span(started.first_workflow_task_backoff);
        let recorded = &mut *self.recorded;
        recorded.set_status(WorkflowExecutionStatus::Running);
        recorded.priority = started.priority.clone();
        recorded.first_task_at = Some(first_task_at);
        recorded.execution_deadline = started.workflow_execution_expiration_time.map(Time::from);
        recorded.run_deadline =
            earliest([recorded.execution_deadline, first_task_at.deadline(started.workflow_run_timeout)]);
        let origin = &mut *self.origin;
        origin.started = started;
        origin.user_metadata = event.user_metadata.clone();
        origin.first_started_at = at;
        origin.links = event.links.clone();
    }
}

pub fn split_signal_with_start(
    request: SignalWithStartWorkflowExecutionRequest,
) -> (StartWorkflowExecutionRequest, SignalWorkflowExecutionRequest) {
    let signal = SignalWorkflowExecutionRequest {
        signal_name: request.signal_name,
        input: request.signal_input,
        identity: request.identity.clone(),
        request_id: request.request_id.clone(),
        header: request.header.clone(),
        links: request.links.clone(),
        ..Default::default()
    };
    let start = StartWorkflowExecutionRequest {
        workflow_id: request.workflow_id,
        workflow_type: request.workflow_type,
        task_queue: request.task_queue,
        input: request.input,
        workflow_execution_timeout: request.workflow_execution_timeout,
        workflow_run_timeout: request.workflow_run_timeout,
        workflow_task_timeout: request.workflow_task_timeout,
        identity: request.identity,
        request_id: request.request_id,
        workflow_id_reuse_policy: request.workflow_id_reuse_policy,
        workflow_id_conflict_policy: request.workflow_id_conflict_policy,
        retry_policy: request.retry_policy,
        cron_schedule: request.cron_schedule,
        memo: request.memo,
        search_attributes: request.search_attributes,
        header: request.header,
        workflow_start_delay: request.workflow_start_delay,
        user_metadata: request.user_metadata,
        links: request.links,
        versioning_override: request.versioning_override,
        priority: request.priority,
        ..Default::default()
    };
    (start, signal)
}
