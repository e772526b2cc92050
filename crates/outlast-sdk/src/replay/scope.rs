//! The state of the run whose code this thread is executing, which is how a `Context` reaches it.

use std::any::Any;
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;
use std::task::Waker;
use std::time::SystemTime;

use uuid::Uuid;

use super::executor::{self, Executor};
use super::ledger::{Ledger, Op, OpId, OpKind};
use super::{Outcome, Site};
use crate::api::{self, CommandAttributes, Payload, Payloads};
use crate::data::Converter;
use crate::workflow::WorkflowInfo;
use crate::{Error, Result};

pub type SignalHandler = Rc<dyn Fn(Option<Payloads>)>;
pub type QueryHandler = Rc<dyn Fn(Option<Payloads>) -> Outcome>;
/// Takes the arguments and whether to validate them, and returns the work to do if they pass.
pub type UpdateHandler = Rc<dyn Fn(Vec<Payload>, bool) -> Result<UpdateWork>>;
pub type UpdateWork = futures_util::future::LocalBoxFuture<'static, Outcome>;

#[derive(Default)]
pub struct Scope {
    pub executor: Executor,
    pub ledger: Ledger,
    pub converter: Converter,
    pub info: WorkflowInfo,
    /// The first event, with the memo and search attributes kept up to date.
    pub start: api::WorkflowExecutionStartedEventAttributes,
    pub task: TaskFacts,
    pub cancelled: bool,
    /// Set while code runs that replay does not repeat, or repeats a different number of times.
    pub read_only: bool,
    pub seed: Uuid,
    pub uuids_made: u64,
    /// The answer that `patched` has given for each id.
    pub patches: BTreeMap<String, bool>,
    pub states: Vec<Rc<dyn Any>>,
    /// Undelivered signals by name, each with its event id.
    pub signals: BTreeMap<String, VecDeque<(i64, Option<Payloads>)>>,
    pub handlers: Handlers,
    pub updates_running: usize,
    pub messages: Vec<api::Message>,
}

#[derive(Default)]
pub struct Handlers {
    pub signals: BTreeMap<&'static str, SignalHandler>,
    pub queries: BTreeMap<&'static str, QueryHandler>,
    pub updates: BTreeMap<&'static str, (UpdateHandler, Site)>,
}

/// What history says about the workflow task in which the code is running.
#[derive(Default)]
pub struct TaskFacts {
    pub started_event_id: i64,
    pub time: Option<SystemTime>,
    pub history_bytes: i64,
    pub continue_as_new_suggested: bool,
    pub upgrade_available: bool,
    pub replaying: bool,
    /// Whether every update that the task brought has reached its handler.
    pub updates_delivered: bool,
    /// The markers that the task recorded, when it is replayed.
    pub patches: BTreeSet<String>,
    pub side_effects: VecDeque<Option<Payloads>>,
}

thread_local! {
    pub static CURRENT: RefCell<Option<Box<Scope>>> = const { RefCell::new(None) };
}

/// Borrows the current run's scope. `action` must not call or drop user code, which might borrow it again.
pub fn with<T>(action: impl FnOnce(&mut Scope) -> T) -> T {
    CURRENT
        .with_borrow_mut(|scope| action(scope.as_mut().expect("a `Context` was used outside its workflow")))
}

/// Like [`with`], for what would change the run's future.
#[track_caller]
pub fn change<T>(action: impl FnOnce(&mut Scope) -> T) -> T {
    assert!(!with(|scope| scope.read_only), "a query, validator, condition or side effect may only read");
    with(action)
}

pub fn read_only<T>(action: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            with(|scope| scope.read_only = self.0);
        }
    }
    let _restore = Restore(with(|scope| std::mem::replace(&mut scope.read_only, true)));
    action()
}

pub fn converter() -> Converter {
    with(|scope| scope.converter.clone())
}

impl Scope {
    /// Whether the code being polled should give up because the workflow was cancelled.
    pub fn interrupted(&self) -> bool {
        self.cancelled && !self.executor.shielded
    }

    pub fn reseed(&mut self, run_id: &str) {
        self.info.run_id = run_id.into();
        self.seed = Uuid::new_v5(&Uuid::NAMESPACE_OID, run_id.as_bytes());
    }

    /// Saved histories depend on this sequence, so it must never change.
    pub fn next_uuid(&mut self) -> Uuid {
        self.uuids_made += 1;
        Uuid::new_v5(&self.seed, &self.uuids_made.to_be_bytes())
    }

    /// The name of the oldest undelivered signal that has a handler.
    pub fn next_signal_to_handle(&self) -> Option<&'static str> {
        let oldest_of = |&name: &&'static str| {
            let (event_id, _) = self.signals.get(name)?.front()?;
            Some((*event_id, name))
        };
        let (_, name) = self.handlers.signals.keys().filter_map(oldest_of).min()?;
        Some(name)
    }

    /// The call that delivers the oldest undelivered signal that has a handler.
    pub fn next_handled_signal(&mut self) -> Option<impl FnOnce() + use<>> {
        let name = self.next_signal_to_handle()?;
        let (handler, (_, input)) =
            (self.handlers.signals[name].clone(), self.signals.get_mut(name)?.pop_front()?);
        self.executor.note_progress();
        Some(move || handler(input))
    }

    pub fn close(&mut self, command: impl Into<CommandAttributes>, site: Site) {
        self.ledger.issue(command, None, site);
        self.ledger.closed = true;
    }
}

/// Workflow code's handle to an operation. Dropping it cancels the operation, unless that was turned off.
pub struct Pending {
    pub id: OpId,
    pub cancel_on_drop: bool,
    site: Site,
}

impl Pending {
    /// Fails without beginning anything if the workflow was cancelled.
    pub fn begin(site: Site, start: impl FnOnce(&mut Scope, OpId) -> OpKind) -> Result<Self> {
        if with(|scope| scope.interrupted()) {
            Err(Error::cancelled())
        } else {
            Ok(Self::begin_even_if_cancelled(site, start))
        }
    }

    pub fn begin_even_if_cancelled(site: Site, start: impl FnOnce(&mut Scope, OpId) -> OpKind) -> Self {
        change(|scope| {
            let id = scope.ledger.next_op();
            let kind = start(scope, id);
            scope.ledger.begin(id, kind, site);
            Self { id, cancel_on_drop: true, site }
        })
    }

    pub async fn outcome(mut self) -> Outcome {
        let outcome = self.until(|op| op.outcome.take()).await;
        self.cancel_on_drop = false;
        outcome
    }

    /// Waits for `ready`, passing on the workflow's cancellation meanwhile.
    pub async fn until<T>(&self, mut ready: impl FnMut(&mut Op) -> Option<T>) -> T {
        let mut check = |scope: &mut Scope, waker: &Waker| {
            if scope.interrupted() {
                scope.ledger.cancel(self.id);
            }
            let op = scope.ledger.ops.get_mut(&self.id).expect("an operation lasts as long as its handle");
            let value = ready(op);
            op.waker = value.is_none().then(|| waker.clone());
            value
        };
        executor::wait(self.site, |waker| with(|scope| check(scope, waker))).await
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        CURRENT.with_borrow_mut(|scope| {
            if let Some(Scope { ledger, .. }) = scope.as_deref_mut() {
                if self.cancel_on_drop {
                    ledger.ops.entry(self.id).and_modify(|op| op.waker = None);
                    ledger.cancel(self.id);
                }
                ledger.ops.remove(&self.id);
            }
        });
    }
}
