use outlast_sdk::client::{ParentClosePolicy, WorkflowExecutionStatus};
use outlast_sdk::{Context, Error, Result, Signal, join, race};

use super::support::{DAY, MOMENT, Scene, scenarios};

scenarios!(
    children_answer_fail_and_stop,
    a_child_that_is_dropped_before_it_starts_is_cancelled,
    an_abandoned_child_outlives_its_parent,
    continue_as_new_keeps_the_memo,
);

const SAY: Signal<u32> = Signal::named("say");

async fn listen(ctx: Context, (): ()) -> Result<u32> {
    match ctx.signal(SAY).await? {
        0 => Err(Error::new("zero")),
        number => Ok(number),
    }
}

async fn children_answer_fail_and_stop(scene: &Scene) -> Result<()> {
    async fn flow(ctx: Context, (): ()) -> Result<Vec<String>> {
        let start = || ctx.child(listen, ()).start();
        let [answers, fails, stops, is_stopped] =
            [start().await?, start().await?, start().await?, start().await?];
        let duplicate = ctx.child(listen, ()).id(answers.id()).await;
        answers.signal(SAY, 7).await?;
        ctx.external(fails.id()).signal(SAY, 0).await?;
        stops.cancel();
        ctx.external(is_stopped.id()).cancel().await?;
        let mut results = vec![duplicate, ctx.external("nobody").signal(SAY, 1).await.map(|()| 0)];
        results.extend(
            outlast_sdk::join_all([answers, fails, stops, is_stopped].map(|child| child.result())).await,
        );
        Ok(results.iter().map(|result| format!("{result:?}")).collect())
    }
    let _worker = scene.work(|worker| worker.workflow(flow).workflow(listen));
    let expected = [
        "Err(the server refused: WorkflowAlreadyExists)",
        "Err(the server refused: ExternalWorkflowExecutionNotFound)",
        "Ok(7)",
        "Err(child workflow failed: zero)",
        "Err(child workflow failed: cancelled)",
        "Err(child workflow failed: cancelled)",
    ];
    assert_eq!(scene.run(flow, ()).await?, expected);
    Ok(())
}

async fn a_child_that_is_dropped_before_it_starts_is_cancelled(scene: &Scene) -> Result<()> {
    async fn flow(ctx: Context, child_id: String) -> Result<()> {
        // Whether the child's start reaches the same task as the failure is up to the server.
        race(ctx.external(ctx.info().workflow_id).cancel(), ctx.child(listen, ()).id(child_id)).await;
        ctx.sleep(DAY).await
    }
    let _worker = scene.work(|worker| worker.workflow(flow).workflow(listen));
    let child_id = format!("{}-child", scene.id());
    scene.start(flow, child_id.clone()).await?;
    scene.wait_for(outlast_sdk::protos::enums::v1::EventType::ChildWorkflowExecutionCanceled).await;
    assert!(scene.client.workflow(listen, child_id).result().await.unwrap_err().is_cancelled());
    Ok(())
}

async fn an_abandoned_child_outlives_its_parent(scene: &Scene) -> Result<()> {
    async fn flow(ctx: Context, (): ()) -> Result<String> {
        Ok(ctx.child(listen, ()).on_parent_close(ParentClosePolicy::Abandon).start().await?.id().into())
    }
    let _worker = scene.work(|worker| worker.workflow(flow).workflow(listen));
    let child = scene.client.workflow(listen, scene.run(flow, ()).await?);
    assert_eq!(child.describe().await?.status, WorkflowExecutionStatus::Running);
    child.signal(SAY, 3).await?;
    assert_eq!(child.result().await?, 3);
    Ok(())
}

async fn continue_as_new_keeps_the_memo(scene: &Scene) -> Result<()> {
    async fn flow(ctx: Context, runs_left: u32) -> Result<(Option<u32>, Option<u32>, u64)> {
        let (first, second) = join(ctx.spawn(ctx.sleep(MOMENT)), ctx.sleep(MOMENT)).await;
        first.and(second)?;
        if runs_left == 0 {
            return Ok((ctx.memo("runs")?, ctx.memo("gone")?, ctx.history_length()));
        }
        ctx.set_memo("runs", ctx.memo::<u32>("runs")?.unwrap() + 1);
        ctx.set_memo("gone", None::<u32>);
        ctx.continue_as_new(flow, runs_left - 1).await
    }
    let _worker = scene.work(|worker| worker.workflow(flow));
    let (runs, gone, length) = scene.start(flow, 2).memo("runs", 1).memo("gone", 1).await?.result().await?;
    assert_eq!((runs, gone), (Some(3), None));
    assert_eq!(length as usize, scene.events().await.len() - 2);
    Ok(())
}
