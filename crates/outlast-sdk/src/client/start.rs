//! Starting a workflow.

use std::borrow::Borrow;
use std::marker::PhantomData;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tonic::Status;

use super::{Client, Code, TaskQueue, WorkflowHandle, request_id, rpc};
use crate::api::{self, WorkflowIdConflictPolicy};
use crate::data::Converter;
use crate::versioning::Override;
use crate::{Context, Data, Definition, Error, ErrorKind, Result, Signal};

/// The builder methods that [`Start`] and `ChildCall` share. The type must have a field `request`, a method
/// `converter`, and a method `or_fail` that deals with a value which cannot be encoded.
macro_rules! start_options {
    () => {
        /// Limits the workflow with all its retries and continuations.
        pub fn execution_timeout(mut self, limit: Duration) -> Self {
            self.request.workflow_execution_timeout = api::duration(limit);
            self
        }

        /// Limits one run.
        pub fn run_timeout(mut self, limit: Duration) -> Self {
            self.request.workflow_run_timeout = api::duration(limit);
            self
        }

        /// How soon a workflow task moves on from a worker that died. The default is 10 s.
        pub fn task_timeout(mut self, limit: Duration) -> Self {
            self.request.workflow_task_timeout = api::duration(limit);
            self
        }

        /// Runs the whole workflow again if it fails. By default it does not.
        pub fn retry(mut self, retry: $crate::Retry) -> Self {
            self.request.retry_policy = retry.to_policy();
            self
        }

        /// Runs it again and again, at the times that five cron fields give in UTC.
        pub fn cron(mut self, expression: impl Into<String>) -> Self {
            self.request.cron_schedule = expression.into();
            self
        }

        /// Whether the id of a workflow that has ended may be used again. By default it may.
        pub fn if_ended(mut self, policy: api::WorkflowIdReusePolicy) -> Self {
            self.request.set_workflow_id_reuse_policy(policy);
            self
        }

        /// Adds a note that lists show but cannot filter by.
        pub fn memo(mut self, key: &str, value: impl serde::Serialize) -> Self {
            let value = $crate::data::attribute(value).and_then(|it| self.converter().apply_codec(it));
            let value = self.or_fail(value);
            self.request.memo.get_or_insert_default().fields.insert(key.into(), value);
            self
        }

        /// Adds a value that lists can filter by. The namespace must know `key`.
        pub fn search_attribute(mut self, key: &str, value: impl serde::Serialize) -> Self {
            let value = self.or_fail($crate::data::attribute(value));
            self.request.search_attributes.get_or_insert_default().indexed_fields.insert(key.into(), value);
            self
        }
    };
}
pub(crate) use start_options;

/// A workflow to configure and then await, which starts it.
#[must_use = "nothing happens until this is awaited"]
pub struct Start<O> {
    client: Client,
    request: api::StartWorkflowExecutionRequest,
    signal: Option<(&'static str, Option<api::Payloads>)>,
    is_once: bool,
    /// The first value that could not be encoded.
    error: Option<Error>,
    output: PhantomData<fn() -> O>,
}

impl TaskQueue {
    /// Starts a workflow. At most one with this `id` runs at a time, so let the id name the thing
    /// that it is about, such as `order-7`.
    pub fn start<I: Data, O: Data>(
        &self,
        workflow: impl Definition<Context, I, O>,
        id: impl Into<String>,
        input: impl Borrow<I>,
    ) -> Start<O> {
        let request = api::StartWorkflowExecutionRequest {
            namespace: self.client.namespace().into(),
            workflow_id: id.into(),
            workflow_type: Some(workflow.name().into()),
            task_queue: api::queue(&self.name),
            identity: self.client.identity().into(),
            request_id: request_id(),
            ..Default::default()
        };
        let client = self.client.clone();
        let output = PhantomData;
        let mut start = Start { client, request, signal: None, is_once: false, error: None, output };
        start.request.input = start.or_fail(self.client.converter().arguments(input.borrow()));
        start
    }
}

impl<O> Start<O> {
    start_options!();

    /// What to do if a workflow with this id is running. By default the start fails with
    /// `AlreadyExists`, unless it carries a signal.
    pub fn if_running(mut self, policy: WorkflowIdConflictPolicy) -> Self {
        self.request.set_workflow_id_conflict_policy(policy);
        self
    }

    /// Gives the workflow that has this id, running or ended, and starts one only if there is none.
    /// A program that crashed can then simply start it again. It fails with `AlreadyExists` if that
    /// workflow is of another type, or has ended and this start carries a signal.
    ///
    /// An embedded engine keeps a workflow until it is deleted. A server forgets it, and would start
    /// it again, once the namespace's retention has passed.
    pub fn once(self) -> Self {
        Self { is_once: true, ..self.if_ended(api::WorkflowIdReusePolicy::RejectDuplicate) }
    }

    /// Waits this long before the first step.
    pub fn delay(mut self, delay: Duration) -> Self {
        self.request.workflow_start_delay = api::duration(delay);
        self
    }

    /// Routes the workflow as given, whatever its workers say.
    pub fn versioning(mut self, routing: Override) -> Self {
        self.request.versioning_override = Some(routing.into_wire());
        self
    }

    /// Signals the workflow, and starts it only if it is not running.
    pub fn with_signal<T: Data>(mut self, signal: Signal<T>, value: impl Borrow<T>) -> Self {
        let input = self.client.converter().arguments(value.borrow());
        self.signal = Some((signal.name, self.or_fail(input)));
        self
    }

    fn converter(&self) -> &Converter {
        self.client.converter()
    }

    /// Keeps the first error for when the start is awaited, since a builder method cannot return it.
    fn or_fail<T: Default>(&mut self, result: Result<T>) -> T {
        result.unwrap_or_else(|error| {
            self.error.get_or_insert(error);
            T::default()
        })
    }

    pub(super) fn into_scheduled(self) -> Result<api::NewWorkflowExecutionInfo> {
        let Self { request: start, signal, error, .. } = self;
        if let Some(error) = error {
            return Err(error);
        }
        let has_id_policy = start.workflow_id_conflict_policy() != WorkflowIdConflictPolicy::Unspecified
            || start.workflow_id_reuse_policy() != api::WorkflowIdReusePolicy::Unspecified;
        if signal.is_some()
            || start.workflow_start_delay.is_some()
            || !start.cron_schedule.is_empty()
            || has_id_policy
        {
            return Err(Error::new("a scheduled workflow can have no signal, delay, cron or id policy"));
        }
        Ok(api::NewWorkflowExecutionInfo {
            workflow_id: start.workflow_id,
            workflow_type: start.workflow_type,
            task_queue: start.task_queue,
            input: start.input,
            workflow_execution_timeout: start.workflow_execution_timeout,
            workflow_run_timeout: start.workflow_run_timeout,
            workflow_task_timeout: start.workflow_task_timeout,
            retry_policy: start.retry_policy,
            memo: start.memo,
            search_attributes: start.search_attributes,
            versioning_override: start.versioning_override,
            ..Default::default()
        })
    }
}

impl<O: 'static> IntoFuture for Start<O> {
    type Output = Result<WorkflowHandle<O>>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { client, request, signal, is_once, error, .. } = self;
        Box::pin(async move {
            if let Some(error) = error {
                return Err(error);
            }
            let id = request.workflow_id.clone();
            let name = request.workflow_type.clone().unwrap_or_default().name;
            let (run_id, is_new) = match signal {
                None => match rpc!(client, start_workflow_execution, request).await {
                    Ok(response) => (response.run_id, response.started),
                    Err(error) if is_once && error.kind() == ErrorKind::Rpc(Code::AlreadyExists) => {
                        (String::new(), false)
                    }
                    Err(error) => return Err(error),
                },
                Some((signal, input)) => {
                    if is_once {
                        require_type(&client, &id, &name).await?;
                    }
                    let request = with_signal(request, signal, input);
                    let response = rpc!(client, signal_with_start_workflow_execution, request).await?;
                    (response.run_id, response.started)
                }
            };
            if is_once && !is_new {
                require_type(&client, &id, &name).await?;
            }
            let handle = WorkflowHandle::new(client, id, run_id);
            Ok(if is_new { handle.of_first_run() } else { handle })
        })
    }
}

/// Fails if the workflow with this id neither is of the `wanted` type nor began as it.
async fn require_type(client: &Client, id: &str, wanted: &str) -> Result<()> {
    let Some(latest) = find_run(client, id, "").await? else { return Ok(()) };
    let found = latest.r#type.unwrap_or_default().name;
    if found == wanted {
        return Ok(());
    }
    let first = find_run(client, id, &latest.first_run_id).await?;
    if first.and_then(|run| run.r#type).is_some_and(|it| it.name == wanted) {
        return Ok(());
    }
    let message = format!("the id `{id}` belongs to a workflow of the type `{found}`, not `{wanted}`");
    Err(Error::rpc(&Status::already_exists(message)))
}

async fn find_run(client: &Client, id: &str, run_id: &str) -> Result<Option<api::WorkflowExecutionInfo>> {
    let namespace = client.namespace().into();
    let execution = api::execution(id, run_id);
    let request = api::DescribeWorkflowExecutionRequest { namespace, execution };
    match rpc!(client, describe_workflow_execution, request).await {
        Ok(response) => Ok(response.workflow_execution_info),
        Err(error) if error.kind() == ErrorKind::Rpc(Code::NotFound) => Ok(None),
        Err(error) => Err(error),
    }
}

fn with_signal(
    start: api::StartWorkflowExecutionRequest,
    name: &str,
    signal_input: Option<api::Payloads>,
) -> api::SignalWithStartWorkflowExecutionRequest {
    api::SignalWithStartWorkflowExecutionRequest {
        signal_name: name.into(),
        signal_input,
        namespace: start.namespace,
        workflow_id: start.workflow_id,
        workflow_type: start.workflow_type,
        task_queue: start.task_queue,
        input: start.input,
        workflow_execution_timeout: start.workflow_execution_timeout,
        workflow_run_timeout: start.workflow_run_timeout,
        workflow_task_timeout: start.workflow_task_timeout,
        identity: start.identity,
        request_id: start.request_id,
        workflow_id_reuse_policy: start.workflow_id_reuse_policy,
        workflow_id_conflict_policy: start.workflow_id_conflict_policy,
        retry_policy: start.retry_policy,
        cron_schedule: start.cron_schedule,
        memo: start.memo,
        search_attributes: start.search_attributes,
        workflow_start_delay: start.workflow_start_delay,
        versioning_override: start.versioning_override,
        ..Default::default()
    }
}
