//! Runs every task on one thread, in an order that the seed picks.
//!
//! Each task belongs to a process, which can be frozen or killed between any two polls. Tokio lends only
//! its paused clock, which jumps to the next deadline when no task here is ready.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::journal::{self, ensure};

/// No seed needs this many, unless some task spins.
const POLLS_MAX: usize = 3_000_000;

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Process(usize);

#[derive(Default)]
struct Life {
    name: String,
    is_dead: bool,
    /// Set while it is frozen: the tasks that have become ready.
    held: Option<Vec<usize>>,
    /// It freezes after this many more polls, and says so.
    fuse: Option<(usize, oneshot::Sender<()>)>,
}

struct Task {
    process: Process,
    work: LocalBoxFuture<'static, ()>,
    waker: Waker,
}

#[derive(Default)]
struct Executor {
    lives: Vec<Life>,
    tasks: Vec<Option<Task>>,
    running: Process,
    ready: Arc<Mutex<Ready>>,
}

#[derive(Default)]
struct Ready {
    /// A set, so that the order in which wakers are called does not matter.
    tasks: BTreeSet<usize>,
    executor: Option<Waker>,
}

struct Bell(usize, Arc<Mutex<Ready>>);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        let mut ready = self.1.lock();
        ready.tasks.insert(self.0);
        ready.executor.take().into_iter().for_each(Waker::wake);
    }
}

thread_local! {
    static EXECUTOR: RefCell<Executor> = RefCell::default();
}

impl Process {
    /// The first, which is never frozen or killed.
    pub const WORLD: Process = Process(0);

    pub fn new(name: String) -> Self {
        EXECUTOR.with_borrow_mut(|executor| {
            executor.lives.push(Life { name, ..Life::default() });
            Self(executor.lives.len() - 1)
        })
    }

    pub fn current() -> Self {
        EXECUTOR.with_borrow(|executor| executor.running)
    }

    fn life<T>(self, edit: impl FnOnce(&mut Life) -> T) -> T {
        EXECUTOR.with_borrow_mut(|executor| edit(&mut executor.lives[self.0]))
    }

    pub fn name(self) -> String {
        self.life(|life| life.name.clone())
    }

    pub fn is_dead(self) -> bool {
        self.life(|life| life.is_dead)
    }

    pub fn spawn(self, work: impl Future<Output = ()> + 'static) {
        EXECUTOR.with_borrow_mut(|executor| {
            let waker = Waker::from(Arc::new(Bell(executor.tasks.len(), executor.ready.clone())));
            waker.wake_by_ref();
            executor.tasks.push(Some(Task { process: self, work: work.boxed_local(), waker }));
        });
    }

    /// Returns when it has done this many more polls and frozen. If it is idle, it freezes sooner.
    pub async fn freeze_after(self, polls: usize) {
        let (burnt, has_burnt) = oneshot::channel();
        self.life(|life| life.fuse = Some((polls, burnt)));
        _ = tokio::time::timeout(Duration::from_secs(1), has_burnt).await;
        self.life(|life| (life.fuse.take(), life.held.get_or_insert_default().len()));
    }

    pub fn thaw(self) {
        let held = self.life(|life| life.held.take()).unwrap_or_default();
        EXECUTOR.with_borrow(|executor| executor.ready.lock().tasks.extend(held));
    }

    /// None of its tasks is polled again. What their destructors spawn is not either.
    pub fn kill(self) {
        self.life(|life| (life.is_dead, life.held) = (true, None));
        EXECUTOR.with_borrow(|executor| {
            let own = executor.tasks.iter().flatten().filter(|task| task.process == self);
            own.for_each(|task| task.waker.wake_by_ref());
        });
    }
}

/// Returns when `main` does, or at a violation.
pub async fn run(main: impl Future<Output = ()> + 'static) {
    Process::new("world".to_owned()).spawn(main);
    let (ready, mut polls) = (EXECUTOR.with_borrow(|executor| executor.ready.clone()), 0);
    let tokio = tokio::runtime::Handle::current().metrics();
    let polling = poll_fn(|cx| {
        while !journal::is_over() && EXECUTOR.with_borrow(|executor| executor.tasks[0].is_some()) {
            let mut ready = ready.lock();
            let Some(&id) = fastrand::choice(&ready.tasks) else {
                ready.executor = Some(cx.waker().clone());
                return Poll::Pending;
            };
            ready.tasks.remove(&id);
            drop(ready);
            poll(id);
            polls += 1;
            ensure!(tokio.num_alive_tasks() == 0, "a task bypasses `World::spawn`, so no crash would end it");
            ensure!(polls < POLLS_MAX, "a task spins");
        }
        Poll::Ready(())
    });
    tokio::task::coop::unconstrained(polling).await;
}

fn poll(id: usize) {
    let taken = EXECUTOR.with_borrow_mut(|Executor { lives, tasks, running, .. }| {
        *running = tasks[id].as_ref()?.process;
        let life = &mut lives[running.0];
        if let Some(held) = &mut life.held {
            held.push(id);
            return None;
        } else if let Some((_, burnt)) = life.fuse.take_if(|(polls, _)| *polls == 0) {
            life.held = Some(Vec::new());
            _ = burnt.send(());
        }
        life.fuse.iter_mut().for_each(|(polls, _)| *polls -= 1);
        Some((tasks[id].take()?, life.is_dead))
    });
    let Some((mut task, false)) = taken else { return };
    let poll = AssertUnwindSafe(|| task.work.poll_unpin(&mut Context::from_waker(&task.waker)));
    if let Ok(Poll::Pending) = catch_unwind(poll) {
        EXECUTOR.with_borrow_mut(|executor| executor.tasks[id] = Some(task));
    }
}

/// Drops every task, while their destructors can still find the clock and the executor.
pub fn clear() {
    while !EXECUTOR.with_borrow_mut(|executor| std::mem::take(&mut executor.tasks)).is_empty() {}
}
