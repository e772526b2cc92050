//! Bad input gets the right status, names its field, and changes nothing.

use outlast_proto::api::*;
use tonic::Code;
use tonic::codec::CompressionEncoding;

use crate::support::*;

#[track_caller]
fn check<T: std::fmt::Debug>(answer: tonic::Result<T>, code: Code, words: &str) {
    let status = answer.unwrap_err();
    assert!(status.code() == code && status.message().contains(words), "{status}");
}

fn payloads(bytes: usize) -> Option<Payloads> {
    Some(Payloads { payloads: vec![Payload { data: vec![7; bytes], ..Default::default() }] })
}

#[tokio::test]
async fn a_bad_start_names_its_field_and_starts_nothing() {
    fn seconds(seconds: i64) -> Option<Duration> {
        Some(Duration { seconds, nanos: 0 })
    }
    type Spoil = fn(&mut StartWorkflowExecutionRequest);
    let cases: [(&str, Spoil); _] = [
        ("namespace", |it| it.namespace.clear()),
        ("workflow_id", |it| it.workflow_id.clear()),
        ("workflow_id", |it| it.workflow_id = "x".repeat(1001)),
        ("workflow_type", |it| it.workflow_type = None),
        ("task_queue", |it| it.task_queue = None),
        ("task_queue", |it| it.task_queue = Some("q".repeat(1001).into())),
        ("request_id", |it| it.request_id = "r".repeat(1001)),
        ("identity", |it| it.identity = "i".repeat(1001)),
        ("workflow_run_timeout", |it| it.workflow_run_timeout = seconds(-1)),
        ("workflow_task_timeout", |it| it.workflow_task_timeout = Some(Duration { seconds: 0, nanos: -1 })),
        ("workflow_execution_timeout", |it| it.workflow_execution_timeout = seconds(i64::MAX)),
        ("workflow_start_delay", |it| it.workflow_start_delay = seconds(i64::MIN)),
        ("workflow_id_reuse_policy", |it| it.workflow_id_reuse_policy = 99),
        ("cron_schedule", |it| it.cron_schedule = "0 0 31 2 *".into()),
        ("backoff_coefficient", |it| it.retry_policy.get_or_insert_default().backoff_coefficient = f64::NAN),
        ("maximum_attempts", |it| it.retry_policy.get_or_insert_default().maximum_attempts = -1),
        ("priority_key", |it| it.priority.get_or_insert_default().priority_key = -1),
        ("input", |it| it.input = payloads(3 << 20)),
        ("memo", |it| it.memo = Some(Memo { fields: [("m".into(), vec![0; 3 << 20].into())].into() })),
        ("Nobody", |it| {
            it.search_attributes =
                Some(SearchAttributes { indexed_fields: [("Nobody".into(), b"1".into())].into() })
        }),
    ];
    let mut server = Fixture::new(&[]).await;
    for (field, spoil) in cases {
        let mut request = start_request("w");
        spoil(&mut request);
        check(server.client.start_workflow_execution(request).await, Code::InvalidArgument, field);
        check(server.describe("w").await, Code::NotFound, "not found");
    }
    let elsewhere = StartWorkflowExecutionRequest { namespace: "nowhere".into(), ..start_request("w") };
    check(server.client.start_workflow_execution(elsewhere).await, Code::NotFound, "nowhere");
    server.finish().await;
}

#[tokio::test]
async fn an_oversized_message_gets_the_words_that_stop_retries() {
    let mut server = Fixture::new(&[]).await;
    let huge = StartWorkflowExecutionRequest { input: payloads(5 << 20), ..start_request("w") };
    let plain = server.client.start_workflow_execution(huge.clone()).await;
    check(plain, Code::ResourceExhausted, "grpc: received message larger than max");

    let mut zipping = server.client.clone().send_compressed(CompressionEncoding::Gzip);
    let zipped = zipping.start_workflow_execution(huge).await;
    check(zipped, Code::ResourceExhausted, "grpc: received message after decompression larger than max");
    assert!(zipping.start_workflow_execution(start_request("w")).await.unwrap().into_inner().started);
    server.finish().await;
}

#[tokio::test]
async fn a_damaged_token_completes_nothing() {
    let server = Fixture::new(&[]).await;
    server.start("w").await;
    let workflow_token = server.decide([activity("a").into()]).await.task_token;
    let token = server.poll_activity().await.task_token;
    let complete = async |task_token| {
        call!(server.respond_activity_task_completed, RespondActivityTaskCompletedRequest { task_token })
            .await
    };
    for garbage in [Vec::new(), b"bogus".to_vec(), vec![0xff; 5000], workflow_token] {
        check(complete(garbage).await, Code::InvalidArgument, "task_token");
    }
    for index in 0..token.len() {
        let mut flipped = token.clone();
        flipped[index] ^= 0x41;
        for damaged in [flipped, token[..index].to_vec()] {
            let code = complete(damaged).await.unwrap_err().code();
            assert!([Code::InvalidArgument, Code::NotFound].contains(&code), "byte {index}: {code}");
        }
    }
    let page = call!(
        server.get_workflow_execution_history,
        GetWorkflowExecutionHistoryRequest { execution: execution("w"), next_page_token: b"bogus".to_vec() }
    );
    check(page.await, Code::InvalidArgument, "next_page_token");
    complete(token).await.unwrap();
    server.finish().await;
}

#[tokio::test]
async fn a_failure_too_deep_to_read_back_loses_its_deepest_causes() {
    let server = Fixture::new(&[]).await;
    server.start("w").await;
    let task_token = server.poll().await.task_token;
    let fail = async |depth| {
        let nest =
            |cause: Option<Failure>, _| Some(Failure { cause: cause.map(Box::new), ..Default::default() });
        let task_token = task_token.clone();
        let failure = (0..depth).fold(None, nest);
        call!(server.respond_workflow_task_failed, RespondWorkflowTaskFailedRequest { task_token, failure })
            .await
    };
    check(fail(150).await, Code::InvalidArgument, "recursion limit");
    fail(86).await.unwrap();
    let event = server.poll().await.history.unwrap().events.remove(3);
    let Some(EventKind::WorkflowTaskFailedEventAttributes(failed)) = event.attributes else {
        panic!("{event:?}");
    };
    assert_eq!(std::iter::successors(failed.failure.as_ref(), |it| it.cause.as_deref()).count(), 80);
    server.finish().await;
}
