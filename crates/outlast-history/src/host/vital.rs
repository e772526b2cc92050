//! The loops that a node cannot live without. If one panics, the node stops as in a crash, so that its lease
//! lapses and whoever runs it can start it again.

use std::any::Any;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::FutureExt;

use super::Shared;

impl Shared {
    /// As [`Self::spawn`]. `name` is for people, as in "the timer loop".
    pub fn spawn_vital(
        self: &Arc<Self>,
        name: &'static str,
        work: impl Future<Output = ()> + Send + 'static,
    ) {
        self.spawn(self.clone().supervise(name, work));
    }

    pub(super) async fn supervise(self: Arc<Self>, name: &'static str, work: impl Future<Output = ()>) {
        let Err(panic) = AssertUnwindSafe(work).catch_unwind().await else { return };
        let cause = format!("the engine has stopped, because {name} panicked: {}", message_of(&*panic));
        tracing::error!("{cause}");
        self.failure.send_modify(|first| _ = first.get_or_insert(cause));
        self.draining.cancel();
        self.stopping.cancel();
    }

    /// Ready, with the cause, once a vital loop has panicked.
    pub async fn failed(&self) -> String {
        let mut failure = self.failure.subscribe();
        let cause = failure.wait_for(Option::is_some).await.expect("this holds the sender");
        cause.clone().unwrap_or_default()
    }
}

pub(super) fn message_of(panic: &(dyn Any + Send)) -> &str {
    let formatted = || panic.downcast_ref::<String>().map(String::as_str);
    panic.downcast_ref::<&str>().copied().or_else(formatted).unwrap_or("no message")
}
