//! Queries write nothing. All that a run decides is how one reaches a worker that has seen every event.

use std::time::Duration;

use outlast_proto::api::*;
use outlast_proto::token::TaskKind;

use super::update::FAILING_ATTEMPT;
use super::{Run, StartedWorkflowTask};
use crate::{Error, EventId, QueueId, Result, Time, span};

pub enum QueryRoute {
    Rejected(WorkflowExecutionStatus),
    /// The query goes with the next workflow task to start, or is routed again once none is pending.
    WithTask,
    /// The query goes in a task of its own: for a while on the sticky queue, then on the normal one.
    Alone {
        sticky: Option<(QueueId, Duration)>,
        normal: QueueId,
    },
}

impl Run {
    pub fn route_query(&self, condition: QueryRejectCondition, give_up_at: Time) -> Result<QueryRoute> {
        use WorkflowExecutionStatus::{Completed, Paused};
        let is_rejected = match condition {
            _ if self.status() == Paused => true,
            QueryRejectCondition::NotOpen => !self.is_open(),
            QueryRejectCondition::NotCompletedCleanly => !self.is_open() && self.status() != Completed,
            _ => false,
        };
        let not_ready = |message: &str| Err(Error::NotReady(message.to_owned()));
        if is_rejected {
            Ok(QueryRoute::Rejected(self.status()))
        } else if !self.is_open() && self.previous_started_id() == EventId::NONE {
            not_ready("Workflow execution closed before WorkflowTaskStarted event")
        } else if self.recorded.first_task_at.is_some_and(|at| at > give_up_at) {
            not_ready("Workflow task is not scheduled yet.")
        } else if self.has_task() && self.working.task_failures + 1 >= FAILING_ATTEMPT {
            not_ready("Unable to query workflow due to Workflow Task in failed state.")
        } else if self.has_task_coming() {
            Ok(QueryRoute::WithTask)
        } else {
            let sticky = self
                .working
                .sticky
                .as_ref()
                .map(|sticky| (self.workflow_queue(&sticky.queue), span(sticky.timeout)));
            Ok(QueryRoute::Alone { sticky, normal: self.normal_queue() })
        }
    }

    pub fn has_task_coming(&self) -> bool {
        self.is_open()
            && self.working.staged.is_none()
            && (self.has_task() || self.recorded.first_task_at.is_some())
    }

    pub fn normal_queue(&self) -> QueueId {
        self.workflow_queue(self.task_queue())
    }

    /// A task for the query alone. The `stamp` in its token matches the worker's answer to the caller.
    pub fn started_query(&self, query: WorkflowQuery, stamp: u64, is_sticky: bool) -> StartedWorkflowTask {
        let mut started = self.task_for_worker(self.token(TaskKind::Query, EventId::NONE, stamp), is_sticky);
        if is_sticky {
            started.history = self.history_slice(self.next_event_id()..);
        }
        started.response.query = Some(query);
        started
    }
}
