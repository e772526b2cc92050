//! Runs that have gone back in time, through a restore, a forced failover, or a database that lost its last commits.
//!
//! A worker that had got further still has the run cached, and would answer a task from a state that never was. Nothing
//! in its answer shows that, so each worker's first answer is refused. It then forgets the run, and replays.

use std::time::Duration;

use outlast_proto::api::*;

use super::Run;
use crate::namespace::{Copied, Namespace};
pub use crate::schema::run::Fork;
use crate::schema::run::{RestoreMarker, Sticky};
use crate::{Change, Context, Entity, NamespaceKey, Time};

const RESTORE_MARKER_LASTS: Duration = Duration::from_secs(86_400);

impl Namespace {
    /// As [`Self::note_copied`], but a replicated namespace goes on running, since a routine failover of the
    /// database must not need an operator. With a new replication queue, the standby compares everything again.
    pub fn note_database_failover(&mut self, copied: Copied) {
        if let Some(own) = self.replication.as_mut().filter(|own| own.queue_id != 0 && !own.peer.is_empty()) {
            own.queue_id = copied.at.micros as u64;
        }
        // No run started so early. Having a time at all tells a failover of either kind from a restore.
        self.copied = Some(Copied { started_before: Some(Time::default()), ..copied });
    }

    /// When the namespace's store was copied or marked as restored, unless it has failed over since.
    pub fn restored_at(&self) -> Option<Time> {
        self.copied.as_ref().filter(|copied| copied.started_before.is_none()).map(|copied| copied.at)
    }
}

impl Run {
    /// The run's start counts as a fork, because a child that is deleted and started again has the same run id.
    pub(crate) fn forks(&self) -> impl Iterator<Item = Fork> {
        let start = Fork { at: self.origin.first_started_at, first_event_id: 1 };
        std::iter::once(start).chain(self.working.forks.iter().copied())
    }

    /// Any change counts, since the host may yet start a task in this step.
    pub(super) fn note_fork(&mut self, cx: &Context) {
        if let Some(at) = cx.namespace.copied.as_ref().map(|copied| copied.at)
            && self.working.forks.last().is_none_or(|last| last.at != at)
            && self.is_changed()
        {
            let first_event_id = self.first_new_event_id().0;
            self.working.forks.push(Fork { at, first_event_id });
        }
    }

    pub(crate) fn set_aside(mut self, namespace: NamespaceKey) -> Option<Change> {
        self.origin.namespace = namespace.0;
        self.flush();
        let may_patch = false;
        self.save(may_patch)
    }

    fn restore_marker(&self, cx: &Context) -> Option<RestoreMarker> {
        let copied = cx.namespace.copied.as_ref()?;
        let has_come_along =
            self.row_id.0 < copied.row_ids_end || Some(self.origin.first_started_at) < copied.started_before;
        match self.working.restore_marker.as_deref().filter(|marker| marker.copied_at == copied.at) {
            Some(marker) => (cx.now < marker.until).then(|| marker.clone()),
            None => has_come_along.then(|| RestoreMarker {
                copied_at: copied.at,
                until: cx.now + RESTORE_MARKER_LASTS,
                cleared_queues: Vec::new(),
            }),
        }
    }

    /// A child that is started again has the run id that it had before, so it too may be cached.
    pub(super) fn restore_marker_for_child(&self, cx: &Context) -> Option<Box<RestoreMarker>> {
        let marker = self.restore_marker(cx)?;
        Some(Box::new(RestoreMarker { cleared_queues: Vec::new(), ..marker }))
    }

    /// A worker would answer a query from its cache too. So a query that comes before any task has been answered
    /// travels with a task, whose first answer is refused.
    pub fn replay_before_query(&mut self, cx: &Context) {
        let can_take_task =
            self.status() == WorkflowExecutionStatus::Running && self.working.staged.is_none();
        if can_take_task
            && !self.has_task_coming()
            && let Some(restore_marker) = self.restore_marker(cx)
            && self.working.restore_marker.as_deref() != Some(&restore_marker)
        {
            self.working.restore_marker = Some(Box::new(restore_marker));
            self.ensure_task(cx);
        }
    }

    /// Fails the running task and sends the next to the same worker, if that worker may be ahead of the run.
    pub(super) fn must_replay(&mut self, cx: &Context, sticky: &Sticky, identity: &str) -> bool {
        let Some(mut marker) =
            self.restore_marker(cx).filter(|marker| !marker.cleared_queues.contains(&sticky.queue))
        else {
            return false;
        };
        // With only the last remembered, two workers that take turns would be refused for ever.
        const CLEARED_QUEUES_MAX: usize = 32;
        if marker.cleared_queues.len() == CLEARED_QUEUES_MAX {
            marker.cleared_queues.remove(0);
        }
        marker.cleared_queues.push(sticky.queue.clone());
        self.working.restore_marker = Some(Box::new(marker));
        let failed = WorkflowTaskFailedEventAttributes {
            cause: WorkflowTaskFailedCause::ResetStickyTaskQueue.into(),
            identity: identity.to_owned(),
            ..Default::default()
        };
        // A sticky task's failure does not count against the run, and ends its stickiness.
        self.working.sticky = Some(sticky.clone());
        self.end_task_in_failure(cx, failed);
        self.working.sticky = Some(sticky.clone());
        self.ensure_task(cx);
        true
    }
}
