//! The Nexus operations that a run waits for.

use std::collections::BTreeMap;

use outlast_proto::api::{self, Failure, PendingNexusOperationInfo, PendingNexusOperationState};

use super::run::GROUPS_MAX;
use super::{Cause, Finding, Run, Severity};
use crate::words::{Moment, duration_text, from_wire, number, quoted};

/// A call to the handler that has failed, and will be made again.
struct Retry<'a> {
    /// What it asks the handler to do.
    verb: &'static str,
    failures: i32,
    last_failure: &'a Failure,
    /// Missing while an attempt is under way.
    next: Option<Moment>,
}

impl<'a> Retry<'a> {
    fn of(operation: &'a PendingNexusOperationInfo) -> Option<Self> {
        if let Some(last_failure) = &operation.last_attempt_failure {
            let next = Moment::maybe(operation.next_attempt_schedule_time);
            return Some(Self { verb: "start", failures: operation.attempt, last_failure, next });
        }
        let cancel = operation.cancellation_info.as_ref();
        let cancel = cancel.filter(|it| it.state() != api::NexusOperationCancellationState::Failed)?;
        let last_failure = cancel.last_attempt_failure.as_ref()?;
        let next = cancel.next_attempt_schedule_time;
        Some(Self { verb: "cancel", failures: cancel.attempt, last_failure, next: Moment::maybe(next) })
    }
}

impl Run {
    /// One finding stands for all of a name that are alike. Those that fail come first.
    pub(super) fn operations(&self) -> Vec<Finding> {
        let mut groups = BTreeMap::<_, Vec<&PendingNexusOperationInfo>>::new();
        for pending in &self.description.pending_nexus_operations {
            let kind =
                (Retry::of(pending).is_none(), &pending.endpoint, &pending.service, &pending.operation);
            groups.entry(kind).or_default().push(pending);
        }
        let findings = groups.into_values().take(GROUPS_MAX).map(|alike| {
            let more = (alike.len() > 1)
                .then(|| format!("The same goes for {} more of this name.", number(alike.len() - 1)));
            self.operation(alike[0]).detail(more)
        });
        findings.collect()
    }

    fn operation(&self, pending: &PendingNexusOperationInfo) -> Finding {
        let name = format!(
            "Nexus operation {} at the endpoint {}",
            quoted(&pending.operation),
            quoted(&pending.endpoint)
        );
        let has_started = pending.state() == PendingNexusOperationState::Started;
        let finding = match Retry::of(pending) {
            Some(retry) => self.failing_operation(&name, retry),
            None => {
                let stage = match (has_started, pending.cancellation_info.is_some()) {
                    (false, _) => "Its handler has yet to answer.",
                    (true, false) => "Its handler has started it, and will report its end.",
                    (true, true) => {
                        "The workflow has asked to cancel it, and its handler will report its end."
                    }
                };
                Finding::new(Cause::NexusOperation, Severity::Normal, format!("Waiting for the {name}"))
                    .detail(stage.to_owned())
            }
        };
        let scheduled = Moment::of(pending.scheduled_time);
        let stage = if has_started {
            let row = self.run_summary.row(pending.scheduled_event_id);
            let started = row.and_then(|row| self.run_summary.span_of(row)?.started);
            (started.unwrap_or(self.now()), from_wire(pending.start_to_close_timeout))
        } else {
            (scheduled, from_wire(pending.schedule_to_start_timeout))
        };
        let timeouts = [(scheduled, from_wire(pending.schedule_to_close_timeout)), stage].into_iter();
        let end =
            timeouts.filter(|(_, timeout)| !timeout.is_zero()).map(|(from, timeout)| from + timeout).min();
        let end = end.map(|end| format!("It times out in {}.", duration_text(end - self.now())));
        finding
            .since(scheduled)
            .detail(end.unwrap_or_else(|| "It has no timeout.".to_owned()))
            .fact("endpoint", &pending.endpoint)
            .fact("service", &pending.service)
            .fact("operation", &pending.operation)
    }

    fn failing_operation(&self, name: &str, Retry { verb, failures, last_failure, next }: Retry) -> Finding {
        let (severity, fails) = if failures >= 3 {
            (Severity::Problem, "keeps failing")
        } else {
            (Severity::Delay, "has failed")
        };
        let when = next.map_or("is under way".to_owned(), |next| {
            format!("starts in {}", duration_text(next - self.now()))
        });
        let attempt = failures.saturating_add(1);
        Finding::new(Cause::NexusOperationFailing, severity, format!("The {name} {fails} to {verb}"))
            .detail(format!("Attempt {} {when}.", number(attempt)))
            .error(Some(last_failure))
            .advise(
                "See that the endpoint leads to a handler that works. The next attempt then succeeds.",
                None,
            )
            .fact("attempt", attempt)
            .fact("next_attempt_time", next)
    }
}
