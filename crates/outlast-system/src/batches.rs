//! The service that hosts batches, and runs their commands among the workflows.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use outlast_cluster::{Request, Routed};
use outlast_core::batch::{Action, Answer, Batch, BatchCommand, Order, Page, Reset, Target, Work};
use outlast_core::run::Run;
use outlast_core::search::Query;
use outlast_core::{
    Context, Error, EventId, Kind, NamespaceKey, Result, Role, RowId, RunId, Selector, Shard, Time, validate,
};
use outlast_history::host::{Host, OutboxRelay, Service, Transaction};
use outlast_history::{Engine, Workflows};
use outlast_proto::api::*;
use prost::Message;
use tokio::sync::Semaphore;

use crate::schema::{ApplyBatchOrder, ChainStartTime};

const RETRY_FIRST: Duration = Duration::from_millis(20);
/// Together, the pauses outlast the usual timeout of a task that keeps its run busy.
const RETRIES: u32 = 10;
/// For all batches together, so that the commits which they share with callers stay short.
const TARGETS_AT_ONCE: usize = 64;

pub struct Batches {
    host: Host<Self>,
    workflows: Arc<Workflows>,
    /// One for each target that is being acted on.
    permits: Semaphore,
}

impl Service for Batches {
    type Entity = Batch;
    type Live = ();

    fn host(&self) -> &Host<Self> {
        &self.host
    }

    /// Between rounds a batch has only a deadline, so its pace holds across restarts.
    fn wake(self: &Arc<Self>, tx: &mut Transaction<Self>) {
        if let Some(batch) = tx.execution.found() {
            batch.expire(&tx.cx);
        }
        self.send_pending_messages(tx);
    }
}

impl OutboxRelay for Batches {
    type Message = BatchCommand;
    type Answer = Answer;

    fn sender(batch: &Batch) -> Option<RowId> {
        batch.is_running().then(|| batch.row_id())
    }

    fn exchange(batch: &mut Batch, cx: &Context, answers: Vec<(BatchCommand, Answer)>) -> Vec<BatchCommand> {
        for (command, answer) in answers {
            batch.acknowledge(cx, command, answer);
        }
        Vec::from_iter(batch.command(cx))
    }

    async fn deliver_all(
        self: &Arc<Self>,
        from: NamespaceKey,
        commands: Vec<BatchCommand>,
    ) -> Vec<(BatchCommand, Answer)> {
        let mut answers = Vec::new();
        for command in commands {
            match self.run(from, &command).await {
                Ok(answer) => answers.push((command, answer)),
                Err(error) => {
                    tracing::warn!(job = ?command.job_id, %error, "a batch will list its targets again")
                }
            }
        }
        answers
    }
}

impl Routed for ApplyBatchOrder {
    fn shard(&self) -> Shard {
        Role::History.shard_of(&self.target.workflow_id)
    }
}

impl Request for ApplyBatchOrder {
    const METHOD: &str = "ApplyBatchOrder";
    type Service = Batches;
    type Reply = ();

    async fn serve(&self, batches: &Arc<Batches>) -> Result<()> {
        let (namespace, target) = (NamespaceKey(self.namespace), &self.target);
        match self.order.action()? {
            Action::Reset(reset) => batches.reset(namespace, &self.order, &reset, target).await,
            Action::Delete => batches.delete(namespace, &self.order, target).await,
            action => batches.apply(namespace, &self.order, &action, target).await,
        }
    }
}

impl Routed for ChainStartTime {
    fn shard(&self) -> Shard {
        Role::History.shard_of(&self.target.workflow_id)
    }
}

impl Request for ChainStartTime {
    const METHOD: &str = "ChainStartTime";
    type Service = Workflows;
    type Reply = Time;

    async fn serve(&self, workflows: &Arc<Workflows>) -> Result<Time> {
        let first_run = Selector::run(self.target.first_run_id());
        let look = workflows.step(NamespaceKey(self.namespace), &self.target.workflow_id, first_run, |tx| {
            Ok(tx.execution.found().and_then(|first| first.info().start_time))
        });
        Ok(look.await?.map(Time::from).unwrap_or_default())
    }
}

impl Batches {
    pub(crate) fn new(engine: &Engine) -> Arc<Self> {
        let batches = Arc::new(Self {
            host: Host::new(&engine.node),
            workflows: engine.workflows.clone(),
            permits: Semaphore::new(TARGETS_AT_ONCE),
        });
        engine.entities.register(&batches);
        engine.node.cluster.register::<ApplyBatchOrder>(&batches);
        engine.node.cluster.register::<ChainStartTime>(&engine.workflows);
        batches
    }

    pub async fn start(
        self: &Arc<Self>,
        namespace: NamespaceKey,
        request: StartBatchOperationRequest,
    ) -> Result<()> {
        let (node, job_id) = (self.node(), request.job_id.clone());
        // No batch has the empty id. Its entity lock keeps two starts from both taking the last free place.
        let mut starting = self.lock(namespace, "").await;
        let plan = starting.step(Selector::Current, |Transaction { cx, .. }| {
            let batch = Batch::new(cx, request)?;
            let running =
                Query::parse("CloseTime IS NULL", Run::ATTRIBUTE_SCHEMA, &cx.namespace, &cx.limits)?;
            Ok((batch.query(cx)?, running, batch))
        });
        let (targets, running, mut batch) = plan.await?;
        if let Some(query) = targets {
            batch.expect_targets(node.search.count(namespace, Kind::RUN, query).await?.count);
        }
        let running = node.search.count(namespace, Kind::BATCH, running).await?.count;
        self.step(namespace, &job_id, Selector::Current, |tx| {
            tx.execution.start_batch(&tx.cx, batch, running)
        })
        .await
    }

    /// Runs a step on the batch that a client names. The job id is validated first.
    pub async fn step_on_job<T: Send>(
        self: &Arc<Self>,
        namespace: NamespaceKey,
        job_id: &str,
        input: impl FnOnce(&mut Batch, &Context) -> Result<T> + Send,
    ) -> Result<T> {
        validate::name(&self.node().limits, "job_id", job_id)?;
        self.step(namespace, job_id, Selector::Current, |tx| input(tx.execution.batch()?, &tx.cx)).await
    }

    pub async fn list(
        &self,
        namespace: NamespaceKey,
        request: ListBatchOperationsRequest,
    ) -> Result<ListBatchOperationsResponse> {
        let (size, token) = (request.page_size, &request.next_page_token);
        let listed = self.node().search.list(namespace, Kind::BATCH, Query::default(), size, token).await?;
        let infos = listed
            .visibility_records
            .iter()
            .map(|record| BatchOperationInfo::decode(&*record.summary).map_err(Error::damaged));
        Ok(ListBatchOperationsResponse {
            operation_info: infos.collect::<Result<_>>()?,
            next_page_token: listed.next_page_token,
        })
    }

    async fn run(self: &Arc<Self>, namespace: NamespaceKey, command: &BatchCommand) -> Result<Answer> {
        match &command.work {
            Work::List { query, page_token, cutoff } => {
                let list = |token| self.node().search.list(namespace, Kind::RUN, query.clone(), 0, token);
                let listed = match list(&page_token[..]).await {
                    // A batch delete that was stored in format 1 has a token for another order. It can start
                    // over, since the runs that it has deleted are no longer listed.
                    Err(Error::Invalid(_)) => list(&[]).await?,
                    listed => listed?,
                };
                let mut targets = Vec::new();
                for visibility in &listed.visibility_records {
                    let (target, started_at) = Target::listed(visibility)?;
                    if started_at <= *cutoff || self.has_begun_by(namespace, &target, *cutoff).await? {
                        targets.push(target);
                    }
                }
                Ok(Answer::Listed(Page {
                    targets,
                    next: Some(listed.next_page_token).filter(|token| !token.is_empty()),
                }))
            }
            Work::Round(order, targets) => {
                let results =
                    join_all(targets.iter().map(|target| self.apply_with_retries(namespace, order, target)))
                        .await;
                let mut failed = 0;
                for (Target { workflow_id, run_id, .. }, result) in targets.iter().zip(results) {
                    if let Err(error) = result {
                        tracing::warn!(job = ?command.job_id, ?workflow_id, run_id, %error, "a batch has failed on a run");
                        failed += 1;
                    }
                }
                Ok(Answer::Done { completed: targets.len() as i64 - failed, failed })
            }
        }
    }

    /// Whether the target's chain had begun by `time`, given that the target itself started later.
    async fn has_begun_by(&self, namespace: NamespaceKey, target: &Target, time: Time) -> Result<bool> {
        if target.run_id == target.first_run_id {
            return Ok(false);
        }
        let request = ChainStartTime { namespace: namespace.0, target: target.clone() };
        Ok(self.node().cluster.ask(&self.workflows, &request).await? <= time)
    }

    async fn apply_with_retries(
        self: &Arc<Self>,
        namespace: NamespaceKey,
        order: &Order,
        target: &Target,
    ) -> Result<()> {
        let request =
            ApplyBatchOrder { namespace: namespace.0, order: order.clone(), target: target.clone() };
        let mut pauses = (0..RETRIES).map(|retry| RETRY_FIRST * (1 << retry));
        loop {
            let permit = self.permits.acquire().await;
            let answer = self.node().cluster.ask(self, &request).await;
            drop(permit);
            match (answer, pauses.next()) {
                // The run has ended, no longer matches or has no such activity, so nothing is left to do.
                (Err(Error::NotFound(_)), _) => return Ok(()),
                (
                    Err(Error::Unavailable(_) | Error::Exhausted(..) | Error::NamespaceNotActive(_)),
                    Some(pause),
                ) => tokio::time::sleep(pause).await,
                (answer, _) => return answer,
            }
        }
    }

    async fn apply(
        &self,
        namespace: NamespaceKey,
        order: &Order,
        action: &Action,
        target: &Target,
    ) -> Result<()> {
        let apply = |tx: &mut Transaction<Workflows>| action.apply(&tx.cx, tx.execution, order, target);
        self.workflows.step(namespace, &target.workflow_id, action.selector(target), apply).await
    }

    /// A target that cannot be read goes too. It matched when it was listed, and cannot have changed since.
    async fn delete(&self, namespace: NamespaceKey, order: &Order, target: &Target) -> Result<()> {
        let deleted = if target.follows_chain() {
            self.delete_chain(namespace, order, target).await
        } else {
            self.apply(namespace, order, &Action::Delete, target).await
        };
        let selector = Selector::run(RunId(&target.run_id));
        self.workflows.or_delete_damaged(deleted, namespace, &target.workflow_id, selector).await
    }

    /// Deletes the target and the runs that have followed it, as far as they match the order. The newest goes
    /// first: that stops the chain, and a repeat can still get from the target to the runs that are left.
    async fn delete_chain(&self, namespace: NamespaceKey, order: &Order, target: &Target) -> Result<()> {
        let (workflows, workflow_id) = (&self.workflows, &target.workflow_id);
        let delete_current = workflows.step(namespace, workflow_id, Selector::Current, |tx| {
            let current = tx.execution.found().filter(|run| run.first_run_id() == target.first_run_id());
            let Some(run) = current else { return Ok(None) };
            if order.selects(&tx.cx, run)? {
                run.delete(&tx.cx);
            }
            Ok(Some(run.run_id().to_owned()))
        });
        let current = delete_current.await?;

        let mut earlier = Vec::new();
        let mut next = Some(target.run_id().to_owned());
        while let Some(run_id) = next.take().filter(|run_id| Some(run_id) != current.as_ref()) {
            let look = workflows.step(namespace, workflow_id, Selector::run(run_id.borrowed()), |tx| {
                Ok(tx.execution.found().and_then(|run| run.successor_run_id().map(RunId::to_owned)))
            });
            next = look.await?;
            earlier.push(run_id);
        }
        while let Some(run_id) = earlier.pop() {
            let run = Target { run_id: run_id.into(), ..target.clone() };
            match self.apply(namespace, order, &Action::Delete, &run).await {
                Ok(()) | Err(Error::NotFound(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    async fn reset(
        &self,
        namespace: NamespaceKey,
        order: &Order,
        reset: &Reset,
        target: &Target,
    ) -> Result<()> {
        let mut lock = self.workflows.lock(namespace, &target.workflow_id).await;
        // The run may be the one that this batch made before a crash, or an older one of its workflow.
        let request_id = &reset.request.request_id;
        let is_done = lock.step(Selector::Start(request_id.clone()), |tx| {
            Ok(tx.execution.found().is_some_and(|run| run.was_reset_by(request_id)))
        });
        if is_done.await? {
            return Ok(());
        }
        let look = |tx: &mut Transaction<Workflows>| -> Result<_> {
            let run = tx.execution.run()?;
            run.require_chain(target.first_run_id())?;
            Ok(order.selects(&tx.cx, run)?.then(|| (run.info(), run.history_slice(..))))
        };
        let listed = Selector::run(target.run_id());
        let newest = if target.follows_chain() { Selector::Current } else { listed.clone() };
        let selected = match lock.step(newest, look).await {
            // The current run is gone, or is of another chain.
            Err(Error::NotFound(_)) if target.follows_chain() => lock.step(listed, look).await?,
            result => result?,
        };
        // A reset of the listed run would terminate a successor that no longer matches.
        let Some((info, history)) = selected else { return Ok(()) };
        let mut events = Vec::new();
        if reset.needs_history() {
            self.node()
                .histories
                .read_each(history, |event| events.push((event.event_type(), EventId::of(&event))))
                .await?;
        }
        match self.workflows.reset_locked(lock, reset.request_for(info, &events)?).await {
            Err(Error::NotFound(_)) => {
                Err(Error::Precondition("the run to reset to has been deleted".into()))
            }
            result => result.map(drop),
        }
    }
}
