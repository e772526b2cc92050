//! Task queues and workers.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use maud::{Markup, html};
use outlast_proto::api::*;
use outlast_proto::own::{SurveyRequest, SurveyResponse};
use tonic::Code;

use super::layout::{Page, sentence};
use super::parts::{badge, card, fact, queue_anchor, search_box, table, text, time, token_pager, window};
use super::{Visit, findings};
use crate::explain::why_queued;
use crate::words::{Moment, duration_text, from_wire, literal, number};
use crate::{Result, default};

const ROWS: usize = 100;
/// A worker with no room polls seldom.
const SILENCE_MAX: Duration = Duration::from_secs(20);

/// A name's queue of workflow tasks and its queue of activities, together.
#[derive(Default)]
pub struct Queue {
    backlog: u64,
    oldest: Option<Moment>,
    running: u64,
    is_polled: bool,
    lacks_worker: bool,
}

/// The survey's queues, by name. The longest backlog comes first.
pub fn merged(survey: &SurveyResponse) -> Vec<(&str, Queue)> {
    let mut queues = BTreeMap::<_, Queue>::new();
    for part in &survey.queues {
        let is_polled =
            part.idle_ms.is_some_and(|idle| Duration::from_millis(idle) < SILENCE_MAX) || part.running > 0;
        let queue = queues.entry(part.name.as_str()).or_default();
        queue.backlog += part.backlog;
        queue.running += part.running;
        queue.oldest = queue.oldest.into_iter().chain(Moment::maybe(part.oldest)).min();
        queue.is_polled |= is_polled;
        queue.lacks_worker |= !is_polled && part.backlog > 0;
    }
    let mut queues = Vec::from_iter(queues);
    queues.sort_by_key(|(_, queue)| std::cmp::Reverse(queue.backlog));
    queues
}

pub fn table_of(visit: &Visit, queues: &[(&str, Queue)], shown: Range<usize>, now: Moment) -> Markup {
    let rows = html! {
        @for (name, queue) in queues.iter().take(shown.end).skip(shown.start) { tr {
            td { (queue_anchor(visit, name)) }
            td {
                @if queue.lacks_worker { span.badge.Problem { "No worker" } }
                @else if queue.is_polled { span.badge.Completed { "Served" } }
                @else { span.badge { "Idle" } }
            }
            td.figure { (number(queue.backlog)) }
            td.figure { @if let Some(oldest) = queue.oldest { (duration_text(now - oldest)) } }
            td.figure { (number(queue.running)) }
        } }
    };
    let headings = ["Queue", "State", "#Waiting", "#Oldest", "#Running"];
    table(&headings, "No queue has work or a worker.", rows)
}

pub async fn list(visit: &Visit) -> Result<Page> {
    let survey = visit.client.call(SurveyRequest { counts_work: true, ..default() }).await?;
    let mut queues = merged(&survey);
    let wanted = visit.param("q").trim().to_lowercase();
    queues.retain(|(name, _)| name.to_lowercase().contains(&wanted));
    let (shown, pager) = window(visit, queues.len(), ROWS, 0);
    let body = html! {
        header.title { h1 { "Task queues" } }
        (search_box(visit, "Part of a name"))
        section.card { (table_of(visit, &queues, shown, Moment::of(survey.now))) (pager) }
    };
    Ok(Page::new("Task queues", 3, body))
}

pub async fn one(visit: &Visit) -> Result<Page> {
    let client = &visit.client;
    let name = visit.param("name");
    let survey = client.call(SurveyRequest { counts_work: true, ..default() }).await?;
    let now = Moment::of(survey.now);
    let mut delays = Vec::new();
    let mut cards = Vec::new();
    for (heading, kind) in
        [("Workflow tasks", TaskQueueType::Workflow), ("Activities", TaskQueueType::Activity)]
    {
        let described = client.describe_queue(name, kind).await?;
        let stats = described.stats.unwrap_or_default();
        let age = from_wire(stats.approximate_backlog_age);
        if stats.approximate_backlog_count > 0 {
            let since = Moment(now.0.checked_sub(age).unwrap_or_default());
            delays.push(why_queued(client, &survey, (name, kind), None, "", since).await?);
        }
        let cap = described.config.and_then(|config| config.queue_concurrency_limit?.concurrency_limit);
        let pollers = html! {
            @for poller in &described.pollers {
                tr { td { (text(&poller.identity)) } td { (time(poller.last_access_time)) } }
            }
        };
        let body = html! {
            dl.facts.padded {
                (fact("Waiting", number(stats.approximate_backlog_count)))
                @if stats.approximate_backlog_count > 0 { (fact("Oldest", duration_text(age))) }
                (fact("Added", format!("{:.1}/s", stats.tasks_add_rate)))
                (fact("Taken", format!("{:.1}/s", stats.tasks_dispatch_rate)))
                @if let Some(limit) = described.effective_rate_limit {
                    (fact("Rate limit", format!("{}/s", limit.requests_per_second)))
                }
                @if let Some(cap) = cap { (fact("Cap", number(cap.concurrent_tasks))) }
            }
            (table(&["Worker", "Last poll"], "No worker has polled in five minutes.", pollers))
        };
        cards.push(card(heading, body));
    }
    let query = format!("TaskQueue = {}", literal(name));
    let body = html! {
        header.title {
            h1 { small { "Task queue" } (text(name)) }
            .actions {
                a.button href=(visit.link("workflows", &[("q", &query), ("status", "Running")])) {
                    "Its workflows"
                }
                a.button href=(visit.link("workers", &[("q", &query)])) { "Its workers" }
            }
        }
        (findings::list(visit, &client.namespace, &delays, now))
        .columns { @for card in cards { (card) } }
    };
    Ok(Page::new(name, 2, body))
}

pub async fn workers(visit: &Visit) -> Result<Page> {
    let query = visit.param("q").to_owned();
    let next_page_token = visit.page_token()?;
    let request = ListWorkersRequest { query, page_size: ROWS as i32, next_page_token, ..default() };
    let (found, fault) = match visit.client.call(request).await {
        Err(refusal) if refusal.code() == Code::InvalidArgument => (default(), Some(refusal)),
        found => (found?, None),
    };
    #[expect(deprecated, reason = "only the whole heartbeats tell of slots")]
    let heartbeats = found.workers_info.iter().filter_map(|worker| worker.worker_heartbeat.as_ref());
    let slots = |slots: &Option<WorkerSlotsInfo>| {
        let WorkerSlotsInfo { current_used_slots: used, current_available_slots: free, .. } =
            slots.clone().unwrap_or_default();
        // A tuner that follows the machine's load has no number of slots.
        let all = used.saturating_add(free);
        html! {
            td {
                @if free >= 0 && all > 0 {
                    progress value=(used) max=(all) {} (used) " of " (all)
                } @else { (used) }
            }
        }
    };
    let rows = html! {
        @for heartbeat in heartbeats {
            @let host = heartbeat.host_info.clone().unwrap_or_default();
            tr {
                td { (text(&heartbeat.worker_identity)) }
                td { (badge(heartbeat.status())) }
                td { (queue_anchor(visit, &heartbeat.task_queue)) }
                (slots(&heartbeat.workflow_task_slots_info))
                (slots(&heartbeat.activity_task_slots_info))
                td.figure { (format!("{:.0}%", host.current_host_cpu_usage * 100.0)) }
                td { (text(&heartbeat.sdk_name)) " " (text(&heartbeat.sdk_version)) }
                td { (time(heartbeat.heartbeat_time)) }
            }
        }
    };
    let headings = [
        "Worker",
        "Status",
        "Task queue",
        "Workflow slots",
        "Activity slots",
        "#Host CPU",
        "SDK",
        "Heartbeat",
    ];
    let none =
        "No worker that matches has sent a heartbeat. Those of older SDKs show only on their task queues.";
    let body = html! {
        header.title { h1 { "Workers" } }
        (search_box(visit, "A query such as TaskQueue = 'orders'"))
        @if let Some(fault) = fault { p.error { (sentence(&fault)) } }
        section.card { (table(&headings, none, rows)) (token_pager(visit, &found.next_page_token)) }
    };
    Ok(Page::new("Workers", 5, body))
}
