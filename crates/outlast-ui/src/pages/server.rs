//! What belongs to the whole server: its namespaces and its nodes.

use std::collections::BTreeMap;

use axum::response::{IntoResponse, Redirect, Response};
use maud::html;
use outlast_proto::api::*;
use outlast_proto::own::ClusterStatusRequest;

use super::Visit;
use super::layout::Page;
use super::parts::{badge, card, table, text, token_pager};
use super::visit::link;
use crate::words::{duration_text, from_wire, number};
use crate::{Result, default};

const ROWS: i32 = 200;

/// Leads to `default`, or else to the first namespace that the caller may see.
pub async fn redirect_home(visit: &Visit) -> Result<Response> {
    let listed = visit.client.call(ListNamespacesRequest::default()).await?.namespaces;
    let names = listed.iter().filter_map(|namespace| Some(namespace.namespace_info.as_ref()?.name.as_str()));
    let name = names.min_by_key(|name| *name != "default").unwrap_or("default");
    Ok(Redirect::to(&link(name, "overview", &[])).into_response())
}

pub async fn namespaces(visit: &Visit) -> Result<Page> {
    let request =
        ListNamespacesRequest { page_size: ROWS, next_page_token: visit.page_token()?, ..default() };
    let found = visit.client.call(request).await?;
    let rows = html! {
        @for namespace in &found.namespaces {
            @let info = namespace.namespace_info.clone().unwrap_or_default();
            @let config = namespace.config.clone().unwrap_or_default();
            tr {
                td { a href=(link(&info.name, "overview", &[])) { (text(&info.name)) } }
                td { (badge(info.state())) }
                td.figure { (duration_text(from_wire(config.workflow_execution_retention_ttl))) }
                td { @if config.history_archival_state() == ArchivalState::Enabled { "On" } @else { "Off" } }
                td { (text(&info.owner_email)) }
                td { (text(&info.description)) }
            }
        }
    };
    // A caller may be let into other namespaces, and not into this one.
    let attributes = visit.client.call(ListSearchAttributesRequest::default()).await.unwrap_or_default();
    let attributes = html! {
        @for (name, kind) in BTreeMap::from_iter(attributes.custom_attributes) {
            tr {
                td { (text(&name)) }
                td { (format!("{:?}", IndexedValueType::try_from(kind).unwrap_or_default())) }
            }
        }
    };
    let headings = ["Namespace", "State", "#Retention", "Archival", "Owner", "Description"];
    let body = html! {
        header.title { h1 { "Namespaces" } }
        section.card {
            (table(&headings, "There is none to show.", rows)) (token_pager(visit, &found.next_page_token))
        }
        (card("This namespace's search attributes", table(&["Name", "Type"], "It has none.", attributes)))
    };
    Ok(Page::new("Namespaces", 0, body))
}

pub async fn nodes(visit: &Visit) -> Result<Page> {
    let status = visit.client.call(ClusterStatusRequest {}).await?;
    let rate = |steps: f64| html! { td.figure { (format!("{steps:.1}")) } };
    let nodes = html! {
        @for node in &status.nodes { tr {
            td { @if node.address.is_empty() { "This server" } @else { (text(&node.address)) } }
            td {
                @if !node.error.is_empty() { span.badge.Problem { "No answer" } " " (text(&node.error)) }
                @else if node.is_leaving { span.badge.Delay { "Leaving" } }
                @else { span.badge.Completed { "Serving" } }
            }
            td { (text(&node.release)) }
            @let shards = node.shards.iter().map(|(role, shards)| format!("{role} {}", number(shards)));
            td { (Vec::from_iter(shards).join(", ")) }
            (rate(node.steps_per_second))
        } }
    };
    let workflows = html! {
        @for busy in &status.workflows { tr {
            td {
                a href=(link(&busy.namespace, "workflow", &[("id", &busy.workflow_id)])) {
                    (text(&busy.workflow_id))
                }
            }
            td { (text(&busy.namespace)) }
            td.figure { (busy.shard) }
            (rate(busy.steps_per_second))
        } }
    };
    let limits = html! {
        @for node in &status.nodes { @for (limit, value) in &node.limits { tr {
            td { (text(&node.address)) }
            td { "limits." (text(limit)) }
            td.figure { (value) }
        } } }
    };
    let quiet = "Nothing has been busy in the last minute.";
    let body = html! {
        header.title { h1 { "Nodes" } }
        section.card { (table(&["Node", "State", "Release", "Shards", "#Steps a second"], "", nodes)) }
        @if status.nodes.iter().any(|node| !node.limits.is_empty()) {
            (card("Limits that differ", table(&["Node", "Limit", "#Value"], "", limits)))
        }
        @let headings = ["Workflow", "Namespace", "#Shard", "#Steps a second"];
        (card("Busiest workflows", table(&headings, quiet, workflows)))
    };
    Ok(Page::new("Nodes", 5, body))
}
