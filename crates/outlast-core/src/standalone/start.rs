//! Starting a standalone activity, under the rules for reusing its id.

use std::time::Duration;

use outlast_proto::api::*;

use super::{Origin, Standalone, Status};
use crate::activity::{self, Activity};
use crate::{Context, Error, Execution, Result, search, validate};

impl Execution<Standalone> {
    /// The step's selector must be the request's id.
    pub fn start(
        &mut self,
        cx: &Context,
        request: StartActivityExecutionRequest,
    ) -> Result<StartActivityExecutionResponse> {
        let response = |activity: &Standalone| StartActivityExecutionResponse {
            run_id: activity.run_id().into(),
            ..Default::default()
        };
        if let Some(deleted) = &self.found_tombstone {
            return Ok(StartActivityExecutionResponse {
                run_id: deleted.run_id.clone(),
                ..Default::default()
            });
        }
        if let Some(earlier) = self.found() {
            return Ok(response(earlier));
        }
        let reuse: ActivityIdReusePolicy = validate::known("id_reuse_policy", request.id_reuse_policy)?;
        let conflict: ActivityIdConflictPolicy =
            validate::known("id_conflict_policy", request.id_conflict_policy)?;
        let next = Standalone::new(cx, request, self.is_name_used())?;
        if let Some(current) = &self.current {
            let is_taken = match (current.progress.status(), reuse) {
                (Status::Running, _) if conflict == ActivityIdConflictPolicy::UseExisting => {
                    return Ok(response(current));
                }
                (Status::Running, _) | (_, ActivityIdReusePolicy::RejectDuplicate) => true,
                (status, ActivityIdReusePolicy::AllowDuplicateFailedOnly) => status == Status::Completed,
                _ => false,
            };
            if is_taken {
                let request = &current.origin.request;
                let run_id = current.run_id().to_owned();
                let request_id = request.request_id.clone();
                return Err(Error::ActivityStarted { run_id, request_id });
            }
        }
        Ok(StartActivityExecutionResponse { started: true, ..response(self.next.insert(Box::new(next))) })
    }
}

impl Standalone {
    fn new(cx: &Context, mut request: StartActivityExecutionRequest, has_predecessor: bool) -> Result<Self> {
        let limits = &cx.limits;
        let type_name = request.activity_type.take().unwrap_or_default().name;
        validate::name(limits, "activity_type.name", &type_name)?;
        validate::length(limits, "request_id", &request.request_id)?;
        validate::length(limits, "identity", &request.identity)?;
        validate::payload(cx, "input", request.input.as_ref())?;
        validate::payload(cx, "header", request.header.as_ref())?;
        validate::links(&request.links)?;
        validate::user_metadata(request.user_metadata.as_ref())?;
        search::normalise(&cx.namespace, &mut request.search_attributes)?;
        request.search_attributes.take_if(|all| search::drop_removals(&mut all.indexed_fields));
        search::check_size(limits, request.search_attributes.iter().flat_map(|all| &all.indexed_fields))?;
        if !request.completion_callbacks.is_empty()
            || request.on_conflict_options.take().is_some_and(|options| options != Default::default())
        {
            let message = "a standalone activity takes no completion_callbacks or on_conflict_options";
            return Err(Error::Unimplemented(message.into()));
        }
        let mut options = ActivityOptions {
            task_queue: request.task_queue.take(),
            schedule_to_close_timeout: request.schedule_to_close_timeout.take(),
            schedule_to_start_timeout: request.schedule_to_start_timeout.take(),
            start_to_close_timeout: request.start_to_close_timeout.take(),
            heartbeat_timeout: request.heartbeat_timeout.take(),
            retry_policy: request.retry_policy.take(),
            priority: request.priority.take(),
            start_delay: request.start_delay.take(),
        };
        activity::normalise(cx, &mut options, Duration::ZERO)?;
        // The timeouts count from the end of the delay.
        let scheduled_at = cx.now + validate::duration("start_delay", options.start_delay)?;

        let mut standalone = Self::default();
        let id = request.activity_id.clone();
        *standalone.activity =
            Activity { id, type_name, options, scheduled_at, attempt: 1, ..Default::default() };
        standalone.activity.requeue(cx.now, scheduled_at);
        let namespace = cx.namespace.key().0;
        let run_id = cx.new_id();
        let relabelled = search::all_relabelled(&cx.namespace, &request.search_attributes);
        *standalone.origin =
            Origin { namespace, run_id, request, created_at: cx.now, has_predecessor, relabelled };
        standalone.progress.set_status(Status::Running);
        Ok(standalone)
    }
}
