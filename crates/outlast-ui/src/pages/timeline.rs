//! A run's activities, timers, children, Nexus operations and messages, as bars on one axis.

use std::collections::BTreeSet;

use maud::{Markup, html};
use outlast_proto::api::PendingNexusOperationState::Started;

use super::parts::{choices, text, window};
use super::{Visit, history};
use crate::explain::Run;
use crate::run_summary::{Kind, Span, State};
use crate::words::{Moment, as_words, duration_text, number};

const FILTERS: [(&str, &str); 3] = [("", "All"), ("pending", "Pending"), ("trouble", "Failed or retried")];
const ROWS: usize = 50;
/// The most waits on an axis that are drawn shorter.
const CUTS_MAX: usize = 3;
/// No briefer wait is drawn shorter.
const CUT_SECONDS_MIN: f64 = 10.0;

/// Linear, but for waits so long that all the rest would be slivers.
struct Axis {
    /// Each moment at which something happened, and its place in percent.
    marks: Vec<(Moment, f64)>,
    cuts: Vec<(Moment, Moment)>,
}

impl Axis {
    fn new(moments: BTreeSet<Moment>) -> Self {
        let moments = Vec::from_iter(moments);
        let gap = |pair: &[Moment]| (pair[1] - pair[0]).as_secs_f64();
        let mut gaps = Vec::from_iter(moments.windows(2).map(gap));
        gaps.sort_by(|a, b| b.total_cmp(a));
        let smaller = |index: usize| gaps[index + 1..].iter().sum::<f64>();
        // A gap is cut if it dwarfs all the smaller gaps together, and so is every larger gap.
        let is_cut = |index: &usize| gaps[*index] > CUT_SECONDS_MIN.max(smaller(*index) * 2.0);
        let last_cut = (0..gaps.len().min(CUTS_MAX)).rfind(is_cut);
        let mut marks = vec![(moments[0], 0.0)];
        let mut cuts = Vec::new();
        let mut length = 0.0;
        for pair in moments.windows(2) {
            match last_cut {
                Some(index) if gap(pair) >= gaps[index] => {
                    cuts.push((pair[0], pair[1]));
                    length += (smaller(index) / 3.0).max(1.0);
                }
                _ => length += gap(pair),
            }
            marks.push((pair[1], length));
        }
        for (_, place) in &mut marks {
            *place *= 100.0 / f64::max(length, 1e-6);
        }
        Self { marks, cuts }
    }

    fn percent(&self, at: Moment) -> f64 {
        self.marks.iter().find(|(moment, _)| *moment >= at).map_or(100.0, |(_, place)| *place)
    }

    fn moment(&self, percent: f64) -> Moment {
        match self.marks.windows(2).find(|pair| pair[1].1 > percent) {
            Some(&[(from, left), (to, right)]) => {
                from + (to - from).mul_f64((percent - left) / (right - left))
            }
            _ => self.marks[self.marks.len() - 1].0,
        }
    }

    fn bar(&self, class: &str, from: Moment, to: Moment) -> Markup {
        let left = self.percent(from);
        let width = (self.percent(to) - self.percent(from)).max(0.5);
        html! {
            rect.(class) x=(format!("{left:.2}%")) width=(format!("{width:.2}%")) y="25%" height="50%" {}
        }
    }
}

pub fn card(visit: &Visit, run: &Run) -> Markup {
    let pending_activity = |span: &Span| {
        if span.kind != Kind::Activity || span.state != State::Pending {
            return None;
        }
        run.description.pending_activities.iter().find(|it| it.activity_id == span.id)
    };
    let attempt = |span: &Span| {
        let mut operations = run.description.pending_nexus_operations.iter();
        match operations.find(|it| it.scheduled_event_id == span.event_ids[0]) {
            // An operation counts the attempts that have ended.
            Some(it) => it.attempt.saturating_add(i32::from(it.state() != Started)),
            None => pending_activity(span).map_or(span.attempt, |it| it.attempt),
        }
    };
    let is_shown = |span: &&Span| match visit.param("show") {
        "pending" => span.state == State::Pending,
        "trouble" => matches!(span.state, State::Failed | State::TimedOut) || attempt(span) > 1,
        _ => true,
    };
    let spans = Vec::from_iter(run.run_summary.spans.iter().filter(is_shown));
    let (range, pager) = window(visit, spans.len(), ROWS, usize::MAX);
    let began = run.run_summary.rows.first().map_or(Moment::of(run.info.start_time), |first| first.at);
    let end = Moment::maybe(run.info.close_time).unwrap_or(run.now());
    let shown = &spans[range.clone()];
    let started = |span: &Span| match span.kind {
        Kind::Activity => {
            pending_activity(span).map_or(span.started, |it| Moment::maybe(it.last_started_time))
        }
        Kind::NexusOperation if span.state != State::Completed => span.started,
        Kind::NexusOperation => span.started.or(Some(span.begun)),
        _ => Some(span.begun),
    };
    let moments = shown.iter().flat_map(|span| [Some(span.begun), started(span), span.ended.or(Some(end))]);
    let axis = Axis::new(moments.flatten().chain((range.start == 0).then_some(began)).collect());
    let row = |span: &Span| {
        let attempt = attempt(span);
        let end = span.ended.unwrap_or(end);
        let kind = format!("{:?}", span.kind);
        let state = format!("{:?}", span.state);
        let is_instant = span.ended.is_some() && span.event_ids.len() == 1;
        html! {
            details.row.(state).(kind) id=(format!("span-{}", span.event_ids[0])) {
                summary {
                    span.name { small { (as_words(&kind)) } " " (text(&span.name)) }
                    svg.track aria-hidden="true" {
                        @for (from, to) in &axis.cuts { (axis.bar("cut", *from, *to)) }
                        @if is_instant {
                            circle cx=(format!("{:.2}%", axis.percent(span.begun))) cy="50%" r="5" {}
                        } @else {
                            @let waiting = if attempt > 1 { "retries" } else { "queued" };
                            (axis.bar(waiting, span.begun, started(span).unwrap_or(end)))
                            @if let Some(started) = started(span) { (axis.bar("work", started, end)) }
                        }
                    }
                    span.figure {
                        @if attempt > 1 { span.badge.Delay { "Attempt " (number(attempt)) } " " }
                        @if !matches!(span.state, State::Completed | State::Pending) {
                            span.badge { (as_words(&state)) } " "
                        }
                        @if !is_instant { (duration_text(end - span.begun)) }
                        @if span.state == State::Pending { span.unseen { " so far" } }
                    }
                }
                (history::placeholder(visit, run, &span.event_ids))
            }
        }
    };
    html! {
        section.card.timeline {
            header {
                h2 { "Timeline" }
                (choices(visit, "show", &FILTERS))
            }
            @if shown.is_empty() { p.empty { "No activity, timer, child or message to show." } } @else {
                .axis aria-hidden="true" { div { @for percent in [0.0, 25.0, 50.0, 75.0, 100.0] {
                    span { (duration_text(axis.moment(percent) - began)) }
                } } }
                @for span in shown { (row(span)) }
                p.legend aria-hidden="true" {
                    span.queued { "Queued" } span.retries { "Failed attempts" }
                    @if !axis.cuts.is_empty() { span.cut { "A long wait, drawn shorter" } }
                }
            }
            (pager)
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[track_caller]
    fn check(seconds: &[u64], percents: &[f64]) {
        let moments =
            BTreeSet::from_iter(seconds.iter().map(|it| Moment::default() + Duration::from_secs(*it)));
        let axis = Axis::new(moments.clone());
        assert_eq!(Vec::from_iter(moments.iter().map(|it| axis.percent(*it).round())), percents);
        assert_eq!(
            [axis.moment(0.0), axis.moment(100.0)],
            [moments.first(), moments.last()].map(|it| *it.unwrap())
        );
    }

    #[test]
    fn only_a_wait_that_dwarfs_the_rest_is_shortened() {
        check(&[7], &[0.0]);
        check(&[0, 60, 120, 180, 240, 600], &[0.0, 10.0, 20.0, 30.0, 40.0, 100.0]);
        check(&[0, 1, 3, 86_400], &[0.0, 25.0, 75.0, 100.0]);
        check(&[0, 3600, 3603, 90_000], &[0.0, 20.0, 80.0, 100.0]);
    }
}
