//! Tasks reach a worker once, whatever happens to polls, the cache and the server.

use std::collections::BTreeSet;

use outlast_core::Time;
use outlast_proto::api::*;

use crate::support::*;

#[tokio::test]
async fn a_backlog_larger_than_the_window_outlives_a_restart_in_order() {
    let server = Fixture::new(&[]).await;
    server.start("w").await;
    server.decide((0..700).map(|id| activity(&id.to_string()).into())).await;
    let server = server.restart().await;
    for id in 0..700 {
        assert_eq!(server.poll_activity().await.activity_id, id.to_string());
    }
    server.finish().await;
}

#[tokio::test]
async fn a_cancelled_poll_takes_no_task_with_it() {
    let server = Fixture::new(&[]).await;
    tokio::time::timeout(std::time::Duration::from_millis(100), server.poll_activity()).await.unwrap_err();
    server.start("w").await;
    server.decide([activity("a").into()]).await;
    let task = server.poll_activity().await;
    assert_eq!((task.activity_id.as_str(), task.attempt), ("a", 1));
    server.finish().await;
}

#[tokio::test]
async fn more_timers_than_a_page_all_fire_with_nothing_cached() {
    let server = Fixture::new(&[("cache_bytes", "0"), ("limits.namespace_calls_in_line", "2500")]).await;
    let start = |id: usize| {
        let workflow_start_delay = Some(Duration { seconds: 1, nanos: 0 });
        let mut client = server.client.clone();
        let request = start_request(&id.to_string());
        async move {
            client
                .start_workflow_execution(StartWorkflowExecutionRequest { workflow_start_delay, ..request })
                .await
        }
    };
    let starts: tokio::task::JoinSet<_> = (0..2500).map(start).collect();
    assert!(starts.join_all().await.iter().all(Result::is_ok));
    let server = server.restart().await;
    let mut woken = BTreeSet::new();
    while woken.len() < 2500 {
        let task = server.poll().await;
        assert!(task.attempt > 1 || woken.insert(task.workflow_execution.unwrap().workflow_id));
    }
    server.finish().await;
}

#[tokio::test]
async fn timers_that_fall_due_close_together_fire_together_and_never_early() {
    let server = Fixture::new(&[]).await;
    server.start("w").await;
    let timer = |ms: i32| StartTimerCommandAttributes {
        timer_id: ms.to_string(),
        start_to_fire_timeout: Some(Duration { seconds: 0, nanos: ms * 1_000_000 }),
    };
    server.decide((1..=300).map(|ms| timer(ms).into())).await;
    let times_of = |history: &[HistoryEvent], kind| {
        let events = history.iter().filter(|event| event.event_type() == kind);
        Vec::from_iter(events.map(|event| Time::from(event.event_time.unwrap()).micros))
    };
    let history = eventually(async || {
        Some(server.history("w").await).filter(|it| times_of(it, EventType::TimerFired).len() == 300)
    })
    .await;
    let (started, fired) =
        (times_of(&history, EventType::TimerStarted), times_of(&history, EventType::TimerFired));
    assert!((0..300).all(|index| fired[index] - started[index] >= (index as i64 + 1) * 1000));
    // One wake in 10 ms, and a few that a read of the store's deadlines may bring forward. A slow machine has fewer.
    let wakes = BTreeSet::from_iter(fired).len();
    assert!(wakes <= 35, "{wakes}");
    server.finish().await;
}

#[tokio::test]
async fn a_long_history_reaches_a_worker_in_pages() {
    let server = Fixture::new(&[]).await;
    server.start("w").await;
    for _ in 0..5 {
        let input = Some(Payloads { payloads: vec![vec![1; 600_000].into()] });
        let signal = call!(
            server.signal_workflow_execution,
            SignalWorkflowExecutionRequest {
                workflow_execution: execution("w"),
                signal_name: "s".into(),
                input,
            }
        );
        signal.await.unwrap();
    }
    // The second attempt's own events are not stored, and must still end its last page.
    let task_token = server.poll().await.task_token;
    call!(server.respond_workflow_task_failed, RespondWorkflowTaskFailedRequest { task_token })
        .await
        .unwrap();
    let task = server.poll().await;
    let mut events = task.history.unwrap().events;
    let mut token = task.next_page_token;
    let mut pages = 1;
    while !token.is_empty() {
        let page = call!(
            server.get_workflow_execution_history,
            GetWorkflowExecutionHistoryRequest { execution: execution("w"), next_page_token: token }
        );
        let page = page.await.unwrap();
        events.extend(page.history.unwrap().events);
        token = page.next_page_token;
        pages += 1;
    }
    assert!(pages > 1);
    assert_eq!(events.iter().map(|event| event.event_id).collect::<Vec<_>>(), (1..=11).collect::<Vec<_>>());
    assert_eq!((task.started_event_id, events), (11, server.history("w").await));
    server.finish().await;
}

#[tokio::test]
async fn a_deleted_workflow_ends_its_children_first() {
    let server = Fixture::new(&[]).await;
    server.start("parent").await;
    let child = StartChildWorkflowExecutionCommandAttributes {
        workflow_id: "child".into(),
        workflow_type: Some("Child".into()),
        ..Default::default()
    };
    server.decide([child.into()]).await;
    call!(
        server.delete_workflow_execution,
        DeleteWorkflowExecutionRequest { workflow_execution: execution("parent") }
    )
    .await
    .unwrap();
    let server = server.restart().await;
    eventually(async || server.describe("parent").await.err()).await;
    let child = server.describe("child").await.unwrap().workflow_execution_info.unwrap();
    assert_eq!(child.status(), WorkflowExecutionStatus::Terminated);
    server.finish().await;
}
