//! One error type, which crosses process and language boundaries as a `Failure`.

use std::any::type_name;
use std::fmt;
use std::time::Duration;

use tonic::{Code, Status};

use crate::api::{self, Failure, FailureInfo, TimeoutType};
use crate::data::{Converter, Data};
use crate::definition::short_name;

/// A result whose error defaults to [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a workflow, an activity or a call to the server failed.
///
/// `?` turns any standard error into one that activities retry. [`Error::typed`] sends a value that
/// the caller recovers with [`Error::downcast`].
#[derive(Clone)]
pub struct Error {
    pub(crate) failure: Box<Failure>,
    code: Option<Code>,
}

/// What went wrong, looking through the activities and children that only passed it on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Code returned an error.
    Application,
    /// The work was cancelled.
    Cancelled,
    /// This timeout passed.
    TimedOut(TimeoutType),
    /// The workflow was terminated.
    Terminated,
    /// The server refused the call, or could not be reached.
    Rpc(Code),
}

impl Error {
    /// An error with this message.
    pub fn new(message: impl fmt::Display) -> Self {
        Self::application("", message)
    }

    /// An error that carries `value`, under the name of its type.
    pub fn typed<E: Data + fmt::Display>(value: E) -> Self {
        let mut error = Self::application(short_name(type_name::<E>()), &value);
        match Converter::default().encode(&value) {
            Ok(details) => error.edit_application_info(|info| info.details = details),
            Err(cause) => error = error.caused_by(cause),
        }
        error
    }

    /// The value given to [`Error::typed`], in this error or in one of its causes.
    pub fn downcast<E: Data>(&self) -> Option<E> {
        self.chain().find_map(|failure| match &failure.failure_info {
            Some(FailureInfo::ApplicationFailureInfo(info))
                if info.r#type == short_name(type_name::<E>()) =>
            {
                Converter::default().decode(info.details.clone()).ok()
            }
            _ => None,
        })
    }

    /// Stops the retries of the activity or workflow that returns this error.
    #[must_use]
    pub fn non_retryable(mut self) -> Self {
        self.edit_application_info(|info| info.non_retryable = true);
        self
    }

    /// Replaces the retry policy's delay before the next attempt.
    #[must_use]
    pub fn retry_after(mut self, delay: Duration) -> Self {
        self.edit_application_info(|info| info.next_retry_delay = api::duration(delay));
        self
    }

    /// Puts a few words before the message, and keeps everything else.
    #[must_use]
    pub fn context(mut self, words: impl fmt::Display) -> Self {
        self.failure.message = format!("{words}: {}", self.failure.message);
        self
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        match (self.code, &self.origin().failure_info) {
            (Some(code), _) => ErrorKind::Rpc(code),
            (_, Some(FailureInfo::CanceledFailureInfo(_))) => ErrorKind::Cancelled,
            (_, Some(FailureInfo::TimeoutFailureInfo(info))) => ErrorKind::TimedOut(info.timeout_type()),
            (_, Some(FailureInfo::TerminatedFailureInfo(_))) => ErrorKind::Terminated,
            _ => ErrorKind::Application,
        }
    }

    /// Whether the work was cancelled.
    pub fn is_cancelled(&self) -> bool {
        self.kind() == ErrorKind::Cancelled
    }

    /// The message of what went wrong. `Display` shows the whole chain.
    pub fn message(&self) -> &str {
        &self.origin().message
    }

    /// The error's type name, as the SDK that raised it gave it.
    pub fn type_name(&self) -> Option<&str> {
        match &self.origin().failure_info {
            Some(FailureInfo::ApplicationFailureInfo(info)) if !info.r#type.is_empty() => Some(&info.r#type),
            _ => None,
        }
    }

    /// The error that work returns to confirm that it was cancelled.
    pub fn cancelled() -> Self {
        Self::with_info("cancelled", FailureInfo::CanceledFailureInfo(Default::default()))
    }

    pub(crate) fn timed_out(timeout: TimeoutType) -> Self {
        let info = api::TimeoutFailureInfo { timeout_type: timeout.into(), ..Default::default() };
        Self::with_info("timed out", FailureInfo::TimeoutFailureInfo(info))
    }

    pub(crate) fn terminated(reason: &str) -> Self {
        let message = if reason.is_empty() { "terminated" } else { reason };
        Self::with_info(message, FailureInfo::TerminatedFailureInfo(Default::default()))
    }

    pub(crate) fn application(type_name: &str, message: impl fmt::Display) -> Self {
        let info = api::ApplicationFailureInfo { r#type: type_name.into(), ..Default::default() };
        Self::with_info(message, FailureInfo::ApplicationFailureInfo(info))
    }

    pub(crate) fn unknown<'a>(kind: &str, name: &str, known: impl Iterator<Item = &'a &'static str>) -> Self {
        let known: std::collections::BTreeSet<_> = known.collect();
        Self::new(format!("no {kind} is named `{name}`; there are {known:?}"))
    }

    pub(crate) fn rpc(status: &Status) -> Self {
        let mut error = Self::application(&format!("{:?}", status.code()), status.message());
        error.code = Some(status.code());
        match std::error::Error::source(status) {
            Some(source) => error.caused_by(Self::from_chain("", source)),
            None => error,
        }
    }

    pub(crate) fn with_info(message: impl fmt::Display, info: FailureInfo) -> Self {
        let message = message.to_string();
        let source = "RustSDK".into();
        Self::from_failure(Failure { message, source, failure_info: Some(info), ..Default::default() })
    }

    pub(crate) fn from_failure(failure: Failure) -> Self {
        Self { failure: Box::new(failure), code: None }
    }

    pub(crate) fn caused_by(mut self, cause: Self) -> Self {
        self.failure.cause = Some(cause.failure);
        self
    }

    pub(crate) fn application_info(&self) -> Option<&api::ApplicationFailureInfo> {
        match &self.failure.failure_info {
            Some(FailureInfo::ApplicationFailureInfo(info)) => Some(info),
            _ => None,
        }
    }

    /// Wraps any other kind of failure, since only an application failure can control retries.
    pub(crate) fn into_application(self) -> Self {
        if self.application_info().is_some() { self } else { Self::new(self.message()).caused_by(self) }
    }

    fn edit_application_info(&mut self, change: impl FnOnce(&mut api::ApplicationFailureInfo)) {
        *self = self.clone().into_application();
        if let Some(FailureInfo::ApplicationFailureInfo(info)) = &mut self.failure.failure_info {
            change(info);
        }
    }

    fn from_chain(type_name: &str, error: &dyn std::error::Error) -> Self {
        let outer = Self::application(type_name, error);
        match error.source() {
            Some(source) => outer.caused_by(Self::from_chain("", source)),
            None => outer,
        }
    }

    fn chain(&self) -> impl Iterator<Item = &Failure> {
        std::iter::successors(Some(&*self.failure), |failure| failure.cause.as_deref())
    }

    /// The first failure in the chain that is not an activity or a child passing on its cause.
    fn origin(&self) -> &Failure {
        use FailureInfo::{ActivityFailureInfo, ChildWorkflowExecutionFailureInfo};
        let wraps = |failure: &Failure| {
            matches!(
                failure.failure_info,
                Some(ActivityFailureInfo(_) | ChildWorkflowExecutionFailureInfo(_))
            )
        };
        self.chain().find(|failure| !wraps(failure)).unwrap_or(&self.failure)
    }
}

impl<E: std::error::Error> From<E> for Error {
    fn from(error: E) -> Self {
        Self::from_chain(short_name(type_name::<E>()), &error)
    }
}

impl From<Error> for Box<dyn std::error::Error + Send + Sync> {
    fn from(error: Error) -> Self {
        error.to_string().into()
    }
}

impl From<Error> for Box<dyn std::error::Error> {
    fn from(error: Error) -> Self {
        error.to_string().into()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut messages: Vec<_> = self.chain().map(|failure| failure.message.as_str()).collect();
        messages.dedup();
        f.write_str(&messages.join(": "))
    }
}

/// The same as `Display`, because this is what `main` and `unwrap` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
