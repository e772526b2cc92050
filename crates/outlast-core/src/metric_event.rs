//! What a step did that is worth counting. Nothing depends on it.

use std::time::Duration;

use outlast_proto::api::{TaskQueueType, WorkflowExecutionStatus, WorkflowTaskFailedCause};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MetricEvent {
    RunStarted,
    RunClosed {
        status: WorkflowExecutionStatus,
        events: i64,
        bytes: i64,
    },
    /// A task started, after waiting this long for a worker.
    TaskStarted(TaskQueueType, Duration),
    TaskFailed(WorkflowTaskFailedCause),
    TaskTimedOut,
    Sticky(StickyOutcome),
    Attempt(AttemptOutcome),
}

/// What became of a workflow task that was meant for the worker that has its run in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum StickyOutcome {
    Hit,
    WorkerGone,
    TimedOut,
}

/// How one attempt at an activity ended. All but `Retried` end the activity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AttemptOutcome {
    Completed,
    Retried,
    Failed,
    TimedOut,
    Canceled,
}
