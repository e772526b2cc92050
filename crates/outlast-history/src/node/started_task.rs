//! A task that has been started, on its way to a worker. If it is dropped on the way, it is requeued.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use outlast_core::run::{StartedActivity, StartedWorkflowTask};
use outlast_core::{Error, Result};
use outlast_proto::api::PollWorkflowTaskQueueResponse;
use outlast_proto::token::{PageToken, TaskToken};
use outlast_proto::{ActivityInput, Spliced, SplicedActivity};
use prost::Message;

use super::histories::{Histories, PAGE_BYTES};
use crate::backoff::pause_after;
use crate::schema::EncodedTask;

/// What a poller is given.
pub enum Dispatch {
    Workflow(Box<StartedTask<StartedWorkflowTask>>),
    Activity(Box<StartedTask<StartedActivity>>),
    Encoded(Box<StartedTask<EncodedTask>>),
}

pub struct StartedTask<T> {
    task: T,
    guard: RequeueGuard,
}

/// Undoes, in the background, the start of a task that no worker got.
pub trait Requeuer: Send + Sync {
    fn requeue(self: Arc<Self>, token: TaskToken);

    fn requeue_after(self: Arc<Self>, pause: Duration, token: TaskToken);
}

pub trait HasToken {
    fn token(&self) -> &TaskToken;
}

impl HasToken for StartedWorkflowTask {
    fn token(&self) -> &TaskToken {
        &self.token
    }
}

impl HasToken for StartedActivity {
    fn token(&self) -> &TaskToken {
        &self.token
    }
}

impl HasToken for EncodedTask {
    fn token(&self) -> &TaskToken {
        &self.token
    }
}

impl Dispatch {
    pub(crate) async fn into_response(self, histories: &Histories) -> Result<Bytes> {
        Ok(match self {
            // These futures are boxed, or every open poll would have room for them.
            Self::Workflow(task) => Box::pin(task.into_response(histories)).await?.encode().into(),
            Self::Activity(task) => Box::pin(task.into_response(histories)).await?.encode().into(),
            Self::Encoded(mut task) => {
                task.guard.disarm();
                task.task.response
            }
        })
    }

    /// For a poller on another node, which is then the one to requeue the task.
    pub(crate) async fn into_encoded(self, histories: &Histories) -> Result<EncodedTask> {
        let token = match &self {
            Self::Workflow(started) => started.task.token.clone(),
            Self::Activity(started) => started.task.token.clone(),
            Self::Encoded(started) => started.task.token.clone(),
        };
        Ok(EncodedTask { token, response: self.into_response(histories).await? })
    }
}

impl<T: HasToken> StartedTask<T> {
    pub(crate) fn new(task: T, requeuer: Arc<dyn Requeuer>) -> Self {
        Self { guard: RequeueGuard(Some((requeuer, task.token().clone()))), task }
    }
}

impl StartedTask<StartedWorkflowTask> {
    /// Reads the first page of the task's history.
    pub(crate) async fn into_response(
        mut self,
        histories: &Histories,
    ) -> Result<Spliced<PollWorkflowTaskQueueResponse>> {
        let StartedWorkflowTask { token, mut response, history, unwritten } = self.task;
        let page = histories.read_page(&history, PAGE_BYTES).await;
        let mut page = page.inspect_err(|error| self.guard.on_unreadable(error))?;
        let end = history.cached.ids.end;
        if page.ids.end < end {
            let next_page = PageToken {
                run_id: token.run_id,
                next_event_id: page.ids.end.0,
                end_event_id: Some(end.0),
                unwritten,
                archive_offset: 0,
            };
            response.next_page_token = next_page.encode_to_vec();
        } else {
            page.pieces.push(unwritten);
        }
        self.guard.disarm();
        Ok(Spliced { message: response, history: Some(page.pieces) })
    }
}

impl StartedTask<StartedActivity> {
    /// Reads the activity's input, which only its Scheduled event has.
    pub(crate) async fn into_response(mut self, histories: &Histories) -> Result<SplicedActivity> {
        let input = histories.read(&self.task.scheduled, 0).await.and_then(|event| {
            ActivityInput::in_event(event.bytes)
                .ok_or_else(|| Error::damaged("an activity has no Scheduled event"))
        });
        let input = input.inspect_err(|error| self.guard.on_unreadable(error))?;
        self.guard.disarm();
        Ok(SplicedActivity { message: self.task.response, input })
    }
}

/// Requeues its task when it is dropped, unless it has been disarmed.
struct RequeueGuard(Option<(Arc<dyn Requeuer>, TaskToken)>);

impl RequeueGuard {
    fn disarm(&mut self) {
        self.0 = None;
    }

    /// Requeued at once, a task that cannot be read would stay at the head of its queue.
    fn on_unreadable(&mut self, error: &Error) {
        let Some((requeuer, token)) = self.0.take() else { return };
        let is_run_deleted = matches!(error, Error::NotFound(_));
        if !is_run_deleted {
            tracing::error!(id = ?token.workflow_id, %error, "cannot read a task");
            requeuer.requeue_after(pause_after(error), token);
        }
    }
}

impl Drop for RequeueGuard {
    fn drop(&mut self) {
        if let Some((requeuer, token)) = self.0.take() {
            requeuer.requeue(token);
        }
    }
}
