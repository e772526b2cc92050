//! Activities that were given no limit on an attempt.

use std::time::Duration;

use outlast::Embedded;
use outlast_sdk::protos::enums::v1::{EventType, TimeoutType};
use outlast_sdk::protos::failure::v1::failure::FailureInfo;
use outlast_sdk::protos::history::v1::history_event::Attributes;
use outlast_sdk::{Activity, ActivityContext, Context, Result, Retry, join, try_join, try_join_all};

use super::support::{DAY, Log, SECOND, Scene};

#[tokio::test]
async fn an_attempt_may_take_over_a_minute() -> Result<()> {
    async fn slow(ctx: ActivityContext, heartbeats: bool) -> Result<u32> {
        for _ in 0..61 {
            tokio::time::sleep(SECOND).await;
            if heartbeats {
                ctx.heartbeat(&())?;
            }
        }
        Ok(ctx.info().attempt)
    }
    async fn flow(ctx: Context, (): ()) -> Result<(Vec<u32>, u32)> {
        let once = |heartbeats: bool| ctx.activity(slow, heartbeats).retry(Retry::attempts(1));
        let calls =
            [once(false), once(false).schedule_to_close(DAY), once(true).heartbeat_timeout(30 * SECOND)];
        try_join(try_join_all(calls), ctx.local_activity(slow, false).retry(Retry::attempts(1))).await
    }
    let queue = Embedded::open(":memory:").await?.client().task_queue("queue");
    let _worker = queue.worker().workflow(flow).activity(slow).spawn();
    let handle = queue.start(flow, "id", ()).task_timeout(60 * SECOND).await?;
    assert_eq!(handle.result().await?, (vec![1, 1, 1], 1));
    Ok(())
}

#[tokio::test]
async fn an_attempt_is_retried_once_its_worker_falls_silent() {
    async fn work(ctx: ActivityContext, (): ()) -> Result<u32> {
        if ctx.info().attempt == 1 {
            Log::note(&ctx, "started");
            std::future::pending::<()>().await;
        }
        Ok(ctx.info().attempt)
    }
    async fn flow(ctx: Context, (): ()) -> Result<u32> {
        ctx.activity(work, ()).await
    }
    let scenario = async |scene: &Scene| {
        let log = Log::default();
        // Ending a runtime stops its worker without a word to the server.
        let first_runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let first = {
            let _inside = first_runtime.enter();
            scene.work(|it| it.workflow(flow).activity(work).share(log.clone()))
        };
        let handle = scene.start(flow, ()).await?;
        log.wait_for("started").await;
        first_runtime.shutdown_background();
        std::mem::forget(first);

        let _second = scene.work(|it| it.workflow(flow).activity(work));
        assert_eq!(handle.result().await?, 2);
        let started = scene.wait_for(EventType::ActivityTaskStarted).await.attributes;
        let Some(Attributes::ActivityTaskStartedEventAttributes(started)) = started else { unreachable!() };
        let cause = started.last_failure.unwrap().failure_info;
        let Some(FailureInfo::TimeoutFailureInfo(timeout)) = cause else { panic!("{cause:?}") };
        assert_eq!(timeout.timeout_type(), TimeoutType::Heartbeat);
        Ok(())
    };
    Scene::play(100, scenario).await;
}

#[tokio::test]
async fn an_activity_on_another_queue_is_foreign_whatever_its_name() {
    async fn work(_: ActivityContext, (): ()) -> Result<()> {
        Ok(())
    }
    async fn flow(ctx: Context, (): ()) -> Result<()> {
        ctx.activity(work, ()).task_queue("python").schedule_to_close(DAY).await
    }
    let scenario = async |scene: &Scene| {
        let _worker = scene.work(|it| it.workflow(flow).activity(work));
        scene.start(flow, ()).await?;
        let event = scene.wait_for(EventType::ActivityTaskScheduled).await.attributes;
        let Some(Attributes::ActivityTaskScheduledEventAttributes(call)) = event else { unreachable!() };
        assert_eq!(call.heartbeat_timeout.unwrap_or_default().seconds, 0);
        Ok(())
    };
    Scene::play(100, scenario).await;
}

/// A worker of another SDK sends no heartbeats unless its code does.
#[tokio::test]
async fn an_activity_of_another_program_keeps_its_minute_and_any_limit_of_its_own() {
    const FOREIGN: Activity<(), ()> = Activity::named("foreign");
    async fn flow(ctx: Context, (): ()) -> Result<()> {
        join(ctx.activity(FOREIGN, ()), ctx.activity(FOREIGN, ()).schedule_to_close(DAY)).await.0
    }
    let scenario = async |scene: &Scene| {
        let _worker = scene.work(|it| it.workflow(flow));
        scene.start(flow, ()).await?;
        scene.wait_for(EventType::ActivityTaskScheduled).await;
        let timeouts = scene.events().await.into_iter().filter_map(|event| match event.attributes? {
            Attributes::ActivityTaskScheduledEventAttributes(it) => {
                Duration::try_from(it.heartbeat_timeout.unwrap_or_default()).ok()
            }
            _ => None,
        });
        assert_eq!(timeouts.collect::<Vec<_>>(), [60 * SECOND, Duration::ZERO]);
        Ok(())
    };
    Scene::play(100, scenario).await;
}
