//! A namespace at a glance: its problems first, and then its pace.

use std::time::Duration;

use maud::{Markup, html};

use super::layout::Page;
use super::parts::{card, choices, run_anchor, table, text, time};
use super::{Visit, findings, queues, replication};
use crate::Result;
use crate::explain::Summary;
use crate::words::{Moment, counted, literal, number};

const RUNNING: &str = "ExecutionStatus = 'Running'";
/// Grouping by type reads each run, where counting reads only an index.
const GROUPED_MAX: i64 = 10_000;
const FAILED: &str = "ExecutionStatus IN ('Failed', 'TimedOut')";
/// Each chart's name, and a query that an index can count by itself once it is given two times.
const CHARTS: [(&str, &str, &str); 3] = [
    ("Started", "", "StartTime"),
    ("Completed", "ExecutionStatus = 'Completed' AND ", "CloseTime"),
    ("Failed", "ExecutionStatus IN ('Failed', 'TimedOut') AND ", "CloseTime"),
];
const ROWS: usize = 6;

pub async fn page(visit: &Visit) -> Result<Page> {
    let client = &visit.client;
    let summary = Summary::of(client).await?;
    let replication = replication::banner(visit).await?;
    let running = client.count(RUNNING).await?;
    let types =
        if running <= GROUPED_MAX { client.count_by(RUNNING, "WorkflowType").await? } else { Vec::new() };
    let of_type = |name: &str| {
        visit.link("workflows", &[("q", &format!("WorkflowType = {}", literal(name))), ("status", "Running")])
    };
    let failures = client.first_runs(FAILED, ROWS as i32).await?;
    let (bars, minutes_each) = match visit.param("period") {
        "day" => (24, 60),
        "week" => (28, 360),
        _ => (20, 3),
    };
    let step = minutes_each * 60;
    // The bars begin at multiples of the step, and the last holds the present.
    let first = (summary.now.0.as_second() / step + 1 - bars) * step;
    let first = Moment(jiff::Timestamp::from_second(first).unwrap_or_default());
    let edges = Vec::from_iter((0..=bars).map(|bar| first + Duration::from_secs((bar * step) as u64)));
    let mut charts = Vec::new();
    for (name, filter, attribute) in CHARTS {
        charts.push(chart(visit, name, filter, attribute, &edges).await?);
    }
    let failures = html! {
        @for run in &failures { tr {
            td { (run_anchor(visit, &run.execution.clone().unwrap_or_default())) }
            td { (text(&run.r#type.clone().unwrap_or_default().name)) }
            td { (time(run.close_time)) }
        } }
    };
    let body = html! {
        header.title { h1 { "Overview" } }
        (replication)
        @if summary.findings.is_empty() {
            .findings { article.finding.Completed {
                header { h2 { "No problems" } }
                p {
                    "No queue is held up, and no open workflow keeps failing or is near its history's limit."
                }
            } }
        } @else { (findings::list(visit, &client.namespace, &summary.findings, summary.now)) }
        @if summary.groups_left_out > 0 {
            p.faint { "Not shown: " (counted(summary.groups_left_out, "smaller group")) "." }
        }
        header.title {
            h2 { "Workflows" }
            (choices(visit, "period", &[("", "Last hour"), ("day", "Day"), ("week", "Week")]))
        }
        .tiles {
            .tile {
                a href=(visit.link("workflows", &[("status", "Running")])) {
                    "Running now" b { (number(running)) }
                }
                @for (name, count) in types.iter().take(3) {
                    a.share href=(of_type(name)) { span.name { (text(name)) } (number(count)) }
                }
            }
            @for chart in charts { (chart) }
        }
        .columns {
            @let queues = queues::merged(&summary.survey);
            (card("Task queues", queues::table_of(visit, &queues, 0..ROWS, summary.now)))
            (card("Latest failures", table(&["Workflow", "Type", "Closed"], "There is none.", failures)))
        }
    };
    Ok(Page::new("Overview", 5, body))
}

async fn chart(visit: &Visit, name: &str, filter: &str, attribute: &str, edges: &[Moment]) -> Result<Markup> {
    let between =
        |from: Moment, to: Moment| format!("{filter}{attribute} >= '{from}' AND {attribute} < '{to}'");
    let mut counts = Vec::new();
    for bar in 1..edges.len() {
        counts.push(visit.client.count(&between(edges[bar - 1], edges[bar])).await?);
    }
    let link = |from, to| visit.link("workflows", &[("q", &between(from, to))]);
    let tallest = counts.iter().fold(1, |most, count| most.max(*count));
    let bars = counts.len();
    Ok(html! {
        .tile.(name) {
            a href=(link(edges[0], edges[bars])) { (name) b { (number(counts.iter().sum::<i64>())) } }
            svg.chart viewBox=(format!("0 0 {bars} 100")) preserveAspectRatio="none" aria-hidden="true" {
                @for (bar, count) in counts.iter().enumerate() {
                    @let height = (count * 100 / tallest).max(if *count > 0 { 8 } else { 2 });
                    a href=(link(edges[bar], edges[bar + 1])) tabindex="-1" {
                        title { (number(count)) " from " (edges[bar].in_utc().to_string()) }
                        rect.none[*count == 0] x=(bar) y=(100 - height) width="0.8" height=(height) {}
                    }
                }
            }
        }
    })
}
