//! What clients do to workflows.

use std::time::Duration;

use bytes::Bytes;
use outlast_core::namespace::Namespace;
use outlast_core::run::{Started, signal_selector, split_signal_with_start};
use outlast_core::{Error, Result, RunId, WorkflowId, validate};
use outlast_proto::Spliced;
use outlast_proto::api::link::workflow_event::{EventReference, Reference, RequestIdReference};
use outlast_proto::api::*;
use prost::Message;

use crate::call::Call;
use crate::method::{Access, Class, Standby, Waits};
use crate::routes::Routes;
use crate::routing::Routing;

pub const HISTORY_WAIT: Duration = Duration::from_secs(20);
const QUERY_WAIT: Duration = Duration::from_secs(60);

const BY_ID: Routing = Routing::WorkflowId(&[2]);
const BY_EXECUTION: Routing = Routing::WorkflowId(&[2, 1]);

#[rustfmt::skip]
pub fn declare(routes: &mut Routes) {
    routes.add(start, BY_ID, Access::Write, Class::Start, Waits::Never, Standby::Forward).may_return_tasks();
    routes.add(signal, BY_EXECUTION, Access::Write, Class::Other, Waits::Never, Standby::Forward);
    routes.add(signal_with_start, BY_ID, Access::Write, Class::Start, Waits::Never, Standby::Forward);
    routes.add(query, BY_EXECUTION, Access::Read, Class::Other, Waits::AfterWork, Standby::Forward);
    routes.add(cancel, BY_EXECUTION, Access::Intervene, Class::Finish, Waits::Never, Standby::Forward);
    routes.add(terminate, BY_EXECUTION, Access::Intervene, Class::Finish, Waits::Never, Standby::Forward);
    routes.add(reset, BY_EXECUTION, Access::Intervene, Class::Bulky, Waits::Never, Standby::Forward);
    routes.add(delete, BY_EXECUTION, Access::Intervene, Class::Other, Waits::Never, Standby::Forward);
    routes.add(describe, BY_EXECUTION, Access::Read, Class::Other, Waits::Never, Standby::ByRole);
    routes.add(history, BY_EXECUTION, Access::Look, Class::Finish, Waits::LongPollIf(waits_for_events), Standby::ByReader);
    routes.add(history_in_reverse, BY_EXECUTION, Access::Read, Class::Other, Waits::Never, Standby::ByRole);
    routes.add(pause, BY_ID, Access::Intervene, Class::Other, Waits::Never, Standby::Forward);
    routes.add(unpause, BY_ID, Access::Intervene, Class::Other, Waits::Never, Standby::Forward);
    routes.add(set_options, BY_EXECUTION, Access::Intervene, Class::Other, Waits::Never, Standby::Forward);
    routes.add(list_archived, Routing::AnyNode, Access::Read, Class::Bulky, Waits::Never, Standby::PreferCopy);
}

async fn start(
    call: Call,
    request: StartWorkflowExecutionRequest,
) -> Result<Spliced<StartWorkflowExecutionResponse>> {
    let namespace = call.namespace_key(&request.namespace)?;
    let link = StartLink::of(&request);
    let (started, task) = call.workflows().start(namespace, request).await?;
    let (eager_workflow_task, history) = task.map_or((None, None), |task| (Some(task.message), task.history));
    Ok(Spliced {
        message: StartWorkflowExecutionResponse { eager_workflow_task, ..link.response(started) },
        history,
    })
}

/// What a start's response needs of its request, to link to the event that the request caused.
pub struct StartLink {
    event: link::WorkflowEvent,
    attached_request_id: Option<String>,
}

impl StartLink {
    pub fn of(request: &StartWorkflowExecutionRequest) -> Self {
        let (namespace, workflow_id) = (request.namespace.clone(), request.workflow_id.clone());
        let attaches = request.on_conflict_options.is_some_and(|options| options.attach_request_id);
        let attached_request_id = attaches.then(|| request.request_id.clone());
        Self {
            event: link::WorkflowEvent { namespace, workflow_id, ..Default::default() },
            attached_request_id,
        }
    }

    pub fn response(self, started: Started) -> StartWorkflowExecutionResponse {
        let reference = match self.attached_request_id.filter(|_| !started.is_own) {
            Some(request_id) => {
                let event_type = EventType::WorkflowExecutionOptionsUpdated.into();
                Reference::RequestIdRef(RequestIdReference { request_id, event_type })
            }
            None => Reference::EventRef(EventReference {
                event_id: 1,
                event_type: EventType::WorkflowExecutionStarted.into(),
            }),
        };
        let event = link::WorkflowEvent {
            run_id: started.run_id.clone().into(),
            reference: Some(reference),
            ..self.event
        };
        StartWorkflowExecutionResponse {
            run_id: started.run_id.into(),
            first_execution_run_id: started.first_run_id.into(),
            started: started.is_own,
            status: started.status.into(),
            link: Some(Link { variant: Some(link::Variant::WorkflowEvent(event)) }),
            eager_workflow_task: None,
        }
    }
}

async fn signal(
    call: Call,
    request: SignalWorkflowExecutionRequest,
) -> Result<SignalWorkflowExecutionResponse> {
    let WorkflowExecution { workflow_id, run_id } = request.workflow_execution.clone().unwrap_or_default();
    let namespace = call.namespace_key(&request.namespace)?;
    let selector = signal_selector(RunId(&run_id), &request.request_id);
    call.workflows()
        .on_execution(namespace, WorkflowId(&workflow_id), selector, |tx| {
            tx.execution.signal(&tx.cx, request)
        })
        .await?;
    Ok(Default::default())
}

async fn signal_with_start(
    call: Call,
    request: SignalWithStartWorkflowExecutionRequest,
) -> Result<SignalWithStartWorkflowExecutionResponse> {
    let namespace = call.namespace_key(&request.namespace)?;
    let workflow_id = request.workflow_id.clone();
    let selector = signal_selector(RunId::NONE, &request.request_id);
    let (start, signal) = split_signal_with_start(request);
    let both = call.workflows().on_execution(namespace, WorkflowId(&workflow_id), selector, |tx| {
        tx.execution.signal_with_start(&tx.cx, start, signal)
    });
    let started = both.await?;
    Ok(SignalWithStartWorkflowExecutionResponse {
        run_id: started.run_id.into(),
        first_execution_run_id: started.first_run_id.into(),
        started: started.is_own,
        signal_link: None,
    })
}

async fn query(call: Call, request: QueryWorkflowRequest) -> Result<QueryWorkflowResponse> {
    let namespace = call.namespace(&request.namespace)?;
    let until = call.short_wait(QUERY_WAIT);
    let archive_request = has_archive(&namespace).then(|| request.clone());
    let stored = call.workflows().query(namespace.key(), request, until).await;
    let Some(request) = archive_request else { return stored };
    or_archived(stored, || call.system().archive.query(&namespace, request, until)).await
}

/// A caller that gives a first run id means that chain, wherever it has got to.
fn target(named: &Option<WorkflowExecution>, first_run_id: RunId) -> Result<WorkflowExecution> {
    let mut execution = named.clone().unwrap_or_default();
    validate::run_id("run_id", &execution.run_id)?;
    if !first_run_id.is_none() {
        execution.run_id.clear();
    }
    Ok(execution)
}

async fn cancel(
    call: Call,
    request: RequestCancelWorkflowExecutionRequest,
) -> Result<RequestCancelWorkflowExecutionResponse> {
    let execution = target(&request.workflow_execution, RunId(&request.first_execution_run_id))?;
    let namespace = call.namespace_key(&request.namespace)?;
    let id = request.request_id.clone();
    call.workflows()
        .on_run_once(namespace, &execution, "cancel", &id, |run, cx| run.request_cancel(cx, request))
        .await?;
    Ok(Default::default())
}

async fn terminate(
    call: Call,
    request: TerminateWorkflowExecutionRequest,
) -> Result<TerminateWorkflowExecutionResponse> {
    let execution = target(&request.workflow_execution, RunId(&request.first_execution_run_id))?;
    call.workflows()
        .on_run(call.namespace_key(&request.namespace)?, &execution, |run, cx| run.terminate(cx, request))
        .await?;
    Ok(Default::default())
}

async fn reset(call: Call, request: ResetWorkflowExecutionRequest) -> Result<ResetWorkflowExecutionResponse> {
    Ok(ResetWorkflowExecutionResponse {
        run_id: call.workflows().reset(call.namespace_key(&request.namespace)?, request).await?.into(),
    })
}

async fn delete(
    call: Call,
    request: DeleteWorkflowExecutionRequest,
) -> Result<DeleteWorkflowExecutionResponse> {
    let execution = request.workflow_execution.unwrap_or_default();
    call.workflows().delete(call.namespace_key(&request.namespace)?, &execution).await?;
    Ok(Default::default())
}

fn has_archive(namespace: &Namespace) -> bool {
    !namespace.config.history_archival_uri.is_empty()
}

/// Reads from the archive what the store did not have.
pub async fn or_archived<T, Read>(stored: Result<T>, archived: impl FnOnce() -> Read) -> Result<T>
where
    Read: Future<Output = Result<Option<T>>>,
{
    match stored {
        // Boxed, or every waiting call would have room for it.
        Err(missing @ Error::NotFound(_)) => Box::pin(archived()).await?.ok_or(missing),
        stored => stored,
    }
}

async fn describe(
    call: Call,
    request: DescribeWorkflowExecutionRequest,
) -> Result<DescribeWorkflowExecutionResponse> {
    let namespace = call.namespace(&request.namespace)?;
    let execution = request.execution.unwrap_or_default();
    let stored = call.workflows().on_run(namespace.key(), &execution, |run, _| Ok(run.describe())).await;
    or_archived(stored, || call.system().archive.describe(&namespace, &execution)).await
}

/// Reads only two fields of an encoded `GetWorkflowExecutionHistoryRequest`.
fn waits_for_events(request: &Bytes) -> bool {
    #[derive(Message)]
    struct Fields {
        #[prost(bool, tag = 5)]
        wait_new_event: bool,
        #[prost(int32, tag = 6)]
        filter: i32,
    }
    let close_event = HistoryEventFilterType::CloseEvent as i32;
    Fields::decode(request.clone()).is_ok_and(|fields| fields.wait_new_event || fields.filter == close_event)
}

async fn history(
    call: Call,
    request: GetWorkflowExecutionHistoryRequest,
) -> Result<Spliced<GetWorkflowExecutionHistoryResponse>> {
    let namespace = call.namespace(&request.namespace)?;
    let archive_request = (has_archive(&namespace) && !request.skip_archival).then(|| request.clone());
    let until = call.long_poll(HISTORY_WAIT);
    let stored = call.workflows().history(namespace.key(), request, call.reader(), until).await;
    let Some(request) = archive_request else { return stored };
    or_archived(stored, || call.system().archive.history(&namespace, request, call.reader())).await
}

async fn history_in_reverse(
    call: Call,
    request: GetWorkflowExecutionHistoryReverseRequest,
) -> Result<Spliced<GetWorkflowExecutionHistoryReverseResponse>> {
    let namespace = call.namespace(&request.namespace)?;
    let reader = call.reader();
    let stored = call.workflows().history_in_reverse(namespace.key(), request.clone(), reader).await;
    or_archived(stored, || call.system().archive.history_in_reverse(&namespace, request, reader)).await
}

async fn list_archived(
    call: Call,
    request: ListArchivedWorkflowExecutionsRequest,
) -> Result<ListArchivedWorkflowExecutionsResponse> {
    call.system().archive.list(&*call.namespace(&request.namespace)?, request).await
}

async fn pause(call: Call, request: PauseWorkflowExecutionRequest) -> Result<PauseWorkflowExecutionResponse> {
    let execution =
        WorkflowExecution { workflow_id: request.workflow_id.clone(), run_id: request.run_id.clone() };
    let namespace = call.namespace_key(&request.namespace)?;
    let id = request.request_id.clone();
    call.workflows()
        .on_run_once(namespace, &execution, "pause", &id, |run, cx| run.pause(cx, request))
        .await?;
    Ok(Default::default())
}

async fn unpause(
    call: Call,
    request: UnpauseWorkflowExecutionRequest,
) -> Result<UnpauseWorkflowExecutionResponse> {
    let execution =
        WorkflowExecution { workflow_id: request.workflow_id.clone(), run_id: request.run_id.clone() };
    let namespace = call.namespace_key(&request.namespace)?;
    let id = request.request_id.clone();
    call.workflows()
        .on_run_once(namespace, &execution, "unpause", &id, |run, cx| run.unpause(cx, request))
        .await?;
    Ok(Default::default())
}

async fn set_options(
    call: Call,
    request: UpdateWorkflowExecutionOptionsRequest,
) -> Result<UpdateWorkflowExecutionOptionsResponse> {
    let execution = request.workflow_execution.clone().unwrap_or_default();
    let options = call
        .workflows()
        .on_run(call.namespace_key(&request.namespace)?, &execution, |run, cx| run.set_options(cx, request));
    Ok(UpdateWorkflowExecutionOptionsResponse {
        workflow_execution_options: Some(options.await?),
        ..Default::default()
    })
}
