//! Starts workflows and talks to them, from ordinary async code.

mod connection;
mod handle;
mod schedule;
mod start;

use std::sync::Arc;
use std::time::SystemTime;

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};

pub use crate::api::{
    ParentClosePolicy, ScheduleOverlapPolicy, TimeoutType, WorkflowExecutionStatus, WorkflowIdConflictPolicy,
    WorkflowIdReusePolicy,
};
pub use connection::{ClientBuilder, Transport};
pub(crate) use connection::{Connection, is_oversized, rpc};
/// For reading lists: `try_next`, `try_collect`.
pub use futures_util::TryStreamExt;
pub use handle::WorkflowHandle;
pub use schedule::{Schedule, ScheduleStatus, When};
pub use start::Start;
pub(crate) use start::start_options;
pub use tonic::Code;
pub use tonic::transport::{Certificate, ClientTlsConfig, Identity};

use crate::data::Converter;
use crate::{Context, Data, Definition, Result, Worker, api};

/// A connection to one namespace. Clones share it, and it reconnects by itself.
#[derive(Clone)]
pub struct Client(pub(crate) Arc<Connection>);

/// A name that joins the code that starts workflows to the workers that run them.
#[derive(Clone)]
pub struct TaskQueue {
    pub(crate) client: Client,
    pub(crate) name: String,
}

/// What lists know about a run.
#[derive(Clone)]
#[non_exhaustive]
pub struct RunSummary {
    /// The workflow's name.
    pub name: String,
    /// The id that its starter chose.
    pub workflow_id: String,
    /// The run's id.
    pub run_id: String,
    /// Whether it is running, or how it ended.
    pub status: WorkflowExecutionStatus,
    /// When it was started.
    pub start_time: SystemTime,
    /// When it ended.
    pub close_time: Option<SystemTime>,
    memo: api::Memo,
    search_attributes: api::SearchAttributes,
    converter: Converter,
}

impl Client {
    /// Connects to the namespace `default`. An address that begins with `https://` turns on TLS.
    pub async fn connect(address: &str) -> Result<Self> {
        Self::builder().connect(address).await
    }

    /// For another namespace, TLS, an API key, a codec, or a server in the same process.
    pub fn builder() -> ClientBuilder {
        ClientBuilder::default()
    }

    /// The namespace that every call goes to.
    pub fn namespace(&self) -> &str {
        &self.0.namespace
    }

    /// A queue to start workflows on, or to work on. Any name will do; it need not be created.
    pub fn task_queue(&self, name: impl Into<String>) -> TaskQueue {
        TaskQueue { client: self.clone(), name: name.into() }
    }

    /// The latest run of a workflow that was started elsewhere. `workflow` gives its result's type.
    pub fn workflow<I, O>(
        &self,
        _workflow: impl Definition<Context, I, O>,
        id: impl Into<String>,
    ) -> WorkflowHandle<O> {
        WorkflowHandle::new(self.clone(), id.into(), String::new())
    }

    /// The runs that match a query such as `WorkflowType='order' AND ExecutionStatus='Running'`.
    pub fn list(&self, query: &str) -> BoxStream<'static, Result<RunSummary>> {
        let client = self.clone();
        let query = query.to_owned();
        paged(move |next_page_token| {
            let (client, namespace, query) = (client.clone(), client.namespace().into(), query.clone());
            async move {
                let request =
                    api::ListWorkflowExecutionsRequest { namespace, query, next_page_token, page_size: 0 };
                let page = rpc!(client, list_workflow_executions, request).await?;
                let runs = page.executions.into_iter().map(|info| RunSummary::new(info, &client)).collect();
                Ok((runs, page.next_page_token))
            }
        })
    }

    /// The generated gRPC client, with this client's headers, for calls that have no method here.
    pub fn service(&self) -> api::workflow_service_client::WorkflowServiceClient<Transport> {
        self.0.service.clone()
    }

    pub(crate) fn converter(&self) -> &Converter {
        &self.0.converter
    }

    pub(crate) fn identity(&self) -> &str {
        &self.0.identity
    }

    pub(crate) async fn history(&self, workflow_id: &str, run_id: &str) -> Result<api::History> {
        Ok(self.events_from(api::execution(workflow_id, run_id), Vec::new()).await?.into())
    }

    /// The events from the page that `next_page_token` names, or from the first, to the last.
    pub(crate) async fn events_from(
        &self,
        execution: Option<api::WorkflowExecution>,
        next_page_token: Vec<u8>,
    ) -> Result<Vec<api::HistoryEvent>> {
        let namespace = self.namespace().into();
        let mut request = api::GetWorkflowExecutionHistoryRequest {
            namespace,
            execution,
            next_page_token,
            ..Default::default()
        };
        let mut events = Vec::new();
        loop {
            let page = rpc!(self, get_workflow_execution_history, request.clone()).await?;
            events.extend(page.history.unwrap_or_default().events);
            if page.next_page_token.is_empty() {
                return Ok(events);
            }
            request.next_page_token = page.next_page_token;
        }
    }
}

impl TaskQueue {
    /// The queue's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The client that it was made from.
    pub fn client(&self) -> &Client {
        &self.client
    }

    /// A worker for this queue, with nothing registered yet.
    pub fn worker(&self) -> Worker {
        Worker::new(self.clone())
    }
}

impl RunSummary {
    fn new(info: api::WorkflowExecutionInfo, client: &Client) -> Self {
        let status = info.status();
        let api::WorkflowExecution { workflow_id, run_id } = info.execution.unwrap_or_default();
        Self {
            name: info.r#type.unwrap_or_default().name,
            workflow_id,
            run_id,
            status,
            start_time: api::time(info.start_time),
            close_time: info.close_time.map(|time| api::time(Some(time))),
            memo: info.memo.unwrap_or_default(),
            search_attributes: info.search_attributes.unwrap_or_default(),
            converter: client.converter().clone(),
        }
    }

    /// A value of the memo.
    pub fn memo<T: Data>(&self, key: &str) -> Result<Option<T>> {
        self.converter.decode_one(self.memo.fields.get(key).cloned())
    }

    /// A search attribute.
    pub fn search_attribute<T: Data>(&self, key: &str) -> Result<Option<T>> {
        self.converter.decode_one(self.search_attributes.indexed_fields.get(key).cloned())
    }
}

/// `fetch` takes a page's token and returns its items and the next token.
fn paged<T: Send + 'static, Page: Future<Output = Result<(Vec<T>, Vec<u8>)>> + Send + 'static>(
    fetch: impl Fn(Vec<u8>) -> Page + Send + 'static,
) -> BoxStream<'static, Result<T>> {
    // The state is the token of the next page: empty for the first page, and `None` after the last.
    let pages = stream::try_unfold(Some(Vec::new()), move |token| {
        let page = token.map(&fetch);
        async {
            let Some(page) = page else { return Result::<_>::Ok(None) };
            let (items, next_token) = page.await?;
            let next_token = if next_token.is_empty() { None } else { Some(next_token) };
            Ok(Some((stream::iter(items).map(Ok), next_token)))
        }
    });
    pages.try_flatten().boxed()
}

fn request_id() -> String {
    uuid::Uuid::new_v4().to_string()
}
