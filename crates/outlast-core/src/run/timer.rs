//! Durable timers.

use outlast_proto::api::*;

use super::Run;
use super::commands::{BadCommand, CommandResult, Decision};
use super::history::event;
use crate::schema::run::Timer;
use crate::state::Row;
use crate::{Context, Error, EventId, Time, span, validate, wire_span};

impl Row for Timer {
    type Key = EventId;

    fn key(&self) -> EventId {
        EventId(self.started_event_id)
    }

    fn name(&self) -> Option<&str> {
        Some(&self.id)
    }

    fn deadline(&self) -> Option<Time> {
        Some(self.fire_at)
    }
}

impl Run {
    pub(super) fn start_timer(
        &mut self,
        decision: &mut Decision,
        command: StartTimerCommandAttributes,
    ) -> CommandResult {
        validate::name(&decision.cx.limits, "timer_id", &command.timer_id)?;
        let duration = validate::duration("start_to_fire_timeout", command.start_to_fire_timeout)?;
        if self.timers.named(&command.timer_id).is_some() {
            let detail = format!("timer {:?} is pending already", command.timer_id);
            return Err(BadCommand::because(WorkflowTaskFailedCause::StartTimerDuplicateId, detail));
        }
        self.write(decision.event(TimerStartedEventAttributes {
            timer_id: command.timer_id,
            start_to_fire_timeout: wire_span(duration),
            workflow_task_completed_event_id: decision.completed_id.0,
        }));
        Ok(())
    }

    pub(super) fn cancel_timer(
        &mut self,
        decision: &mut Decision,
        command: CancelTimerCommandAttributes,
    ) -> CommandResult {
        let timer_id = command.timer_id;
        validate::name(&decision.cx.limits, "timer_id", &timer_id)?;
        let started_event_id = if let Some(timer) = self.timers.named(&timer_id) {
            timer.key()
        } else if let Some(started_event_id) = self.unfire_timer(&timer_id) {
            decision.unseen_events -= 1;
            started_event_id
        } else {
            return Err(Error::Invalid(format!("timer {timer_id:?} is not pending")).into());
        };
        self.write(decision.event(TimerCanceledEventAttributes {
            timer_id,
            started_event_id: started_event_id.0,
            workflow_task_completed_event_id: decision.completed_id.0,
            identity: decision.identity.clone(),
        }));
        Ok(())
    }

    /// The workflow cancelled the timer before it could know that it had fired.
    fn unfire_timer(&mut self, timer_id: &str) -> Option<EventId> {
        let (arrival, started_event_id) =
            self.buffer.iter().find_map(|buffered| match &buffered.event.attributes {
                Some(EventKind::TimerFiredEventAttributes(fired)) if fired.timer_id == timer_id => {
                    Some((buffered.arrival, fired.started_event_id))
                }
                _ => None,
            })?;
        self.buffer.remove(&arrival);
        Some(EventId(started_event_id))
    }

    pub(super) fn fire_timer(&mut self, cx: &Context) {
        let Timer { id: timer_id, started_event_id, .. } =
            self.timers.next_due().expect("a timer is due").clone();
        self.admit(event(cx, TimerFiredEventAttributes { timer_id, started_event_id }));
    }

    pub(super) fn on_timer_started(&mut self, id: EventId, at: Time, started: &TimerStartedEventAttributes) {
        let fire_at = at + span(started.start_to_fire_timeout);
        self.timers.insert(Timer { started_event_id: id.0, id: started.timer_id.clone(), fire_at });
    }
}
