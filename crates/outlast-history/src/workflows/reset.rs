//! Reset reads whole histories, so it keeps the workflow's turn while it does.
//!
//! Events pass through a page at a time, and only their encoded form stays until the commit. The resets of
//! a node share a budget for that.

use std::sync::Arc;

use outlast_core::run::{ResetPlan, Run};
use outlast_core::{Alias, Family, Limits, NamespaceKey, Result, validate};
use outlast_proto::api::*;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::Workflows;
use crate::host::{Held, Service};

/// Bounds the history that a node's resets hold together. A reset that is larger than the bound runs alone.
pub(super) struct ResetBudget {
    kibibytes: Semaphore,
    kibibytes_max: u32,
}

impl ResetBudget {
    pub fn new(limits: &Limits) -> Self {
        let kibibytes_max = (limits.resets_bytes >> 10).clamp(1, 1 << 28);
        Self { kibibytes: Semaphore::new(kibibytes_max), kibibytes_max: kibibytes_max as u32 }
    }

    async fn reserve(&self, bytes: usize) -> SemaphorePermit<'_> {
        let kibibytes = (bytes >> 10).min(self.kibibytes_max as usize) as u32;
        self.kibibytes.acquire_many(kibibytes).await.expect("the semaphore is never closed")
    }
}

impl Workflows {
    /// Gives the new run's id.
    pub async fn reset(
        self: &Arc<Self>,
        namespace: NamespaceKey,
        request: ResetWorkflowExecutionRequest,
    ) -> Result<String> {
        let WorkflowExecution { workflow_id, run_id } =
            request.workflow_execution.clone().unwrap_or_default();
        validate::name(&self.shared().limits, "workflow_id", &workflow_id)?;
        validate::run_id("run_id", &run_id)?;
        self.reset_held(self.hold(namespace, &workflow_id).await, request).await
    }

    /// As [`Self::reset`], for a caller that has looked at the workflow in the same turn.
    pub async fn reset_held(
        &self,
        mut held: Held<'_, Self>,
        request: ResetWorkflowExecutionRequest,
    ) -> Result<String> {
        let run_id = request.workflow_execution.clone().unwrap_or_default().run_id;
        let planning = held.step(Alias::Start(request.request_id.clone()), |turn| {
            Ok((made_by(turn.family, &request.request_id), ResetPlan::new(&turn.cx, request)?))
        });
        let plan = match planning.await? {
            (Some(run_id), _) => return Ok(run_id),
            (None, plan) => plan,
        };
        let base = Alias::run(&run_id);
        let mut reset = held.step(base.clone(), |turn| plan.begin(&turn.cx, turn.family.run()?)).await?;
        let _room = self.resets.reserve(reset.expected_bytes(&self.shared().limits)).await;

        // Signals sent to the runs that the base continued as must not be lost either.
        let (mut source, mut is_base) = (Some(base.clone()), true);
        while let Some(alias) = source.take() {
            let Some(Later { history, buffered, next }) =
                held.step(alias, |turn| Ok(turn.family.found().map(later))).await?
            else {
                break;
            };
            self.shared().read_each(history, |event| reset.take(event, is_base)).await?;
            buffered.into_iter().for_each(|event| reset.take(event, is_base));
            reset.require_room(&self.shared().limits)?;
            (source, is_base) = (next.map(Alias::Id), false);
        }
        held.step(base, |turn| turn.family.reset(&turn.cx, reset)).await
    }
}

/// The run that an earlier copy of the request made. The step's alias is the request id.
fn made_by(family: &mut Family<Run>, request_id: &str) -> Option<String> {
    if let Some(deleted) = &family.found_tombstone {
        return (deleted.start_request_id != request_id).then(|| deleted.run_id.clone());
    }
    family.found().filter(|run| run.was_reset_by(request_id)).map(|run| run.run_id().to_owned())
}

struct Later {
    history: outlast_core::Excerpt,
    buffered: Vec<HistoryEvent>,
    next: Option<String>,
}

fn later(run: &mut Run) -> Later {
    let next = run.successor_run_id().filter(|_| run.status() == WorkflowExecutionStatus::ContinuedAsNew);
    Later {
        history: run.excerpt(1..i64::MAX),
        buffered: run.buffered_events().cloned().collect(),
        next: next.map(str::to_owned),
    }
}
