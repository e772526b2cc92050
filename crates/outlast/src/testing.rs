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
use std::time::{Duration, Instant, SystemTime};

use outlast_core::run::Run;
use outlast_core::{Entity, EventId, Kind, RowId, Selector, Tombstone};
use outlast_history::{Node, TimeSkippingClock};
use outlast_proto::api::{EventKind, HistoryEvent, PendingActivityState};
use outlast_sdk::worker::RunningWorker;
use outlast_sdk::{Client, Data, Replayer, Result, TaskQueue, Worker, WorkflowHandle};
use outlast_store::Store;

use crate::server::RealWorld;
use crate::settings::IN_MEMORY;
use crate::{Embedded, Server, Settings};

const INSPECT_INTERVAL: Duration = Duration::from_millis(10);
/// How long the clock of a test server waits on a test that may be about to do something.
const SERVER_PATIENCE: Duration = Duration::from_secs(2);
const NEVER_FAILS: &str = "a store in memory does not fail";

/// The same engine and clock on a port, for other SDKs to control. The store must be `:memory:`.
pub async fn start_server(settings: &Settings) -> anyhow::Result<Server> {
    Server::start_in(Arc::new(TimeSkippingClock::new(RealWorld, SERVER_PATIENCE)), settings, async |_| Ok(()))
        .await
}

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
    node: Arc<Node>,
    store: Arc<Store>,
    clock: Arc<TimeSkippingClock>,
    workers: BTreeMap<String, (RunningWorker, Replayer)>,
    /// Runs that were replayed, and will do nothing more.
    finished: BTreeSet<RowId>,
}

impl Environment {
    /// An empty engine, with the namespace `default`.
    pub async fn new() -> Self {
        let clock = TimeSkippingClock::new(RealWorld, Duration::MAX);
        let mut settings = Settings::default();
        settings.store = IN_MEMORY.to_owned();
        let (embedded, frontend) =
            Embedded::open_in(Arc::new(clock.clone()), &settings).await.expect(NEVER_FAILS);
        let client = embedded.client();
        let node = frontend.engine().node.clone();
        let store = embedded.store().expect(NEVER_FAILS);
        Self {
            patience: Duration::from_mins(1),
            client,
            node,
            store,
            clock,
            workers: BTreeMap::new(),
            finished: BTreeSet::new(),
        }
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
        jiff::Timestamp::from(self.clock.time()).into()
    }

    /// Lets the work in hand finish, and then all that falls due within `duration`.
    pub async fn sleep(&mut self, duration: Duration) {
        let clock = self.clock.clone();
        let node = self.node.clone();
        self.supervise(clock.skip(&node.matching, duration)).await;
    }

    /// Skips time until the workflow has ended, and gives its result.
    pub async fn result<O: Data>(&mut self, workflow: &WorkflowHandle<O>) -> Result<O> {
        let clock = self.clock.clone();
        self.supervise(clock.unlocked(workflow.result())).await
    }

    /// Inspects the runs again and again during the wait, and once after it.
    async fn supervise<T>(&mut self, wait: impl Future<Output = T>) -> T {
        let began = Instant::now();
        let mut wait = std::pin::pin!(wait);
        loop {
            let outcome = tokio::time::timeout(INSPECT_INTERVAL, &mut wait).await;
            let runs = self.runs().await;
            for run in &runs {
                self.inspect(run).await;
            }
            self.finished.extend(runs.iter().filter(|run| !run.is_open()).map(Run::row_id));
            if let Ok(outcome) = outcome {
                return outcome;
            }
            if began.elapsed() > self.patience {
                let waits: Vec<_> = runs.iter().filter(|run| run.is_open()).map(describe_wait).collect();
                panic!("gave up after {:?} of real time: {}", self.patience, waits.join("; "));
            }
        }
    }

    /// The runs that have not finished.
    async fn runs(&self) -> Vec<Run> {
        let store = &self.store;
        let mut runs = Vec::new();
        for (entity_id, row_id) in store.scan(RowId(0), i32::MAX as usize).await.expect(NEVER_FAILS) {
            if entity_id.kind == Kind::RUN
                && !self.finished.contains(&row_id)
                && let Some(record) =
                    store.load(&entity_id, &Selector::RowId(row_id)).await.expect(NEVER_FAILS)
                && !Tombstone::is_stored_in(&record.state)
            {
                let mut run = Run::restore(&record.state).expect(NEVER_FAILS);
                run.place(row_id);
                runs.push(run);
            }
        }
        runs
    }

    async fn inspect(&self, run: &Run) {
        let row_id = run.row_id();
        let id = run.workflow_id();
        if run.is_failing() {
            let failure =
                self.history(row_id).await.into_iter().rev().find_map(|event| match event.attributes? {
                    EventKind::WorkflowTaskFailedEventAttributes(failed) => Some(failed.failure),
                    EventKind::WorkflowTaskCompletedEventAttributes(_) => Some(None),
                    _ => None,
                });
            if let Some(failure) = failure.flatten() {
                panic!("a task of the workflow `{id}` failed: {}", failure.message);
            }
        } else if !run.is_open()
            && let Some((_, replayer)) = self.workers.get(&run.normal_queue().name)
            && let Err(error) = replayer.replay(self.history(row_id).await.into()).await
        {
            panic!("the workflow `{id}` does not replay: {error}");
        }
    }

    async fn history(&self, row_id: RowId) -> Vec<HistoryEvent> {
        let batches =
            self.store.events(row_id, EventId::FIRST..EventId::MAX, usize::MAX).await.expect(NEVER_FAILS);
        batches.iter().flat_map(|batch| batch.decode().expect(NEVER_FAILS)).collect()
    }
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
