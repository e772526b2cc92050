//! What activity code can see and do.

use std::any::{Any, TypeId, type_name};
use std::collections::HashMap;
use std::sync::Arc;

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::api::Payloads;
use crate::data::Converter;
use crate::{Data, Error, Result};

/// What [`Worker::share`](crate::Worker::share) was given, by type.
pub(crate) type Shared = HashMap<TypeId, Box<dyn Any + Send + Sync>>;

/// An activity's link to its worker and to the server.
#[derive(Clone)]
pub struct ActivityContext {
    pub(crate) info: Arc<ActivityInfo>,
    pub(crate) converter: Converter,
    pub(crate) shared: Arc<Shared>,
    pub(crate) progress: watch::Sender<Option<Payloads>>,
    pub(crate) stop: CancellationToken,
    pub(crate) origin: Option<Origin>,
}

/// The workflow task that began a local activity. Until the server has its completion, the task
/// may run again with more events, and number its calls differently.
#[derive(Clone, Default)]
pub(crate) struct Origin {
    /// Fired by the activity, to ask the worker to complete the task now.
    pub completion_requested: CancellationToken,
    /// Fired by the worker, once the server has the task's completion.
    pub recorded: CancellationToken,
}

/// Which attempt of which activity is running.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ActivityInfo {
    /// The activity's name.
    pub name: String,
    /// Unique within the run.
    pub activity_id: String,
    /// The workflow that asked for it.
    pub workflow_id: String,
    /// The run that asked for it.
    pub run_id: String,
    /// Counts from 1.
    pub attempt: u32,
}

impl ActivityContext {
    /// Which attempt of which activity this is.
    pub fn info(&self) -> &ActivityInfo {
        &self.info
    }

    /// The same on every attempt of this activity, and on no other. Give it to a payment provider,
    /// and a retry cannot charge twice. A new run of the workflow, as after a reset, has new keys.
    ///
    /// It waits only in a local activity, for one more workflow task: the call must be in the
    /// history before it can have a lasting name.
    pub async fn idempotency_key(&self) -> String {
        if let Some(origin) = &self.origin {
            origin.completion_requested.cancel();
            origin.recorded.cancelled().await;
        }
        format!("{}-{}", self.info.run_id, self.info.activity_id)
    }

    /// The value of this type that was given to [`Worker::share`](crate::Worker::share).
    ///
    /// # Panics
    /// If there is none. That fails the attempt.
    pub fn shared<T: 'static>(&self) -> &T {
        let value = self.shared.get(&TypeId::of::<T>()).and_then(|value| value.downcast_ref());
        value.unwrap_or_else(|| panic!("the worker shares no `{}`; call `Worker::share`", type_name::<T>()))
    }

    /// Records progress, and fails if the activity should stop.
    ///
    /// Call it as often as you like: the worker sends only the latest value, often enough for the
    /// heartbeat timeout. A cancellation arrives with the answer to a heartbeat.
    pub fn heartbeat<T: Data>(&self, progress: &T) -> Result<()> {
        self.progress.send_replace(self.converter.encode(progress)?);
        if self.stop.is_cancelled() { Err(Error::cancelled()) } else { Ok(()) }
    }

    /// The latest heartbeat, which at first is the one that an earlier attempt left.
    pub fn progress<T: Data>(&self) -> Result<Option<T>> {
        self.converter.decode_first(self.progress.borrow().clone())
    }

    /// Waits until the activity is cancelled or its worker must stop. Return the error to confirm.
    pub async fn cancelled(&self) -> Error {
        self.stop.cancelled().await;
        Error::cancelled()
    }
}
