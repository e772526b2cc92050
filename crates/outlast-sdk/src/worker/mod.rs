//! Polls a task queue, and runs the workflows and activities that it knows.
//!
//! It measures only spans on its own clock, and never compares its time with the server's.

mod activities;
mod cache;
mod metrics;
mod workflows;

use std::any::TypeId;
use std::collections::HashMap;
use std::num::NonZero;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, FutureExt, try_join_all};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinHandle;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

pub use metrics::Metrics;

use crate::activity::Shared;
use crate::api::{self, Payloads};
use crate::client::{Code, rpc};
use crate::replay::{BLOCKING_LIMIT, Outcome, Threads, Workflows};
use crate::{
    ActivityContext, Client, Context, Data, Definition, Error, ErrorKind, Replayer, Result, TaskQueue,
};

/// How long activities get to confirm a stop before they are dropped.
const STOP_GRACE: Duration = Duration::from_secs(2);

type ActivityFn = dyn Fn(ActivityContext, Option<Payloads>) -> BoxFuture<'static, Outcome> + Send + Sync;

/// A worker's limits. The defaults grow with the number of cores.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Workflow tasks in progress at once; at least 2. The default is 32 for each core.
    pub workflow_tasks_max: usize,
    /// Activities in progress at once, and separately local activities. The default is 100 for each core.
    pub activities_max: usize,
    /// Open polls on each of the normal, sticky and activity queues. The default is 2 for each core, up to 16.
    pub pollers: usize,
    /// Runs kept in memory between tasks. With 0, every task replays. The default is 1,000 for each core.
    pub cached_workflows_max: usize,
    /// How long a task waits for the worker that has its run cached. The default is 5 s.
    pub sticky_timeout: Duration,
    /// Threads for workflow code. The default is one for each core.
    pub workflow_threads: usize,
    /// How long workflow code may run without waiting before its task fails. The default is 2 s.
    pub blocking_limit: Duration,
    /// How long running tasks get to finish at shutdown. The default is 20 s.
    pub shutdown_grace: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        Self {
            workflow_tasks_max: 32 * cores,
            activities_max: 100 * cores,
            pollers: (2 * cores).min(16),
            cached_workflows_max: 1000 * cores,
            sticky_timeout: Duration::from_secs(5),
            workflow_threads: cores,
            blocking_limit: BLOCKING_LIMIT,
            shutdown_grace: Duration::from_secs(20),
        }
    }
}

/// A worker that is being set up, from [`TaskQueue::worker`].
#[must_use = "nothing happens until `run` or `spawn`"]
pub struct Worker {
    queue: TaskQueue,
    settings: Settings,
    workflows: Workflows,
    activities: HashMap<&'static str, Arc<ActivityFn>>,
    shared: Shared,
}

impl Worker {
    pub(crate) fn new(queue: TaskQueue) -> Self {
        let (workflows, activities, shared) = Default::default();
        Self { queue, settings: Settings::default(), workflows, activities, shared }
    }

    /// Replaces the default limits.
    pub fn settings(self, settings: Settings) -> Self {
        Self { settings, ..self }
    }

    /// Adds a workflow under its function's name.
    ///
    /// # Panics
    /// If that name is taken.
    #[track_caller]
    pub fn workflow<I: Data, O: Data, Fut: Future<Output = Result<O>> + 'static>(
        self,
        function: impl Fn(Context, I) -> Fut + Copy + Send + Sync + 'static,
    ) -> Self {
        self.workflow_as(function, function)
    }

    /// Adds a function or a closure under the name and types of `definition`.
    ///
    /// # Panics
    /// If that name is taken.
    #[track_caller]
    pub fn workflow_as<I: Data, O: Data, Fut: Future<Output = Result<O>> + 'static>(
        mut self,
        definition: impl Definition<Context, I, O>,
        function: impl Fn(Context, I) -> Fut + Send + Sync + 'static,
    ) -> Self {
        self.workflows.add(definition.name(), function);
        self
    }

    /// Adds an activity under its function's name.
    ///
    /// # Panics
    /// If that name is taken.
    #[track_caller]
    pub fn activity<I: Data, O: Data, Fut: Future<Output = Result<O>> + Send + 'static>(
        self,
        function: impl Fn(ActivityContext, I) -> Fut + Copy + Send + Sync + 'static,
    ) -> Self {
        let name = function.name();
        assert!(!self.activities.contains_key(name), "two activities are named `{name}`");
        self.activity_as(function, function)
    }

    /// Adds a function or a closure under the name and types of `definition`, in place of any activity
    /// that had the name. Tests use it to stand in for the real thing:
    /// `.activity_as(charge, async |_, _| Err(Error::new("declined")))`.
    pub fn activity_as<I: Data, O: Data, Fut: Future<Output = Result<O>> + Send + 'static>(
        mut self,
        definition: impl Definition<ActivityContext, I, O>,
        function: impl Fn(ActivityContext, I) -> Fut + Send + Sync + 'static,
    ) -> Self {
        let run = move |ctx: ActivityContext, input| {
            let converter = ctx.converter.clone();
            let output = converter.decode(input).map(|input| function(ctx, input));
            async move { converter.encode(&output?.await?) }.boxed()
        };
        self.activities.insert(definition.name(), Arc::new(run));
        self
    }

    /// Gives activities a value, such as a connection pool, through [`ActivityContext::shared`].
    pub fn share<T: Send + Sync + 'static>(mut self, value: T) -> Self {
        self.shared.insert(TypeId::of::<T>(), Box::new(value));
        self
    }

    /// A replayer with this worker's workflows and codec.
    pub fn replayer(&self) -> Replayer {
        Replayer::with(self.workflows.clone(), self.queue.client.converter().clone())
    }

    /// Works until Ctrl-C or SIGTERM, then shuts down gracefully.
    pub async fn run(self) -> Result<()> {
        self.run_until(stop_signal()?).await
    }

    /// Works until `stop` is ready, then shuts down gracefully. Fails early if the server refuses the
    /// worker from the start, as when the namespace does not exist.
    pub async fn run_until(self, stop: impl Future) -> Result<()> {
        let mut running = self.spawn();
        tokio::select! {
            ended = &mut running.task => ended?,
            _ = stop => running.shutdown().await,
        }
    }

    /// Works in the background, on the current Tokio runtime.
    pub fn spawn(self) -> RunningWorker {
        let Self { queue: TaskQueue { client, name }, settings, workflows, activities, shared } = self;
        let slots = |count: usize| Arc::new(Semaphore::new(count.min(Semaphore::MAX_PERMITS)));
        let engine = Arc::new(Engine {
            sticky_queue: api::TaskQueue {
                name: format!("{}-{}", client.identity(), uuid::Uuid::new_v4()),
                kind: api::TaskQueueKind::Sticky.into(),
                normal_name: name.clone(),
            },
            client,
            queue: name,
            workflows: Arc::new(workflows),
            activities,
            shared: Arc::new(shared),
            threads: Threads::new(settings.workflow_threads, settings.blocking_limit),
            cache: cache::Cache::new(settings.cached_workflows_max),
            workflow_slots: slots(settings.workflow_tasks_max),
            activity_slots: slots(settings.activities_max),
            local_activity_slots: slots(settings.activities_max),
            settings,
            counts: Default::default(),
            tasks: TaskTracker::new(),
            draining: CancellationToken::new(),
            stopping: CancellationToken::new(),
            killed: CancellationToken::new(),
        });
        let _drain = engine.draining.clone().drop_guard();
        RunningWorker { task: tokio::spawn(engine.clone().work()), engine, _drain }
    }
}

/// A worker in the background. Dropping this begins a graceful shutdown.
#[must_use = "the worker stops when this is dropped"]
pub struct RunningWorker {
    engine: Arc<Engine>,
    task: JoinHandle<Result<()>>,
    _drain: DropGuard,
}

impl RunningWorker {
    /// What the worker has done so far.
    pub fn metrics(&self) -> Metrics {
        Metrics { cached_workflows: self.engine.cache.len() as u64, ..self.engine.counts.lock().clone() }
    }

    /// Stops polling and lets running tasks finish. Activities still running after the
    /// [grace](Settings::shutdown_grace) are cancelled, to be retried on another worker.
    pub async fn shutdown(self) -> Result<()> {
        self.engine.draining.cancel();
        self.task.await?
    }
}

struct Engine {
    client: Client,
    queue: String,
    sticky_queue: api::TaskQueue,
    settings: Settings,
    workflows: Arc<Workflows>,
    activities: HashMap<&'static str, Arc<ActivityFn>>,
    shared: Arc<Shared>,
    threads: Threads,
    cache: cache::Cache,
    counts: parking_lot::Mutex<Metrics>,
    workflow_slots: Arc<Semaphore>,
    activity_slots: Arc<Semaphore>,
    local_activity_slots: Arc<Semaphore>,
    tasks: TaskTracker,
    /// The three stages of shutdown: take no new tasks, ask activities to stop, drop what is left.
    draining: CancellationToken,
    stopping: CancellationToken,
    killed: CancellationToken,
}

impl Engine {
    async fn work(self: Arc<Self>) -> Result<()> {
        let polled = self.draining.run_until_cancelled(self.poll_all()).await.unwrap_or(Ok(()));
        if let Err(error) = &polled {
            tracing::error!(%error, queue = self.queue, "the worker cannot run");
        }
        self.draining.cancel();
        self.tasks.close();
        for (grace, next_stage) in
            [(self.settings.shutdown_grace, &self.stopping), (STOP_GRACE, &self.killed)]
        {
            let _ = tokio::time::timeout(grace, self.tasks.wait()).await;
            next_stage.cancel();
        }
        // This spares each cached run the wait for the sticky timeout.
        let request = api::ShutdownWorkerRequest {
            namespace: self.client.namespace().into(),
            sticky_task_queue: self.sticky_queue.name.clone(),
            identity: self.client.identity().into(),
            ..Default::default()
        };
        let _ = tokio::time::timeout(STOP_GRACE, self.client.service().shutdown_worker(request)).await;
        self.cache.clear();
        polled
    }

    async fn poll_all(self: &Arc<Self>) -> Result<()> {
        let Settings { workflow_tasks_max, activities_max, pollers, workflow_threads, .. } = self.settings;
        if workflow_tasks_max < 2 || [activities_max, pollers, workflow_threads].contains(&0) {
            return Err(Error::new(
                "a worker needs room for 2 workflow tasks, 1 activity, 1 poller and 1 thread",
            ));
        }
        if self.workflows.is_empty() && self.activities.is_empty() {
            return Err(Error::new("the worker has no workflows and no activities"));
        }
        self.check_namespace().await?;
        let mut loops = Vec::new();
        // An open poll holds a slot, so neither queue's pollers may be able to hold them all.
        for _ in 0..if self.workflows.is_empty() { 0 } else { pollers.min(workflow_tasks_max / 2) } {
            let sticky = (self.settings.cached_workflows_max > 0).then(|| self.sticky_queue.clone());
            for queue in [api::queue(&self.queue), sticky].into_iter().flatten() {
                loops.push(
                    self.poll_forever(&self.workflow_slots, move |slot| {
                        self.poll_workflow(queue.clone(), slot)
                    })
                    .boxed(),
                );
            }
        }
        for _ in 0..if self.activities.is_empty() { 0 } else { pollers } {
            loops.push(self.poll_forever(&self.activity_slots, |slot| self.poll_activity(slot)).boxed());
        }
        try_join_all(loops).await.map(drop)
    }

    /// A server that is away may come back, but a mistyped namespace or key will not mend itself.
    async fn check_namespace(&self) -> Result<()> {
        let request =
            api::DescribeNamespaceRequest { namespace: self.client.namespace().into(), ..Default::default() };
        match rpc!(self.client, describe_namespace, request).await {
            Err(error) if matches!(error.kind(), ErrorKind::Rpc(Code::NotFound | Code::Unauthenticated)) => {
                Err(error)
            }
            _ => Ok(()),
        }
    }

    async fn poll_forever<Poll: Future<Output = Result<()>>>(
        &self,
        slots: &Arc<Semaphore>,
        poll: impl Fn(OwnedSemaphorePermit) -> Poll,
    ) -> Result<()> {
        loop {
            if let Err(error) = poll(slots.clone().acquire_owned().await?).await {
                tracing::warn!(%error, queue = self.queue, "a poll failed");
                self.counts.lock().poll_errors += 1;
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }

    fn spawn(&self, slot: OwnedSemaphorePermit, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(self.killed.clone().run_until_cancelled_owned(Box::pin(task)).map(|_| drop(slot)));
    }
}

#[cfg(unix)]
fn stop_signal() -> Result<impl Future> {
    let mut terminate = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
    Ok(async move { drop(crate::race(tokio::signal::ctrl_c(), terminate.recv()).await) })
}

#[cfg(not(unix))]
fn stop_signal() -> Result<impl Future> {
    Ok(tokio::signal::ctrl_c())
}
