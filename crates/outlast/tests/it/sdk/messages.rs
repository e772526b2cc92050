use outlast_sdk::protos::common::v1::WorkflowExecution;
use outlast_sdk::protos::enums::v1::{EventType, WorkflowTaskFailedCause};
use outlast_sdk::protos::history::v1::history_event::Attributes;
use outlast_sdk::protos::workflowservice::v1::ResetWorkflowExecutionRequest;
use outlast_sdk::{ActivityContext, Context, Error, Query, Result, Signal, Update, join};

use super::support::{Log, MOMENT, Scene, scenarios};

scenarios!(
    signals_arrive_in_order_and_a_malformed_one_is_skipped,
    queries_see_every_signal_and_outlive_the_run,
    refused_updates_leave_no_trace,
    a_reset_carries_updates_over_and_reseeds,
    a_signal_that_races_with_the_end_is_not_lost,
    unread_signals_pass_to_the_next_run,
    too_many_unread_signals_fail_the_task,
);

const PUSH: Signal<u32> = Signal::named("push");
const POP: Signal<()> = Signal::named("pop");
const FINISH: Signal<()> = Signal::named("finish");
const ITEMS: Query<(), Vec<u32>> = Query::named("items");
const TAMPER: Query<(), ()> = Query::named("tamper");
const IDS: Query<(), Vec<String>> = Query::named("ids");
const ADD: Update<u32, usize> = Update::named("add");

async fn stack(ctx: Context, (): ()) -> Result<Vec<u32>> {
    let items = ctx.state(Vec::new());
    let ids = ctx.state(vec![ctx.uuid().to_string()]);
    ctx.on_signal(PUSH, move |item| items.update(|items| items.push(item)));
    ctx.on_signal(POP, move |()| items.update(|items| items.truncate(items.len() - 1)));
    ctx.on_query(ITEMS, move |()| items.get());
    ctx.on_query(IDS, move |()| ids.get());
    ctx.on_query(TAMPER, move |()| items.set(Vec::new()));
    let not_zero = |item: &u32| if *item == 0 { Err(Error::new("zero")) } else { Ok(()) };
    ctx.on_validated_update(ADD, not_zero, async move |item| {
        ids.update(|ids| ids.push(ctx.uuid().to_string()));
        ctx.sleep(MOMENT).await?;
        if item == 13 {
            return Err(Error::new("unlucky"));
        }
        items.update(|items| items.push(item));
        Ok(items.read(Vec::len))
    });
    ctx.signal(FINISH).await?;
    ctx.updates_finished().await?;
    Ok(items.get())
}

async fn signals_arrive_in_order_and_a_malformed_one_is_skipped(scene: &Scene) -> Result<()> {
    let handle = scene.start(stack, ()).with_signal(PUSH, 1).await?;
    handle.signal(PUSH, 2).await?;
    handle.signal(POP, ()).await?;
    handle.signal(Signal::<String>::named("push"), "three".to_owned()).await?;
    scene.start(stack, ()).with_signal(PUSH, 4).await?;
    handle.signal(FINISH, ()).await?;
    let _worker = scene.work(|worker| worker.workflow(stack));
    assert_eq!(handle.result().await?, [1, 4]);
    Ok(())
}

async fn queries_see_every_signal_and_outlive_the_run(scene: &Scene) -> Result<()> {
    // With no worker yet, the query must ride on the first task.
    let handle = scene.start(stack, ()).with_signal(PUSH, 0).await?;
    let late_worker = async {
        tokio::time::sleep(4 * MOMENT).await;
        scene.work(|worker| worker.workflow(stack))
    };
    let (items, _worker) = join(handle.query(ITEMS, ()), late_worker).await;
    assert_eq!(items?, [0]);
    for item in 1..5 {
        handle.signal(PUSH, item).await?;
        assert_eq!(handle.query(ITEMS, ()).await?, Vec::from_iter(0..=item));
    }
    assert!(handle.query(TAMPER, ()).await.unwrap_err().message().contains("may only read"));
    let unknown = handle.query(Query::<(), ()>::named("nope"), ()).await.unwrap_err();
    assert_eq!(unknown.message(), r#"no query is named `nope`; there are {"ids", "items", "tamper"}"#);
    handle.signal(FINISH, ()).await?;
    assert_eq!(handle.result().await?, [0, 1, 2, 3, 4]);
    assert_eq!(handle.query(ITEMS, ()).await?, [0, 1, 2, 3, 4]);
    Ok(())
}

async fn refused_updates_leave_no_trace(scene: &Scene) -> Result<()> {
    let worker = scene.work(|worker| worker.workflow(stack));
    let handle = scene.start(stack, ()).await?;
    scene.wait_for(EventType::WorkflowTaskCompleted).await;
    let refusal = |result: Result<usize>| result.unwrap_err().to_string();
    assert_eq!(refusal(handle.update(ADD, 0).await), "zero");
    assert!(refusal(handle.update(Update::<bool, _>::named("add"), true).await).contains("as `u32`"));
    assert!(refusal(handle.update(Update::<(), _>::named("nope"), ()).await).contains("no update is named"));
    assert_eq!(scene.events().await.len(), 4);

    assert_eq!(handle.start_update("once", ADD, 5).await?.await?, 1);
    assert_eq!(handle.start_update("once", ADD, 5).await?.await?, 1);
    assert_eq!(refusal(handle.update(ADD, 0).await), "zero");
    assert_eq!(refusal(handle.update(ADD, 13).await), "unlucky");
    assert_eq!(handle.update(ADD, 6).await?, 2);
    handle.signal(FINISH, ()).await?;
    assert_eq!(handle.result().await?, [5, 6]);
    assert_eq!(worker.metrics().cache_hit_rate(), Some(if scene.is_cached() { 1.0 } else { 0.0 }));
    Ok(())
}

async fn a_reset_carries_updates_over_and_reseeds(scene: &Scene) -> Result<()> {
    let _worker = scene.work(|worker| worker.workflow(stack));
    let first = scene.start(stack, ()).await?;
    scene.wait_for(EventType::WorkflowTaskCompleted).await;
    first.update(ADD, 5).await?;
    let before = first.query(IDS, ()).await?;
    let request = ResetWorkflowExecutionRequest {
        namespace: scene.client.namespace().into(),
        workflow_execution: Some(WorkflowExecution { workflow_id: scene.id().into(), run_id: String::new() }),
        workflow_task_finish_event_id: 7,
        request_id: uuid::Uuid::new_v4().to_string(),
        ..Default::default()
    };
    scene.client.service().reset_workflow_execution(request).await?;
    let second = scene.client.workflow(stack, scene.id());
    second.signal(FINISH, ()).await?;
    assert_eq!(second.result().await?, [5]);
    assert_eq!(scene.count(EventType::WorkflowExecutionUpdateAdmitted).await, 1);
    let after = second.query(IDS, ()).await?;
    assert!(after.len() == 2 && after[0] == before[0] && after[1] != before[1], "{before:?} {after:?}");
    Ok(())
}

async fn a_signal_that_races_with_the_end_is_not_lost(scene: &Scene) -> Result<()> {
    async fn signal_once(ctx: ActivityContext, (): ()) -> Result<()> {
        if ctx.shared::<Log>().lines().is_empty() {
            Log::note(&ctx, "signalled");
            ctx.shared::<outlast_sdk::WorkflowHandle<()>>().signal(PUSH, 9).await?;
        }
        Ok(())
    }
    async fn flow(ctx: Context, (): ()) -> Result<Option<u32>> {
        ctx.local_activity(signal_once, ()).await?;
        Ok(ctx.try_signal(PUSH))
    }
    let _worker = scene.work(|worker| {
        worker.workflow(flow).activity(signal_once).share(scene.handle()).share(Log::default())
    });
    assert_eq!(scene.run(flow, ()).await?, Some(9));
    let failed = scene.wait_for(EventType::WorkflowTaskFailed).await.attributes;
    let Some(Attributes::WorkflowTaskFailedEventAttributes(failed)) = failed else { unreachable!() };
    assert_eq!(failed.cause(), WorkflowTaskFailedCause::UnhandledCommand);
    Ok(())
}

async fn unread_signals_pass_to_the_next_run(scene: &Scene) -> Result<()> {
    async fn take_one(ctx: Context, left: u32) -> Result<Vec<u32>> {
        ctx.try_signal(PUSH);
        if left > 1 {
            ctx.continue_as_new(take_one, left - 1).await
        } else {
            ctx.continue_as_new(stack, ()).await
        }
    }
    let handle = scene.start(take_one, 2).await?;
    for item in 1..=4 {
        handle.signal(PUSH, item).await?;
    }
    handle.signal(POP, ()).await?;
    handle.signal(PUSH, 5).await?;
    handle.signal(FINISH, ()).await?;
    let _worker = scene.work(|worker| worker.workflow(take_one).workflow(stack));
    assert_eq!(handle.result().await?, [3, 5]);
    Ok(())
}

async fn too_many_unread_signals_fail_the_task(scene: &Scene) -> Result<()> {
    async fn deaf(ctx: Context, (): ()) -> Result<Vec<u32>> {
        ctx.continue_as_new(stack, ()).await
    }
    scene.start(deaf, ()).with_signal(Signal::<String>::named("essay"), "x".repeat(1 << 20)).await?;
    let _worker = scene.work(|worker| worker.workflow(deaf));
    let failed = scene.wait_for(EventType::WorkflowTaskFailed).await.attributes;
    let Some(Attributes::WorkflowTaskFailedEventAttributes(failed)) = failed else { unreachable!() };
    let message = failed.failure.unwrap().message;
    assert!(message.contains("unread signals") && message.contains("essay"), "{message}");
    Ok(())
}
