//! The service that hosts standalone activities.

use std::ops::ControlFlow;
use std::sync::Arc;

use outlast_core::deployment::VersionId;
use outlast_core::standalone::Standalone;
use outlast_core::{Context, Entity, Error, NamespaceKey, Result, RunId, Selector, Task, validate};
use outlast_matching::Until;
use outlast_proto::api::*;
use outlast_proto::token::TaskToken;
use prost::Message;

use crate::dispatch::{Dispatcher, TaskOwner, require_version_id};
use crate::host::{Host, Service, Transaction};
use crate::node::{Dispatch, Node};
use crate::schema::EncodedTask;

pub struct Standalones {
    host: Host<Self>,
    dispatcher: Arc<Dispatcher>,
}

impl Service for Standalones {
    type Entity = Standalone;
    type Live = ();

    fn host(&self) -> &Host<Self> {
        &self.host
    }

    fn wake(self: &Arc<Self>, tx: &mut Transaction<Self>) {
        if let Some(activity) = tx.execution.found() {
            activity.wake(&tx.cx);
        }
    }

    /// Starts the attempt that the step has made ready, if a poller waits for it.
    fn conclude(self: &Arc<Self>, tx: &mut Transaction<Self>) {
        if let Some(activity) = tx.execution.newest()
            && let Some(task) = activity.new_task()
            && let Some(poller) = self.dispatcher.claim_poller(&task)
        {
            let dispatch = self.start_attempt(activity, &tx.cx, &poller.poll.identity);
            tx.after_commit(|| poller.deliver(dispatch));
        }
    }
}

impl TaskOwner for Standalones {
    fn start_queued(
        &self,
        tx: &mut Transaction<Self>,
        task: &Task,
        identity: &str,
        version_id: VersionId,
    ) -> Result<Option<Dispatch>> {
        let Some(activity) = tx.execution.found() else { return Ok(None) };
        // A task whose time ran out a moment ago must not start.
        activity.wake(&tx.cx);
        let wanted = activity.reroute(&tx.cx);
        if activity.task().as_ref() != Some(task) {
            return Ok(None);
        }
        require_version_id(task, wanted, version_id)?;
        Ok(Some(self.start_attempt(activity, &tx.cx, identity)))
    }

    async fn requeue(self: &Arc<Self>, token: &TaskToken) -> Result<()> {
        let run_id = RunId(&token.run_id);
        let step = self.on(NamespaceKey(token.namespace), &token.workflow_id, run_id, |activity, cx| {
            activity.requeue(cx, token);
            Ok(())
        });
        step.await
    }

    fn reroute(activity: &mut Standalone, cx: &Context, _: &Task) {
        activity.reroute(cx);
    }
}

impl Standalones {
    pub(crate) fn new(node: &Arc<Node>, dispatcher: &Arc<Dispatcher>) -> Self {
        Self { host: Host::new(node), dispatcher: dispatcher.clone() }
    }

    fn start_attempt(&self, activity: &mut Standalone, cx: &Context, identity: &str) -> Dispatch {
        let (token, response) = activity.start_attempt(cx, identity);
        self.dispatcher.track_encoded(EncodedTask { token, response: response.encode_to_vec().into() })
    }

    /// A step on an activity id that comes from a caller, and so must be validated.
    async fn on_execution<T: Send>(
        self: &Arc<Self>,
        namespace: NamespaceKey,
        id: &str,
        selector: Selector,
        input: impl FnOnce(&mut Transaction<Self>) -> Result<T> + Send,
    ) -> Result<T> {
        validate::name(&self.node().limits, "activity_id", id)?;
        if let Selector::Id(run_id) = &selector {
            validate::run_id("run_id", run_id)?;
        }
        self.step(namespace, id, selector, input).await
    }

    /// A step on one run of an activity id, or on its latest for [`RunId::NONE`].
    pub async fn on<T: Send>(
        self: &Arc<Self>,
        namespace: NamespaceKey,
        id: &str,
        run_id: RunId<'_>,
        input: impl FnOnce(&mut Standalone, &Context) -> Result<T> + Send,
    ) -> Result<T> {
        self.on_execution(namespace, id, Selector::run(run_id), |tx| input(tx.execution.activity()?, &tx.cx))
            .await
    }

    pub async fn delete(
        self: &Arc<Self>,
        namespace: NamespaceKey,
        id: &str,
        run_id: RunId<'_>,
    ) -> Result<()> {
        let delete = self.on(namespace, id, run_id, |activity, cx| {
            activity.delete(cx);
            Ok(())
        });
        self.or_delete_damaged(delete.await, namespace, id, Selector::run(run_id)).await
    }

    pub async fn start(
        self: &Arc<Self>,
        namespace: NamespaceKey,
        request: StartActivityExecutionRequest,
    ) -> Result<StartActivityExecutionResponse> {
        let (id, selector) = (request.activity_id.clone(), Selector::Start(request.request_id.clone()));
        self.on_execution(namespace, &id, selector, |tx| tx.execution.start(&tx.cx, request)).await
    }

    /// Waits until `look` finds something. If `until` comes first, the answer is empty.
    pub async fn wait_for<T: Default + Send + 'static>(
        self: &Arc<Self>,
        namespace: NamespaceKey,
        id: &str,
        run_id: RunId<'_>,
        until: Until,
        look: impl Fn(&Standalone) -> Result<Option<T>> + Send + 'static,
    ) -> Result<T> {
        let first_look = self.on_execution(namespace, id, Selector::run(run_id), move |tx| {
            let activity = tx.execution.activity()?;
            if let Some(found) = look(activity)? {
                return Ok(ControlFlow::Break(found));
            }
            if activity.outcome().is_some() {
                // A closed activity never changes, and a later run of its id must not answer for it.
                return tx.watch(|_| None).map(ControlFlow::Continue);
            }
            // An open activity stays the current one until it has been seen to close.
            let watch =
                tx.watch(move |execution| match execution.current.as_deref().filter(|it| !it.is_deleted()) {
                    Some(activity) => look(activity).transpose(),
                    None => Some(Err(Error::not_found("the activity has been deleted"))),
                });
            watch.map(ControlFlow::Continue)
        });
        match first_look.await? {
            ControlFlow::Break(found) => Ok(found),
            ControlFlow::Continue(watch) => {
                watch.wait(self.node(), &until).await?.unwrap_or_else(|| Ok(T::default()))
            }
        }
    }
}
