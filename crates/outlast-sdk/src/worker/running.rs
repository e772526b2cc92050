//! A running worker: its polls, its limits and its shutdown.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{FutureExt, join_all};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::cache::Cache;
use super::{ActivityFn, Metrics, Settings, Worker};
use crate::activity::Shared;
use crate::client::{Code, rpc};
use crate::replay::{Threads, Workflows};
use crate::versioning::{Behavior, Version};
use crate::{Client, Error, ErrorKind, Result, TaskQueue, api, join, race};

/// How long each stage of shutdown may take, apart from the wait for running tasks.
const STAGE_GRACE: Duration = Duration::from_secs(2);

pub struct WorkerState {
    pub client: Client,
    pub queue: String,
    /// Its name is also the key by which the server knows this worker's polls.
    pub sticky_queue: api::TaskQueue,
    pub settings: Settings,
    pub workflows: Arc<Workflows>,
    pub activities: HashMap<&'static str, Arc<ActivityFn>>,
    pub shared: Arc<Shared>,
    version: Option<(Version, Behavior)>,
    behaviors: HashMap<&'static str, Behavior>,
    pub threads: Threads,
    pub cache: Cache,
    pub counts: parking_lot::Mutex<Metrics>,
    pub workflow_slots: Arc<Semaphore>,
    pub activity_slots: Arc<Semaphore>,
    pub local_activity_slots: Arc<Semaphore>,
    pub tasks: TaskTracker,
    /// The three stages of shutdown: take no new tasks, ask activities to stop, drop what is left.
    pub draining: CancellationToken,
    pub stopping: CancellationToken,
    pub killed: CancellationToken,
}

impl WorkerState {
    pub fn new(worker: Worker) -> Arc<Self> {
        let Worker {
            queue: TaskQueue { client, name },
            settings,
            workflows,
            activities,
            shared,
            version,
            behaviors,
        } = worker;
        let slots = |count: usize| Arc::new(Semaphore::new(count.min(Semaphore::MAX_PERMITS)));
        Arc::new(Self {
            sticky_queue: api::TaskQueue {
                name: uuid::Uuid::new_v4().to_string(),
                kind: api::TaskQueueKind::Sticky.into(),
                normal_name: name.clone(),
            },
            client,
            queue: name,
            workflows: Arc::new(workflows),
            activities,
            shared: Arc::new(shared),
            version,
            behaviors,
            threads: Threads::new(settings.workflow_threads, settings.blocking_limit),
            cache: Cache::new(settings.cached_workflows_max),
            workflow_slots: slots(settings.workflow_tasks_max),
            activity_slots: slots(settings.activities_max),
            local_activity_slots: slots(settings.activities_max),
            settings,
            counts: Default::default(),
            tasks: TaskTracker::new(),
            draining: CancellationToken::new(),
            stopping: CancellationToken::new(),
            killed: CancellationToken::new(),
        })
    }

    pub async fn work(self: Arc<Self>) -> Result<()> {
        let Some(checked) = self.draining.run_until_cancelled(self.check()).await else { return Ok(()) };
        let server_ends_polls =
            checked.inspect_err(|error| tracing::error!(%error, self.queue, "the worker cannot run"))?;
        let announcement = async {
            self.draining.cancelled().await;
            let _ = timeout(STAGE_GRACE, self.announce_shutdown()).await;
        };
        // A poll that is dropped may have been given a task, which then waits out its timeout.
        let polls_given_up = async {
            self.draining.cancelled().await;
            sleep(if server_ends_polls { STAGE_GRACE } else { Duration::ZERO }).await;
        };
        join(race(self.poll_all(), polls_given_up), announcement).await;
        self.tasks.close();
        let _ = timeout(self.settings.shutdown_grace, self.tasks.wait()).await;
        self.stopping.cancel();
        let _ = timeout(STAGE_GRACE, self.tasks.wait()).await;
        self.killed.cancel();
        self.cache.clear();
        Ok(())
    }

    pub fn deployment_options(&self) -> Option<api::WorkerDeploymentOptions> {
        let (version, _) = self.version.as_ref()?;
        Some(api::WorkerDeploymentOptions {
            deployment_name: version.deployment.clone(),
            build_id: version.build_id.clone(),
            worker_versioning_mode: api::WorkerVersioningMode::Versioned.into(),
        })
    }

    pub fn behavior(&self, workflow: &str) -> api::VersioningBehavior {
        match self.version.as_ref().map(|(_, default)| self.behaviors.get(workflow).unwrap_or(default)) {
            Some(Behavior::Pinned) => api::VersioningBehavior::Pinned,
            Some(Behavior::AutoUpgrade) => api::VersioningBehavior::AutoUpgrade,
            None => api::VersioningBehavior::Unspecified,
        }
    }

    pub fn spawn(&self, slot: OwnedSemaphorePermit, task: impl Future<Output = ()> + Send + 'static) {
        let task = self.killed.clone().run_until_cancelled_owned(Box::pin(task));
        self.tasks.spawn(task.map(|_| drop(slot)));
    }

    /// Refuses what will not mend itself. Returns whether the server ends a worker's polls when asked.
    async fn check(&self) -> Result<bool> {
        let Settings { workflow_tasks_max, activities_max, pollers, workflow_threads, .. } = self.settings;
        if workflow_tasks_max < 2 || [activities_max, pollers, workflow_threads].contains(&0) {
            return Err(Error::new(
                "a worker needs room for 2 workflow tasks, 1 activity, 1 poller and 1 thread",
            ));
        }
        if self.workflows.is_empty() && self.activities.is_empty() {
            return Err(Error::new("the worker has no workflows and no activities"));
        }
        match &self.version {
            Some((version, _)) => version.check()?,
            None if self.behaviors.is_empty() => {}
            None => {
                return Err(Error::new(
                    "a workflow has a versioning behavior, but the worker has no version",
                ));
            }
        }
        let request =
            api::DescribeNamespaceRequest { namespace: self.client.namespace().into(), ..Default::default() };
        match rpc!(self.client, describe_namespace, request).await {
            Ok(namespace) => {
                let capabilities = namespace.namespace_info.and_then(|info| info.capabilities);
                Ok(capabilities.is_some_and(|it| it.worker_poll_complete_on_shutdown))
            }
            Err(error) if matches!(error.kind(), ErrorKind::Rpc(Code::NotFound | Code::Unauthenticated)) => {
                Err(error)
            }
            Err(_) => Ok(false),
        }
    }

    async fn poll_all(self: &Arc<Self>) {
        let Settings { workflow_tasks_max, pollers, cached_workflows_max, .. } = self.settings;
        let mut workflow_queues = Vec::new();
        if !self.workflows.is_empty() {
            workflow_queues.extend(api::queue(&self.queue));
            if cached_workflows_max > 0 {
                workflow_queues.push(self.sticky_queue.clone());
            }
        }
        let mut loops = Vec::new();
        for queue in &workflow_queues {
            let poll = move |slot| self.poll_workflow(queue.clone(), slot);
            // An open poll holds a slot, so neither queue's pollers may be able to hold them all.
            let count = pollers.min(workflow_tasks_max / 2);
            loops.extend((0..count).map(|_| self.keep_polling(&self.workflow_slots, poll).boxed()));
        }
        if !self.activities.is_empty() {
            let poll = |slot| self.poll_activity(slot);
            loops.extend((0..pollers).map(|_| self.keep_polling(&self.activity_slots, poll).boxed()));
        }
        join_all(loops).await;
    }

    async fn keep_polling<Poll: Future<Output = Result<()>>>(
        &self,
        slots: &Arc<Semaphore>,
        poll: impl Fn(OwnedSemaphorePermit) -> Poll,
    ) {
        while let Some(Ok(slot)) = self.draining.run_until_cancelled(slots.clone().acquire_owned()).await {
            if let Err(error) = poll(slot).await {
                tracing::warn!(%error, self.queue, "a poll failed");
                self.counts.lock().poll_errors += 1;
                sleep(Duration::from_secs(1)).await;
            }
        }
    }

    /// Telling the server also spares each cached run the wait for the sticky timeout.
    async fn announce_shutdown(&self) {
        let request = api::ShutdownWorkerRequest {
            namespace: self.client.namespace().into(),
            identity: self.client.identity().into(),
            task_queue: self.queue.clone(),
            sticky_task_queue: self.sticky_queue.name.clone(),
            worker_instance_key: self.sticky_queue.name.clone(),
            ..Default::default()
        };
        if let Err(status) = self.client.service().shutdown_worker(request).await {
            tracing::debug!(%status, "the server was not told of the shutdown");
        }
    }
}
