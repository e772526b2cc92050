//! What passes between an activity and its worker: the task, and the reports on it.

use outlast_proto::api::*;
use outlast_proto::token::TaskToken;
use prost::Message;

use super::Activity;
use crate::failure::{non_retryable_failure, shorten};
use crate::metric_event::{AttemptOutcome, MetricEvent};
use crate::{Context, Error, Result, require, validate};

/// How a worker names the activity that it speaks of.
pub enum ActivityRef {
    Token(TaskToken),
    Id(String),
}

pub enum ActivityReport {
    Heartbeat(Option<Payloads>),
    Completed(Option<Payloads>),
    Failed { failure: Option<Box<Failure>>, last_heartbeat: Option<Payloads> },
    Canceled(Option<Payloads>),
}

/// How a report has ended the activity.
pub enum Outcome {
    Completed(Option<Payloads>),
    Failed(Box<Failure>, RetryState),
    Canceled(Option<Payloads>),
}

impl Activity {
    /// The task of the attempt that has just started, but for its input and the ids of its owner.
    pub fn poll_response(&self, cx: &Context, token: &TaskToken) -> PollActivityTaskQueueResponse {
        cx.record_metric(MetricEvent::TaskStarted(TaskQueueType::Activity, cx.now - self.ready_at));
        PollActivityTaskQueueResponse {
            task_token: token.encode_to_vec(),
            workflow_namespace: cx.namespace.name().to_owned(),
            activity_type: Some(self.type_name.clone().into()),
            activity_id: self.id.clone(),
            heartbeat_details: self.heartbeat_details.clone(),
            scheduled_time: self.scheduled_at.wire(),
            current_attempt_scheduled_time: self.ready_at.wire(),
            started_time: cx.now.wire(),
            attempt: self.attempt,
            schedule_to_close_timeout: self.options.schedule_to_close_timeout,
            start_to_close_timeout: self.options.start_to_close_timeout,
            heartbeat_timeout: self.options.heartbeat_timeout,
            retry_policy: self.options.retry_policy.clone(),
            priority: self.options.priority.clone(),
            ..Default::default()
        }
    }

    /// Takes what a worker has to say. The response matters for heartbeats only.
    pub fn report(
        &mut self,
        cx: &Context,
        reference: &ActivityRef,
        report: ActivityReport,
        identity: &str,
    ) -> Result<(RecordActivityTaskHeartbeatResponse, Option<Outcome>)> {
        let mut response = RecordActivityTaskHeartbeatResponse {
            cancel_requested: self.is_cancel_requested(),
            activity_paused: self.pause.is_some(),
            activity_reset: self.is_reset,
        };
        if !self.is_running() {
            // A caller that names the activity by its id may complete it before any worker has started it.
            let completes_by_id =
                matches!((reference, &report), (ActivityRef::Id(_), ActivityReport::Completed(_)));
            if !completes_by_id {
                return Err(not_running());
            }
            self.start(cx, identity);
        }
        let is_too_large =
            |what: &str, payloads: &Option<Payloads>| validate::payload(cx, what, payloads.as_ref()).is_err();
        let refusal = match &report {
            ActivityReport::Heartbeat(details) if is_too_large("heartbeat details", details) => {
                Some("Heartbeat details exceed size limit.")
            }
            ActivityReport::Completed(result) if is_too_large("activity result", result) => {
                Some("Complete result exceeds size limit.")
            }
            ActivityReport::Canceled(details) if is_too_large("cancellation details", details) => {
                Some("Cancel details exceed size limit.")
            }
            _ => None,
        };
        let outcome = match report {
            _ if let Some(message) = refusal => {
                response.cancel_requested = true;
                self.fail(cx, non_retryable_failure(message))
            }
            ActivityReport::Heartbeat(details) => {
                self.heartbeat(cx.now, details);
                None
            }
            ActivityReport::Completed(result) => Some(Outcome::Completed(result)),
            ActivityReport::Failed { failure, last_heartbeat } => {
                if last_heartbeat.is_some() && !is_too_large("heartbeat details", &last_heartbeat) {
                    self.heartbeat(cx.now, last_heartbeat);
                }
                let mut failure = *failure.unwrap_or_default();
                if failure.encoded_len() > cx.limits.payload_bytes {
                    let cause = shorten(&failure, cx.limits.payload_bytes_warn).cause;
                    failure = Failure { cause, ..non_retryable_failure("Failure exceeds size limit.") };
                }
                self.fail(cx, failure)
            }
            ActivityReport::Canceled(details) => {
                require!(response.cancel_requested, "the activity was not asked to cancel");
                Some(Outcome::Canceled(details))
            }
        };
        if let Some(outcome) = &outcome {
            cx.record_metric(MetricEvent::Attempt(match outcome {
                Outcome::Completed(_) => AttemptOutcome::Completed,
                Outcome::Failed(..) => AttemptOutcome::Failed,
                Outcome::Canceled(_) => AttemptOutcome::Canceled,
            }));
        }
        Ok((response, outcome))
    }

    /// Gives nothing if the activity will be tried again.
    fn fail(&mut self, cx: &Context, failure: Failure) -> Option<Outcome> {
        match self.retry(cx, &failure) {
            Ok(()) => None,
            Err(retry_state) => Some(Outcome::Failed(failure.into(), retry_state)),
        }
    }
}

pub fn not_running() -> Error {
    Error::not_found("invalid activityID or activity already timed out or invoking workflow is completed")
}
