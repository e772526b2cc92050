//! Calls from a workflow to activities and to other workflows.

use std::borrow::Borrow;
use std::marker::PhantomData;
use std::panic::Location;
use std::pin::Pin;
use std::task::Poll;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use tokio_util::sync::CancellationToken;

use super::Context;
use crate::api::{self, CommandAttributes, ParentClosePolicy, Payloads};
use crate::client::start_options;
use crate::data::Converter;
use crate::replay::ledger::{LocalRequest, OpKind};
use crate::replay::scope::{self, Pending};
use crate::replay::{Site, or_fault};
use crate::{ActivityContext, Data, Definition, Result, Retry, Signal};

impl Context {
    /// Runs an activity on some worker, retrying until it succeeds. Unless a timeout says otherwise, an
    /// attempt may take as long as it needs, and is retried soon after its worker dies.
    ///
    /// If the workflow is cancelled, this passes the request on and still waits for the activity to
    /// end, so that a compensation cannot overtake it.
    #[track_caller]
    pub fn activity<I: Data, O: Data>(
        self,
        activity: impl Definition<ActivityContext, I, O>,
        input: impl Borrow<I>,
    ) -> ActivityCall<O> {
        let request = api::ScheduleActivityTaskCommandAttributes {
            activity_type: Some(activity.name().into()),
            input: arguments(input.borrow()),
            ..Default::default()
        };
        ActivityCall { request, site: Location::caller(), running: None }
    }

    /// Runs a short activity on this worker, and records only its outcome. That saves two trips to
    /// the server, but the activity runs again if the worker dies before the workflow task ends.
    #[track_caller]
    pub fn local_activity<I: Data, O: Data>(
        self,
        activity: impl Definition<ActivityContext, I, O>,
        input: impl Borrow<I>,
    ) -> LocalActivityCall<O> {
        let request = LocalRequest {
            name: activity.name(),
            input: arguments(input.borrow()),
            start_to_close: Duration::MAX,
            ..Default::default()
        };
        LocalActivityCall { request, site: Location::caller(), running: None }
    }

    /// Runs another workflow as a child of this one.
    #[track_caller]
    pub fn child<I: Data, O: Data>(
        self,
        workflow: impl Definition<Self, I, O>,
        input: impl Borrow<I>,
    ) -> ChildCall<O> {
        let request = api::StartChildWorkflowExecutionCommandAttributes {
            workflow_type: Some(workflow.name().into()),
            input: arguments(input.borrow()),
            ..Default::default()
        };
        ChildCall { request, site: Location::caller(), running: None }
    }

    /// Any workflow in the namespace, to signal or cancel.
    pub fn external(self, workflow_id: impl Into<String>) -> External {
        External { workflow_id: workflow_id.into(), child_workflow_only: false }
    }
}

#[track_caller]
fn arguments<I: Data>(input: &I) -> Option<Payloads> {
    or_fault(scope::converter().arguments(input), Location::caller())
}

async fn result<O: Data>(pending: Result<Pending>, site: Site) -> Result<O> {
    let payloads = pending?.outcome().await?;
    Ok(or_fault(scope::converter().decode(payloads), site))
}

macro_rules! calls {
    ($($(#[$doc:meta])* $name:ident($request:ty) begins with $begin:ident;)+) => {$(
        $(#[$doc])*
        #[must_use = "nothing happens until this is awaited"]
        pub struct $name<O> {
            request: $request,
            site: Site,
            running: Option<LocalBoxFuture<'static, Result<O>>>,
        }

        impl<O: Data> Future for $name<O> {
            type Output = Result<O>;

            fn poll(self: Pin<&mut Self>, cx: &mut std::task::Context) -> Poll<Result<O>> {
                let Self { request, site, running } = self.get_mut();
                let begin = || result($begin(std::mem::take(request), site), site).boxed_local();
                running.get_or_insert_with(begin).poll_unpin(cx)
            }
        }
    )+};
}

calls! {
    /// An activity to configure and await. Dropping it asks the activity to stop, without waiting.
    ActivityCall(api::ScheduleActivityTaskCommandAttributes) begins with begin_activity;
    /// A local activity to configure and await. Dropping it, or cancelling the workflow, drops the attempt.
    LocalActivityCall(LocalRequest) begins with begin_local_activity;
    /// A child workflow to configure and await. Dropping it asks the child to stop, without waiting.
    ChildCall(api::StartChildWorkflowExecutionCommandAttributes) begins with begin_child;
}

fn begin_activity(mut request: api::ScheduleActivityTaskCommandAttributes, site: Site) -> Result<Pending> {
    Pending::begin(site, |scope, id| {
        request.activity_id = id.0.to_string();
        request.task_queue = request.task_queue.or_else(|| api::queue(&scope.info.task_queue));
        scope.ledger.issue(request, Some(id), site);
        OpKind::Activity
    })
}

fn begin_local_activity(request: LocalRequest, site: Site) -> Result<Pending> {
    Pending::begin(site, |scope, op| {
        let name = request.name;
        let unwanted = CancellationToken::new();
        let running = Some(unwanted.clone().drop_guard());
        scope.ledger.local_requests.push(LocalRequest { op, unwanted, ..request });
        OpKind::Local { name, running }
    })
}

fn begin_child(
    mut request: api::StartChildWorkflowExecutionCommandAttributes,
    site: Site,
) -> Result<Pending> {
    Pending::begin(site, |scope, id| {
        if request.workflow_id.is_empty() {
            request.workflow_id = format!("{}-{}", scope.info.run_id, id.0);
        }
        request.task_queue = request.task_queue.or_else(|| api::queue(&scope.info.task_queue));
        let workflow_id = request.workflow_id.clone();
        scope.ledger.issue(request, Some(id), site);
        OpKind::Child { workflow_id, started: false }
    })
}

impl<O> ActivityCall<O> {
    /// Limits each attempt. Without a heartbeat timeout, a dead worker then goes unnoticed for this long.
    pub fn start_to_close(mut self, limit: Duration) -> Self {
        self.request.start_to_close_timeout = api::duration(limit);
        self
    }

    /// Limits all attempts together, with the waits between them.
    pub fn schedule_to_close(mut self, limit: Duration) -> Self {
        self.request.schedule_to_close_timeout = api::duration(limit);
        self
    }

    /// Limits the wait for a worker. Passing it is not retried.
    pub fn schedule_to_start(mut self, limit: Duration) -> Self {
        self.request.schedule_to_start_timeout = api::duration(limit);
        self
    }

    /// Limits the silence between the heartbeats that the activity itself sends.
    pub fn heartbeat_timeout(mut self, limit: Duration) -> Self {
        self.request.heartbeat_timeout = api::duration(limit);
        self
    }

    /// Replaces the default policy.
    pub fn retry(mut self, retry: Retry) -> Self {
        self.request.retry_policy = retry.to_policy();
        self
    }

    /// Sends it to a queue other than the workflow's.
    pub fn task_queue(mut self, name: impl Into<String>) -> Self {
        self.request.task_queue = api::queue(name);
        self
    }
}

impl<O> LocalActivityCall<O> {
    /// Limits each attempt.
    pub fn start_to_close(mut self, limit: Duration) -> Self {
        self.request.start_to_close = limit;
        self
    }

    /// Limits all attempts together, on one worker.
    pub fn schedule_to_close(mut self, limit: Duration) -> Self {
        self.request.schedule_to_close = Some(limit);
        self
    }

    /// Replaces the default policy. The worker waits out the delays, so keep them short.
    pub fn retry(mut self, retry: Retry) -> Self {
        self.request.retry = retry;
        self
    }
}

impl<O> ChildCall<O> {
    start_options!();

    /// Replaces the default id, which is unique to this call.
    pub fn id(mut self, workflow_id: impl Into<String>) -> Self {
        self.request.workflow_id = workflow_id.into();
        self
    }

    /// Sends it to a queue other than the parent's.
    pub fn task_queue(mut self, name: impl Into<String>) -> Self {
        self.request.task_queue = api::queue(name);
        self
    }

    /// What happens to the child when the parent's run ends. By default it is terminated.
    pub fn on_parent_close(mut self, policy: ParentClosePolicy) -> Self {
        self.request.set_parent_close_policy(policy);
        self
    }

    /// Waits only until the child has started. Dropping the handle then leaves it running.
    pub async fn start(self) -> Result<Child<O>> {
        assert!(self.running.is_none(), "the child was already awaited");
        let mut pending = begin_child(self.request, self.site)?;
        let started = pending.until(|op| match (&op.kind, &op.outcome) {
            (OpKind::Child { workflow_id, started: true }, _) => Some(Ok(workflow_id.clone())),
            (_, Some(Err(error))) => Some(Err(error.clone())),
            _ => None,
        });
        let target = External { workflow_id: started.await?, child_workflow_only: true };
        pending.cancel_on_drop = false;
        Ok(Child { pending, target, output: PhantomData })
    }

    fn converter(&self) -> Converter {
        scope::converter()
    }

    /// Fails the workflow task, since only a change of code or keys can mend the error.
    fn or_fail<T>(&self, result: Result<T>) -> T {
        or_fault(result, self.site)
    }
}

/// A child workflow that has started.
pub struct Child<O> {
    pending: Pending,
    target: External,
    output: PhantomData<O>,
}

impl<O: Data> Child<O> {
    /// The child's workflow id.
    pub fn id(&self) -> &str {
        &self.target.workflow_id
    }

    /// Sends a signal, and waits until it is delivered.
    #[track_caller]
    pub fn signal<T: Data, V: Borrow<T>>(
        &self,
        signal: Signal<T>,
        value: V,
    ) -> impl Future<Output = Result<()>> + use<O, T, V> {
        self.target.signal(signal, value)
    }

    /// Asks the child to stop. Its result tells whether it did.
    #[track_caller]
    pub fn cancel(&self) {
        scope::change(|scope| scope.ledger.cancel(self.pending.id));
    }

    /// Waits for the child to end.
    #[track_caller]
    pub fn result(self) -> impl Future<Output = Result<O>> {
        result(Ok(self.pending), Location::caller())
    }
}

/// Another workflow, from [`Context::external`].
#[derive(Clone)]
pub struct External {
    workflow_id: String,
    child_workflow_only: bool,
}

impl External {
    /// Sends a signal, and waits until it is delivered. Once polled, it cannot be taken back.
    #[track_caller]
    pub fn signal<T: Data, V: Borrow<T>>(
        &self,
        signal: Signal<T>,
        value: V,
    ) -> impl Future<Output = Result<()>> + use<T, V> {
        let command = api::SignalExternalWorkflowExecutionCommandAttributes {
            execution: api::execution(&self.workflow_id, ""),
            signal_name: signal.name.into(),
            input: arguments(value.borrow()),
            child_workflow_only: self.child_workflow_only,
            ..Default::default()
        };
        send(command.into(), Location::caller())
    }

    /// Asks the workflow to stop, and waits until the request is delivered.
    #[track_caller]
    pub fn cancel(&self) -> impl Future<Output = Result<()>> + use<> {
        let workflow_id = self.workflow_id.clone();
        let command = api::RequestCancelExternalWorkflowExecutionCommandAttributes {
            workflow_id,
            ..Default::default()
        };
        send(command.into(), Location::caller())
    }
}

async fn send(command: CommandAttributes, site: Site) -> Result<()> {
    let pending = Pending::begin(site, |scope, id| {
        scope.ledger.issue(command, Some(id), site);
        OpKind::Message
    });
    pending?.outcome().await.map(drop)
}
