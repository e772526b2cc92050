//! Random workflow programs, and the workflow that runs one and logs all that it sees.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;

use super::world::code;
use crate::replay::Workflows;
use crate::{Activity, Context, Error, Result, Signal, State, Update, Workflow, join_all, race};

pub const NAMES: [&str; 8] = ["a", "b", "c", "d", "e", "f", "g", "h"];

#[derive(Clone, Debug, PartialEq)]
pub enum Node {
    Activity(&'static str),
    Local(&'static str),
    Child(&'static str),
    Sleep,
    SideEffect,
    Memo,
    Observe,
    Signal,
    Condition,
    UpdatesFinished,
    Sequence(Vec<Node>),
    Join(Vec<Node>),
    Race(Box<[Node; 2]>),
    Timeout(Box<Node>),
    Shield(Box<Node>),
    /// Spawns the first, runs the second, and then awaits or aborts the first.
    Spawn(Box<[Node; 2]>, bool),
    /// The new path, then the old.
    Patched(&'static str, Box<[Node; 2]>),
    Deprecate(&'static str),
}

impl Node {
    /// A step that history records.
    pub fn step(rng: &mut Rng, name: &'static str) -> Self {
        let steps = [
            Self::Activity(name),
            Self::Local(name),
            Self::Child(name),
            Self::Sleep,
            Self::SideEffect,
            Self::Memo,
        ];
        rng.choice(steps).unwrap()
    }

    pub fn random(rng: &mut Rng, depth: u8) -> Self {
        let name = rng.choice(NAMES).unwrap();
        let kind = if depth == 0 { rng.u8(..6) } else { rng.u8(4..17) };
        let width = rng.usize(2..5);
        let flag = rng.bool();
        let mut inner = || Self::random(rng, depth - 1);
        match kind {
            0 => Self::Observe,
            1 => Self::Signal,
            2 if flag => Self::UpdatesFinished,
            2 => Self::Condition,
            3..6 => Self::step(rng, name),
            6..9 => Self::Sequence((0..width).map(|_| inner()).collect()),
            9 | 10 => Self::Join((0..width).map(|_| inner()).collect()),
            11 | 12 => Self::Race([inner(), inner()].into()),
            13 if flag => Self::Timeout(inner().into()),
            13 => Self::Shield(inner().into()),
            14 => Self::Spawn([inner(), inner()].into(), flag),
            15 => Self::Patched(name, [inner(), inner()].into()),
            // Above 30 futures, `join_all` polls only those that were woken.
            _ if depth == 1 && flag => Self::Join((0..31).map(|_| inner()).collect()),
            _ => inner(),
        }
    }

    pub fn compile(self) -> Arc<Workflows> {
        code(move |ctx| main(ctx, self.clone()))
    }
}

async fn main(ctx: Context, program: Node) -> Result<Vec<String>> {
    let log = ctx.state(Vec::new());
    let note = move |line| log.update(|log| log.push(line));
    ctx.on_signal(Signal::named("poke"), move |value: u32| note(format!("poked {value}")));
    let only_even = |value: &u32| if value.is_multiple_of(2) { Ok(()) } else { Err(Error::new("odd")) };
    ctx.on_validated_update(Update::named("add"), only_even, async move |value| {
        note(format!("adding {value}"));
        run(ctx, if value == 0 { Node::Observe } else { Node::Activity("add") }, log).await?;
        Ok(log.read(Vec::len))
    });
    run(ctx, program, log).await?;
    Ok(log.get())
}

fn run(ctx: Context, node: Node, log: State<Vec<String>>) -> LocalBoxFuture<'static, Result<()>> {
    let run = move |node| run(ctx, node, log);
    let second = Duration::from_secs(1);
    let future = async move {
        // Inputs show the order of everything so far, so any change in it changes the commands.
        let seen = log.read(Vec::len);
        let activity = Activity::<usize, u32>::named;
        let line = match node {
            Node::Activity(name) => format!("{:?}", ctx.activity(activity(name), seen).await),
            Node::Local(name) => format!("{:?}", ctx.local_activity(activity(name), seen).await),
            Node::Child(name) => format!("{:?}", ctx.child(Workflow::<usize, u32>::named(name), seen).await),
            Node::Sleep => format!("{:?}", ctx.sleep(second).await),
            Node::SideEffect => format!("{:?}", ctx.side_effect(|| (seen, ctx.is_replaying()))),
            Node::Memo => format!("{:?}", (ctx.memo::<usize>("seen"), ctx.set_memo("seen", seen))),
            Node::Observe => format!("{:?}", (ctx.now(), ctx.uuid(), ctx.random(0..9), ctx.history_length())),
            Node::Signal => format!("{:?}", ctx.signal(Signal::<u32>::named("go")).await),
            Node::UpdatesFinished => format!("{:?}", ctx.updates_finished().await),
            Node::Condition => {
                let later = ctx.now() + 3 * second;
                let waited = ctx.wait_until(|| log.read(Vec::len) > seen + 2 || ctx.now() > later).await;
                format!("{waited:?} at {:?}", ctx.now())
            }
            Node::Sequence(nodes) => {
                for node in nodes {
                    run(node).await?;
                }
                "sequence".into()
            }
            Node::Join(nodes) => format!("{:?}", join_all(nodes.into_iter().map(run)).await),
            Node::Race(nodes) => {
                let [left, right] = nodes.map(run);
                format!("{:?}", race(left, right).await)
            }
            Node::Timeout(node) => format!("{:?}", ctx.timeout(second, run(*node)).await),
            Node::Shield(node) => format!("{:?}", ctx.shield(run(*node)).await),
            Node::Spawn(nodes, abort) => {
                let [beside, here] = nodes.map(run);
                let task = ctx.spawn(beside);
                here.await?;
                if abort { format!("{:?}", task.abort()) } else { format!("{:?}", task.await) }
            }
            Node::Patched(id, nodes) => {
                let [new, old] = nodes.map(run);
                format!("{:?}", if ctx.patched(id) { new.await } else { old.await })
            }
            Node::Deprecate(id) => format!("{:?}", ctx.deprecate_patch(id)),
        };
        log.update(|log| log.push(line));
        Ok(())
    };
    future.boxed_local()
}
