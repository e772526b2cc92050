use std::sync::Mutex;
use std::time::Duration;

use outlast_sdk::client::Start;
use outlast_sdk::protos::enums::v1::EventType;
use outlast_sdk::protos::history::v1::HistoryEvent;
use outlast_sdk::worker::{RunningWorker, Settings};
use outlast_sdk::{Client, Context, Data, Definition, Replayer, Result, TaskQueue, Worker, WorkflowHandle};

pub const MOMENT: Duration = Duration::from_millis(50);
pub const SECOND: Duration = Duration::from_secs(1);
pub const DAY: Duration = Duration::from_hours(24);

/// The only place that knows where the server is.
async fn client() -> Client {
    match std::env::var("TEST_SERVER_ADDRESS") {
        Ok(address) => Client::connect(&address).await.unwrap(),
        Err(_) => outlast::Embedded::open(":memory:").await.unwrap().client(),
    }
}

/// Makes two tests of each `async fn(&Scene) -> Result<()>`: with the cache on, and with it off.
macro_rules! scenarios {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            #[tokio::test]
            async fn cache_on() {
                crate::sdk::support::Scene::play(100, super::$name).await;
            }

            #[tokio::test]
            async fn cache_off() {
                crate::sdk::support::Scene::play(0, super::$name).await;
            }
        }
    )+};
}
pub(crate) use scenarios;

/// A task queue of a test's own.
pub struct Scene {
    pub client: Client,
    pub queue: TaskQueue,
    pub settings: Settings,
    replayer: Mutex<Option<Replayer>>,
}

impl Scene {
    /// After the scenario, its workflow must replay cleanly under the last worker's code.
    pub async fn play(cached_workflows_max: usize, scenario: impl AsyncFnOnce(&Self) -> Result<()>) {
        let client = client().await;
        let queue = client.task_queue(uuid::Uuid::new_v4().to_string());
        let settings =
            Settings { cached_workflows_max, pollers: 2, sticky_timeout: SECOND, ..Settings::default() };
        let scene = Self { client, queue, settings, replayer: Mutex::default() };
        tokio::time::timeout(60 * SECOND, scenario(&scene)).await.expect("the scenario hung").unwrap();
        let replayer = scene.replayer.lock().unwrap().take();
        if let Some(replayer) = replayer {
            replayer.replay(scene.events().await.into()).await.unwrap();
        }
    }

    pub fn is_cached(&self) -> bool {
        self.settings.cached_workflows_max > 0
    }

    /// The id of the scene's workflow.
    pub fn id(&self) -> &str {
        self.queue.name()
    }

    pub fn work(&self, register: impl FnOnce(Worker) -> Worker) -> RunningWorker {
        let worker = register(self.queue.worker().settings(self.settings.clone()));
        *self.replayer.lock().unwrap() = Some(worker.replayer());
        worker.spawn()
    }

    pub fn start<I: Data, O: Data>(&self, workflow: impl Definition<Context, I, O>, input: I) -> Start<O> {
        self.queue.start(workflow, self.id(), input)
    }

    pub async fn run<I: Data, O: Data>(
        &self,
        workflow: impl Definition<Context, I, O>,
        input: I,
    ) -> Result<O> {
        self.start(workflow, input).await?.result().await
    }

    pub fn handle(&self) -> WorkflowHandle<()> {
        self.client.workflow(outlast_sdk::Workflow::<(), ()>::named("any"), self.id())
    }

    pub async fn events(&self) -> Vec<HistoryEvent> {
        self.handle().history().await.unwrap().events
    }

    pub async fn count(&self, kind: EventType) -> usize {
        self.events().await.iter().filter(|event| event.event_type() == kind).count()
    }

    pub async fn wait_for(&self, kind: EventType) -> HistoryEvent {
        eventually(async || self.events().await.into_iter().find(|event| event.event_type() == kind)).await
    }
}

pub async fn eventually<T>(look: impl AsyncFn() -> Option<T>) -> T {
    loop {
        if let Some(value) = look().await {
            return value;
        }
        tokio::time::sleep(MOMENT).await;
    }
}

/// What activities did, in order. Share one with the worker.
#[derive(Clone, Default)]
pub struct Log(std::sync::Arc<Mutex<Vec<String>>>);

impl Log {
    pub fn note(ctx: &outlast_sdk::ActivityContext, line: impl ToString) {
        ctx.shared::<Self>().0.lock().unwrap().push(line.to_string());
    }

    pub fn lines(&self) -> Vec<String> {
        self.0.lock().unwrap().clone()
    }

    pub async fn wait_for(&self, line: &str) {
        eventually(async || self.lines().iter().any(|it| it == line).then_some(())).await;
    }
}
