//! Polls a run's tasks in an order that depends on its history alone.

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::{Poll, Wake, Waker};

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use parking_lot::Mutex;

use super::scope::{self, Scope};
use super::{Fault, Site, threads};

pub const FOREIGN_ADVICE: &str = "Workflow code may await only what its `Context` gives: \
    use `ctx.sleep` for time, `ctx.spawn` for tasks, `ctx.wait_until` for locks and channels, \
    and an activity for I/O.";

#[derive(Default)]
pub struct Executor {
    tasks: BTreeMap<u64, Task>,
    last_task_id: u64,
    ready: Arc<ReadyQueue>,
    /// The wakers of tasks that wait on a condition, which any progress might change.
    watchers: Vec<Waker>,
    /// Whether code has moved on since the watchers last looked.
    watchers_are_stale: bool,
    /// Whether code has moved on in the present workflow task.
    pub progressed: bool,
    /// The `waits` of the task being polled.
    current_waits: Option<Rc<()>>,
    /// Whether the code being polled is under [`Context::shield`](crate::Context::shield).
    pub shielded: bool,
}

struct Task {
    future: LocalBoxFuture<'static, ()>,
    waker: Arc<TaskWaker>,
    /// Every pending wait holds a clone. A stalled task with none awaits something that is not ours.
    waits: Rc<()>,
    shielded: bool,
}

#[derive(Default)]
struct ReadyQueue {
    queue: Mutex<VecDeque<u64>>,
    woken_from_outside: OnceLock<Site>,
}

struct TaskWaker {
    task_id: u64,
    queued: AtomicBool,
    last_site: Mutex<Site>,
    ready: Arc<ReadyQueue>,
}

thread_local! {
    /// The queue of the run that this thread is inside. It is only compared.
    static INSIDE: Cell<*const ReadyQueue> = const { Cell::new(std::ptr::null()) };
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        if INSIDE.get() != Arc::as_ptr(&self.ready) {
            self.ready.woken_from_outside.get_or_init(|| *self.last_site.lock());
        } else if !self.queued.swap(true, Relaxed) {
            self.ready.queue.lock().push_back(self.task_id);
        }
    }
}

impl Executor {
    /// Until [`leave`], a wake on this thread counts as coming from the run itself.
    pub fn enter(&self) {
        INSIDE.set(Arc::as_ptr(&self.ready));
    }

    pub fn spawn(&mut self, site: Site, future: impl Future<Output = ()> + 'static) {
        self.last_task_id += 1;
        let task_id = self.last_task_id;
        let waker = Arc::new(TaskWaker {
            task_id,
            queued: false.into(),
            last_site: site.into(),
            ready: self.ready.clone(),
        });
        waker.clone().wake();
        self.tasks.insert(
            task_id,
            Task { future: future.boxed_local(), waker, waits: Rc::default(), shielded: self.shielded },
        );
        self.note_progress();
    }

    pub fn watch(&mut self, waker: &Waker) {
        if !self.watchers.last().is_some_and(|last| last.will_wake(waker)) {
            self.watchers.push(waker.clone());
        }
    }

    pub fn note_progress(&mut self) {
        self.watchers_are_stale = true;
        self.progressed = true;
    }

    /// The next task to poll. Watchers go last, so they see what everything else did.
    fn next(&mut self) -> Option<Task> {
        loop {
            let id = self.ready.queue.lock().pop_front();
            let Some(id) = id else {
                if !std::mem::take(&mut self.watchers_are_stale) {
                    return None;
                }
                self.watchers.drain(..).for_each(Waker::wake);
                continue;
            };
            // A task may have been woken and then ended.
            if let Some(task) = self.tasks.remove(&id) {
                task.waker.queued.store(false, Relaxed);
                self.current_waits = Some(task.waits.clone());
                self.shielded = task.shielded;
                return Some(task);
            }
        }
    }
}

pub fn leave() {
    INSIDE.set(std::ptr::null());
}

/// Polls until every task waits for something new, or the workflow has ended.
pub fn run_until_stalled() -> Result<(), Fault> {
    threads::restart_blocking_clock();
    scope::with(|scope| scope.executor.watchers_are_stale = true);
    loop {
        while let Some(deliver) = scope::with(Scope::next_handled_signal) {
            deliver();
        }
        let next = scope::with(|scope| if scope.ledger.closed { None } else { scope.executor.next() });
        let Some(mut task) = next else { break };
        let waker = Waker::from(task.waker.clone());
        threads::note_site(*task.waker.last_site.lock());
        let poll = task.future.as_mut().poll(&mut std::task::Context::from_waker(&waker));
        scope::with(|scope| {
            scope.executor.current_waits = None;
            scope.executor.shielded = false;
        });
        if poll.is_pending() {
            let site = threads::last_site().expect("a site was noted before the poll");
            *task.waker.last_site.lock() = site;
            let awaits_something_of_ours = Rc::strong_count(&task.waits) > 1;
            if !awaits_something_of_ours && !task.waker.queued.load(Relaxed) {
                let what = format!("the workflow awaited a foreign future after {site}. {FOREIGN_ADVICE}");
                return Err(Fault::non_deterministic(what));
            }
            scope::with(|scope| scope.executor.tasks.insert(task.waker.task_id, task));
        }
    }
    match scope::with(|scope| scope.executor.ready.woken_from_outside.get().copied()) {
        Some(site) => Err(Fault::non_deterministic(format!(
            "a foreign future woke the workflow near {site}. {FOREIGN_ADVICE}"
        ))),
        None => Ok(()),
    }
}

/// The one way in which workflow code waits. `check` must leave the waker where a change will wake it.
pub async fn wait<T>(site: Site, mut check: impl FnMut(&Waker) -> Option<T>) -> T {
    // Never read: holding the task's `waits` is what shows `run_until_stalled` that the task awaits something of ours.
    let mut waiting = None;
    poll_fn(|cx| {
        threads::note_site(site);
        // A handler that was just registered gets the earlier signals first, even if this wait is already over.
        if scope::with(|scope| scope.next_signal_to_handle().is_some()) {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        let value = check(cx.waker());
        scope::with(|scope| match value {
            Some(value) => {
                scope.executor.note_progress();
                Poll::Ready(value)
            }
            None => {
                waiting.clone_from(&scope.executor.current_waits);
                Poll::Pending
            }
        })
    })
    .await
}

/// Drops the tasks while the run is still entered, since their destructors may use it.
pub fn drop_tasks() {
    drop(scope::with(|scope| std::mem::take(&mut scope.executor.tasks)));
}
