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
struct Pulse {
    busy: Option<(u64, Instant)>,
    site: Option<Site>,
}

thread_local! {
    static PULSE: Arc<Mutex<Pulse>> = Arc::default();
}

pub fn note_site(site: Site) {
    PULSE.with(|pulse| pulse.lock().site = Some(site));
}

pub fn swap_site(site: Option<Site>) -> Option<Site> {
    PULSE.with(|pulse| std::mem::replace(&mut pulse.lock().site, site))
}

pub fn last_site() -> Option<Site> {
    PULSE.with(|pulse| pulse.lock().site)
}

/// The limit is on one stretch of workflow code, not on a whole replay.
pub fn restart_watch() {
    PULSE.with(|pulse| pulse.lock().busy.iter_mut().for_each(|(_, since)| *since = Instant::now()));
}

struct Thread {
    /// Holds one job for each task in progress, and one for each evicted run, so the worker bounds it.
    jobs: mpsc::Sender<Job>,
    pulse: Arc<std::sync::OnceLock<Arc<Mutex<Pulse>>>>,
    /// A blocked thread cannot be stopped. It is given up with its runs, and ends if it ever returns.
    abandoned: AtomicBool,
}

impl Thread {
    fn spawn() -> std::io::Result<Arc<Self>> {
        let (jobs, inbox) = mpsc::channel::<Job>();
        let thread = Arc::new(Self { jobs, pulse: Arc::default(), abandoned: false.into() });
        let pulse = thread.pulse.clone();
        std::thread::Builder::new().name("workflow".into()).stack_size(STACK_BYTES).spawn(move || {
            pulse.get_or_init(|| PULSE.with(Arc::clone));
            let mut runs = HashMap::new();
            inbox.into_iter().for_each(|job| job(&mut runs));
        })?;
        Ok(thread)
    }

    fn post(&self, run: u64, job: impl FnOnce(&mut HashMap<u64, Run>) + Send + 'static) {
        // If the thread is gone, the job's reply channel closes, which tells whoever waits.
        let _ = self.jobs.send(Box::new(move |runs| {
            PULSE.with(|pulse| pulse.lock().busy = Some((run, Instant::now())));
            job(runs);
            PULSE.with(|pulse| pulse.lock().busy = None);
        }));
    }

    /// The run that has held the thread for too long, and the last place that its code was seen.
    fn blocker(&self, limit: Duration) -> Option<(u64, Option<Site>)> {
        let pulse = self.pulse.get()?.lock();
        pulse.busy.filter(|(_, since)| since.elapsed() > limit).map(|(run, _)| (run, pulse.site))
    }
}

pub struct Threads {
    threads: Vec<Mutex<Option<Arc<Thread>>>>,
    runs: AtomicU64,
    blocking_limit: Duration,
}

impl Threads {
    pub fn new(count: usize, blocking_limit: Duration) -> Self {
        Self { threads: (0..count).map(|_| Mutex::default()).collect(), runs: 0.into(), blocking_limit }
    }

    pub fn host(&self, make: impl FnOnce() -> Run + Send + 'static) -> Result<Remote, Fault> {
        let id = self.runs.fetch_add(1, Relaxed);
        let mut place = self.threads[id as usize % self.threads.len()].lock();
        let thread = match &*place {
            Some(thread) if !thread.abandoned.load(Relaxed) => thread.clone(),
            _ => place.insert(Thread::spawn().map_err(Fault::new)?).clone(),
        };
        thread.post(id, move |runs| drop(runs.insert(id, make())));
        Ok(Remote { id, thread, blocking_limit: self.blocking_limit })
    }
}

/// A run on its thread. Dropping this evicts it.
pub struct Remote {
    id: u64,
    thread: Arc<Thread>,
    blocking_limit: Duration,
}

impl Remote {
    pub fn is_lost(&self) -> bool {
        self.thread.abandoned.load(Relaxed)
    }

    pub async fn call<T: Send + 'static>(
        &self,
        action: impl FnOnce(&mut Run) -> Result<T, Fault> + Send + 'static,
    ) -> Result<T, Fault> {
        let ((reply, mut answer), id) = (oneshot::channel(), self.id);
        self.thread.post(id, move |runs| drop(runs.get_mut(&id).map(|run| reply.send(action(run)))));
        let blocker = loop {
            match tokio::time::timeout(CHECK_INTERVAL, &mut answer).await {
                Ok(Ok(result)) => return result,
                Ok(Err(_)) => break None,
                Err(_) => {}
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

impl Drop for Remote {
    fn drop(&mut self) {
        let id = self.id;
        self.thread.post(id, move |runs| drop(runs.remove(&id)));
    }
}
