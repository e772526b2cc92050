//! Rebuilds a run from its history alone, and compares it with the stored state.

use std::fmt::Debug;

use outlast_proto::api::{HistoryEvent, WorkflowExecution};

use super::Run;
use crate::activity::Activity;
use crate::schema::run::{MessageKind, OutboxEntry};
use crate::{Entity, EventId, NamespaceKey};

pub struct Rebuild<'a> {
    stored: &'a Run,
    rebuilt: Run,
}

impl<'a> Rebuild<'a> {
    pub fn of(stored: &'a Run) -> Self {
        Self { stored, rebuilt: Run::before_replay(stored.namespace(), stored.execution()) }
    }

    /// Takes the next events of the history.
    pub fn replay(&mut self, events: Vec<HistoryEvent>) -> Result<(), String> {
        self.rebuilt.replay(events)
    }

    /// Names each part in which the two differ.
    pub fn differences(mut self) -> Vec<String> {
        for event in self.stored.buffered_events() {
            self.rebuilt.apply(event);
        }
        let mut found = Vec::new();
        macro_rules! compare {
            ($($name:literal: |$run:ident| $part:expr,)*) => {$(
                let stored = { let $run = self.stored; $part };
                let rebuilt = { let $run = &self.rebuilt; $part };
                if stored != rebuilt {
                    found.push(difference($name, &stored, &rebuilt));
                }
            )*};
        }
        compare! {
            "start": |run| &*run.origin,
            "progress": |run| &*run.recorded,
            "workflow task": |run| run.written_task(),
            "activities": |run| run.activities.iter().filter(|_| run.is_open()).map(as_scheduled).collect::<Vec<_>>(),
            "timers": |run| run.timers.iter().collect::<Vec<_>>(),
            "children": |run| run.children.iter().collect::<Vec<_>>(),
            "Nexus operations": |run| run.operations.iter().collect::<Vec<_>>(),
            "callbacks": |run| run.callbacks().collect::<Vec<_>>(),
            "outbox": |run| run.awaited_answers(),
            "updates": |run| run.updates.rows().collect::<Vec<_>>(),
            "memo": |run| run.memo.iter().collect::<Vec<_>>(),
            "search attributes": |run| run.search_attributes.iter().collect::<Vec<_>>(),
            "reset points": |run| &*run.reset_points,
        }
        found
    }
}

fn difference(part: &str, stored: &impl Debug, rebuilt: &impl Debug) -> String {
    let stored = format!("{stored:#?}");
    let rebuilt = format!("{rebuilt:#?}");
    let mut lines = stored.lines().chain(["nothing"]).zip(rebuilt.lines().chain(["nothing"]));
    let first_difference = lines.find(|(stored, rebuilt)| stored != rebuilt);
    // Payloads are not for a report.
    match first_difference.filter(|(stored, rebuilt)| !stored.contains("data") && !rebuilt.contains("data")) {
        Some((stored, rebuilt)) => {
            format!("{part}: stored has `{}` where history gives `{}`", stored.trim(), rebuilt.trim())
        }
        None => format!("{part}: a value differs from what history gives"),
    }
}

/// The part of an activity that history records.
fn as_scheduled(activity: &Activity) -> impl PartialEq + Debug {
    let options = activity.original_options.as_deref().unwrap_or(&activity.options);
    let Activity {
        scheduled_event_id,
        id,
        type_name,
        scheduled_at,
        cancel_requested_event_id,
        is_workflow_paused,
        ..
    } = activity;
    // Its priority may come from an option change that was still buffered.
    let options = outlast_proto::api::ActivityOptions { priority: None, ..options.clone() };
    (scheduled_event_id, id, type_name, scheduled_at, cancel_requested_event_id, is_workflow_paused, options)
}

impl Run {
    /// A run with no events, to be rebuilt by [`Self::replay`].
    pub fn before_replay(namespace: NamespaceKey, execution: WorkflowExecution) -> Self {
        Self::blank_of(namespace, execution)
    }

    /// Takes the next events of the history.
    pub fn replay(&mut self, events: Vec<HistoryEvent>) -> Result<(), String> {
        for event in events {
            let id = EventId::of(&event);
            let expected = self.next_event_id();
            if id != expected {
                return Err(format!("event {id} stands where event {expected} should"));
            }
            if !self.is_open() {
                return Err(format!("event {id} follows the close of the run"));
            }
            self.write(event);
        }
        // Saving lets go of the events. Nothing is stored, so the cheaper patch will do.
        let may_patch = true;
        self.save(may_patch);
        Ok(())
    }

    fn written_task(&self) -> Option<(EventId, EventId)> {
        let task = self.working.task.as_ref().filter(|task| self.is_open() && task.unwritten.is_empty())?;
        Some((EventId(task.scheduled_id), EventId(task.started_id)))
    }

    /// The messages whose answer history is waiting for.
    pub(super) fn awaited_answers(&self) -> Vec<&OutboxEntry> {
        let is_awaited =
            |kind| matches!(kind, MessageKind::StartChild | MessageKind::Signal | MessageKind::Cancel);
        self.outbox.iter().filter(|entry| self.is_open() && is_awaited(entry.kind())).collect()
    }
}
