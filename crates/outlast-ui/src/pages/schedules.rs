//! Schedules.

use axum::response::{IntoResponse, Redirect, Response};
use maud::{Markup, html};
use outlast_proto::api::*;
use tonic::Status;

use super::actions::{self, Dialog, IDENTITY};
use super::layout::Page;
use super::parts::{badge, card, fact, run_anchor, search_box, table, text, time, token_pager};
use super::{Params, Visit, fields};
use crate::words::{duration_text, from_wire, literal, number};
use crate::{Result, default};

const ROWS: i32 = 50;

fn state(is_paused: bool) -> Markup {
    html! { @if is_paused { span.badge.Paused { "Paused" } } @else { span.badge.Completed { "Active" } } }
}

/// `all` is the first and last value that the field can have.
fn cron_field(ranges: &[Range], all: (i32, i32)) -> String {
    if ranges.is_empty() {
        return "*".to_owned();
    }
    let parts = ranges.iter().map(|&Range { start, end, step }| {
        let step = if step > 1 { format!("/{step}") } else { String::new() };
        if (start, end) == all {
            format!("*{step}")
        } else if end <= start {
            start.to_string()
        } else {
            format!("{start}-{end}{step}")
        }
    });
    Vec::from_iter(parts).join(",")
}

/// Five fields, or seven if the seconds or the year matter.
fn cron(calendar: &StructuredCalendarSpec) -> String {
    let five_fields = [
        cron_field(&calendar.minute, (0, 59)),
        cron_field(&calendar.hour, (0, 23)),
        cron_field(&calendar.day_of_month, (1, 31)),
        cron_field(&calendar.month, (1, 12)),
        cron_field(&calendar.day_of_week, (0, 6)),
    ]
    .join(" ");
    let second = cron_field(&calendar.second, (0, 59));
    let year = cron_field(&calendar.year, (0, 0));
    if second == "0" && year == "*" { five_fields } else { format!("{second} {five_fields} {year}") }
}

/// Calendars are shown as cron lines.
fn rules(spec: &ScheduleSpec) -> Markup {
    html! {
        @for interval in &spec.interval { div { "Every " (duration_text(from_wire(interval.interval))) } }
        @for calendar in &spec.structured_calendar {
            div { code { (cron(calendar)) } " " (text(&spec.timezone_name)) }
        }
        @for calendar in &spec.exclude_structured_calendar { div { "Except " code { (cron(calendar)) } } }
    }
}

pub async fn list(visit: &Visit) -> Result<Page> {
    let query = match visit.param("q").trim() {
        "" => String::new(),
        start => format!("ScheduleId STARTS_WITH {}", literal(start)),
    };
    let next_page_token = visit.page_token()?;
    let found = visit
        .client
        .call(ListSchedulesRequest { query, maximum_page_size: ROWS, next_page_token, ..default() })
        .await?;
    let rows = html! {
        @for entry in &found.schedules {
            @let info = entry.info.clone().unwrap_or_default();
            tr {
                td {
                    a href=(visit.link("schedule", &[("id", &entry.schedule_id)])) {
                        (text(&entry.schedule_id))
                    }
                }
                td { (state(info.paused)) }
                td { (text(&info.workflow_type.unwrap_or_default().name)) }
                td { (rules(&info.spec.unwrap_or_default())) }
                td { (time(info.recent_actions.last().and_then(|action| action.actual_time))) }
                td { (time(info.future_action_times.first().copied().filter(|_| !info.paused))) }
            }
        }
    };
    let headings = ["Schedule", "State", "Workflow type", "When", "Last run", "Next run"];
    let body = html! {
        header.title { h1 { "Schedules" } }
        (search_box(visit, "The start of an id"))
        section.card {
            (table(&headings, "No schedule matches.", rows)) (token_pager(visit, &found.next_page_token))
        }
    };
    Ok(Page::new("Schedules", 5, body))
}

pub async fn one(visit: &Visit) -> Result<Page> {
    let id = visit.param("id");
    let described =
        visit.client.call(DescribeScheduleRequest { schedule_id: id.to_owned(), ..default() }).await?;
    let schedule = described.schedule.unwrap_or_default();
    let info = described.info.unwrap_or_default();
    let ScheduleState { paused, notes, .. } = schedule.state.clone().unwrap_or_default();
    let dialog = |label: &str, effect, done, inputs| {
        let action = visit.link("patch-schedule", &[("id", id), ("change", label)]);
        Dialog { label, effect, done, is_drastic: false }.render(action, id, inputs)
    };
    let note = || actions::field("Note", "note", false);
    let recent = html! {
        @for action in info.recent_actions.iter().rev() { tr {
            td { (run_anchor(visit, &action.start_workflow_result.clone().unwrap_or_default())) }
            td { (badge(action.start_workflow_status())) }
            td { (time(action.actual_time)) }
        } }
    };
    let future = html! { @for at in &info.future_action_times { tr { td { (time(Some(*at))) } } } };
    let runs = visit.link("workflows", &[("q", &format!("TemporalScheduledById = {}", literal(id)))]);
    let definition = Schedule { spec: None, state: None, ..schedule.clone() };
    let body = html! {
        header.title {
            h1 { small { "Schedule" } (text(id)) " " (state(paused)) }
            .actions {
                @let effect = "Starts its workflow now, as its overlap policy allows.";
                (dialog("Trigger", effect, "Triggered.", html! {}))
                @if paused { (dialog("Unpause", "It starts workflows again.", "Unpaused.", note())) }
                @else { (dialog("Pause", "It starts no workflow until it is unpaused.", "Paused.", note())) }
            }
        }
        dl.facts {
            (fact("When", rules(&schedule.spec.unwrap_or_default())))
            (fact("Runs", html! { a href=(runs) { (number(info.action_count)) } }))
            (fact("Skipped for overlap", number(info.overlap_skipped)))
            (fact("Missed", number(info.missed_catchup_window)))
            @if !notes.is_empty() { (fact("Note", text(&notes))) }
        }
        .columns {
            @let headings = ["Workflow", "Status", "Started"];
            (card("Latest runs", table(&headings, "It has started no workflow.", recent)))
            (card("Next runs", table(&["Time"], "There is none to come.", future)))
        }
        (card("Definition", html! { .padded { (fields::of(visit, &definition)) } }))
    };
    Ok(Page::new(id, 3, body))
}

pub async fn patch(visit: &Visit, form: &Params) -> Result<Response> {
    // An empty note would ask for no change.
    let note = match form.get("note").trim() {
        "" => "From the web UI".to_owned(),
        note => note.to_owned(),
    };
    let patch = match visit.param("change") {
        "Trigger" => SchedulePatch { trigger_immediately: Some(default()), ..default() },
        "Pause" => SchedulePatch { pause: note, ..default() },
        "Unpause" => SchedulePatch { unpause: note, ..default() },
        _ => return Err(Status::not_found("there is no such action")),
    };
    let schedule_id = visit.param("id").to_owned();
    let request_id = actions::request_id(form);
    let patch = Some(patch);
    let identity = IDENTITY.to_owned();
    visit.client.call(PatchScheduleRequest { schedule_id, patch, identity, request_id, ..default() }).await?;
    Ok(Redirect::to(&visit.link("schedule", &[("id", visit.param("id"))])).into_response())
}
