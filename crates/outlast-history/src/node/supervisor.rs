//! Runs a node's background work, and stops it.
//!
//! A node cannot live without its vital loops. If one panics, the node stops as in a crash, so that its lease
//! lapses and whoever runs the node can start it again.

use std::any::Any;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::FutureExt;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::world::World;

pub struct Supervisor {
    world: Arc<dyn World>,
    tasks: TaskTracker,
    draining: CancellationToken,
    stopping: CancellationToken,
    /// Why the node has stopped by itself.
    failure: watch::Sender<Option<String>>,
}

impl Supervisor {
    pub(super) fn new(world: &Arc<dyn World>) -> Arc<Self> {
        Arc::new(Self {
            world: world.clone(),
            tasks: TaskTracker::new(),
            draining: CancellationToken::new(),
            stopping: CancellationToken::new(),
            failure: watch::Sender::new(None),
        })
    }

    /// Ends the long polls of this node's own clients, so that the calls in flight can finish.
    pub fn draining(&self) -> &CancellationToken {
        &self.draining
    }

    pub(super) fn stopping(&self) -> &CancellationToken {
        &self.stopping
    }

    /// When the node stops, `work` is dropped at whichever await it has reached, as in a crash.
    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        let work = self.tasks.track_future(self.stopping.clone().run_until_cancelled_owned(work));
        self.world.spawn(Box::pin(work.map(drop)));
    }

    /// As [`Self::spawn`], for a vital loop. `name` is for people, as in "the timer loop".
    pub fn spawn_vital(
        self: &Arc<Self>,
        name: &'static str,
        work: impl Future<Output = ()> + Send + 'static,
    ) {
        self.spawn(self.clone().fail_on_panic(name, work));
    }

    /// For a vital loop that must not be cut short, and so watches [`Self::stopping`] itself.
    pub(super) fn spawn_vital_to_completion(
        self: &Arc<Self>,
        name: &'static str,
        work: impl Future<Output = ()> + Send + 'static,
    ) {
        self.world.spawn(Box::pin(self.tasks.track_future(self.clone().fail_on_panic(name, work))));
    }

    async fn fail_on_panic(self: Arc<Self>, name: &'static str, work: impl Future<Output = ()>) {
        let Err(panic) = AssertUnwindSafe(work).catch_unwind().await else { return };
        let cause = format!("the engine has stopped, because {name} panicked: {}", panic_message(&*panic));
        tracing::error!("{cause}");
        self.failure.send_modify(|first_cause| {
            first_cause.get_or_insert(cause);
        });
        self.draining.cancel();
        self.stopping.cancel();
    }

    /// Ready, with the cause, once a vital loop has panicked.
    pub async fn failed(&self) -> String {
        let mut failure = self.failure.subscribe();
        let cause = failure.wait_for(Option::is_some).await.expect("the supervisor holds the sender");
        cause.clone().unwrap_or_default()
    }

    /// Finishes the commits under way, and drops all other work at once.
    pub async fn stop(&self) {
        self.draining.cancel();
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }
}

pub(super) fn panic_message(panic: &(dyn Any + Send)) -> &str {
    let formatted = || panic.downcast_ref::<String>().map(String::as_str);
    panic.downcast_ref::<&str>().copied().or_else(formatted).unwrap_or("no message")
}
