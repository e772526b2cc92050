//! The queries that wait in memory for a run's next workflow task, to go to the worker with it.

use std::collections::{BTreeMap, HashMap};

use outlast_core::run::{QueryRoute, Run};
use outlast_core::{Context, Error, Execution, OwnedRunId, Result, Time};
use outlast_proto::api::{QueryRejectCondition, ResourceExhaustedCause, WorkflowQuery, WorkflowQueryResult};
use tokio::sync::oneshot;

/// Of one execution, by the id that the worker's answer will have.
#[derive(Default)]
pub struct HeldQueries(BTreeMap<String, HeldQuery>);

struct HeldQuery {
    run_id: OwnedRunId,
    query: WorkflowQuery,
    reply: oneshot::Sender<WorkflowQueryResult>,
}

impl HeldQuery {
    fn is_for(&self, run: &Run) -> bool {
        self.run_id.borrowed() == run.run_id()
    }
}

impl HeldQueries {
    pub(super) fn hold(
        &mut self,
        cx: &Context,
        run: &Run,
        query: &WorkflowQuery,
        reply: oneshot::Sender<WorkflowQueryResult>,
    ) -> Result<()> {
        self.0.retain(|_, held| !held.reply.is_closed());
        if self.0.len() >= cx.limits.held_queries {
            let message = "too many queries wait for this workflow's next task".to_owned();
            return Err(Error::Exhausted(ResourceExhaustedCause::BusyWorkflow, message));
        }
        self.0
            .insert(cx.new_id(), HeldQuery { run_id: run.run_id().to_owned(), query: query.clone(), reply });
        Ok(())
    }

    pub(super) fn of(&self, run: &Run) -> HashMap<String, WorkflowQuery> {
        let waiting = self.0.iter().filter(|(_, held)| held.is_for(run) && !held.reply.is_closed());
        waiting.map(|(id, held)| (id.clone(), held.query.clone())).collect()
    }

    /// Gives the action that sends the answers.
    pub(super) fn take_answered(
        &mut self,
        mut answers: HashMap<String, WorkflowQueryResult>,
    ) -> impl FnOnce() + use<> {
        let ids: Vec<_> = self.0.keys().filter(|id| answers.contains_key(*id)).cloned().collect();
        let answered: Vec<_> =
            ids.iter().filter_map(|id| Some((self.0.remove(id)?.reply, answers.remove(id)?))).collect();
        move || {
            for (reply, answer) in answered {
                // The caller may have gone.
                _ = reply.send(answer);
            }
        }
    }

    /// Lets go of the queries that no task will carry. Their callers look for another way.
    pub(super) fn release_stranded(&mut self, execution: &mut Execution<Run>) {
        self.0.retain(|_, held| {
            let run = execution.members().find(|run| held.is_for(run));
            let route = run.map(|run| run.route_query(QueryRejectCondition::None, Time::MAX));
            !held.reply.is_closed() && matches!(route, Some(Ok(QueryRoute::WithTask)))
        });
    }
}
