//! Reset reads whole histories, so it keeps the workflow's turn while it does.

use std::sync::Arc;

use outlast_core::run::{ResetPlan, Run};
use outlast_core::{Alias, NamespaceKey, Result, validate};
use outlast_proto::api::*;

use super::Workflows;
use crate::host::Service;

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
        let mut held = self.hold(namespace, &workflow_id).await;
        let planning = held.step(Alias::Start(request.request_id.clone()), |turn| {
            let earlier = turn.family.found().filter(|run| run.was_reset_by(&request.request_id));
            Ok((earlier.map(|run| run.run_id().to_owned()), ResetPlan::new(&turn.cx, request)?))
        });
        let mut plan = match planning.await? {
            (Some(run_id), _) => return Ok(run_id),
            (None, plan) => plan,
        };
        let base = Alias::run(&run_id);
        let point = held.step(base.clone(), |turn| plan.point(turn.family.run()?)).await?;

        // Signals sent to the runs that the base continued as must not be lost either.
        let (mut source, mut is_base) = (Some(base.clone()), true);
        while let Some(alias) = source.take() {
            let Some(Later { history, buffered, next }) =
                held.step(alias, |turn| Ok(turn.family.found().map(later))).await?
            else {
                break;
            };
            let mut take = |event: HistoryEvent| match is_base && (1..point).contains(&event.event_id) {
                true => plan.kept.push(event),
                false => plan.reapplied.consider(event, is_base),
            };
            self.shared().read_each(history, &mut take).await?;
            buffered.into_iter().for_each(take);
            plan.reapplied.require_room(&self.shared().limits)?;
            (source, is_base) = (next.map(Alias::Id), false);
        }
        held.step(base, |turn| turn.family.reset(&turn.cx, plan)).await
    }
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
