//! Makes the Nexus calls that runs have recorded, and takes the outcomes of their operations.
//!
//! `attempts.rs` sends a start, cancellation or callback on its way. `worker.rs` has a worker of this cluster
//! answer one, and `callbacks.rs` ends an operation.

mod attempts;
mod callbacks;
mod worker;

use std::sync::Arc;

use async_trait::async_trait;
use outlast_core::nexus::{INSIDE, Outcome};
use outlast_core::{Error, Result, Shard, Time};
use outlast_proto::api::{StartWorkflowExecutionRequest, callback, nexus};

use super::Workflows;
use super::answers::Answers;
use super::in_flight::InFlight;
use crate::host::Service;
use crate::schema::{AskWorker, CompleteOperation};

/// The servers beyond the cluster. Each call is dropped when its time is up.
#[async_trait]
pub trait Outside: Send + Sync {
    /// Refuses a URL that would not be called.
    fn approve(&self, url: &str, purpose: UrlPurpose) -> Result<()>;

    /// One name for the URL's server, however that is spelled.
    fn origin(&self, url: &str) -> String;

    async fn request(&self, url: &str, request: nexus::Request) -> Outcome;

    /// The times are those of the workflow whose outcome it is.
    async fn call_back(
        &self,
        to: callback::Nexus,
        outcome: Outcome,
        started_at: Time,
        closed_at: Time,
    ) -> Outcome;
}

#[derive(Clone, Copy)]
pub enum UrlPurpose {
    Endpoint,
    Callback,
}

pub(super) struct Nexus {
    /// Without it, no URL is allowed.
    outside: Option<Arc<dyn Outside>>,
    /// An answer is empty if the worker answered as it would a cancellation.
    answers: Answers<Option<Outcome>>,
    in_flight: InFlight,
}

impl Nexus {
    pub fn new(outside: Option<Arc<dyn Outside>>) -> Self {
        Self { outside, answers: Answers::default(), in_flight: InFlight::default() }
    }

    pub fn keep_answers_of(&self, is_held: impl Fn(Shard) -> bool) {
        self.answers.keep(is_held);
    }
}

pub(super) fn register_requests(workflows: &Arc<Workflows>) {
    workflows.node().cluster.register::<AskWorker>(workflows);
    workflows.node().cluster.register::<CompleteOperation>(workflows);
}

impl Workflows {
    fn outside(&self) -> Result<&dyn Outside> {
        let closed = || Error::invalid("no URL may be called, since the setting nexus_allowed_urls is empty");
        self.nexus.outside.as_deref().ok_or_else(closed)
    }

    pub fn approve_endpoint_url(&self, url: &str) -> Result<()> {
        self.outside()?.approve(url, UrlPurpose::Endpoint)
    }

    pub(super) fn approve_callbacks(&self, request: &StartWorkflowExecutionRequest) -> Result<()> {
        for callback in &request.completion_callbacks {
            if let Some(callback::Variant::Nexus(to)) = &callback.variant
                && to.url != INSIDE
            {
                self.outside()?.approve(&to.url, UrlPurpose::Callback)?;
            }
        }
        Ok(())
    }
}
