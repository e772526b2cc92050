//! One form for all that a handler can say, whether a worker, a URL or a callback brings it.

use outlast_proto::api::{NexusHandlerErrorRetryBehavior as Retry, *};

use super::links;
use crate::failure::{shorten, timeout};
pub use crate::schema::nexus::{Outcome, Verdict};
use crate::{Context, Result, require, validate};

const TOKEN_BYTES_MAX: usize = 4096;
/// The kinds of handler error that another attempt would only meet again.
const FINAL_KINDS: [&str; 6] =
    ["BAD_REQUEST", "UNAUTHENTICATED", "UNAUTHORIZED", "NOT_FOUND", "NOT_IMPLEMENTED", "CONFLICT"];

pub fn failure_with(message: impl Into<String>, info: FailureInfo) -> Failure {
    Failure { message: message.into(), failure_info: Some(info), ..Default::default() }
}

/// The call went wrong, and not the operation. `kind` is one of the protocol's, such as `NOT_FOUND`.
pub fn handler_failure(kind: &str, retry: Retry, message: impl Into<String>) -> Failure {
    let info = NexusHandlerFailureInfo { r#type: kind.to_owned(), retry_behavior: retry.into() };
    failure_with(message, FailureInfo::NexusHandlerFailureInfo(info))
}

impl Outcome {
    pub fn success(result: Option<Payload>) -> Self {
        Self { verdict: Verdict::Succeeded.into(), result, ..Self::default() }
    }

    pub fn running(token: String) -> Self {
        Self { verdict: Verdict::Running.into(), token, ..Self::default() }
    }

    pub fn unsuccessful(is_canceled: bool, failure: Failure) -> Self {
        let verdict = if is_canceled { Verdict::Canceled } else { Verdict::Failed };
        Self::with_failure(verdict, failure)
    }

    fn with_failure(verdict: Verdict, failure: Failure) -> Self {
        Self { verdict: verdict.into(), failure: Some(failure), ..Self::default() }
    }

    /// The call went wrong, and not the operation. The failure says whether another attempt is worth making.
    pub fn mishap(failure: Failure) -> Self {
        let is_final = match &failure.failure_info {
            Some(FailureInfo::NexusHandlerFailureInfo(info)) => match info.retry_behavior() {
                Retry::Unspecified => FINAL_KINDS.contains(&info.r#type.as_str()),
                said => said == Retry::NonRetryable,
            },
            _ => false,
        };
        let verdict = if is_final { Verdict::Refused } else { Verdict::Missed };
        Self::with_failure(verdict, failure)
    }

    /// As [`Self::mishap`], for a [`handler_failure`] whose kind says whether to try again.
    pub fn error(kind: &str, message: impl ToString) -> Self {
        Self::mishap(handler_failure(kind, Retry::Unspecified, message.to_string()))
    }

    /// What the last event of a workflow means to the operation that it backs.
    pub fn of_close(closing: Option<EventKind>) -> Self {
        use EventKind::*;
        let failure = match closing {
            Some(WorkflowExecutionCompletedEventAttributes(a)) => {
                return Self::success(a.result.and_then(|all| all.payloads.into_iter().next()));
            }
            Some(WorkflowExecutionCanceledEventAttributes(a)) => {
                let info = CanceledFailureInfo { details: a.details, ..Default::default() };
                let failure = failure_with("operation canceled", FailureInfo::CanceledFailureInfo(info));
                return Self::with_failure(Verdict::Canceled, failure);
            }
            Some(WorkflowExecutionFailedEventAttributes(a)) => a.failure.unwrap_or_default(),
            Some(WorkflowExecutionTimedOutEventAttributes(_)) => {
                timeout("operation exceeded internal timeout".to_owned(), TimeoutType::Unspecified)
            }
            _ => failure_with("operation terminated", FailureInfo::TerminatedFailureInfo(Default::default())),
        };
        Self::with_failure(Verdict::Failed, failure)
    }

    pub fn check_token(&self) -> Result<()> {
        require!(
            !self.token.is_empty() || self.verdict() != Verdict::Running,
            "the operation token is not set"
        );
        require!(self.token.len() <= TOKEN_BYTES_MAX, "the operation token exceeds {TOKEN_BYTES_MAX} bytes");
        Ok(())
    }

    /// What history cannot take becomes a refusal that says why.
    pub(crate) fn within_limits(mut self, cx: &Context) -> Self {
        validate::trim_causes(self.failure.as_mut());
        self.failure = self.failure.map(|failure| shorten(&failure, cx.limits.payload_bytes));
        let checked = self
            .check_token()
            .and_then(|()| validate::payload(cx, "the operation's result", self.result.as_ref()));
        match checked {
            Ok(()) => self,
            Err(error) => Self::mishap(handler_failure("INTERNAL", Retry::NonRetryable, error.to_string())),
        }
    }

    /// The links that an event can take. The others are not worth failing an operation for.
    pub(crate) fn event_links(&self) -> Vec<Link> {
        let mut kept = Vec::new();
        for link in self.links.iter().filter_map(links::from_url) {
            kept.push(link);
            if validate::links(&kept).is_err() {
                kept.pop();
            }
        }
        kept
    }
}
