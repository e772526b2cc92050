//! This cluster's replication role in a namespace, and how far the standby is behind.

use std::time::Duration;

use maud::{Markup, html};
use outlast_proto::own::{ReplicationRole, ReplicationStatusRequest};

use super::Visit;
use super::parts::text;
use crate::Result;
use crate::words::duration_text;

/// Empty for a namespace that has never had a standby.
pub async fn banner(visit: &Visit) -> Result<Markup> {
    let status = visit.client.call(ReplicationStatusRequest::default()).await?;
    let title = match status.replication_role() {
        ReplicationRole::Active if status.peer.is_empty() && status.diverged.is_empty() => {
            return Ok(html! {});
        }
        ReplicationRole::Active => "This is the active cluster",
        ReplicationRole::Handover => "Handing over to the standby",
        ReplicationRole::Standby => "This is the standby",
        ReplicationRole::Diverged => "This namespace keeps what was lost in a failover, and never runs",
    };
    let is_troubled = !status.error.is_empty() || !status.diverged.is_empty();
    Ok(html! {
        .findings #replication { article.finding.Problem[is_troubled] {
            header { h2 { (title) } }
            @if !status.peer.is_empty() { p {
                "The other cluster is " (text(&status.peer)) ". "
                @if status.is_copying { "The standby is making a full copy." }
                @else { "Replication lag: " (duration_text(Duration::from_millis(status.lag_ms))) "." }
            } }
            @if !status.error.is_empty() { p { "Replication is held up: " (text(&status.error)) } }
            @for name in &status.diverged { p {
                "Events that only this cluster had are kept in "
                a href=(super::visit::link(name, "workflows", &[])) { (text(name)) } "."
            } }
        } }
    })
}
