use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use futures_util::FutureExt;
use outlast::{Embedded, Settings};
use outlast_sdk::client::Code;
use outlast_sdk::{Context, ErrorKind, Result, Signal};
use tempfile::TempDir;

use super::support::eventually;

const SAY: Signal<u32> = Signal::named("say");

async fn listen(ctx: Context, (): ()) -> Result<u32> {
    ctx.signal(SAY).await
}

fn order(folder: &Path, item: &str) -> Child {
    let example = Path::new(env!("CARGO_BIN_EXE_outlast")).with_file_name("examples").join("order");
    let spawned = Command::new(example).arg(item).current_dir(folder).stdout(Stdio::piped()).spawn();
    spawned.expect("the example must be built first, as by `cargo test` or `cargo build --examples`")
}

/// The first word of each line, but for the one that every run prints.
fn steps(process: &mut Child) -> impl Iterator<Item = String> {
    let lines = BufReader::new(process.stdout.as_mut().unwrap()).lines();
    lines.map(|line| line.unwrap().split(' ').next().unwrap().to_owned()).filter(|word| word != "waiting")
}

/// Kills the example as it charges, which is mostly before the charge is recorded. Then runs it twice.
#[track_caller]
fn check_order(item: &str, succeeds: bool, second: &[&str], third: &[&str]) {
    let folder = TempDir::new().unwrap();
    let mut first = order(folder.path(), item);
    let step = steps(&mut first).next();
    first.kill().unwrap();
    assert_eq!((step.as_deref(), first.wait().unwrap().success()), (Some("charged"), false));
    for expected in [second, third] {
        let mut again = order(folder.path(), item);
        assert_eq!(steps(&mut again).collect::<Vec<_>>(), expected);
        assert_eq!(again.wait().unwrap().success(), succeeds);
    }
}

#[test]
fn the_order_example_is_killed_and_charges_once() {
    check_order("book", true, &["shipped"], &["shipped"]);
}

#[test]
fn the_order_example_is_killed_and_refunds_once() {
    check_order("piano", false, &["refunded"], &[]);
}

#[tokio::test]
async fn a_store_is_held_until_its_engine_is_closed_or_dropped() -> Result<()> {
    let folder = TempDir::new()?;
    let file = folder.path().join("store.db");
    let first = Embedded::open(&file).await?;
    let stale = first.client().task_queue("queue").start(listen, "id", ()).await?;
    let refusal = Embedded::open(&file).await.err().unwrap();
    assert!(refusal.message().contains("another Outlast server is using it"), "{refusal}");
    first.close().await;
    assert_eq!(stale.signal(SAY, 1).await.unwrap_err().kind(), ErrorKind::Rpc(Code::FailedPrecondition));

    let only_a_client = Embedded::open(&file).await?.client();
    only_a_client.workflow(listen, "id").signal(SAY, 2).await?;
    drop(only_a_client);

    let third = eventually(async || Embedded::open(&file).await.ok()).await.client();
    let _worker = third.task_queue("queue").worker().workflow(listen).spawn();
    assert_eq!(third.workflow(listen, "id").result().await?, 2);
    Ok(())
}

#[tokio::test]
async fn a_call_that_is_left_unpolled_holds_up_no_other() -> Result<()> {
    let queue = Embedded::open(":memory:").await?.client().task_queue("queue");
    let _worker = queue.worker().workflow(listen).spawn();
    let mut parked = queue.start(listen, "id", ()).once().into_future();
    assert!((&mut parked).now_or_never().is_none());
    let handle = queue.start(listen, "id", ()).with_signal(SAY, 3).await?;
    assert_eq!(handle.result().await?, 3);
    Ok(())
}

#[tokio::test]
async fn a_workflow_continues_as_new_when_the_engine_suggests_it() -> Result<()> {
    async fn tick(ctx: Context, mut lengths: Vec<u64>) -> Result<Vec<u64>> {
        while !ctx.continue_as_new_suggested() {
            ctx.sleep(Duration::ZERO).await?;
        }
        lengths.push(ctx.history_length());
        if lengths.len() < 2 { ctx.continue_as_new(tick, lengths).await } else { Ok(lengths) }
    }
    let mut settings = Settings::default();
    settings.store = ":memory:".into();
    settings.engine.limits.history_events_suggest = 15;
    let queue = Embedded::open_with(&settings).await?.client().task_queue("queue");
    let _worker = queue.worker().workflow(tick).spawn();
    assert_eq!(queue.start(tick, "id", Vec::new()).await?.result().await?, [18, 18]);
    Ok(())
}

/// Reads of the backlog are in flight at each close, and each new process briefly shares the lock's file.
#[tokio::test]
async fn a_store_can_be_opened_as_soon_as_it_is_closed() -> Result<()> {
    let folder = TempDir::new()?;
    let (_running, ended) = std::sync::mpsc::channel::<()>();
    std::thread::spawn(move || {
        while ended.try_recv() == Err(std::sync::mpsc::TryRecvError::Empty) {
            Command::new("true").status().unwrap();
        }
    });
    for yields in 0..40 {
        let engine = Embedded::open(folder.path().join("store.db")).await?;
        let queue = engine.client().task_queue(yields.to_string());
        queue.start(listen, queue.name(), ()).await?;
        let _worker = queue.worker().workflow(listen).spawn();
        for _ in 0..yields {
            tokio::task::yield_now().await;
        }
        engine.close().await;
    }
    Ok(())
}
