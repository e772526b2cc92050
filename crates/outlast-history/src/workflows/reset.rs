//! Reset reads whole histories, so it keeps the execution's lock while it does.
//!
//! Events pass through a page at a time, and only their encoded form stays until the commit. The resets of
//! a node share a budget for that.

use std::collections::BTreeSet;
use std::sync::Arc;

use outlast_core::run::{Relation, Reset, ResetPlan, Run};
use outlast_core::{Execution, NamespaceKey, OwnedRunId, Result, RunId, Selector, validate};
use outlast_proto::api::*;

use super::Workflows;
use crate::host::{EntityLock, Service};

impl Workflows {
    /// Gives the new run's id.
    pub async fn reset(
        self: &Arc<Self>,
        namespace: NamespaceKey,
        request: ResetWorkflowExecutionRequest,
    ) -> Result<OwnedRunId> {
        let WorkflowExecution { workflow_id, run_id } =
            request.workflow_execution.clone().unwrap_or_default();
        validate::name(&self.node().limits, "workflow_id", &workflow_id)?;
        validate::run_id("run_id", &run_id)?;
        self.reset_locked(self.lock(namespace, &workflow_id).await, request).await
    }

    /// As [`Self::reset`], for a caller that has looked at the workflow under the same lock.
    pub async fn reset_locked(
        &self,
        mut lock: EntityLock<'_, Self>,
        request: ResetWorkflowExecutionRequest,
    ) -> Result<OwnedRunId> {
        let run_id = request.workflow_execution.clone().unwrap_or_default().run_id;
        let planning = lock.step(Selector::Start(request.request_id.clone()), |tx| {
            Ok((made_by(tx.execution, &request.request_id), ResetPlan::new(&tx.cx, request)?))
        });
        let plan = match planning.await? {
            (Some(run_id), _) => return Ok(run_id),
            (None, plan) => plan,
        };
        let base = Selector::run(RunId(&run_id));
        let mut reset = lock.step(base.clone(), |tx| plan.begin(&tx.cx, tx.execution.run()?)).await?;
        let _room = self.resets.reserve(lock.namespace(), reset.expected_bytes(&self.node().limits)).await;

        let Links { mut successor, mut siblings } =
            self.read_source(&mut lock, &mut reset, base.clone(), Relation::Base).await?;
        // Signals sent to the runs that the base continued as must not be lost either.
        while let Some(run_id) = successor {
            let links =
                self.read_source(&mut lock, &mut reset, Selector::Id(run_id.into()), Relation::Successor);
            successor = links.await?.successor;
        }
        let mut seen = BTreeSet::new();
        while let Some(run_id) = siblings.pop().filter(|_| reset.awaits_operations()) {
            if seen.insert(run_id.clone()) {
                let links =
                    self.read_source(&mut lock, &mut reset, Selector::Id(run_id.into()), Relation::Sibling);
                siblings.extend(links.await?.siblings);
            }
        }
        lock.step(base, |tx| tx.execution.reset(&tx.cx, reset)).await
    }

    /// Gives `reset` all that a run holds. A run that has been deleted holds nothing.
    async fn read_source(
        &self,
        lock: &mut EntityLock<'_, Self>,
        reset: &mut Reset,
        source: Selector,
        relation: Relation,
    ) -> Result<Links> {
        let look = lock.step(source, |tx| {
            let Some(run) = tx.execution.found() else { return Ok(None) };
            reset.take_late_outcomes(run);
            let buffered = Vec::from_iter(run.buffered_events().cloned());
            Ok(Some((run.history_slice(..), buffered, Links::of(run))))
        });
        let Some((history, buffered, links)) = look.await? else { return Ok(Links::default()) };
        self.node().histories.read_each(history, |event| reset.take(event, relation)).await?;
        for event in buffered {
            reset.take(event, relation);
        }
        reset.require_room(&self.node().limits)?;
        Ok(links)
    }
}

/// The run that an earlier copy of the request made. The step's selector is the request id.
fn made_by(execution: &mut Execution<Run>, request_id: &str) -> Option<OwnedRunId> {
    if let Some(deleted) = &execution.found_tombstone {
        return (deleted.start_request_id != request_id).then(|| OwnedRunId(deleted.run_id.clone()));
    }
    execution.found().filter(|run| run.was_reset_by(request_id)).map(|run| run.run_id().to_owned())
}

/// The ids of the runs that came after one.
#[derive(Default)]
struct Links {
    successor: Option<OwnedRunId>,
    siblings: Vec<OwnedRunId>,
}

impl Links {
    fn of(run: &Run) -> Self {
        let has_continued = run.status() == WorkflowExecutionStatus::ContinuedAsNew;
        Self {
            successor: run.successor_run_id().filter(|_| has_continued).map(RunId::to_owned),
            siblings: run.sibling_run_ids().map(RunId::to_owned).collect(),
        }
    }
}
