use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, UNIX_EPOCH};

use futures_util::FutureExt;
use outlast::testing::Environment;
use outlast_sdk::client::{When, WorkflowExecutionStatus};
use outlast_sdk::{Activity, ActivityContext, Context, Error, Query, Result, Retry, Signal, Update};
use outlast_sdk::{Worker, Workflow, try_join_all};

use super::support::{DAY, MOMENT};

const FLOW: Workflow<(), u64> = Workflow::named("flow");
const GO: Signal<()> = Signal::named("go");

/// Runs `FLOW`. Gives its result, and how many whole days that took.
async fn play(register: impl FnOnce(Worker) -> Worker) -> (u64, u64) {
    let mut env = Environment::new().await;
    let start = env.now();
    let queue = env.work("queue", register).await;
    let result = env.result(&queue.start(FLOW, "id", ()).await.unwrap()).await.unwrap();
    (result, days(env.now().duration_since(start).unwrap()))
}

fn days(duration: Duration) -> u64 {
    duration.as_secs() / DAY.as_secs()
}

async fn nap(ctx: Context, count: u32) -> Result<u64> {
    let start = ctx.now();
    ctx.sleep(count * DAY).await?;
    Ok(days(ctx.now().duration_since(start)?))
}

#[tokio::test]
async fn a_workflow_sleeps_for_a_year() {
    assert_eq!(play(|worker| worker.workflow_as(FLOW, |ctx, ()| nap(ctx, 365))).await, (365, 365));
}

#[tokio::test(flavor = "multi_thread")]
async fn time_stands_while_activities_run_and_messages_travel() {
    async fn slow(_: ActivityContext, (): ()) -> Result<()> {
        tokio::time::sleep(MOMENT).await;
        Ok(())
    }
    async fn relay(ctx: Context, left: u32) -> Result<u64> {
        ctx.activity(slow, ()).await?;
        ctx.local_activity(slow, ()).await?;
        if left == 0 { Ok(1) } else { ctx.child(relay, left - 1).await }
    }
    async fn flow(ctx: Context, (): ()) -> Result<u64> {
        let relays = try_join_all((0..4).map(|length| ctx.child(relay, length)));
        Ok(ctx.timeout(DAY, relays).await?.unwrap_or_default().iter().sum())
    }
    assert_eq!(play(|worker| worker.workflow(flow).workflow(relay).activity(slow)).await, (4, 0));
}

#[tokio::test]
async fn a_replaced_activity_is_retried_without_the_wait() {
    async fn charge(_: ActivityContext, (): ()) -> Result<u64> {
        unreachable!("the test replaces this")
    }
    async fn flow(ctx: Context, (): ()) -> Result<u64> {
        ctx.activity(charge, ()).retry(Retry::default().delays(DAY, 9 * DAY)).await
    }
    let flaky = async |ctx: ActivityContext, ()| match ctx.info().attempt {
        ..4 => Err(Error::new("the bank is closed")),
        attempt => Ok(attempt.into()),
    };
    let outcome = play(|worker| worker.workflow(flow).activity(charge).activity_as(charge, flaky)).await;
    assert_eq!(outcome, (4, 1 + 2 + 4));
}

#[tokio::test]
async fn a_result_follows_new_runs_and_skips_no_further() {
    async fn flow(ctx: Context, (): ()) -> Result<u64> {
        ctx.sleep(DAY).await?;
        let runs = ctx.memo("runs")?.unwrap_or(0) + 1;
        ctx.set_memo("runs", runs);
        let bystander = ctx.child(nap, 50).on_parent_close(outlast_sdk::client::ParentClosePolicy::Abandon);
        bystander.start().await?;
        if runs == 10 { Ok(runs) } else { ctx.continue_as_new(flow, ()).await }
    }
    assert_eq!(play(|worker| worker.workflow(flow).workflow(nap)).await, (10, 10));
}

#[tokio::test]
async fn a_test_steps_through_time_between_messages() -> Result<()> {
    const REMINDERS: Query<(), u32> = Query::named("reminders");
    const NAP: Update<u32, u64> = Update::named("nap");
    async fn flow(ctx: Context, (): ()) -> Result<u32> {
        let reminders = ctx.state(0);
        ctx.on_query(REMINDERS, move |()| reminders.get());
        ctx.on_update(NAP, async move |count| nap(ctx, count).await);
        while ctx.timeout(2 * DAY, ctx.signal(GO)).await?.is_none() {
            reminders.update(|count| *count += 1);
        }
        Ok(reminders.get())
    }
    let mut env = Environment::new().await;
    let queue = env.work("queue", |worker| worker.workflow(flow)).await;
    let handle = queue.start(flow, "id", ()).await?;
    env.sleep(2 * DAY).await;
    assert_eq!(handle.query(REMINDERS, ()).await?, 1);

    let napped = handle.start_update("nap", NAP, 3).await?;
    env.sleep(5 * DAY).await;
    assert_eq!((napped.await?, handle.query(REMINDERS, ()).await?), (3, 3));

    handle.signal(GO, ()).await?;
    env.sleep(3650 * DAY).await;
    assert_eq!(handle.describe().await?.status, WorkflowExecutionStatus::Completed);
    assert_eq!(env.result(&handle).await?, 3);
    Ok(())
}

#[tokio::test]
#[should_panic(expected = "does not replay: the code does not match its history at event 5")]
async fn a_child_that_is_not_deterministic_fails_the_test() {
    static HAS_RUN: AtomicBool = AtomicBool::new(false);
    async fn fickle(ctx: Context, (): ()) -> Result<u64> {
        if !HAS_RUN.swap(true, Relaxed) {
            ctx.set_memo("first", true);
        }
        Ok(0)
    }
    play(|worker| worker.workflow_as(FLOW, |ctx, ()| ctx.child(fickle, ())).workflow(fickle)).await;
}

#[tokio::test]
#[should_panic(expected = "a task of the workflow `id` failed: the workflow panicked")]
async fn a_panic_in_a_workflow_fails_the_test() {
    play(|worker| worker.workflow_as(FLOW, async |ctx, ()| Ok(1 / nap(ctx, 0).await?))).await;
}

#[tokio::test]
#[should_panic(expected = "the history has timer `1`, but the code asked for activity `new`")]
async fn a_deploy_that_breaks_an_open_run_fails_the_test() {
    let mut env = Environment::new().await;
    let queue = env.work("queue", |worker| worker.workflow_as(FLOW, |ctx, ()| nap(ctx, 2))).await;
    let handle = queue.start(FLOW, "id", ()).await.unwrap();
    env.sleep(DAY).await;
    env.work("queue", |it| it.workflow_as(FLOW, |ctx, ()| ctx.activity(Activity::named("new"), ()))).await;
    _ = env.result(&handle).await;
}

#[tokio::test]
async fn a_cron_workflow_runs_each_day_and_sees_its_last_result() -> Result<()> {
    const RUN: Query<(), u32> = Query::named("run");
    async fn report(ctx: Context, (): ()) -> Result<u32> {
        let number = ctx.last_result()?.unwrap_or(0) + 1;
        ctx.on_query(RUN, move |()| number);
        ctx.signal(GO).await.map(|()| number)
    }
    let mut env = Environment::new().await;
    let queue = env.work("queue", |worker| worker.workflow(report)).await;
    let handle = queue.start(report, "id", ()).cron("@every 24h").await?;
    for day in 1..4 {
        env.sleep(2 * DAY).await;
        assert_eq!(handle.query(RUN, ()).await?, day);
        handle.signal(GO, ()).await?;
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_schedule_starts_each_workflow_at_its_time() -> Result<()> {
    async fn report(ctx: Context, (): ()) -> Result<Vec<u64>> {
        let mut dates: Vec<u64> = ctx.last_result()?.unwrap_or_default();
        dates.push(days(ctx.now().duration_since(UNIX_EPOCH)?));
        Ok(dates)
    }
    let mut env = Environment::new().await;
    // From noon, so that the test's own duration crosses no midnight.
    let today = days(env.now().duration_since(UNIX_EPOCH)?) + 1;
    env.sleep((UNIX_EPOCH + today as u32 * DAY + DAY / 2).duration_since(env.now())?).await;
    let queue = env.work("queue", |worker| worker.workflow(report)).await;
    let schedule = env.client().schedule("daily");
    schedule.create(When::every(DAY), queue.start(report, "report", ())).await?;
    env.sleep(7 * DAY).await;
    let last = env.client().workflow(report, schedule.describe().await?.recent_workflow_ids.pop().unwrap());
    assert_eq!(env.result(&last).await?, Vec::from_iter(today + 1..=today + 7));
    Ok(())
}

/// A workflow that cannot end must fail its test, and say why.
async fn check_stuck(words: &str, register: impl FnOnce(Worker) -> Worker) {
    let mut env = Environment::new().await;
    env.patience = MOMENT;
    let handle = env.work("queue", register).await.start(FLOW, "id", ()).await.unwrap();
    for _ in 0..1000 {
        let panic = AssertUnwindSafe(env.result(&handle)).catch_unwind().await.unwrap_err();
        // On a slow machine it may not have come as far yet.
        if panic.downcast_ref::<String>().unwrap().contains(&format!("`id` waits for {words}")) {
            return;
        }
    }
    panic!("it never said: {words}");
}

#[tokio::test]
async fn a_workflow_that_cannot_end_is_explained() {
    const PAY: Activity<(), u64> = Activity::named("pay");
    let pays = |worker: Worker| worker.workflow_as(FLOW, |ctx, ()| ctx.activity(PAY, ()));
    let declines = async |_, ()| Err(Error::new("declined"));
    check_stuck("a worker on `queue`", |worker| worker.activity_as(PAY, declines)).await;
    check_stuck("a worker with the activity `pay`", pays).await;
    check_stuck("the activity `pay`, which last failed with: declined", |it| {
        pays(it).activity_as(PAY, declines)
    })
    .await;
    check_stuck("a message", |it| it.workflow_as(FLOW, |ctx, ()| ctx.signal(Signal::named("no")))).await;
}

#[tokio::test]
async fn time_never_skips_in_a_store_that_lasts() {
    let folder = tempfile::tempdir().unwrap();
    let mut settings = outlast::Settings::default();
    settings.store = folder.path().join("real.db").display().to_string();
    settings.listen = "127.0.0.1:0".to_owned();
    settings.http_listen = String::new();
    let refusal = outlast::testing::start_server(&settings).await.err().unwrap();
    assert_eq!(refusal.to_string(), "time skips only in the store :memory:");
}
