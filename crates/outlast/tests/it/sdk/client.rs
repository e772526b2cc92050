use outlast_sdk::client::{Code, TryStreamExt, When, WorkflowExecutionStatus, WorkflowIdConflictPolicy};
use outlast_sdk::{Context, Error, ErrorKind, Result, Retry, Signal};

use super::support::{DAY, MOMENT, Scene, eventually, scenarios};

scenarios!(
    an_id_runs_once_at_a_time,
    once_refuses_a_workflow_of_another_type,
    a_handle_cannot_end_a_later_workflow_with_its_id,
    a_result_follows_retries,
    lists_filter_by_what_the_workflow_set,
    a_schedule_is_paused_updated_and_triggered,
);

async fn nap(ctx: Context, (): ()) -> Result<()> {
    ctx.sleep(DAY).await
}

async fn an_id_runs_once_at_a_time(scene: &Scene) -> Result<()> {
    assert_eq!(scene.handle().cancel().await.unwrap_err().kind(), ErrorKind::Rpc(Code::NotFound));
    let first = scene.start(nap, ()).await?;
    assert_eq!(scene.start(nap, ()).await.unwrap_err().kind(), ErrorKind::Rpc(Code::AlreadyExists));
    assert_eq!(
        scene.start(nap, ()).if_running(WorkflowIdConflictPolicy::UseExisting).await?.run_id(),
        first.run_id()
    );
    scene.start(nap, ()).once().await?.terminate("enough").await?;
    let error = scene.start(nap, ()).once().await?.result().await.unwrap_err();
    assert_eq!((error.kind(), error.message()), (ErrorKind::Terminated, "enough"));
    Ok(())
}

async fn once_refuses_a_workflow_of_another_type(scene: &Scene) -> Result<()> {
    async fn becomes_a_nap(ctx: Context, (): ()) -> Result<()> {
        ctx.continue_as_new(nap, ()).await
    }
    async fn other(_: Context, (): ()) -> Result<()> {
        Ok(())
    }
    let _worker = scene.work(|worker| worker.workflow(becomes_a_nap).workflow(nap));
    let first = scene.start(becomes_a_nap, ()).once().await?;
    eventually(async || (first.describe().await.unwrap().name == "nap").then_some(())).await;
    scene.start(becomes_a_nap, ()).once().await?;

    let once = || scene.start(other, ()).once();
    let joining = once().if_running(WorkflowIdConflictPolicy::UseExisting);
    for start in [once(), joining, once().with_signal(Signal::<()>::named("go"), ())] {
        let error = start.await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Rpc(Code::AlreadyExists));
        assert!(error.message().contains("`nap`, not `other`"), "{error}");
    }
    Ok(())
}

async fn a_handle_cannot_end_a_later_workflow_with_its_id(scene: &Scene) -> Result<()> {
    let earlier = scene.start(nap, ()).await?;
    earlier.terminate("enough").await?;
    let later = scene.start(nap, ()).await?;
    for refusal in [earlier.cancel().await, earlier.terminate("again").await] {
        assert_eq!(refusal.unwrap_err().kind(), ErrorKind::Rpc(Code::NotFound));
    }
    assert_eq!(later.describe().await?.status, WorkflowExecutionStatus::Running);
    Ok(())
}

async fn a_result_follows_retries(scene: &Scene) -> Result<()> {
    async fn flow(ctx: Context, (): ()) -> Result<u32> {
        Some(ctx.info().attempt).filter(|&attempt| attempt > 1).ok_or_else(|| Error::new("not yet"))
    }
    let _worker = scene.work(|worker| worker.workflow(flow));
    assert_eq!(
        scene.start(flow, ()).retry(Retry::attempts(2).delays(MOMENT, MOMENT)).await?.result().await?,
        2
    );
    Ok(())
}

async fn lists_filter_by_what_the_workflow_set(scene: &Scene) -> Result<()> {
    // Every namespace has this attribute.
    const TAGS: &str = "TemporalChangeVersion";
    async fn flow(ctx: Context, (): ()) -> Result<()> {
        let mut tags: Vec<String> = ctx.search_attribute(TAGS)?.unwrap();
        tags.push(ctx.info().workflow_id);
        ctx.set_search_attribute(TAGS, tags);
        ctx.set_memo("note", "hello");
        Ok(())
    }
    let _worker = scene.work(|worker| worker.workflow(flow));
    scene.start(flow, ()).search_attribute(TAGS, ["first"]).await?;
    let query = format!("{TAGS}='{}' AND ExecutionStatus='Completed'", scene.id());
    let run = eventually(async || scene.client.list(&query).try_next().await.unwrap()).await;
    assert_eq!((&*run.name, run.status), ("flow", WorkflowExecutionStatus::Completed));
    assert_eq!(run.search_attribute::<Vec<String>>(TAGS)?.unwrap(), ["first", scene.id()]);
    assert_eq!(run.memo::<String>("note")?.unwrap(), "hello");
    Ok(())
}

async fn a_schedule_is_paused_updated_and_triggered(scene: &Scene) -> Result<()> {
    async fn echo(_: Context, number: u32) -> Result<u32> {
        Ok(number)
    }
    let _worker = scene.queue.worker().settings(scene.settings.clone()).workflow(echo).spawn();
    let schedule = scene.client.schedule(scene.id());
    let status = async || schedule.describe().await.unwrap();
    schedule.create(When::cron("0 3 29 2 *").time_zone("Europe/Paris"), scene.start(echo, 1)).await?;
    schedule.pause().await?;
    eventually(async || status().await.paused.then_some(())).await;
    schedule.update(When::every(1000 * DAY), scene.start(echo, 2)).await?;
    let gap = |times: Vec<std::time::SystemTime>| times.get(1)?.duration_since(times[0]).ok();
    eventually(async || gap(status().await.next_times).filter(|&gap| gap == 1000 * DAY)).await;
    schedule.trigger().await?;
    let id = eventually(async || status().await.recent_workflow_ids.pop()).await;
    assert_eq!(scene.client.workflow(echo, id).result().await?, 2);
    assert!(status().await.paused);

    let listed = async || scene.client.schedules().try_any(async |it| it.id() == scene.id()).await.unwrap();
    eventually(async || listed().await.then_some(())).await;
    schedule.delete().await
}
