//! Tests workflows on the real engine, in memory, with a clock that skips.
//!
//! ```
//! use outlast::sdk::{ActivityContext, Context, Error, Result};
//! use std::time::Duration;
//!
//! async fn renew(ctx: Context, cents: u32) -> Result<u32> {
//!     ctx.sleep(Duration::from_hours(365 * 24)).await?;
//!     ctx.activity(charge, cents).await
//! }
//! # async fn charge(_: ActivityContext, _: u32) -> Result<u32> { Err(Error::new("no bank")) }
//!
//! # #[tokio::main] async fn main() -> Result<()> {
//! let mut env = outlast::testing::Environment::new().await;
//! let plans = env.work("plans", |it| it.workflow(renew).activity_as(charge, async |_, cents| Ok(cents))).await;
//! let plan = plans.start(renew, "plan-1", 900).await?;
//! assert_eq!(env.result(&plan).await?, 900);
//! # Ok(()) }
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant, SystemTime};

use outlast_core::run::Run;
use outlast_core::schedule::Schedule;
use outlast_core::{Address, Alias, Key, Kind, Machine, Time};
use outlast_history::World;
use outlast_history::host::Shared;
use outlast_proto::api::{EventKind, HistoryEvent, PendingActivityState};
use outlast_sdk::worker::RunningWorker;
use outlast_sdk::{Client, Data, Replayer, Result, TaskQueue, Worker, WorkflowHandle};
use outlast_store::Record;

use crate::server::RealWorld;
use crate::settings::IN_MEMORY;
use crate::{Embedded, Settings};

/// Runs that have ended must still be there after the longest sleep.
const RETENTION: Duration = Duration::from_hours(200 * 365 * 24);
const LOOK_INTERVAL: Duration = Duration::from_millis(1);
const IN_ORDER: &str = "a store in memory does not fail";

/// An engine and its workers, for one test.
///
/// Time passes as usual, and [`sleep`](Self::sleep) and [`result`](Self::result) also skip it from one
/// deadline to the next, whenever no task is ready or running. So an activity's timeout is real while
/// it runs, and the delays between its attempts are skipped.
///
/// # Panics
/// Those two methods replay each run that has ended, and panic if its code does not do the same again.
/// They also panic if a workflow task fails, which a server would retry for ever, and when their
/// [`patience`](Self::patience) runs out.
pub struct Environment {
    /// The real time after which a wait gives up, and says what each workflow waits for. At first a minute.
    pub patience: Duration,
    client: Client,
    shared: Arc<Shared>,
    clock: Arc<Clock>,
    workers: BTreeMap<String, (RunningWorker, Replayer)>,
    /// Runs that were replayed, and will do nothing more.
    finished: BTreeSet<Key>,
}

#[derive(Default)]
struct Clock {
    skipped_micros: AtomicU64,
}

impl World for Clock {
    fn now(&self) -> Time {
        RealWorld.now() + Duration::from_micros(self.skipped_micros.load(SeqCst))
    }

    fn entropy(&self) -> u128 {
        RealWorld.entropy()
    }
}

/// The version and deadline of each machine, if none was busy. They are read one by one, so only two
/// equal surveys in a row show that all were idle at once.
type Survey = Option<Vec<(Key, i64, Option<Time>)>>;

impl Environment {
    /// An empty engine, with the namespace `default`.
    pub async fn new() -> Self {
        let (clock, mut settings) = (Arc::new(Clock::default()), Settings::default());
        settings.store = IN_MEMORY.to_owned();
        settings.engine.limits.retention_seconds_min = RETENTION.as_secs().try_into().unwrap_or(usize::MAX);
        let (embedded, frontend) = Embedded::open_in(clock.clone(), &settings).await.expect(IN_ORDER);
        let (client, shared) = (embedded.client(), frontend.engine().shared.clone());
        let (workers, finished) = Default::default();
        Self { patience: Duration::from_mins(1), client, shared, clock, workers, finished }
    }

    /// Starts a worker on a queue, in place of the one before, as a deploy would.
    /// [`Worker::activity_as`] stands in for an activity.
    pub async fn work(&mut self, queue: &str, register: impl FnOnce(Worker) -> Worker) -> TaskQueue {
        if let Some((old, _)) = self.workers.remove(queue) {
            old.shutdown().await.expect("the worker could not run");
        }
        let queue = self.client.task_queue(queue);
        let worker = register(queue.worker());
        let replayer = worker.replayer();
        self.workers.insert(queue.name().to_owned(), (worker.spawn(), replayer));
        queue
    }

    /// A client of the engine. Its calls skip no time.
    pub fn client(&self) -> &Client {
        &self.client
    }

    /// The engine's time.
    pub fn now(&self) -> SystemTime {
        jiff::Timestamp::from(self.clock.now()).into()
    }

    /// Lets the work in hand finish, and then all that falls due within `duration`.
    pub async fn sleep(&mut self, duration: Duration) {
        let (began, mut end) = (Instant::now(), None);
        loop {
            let Some(deadline) = self.idle_until(began).await else { continue };
            let end = *end.get_or_insert(self.clock.now() + duration);
            self.skip_to(deadline.min(end));
            if deadline > end || deadline == Time::MAX {
                return;
            }
        }
    }

    /// Skips time until the workflow has ended, and gives its result.
    pub async fn result<O: Data>(&mut self, workflow: &WorkflowHandle<O>) -> Result<O> {
        let namespace = self.shared.directory().by_name(self.client.namespace())?.key();
        let address = Address { namespace, kind: Kind::RUN, name: workflow.id().to_owned() };
        let began = Instant::now();
        loop {
            let deadline = self.idle_until(began).await;
            let record = self.shared.store.load(&address, &Alias::Current).await?;
            if !record.is_some_and(|record| restore::<Run>(&record.state).is_open()) {
                self.survey().await;
                return workflow.result().await;
            }
            match deadline {
                // Only a call from another task can move it on.
                Some(Time::MAX) => self.pause(began).await,
                Some(deadline) => self.skip_to(deadline),
                None => {}
            }
        }
    }

    fn skip_to(&self, time: Time) {
        self.clock.skipped_micros.fetch_add((time - self.clock.now()).as_micros() as u64, SeqCst);
        self.shared.note_time_jump();
    }

    /// The next deadline, if nothing will happen before it. If something will, this gives it a moment.
    async fn idle_until(&mut self, waiting_since: Instant) -> Option<Time> {
        if let Some(machines) = self.survey().await {
            let deadline = machines.iter().filter_map(|(_, _, wake_at)| *wake_at).min().unwrap_or(Time::MAX);
            if deadline > self.clock.now() && self.survey().await == Some(machines) {
                return Some(deadline);
            }
        }
        self.pause(waiting_since).await;
        None
    }

    async fn pause(&self, waiting_since: Instant) {
        if waiting_since.elapsed() > self.patience {
            let runs = self.machines().await.into_iter().filter(|(kind, _)| *kind == Kind::RUN);
            let waits: Vec<_> = runs.map(|(_, record)| describe_wait(&restore(&record.state))).collect();
            panic!("gave up after {:?} of real time: {}", self.patience, waits.join("; "));
        }
        tokio::time::sleep(LOOK_INTERVAL).await;
    }

    async fn survey(&mut self) -> Survey {
        let (mut machines, mut is_busy) = (Vec::new(), false);
        for (kind, Record { key, version, wake_at, state, .. }) in self.machines().await {
            machines.push((key, version, wake_at));
            if kind == Kind::SCHEDULE {
                is_busy |= restore::<Schedule>(&state).has_errands();
            } else if kind == Kind::RUN {
                let run: Run = restore(&state);
                self.inspect(key, &run).await;
                is_busy |= run.is_busy();
                self.finished.extend((!run.is_open() && !run.is_busy()).then_some(key));
            }
        }
        (!is_busy).then_some(machines)
    }

    /// All that have not finished.
    async fn machines(&self) -> Vec<(Kind, Record)> {
        let (store, mut machines) = (&self.shared.store, Vec::new());
        let stored = store.scan(Key(0), i32::MAX as usize).await.expect(IN_ORDER);
        for (address, key) in stored.into_iter().filter(|(_, key)| !self.finished.contains(key)) {
            let record = store.load(&address, &Alias::Key(key)).await.expect(IN_ORDER);
            machines.extend(record.map(|record| (address.kind, record)));
        }
        machines
    }

    async fn inspect(&self, key: Key, run: &Run) {
        let id = run.workflow_id();
        if run.is_failing() {
            let failure =
                self.history(key).await.into_iter().rev().find_map(|event| match event.attributes? {
                    EventKind::WorkflowTaskFailedEventAttributes(failed) => Some(failed.failure),
                    EventKind::WorkflowTaskCompletedEventAttributes(_) => Some(None),
                    _ => None,
                });
            if let Some(failure) = failure.flatten() {
                panic!("a task of the workflow `{id}` failed: {}", failure.message);
            }
        } else if !run.is_open()
            && let Some((_, replayer)) = self.workers.get(&run.normal_queue().name)
            && let Err(error) = replayer.replay(self.history(key).await.into()).await
        {
            panic!("the workflow `{id}` does not replay: {error}");
        }
    }

    async fn history(&self, key: Key) -> Vec<HistoryEvent> {
        let batches = self.shared.store.events(key, 1..i64::MAX, usize::MAX).await.expect(IN_ORDER);
        batches.iter().flat_map(|batch| batch.decode().expect(IN_ORDER)).collect()
    }
}

fn restore<M: Machine>(state: &[u8]) -> M {
    M::restore(state).expect(IN_ORDER)
}

fn describe_wait(run: &Run) -> String {
    let state = run.describe();
    let cause = match state.pending_activities.into_iter().max_by_key(|activity| activity.attempt) {
        Some(activity) => {
            let is_queued = activity.state() == PendingActivityState::Scheduled;
            let name = activity.activity_type.unwrap_or_default().name;
            match activity.last_failure {
                Some(failure) => {
                    format!("the activity `{name}`, which last failed with: {}", failure.message)
                }
                None if is_queued => format!("a worker with the activity `{name}`"),
                None => format!("the activity `{name}`"),
            }
        }
        None if state.pending_workflow_task.is_some() => format!("a worker on `{}`", run.normal_queue().name),
        None => "a message, a child or a timer".to_owned(),
    };
    format!("`{}` waits for {cause}", run.workflow_id())
}
