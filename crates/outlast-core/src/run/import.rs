//! Runs that are rebuilt from another server's history and description of them.
//!
//! Until its release such a run is staged: it has no deadline, task, permit or message, and only an import
//! changes it.

use outlast_proto::api::*;
use outlast_proto::import::{ImportRunRequest, ImportRunResponse, Standing, WAITING};

use super::child::BY_CLOSE_POLICY;
use super::{Fork, Run};
use crate::activity::{Activity, Phase};
use crate::calendar::Cron;
use crate::cut_over::MovedChain;
use crate::schema::run::{Retention, Staged};
use crate::state::Row;
use crate::{Context, Entity, Error, EventId, Execution, Found, Result, RunId, Time, require, validate};

const TAGS_MAX: usize = 8;

impl Execution<Run> {
    /// The step's selector is the run id. `moved` has the chains of the workflow id that were cut over before.
    pub fn import(
        &mut self,
        cx: &Context,
        request: ImportRunRequest,
        moved: &[MovedChain],
    ) -> Result<ImportRunResponse> {
        let is_new = self.found().is_none();
        if is_new && let Some(refusal) = self.refuse_second_move(&request, moved) {
            return Ok(refusal);
        }
        if is_new && request.events.is_empty() {
            require!(request.description.is_none() && !request.releases, "the run has not been imported");
            return Ok(ImportRunResponse::default());
        }
        let is_past = if is_new { self.begin_import(cx, &request)? } else { self.found == Found::Past };
        let run = if is_past { self.past.as_deref_mut() } else { self.newest() }
            .expect("the run was found or made");
        if !run.is_staged() {
            return Ok(run.import_progress(is_past));
        }
        if request.discards {
            run.delete(cx);
            return Ok(ImportRunResponse::default());
        }
        if !request.tags.is_empty() {
            require!(request.tags.len() <= TAGS_MAX, "tags has more than {TAGS_MAX} entries");
            for tag in &request.tags {
                validate::name(&cx.limits, "a tag", tag)?;
            }
            run.staged().tags = request.tags;
        }
        for event in request.events {
            run.import_event(event)?;
        }
        if let Some(description) = request.description {
            run.take_description(cx, description)?;
        }
        if request.releases {
            require!(
                !(is_past && run.is_open()),
                "it is open, though a later run of its workflow id has begun"
            );
            run.release(cx)?;
        }
        Ok(run.import_progress(is_past))
    }

    /// What a release of the step's run would set going, if anything.
    pub fn chain_to_release(&self) -> Option<MovedChain> {
        let run = self.current.as_deref().filter(|run| self.found == Found::Current && run.is_open())?;
        run.working.staged.as_ref().is_some_and(|staged| staged.is_described).then(|| run.chain())
    }

    /// The source's runs stay open after a cut-over, and time alone starts their successors.
    fn refuse_second_move(
        &self,
        request: &ImportRunRequest,
        moved: &[MovedChain],
    ) -> Option<ImportRunResponse> {
        let started_at = match request.standing() {
            Standing::Open => Time::MAX,
            _ => request.start_time.unwrap_or_default().into(),
        };
        let arriving = chain(RunId(&request.first_run_id), RunId(&request.execution.run_id), started_at);
        let current = self.current.as_deref().filter(|run| run.chain().first_run_id == arriving.first_run_id);
        let is_live_here = current.is_some_and(|run| !run.is_staged());
        // A cut-over was interrupted between its record and its release.
        let still_waits =
            |chain: &MovedChain| current.is_some_and(|run| run.is_staged() && chain.covers(&run.chain()));
        let has_moved = moved.iter().any(|chain| chain.covers(&arriving) && !still_waits(chain));
        (has_moved || (is_live_here && request.standing() == Standing::Open)).then(|| ImportRunResponse {
            is_live: true,
            has_ended: !is_live_here,
            ..Default::default()
        })
    }

    /// Returns whether the new run is a past one.
    fn begin_import(&mut self, cx: &Context, request: &ImportRunRequest) -> Result<bool> {
        let live = self.current.as_deref().filter(|current| !current.is_staged());
        let is_past = match (request.standing(), live) {
            (Standing::Open, Some(rival)) if rival.is_open() => {
                return Err(Error::Exists(format!(
                    "its workflow id is in use here, by run {}",
                    rival.run_id()
                )));
            }
            (Standing::Past, _) | (Standing::Latest, Some(_)) => true,
            _ => false,
        };
        let mut run = Run::blank_of(cx.namespace.key(), request.execution.clone());
        let working = &mut *run.working;
        working.staged = Some(Box::default());
        working.has_predecessor = true;
        working.forks.push(Fork { at: cx.now, first_event_id: 1 });
        if is_past {
            self.past = Some(Box::new(run));
        } else {
            self.next = Some(Box::new(run));
        }
        Ok(is_past)
    }
}

/// The oldest histories do not name their first run.
fn chain(first_run_id: RunId, run_id: RunId, started_at: Time) -> MovedChain {
    let first_run_id = if first_run_id.is_none() { run_id } else { first_run_id };
    MovedChain { first_run_id: first_run_id.into(), started_at }
}

/// A run with a cron schedule that cannot be read would end its chain in silence.
fn check_cron(schedule: &str) -> Result<()> {
    if schedule.is_empty() {
        return Ok(());
    }
    let unreadable =
        |cause| Error::Invalid(format!("the cron schedule {schedule:?} cannot be read: {cause}"));
    Cron::parse(schedule).map(drop).map_err(unreadable)
}

/// Older servers write a time that is not set as zero, which would read as long past.
fn clear_zero_times(started: &mut WorkflowExecutionStartedEventAttributes) {
    let points = started.prev_auto_reset_points.iter_mut().flat_map(|all| &mut all.points);
    let expiries = points.map(|point| &mut point.expire_time);
    for time in expiries.chain([&mut started.workflow_execution_expiration_time]) {
        time.take_if(|time| time.seconds <= 0);
    }
}

impl Run {
    fn chain(&self) -> MovedChain {
        chain(self.first_run_id(), self.run_id(), self.origin.first_started_at)
    }

    pub(super) fn is_or_was_staged(&self) -> bool {
        self.is_staged() || self.working.before().staged.is_some()
    }

    pub(super) fn import_tags(&self) -> impl Iterator<Item = String> {
        self.working.staged.iter().flat_map(|staged| staged.tags.iter().cloned().chain([WAITING.to_owned()]))
    }

    fn staged(&mut self) -> &mut Staged {
        self.working.staged.as_mut().expect("the run is staged")
    }

    fn import_progress(&self, is_past: bool) -> ImportRunResponse {
        let is_described = self.working.staged.as_ref().is_some_and(|staged| staged.is_described);
        let is_busy = self.running_task().is_some() || !self.awaited_answers().is_empty();
        ImportRunResponse {
            last_event_id: self.recorded.last_event_id,
            is_live: !self.is_staged(),
            is_past,
            is_complete: is_described && !self.is_open(),
            is_unsettled: self.is_open() && is_busy,
            has_ended: false,
        }
    }

    fn import_event(&mut self, mut event: HistoryEvent) -> Result<()> {
        let id = EventId::of(&event);
        let expected = self.next_event_id();
        let kind = event.event_type();
        if (EventId::FIRST..expected).contains(&id) {
            return Ok(());
        }
        require!(id == expected, "event {id} stands where event {expected} should");
        require!(self.is_open(), "event {id} follows the close of the run");
        let is_readable = match &event.attributes {
            Some(attributes) => attributes.event_type() == kind,
            // A newer server marks the new events that may be passed over.
            None => kind == EventType::Unspecified && event.worker_may_ignore,
        };
        require!(
            is_readable,
            "event {id} is of a type that Outlast does not know, or lacks the attributes of its type"
        );
        let is_start = kind == EventType::WorkflowExecutionStarted;
        require!(
            is_start == (id == EventId::FIRST),
            "event {id} is {kind:?}, but a history has its one start at event 1"
        );
        let is_timely = |at: Timestamp| (Time::default()..Time::MAX).contains(&at.into());
        require!(event.event_time.is_some_and(is_timely), "event {id} has no time from 1970 to 9999");
        match &mut event.attributes {
            Some(EventKind::WorkflowExecutionStartedEventAttributes(a)) => clear_zero_times(a),
            Some(EventKind::StartChildWorkflowExecutionInitiatedEventAttributes(a)) => {
                check_cron(&a.cron_schedule)?
            }
            _ => {}
        }
        let may_owe_close_messages = match &event.attributes {
            Some(EventKind::WorkflowExecutionTerminatedEventAttributes(a)) => a.reason == BY_CLOSE_POLICY,
            _ => kind == EventType::WorkflowExecutionTimedOut,
        };
        self.write(event);
        let staged = self.staged();
        staged.is_described = false;
        staged.may_owe_close_messages = may_owe_close_messages;
        match kind {
            EventType::WorkflowTaskFailed | EventType::WorkflowTaskTimedOut => staged.needs_task = true,
            EventType::WorkflowTaskScheduled => staged.needs_task = false,
            _ => {}
        }
        Ok(())
    }

    fn take_description(
        &mut self,
        cx: &Context,
        description: DescribeWorkflowExecutionResponse,
    ) -> Result<()> {
        let described = description.workflow_execution_info.unwrap_or_default().history_length;
        let stored = self.recorded.last_event_id;
        require!(described == stored, "the source describes {described} events, where {stored} are imported");
        check_cron(&self.origin.started.cron_schedule)?;
        require!(
            self.recorded.execution_deadline.is_none_or(|deadline| deadline.micros > 0),
            "its copy took a zero time for a deadline; delete the copy, and import again"
        );
        let staged = self.staged();
        staged.is_described = true;
        staged.needs_task |= description.pending_workflow_task.is_some();
        let extended = description.workflow_extended_info.unwrap_or_default();
        self.working.reset_run_id = extended.reset_run_id;
        for (id, info) in extended.request_id_infos.into_iter().filter(|(_, info)| !info.buffered) {
            self.remember_start(id, info.event_type(), EventId(info.event_id));
        }
        for pending in description.pending_activities {
            if let Some(id) = self.activities.named(&pending.activity_id).map(Row::key) {
                self.edit_activity(id, |activity| activity.take_description(cx, pending));
            }
        }
        Ok(())
    }

    fn release(&mut self, cx: &Context) -> Result<()> {
        let Staged { tags, needs_task, is_described, may_owe_close_messages } = std::mem::take(self.staged());
        require!(is_described, "only a part of it has been imported");
        self.working.staged = None;
        if let Some(closed_at) = self.recorded.closed_at {
            self.outbox.clear();
            // Only a run from a file has no tags. It is loaded to be looked at, however old it is.
            let kept_from = if tags.is_empty() { cx.now } else { closed_at };
            self.working.retention = Some(Retention::begin(cx, kept_from));
            if may_owe_close_messages {
                self.send_close_messages();
            }
            return Ok(());
        }
        // A child in a namespace that has not come yet would be taken for gone.
        let strays = self.outbox.iter().filter(|entry| entry.namespace_in(&cx.registry).is_none());
        for id in Vec::from_iter(strays.map(|entry| entry.id)) {
            if self.children.get(&EventId(id)).is_some_and(|child| child.is_started) {
                self.outbox.remove(&id);
            }
        }
        self.find_schedule(cx);
        if needs_task {
            self.ensure_task_now(cx);
        }
        self.reroute_tasks(cx, self.activities.keys());
        Ok(())
    }
}

impl Activity {
    fn take_description(&mut self, cx: &Context, pending: PendingActivityInfo) {
        use PendingActivityState::{CancelRequested, PauseRequested, Started};
        let time = |time: Option<Timestamp>| time.map(Time::from).filter(|time| time.micros > 0);
        let may_be_running = matches!(pending.state(), Started | PauseRequested | CancelRequested);
        let ready_at = time(pending.next_attempt_schedule_time).or(time(pending.scheduled_time));
        self.requeue(cx.now, ready_at.unwrap_or(self.ready_at));
        if let Some(started_at) = time(pending.last_started_time).filter(|_| may_be_running) {
            // No worker has a token with this stamp, so the attempt ends by id or by its timeouts.
            self.phase = Phase::Running.into();
            self.started_at = Some(started_at);
            self.stamp = cx.new_stamp();
        }
        self.attempt = pending.attempt.max(1);
        self.worker = pending.last_worker_identity;
        self.heartbeat_at = time(pending.last_heartbeat_time);
        self.heartbeat_details = pending.heartbeat_details;
        self.last_failure = pending.last_failure.map(Box::new);
        self.last_failed_at = time(pending.last_attempt_complete_time);
        self.pause = pending.paused.then(|| pending.pause_info.unwrap_or_default().into());
        if let Some(options) = pending.activity_options {
            self.take_options(options);
        }
    }

    /// An operator may have changed the options. Descriptions leave out the priority and the errors that end retries.
    fn take_options(&mut self, described: ActivityOptions) {
        let own = self.options.clone();
        let retry_policy = own.retry_policy.clone().map(|own| RetryPolicy {
            non_retryable_error_types: own.non_retryable_error_types.clone(),
            ..described.retry_policy.clone().unwrap_or(own)
        });
        let name = |options: &ActivityOptions| options.task_queue.clone().unwrap_or_default().name;
        let task_queue = match name(&described) {
            moved if !moved.is_empty() && moved != name(&own) => Some(moved.into()),
            _ => own.task_queue.clone(),
        };
        self.options =
            ActivityOptions { task_queue, retry_policy, priority: own.priority.clone(), ..described };
        if self.options != own {
            self.original_options.get_or_insert(own.into());
        }
    }
}
