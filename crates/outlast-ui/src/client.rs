//! The one way to the server.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use outlast_proto::api::*;
use outlast_proto::own::*;
use prost::{Message, Name};
use tonic::Status;

use crate::run_summary::SummaryCache;
use crate::{Result, default};

/// Carries a call to a server, in this process or another.
pub trait Api: Send + Sync {
    /// The URI is a gRPC path, and the body and the answer are encoded messages.
    fn call(&self, request: http::Request<Bytes>) -> BoxFuture<'_, Result<Bytes>>;
}

/// One caller, in one namespace.
#[derive(Clone)]
pub struct Client {
    api: Arc<dyn Api>,
    pub(crate) namespace: String,
    /// Where the commands that are suggested should find the server.
    pub(crate) address: Option<String>,
    pub(crate) headers: http::HeaderMap,
    pub(crate) extensions: http::Extensions,
    pub(crate) summaries: Arc<SummaryCache>,
}

impl Client {
    pub fn new(api: Arc<dyn Api>, namespace: String, address: Option<String>) -> Self {
        Self { api, namespace, address, headers: default(), extensions: default(), summaries: default() }
    }

    /// The same caller, in another namespace.
    pub(crate) fn in_namespace(&self, namespace: &str) -> Self {
        Self { namespace: namespace.to_owned(), ..self.clone() }
    }

    /// Fills in the request's namespace.
    pub(crate) async fn call<M: Method>(&self, mut request: M) -> Result<M::Response> {
        request.set_namespace(&self.namespace);
        let answer = self.send(outlast_proto::path::<M>(), request.encode_to_vec()).await?;
        M::Response::decode(answer).map_err(|error| Status::internal(error.to_string()))
    }

    async fn send(&self, path: String, message: Vec<u8>) -> Result<Bytes> {
        let mut request = http::Request::post(path).body(message.into()).expect("a method's path is valid");
        *request.headers_mut() = self.headers.clone();
        *request.extensions_mut() = self.extensions.clone();
        self.api.call(request).await
    }

    pub(crate) async fn count(&self, query: &str) -> Result<i64> {
        Ok(self.call(CountWorkflowExecutionsRequest { query: query.to_owned(), ..default() }).await?.count)
    }

    /// Counts runs by the values of an attribute. The largest group comes first.
    pub(crate) async fn count_by(&self, filter: &str, attribute: &str) -> Result<Vec<(String, i64)>> {
        let query = format!("{filter} GROUP BY {attribute}");
        let groups = self.call(CountWorkflowExecutionsRequest { query, ..default() }).await?.groups;
        let named = groups.iter().filter_map(|group| {
            Some((serde_json::from_slice(&group.group_values.first()?.data).ok()?, group.count))
        });
        Ok(named.collect())
    }

    pub(crate) async fn first_runs(&self, query: &str, page_size: i32) -> Result<Vec<WorkflowExecutionInfo>> {
        let request = ListWorkflowExecutionsRequest { query: query.to_owned(), page_size, ..default() };
        Ok(self.call(request).await?.executions)
    }

    pub(crate) async fn describe(
        &self,
        run: &WorkflowExecution,
    ) -> Result<DescribeWorkflowExecutionResponse> {
        self.call(DescribeWorkflowExecutionRequest { execution: Some(run.clone()), ..default() }).await
    }

    pub(crate) async fn describe_queue(
        &self,
        name: &str,
        kind: TaskQueueType,
    ) -> Result<DescribeTaskQueueResponse> {
        let task_queue = Some(name.to_owned().into());
        let task_queue_type = kind.into();
        self.call(DescribeTaskQueueRequest {
            task_queue,
            task_queue_type,
            report_stats: true,
            report_config: true,
            ..default()
        })
        .await
    }

    /// A page of events, and the token of the next.
    pub(crate) async fn history(
        &self,
        run: &WorkflowExecution,
        next_page_token: Vec<u8>,
    ) -> Result<(Vec<HistoryEvent>, Vec<u8>)> {
        let execution = Some(run.clone());
        let page = self.call(GetWorkflowExecutionHistoryRequest { execution, next_page_token, ..default() });
        page.await.map(|page| (page.history.unwrap_or_default().events, page.next_page_token))
    }
}

pub trait Method: Name {
    type Response: Message + Default;

    fn set_namespace(&mut self, name: &str);
}

macro_rules! methods {
    ($($request:ty $([$namespace:ident])? => $response:ty,)*) => {$(
        impl Method for $request {
            type Response = $response;

            fn set_namespace(&mut self, _name: &str) {
                $(self.$namespace = _name.to_owned();)?
            }
        }
    )*};
}

// A change whose answer is not read has `()`, which skips every field.
methods! {
    ClusterStatusRequest => ClusterStatusResponse,
    CountWorkersRequest[namespace] => CountWorkersResponse,
    CountWorkflowExecutionsRequest[namespace] => CountWorkflowExecutionsResponse,
    DescribeScheduleRequest[namespace] => DescribeScheduleResponse,
    DescribeTaskQueueRequest[namespace] => DescribeTaskQueueResponse,
    DescribeWorkerDeploymentVersionRequest[namespace] => DescribeWorkerDeploymentVersionResponse,
    DescribeWorkflowExecutionRequest[namespace] => DescribeWorkflowExecutionResponse,
    GetWorkflowExecutionHistoryRequest[namespace] => GetWorkflowExecutionHistoryResponse,
    GetWorkflowExecutionHistoryReverseRequest[namespace] => GetWorkflowExecutionHistoryReverseResponse,
    ListNamespacesRequest => ListNamespacesResponse,
    ListSchedulesRequest[namespace] => ListSchedulesResponse,
    ListSearchAttributesRequest[namespace] => ListSearchAttributesResponse,
    ListWorkersRequest[namespace] => ListWorkersResponse,
    ListWorkflowExecutionsRequest[namespace] => ListWorkflowExecutionsResponse,
    PatchScheduleRequest[namespace] => (),
    PauseWorkflowExecutionRequest[namespace] => (),
    QueryWorkflowRequest[namespace] => QueryWorkflowResponse,
    QueueCapsRequest[namespace] => QueueCapsResponse,
    ReplicationStatusRequest[namespace] => ReplicationStatusResponse,
    RequestCancelWorkflowExecutionRequest[namespace] => (),
    ResetWorkflowExecutionRequest[namespace] => (),
    SignalWorkflowExecutionRequest[namespace] => (),
    StartWorkflowExecutionRequest[namespace] => (),
    SurveyRequest[namespace] => SurveyResponse,
    TerminateWorkflowExecutionRequest[namespace] => (),
    UnpauseWorkflowExecutionRequest[namespace] => (),
}
