//! The service that hosts runs. Its files follow what callers want of them.

mod afar;
mod answers;
mod budget;
mod check;
mod courier;
mod dispatch;
mod in_flight;
mod nexus;
mod query;
mod read;
mod relay;
mod reset;
mod reverse;
mod steer;
mod update;
mod worker;

use std::sync::{Arc, OnceLock, Weak};

pub use self::nexus::Outside;
pub(crate) use afar::Relayed;
pub use check::check;
pub use dispatch::Delivery;
pub(crate) use dispatch::{Employer, require_crew};
use futures_util::FutureExt;
use outlast_core::run::{Once, Run, Started};
use outlast_core::{Address, Alias, Context, Error, Family, Key, NamespaceKey, Result, validate};
use outlast_proto::Spliced;
use outlast_proto::api::*;
pub use read::{HistoryReader, place};
pub use relay::{Peers, RelayRequest, RelayResponse};
use tokio::sync::Semaphore;

use crate::host::{Courier, Host, Service, Shared, Turn};
use crate::{Schedules, Standalones};

pub struct Workflows {
    host: Host<Self>,
    /// Told when a workflow that one of them started has ended.
    pub(crate) schedules: OnceLock<Weak<Schedules>>,
    /// Their tasks share the queues.
    pub(crate) standalones: OnceLock<Weak<Standalones>>,
    enclosures: Semaphore,
    large_pages: budget::Budget,
    /// Apart from `large_pages`, so that a slow bucket holds up no read of the store.
    large_archived_pages: budget::Budget,
    /// Of the letters that are being sent again.
    retries: in_flight::InFlight,
    answers: answers::Answers<WorkflowQueryResult>,
    nexus: nexus::Nexus,
    relay: relay::Relay,
    steering: steer::Steering,
    resets: budget::Budget,
    archiver: OnceLock<Weak<dyn Archiver>>,
}

pub trait Archiver: Send + Sync {
    /// Sets about archiving the run. It is asked again, ever less often, until the run is told that it is done.
    fn archive(self: Arc<Self>, address: Address, key: Key);
}

impl Service for Workflows {
    type Machine = Run;
    type Live = query::HeldQueries;

    fn host(&self) -> &Host<Self> {
        &self.host
    }

    fn wake(self: &Arc<Self>, turn: &mut Turn<Self>) {
        let Some(run) = turn.family.found() else { return };
        run.wake(&turn.cx);
        if run.expire(&turn.cx)
            && let Some(archiver) = self.archiver.get().and_then(Weak::upgrade)
        {
            let (address, key) = (turn.address.clone(), run.key());
            turn.after_commit(move || archiver.archive(address, key));
        }
    }

    fn conclude(self: &Arc<Self>, turn: &mut Turn<Self>) {
        self.dispatch(turn);
        self.send_mail(turn);
        self.make_calls(turn);
        turn.live.release(turn.family);
    }

    fn vacated(&self) {
        self.answers.keep(|slot| self.shared().cluster.holds(slot));
        self.nexus.answers.keep(|slot| self.shared().cluster.holds(slot));
    }
}

impl Workflows {
    pub(crate) fn new(shared: &Arc<Shared>) -> Arc<Self> {
        let workflows = Host::install(shared, |host| Self {
            host,
            schedules: OnceLock::new(),
            standalones: OnceLock::new(),
            answers: Default::default(),
            enclosures: Semaphore::new(courier::ENCLOSURES_AT_ONCE),
            large_pages: budget::Budget::new(reverse::LARGE_PAGES_BYTES),
            large_archived_pages: budget::Budget::new(reverse::LARGE_PAGES_BYTES),
            retries: Default::default(),
            nexus: Default::default(),
            relay: Default::default(),
            steering: Default::default(),
            resets: budget::Budget::new(shared.limits.resets_bytes),
            archiver: OnceLock::new(),
        });
        afar::register(&workflows);
        nexus::register(&workflows);
        shared.cluster.register::<courier::Post>(&workflows);
        shared.cluster.register::<steer::Steer>(&workflows);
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
    pub fn on_family<T: Send>(
        self: &Arc<Self>,
        namespace: NamespaceKey,
        workflow_id: &str,
        alias: Alias,
        input: impl FnOnce(&mut Turn<Self>) -> Result<T> + Send,
    ) -> impl Future<Output = Result<T>> + Send {
        let mut checked = validate::name(&self.shared().limits, "workflow_id", workflow_id);
        if let Alias::Id(run_id) = &alias {
            checked = checked.and_then(|()| validate::run_id("run_id", run_id));
        }
        match checked {
            Ok(()) => self.step(namespace, workflow_id, alias, input).left_future(),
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
        self.on_family(namespace, workflow_id, Alias::run(run_id), move |turn| {
            input(turn.family.found().ok_or_else(|| run_not_found(workflow_id, run_id))?, &turn.cx)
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
        let step = self.on_family(namespace, workflow_id, once.alias(), |turn| {
            let result = once.apply(turn.family, |run| input(run, &turn.cx));
            result.unwrap_or_else(|| Err(run_not_found(workflow_id, run_id)))
        });
        step.await
    }

    pub async fn start(
        self: &Arc<Self>,
        namespace: NamespaceKey,
        mut request: StartWorkflowExecutionRequest,
    ) -> Result<(Started, Option<Spliced<PollWorkflowTaskQueueResponse>>)> {
        let (workflow_id, alias) = (request.workflow_id.clone(), Alias::Start(request.request_id.clone()));
        self.approve_callbacks(&request)?;
        let is_eager = request.request_eager_execution;
        let start = self.on_family(namespace, &workflow_id, alias, |turn| {
            if is_eager {
                self.vet_eager_start(turn, &mut request)?;
            }
            let started = turn.family.start(&turn.cx, request)?;
            let run = member(turn.family, &started.run_id).filter(|_| is_eager && started.is_own);
            Ok((run.and_then(|run| run.offer_eager_task()).map(|offer| self.hand_over(offer)), started))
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
fn member<'a>(family: &'a mut Family<Run>, run_id: &str) -> Option<&'a mut Run> {
    family.members().find(|run| run.run_id() == run_id)
}
