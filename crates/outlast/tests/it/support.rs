//! A real server in this process, and a client that drives it by hand.

use std::time::Duration;

use outlast::{Server, Settings};
use outlast_core::wire_span;
pub use outlast_proto::api::workflow_service_client::WorkflowServiceClient;
use outlast_proto::api::*;
use tempfile::TempDir;
use tonic::transport::{Channel, Endpoint};

pub const QUEUE: &str = "queue";

pub struct Fixture {
    pub client: WorkflowServiceClient<Channel>,
    pub channel: Channel,
    pub settings: Settings,
    browser: std::sync::OnceLock<reqwest::Client>,
    server: Server,
    folder: TempDir,
}

/// `call!(fixture.method, Request { fields })` fills in the namespace and the other fields.
macro_rules! call {
    ($fixture:ident . $method:ident, $request:ident { $($field:ident $(: $value:expr)?),* $(,)? }) => {
        async {
            #[allow(clippy::needless_update)]
            let mut request = $request { $($field $(: $value)?,)* ..Default::default() };
            if request.namespace.is_empty() {
                request.namespace = "default".to_owned();
            }
            $fixture.client.clone().$method(request).await.map(tonic::Response::into_inner)
        }
    };
}
pub(crate) use call;

impl Fixture {
    /// `changes` are settings, by key.
    pub async fn new(changes: &[(&str, &str)]) -> Self {
        let folder = TempDir::new().unwrap();
        let mut settings = Settings::default();
        settings.store = folder.path().join("store.db").to_str().unwrap().to_owned();
        settings.listen = "127.0.0.1:0".to_owned();
        settings.http_listen = String::new();
        for (key, value) in changes {
            settings.set(key, value, "test").unwrap();
        }
        Self::open(folder, settings).await
    }

    async fn open(folder: TempDir, settings: Settings) -> Self {
        let server = Server::start(&settings).await.unwrap();
        let endpoint = Endpoint::from_shared(format!("http://{}", server.grpc_address.unwrap())).unwrap();
        let channel = endpoint.connect().await.unwrap();
        let client = WorkflowServiceClient::new(channel.clone()).max_decoding_message_size(usize::MAX);
        Self { client, channel, settings, browser: Default::default(), server, folder }
    }

    /// Background work is dropped wherever it is, as in a crash.
    pub async fn restart(self) -> Self {
        self.server.stop().await;
        Self::open(self.folder, self.settings).await
    }

    /// Stops the server, and requires its store to pass `outlast check`.
    pub async fn finish(self) {
        self.server.stop().await;
        let store = outlast_store::Location::File(self.settings.store.into()).snapshot().await.unwrap();
        outlast_history::check(&store, |fault| panic!("{fault}")).await.unwrap();
    }

    /// Needs the setting `http_listen`.
    pub fn http(&self, verb: &str, path: &str) -> reqwest::RequestBuilder {
        let url = format!("http://{}{path}", self.server.http_address.unwrap());
        let connect = || {
            #[expect(deprecated, reason = "the server uses this provider")]
            let _ = rustls::crypto::ring::default_provider().install_default();
            reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap()
        };
        self.browser.get_or_init(connect).request(verb.parse().unwrap(), url)
    }

    pub async fn start(&self, workflow_id: &str) -> String {
        self.client
            .clone()
            .start_workflow_execution(start_request(workflow_id))
            .await
            .unwrap()
            .into_inner()
            .run_id
    }

    pub async fn poll(&self) -> PollWorkflowTaskQueueResponse {
        call!(self.poll_workflow_task_queue, PollWorkflowTaskQueueRequest { task_queue: queue() })
            .await
            .unwrap()
    }

    pub async fn poll_activity(&self) -> PollActivityTaskQueueResponse {
        call!(self.poll_activity_task_queue, PollActivityTaskQueueRequest { task_queue: queue() })
            .await
            .unwrap()
    }

    /// Takes the next workflow task, and answers it with `commands`.
    pub async fn decide(
        &self,
        commands: impl IntoIterator<Item = CommandKind>,
    ) -> PollWorkflowTaskQueueResponse {
        let task = self.poll().await;
        let task_token = task.task_token.clone();
        let commands = commands
            .into_iter()
            .map(|kind| Command { attributes: Some(kind), ..Default::default() })
            .collect();
        call!(
            self.respond_workflow_task_completed,
            RespondWorkflowTaskCompletedRequest { task_token, commands }
        )
        .await
        .unwrap();
        task
    }

    pub async fn describe(&self, workflow_id: &str) -> tonic::Result<DescribeWorkflowExecutionResponse> {
        call!(
            self.describe_workflow_execution,
            DescribeWorkflowExecutionRequest { execution: execution(workflow_id) }
        )
        .await
    }

    pub async fn history(&self, workflow_id: &str) -> Vec<HistoryEvent> {
        let mut events = Vec::new();
        let mut token = Vec::new();
        loop {
            let page = call!(
                self.get_workflow_execution_history,
                GetWorkflowExecutionHistoryRequest {
                    execution: execution(workflow_id),
                    next_page_token: token,
                }
            );
            let page = page.await.unwrap();
            events.extend(page.history.unwrap().events);
            token = page.next_page_token;
            if token.is_empty() {
                return events;
            }
        }
    }
}

pub fn queue() -> Option<TaskQueue> {
    Some(QUEUE.to_owned().into())
}

pub fn execution(workflow_id: &str) -> Option<WorkflowExecution> {
    Some(WorkflowExecution { workflow_id: workflow_id.to_owned(), run_id: String::new() })
}

pub fn start_request(workflow_id: &str) -> StartWorkflowExecutionRequest {
    StartWorkflowExecutionRequest {
        namespace: "default".to_owned(),
        workflow_id: workflow_id.to_owned(),
        workflow_type: Some("Order".into()),
        task_queue: queue(),
        ..Default::default()
    }
}

pub fn activity(id: &str) -> ScheduleActivityTaskCommandAttributes {
    ScheduleActivityTaskCommandAttributes {
        activity_id: id.to_owned(),
        activity_type: Some("Charge".into()),
        task_queue: queue(),
        start_to_close_timeout: wire_span(Duration::from_secs(3600)),
        ..Default::default()
    }
}

/// Looks until there is something to see. The bound is only there to end a failing test.
pub async fn eventually<T>(mut look: impl AsyncFnMut() -> Option<T>) -> T {
    for _ in 0..6000 {
        if let Some(seen) = look().await {
            return seen;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    panic!("it never happened");
}
