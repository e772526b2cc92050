//! Which runs and activities hold a permit under a queue's caps, and for how long.

use outlast_proto::api::*;
use outlast_proto::own::{self, Cap, QueueCapsRequest, QueueCapsResponse};

use crate::support::*;

const KEY: &str = "acme";

fn keyed(key: &str) -> Option<Priority> {
    Some(Priority { fairness_key: key.into(), ..Default::default() })
}

fn finish() -> CommandKind {
    CompleteWorkflowExecutionCommandAttributes::default().into()
}

impl Fixture {
    async fn caps(&self, activities: Option<u32>, workflows: Option<u32>) -> QueueCapsResponse {
        let [activities, workflows] =
            [activities, workflows].map(|cap| cap.map(|_| Cap { running_max: cap }));
        let (namespace, task_queue, fairness_key) = ("default".into(), QUEUE.into(), KEY.into());
        let request = QueueCapsRequest { namespace, task_queue, fairness_key, activities, workflows };
        let mut client = tonic::client::Grpc::new(self.channel.clone());
        client.ready().await.unwrap();
        let path = own::path::<QueueCapsRequest>().try_into().unwrap();
        let codec = tonic_prost::ProstCodec::default();
        client.unary(tonic::Request::new(request), path, codec).await.unwrap().into_inner()
    }

    /// The key's running activities and workflows.
    async fn running(&self) -> (u64, u64) {
        let caps = self.caps(None, None).await;
        (caps.activities.keys[KEY].running, caps.workflows.keys[KEY].running)
    }

    async fn start_keyed(
        &self,
        id: &str,
        amend: impl FnOnce(&mut StartWorkflowExecutionRequest),
    ) -> StartWorkflowExecutionResponse {
        let workflow_task_timeout = Some(Duration { seconds: 120, nanos: 0 });
        let mut request = StartWorkflowExecutionRequest {
            priority: keyed(KEY),
            workflow_task_timeout,
            ..start_request(id)
        };
        amend(&mut request);
        self.client.clone().start_workflow_execution(request).await.unwrap().into_inner()
    }

    /// Requires the next workflow task to be of this id.
    async fn decide_for(&self, id: &str, commands: impl IntoIterator<Item = CommandKind>) {
        assert_eq!(self.decide(commands).await.workflow_execution.unwrap().workflow_id, id);
    }

    /// Any task that could go would be served before this one, which has the lowest priority.
    async fn assert_all_wait(&self) {
        let last = Some(Priority { priority_key: 5, ..Default::default() });
        self.start_keyed("last", |request| request.priority = last).await;
        self.decide_for("last", [finish()]).await;
    }

    async fn terminate(&self, id: &str) {
        let workflow_execution = execution(id);
        call!(self.terminate_workflow_execution, TerminateWorkflowExecutionRequest { workflow_execution })
            .await
            .unwrap();
    }

    async fn reset(&self, id: &str, request_id: &str) {
        let workflow_execution = execution(id);
        let request_id = request_id.to_owned();
        let reset = call!(
            self.reset_workflow_execution,
            ResetWorkflowExecutionRequest {
                workflow_execution,
                request_id,
                workflow_task_finish_event_id: 3
            }
        );
        reset.await.unwrap();
    }
}

/// With room for one workflow of the key.
async fn capped() -> Fixture {
    let server = Fixture::new(&[]).await;
    server.caps(None, Some(1)).await;
    server
}

#[tokio::test]
async fn starts_wait_in_order_while_the_running_workflow_goes_on() {
    let server = capped().await;
    for id in ["a", "b", "c", "d"] {
        server.start_keyed(id, |_| {}).await;
    }
    server.decide_for("a", []).await;
    let server = server.restart().await;
    for id in ["b", "a"] {
        let workflow_execution = execution(id);
        let signal_name = "go".into();
        call!(
            server.signal_workflow_execution,
            SignalWorkflowExecutionRequest { workflow_execution, signal_name }
        )
        .await
        .unwrap();
    }
    server.decide_for("a", []).await;
    server.terminate("c").await;
    server.assert_all_wait().await;
    server.terminate("a").await;
    server.decide_for("b", [finish()]).await;
    server.decide_for("d", []).await;
    assert_eq!(server.running().await, (0, 1));
    server.finish().await;
}

#[tokio::test]
async fn continuing_keeps_the_permit_and_a_retry_waits_again() {
    let server = capped().await;
    let retry_policy =
        RetryPolicy { initial_interval: Some(Duration { seconds: 0, nanos: 1000 }), ..Default::default() };
    server.start_keyed("a", |_| {}).await;
    server.start_keyed("b", |_| {}).await;
    let again = ContinueAsNewWorkflowExecutionCommandAttributes {
        retry_policy: Some(retry_policy),
        ..Default::default()
    };
    server.decide_for("a", [again.into()]).await;
    server
        .decide_for(
            "a",
            [FailWorkflowExecutionCommandAttributes { failure: Some(Failure::default()) }.into()],
        )
        .await;
    server.decide_for("b", []).await;
    server.assert_all_wait().await;
    server.terminate("b").await;
    server.decide_for("a", []).await;
    server.finish().await;
}

#[tokio::test]
async fn a_reset_keeps_a_permit_but_never_gains_one() {
    let server = capped().await;
    server.start_keyed("closed", |_| {}).await;
    server.decide_for("closed", [finish()]).await;
    server.start_keyed("open", |_| {}).await;
    server.decide_for("open", []).await;
    server.reset("closed", "1").await;
    server.reset("open", "2").await;
    server.decide_for("open", []).await;
    server.assert_all_wait().await;
    server.terminate("open").await;
    server.decide_for("closed", []).await;
    server.finish().await;
}

#[tokio::test]
async fn a_child_runs_on_its_parents_permit_only_with_its_parents_key() {
    let server = capped().await;
    let child = |id: &str| StartChildWorkflowExecutionCommandAttributes {
        workflow_id: id.into(),
        workflow_type: Some("Child".into()),
        priority: keyed(KEY),
        ..Default::default()
    };
    let decide_all = async |count| {
        let mut ids = Vec::new();
        for _ in 0..count {
            ids.push(server.decide([]).await.workflow_execution.unwrap().workflow_id);
        }
        ids.sort();
        ids
    };
    server.start_keyed("parent", |_| {}).await;
    server.decide_for("parent", [child("own").into()]).await;
    assert_eq!(decide_all(2).await, ["own", "parent"]);
    server.start("stranger").await;
    server.decide_for("stranger", [child("other").into()]).await;
    server.decide_for("stranger", []).await;
    eventually(async || server.describe("other").await.ok()?.pending_workflow_task).await;
    server.assert_all_wait().await;
    assert_eq!(server.running().await, (0, 1));
    server.finish().await;
}

#[tokio::test]
async fn nothing_starts_eagerly_under_a_cap() {
    let server = Fixture::new(&[]).await;
    let start =
        async |id| server.start_keyed(id, |it| it.request_eager_execution = true).await.eager_workflow_task;
    let schedule = async |task: PollWorkflowTaskQueueResponse| {
        let eager = ScheduleActivityTaskCommandAttributes { request_eager_execution: true, ..activity("a") };
        let task_token = task.task_token;
        let commands = vec![Command { attributes: Some(eager.into()), ..Default::default() }];
        let response = call!(
            server.respond_workflow_task_completed,
            RespondWorkflowTaskCompletedRequest { task_token, commands }
        );
        response.await.unwrap().activity_tasks.len()
    };
    assert_eq!(schedule(start("a").await.unwrap()).await, 1);
    let task = start("b").await.unwrap();
    server.caps(Some(1), Some(2)).await;
    assert_eq!((schedule(task).await, start("c").await), (0, None));
    server.assert_all_wait().await;
    assert_eq!(server.running().await, (1, 2));
    server.finish().await;
}

#[tokio::test]
async fn an_attempt_holds_its_permit_until_it_ends_or_its_workflow_does() {
    let server = Fixture::new(&[]).await;
    server.caps(Some(1), None).await;
    server.start_keyed("w", |_| {}).await;
    server.decide([activity("a").into(), activity("b").into()]).await;
    let task_token = server.poll_activity().await.task_token;
    let moving = call!(
        server.update_activity_options,
        UpdateActivityOptionsRequest {
            execution: execution("w"),
            activity: Some(update_activity_options_request::Activity::Id("a".into())),
            activity_options: Some(ActivityOptions {
                task_queue: Some("other".to_owned().into()),
                ..Default::default()
            }),
            update_mask: Some(FieldMask { paths: vec!["task_queue.name".into()] }),
        }
    );
    moving.await.unwrap();
    assert_eq!(server.running().await, (1, 1));
    let failure_info = Some(FailureInfo::ApplicationFailureInfo(Default::default()));
    let failure = Some(Failure { failure_info, ..Default::default() });
    call!(server.respond_activity_task_failed, RespondActivityTaskFailedRequest { task_token, failure })
        .await
        .unwrap();
    assert_eq!(server.poll_activity().await.activity_id, "b");
    server.terminate("w").await;
    assert_eq!(server.running().await, (0, 0));
    server.finish().await;
}
