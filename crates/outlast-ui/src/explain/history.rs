//! What only a run's history can tell: where its code stopped matching, and what makes it long.

use std::collections::BTreeMap;
use std::time::Duration;

use outlast_proto::api::*;

use super::{Cause, Finding, Run, Severity};
use crate::run_summary::{Kind, RunSummary};
use crate::words::{as_words, counted, duration_text, number, quoted, size};

pub const NON_DETERMINISM: &str = "cause=WorkflowTaskFailedCauseNonDeterministicError";
pub const RESTORE_THE_CODE: &str =
    "Deploy the earlier code, or keep its steps behind a patch. The work then goes on by itself.";
pub const FIX_THE_CODE: &str =
    "Fix the workflow's code and deploy it. The task is retried until it succeeds.";
pub const LOOK_AT_WORKERS: &str = "Look in the workers' logs for a crash, a blocking call in workflow code, \
    or a replay that takes too long.";
pub const CONTINUE_AS_NEW: &str = "Have the workflow continue as new when the SDK suggests it, and pass \
    large values by reference. A run is terminated at the limit.";

/// The pace of a history is taken from this many events.
const RECENT_EVENTS: usize = 1000;

impl Run {
    /// A finding, if workflow tasks are going wrong.
    pub(super) fn task_trouble(&self) -> Option<Finding> {
        let task = self.description.pending_workflow_task?;
        let failed = self.run_summary.task_failure.as_ref();
        let finding = match failed.map(|failed| failed.cause()) {
            Some(WorkflowTaskFailedCause::NonDeterministicError) => self.non_determinism(),
            // History has only the first of a series of failures.
            _ if self.problems().iter().any(|entry| entry == NON_DETERMINISM) => self.non_determinism(),
            Some(cause) => {
                Finding::new(Cause::WorkflowTaskFailing, Severity::Problem, "The workflow's code fails")
                    .detail(format!(
                        "{}, and the task is on attempt {}.",
                        as_words(&format!("{cause:?}")),
                        task.attempt
                    ))
                    .advise(FIX_THE_CODE, None)
            }
            None if self.run_summary.troubled_since.is_some() && task.attempt > 1 => {
                let title = "Workers take the workflow's task, and do not answer in time";
                let severity = if task.attempt > 2 { Severity::Problem } else { Severity::Delay };
                Finding::new(Cause::WorkflowTaskTimingOut, severity, title)
                    .detail(format!("The task is on attempt {}.", task.attempt))
                    .advise(LOOK_AT_WORKERS, None)
            }
            None => return None,
        };
        let failure = failed.and_then(|failed| failed.failure.as_ref());
        Some(finding.since(self.run_summary.troubled_since).error(failure).fact("attempt", task.attempt))
    }

    fn non_determinism(&self) -> Finding {
        let run_summary = &self.run_summary;
        let failure = run_summary.task_failure.as_ref().and_then(|failed| failed.failure.as_ref());
        let event = failure.and_then(|failure| run_summary.row(blamed_event(run_summary, &failure.message)?));
        let point = event.and_then(|event| run_summary.reset_points().rfind(|point| point.id <= event.id));
        let point = point.or_else(|| run_summary.reset_points().next()).map(|point| point.id);
        let place = match event {
            Some(event) => {
                let name = run_summary.span_of(event).map(|span| format!(" {}", quoted(&span.name)));
                format!("They part at event {}, {:?}{}.", event.id, event.kind, name.unwrap_or_default())
            }
            None => "The worker did not say at which event they part.".to_owned(),
        };
        let title = "Non-determinism: the code no longer matches the history";
        let finding = Finding::new(Cause::NonDeterminism, Severity::Problem, title)
            .detail(place)
            .advise(RESTORE_THE_CODE, None)
            .fact("event_id", event.map(|event| event.id))
            .fact("reset_event_id", point);
        let Some(point) = point else { return finding };
        let undone =
            run_summary.spans.iter().filter(|span| span.kind == Kind::Activity && span.event_ids[0] > point);
        let text = format!(
            "Or reset to event {point}, and go on from there under the new code. That forgets {}, which may \
                run again:",
            counted(undone.count(), "activity")
        );
        let flags = [("event-id", &*point.to_string()), ("reason", "non-determinism")];
        finding.advise(text, self.command("temporal workflow reset", &flags))
    }

    pub(super) fn long_history(&self) -> Option<Finding> {
        let events = self.info.history_length;
        let bytes = self.info.history_size_bytes;
        let events_max = self.survey.history_events_max;
        let bytes_max = self.survey.history_bytes_max;
        let by_events = events as f64 / events_max as f64;
        let by_bytes = bytes as f64 / bytes_max as f64;
        let share_used = by_events.max(by_bytes);
        let is_by_size = by_bytes > by_events;
        let severity = if share_used > 0.5 { Severity::Problem } else { Severity::Delay };
        if severity != Severity::Problem && !self.run_summary.is_new_run_suggested {
            return None;
        }
        let fillers = self.fillers(is_by_size);
        let total = if is_by_size { bytes } else { events };
        let shares = Vec::from_iter(fillers.iter().take(3).filter_map(|filler| filler.share_of(total)));
        let recent = &self.run_summary.rows[self.run_summary.rows.len().saturating_sub(RECENT_EVENTS)..];
        let events_left = events as f64 * (1.0 / share_used - 1.0).max(0.0);
        let left = (self.now() - recent.first()?.at).as_secs_f64() * events_left / recent.len() as f64;
        let left = Duration::try_from_secs_f64(left).unwrap_or(Duration::MAX);
        let title = format!("The history is at {:.0}% of its limit", (share_used * 100.0).floor());
        let finding = Finding::new(Cause::LongHistory, severity, title)
            .detail(format!(
                "It has {} of {} events, and {} of {}.",
                number(events),
                number(events_max),
                size(bytes),
                size(bytes_max)
            ))
            .detail((!shares.is_empty()).then(|| format!("What fills it: {}.", shares.join("; "))))
            .detail(format!("At its recent pace it reaches the limit in {}.", duration_text(left)))
            .advise(CONTINUE_AS_NEW, None);
        Some(
            finding
                .fact("events", events)
                .fact("bytes", bytes)
                .fact("filled_by", fillers.first().map(|filler| filler.name)),
        )
    }

    /// The heaviest comes first. All timers count as one.
    fn fillers(&self, is_by_size: bool) -> Vec<Filler<'_>> {
        let mut fillers = BTreeMap::new();
        for span in &self.run_summary.spans {
            let kind = span.kind;
            let name = if kind == Kind::Timer { "" } else { span.name.as_str() };
            let filler = fillers.entry((kind, name)).or_insert(Filler { kind, name, count: 0, weight: 0 });
            filler.count += 1;
            filler.weight += if is_by_size { span.bytes } else { span.events };
        }
        let mut fillers = Vec::from_iter(fillers.into_values());
        fillers.sort_by_key(|filler| -filler.weight);
        fillers
    }
}

/// What the spans of one kind and name add to a history.
struct Filler<'a> {
    kind: Kind,
    name: &'a str,
    count: usize,
    /// In bytes or in events, whichever is nearer its limit.
    weight: i64,
}

impl Filler<'_> {
    /// Such as `activity "charge", 900 times (75%)`. Gives nothing for less than 1%.
    fn share_of(&self, total: i64) -> Option<String> {
        let percent = self.weight * 100 / total;
        let kind = as_words(&format!("{:?}", self.kind)).to_lowercase();
        let name = if self.name.is_empty() { String::new() } else { format!(" {}", quoted(self.name)) };
        (percent > 0).then(|| format!("{kind}{name}, {} ({percent}%)", counted(self.count, "time")))
    }
}

/// SDKs say which event it is only in their own words: by its number, or else by a name or id in it.
fn blamed_event(run_summary: &RunSummary, message: &str) -> Option<i64> {
    let after = |marker| Some(message.split_once(marker)?.1);
    let before_number = ["HistoryEvent(id: ", "handling event ", "history at event ", "scheduleEventID: "];
    let leading_number = |text: &str| text.split(|it: char| !it.is_ascii_digit()).next()?.parse().ok();
    if let Some(event_id) = before_number.into_iter().filter_map(after).find_map(leading_number) {
        return Some(event_id);
    }
    let around_name = [("scheduled event '", "' does not"), ("(ActivityId:", ","), ("(TimerId:", ",")];
    let (name, _) =
        around_name.into_iter().find_map(|(opening, closing)| after(opening)?.split_once(closing))?;
    let is_command = |kind| matches!(kind, Kind::Activity | Kind::Timer | Kind::Child | Kind::LocalActivity);
    let mut commands = run_summary.spans.iter().filter(|span| is_command(span.kind));
    let span = commands.find(|span| span.name == name || span.id == name)?;
    Some(span.event_ids[0])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::run_summary::Span;

    #[test]
    fn the_event_is_found_in_each_sdks_words() {
        let mut run_summary = RunSummary::default();
        let activity = |name: &str, id: i64| Span {
            kind: Kind::Activity,
            name: name.into(),
            id: id.to_string(),
            event_ids: vec![id],
            ..Span::default()
        };
        run_summary.spans = vec![activity("charge", 5), activity("ship", 11), activity("ship", 17)];
        for (message, event) in [
            (
                "Timer machine does not handle this event: HistoryEvent(id: 11, ActivityTaskScheduled)",
                Some(11),
            ),
            ("Activity type of scheduled event 'ship' does not match activity type of", Some(11)),
            (
                "Failure handling event 17 of type 'EVENT_TYPE_ACTIVITY_TASK_SCHEDULED' during replay",
                Some(17),
            ),
            ("history event is ActivityTaskScheduled: (ActivityId:17, ActivityType:(Name:ship)", Some(17)),
            ("lookup failed for scheduledEventID to activityID: scheduleEventID: 5, activityID: 5", Some(5)),
            ("the code does not match its history at event 11: the history has", Some(11)),
            ("something else", None),
        ] {
            assert_eq!(blamed_event(&run_summary, message), event, "{message}");
        }
    }
}
