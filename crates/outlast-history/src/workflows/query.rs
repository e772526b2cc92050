//! Queries: held for the next workflow task, or sent in a task of their own.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use outlast_core::run::{QueryRoute, Run};
use outlast_core::{Alias, Error, Family, NamespaceKey, QueueId, Result, Role, Time, validate};
use outlast_proto::api::*;
use outlast_proto::token::TaskToken;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::afar::PassQuery;
use super::{Delivery, Workflows, member};
use crate::host::STICKY_SILENCE;

/// How long a query waits for a first sign of a worker.
const PATIENCE: Duration = Duration::from_secs(5);
/// A worker whose slots are all taken does not poll, so a while without polls is allowed.
const WORKER_SILENCE: Duration = Duration::from_secs(20);

type Reply = oneshot::Sender<WorkflowQueryResult>;

/// The queries that wait for a workflow task, by id.
#[derive(Default)]
pub struct HeldQueries(BTreeMap<String, (String, WorkflowQuery, Reply)>);

impl HeldQueries {
    pub(super) fn of(&self, run: &Run) -> HashMap<String, WorkflowQuery> {
        let own =
            self.0.iter().filter(|(_, (run_id, _, reply))| run_id == run.run_id() && !reply.is_closed());
        own.map(|(id, (_, query, _))| (id.clone(), query.clone())).collect()
    }

    /// Gives the action that sends the answers.
    pub(super) fn take_answered(
        &mut self,
        mut answers: HashMap<String, WorkflowQueryResult>,
    ) -> impl FnOnce() + use<> {
        let ids: Vec<_> = self.0.keys().filter(|id| answers.contains_key(*id)).cloned().collect();
        let answered: Vec<_> =
            ids.iter().filter_map(|id| Some((self.0.remove(id)?.2, answers.remove(id)?))).collect();
        move || answered.into_iter().for_each(|(reply, answer)| drop(reply.send(answer)))
    }

    /// Lets go of those that no task will carry. Their callers look for another way.
    pub(super) fn release(&mut self, family: &mut Family<Run>) {
        self.0.retain(|_, (run_id, _, reply)| {
            let route =
                member(family, run_id).map(|run| run.route_query(QueryRejectCondition::None, Time::MAX));
            !reply.is_closed() && matches!(route, Some(Ok(QueryRoute::WithTask)))
        });
    }
}

struct Query {
    namespace: NamespaceKey,
    execution: WorkflowExecution,
    query: WorkflowQuery,
    condition: QueryRejectCondition,
    give_up_at: Time,
}

impl Workflows {
    pub async fn query(
        self: &Arc<Self>,
        namespace: NamespaceKey,
        request: QueryWorkflowRequest,
        until: Instant,
    ) -> Result<QueryWorkflowResponse> {
        let query = Query {
            namespace,
            condition: request.query_reject_condition(),
            execution: request.execution.unwrap_or_default(),
            query: request.query.unwrap_or_default(),
            give_up_at: self.shared().world.now() + until.duration_since(Instant::now()),
        };
        validate::name(&self.shared().limits, "query.query_type", &query.query.query_type)?;
        let queue = self.on_run(namespace, &query.execution, |run, cx| {
            validate::payload(cx, "query.header", query.query.header.as_ref())?;
            validate::payload(cx, "query.query_args", query.query.query_args.as_ref())
                .map(|()| run.query_lane(cx).0)
        });
        let queue = queue.await?;
        let no_worker = || {
            Error::Precondition(format!(
                "no poller seen for task queue {:?} recently, worker may be down",
                queue.split().1
            ))
        };
        let mut asking = std::pin::pin!(self.ask(&query));
        loop {
            let look_at = until.min(Instant::now() + PATIENCE);
            tokio::select! {
                biased;
                response = &mut asking => return response,
                () = tokio::time::sleep_until(look_at) => {}
            }
            self.shared().require_active(namespace)?;
            if !self.was_polled_within(&queue, WORKER_SILENCE).await? {
                return Err(no_worker());
            } else if look_at == until {
                return Err(Error::DeadlineExceeded("query timed out before a worker answered it".into()));
            }
        }
    }

    async fn ask(self: &Arc<Self>, query: &Query) -> Result<QueryWorkflowResponse> {
        let WorkflowExecution { workflow_id, run_id } = &query.execution;
        loop {
            let (reply, held) = oneshot::channel();
            let routing = self.on_family(query.namespace, workflow_id, Alias::run(run_id), |turn| {
                turn.require_active()?;
                let run = turn.family.run()?;
                run.replay_before_query(&turn.cx);
                let mut route = run.route_query(query.condition, query.give_up_at)?;
                if let QueryRoute::Alone { sticky, normal } = &mut route {
                    let (lane, may_stick) = run.query_lane(&turn.cx);
                    (*sticky, *normal) = (sticky.take().filter(|_| may_stick), lane);
                }
                if let QueryRoute::WithTask = route {
                    turn.live.0.retain(|_, (_, _, reply)| !reply.is_closed());
                    if turn.live.0.len() >= turn.cx.limits.held_queries {
                        let message = "too many queries wait for this workflow's next task".to_owned();
                        return Err(Error::Exhausted(ResourceExhaustedCause::BusyWorkflow, message));
                    }
                    turn.live
                        .0
                        .insert(turn.cx.new_id(), (run.run_id().to_owned(), query.query.clone(), reply));
                }
                Ok((route, turn.pin()))
            });
            let (route, _pin) = routing.await?;
            let answer = match route {
                QueryRoute::Rejected(status) => {
                    let query_rejected = Some(QueryRejected { status: status.into() });
                    return Ok(QueryWorkflowResponse { query_rejected, ..Default::default() });
                }
                QueryRoute::WithTask => held.await.ok(),
                QueryRoute::Alone { sticky: Some((queue, wait)), .. } => {
                    self.ask_sticky(query, &queue, wait).await?
                }
                QueryRoute::Alone { normal, .. } => self.ask_alone(query, &normal, false).await?,
            };
            match answer {
                Some(answer) if answer.result_type() == QueryResultType::Answered => {
                    let bytes = answer.answer.as_ref().map_or(0, prost::Message::encoded_len);
                    validate::payload_size(&self.shared().limits, "the query's result", bytes)
                        .map_err(|error| Error::QueryFailed(error.to_string(), None))?;
                    return Ok(QueryWorkflowResponse { query_result: answer.answer, ..Default::default() });
                }
                Some(answer) => {
                    return Err(Error::QueryFailed(answer.error_message, answer.failure.map(Box::new)));
                }
                None => {}
            }
        }
    }

    async fn ask_sticky(
        self: &Arc<Self>,
        query: &Query,
        queue: &QueueId,
        wait: Duration,
    ) -> Result<Option<WorkflowQueryResult>> {
        if self.was_polled_within(queue, STICKY_SILENCE).await?
            && let Ok(answer) = tokio::time::timeout(wait, self.ask_alone(query, queue, true)).await
        {
            return answer;
        }
        let forget = |run: &mut Run, _: &_| {
            run.clear_stickiness();
            Ok(None)
        };
        self.on_run(query.namespace, &query.execution, forget).await
    }

    /// Gives nothing if the run has moved on meanwhile, so that the query needs routing again.
    async fn ask_alone(
        self: &Arc<Self>,
        query: &Query,
        queue: &QueueId,
        is_sticky: bool,
    ) -> Result<Option<WorkflowQueryResult>> {
        let (shared, slot) = (self.shared(), Role::History.slot_of(&query.execution.workflow_id));
        // With the queue at hand, the task is made as late as it can be.
        let poller = shared.matching.next_poller(queue).await;
        let offer = self.on_run(query.namespace, &query.execution, |run, cx| {
            // While it waited for the poller, the run may have moved to another version.
            let (lane, may_stick) = run.query_lane(cx);
            let is_right = if is_sticky { may_stick } else { lane == *queue };
            let offer = (is_right && !run.has_task_coming())
                .then(|| run.offer_query(query.query.clone(), cx.new_stamp(), is_sticky));
            Ok(offer.map(|offer| {
                let expected = self.answers.expect(&offer.token, slot);
                (offer, expected)
            }))
        });
        let Some((offer, expected)) = offer.await? else {
            poller.into_iter().for_each(|poller| shared.matching.put_back_poller(poller));
            return Ok(None);
        };
        let delivery = Delivery::Workflow(self.hand_over(offer).into());
        if let Some(poller) = poller {
            poller.deliver(delivery);
        } else {
            let request = PassQuery { queue: queue.clone().into(), task: delivery.relay(shared).await? };
            shared.cluster.ask(self, &request).await?;
        }
        Ok(expected.answer().await)
    }

    pub fn answer_query(&self, token: &TaskToken, answer: WorkflowQueryResult) -> Result<()> {
        let reply = self.take_query(token)?;
        _ = reply.ok_or_else(|| Error::not_found("query task not found, or already expired"))?.send(answer);
        Ok(())
    }

    pub(super) fn take_query(&self, token: &TaskToken) -> Result<Option<Reply>> {
        self.shared().cluster.require(Role::History.slot_of(&token.workflow_id))?;
        Ok(self.answers.take(token))
    }
}
