//! Queries: held for the next workflow task, or sent in a task of their own.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use outlast_core::run::{QueryRoute, Run, StartedWorkflowTask};
use outlast_core::{
    Context, Error, Execution, NamespaceKey, QueueId, Result, Role, Selector, Time, validate,
};
use outlast_proto::api::*;
use outlast_proto::token::TaskToken;
use prost::Message;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::remote::{PassQuery, RemoteTask};
use super::{Dispatch, Workflows, member};
use crate::host::{STICKY_SILENCE, Shared};

/// A waiting query follows its namespace to the other cluster within this time.
const FAILOVER_CHECK_EVERY: Duration = Duration::from_secs(5);
/// A worker whose shards are all taken does not poll, so a while without polls is allowed.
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
    pub(super) fn release(&mut self, execution: &mut Execution<Run>) {
        self.0.retain(|_, (run_id, _, reply)| {
            let route =
                member(execution, run_id).map(|run| run.route_query(QueryRejectCondition::None, Time::MAX));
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

impl Query {
    fn new(
        shared: &Shared,
        namespace: NamespaceKey,
        request: QueryWorkflowRequest,
        until: Instant,
    ) -> Result<Self> {
        let condition = request.query_reject_condition();
        let (execution, query) = (request.execution.unwrap_or_default(), request.query.unwrap_or_default());
        validate::name(&shared.limits, "query.query_type", &query.query_type)?;
        let give_up_at = shared.world.now() + until.duration_since(Instant::now());
        Ok(Self { namespace, execution, query, condition, give_up_at })
    }

    /// Checks its payloads, and gives the queue whose workers can answer it.
    fn queue(&self, cx: &Context, run: &Run) -> Result<QueueId> {
        validate::payload(cx, "query.header", self.query.header.as_ref())?;
        validate::payload(cx, "query.query_args", self.query.query_args.as_ref())?;
        Ok(run.query_version_queue(cx).0)
    }
}

fn rejected(status: WorkflowExecutionStatus) -> QueryWorkflowResponse {
    let query_rejected = Some(QueryRejected { status: status.into() });
    QueryWorkflowResponse { query_rejected, ..Default::default() }
}

impl Workflows {
    pub async fn query(
        self: &Arc<Self>,
        namespace: NamespaceKey,
        request: QueryWorkflowRequest,
        until: Instant,
    ) -> Result<QueryWorkflowResponse> {
        let query = Query::new(self.shared(), namespace, request, until)?;
        let queue = self.on_run(namespace, &query.execution, |run, cx| query.queue(cx, run)).await?;
        self.await_answer(&queue, until, self.ask(&query)).await
    }

    /// For a closed run that is no longer stored. Its worker reads on from `first_page` as any reader would.
    pub async fn query_archived(
        self: &Arc<Self>,
        run: &Run,
        first_page: &GetWorkflowExecutionHistoryResponse,
        request: QueryWorkflowRequest,
        until: Instant,
    ) -> Result<QueryWorkflowResponse> {
        let query = Query::new(self.shared(), run.namespace(), request, until)?;
        if let QueryRoute::Rejected(status) = run.route_query(query.condition, query.give_up_at)? {
            return Ok(rejected(status));
        }
        let (namespace, workflow_id) = (run.namespace(), run.workflow_id());
        let queue =
            self.on_execution(namespace, workflow_id, Selector::Current, |tx| query.queue(&tx.cx, run));
        let queue = queue.await?;
        let asking = async {
            loop {
                // In a step, so that the answer is expected on the node that the worker's call will reach.
                let started = self.on_execution(namespace, workflow_id, Selector::Current, |tx| {
                    let started = run.started_query(query.query.clone(), tx.cx.new_stamp(), false);
                    Ok((self.answers.expect(&started.token, tx.entity_id.shard()), started))
                });
                let (expected, StartedWorkflowTask { token, mut response, .. }) = started.await?;
                response.history = first_page.history.clone();
                response.next_page_token = first_page.next_page_token.clone();
                let task = RemoteTask { token, response: response.encode_to_vec().into() };
                drop(response);
                self.shared().cluster.ask(self, &PassQuery { queue: queue.clone().into(), task }).await?;
                if let Some(answer) = expected.answer().await {
                    return self.respond(answer);
                }
            }
        };
        self.await_answer(&queue, until, asking).await
    }

    /// Waits to the end even if the queue has no worker, since one may be starting.
    async fn await_answer(
        self: &Arc<Self>,
        queue: &QueueId,
        until: Instant,
        asking: impl Future<Output = Result<QueryWorkflowResponse>>,
    ) -> Result<QueryWorkflowResponse> {
        let mut asking = std::pin::pin!(asking);
        while Instant::now() < until {
            let look_at = until.min(Instant::now() + FAILOVER_CHECK_EVERY);
            if let Ok(response) = tokio::time::timeout_at(look_at, &mut asking).await {
                return response;
            }
            self.shared().require_active(queue.namespace)?;
        }
        if self.was_polled_within(queue, WORKER_SILENCE).await? {
            return Err(Error::DeadlineExceeded("query timed out before a worker answered it".into()));
        }
        let name = queue.split().1;
        Err(Error::Precondition(format!(
            "no poller seen for task queue recently, worker may be down: {name:?}"
        )))
    }

    fn respond(&self, answer: WorkflowQueryResult) -> Result<QueryWorkflowResponse> {
        if answer.result_type() != QueryResultType::Answered {
            return Err(Error::QueryFailed(answer.error_message, answer.failure.map(Box::new)));
        }
        let bytes = answer.answer.as_ref().map_or(0, Message::encoded_len);
        validate::payload_size(&self.shared().limits, "the query's result", bytes)
            .map_err(|error| Error::QueryFailed(error.to_string(), None))?;
        Ok(QueryWorkflowResponse { query_result: answer.answer, ..Default::default() })
    }

    async fn ask(self: &Arc<Self>, query: &Query) -> Result<QueryWorkflowResponse> {
        let WorkflowExecution { workflow_id, run_id } = &query.execution;
        loop {
            let (reply, held) = oneshot::channel();
            let routing = self.on_execution(query.namespace, workflow_id, Selector::run(run_id), |tx| {
                tx.require_active()?;
                let run = tx.execution.run()?;
                run.replay_before_query(&tx.cx);
                let mut route = run.route_query(query.condition, query.give_up_at)?;
                if let QueryRoute::Alone { sticky, normal } = &mut route {
                    let (version_queue, may_stick) = run.query_version_queue(&tx.cx);
                    (*sticky, *normal) = (sticky.take().filter(|_| may_stick), version_queue);
                }
                if let QueryRoute::WithTask = route {
                    tx.live.0.retain(|_, (_, _, reply)| !reply.is_closed());
                    if tx.live.0.len() >= tx.cx.limits.held_queries {
                        let message = "too many queries wait for this workflow's next task".to_owned();
                        return Err(Error::Exhausted(ResourceExhaustedCause::BusyWorkflow, message));
                    }
                    tx.live.0.insert(tx.cx.new_id(), (run.run_id().to_owned(), query.query.clone(), reply));
                }
                Ok((route, tx.pin()))
            });
            let (route, _pin) = routing.await?;
            let answer = match route {
                QueryRoute::Rejected(status) => return Ok(rejected(status)),
                QueryRoute::WithTask => held.await.ok(),
                QueryRoute::Alone { sticky: Some((queue, wait)), .. } => {
                    self.ask_sticky(query, &queue, wait).await?
                }
                QueryRoute::Alone { normal, .. } => self.ask_alone(query, &normal, false).await?,
            };
            if let Some(answer) = answer {
                return self.respond(answer);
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
        let (shared, shard) = (self.shared(), Role::History.shard_of(&query.execution.workflow_id));
        // With the queue at hand, the task is made as late as it can be.
        let poller = shared.matching.next_poller(queue).await;
        let started = self.on_run(query.namespace, &query.execution, |run, cx| {
            // While it waited for the poller, the run may have moved to another version.
            let (version_queue, may_stick) = run.query_version_queue(cx);
            let is_right = if is_sticky { may_stick } else { version_queue == *queue };
            let started = (is_right && !run.has_task_coming())
                .then(|| run.started_query(query.query.clone(), cx.new_stamp(), is_sticky));
            Ok(started.map(|started| {
                let expected = self.answers.expect(&started.token, shard);
                (started, expected)
            }))
        });
        let Some((started, expected)) = started.await? else {
            poller.into_iter().for_each(|poller| shared.matching.put_back_poller(poller));
            return Ok(None);
        };
        let dispatch = Dispatch::Workflow(self.hand_over(started).into());
        if let Some(poller) = poller {
            poller.deliver(dispatch);
        } else {
            let request = PassQuery { queue: queue.clone().into(), task: dispatch.relay(shared).await? };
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
        self.shared().cluster.require(Role::History.shard_of(&token.workflow_id))?;
        Ok(self.answers.take(token))
    }
}
