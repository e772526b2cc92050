//! Explanations, on a page.

use maud::{Markup, html};

use super::parts::text;
use super::visit::link;
use super::{Visit, fields};
use crate::explain::{Cause, Finding};
use crate::words::{Moment, duration_text, visible};

pub fn list(visit: &Visit, namespace: &str, findings: &[Finding], now: Moment) -> Markup {
    html! { .findings { @for finding in findings { (one(visit, namespace, finding, now)) } } }
}

fn one(visit: &Visit, namespace: &str, finding: &Finding, now: Moment) -> Markup {
    let anchor = |label, page, param, fact| {
        let namespace = finding.text("child_namespace").unwrap_or(namespace);
        html! {
            @if let Some(value) = finding.text(fact) {
                a href=(link(namespace, page, &[(param, value)])) { (label) }
            }
        }
    };
    let is_group = visit.page == "overview";
    let examples = finding.examples();
    let advice = html! {
        @for advice in &finding.advice {
            p { (visible(&advice.text)) }
            @if let Some(command) = &advice.command {
                .command {
                    code { @for word in command.split_inclusive(' ') { span { (word) } } }
                    button data-copy { "Copy" }
                }
            }
        }
    };
    html! {
        article.finding.(format!("{:?}", finding.severity)) {
            header {
                h2 { (visible(&finding.title)) }
                @if let Some(since) = finding.since {
                    span.faint {
                        @if finding.cause != Cause::Closed {
                            "for " (duration_text(now - since)) ", since "
                        }
                        (since)
                    }
                }
            }
            @if !finding.details.is_empty() { p { (visible(&finding.details.join(" "))) } }
            @if let Some(failure) = &finding.failure { (fields::failure(visit, namespace, failure)) }
            @if is_group && !finding.advice.is_empty() {
                details.advice { summary { "What to do" } (advice) }
            } @else { .advice { (advice) } }
            p.links {
                @for id in &examples { a href=(link(namespace, "workflow", &[("id", id)])) { (text(id)) } }
                (anchor("List them", "workflows", "q", "query"))
                @if visit.page != "queue" { (anchor("See the queue", "queue", "name", "task_queue")) }
                (anchor("Open the child", "workflow", "id", "child_workflow_id"))
            }
            @if let Some(child) = &finding.child {
                (list(visit, &child.namespace, &child.findings, child.now))
            }
        }
    }
}
