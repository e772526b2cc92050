//! Getting tasks to pollers: in the commit that makes them if a poller waits, or else from the backlog.

use std::sync::{Arc, Weak};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use outlast_cluster::LinkError;
use outlast_core::deployment::Crew;
use outlast_core::run::{ActivityOffer, Run, TaskOffer};
use outlast_core::{Alias, Context, Error, Kind, QueueId, Result, Role, Task, Ticket, validate};
use outlast_matching::{Owner, Poller};
use outlast_proto::Spliced;
use outlast_proto::api::*;
use outlast_proto::token::{PageToken, TaskToken};
use prost::Message;
use tokio::time::Instant;

use super::Workflows;
use super::afar::{Relayed, StartTask, StartedTask, TakeBack};
use super::query::HeldQueries;
use crate::Standalones;
use crate::host::{STICKY_SILENCE, Service, Shared, Turn, pause_after};

pub(super) const PAGE_BYTES: usize = 1 << 20;

/// A service whose machines have tasks for workers.
pub trait Employer: Service {
    /// Starts a task of the found machine. Gives nothing if it is no longer there.
    fn start_queued(
        self: &Arc<Self>,
        turn: &mut Turn<Self>,
        task: &Task,
        identity: &str,
        crew: Crew,
    ) -> Result<Option<Delivery>>;
}

/// The two differ while a queue and a task's owner have yet to hear of the same routing.
pub fn require_crew(task: &Task, wanted: Crew, offered: Crew) -> Result<()> {
    if wanted == offered { Ok(()) } else { Err(Error::Elsewhere(task.queue.slot())) }
}

pub enum Delivery {
    Workflow(Box<Handover<TaskOffer>>),
    Activity(Box<Handover<ActivityOffer>>),
    /// Encoded already, as is any from another node.
    Relayed(Box<Handover<Relayed>>),
}

impl Delivery {
    pub(crate) fn relayed(workflows: &Arc<Workflows>, offer: Relayed) -> Self {
        let recall = Recall(Some((workflows.clone(), offer.token.clone())));
        Self::Relayed(Handover { recall, offer }.into())
    }

    /// The response to its poll.
    pub(super) async fn encode(self, shared: &Shared) -> Result<Bytes> {
        Ok(match self {
            // Boxed, or every open poll would have room for them.
            Self::Workflow(task) => Box::pin(task.complete(shared)).await?.encode().into(),
            Self::Activity(task) => Box::pin(task.complete(shared)).await?.encode_to_vec().into(),
            Self::Relayed(mut task) => {
                task.recall.0 = None;
                task.offer.response
            }
        })
    }

    pub(super) async fn relay(self, shared: &Shared) -> Result<Relayed> {
        let token = match &self {
            Self::Workflow(task) => task.offer.token.clone(),
            Self::Activity(task) => task.offer.token.clone(),
            Self::Relayed(task) => task.offer.token.clone(),
        };
        Ok(Relayed { token, response: self.encode(shared).await? })
    }
}

/// A started task on its way to a worker. If it is dropped on the way, its run takes it back.
pub struct Handover<O> {
    offer: O,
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
            _ = workflows.shared().cluster.ask(&workflows, &TakeBack(token)).await;
        });
    }
}

impl Handover<TaskOffer> {
    pub(super) async fn complete(
        mut self,
        shared: &Shared,
    ) -> Result<Spliced<PollWorkflowTaskQueueResponse>> {
        let TaskOffer { token, mut response, history, unwritten } = self.offer;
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

impl Handover<ActivityOffer> {
    pub(super) async fn complete(mut self, shared: &Shared) -> Result<PollActivityTaskQueueResponse> {
        let scheduled =
            shared.read_event(&self.offer.scheduled).await.and_then(|event| match event.attributes {
                Some(EventKind::ActivityTaskScheduledEventAttributes(scheduled)) => Ok(scheduled),
                _ => Err(Error::damaged("an activity has no Scheduled event")),
            });
        let scheduled = scheduled.inspect_err(|error| self.recall.put_off(error))?;
        self.recall.0 = None;
        Ok(PollActivityTaskQueueResponse {
            input: scheduled.input,
            header: scheduled.header,
            ..self.offer.response
        })
    }
}

impl Workflows {
    pub(super) fn hand_over(self: &Arc<Self>, offer: TaskOffer) -> Handover<TaskOffer> {
        Handover { recall: Recall(Some((self.clone(), offer.token.clone()))), offer }
    }

    pub(super) fn hand_over_activity(self: &Arc<Self>, offer: ActivityOffer) -> Handover<ActivityOffer> {
        Handover { recall: Recall(Some((self.clone(), offer.token.clone()))), offer }
    }

    /// The run's running task, with the queries that wait for it.
    pub(super) fn hand_over_task(
        self: &Arc<Self>,
        run: &Run,
        queries: &HeldQueries,
        is_partial: bool,
    ) -> Option<Handover<TaskOffer>> {
        let mut offer = run.offer_task(is_partial)?;
        offer.response.queries = queries.of(run);
        Some(self.hand_over(offer))
    }

    fn start_for(
        self: &Arc<Self>,
        run: &mut Run,
        cx: &Context,
        queries: &HeldQueries,
        task: &Task,
        identity: &str,
    ) -> Delivery {
        if task.queue.kind == TaskQueueType::Activity {
            return Delivery::Activity(
                self.hand_over_activity(run.start_activity(cx, task.id, identity)).into(),
            );
        }
        let is_sticky = run.start_task(cx, identity);
        Delivery::Workflow(self.hand_over_task(run, queries, is_sticky).expect("it has just started").into())
    }

    /// Starts each task that the step has made ready, if a poller waits for it.
    pub(super) fn dispatch(self: &Arc<Self>, turn: &mut Turn<Self>) {
        let matching = &self.shared().matching;
        let Some(run) = turn.family.newest().filter(|run| run.is_open()) else { return };
        let (_, mut ready) = run.backlog_changes();
        if let Some(first) = ready.first()
            && run.awaited_sticky_queue().as_ref() == Some(&first.queue)
            // A queue on another node says so when it hears of the task.
            && self.shared().cluster.holds(first.queue.slot())
            && !matching.was_polled_within(&first.queue, STICKY_SILENCE)
        {
            run.skip_sticky_queue(&turn.cx);
            (_, ready) = run.backlog_changes();
        }
        let claimed = ready.iter().filter_map(|task| Some((task, matching.claim(task)?)));
        let deliveries: Vec<_> = claimed
            .map(|(task, poller)| {
                (self.start_for(run, &turn.cx, turn.live, task, &poller.poll.identity), poller)
            })
            .collect();
        if !deliveries.is_empty() {
            turn.after_commit(|| {
                deliveries.into_iter().for_each(|(delivery, poller)| poller.deliver(delivery))
            });
        }
    }

    /// Starts those of the activities `ids` that their queues let the worker have at once.
    pub(super) fn start_eagerly(
        self: &Arc<Self>,
        turn: &mut Turn<Self>,
        ids: &[i64],
        identity: &str,
    ) -> Vec<Handover<ActivityOffer>> {
        let Some(run) = turn.family.found().filter(|_| !ids.is_empty()) else { return Vec::new() };
        let (_, ready) = run.backlog_changes();
        let wanted = ready.iter().filter(|task| ids.binary_search(&task.id).is_ok());
        let (activities, permits): (_, Vec<_>) = wanted
            .filter_map(|task| {
                let permit = self.shared().matching.permit_eager(task)?;
                Some((self.hand_over_activity(run.start_activity(&turn.cx, task.id, identity)), permit))
            })
            .unzip();
        turn.after_commit(|| drop(permits));
        activities
    }

    /// Makes an eager start an ordinary one, unless its queue lets it begin at once.
    pub(super) fn vet_eager_start(
        &self,
        turn: &mut Turn<Self>,
        request: &mut StartWorkflowExecutionRequest,
    ) -> Result<()> {
        validate::task_queue(&turn.cx.limits, &mut request.task_queue)?;
        validate::priority(request.priority.as_ref())?;
        let name = request.task_queue.clone().unwrap_or_default().name;
        let queue = QueueId { namespace: turn.address.namespace, kind: TaskQueueType::Workflow, name };
        let priority = request.priority.clone().unwrap_or_default();
        let takes_seat = !priority.fairness_key.is_empty();
        let first_task = Task { queue, priority, ready_at: turn.cx.now, id: 0, takes_seat };
        let permit = self.shared().matching.permit_eager(&first_task);
        request.request_eager_execution = permit.is_some();
        turn.after_commit(|| drop(permit));
        Ok(())
    }

    pub(super) fn standalones(&self) -> Result<Arc<Standalones>> {
        let standalones = self.standalones.get().and_then(Weak::upgrade);
        standalones.ok_or_else(|| Error::Unavailable("standalone activities are not served".into()))
    }

    async fn start_here(self: &Arc<Self>, ticket: &Ticket, poller: Poller<Delivery>) -> Result<()> {
        match ticket.task.owner_kind() {
            Kind::ACTIVITY => Box::pin(start_on(&self.standalones()?, ticket, poller)).await,
            _ => start_on(self, ticket, poller).await,
        }
    }

    /// One attempt, so that a node that is away holds up no poller.
    async fn start_afar(self: &Arc<Self>, ticket: &Ticket, poller: Poller<Delivery>) -> Result<()> {
        let (shared, slot) = (self.shared(), Role::History.slot_of(&ticket.owner_name));
        let (identity, warrant) = (poller.poll.identity.clone(), shared.warrant());
        let request = StartTask { ticket: ticket.clone().into(), identity, warrant, crew: poller.crew.0 };
        let started = match shared.cluster.owner(slot) {
            Some(node) => shared.cluster.ask_node(node, &request).await,
            None => Err(LinkError::NotSent(String::new())),
        };
        if let Err(LinkError::Unanswered(_)) = started {
            shared.fences.raise();
        }
        if let Ok(StartedTask { task: Some(task) }) = started {
            poller.deliver(Delivery::relayed(self, task));
            return Ok(());
        }
        shared.matching.put_back_poller(poller);
        started.map(drop).map_err(|_| Error::Elsewhere(slot))
    }
}

impl Employer for Workflows {
    fn start_queued(
        self: &Arc<Self>,
        turn: &mut Turn<Self>,
        task: &Task,
        identity: &str,
        crew: Crew,
    ) -> Result<Option<Delivery>> {
        let Some(run) = turn.family.found() else { return Ok(None) };
        // A task whose time ran out a moment ago must not start.
        run.wake(&turn.cx);
        let wanted = run.steer_task(&turn.cx, task.id);
        if !run.has_queued(task) {
            return Ok(None);
        }
        require_crew(task, wanted, crew)?;
        Ok(Some(self.start_for(run, &turn.cx, turn.live, task, identity)))
    }
}

async fn start_on(owner: &Arc<impl Employer>, ticket: &Ticket, poller: Poller<Delivery>) -> Result<()> {
    let step =
        owner.step(ticket.task.queue.namespace, &ticket.owner_name, Alias::Key(ticket.owner), |turn| {
            if let Some(delivery) =
                owner.start_queued(turn, &ticket.task, &poller.poll.identity, poller.crew)?
            {
                turn.after_commit(|| poller.deliver(delivery));
            } else {
                let (matching, ticket) = (owner.host().shared.matching.clone(), ticket.clone());
                turn.after_commit(move || {
                    matching.retire(&ticket);
                    matching.put_back_poller(poller);
                });
            }
            Ok(())
        });
    step.await
}

#[async_trait]
impl Owner<Delivery> for Workflows {
    fn start(self: Arc<Self>, ticket: Ticket, poller: Poller<Delivery>) {
        self.shared().clone().spawn(async move {
            let (age, began_at) = (self.shared().world.now() - ticket.task.ready_at, Instant::now());
            let started = match self.shared().cluster.owns(Role::History.slot_of(&ticket.owner_name)) {
                true => self.start_here(&ticket, poller).await,
                false => Box::pin(self.start_afar(&ticket, poller)).await,
            };
            let Err(error) = started else {
                return self.shared().lag.note_start(ticket.task.queue.namespace, age, began_at);
            };
            if !matches!(error, Error::Elsewhere(_) | Error::Resting(_)) {
                tracing::error!(id = ?ticket.owner_name, %error, "cannot start a task");
            }
            tokio::time::sleep(pause_after(&error)).await;
            self.shared().matching.offer(ticket);
        });
    }

    fn desert(self: Arc<Self>, Ticket { task, owner, owner_name }: Ticket) {
        self.shared().clone().spawn(async move {
            let skip = self.step(task.queue.namespace, &owner_name, Alias::Key(owner), |turn| {
                let run = turn.family.found().filter(|run| run.has_queued(&task));
                run.filter(|run| run.awaited_sticky_queue().is_some())
                    .into_iter()
                    .for_each(|run| run.skip_sticky_queue(&turn.cx));
                Ok(())
            });
            // If this fails, the task moves when its time on the sticky queue is up.
            _ = skip.await;
        });
    }

    fn steer(self: Arc<Self>, queue: QueueId) {
        self.steer_backlog(queue);
    }

    async fn fence_starts(&self) {
        self.shared().fence_starts().await;
    }

    fn spawn(&self, work: BoxFuture<'static, ()>) {
        self.shared().spawn(work);
    }
}
