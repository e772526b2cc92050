//! The list of workflows.

use maud::html;
use outlast_proto::api::*;
use tonic::Code;

use super::layout::{Page, sentence};
use super::parts::{badge, run_anchor, search_box, table, text, time, token_pager};
use super::{Visit, actions};
use crate::words::{as_words, duration_text, from_wire, json_value, literal, number};
use crate::{Result, default};

const ROWS: i32 = 50;
const STATUSES: [&str; 8] =
    ["Running", "Completed", "Failed", "TimedOut", "Canceled", "Terminated", "ContinuedAsNew", "Paused"];

/// A query's filter, and the `ORDER BY` that must stay outside any brackets around it.
fn split(query: &str) -> (&str, &str) {
    let order =
        query.to_ascii_lowercase().rfind("order by ").filter(|at| !query[*at..].contains(['\'', '"']));
    query.split_at(order.unwrap_or(query.len()))
}

async fn list(visit: &Visit, query: &str) -> Result<ListWorkflowExecutionsResponse> {
    let (filter, order) = split(query);
    let query = match (filter.trim(), visit.param("status")) {
        (_, "") => query.to_owned(),
        ("", status) => format!("ExecutionStatus = {} {order}", literal(status)),
        (_, status) => format!("({filter}) AND ExecutionStatus = {} {order}", literal(status)),
    };
    let next_page_token = visit.page_token()?;
    visit
        .client
        .call(ListWorkflowExecutionsRequest { query, page_size: ROWS, next_page_token, ..default() })
        .await
}

pub async fn page(visit: &Visit) -> Result<Page> {
    let typed = visit.param("q");
    let mut query = typed.to_owned();
    let mut fault = None;
    let found = match list(visit, typed).await {
        // Text that is no query is taken for the start of an id, or for a type. If that finds nothing and the
        // text looks like a query, the page shows why it was refused.
        Err(refusal) if refusal.code() == Code::InvalidArgument => {
            query = format!("WorkflowId STARTS_WITH {0} OR WorkflowType = {0}", literal(typed.trim()));
            fault = typed.trim().contains([' ', '=', '<', '>']).then_some(refusal);
            list(visit, &query).await?
        }
        found => found?,
    };
    // The list is worth showing even if counting takes too long.
    let counts = visit.client.count_by(split(&query).0, "ExecutionStatus").await.ok();
    let count = |status: &str| {
        let matching = counts.as_ref()?.iter().filter(|(name, _)| status.is_empty() || name == status);
        Some(matching.map(|(_, count)| count).sum::<i64>())
    };
    let rows = html! {
        @for run in &found.executions {
            @let execution = run.execution.clone().unwrap_or_default();
            @let attributes = run.search_attributes.as_ref();
            @let problems = attributes.and_then(|all| all.indexed_fields.get("TemporalReportedProblems"));
            tr id=(execution.run_id) {
                // The page of an open run follows it when it continues as new.
                @let run_id = if run.close_time.is_some() { execution.run_id.clone() } else { String::new() };
                td { (run_anchor(visit, &WorkflowExecution { run_id, ..execution.clone() })) }
                td {
                    (badge(run.status()))
                    @if let Some(problems) = json_value::<Vec<String>>(problems) {
                        " " span.badge.Problem title=(problems.join("\n")) { "Problem" }
                    }
                }
                td { (text(&run.r#type.clone().unwrap_or_default().name)) }
                td { (text(&run.task_queue)) }
                td { (time(run.start_time)) }
                td.figure { @if run.close_time.is_some() { (duration_text(from_wire(run.execution_duration))) } }
            }
        }
    };
    let headings = ["Workflow", "Status", "Type", "Task queue", "Started", "#Took"];
    let body = html! {
        header.title { h1 { "Workflows" } .actions { (actions::start_dialog(visit)) } }
        (search_box(visit, "An id, a type, or a query such as TaskQueue = 'orders'"))
        nav.chips aria-label="Status" {
            @for status in [""].into_iter().chain(STATUSES) {
                @let is_current = visit.param("status") == status;
                @if is_current || status.is_empty() || count(status) != Some(0) {
                    a href=(visit.link_with(&[("status", status)])) aria-current=[is_current.then_some("true")] {
                        @if status.is_empty() { "All" } @else { (as_words(status)) }
                        @if let Some(count) = count(status) { " " b { (number(count)) } }
                    }
                }
            }
            a href=(visit.link("workflows", &[("q", "TemporalReportedProblems IS NOT NULL")])) {
                "With problems"
            }
        }
        @if let Some(fault) = fault.filter(|_| count("") == Some(0)) { p.error { (sentence(&fault)) } }
        section.card {
            (table(&headings, "No workflow matches.", rows)) (token_pager(visit, &found.next_page_token))
        }
    };
    Ok(Page::new("Workflows", 3, body))
}
