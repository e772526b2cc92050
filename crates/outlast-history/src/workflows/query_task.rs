//! A query in a task of its own, on its way to a poller.
//!
//! The queue's node waits for a poller, and only then has the run's node make the task. A task made any sooner
//! could reach a worker that the run has left meanwhile. If a poller idles on the run's node, the queue's node
//! has no part in it.

use std::sync::Arc;
use std::time::Duration;

use outlast_cluster::{AskError, Request, Routed, Scope};
use outlast_core::run::{QueryRoute, Run};
use outlast_core::{Context, Error, NamespaceKey, QueueId, Result, Role, Shard, Time};
use outlast_matching::Poller;
use outlast_proto::api::{QueryRejectCondition, WorkflowExecution, WorkflowQuery, WorkflowQueryResult};
use outlast_proto::token::TaskToken;

use super::Workflows;
use super::query::route_in_version;
use crate::host::Service;
use crate::node::Dispatch;
use crate::schema::{SendQuery, StartQuery, StartTaskReply};

/// Keeps a query from going round in a tight loop while its queue's node cannot reach its run's.
const UNREACHABLE_PAUSE: Duration = Duration::from_millis(100);

impl Workflows {
    /// Gives nothing if the run has moved on meanwhile, so that the query needs routing again.
    pub(super) async fn ask_alone(
        self: &Arc<Self>,
        execution: &WorkflowExecution,
        query: &WorkflowQuery,
        queue: &QueueId,
    ) -> Result<Option<WorkflowQueryResult>> {
        let start = StartQuery {
            queue: queue.clone().into(),
            execution: execution.clone(),
            query: query.clone(),
            // No token has the stamp 0.
            stamp: self.node().world.entropy() as u64 | 1,
        };
        let expected = self.query_answers.expect(&start.answer_token(), start.shard());
        let is_sent = match self.node().matching.idle_poller(queue) {
            Some(poller) => start.start_for(poller, self).await?,
            None => self.node().cluster.ask(self, &SendQuery { start }).await?,
        };
        Ok(if is_sent { expected.answer().await } else { None })
    }
}

impl Routed for SendQuery {
    fn shard(&self) -> Shard {
        self.start.queue.shard()
    }
}

impl Request for SendQuery {
    const METHOD: &str = "SendQuery";
    type Service = Workflows;
    /// Whether a poller has the task.
    type Reply = bool;

    async fn serve(&self, workflows: &Arc<Workflows>) -> Result<bool> {
        let poller = workflows.dispatcher.next_poller(&self.start.queue_id()).await;
        let poller = poller.ok_or(Error::NotOwner(self.shard()))?;
        self.start.start_for(poller, workflows).await
    }
}

impl Routed for StartQuery {
    fn shard(&self) -> Shard {
        Role::History.shard_of(&self.execution.workflow_id)
    }
}

impl Request for StartQuery {
    const METHOD: &str = "StartQuery";
    type Service = Workflows;
    type Reply = StartTaskReply;

    async fn serve(&self, workflows: &Arc<Workflows>) -> Result<StartTaskReply> {
        let Some(dispatch) = self.start_here(workflows).await? else {
            return Ok(StartTaskReply { task: None });
        };
        Ok(StartTaskReply { task: Some(dispatch.into_encoded(&workflows.node().histories).await?) })
    }
}

impl StartQuery {
    fn queue_id(&self) -> QueueId {
        self.queue.clone().into()
    }

    fn namespace(&self) -> NamespaceKey {
        self.queue_id().namespace
    }

    /// As much of the task's token as matches the worker's answer to its caller.
    fn answer_token(&self) -> TaskToken {
        TaskToken { namespace: self.namespace().0, stamp: self.stamp, ..TaskToken::default() }
    }

    /// Returns whether the poller has the task. If not, it is back in its queue.
    async fn start_for(&self, poller: Poller<Dispatch>, workflows: &Arc<Workflows>) -> Result<bool> {
        let dispatcher = &workflows.dispatcher;
        let started = if workflows.node().cluster.owns(self.shard()) {
            Scope::Only(self.shard()).confine(self.start_here(workflows)).await.map_err(AskError::Answered)
        } else {
            // Only once, so that a node that is away holds up no poller.
            let reply = workflows.node().cluster.ask_once(self).await;
            reply.map(|reply| reply.task.map(|task| dispatcher.track_encoded(task)))
        };
        if let Ok(Some(dispatch)) = started {
            poller.deliver(dispatch);
            return Ok(true);
        }
        dispatcher.put_back_poller(poller);
        match started {
            Ok(_) => {}
            Err(AskError::Transport(_)) => tokio::time::sleep(UNREACHABLE_PAUSE).await,
            Err(AskError::Answered(error)) => return Err(error),
        }
        Ok(false)
    }

    /// Gives nothing if the query no longer belongs on its queue, or its caller does not wait on this node.
    async fn start_here(&self, workflows: &Arc<Workflows>) -> Result<Option<Dispatch>> {
        let start = |run: &mut Run, cx: &Context| {
            if !workflows.query_answers.is_expected(&self.answer_token()) {
                return Ok(None);
            }
            let queue = self.queue_id();
            let is_sticky = match route_in_version(cx, run, QueryRejectCondition::None, Time::MAX) {
                Ok(QueryRoute::Alone { normal, .. }) if normal == queue => false,
                Ok(QueryRoute::Alone { sticky: Some((sticky, _)), .. }) if sticky == queue => true,
                _ => return Ok(None),
            };
            Ok(Some(run.started_query(self.query.clone(), self.stamp, is_sticky)))
        };
        let started = workflows.on_run(self.namespace(), &self.execution, start).await?;
        Ok(started.map(|started| Dispatch::Workflow(Box::new(workflows.dispatcher.track(started)))))
    }
}
