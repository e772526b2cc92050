mod program;
mod world;

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use fastrand::Rng;
use program::{NAMES, Node};
use tracing_subscriber::layer::SubscriberExt;
use world::{World, code, new_run};

use super::{Fault, Threads, Workflows};
use crate::api::{HistoryEvent, WorkflowTaskFailedCause as Cause};
use crate::{Activity, Context, Result, race};

const SECOND: Duration = Duration::from_secs(1);

fn record(code: &Arc<Workflows>) -> Result<Vec<HistoryEvent>, Fault> {
    Ok(World::new(0, false).play(code, || false)?.events)
}

fn replay(program: Node, history: &[HistoryEvent]) -> Result<(), Fault> {
    new_run(&program.compile()).replay(history)
}

/// Plays one program in one world twice: with the run always cached, and with random evictions.
#[track_caller]
fn check_eviction(seed: u64, program: Node) -> World {
    let code = program.clone().compile();
    let mut rng = Rng::with_seed(!seed);
    let play = |evict: &mut dyn FnMut() -> bool| {
        World::new(seed, true).play(&code, evict).unwrap_or_else(|fault| panic!("seed {seed}: {fault:?}"))
    };
    let kept = play(&mut || false);
    let evicted = play(&mut || rng.u8(..3) == 0);
    assert!(kept.commands == evicted.commands && kept.events == evicted.events, "seed {seed}: {program:?}");
    new_run(&code).replay(&kept.events).unwrap();
    kept
}

#[test]
fn eviction_changes_neither_commands_nor_results() {
    let seeds = std::env::var("REPLAY_SEEDS").map_or(200, |count| count.parse().unwrap());
    let mut kinds = HashSet::new();
    for seed in 0..seeds {
        let mut rng = Rng::with_seed(seed);
        let program = Node::Sequence([0, 3, 2].map(|depth| Node::random(&mut rng, depth)).into());
        kinds.extend(check_eviction(seed, program).events.iter().map(HistoryEvent::event_type));
    }
    // The programs must keep reaching every kind of event that the world can make.
    assert_eq!(kinds.len(), 25, "{kinds:?}");
}

#[test]
fn code_that_moves_on_in_a_discarded_task_leaves_no_trace() {
    let play = |seed| check_eviction(seed, Node::Sequence(vec![Node::Condition; 20])).discarded_tasks;
    assert!((0..30).map(play).sum::<usize>() > 0);
}

/// Changes random sequences of steps. Each change must be caught, unless it is behind a patch.
#[track_caller]
fn check_change(change: impl Fn(&mut Vec<Node>, usize, &mut Rng)) {
    for seed in 0..100 {
        let mut rng = Rng::with_seed(seed);
        let mut old: Vec<_> = NAMES[..6].iter().map(|name| Node::step(&mut rng, name)).collect();
        old.dedup();
        old.push(Node::Activity("last"));
        let mut new = old.clone();
        change(&mut new, rng.usize(..old.len()), &mut rng);
        let same = old.iter().zip(&new).take_while(|(old, new)| old == new).count();
        let paths = [&new, &old].map(|path| Node::Sequence(path[same..].to_vec()));
        let patched = Node::Sequence([&old[..same], &[Node::Patched("change", paths.into())]].concat());

        let history = record(&Node::Sequence(old).compile()).unwrap();
        let fault = replay(Node::Sequence(new), &history).expect_err(&format!("seed {seed}"));
        assert_eq!(fault.cause, Cause::NonDeterministicError, "seed {seed}: {fault:?}");
        replay(patched.clone(), &history).unwrap();
        replay(patched.clone(), &record(&patched.compile()).unwrap()).unwrap();
    }
}

#[test]
fn reordered_steps_need_a_patch() {
    check_change(|steps, at, _| steps.swap(at, if at == 0 { 1 } else { at - 1 }));
}

#[test]
fn a_renamed_step_needs_a_patch() {
    check_change(|steps, at, _| match &mut steps[at] {
        Node::Activity(name) | Node::Local(name) | Node::Child(name) => *name = "renamed",
        _ => *steps.last_mut().unwrap() = Node::Activity("renamed"),
    });
}

#[test]
fn an_added_step_needs_a_patch() {
    check_change(|steps, at, rng| steps.insert(at + rng.usize(..2), Node::step(rng, "added")));
}

#[test]
fn a_removed_step_needs_a_patch() {
    check_change(|steps, at, _| drop(steps.remove(at)));
}

#[test]
fn a_patch_is_deprecated_before_it_is_removed() {
    let old = Node::Activity("old");
    let new = Node::Activity("new");
    let patched = Node::Patched("p", [new.clone(), old.clone()].into());
    let versions = [old, patched, Node::Sequence(vec![Node::Deprecate("p"), new.clone()]), new];
    let histories = versions.clone().map(|version| record(&version.compile()).unwrap());
    let replays = versions
        .map(|code| histories.each_ref().map(|history| u8::from(replay(code.clone(), history).is_ok())));
    // A row for each version of the code, with a 1 for each version whose history it replays.
    assert_eq!(replays, [[1, 0, 0, 0], [1, 1, 1, 0], [0, 1, 1, 1], [0, 0, 1, 1]]);
}

#[test]
fn a_mismatch_names_the_event_the_step_the_line_and_the_cure() {
    let history = record(&Node::Activity("reserve").compile()).unwrap();
    let charge = |ctx: Context| ctx.activity(Activity::named("charge"), ());
    let site = format!("{}:{}:", file!(), line!() - 1);
    let message = new_run(&code(charge)).replay(&history).unwrap_err().message;
    let expected = format!(
        "event 5: the history has activity `reserve`, but the code asked for activity `charge` at {site}"
    );
    assert!(message.contains(&expected) && message.contains("ctx.patched("), "{message}");
}

/// The workflow must be written on the line of the call.
#[track_caller]
fn check_fault<Fut: Future<Output = ()> + 'static>(
    words: &str,
    main: impl Fn(Context) -> Fut + Copy + Send + Sync + 'static,
) {
    let site = std::panic::Location::caller();
    let workflow = code(move |ctx| async move {
        ctx.sleep(SECOND).await?;
        main(ctx).await;
        Ok(Vec::new())
    });
    let message = record(&workflow).unwrap_err().message;
    assert!(
        message.contains(words) && message.contains(&format!("{}:{}:", site.file(), site.line())),
        "{message}"
    );
}

async fn foreign_channel() {
    let (_sender, receiver) = tokio::sync::oneshot::channel::<()>();
    receiver.await.unwrap();
}

async fn woken_by_a_thread(ctx: Context) {
    let (sender, receiver) = tokio::sync::oneshot::channel();
    let send = async { std::thread::spawn(|| sender.send(())).join().unwrap().unwrap() };
    crate::join(race(receiver, ctx.cancelled()), send).await;
}

#[test]
fn faults_in_workflow_code_are_named_and_placed() {
    check_fault("used a Tokio timer", async |_| tokio::time::sleep(SECOND).await);
    check_fault("awaited a foreign future", async |ctx| ctx.spawn(foreign_channel()).await);
    check_fault("panicked", async |_| panic!("oh no"));
    check_fault("may only read", async |ctx| drop(ctx.side_effect(|| ctx.uuid().is_nil().to_string())));
    check_fault("as `()`", async |ctx| ctx.activity(Activity::named("number"), ()).await.unwrap());

    let workflow = code(async |ctx| {
        woken_by_a_thread(ctx).await;
        Ok(Vec::new())
    });
    assert!(record(&workflow).unwrap_err().message.contains("a foreign future woke the workflow"));
}

#[tokio::test]
async fn a_blocked_thread_is_named_and_replaced() {
    let (release, released) = std::sync::mpsc::channel::<()>();
    let released = Arc::new(parking_lot::Mutex::new(released));
    let history =
        tokio::task::spawn_blocking(|| record(&Node::Sequence(Vec::new()).compile())).await.unwrap().unwrap();
    let blocking =
        code(move |_| std::future::ready(Ok(released.lock().iter().map(|()| String::new()).collect())));
    let threads = Threads::new(1, SECOND / 2);
    let replay = async |code: Arc<Workflows>| {
        let history = history.clone();
        threads.host(move || new_run(&code))?.call(move |run| run.replay(&history)).await
    };
    assert!(replay(blocking).await.unwrap_err().message.contains("blocked its thread for over 500ms"));
    replay(Node::Sequence(Vec::new()).compile()).await.unwrap();
    drop(release);
}

#[test]
fn each_line_is_logged_once_however_often_it_is_replayed() {
    struct Count(Arc<AtomicUsize>);
    impl<S: tracing::Subscriber> tracing_subscriber::Layer<S> for Count {
        fn on_event(&self, _: &tracing::Event, _: tracing_subscriber::layer::Context<S>) {
            self.0.fetch_add(1, Relaxed);
        }
    }
    let workflow = code(async |ctx| {
        for _ in 0..3 {
            tracing::info!("going to sleep");
            ctx.sleep(SECOND).await?;
        }
        Ok(Vec::new())
    });
    let lines = Arc::new(AtomicUsize::new(0));
    let _subscribed =
        tracing::subscriber::set_default(tracing_subscriber::registry().with(Count(lines.clone())));
    World::new(0, false).play(&workflow, || true).unwrap();
    assert_eq!(lines.load(Relaxed), 3);
}

#[test]
fn random_values_are_the_same_in_every_release() {
    let workflow = code(async |ctx| panic!("{} {}", ctx.uuid(), ctx.random(0..1000)));
    let message = record(&workflow).unwrap_err().message;
    assert!(message.ends_with("5e5b8cbe-7f7c-567e-9237-104eef4b510a 864"), "{message}");
}
