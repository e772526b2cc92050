//! One run: its heading, its summary and its stack trace.

use maud::{Markup, html};
use outlast_proto::api::*;

use super::layout::{Page, sentence};
use super::parts::{badge, card, fact, queue_anchor, table, text, time};
use super::visit::link;
use super::{Visit, actions, fields, findings, history, timeline};
use crate::Result;
use crate::explain::Run;
use crate::words::{
    Moment, as_words, counted, duration_text, json_value, literal, number, size, version_label,
};

const TABS: [(&str, &str); 3] = [("workflow", "Summary"), ("history", "History"), ("stack", "Stack trace")];
const PENDING_ROWS_MAX: usize = 50;

pub async fn page(visit: &Visit) -> Result<Page> {
    let run = Run::load(&visit.client, &visit.execution()).await?;
    let explanation = run.explain().await;
    let findings = explanation.as_ref().map_or(&[][..], |explanation| &explanation.findings);
    let content = match visit.page.as_str() {
        "history" => history::tab(visit, &run),
        "stack" => stack_trace(visit, &run).await,
        _ => html! {
            @if let Err(refusal) = &explanation { p.error { "No explanation. " (sentence(refusal)) } }
            (findings::list(visit, &visit.client.namespace, findings, run.now()))
            (timeline::card(visit, &run))
            (pending(visit, &run))
            (data(visit, &run))
        },
    };
    let reset_point = findings.iter().find_map(|finding| finding.number("reset_event_id"));
    let body = html! {
        header.title {
            h1 { (text(&run.execution.workflow_id)) " " (badge(run.info.status())) }
            .actions { (actions::dialogs(visit, &run, reset_point)) }
        }
        (facts(visit, &run))
        nav.tabs aria-label="Views" {
            @for (page, label) in TABS {
                @let current = (visit.page == page).then_some("page");
                a href=(visit.run_link(page, &visit.execution())) aria-current=[current] { (label) }
            }
        }
        (content)
    };
    // A stack trace costs a worker a replay, so it is asked for only once.
    let is_live = visit.page != "stack" && (run.is_open() || visit.param("run").is_empty());
    Ok(Page::new(&run.execution.workflow_id, if is_live { 1 } else { 0 }, body))
}

fn facts(visit: &Visit, run: &Run) -> Markup {
    let info = &run.info;
    let started = &run.run_summary.started;
    let id = run.execution.workflow_id.as_str();
    let search = |name, value| visit.link("workflows", &[("q", &format!("{name} = {}", literal(value)))]);
    let other_run = |run_id: &str| visit.link("workflow", &[("id", id), ("run", run_id)]);
    let age = Moment::maybe(info.close_time).unwrap_or(run.now()) - Moment::of(info.start_time);
    let deadline = run.description.workflow_extended_info.as_ref().and_then(|info| info.run_expiration_time);
    let scheduler =
        info.search_attributes.as_ref().and_then(|all| all.indexed_fields.get("TemporalScheduledById"));
    let (behavior, version) = run.versioning();
    let version = version.map(version_label);
    let is_overridden = info.versioning_info.as_ref().is_some_and(|it| it.versioning_override.is_some());
    html! {
        dl.facts {
            (fact("Type", html! {
                a href=(search("WorkflowType", run.type_name())) { (text(run.type_name())) }
            }))
            (fact("Task queue", queue_anchor(visit, &info.task_queue)))
            @if let Some(version) = &version {
                (fact("Version", html! {
                    a href=(search("TemporalWorkerDeploymentVersion", version.as_str())) { (text(version)) }
                }))
            }
            @if behavior != VersioningBehavior::Unspecified {
                (fact("Versioning", html! {
                    (as_words(&format!("{behavior:?}"))) @if is_overridden { ", by an override" }
                }))
            }
            (fact("Started", time(info.start_time)))
            (fact(if run.is_open() { "Open for" } else { "Took" }, duration_text(age)))
            @if run.is_open() && deadline.is_some() { (fact("Times out", time(deadline))) }
            @let events = counted(info.history_length, "event");
            (fact("History", format!("{events}, {}", size(info.history_size_bytes))))
            @if let Some(parent) = &info.parent_execution {
                @let params = [("id", &*parent.workflow_id), ("run", &*parent.run_id)];
                @let href = link(&started.parent_workflow_namespace, "workflow", &params);
                (fact("Parent", html! { a href=(href) { (text(&parent.workflow_id)) } }))
            }
            @if let Some(id) = json_value::<String>(scheduler) {
                (fact("Schedule", html! { a href=(visit.link("schedule", &[("id", &id)])) { (text(&id)) } }))
            }
            (fact("Run", html! {
                code { (run.execution.run_id) }
                span.links {
                    @if !started.continued_execution_run_id.is_empty() {
                        a href=(other_run(&started.continued_execution_run_id)) { "Previous" }
                    }
                    @if let Some(next) = run.next_run_id() { a href=(other_run(next)) { "Next" } }
                    a href=(search("WorkflowId", id)) { "All runs" }
                }
            }))
        }
    }
}

fn data(visit: &Visit, run: &Run) -> Markup {
    let show = |all: &Option<Payloads>| {
        html! {
            .padded { (fields::payloads(visit, &visit.client.namespace, all.as_ref())) }
        }
    };
    let memo = run.info.memo.as_ref().filter(|memo| !memo.fields.is_empty());
    let mut attributes = run.info.search_attributes.clone().unwrap_or_default();
    attributes
        .indexed_fields
        .retain(|name, _| !matches!(name.as_str(), "BuildIds" | "TemporalReportedProblems"));
    let labels = WorkflowExecutionInfo {
        memo: memo.cloned(),
        search_attributes: Some(attributes).filter(|all| !all.indexed_fields.is_empty()),
        priority: run.info.priority.clone().filter(|priority| *priority != Priority::default()),
        ..Default::default()
    };
    html! {
        .columns {
            (card("Input", show(&run.run_summary.started.input)))
            @match &run.run_summary.ending {
                Some(EventKind::WorkflowExecutionCompletedEventAttributes(it)) => {
                    (card("Result", show(&it.result)))
                }
                Some(EventKind::WorkflowExecutionContinuedAsNewEventAttributes(it)) => {
                    (card("Input of the next run", show(&it.input)))
                }
                _ => {}
            }
            @if labels != WorkflowExecutionInfo::default() {
                (card("Attributes", html! { .padded { (fields::of(visit, &labels)) } }))
            }
        }
    }
}

fn pending(visit: &Visit, run: &Run) -> Markup {
    let activities = &run.description.pending_activities;
    let children = &run.description.pending_children;
    let activity_rows = html! {
        @for activity in activities.iter().take(PENDING_ROWS_MAX) {
            @let queue = activity.activity_options.as_ref().and_then(|options| options.task_queue.as_ref());
            tr {
                td { (text(&activity.activity_type.clone().unwrap_or_default().name)) }
                td { (badge(activity.state())) }
                td.figure { (number(activity.attempt)) }
                td { (queue_anchor(visit, queue.map_or("", |queue| &queue.name))) }
                td { (time(activity.next_attempt_schedule_time)) }
                td {
                    (time(activity.last_heartbeat_time))
                    @if let Some(details) = &activity.heartbeat_details {
                        (fields::payloads(visit, &visit.client.namespace, Some(details)))
                    }
                }
            }
        }
    };
    let child_rows = html! {
        @for child in children.iter().take(PENDING_ROWS_MAX) {
            @let span = run.run_summary.row(child.initiated_id).and_then(|row| run.run_summary.span_of(row));
            @let namespace = span.map_or(&visit.client.namespace, |span| &span.namespace);
            tr {
                td {
                    a href=(link(namespace, "workflow", &[("id", &child.workflow_id)])) {
                        (text(&child.workflow_id))
                    }
                }
                td { (text(&child.workflow_type_name)) }
                td { (as_words(&format!("{:?}", child.parent_close_policy()))) }
            }
        }
    };
    let section = |noun: &str, count: usize, headings: &[&str], rows| {
        let part = if count > PENDING_ROWS_MAX {
            format!(": {PENDING_ROWS_MAX} of {}", number(count))
        } else {
            String::new()
        };
        html! {
            @if count > 0 && run.is_open() {
                (card(&format!("Pending {noun}{part}"), table(headings, "", rows)))
            }
        }
    };
    let headings = ["Activity", "State", "#Attempt", "Task queue", "Next attempt", "Heartbeat"];
    html! {
        (section("activities", activities.len(), &headings, activity_rows))
        (section("children", children.len(), &["Child", "Type", "When the parent closes"], child_rows))
    }
}

async fn stack_trace(visit: &Visit, run: &Run) -> Markup {
    let answer = actions::query_workflow(visit, &run.execution, "__stack_trace", None).await;
    let body = html! {
        .padded.trace {
            @match answer {
                Ok(trace) => (fields::payloads(visit, &visit.client.namespace, trace.as_ref())),
                Err(refusal) => p.error { "Only a worker can give a stack trace. " (sentence(&refusal)) },
            }
        }
    };
    card("Where the code waits", body)
}
