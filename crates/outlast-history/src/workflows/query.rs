//! Queries: held for the next workflow task, or sent in a task of their own.

use std::sync::Arc;
use std::time::Duration;

use outlast_core::run::{QueryRoute, Run, StartedWorkflowTask};
use outlast_core::{
    Context, Error, NamespaceKey, QueueId, Result, Role, RunId, Selector, Time, WorkflowId, validate,
};
use outlast_proto::api::*;
use outlast_proto::token::TaskToken;
use prost::Message;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::Workflows;
use crate::host::Service;
use crate::node::{Node, STICKY_SILENCE};
use crate::schema::EncodedTask;

/// A waiting query follows its namespace to the other cluster within this time.
const FAILOVER_CHECK_EVERY: Duration = Duration::from_secs(5);
/// A worker whose task slots are all taken does not poll, so a while without polls is allowed.
const WORKER_SILENCE: Duration = Duration::from_secs(20);

struct Query {
    namespace: NamespaceKey,
    execution: WorkflowExecution,
    query: WorkflowQuery,
    condition: QueryRejectCondition,
    give_up_at: Time,
}

impl Query {
    fn new(
        node: &Node,
        namespace: NamespaceKey,
        request: QueryWorkflowRequest,
        until: Instant,
    ) -> Result<Self> {
        let condition = request.query_reject_condition();
        let (execution, query) = (request.execution.unwrap_or_default(), request.query.unwrap_or_default());
        validate::name(&node.limits, "query.query_type", &query.query_type)?;
        let give_up_at = node.world.now() + until.duration_since(Instant::now());
        Ok(Self { namespace, execution, query, condition, give_up_at })
    }

    /// Checks the query's payloads, and gives the queue whose workers can answer it.
    fn queue(&self, cx: &Context, run: &Run) -> Result<QueueId> {
        validate::payload(cx, "query.header", self.query.header.as_ref())?;
        validate::payload(cx, "query.query_args", self.query.query_args.as_ref())?;
        let (version_queue, _) = run.query_version_queue(cx);
        Ok(version_queue)
    }
}

/// As [`Run::route_query`], with only the queues whose workers have the run's version.
pub(super) fn route_in_version(
    cx: &Context,
    run: &Run,
    condition: QueryRejectCondition,
    give_up_at: Time,
) -> Result<QueryRoute> {
    let mut route = run.route_query(condition, give_up_at)?;
    if let QueryRoute::Alone { sticky, normal } = &mut route {
        let (version_queue, may_stick) = run.query_version_queue(cx);
        *normal = version_queue;
        if !may_stick {
            *sticky = None;
        }
    }
    Ok(route)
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
        let query = Query::new(self.node(), namespace, request, until)?;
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
        let query = Query::new(self.node(), run.namespace(), request, until)?;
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
                    let is_sticky = false;
                    let started = run.started_query(query.query.clone(), tx.cx.new_stamp(), is_sticky);
                    Ok((self.query_answers.expect(&started.token, tx.entity_id.shard()), started))
                });
                let (expected, StartedWorkflowTask { token, mut response, .. }) = started.await?;
                response.history = first_page.history.clone();
                response.next_page_token = first_page.next_page_token.clone();
                let task = EncodedTask { token, response: response.encode_to_vec().into() };
                // The page may be large, and the wait long.
                drop(response);
                self.dispatcher.pass_to_poller(queue.clone(), task).await?;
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
            self.node().registry.require_active(queue.namespace)?;
        }
        if self.dispatcher.was_polled_within(queue, WORKER_SILENCE).await? {
            return Err(Error::DeadlineExceeded("query timed out before a worker answered it".into()));
        }
        let name = &queue.name;
        Err(Error::Precondition(format!(
            "no poller seen for task queue recently, worker may be down: {name:?}"
        )))
    }

    fn respond(&self, answer: WorkflowQueryResult) -> Result<QueryWorkflowResponse> {
        if answer.result_type() != QueryResultType::Answered {
            return Err(Error::QueryFailed(answer.error_message, answer.failure.map(Box::new)));
        }
        let bytes = answer.answer.as_ref().map_or(0, Message::encoded_len);
        validate::payload_size(&self.node().limits, "the query's result", bytes)
            .map_err(|error| Error::QueryFailed(error.to_string(), None))?;
        Ok(QueryWorkflowResponse { query_result: answer.answer, ..Default::default() })
    }

    async fn ask(self: &Arc<Self>, query: &Query) -> Result<QueryWorkflowResponse> {
        let workflow_id = WorkflowId(&query.execution.workflow_id);
        let run_id = RunId(&query.execution.run_id);
        loop {
            let (reply, held) = oneshot::channel();
            let routing = self.on_execution(query.namespace, workflow_id, Selector::run(run_id), |tx| {
                tx.require_active()?;
                let run = tx.execution.run()?;
                run.replay_before_query(&tx.cx);
                let route = route_in_version(&tx.cx, run, query.condition, query.give_up_at)?;
                if let QueryRoute::WithTask = route {
                    tx.live.hold(&tx.cx, run, &query.query, reply)?;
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
                QueryRoute::Alone { normal, .. } => {
                    self.ask_alone(&query.execution, &query.query, &normal).await?
                }
            };
            if let Some(answer) = answer {
                return self.respond(answer);
            }
        }
    }

    /// If the sticky worker does not answer in time, the run forgets it, and the query needs routing again.
    async fn ask_sticky(
        self: &Arc<Self>,
        query: &Query,
        queue: &QueueId,
        wait: Duration,
    ) -> Result<Option<WorkflowQueryResult>> {
        if self.dispatcher.was_polled_within(queue, STICKY_SILENCE).await?
            && let Ok(answer) =
                tokio::time::timeout(wait, self.ask_alone(&query.execution, &query.query, queue)).await
        {
            return answer;
        }
        let clear_stickiness = |run: &mut Run, _: &_| {
            run.clear_stickiness();
            Ok(None)
        };
        self.on_run(query.namespace, &query.execution, clear_stickiness).await
    }

    pub fn answer_query(&self, token: &TaskToken, answer: WorkflowQueryResult) -> Result<()> {
        let reply = self.take_query(token)?;
        let reply = reply.ok_or_else(|| Error::not_found("query task not found, or already expired"))?;
        // The caller may have given up this moment.
        _ = reply.send(answer);
        Ok(())
    }

    pub(super) fn take_query(
        &self,
        token: &TaskToken,
    ) -> Result<Option<oneshot::Sender<WorkflowQueryResult>>> {
        self.node().cluster.require(Role::History.shard_of(&token.workflow_id))?;
        Ok(self.query_answers.take(token))
    }
}
