//! What workflow code can do. All of it goes through [`Context`].

mod calls;
mod messages;
mod tasks;

use std::borrow::Borrow;
use std::collections::HashMap;
use std::marker::PhantomData;
use std::ops::Range;
use std::panic::Location;
use std::time::{Duration, SystemTime};

use serde::Serialize;
pub use uuid::Uuid;

pub use calls::{ActivityCall, Child, ChildCall, External, LocalActivityCall};
pub use futures_util::future::{Either, join, join_all, try_join, try_join_all};
pub use tasks::{Saga, State, Task, race};

use crate::data::attribute;
use crate::replay::ledger::{self, DEPRECATED_PATCH, OpKind, PATCH, SIDE_EFFECT};
use crate::replay::scope::{self, Pending};
use crate::replay::{Site, executor, or_fault, unread_signals};
use crate::{Data, Definition, Error, Result, api};

/// A workflow's only door to the world. It is `Copy`, so closures and tasks can take it freely.
///
/// Its futures do nothing until they are polled, and dropping one cancels what it began. Once the
/// workflow is cancelled, they return an error that [is cancelled](Error::is_cancelled), except under
/// [`shield`](Self::shield).
#[derive(Clone, Copy)]
pub struct Context {
    on_this_thread: PhantomData<*const ()>,
}

/// Which run of which workflow this is.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct WorkflowInfo {
    /// The workflow's name.
    pub name: String,
    /// The id that its starter chose.
    pub workflow_id: String,
    /// The run's id. Steps that a reset copied from an earlier run still see that run's id.
    pub run_id: String,
    /// Where its tasks go.
    pub task_queue: String,
    /// Counts from 1, and grows only under a retry policy.
    pub attempt: u32,
    /// The workflow that started it as a child.
    pub parent_id: Option<String>,
}

impl Context {
    pub(crate) fn new() -> Self {
        Self { on_this_thread: PhantomData }
    }

    /// Which run of which workflow this is.
    pub fn info(self) -> WorkflowInfo {
        scope::with(|scope| scope.info.clone())
    }

    /// The server's time when the workflow last woke.
    pub fn now(self) -> SystemTime {
        scope::with(|scope| scope.task.time.unwrap_or(SystemTime::UNIX_EPOCH))
    }

    /// Waits on a durable timer, which costs no memory on any worker.
    #[track_caller]
    pub fn sleep(self, duration: Duration) -> impl Future<Output = Result<()>> {
        sleep(duration, Location::caller())
    }

    /// Waits until `condition` holds. It is checked again after everything else that happens.
    #[track_caller]
    pub fn wait_until(self, mut condition: impl FnMut() -> bool) -> impl Future<Output = Result<()>> {
        watch(Location::caller(), move || scope::read_only(&mut condition).then_some(()))
    }

    /// Waits until the workflow is cancelled, even under a shield. Return the error to confirm.
    #[track_caller]
    pub fn cancelled(self) -> impl Future<Output = Error> {
        let cancelled = watch(Location::caller(), || scope::with(|scope| scope.cancelled.then_some(())));
        async { cancelled.await.err().unwrap_or_else(Error::cancelled) }
    }

    /// An id that is the same in every replay. It follows from the run's id, so it is no secret.
    #[track_caller]
    pub fn uuid(self) -> Uuid {
        scope::change(|scope| scope.next_uuid())
    }

    /// A number in `range` that is the same in every replay. It is no secret.
    ///
    /// # Panics
    /// If the range is empty.
    #[track_caller]
    pub fn random(self, range: Range<u64>) -> u64 {
        assert!(!range.is_empty(), "cannot draw from the empty range {range:?}");
        // A UUID's fixed bits lie at different places in its halves, so their XOR has none.
        let (high, low) = self.uuid().as_u64_pair();
        // Scales those 64 bits to the range. Saved histories depend on this, so it must never change.
        let offset = (u128::from(high ^ low) * u128::from(range.end - range.start)) >> 64;
        range.start + offset as u64
    }

    /// Runs something quick that cannot fail, such as reading a setting, and records its value for
    /// replay. It runs again if the workflow task fails, so it must not change anything.
    #[track_caller]
    pub fn side_effect<T: Data>(self, effect: impl FnOnce() -> T) -> T {
        let site = Location::caller();
        let converter = scope::converter();
        let is_replaying = scope::change(|scope| scope.task.replaying);
        let value = if is_replaying {
            recorded_side_effect(site)
        } else {
            or_fault(converter.encode(&scope::read_only(effect)), site)
        };
        scope::with(|scope| scope.ledger.issue(ledger::marker(SIDE_EFFECT, &[], value.clone()), None, site));
        or_fault(converter.decode(value), site)
    }

    /// Whether to take the new path of a changed workflow: false only in a run that passed this point
    /// before the change. The answer for one `id` never changes within a run.
    #[track_caller]
    pub fn patched(self, id: &str) -> bool {
        patch(PATCH, id, Location::caller())
    }

    /// Replaces [`patched`](Self::patched) once no open run is on the old path. Remove this call too
    /// once no open run began under `patched`.
    #[track_caller]
    pub fn deprecate_patch(self, id: &str) {
        patch(DEPRECATED_PATCH, id, Location::caller());
    }

    /// Whether the code is repeating steps from history. For metrics and `println!`, never for
    /// decisions. `tracing` is silenced in replay without it.
    pub fn is_replaying(self) -> bool {
        scope::with(|scope| scope.task.replaying)
    }

    /// The number of events in the history when the workflow last woke.
    pub fn history_length(self) -> u64 {
        scope::with(|scope| scope.task.started_event_id.unsigned_abs())
    }

    /// The size of the history when the workflow last woke.
    pub fn history_bytes(self) -> u64 {
        scope::with(|scope| scope.task.history_bytes.unsigned_abs())
    }

    /// Whether the server thinks that the history is long enough to [start afresh](Self::continue_as_new).
    pub fn continue_as_new_suggested(self) -> bool {
        scope::with(|scope| scope.task.continue_as_new_suggested)
    }

    /// Ends this run and begins one with an empty history, keeping the memo, search attributes and
    /// policies. It never returns. Signals that this run has not read pass to the next.
    #[track_caller]
    pub fn continue_as_new<I: Data, O>(
        self,
        workflow: impl Definition<Self, I, O>,
        input: impl Borrow<I>,
    ) -> impl Future<Output = Result<O>> {
        self.continue_with(workflow, input, api::ContinueAsNewVersioningBehavior::Unspecified)
    }

    /// Whether this run is pinned to a [version](crate::versioning) that new runs no longer go to.
    pub fn upgrade_available(self) -> bool {
        scope::with(|scope| scope.task.upgrade_available)
    }

    /// As [`continue_as_new`](Self::continue_as_new), but the next run goes to the version that a new
    /// workflow would, even if this one is pinned.
    #[track_caller]
    pub fn continue_upgraded<I: Data, O>(
        self,
        workflow: impl Definition<Self, I, O>,
        input: impl Borrow<I>,
    ) -> impl Future<Output = Result<O>> {
        self.continue_with(workflow, input, api::ContinueAsNewVersioningBehavior::AutoUpgrade)
    }

    #[track_caller]
    fn continue_with<I: Data, O>(
        self,
        workflow: impl Definition<Self, I, O>,
        input: impl Borrow<I>,
        versioning: api::ContinueAsNewVersioningBehavior,
    ) -> impl Future<Output = Result<O>> {
        let site = Location::caller();
        let name = workflow.name();
        let input = or_fault(scope::converter().arguments(input.borrow()), site);
        async move {
            let closed = scope::change(|scope| {
                // The next run would not know of the cancellation.
                if scope.interrupted() {
                    return Ok(());
                }
                let start = scope.start.clone();
                let command = api::ContinueAsNewWorkflowExecutionCommandAttributes {
                    workflow_type: Some(name.into()),
                    input,
                    header: unread_signals::take(scope)?,
                    retry_policy: start.retry_policy,
                    cron_schedule: start.cron_schedule,
                    memo: start.memo,
                    search_attributes: start.search_attributes,
                    initial_versioning_behavior: versioning.into(),
                    ..Default::default()
                };
                scope.close(command, site);
                Ok(())
            });
            or_fault(closed, site);
            // This returns only the workflow's cancellation. A run that has closed is never polled again.
            watch(site, || None).await
        }
    }

    /// The result of the last successful run of a cron workflow or a schedule.
    pub fn last_result<T: Data>(self) -> Result<Option<T>> {
        scope::converter().decode_first(scope::with(|scope| scope.start.last_completion_result.clone()))
    }

    /// A value of the memo.
    pub fn memo<T: Data>(self, key: &str) -> Result<Option<T>> {
        scope::converter()
            .decode_one(scope::with(|scope| scope.start.memo.as_ref()?.fields.get(key).cloned()))
    }

    /// A search attribute.
    pub fn search_attribute<T: Data>(self, key: &str) -> Result<Option<T>> {
        scope::converter().decode_one(scope::with(|scope| {
            scope.start.search_attributes.as_ref()?.indexed_fields.get(key).cloned()
        }))
    }

    /// Sets a note that lists show but cannot filter by. `None` removes it.
    #[track_caller]
    pub fn set_memo(self, key: &str, value: impl Serialize) {
        let site = Location::caller();
        let value = or_fault(attribute(value), site);
        // The server recognises a removal only if it is plain.
        let value =
            if value.data.is_empty() { value } else { or_fault(scope::converter().apply_codec(value), site) };
        scope::change(|scope| {
            let fields = upsert(&mut scope.start.memo.get_or_insert_default().fields, key, value);
            let upserted_memo = Some(api::Memo { fields });
            scope.ledger.issue(api::ModifyWorkflowPropertiesCommandAttributes { upserted_memo }, None, site);
        });
    }

    /// Sets a value that lists can filter by. The namespace must know `key`. `None` removes it.
    #[track_caller]
    pub fn set_search_attribute(self, key: &str, value: impl Serialize) {
        let site = Location::caller();
        let value = or_fault(attribute(value), site);
        scope::change(|scope| {
            let all = &mut scope.start.search_attributes.get_or_insert_default().indexed_fields;
            let search_attributes = Some(upsert(all, key, value).into());
            scope.ledger.issue(
                api::UpsertWorkflowSearchAttributesCommandAttributes { search_attributes },
                None,
                site,
            );
        });
    }
}

async fn sleep(duration: Duration, site: Site) -> Result<()> {
    let timer = Pending::begin(site, |scope, id| {
        let command = api::StartTimerCommandAttributes {
            timer_id: id.0.to_string(),
            // Even a zero sleep is a timer, so that changing a duration never changes the steps.
            start_to_fire_timeout: api::duration(duration.max(Duration::from_millis(1))),
        };
        scope.ledger.issue(command, Some(id), site);
        OpKind::Timer
    });
    timer?.outcome().await.map(drop)
}

/// Waits for something that has no event of its own to wake it.
async fn watch<T>(site: Site, mut look: impl FnMut() -> Option<T>) -> Result<T> {
    executor::wait(site, |waker| {
        if let Some(value) = look() {
            return Some(Ok(value));
        }
        scope::with(|scope| {
            scope.executor.watch(waker);
            scope.interrupted().then(|| Err(Error::cancelled()))
        })
    })
    .await
}

/// The next value that the replayed task recorded.
fn recorded_side_effect(site: Site) -> Option<api::Payloads> {
    scope::with(|scope| scope.task.side_effects.pop_front()).unwrap_or_else(|| {
        let event_id = scope::with(|scope| scope.task.started_event_id);
        let code = format!("asked for a side effect at {site}");
        ledger::mismatch(event_id, "no more side effects in that task", code).raise()
    })
}

fn patch(kind: &str, id: &str, site: Site) -> bool {
    if let Some(known) = scope::with(|scope| scope.patches.get(id).copied()) {
        return known;
    }
    scope::change(|scope| {
        if !scope.task.replaying {
            scope.ledger.issue(ledger::marker(kind, &[("name", id)], None), None, site);
        }
        let patched = !scope.task.replaying || scope.task.patches.contains(id);
        scope.patches.insert(id.into(), patched);
        patched
    })
}

/// Changes `all`, and returns the change.
fn upsert(
    all: &mut HashMap<String, api::Payload>,
    key: &str,
    value: api::Payload,
) -> HashMap<String, api::Payload> {
    if value.data.is_empty() {
        all.remove(key);
    } else {
        all.insert(key.into(), value.clone());
    }
    HashMap::from([(key.into(), value)])
}
