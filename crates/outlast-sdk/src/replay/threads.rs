//! Hosts runs on threads of their own, and notices when workflow code blocks one.
//!
//! No async runtime exists on these threads, so its timers and sockets fail loudly in workflow code.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{Fault, Run, Site};
use crate::api::WorkflowTaskFailedCause as Cause;

pub const BLOCKING_LIMIT: Duration = Duration::from_secs(2);
const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// Unoptimised futures are large, and live on the stack while they are moved.
const STACK_BYTES: usize = 8 << 20;

type Job = Box<dyn FnOnce(&mut HashMap<u64, Run>) + Send>;

/// What a thread is doing, for others to see.
#[derive(Default)]
struct Status {
    /// The id of the run whose job is running, and when its code last began a stretch.
    busy: Option<(u64, Instant)>,
    /// Where that run's code was last seen.
    site: Option<Site>,
}

thread_local! {
    static STATUS: Arc<Mutex<Status>> = Arc::default();
}

pub fn note_site(site: Site) {
    STATUS.with(|status| status.lock().site = Some(site));
}

pub fn swap_site(site: Option<Site>) -> Option<Site> {
    STATUS.with(|status| std::mem::replace(&mut status.lock().site, site))
}

pub fn last_site() -> Option<Site> {
    STATUS.with(|status| status.lock().site)
}

/// The limit is on one stretch of workflow code, not on a whole replay.
pub fn restart_blocking_clock() {
    STATUS.with(|status| {
        if let Some((_, since)) = &mut status.lock().busy {
            *since = Instant::now();
        }
    });
}

struct Thread {
    /// Holds one job for each task in progress, and one for each evicted run, so the worker bounds it.
    jobs: mpsc::Sender<Job>,
    status: Arc<std::sync::OnceLock<Arc<Mutex<Status>>>>,
    /// A blocked thread cannot be stopped. It is given up with its runs, and ends if it ever returns.
    abandoned: AtomicBool,
}

impl Thread {
    fn spawn() -> std::io::Result<Arc<Self>> {
        let (jobs, inbox) = mpsc::channel::<Job>();
        let thread = Arc::new(Self { jobs, status: Arc::default(), abandoned: false.into() });
        let status = thread.status.clone();
        std::thread::Builder::new().name("workflow".into()).stack_size(STACK_BYTES).spawn(move || {
            status.get_or_init(|| STATUS.with(Arc::clone));
            let mut runs = HashMap::new();
            for job in inbox {
                job(&mut runs);
            }
        })?;
        Ok(thread)
    }

    fn submit(&self, run: u64, job: impl FnOnce(&mut HashMap<u64, Run>) + Send + 'static) {
        // If the thread is gone, the job's reply channel closes, which tells whoever waits.
        let _ = self.jobs.send(Box::new(move |runs| {
            STATUS.with(|status| status.lock().busy = Some((run, Instant::now())));
            job(runs);
            STATUS.with(|status| status.lock().busy = None);
        }));
    }

    /// The run that has held the thread for too long, and the last place that its code was seen.
    fn blocker(&self, limit: Duration) -> Option<(u64, Option<Site>)> {
        let status = self.status.get()?.lock();
        let (run, since) = status.busy?;
        (since.elapsed() > limit).then_some((run, status.site))
    }
}

pub struct Threads {
    threads: Vec<Mutex<Option<Arc<Thread>>>>,
    next_run_id: AtomicU64,
    blocking_limit: Duration,
}

impl Threads {
    pub fn new(count: usize, blocking_limit: Duration) -> Self {
        Self {
            threads: (0..count).map(|_| Mutex::default()).collect(),
            next_run_id: 0.into(),
            blocking_limit,
        }
    }

    pub fn host(&self, make: impl FnOnce() -> Run + Send + 'static) -> Result<RunHandle, Fault> {
        let id = self.next_run_id.fetch_add(1, Relaxed);
        let mut entry = self.threads[id as usize % self.threads.len()].lock();
        let thread = match &*entry {
            Some(thread) if !thread.abandoned.load(Relaxed) => thread.clone(),
            _ => entry.insert(Thread::spawn().map_err(Fault::new)?).clone(),
        };
        thread.submit(id, move |runs| {
            runs.insert(id, make());
        });
        Ok(RunHandle { id, thread, blocking_limit: self.blocking_limit })
    }
}

/// A run on its thread. Dropping this evicts it.
pub struct RunHandle {
    id: u64,
    thread: Arc<Thread>,
    blocking_limit: Duration,
}

impl RunHandle {
    pub fn is_lost(&self) -> bool {
        self.thread.abandoned.load(Relaxed)
    }

    pub async fn call<T: Send + 'static>(
        &self,
        action: impl FnOnce(&mut Run) -> Result<T, Fault> + Send + 'static,
    ) -> Result<T, Fault> {
        let (reply, mut answer) = oneshot::channel();
        let id = self.id;
        self.thread.submit(id, move |runs| {
            if let Some(run) = runs.get_mut(&id) {
                let _ = reply.send(action(run));
            }
        });
        let blocker = loop {
            match tokio::time::timeout(CHECK_INTERVAL, &mut answer).await {
                Ok(Ok(result)) => return result,
                Ok(Err(_thread_ended)) => break None,
                Err(_still_running) => {}
            }
            if let Some(blocker) = self.thread.blocker(self.blocking_limit) {
                break Some(blocker);
            }
        };
        self.thread.abandoned.store(true, Relaxed);
        Err(match blocker {
            Some((run, site)) if run == id => Fault::new(format!(
                "the workflow blocked its thread for over {:?}{}. Use `ctx.sleep` to wait, \
                 and an activity for I/O or long computations.",
                self.blocking_limit,
                site.map(|site| format!(" after {site}")).unwrap_or_default(),
            )),
            _ => Fault {
                cause: Cause::ResetStickyTaskQueue,
                message: "another workflow blocked or ended this one's thread".into(),
            },
        })
    }
}

impl Drop for RunHandle {
    fn drop(&mut self) {
        let id = self.id;
        self.thread.submit(id, move |runs| drop(runs.remove(&id)));
    }
}
