//! How events enter history: at once, or through the buffer behind a running workflow task.

use std::collections::BTreeMap;
use std::ops::{Bound, RangeBounds};

use bytes::Bytes;
use outlast_proto::api::*;

use super::Run;
use crate::schema::run::BufferedEvent;
use crate::state::Row;
use crate::{Context, EventId, HistorySlice, events};

impl Row for BufferedEvent {
    type Key = i64;

    fn key(&self) -> i64 {
        self.arrival
    }
}

pub(super) fn event(cx: &Context, attributes: impl Into<EventKind>) -> HistoryEvent {
    let attributes = attributes.into();
    let event_type = attributes.event_type().into();
    HistoryEvent { event_time: cx.now.wire(), event_type, attributes: Some(attributes), ..Default::default() }
}

impl Run {
    pub fn last_event_id(&self) -> EventId {
        EventId(self.recorded.last_event_id)
    }

    pub fn next_event_id(&self) -> EventId {
        self.last_event_id() + 1
    }

    /// The first event that the step has written, or would write.
    pub(super) fn first_new_event_id(&self) -> EventId {
        EventId(self.recorded.before().last_event_id) + 1
    }

    /// The Started event of the last workflow task that completed.
    pub(super) fn previous_started_id(&self) -> EventId {
        EventId(self.recorded.previous_started_id)
    }

    pub fn history_slice(&self, ids: impl RangeBounds<EventId>) -> HistorySlice {
        let start = match ids.start_bound() {
            Bound::Included(&id) => id,
            Bound::Excluded(&id) => id + 1,
            Bound::Unbounded => EventId::FIRST,
        };
        let end = match ids.end_bound() {
            Bound::Included(&id) => id + 1,
            Bound::Excluded(&id) => id,
            Bound::Unbounded => EventId::MAX,
        };
        self.event_cache.history_slice(self.row_id, start..end, self.next_event_id())
    }

    /// The next workflow task gets the events that are new to it, and an activity its input.
    pub(super) fn first_needed_event_id(&self) -> EventId {
        let oldest_activity = self.activities.iter().next().map_or(EventId::MAX, Row::key);
        if self.is_open() {
            oldest_activity.min(self.previous_started_id() + 1)
        } else {
            self.last_event_id()
        }
    }

    /// The events of a transient or speculative task, encoded. They follow the stored ones.
    pub fn unwritten_events(&self) -> Bytes {
        let mut bytes = Vec::new();
        let unwritten = self.working.task.iter().flat_map(|task| &task.unwritten);
        // New events may have taken their ids. The task gets others when it starts.
        let ids = self.next_event_id().0..;
        for (event, _) in unwritten.zip(ids).take_while(|(event, id)| event.event_id == *id) {
            events::encode(event, &mut bytes);
        }
        bytes.into()
    }

    pub fn buffered_events(&self) -> impl Iterator<Item = &HistoryEvent> {
        self.buffer.iter().map(|buffered| &buffered.event)
    }

    /// Adds an event that has taken effect already.
    pub(super) fn append(&mut self, event: &HistoryEvent) {
        assert!(self.is_open(), "an event was added to a closed run");
        assert_eq!(EventId::of(event), self.next_event_id(), "history would have a gap");
        self.recorded.last_event_id = event.event_id;
        self.recorded.history_bytes += self.event_cache.push(event) as i64;
    }

    /// Adds an event that never waits in the buffer. Returns its id.
    pub(super) fn write(&mut self, mut event: HistoryEvent) -> EventId {
        let id = self.next_event_id();
        event.event_id = id.0;
        self.append(&event);
        self.apply(&event);
        id
    }

    /// Adds an event from outside. Returns its id, or [`EventId::NONE`] if it has to wait.
    pub(super) fn admit(&mut self, event: HistoryEvent) -> EventId {
        self.make_way_for_event();
        if self.running_task().is_none() {
            return self.write(event);
        }
        // The worker was promised the next event ids.
        self.add_to_buffer(event);
        EventId::NONE
    }

    /// Adds an event from outside that the workflow has to see.
    pub(super) fn receive(&mut self, cx: &Context, event: HistoryEvent) {
        self.admit(event);
        self.ensure_task(cx);
    }

    /// Lets the event take effect now, and get its id when the running task ends.
    pub(super) fn add_to_buffer(&mut self, event: HistoryEvent) {
        assert!(self.is_open(), "an event was buffered in a closed run");
        self.apply(&event);
        let arrival = self.buffer.iter().next_back().map_or(0, |last| last.arrival + 1);
        self.buffer.insert(BufferedEvent { arrival, event });
    }

    /// Orders and numbers the buffered events. Returns whether there were any.
    pub(super) fn flush(&mut self) -> bool {
        // SDKs expect outcomes last.
        let place = |buffered: &BufferedEvent| (is_outcome(buffered.event.event_type()), buffered.arrival);
        let mut order = Vec::from_iter(self.buffer.iter().map(place));
        order.sort_unstable();
        let mut started_ids = BTreeMap::new();
        for (_, arrival) in &order {
            let mut event = self.buffer.get(arrival).expect("the event is buffered").event.clone();
            let EventId(id) = self.next_event_id();
            event.event_id = id;
            match &mut event.attributes {
                Some(EventKind::ActivityTaskStartedEventAttributes(started)) => {
                    started_ids.insert(EventId(started.scheduled_event_id), id);
                }
                Some(EventKind::ChildWorkflowExecutionStartedEventAttributes(started)) => {
                    let initiated_id = EventId(started.initiated_event_id);
                    started_ids.insert(initiated_id, id);
                    self.children.edit(&initiated_id, |child| child.started_event_id = id);
                }
                Some(EventKind::WorkflowExecutionOptionsUpdatedEventAttributes(options)) => {
                    self.starts.edit(&options.attached_request_id, |start| start.event_id = id);
                }
                Some(other) => {
                    if let Some((begun_by, started_id)) = outcome_links(other) {
                        *started_id = started_ids.get(&begun_by).copied().unwrap_or(*started_id);
                    }
                }
                None => {}
            }
            self.append(&event);
        }
        self.buffer.clear();
        !order.is_empty()
    }

    /// Checked after every step, whatever made the history grow.
    pub(super) fn enforce_limits(&mut self, cx: &Context) {
        let limits = &cx.limits;
        if self.buffer.len() > limits.buffered_events || self.buffer.bytes() > limits.buffered_bytes {
            self.force_task_to_fail(cx);
            self.ensure_task(cx);
        }
        let before = self.recorded.before();
        let events_before = before.last_event_id as usize;
        let bytes_before = before.history_bytes as usize;
        let events = self.recorded.last_event_id as usize;
        let bytes = self.recorded.history_bytes as usize;
        if !self.is_open() || events == events_before {
            return;
        }
        if events > limits.history_events {
            self.terminate_for(cx, "Workflow history count exceeds limit.");
        } else if bytes > limits.history_bytes {
            self.terminate_for(cx, "Workflow history size exceeds limit.");
        } else if (events_before..events).contains(&limits.history_events_warn)
            || (bytes_before..bytes).contains(&limits.history_bytes_warn)
        {
            cx.warn(format!("history has grown to {events} events and {bytes} bytes; continue as new"));
        }
    }
}

/// Whether `later` is the buffered event, flushed or not. A flush gives an event its id, and may give an outcome its
/// link to its Started event.
pub fn is_same_event(buffered: &HistoryEvent, later: &HistoryEvent) -> bool {
    let unlinked = |event: &HistoryEvent| {
        let mut attributes = event.attributes.clone();
        if let Some((_, started_id)) = attributes.as_mut().and_then(outcome_links) {
            *started_id = 0;
        }
        attributes
    };
    buffered.event_time == later.event_time && unlinked(buffered) == unlinked(later)
}

fn is_outcome(kind: EventType) -> bool {
    use EventType::*;
    matches!(
        kind,
        ActivityTaskCompleted
            | ActivityTaskFailed
            | ActivityTaskTimedOut
            | ActivityTaskCanceled
            | ChildWorkflowExecutionCompleted
            | ChildWorkflowExecutionFailed
            | ChildWorkflowExecutionTimedOut
            | ChildWorkflowExecutionCanceled
            | ChildWorkflowExecutionTerminated
            | NexusOperationCompleted
            | NexusOperationFailed
            | NexusOperationCanceled
            | NexusOperationTimedOut
    )
}

/// For the outcome of an activity or child: the event that began it, and its link to its Started event.
pub(super) fn outcome_links(kind: &mut EventKind) -> Option<(EventId, &mut i64)> {
    use EventKind::*;
    let (begun_by, started_id) = match kind {
        ActivityTaskCompletedEventAttributes(a) => (a.scheduled_event_id, &mut a.started_event_id),
        ActivityTaskFailedEventAttributes(a) => (a.scheduled_event_id, &mut a.started_event_id),
        ActivityTaskTimedOutEventAttributes(a) => (a.scheduled_event_id, &mut a.started_event_id),
        ActivityTaskCanceledEventAttributes(a) => (a.scheduled_event_id, &mut a.started_event_id),
        ChildWorkflowExecutionCompletedEventAttributes(a) => (a.initiated_event_id, &mut a.started_event_id),
        ChildWorkflowExecutionFailedEventAttributes(a) => (a.initiated_event_id, &mut a.started_event_id),
        ChildWorkflowExecutionTimedOutEventAttributes(a) => (a.initiated_event_id, &mut a.started_event_id),
        ChildWorkflowExecutionCanceledEventAttributes(a) => (a.initiated_event_id, &mut a.started_event_id),
        ChildWorkflowExecutionTerminatedEventAttributes(a) => (a.initiated_event_id, &mut a.started_event_id),
        _ => return None,
    };
    Some((EventId(begun_by), started_id))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn completion(event_id: i64, scheduled_event_id: i64, started_event_id: i64) -> HistoryEvent {
        let attributes = ActivityTaskCompletedEventAttributes {
            scheduled_event_id,
            started_event_id,
            ..Default::default()
        };
        HistoryEvent { event_id, attributes: Some(attributes.into()), ..Default::default() }
    }

    #[test]
    fn a_flushed_outcome_is_the_one_that_was_buffered() {
        assert!(is_same_event(&completion(0, 5, 0), &completion(11, 5, 10)));
        assert!(!is_same_event(&completion(0, 5, 0), &completion(11, 6, 10)));
    }
}
