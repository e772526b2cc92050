//! The service that hosts runs. Its files follow what callers want of them.

mod answers;
mod budget;
mod check;
mod dispatch;
mod in_flight;
mod nexus;
mod outbox_relay;
mod query;
mod read;
mod relay;
mod remote;
mod reroute;
mod reset;
mod reverse;
mod update;
mod worker;

use std::sync::{Arc, OnceLock, Weak};

pub use self::nexus::Outside;
pub use check::check;
pub use dispatch::Dispatch;
pub(crate) use dispatch::{TaskOwner, require_version_id};
use futures_util::FutureExt;
use outlast_core::run::{Once, Run, Started};
use outlast_core::{Context, EntityId, Error, Execution, NamespaceKey, Result, RowId, Selector, validate};
use outlast_proto::Spliced;
use outlast_proto::api::*;
pub use read::{HistoryReader, place};
pub use relay::{Peers, RelayRequest, RelayResponse};
pub(crate) use remote::RemoteTask;
use tokio::sync::Semaphore;

use crate::host::{Host, OutboxRelay, Service, Shared, Transaction};
use crate::{Schedules, Standalones};

pub struct Workflows {
    host: Host<Self>,
    /// Told when a workflow that one of them started has ended.
    pub(crate) schedules: OnceLock<Weak<Schedules>>,
    /// Their tasks share the queues.
    pub(crate) standalones: OnceLock<Weak<Standalones>>,
    source_events: Semaphore,
    large_pages: budget::Budget,
    /// Apart from `large_pages`, so that a slow bucket holds up no read of the store.
    large_archived_pages: budget::Budget,
    /// Of the messages that are being sent again.
    retries: in_flight::InFlight,
    answers: answers::Answers<WorkflowQueryResult>,
    nexus: nexus::Nexus,
    relay: relay::Relay,
    rerouting: reroute::Rerouting,
    resets: budget::Budget,
    archiver: OnceLock<Weak<dyn Archiver>>,
}

pub trait Archiver: Send + Sync {
    /// Sets about archiving the run. It is asked again, ever less often, until the run is told that it is done.
    fn archive(self: Arc<Self>, entity_id: EntityId, row_id: RowId);
}

impl Service for Workflows {
    type Entity = Run;
    type Live = query::HeldQueries;

    fn host(&self) -> &Host<Self> {
        &self.host
    }

    fn wake(self: &Arc<Self>, tx: &mut Transaction<Self>) {
        let Some(run) = tx.execution.found() else { return };
        run.wake(&tx.cx);
        if run.expire(&tx.cx)
            && let Some(archiver) = self.archiver.get().and_then(Weak::upgrade)
        {
            let (entity_id, row_id) = (tx.entity_id.clone(), run.row_id());
            tx.after_commit(move || archiver.archive(entity_id, row_id));
        }
    }

    fn conclude(self: &Arc<Self>, tx: &mut Transaction<Self>) {
        self.dispatch(tx);
        self.send_pending_messages(tx);
        self.make_calls(tx);
        tx.live.release(tx.execution);
    }

    fn on_unload(&self) {
        self.answers.keep(|shard| self.shared().cluster.holds(shard));
        self.nexus.answers.keep(|shard| self.shared().cluster.holds(shard));
    }
}

impl Workflows {
    pub(crate) fn new(shared: &Arc<Shared>) -> Arc<Self> {
        let workflows = Host::install(shared, |host| Self {
            host,
            schedules: OnceLock::new(),
            standalones: OnceLock::new(),
            answers: Default::default(),
            source_events: Semaphore::new(outbox_relay::SOURCE_EVENTS_AT_ONCE),
            large_pages: budget::Budget::new(reverse::LARGE_PAGES_BYTES),
            large_archived_pages: budget::Budget::new(reverse::LARGE_PAGES_BYTES),
            retries: Default::default(),
            nexus: Default::default(),
            relay: Default::default(),
            rerouting: Default::default(),
            resets: budget::Budget::new(shared.limits.resets_bytes),
            archiver: OnceLock::new(),
        });
        remote::register(&workflows);
        nexus::register(&workflows);
        shared.cluster.register::<outbox_relay::SendMessage>(&workflows);
        shared.cluster.register::<reroute::Reroute>(&workflows);
        shared.matching.set_owner(Arc::downgrade(&workflows) as Weak<_>);
        workflows
    }

    pub fn set_archiver(&self, archiver: Weak<dyn Archiver>) {
        assert!(self.archiver.set(archiver).is_ok(), "runs have one archiver");
    }

    fn shared(&self) -> &Arc<Shared> {
        &self.host.shared
    }

    /// A step on a workflow id, which the caller has yet to be trusted with.
    pub fn on_execution<T: Send>(
        self: &Arc<Self>,
        namespace: NamespaceKey,
        workflow_id: &str,
        selector: Selector,
        input: impl FnOnce(&mut Transaction<Self>) -> Result<T> + Send,
    ) -> impl Future<Output = Result<T>> + Send {
        let mut checked = validate::name(&self.shared().limits, "workflow_id", workflow_id);
        if let Selector::Id(run_id) = &selector {
            checked = checked.and_then(|()| validate::run_id("run_id", run_id));
        }
        match checked {
            Ok(()) => self.step(namespace, workflow_id, selector, input).left_future(),
            Err(error) => std::future::ready(Err(error)).right_future(),
        }
    }

    /// A step on the run that `execution` names.
    pub fn on_run<T: Send>(
        self: &Arc<Self>,
        namespace: NamespaceKey,
        execution: &WorkflowExecution,
        input: impl FnOnce(&mut Run, &Context) -> Result<T> + Send,
    ) -> impl Future<Output = Result<T>> + Send {
        let WorkflowExecution { workflow_id, run_id } = execution;
        self.on_execution(namespace, workflow_id, Selector::run(run_id), move |tx| {
            input(tx.execution.found().ok_or_else(|| run_not_found(workflow_id, run_id))?, &tx.cx)
        })
    }

    /// As [`Self::on_run`], for a request that must take effect once. `method` keeps its id apart from others.
    pub async fn on_run_once(
        self: &Arc<Self>,
        namespace: NamespaceKey,
        execution: &WorkflowExecution,
        (method, request_id): (&str, &str),
        input: impl FnOnce(&mut Run, &Context) -> Result<()> + Send,
    ) -> Result<()> {
        let WorkflowExecution { workflow_id, run_id } = execution;
        let once = Once::new(method, request_id, run_id);
        let step = self.on_execution(namespace, workflow_id, once.selector(), |tx| {
            let result = once.apply(tx.execution, |run| input(run, &tx.cx));
            result.unwrap_or_else(|| Err(run_not_found(workflow_id, run_id)))
        });
        step.await
    }

    pub async fn start(
        self: &Arc<Self>,
        namespace: NamespaceKey,
        mut request: StartWorkflowExecutionRequest,
    ) -> Result<(Started, Option<Spliced<PollWorkflowTaskQueueResponse>>)> {
        let (workflow_id, selector) =
            (request.workflow_id.clone(), Selector::Start(request.request_id.clone()));
        self.approve_callbacks(&request)?;
        let is_eager = request.request_eager_execution;
        let start = self.on_execution(namespace, &workflow_id, selector, |tx| {
            if is_eager {
                self.vet_eager_start(tx, &mut request)?;
            }
            let started = tx.execution.start(&tx.cx, request)?;
            let run = member(tx.execution, &started.run_id).filter(|_| is_eager && started.is_own);
            Ok((
                run.and_then(|run| run.started_eager_task()).map(|started_task| self.hand_over(started_task)),
                started,
            ))
        });
        Ok(match start.await? {
            (Some(task), started) => (started, Some(task.complete(self.shared()).await?)),
            (None, started) => (started, None),
        })
    }
}

/// In Temporal's words. The TypeScript SDK's `waitOnNamespace` waits for the run id in them.
fn run_not_found(workflow_id: &str, run_id: &str) -> Error {
    Error::NotFound(match run_id {
        "" => format!("workflow not found for ID: {workflow_id}"),
        _ => format!("workflow execution not found for workflow ID {workflow_id:?} and run ID {run_id:?}"),
    })
}

/// The run with this id, if the step can see it.
fn member<'a>(execution: &'a mut Execution<Run>, run_id: &str) -> Option<&'a mut Run> {
    execution.members().find(|run| run.run_id() == run_id)
}
