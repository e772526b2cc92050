//! Completion callbacks: who is to be told how the workflow ends.

use outlast_proto::api::link::workflow_event::{EventReference, Reference, RequestIdReference};
use outlast_proto::api::*;
use prost::Message;

use super::Run;
use super::attempt::{CallId, Content};
use super::history::event;
use crate::nexus::{INSIDE, check_url, normalise_header};
use crate::schema::run::Call;
use crate::state::Row;
use crate::{Context, Error, Result, Time, require, validate};

/// The caller vouches for the URLs.
pub(super) fn normalise(cx: &Context, request: &mut StartWorkflowExecutionRequest) -> Result<()> {
    check_room(cx, &request.completion_callbacks)?;
    for Callback { variant, links } in &mut request.completion_callbacks {
        let Some(callback::Variant::Nexus(to)) = variant else {
            return Err(Error::Unimplemented("completion_callbacks must be of the variant nexus".into()));
        };
        check_url("completion_callbacks.nexus.url", &to.url)?;
        normalise_header("completion_callbacks.nexus.header", &mut to.header)?;
        validate::links(links)?;
        // SDKs send them in both places, for the sake of older servers.
        request.links.retain(|link| !links.contains(link));
    }
    Ok(())
}

/// Bounds a run's callbacks, since all of them go into the first event of the next run.
fn check_room<'a>(cx: &Context, all: impl IntoIterator<Item = &'a Callback>) -> Result<()> {
    let mut count = 0;
    let mut bytes = 0;
    for callback in all {
        count += 1;
        bytes += callback.encoded_len();
    }
    let count_max = cx.limits.callbacks;
    let bytes_max = cx.limits.payload_bytes;
    require!(
        count <= count_max && bytes <= bytes_max,
        "a workflow may have {count_max} completion callbacks, of {bytes_max} bytes in all"
    );
    Ok(())
}

fn receiver(call: &Call) -> Option<&callback::Nexus> {
    match &call.callback.as_ref()?.variant {
        Some(callback::Variant::Nexus(to)) => Some(to),
        _ => None,
    }
}

impl Run {
    pub(super) fn callbacks(&self) -> impl Iterator<Item = &Callback> {
        self.calls.iter().filter_map(|call| call.callback.as_ref())
    }

    pub(super) fn require_room_for(&self, cx: &Context, callbacks: &[Callback]) -> Result<()> {
        if callbacks.is_empty() {
            return Ok(());
        }
        let room = check_room(cx, self.callbacks().chain(callbacks));
        room.map_err(|error| Error::Precondition(error.to_string()))
    }

    pub(super) fn on_callbacks_attached(&mut self, at: Time, callbacks: &[Callback], request_id: &str) {
        for callback in callbacks {
            let id = CallId::callback_after(self.calls.iter().next_back());
            let callback = Some(callback.clone());
            let request_id = request_id.to_owned();
            self.calls.insert(Call { callback, request_id, ..Call::on_standby(id, at, 0) });
        }
    }

    /// A reset ends `other`, whose callers must not wait for ever.
    pub(super) fn adopt_callbacks(&mut self, cx: &Context, other: &Run) {
        let missing = other.callbacks().filter(|theirs| !self.callbacks().any(|own| own == *theirs));
        let attached_completion_callbacks = Vec::from_iter(missing.cloned());
        if !attached_completion_callbacks.is_empty() {
            let updated = WorkflowExecutionOptionsUpdatedEventAttributes {
                attached_completion_callbacks,
                ..Default::default()
            };
            self.write(HistoryEvent { worker_may_ignore: true, ..event(cx, updated) });
        }
    }

    /// The run has just closed, with an event of `event_bytes`. Another run may have taken its callbacks over.
    pub(super) fn trigger_callbacks(&mut self, cx: &Context, event_bytes: i64) {
        let are_passed_on = self.successor.as_ref().is_some_and(|next| !next.calls.is_empty());
        if are_passed_on || !self.working.reset_run_id.is_empty() {
            return;
        }
        // An imported history may have callbacks of a kind that only its source could make.
        let callable = self.calls.iter().filter(|call| receiver(call).is_some());
        for id in Vec::from_iter(callable.map(Row::key)) {
            self.calls.edit(&id, |call| {
                call.event_bytes = event_bytes as u64;
                call.make_at(cx.now);
            });
        }
    }

    /// The run is to be deleted, which should not wait out a long pause.
    pub(super) fn hasten_callbacks(&mut self, cx: &Context) {
        let waiting = self.calls.iter().filter(|call| call.next_attempt_time().is_some());
        for id in Vec::from_iter(waiting.map(Row::key)) {
            self.calls.edit(&id, |call| call.make_at(cx.now));
        }
    }

    /// An outside server that never answers must not keep a run from being deleted.
    pub(super) fn gives_up_on(&self, call: &Call) -> bool {
        self.working.is_pending_deletion && receiver(call).is_some_and(|to| to.url != INSIDE)
    }

    pub(super) fn callback_content(&self, cx: &Context, call: &Call) -> Content {
        let reference = if call.request_id.is_empty() {
            let event_type = EventType::WorkflowExecutionStarted.into();
            Reference::EventRef(EventReference { event_id: 1, event_type })
        } else {
            let event_type = EventType::WorkflowExecutionOptionsUpdated.into();
            Reference::RequestIdRef(RequestIdReference { request_id: call.request_id.clone(), event_type })
        };
        let to = receiver(call).cloned().unwrap_or_default();
        let link = self.link_to(cx, reference);
        Content::Callback { to, link, started_at: self.origin.first_started_at }
    }

    pub(super) fn describe_callbacks(&self) -> Vec<CallbackInfo> {
        let variant = Some(callback_info::trigger::Variant::WorkflowClosed(Default::default()));
        let described = self.calls.iter().filter(|call| call.callback.is_some()).map(|call| CallbackInfo {
            callback: call.callback.clone(),
            trigger: Some(callback_info::Trigger { variant: variant.clone() }),
            registration_time: call.since.wire(),
            state: call.state,
            attempt: call.attempts,
            last_attempt_complete_time: call.last_ended_at.and_then(Time::wire),
            last_attempt_failure: call.last_failure.as_deref().cloned(),
            next_attempt_schedule_time: call.next_attempt_time(),
            ..Default::default()
        });
        described.collect()
    }
}
