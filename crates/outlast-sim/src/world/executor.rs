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

/// No seed needs this many polls, unless some task spins.
const POLLS_MAX: usize = 3_000_000;

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Process(usize);

#[derive(Default)]
struct ProcessState {
    name: String,
    is_dead: bool,
    /// Set while the process is frozen: the tasks that have become ready.
    frozen_tasks: Option<Vec<usize>>,
    countdown: Option<Countdown>,
}

/// Freezes a process after some more polls, and says so.
struct Countdown {
    polls_left: usize,
    has_frozen: oneshot::Sender<()>,
}

struct Task {
    process: Process,
    work: LocalBoxFuture<'static, ()>,
    waker: Waker,
}

#[derive(Default)]
struct Executor {
    processes: Vec<ProcessState>,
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

struct TaskWaker {
    task_id: usize,
    ready: Arc<Mutex<Ready>>,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        let mut ready = self.ready.lock();
        ready.tasks.insert(self.task_id);
        if let Some(executor) = ready.executor.take() {
            executor.wake();
        }
    }
}

thread_local! {
    static EXECUTOR: RefCell<Executor> = RefCell::default();
}

impl Process {
    /// The first process, which is never frozen or killed.
    pub const WORLD: Process = Process(0);

    pub fn new(name: String) -> Self {
        EXECUTOR.with_borrow_mut(|executor| {
            executor.processes.push(ProcessState { name, ..ProcessState::default() });
            Self(executor.processes.len() - 1)
        })
    }

    pub fn current() -> Self {
        EXECUTOR.with_borrow(|executor| executor.running)
    }

    fn state<T>(self, edit: impl FnOnce(&mut ProcessState) -> T) -> T {
        EXECUTOR.with_borrow_mut(|executor| edit(&mut executor.processes[self.0]))
    }

    pub fn name(self) -> String {
        self.state(|state| state.name.clone())
    }

    pub fn is_dead(self) -> bool {
        self.state(|state| state.is_dead)
    }

    pub fn spawn(self, work: impl Future<Output = ()> + 'static) {
        EXECUTOR.with_borrow_mut(|executor| {
            let waker = TaskWaker { task_id: executor.tasks.len(), ready: executor.ready.clone() };
            let waker = Waker::from(Arc::new(waker));
            waker.wake_by_ref();
            executor.tasks.push(Some(Task { process: self, work: work.boxed_local(), waker }));
        });
    }

    /// Returns when the process has done this many more polls and frozen. If it is idle, it freezes sooner.
    pub async fn freeze_after(self, polls: usize) {
        let (has_frozen, freezing) = oneshot::channel();
        self.state(|state| state.countdown = Some(Countdown { polls_left: polls, has_frozen }));
        _ = tokio::time::timeout(Duration::from_secs(1), freezing).await;
        self.state(|state| {
            state.countdown = None;
            state.frozen_tasks.get_or_insert_default();
        });
    }

    pub fn thaw(self) {
        let frozen_tasks = self.state(|state| state.frozen_tasks.take()).unwrap_or_default();
        EXECUTOR.with_borrow(|executor| executor.ready.lock().tasks.extend(frozen_tasks));
    }

    /// No task of the process is polled again, nor is any that their destructors spawn.
    pub fn kill(self) {
        self.state(|state| {
            state.is_dead = true;
            state.frozen_tasks = None;
        });
        EXECUTOR.with_borrow(|executor| {
            // A dead process's task is dropped in place of its next poll.
            for task in executor.tasks.iter().flatten().filter(|task| task.process == self) {
                task.waker.wake_by_ref();
            }
        });
    }
}

/// Returns when `main` does, or at a violation.
pub async fn run(main: impl Future<Output = ()> + 'static) {
    Process::new("world".to_owned()).spawn(main);
    let ready = EXECUTOR.with_borrow(|executor| executor.ready.clone());
    let mut polls = 0;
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
    let taken = EXECUTOR.with_borrow_mut(|Executor { processes, tasks, running, .. }| {
        *running = tasks[id].as_ref()?.process;
        let state = &mut processes[running.0];
        if let Some(frozen_tasks) = &mut state.frozen_tasks {
            frozen_tasks.push(id);
            return None;
        }
        if let Some(countdown) = state.countdown.take_if(|countdown| countdown.polls_left == 0) {
            state.frozen_tasks = Some(Vec::new());
            _ = countdown.has_frozen.send(());
        } else if let Some(countdown) = &mut state.countdown {
            countdown.polls_left -= 1;
        }
        Some((tasks[id].take()?, state.is_dead))
    });
    let Some((mut task, is_dead)) = taken else { return };
    if is_dead {
        return;
    }
    let poll = AssertUnwindSafe(|| task.work.poll_unpin(&mut Context::from_waker(&task.waker)));
    if let Ok(Poll::Pending) = catch_unwind(poll) {
        EXECUTOR.with_borrow_mut(|executor| executor.tasks[id] = Some(task));
    }
}

/// Drops every task, while their destructors can still find the clock and the executor.
pub fn clear() {
    // A destructor may spawn more tasks.
    loop {
        let tasks = EXECUTOR.with_borrow_mut(|executor| std::mem::take(&mut executor.tasks));
        if tasks.is_empty() {
            return;
        }
    }
}
