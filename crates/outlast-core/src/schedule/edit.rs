//! What callers do to a schedule: create, update and patch.

use std::cell::OnceCell;
use std::time::Duration;

use outlast_proto::api::{self, *};
use prost::Message;

use super::command::whole_second;
use super::visibility::PAUSED_ATTRIBUTE;
use super::{Action, ManualRequest, Schedule};
use crate::calendar::{Next, Spec};
use crate::schema::schedule::RecentRequest;
use crate::state::Row;
use crate::{
    Context, Error, Execution, OwnedRunId, Result, Time, require, run, search, span, validate, wire_span,
};

const CATCHUP_DEFAULT: Duration = Duration::from_secs(365 * 86_400);
const CATCHUP_MIN: Duration = Duration::from_secs(10);
pub(super) const NOTES_BYTES_MAX: usize = 1000;
/// Triggers and backfills that are not finished.
const MANUAL_REQUESTS_MAX: usize = 1000;
/// The latest updates and patches, whose request ids are remembered however old they are.
const RECENT_REQUESTS_KEPT: usize = 256;
/// Earlier ones are remembered for longer than an SDK goes on resending.
const RECENT_REQUEST_LIFETIME: Duration = Duration::from_mins(5);
const RECENT_REQUESTS_MAX: usize = 10_000;

impl Row for RecentRequest {
    type Key = u64;

    fn key(&self) -> u64 {
        self.id
    }

    fn name(&self) -> Option<&str> {
        Some(&self.name)
    }
}

impl Execution<Schedule> {
    /// Gives what [`Schedule::patch`] does.
    pub fn create(&mut self, cx: &Context, request: CreateScheduleRequest) -> Result<Option<u64>> {
        validate::length(&cx.limits, "request_id", &request.request_id)?;
        if let Some(existing) = &self.current {
            let request_id = existing.definition.create_request_id.clone();
            if !request_id.is_empty() && request_id == request.request_id {
                return Ok(None);
            }
            let message = format!("schedule {:?} already exists", request.schedule_id);
            return Err(Error::AlreadyStarted { message, run_id: OwnedRunId::default(), request_id });
        }
        let schedule = self.next.insert(Box::default());
        let definition = &mut *schedule.definition;
        definition.id = request.schedule_id;
        definition.seed = cx.new_id();
        definition.create_request_id = request.request_id;
        // A token of an earlier schedule with this id must not fit.
        schedule.progress.conflict_token = cx.new_stamp() >> 2;
        schedule.info.create_time = cx.now.wire();
        schedule.define(cx, request.schedule)?;
        schedule.set_memo_and_attributes(cx, request.memo, request.search_attributes)?;
        schedule.apply_patch(cx, request.initial_patch.unwrap_or_default())
    }
}

impl Schedule {
    pub fn conflict_token(&self) -> Vec<u8> {
        self.progress.conflict_token.to_be_bytes().into()
    }

    pub fn update(&mut self, cx: &Context, request: UpdateScheduleRequest) -> Result<()> {
        if self.is_repeat(cx, "update", &request.request_id)? {
            return Ok(());
        }
        // What fell due under the old spec is owed, even if the wake for it is late.
        self.decide(cx.now);
        if !request.conflict_token.is_empty() && request.conflict_token != self.conflict_token() {
            let message = "the schedule has changed since conflict_token was read; describe it again";
            return Err(Error::Precondition(message.into()));
        }
        let owed = self.progress.cursor.map(|cursor| self.next_after(cursor, &mut 0));
        self.define(cx, request.schedule)?;
        self.set_memo_and_attributes(cx, request.memo, request.search_attributes)?;
        self.info.update_time = cx.now.wire();
        let before = self.definition.before();
        let after = &*self.definition;
        let has_new_policy = before.policies.overlap_policy != after.policies.overlap_policy;
        if before.spec != after.spec {
            self.restart_clock(cx.now, owed);
        }
        if has_new_policy {
            let waiting: Vec<_> = self.waiting.iter().cloned().collect();
            self.waiting.clear();
            for action in waiting {
                self.admit(action);
            }
        }
        Ok(())
    }

    /// A new spec counts from now. But a time that only waits out its jitter stays, if both specs have it.
    fn restart_clock(&mut self, now: Time, owed: Option<Next>) {
        let mut cursor = now;
        if let Some(Next::At { nominal: owed, .. }) = owed
            && self.is_in_spec(owed.into())
        {
            cursor = cursor.min(just_before(owed.into()));
        }
        let progress = &mut *self.progress;
        progress.cursor = Some(cursor);
        progress.due = None;
        progress.spec_since = now;
    }

    fn is_in_spec(&self, time: Time) -> bool {
        matches!(self.next_after(just_before(time), &mut 0), Next::At { nominal, .. } if Time::from(nominal) == time)
    }

    /// Gives the id of the patch's trigger, if it has one.
    pub fn patch(&mut self, cx: &Context, request: PatchScheduleRequest) -> Result<Option<u64>> {
        let patch = request.patch.ok_or_else(|| Error::invalid("patch is not set"))?;
        if self.is_repeat(cx, "patch", &request.request_id)? { Ok(None) } else { self.apply_patch(cx, patch) }
    }

    /// Whether the trigger has been started, skipped, or left to wait for another workflow.
    pub fn has_settled(&self, trigger: u64) -> bool {
        self.manual_requests.get(&trigger).is_none() && self.starts.get(&trigger).is_none()
    }

    /// Remembers the request, if it is new.
    fn is_repeat(&mut self, cx: &Context, method: &str, request_id: &str) -> Result<bool> {
        validate::length(&cx.limits, "request_id", request_id)?;
        let name = format!("{method} {request_id}");
        let is_repeat = self.recent_requests.named(&name).is_some();
        if !is_repeat && !request_id.is_empty() {
            self.remember_request(cx, name)?;
        }
        Ok(is_repeat)
    }

    fn remember_request(&mut self, cx: &Context, name: String) -> Result<()> {
        let earlier = self
            .recent_requests
            .iter()
            .take((self.recent_requests.len() + 1).saturating_sub(RECENT_REQUESTS_KEPT));
        let expired =
            earlier.take_while(|request| request.at + RECENT_REQUEST_LIFETIME <= cx.now).map(Row::key);
        for id in Vec::from_iter(expired) {
            self.recent_requests.remove(&id);
        }
        if self.recent_requests.len() >= RECENT_REQUESTS_MAX {
            let message =
                format!("the schedule has had {RECENT_REQUESTS_MAX} updates and patches in five minutes");
            return Err(Error::Exhausted(api::ResourceExhaustedCause::RpsLimit, message));
        }
        let id = self.new_id();
        self.recent_requests.insert(RecentRequest { id, name, at: cx.now });
        Ok(())
    }

    #[expect(deprecated, reason = "it tells of the last start that was refused")]
    pub(super) fn define(&mut self, cx: &Context, schedule: Option<api::Schedule>) -> Result<()> {
        let api::Schedule { spec, action, policies, state } = schedule.unwrap_or_default();
        let mut spec = spec.unwrap_or_default();
        let mut state = state.unwrap_or_default();
        let compiled = Spec::compile(&mut spec);
        let compiled = compiled.map_err(|cause| Error::Invalid(format!("Invalid schedule spec: {cause}")))?;
        let Some(schedule_action::Action::StartWorkflow(workflow)) = action.and_then(|action| action.action)
        else {
            return Err(Error::invalid("schedule.action.start_workflow is not set"));
        };
        require!(state.remaining_actions >= 0, "schedule.state.remaining_actions is negative");
        // Temporal's own notes may hold a whole failure message, and SDKs send them back in each update.
        state.notes.truncate(state.notes.floor_char_boundary(NOTES_BYTES_MAX));

        let mut policies = policies.unwrap_or_default();
        if overlap(policies.overlap_policy)? == ScheduleOverlapPolicy::Unspecified as i32 {
            policies.set_overlap_policy(ScheduleOverlapPolicy::Skip);
        }
        validate::duration("catchup_window", policies.catchup_window)?;
        let window =
            policies.catchup_window.map_or(CATCHUP_DEFAULT, |window| span(Some(window)).max(CATCHUP_MIN));
        policies.catchup_window = wire_span(window);

        let definition = &mut *self.definition;
        definition.spec = spec;
        definition.workflow = workflow;
        definition.policies = policies;
        self.spec = OnceCell::from(Ok(compiled.into()));
        self.info.invalid_schedule_error.clear();
        *self.edit_state() = state;
        self.check_action(cx).map_err(|error| match error {
            Error::Invalid(cause) => Error::Invalid(format!("invalid schedule action: {cause}")),
            other => other,
        })
    }

    /// Tries the very request that an action would send.
    fn check_action(&mut self, cx: &Context) -> Result<()> {
        use WorkflowIdReusePolicy::{AllowDuplicate, Unspecified};
        let definition = &mut *self.definition;
        let mut action = Action { nominal: cx.now, ..Default::default() };
        action.workflow_id = definition.workflow_id(&action);
        let mut request = action.request(definition.template());
        run::check_start(cx, &mut request)?;

        let workflow = &mut definition.workflow;
        require!(workflow.cron_schedule.is_empty(), "cron_schedule may not be set");
        let reuse = validate::known("workflow_id_reuse_policy", workflow.workflow_id_reuse_policy)?;
        require!(
            matches!(reuse, Unspecified | AllowDuplicate),
            "workflow_id_reuse_policy may not be {reuse:?}"
        );
        search::normalise(&cx.namespace, &mut workflow.search_attributes)
    }

    /// The memo and the search attributes, if given, each replace what there was.
    pub(super) fn set_memo_and_attributes(
        &mut self,
        cx: &Context,
        memo: Option<Memo>,
        mut attributes: Option<SearchAttributes>,
    ) -> Result<()> {
        if let Some(memo) = memo {
            validate::memo_size(&cx.limits, memo.encoded_len())?;
            self.definition.memo = Some(memo).filter(|memo| !memo.fields.is_empty());
        }
        search::normalise(&cx.namespace, &mut attributes)?;
        if let Some(mut attributes) = attributes {
            attributes
                .indexed_fields
                .retain(|name, value| name != PAUSED_ATTRIBUTE && !search::is_removal(value));
            search::check_size(&cx.limits, &attributes.indexed_fields)?;
            self.definition.search_attributes = Some(attributes).filter(|all| !all.indexed_fields.is_empty());
            self.definition.relabelled =
                search::all_relabelled(&cx.namespace, &self.definition.search_attributes);
        }
        Ok(())
    }

    fn apply_patch(&mut self, cx: &Context, patch: SchedulePatch) -> Result<Option<u64>> {
        if patch.time_skipping_config.is_some() {
            return Err(Error::Unimplemented("time_skipping_config is not supported".into()));
        }
        let triggers = usize::from(patch.trigger_immediately.is_some());
        let count = self.manual_requests.len() + patch.backfill_request.len() + triggers;
        if count > MANUAL_REQUESTS_MAX {
            let message = format!(
                "{count} triggers and backfills would be pending, where {MANUAL_REQUESTS_MAX} are allowed"
            );
            return Err(Error::Exhausted(ResourceExhaustedCause::ConcurrentLimit, message));
        }
        require!(patch.pause.is_empty() || patch.unpause.is_empty(), "pause and unpause are both set");
        for (is_paused, field, notes) in [(true, "pause", patch.pause), (false, "unpause", patch.unpause)] {
            require!(notes.len() <= NOTES_BYTES_MAX, "{field} is longer than {NOTES_BYTES_MAX} bytes");
            if !notes.is_empty() {
                self.set_paused(is_paused, notes);
            }
        }
        let mut trigger_id = None;
        if let Some(trigger) = patch.trigger_immediately {
            let at = trigger.scheduled_time.map_or(cx.now, Time::from);
            require!((Time::default()..Time::MAX).contains(&at), "scheduled_time is not from 1970 to 9999");
            let second = whole_second(at);
            let is_taken = self.progress.triggered_second == Some(second) || self.is_in_spec(second);
            // A trigger that names its time stands for the one action of that time, so it gets no number.
            let shares_second = is_taken && trigger.scheduled_time.is_none();
            if second == whole_second(cx.now) {
                self.progress.triggered_second = Some(second);
            }
            let policy = overlap(trigger.overlap_policy)?;
            trigger_id =
                Some(self.add_manual_request(
                    cx,
                    ManualRequest { at, policy, shares_second, ..Default::default() },
                ));
        }
        for backfill in patch.backfill_request {
            let (start, end) = period(backfill.start_time, backfill.end_time)?;
            let at = just_before(start);
            let until = Some(end);
            let policy = overlap(backfill.overlap_policy)?;
            self.add_manual_request(cx, ManualRequest { at, until, policy, ..Default::default() });
        }
        Ok(trigger_id)
    }

    fn add_manual_request(&mut self, cx: &Context, request: ManualRequest) -> u64 {
        let id = self.new_id();
        self.manual_requests.insert(ManualRequest { id, placed_at: cx.now, ..request });
        id
    }

    pub(super) fn set_paused(&mut self, is_paused: bool, notes: String) {
        let state = self.edit_state();
        state.paused = is_paused;
        state.notes = notes;
    }
}

fn just_before(time: Time) -> Time {
    Time { micros: time.micros.saturating_sub(1) }
}

pub(super) fn period(start: Option<Timestamp>, end: Option<Timestamp>) -> Result<(Time, Time)> {
    let (start, end) = start.zip(end).ok_or_else(|| Error::invalid("start_time and end_time must be set"))?;
    let start = Time::from(start);
    let end = Time::from(end);
    require!(start <= end, "end_time is before start_time");
    Ok((start, end))
}

fn overlap(policy: i32) -> Result<i32> {
    validate::known::<ScheduleOverlapPolicy>("overlap_policy", policy).map(i32::from)
}
