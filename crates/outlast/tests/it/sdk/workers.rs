use outlast_sdk::protos::enums::v1::EventType;
use outlast_sdk::protos::history::v1::history_event::Attributes;
use outlast_sdk::worker::Settings;
use outlast_sdk::{
    ActivityContext, Context, Query, Replayer, Result, Signal, Update, Workflow, try_join_all,
};

use super::support::{Log, MOMENT, SECOND, Scene, eventually, scenarios};

scenarios!(
    broken_code_fails_the_task_until_it_is_mended,
    a_changed_workflow_is_caught_and_then_patched,
    evicted_runs_are_rebuilt_from_paged_history,
    shutdown_hands_a_long_activity_to_the_next_worker,
    the_smallest_worker_works_and_a_smaller_one_is_refused,
);

const FLOW: Workflow<(), u32> = Workflow::named("flow");
const GO: Signal<()> = Signal::named("go");

async fn task_failure(scene: &Scene) -> String {
    match scene.wait_for(EventType::WorkflowTaskFailed).await.attributes {
        Some(Attributes::WorkflowTaskFailedEventAttributes(failed)) => failed.failure.unwrap().message,
        _ => unreachable!(),
    }
}

async fn broken_code_fails_the_task_until_it_is_mended(scene: &Scene) -> Result<()> {
    let broken = scene.work(|worker| {
        worker.workflow_as(FLOW, async |_, ()| {
            tokio::time::sleep(SECOND).await;
            Ok(0)
        })
    });
    let handle = scene.start(FLOW, ()).task_timeout(SECOND).await?;
    let message = task_failure(scene).await;
    assert!(message.contains("used a Tokio timer") && message.contains(file!()), "{message}");
    // The second attempt is transient, and so is the one that succeeds.
    eventually(async || (broken.metrics().workflow_tasks_failed > 1).then_some(())).await;
    broken.shutdown().await?;
    let _mended =
        scene.work(|worker| worker.workflow_as(FLOW, async |ctx, ()| ctx.sleep(MOMENT).await.map(|()| 1)));
    assert_eq!(handle.result().await?, 1);
    Ok(())
}

async fn a_changed_workflow_is_caught_and_then_patched(scene: &Scene) -> Result<()> {
    async fn old(ctx: Context, (): ()) -> Result<u32> {
        ctx.sleep(MOMENT).await?;
        ctx.signal(GO).await.map(|()| 1)
    }
    async fn new(ctx: Context, (): ()) -> Result<u32> {
        ctx.signal(GO).await.map(|()| 2)
    }
    async fn patched(ctx: Context, (): ()) -> Result<u32> {
        if ctx.patched("no-wait") { new(ctx, ()).await } else { old(ctx, ()).await }
    }
    let worker = scene.work(|worker| worker.workflow_as(FLOW, old));
    let handle = scene.start(FLOW, ()).task_timeout(SECOND).await?;
    eventually(async || (scene.count(EventType::WorkflowTaskCompleted).await == 2).then_some(())).await;
    worker.shutdown().await?;

    let query = format!("WorkflowId='{}'", scene.id());
    let check = async |replayer: Replayer| replayer.replay_matching(&scene.client, &query).await.unwrap();
    eventually(async || (check(Replayer::new().workflow_as(FLOW, patched)).await.passed == 1).then_some(()))
        .await;
    assert_eq!(check(Replayer::new().workflow_as(FLOW, new)).await.failures.len(), 1);

    let worker = scene.work(|worker| worker.workflow_as(FLOW, new));
    handle.signal(GO, ()).await?;
    let message = task_failure(scene).await;
    assert!(
        message.contains("at event 5: the history has timer `1`") && message.contains(file!()),
        "{message}"
    );
    worker.shutdown().await?;

    let _worker = scene.work(|worker| worker.workflow_as(FLOW, patched));
    assert_eq!(handle.result().await?, 1);
    assert_eq!(scene.start(FLOW, ()).with_signal(GO, ()).await?.result().await?, 2);
    Ok(())
}

async fn evicted_runs_are_rebuilt_from_paged_history(scene: &Scene) -> Result<()> {
    const COUNT: Query<(), u32> = Query::named("count");
    const TAKE: Update<(), u32> = Update::named("take");
    async fn count(ctx: Context, (): ()) -> Result<()> {
        let count = ctx.state(0);
        ctx.on_signal(GO, move |()| count.update(|count| *count += 1));
        ctx.on_query(COUNT, move |()| count.get());
        ctx.on_update(TAKE, async move |()| Ok(count.update(std::mem::take)));
        Err(ctx.cancelled().await)
    }
    let long = scene.start(count, ()).await?;
    let short = scene.queue.start(count, format!("{}-2", scene.id()), ()).await?;
    // Each signal is a batch of its own, and a page holds 256.
    for _ in 0..30 {
        try_join_all((0..10).map(|_| long.signal(GO, ()))).await?;
    }
    let settings = Settings { cached_workflows_max: scene.is_cached().into(), ..scene.settings.clone() };
    let worker = scene.work(|worker| worker.settings(settings).workflow(count));
    for expected in [300, 1] {
        assert_eq!(short.update(TAKE, ()).await?, 0);
        assert_eq!(long.query(COUNT, ()).await?, expected);
        assert_eq!(long.update(TAKE, ()).await?, expected);
        long.signal(GO, ()).await?;
    }
    let metrics = worker.metrics();
    assert!(metrics.cache_misses > 0 && (metrics.cache_evictions > 0) == scene.is_cached(), "{metrics:?}");
    assert_eq!(metrics.workflow_tasks_failed, 0);
    Ok(())
}

async fn shutdown_hands_a_long_activity_to_the_next_worker(scene: &Scene) -> Result<()> {
    async fn long(ctx: ActivityContext, (): ()) -> Result<u32> {
        if let Some(progress) = ctx.progress()? {
            return Ok(progress);
        }
        Log::note(&ctx, "long");
        let stopped = ctx.cancelled().await;
        ctx.heartbeat(&40).and(Err(stopped))
    }
    async fn short(ctx: ActivityContext, (): ()) -> Result<u32> {
        Log::note(&ctx, "short");
        tokio::time::sleep(SECOND / 2).await;
        Ok(ctx.info().attempt)
    }
    async fn flow(ctx: Context, (): ()) -> Result<(u32, u32)> {
        outlast_sdk::try_join(ctx.activity(long, ()), ctx.activity(short, ())).await
    }
    let log = Log::default();
    let settings = Settings { shutdown_grace: 2 * SECOND, ..scene.settings.clone() };
    let work = || {
        scene.work(|it| {
            it.settings(settings.clone()).workflow(flow).activity(long).activity(short).share(log.clone())
        })
    };
    let first = work();
    let handle = scene.start(flow, ()).await?;
    log.wait_for("long").await;
    log.wait_for("short").await;
    first.shutdown().await?;
    let _second = work();
    assert_eq!(handle.result().await?, (40, 1));
    Ok(())
}

async fn the_smallest_worker_works_and_a_smaller_one_is_refused(scene: &Scene) -> Result<()> {
    async fn alone(ctx: ActivityContext, (): ()) -> Result<()> {
        Log::note(&ctx, "in");
        tokio::time::sleep(MOMENT).await;
        Log::note(&ctx, "out");
        Ok(())
    }
    async fn flow(ctx: Context, (): ()) -> Result<()> {
        try_join_all((0..4).map(|_| ctx.activity(alone, ()))).await.map(drop)
    }
    let settings =
        |workflow_tasks_max| Settings { workflow_tasks_max, activities_max: 1, ..scene.settings.clone() };
    let refused =
        scene.queue.worker().settings(settings(1)).workflow(flow).run_until(std::future::pending::<()>());
    assert!(refused.await.unwrap_err().message().contains("room for 2 workflow tasks"));

    let log = Log::default();
    let _worker = scene.work(|it| it.settings(settings(2)).workflow(flow).activity(alone).share(log.clone()));
    scene.run(flow, ()).await?;
    assert_eq!(log.lines(), ["in", "out"].repeat(4));
    Ok(())
}
