//! Calls a namespace on the source or the target of an import, with pacing and retries.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use outlast_proto::api::*;
use outlast_proto::import::*;
use outlast_ui::Api;
use prost::{Message, Name};
use tokio::sync::Mutex;
use tonic::{Code, Status};

use super::pacer::Pacer;
use crate::remote::{is_connection_error, refusal};

/// Together, the pauses outlast a restart.
const RETRIES: u32 = 9;
const RETRY_FIRST: Duration = Duration::from_millis(50);
/// The size of the events in one request. A larger event goes alone.
const CHUNK_BYTES: usize = 1 << 20;

pub struct NamespaceClient {
    api: Box<dyn Api>,
    /// For messages, as in "the source".
    role: &'static str,
    namespace: String,
    /// The former ids of the namespace that the server has been told of.
    former_ids: RefCell<BTreeSet<String>>,
    /// The custom search attributes that the namespace is known to have.
    pub attribute_types: Mutex<BTreeMap<String, IndexedValueType>>,
    calls: Pacer,
    /// Temporal has a far lower limit for lists and counts, which must not slow the other calls.
    lists: Pacer,
}

/// A failure that would meet every other run too.
#[derive(Debug)]
pub struct Unreachable;

impl std::fmt::Display for Unreachable {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("the import has stopped; run it again to go on")
    }
}

fn is_transient(status: &Status) -> bool {
    is_connection_error(status)
        || matches!(status.code(), Code::Unavailable | Code::ResourceExhausted | Code::DeadlineExceeded)
}

impl NamespaceClient {
    pub fn new(api: impl Api + 'static, role: &'static str, namespace: &str) -> Self {
        Self {
            api: Box::new(api),
            role,
            namespace: namespace.to_owned(),
            former_ids: RefCell::default(),
            attribute_types: Mutex::default(),
            calls: Pacer::new(None),
            lists: Pacer::new(None),
        }
    }

    pub fn limited_to(self, rps: Option<u32>) -> Self {
        Self { calls: Pacer::new(rps), ..self }
    }

    pub fn namespace(&self) -> String {
        self.namespace.clone()
    }

    /// Gives nothing for a refusal with one of these codes.
    pub async fn call_unless_refused<R: Name, T: Message + Default>(
        &self,
        request: &R,
        expected_refusals: &[Code],
    ) -> Result<Option<T>> {
        let body = Bytes::from(request.encode_to_vec());
        let mut pauses = (0..RETRIES).map(|retry| RETRY_FIRST * (1 << retry));
        let is_list = R::NAME.starts_with("List") || R::NAME.starts_with("Count");
        loop {
            if is_list {
                self.lists.wait().await;
            }
            self.calls.wait().await;
            let mut call = http::Request::post(outlast_proto::path::<R>());
            // Temporal Cloud routes by this header.
            if self.namespace.is_ascii() {
                call = call.header("temporal-namespace", &self.namespace);
            }
            let status = match self.api.call(call.body(body.clone())?).await {
                Ok(answer) => return Ok(Some(T::decode(answer)?)),
                Err(status) if expected_refusals.contains(&status.code()) => return Ok(None),
                Err(status) => status,
            };
            if status.code() == Code::ResourceExhausted {
                let pacer = if is_list { &self.lists } else { &self.calls };
                pacer.slow_down();
            }
            if let Some(pause) = pauses.next().filter(|_| is_transient(&status)) {
                tokio::time::sleep(pause).await;
                continue;
            }
            let affects_every_run = is_transient(&status)
                || matches!(
                    status.code(),
                    Code::Unauthenticated | Code::PermissionDenied | Code::Unimplemented
                );
            let error = refusal(status).context(format!(
                "{} fails {}",
                self.role,
                R::NAME.trim_end_matches("Request")
            ));
            return Err(if affects_every_run { error.context(Unreachable) } else { error });
        }
    }

    pub async fn call<T: Message + Default>(&self, request: &impl Name) -> Result<T> {
        self.call_unless_refused(request, &[]).await.map(Option::unwrap_or_default)
    }

    pub async fn describe_namespace(&self) -> Result<Option<DescribeNamespaceResponse>> {
        self.call_unless_refused(
            &DescribeNamespaceRequest { namespace: self.namespace(), ..Default::default() },
            &[Code::NotFound],
        )
        .await
    }

    pub async fn describe(
        &self,
        run: &WorkflowExecution,
    ) -> Result<Option<DescribeWorkflowExecutionResponse>> {
        let request =
            DescribeWorkflowExecutionRequest { namespace: self.namespace(), execution: Some(run.clone()) };
        self.call_unless_refused(&request, &[Code::NotFound]).await
    }

    pub async fn count(&self, query: &str) -> Result<i64> {
        let request = CountWorkflowExecutionsRequest { namespace: self.namespace(), query: query.to_owned() };
        Ok(self.call::<CountWorkflowExecutionsResponse>(&request).await?.count)
    }

    /// Hands over what the query finds, a page at a time.
    pub async fn list(
        &self,
        query: &str,
        mut take: impl FnMut(Vec<WorkflowExecutionInfo>) -> Result<()>,
    ) -> Result<()> {
        let namespace = self.namespace();
        let query = query.to_owned();
        let mut request =
            ListWorkflowExecutionsRequest { namespace, query, page_size: 500, ..Default::default() };
        loop {
            let page: ListWorkflowExecutionsResponse = self.call(&request).await?;
            take(page.executions)?;
            request.next_page_token = page.next_page_token;
            if request.next_page_token.is_empty() {
                return Ok(());
            }
        }
    }

    /// A request that names the run, and asks for no change yet.
    pub fn request_for(&self, run: &WorkflowExecution) -> ImportRunRequest {
        ImportRunRequest { namespace: self.namespace(), execution: run.clone(), ..Default::default() }
    }

    pub async fn import(&self, request: ImportRunRequest) -> Result<ImportRunResponse> {
        self.call(&request).await
    }

    /// Adds an event to `chunk`, which is sent first if it is full.
    pub async fn add_event(&self, chunk: &mut Chunk, event: HistoryEvent) -> Result<()> {
        let named = match &event.attributes {
            Some(EventKind::WorkflowExecutionStartedEventAttributes(it)) => {
                chunk.request.first_run_id.clone_from(&it.first_execution_run_id);
                chunk.request.start_time = chunk.request.start_time.or(event.event_time);
                Some((&it.parent_workflow_namespace, &it.parent_workflow_namespace_id))
            }
            Some(EventKind::StartChildWorkflowExecutionInitiatedEventAttributes(it)) => {
                Some((&it.namespace, &it.namespace_id))
            }
            _ => None,
        };
        // An Outlast source may have been imported itself, and a file comes with no id.
        if let Some((_, id)) = named.filter(|(name, _)| **name == self.namespace) {
            self.add_former_id(id).await?;
        }
        chunk.bytes += event.encoded_len();
        if chunk.bytes > CHUNK_BYTES && !chunk.request.events.is_empty() {
            let events = std::mem::take(&mut chunk.request.events);
            self.import(ImportRunRequest { events, ..chunk.request.clone() }).await?;
            chunk.bytes = event.encoded_len();
        }
        chunk.request.events.push(event);
        Ok(())
    }

    pub async fn add_former_id(&self, id: &str) -> Result<()> {
        if !self.former_ids.borrow().contains(id) {
            self.call::<()>(&ImportNamespaceRequest {
                namespace: self.namespace(),
                former_id: id.to_owned(),
            })
            .await?;
            self.former_ids.borrow_mut().insert(id.to_owned());
        }
        Ok(())
    }
}

/// The part of a run that has yet to be sent.
pub struct Chunk {
    pub request: ImportRunRequest,
    bytes: usize,
}

impl From<ImportRunRequest> for Chunk {
    fn from(request: ImportRunRequest) -> Self {
        Self { request, bytes: 0 }
    }
}
