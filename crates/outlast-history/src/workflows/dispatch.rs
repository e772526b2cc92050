//! Getting tasks to pollers: in the commit that makes them if a poller waits, or else from the backlog.

use std::sync::{Arc, Weak};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use outlast_cluster::LinkError;
use outlast_core::deployment::VersionId;
use outlast_core::run::{Run, StartedActivity, StartedWorkflowTask};
use outlast_core::{Context, Error, Kind, QueueId, Result, Role, Selector, Task, TaskRef, validate};
use outlast_matching::{Owner, Poller};
use outlast_proto::Spliced;
use outlast_proto::api::*;
use outlast_proto::token::{PageToken, TaskToken};
use prost::Message;
use tokio::time::Instant;

use super::Workflows;
use super::query::HeldQueries;
use super::remote::{RemoteTask, Requeue, StartTask, StartTaskReply};
use crate::Standalones;
use crate::host::{STICKY_SILENCE, Service, Shared, Transaction, pause_after};

pub(super) const PAGE_BYTES: usize = 1 << 20;

/// A service whose entities have tasks for workers.
pub trait TaskOwner: Service {
    /// Starts a task of the found entity. Gives nothing if it is no longer there.
    fn start_queued(
        self: &Arc<Self>,
        tx: &mut Transaction<Self>,
        task: &Task,
        identity: &str,
        version_id: VersionId,
    ) -> Result<Option<Dispatch>>;
}

/// The two differ while a queue and a task's owner have yet to hear of the same routing.
pub fn require_version_id(task: &Task, wanted: VersionId, offered: VersionId) -> Result<()> {
    if wanted == offered { Ok(()) } else { Err(Error::NotOwner(task.queue.shard())) }
}

pub enum Dispatch {
    Workflow(Box<StartedTask<StartedWorkflowTask>>),
    Activity(Box<StartedTask<StartedActivity>>),
    /// Encoded already, as is any from another node.
    RemoteTask(Box<StartedTask<RemoteTask>>),
}

impl Dispatch {
    pub(crate) fn remote(workflows: &Arc<Workflows>, started: RemoteTask) -> Self {
        let recall = Recall(Some((workflows.clone(), started.token.clone())));
        Self::RemoteTask(StartedTask { recall, started }.into())
    }

    /// The response to its poll.
    pub(super) async fn encode(self, shared: &Shared) -> Result<Bytes> {
        Ok(match self {
            // Boxed, or every open poll would have room for them.
            Self::Workflow(task) => Box::pin(task.complete(shared)).await?.encode().into(),
            Self::Activity(task) => Box::pin(task.complete(shared)).await?.encode_to_vec().into(),
            Self::RemoteTask(mut task) => {
                task.recall.0 = None;
                task.started.response
            }
        })
    }

    pub(super) async fn relay(self, shared: &Shared) -> Result<RemoteTask> {
        let token = match &self {
            Self::Workflow(task) => task.started.token.clone(),
            Self::Activity(task) => task.started.token.clone(),
            Self::RemoteTask(task) => task.started.token.clone(),
        };
        Ok(RemoteTask { token, response: self.encode(shared).await? })
    }
}

/// A started task on its way to a worker. If it is dropped on the way, its run takes it back.
pub struct StartedTask<O> {
    started: O,
    recall: Recall,
}

struct Recall(Option<(Arc<Workflows>, TaskToken)>);

impl Recall {
    /// Its task cannot be read. Taken back at once, it would stay at the head of its queue.
    fn put_off(&mut self, error: &Error) {
        let Some((workflows, token)) = self.0.take().filter(|_| !matches!(error, Error::NotFound(_))) else {
            return;
        };
        tracing::error!(id = ?token.workflow_id, %error, "cannot read a task");
        let (shared, pause) = (workflows.shared().clone(), pause_after(error));
        shared.spawn(async move {
            tokio::time::sleep(pause).await;
            drop(Recall(Some((workflows, token))));
        });
    }
}

impl Drop for Recall {
    fn drop(&mut self) {
        let Some((workflows, token)) = self.0.take() else { return };
        workflows.shared().clone().spawn(async move {
            // If this fails too, the task times out.
            _ = workflows.shared().cluster.ask(&workflows, &Requeue(token)).await;
        });
    }
}

impl StartedTask<StartedWorkflowTask> {
    pub(super) async fn complete(
        mut self,
        shared: &Shared,
    ) -> Result<Spliced<PollWorkflowTaskQueueResponse>> {
        let StartedWorkflowTask { token, mut response, history, unwritten } = self.started;
        let page = shared.read(&history, PAGE_BYTES).await.inspect_err(|error| self.recall.put_off(error))?;
        let end = history.cached.ids.end;
        let events = if page.ids.end < end {
            let token = PageToken {
                run_id: token.run_id,
                next_event_id: page.ids.end,
                end_event_id: Some(end),
                unwritten,
                archive_offset: 0,
            };
            response.next_page_token = token.encode_to_vec();
            page.bytes
        } else {
            join(page.bytes, &unwritten)
        };
        self.recall.0 = None;
        Ok(Spliced { message: response, history: Some(events) })
    }
}

pub(super) fn join(events: Bytes, more: &[u8]) -> Bytes {
    if more.is_empty() { events } else { [&events, more].concat().into() }
}

impl StartedTask<StartedActivity> {
    pub(super) async fn complete(mut self, shared: &Shared) -> Result<PollActivityTaskQueueResponse> {
        let scheduled =
            shared.read_event(&self.started.scheduled).await.and_then(|event| match event.attributes {
                Some(EventKind::ActivityTaskScheduledEventAttributes(scheduled)) => Ok(scheduled),
                _ => Err(Error::damaged("an activity has no Scheduled event")),
            });
        let scheduled = scheduled.inspect_err(|error| self.recall.put_off(error))?;
        self.recall.0 = None;
        Ok(PollActivityTaskQueueResponse {
            input: scheduled.input,
            header: scheduled.header,
            ..self.started.response
        })
    }
}

impl Workflows {
    pub(super) fn hand_over(
        self: &Arc<Self>,
        started: StartedWorkflowTask,
    ) -> StartedTask<StartedWorkflowTask> {
        StartedTask { recall: Recall(Some((self.clone(), started.token.clone()))), started }
    }

    pub(super) fn hand_over_activity(
        self: &Arc<Self>,
        started: StartedActivity,
    ) -> StartedTask<StartedActivity> {
        StartedTask { recall: Recall(Some((self.clone(), started.token.clone()))), started }
    }

    /// The run's running task, with the queries that wait for it.
    pub(super) fn hand_over_task(
        self: &Arc<Self>,
        run: &Run,
        queries: &HeldQueries,
        is_partial: bool,
    ) -> Option<StartedTask<StartedWorkflowTask>> {
        let mut started = run.started_task(is_partial)?;
        started.response.queries = queries.of(run);
        Some(self.hand_over(started))
    }

    fn start_for(
        self: &Arc<Self>,
        run: &mut Run,
        cx: &Context,
        queries: &HeldQueries,
        task: &Task,
        identity: &str,
    ) -> Dispatch {
        if task.queue.kind == TaskQueueType::Activity {
            return Dispatch::Activity(
                self.hand_over_activity(run.start_activity(cx, task.id, identity)).into(),
            );
        }
        let is_sticky = run.start_task(cx, identity);
        Dispatch::Workflow(self.hand_over_task(run, queries, is_sticky).expect("it has just started").into())
    }

    /// Starts each task that the step has made ready, if a poller waits for it.
    pub(super) fn dispatch(self: &Arc<Self>, tx: &mut Transaction<Self>) {
        let matching = &self.shared().matching;
        let Some(run) = tx.execution.newest().filter(|run| run.is_open()) else { return };
        let (_, mut ready) = run.backlog_changes();
        if let Some(first) = ready.first()
            && run.awaited_sticky_queue().as_ref() == Some(&first.queue)
            // A queue on another node says so when it hears of the task.
            && self.shared().cluster.holds(first.queue.shard())
            && !matching.was_polled_within(&first.queue, STICKY_SILENCE)
        {
            run.skip_sticky_queue(&tx.cx);
            (_, ready) = run.backlog_changes();
        }
        let claimed = ready.iter().filter_map(|task| Some((task, matching.claim(task)?)));
        let dispatches: Vec<_> = claimed
            .map(|(task, poller)| (self.start_for(run, &tx.cx, tx.live, task, &poller.poll.identity), poller))
            .collect();
        if !dispatches.is_empty() {
            tx.after_commit(|| {
                dispatches.into_iter().for_each(|(dispatch, poller)| poller.deliver(dispatch))
            });
        }
    }

    /// Starts those of the activities `ids` that their queues let the worker have at once.
    pub(super) fn start_eagerly(
        self: &Arc<Self>,
        tx: &mut Transaction<Self>,
        ids: &[i64],
        identity: &str,
    ) -> Vec<StartedTask<StartedActivity>> {
        let Some(run) = tx.execution.found().filter(|_| !ids.is_empty()) else { return Vec::new() };
        let (_, ready) = run.backlog_changes();
        let wanted = ready.iter().filter(|task| ids.binary_search(&task.id).is_ok());
        let (activities, permits): (_, Vec<_>) = wanted
            .filter_map(|task| {
                let permit = self.shared().matching.permit_eager(task)?;
                Some((self.hand_over_activity(run.start_activity(&tx.cx, task.id, identity)), permit))
            })
            .unzip();
        tx.after_commit(|| drop(permits));
        activities
    }

    /// Makes an eager start an ordinary one, unless its queue lets it begin at once.
    pub(super) fn vet_eager_start(
        &self,
        tx: &mut Transaction<Self>,
        request: &mut StartWorkflowExecutionRequest,
    ) -> Result<()> {
        validate::task_queue(&tx.cx.limits, &mut request.task_queue)?;
        validate::priority(request.priority.as_ref())?;
        let name = request.task_queue.clone().unwrap_or_default().name;
        let queue = QueueId { namespace: tx.entity_id.namespace, kind: TaskQueueType::Workflow, name };
        let priority = request.priority.clone().unwrap_or_default();
        let takes_permit = !priority.fairness_key.is_empty();
        let first_task = Task { queue, priority, ready_at: tx.cx.now, id: 0, takes_permit };
        let permit = self.shared().matching.permit_eager(&first_task);
        request.request_eager_execution = permit.is_some();
        tx.after_commit(|| drop(permit));
        Ok(())
    }

    pub(super) fn standalones(&self) -> Result<Arc<Standalones>> {
        let standalones = self.standalones.get().and_then(Weak::upgrade);
        standalones.ok_or_else(|| Error::Unavailable("standalone activities are not served".into()))
    }

    async fn start_here(self: &Arc<Self>, task_ref: &TaskRef, poller: Poller<Dispatch>) -> Result<()> {
        match task_ref.task.owner_kind() {
            Kind::ACTIVITY => Box::pin(start_on(&self.standalones()?, task_ref, poller)).await,
            _ => start_on(self, task_ref, poller).await,
        }
    }

    /// One attempt, so that a node that is away holds up no poller.
    async fn start_remote(self: &Arc<Self>, task_ref: &TaskRef, poller: Poller<Dispatch>) -> Result<()> {
        let (shared, shard) = (self.shared(), Role::History.shard_of(&task_ref.owner_name));
        let (identity, fencing_token) = (poller.poll.identity.clone(), shared.fencing_token());
        let request = StartTask {
            task_ref: task_ref.clone().into(),
            identity,
            fencing_token,
            version_id: poller.version_id.0,
        };
        let started = match shared.cluster.owner(shard) {
            Some(node) => shared.cluster.ask_node(node, &request).await,
            None => Err(LinkError::NotSent(String::new())),
        };
        if let Err(LinkError::Unanswered(_)) = started {
            shared.fences.raise();
        }
        if let Ok(StartTaskReply { task: Some(task) }) = started {
            poller.deliver(Dispatch::remote(self, task));
            return Ok(());
        }
        shared.matching.put_back_poller(poller);
        started.map(drop).map_err(|_| Error::NotOwner(shard))
    }
}

impl TaskOwner for Workflows {
    fn start_queued(
        self: &Arc<Self>,
        tx: &mut Transaction<Self>,
        task: &Task,
        identity: &str,
        version_id: VersionId,
    ) -> Result<Option<Dispatch>> {
        let Some(run) = tx.execution.found() else { return Ok(None) };
        // A task whose time ran out a moment ago must not start.
        run.wake(&tx.cx);
        let wanted = run.reroute_task(&tx.cx, task.id);
        if !run.has_queued(task) {
            return Ok(None);
        }
        require_version_id(task, wanted, version_id)?;
        Ok(Some(self.start_for(run, &tx.cx, tx.live, task, identity)))
    }
}

async fn start_on(owner: &Arc<impl TaskOwner>, task_ref: &TaskRef, poller: Poller<Dispatch>) -> Result<()> {
    let step = owner.step(
        task_ref.task.queue.namespace,
        &task_ref.owner_name,
        Selector::RowId(task_ref.owner),
        |tx| {
            if let Some(dispatch) =
                owner.start_queued(tx, &task_ref.task, &poller.poll.identity, poller.version_id)?
            {
                tx.after_commit(|| poller.deliver(dispatch));
            } else {
                let (matching, task_ref) = (owner.host().shared.matching.clone(), task_ref.clone());
                tx.after_commit(move || {
                    matching.retire(&task_ref);
                    matching.put_back_poller(poller);
                });
            }
            Ok(())
        },
    );
    step.await
}

#[async_trait]
impl Owner<Dispatch> for Workflows {
    fn start(self: Arc<Self>, task_ref: TaskRef, poller: Poller<Dispatch>) {
        self.shared().clone().spawn(async move {
            let (age, began_at) = (self.shared().world.now() - task_ref.task.ready_at, Instant::now());
            let started = match self.shared().cluster.owns(Role::History.shard_of(&task_ref.owner_name)) {
                true => self.start_here(&task_ref, poller).await,
                false => Box::pin(self.start_remote(&task_ref, poller)).await,
            };
            let Err(error) = started else {
                return self.shared().lag.note_start(task_ref.task.queue.namespace, age, began_at);
            };
            if !matches!(error, Error::NotOwner(_) | Error::NamespaceNotActive(_)) {
                tracing::error!(id = ?task_ref.owner_name, %error, "cannot start a task");
            }
            tokio::time::sleep(pause_after(&error)).await;
            self.shared().matching.offer(task_ref);
        });
    }

    fn on_sticky_worker_unavailable(self: Arc<Self>, TaskRef { task, owner, owner_name }: TaskRef) {
        self.shared().clone().spawn(async move {
            let skip = self.step(task.queue.namespace, &owner_name, Selector::RowId(owner), |tx| {
                let run = tx.execution.found().filter(|run| run.has_queued(&task));
                run.filter(|run| run.awaited_sticky_queue().is_some())
                    .into_iter()
                    .for_each(|run| run.skip_sticky_queue(&tx.cx));
                Ok(())
            });
            // If this fails, the task moves when its time on the sticky queue is up.
            _ = skip.await;
        });
    }

    fn reroute(self: Arc<Self>, queue: QueueId) {
        self.reroute_backlog(queue);
    }

    async fn fence_starts(&self) {
        self.shared().fence_starts().await;
    }

    fn spawn(&self, work: BoxFuture<'static, ()>) {
        self.shared().spawn(work);
    }
}
