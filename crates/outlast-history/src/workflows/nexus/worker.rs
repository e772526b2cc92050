//! Nexus tasks. One has no backlog row: it waits in memory, on the node of its queue.

use std::sync::Arc;
use std::time::Duration;

use outlast_cluster::{Request, Routed};
use outlast_core::nexus::{Outcome, REQUEST_TIMEOUT, timeout_header};
use outlast_core::{Error, QueueId, Result, Shard};
use outlast_proto::api::{PollNexusTaskQueueResponse, nexus};
use outlast_proto::token::{TaskKind, TaskToken};
use prost::Message;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};

use crate::dispatch::shard_of_token;
use crate::host::Service;
use crate::schema::{AskWorker, EncodedTask};
use crate::workflows::Workflows;

/// How older SDKs spell [`REQUEST_TIMEOUT`].
const OLD_REQUEST_TIMEOUT: &str = "Request-Timeout";

impl Workflows {
    /// Waits for the queue's next poller, and then for its answer.
    pub(super) async fn ask_worker(
        self: &Arc<Self>,
        queue: QueueId,
        request: nexus::Request,
        timeout_us: u64,
    ) -> Result<Outcome> {
        self.node().cluster.ask(self, &AskWorker { queue: queue.into(), request, timeout_us }).await
    }

    pub fn answer_nexus_task(&self, token: &TaskToken, outcome: Option<Outcome>) -> Result<()> {
        let reply = self.take_nexus_task(token)?;
        let reply = reply.ok_or_else(|| Error::not_found("Nexus task not found, or already expired"))?;
        // The attempt may have timed out this moment.
        _ = reply.send(outcome);
        Ok(())
    }

    pub(in crate::workflows) fn take_nexus_task(
        &self,
        token: &TaskToken,
    ) -> Result<Option<oneshot::Sender<Option<Outcome>>>> {
        self.node().cluster.require(shard_of_token(token))?;
        Ok(self.nexus.answers.take(token))
    }
}

impl Routed for AskWorker {
    fn shard(&self) -> Shard {
        self.queue.shard()
    }
}

impl Request for AskWorker {
    const METHOD: &str = "AskWorker";
    type Service = Workflows;
    type Reply = Outcome;

    async fn serve(&self, workflows: &Arc<Workflows>) -> Result<Outcome> {
        let (node, queue) = (workflows.node(), QueueId::from(self.queue.clone()));
        let until = Instant::now() + Duration::from_micros(self.timeout_us);
        let timed_out = |cause| Ok(Outcome::error("UPSTREAM_TIMEOUT", format!("upstream timeout: {cause}")));
        let is_start = matches!(self.request.variant, Some(nexus::request::Variant::StartOperation(_)));
        loop {
            node.cluster.require(queue.shard())?;
            let Ok(poller) = timeout_at(until, workflows.dispatcher.next_poller(&queue)).await else {
                return timed_out("no worker took the task");
            };
            let poller = poller.ok_or(Error::NotOwner(queue.shard()))?;
            // No token has the stamp 0.
            let task = self.task(&queue, node.world.entropy() as u64 | 1, until - Instant::now());
            let expected = workflows.nexus.answers.expect(&task.token, queue.shard());
            poller.deliver(workflows.dispatcher.track_encoded(task));
            let Ok(answer) = timeout_at(until, expected.answer()).await else {
                return timed_out("the worker did not answer");
            };
            // With no answer the task never reached a worker, and needs another poller.
            let Some(outcome) = answer else { continue };
            return Ok(match outcome {
                Some(outcome) => outcome,
                None if is_start => Outcome::error("INTERNAL", "the worker gave no outcome"),
                None => Outcome::success(None),
            });
        }
    }
}

impl AskWorker {
    fn task(&self, queue: &QueueId, stamp: u64, time_left: Duration) -> EncodedTask {
        let token = TaskToken {
            kind: TaskKind::Nexus.into(),
            namespace: queue.namespace.0,
            workflow_id: queue.name.clone(),
            run_id: self.request.endpoint.clone(),
            scheduled_event_id: 0,
            stamp,
        };
        let mut request = self.request.clone();
        for name in [REQUEST_TIMEOUT, OLD_REQUEST_TIMEOUT] {
            request.header.insert(name.to_owned(), timeout_header(time_left));
        }
        let response = PollNexusTaskQueueResponse {
            task_token: token.encode_to_vec(),
            request: Some(request),
            ..Default::default()
        };
        EncodedTask { token, response: response.encode_to_vec().into() }
    }
}
