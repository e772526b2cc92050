//! The service that hosts standalone activities.

use std::sync::Arc;

use outlast_core::deployment::Crew;
use outlast_core::standalone::Standalone;
use outlast_core::{Alias, Context, Error, Machine, NamespaceKey, Result, Task, validate};
use outlast_matching::Until;
use outlast_proto::api::*;
use prost::Message;

use crate::host::{Host, Service, Shared, Turn};
use crate::workflows::{Employer, Relayed, require_crew};
use crate::{Delivery, Workflows};

pub struct Standalones {
    host: Host<Self>,
    /// Deals with the task queues for both.
    workflows: Arc<Workflows>,
}

impl Service for Standalones {
    type Machine = Standalone;
    type Live = ();

    fn host(&self) -> &Host<Self> {
        &self.host
    }

    fn wake(self: &Arc<Self>, turn: &mut Turn<Self>) {
        turn.family.found().into_iter().for_each(|activity| activity.wake(&turn.cx));
    }

    /// Starts the attempt that the step has made ready, if a poller waits for it.
    fn conclude(self: &Arc<Self>, turn: &mut Turn<Self>) {
        if let Some(activity) = turn.family.newest()
            && let Some(task) = activity.new_task()
            && let Some(poller) = self.host.shared.matching.claim(&task)
        {
            let delivery = self.start_attempt(activity, &turn.cx, &poller.poll.identity);
            turn.after_commit(|| poller.deliver(delivery));
        }
    }
}

impl Employer for Standalones {
    fn start_queued(
        self: &Arc<Self>,
        turn: &mut Turn<Self>,
        task: &Task,
        identity: &str,
        crew: Crew,
    ) -> Result<Option<Delivery>> {
        let Some(activity) = turn.family.found() else { return Ok(None) };
        // A task whose time ran out a moment ago must not start.
        activity.wake(&turn.cx);
        let wanted = activity.steer(&turn.cx);
        if activity.task().as_ref() != Some(task) {
            return Ok(None);
        }
        require_crew(task, wanted, crew)?;
        Ok(Some(self.start_attempt(activity, &turn.cx, identity)))
    }
}

impl Standalones {
    pub(crate) fn new(shared: &Arc<Shared>, workflows: &Arc<Workflows>) -> Arc<Self> {
        let standalones = Host::install(shared, |host| Self { host, workflows: workflows.clone() });
        workflows.standalones.get_or_init(|| Arc::downgrade(&standalones));
        standalones
    }

    fn start_attempt(&self, activity: &mut Standalone, cx: &Context, identity: &str) -> Delivery {
        let (token, response) = activity.start_attempt(cx, identity);
        Delivery::relayed(&self.workflows, Relayed { token, response: response.encode_to_vec().into() })
    }

    /// A step on an activity id, which the caller has yet to be trusted with.
    async fn on_family<T: Send>(
        self: &Arc<Self>,
        namespace: NamespaceKey,
        id: &str,
        alias: Alias,
        input: impl FnOnce(&mut Turn<Self>) -> Result<T> + Send,
    ) -> Result<T> {
        validate::name(&self.host.shared.limits, "activity_id", id)?;
        if let Alias::Id(run_id) = &alias {
            validate::run_id("run_id", run_id)?;
        }
        self.step(namespace, id, alias, input).await
    }

    /// A step on one run of an activity id, or on its latest if `run_id` is empty.
    pub async fn on<T: Send>(
        self: &Arc<Self>,
        namespace: NamespaceKey,
        id: &str,
        run_id: &str,
        input: impl FnOnce(&mut Standalone, &Context) -> Result<T> + Send,
    ) -> Result<T> {
        self.on_family(namespace, id, Alias::run(run_id), |turn| input(turn.family.activity()?, &turn.cx))
            .await
    }

    pub async fn start(
        self: &Arc<Self>,
        namespace: NamespaceKey,
        request: StartActivityExecutionRequest,
    ) -> Result<StartActivityExecutionResponse> {
        let (id, alias) = (request.activity_id.clone(), Alias::Start(request.request_id.clone()));
        self.on_family(namespace, &id, alias, |turn| turn.family.start(&turn.cx, request)).await
    }

    /// Waits until `look` finds something. If `until` comes first, the answer is empty.
    pub async fn wait_for<T: Default + Send + 'static>(
        self: &Arc<Self>,
        namespace: NamespaceKey,
        id: &str,
        run_id: &str,
        until: Until,
        look: impl Fn(&Standalone) -> Result<Option<T>> + Send + 'static,
    ) -> Result<T> {
        let first_look = self.on_family(namespace, id, Alias::run(run_id), move |turn| {
            let activity = turn.family.activity()?;
            if let Some(found) = look(activity)? {
                return Ok(Ok(found));
            }
            if activity.outcome().is_some() {
                // A closed activity never changes, and a later run of its id must not answer for it.
                return turn.watch(|_| None).map(Err);
            }
            // An open activity stays the current one until it has been seen to close.
            let watch =
                turn.watch(move |family| match family.current.as_ref().filter(|it| !it.is_deleted()) {
                    Some(activity) => look(activity).transpose(),
                    None => Some(Err(Error::not_found("the activity has been deleted"))),
                });
            watch.map(Err)
        });
        match first_look.await? {
            Ok(found) => Ok(found),
            Err(watch) => watch.wait(&self.host.shared, &until).await?.unwrap_or_else(|| Ok(T::default())),
        }
    }
}
