//! A server takes a task token only if it gave it out, and no token of any kind makes it hit a fault.

use std::time::Duration;

use outlast::{Server, Settings};
use outlast_core::wire_span;
use outlast_proto::api::workflow_service_client::WorkflowServiceClient;
use outlast_proto::api::*;
use outlast_proto::token::{PageToken, TaskToken};
use prost::Message;
use tokio::runtime::{Builder, Runtime};
use tonic::Code;
use tonic::transport::Channel;

const QUERIES: [&str; 4] = ["", "ORDER BY WorkflowId", "ORDER BY StartTime", "ORDER BY StartTime DESC"];
/// Three kinds of task, two ways through a history, and the lists.
const KINDS: usize = 5 + QUERIES.len();

macro_rules! call {
    ($client:expr, $method:ident, $request:ident { $($field:ident: $value:expr),* }) => {{
        #[allow(clippy::needless_update)]
        let request = $request { namespace: "default".into(), $($field: $value,)* ..Default::default() };
        $client.clone().$method(request).await.map(tonic::Response::into_inner)
    }};
}

/// The first byte picks the call, and whether the rest goes alone or after a real token, to replace its fields.
pub fn seeds() -> Vec<Vec<u8>> {
    let task = TaskToken { kind: 2, workflow_id: "w".into(), scheduled_event_id: 5, ..Default::default() };
    let unwritten = History { events: vec![Default::default()] }.encode_to_vec().into();
    let page = PageToken { next_event_id: 2, end_event_id: Some(4), unwritten, ..Default::default() };
    let cursor = b"\x0a\x0e\x0a\x01\x00\x12\x06\x08\x01\x10\x01\x18\x01\x1a\x01w".to_vec();
    let tails = [task.encode_to_vec(), page.encode_to_vec(), cursor];
    let tail = |kind: usize| tails[usize::from(kind >= 3) + usize::from(kind >= 5)].clone();
    (0..2 * KINDS).map(|pick| [vec![pick as u8], tail(pick % KINDS)].concat()).collect()
}

pub fn run(input: &[u8]) -> bool {
    thread_local! {
        // Leaked, since a runtime cannot be dropped as its thread ends.
        static STAGE: &'static (Runtime, Stage) = {
            let runtime = Builder::new_current_thread().enable_all().build().unwrap();
            let stage = runtime.block_on(Stage::new());
            Box::leak(Box::new((runtime, stage)))
        };
    }
    let Some((&pick, tail)) = input.split_first() else { return false };
    let (kind, is_alone) = (usize::from(pick) % KINDS, usize::from(pick) / KINDS % 2 == 1);
    let (runtime, stage) = STAGE.with(|stage| *stage);
    let token = [if is_alone { &[] } else { stage.tokens[kind].as_slice() }, tail].concat();
    match runtime.block_on(stage.present(kind, token.clone())) {
        Ok(_) if kind < 3 => {
            let [given, taken] = [&stage.tokens[kind], &token].map(|it| TaskToken::decode(&it[..]).unwrap());
            // The stamp alone tells a run's workflow tasks apart.
            let scheduled_event_id =
                if kind == 0 { taken.scheduled_event_id } else { given.scheduled_event_id };
            assert_eq!(TaskToken { scheduled_event_id, ..taken }, given);
            true
        }
        Ok(_) => true,
        Err(status) if matches!(status.code(), Code::InvalidArgument | Code::NotFound) => false,
        Err(status) => panic!("{status}"),
    }
}

/// Three runs, of which one has an activity and a workflow task running.
struct Stage {
    _server: Server,
    client: WorkflowServiceClient<Channel>,
    /// A real one of each kind. That of a query is the workflow task's, with another kind.
    tokens: Vec<Vec<u8>>,
}

impl Stage {
    async fn new() -> Self {
        let mut settings = Settings::default();
        for (key, value) in [("store", ":memory:"), ("listen", "127.0.0.1:0"), ("http_listen", "")] {
            settings.set(key, value, "the fuzz target").unwrap();
        }
        let server = Server::start(&settings).await.unwrap();
        let client =
            WorkflowServiceClient::connect(format!("http://{}", server.grpc_address.unwrap())).await.unwrap();
        let (queue, mut task_token) = (Some(TaskQueue::from("q".to_owned())), Vec::new());
        for id in ["x", "y", "w"] {
            let started = call!(
                client,
                start_workflow_execution,
                StartWorkflowExecutionRequest {
                    workflow_id: id.into(),
                    workflow_type: Some("W".into()),
                    task_queue: queue.clone(),
                    workflow_task_timeout: wire_span(Duration::from_secs(120)),
                    request_eager_execution: true
                }
            );
            task_token = started.unwrap().eager_workflow_task.unwrap().task_token;
        }
        let activity = ScheduleActivityTaskCommandAttributes {
            activity_id: "a".into(),
            activity_type: Some("A".into()),
            task_queue: queue,
            start_to_close_timeout: wire_span(Duration::from_secs(1 << 30)),
            request_eager_execution: true,
            ..Default::default()
        };
        let done = call!(
            client,
            respond_workflow_task_completed,
            RespondWorkflowTaskCompletedRequest {
                task_token: task_token,
                commands: vec![Command { attributes: Some(activity.into()), ..Default::default() }],
                force_create_new_workflow_task: true,
                return_new_workflow_task: true
            }
        );
        let mut done = done.unwrap();
        let (task, activity) = (done.workflow_task.unwrap().task_token, done.activity_tasks.remove(0));
        let query = [&task[..], &TaskToken { kind: 3, ..Default::default() }.encode_to_vec()].concat();
        let mut stage = Self { _server: server, client, tokens: vec![activity.task_token, task, query] };
        for kind in 3..KINDS {
            let token = stage.present(kind, Vec::new()).await.unwrap();
            assert!(!token.is_empty());
            stage.tokens.push(token);
        }
        stage
    }

    /// Gives the next page's token, if any.
    async fn present(&self, kind: usize, token: Vec<u8>) -> tonic::Result<Vec<u8>> {
        let execution = Some(WorkflowExecution { workflow_id: "w".into(), run_id: String::new() });
        let client = &self.client;
        match kind {
            0 => call!(
                client,
                record_activity_task_heartbeat,
                RecordActivityTaskHeartbeatRequest { task_token: token }
            )
            .map(|_| Vec::new()),
            1 => call!(
                client,
                respond_workflow_task_failed,
                RespondWorkflowTaskFailedRequest { task_token: token }
            )
            .map(|_| Vec::new()),
            2 => call!(
                client,
                respond_query_task_completed,
                RespondQueryTaskCompletedRequest { task_token: token }
            )
            .map(|_| Vec::new()),
            3 => call!(
                client,
                get_workflow_execution_history,
                GetWorkflowExecutionHistoryRequest {
                    execution: execution,
                    maximum_page_size: 2,
                    next_page_token: token
                }
            )
            .map(|page| page.next_page_token),
            4 => call!(
                client,
                get_workflow_execution_history_reverse,
                GetWorkflowExecutionHistoryReverseRequest {
                    execution: execution,
                    maximum_page_size: 2,
                    next_page_token: token
                }
            )
            .map(|page| page.next_page_token),
            _ => call!(
                client,
                list_workflow_executions,
                ListWorkflowExecutionsRequest {
                    query: QUERIES[kind - 5].into(),
                    page_size: 1,
                    next_page_token: token
                }
            )
            .map(|page| page.next_page_token),
        }
    }
}
