//! The small pieces that pages share.

use std::fmt::Debug;
use std::ops::Range;

use maud::{Markup, Render, html};
use outlast_proto::api::{Timestamp, WorkflowExecution};

use super::Visit;
use crate::words::{Moment, as_words, number, visible};

/// An id or a name. Its direction of writing stays its own.
pub fn text(name: &str) -> Markup {
    html! { bdi { (visible(name)) } }
}

/// The browser rewrites it in its own time zone.
impl Render for Moment {
    fn render(&self) -> Markup {
        html! { time datetime=(self.to_string()) { (self.in_utc().to_string()) } }
    }
}

pub fn time(time: Option<Timestamp>) -> Markup {
    html! { @if let Some(moment) = Moment::maybe(time) { (moment) } @else { span.faint { "–" } } }
}

/// The variant's name is its class.
pub fn badge(state: impl Debug) -> Markup {
    let name = format!("{state:?}");
    html! { span.badge.(name) { (as_words(&name)) } }
}

pub fn run_anchor(visit: &Visit, run: &WorkflowExecution) -> Markup {
    html! { a href=(visit.run_link("workflow", run)) { (text(&run.workflow_id)) } }
}

pub fn queue_anchor(visit: &Visit, name: &str) -> Markup {
    html! { a href=(visit.link("queue", &[("name", name)])) { (text(name)) } }
}

/// A heading that starts with `#` is of a column of figures.
pub fn table(headings: &[&str], if_empty: &str, rows: Markup) -> Markup {
    html! {
        @if rows.0.is_empty() { p.empty { (if_empty) } } @else {
            .scroll { table {
                thead { tr { @for heading in headings {
                    th.figure[heading.starts_with('#')] scope="col" { (heading.trim_start_matches('#')) }
                } } }
                tbody { (rows) }
            } }
        }
    }
}

pub fn card(heading: &str, body: Markup) -> Markup {
    html! { section.card { header { h2 { (heading) } } (body) } }
}

pub fn fact(label: &str, value: impl Render) -> Markup {
    html! { div { dt { (label) } dd { (value) } } }
}

/// Links that each set `name` to one value.
pub fn choices(visit: &Visit, name: &str, options: &[(&str, &str)]) -> Markup {
    html! {
        nav.chips aria-label=(as_words(name)) { @for (value, label) in options {
            @let current = (visit.param(name) == *value).then_some("true");
            a href=(visit.link_with(&[(name, value)])) aria-current=[current] { (label) }
        } }
    }
}

/// Searches by setting `q`. The script keeps the page's other parameters, which a form would mangle.
pub fn search_box(visit: &Visit, label: &str) -> Markup {
    html! {
        form.search role="search" action=(visit.link_with(&[("q", "")])) {
            input type="search" name="q" value=(visit.param("q")) placeholder=(label) aria-label=(label)
                autocomplete="off" spellcheck="false";
            kbd aria-hidden="true" { "/" }
        }
    }
}

/// For a list that the server gives page by page.
pub fn token_pager(visit: &Visit, next_token: &[u8]) -> Markup {
    let first = (!visit.param("page").is_empty()).then(|| visit.link_with(&[]));
    let next = visit.next_link(next_token);
    html! {
        @if first.is_some() || next.is_some() {
            nav.pager aria-label="Pages" { a href=[first] { "First" } a href=[next] rel="next" { "Next" } }
        }
    }
}

/// Which of `total` rows to show, and the links to the others. The link's `from` overrides `default_start`.
pub fn window(visit: &Visit, total: usize, size: usize, default_start: usize) -> (Range<usize>, Markup) {
    let last = total.saturating_sub(size);
    let start = visit.param("from").parse().unwrap_or(default_start).min(last);
    let end = total.min(start + size);
    let to = |place: usize| (place != start).then(|| visit.link_with(&[("from", &place.to_string())]));
    let links = html! {
        @if total > size {
            nav.pager aria-label="Pages" {
                span { (number(start + 1)) "–" (number(end)) " of " (number(total)) }
                a href=[to(0)] { "First" }
                a href=[to(start.saturating_sub(size))] rel="prev" { "Previous" }
                a href=[to(end.min(last))] rel="next" { "Next" }
                a href=[to(last)] { "Last" }
            }
        }
    };
    (start..end, links)
}
