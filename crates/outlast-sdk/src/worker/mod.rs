//! Polls a task queue, and runs the workflows and activities that it knows.
//!
//! A worker measures only durations on its own clock, and never compares its time with the server's.

mod activities;
mod cache;
mod keep_alive;
mod metrics;
mod running;
mod workflows;

use std::any::TypeId;
use std::collections::HashMap;
use std::num::NonZero;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, FutureExt};
use tokio::task::JoinHandle;
use tokio_util::sync::DropGuard;

pub use metrics::Metrics;
use running::WorkerState;

use crate::activity::Shared;
use crate::api::Payloads;
use crate::replay::{BLOCKING_LIMIT, Outcome, Workflows};
use crate::versioning::{Behavior, Version};
use crate::{ActivityContext, Context, Data, Definition, Replayer, Result, TaskQueue};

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
    version: Option<(Version, Behavior)>,
    behaviors: HashMap<&'static str, Behavior>,
}

impl Worker {
    pub(crate) fn new(queue: TaskQueue) -> Self {
        Self {
            queue,
            settings: Settings::default(),
            workflows: Workflows::default(),
            activities: HashMap::new(),
            shared: Shared::new(),
            version: None,
            behaviors: HashMap::new(),
        }
    }

    /// Replaces the default limits.
    pub fn settings(self, settings: Settings) -> Self {
        Self { settings, ..self }
    }

    /// Takes only the tasks that the server routes to `version`. See [`versioning`](crate::versioning).
    pub fn version(self, version: Version, default: Behavior) -> Self {
        Self { version: Some((version, default)), ..self }
    }

    /// Gives one workflow another behavior than the default of the worker's [version](Self::version).
    pub fn behavior<I, O>(mut self, workflow: impl Definition<Context, I, O>, behavior: Behavior) -> Self {
        self.behaviors.insert(workflow.name(), behavior);
        self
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
            let running = converter.decode(input).map(|input| function(ctx, input));
            async move {
                let output = running?.await?;
                converter.encode(&output)
            }
            .boxed()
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
        let state = WorkerState::new(self);
        let _drain = state.draining.clone().drop_guard();
        RunningWorker { task: tokio::spawn(state.clone().work()), state, _drain }
    }
}

/// A worker in the background. Dropping this begins a graceful shutdown.
#[must_use = "the worker stops when this is dropped"]
pub struct RunningWorker {
    state: Arc<WorkerState>,
    task: JoinHandle<Result<()>>,
    _drain: DropGuard,
}

impl RunningWorker {
    /// What the worker has done so far.
    pub fn metrics(&self) -> Metrics {
        Metrics { cached_workflows: self.state.cache.len() as u64, ..self.state.counts.lock().clone() }
    }

    /// Stops polling and lets running tasks finish. Activities still running after the
    /// [grace](Settings::shutdown_grace) are cancelled, to be retried on another worker.
    pub async fn shutdown(self) -> Result<()> {
        self.state.draining.cancel();
        self.task.await?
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
