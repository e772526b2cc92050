use outlast_sdk::client::TimeoutType;
use outlast_sdk::protos::enums::v1::EventType;
use outlast_sdk::{Activity, ActivityContext, Binary, Context, Error, ErrorKind, Result, Retry, Signal};
use outlast_sdk::{WorkflowHandle, join, try_join_all};
use serde::{Deserialize, Serialize};

use super::support::{DAY, Log, MOMENT, SECOND, Scene, scenarios};

scenarios!(
    a_wide_fan_out_keeps_its_order,
    retries_share_a_key_and_a_typed_error_ends_them,
    each_timeout_is_named,
    heartbeats_are_throttled_and_resumed,
    cancellation_waits_for_the_activity_and_then_compensates,
    a_lost_race_cancels_the_loser,
    local_activities_retry_and_outlast_their_task,
    a_local_activity_keeps_its_key_when_its_task_fails,
    an_oversized_result_fails_the_activity,
);

fn quickly(attempts: u32) -> Retry {
    Retry::attempts(attempts).delays(MOMENT, MOMENT)
}

async fn note(ctx: ActivityContext, line: String) -> Result<()> {
    Log::note(&ctx, line);
    Ok(())
}

async fn beat_until_cancelled(ctx: ActivityContext, (): ()) -> Result<()> {
    Log::note(&ctx, "started");
    while ctx.heartbeat(&()).is_ok() {
        tokio::time::sleep(MOMENT).await;
    }
    Log::note(&ctx, "stopped");
    Err(ctx.cancelled().await)
}

async fn a_wide_fan_out_keeps_its_order(scene: &Scene) -> Result<()> {
    async fn double(_: ActivityContext, number: u32) -> Result<u32> {
        Ok(number * 2)
    }
    async fn flow(ctx: Context, count: u32) -> Result<Vec<u32>> {
        try_join_all((0..count).map(|number| ctx.activity(double, number))).await
    }
    let _worker = scene.work(|worker| worker.workflow(flow).activity(double));
    assert_eq!(scene.run(flow, 40).await?, (0..80).step_by(2).collect::<Vec<_>>());
    Ok(())
}

async fn retries_share_a_key_and_a_typed_error_ends_them(scene: &Scene) -> Result<()> {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Declined {
        attempt: u32,
    }
    impl std::fmt::Display for Declined {
        fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
            f.write_str("declined")
        }
    }
    async fn charge(_: ActivityContext, (): ()) -> Result<()> {
        unreachable!("the test replaces this")
    }
    async fn flow(ctx: Context, (): ()) -> Result<()> {
        ctx.activity(charge, ()).retry(quickly(1)).await.unwrap_err();
        ctx.activity(charge, ()).retry(quickly(9)).await
    }
    let log = Log::default();
    let _worker = scene.work(|worker| {
        worker.workflow(flow).share(log.clone()).activity(charge).activity_as(charge, async |ctx, ()| {
            Log::note(&ctx, ctx.idempotency_key().await);
            match ctx.info().attempt {
                1 => Err(std::io::Error::other("the line is down"))?,
                2 => panic!("a panic is retried too"),
                attempt => Err(Error::typed(Declined { attempt }).non_retryable()),
            }
        })
    });
    let error = scene.run(flow, ()).await.unwrap_err();
    assert_eq!(
        (error.downcast(), error.to_string()),
        (Some(Declined { attempt: 3 }), "activity failed: declined".into())
    );
    let keys = log.lines();
    assert_eq!(keys.iter().map(|key| *key == keys[1]).collect::<Vec<_>>(), [false, true, true, true]);
    Ok(())
}

async fn each_timeout_is_named(scene: &Scene) -> Result<()> {
    async fn hang(ctx: ActivityContext, (): ()) -> Result<()> {
        Err(ctx.cancelled().await)
    }
    async fn flow(ctx: Context, (): ()) -> Result<Vec<String>> {
        let once = || ctx.activity(hang, ()).retry(quickly(1));
        let calls = [
            once().start_to_close(SECOND),
            once().schedule_to_start(SECOND).task_queue("nobody"),
            ctx.activity(hang, ()).start_to_close(SECOND).schedule_to_close(SECOND * 3 / 2),
            once().heartbeat_timeout(SECOND),
        ];
        let local = ctx.local_activity(hang, ()).start_to_close(MOMENT).retry(quickly(2));
        let (remote, local) = join(outlast_sdk::join_all(calls), local).await;
        Ok(remote
            .into_iter()
            .chain([local])
            .map(|result| format!("{:?}", result.unwrap_err().kind()))
            .collect())
    }
    let _worker = scene.work(|worker| worker.workflow(flow).activity(hang));
    use TimeoutType::*;
    let expected = [StartToClose, ScheduleToStart, ScheduleToClose, Heartbeat, StartToClose];
    assert_eq!(
        scene.run(flow, ()).await?,
        expected.map(|timeout| format!("{:?}", ErrorKind::TimedOut(timeout)))
    );
    Ok(())
}

async fn heartbeats_are_throttled_and_resumed(scene: &Scene) -> Result<()> {
    async fn count(ctx: ActivityContext, (): ()) -> Result<u32> {
        if let Some(reached) = ctx.progress()? {
            return Ok(reached);
        }
        for number in 1..=1000u32 {
            ctx.heartbeat(&number)?;
            tokio::task::yield_now().await;
        }
        Err(Error::new("crashed"))
    }
    async fn flow(ctx: Context, (): ()) -> Result<u32> {
        ctx.activity(count, ()).retry(quickly(2)).await
    }
    let worker = scene.work(|worker| worker.workflow(flow).activity(count));
    assert_eq!(scene.run(flow, ()).await?, 1000);
    assert_eq!(worker.metrics().heartbeats_sent, 1);
    Ok(())
}

async fn cancellation_waits_for_the_activity_and_then_compensates(scene: &Scene) -> Result<()> {
    async fn flow(ctx: Context, (): ()) -> Result<()> {
        ctx.saga(async |saga| {
            saga.on_failure(ctx.activity(note, "undo 1".to_owned()));
            saga.on_failure(ctx.activity(note, "undo 2".to_owned()));
            let activity = ctx.activity(beat_until_cancelled, ());
            let timer = ctx.sleep(DAY);
            let (activity, timer) = join(activity.heartbeat_timeout(2 * SECOND), timer).await;
            assert!(
                timer.unwrap_err().is_cancelled() && ctx.activity(note, "never".to_owned()).await.is_err()
            );
            activity
        })
        .await
    }
    let log = Log::default();
    let _worker = scene.work(|worker| {
        worker.workflow(flow).activity(note).activity(beat_until_cancelled).share(log.clone())
    });
    let handle = scene.start(flow, ()).await?;
    log.wait_for("started").await;
    handle.cancel().await?;
    assert!(handle.result().await.unwrap_err().is_cancelled());
    assert_eq!(log.lines(), ["started", "stopped", "undo 2", "undo 1"]);
    assert_eq!(scene.count(EventType::WorkflowExecutionCanceled).await, 1);
    Ok(())
}

async fn a_lost_race_cancels_the_loser(scene: &Scene) -> Result<()> {
    const GO: Signal<()> = Signal::named("go");
    async fn flow(ctx: Context, (): ()) -> Result<()> {
        // The first loses within the task that issued it, and the second before any worker takes it.
        outlast_sdk::race(ctx.activity(note, "never".to_owned()), async {}).await;
        assert_eq!(ctx.timeout(MOMENT, ctx.activity(note, String::new()).task_queue("nobody")).await?, None);
        outlast_sdk::race(
            ctx.activity(beat_until_cancelled, ()).heartbeat_timeout(2 * SECOND),
            ctx.signal(GO),
        )
        .await;
        ctx.timeout(DAY, ctx.signal(GO)).await.map(drop)
    }
    let log = Log::default();
    let _worker = scene.work(|worker| {
        worker.workflow(flow).activity(note).activity(beat_until_cancelled).share(log.clone())
    });
    let handle = scene.start(flow, ()).await?;
    for line in ["started", "stopped"] {
        log.wait_for(line).await;
        handle.signal(GO, ()).await?;
    }
    handle.result().await?;
    assert_eq!(log.lines(), ["started", "stopped"]);
    assert_eq!(scene.count(EventType::ActivityTaskCancelRequested).await, 2);
    assert_eq!(scene.count(EventType::TimerCanceled).await, 1);
    Ok(())
}

async fn local_activities_retry_and_outlast_their_task(scene: &Scene) -> Result<()> {
    async fn slow(ctx: ActivityContext, (): ()) -> Result<u32> {
        Log::note(&ctx, ctx.info().attempt);
        tokio::time::sleep(2 * SECOND).await;
        if ctx.info().attempt == 1 { Err(Error::new("again")) } else { Ok(7) }
    }
    async fn flow(ctx: Context, (): ()) -> Result<u32> {
        let meanwhile = async {
            ctx.sleep(MOMENT).await?;
            ctx.local_activity(note, "meanwhile".to_owned()).await
        };
        let (number, ()) =
            outlast_sdk::try_join(ctx.local_activity(slow, ()).retry(quickly(2)), meanwhile).await?;
        ctx.sleep(MOMENT).await?;
        Ok(number)
    }
    let log = Log::default();
    let _worker = scene.work(|worker| worker.workflow(flow).activity(slow).activity(note).share(log.clone()));
    assert_eq!(scene.start(flow, ()).task_timeout(2 * SECOND).await?.result().await?, 7);
    let mut lines = log.lines();
    lines.sort();
    assert_eq!(lines, ["1", "2", "meanwhile"]);
    assert_eq!(scene.count(EventType::WorkflowTaskTimedOut).await, 0);
    Ok(())
}

async fn a_local_activity_keeps_its_key_when_its_task_fails(scene: &Scene) -> Result<()> {
    const TIP: Signal<()> = Signal::named("tip");
    async fn pay(ctx: ActivityContext, what: String) -> Result<()> {
        Log::note(&ctx, format!("{what} {}", ctx.idempotency_key().await));
        match ctx.shared::<Log>().lines().len() {
            1 => Err(Error::new("again")),
            // The workflow may not end past a signal, so the task fails and this result is lost.
            2 => ctx.shared::<WorkflowHandle<()>>().signal(TIP, ()).await,
            _ => Ok(()),
        }
    }
    async fn flow(ctx: Context, (): ()) -> Result<()> {
        let pay = |what: &str| ctx.local_activity(pay, what.to_owned()).retry(quickly(2));
        // Were the first task to run again with the signal, the tip would take the bill's place.
        if ctx.try_signal(TIP).is_some() {
            pay("tip").await?;
        }
        pay("bill").await?;
        if ctx.try_signal(TIP).is_some() { pay("tip").await } else { Ok(()) }
    }
    let log = Log::default();
    let _worker = scene.work(|it| it.workflow(flow).activity(pay).share(log.clone()).share(scene.handle()));
    scene.run(flow, ()).await?;
    let lines = log.lines();
    let [bill, retried, repeated, tip] = &lines[..] else { panic!("{lines:?}") };
    assert!(bill.starts_with("bill") && bill == retried && bill == repeated, "{lines:?}");
    assert!(tip.starts_with("tip") && tip[4..] != bill[5..], "{lines:?}");
    assert_eq!(scene.count(EventType::WorkflowTaskFailed).await, 1);
    Ok(())
}

async fn an_oversized_result_fails_the_activity(scene: &Scene) -> Result<()> {
    const HUGE: Activity<(), Binary> = Activity::named("huge");
    async fn flow(ctx: Context, (): ()) -> Result<()> {
        ctx.activity(HUGE, ()).await.map(drop)
    }
    let _worker = scene
        .work(|worker| worker.workflow(flow).activity_as(HUGE, async |_, ()| Ok(Binary(vec![0; 5 << 20]))));
    let error = scene.run(flow, ()).await.unwrap_err();
    assert!(error.message().starts_with("the result is too large"), "{error}");
    Ok(())
}
