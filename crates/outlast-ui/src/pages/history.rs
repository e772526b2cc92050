//! A run's events. A page lists them from the run's summary, and fetches only those that are opened.

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use maud::{Markup, html};
use tonic::Status;

use super::layout::Page;
use super::parts::{choices, search_box, text, window};
use super::{Visit, fields};
use crate::Result;
use crate::explain::Run;
use crate::run_summary::{Row, RunSummary};
use crate::words::{Moment, as_words, duration_text, visible};

const ROWS: usize = 100;
const OPENED_EVENTS_MAX: usize = 8;

pub fn tab(visit: &Visit, run: &Run) -> Markup {
    let run_summary = &run.run_summary;
    let wanted = visit.param("q").trim().to_lowercase();
    let number = wanted.parse::<i64>().ok();
    let kind = wanted.replace(' ', "");
    let is_match = |row: &&Row| {
        let is_in = |text: &str| text.to_lowercase().contains(&wanted);
        wanted.is_empty()
            || number.is_some()
            || format!("{:?}", row.kind).to_lowercase().contains(&kind)
            || run_summary.span_of(row).is_some_and(|span| is_in(&span.name) || is_in(&span.error))
    };
    let mut rows = Vec::from_iter(run_summary.rows.iter().filter(is_match));
    if visit.param("order").is_empty() {
        rows.reverse();
    }
    let sought = rows.iter().position(|row| Some(row.id) == number);
    let (range, pager) = window(visit, rows.len(), ROWS, sought.unwrap_or(0));
    let began = run_summary.rows.first().map_or(run.now(), |first| first.at);
    html! {
        .toolbar {
            (search_box(visit, "An event's number, type, name or error"))
            (choices(visit, "order", &[("", "Newest first"), ("oldest", "Oldest first")]))
            a.button href=(visit.run_link("history.json", &run.execution)) { "Download" }
        }
        section.card.history {
            @if rows.is_empty() { p.empty { "No event matches." } }
            @for row in &rows[range] {
                @let span = run_summary.span_of(row);
                @let ended = span.filter(|it| it.ended.is_some() && it.event_ids.last() == Some(&row.id));
                @let state = ended.map(|span| format!("{:?}", span.state)).unwrap_or_default();
                details.row.(state).minor[span.is_none() && row.id > 1] id=(format!("event-{}", row.id))
                    open[Some(row.id) == number] {
                    summary {
                        span.figure { (row.id) }
                        b { (as_words(&format!("{:?}", row.kind))) }
                        span.name {
                            @if let Some(span) = span { (text(&span.name)) " " }
                            @if let Some(span) = ended { span.faint { (visible(&span.error)) } }
                        }
                        span.figure { "+" (duration_text(row.at - began)) }
                        (row.at)
                    }
                    (placeholder(visit, run, &[row.id]))
                }
            }
            (pager)
        }
    }
}

/// A place for these events, which the script fills in when it comes into view.
pub fn placeholder(visit: &Visit, run: &Run, ids: &[i64]) -> Markup {
    let ids = Vec::from_iter(ids.iter().map(i64::to_string)).join(" ");
    let params = [("id", &*run.execution.workflow_id), ("run", &*run.execution.run_id), ("events", &*ids)];
    html! { .events data-load=(visit.link("events", &params)) {} }
}

pub async fn events(visit: &Visit) -> Result<Page> {
    let ids = Vec::from_iter(
        visit.param("events").split(' ').filter_map(|id| id.parse().ok()).take(OPENED_EVENTS_MAX),
    );
    let info = visit.client.describe(&visit.execution()).await?.workflow_execution_info.unwrap_or_default();
    let execution = info.execution.unwrap_or_default();
    let run_summary = RunSummary::read(&visit.client, &execution, info.history_length).await?;
    let events = run_summary.events(&visit.client, &execution, &ids).await?;
    let body = html! {
        .outcome { @for event in &events { section {
            h3 {
                (event.event_id) " · " (as_words(&format!("{:?}", event.event_type()))) " "
                (Moment::of(event.event_time))
            }
            (fields::of(visit, event))
        } } }
    };
    Ok(Page::new("Events", 0, body))
}

/// The whole history, in the form that the SDKs' replayers read.
pub async fn download(visit: &Visit) -> Result<Response> {
    let info = visit.client.describe(&visit.execution()).await?.workflow_execution_info.unwrap_or_default();
    let client = visit.client.clone();
    let run = info.execution.unwrap_or_default();
    let length = info.history_length;
    let name = format!("attachment; filename=\"{}.json\"", run.run_id);
    let pages = futures_util::stream::try_unfold(Some(Vec::new()), move |token| {
        let client = client.clone();
        let run = run.clone();
        async move {
            let Some(token) = token else { return Ok::<_, Status>(None) };
            let (events, next) = client.history(&run, token).await?;
            let mut text = String::new();
            for event in events.iter().filter(|event| event.event_id <= length) {
                text += if event.event_id == 1 { "{\"events\": [\n" } else { ",\n" };
                text += &serde_json::to_string(&fields::reflect(event))
                    .map_err(|error| Status::internal(error.to_string()))?;
            }
            Ok(Some(if next.is_empty() { (text + "\n]}\n", None) } else { (text, Some(next)) }))
        }
    });
    let headers = [(CONTENT_TYPE, "application/json".to_owned()), (CONTENT_DISPOSITION, name)];
    Ok((headers, Body::from_stream(pages)).into_response())
}
