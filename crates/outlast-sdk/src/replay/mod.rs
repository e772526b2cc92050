//! Runs workflow code against a history, the same way every time.
//!
//! [`Run`] reads events and hands back commands. It knows nothing of the network or the clock.
//! `scope` is the state that the code's `Context` reaches, `executor` polls the code, `ledger` matches
//! its commands with events, and `threads` gives it a place to run where no async runtime exists.

mod events;
pub(crate) mod executor;
mod fault;
pub(crate) mod ledger;
mod replayer;
mod run;
pub(crate) mod scope;
#[cfg(test)]
mod tests;
mod threads;
pub(crate) mod unread_signals;
mod updates;

use std::collections::HashMap;
use std::panic::Location;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;

pub(crate) use fault::{Fault, or_fault, panic_message};
pub use replayer::{ReplayReport, Replayer};
pub(crate) use run::{Completion, Progress, Run};
pub(crate) use threads::{BLOCKING_LIMIT, RunHandle, Threads};

use crate::api::Payloads;
use crate::{Context, Data, Result};

/// The place in workflow code that asked for something.
pub(crate) type Site = &'static Location<'static>;

/// How a workflow, or something that it awaits, ended. The result is still encoded.
pub(crate) type Outcome = Result<Option<Payloads>>;
type WorkflowFn = dyn Fn(Option<Payloads>) -> LocalBoxFuture<'static, Outcome> + Send + Sync;

/// Workflow functions by name, each with the place that registered it.
#[derive(Clone, Default)]
pub(crate) struct Workflows(HashMap<&'static str, (Arc<WorkflowFn>, Site)>);

impl Workflows {
    #[track_caller]
    pub fn add<I: Data, O: Data, Fut: Future<Output = Result<O>> + 'static>(
        &mut self,
        name: &'static str,
        function: impl Fn(Context, I) -> Fut + Send + Sync + 'static,
    ) {
        let site = Location::caller();
        let main = move |input| {
            let input = or_fault(scope::converter().decode(input), site);
            let running = function(Context::new(), input);
            running.map(move |result| Ok(or_fault(scope::converter().encode(&result?), site))).boxed_local()
        };
        let earlier = self.0.insert(name, (Arc::new(main), site));
        assert!(earlier.is_none(), "two workflows are named `{name}`");
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
