//! Runs workflow code against a history, the same way every time.
//!
//! [`Run`] reads events and hands back commands. It knows nothing of the network or the clock.
//! `scope` is the state that the code's `Context` reaches, `executor` polls the code, `ledger` matches
//! its commands with events, and `threads` gives it a place to run where no async runtime exists.

mod events;
pub(crate) mod executor;
pub(crate) mod ledger;
mod replayer;
mod run;
pub(crate) mod scope;
#[cfg(test)]
mod tests;
pub(crate) mod threads;

use std::collections::HashMap;
use std::panic::Location;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;

pub use replayer::{ReplayReport, Replayer};
pub(crate) use run::{Completion, Progress, Run, panic_message};
pub(crate) use threads::{BLOCKING_LIMIT, Remote, Threads};

use crate::api::{Payloads, WorkflowTaskFailedCause as Cause};
use crate::{Context, Data, Result};

/// The place in workflow code that asked for something.
pub(crate) type Site = &'static Location<'static>;

/// Why a workflow task cannot go on. The workflow is unharmed, and waits for working code.
#[derive(Debug)]
pub(crate) struct Fault {
    pub cause: Cause,
    pub message: String,
}

impl Fault {
    pub fn new(message: impl ToString) -> Self {
        Self { cause: Cause::WorkflowWorkerUnhandledFailure, message: message.to_string() }
    }

    pub fn non_deterministic(message: String) -> Self {
        Self { cause: Cause::NonDeterministicError, message }
    }

    /// Leaves workflow code at once, so that it cannot mistake the fault for an error to handle.
    pub fn raise(self) -> ! {
        std::panic::resume_unwind(Box::new(self))
    }
}

/// Unwraps what only a change of code or keys can mend, such as a result that cannot be read.
pub(crate) fn or_fault<T>(result: Result<T>, site: Site) -> T {
    result.unwrap_or_else(|error| Fault::new(format!("{error} (at {site})")).raise())
}

pub(crate) type Outcome = Result<Option<Payloads>>;
type Main = dyn Fn(Option<Payloads>) -> LocalBoxFuture<'static, Outcome> + Send + Sync;

/// Workflow functions by name, each with the place that registered it.
#[derive(Clone, Default)]
pub(crate) struct Workflows(HashMap<&'static str, (Arc<Main>, Site)>);

impl Workflows {
    #[track_caller]
    pub fn add<I: Data, O: Data, Fut: Future<Output = Result<O>> + 'static>(
        &mut self,
        name: &'static str,
        function: impl Fn(Context, I) -> Fut + Send + Sync + 'static,
    ) {
        let site = Location::caller();
        let main = move |input| {
            let output = function(Context::new(), or_fault(scope::converter().decode(input), site));
            output.map(move |output| Ok(or_fault(scope::converter().encode(&output?), site))).boxed_local()
        };
        let earlier = self.0.insert(name, (Arc::new(main), site));
        assert!(earlier.is_none(), "two workflows are named `{name}`");
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
