//! The durable past of every workflow id, which answers are judged by.
//!
//! Writes land one at a time, and each is a tick. Nothing is forgotten, not even a deleted run.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use outlast_core::RowId;
use outlast_core::run::Run;
use outlast_proto::api::*;

pub type Tick = usize;

#[derive(Default)]
pub struct Execution {
    /// Oldest first.
    pub runs: Vec<StoredRun>,
    /// The requests that have taken effect, each with the index of its run and the tick of its write.
    pub effects: Vec<(Effect, usize, Tick)>,
    /// Request ids are remembered only until a run expires.
    pub forgets_from: Option<Tick>,
    pub may_be_deleted: bool,
}

/// All that has been stored of one run.
#[derive(Default)]
pub struct StoredRun {
    pub row_id: RowId,
    pub state: Run,
    pub events: Vec<HistoryEvent>,
    /// The effects of the events that wait behind a workflow task.
    pub buffered: Vec<Effect>,
    pub is_from_reset: bool,
    pub snapshots: Vec<Snapshot>,
}

/// How a run stood from one tick on.
#[derive(Clone, Copy, Default)]
pub struct Snapshot {
    pub tick: Tick,
    pub status: WorkflowExecutionStatus,
    pub is_open: bool,
    pub is_current: bool,
    /// The store holds the run: it has been created, and not deleted.
    pub is_kept: bool,
    pub is_cancel_requested: bool,
    pub events: usize,
    pub signals: usize,
}

/// What a request does, named by its tag. However often it is sent, it may be done only once.
#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    Start(String),
    Signal(String),
    Reset(String),
    TaskCompletion(String),
    ActivityCompletion(String),
}

thread_local! {
    pub static LEDGER: RefCell<BTreeMap<String, Execution>> = RefCell::default();
    pub static TICK: Cell<Tick> = const { Cell::new(0) };
}

pub fn read<T>(workflow_id: &str, read: impl FnOnce(&Execution) -> T) -> T {
    LEDGER.with_borrow(|ledger| read(ledger.get(workflow_id).unwrap_or(&Execution::default())))
}

pub fn forget(effect: &Effect) {
    LEDGER.with_borrow_mut(|ledger| {
        for execution in ledger.values_mut() {
            execution.effects.retain(|(done, ..)| done != effect);
        }
    });
}

pub fn allow_deletion(workflow_id: &str) {
    LEDGER.with_borrow_mut(|ledger| ledger.entry(workflow_id.to_owned()).or_default().may_be_deleted = true);
}

/// What `pick` finds in the runs that the store holds now.
pub fn among_kept<T>(pick: impl FnMut(&StoredRun) -> Option<T>) -> Vec<T> {
    LEDGER.with_borrow(|ledger| {
        ledger.values().flat_map(|it| &it.runs).filter(|run| run.now().is_kept).filter_map(pick).collect()
    })
}

/// The moments at which a call that began at `tick` may have seen the store.
pub fn since(tick: Tick) -> RangeInclusive<Tick> {
    tick..=TICK.get()
}

impl Execution {
    pub fn run(&self, run_id: &str) -> Option<&StoredRun> {
        self.runs.iter().rfind(|run| run.state.run_id().0 == run_id)
    }

    pub fn kept_at(&self, tick: Tick) -> impl Iterator<Item = (&StoredRun, Snapshot)> {
        self.runs.iter().map(move |run| (run, run.at(tick))).filter(|(_, snapshot)| snapshot.is_kept)
    }

    pub fn current_at(&self, tick: Tick) -> Option<(&StoredRun, Snapshot)> {
        self.kept_at(tick).find(|(_, snapshot)| snapshot.is_current)
    }

    /// The run in which a request first took effect, and when.
    pub fn took(&self, effect: &Effect) -> Option<(&StoredRun, Tick)> {
        let (_, index, tick) = self.effects.iter().find(|(each, ..)| each == effect)?;
        Some((&self.runs[*index], *tick))
    }

    pub fn took_in(&self, effect: &Effect, run_id: &str) -> bool {
        self.effects.iter().any(|(each, run, _)| each == effect && self.runs[*run].state.run_id().0 == run_id)
    }

    /// Whether a request must be known for a repeat at `tick`.
    pub fn remembers(&self, effect: &Effect, tick: Tick) -> bool {
        self.took(effect).is_some_and(|(_, at)| at <= tick) && self.forgets_from.is_none_or(|at| at > tick)
    }
}

impl StoredRun {
    pub fn at(&self, tick: Tick) -> Snapshot {
        self.snapshots.iter().rfind(|snapshot| snapshot.tick <= tick).copied().unwrap_or_default()
    }

    pub fn now(&self) -> Snapshot {
        self.at(Tick::MAX)
    }

    pub fn started(&self) -> &WorkflowExecutionStartedEventAttributes {
        match &self.events[0].attributes {
            Some(EventKind::WorkflowExecutionStartedEventAttributes(started)) => started,
            _ => panic!("a history does not begin with its start"),
        }
    }

    /// Whether the run has such an event, in its history or its buffer.
    pub fn has(&self, is_wanted: impl Fn(&EventKind) -> bool) -> bool {
        self.events.iter().chain(self.state.buffered_events()).flat_map(|it| &it.attributes).any(is_wanted)
    }
}

impl Effect {
    pub fn of(event: &HistoryEvent) -> Option<Self> {
        use EventKind::*;
        Some(match event.attributes.as_ref()? {
            WorkflowExecutionStartedEventAttributes(a) if !a.identity.is_empty() => {
                Self::Start(a.identity.clone())
            }
            WorkflowExecutionSignaledEventAttributes(a) => Self::Signal(a.signal_name.clone()),
            WorkflowTaskFailedEventAttributes(a) if !a.new_run_id.is_empty() => {
                Self::Reset(a.failure.as_ref()?.message.clone())
            }
            WorkflowTaskCompletedEventAttributes(a) => Self::TaskCompletion(a.identity.clone()),
            ActivityTaskCompletedEventAttributes(a) => Self::ActivityCompletion(a.identity.clone()),
            _ => return None,
        })
    }
}

pub fn count_signals<'a>(events: impl IntoIterator<Item = &'a HistoryEvent>) -> usize {
    events.into_iter().filter(|event| event.event_type() == EventType::WorkflowExecutionSignaled).count()
}

/// The events that begin something which has no outcome yet, by id.
pub fn awaited(events: &[HistoryEvent]) -> BTreeMap<i64, &HistoryEvent> {
    use EventType::*;
    let mut awaited = BTreeMap::new();
    for event in events {
        if let Some(id) = ended_by(event) {
            awaited.remove(&id);
        } else if let ActivityTaskScheduled
        | TimerStarted
        | NexusOperationScheduled
        | StartChildWorkflowExecutionInitiated
        | SignalExternalWorkflowExecutionInitiated
        | RequestCancelExternalWorkflowExecutionInitiated = event.event_type()
        {
            awaited.insert(event.event_id, event);
        }
    }
    awaited
}

/// The id of the event whose outcome this one is.
pub fn ended_by(event: &HistoryEvent) -> Option<i64> {
    use EventType::*;
    match event.event_type() {
        ActivityTaskStarted | ActivityTaskCancelRequested | ChildWorkflowExecutionStarted => None,
        WorkflowTaskStarted | WorkflowTaskCompleted | WorkflowTaskTimedOut | WorkflowTaskFailed => None,
        NexusOperationStarted | NexusOperationCancelRequested => None,
        NexusOperationCancelRequestCompleted | NexusOperationCancelRequestFailed => None,
        _ => event.get_initial_command_event_id(),
    }
}
